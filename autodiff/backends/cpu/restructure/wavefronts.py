"""Two loops that fill a table run by anti-diagonals, whose cells share vectors.

Rows are taken in bands, so that each lane streams along a row of its own. The work of a row is
cut into *stages*. A stage does column `c` of row `r` on the diagonal `r * skew + lag + c`.
"""

import functools
from collections import Counter
from collections.abc import Iterable

import torch
from attrs import evolve

from autodiff.backends.cpu.restructure.skewing import Stage, Timing, find_timing
from autodiff.ir import ops
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, Symbol, size_max, size_min, symbols_of
from autodiff.kernels import description as kir
from autodiff.kernels.cost import points
from autodiff.kernels.substitution import Substitution

_BAND = 32
_FEWEST_ROWS = 8
_NARROW = 12  # Points of a step's typical nest, up to which it cannot keep the vectors busy.
_BORDER = 4  # Columns by which a nest along a row may be longer or shorter than the inner loop.
_LINE, _SETS, _WAYS = 16, 64, 3  # Of the first cache: elements, and the ways that a table may take.


def run_by_diagonals(program: kir.Program) -> None:
    nested = (body for statement in kir.walk(program.body) for body in kir.bodies(statement))
    for body in [program.body, *nested]:
        for at, outer in enumerate(body):
            if isinstance(outer, kir.Repeat):
                inner = [each for each in outer.body if isinstance(each, kir.Repeat)]
                if len(inner) == 1 and _are_narrow(outer, inner[0]):
                    body[at] = _by_diagonals(outer, inner[0], _own_buffers(program, outer)) or outer


def _are_narrow(outer: kir.Repeat, inner: kir.Repeat) -> bool:
    nests = [statement for statement in inner.body if isinstance(statement, kir.Nest)]
    if not nests or len(nests) < len(inner.body) or not (outer.is_counted and inner.is_counted):
        return False
    if outer.index in symbols_of(inner.index.extent) or kir.bound_in(outer.body):
        return False
    if any(nest.scatters(store) for nest in nests for store in nest.stores):
        return False
    typical = sorted(map(points, nests))[(len(nests) - 1) // 2]
    return typical <= _NARROW and all(
        estimate(x.index.extent) >= _FEWEST_ROWS for x in (outer, inner)
    )


def _own_buffers(program: kir.Program, loop: kir.Repeat) -> list[kir.Buffer]:
    """The temporaries of one step. The loop's state is not among them: the prologue writes it."""

    def uses(body: Iterable[kir.Statement]) -> Counter[kir.Buffer]:
        return Counter(a.buffer for each in kir.walk(body) for a in kir.own_accesses(each))

    everywhere, passed = uses(program.body), {*program.inputs, *program.outputs}
    return [b for b, count in uses(loop.body).items() if count == everywhere[b] and b not in passed]


def _by_diagonals(outer: kir.Repeat, inner: kir.Repeat, own: list[kir.Buffer]) -> kir.Repeat | None:
    row = kir.Axis("row", outer.index.extent)
    for along_rows in (False, True):
        stages = _stages(outer, inner, row, along_rows)
        if timing := find_timing(stages, row, set(own)):
            return evolve(_in_bands(stages, row, timing, own), prologue=outer.prologue)
    return None


def _stages(outer: kir.Repeat, inner: kir.Repeat, row: kir.Axis, along_rows: bool) -> list[Stage]:
    """With `along_rows`, a nest over a whole row goes a column at a time, like the inner loop."""

    def in_order(index: kir.Axis, step: kir.Axis, reverse: bool) -> dict[Symbol, Size]:
        return {index: index.extent - 1 - step.size if reverse else step.size}

    def stage(body: list[kir.Statement], index: kir.Axis | None = None) -> Stage:
        column = kir.Axis("column", index.extent if index else 1)
        values = in_order(outer.index, row, outer.reverse)
        values.update(in_order(index, column, inner.reverse) if index else {})
        return Stage(column, Substitution(values).statements(body))

    def other(statement: kir.Statement) -> Stage:
        if along_rows and isinstance(statement, kir.Nest):
            if axis := _axis_along_row(statement, inner.index.extent):
                rest = tuple(each for each in statement.axes if each is not axis)
                return stage([evolve(statement, axes=rest)], axis)
        return stage([statement])

    at = outer.body.index(inner)
    before, after = [*outer.body[:at], *inner.prologue], outer.body[at + 1 :]
    return [*map(other, before), stage(inner.body, inner.index), *map(other, after)]


def _axis_along_row(nest: kir.Nest, columns: Size) -> kir.Axis | None:
    for axis in reversed(nest.axes):
        if isinstance(extra := axis.extent - columns, int) and abs(extra) <= _BORDER:
            moves = all(axis in symbols_of(store.target.offset) for store in nest.stores)
            return axis if moves and not any(map(nest.scatters, nest.stores)) else None
    return None


def _in_bands(
    stages: list[Stage], row: kir.Axis, timing: Timing, own: list[kir.Buffer]
) -> kir.Repeat:
    rows, widest = row.extent, max((stage.column.extent for stage in stages), key=estimate)
    height = min(_BAND, 1 << max(estimate(rows) // 2, _FEWEST_ROWS).bit_length() - 1)
    skew = _spread_over_sets(timing.skew, estimate(widest), height)
    band = kir.Axis("band", (rows + height - 1) // height, hint=1)
    count = size_min(height, rows - band.size * height)
    ends = [lag + stage.column.extent for stage, lag in zip(stages, timing.lags, strict=True)]
    length = (count - 1) * skew + functools.reduce(size_max, ends)
    diagonal = kir.Axis("diagonal", length, hint=min((height - 1) * skew, estimate(widest) - 1))
    copies = {buffer: _for_each_row(buffer, height) for buffer in own}

    def on_diagonal(stage: Stage, lag: Size) -> kir.Statement:
        ahead, columns = diagonal.size - lag, stage.column.extent
        top = size_max((ahead - columns + skew) // skew, 0)
        lane = kir.Axis("lane", size_min(count, ahead // skew + 1) - top)
        number = top + lane.size

        def move(access: kir.Access) -> kir.Access:
            buffer, offset = access
            is_own = buffer in copies
            return kir.Access(copies[buffer], number * buffer.length + offset) if is_own else access

        column = 0 if columns == 1 else ahead - number * skew
        values: dict[Symbol, Size] = {row: band.size * height + number, stage.column: column}
        body = Substitution(values, move).statements(stage.body)
        if columns == 1:
            return kir.counted(lane, body)
        is_due = kir.scalar(ops.gt, torch.bool, kir.from_size(lane.extent), kir.from_size(0))
        return kir.Branch(is_due, [evolve(nest, axes=(*nest.axes, lane)) for nest in body], [])

    return kir.counted(band, [kir.counted(diagonal, list(map(on_diagonal, stages, timing.lags)))])


def _for_each_row(buffer: kir.Buffer, height: int) -> kir.Buffer:
    is_dense = buffer.sizes or buffer.length == 1
    return kir.Buffer(
        buffer.dtype, buffer.length * height, (height, *buffer.sizes) if is_dense else ()
    )


def _spread_over_sets(least: int, columns: int, height: int) -> int:
    """A skew at which a diagonal's cells do not all compete for the same few sets of the cache."""

    def crowding(skew: int) -> int:
        pitches = (columns + border - skew for border in (0, 1, 2))
        sets = (Counter(row * pitch // _LINE % _SETS for row in range(height)) for pitch in pitches)
        return max(_WAYS, *(max(each.values()) for each in sets))

    return min([least, *(n for n in (least + 4, least + 8) if columns >= 64 * n)], key=crowding)
