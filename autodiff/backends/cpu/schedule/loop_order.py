"""The order of a nest's loops, which of them is the vector, and how wide."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from attrs import define, evolve, field

from autodiff.backends.cpu.target import Target
from autodiff.ir import ops
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, Symbol, product
from autodiff.kernels.addresses import step_along, steps_along
from autodiff.kernels.cost import cost_of
from autodiff.kernels.description import (
    Access,
    Axis,
    Nest,
    Scalar,
    Store,
    free_symbols,
)

SHUFFLED_STEPS = (2, 3, 4)  # Strides that a wide access and shuffles can serve.
_IN_CACHE = 16 << 10  # Points that may be walked across the grain.
_FEW_ROWS = 8  # Rows that may be walked side by side, however long they are.
_LINE = 16  # Elements.
_SHORTEST_TRANSPOSED = 4

# One chain of a light nest leaves the pipes idle, so it gets several, of a vector each.
_LIGHT_NEST, _MEDIUM_NEST = 16, 160  # Instructions.
_MOST_SUMS = 8  # Vectors of them, in registers.
HOT = 1 << 15  # Points, over all its runs, that repay the longer code.

# For choosing the loops, in instructions.
_LOOP_COST, _ENTRY_COST = 2, 3
_GATHER_COST, _SCATTER_COST = 1.5, 2.5  # For each lane.
_RAGGED_LOAD_COST, _RAGGED_STORE_COST = 1, 3
_SHUFFLE_COST = 2  # For each vector that a wide access takes.
_FOLD_COST = 2  # Of halving a vector of sums.
_TRANSPOSING_COST = 6


class Level(NamedTuple):
    """One loop over axes that are adjacent in every address. The last one counts for them all."""

    axes: tuple[Axis, ...]

    @property
    def axis(self) -> Axis:
        return self.axes[-1]

    @property
    def extent(self) -> Size:
        return product(axis.extent for axis in self.axes)


class RowTile(NamedTuple):
    """One call covers about `length` of `axis`. Its ends are multiples of `divisor`."""

    axis: Axis
    length: int
    divisor: int = 1


@define(eq=False)
class OrderedNest(Nest):
    """A nest with its loops chosen. `vector` is the position of the vector loop in `levels`, each
    of whose steps takes `chains` vectors. One that `transposes` is a copy, whose target is
    adjacent along the last level but one, and whose source along the last."""

    levels: list[Level] = field(kw_only=True)
    vector: int | None = field(kw_only=True, default=None)
    lanes: int = field(kw_only=True, default=1)
    chains: int = field(kw_only=True, default=1)
    transposes: bool = field(kw_only=True, default=False)
    # The positions of the float32 sums that are handed on to float64 ones every few terms.
    widened: set[int] = field(kw_only=True, factory=set)

    def folded_from(self, store: Store) -> int:
        return _folded_from(store, self.levels)


def _folded_from(store: Store, levels: Sequence[Level]) -> int:
    """The depth from which inwards the store's target stays put, so it can be a register."""
    depth = len(levels)
    moving = free_symbols(store.target.offset) if store.combine else None
    while moving is not None and depth and levels[depth - 1].axis not in moving:
        depth -= 1
    return depth


def folds(store: Store, level: Level) -> bool:
    """Whether the store reduces over the level."""
    return store.combine is not None and level.axis not in free_symbols(store.target.offset)


def interleaved(accesses: Sequence[Access], axis: Axis) -> list[list[Access]]:
    """The groups of accesses that cover memory by turns, as the parts of complex numbers do."""
    present, groups = set(accesses), []
    for access in dict.fromkeys(accesses):
        if access in present and (step := step_along(access.offset, axis)) in SHUFFLED_STEPS:
            assert isinstance(step, int)
            group = [access._replace(offset=access.offset + at) for at in range(step)]
            if present.issuperset(group):
                present.difference_update(group)
                groups.append(group)
    return groups


def plan_sweep(
    nest: Nest, target: Target, tile: RowTile | None = None, runs: int = 1
) -> OrderedNest:
    """`runs` is about how often the nest is run."""
    order = LoopOrder(nest, target, tile)
    parts = nest.axes, nest.stores, nest.checks
    if transposing := order.transposing():
        return OrderedNest(*parts, levels=transposing, transposes=True)
    _, levels, vector, lanes = order.cheapest()
    if vector is None:
        return OrderedNest(*parts, levels=levels)
    chains = order.chains(levels, vector, lanes, runs)
    return OrderedNest(*parts, levels=levels, vector=vector, lanes=lanes, chains=chains)


class CostedOrder(NamedTuple):
    instructions: float
    levels: list[Level]
    vector: int | None
    lanes: int


class LoopOrder:
    """The choices for one nest, and what each costs. It can `move` accesses, to try a layout."""

    def __init__(
        self,
        nest: Nest,
        target: Target,
        tile: RowTile | None = None,
        move: Callable[[Access], Access] | None = None,
    ) -> None:
        self.items, self.reads = nest.scalars, nest.loads
        if move is not None:
            self.reads = list(map(move, self.reads))
            nest = Nest(nest.axes, [evolve(s, target=move(s.target)) for s in nest.stores])
        self.nest, self.target, self.tile = nest, target, tile
        self.writes = [store.target for store in nest.stores]
        offsets = [access.offset for access in (*self.reads, *self.writes)]
        offsets += [item.size for item in self.items if item.op == "size"]
        self.steps = {
            offset: dict(zip(nest.axes, steps_along(offset, nest.axes), strict=True))
            for offset in offsets
        }
        self.levels = self._levels()
        self.lengths = {level: self._length(level) for level in self.levels}
        self.computing = Counter[frozenset[Symbol]]()  # Instructions, by the axes that they need.
        for item in self.items:
            self.computing[item.symbols.intersection(nest.axes)] += cost_of(item)
        self.instructions = self.computing.total() + len(self.writes)
        varying = [item for item in self.items if not item.symbols.isdisjoint(nest.axes)]
        self.widest = target.vector_bits // (64 if _works_in_doubles(varying) else 32)

    def _levels(self) -> list[Level]:
        """The axes from the longest steps to the shortest, joined where they are adjacent."""
        counted = *self.reads, *self.writes * 2  # A write across the grain costs more.
        rows = [
            {axis: abs(estimate(step)) for axis, step in steps.items() if step not in (None, 0)}
            for steps in (self.steps[access.offset] for access in counted)
        ]

        def coarseness(axis: Axis) -> int:
            """How often this axis takes a longer step through an address than another does."""
            pairs = ((row[axis], other) for row in rows if axis in row for other in row.values())
            return sum((own > other) - (own < other) for own, other in pairs)

        levels: list[Level] = []
        for axis in sorted(self.nest.axes, key=coarseness, reverse=True):
            if levels and not self._is_tiled(axis) and self._adjacent(levels[-1].axis, axis):
                levels[-1] = Level((*levels[-1].axes, axis))
            else:
                levels.append(Level((axis,)))
        return levels

    def _is_tiled(self, axis: Axis) -> bool:
        return self.tile is not None and axis is self.tile.axis

    def _adjacent(self, outer: Axis, inner: Axis) -> bool:
        pairs = ((steps[outer], steps[inner]) for steps in self.steps.values())
        return all(near is not None and far == near * inner.extent for far, near in pairs)

    def _length(self, level: Level) -> int:
        """About how many points of the level one call covers."""
        whole = max(estimate(level.extent), 1)
        if self.tile is None or level.axes[0] is not self.tile.axis:
            return whole
        return max(whole * self.tile.length // max(estimate(self.tile.axis.extent), 1), 1)

    def transposing(self) -> list[Level] | None:
        """The levels, if the nest is a copy that reads along one and writes along another."""
        store = self.nest.stores[0] if len(self.writes) == len(self.items) == 1 else None
        if store is None or store.combine or not self.reads or store.value.dtype.itemsize < 4:
            return None
        sides = [self.steps[access.offset] for access in (store.target, self.reads[0])]
        long = [level for level in self.levels if self.lengths[level] >= _SHORTEST_TRANSPOSED]
        last = [level for steps in sides for level in long if steps[level.axis] == 1]
        if len(last) != 2 or last[0] is last[1] or any(None in steps.values() for steps in sides):
            return None
        return [*(level for level in self.levels if level not in last), *last]

    def least_cost(self) -> float:
        if self.transposing():
            return math.prod(self.lengths.values()) * _TRANSPOSING_COST / self.widest
        return self.cheapest().instructions

    def cheapest(self) -> CostedOrder:
        best = CostedOrder(self._cost(self.levels, None, 1, Counter(), {}), self.levels, None, 1)
        for level in reversed(self.levels):
            if not all(self._lanes_stay_apart(store, level) for store in self.nest.stores):
                continue
            short = {at for at, steps in self.steps.items() if steps[level.axis] in SHUFFLED_STEPS}
            plain = [store.target for store in self.nest.stores if not store.combine]
            grouped = {
                access
                for accesses in (self.reads, plain)
                if short
                for group in interleaved(accesses, level.axis)
                for access in group
            }
            for lanes in self._widths(level):
                extras = self._access_costs(level, lanes, grouped)
                for levels in self._orders(level):
                    at = levels.index(level)
                    if (cost := self._cost(levels, at, lanes, *extras)) < best.instructions:
                        best = CostedOrder(cost, levels, at, lanes)
        return best

    def _lanes_stay_apart(self, store: Store, level: Level) -> bool:
        """Lanes of a scatter could collide, unless the axis moves the address in even steps."""
        is_even = self.steps[store.target.offset][level.axis] is not None
        return is_even or not self.nest.scatters(store)

    def _widths(self, level: Level) -> list[int]:
        fitting = 1 << (self.lengths[level] - 1).bit_length()
        if fitting >= 4 * self.widest:
            return [self.widest]
        least = max(min(fitting, self.widest) // 2, 2)
        if not isinstance(level.extent, int):
            least = self.widest // 2
        return [lanes for lanes in (16, 8, 4, 2) if least <= lanes <= self.widest][::-1]

    def _orders(self, vector: Level) -> Iterator[list[Level]]:
        """Those that keep to the cache. Sums over the innermost levels can stay in registers."""
        others = [level for level in self.levels if level is not vector]
        reductions = [s for s in self.nest.stores if s.combine and not self.nest.scatters(s)]
        folded = [
            level
            for level in others
            if not self._is_tiled(level.axes[0]) and all(folds(s, level) for s in reductions)
        ]
        kept = [level for level in others if level not in folded]
        if reductions and all(folds(store, vector) for store in reductions):
            yield [*kept, *folded, vector]
            return
        rows = math.prod(self.lengths[level] for level in folded)
        if reductions and (rows <= _FEW_ROWS or rows * self.lengths[vector] <= _IN_CACHE):
            yield [*kept, vector, *folded]
        yield [*others, vector]
        is_narrow = self.lengths[vector] <= 2 * _LINE and self._is_tiled(vector.axes[0])
        if others and (is_narrow or self.lengths[vector] <= _LINE):
            if not any(folds(store, vector) for store in reductions):
                for last in others if reductions else others[-1:]:
                    yield [vector, *(level for level in others if level is not last), last]

    def _access_costs(
        self, level: Level, lanes: int, grouped: set[Access]
    ) -> tuple[Counter[frozenset[Symbol]], dict[Access, float]]:
        """What vectors along the level cost beyond plain loads, and beyond plain stores."""
        vectors = -(-self.lengths[level] // lanes)
        is_ragged = self.lengths[level] % lanes != 0 or not isinstance(level.extent, int)

        def extra(access: Access, per_lane: float, when_ragged: int) -> float:
            step = self.steps[access.offset][level.axis]
            if step == 0:
                return 0
            if step in (1, -1):
                return (step == -1) + is_ragged * when_ragged / vectors
            if access in grouped and self.lengths[level] >= lanes:
                return 2 * _SHUFFLE_COST
            is_alternate = step == 2 and per_lane == _GATHER_COST
            is_masked = step in SHUFFLED_STEPS and self.target.has_cheap_masks
            if isinstance(step, int) and (is_alternate or is_masked):
                return step * _SHUFFLE_COST
            return lanes * per_lane

        loads: Counter[frozenset[Symbol]] = Counter()
        for access in self.reads:
            needed = frozenset(a for a, step in self.steps[access.offset].items() if step != 0)
            loads[needed] += math.ceil(extra(access, _GATHER_COST, _RAGGED_LOAD_COST))
        return loads, {a: extra(a, _SCATTER_COST, _RAGGED_STORE_COST) for a in self.writes}

    def _cost(
        self,
        levels: list[Level],
        vector: int | None,
        lanes: int,
        loads: Counter[frozenset[Symbol]],
        stores: dict[Access, float],
    ) -> float:
        """The instructions of one call. `runs[depth]` counts the steps inside so many loops."""
        runs, total = [1], 0.0
        for at, level in enumerate(levels):
            steps = -(-self.lengths[level] // (lanes if at == vector else 1))
            runs.append(runs[-1] * steps)
            if steps > 1 or not isinstance(level.extent, int):
                total += runs[-2] * _ENTRY_COST + runs[-1] * _LOOP_COST
        depth_of: dict[Symbol, int] = {
            axis: at + 1 for at, level in enumerate(levels) for axis in level.axes
        }
        for axes, count in (*self.computing.items(), *loads.items()):
            total += count * runs[max(map(depth_of.__getitem__, axes), default=0)]
        for store in self.nest.stores:
            depth, each = _folded_from(store, levels), 1 + stores.get(store.target, 0)
            if store.combine:
                in_memory = store.accumulates or any(folds(store, x) for x in levels[:depth])
                in_own_memory = in_memory and not store.accumulates  # It suits the vector.
                total, each = total + runs[-1], 3 if in_own_memory else each * (1 + 2 * in_memory)
                if vector is not None and folds(store, levels[vector]):
                    each += _FOLD_COST * lanes.bit_length()
            total += each * runs[depth]
        return total

    def chains(self, levels: list[Level], vector: int, lanes: int, runs: int) -> int:
        level, length = levels[vector], self.lengths[levels[vector]]
        points = math.prod(self.lengths.values()) * runs
        if points < HOT or lanes < self.widest:
            return 1
        stores = self.nest.stores
        sums = sum(_folded_from(store, levels) < len(levels) for store in stores)
        is_light = self.instructions <= _LIGHT_NEST
        wanted = 2 if is_light or (self.instructions <= _MEDIUM_NEST and points >= 8 * HOT) else 1
        if is_light and 0 < 4 * sums <= _MOST_SUMS:
            wanted = 4
        if 2 * sums > _MOST_SUMS or any(map(self.nest.scatters, stores)):
            return 1
        vectors = -(-length // lanes)
        if _folded_from_vector(stores, levels, vector):
            vectors //= 4  # Each chain is one more to add up at the end.
        if self._is_tiled(level.axes[0]) and self.tile is not None:
            divisor = self.tile.divisor * math.prod(estimate(a.extent) for a in level.axes[1:])
            leaves_rest = divisor % (wanted * lanes) != 0 or not isinstance(level.extent, int)
        else:
            leaves_rest = not isinstance(level.extent, int)
        if leaves_rest and not is_light:
            return 1
        return max(min(wanted, vectors), 1)


def _folded_from_vector(stores: list[Store], levels: list[Level], vector: int) -> bool:
    return any(folds(s, levels[vector]) and _folded_from(s, levels) == vector for s in stores)


def _works_in_doubles(items: list[Scalar]) -> bool:
    """Whether float64 is for more than adding up narrower terms, which two registers can do."""
    doubles = [item for item in items if item.dtype == torch.float64]
    sums = all(item.op in ("load", "cast", ops.add, ops.sub) for item in doubles)
    return bool(doubles) and not (sums and any(item.dtype == torch.float32 for item in items))
