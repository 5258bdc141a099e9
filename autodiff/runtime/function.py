"""A graph as a function that torch's autograd can differentiate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.ir.graph import Graph
from autodiff.runtime.executable import Executable


class CompiledGraph:
    """Takes the graph's inputs and returns its outputs, laid out as `Executable` lays them out."""

    def __init__(
        self,
        graph: Graph,
        output_orders: Sequence[Sequence[int] | None] | None = None,
        memory_budget: int | None = None,
        name: str = "graph",
    ) -> None:
        self._forward = Executable(graph, output_orders, name)

    def run(self, *inputs: Any) -> Sequence[Any]:
        return self._forward.run(*inputs)
