"""A loop with large state along several independent axes, such as a batch and its heads, runs for
one index of them all at a time. So a thread's state is as small as can be, and stays in its cache.
"""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from autodiff.backends.cpu.schedule.private import Own, ThreadShare, in_share
from autodiff.backends.cpu.schedule.tasks import Planner, Task
from autodiff.backends.cpu.target import Target
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, Symbol, product, substitute
from autodiff.kernels import description as kir
from autodiff.kernels.cost import points, work
from autodiff.kernels.rows import RowSplit
from autodiff.kernels.substitution import Substitution

LARGE_STEP = 1024  # Points of a nest that must be left for one index.


def may_take_single_rows(loop: kir.Repeat, split: RowSplit) -> bool:
    """Whether it is worth looking for more splits than this one."""
    leaves = kir.leaves_in([loop])
    is_large = max(map(points, leaves)) >= 2 * LARGE_STEP * estimate(split.rows)
    return is_large and all(type(leaf) is kir.Nest for leaf in leaves)


def single_row_task(
    loop: kir.Repeat,
    splits: Sequence[RowSplit],
    own: Own,
    target: Target,
) -> Task | None:
    chosen = _outer_splits(loop, splits)
    if len(chosen) < 2:
        return None
    rows, first = product(split.rows for split in chosen), chosen[0]
    task = Task([], rows, tile=1, work=work(loop))
    task.coordinates = [(Symbol("row", 0, split.rows - 1), split.rows) for split in chosen]
    cut = first.split.intersection(own.local)
    if not all(_spans_nest(buffer, chosen) for buffer in cut):
        return None
    task.private = {b: ThreadShare(b.length // rows if b in cut else b.length) for b in own.local}

    def one_row(statement: Any) -> Any:
        if kir.bodies(statement):
            return kir.with_bodies(statement, lambda body: list(map(one_row, body)))
        axes = [axis for split in chosen if (axis := split.axes[statement])]

        def move(access: kir.Access) -> kir.Access:
            for axis in axes if access.buffer in cut else ():
                inside = in_share(access, axis, axis.extent, 1)
                assert inside is not None, "its spans nest"
                access = inside._replace(offset=substitute(inside.offset, {axis: 0}))
            return access

        pairs = zip(axes, task.coordinates, strict=False)
        values: dict[Symbol, Size] = {axis: symbol.size for axis, (symbol, _) in pairs}
        nest = Substitution(values).statement(Substitution(move=move).statement(statement))
        return evolve(nest, axes=tuple(axis for axis in nest.axes if axis not in axes))

    task.body = Planner(task, None, target, 1).plan_on_copies([one_row(loop)], own.published, 1)
    return task


def _outer_splits(loop: kir.Repeat, splits: Sequence[RowSplit]) -> list[RowSplit]:
    """Those that can be made together, and leave the steps large."""
    left = points(max(kir.leaves_in(loop.body) or kir.leaves_in([loop]), key=work))
    chosen: list[RowSplit] = []
    for split in splits:
        rows = max(estimate(split.rows), 1)
        is_whole = all(axis is None or axis.extent == split.rows for axis in split.axes.values())
        if left // rows >= LARGE_STEP and is_whole and all(map(split.goes_with, chosen)):
            chosen.append(split)
            left //= rows
    return chosen


def _spans_nest(buffer: kir.Buffer, splits: list[RowSplit]) -> bool:
    """Whether each split cuts a dimension of the buffer, and no two the same."""
    spans = [(span, split.rows) for split in splits if (span := split.span_of(buffer)) is not None]
    room = buffer.length
    for span, rows in sorted(spans, key=lambda pair: -estimate(pair[0])):
        if room % span != 0:
            return False
        room = span // rows
    return len(spans) == len(splits)
