"""A loop as one kernel: along which axes its programs are independent, and what each takes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from autodiff.backends.cuda.schedule import grids, tuning
from autodiff.backends.cuda.schedule.tiles import steps_keep_apart
from autodiff.backends.cuda.schedule.tiling import power_of_two, uses_tensor_cores
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import proves_nonnegative, symbols_of
from autodiff.kernels import description as kir
from autodiff.kernels.cost import points
from autodiff.kernels.rows import RowSplit, loop_splits


def independent_axes(loop: kir.Repeat, is_usable: Callable[[RowSplit], bool]) -> list[RowSplit]:
    """Splits that can all be made at once, the cheapest first."""
    usable = filter(is_usable, loop_splits(loop, _sums_that_can_wait(loop)))
    chosen: list[RowSplit] = []
    for split in sorted(usable, key=lambda each: (bool(each.totals), -estimate(each.rows))):
        if all(map(split.goes_with, chosen)):
            chosen.append(split)
    return sorted(chosen, key=lambda each: (bool(each.totals), grids.adjacent_rows(each)))


def _sums_that_can_wait(loop: kir.Repeat) -> set[kir.Buffer]:
    """Where every step leaves a reduction of its own, so that one nest can finish them all."""
    trips = loop.index.extent
    is_fixed = not any(isinstance(symbol, kir.Axis) for symbol in symbols_of(trips))
    if not (loop.is_counted and is_fixed and proves_nonnegative(trips)):
        return set()
    uses = Counter(
        access.buffer
        for statement in kir.walk([loop])
        for access in (*kir.own_reads(statement), *kir.own_writes(statement))
    )
    stores = (store for nest in loop.body if isinstance(nest, kir.Nest) for store in nest.stores)
    return {
        store.target.buffer
        for store in stores
        if uses[store.target.buffer] == 1
        and not kir.computed_in(store.target.offset)
        and steps_keep_apart([store.target], loop.index)
    }


def persistent_kernel(
    loop: kir.Repeat, splits: Sequence[RowSplit], tactic: tuning.Tactic
) -> grids.Covering:
    tiles = _tiles(loop, splits, tactic)
    covering = grids.row_kernel([loop], tiles, tactic)
    covering.kernel.points_per_thread = tactic.points_per_thread
    for split in tiles:
        covering.kernel.private = split.repeated & kir.Footprint.of(loop).reads
        covering.kernel.written_once = split.repeated - covering.kernel.private
    return covering


def _tiles(
    loop: kir.Repeat, splits: Sequence[RowSplit], tactic: tuning.Tactic
) -> dict[RowSplit, int]:
    """A loop's steps follow one another, so its time is least with a point for each thread."""
    most = max([1, *map(points, kir.leaves_in(loop.body))])
    threads = min(max(most // tuning.MOST_PROGRAMS, tuning.WARP), tuning.MOST_WARPS * tuning.WARP)
    tiles: dict[RowSplit, int] = {}
    programs = 1
    for split in splits:
        rows, wanted = max(estimate(split.rows), 1), math.ceil(most / threads)
        least = grids.adjacent_rows(split)
        if split.totals:  # Each program's sums are stored in each step, and read again.
            wanted = min(wanted, max(tuning.ENOUGH_PROGRAMS, most // tuning.BLOCK))
            parts = estimate(loop.index.extent) * most // tuning.MOST_PARTS
            least = max(least, tuning.FEWEST_TERMS, parts)
        tile = max(math.ceil(rows * programs / wanted), least)
        tile = min(tile * (1 if tiles else tactic.tile_scale), rows)
        tile = power_of_two(max(tile, _dot_rows(split, tactic)))
        # A program can hold its rows in registers only if it knows the most that there can be.
        if tile != power_of_two(rows) or not isinstance(split.rows, int) or not split.totals:
            tiles[split] = tile
            programs *= math.ceil(rows / tile)
    return tiles


def _dot_rows(split: RowSplit, tactic: tuning.Tactic) -> int:
    """How many rows `tl.dot` needs, if it pays. Tensor cores make idle rows all but free."""
    for leaf, axis in grids.major_leaves(split).items():
        if isinstance(leaf, kir.Product) and axis is not leaf.batch:
            sides = (power_of_two(estimate(a.extent)) for a in leaf.axes[1:] if a is not axis)
            has_many = estimate(split.rows) >= tuning.DOT_SIDE * tuning.DOT_PROGRAMS
            pays = has_many or uses_tensor_cores(leaf.result.buffer.dtype, tactic)
            if pays and min(sides) >= tuning.DOT_SIDE:
                return tuning.DOT_SIDE
    return 1
