"""Whole stages."""

import torch

from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.graph import Graph
from autodiff.ir.types import TensorType
from autodiff.passes.stages import lower
from tests.passes.harness import kinds, transform


def test_lowering_strips_what_only_gradients_need():
    graph = transform(
        """graph(%x : Double(3)):
      %a = aten::detach(%x)
      %b = aten::clone(%a)
      %c = aten::reciprocal(%b)
      return (%c)""",
        lower,
        lowered=True,
    )
    assert kinds(graph) == ["div"]


def test_a_long_graph_needs_no_deep_recursion():
    graph = Graph()
    total = x = graph.block.add_parameter(TensorType((1500, 2), torch.float32))
    with Builder(graph.block):
        zeros = ops.full(x.sizes, 0, x.dtype, x.device)
        for at in range(1500):
            total = total + ops.select_scatter(zeros, ops.select(x, 0, at) * 1, 0, at)
    graph.block.set_results([total])
    lower(graph)
    assert kinds(graph) == ["add"]
