"""Divide a program into tasks: runs of statements that threads do a tile of rows at a time."""

from __future__ import annotations

import math
from typing import Any

from attrs import Factory, define, evolve

from autodiff.ir.sizes import Size
from autodiff.kernels.cpu.accumulators import place_accumulators
from autodiff.kernels.cpu.loop_order import linear_step, plan_sweep
from autodiff.kernels.cpu.packing import Pack, PlannedProduct, plan_products
from autodiff.kernels.cpu.target import Target
from autodiff.kernels.description import (
    Axis,
    Branch,
    Buffer,
    Footprint,
    Nest,
    Program,
    Repeat,
    Statement,
    bodies,
    estimate,
    own_reads,
    walk,
)
from autodiff.kernels.rows import RowSplit, loop_splits, row_axes, work

WORK_PER_THREAD = 6000  # Cycles that pay for waking one.
_TILE_BYTES = 24 << 10
_PRODUCT_ROWS = 48  # Of a tile, so that each panel is fetched for enough of them.
_PACKED_BYTES = 4 << 20
_MOST_STATEMENTS = 32
_LOOK_AHEAD = 12


@define(eq=False)
class Task:
    """One function. Without `rows` it is called once; with them, for each tile."""

    body: list[Any]
    rows: Size | None = None
    granule: int = 1
    tile: int = 0
    work: int = 0
    axes: dict[Any, Axis | None] = Factory(dict)
    # Each thread has its own copy of these. A span says that it holds only the tile's share.
    private: dict[Buffer, Size | None] = Factory(dict)


@define(eq=False)
class PlannedRepeat(Repeat):
    step_work: int  # Says how often to look for Ctrl-C.


def schedule(program: Program, target: Target, threads: int) -> list[Any]:
    """Tasks, and the loops and branches whose bodies hold several."""
    plan_products(program.body, target)
    return _Scheduler(program, target, threads).steps(program.body)


class _Scheduler:
    def __init__(self, program: Program, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self.outputs = set(program.outputs)
        self.footprints = {s: Footprint.of(s) for s in walk(program.body)}
        self.readers: dict[Buffer, set[Statement]] = {}
        for statement in walk(program.body):
            touched = {access.buffer for access in own_reads(statement)}
            if not bodies(statement):
                touched |= self.footprints[statement].writes
            for buffer in touched:
                self.readers.setdefault(buffer, set()).add(statement)

    def steps(self, statements: list[Statement]) -> list[Any]:
        steps: list[Any] = []
        pending = statements[::-1]
        while pending:
            first = pending.pop()
            heavy = work(first) >= WORK_PER_THREAD
            if heavy and (split := self.split(first)):
                early, members, split = self.grow(first, split, pending)
                steps += [*self.steps(early), *self.tiled(members, split)]
            elif heavy and any(self.splits_inside(body) for body in bodies(first)):
                steps.append(self.with_bodies(first, self.steps))
            else:
                steps.append(Task(self.ordered([first], None)))
        return _join_serial(steps)

    def splits_inside(self, body: list[Statement]) -> bool:
        return any(not bodies(s) and work(s) >= 2 * WORK_PER_THREAD for s in walk(body))

    def with_bodies(self, statement: Any, change: Any) -> Any:
        first, second = map(change, bodies(statement))
        if isinstance(statement, Branch):
            return evolve(statement, then=first, otherwise=second)
        head = statement.index, statement.trips, statement.reverse, statement.condition
        return PlannedRepeat(*head, first, second, sum(map(work, statement.body)))

    def is_local(self, buffer: Buffer, split: RowSplit) -> bool:
        return buffer not in self.outputs and all(s in split.axes for s in self.readers[buffer])

    def split(self, statement: Statement) -> RowSplit | None:
        if isinstance(statement, Repeat):
            return self.split_loop(statement)
        return self.split_leaf(statement)

    def split_loop(self, loop: Repeat) -> RowSplit | None:
        read = self.footprints[loop].reads
        for split in loop_splits(loop):
            # Every thread writes a repeated statement's results: fine only if none reads them.
            if any(b in read and not self.is_local(b, split) for b in split.repeated):
                continue
            if any(
                axis is not None and self.granule_of(s, axis) > 1 for s, axis in split.axes.items()
            ):
                continue
            rows = estimate(split.rows)
            across_lanes = any(
                isinstance(s, Nest) and s.axes == (axis,) for s, axis in split.axes.items()
            ) and all(not isinstance(s, Nest) or len(s.axes) <= 1 for s in split.axes)
            if rows >= (32 if across_lanes else 2):
                return split
        return None

    def split_leaf(self, statement: Statement) -> RowSplit | None:
        best, best_parts = None, 1
        for axis in self.candidates(statement):
            split = RowSplit(axis.extent)
            parts = estimate(axis.extent) // self.granule_of(statement, axis)
            if parts > best_parts and split.add(statement, axis):
                if split.totals and estimate(axis.extent) < 8 * self.threads:
                    parts = 2  # Adding up each thread's sums would cost as much as the work.
                elif self.is_even(parts):
                    return split
                best, best_parts = split, parts
        return best

    def is_even(self, parts: int) -> bool:
        return parts % self.threads == 0 or parts >= 6 * self.threads

    def candidates(self, statement: Statement) -> list[Axis]:
        if isinstance(statement, Pack):
            return [statement.axes[0]]
        axes = row_axes(statement)
        if isinstance(statement, PlannedProduct) and statement.row in axes:
            few_rows = estimate(statement.row.extent) < 6 * self.threads
            if statement.source in ("rows", "columns") or few_rows:  # Each tile would pack again.
                axes = [*(axis for axis in axes if axis is not statement.row), statement.row]
        return axes

    def granule_of(self, statement: Statement, axis: Axis) -> int:
        """Panels are not cut."""
        if isinstance(statement, Pack) or (
            isinstance(statement, PlannedProduct) and axis is statement.column
        ):
            return statement.kernel.width
        return 1

    def grow(
        self, first: Statement, split: RowSplit, pending: list[Statement]
    ) -> tuple[list[Statement], list[Statement], RowSplit]:
        """Take from `pending` what can share the tiles, and what should run before them."""
        members, early, skipped = [first], [], []
        inside, behind = Footprint.of(first), Footprint(set(), set())
        packed = 0
        by_panels = isinstance(first, PlannedProduct) and split.axes[first] is first.column
        while pending and len(skipped) < _LOOK_AHEAD and len(members) < _MOST_STATEMENTS:
            if isinstance(first, Pack) or by_panels:
                break
            statement = pending.pop()
            footprint = self.footprints[statement]
            free = not footprint.conflicts(behind)
            if free and isinstance(statement, Pack) and not footprint.conflicts(inside):
                panels = statement.stores[0].target.buffer
                packed += estimate(panels.length) * panels.dtype.itemsize
            is_light = isinstance(statement, Pack) or work(statement) < WORK_PER_THREAD
            # After a loop comes only what reads its state, which can then be each thread's own.
            wanted = footprint.touches(inside)
            if isinstance(first, Repeat):
                wanted = not footprint.reads.isdisjoint(Footprint.of(*first.prologue).writes)
            wider = self.joined(split, statement) if free and wanted else None
            if wider and (wider.rows == split.rows or not isinstance(first, Repeat)):
                split = wider
                members.append(statement)
                inside.add(footprint)
            elif free and is_light and packed <= _PACKED_BYTES and not footprint.conflicts(inside):
                early.append(statement)
            else:
                skipped.append(statement)
                behind.add(footprint)
        pending += reversed(skipped)
        return early, members, split

    def joined(self, split: RowSplit, statement: Statement) -> RowSplit | None:
        if isinstance(statement, Pack) or bodies(statement):
            return None
        for axis in self.candidates(statement):
            if isinstance(statement, PlannedProduct) and axis is not statement.batch:
                if axis is statement.column or statement.source in ("rows", "columns"):
                    continue
            elif split.slabs.keys().isdisjoint(self.footprints[statement].reads & split.split):
                if axis is not self.candidates(statement)[0]:
                    continue  # Nothing is gained that would make up for walking across the grain.
            wider = split.copy()
            if wider.add(statement, axis):
                if wider.rows == split.rows or self.is_even(estimate(wider.rows)):
                    return wider
        return None

    def tiled(self, members: list[Statement], split: RowSplit) -> list[Any]:
        task = Task([], split.rows, work=sum(map(work, members)))
        for buffer in split.slabs:
            span = split.tile_only_span(buffer)
            if (span is not None or buffer in split.repeated) and self.is_local(buffer, split):
                task.private[buffer] = span
        task.granule, task.tile = self.tile_rows(split, task)
        before: list[Nest] = []
        after: list[Nest] = []
        task.body = self.ordered(members, (split, task, before, after))
        return [Task(self.ordered(before, None)), task, Task(self.ordered(after, None))]

    def tile_rows(self, split: RowSplit, task: Task) -> tuple[int, int]:
        rows = max(estimate(split.rows), 1)
        granule, least = 1, 1
        for statement, axis in split.axes.items():
            if axis is None:
                continue
            scale = max(estimate(axis.extent) // rows, 1)
            wanted = self.granule_of(statement, axis)
            if isinstance(statement, PlannedProduct):
                if axis is statement.row:
                    least = max(least, -(-_PRODUCT_ROWS // scale))
            elif isinstance(statement, Nest) and wanted == 1 and rows * scale >= 16 * self.threads:
                offsets = [a.offset for a in own_reads(statement)] + [
                    store.target.offset for store in statement.stores
                ]
                if len(statement.axes) == 1 or any(linear_step(o, axis) == 1 for o in offsets[-1:]):
                    wanted = 16  # Whole vectors.
            granule = math.lcm(granule, wanted // math.gcd(wanted, scale))
        row_bytes = sum(
            estimate(span) // rows * buffer.dtype.itemsize
            for buffer in split.split
            if (span := split.tile_only_span(buffer)) is not None and len(self.readers[buffer]) > 1
        )
        if not row_bytes and least == 1 and not task.private:
            return granule, 1 << 40
        tile = max(_TILE_BYTES // max(row_bytes, 1), least)
        return granule, -(-tile // granule) * granule

    def ordered(self, statements: list[Any], tiling: Any) -> list[Any]:
        """The statements with their loops chosen, and with their accumulators in place."""
        split, task, before, after = tiling or (None, None, [], [])
        result: list[Any] = []
        for statement in statements:
            axis = split.axes[statement] if split else None
            if bodies(statement):
                planned = [self.with_bodies(statement, lambda body: self.ordered(body, tiling))]
            elif isinstance(statement, (PlannedProduct, Pack)):
                planned = [statement]
            else:
                tile = 0
                if axis is not None:
                    rows = max(estimate(split.rows), 1)
                    share = min(task.tile, -(-rows // self.threads))
                    tile = -(-share // task.granule) * task.granule * estimate(axis.extent) // rows
                sweep = plan_sweep(statement, self.target, axis, tile)
                around = place_accumulators(sweep, axis, task is not None and axis is None)
                if task is not None:
                    task.private.update(dict.fromkeys(around.private))
                before += around.before_all
                after += around.after_all
                planned = [
                    *(plan_sweep(nest, self.target, axis, tile) for nest in around.before_tile),
                    sweep,
                    *(plan_sweep(nest, self.target, axis, tile) for nest in around.after_tile),
                ]
            if task is not None:
                task.axes.update(dict.fromkeys(planned, axis))
            result += planned
        return result


def _join_serial(steps: list[Any]) -> list[Any]:
    joined: list[Any] = []
    for step in steps:
        serial = isinstance(step, Task) and step.rows is None
        last = joined[-1] if joined else None
        if serial and isinstance(last, Task) and last.rows is None and len(last.body) < 8:
            last.body += step.body
        elif not serial or step.body:
            joined.append(step)
    return joined
