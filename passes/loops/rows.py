"""Slices that move with a loop's index: `xs[t]`, `xs[:, n - t]`, `xs[2*t : 2*t+2]`."""

from attrs import frozen

from autodiff.ir import ops
from autodiff.ir.builder import facts
from autodiff.ir.control import Loop
from autodiff.ir.graph import Node, Value
from autodiff.ir.ops.views import replace_at
from autodiff.ir.shorthands import move_dim
from autodiff.ir.sizes import Expr, Size, symbols_of
from autodiff.ir.types import INT, ScalarType
from autodiff.passes.loops.analysis import symbols_bound_in
from autodiff.passes.patterns import is_plain
from autodiff.passes.rules.sums import is_plain_sum, scatter_into_zeros

_DEEPEST_INDEX = 16  # Operations in an index expression.


def linear_in_index(
    loop: Loop, value: Value, depth: int = _DEEPEST_INDEX
) -> tuple[Size, Size] | None:
    """`(stride, first)` if an integer of the body is `stride * index + first`."""
    if value is loop.index:
        return 1, 0
    if value.is_constant:
        return (0, value.literal) if type(value.literal) in (int, Expr) else None
    if isinstance(value.type, ScalarType) and value.type.size is not None:
        return None if value.block is loop.body else (0, value.type.size)
    if value.type != INT or value.op not in (ops.add, ops.sub, ops.mul, ops.neg) or not depth:
        return None
    assert value.node is not None
    if value.node.args[2:] not in ([], [1]):
        return None
    lines = []
    for operand in value.node.inputs[:2]:
        if (line := linear_in_index(loop, operand, depth - 1)) is None:
            return None
        lines.append(line)
    (a, b), (c, d) = lines[0], lines[-1]
    if value.op is ops.neg:
        return -a, -b
    if value.op is ops.mul:
        return (a * d + b * c, b * d) if a == 0 or c == 0 else None
    return (a + c, b + d) if value.op is ops.add else (a - c, b - d)


@frozen
class Rows:
    """All steps' slices: `count` different rows of `dim`, `step` apart, from `start` on."""

    dim: int
    start: Size
    count: Size
    step: int
    backwards: bool
    trips: Size
    each: tuple[Size, ...]  # The sizes of one step's slice.
    width: Size  # How many of the rows are in it.

    def read(self, whole: Value) -> Value:
        """Each step's slice, stacked."""
        self._check(whole)
        rows = ops.window(whole, self.dim, self.start, self.count, self.step)
        if self.width != 1:
            rows = ops.reshape(rows, replace_at(rows.sizes, self.dim, self.trips, self.width))
        rows = ops.reshape(move_dim(rows, self.dim, 0), (self.trips, *self.each))
        return ops.flip(rows, [0]) if self.backwards else rows

    def write(self, whole: Value, stacked: Value) -> Value:
        """`whole` with each step's slice replaced."""
        self._check(whole)
        rows = ops.flip(stacked, [0]) if self.backwards else stacked
        inner = [self.width] if self.width != 1 else []
        rows = ops.reshape(rows, (self.trips, *replace_at(whole.sizes, self.dim, *inner)))
        rows = ops.reshape(
            move_dim(rows, 0, self.dim), replace_at(whole.sizes, self.dim, self.count)
        )
        return ops.window_scatter(whole, rows, self.dim, self.start, self.step)

    def margins(self, size: Size) -> tuple[Size, Size]:
        """How many rows of `size` lie before the first and after the last."""
        return self.start, size - self.start - (self.count - 1) * self.step - 1

    def _check(self, whole: Value) -> None:
        for margin in self.margins(whole.sizes[self.dim]):
            if not facts().proves_at_most(0, margin):
                message = f"a loop's index runs out of dimension {self.dim}"
                ops.assert_(ops.ge(margin, 0), message=message, protects=True)


def rows_of(loop: Loop, node: Node | None) -> Rows | None:
    """The rows that a select, a window or a scatter of either visits, in a counted loop's body."""
    if node is None or node.block is not loop.body:
        return None
    if node.op in (ops.select, ops.window):
        piece, place = node.output, node.inputs[1:]
    elif node.op in (ops.select_scatter, ops.window_scatter):
        piece, place = node.inputs[1], node.inputs[2:]
    else:
        return None
    if not is_plain(node) or (line := linear_in_index(loop, place[1])) is None:
        return None
    (stride, first), dim, trips = line, place[0].literal, loop.trips
    width = piece.sizes[dim] if len(place) > 2 else 1
    if width == 1 and isinstance(stride, int) and stride:
        backwards, step = stride < 0, abs(stride)
    elif stride != 0 and width in (stride, -stride) and place[-1].literal == 1:
        backwards, step = width != stride, 1
    else:
        return None
    from_data = {symbol for symbol in symbols_of(stride, first, width) if symbol.hint is None}
    if from_data and from_data & symbols_bound_in(loop):
        return None
    start = first + stride * (trips - 1) if backwards else first
    rows = Rows(dim, start, trips * width, step, backwards, trips, piece.sizes, width)
    at_most, size = loop.body.graph.facts.proves_at_most, node.inputs[0].sizes[dim]
    if any(at_most(margin, -1) for margin in rows.margins(size)):
        return None
    # With no trips nothing is out of range, so then the window must not be either.
    return rows if loop.always_runs or (at_most(0, start) and at_most(start, size)) else None


def sliced_input(loop: Loop, value: Value) -> tuple[Value, Rows] | None:
    """The outer tensor that `value` is a moving slice of, if it is one."""
    node = value.node
    if node is None or node.op not in (ops.select, ops.window) or node.inputs[0].block is loop.body:
        return None
    rows = rows_of(loop, node)
    return (node.inputs[0], rows) if rows else None


def is_wasteful_to_stack(loop: Loop, row: Value) -> bool:
    """A row of zeros but for a few moving elements, in a loop that runs again and again."""
    assert loop.node.block is not None
    is_inner = any(outer.op is ops.loop for outer in loop.node.block.enclosing())
    return is_inner and _has_few_elements(row)


def _has_few_elements(row: Value, depth: int = _DEEPEST_INDEX) -> bool:
    if row.node is not None and is_plain_sum(row.node) and depth:
        return all(_has_few_elements(term, depth - 1) for term in row.node.inputs[:2])
    scatter = scatter_into_zeros(row)
    return scatter is not None and not all(value.is_constant for value in scatter.inputs[2:])
