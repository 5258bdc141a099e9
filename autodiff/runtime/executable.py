"""A graph made ready to run as fast as its device allows, with no autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autodiff.ir.graph import Graph
from autodiff.runtime.interpreter import Interpreter


class Executable:
    """Takes the graph's inputs and returns its outputs. Call it with gradients disabled.

    No output shares memory with an input or with another output, and none is a view. Its layout
    is in `output_orders`: dimensions from the outermost in memory to the innermost, or None for
    contiguous. `graph` is the graph as it runs, fused.
    """

    def __init__(
        self,
        graph: Graph,
        output_orders: Sequence[Sequence[int] | None] | None = None,
        name: str = "graph",
    ) -> None:
        self.graph, self.name = graph, name
        self._orders = output_orders or [None] * len(graph.outputs)
        self._interpreter = Interpreter(graph)

    def run(self, *inputs: Any) -> Sequence[Any]:
        outputs = self._interpreter(*inputs)
        for at, (output, order) in enumerate(zip(outputs, self._orders, strict=True)):
            if isinstance(output, torch.Tensor):
                layout = tuple(order or range(output.dim()))
                outputs[at] = torch.empty_permuted(
                    output.shape, layout, dtype=output.dtype, device=output.device
                ).copy_(output)
        return outputs
