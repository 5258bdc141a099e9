"""Which loops run in chunks, and what the reverse pass computes again, to keep memory down.

The counts here are rough: they take every value to be stored, and know nothing of fusion. Whoever
needs a bound measures what a plan compiles to, and asks again with another allowance.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from autodiff.ir import ops
from autodiff.ir.control import Loop
from autodiff.ir.errors import Location, UndecidableError
from autodiff.ir.graph import Block, Graph, Node, Value
from autodiff.ir.ops.registry import CONSTANT, KERNEL, POINTWISE, PRODUCT, VIEW
from autodiff.ir.sizes import Size, Symbol, substitute, symbols_of
from autodiff.ir.symbols import bound_by
from autodiff.ir.types import ScalarType, TensorType, is_complete
from autodiff.passes.batching import CONVOLUTIONS
from autodiff.passes.gradient_flow import propagate_requires_grad
from autodiff.passes.loops.analysis import loops_in, symbols_bound_in
from autodiff.passes.loops.carried import simplify_loop_outputs, stack_written_buffers
from autodiff.passes.loops.checkpoint import Chunking, run_in_chunks
from autodiff.passes.loops.condense import condensable_stacks, condense_stacks
from autodiff.passes.loops.counting import count_trips
from autodiff.passes.loops.hoist import hoist_invariants
from autodiff.passes.pipeline import Pipeline
from autodiff.passes.recomputation import UNCACHED_BYTES, block_length
from autodiff.passes.segments import can_run_again, choose_segments, fence_segments, make_segment
from autodiff.passes.stages import CLEAN_UP

_MOST_BATCHED = 48 << 20  # What a loop's work may take for all steps at once, with no budget.
_CHUNK_BYTES = 24 << 20  # A longer chunk would be no faster.
_LARGE_STATES = UNCACHED_BYTES // 4  # Of all steps. A step may tape a few times its state.
_EAGER_SHARE = 8  # One part in this many of what a loop makes is less than eager saves of it.
_COPY_SHARE = 16  # A private copy of an input may take one part in this many of the allowance.
_STACK_SHARE = 8  # And a stack that could be condensed, one in this many.
_MOST_RUNS = 7  # Of a step between snapshots. The run that fills its tapes is one more.
_LONG = 4096  # What is assumed of a size that only the data bounds.
_BATCHED = ops.gather, ops.average_pool, ops.max_pool, *CONVOLUTIONS

# These show which inputs are sliced, and keep whole sequences out of the carried values.
_PREPARE = Pipeline(
    CLEAN_UP, hoist_invariants, stack_written_buffers, simplify_loop_outputs, rounds=4
)


class MemoryPlan(NamedTuple):
    """Loops go by their place in `loops_in`. The empty plan leaves the graph as it is."""

    loops: tuple[tuple[int, Chunking], ...] = ()
    segment_ends: tuple[int, ...] = ()
    uncopied: tuple[int, ...] = ()  # The inputs that backward must read as they are.
    condensed: tuple[int, ...] = ()  # The loops whose stacks are summed or thinned as they run.


class MemoryPlanner:
    """Plans for one graph, at any sizes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        counted = [loop for loop in loops_in(graph.block) if loop.is_counted]
        sizes = [*(loop.trips * _batched(loop) for loop in counted), *map(_condensable, counted)]
        self._batched = [size for size in sizes if size != 0]
        active = (loop for loop in counted if _is_active(loop.node))
        self._states = [loop.trips * sum(map(_size_of, loop.carried)) for loop in active]

    @property
    def may_need_chunks(self) -> bool:
        """With no budget, at any sizes."""
        limits = [(self._batched, _MOST_BATCHED), (self._states, _LARGE_STATES)]
        return any(not isinstance(n, int) or n > most for sizes, most in limits for n in sizes)

    @property
    def tapes_unknown_trips(self) -> bool:
        loops = loops_in(self._prepared.block) if _trains(self._prepared) else ()
        return any(_is_active(loop.node) and _depends_on_data(loop) for loop in loops)

    def plan(self, symbols: Mapping[Symbol, int], allowance: int | None = None) -> MemoryPlan:
        """With no allowance, it only keeps batched work in proportion to eager's memory."""
        if allowance is None and all(_number(n, symbols) <= _MOST_BATCHED for n in self._batched):
            return MemoryPlan()
        return _PlanDraft(self._prepared, symbols).finish(allowance)

    def recomputing(self, plan: MemoryPlan, symbols: Mapping[Symbol, int], f: Graph) -> MemoryPlan:
        """The plan, but for the loops that are faster run again than taped as in its `f`."""
        number = functools.partial(_number, symbols=symbols)
        if all(number(size) <= _LARGE_STATES for size in self._states):
            return plan  # As it would with sizes that are fixed.
        taped, chunkings = Counter[Location | None](), dict(plan.loops)
        for tape in map(_viewed, f.outputs[len(self._graph.outputs) :]):
            if tape.node is not None and tape.op is ops.loop:
                taped[tape.node.location] += number(_size_of(tape))
        if max(taped.values(), default=0) < UNCACHED_BYTES:
            return plan
        for at, loop in enumerate(loops_in(self._prepared.block)):
            is_outermost = loop.node.block is self._prepared.block
            if is_outermost and _is_free(loop) and can_run_again(loop.node):
                state, tapes = number(sum(map(_size_of, loop.carried))), taped[loop.node.location]
                if not _depends_on_data(loop) and (
                    most := block_length(loop, state, tapes, number)
                ):
                    chunkings[at] = Chunking(_chunk_length(loop, most, number(loop.trips)), True)
        return plan._replace(loops=tuple(sorted(chunkings.items())))

    def apply(self, plan: MemoryPlan) -> Graph:
        """A graph that computes the same, to be optimised and differentiated."""
        if not (plan.loops or plan.segment_ends or plan.condensed):
            return self._graph
        graph = self._prepared.copy()
        nodes, loops = _top_nodes(graph), list(loops_in(graph.block))
        for start, end in zip((0, *plan.segment_ends), plan.segment_ends, strict=False):
            make_segment(nodes[start:end])
        with graph.facts.frozen():
            for at in plan.condensed:
                condense_stacks(loops[at])
            for at, chunking in plan.loops:
                with contextlib.suppress(UndecidableError):
                    run_in_chunks(loops[at], chunking)
        return graph

    @functools.cached_property
    def _prepared(self) -> Graph:
        graph = self._graph.copy()
        with graph.facts.frozen():
            _PREPARE(graph)
            propagate_requires_grad(graph)
            loops = [loop for loop in loops_in(graph.block) if not loop.is_counted]
            loops = [loop for loop in loops if _trains(graph) and _is_active(loop.node)]
            for loop in loops:
                with contextlib.suppress(UndecidableError):
                    count_trips(loop)
            if loops:
                _PREPARE(graph)
                propagate_requires_grad(graph)
        return graph


class _PlanDraft:
    """One plan in the making. Its methods return the bytes that their part will take."""

    def __init__(self, graph: Graph, symbols: Mapping[Symbol, int]) -> None:
        self._graph, self._trains, self._symbols = graph, _trains(graph), symbols
        self._chunkings: dict[Node, Chunking] = {}
        self._taken: dict[Node, int] = {}

    def finish(self, allowance: int | None) -> MemoryPlan:
        graph = self._graph
        ends: tuple[int, ...] = ()
        uncopied: tuple[int, ...] = ()
        if allowance is None:
            self._loops(graph.block, None)
        else:
            plain = min(self._made(graph.nodes), allowance // 2) if self._trains else 0
            self._loops(graph.block, allowance - plain)
            ends = self._segments(allowance)
        if allowance is not None and self._trains:
            sizes = enumerate(self._bytes([value]) for value in graph.inputs)
            uncopied = tuple(at for at, size in sizes if size > allowance // _COPY_SHARE)
        places = list(enumerate(loops_in(graph.block)))
        chunked = tuple((at, how) for at, loop in places if (how := self._chunkings.get(loop.node)))
        most = _MOST_BATCHED if allowance is None else min(allowance // _STACK_SHARE, _MOST_BATCHED)
        condensed = (at for at, loop in places if _number(_condensable(loop), self._symbols) > most)
        return MemoryPlan(chunked, ends, uncopied, tuple(condensed))

    def _bytes(self, values: Iterable[Value]) -> int:
        return sum(_number(_size_of(value), self._symbols) for value in values)

    def _made(self, nodes: Iterable[Node]) -> int:
        """Outside any loop among them."""
        total = 0
        for node in nodes:
            if VIEW not in node.op.traits and node.op is not CONSTANT:
                total += self._bytes(node.outputs)
            if node.op is ops.if_:
                total += sum(self._made(arm.nodes) for arm in node.blocks)
        return total

    def _loops(self, block: Block, allowance: int | None) -> int:
        """The block's loops share the allowance equally, but for what the small ones leave."""
        loops = list(_outermost_loops(block))
        if allowance is not None and len(loops) > 1:
            loops.sort(key=lambda loop: self._loop(loop, None))
        total = 0
        for at, loop in enumerate(loops):
            share = None if allowance is None else max(allowance - total, 0) // (len(loops) - at)
            self._taken[loop.node] = self._loop(loop, share)
            total += self._taken[loop.node]
        return total

    def _loop(self, loop: Loop, share: int | None) -> int:
        self._chunkings.pop(loop.node, None)
        taped = self._trains and _is_active(loop.node)
        trips = max(_number(loop.trips, self._symbols), 1) if loop.is_counted else _LONG
        state = self._bytes(loop.carried)
        made, inner = state + self._made(loop.body.nodes), self._loops(loop.body, None)
        batched = _number(_batched(loop), self._symbols) if loop.is_counted else 0
        whole = trips * (made + inner) if taped else trips * batched + made + inner
        is_free = _is_free(loop) and trips > 1
        is_open = _depends_on_data(loop)
        nests_open = any(map(_depends_on_data, loops_in(loop.body)))
        if share is None or (whole <= share and not (is_open or nests_open)):
            spare = _MOST_BATCHED + taped * trips * self._saved_by_eager(loop) // _EAGER_SHARE
            if is_free and not is_open and trips * batched > spare:
                length = _chunk_length(loop, _CHUNK_BYTES // batched, trips)
                self._chunkings[loop.node] = Chunking(length)
            return whole
        inner = self._loops(loop.body, share // 2)
        if not is_free:
            return whole
        if not (taped and can_run_again(loop.node)):
            length = _chunk_length(loop, min(share // 2, _CHUNK_BYTES) // max(batched, 1), trips)
            if batched:
                self._chunkings[loop.node] = Chunking(length)
            return whole if taped else length * batched + made + inner
        step = made + inner
        length = (
            1 if nests_open else _chunk_length(loop, min(share // 3, _CHUNK_BYTES) // step, trips)
        )
        chunks = -(-trips // length)
        fitting = share // 3 // max(state, 1)
        snapshots = max(_rounded(loop, fitting), _fewest_snapshots(chunks))
        if is_open:  # All are filled at the start, so there are no more than are worth it.
            snapshots = min(
                snapshots, max(_CHUNK_BYTES // max(state, 1), _fewest_snapshots(chunks))
            )
        if not _has_plain_state(loop) or (chunks <= max(fitting, snapshots + 2) and not is_open):
            snapshots = 0
        self._chunkings[loop.node] = Chunking(length, True, snapshots)
        return (snapshots or chunks) * state + min(2 * length, trips) * step

    def _saved_by_eager(self, loop: Loop) -> int:
        """At most, in one step. It saves nothing of what a checkpoint makes."""
        nodes = [node for node in loop.body.nodes if node.segment in (0, loop.node.segment)]
        inner = [Loop(node) for node in nodes if node.op is ops.loop and Loop(node).is_counted]
        nested = (_number(x.trips, self._symbols) * self._saved_by_eager(x) for x in inner)
        return self._bytes(loop.carried) + self._made(nodes) + sum(nested)

    def _segments(self, allowance: int) -> tuple[int, ...]:
        nodes = _top_nodes(self._graph)
        place = {node: at for at, node in enumerate(nodes)}
        made, last_use = [], dict[Value, int]()
        for at, node in enumerate(nodes):
            loops = [Loop(node)] if node.op is ops.loop else _loops_of_arms(node)
            inside = sum(
                self._taken[loop.node] for loop in loops if loop.node not in self._chunkings
            )
            made.append(self._made([node]) + inside)
            last_use.update((_viewed(value), at) for value in node.operands())
        changes = [0] * (len(nodes) + 1)
        for value, last in last_use.items():
            if value.node in place:
                changes[place[value.node]] += self._bytes([value])
                changes[last] -= self._bytes([value])
        for at in range(len(nodes)):
            changes[at + 1] += changes[at]
        chunked = sum(taken for node, taken in self._taken.items() if node in self._chunkings)
        choose = choose_segments if self._trains else fence_segments
        return choose(made, changes, max(allowance - chunked, 0))


def _top_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op is not CONSTANT]


def _outermost_loops(block: Block) -> Iterator[Loop]:
    for node in block.nodes:
        yield from [Loop(node)] if node.op is ops.loop else _loops_of_arms(node)


def _loops_of_arms(node: Node) -> list[Loop]:
    arms = node.blocks if node.op is ops.if_ else ()
    return [loop for arm in arms for loop in _outermost_loops(arm)]


def _viewed(value: Value) -> Value:
    while value.node is not None and VIEW in value.node.op.traits:
        value = value.node.inputs[0]
    return value


def _trains(graph: Graph) -> bool:
    return any(value.type.requires_grad for value in graph.outputs)


def _is_active(node: Node) -> bool:
    return any(value.type.requires_grad for value in node.outputs)


def _is_free(loop: Loop) -> bool:
    """Whether a plan may cut it into chunks."""
    return loop.is_counted and {"chunks", "recompute"}.isdisjoint(loop.node.attributes)


def _depends_on_data(loop: Loop) -> bool:
    """Whether the trips do."""
    return not loop.is_counted or not symbols_of(loop.trips) <= {*bound_by(loop.body.graph.inputs)}


def _has_plain_state(loop: Loop) -> bool:
    kinds = [value.type for value in loop.carried]
    return bool(kinds) and all(isinstance(kind, (TensorType, ScalarType)) for kind in kinds)


def _size_of(value: Value) -> Size:
    kind = value.type
    is_sized = isinstance(kind, TensorType) and is_complete(kind)
    return kind.numel * value.dtype.itemsize if is_sized else 0


def _number(size: Size, symbols: Mapping[Symbol, int]) -> int:
    """A symbol that has no value counts as its bound, or as long."""
    while not isinstance(size := substitute(size, symbols), int):
        unknown = max(size.symbols, key=lambda symbol: symbol.order)
        size = substitute(size, {unknown: _LONG if unknown.high is None else unknown.high})
    return size


def _batched(loop: Loop) -> Size:
    """The bytes of one step that loop optimisation may hold for all steps at once."""
    values: dict[Value, None] = {}
    for node in loop.body.nodes:
        op = node.op
        is_total = not op.traits & {POINTWISE, VIEW} and any(_is_single(v) for v in node.outputs)
        is_torchs = not op.traits & {KERNEL, VIEW} and op.expansion is None
        if not node.blocks and (is_total or is_torchs or PRODUCT in op.traits or op in _BATCHED):
            values.update(dict.fromkeys(map(_viewed, (*node.inputs, *node.outputs))))
    # What leaves an inner loop may leave this one too, unless its size differs between steps.
    inner = (Loop(node) for node in loop.body.nodes if node.op is ops.loop)
    nested = [each.trips * _batched(each) for each in inner if each.is_counted]
    bound = symbols_bound_in(loop) if nested else set()
    own = sum(_size_of(value) for value in values if value.block is loop.body)
    return own + sum(size for size in nested if bound.isdisjoint(symbols_of(size)))


def _condensable(loop: Loop) -> Size:
    return sum(map(_size_of, condensable_stacks(loop)))


def _is_single(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.numel == 1


def _rounded(loop: Loop, count: int) -> int:
    """Where sizes vary, few different plans should come of them."""
    is_static = not symbols_of(loop.trips, *map(_size_of, loop.carried))
    return count if is_static or count < 1 else 1 << count.bit_length() - 1


def _chunk_length(loop: Loop, most: int, trips: int) -> int:
    """A divisor that is not much smaller spares a loop for the rest."""
    most = max(_rounded(loop, min(most, trips // 2)), 1)
    divisors = (n for n in range(most, most // 2, -1) if trips % n == 0)
    return next(divisors, most) if isinstance(loop.trips, int) else most


def _fewest_snapshots(chunks: int) -> int:
    return next(s for s in range(2, chunks + 3) if math.comb(s + _MOST_RUNS, s) >= chunks)
