"""A graph as a function that torch's autograd can differentiate, to any order."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from autodiff.autograd.budget import choose_plan
from autodiff.autograd.eager_graph import split_like_eager
from autodiff.autograd.light_loops import light_loops, taped_for_inference
from autodiff.autograd.node import AutogradNode, CompiledBackward, Run, record, without_autograd
from autodiff.backends.compile import Executable
from autodiff.backends.diagnostics import Diagnostics
from autodiff.backends.interpreter import Environment
from autodiff.backends.peak import memory_use
from autodiff.backends.strides import ANY_ORDER
from autodiff.collector import CompiledOnFirstUse, collector_paused
from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.estimates import expecting
from autodiff.ir.graph import Graph, Value
from autodiff.ir.sizes import Symbol
from autodiff.ir.symbols import bound_by
from autodiff.ir.types import TensorType
from autodiff.passes.lambda_lift import Gradient
from autodiff.passes.memory_plan import MemoryPlan, MemoryPlanner

_MOST_SIZES = 1024  # The sets of sizes whose plan is remembered.
_ASSUMED = 4095, 8191  # Of a size that only the data bounds. Both leave a last chunk nearly whole.


class CompiledGraph:
    """`run` takes the graph's inputs and returns its outputs, laid out as `Executable` does.

    Gradients flow to the inputs whose types require one. `overwritten` lists the inputs that the
    caller changes in place after the run, which backward must therefore not read. Each memory
    plan that the sizes of its calls need is compiled by itself.
    """

    @collector_paused()
    def __init__(
        self,
        graph: Graph,
        output_orders: Sequence[Sequence[int] | None] | None = None,
        memory_budget: int | None = None,
        diagnostics: Diagnostics | None = None,
        overwritten: Collection[int] = (),
    ) -> None:
        self._inputs, self._budget = list(graph.inputs), memory_budget
        self._diagnostics = diagnostics or Diagnostics("graph")
        self._planner = MemoryPlanner(graph)
        self._compile = functools.partial(
            PlannedGraph, graph, output_orders, memory_budget, self._diagnostics, overwritten
        )
        self._compiled: dict[MemoryPlan, PlannedGraph] = {}
        self._lock = threading.RLock()
        symbols = bound_by(graph.inputs)
        hints = {symbol: symbol.hint for symbol in symbols if symbol.hint is not None}
        has_choice = memory_budget is not None or self._planner.may_need_chunks
        self._varies = has_choice and bool(symbols)
        is_known = has_choice and len(hints) == len(symbols)
        self._first = self._choose(hints) if is_known else self._with_plan(MemoryPlan())

    @CompiledOnFirstUse
    def run(self) -> Run:
        if not self._varies:
            return self._first.run
        inputs = self._inputs
        counts = [len(bound_by(inputs[:at])) for at in range(len(inputs) + 1)]
        binding = [at for at in range(len(inputs)) if counts[at + 1] > counts[at]]
        sizes = (f"x[{at}]{'.shape' * isinstance(inputs[at].type, TensorType)}," for at in binding)
        sizes_of = eval(f"lambda x: ({' '.join(sizes)})")  # On small tensors, a loop would show.
        runs: dict[Any, Run] = {}

        def run(*items: Any) -> Sequence[Any]:
            if (chosen := runs.get(key := sizes_of(items))) is None:
                if len(runs) >= _MOST_SIZES:
                    runs.clear()
                chosen = runs[key] = self.for_inputs(items).run
            return chosen(*items)

        return run

    @property
    def has_dependent_outputs(self) -> bool:
        """Whether one output is computed from another, and so has a gradient that is not seen."""
        return any(part.feeding for part in self._first.parts)

    @property
    def forward_graph(self) -> Graph:
        return self._first.forward_graph

    @property
    def gradient(self) -> Gradient:
        return self._first.gradient

    @property
    def saved(self) -> list[TensorType]:
        return self._first.saved

    def symbols_in(self, inputs: Sequence[Any]) -> dict[Symbol, int]:
        frame = Environment({})
        frame.bind(self._inputs, inputs)
        return frame.symbols

    def for_inputs(self, inputs: Sequence[Any]) -> PlannedGraph:
        return self._choose(self.symbols_in(inputs)) if self._varies else self._first

    def _choose(self, symbols: Mapping[Symbol, int]) -> PlannedGraph:
        with collector_paused(), self._lock:
            if self._budget is None:
                plain = self._planner.plan(symbols)
                f = self._with_plan(plain, symbols).unfused_f
                return self._with_plan(self._planner.recomputing(plain, symbols, f), symbols)

            def peak_of(plan: MemoryPlan) -> int:
                return self._with_plan(plan, symbols).peak_assuming(symbols, _ASSUMED[0])

            plan, least = choose_plan(self._planner, symbols, self._budget, self._compiled, peak_of)
            if least is not None:
                self._diagnostics.misses_budget(self._budget, least)
            chosen = self._with_plan(plan, symbols)
            if not self._varies:
                self._compiled.clear()
            return chosen

    def _with_plan(
        self, plan: MemoryPlan, symbols: Mapping[Symbol, int] | None = None
    ) -> PlannedGraph:
        if plan not in self._compiled:
            with expecting(symbols or {}):
                self._compiled[plan] = self._compile(self._planner.apply(plan), plan.uncopied)
        return self._compiled[plan]


class PlannedGraph:
    """A graph compiled with one memory plan: `planned` is what the plan has made of it."""

    def __init__(
        self,
        graph: Graph,
        output_orders: Sequence[Sequence[int] | None] | None,
        memory_budget: int | None,
        diagnostics: Diagnostics,
        overwritten: Collection[int],
        planned: Graph,
        uncopied: Collection[int],
    ) -> None:
        may_tape = memory_budget is None
        split = self._split = split_like_eager(graph, overwritten, planned, uncopied, may_tape)
        self.parts, self.unfused_f = split.parts, split.f
        orders = list(output_orders or [None] * split.real_outputs)
        # An extension's kernel may read a saved tensor through its pointer.
        saved_order = None if split.calls_python else ANY_ORDER
        more = [saved_order] * (len(split.f.outputs) - split.real_outputs)
        self._plain = functools.cache(
            lambda: Executable(taped_for_inference(split.plain), orders, diagnostics)
        )
        self._f = Executable(split.f, orders + more, diagnostics) if split.parts else self._plain()

        def compile_df(df: Graph) -> Run:
            return CompiledGraph(df, None, memory_budget, diagnostics.piece("backward")).run

        node_of = functools.partial(AutogradNode, split, diagnostics, compile_df)
        self._node_of = functools.cache(node_of)

    @CompiledOnFirstUse
    def run(self) -> Run:
        split, plain = self._split, self._plain
        if not split.parts:
            return without_autograd(self._f.run)
        nodes = [self._node_of(part) for part in split.parts]
        inference = without_autograd(lambda *inputs: plain().run(*inputs))
        return record(self._f.run, nodes, split.real_outputs, inference)

    @property
    def forward_graph(self) -> Graph:
        """The fused graph. Each node that it gives torch's autograd is a `DifferentiableGraph`."""
        plain, parts = self._split.plain, self._split.parts
        if not parts:
            return Executable(plain).graph if light_loops(plain) else self._f.graph
        graph = Graph(plain.facts)
        inputs = [graph.block.add_parameter(value.type, value.name) for value in plain.inputs]
        later = {at for part in parts[1:] for at in part.outputs}
        first = [at for at in range(len(plain.outputs)) if at not in later]
        outputs: dict[int, Value] = {}
        for positions in (first, *(part.outputs for part in parts[1:])):
            piece = plain.copy()
            piece.block.set_results([piece.outputs[at] for at in positions])
            types, fused = [value.type for value in piece.outputs], Executable(piece).graph
            node = Builder(graph.block).insert(
                ops.differentiable_graph, inputs, types, Subgraph=fused
            )
            outputs.update(zip(positions, node.outputs, strict=True))
        graph.block.set_results(outputs[at] for at in sorted(outputs))
        return graph

    @property
    def gradient(self) -> Gradient:
        """`f` and `df` as they run when the graph's own outputs all have vjps."""
        split = self._split
        if not split.parts:
            return Gradient(self._f.graph, Graph(split.f.facts), split.real_outputs, [], [], [], [])
        part, backward = split.whole, self._usual_backward()
        return Gradient(
            self._f.graph,
            backward.graph,
            split.real_outputs,
            list(part.outputs),
            list(part.captured_inputs),
            list(part.captured_outputs),
            list(backward.inputs),
        )

    @property
    def saved(self) -> list[TensorType]:
        """The tensors that are kept for backward: inputs first, then outputs and temporaries."""
        split = self._split
        types = split.captured_types(split.whole) if split.parts else []
        return [kind for kind in types if isinstance(kind, TensorType)]

    def peak_bytes(self, symbols: Mapping[Symbol, int]) -> int | None:
        """The most that a call and its backward hold at once, beyond the arguments, the results
        and the gradients. None if the data decide."""
        first, second = (self.peak_assuming(symbols, assumed) for assumed in _ASSUMED)
        return max(first, second) if second <= 1.1 * first else None

    @collector_paused()
    def peak_assuming(self, symbols: Mapping[Symbol, int], assumed: int) -> int:
        f = memory_use(self._f, symbols, self._split.real_outputs, assumed)
        backward = self._usual_backward().executable if self._split.parts else None
        if backward is None:
            return f.tensors + f.arena
        df = memory_use(backward, symbols, len(backward.graph.outputs), assumed)
        return max(f.tensors, f.kept + df.tensors) + max(f.arena, df.arena)

    def _usual_backward(self) -> CompiledBackward:
        part = self._split.whole
        return self._node_of(part).backward_for(tuple(at not in part.outputs for at in part.vjps))
