"""A task: statements with their loops chosen, and the tiles that they are cut into."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from attrs import Factory, define

from autodiff.backends.cpu.schedule.accumulators import place_accumulators
from autodiff.backends.cpu.schedule.loop_order import RowTile, plan_sweep
from autodiff.backends.cpu.schedule.packing import Pack, PlannedProduct
from autodiff.backends.cpu.schedule.private import Own, ThreadShare, in_share, share_of
from autodiff.backends.cpu.target import Target
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, Symbol, fixed_bound
from autodiff.kernels import description as kir
from autodiff.kernels.addresses import step_along
from autodiff.kernels.cost import LANES, points, runs_of_leaves, trips, work
from autodiff.kernels.rows import RowSplit
from autodiff.kernels.substitution import Substitution

WHOLE_SHARE = 1 << 40  # The tile of a task that gains nothing from small ones.
WORK_BETWEEN_POLLS = 1 << 24
_EMPTY_STEP = 8
_GROWTH = 16  # Of a tensor, before its code is scheduled again.
_TILE_BYTES = 24 << 10  # Leaves room in the first cache.
_POINT_BYTES = 4
_PRODUCT_ROWS = 48  # Of a tile, so that each panel is fetched for enough of them.


@define(eq=False)
class Task:
    """One function. Without `rows` it is called once; with them, for each tile."""

    body: list[Any]
    rows: Size | None = None
    granule: int = 1  # Each thread's first row is a multiple of it.
    tile: int = 0  # The most rows in one call.
    work: int = 0
    axes: dict[Any, kir.Axis | None] = Factory(dict)  # What each statement is cut along.
    private: dict[kir.Buffer, ThreadShare] = Factory(dict)  # Each thread has its own copy of these.
    # If statements are not cut, a tile is one row, and these symbols with their extents unravel it.
    coordinates: list[tuple[Symbol, Size]] = Factory(list)


@define(eq=False)
class PlannedRepeat(kir.Repeat):
    step_work: int | None  # What a step counts towards a poll. None in a loop too short to poll.


def with_bodies(statement: Any, change: Callable[[list[Any]], list[Any]]) -> Any:
    """As `kir.with_bodies`, but a loop learns how often to poll."""
    new = kir.with_bodies(statement, change)
    if not isinstance(new, kir.Repeat):
        return new
    head = new.index, new.trips, new.reverse, new.condition
    step_work = None if _is_short(statement) else _unpolled_work(statement.body) + _EMPTY_STEP
    return PlannedRepeat(*head, new.prologue, new.body, step_work)


def _is_short(loop: kir.Repeat) -> bool:
    """Whether it ends soon in every call, whatever the sizes and the data."""
    if (steps := fixed_bound(loop.index.extent)) is None:
        return False
    inner = (s for s in kir.walk(loop.body) if isinstance(s, kir.Repeat))
    step_work = _unpolled_work(loop.body) + _EMPTY_STEP
    return steps * step_work < WORK_BETWEEN_POLLS and all(map(_is_short, inner))


def _unpolled_work(statements: list[Any]) -> int:
    """The work outside the loops that poll. Sizes that may grow count for more than they are."""
    total = 0
    for statement in statements:
        if isinstance(statement, kir.Repeat):
            steps = estimate(statement.index.extent) if _is_short(statement) else 0
            total += _unpolled_work(statement.prologue)
            total += steps and steps * (_unpolled_work(statement.body) + _EMPTY_STEP)
        elif kir.bodies(statement):
            total += max(map(_unpolled_work, kir.bodies(statement)))
        elif all(fixed_bound(axis.extent) is not None for axis in statement.axes):
            total += work(statement)
        else:
            total += max(work(statement) * _GROWTH, WORK_BETWEEN_POLLS >> 10)
    return total


def panel_width(statement: kir.Statement, axis: kir.Axis | None) -> int:
    """What a tile along `axis` must be a multiple of: panels are not cut."""
    if isinstance(statement, PlannedProduct):
        return statement.kernel.width if axis is statement.column else 1
    return statement.kernel.width if isinstance(statement, Pack) else 1


def serial_task(statements: list[Any], target: Target, runs: int = 1) -> Task:
    task = Task([])
    task.body = Planner(task, None, target, 1).plan(statements, runs)
    return task


def tiled_task(
    statements: list[Any],
    split: RowSplit,
    own: Own,
    target: Target,
    threads: int,
    runs: int,
) -> tuple[list[kir.Nest], Task, list[kir.Nest]]:
    """The task, between the nests that start and finish its sums across the rows."""
    task = Task([], split.rows, work=sum(map(work, statements)))
    private = own.local
    tile = _tile_rows(split, private)
    task.granule = _granule(statements, split, tile, threads)
    if isinstance(split.rows, int) and private:
        tile = min(tile, -(-split.rows // threads))
    task.tile = -(-tile // task.granule) * task.granule
    task.private = {buffer: share_of(buffer, split, task.tile) for buffer in private}
    planner = Planner(task, split, target, threads)
    task.body = planner.plan_on_copies(statements, own.published, runs)
    return planner.before, task, planner.after


def _scale(split: RowSplit, axis: kir.Axis) -> int:
    """How many indices of the axis make one row."""
    return max(estimate(axis.extent) // max(estimate(split.rows), 1), 1)


def _runs_along(statement: kir.Statement, axis: kir.Axis | None) -> bool:
    """Whether it is a nest whose vectors are likely to lie along the axis."""
    if axis is None or type(statement) is not kir.Nest:
        return False
    steps = [step_along(access.offset, axis) for access in kir.own_accesses(statement)]
    return len(statement.axes) == 1 or 2 * steps.count(1) > len(steps) - steps.count(0)


def rows_are_lanes(statements: list[Any], split: RowSplit) -> bool:
    works = {leaf: work(leaf) * runs for leaf, runs in runs_of_leaves(statements)}
    along = sum(n for leaf, n in works.items() if _runs_along(leaf, split.axes[leaf]))
    return 2 * along > sum(works.values())


def _granule(statements: list[Any], split: RowSplit, tile: int, threads: int) -> int:
    """Tiles hold whole panels, and whole vectors where the rows are the lanes."""
    granule, is_loop = 1, bool(kir.bodies(statements[0]))
    are_lanes = rows_are_lanes(statements, split)
    for statement, axis in split.axes.items():
        if axis is None:
            continue
        wanted = panel_width(statement, axis)
        is_long = estimate(axis.extent) >= LANES * threads
        costs_little = is_long and tile * _scale(split, axis) >= LANES
        if (costs_little or (are_lanes and (is_long or is_loop))) and _runs_along(statement, axis):
            wanted = LANES
        granule = math.lcm(granule, wanted // math.gcd(wanted, _scale(split, axis)))
    return granule


def _tile_rows(split: RowSplit, private: list[kir.Buffer]) -> int:
    """As many as keep a tile's temporaries in the cache."""
    least = [
        -(-_PRODUCT_ROWS // _scale(split, axis))
        for statement, axis in split.axes.items()
        if isinstance(statement, PlannedProduct) and axis is statement.row
    ]
    read = {access.buffer for statement in split.axes for access in kir.own_reads(statement)}
    row_bytes = sum(
        estimate(share_of(buffer, split, 1).length) * buffer.dtype.itemsize
        for buffer in split.split & read
        if buffer in private or split.has_one_span(buffer)
    )
    sweeps = [s for s in split.axes if type(s) is kir.Nest]
    if len(sweeps) > 1 and not any(map(kir.bodies, split.axes)):  # They may read the same inputs.
        most = max(map(points, sweeps))
        row_bytes = max(row_bytes, _POINT_BYTES * most // max(estimate(split.rows), 1))
    if row_bytes or private:
        return max([_TILE_BYTES // max(row_bytes, 1), 1, *least])
    return 2 * max(least) if least else WHOLE_SHARE


class Planner:
    """Turns a task's nests into sweeps. `before` and `after` must run once, round all tiles."""

    def __init__(self, task: Task, split: RowSplit | None, target: Target, threads: int) -> None:
        self.task, self.split, self.target, self.threads = task, split, target, threads
        self.before: list[kir.Nest] = []
        self.after: list[kir.Nest] = []
        self.copies: dict[kir.Buffer, kir.Buffer] = {}
        slabs = split.split.intersection(task.private) if split else ()
        self.compacted = {buffer for buffer in slabs if split and not split.has_one_span(buffer)}

    def plan_on_copies(
        self, statements: list[Any], shared: list[kir.Buffer], runs: int
    ) -> list[Any]:
        """Each thread works on copies of these single numbers, and writes them out at the end."""
        self.copies = {buffer: kir.Buffer(buffer.dtype, 1) for buffer in shared}
        self.task.private.update(dict.fromkeys(self.copies.values(), ThreadShare(1)))
        stores = [
            kir.Store(kir.Access(buffer, 0), kir.load(kir.Access(copy, 0)))
            for buffer, copy in self.copies.items()
        ]
        ending = [plan_sweep(kir.Nest((), stores), self.target)] if stores else []
        self.task.axes.update(dict.fromkeys(ending))
        return self.plan(statements, runs) + ending

    def plan(self, statements: list[Any], runs: int = 1) -> list[Any]:
        result: list[Any] = []
        for statement in statements:
            axis = self.split.axes[statement] if self.split else None
            if kir.bodies(statement):
                inner = runs * (trips(statement) if isinstance(statement, kir.Repeat) else 1)
                whole = with_bodies(statement, partial(self.plan_part, statement, runs, inner))
                planned = [Substitution(move=self.in_copy).tests(whole) if self.copies else whole]
            else:
                leaf = self.in_shares(statement, axis)
                planned = self.sweeps(leaf, axis, runs) if type(leaf) is kir.Nest else [leaf]
            self.task.axes.update(dict.fromkeys(planned, axis))
            result += planned
        return result

    def plan_part(self, whole: Any, runs: int, steps: int, part: list[Any]) -> list[Any]:
        return self.plan(part, runs if part is getattr(whole, "prologue", None) else steps)

    def in_copy(self, access: kir.Access) -> kir.Access:
        return access._replace(buffer=self.copies.get(access.buffer, access.buffer))

    def in_shares(self, leaf: Any, axis: kir.Axis | None) -> Any:
        """With its accesses to private buffers moved into the tile's part of them."""
        task = self.task
        moved = self.compacted | self.copies.keys()
        if not moved or moved.isdisjoint(access.buffer for access in kir.own_accesses(leaf)):
            return leaf

        def move(access: kir.Access) -> kir.Access:
            if access.buffer not in self.compacted:
                return self.in_copy(access)
            assert axis is not None and task.rows is not None
            inside = in_share(access, axis, task.rows, task.tile)
            assert inside is not None, "the split has checked it"
            return inside

        return Substitution(move=move).statement(leaf)

    def sweeps(self, nest: kir.Nest, axis: kir.Axis | None, runs: int) -> list[Any]:
        task, tile = self.task, None
        if task.rows is not None:
            rows = max(estimate(task.rows), 1)
            share = min(task.tile, -(-rows // self.threads))
            share = -(-share // task.granule) * task.granule
            runs *= -(-rows // share)
            if axis is not None:
                divisor = math.gcd(task.granule, kir.common_factor(task.rows))
                scale = max(estimate(axis.extent) // rows, 1)
                tile = RowTile(axis, min(share, rows) * scale, divisor * scale)
        sweep = plan_sweep(nest, self.target, tile, runs)
        is_repeated = task.rows is not None and axis is None
        around = place_accumulators(
            sweep, axis, is_repeated, self.split.totals if self.split else ()
        )
        task.private.update({buffer: ThreadShare(buffer.length) for buffer in around.private})
        self.before += around.before_all
        self.after += around.after_all
        first, last = (
            [plan_sweep(each, self.target, tile, runs) for each in nests]
            for nests in (around.before_tile, around.after_tile)
        )
        return [*first, sweep, *last]
