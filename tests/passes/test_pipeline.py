"""The driver of passes."""

import pytest

from autodiff.ir.errors import VerifyError
from autodiff.passes.cse import eliminate_common_subexpressions
from autodiff.passes.pipeline import Pipeline
from tests.passes.harness import read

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
