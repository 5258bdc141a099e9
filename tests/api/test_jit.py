"""Compiled functions and methods, and where their source comes from."""

import gc
import importlib.util
import linecache
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import autodiff
from tests.capture.scenarios import kinds
from tests.oracle import assert_like_eager, leaf


@autodiff.jit
def decorated(x, *more, scale=1, **named):
    return {"sum": x * scale + sum(more) + sum(named.values())}


class Scaler(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(gain))

    @autodiff.jit(strict=True)
    def forward(self, x):
        return x * self.gain


def test_keywords_and_nested_results():
    x = torch.ones(2)
    assert decorated(x, x, scale=3, extra=x)["sum"].tolist() == [5, 5]
    assert decorated(x)["sum"].tolist() == [1, 1]
    assert decorated.__name__ == "decorated"
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_instances_share_a_compiled_method_and_are_not_kept_alive():
    first, second, x = Scaler(2.0), Scaler(3.0), torch.ones(2)
    assert (first(x).tolist(), second(x).tolist()) == ([2, 2], [3, 3])
    assert first.forward.compilations == 1
    assert first.forward.graph_for(x).outputs
    watched = [weakref.ref(first), weakref.ref(x)]
    del first, x
    gc.collect()
    assert [link() for link in watched] == [None, None]


def test_jit_inside_jit_is_one_graph():
    inner, model = Scaler(2.0), autodiff.jit(nn.Linear(2, 2))
    assert_like_eager(lambda x: decorated(model(inner(x)))["sum"], [leaf(2)])
    assert "aten::mul" in kinds(lambda x: inner(x), leaf(2))


def test_edited_file_is_not_what_runs(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def fn(x):\n    return x * 2\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text("def fn(x):\n    return x * 3\n")
    assert autodiff.jit(module.fn, strict=True)(torch.ones(1)).item() == 2


LOOP = "def fn(x):\n    for _ in range(50):\n        x = x.sin()\n    return x\n"


def test_notebook_cell_is_rolled(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, LOOP.splitlines(True), "<cell>"))
    exec(compile(LOOP, "<cell>", "exec"), scope := {})
    assert "prim::Loop" in kinds(scope["fn"], leaf(2))


def test_command_line_program_is_rolled():
    program = f"import autodiff, torch\n{LOOP}print(autodiff.trace(fn, torch.ones(2)))"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "prim::Loop" in run.stdout, run.stderr


@pytest.mark.parametrize("budget", [0, -5, 0.5, True, "8GB", float("nan")])
def test_bad_budget(budget):
    with pytest.raises(ValueError, match="memory_budget"):
        autodiff.jit(torch.sin, memory_budget=budget)


def test_a_compiled_method_is_pickled_by_name_and_equals_itself():
    model = Scaler(2.0)
    assert pickle.loads(pickle.dumps(Scaler.forward)) is Scaler.forward
    assert model.forward in {model.forward} and model.forward != Scaler(2.0).forward


def test_what_would_not_become_a_method_does_not_when_compiled():
    class Layer:
        squash, scale = autodiff.jit(torch.tanh), autodiff.jit(Scaler(2.0).extra_repr)

        def apply(self, x):
            return self.squash(x) + len(self.scale())

    assert Layer().apply(torch.zeros(())).item() == 0
