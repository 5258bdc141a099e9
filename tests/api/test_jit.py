"""The compiled callable: methods, modules, fallback, limits, and life in a process."""

import concurrent.futures
import copy
import gc
import importlib.util
import linecache
import pickle
import subprocess
import sys
import time
import warnings
import weakref

import pytest
import torch
from torch import nn

import autodiff
from autodiff.api.versions import RECOMPILE_LIMIT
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


def test_module_shares_its_state_and_copies_whole():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    compiled, x = autodiff.jit(model, strict=True), torch.randn(4, 2)
    compiled(x)
    assert isinstance(compiled, nn.Module)
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert compiled.eval() is compiled and not model[1].training
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert twin[0].weight is not model[0].weight
        torch.testing.assert_close(twin(x), model(x))
    outer = nn.Sequential(compiled)
    outer.load_state_dict(nn.Sequential(copy.deepcopy(model)).state_dict())
    assert outer.double()(x.double()).dtype == torch.float64


def test_fallback_warns_once_with_the_line_and_the_reason():
    def timed(x):
        return x * (time.time() > 0)

    compiled, line = autodiff.jit(timed), timed.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf"test_jit.py:{line}: .*`time`") as caught:
        compiled(torch.ones(2)), compiled(torch.ones(2)), compiled(torch.ones(3))
    assert len(caught) == 1
    assert "time" in str(compiled.explain(torch.ones(2)))
    with pytest.raises(autodiff.CompileError):
        autodiff.jit(timed, strict=True)(torch.ones(2))


def test_outer_iterator_is_never_baked_in():
    batches = iter(range(5))
    with pytest.warns(UserWarning, match="iterator"):
        compiled = autodiff.jit(lambda x: x + next(batches))
        assert [compiled(torch.zeros(())).item() for _ in range(3)] == [0, 1, 2]


def test_caught_tensor_errors_follow_eager():
    def forgiving(a, b):
        try:
            return a + b
        except RuntimeError:
            return a

    with warnings.catch_warnings(action="ignore"):
        assert_like_eager(forgiving, [leaf(2), leaf(3)], strict=False)


def test_recompilation_is_explained_and_limited():
    compiled, x = autodiff.jit(lambda x, name: x * len(name)), torch.ones(2)
    for count in range(RECOMPILE_LIMIT):
        compiled(x, "a" * count)
    assert "`name` changed" in str(compiled.explain(x, "a"))
    with pytest.warns(UserWarning, match="limit"):
        assert compiled(x, "b" * 50).tolist() == [50, 50]
    assert compiled.compilations == RECOMPILE_LIMIT


def test_threads_compile_once():
    compiled = autodiff.jit(lambda x: (x * 2).tanh(), strict=True)
    inputs = [torch.randn(8) for _ in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs))
    torch.testing.assert_close(results, [(x * 2).tanh() for x in inputs])
    assert compiled.compilations == 1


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


def test_a_modules_own_methods_are_used():
    class Frozen(nn.Linear):
        def parameters(self, recurse=True):
            return iter([self.bias])

        def to(self, dtype):
            self.cast_to = dtype
            return self

    compiled = autodiff.jit(Frozen(2, 2))
    assert [parameter.shape for parameter in compiled.parameters()] == [(2,)]
    assert compiled.to(torch.float64) is compiled and compiled.cast_to is torch.float64


def test_a_compiled_modules_methods_work_inside_another_function():
    model = autodiff.jit(nn.Linear(2, 2))

    def penalized(x):
        return model.eval()(x).sum() + sum(p.square().sum() for p in model.parameters())

    compiled = assert_like_eager(penalized, [leaf(2)])
    model.bias = nn.Parameter(torch.ones(2))
    assert_like_eager(penalized, [leaf(2)], compiled=compiled)


def test_a_modules_class_is_refused():
    with pytest.raises(TypeError, match=r"pass `Linear\(...\)`"):
        autodiff.jit(nn.Linear)
