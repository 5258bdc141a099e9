"""The order of a nest's loops, which of them is the vector, and how wide."""

from __future__ import annotations

from typing import NamedTuple

import torch
from attrs import define, field

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, product, split_linear
from autodiff.kernels.cpu.target import Target
from autodiff.kernels.description import Axis, Nest, Store, free_symbols, in_order
from autodiff.kernels.work import instructions

SHUFFLED_STEPS = (2, 3, 4)  # Strides that a wide masked access can serve.
_IN_CACHE = 16 << 10  # Points that may be walked across the grain.


class Level(NamedTuple):
    """One loop over axes that are adjacent in every address. The last one counts for them all."""

    axes: tuple[Axis, ...]

    @property
    def axis(self) -> Axis:
        return self.axes[-1]

    @property
    def extent(self) -> Size:
        return product(axis.extent for axis in self.axes)


@define(eq=False)
class Sweep(Nest):
    """A nest with its loops chosen. `vector` is the position of the vector loop in `levels`."""

    levels: list[Level] = field(kw_only=True)
    vector: int | None = field(kw_only=True)
    lanes: int = field(kw_only=True)

    def folded_from(self, store: Store) -> int:
        """The depth from which inwards the store's target stays put, so it can be a register."""
        depth = len(self.levels)
        while store.combine and depth and folds(store, self.levels[depth - 1]):
            depth -= 1
        return depth


def folds(store: Store, level: Level) -> bool:
    return store.combine is not None and level.axis not in free_symbols(store.target.offset)


def linear_step(size: Size, axis: Axis) -> Size | None:
    """How far `size` moves when the axis does, if that is the same everywhere."""
    step, rest = split_linear(size, axis)
    return None if axis in free_symbols(step) or axis in free_symbols(rest) else step


def plan_sweep(nest: Nest, target: Target, tiled: Axis | None = None, tile: int = 0) -> Sweep:
    """`tile` is how much of the `tiled` axis one call covers."""
    items = in_order(nest.roots)
    reads = [item.size for item in items if item.op == "load"]
    writes = [store.target.offset for store in nest.stores]
    addresses = [*reads, *writes, *(item.size for item in items if item.op == "size")]

    steps = [[_likely_step(offset, axis) for axis in nest.axes] for offset in (*reads, *writes * 2)]

    def coarseness(axis: Axis) -> int:
        """How often this axis takes a longer step through an address than another does."""
        at = nest.axes.index(axis)
        pairs = ((row[at], other) for row in steps for other in row if row[at] and other)
        return sum((own > other) - (own < other) for own, other in pairs)

    levels: list[Level] = []
    for axis in sorted(nest.axes, key=coarseness, reverse=True):
        if levels and axis is not tiled and _adjacent(levels[-1].axis, axis, addresses):
            levels[-1] = Level((*levels[-1].axes, axis))
        else:
            levels.append(Level((axis,)))

    def length(level: Level) -> int:
        whole = max(estimate(level.extent), 1)
        if tiled is None or level.axes[0] is not tiled:
            return whole
        return max(whole * tile // max(estimate(tiled.extent), 1), 1)

    doubles = any(item.dtype == torch.float64 and item.symbols & set(nest.axes) for item in items)
    widest = target.vector_bits // (64 if doubles else 32)
    compute = instructions(nest)

    def cost(choice: tuple[Level, int]) -> float:
        level, lanes = choice
        count = length(level)
        ragged = count % lanes != 0 or not isinstance(level.extent, int)
        each = compute + 2 + ragged * (len(reads) + 3 * len(writes))
        each += sum(_access_cost(offset, level.axis, lanes, target, 2) for offset in reads)
        each += sum(_access_cost(offset, level.axis, lanes, target, 4) for offset in writes)
        across = sum(2 * lanes.bit_length() for store in nest.stores if folds(store, level))
        return (-(-count // lanes) * each + across + 2) / count

    choices = [
        (level, lanes)
        for level in reversed(levels)
        if all(_lanes_stay_apart(store, level, nest) for store in nest.stores)
        for lanes in (16, 8, 4, 2)
        if lanes <= widest and (lanes >= widest // 2 or isinstance(level.extent, int))
    ]
    best = min(choices, key=cost, default=None)
    if best is None or cost(best) > compute + 2:
        return Sweep(nest.axes, nest.stores, nest.checks, levels=levels, vector=None, lanes=1)
    vector, lanes = best
    outer = [level for level in levels if level is not vector]
    reductions = [store for store in nest.stores if store.combine and not store.accumulates]
    inner: list[Level] = []
    if reductions:
        # Loops that every reduction folds go inside, where the sums can stay in registers.
        inner = [
            level
            for level in outer
            if level.axes[0] is not tiled and all(folds(store, level) for store in reductions)
        ]
        walked = product(map(length, (*inner, vector)))
        if all(folds(store, vector) for store in reductions):
            outer = [level for level in outer if level not in inner] + inner
            inner = []
        elif estimate(walked) > _IN_CACHE and estimate(product(map(length, inner))) > 8:
            inner = []
    outer = [level for level in outer if level not in inner]
    levels = [*outer, vector, *inner]
    return Sweep(nest.axes, nest.stores, nest.checks, levels=levels, vector=len(outer), lanes=lanes)


def _likely_step(offset: Size, axis: Axis) -> int:
    step = linear_step(offset, axis)
    return 0 if step is None else abs(estimate(step))


def _adjacent(outer: Axis, inner: Axis, addresses: list[Size]) -> bool:
    for address in addresses:
        far, near = linear_step(address, outer), linear_step(address, inner)
        if far is None or near is None or far != near * inner.extent:
            return False
    return True


def _access_cost(offset: Size, axis: Axis, lanes: int, target: Target, per_lane: int) -> int:
    step = linear_step(offset, axis)
    if step in (0, 1):
        return 0
    if step == -1:
        return 1
    if step in SHUFFLED_STEPS and target.has_cheap_masks:
        assert isinstance(step, int)
        return step * per_lane
    return lanes * per_lane


def _lanes_stay_apart(store: Store, level: Level, nest: Nest) -> bool:
    """Lanes of a scatter could collide, unless the axis moves the address in even steps."""
    return not nest.scatters(store) or linear_step(store.target.offset, level.axis) is not None
