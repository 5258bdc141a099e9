"""What `jit` makes of a `Graph`: a function that it can capture."""

import functools
import inspect
import keyword
import re
from typing import Any

import torch

from autodiff.api.run import check_arguments, converted, hidden_gradient, run, why_no_gradient
from autodiff.capture.graphs.replay import bind_sizes, replay
from autodiff.capture.graphs.source import python_function
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.tensors.arguments import map_leaves
from autodiff.capture.tensors.tracer import current_tracer
from autodiff.ir.cloning import inline_subgraphs
from autodiff.ir.errors import CompileError
from autodiff.ir.graph import Graph
from autodiff.ir.ops.script import ScriptOp
from autodiff.ir.parser import parse
from autodiff.ir.symbols import bound_by
from autodiff.ir.types import FLOAT
from autodiff.passes.undefined import lower_grad_of
from autodiff.script.shapes import propagate_shapes


class GraphFunction:
    """Takes the graph's inputs, and returns its output, or a tuple if there is not just one.

    A traced graph's parameters and buffers may be left out: those that were traced are then used.
    """

    __name__ = "graph"

    def __init__(self, graph: Graph) -> None:
        self._graph = graph.copy()
        self._graph.signature = graph.signature
        self.captured = graph.signature.captured if graph.signature else ()
        inline_subgraphs(self._graph)
        if not any(isinstance(node.op, ScriptOp) for node in self._graph.walk()):
            with self._graph.facts.frozen():
                propagate_shapes(self._graph)

    @property
    def __signature__(self) -> inspect.Signature:
        """So that `explain` and the reasons for recompiling name the inputs."""
        names = [re.sub(r"\W", "_", value.name or "") for value in self._graph.inputs]
        usable = (
            name
            if name.isidentifier() and not keyword.iskeyword(name) and names.count(name) == 1
            else f"_input_{at}"
            for at, name in enumerate(names)
        )
        kind = inspect.Parameter.POSITIONAL_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in usable])

    def __reduce__(self) -> Any:
        return _from_text, (str(self._graph), self._graph.signature)

    def __call__(self, *inputs: Any) -> Any:
        tracer = current_tracer()
        capture: Any = tracer and tracer.host
        if len(inputs) + len(self.captured) == len(self._graph.inputs):
            inputs += capture.attribute(self, "captured") if capture else self.captured
        self._check_gradients(inputs)
        outputs = self._capture(capture, inputs) if capture else self._interpret(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _check_gradients(self, inputs: tuple[Any, ...]) -> None:
        for at, item in enumerate(inputs[: len(self._graph.inputs)]):
            if torch.is_grad_enabled() and (reason := why_no_gradient(self._graph, at, item)):
                raise ValueError(reason)

    def _interpret(self, inputs: tuple[Any, ...]) -> Any:
        outputs = run(self._graph, *inputs)
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
            if kind := hidden_gradient(self._graph):
                raise CompileError(f"{kind} has a gradient only if the graph compiles")
        return outputs

    def _capture(self, capture: Any, inputs: tuple[Any, ...]) -> Any:
        """A call that does not fit raises, and the interpreter then says what is wrong."""
        graph, items = self._graph, list(inputs)
        check_arguments(graph, [map_leaves(_example, capture.expose(item)) for item in inputs])
        for at, (value, item) in enumerate(zip(graph.inputs, inputs, strict=True)):
            if isinstance(item, Number):
                items[at] = capture.call(float, item) if value.type == FLOAT else item
            else:
                items[at] = converted(item, value.type)
        symbols = bind_sizes(capture.tracer, graph, items)
        if (outputs := replay(capture, graph, items, symbols)) is not None:
            return outputs
        capture.external.fix(self._function, "graph")
        sizes = (symbols.get(symbol, 0) for symbol in bound_by(graph.inputs))
        return capture.call(self._function, *items, *map(capture.tracer.numbers.from_size, sizes))

    @functools.cached_property
    def _function(self) -> Any:
        graph = self._graph.copy()
        lower_grad_of(graph)
        return python_function(graph, "jit")


def _example(item: Any) -> Any:
    return item.python_type() if isinstance(item, Number) else item


def _from_text(text: str, signature: Any) -> GraphFunction:
    graph = parse(text)
    graph.signature = signature
    return GraphFunction(graph)
