"""The driver, DCE, CSE and trip counting."""

import pytest
import torch

from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.errors import RunError, VerifyError
from autodiff.ir.graph import Graph
from autodiff.ir.ops.control import Loop
from autodiff.ir.types import TensorType
from autodiff.passes.cse import eliminate_common_subexpressions
from autodiff.passes.loops.counting import count_trips
from autodiff.passes.pipeline import Pipeline
from autodiff.passes.stages import lower, optimize
from autodiff.runtime.interpreter import Interpreter
from tests.passes.harness import body_kinds, kinds, loops, read, transform

SQUARE = """graph(%x : Double(3)):
  %y = aten::mul(%x, %x)
  %z = aten::tanh(%y)
  return (%z)"""


def test_driver_names_the_pass_that_broke_the_graph(monkeypatch):
    def swap_nodes(graph):
        graph.nodes[1].move_before(graph.nodes[0])

    monkeypatch.setenv("AUTODIFF_VERIFY", "1")
    with pytest.raises(VerifyError, match=r"swap_nodes.*not in scope"):
        Pipeline(swap_nodes)(read(SQUARE))


def test_driver_logs_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("AUTODIFF_LOG", "passes")
    Pipeline(eliminate_common_subexpressions, lambda graph: None)(read(SQUARE))
    logged = capsys.readouterr().err
    assert "eliminate_common_subexpressions" in logged and "aten::tanh" in logged


def test_driver_stops_once_nothing_changes():
    answers = [True, True, False, False, False]
    Pipeline(*[lambda graph: answers.pop(0)] * 2, rounds=9)(read(SQUARE))
    assert len(answers) == 2


def test_dead_carried_values_stacks_and_results_go():
    graph = transform("""graph(%x : Double(3), %flag : bool):
      %seed = prim::Seed({cpu})
      %a : Double(3), %b : Double(3), %c : Double(4, 3) = prim::Loop({4}, {True}, %x, %x)
        block0(%t : int, %p : Double(3), %q : Double(3)):
          %u : Double(3), %v : Double(3) = prim::If(%flag)
            block0():
              %s = aten::sin(%p)
              %e = aten::exp(%q)
              -> (%s, %e)
            block1():
              -> (%p, %q)
          -> ({True}, %u, %v, %v)
      return (%a)""")
    assert [len(node.outputs) for node in graph.walk() if node.blocks] == [1, 1]
    assert not {"aten::exp", "prim::Seed"} & {node.kind for node in graph.walk()}


def test_an_assert_keeps_its_loop_alive():
    graph = read("""graph(%x : Double(3)):
      %a : Double(3) = prim::Loop({4}, {True}, %x)
        block0(%t : int, %p : Double(3)):
          %small = aten::lt(%p, {4})
          = prim::Assert[message="too large"](%small)
          %q = aten::mul(%p, {2})
          -> ({True}, %q)
      return (%x)""")
    optimize(graph)
    with pytest.raises(RunError, match="too large"):
        Interpreter(graph)(torch.ones(3).double())


def test_equal_nodes_merge_only_where_one_dominates():
    graph = transform(
        """graph(%x : Double(3), %y : Double(3), %flag : bool):
      %a = aten::mul(%x, %y)
      %u : Double(3) = prim::If(%flag)
        block0():
          %b = aten::mul(%y, %x)
          %c = aten::sin(%b)
          -> (%c)
        block1():
          -> (%x)
      %d = aten::sin(%a)
      %e = aten::sub(%x, %y)
      %f = aten::sub(%y, %x)
      %g = aten::mul(%x, {0.0})
      %h = aten::mul(%x, {-0.0})
      return (%u, %d, %e, %f, %g, %h)""",
        eliminate_common_subexpressions,
    )
    assert kinds(graph) == ["mul", "If", "sin", "sub", "sub", "mul", "mul"]
    assert kinds(graph.nodes[-6].blocks[0]) == ["sin"]


@pytest.mark.parametrize(("start", "trips"), [(0.5, 0), (3.0, 2), (1e9, 6)])
def test_trips_are_counted_by_a_minimal_copy(start, trips):
    def count_and_stack(graph):
        loop = count_trips(Loop(loops(graph)[0]))
        assert loop.is_counted
        stack = loop.add_stack(loop.carried[0])
        assert len(Interpreter(with_output(graph, stack))(*inputs)[-1]) == trips

    def with_output(graph, value):
        graph.block.end.add_input(value)
        copy = graph.copy()
        graph.block.set_results(graph.outputs[:-1])
        return copy

    inputs = [torch.tensor(start, dtype=torch.float64, requires_grad=True)]
    graph = transform(
        """graph(%x : Double()):
      %large = aten::gt(%x, {1})
      %enters = aten::item(%large)
      %a : Double(), %b : Double() = prim::Loop({6}, %enters, %x, %x)
        block0(%t : int, %p : Double(), %q : Double()):
          %half = aten::mul(%p, {0.5})
          %s = aten::sin(%q)
          %more = aten::gt(%half, {1})
          %go = aten::item(%more)
          -> (%go, %half, %s)
      return (%a, %b)""",
        count_and_stack,
        inputs=inputs,
    )
    assert "sin" not in body_kinds(graph, 0)
    assert body_kinds(graph, 1) == ["mul", "sin"]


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
