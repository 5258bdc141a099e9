"""Divide a program into tasks: runs of statements that threads do a tile of rows at a time."""

from collections import Counter
from typing import Any

from autodiff.backends.cpu.schedule.packing import Pack, PlannedProduct
from autodiff.backends.cpu.schedule.private import Own
from autodiff.backends.cpu.schedule.single_rows import may_take_single_rows, single_row_task
from autodiff.backends.cpu.schedule.tasks import (
    Task,
    panel_width,
    rows_are_lanes,
    serial_task,
    tiled_task,
    with_bodies,
)
from autodiff.backends.cpu.target import Target
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import product, symbols_of
from autodiff.kernels import description as kir
from autodiff.kernels.cost import LANES, points, trips, work
from autodiff.kernels.elements import HALVES
from autodiff.kernels.rows import RowSplit, loop_splits, row_axes

WORK_PER_THREAD = 6000  # Cycles that pay for waking one.
_PACKED_BYTES = 4 << 20  # Of the panels that are made ahead of one task.
_MOST_STATEMENTS = 32  # In a tiled task.
_MOST_SERIAL_STATEMENTS = 8  # Short functions are more often equal, and so shared.
_LOOK_AHEAD = 12  # Statements that may be passed over in search of more for a task.
_MANY_PARTS = 6  # For each thread: so many that an uneven share hardly matters.
_ROWS_FOR_TOTALS = 8  # For each thread: with fewer, adding up its sums costs as much as the work.
_TERMS_PER_COPY = 2  # That repay clearing an element of a table and adding it up.
_LONG_RUN = 32  # Adjacent elements that make a tile across the outermost axis worth walking.


def schedule(program: kir.Program, target: Target, threads: int) -> list[Any]:
    """Tasks, and the loops and branches whose bodies hold several, or bind a size."""
    return _TaskScheduler(program, target, threads).steps(program.body)


class _TaskScheduler:
    """`users` has the statements that read or write each buffer. `runs` is about how often
    the statements at hand are run."""

    def __init__(self, program: kir.Program, target: Target, threads: int) -> None:
        self.target, self.threads, self.runs = target, threads, 1
        self.outputs = set(program.outputs)
        self.may_be_zero = kir.bound_in(program.body)
        self.footprints = {s: kir.Footprint.of(s) for s in kir.walk(program.body)}
        self.users: dict[kir.Buffer, set[kir.Statement]] = {}
        for statement in kir.walk(program.body):
            for access in kir.own_accesses(statement):
                self.users.setdefault(access.buffer, set()).add(statement)

    def steps(self, statements: list[kir.Statement]) -> list[Any]:
        steps: list[Any] = []
        pending = statements[::-1]
        while pending:
            first = pending.pop()
            heavy = work(first) >= WORK_PER_THREAD
            if kir.bound_in([first]):  # Only the calling thread may change a slot.
                steps.append(self.inside(first))
            elif heavy and (divided := self.divide(first, pending)):
                steps += divided
            elif heavy and any(_has_heavy_leaf(body) for body in kir.bodies(first)):
                steps.append(self.inside(first))
            else:
                steps.append(serial_task([first], self.target, self.runs))
        return _join_serial(steps)

    def is_local(self, buffer: kir.Buffer, split: RowSplit) -> bool:
        """Whether nothing outside the split needs the buffer."""
        return buffer not in self.outputs and all(s in split.axes for s in self.users[buffer])

    def inside(self, statement: Any) -> Any:
        """The loop or the branch, with tasks for its bodies."""
        runs = self.runs
        self.runs *= trips(statement) if isinstance(statement, kir.Repeat) else 1
        divided = with_bodies(statement, self.steps)
        self.runs = runs
        return divided

    def divide(self, first: kir.Statement, pending: list[kir.Statement]) -> list[Any] | None:
        """The steps that share it among threads. They may take more statements from `pending`."""
        if isinstance(first, kir.Repeat):
            splits = (split for split in loop_splits(first) if self.can_split(first, split))
            split = next(splits, None)
            if split and may_take_single_rows(first, split):
                if task := single_row_task(
                    first, [split, *splits], self.own(first, split), self.target
                ):
                    return [task]
        else:
            split = self.split_leaf(first)
        if split is None:
            return None
        early, members, split = self.grow(first, split, pending)
        return [*self.steps(early), *self.tiled(members, split)]

    def own(self, first: kir.Statement, split: RowSplit) -> Own:
        written = (b for b in split.slabs if b in split.split or b in split.repeated)
        return Own([b for b in written if self.is_local(b, split)], self.published(first, split))

    def published(self, statement: kir.Statement, split: RowSplit) -> list[kir.Buffer]:
        """What every tile writes and reads, and is needed afterwards: a loop's counters and flags.
        Each thread must then work on a copy."""
        # A long product adds to its result in several passes, so it reads that too.
        results = {s.result.buffer for s in kir.walk([statement]) if isinstance(s, PlannedProduct)}
        read = self.footprints[statement].reads | results
        shared = (b for b in split.slabs if b in split.repeated and b in read)
        return [buffer for buffer in shared if not self.is_local(buffer, split)]

    def can_split(self, loop: kir.Repeat, split: RowSplit) -> bool:
        fresh = kir.Footprint.of(*loop.prologue).writes - self.outputs
        if any(b not in fresh or b.length != 1 for b in self.published(loop, split)):
            return False
        if not self.may_be_zero.isdisjoint(symbols_of(split.rows)):
            return False  # With no rows there is no tile to run the repeated statements.
        if any(panel_width(s, axis) > 1 for s, axis in split.axes.items()):
            return False
        return estimate(split.rows) > (LANES if rows_are_lanes([loop], split) else 1)

    def split_leaf(self, statement: kir.Statement) -> RowSplit | None:
        """Along the first axis that shares the work evenly, or else the one with most parts."""
        best, best_parts = None, 1
        for axis in self.candidates(statement):
            split = RowSplit(axis.extent, self.small_tables(statement))
            parts = estimate(axis.extent) // panel_width(statement, axis)
            if parts > best_parts and split.add(statement, axis):
                if split.totals and estimate(axis.extent) < _ROWS_FOR_TOTALS * self.threads:
                    parts = 2  # A last resort.
                elif self.is_even(parts):
                    return split
                best, best_parts = split, parts
        return best

    def small_tables(self, statement: kir.Statement) -> set[kir.Buffer]:
        """Those that it scatters so much into that each thread can have a copy."""
        stores = statement.stores if isinstance(statement, kir.Nest) else []
        copies = _TERMS_PER_COPY * self.threads
        added = Counter(store.target.buffer for store in stores if store.accumulates)
        return {
            table
            for table, count in added.items()
            if table.sizes and table.dtype not in HALVES and isinstance(statement, kir.Nest)
            if count * points(statement) >= copies * estimate(product(table.sizes))
        }

    def is_even(self, parts: int) -> bool:
        return parts % self.threads == 0 or parts >= _MANY_PARTS * self.threads

    def candidates(self, statement: kir.Statement) -> list[kir.Axis]:
        """The axes to cut along, in the order that suits the CPU."""
        if isinstance(statement, Pack):
            return [statement.axes[0]]
        axes = row_axes(statement)
        if isinstance(statement, kir.Nest) and _sums_round_channels(statement, axes):
            axes[:2] = axes[1], axes[0]
        if isinstance(statement, PlannedProduct) and statement.row in axes:
            few_rows = estimate(statement.row.extent) < _MANY_PARTS * self.threads
            if statement.packs_itself or few_rows:  # Each tile would pack again.
                axes = [*(axis for axis in axes if axis is not statement.row), statement.row]
        return axes

    def grow(
        self, first: kir.Statement, split: RowSplit, pending: list[kir.Statement]
    ) -> tuple[list[kir.Statement], list[kir.Statement], RowSplit]:
        """Take from `pending` what can share the tiles, and what should run before them."""
        members = [first]
        by_panels = isinstance(first, PlannedProduct) and split.axes[first] is first.column
        if isinstance(first, Pack) or by_panels:
            return [], members, split
        early: list[kir.Statement] = []
        skipped: list[kir.Statement] = []
        inside, behind = kir.Footprint.of(first), kir.Footprint(set(), set())
        packed = 0
        while pending and len(skipped) < _LOOK_AHEAD and len(members) < _MOST_STATEMENTS:
            if kir.bound_in(pending[-1:]):
                break  # It trusts every check before it to have run.
            statement = pending.pop()
            footprint = self.footprints[statement]
            can_join = not footprint.conflicts(behind)
            can_precede = can_join and not footprint.conflicts(inside)
            if can_precede and isinstance(statement, Pack):
                packed += estimate(statement.panels.nbytes)
            is_light = isinstance(statement, Pack) or work(statement) < WORK_PER_THREAD
            wanted = can_join and _gains_by_joining(footprint, first, inside)
            wider = self.joined(split, statement) if wanted else None
            if wider and (wider.rows == split.rows or not isinstance(first, kir.Repeat)):
                split = wider
                members.append(statement)
                inside.add(footprint)
            elif can_precede and is_light and packed <= _PACKED_BYTES:
                early.append(statement)
            else:
                skipped.append(statement)
                behind.add(footprint)
        pending += reversed(skipped)
        return early, members, split

    def joined(self, split: RowSplit, statement: kir.Statement) -> RowSplit | None:
        """A copy of the split with the statement in it, if some axis allows that."""
        if isinstance(statement, Pack) or kir.bodies(statement):
            return None
        for axis in self.candidates(statement):
            if isinstance(statement, PlannedProduct) and axis is not statement.batch:
                if axis is statement.column or statement.packs_itself:
                    continue
            elif self.footprints[statement].reads.isdisjoint(split.split):
                if axis is not self.candidates(statement)[0]:
                    continue  # Nothing is gained that would make up for walking across the grain.
            wider = split.copy()
            if wider.add(statement, axis):
                if wider.rows == split.rows or self.is_even(estimate(wider.rows)):
                    return wider
        return None

    def tiled(self, members: list[kir.Statement], split: RowSplit) -> list[Any]:
        own = self.own(members[0], split)
        before, task, after = tiled_task(members, split, own, self.target, self.threads, self.runs)
        return [*map(self.bracket, before), task, *map(self.bracket, after)]

    def bracket(self, nest: kir.Nest) -> Task:
        """A nest that starts or finishes the threads' sums."""
        axis, split = nest.axes[0], RowSplit(nest.axes[0].extent)
        if work(nest) >= 2 * WORK_PER_THREAD and split.add(nest, axis) and not split.totals:
            return tiled_task([nest], split, Own([], []), self.target, self.threads, self.runs)[1]
        return serial_task([nest], self.target, self.runs)


def _has_heavy_leaf(body: list[kir.Statement]) -> bool:
    """Whether a nest or a product in it is worth moving its data between cores."""
    return any(not kir.bodies(s) and work(s) >= 4 * WORK_PER_THREAD for s in kir.walk(body))


def _gains_by_joining(
    footprint: kir.Footprint, first: kir.Statement, inside: kir.Footprint
) -> bool:
    if isinstance(first, kir.Repeat):
        # After a loop comes only what reads its state, which can then be each thread's own.
        return not footprint.reads.isdisjoint(kir.Footprint.of(*first.prologue).writes)
    return footprint.touches(inside)


def _sums_round_channels(nest: kir.Nest, axes: list[kir.Axis]) -> bool:
    """As a batch norm does. Cut by channels it leaves no sums to finish, so its passes can join."""
    if len(axes) < 3 or estimate(product(axis.extent for axis in axes[2:])) < _LONG_RUN:
        return False
    kept = [kir.free_symbols(store.target.offset) for store in nest.stores]
    return all(axes[1] in each for each in kept) and any(axes[0] not in each for each in kept)


def _is_serial(step: Any) -> bool:
    return isinstance(step, Task) and step.rows is None


def _join_serial(steps: list[Any]) -> list[Any]:
    joined: list[Any] = []
    for step in steps:
        serial, last = _is_serial(step), joined[-1] if joined else None
        if serial and last and _is_serial(last) and len(last.body) < _MOST_SERIAL_STATEMENTS:
            last.body += step.body
        elif not serial or step.body:
            joined.append(step)
    return joined
