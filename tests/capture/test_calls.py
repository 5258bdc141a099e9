"""Calls of native code, of code without source, and of modules."""

import functools
import random

import numpy as np
import torch
from torch import nn

import autodiff
from tests.capture.scenarios import scenario

X = torch.tensor([1.0, -2.0, 3.0])


@scenario
def test_callbacks_of_native_functions(jit):
    weights = {"a": 1, "b": 2}

    def fn(x):
        order = sorted(weights, key=lambda name: weights[name])
        parts = map(lambda name: x * weights[name], order)
        return functools.reduce(lambda total, part: total * 2 + part, parts)

    f = jit(fn)
    before = f(X)
    weights["a"] = 5
    return before, f(X)


@scenario
def test_numpy_values_and_cached_functions(jit):
    table = np.array([1.0, 2.0, 3.0], dtype=np.float32)

    @functools.cache
    def ramp(n):
        return torch.arange(n)

    def fn(x):
        return x * torch.tensor(table) / np.sqrt(x.shape[0]) + ramp(3)

    f = jit(fn)
    before = f(X)
    table[0] = 9
    ramp(3).add_(1)
    return before, f(X)


@scenario
def test_function_without_source(jit):
    scope = {"GAIN": 2, "torch": torch, "STATE": {}}
    exec(
        "def fn(x):\n  for _ in range(3): x = torch.sin(x) * GAIN\n  STATE['x'] = x\n  return x",
        scope,
    )
    f = jit(scope["fn"])
    before = f(X)
    scope["GAIN"] = 3
    return before, f(X), f(X * 2), scope["STATE"]


@scenario
def test_python_random_numbers_are_drawn_for_each_call(jit):
    def fn(x):
        if random.random() < 0.5:
            x = -x
        return x * random.gauss(0, 1) + np.random.rand()

    f = jit(fn)
    random.seed(1)
    np.random.seed(1)
    return [f(X) for _ in range(6)]


@scenario
def test_forward_hooks_and_functional_call(jit):
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), []
    model[0].register_forward_hook(lambda module, args, out: seen.append(out.detach()))

    def fn(x):
        doubled = {name: p * 2 for name, p in model.named_parameters()}
        return torch.func.functional_call(model, doubled, (x,)) + model(x)

    f = jit(fn)
    return f(X), f(-X), seen, [type(p).__name__ for p in model.parameters()]


def test_flattening_a_recurrent_modules_weights_is_skipped(monkeypatch):
    network = nn.GRU(3, 2)

    def fn(x):
        network.flatten_parameters()
        return network(x)[0]

    # With cuDNN it goes on from this question to the weights' memory.
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda x: x.data_ptr())
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert autodiff.trace(fn, X[None]).outputs[0].sizes == (1, 2)


def test_a_numpy_float_that_changes_stays_a_variable_of_its_own_type():
    def fn(x, rate, step):
        decay = np.exp(-step / 10) * np.log(2)
        x = x + torch.linspace(0, np.log(len(x)), 3)
        return x * rate + decay, torch.tensor(rate + 1), decay, rate > 0

    compiled = autodiff.jit(fn, strict=True)
    for step in range(2, 8):
        args = X, np.float64(step / 7), step
        got, expected = compiled(*args), fn(*args)
        torch.testing.assert_close(got[:3], expected[:3])
        assert list(map(type, got)) == list(map(type, expected))
    assert compiled.compilations == 2


@scenario
def test_augmented_assignment_to_data(jit):
    weight = nn.Parameter(torch.ones(3))

    def fn(x):
        weight.data *= x
        return weight * x

    f = jit(fn)
    f(X).sum().backward()
    return f(X), weight, weight.grad
