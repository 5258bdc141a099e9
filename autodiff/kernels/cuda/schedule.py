"""Divide a program into launches: Triton kernels, products for torch, and loops round them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
from attrs import Factory, define, evolve

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, product, proves_nonnegative, split_linear
from autodiff.kernels.cuda import tiling as tilings
from autodiff.kernels.cuda.tiling import (
    BLOCK,
    DOT_SIDE,
    ENOUGH_PROGRAMS,
    WARP,
    Share,
    Tiling,
    parts_of,
    points,
    power_of_two,
)
from autodiff.kernels.description import (
    Access,
    Axis,
    Branch,
    Buffer,
    Footprint,
    Nest,
    Product,
    Program,
    Repeat,
    Scalar,
    Statement,
    Store,
    bodies,
    computed_in,
    load,
    own_reads,
    own_writes,
    scalar,
    walk,
)
from autodiff.kernels.rows import RowSplit, loop_splits, row_axes

_POINTS_PER_LAUNCH = 8 * BLOCK  # What one program does in about the time that a launch takes.
_TERMS_PER_POINT = 8  # Multiply-adds of a product that cost as much as a point of a nest.
_PRODUCT_BLOCKS = 4  # Held at once by a product in a loop, where few programs wait on many loads.
_MOST_STATEMENTS = 16
_MINOR = 8  # A statement this many times smaller than another has no say in their tiles.
_DOT_PROGRAMS = 32  # With fewer, thin tiles on more processors beat `tl.dot`.


@define(eq=False)
class Kernel:
    """A program for each point of `grid` runs `body`; programs never read each other's results."""

    grid: list[Axis]
    body: list[Statement] = Factory(list)
    tilings: dict[Statement, Tiling] = Factory(dict)
    # Every program computes these. It has its own copy, or leaves the writing to the first.
    private: set[Buffer] = Factory(set)
    written_once: set[Buffer] = Factory(set)

    @property
    def programs(self) -> Size:
        return product(axis.extent for axis in self.grid)


@define(eq=False)
class HostLoop:
    index: Axis
    trips: Size
    reverse: bool
    body: list[Step]


Step: TypeAlias = Kernel | Product | HostLoop


def schedule(program: Program) -> list[Step]:
    return _Scheduler(program).steps(program.body, None)


def launches(steps: Sequence[Step]) -> Iterator[Kernel | Product]:
    for step in steps:
        if isinstance(step, HostLoop):
            yield from launches(step.body)
        else:
            yield step


def strides_along(access: Access, axes: Sequence[Axis]) -> tuple[list[Size], Size]:
    """The strides and the offset of a product's operand."""
    strides, offset = [], access.offset
    for axis in axes:
        stride, offset = split_linear(offset, axis)
        strides.append(stride)
    return strides, offset


class _Scheduler:
    """`guard` is the condition of the branches round some statements. Only the device knows it,
    so their kernels are always launched, and test it."""

    def __init__(self, program: Program) -> None:
        self.outputs = set(program.outputs)
        self.users: dict[Buffer, set[Statement]] = {}
        for statement in walk(program.body):
            for access in (*own_reads(statement), *own_writes(statement)):
                self.users.setdefault(access.buffer, set()).add(statement)

    def steps(self, statements: Sequence[Statement], guard: Scalar | None) -> list[Step]:
        steps: list[Step] = []
        pending = list(statements)
        while pending:
            first, taken = pending[0], 1
            if isinstance(first, Repeat):
                steps += self.loop(first, guard)
            elif isinstance(first, Branch) and _cost([first]) > _POINTS_PER_LAUNCH:
                steps += self.branch(first, guard)
            elif isinstance(first, Product) and guard is None and _is_strided(first):
                steps.append(first)
            else:
                kernel, finishers, taken = _first_kernel(pending[:_MOST_STATEMENTS])
                steps.append(_guarded(kernel, guard))
                for finisher in finishers:
                    pending.insert(_first_dependant(finisher, pending, taken), finisher)
            del pending[:taken]
        return steps

    def branch(self, branch: Branch, guard: Scalar | None) -> list[Step]:
        # The arms may overwrite what the condition reads.
        otherwise = scalar("bitwise_not", torch.bool, branch.condition)
        flags = [
            Store(Access(Buffer(torch.bool, 1), 0), _both(guard, condition))
            for condition in (branch.condition, otherwise)
        ]
        steps = self.steps([Nest((), flags)], None)
        for arm, flag in zip(bodies(branch), flags, strict=True):
            steps += self.steps(arm, load(flag.target))
        return steps

    def loop(self, loop: Repeat, guard: Scalar | None) -> list[Step]:
        """One persistent kernel, unless a step's launches would be over sooner."""
        splits = [split for split in loop_splits(loop) if self.can_repeat(loop, split)]
        split = max(splits, key=lambda split: estimate(split.rows), default=None)
        leaves = [item for item in walk(loop.body) if isinstance(item, (Nest, Product))]
        rows = 1 if split is None else max(estimate(split.rows), 1)
        fills_device = rows >= ENOUGH_PROGRAMS and not any(isinstance(s, Product) for s in leaves)
        is_light = _cost(leaves) <= _POINTS_PER_LAUNCH * len(leaves) * min(rows, ENOUGH_PROGRAMS)
        is_counted = loop.condition is None and loop.trips.op in ("const", "size")
        if is_counted and not (is_light or fills_device):
            body = self.steps(loop.body, guard)
            steps = self.steps(loop.prologue, guard)
            return [*steps, HostLoop(loop.index, loop.trips.payload, loop.reverse, body)]
        kernel, _ = _row_kernel([loop], split)
        if split is not None:
            kernel.private = {buffer for buffer in split.repeated if self.is_local(buffer, split)}
            kernel.written_once = split.repeated - kernel.private
        return [_guarded(kernel, guard)]

    def is_local(self, buffer: Buffer, split: RowSplit) -> bool:
        return buffer not in self.outputs and all(s in split.axes for s in self.users[buffer])

    def can_repeat(self, loop: Repeat, split: RowSplit) -> bool:
        """Whether each program can have its own copy of what all of them write and read."""
        return all(self.is_local(b, split) for b in split.repeated & Footprint.of(loop).reads)


def _first_dependant(nest: Nest, statements: list[Statement], start: int) -> int:
    """Put off until then, the nest interrupts no run of rows, and may share a launch."""
    footprint, stop = Footprint.of(nest), min(start + 2 * _MOST_STATEMENTS, len(statements))
    waiting = (at for at in range(start, stop) if footprint.conflicts(Footprint.of(statements[at])))
    return next(waiting, stop)


def _both(guard: Scalar | None, condition: Scalar) -> Scalar:
    return condition if guard is None else scalar("bitwise_and", torch.bool, guard, condition)


def _guarded(kernel: Kernel, guard: Scalar | None) -> Kernel:
    return kernel if guard is None else evolve(kernel, body=[Branch(guard, kernel.body, [])])


def _cost(statements: Sequence[Statement]) -> int:
    """In points of a nest, for one step of each loop."""
    return sum(
        points(item) // (_TERMS_PER_POINT if isinstance(item, Product) else 1)
        for item in walk(statements)
        if isinstance(item, (Nest, Product))
    )


def _is_strided(item: Product) -> bool:
    """Whether the host can make the operands as views. One with no strides may be a number."""
    for access in (item.left, item.right, item.result):
        strides, _ = strides_along(access, tilings.axes_of(item))
        if computed_in(access.offset) or not all(map(proves_nonnegative, strides)):
            return False
        if all(stride == 0 for stride in strides):
            return False
    return True


def _first_kernel(statements: list[Statement]) -> tuple[Kernel, list[Nest], int]:
    """A kernel, the nests that finish its reductions, and how many statements it covers."""
    first = statements[0]
    if isinstance(first, Product):
        sides = zip((first.batch, first.row, first.column), (1, 32, 64), strict=True)
        shares = {axis: parts_of(axis.extent, span) for axis, span in sides}
        kernel = Kernel([share.part for share in shares.values()])
        kernel.body = [_tiled(first, shares, kernel, [])]
        return kernel, [], 1
    small = 0
    for statement in statements:
        if isinstance(statement, (Product, Repeat)) or _cost([statement]) > _POINTS_PER_LAUNCH:
            break
        small += 1
    splits = [_longest_split(statements, axis) for axis in row_axes(first)]
    split = max(splits, key=lambda split: len(split.axes), default=None)
    if split is not None and len(split.axes) > max(small, 1):
        return *_row_kernel(statements[: len(split.axes)], split), len(split.axes)
    if small > 1 or not isinstance(first, Nest):
        return *_row_kernel(statements[:small], None), small
    tiling = tilings.spread_nest(first)
    nest, finishers = tilings.split_off_totals(first, tiling)
    return (
        Kernel([share.part for share in tiling.shares.values()], [nest], {nest: tiling}),
        finishers,
        1,
    )


def _longest_split(statements: list[Statement], first_axis: Axis) -> RowSplit:
    """Take nests for as long as they share rows, and the rows are enough to share the work."""
    split = RowSplit(first_axis.extent)
    for statement in statements:
        if not isinstance(statement, Nest):
            break
        for axis in row_axes(statement) if split.axes else [first_axis]:
            wider = split.copy()
            if wider.add(statement, axis) and _has_enough_tiles(wider):
                split = wider
                break
        else:
            break
    return split


def _split_leaves(split: RowSplit) -> dict[Nest | Product, Axis]:
    return {s: axis for s, axis in split.axes.items() if axis and isinstance(s, (Nest, Product))}


def _has_enough_tiles(split: RowSplit) -> bool:
    if split.totals and estimate(split.rows) < 2:
        return False  # Its sums would be left to a nest no smaller than itself.
    programs = estimate(split.rows) // _tile_rows(split, in_loop=False)
    heaviest = max(map(points, _split_leaves(split)))
    return programs >= ENOUGH_PROGRAMS or heaviest <= _POINTS_PER_LAUNCH * programs


def _tile_rows(split: RowSplit, in_loop: bool) -> int:
    rows, leaves = max(estimate(split.rows), 1), _split_leaves(split)
    most = max(*map(points, leaves), 1)
    # A loop's steps follow one another, so its time is least with a point for each thread.
    tile = tilings.block_for(0 if in_loop else most) * rows // most
    if split.totals:  # Each program's sums are stored, and read again.
        tile = max(tile, rows // ENOUGH_PROGRAMS, 2)
    for leaf, axis in leaves.items():
        if points(leaf) * _MINOR >= most:
            if estimate(axis.extent) == rows and tilings.least_stride(leaf, axis) == 1:
                tile = max(tile, WARP)  # Rows that are adjacent in memory are read together.
            if isinstance(leaf, Product) and rows >= DOT_SIDE * _DOT_PROGRAMS:
                tile = max(tile, DOT_SIDE)
    return power_of_two(min(tile, rows))


def _row_kernel(statements: list[Statement], split: RowSplit | None) -> tuple[Kernel, list[Nest]]:
    """A program for each tile of rows; with no split, one program for everything."""
    in_loop = isinstance(statements[0], Repeat)
    share = split and parts_of(split.rows, _tile_rows(split, in_loop))
    kernel = Kernel([share.part] if share else [])
    finishers: list[Nest] = []

    def tile(statement: Statement) -> Statement:
        if isinstance(statement, (Repeat, Branch)):
            first, second = (list(map(tile, body)) for body in bodies(statement))
            if isinstance(statement, Branch):
                return evolve(statement, then=first, otherwise=second)
            return evolve(statement, prologue=first, body=second)
        shares = {}
        if split and share and (axis := split.axes[statement]):
            shares[axis] = Share(share.part, share.span * (axis.extent // split.rows))
        return _tiled(statement, shares, kernel, finishers)

    kernel.body = list(map(tile, statements))
    return kernel, finishers


def _tiled(
    leaf: Nest | Product, shares: dict[Axis, Share], kernel: Kernel, finishers: list[Nest]
) -> Statement:
    """The statement as it runs. Its tiling is entered in the kernel."""
    if isinstance(leaf, Product):
        tiling = tilings.tile_product(leaf, shares)
        if tiling is None:
            leaf = tilings.product_as_nest(leaf)
            tiling = tilings.tile_nest(leaf, shares, _PRODUCT_BLOCKS * BLOCK)
    else:
        tiling = tilings.tile_nest(leaf, shares, BLOCK)
        leaf, rest = tilings.split_off_totals(leaf, tiling)
        finishers += rest
    kernel.tilings[leaf] = tiling
    return leaf
