"""A loop over the last axis of its inputs or outputs runs in blocks of steps, on copies of them.

A step of `x[:, t]` touches a cache line in every row, and uses one element of each. A block's copy
reads whole lines, and is free to have the rows adjacent.
"""

from typing import NamedTuple

from attrs import evolve

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, contiguous_strides, product, size_min, symbols_of
from autodiff.kernels import description as kir
from autodiff.kernels.addresses import step_along, unravel
from autodiff.kernels.cost import points
from autodiff.kernels.substitution import Substitution

_SHORT_STEP_BYTES = 32  # Of each row. A longer step makes good use of its cache lines.
_RUN_BYTES = 2048  # Of each row, in one block.
_FEWEST_ROWS = 4
_FEWEST_STEPS = 8  # In a block, and two blocks at least.
_MOST_BYTES = 1 << 20  # Of a block's copy.


class _Window(NamedTuple):
    """What a step uses of a buffer: along `dim`, `reach` elements from `start` on. Any other
    dimension is used whole, unless it has an index in `fixed`."""

    buffer: kir.Buffer
    dim: int
    start: Size
    reach: int
    fixed: dict[int, Size]

    def sizes(self, steps: Size) -> list[Size]:
        """Of the part that so many steps use."""
        sizes = [1 if dim in self.fixed else n for dim, n in enumerate(self.buffer.sizes)]
        sizes[self.dim] = steps + self.reach - 1
        return sizes

    @property
    def step_bytes(self) -> int:
        return estimate(product(self.buffer.sizes[self.dim + 1 :])) * self.buffer.dtype.itemsize


def stage_strided_steps(program: kir.Program) -> None:
    outputs = {buffer for buffer in program.outputs if buffer not in program.orders}
    _stage_all(program.body, set(program.inputs), outputs)


def _stage_all(
    body: list[kir.Statement], inputs: set[kir.Buffer], outputs: set[kir.Buffer]
) -> None:
    for at, statement in enumerate(body):
        for inner in kir.bodies(statement):
            _stage_all(inner, inputs, outputs)
        if isinstance(statement, kir.Repeat) and statement.is_counted:
            if windows := _windows(statement, inputs, outputs):
                body[at] = _in_blocks(statement, windows, inputs)


def _windows(loop: kir.Repeat, inputs: set[kir.Buffer], outputs: set[kir.Buffer]) -> list[_Window]:
    if estimate(loop.index.extent) < 2 * _FEWEST_STEPS or kir.bound_in(loop.body):
        return []
    uses: dict[kir.Buffer, dict[Size, kir.Statement]] = {}
    inner = set(kir.axes_in(loop.body))
    for statement in kir.walk(loop.body):
        for buffer, offset in kir.own_accesses(statement):
            if buffer.sizes and (buffer in inputs or buffer in outputs):
                uses.setdefault(buffer, {})[offset] = statement
    if any(loop.index in symbols_of(axis.extent) for axis in inner):
        return []
    found = []
    for buffer, users in uses.items():
        nests = [user for user in users.values() if isinstance(user, kir.Nest)]
        if len(nests) == len(users) and (window := _window(buffer, list(users), loop, inner)):
            count = estimate(product(window.sizes(2 - window.reach)))
            rows = count * buffer.dtype.itemsize // window.step_bytes
            is_used = (
                2 * sum(map(points, nests)) >= count if buffer in inputs else _fills(loop, window)
            )
            is_small = count * buffer.dtype.itemsize * _FEWEST_STEPS <= _MOST_BYTES
            found += [window] if rows >= _FEWEST_ROWS and is_used and is_small else []
    return found


def _window(
    buffer: kir.Buffer, offsets: list[Size], loop: kir.Repeat, inner: set[kir.Axis]
) -> _Window | None:
    step = step_along(offsets[0], loop.index)
    if not isinstance(step, int) or not 0 < step * buffer.dtype.itemsize < _SHORT_STEP_BYTES:
        return None
    strides = zip(buffer.sizes, contiguous_strides(buffer.sizes), strict=True)
    dims = [dim for dim, (size, stride) in enumerate(strides) if size != 1 and stride == step]
    indices = [index for offset in offsets if (index := unravel(offset, buffer.sizes))]
    if not dims or len(indices) < len(offsets):
        return None
    (dim,), fixed = dims, {}
    first = indices[0][dim] - loop.index.size
    shifts = [shift for i in indices if isinstance(shift := i[dim] - indices[0][dim], int)]
    if len(shifts) < len(indices) or max(shifts) - min(shifts) > _FEWEST_STEPS:
        return None
    if kir.computed_in(first) or not kir.free_symbols(first).isdisjoint({loop.index, *inner}):
        return None
    for other, along in enumerate(zip(*indices, strict=True)):
        if other != dim and any(loop.index in kir.free_symbols(index) for index in along):
            return None
        if other < dim and len(set(along)) == 1 and kir.free_symbols(along[0]).isdisjoint(inner):
            fixed.update({} if kir.computed_in(along[0]) else {other: along[0]})
    return _Window(buffer, dim, first + min(shifts), max(shifts) - min(shifts) + 1, fixed)


def _fills(loop: kir.Repeat, window: _Window) -> bool:
    """Whether every step writes all of its window, each element once."""
    written: dict[object, Size] = {}
    for nest in (statement for statement in loop.body if isinstance(statement, kir.Nest)):
        for store in nest.stores:
            if store.target.buffer is window.buffer and not nest.scatters(store):
                moving = kir.free_symbols(store.target.offset)
                count = product(axis.extent for axis in nest.axes if axis in moving)
                written[store.writer] = written.get(store.writer, 0) + count
    return window.reach == 1 and product(window.sizes(1)) in written.values()


def _in_blocks(loop: kir.Repeat, windows: list[_Window], inputs: set[kir.Buffer]) -> kir.Repeat:
    trips = loop.index.extent
    widest = max(estimate(product(w.sizes(1))) * w.buffer.dtype.itemsize for w in windows)
    run = _RUN_BYTES // max(window.step_bytes for window in windows)
    most = max(min(run, _MOST_BYTES // widest, estimate(trips) // 2), _FEWEST_STEPS)
    length = 1 << most.bit_length() - 1
    block = kir.Axis("block", (trips + length - 1) // length, hint=1)
    step = kir.Axis("t", size_min(length, trips - block.size * length))
    now = Substitution({loop.index: block.size * length + step.size})
    first = Substitution({loop.index: block.size * length})
    stages: dict[kir.Buffer, tuple[_Window, kir.Strided]] = {}
    before: list[kir.Statement] = []
    after: list[kir.Statement] = []
    for window in windows:
        source, sizes = window.buffer, tuple(window.sizes(length))
        buffer = kir.Buffer(source.dtype, product(sizes), sizes)
        stage = kir.Strided(buffer, 0, contiguous_strides(sizes))
        stages[source] = window, stage
        axes, index = kir.domain_of(window.sizes(step.extent))
        corner = _corner(window, first.size(window.start + loop.index.size))
        whole = kir.Strided(source, 0, contiguous_strides(source.sizes))
        ends = stage.at(index), whole.at([i + at for i, at in zip(index, corner, strict=True)])
        target, origin = ends if source in inputs else ends[::-1]
        copy = kir.Nest(axes, [kir.Store(target, kir.load(origin), writer=object())])
        (before if source in inputs else after).append(copy)

    def move(access: kir.Access) -> kir.Access:
        if access.buffer not in stages:
            return access
        window, stage = stages[access.buffer]
        index = unravel(access.offset, access.buffer.sizes)
        assert index is not None
        corner = _corner(window, window.start + loop.index.size - step.size)
        return stage.at([i - at for i, at in zip(index, corner, strict=True)])

    body = now.statements(Substitution(move=move).statements(loop.body))
    steps = kir.counted(step, body, loop.reverse)
    return evolve(
        kir.counted(block, [*before, steps, *after], loop.reverse), prologue=loop.prologue
    )


def _corner(window: _Window, start: Size) -> list[Size]:
    at = {**window.fixed, window.dim: start}
    return [at.get(dim, 0) for dim in range(len(window.buffer.sizes))]
