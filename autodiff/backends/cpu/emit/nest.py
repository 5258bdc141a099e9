"""A sweep as vector loops. Each scalar is computed in the outermost loop that can hold it."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from attrs import evolve

from autodiff.backends.cpu.assembly import I64, Kind, Reg, Variable
from autodiff.backends.cpu.emit import arithmetic, memory
from autodiff.backends.cpu.emit.evaluator import Surroundings, VectorEvaluator
from autodiff.backends.cpu.emit.transpose import transpose
from autodiff.backends.cpu.schedule.accumulators import LONG_SUM
from autodiff.backends.cpu.schedule.loop_order import Level, OrderedNest, interleaved
from autodiff.ir import ops
from autodiff.ir.errors import Failure
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Symbol
from autodiff.kernels import description as kir
from autodiff.kernels.addresses import step_along
from autodiff.kernels.elements import HALVES

# From these sizes up, a loop's ragged end gets its own copy of the body.
_MANY_POINTS = 1 << 14
_MANY_VECTORS = 4
_BLOCK = 16  # Terms of a long sum that are added up in float32.


class Span(NamedTuple):
    """The range of one loop."""

    start: Reg
    stop: Reg
    divisor: int  # Of both ends.


Bounds = Callable[[Level], Span | None]
"""A tile's part of the level that is cut into tiles; None for any other level."""


class SweepEmitter:
    """`ready[depth]` lists the scalars that can be computed inside that many loops.

    Inside the vector loop there is an evaluator for each *chain*: each vector of one step.
    """

    def __init__(self, outer: Surroundings, sweep: OrderedNest, bounds: Bounds) -> None:
        self.outer, self.code, self.sweep, self.bounds = outer, outer.code, sweep, bounds
        self.ready: list[list[kir.Scalar]] = [[] for _ in range(len(sweep.levels) + 1)]
        depth_of: dict[Symbol, int] = {
            axis: at + 1 for at, level in enumerate(sweep.levels) for axis in level.axes
        }
        for item in sweep.scalars:
            depths = (depth_of.get(symbol, 0) for symbol in item.symbols)
            self.ready[max(depths, default=0)].append(item)
        vector = None if sweep.vector is None else sweep.levels[sweep.vector].axis
        wide = (item for items in self.ready for item in items if vector in item.symbols)
        self.broadcast = {arg for item in wide for arg in item.args if vector not in arg.symbols}
        self.sums: dict[int, list[Variable]] = {}  # For each chain, by the position of the store.
        self.wide_sums: dict[int, list[Variable]] = {}
        self.failures: list[Variable] = []  # One for each check.

    def emit(self, fail: Callable[[Failure], None]) -> None:
        kind = Kind("i1", self.sweep.lanes)
        self.failures = [Variable(self.code.constant(kind, False)) for _ in self.sweep.checks]
        self.level(0, [VectorEvaluator(self.outer)])
        for check, failed in zip(self.sweep.checks, self.failures, strict=True):
            with self.code.when(failed.get().any(), rarely=True):
                fail(check.failure)

    def level(self, depth: int, chains: list[VectorEvaluator]) -> None:
        sweep, first = self.sweep, chains[0]
        self.compute(self.ready[depth], chains)
        for item in self.ready[depth] if depth < len(sweep.levels) else ():
            for chain in chains if item in self.broadcast else ():
                chain.spread(item, sweep.lanes)
        starting = [
            (at, store)
            for at, store in enumerate(sweep.stores)
            if store.combine and sweep.folded_from(store) == depth < len(sweep.levels)
        ]
        for at, store in starting:
            start = kir.identity(store.combine or "", store.value.dtype)
            idle = arithmetic.number(self.code, start, store.value.dtype).splat(sweep.lanes)
            count = len(chains) if first.vector else sweep.chains
            self.sums[at] = [Variable(idle) for _ in range(count)]
            if at in sweep.widened:
                zeros = self.code.constant(Kind("double", sweep.lanes), 0)
                self.wide_sums[at] = [Variable(zeros) for _ in range(count)]
        if depth == len(sweep.levels):
            self.innermost(chains)
        elif sweep.transposes and depth == len(sweep.levels) - 2:
            self.transpose(first)
        elif depth == sweep.vector:
            self.vector_loop(depth, first)
        else:
            level = sweep.levels[depth]
            with self.loop(depth, *self.span(level, first)[:2], 1) as index:
                self.level(depth + 1, [_at(chain, level, index) for chain in chains])
        if depth == len(sweep.levels) - 1:
            self.widen_sums()
        for at, store in starting:
            self.finish_sum(at, store, chains)

    @contextmanager
    def loop(self, depth: int, start: Reg, stop: Reg, step: int) -> Iterator[Reg]:
        """The innermost loop runs in blocks, if float32 sums would grow long in it."""
        code, block = self.code, step * _BLOCK
        is_short = stop.name.isdecimal() and int(stop.name) <= step * LONG_SUM
        if is_short or not self.wide_sums or depth < len(self.sweep.levels) - 1:
            with code.loop(start, stop, step) as index:
                yield index
            return
        with code.loop(start, stop, block) as first:
            with code.loop(first, (first + block).intrinsic("smin", stop), step) as index:
                yield index
            self.widen_sums()

    def widen_sums(self) -> None:
        for at, totals in self.wide_sums.items():
            for total, part in zip(totals, self.sums[at], strict=True):
                total.set(total.get() + part.get().convert("fpext", "double"))
                part.set(self.code.constant(part.kind, 0))

    def finish_sum(self, at: int, store: kir.Store, chains: list[VectorEvaluator]) -> None:
        totals = [each.get() for each in self.wide_sums.pop(at, self.sums[at])]
        del self.sums[at]
        if at in self.sweep.widened:
            store = evolve(store, value=kir.cast(store.value, torch.float64))
        if chains[0].vector is None:
            totals = [_fold_lanes(functools.reduce(_combining(store), totals), store)]
        for chain, total in zip(chains, totals, strict=True):
            _write(chain, store, total)

    def compute(self, items: list[kir.Scalar], chains: list[VectorEvaluator]) -> None:
        """The chains take turns, so that one runs while another waits."""
        first = chains[0]
        if first.vector is not None:
            reads = [item.payload for item in items if item.op == "load"]
            for group in interleaved(reads, first.vector):
                if not kir.computed_in(group[0].offset):
                    for chain in chains:
                        chain.load_group(group)
        for item in items:
            first.compute(item)
            for chain in chains[1:]:
                if first.vector in item.symbols:
                    chain.compute(item)
                else:
                    chain.values[item] = first.values[item]

    def span(self, level: Level, sizes: VectorEvaluator) -> Span:
        start, extent = self.code.constant(I64, 0), level.extent
        return self.bounds(level) or Span(start, sizes.size(extent), kir.common_factor(extent))

    def vector_loop(self, depth: int, outer: VectorEvaluator) -> None:
        level, lanes = self.sweep.levels[depth], self.sweep.lanes
        start, stop, divisor = self.span(level, outer)
        width = lanes * self.sweep.chains

        def step(index: Reg | None, count: Reg | int) -> None:
            """`count` points from `index` on. Only for one vector may it be a register."""
            chains = []
            for skip in range(0, count, lanes) if isinstance(count, int) else [0]:
                first = index if not skip else stop.like(skip) if index is None else index + skip
                is_whole = isinstance(count, int) and count - skip >= lanes
                used = None if is_whole else stop.like(count - skip if skip else count)
                chains.append(_at(outer, level, first).with_vector(level.axis, lanes, used))
            self.level(depth + 1, chains)

        def steps(start: Reg, stop: Reg, count: int) -> None:
            with self.loop(depth, start, stop, count) as index:
                step(index, count)

        if start.name == "0" and stop.name.isdecimal():
            whole, left = divmod(int(stop.name), width)
            if whole == 1 and not left:
                step(None, width)
            elif whole:
                steps(start, stop.like(whole * width), width)
            if left:
                step(stop.like(whole * width) if whole else None, left)
            return
        masks_all = self.outer.target.has_cheap_masks and not self.repays_tail(depth)
        for count in dict.fromkeys((width, lanes)):
            if divisor % count == 0:
                return steps(start, stop, count)
            if count > lanes or not masks_all:
                end = start + (stop - start).intrinsic("smax", 0) / count * count
                steps(start, end, count)
                start = end
        with self.loop(depth, start, stop, lanes) as index:
            step(index, (stop - index).intrinsic("smin", lanes))

    def repays_tail(self, depth: int) -> bool:
        """Whether a mask for each vector would cost more than a second copy of the body."""
        points = [estimate(level.extent) for level in self.sweep.levels]
        return (
            points[depth] >= _MANY_VECTORS * self.sweep.lanes and math.prod(points) >= _MANY_POINTS
        )

    def transpose(self, sizes: VectorEvaluator) -> None:
        (store,), (down, across) = self.sweep.stores, self.sweep.levels[-2:]
        source, target, counts = store.value.payload, store.target, []
        for level in (down, across):
            start, stop, _ = self.span(level, sizes)
            sizes = _at(sizes, level, start)
            counts.append(stop - start)
        pitches = [step_along(source.offset, down.axis), step_along(target.offset, across.axis)]
        assert pitches[0] is not None and pitches[1] is not None
        kind = arithmetic.stored_kind(target.buffer.dtype)
        transpose(
            Kind(kind.element, self.outer.target.vector_bits // kind.bits),
            abs(estimate(pitches[0])) < abs(estimate(pitches[1])),
            *counts,
            *(sizes.address(source), sizes.size(pitches[0])),
            *(sizes.address(target), sizes.size(pitches[1])),
        )

    def innermost(self, chains: list[VectorEvaluator]) -> None:
        stores, vector = self.sweep.stores, chains[0].vector
        plain = {store.target: store for store in stores if not store.combine}
        groups = interleaved(list(plain), vector) if vector else []
        for number, chain in enumerate(chains):
            for (holds, _), failed in zip(self.sweep.checks, self.failures, strict=True):
                wrong = ~chain.values[holds].splat(chain.lanes)
                failed.set(failed.get() | (wrong & chain.mask if chain.mask else wrong))
            done: set[kir.Access] = set()
            for group in groups if chain.mask is None else ():
                parts = [_as_stored(chain, plain[target]) for target in group]
                memory.store_interleaved(parts, chain.address(group[0]))
                done.update(group)
            for at, store in enumerate(stores):
                if at in self.sums:
                    _add_term(chain, store, self.sums[at][number])
                elif store.target not in done:
                    _write(chain, store, chain.values[store.value])


def _at(outer: VectorEvaluator, level: Level, index: Reg | None) -> VectorEvaluator:
    return outer.inside({**dict.fromkeys(level.axes), level.axis: index})


def _combining(store: kir.Store) -> Callable[[Reg, Reg], Reg]:
    return functools.partial(arithmetic.apply, store.combiner, store.value.dtype)


def _combined(chain: VectorEvaluator, store: kir.Store, before: Reg) -> Reg:
    """With this point's term. A sum of products rounds as a matrix product's does."""
    term, lanes = store.value, before.kind.lanes
    is_float = before.kind.is_float and term.dtype not in HALVES
    if store.combine == "add" and term.op is ops.mul and is_float:
        x, y = (chain.operand(factor, lanes) for factor in term.args)
        return x.intrinsic("fmuladd", y, before)
    return _combining(store)(before, chain.values[term].splat(lanes))


def _add_term(chain: VectorEvaluator, store: kir.Store, total: Variable) -> None:
    before = total.get()
    after = _combined(chain, store, before)
    total.set(chain.mask.select(after, before) if chain.mask else after)


def _as_stored(chain: VectorEvaluator, store: kir.Store) -> Reg:
    dtype = store.target.buffer.dtype
    value = arithmetic.cast(chain.values[store.value], store.value.dtype, dtype)
    return arithmetic.to_stored(value, dtype).splat(chain.lanes)


def _write(chain: VectorEvaluator, store: kir.Store, value: Reg) -> None:
    dtype = store.target.buffer.dtype
    if chain.vector is not None and chain.vector not in kir.free_symbols(store.target.offset):
        value = _last_or_folded(chain, store, value.splat(chain.lanes))
    value = arithmetic.cast(value, store.value.dtype, dtype)
    if store.accumulates:
        before = chain.load(store.target)
        if value is chain.values.get(store.value) and dtype == store.value.dtype:
            value = _combined(chain, store, before)
        else:
            value = arithmetic.apply(store.combiner, dtype, before, value.splat(before.kind.lanes))
    chain.store(store.target, value)


def _last_or_folded(chain: VectorEvaluator, store: kir.Store, value: Reg) -> Reg:
    """One value for a target that all lanes share."""
    if store.combine is None:
        return value.lane(chain.count - 1 if chain.count else chain.lanes - 1)
    if chain.mask is not None:
        value = chain.mask.select(value, kir.identity(store.combine, store.value.dtype))
    return _fold_lanes(value, store)


def _fold_lanes(vector: Reg, store: kir.Store) -> Reg:
    lanes = vector.kind.lanes
    while lanes > 1:
        lanes //= 2
        if lanes == 1:
            halves = vector.lane(0), vector.lane(1)
        else:
            halves = vector.shuffle(range(lanes)), vector.shuffle(range(lanes, 2 * lanes))
        vector = _combining(store)(*halves)
    return vector
