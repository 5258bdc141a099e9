"""A graph split for training: one `f`, and a `df` for each set of vjps that are defined."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import NamedTuple

from attrs import frozen

from autodiff.gradients.cotangents import Cotangent, Cotangents
from autodiff.gradients.node_gradient import values_read
from autodiff.gradients.recordings import record_foreign_ops
from autodiff.gradients.residuals.reload import supply
from autodiff.gradients.residuals.tapes import Reverse, Tapes
from autodiff.gradients.sweep import Sweep, count_active_loops, nodes_between
from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.graph import Graph, Node, Value
from autodiff.ir.types import TensorType, Type
from autodiff.passes.dce import erase_unused
from autodiff.passes.gradient_flow import (
    propagate_requires_grad,
    upstream_of,
    values_requiring_grad,
)
from autodiff.passes.lambda_lift import size_type, top_level_symbols, unbound_symbols
from autodiff.passes.segments import copy_segment_results
from autodiff.passes.stages import optimize


class Demands(NamedTuple):
    """What the autograd that runs a split asks of it. Numbers are positions in the graph."""

    groups: list[list[int]]  # The outputs that require a gradient. Each group gets a `Part`.
    feeding: set[int]  # The outputs that others of their group are computed from.
    safe: list[bool]  # Which inputs, then outputs, may be captured without a private copy.
    is_repeatable: bool  # Whether a second backward must work with nothing retained.
    emit_flags: Callable[[Graph, Container[Value]], dict[int, Value]]  # Given the active values.
    prepare: Callable[[Graph], object] | None = None  # Changes the optimised graph, for the sweep.


@frozen(eq=False)
class Part:
    """Outputs of `f` that share a backward, and what it takes. Numbers are positions in `f`."""

    outputs: list[int]
    feeding: list[int]  # Those that others are computed from.
    inputs: list[int]  # Those that the outputs' gradients can reach.
    captured_inputs: list[int]
    captured_outputs: list[int]
    temporaries: list[int]  # The other captured outputs that require a gradient.

    @property
    def vjps(self) -> list[int]:
        return [*self.outputs, *self.temporaries]


class Backward(NamedTuple):
    """`df` takes the defined vjps, then all that its part captures."""

    df: Graph
    inputs: list[int]  # The inputs of `f` whose gradients it returns.


class _Draft(NamedTuple):
    """A reverse pass that still reads the forward graph's values."""

    df: Graph
    sweep: Sweep
    inputs: list[int]

    @property
    def reverse(self) -> Reverse:
        return Reverse([*self.df.nodes, self.df.block.end], self.sweep.mirrors)


class Split:
    """`f` returns the graph's outputs, then what `df` captures, then the `flags`.

    `flags` maps each output that requires a gradient on some paths only to the output that says
    whether it does. The inputs in `overwritten` are never captured as they are.
    """

    def __init__(self, graph: Graph, demands: Demands, overwritten: Collection[int]) -> None:
        self.real_outputs = len(graph.outputs)
        self.plain = graph.copy()
        self.parts: list[Part] = []
        self.flags: dict[int, int] = {}
        self.shared: set[int] = set()  # The outputs that more than one part has.
        self._lock = threading.RLock()  # A sweep adds to the use lists of the forward graph.
        self.calls_python = False  # Whether `f` or `df` hands tensors to code that is not ours.
        self.is_repeatable = demands.is_repeatable
        with graph.facts.frozen():
            propagate_requires_grad(self.plain)
            optimize(self.plain)
            self.f = self.plain
            if demands.groups:
                safe = list(demands.safe)
                for at in overwritten:
                    safe[at] = False
                self._plan(demands._replace(safe=safe))

    def _plan(self, demands: Demands) -> None:
        graph = self._graph = self.plain.copy()
        if demands.prepare is not None:
            demands.prepare(graph)
        copy_segment_results(graph)
        self._active = values_requiring_grad(graph)
        # Optimisation may have shown that an output depends on no input that requires a gradient.
        groups = [[at for at in g if graph.outputs[at] in self._active] for g in demands.groups]
        if not (groups := [group for group in groups if group]):
            return
        has_blocks = any(node.blocks for node in self.plain.nodes)
        if has_blocks:  # Some formulas consult the types, which loop rewrites leave stale.
            propagate_requires_grad(graph)
        count_active_loops(self._active)
        record_foreign_ops(graph, self._active)
        flags = demands.emit_flags(graph, self._active) if has_blocks else {}
        self._outputs, self._feeding = list(graph.outputs), demands.feeding
        self._order = {node: at for at, node in enumerate(graph.nodes)}
        self._symbols = top_level_symbols(graph)
        # Where each captured value is found among the inputs and outputs of `f`.
        ends = enumerate(zip([*graph.inputs, *graph.outputs], demands.safe, strict=True))
        self._slots = {value: at for at, (value, usable) in reversed(list(ends)) if usable}
        self._tapes = Tapes(graph.block, set(self._slots))
        everything = sorted(at for group in groups for at in group)
        # The sweep that chose what to save serves the first call of `backward` too.
        first = self._choose_saved(everything)
        self._first: _Draft | None = first
        used = {node.op for each in (graph, first.df) for node in each.walk()}
        self.calls_python = not used.isdisjoint((ops.foreign, ops.python_call, ops.deferred))
        self.whole = self._part(everything, list(self._tapes.saved))
        single = len(groups) == 1
        self.parts = [self.whole] if single else [self._part(g, self._used_by(g)) for g in groups]
        for at, flag in flags.items():
            self.flags[at] = len(self._outputs)
            self._outputs.append(flag)
        graph.block.set_results(self._outputs)
        owners = Counter(at for p in self.parts for at in {*p.outputs, *p.captured_outputs})
        self.shared = {at for at, count in owners.items() if count > 1}
        self.f = graph
        if has_blocks:  # Later sweeps need the loops as they are now.
            self.f = graph.copy()
            propagate_requires_grad(self.f)
            optimize(self.f)

    def _choose_saved(self, outputs: list[int]) -> _Draft:
        """Plan for the gradients of the outputs, and so for those of the saved values."""
        seeds = [self._outputs[at] for at in outputs]
        draft = self._sweep(seeds)
        read = self._tapes.extend(draft.reverse)
        if self._tapes.exits:
            self._active = values_requiring_grad(self._graph)
        self._saved_need_more = not self._covers_own_gradients(read, draft.sweep)
        count = -1
        while self._saved_need_more and count != len(self._tapes.saved):
            count = len(self._tapes.saved)
            further = self._sweep([*seeds, *(v for v in self._tapes.saved if v in self._active)])
            self._tapes.extend(further.reverse)
            further.df.block.discard()
            self._active = values_requiring_grad(self._graph)
        return draft

    def _covers_own_gradients(self, read: Iterable[Value], sweep: Sweep) -> bool:
        """Whether gradients of the values that a sweep reads would need nothing else."""
        known = set(read)
        missed = {v.node for v in known if v.node and v in self._active and v not in sweep.reached}
        return all(
            not node.blocks
            and not sweep.reached.isdisjoint(node.outputs)
            and values_read(node, node.outputs, self._active) <= known
            for node in missed
        )

    def _used_by(self, outputs: list[int]) -> list[Value]:
        """The saved values that these outputs' backward reads, at any order."""
        used: list[Value] = []
        while True:
            seeds = [
                *(self._outputs[at] for at in outputs),
                *(v for v in used if v in self._active),
            ]
            draft = self._sweep(seeds)
            found = self._tapes.saved_for(draft.reverse)
            draft.df.block.discard()
            if len(found) == len(used) or not self._saved_need_more:
                return found
            used = found

    def _slot(self, value: Value) -> int:
        """Its place among the inputs and then the outputs of `f`. It may become an output."""
        if value not in self._slots:
            self._slots[value] = len(self._graph.inputs) + len(self._outputs)
            self._outputs.append(value)
        return self._slots[value]

    def _part(self, outputs: list[int], saved: list[Value]) -> Part:
        """It captures `saved`, and as numbers the sizes that their types do not give."""
        inputs = self._graph.inputs
        in_order = sorted(saved, key=self._slot)
        sizes = [self._graph.constant(s.size) for s in unbound_symbols(self._symbols, in_order)]
        slots = sorted(map(self._slot, (*saved, *sizes)))
        captured = [slot - len(inputs) for slot in slots if slot >= len(inputs)]
        temporaries = [
            at for at in captured if self._outputs[at] in self._active and at not in outputs
        ]
        reachable = upstream_of(self._outputs[at] for at in (*outputs, *temporaries))
        return Part(
            outputs,
            [at for at in outputs if at in self._feeding],
            [at for at, value in enumerate(inputs) if value in reachable and value in self._active],
            [slot for slot in slots if slot < len(inputs)],
            captured,
            temporaries,
        )

    def _sweep(self, seeds: Sequence[Value], wanted: Collection[int] | None = None) -> _Draft:
        """A `df` from the gradients of `seeds` to those of the `wanted` inputs, or of all."""
        df, inputs = Graph(self._graph.facts), self._graph.inputs
        sweep, sums = Sweep(self._active), Cotangents(self._active)
        nodes: list[Node] = nodes_between(seeds, self._active)
        with Builder(df.block):
            for seed in seeds:
                sums.add(
                    seed, Cotangent(df.block.add_parameter(seed.type.with_requires_grad(True)))
                )
            sweep.run(sorted(nodes, key=self._order.__getitem__), sums)
            reached = [at for at, value in enumerate(inputs) if value in sums]
            reached = [at for at in reached if wanted is None or at in wanted]
            df.block.set_results(sums[inputs[at]].or_none() for at in reached)
        erase_unused(df.walk(), producers=False)
        return _Draft(df, sweep, reached)

    def captured_types(self, part: Part) -> list[Type]:
        inputs = [self.f.inputs[at] for at in part.captured_inputs]
        outputs = [self.f.outputs[at] for at in part.captured_outputs]
        return [value.type for value in (*inputs, *outputs)]

    def backward(
        self, part: Part, defined: Sequence[int], wanted: Collection[int] | None = None
    ) -> Backward:
        """The backward of `part` when the outputs `defined` have vjps, for the `wanted` inputs."""
        with self._lock, self._graph.facts.frozen():
            draft = self._first
            if draft and part is self.whole and list(defined) == part.outputs and wanted is None:
                self._first = None
            else:
                draft = self._sweep([self._outputs[at] for at in defined], wanted)
            df, given = draft.df, {}
            captured = [self._graph.inputs[at] for at in part.captured_inputs]
            for value in (*captured, *(self._outputs[at] for at in part.captured_outputs)):
                if value.is_constant:
                    df.block.add_parameter(size_type(value.literal))
                else:
                    kind = value.type
                    if isinstance(kind, TensorType):
                        kind = kind.with_requires_grad(value in self._active)
                    given[value] = df.block.add_parameter(kind, value.name)
            supply(draft.reverse, self._tapes, given)
            propagate_requires_grad(df)
            return Backward(df, draft.inputs)
