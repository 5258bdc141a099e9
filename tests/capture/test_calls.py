"""Calls of native code, of code without source, and of modules."""

import functools
import itertools
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import autodiff
from tests.capture.scenarios import scenario
from tests.oracle import assert_like_eager, leaf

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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "change",
    [
        lambda counts: counts.__iadd__(1),
        lambda counts: counts[:1].fill(counts[0] + 1),
        lambda counts: np.add(counts, 1, out=counts),
        lambda counts: counts.flat.__setitem__(0, counts[0] + 1),
    ],
)
def test_an_array_that_steps_or_arms_change_in_place(change):
    def loop(xs, h):
        counts = np.zeros(2)
        for x in xs:
            change(counts)
            h = h + x * counts[0]
        return h

    def branch(x):
        counts = np.zeros(2)
        if x.sum() > 0:
            change(counts)
        return x * counts[0]

    assert_like_eager(loop, [leaf(40, 2), leaf(2)], strict=False)
    compiled = assert_like_eager(branch, [X], strict=False)
    assert_like_eager(branch, [-X], compiled=compiled)


@pytest.mark.filterwarnings("ignore")
def test_steps_that_call_an_iterators_own_method():
    def program(xs, h):
        advance = itertools.count().__next__
        for x in xs:
            h = h + x * advance()
        return h

    assert_like_eager(program, [leaf(40, 2), leaf(2)], strict=False)


@pytest.mark.filterwarnings("ignore")
@scenario(strict=False)
def test_a_cached_draw_for_a_size_that_varies(jit):
    @functools.cache
    def noise(n):
        return torch.randn(n)

    f = jit(lambda x: x + noise(len(x)))
    return [torch.equal(f(torch.ones(n)), f(torch.ones(n))) for n in (3, 4, 5)]


@scenario
def test_a_cache_that_the_call_makes(jit):
    def fn(x, log):
        @functools.lru_cache(3)
        def term(n):
            log.append(n)
            return x if n < 2 else term(n - 1) + term(n - 2)

        return term(6) * term(1), log

    f = jit(fn)
    return f(X, []), f(X * 2, [])


@scenario
def test_a_function_that_outlives_the_call_is_whole(jit):
    def fn(x):
        @functools.wraps(sum)
        def scale():
            return x * 2

        scale.tag = x + 1
        return scale, functools.update_wrapper(functools.partial(scale), scale), defaultdict(scale)

    f = jit(fn)
    made = f(X), f(X * 3)
    return [(a.tag, a.__qualname__, a.__doc__, b.tag, table["new"]) for a, b, table in made]
