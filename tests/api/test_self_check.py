"""On a torch or a machine that fails the self-check, results are still eager's."""

import functools
import subprocess
import sys
import warnings

import pytest
import torch

import autodiff
from autodiff.__main__ import main
from autodiff.api import self_check
from autodiff.backends.cpu.emit import arithmetic
from autodiff.gradients.formulas.table import FORMULAS
from autodiff.ir import ops, switches, torch_private


@pytest.fixture(autouse=True)
def new_process(monkeypatch, tmp_path):
    """As if nothing had been checked yet, in this process or before it."""
    monkeypatch.setenv("AUTODIFF_CACHE", str(tmp_path))
    monkeypatch.setattr(self_check, "diagnosis", functools.cache(self_check.diagnosis.__wrapped__))
    monkeypatch.setattr(self_check, "_reported", set())
    monkeypatch.setattr(switches, "_kernels_have_failed", False)


@pytest.fixture
def wrong_kernels(monkeypatch):
    monkeypatch.setitem(arithmetic.OPERATIONS, ops.sin, arithmetic.OPERATIONS[ops.cos])


@pytest.fixture
def wrong_gradients(monkeypatch):
    monkeypatch.setitem(FORMULAS, ops.sin, FORMULAS[ops.cos])


def warnings_from_two_functions():
    x = torch.randn(5, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (lambda x: (x * 2).sin(), lambda x: x.sin() + 1):
            results = [f(x) for f in (autodiff.jit(function), function)]
            torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))
    return [str(warning.message) for warning in caught]


def test_a_pass_is_silent_and_is_remembered_until_torch_changes(monkeypatch):
    assert warnings_from_two_functions() == []
    monkeypatch.setattr(self_check, "examine", lambda: self_check.Diagnosis("asked again"))
    assert not self_check.diagnosis.__wrapped__().problem
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    assert self_check.diagnosis.__wrapped__().problem == "asked again"


def test_wrong_kernels_are_turned_off(wrong_kernels):
    (message,) = warnings_from_two_functions()
    assert "kernels are off" in message and "autodiff doctor" in message


def test_wrong_gradients_turn_compiling_off(wrong_gradients):
    (message,) = warnings_from_two_functions()
    assert "functions run eagerly" in message
    with pytest.raises(autodiff.CompileError, match="self-check failed"):
        autodiff.jit(torch.sin, strict=True)(torch.ones(2))
    with pytest.raises(autodiff.CompileError, match="self-check failed"):
        autodiff.trace(torch.sin, torch.ones(2))


def test_it_passes_under_the_callers_modes_and_draws_nothing():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert not self_check.examine().problem
    assert torch.equal(state, torch.get_rng_state())


def test_a_pass_with_the_kernels_just_turned_off_is_not_remembered(monkeypatch, tmp_path):
    def beside_a_failing_thread():
        switches.turn_off_kernels()
        return self_check.Diagnosis()

    monkeypatch.setattr(self_check, "examine", beside_a_failing_thread)
    self_check.diagnosis()
    assert not list(tmp_path.iterdir())


def test_its_sample_is_the_same_if_products_round_their_operands():
    class MediumPrecision(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.mm.default:
                args = [x.bfloat16().float() for x in args]
            return function(*args, **(kwargs or {}))

    expected = self_check._observe(self_check._sample)
    with MediumPrecision():
        torch.testing.assert_close(self_check._observe(self_check._sample), expected)


def test_it_runs_in_a_thread_that_outlives_the_main_one():
    program = """
import threading, torch, autodiff
def train():
    threading.main_thread().join()
    print(autodiff.jit(torch.square, strict=True)(torch.tensor(3.0)).item())
threading.Thread(target=train).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["9.0"], done.stderr


def test_the_doctor_reports(capsys, tmp_path):
    assert main(["doctor"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["torch"].startswith(torch.__version__) and rows["self-check"] == "passed"
    assert "OpenMP pool (" in rows["threads"] and str(tmp_path) in rows["cache"]


def test_the_doctor_fails_with_the_check(capsys, wrong_kernels):
    assert main(["doctor"]) == 1
    assert "kernels are off" in capsys.readouterr().out


def test_a_torch_without_a_private_name_runs_functions_eagerly():
    program = """
import torch, autodiff
del torch._C._storage_Use_Count
x = torch.tensor(3.0)
print(autodiff.jit(torch.square)(x).item(), *map(float, autodiff.value_and_grad(torch.square)(x)))
from autodiff.__main__ import main
print(main(["doctor"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["9.0", "9.0", "6.0", "1"]
    assert done.stderr.count("_storage_Use_Count") == 2  # One warning, and the doctor's line.
    assert "Traceback" not in done.stderr
