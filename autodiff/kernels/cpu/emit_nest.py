"""A sweep as vector loops. Each scalar is computed in the outermost loop that can hold it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Atom, Size, Symbol, terms_of
from autodiff.kernels.cpu import arithmetic, memory
from autodiff.kernels.cpu.accumulators import identity
from autodiff.kernels.cpu.assembly import I64, Code, Kind, Reg, Variable
from autodiff.kernels.cpu.loop_order import SHUFFLED_STEPS, Level, Sweep, linear_step
from autodiff.kernels.cpu.target import Target
from autodiff.kernels.description import (
    Access,
    Axis,
    Buffer,
    Computed,
    Scalar,
    Store,
    common_factor,
    free_symbols,
    in_order,
)

_MANY_POINTS = 1 << 14


class Surroundings(ABC):
    """What a nest needs from the function that it is in."""

    code: Code
    target: Target

    @abstractmethod
    def pointer(self, buffer: Buffer) -> Reg: ...

    @abstractmethod
    def symbol(self, symbol: Symbol) -> Reg: ...


class Evaluator:
    """Scalars and sizes at the current point. Those that depend on `vector` have a lane each."""

    def __init__(self, outer: Surroundings) -> None:
        self.outer, self.code = outer, outer.code
        self.values: dict[Scalar, Reg] = {}
        self.indices: dict[
            Symbol, Reg | None
        ] = {}  # None is 0. A vector axis holds its first lane.
        self.vector: Axis | None = None
        self.lanes = 1
        self.count: Reg | None = None  # Of the lanes in use, when not all are.
        self.mask: Reg | None = None

    def evaluate(self, root: Scalar) -> Reg:
        for item in in_order([root]):
            self.compute(item)
        return self.values[root]

    def compute(self, item: Scalar) -> None:
        if item in self.values:
            return
        if item.op == "const":
            value = arithmetic.number(self.code, item.payload, item.dtype)
        elif item.op == "size":
            value = self.size(item.payload, self.lanes if self.vector in item.symbols else 1)
        elif item.op == "load":
            value = self.load(item.payload)
        elif item.op == "cast":
            value = arithmetic.cast(self.values[item.args[0]], item.args[0].dtype, item.dtype)
        else:
            args = [self.values[arg] for arg in item.args]
            lanes = max(arg.kind.lanes for arg in args)
            value = arithmetic.apply(item.op, item.dtype, *(arg.splat(lanes) for arg in args))
        self.values[item] = value

    def size(self, size: Size, lanes: int = 1) -> Reg:
        """With one lane, the value at the vector's first."""
        kind = Kind("i64", lanes)
        total: Reg | None = None
        terms = sorted(terms_of(size).items(), key=lambda term: [a.order for a in term[0]])
        for monomial, coefficient in terms:
            if any(atom in self.indices and self.indices[atom] is None for atom in monomial):  # type: ignore[index]
                if self.vector not in monomial or lanes == 1:
                    continue
            term = None if coefficient == 1 and monomial else self.code.constant(kind, coefficient)
            for atom in monomial:
                factor = self.atom(atom, lanes)
                term = factor if term is None else term * factor
            total = term if total is None else total + term
        return total or self.code.constant(kind, 0)

    def atom(self, atom: Atom, lanes: int) -> Reg:
        if isinstance(atom, Computed):
            return (self.values.get(atom.value) or self.evaluate(atom.value)).splat(lanes)
        if isinstance(atom, Symbol):
            first = self.indices[atom] if atom in self.indices else self.outer.symbol(atom)
            value = (first or self.code.constant(I64, 0)).splat(lanes)
            spreads = atom is self.vector and lanes > 1
            return value + memory.lane_numbers(self.code, value.kind) if spreads else value
        left, right = self.size(atom.left, lanes), self.size(atom.right, lanes)
        if atom.function == "max":
            return left.intrinsic("smax", right)
        if isinstance(atom.right, int):
            return (left < 0).select(left - (atom.right - 1), left) / right
        return arithmetic.floor_divide(left, right)

    def address(self, access: Access, lanes: int = 1) -> Reg:
        element = arithmetic.stored_kind(access.buffer.dtype).element
        pointer = self.outer.pointer(access.buffer)
        return memory.element_at(pointer, element, self.size(access.offset, lanes))

    def step(self, access: Access) -> Size | None:
        return 0 if self.vector is None else linear_step(access.offset, self.vector)

    def addresses(self, access: Access, step: Size | None) -> Reg:
        if step is None:
            return self.address(access, self.lanes)
        numbers = memory.lane_numbers(self.code, Kind("i64", self.lanes))
        element = arithmetic.stored_kind(access.buffer.dtype).element
        return memory.element_at(
            self.address(access), element, numbers * self.size(step).splat(self.lanes)
        )

    def shuffles(self, step: Size | None, kind: Kind) -> bool:
        return step in SHUFFLED_STEPS and self.outer.target.has_cheap_masks and kind.bits >= 32

    def load(self, access: Access) -> Reg:
        dtype, step = access.buffer.dtype, self.step(access)
        kind = arithmetic.stored_kind(dtype, 1 if step == 0 else self.lanes)
        if step in (0, 1):
            stored = memory.load(kind, self.address(access), self.mask)
        elif step == -1:
            last = memory.element_at(self.address(access), kind.element, 1 - self.lanes)
            stored = _reversed(memory.load(kind, last, self.mask and _reversed(self.mask)))
        elif isinstance(step, int) and self.shuffles(step, kind):
            stored = memory.load_strided(kind, self.address(access), step, self.count)
        else:
            stored = memory.load(kind, self.addresses(access, step), self.mask)
        return arithmetic.from_stored(stored, dtype)

    def store(self, access: Access, value: Reg) -> None:
        step = self.step(access)
        stored = arithmetic.to_stored(value, access.buffer.dtype)
        stored = stored if step == 0 else stored.splat(self.lanes)
        if step in (0, 1):
            memory.store(stored, self.address(access), self.mask)
        elif isinstance(step, int) and self.shuffles(step, stored.kind):
            memory.store_strided(stored, self.address(access), step, self.count)
        else:
            memory.store(stored, self.addresses(access, step), self.mask)


def _reversed(vector: Reg) -> Reg:
    return vector.shuffle(range(vector.kind.lanes - 1, -1, -1))


Bounds = Callable[[Level], tuple[Reg, Reg, int] | None]
"""For the level that is cut into tiles: its start, its end, and a number that divides both."""


class SweepEmitter(Evaluator):
    def __init__(self, outer: Surroundings, sweep: Sweep, bounds: Bounds) -> None:
        super().__init__(outer)
        self.sweep, self.bounds = sweep, bounds
        self.ready: list[list[Scalar]] = [[] for _ in range(len(sweep.levels) + 1)]
        depth_of = {a: at + 1 for at, level in enumerate(sweep.levels) for a in level.axes}
        for item in in_order(sweep.roots):
            depths = (depth_of.get(symbol, 0) for symbol in item.symbols)  # type: ignore[call-overload]
            self.ready[max(depths, default=0)].append(item)
        self.sums: dict[int, Variable] = {}
        self.failures: list[Variable] = []

    def emit(self, fail: Callable[[str], None]) -> None:
        kind = Kind("i1", self.sweep.lanes)
        self.failures = [Variable(self.code.constant(kind, False)) for _ in self.sweep.checks]
        self.level(0)
        for check, failed in zip(self.sweep.checks, self.failures, strict=True):
            with self.code.when(failed.get().any(), rarely=True):
                fail(check.message)

    def level(self, depth: int) -> None:
        sweep = self.sweep
        known = dict(self.values)
        for item in self.ready[depth]:
            self.compute(item)
        starting = [
            (at, store)
            for at, store in enumerate(sweep.stores)
            if store.combine and sweep.folded_from(store) == depth < len(sweep.levels)
        ]
        for at, store in starting:
            start = identity(store.combine or "", store.value.dtype)
            first = arithmetic.number(self.code, start, store.value.dtype)
            self.sums[at] = Variable(first.splat(sweep.lanes))
        if depth == len(sweep.levels):
            self.innermost()
        else:
            self.loop(depth)
        for at, store in starting:
            total = self.sums.pop(at).get()
            self.write(store, total if self.vector else _fold_lanes(total, store))
        self.values = known

    def loop(self, depth: int) -> None:
        level, code = self.sweep.levels[depth], self.code
        lanes = self.sweep.lanes if depth == self.sweep.vector else 1
        self.indices.update(dict.fromkeys(level.axes))
        tile = self.bounds(level)
        extent = level.extent if tile is None else None
        start, stop, divisor = tile or (code.constant(I64, 0), self.size(level.extent), 0)
        if extent is not None:
            divisor = common_factor(extent)
        ragged = divisor % lanes != 0

        def body(index: Reg | None, count: Reg | None) -> None:
            self.indices[level.axis] = index
            if lanes > 1:
                self.vector, self.lanes, self.count = level.axis, lanes, count
                self.mask = count and memory.first_lanes(count, lanes)
            self.level(depth + 1)
            if lanes > 1:
                self.vector, self.lanes, self.count, self.mask = None, 1, None, None

        if isinstance(extent, int) and 0 < extent <= lanes:
            body(None, stop if ragged else None)
        elif not ragged or (self.outer.target.has_cheap_masks and not self.repays_tail(depth)):
            with code.loop(start, stop, lanes) as index:
                body(index, (stop - index).intrinsic("smin", lanes) if ragged else None)
        else:
            whole = stop - ((stop - start) & (lanes - 1))
            with code.loop(start, whole, lanes) as index:
                body(index, None)
            with code.when(whole < stop):
                body(whole, stop - whole)

    def repays_tail(self, depth: int) -> bool:
        """Whether a mask for each vector would cost more than a second copy of the body."""
        points = [estimate(level.extent) for level in self.sweep.levels]
        return points[depth] >= 4 * self.sweep.lanes and math.prod(points) >= _MANY_POINTS

    def innermost(self) -> None:
        for (holds, _), failed in zip(self.sweep.checks, self.failures, strict=True):
            wrong = ~self.values[holds].splat(self.lanes)
            failed.set(failed.get() | (wrong & self.mask if self.mask else wrong))
        for at, store in enumerate(self.sweep.stores):
            value = self.values[store.value]
            if at not in self.sums:
                self.write(store, value)
                continue
            before = self.sums[at].get()
            after = arithmetic.apply(
                store.combine or "", store.value.dtype, before, value.splat(self.lanes)
            )
            self.sums[at].set(self.mask.select(after, before) if self.mask else after)

    def write(self, store: Store, value: Reg) -> None:
        dtype = store.target.buffer.dtype
        if self.vector is not None and self.vector not in free_symbols(store.target.offset):
            value = self.last_or_folded(store, value.splat(self.lanes))
        value = arithmetic.cast(value, store.value.dtype, dtype)
        if store.accumulates:
            before = self.load(store.target)
            value = arithmetic.apply(
                store.combine or "", dtype, before, value.splat(before.kind.lanes)
            )
        self.store(store.target, value)

    def last_or_folded(self, store: Store, value: Reg) -> Reg:
        """One value for a target that all lanes share."""
        if store.combine is None:
            return value.lane(self.count - 1 if self.count else self.lanes - 1)
        if self.mask is not None:
            idle = identity(store.combine, store.value.dtype)
            value = self.mask.select(value, idle)
        return _fold_lanes(value, store)


def _fold_lanes(vector: Reg, store: Store) -> Reg:
    lanes = vector.kind.lanes
    while lanes > 1:
        lanes //= 2
        if lanes == 1:
            halves = vector.lane(0), vector.lane(1)
        else:
            halves = vector.shuffle(range(lanes)), vector.shuffle(range(lanes, 2 * lanes))
        vector = arithmetic.apply(store.combine or "", store.value.dtype, *halves)
    return vector
