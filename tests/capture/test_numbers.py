"""Numbers that vary from step to step keep Python's and NumPy's types, digits and range."""

import itertools
import math
import operator
import warnings

import numpy as np
import pytest
import torch

import autodiff
from tests.oracle import assert_same

TIMES = np.linspace(-1, 1, 40)
EVENTS = {t: t / 7 for t in range(0, 40, 3)}

OF_THE_STEP = [
    lambda t, rate: int(math.log(t + 1, 10)) + math.floor(math.log10(10.0 ** (t % 5))),
    lambda t, rate: math.sin(math.pi * t) > 0,
    lambda t, rate: math.comb(t, 3) + round(t / 7, 1),
    lambda t, rate: math.gamma(t) if t > 0 else 0.0,
    lambda t, rate: np.exp(-t * rate),
    lambda t, rate: np.maximum(t - 5, 0) // 2,
    lambda t, rate: np.interp(t / 20 - 1, TIMES, TIMES**2) + np.clip(t, 3, 9) + pow(3, t, 7),
    lambda t, rate: ~(TIMES[t] > 0.5),
    lambda t, rate: (TIMES[t] > 0) + (TIMES[t] < rate),
    lambda t, rate: TIMES.astype(np.float32)[t] * 0.1,
    lambda t, rate: (t in {7, 9}, t in range(3, 30, 4), t in EVENTS, t in set(range(0, 99, 2))),
    lambda t, rate: EVENTS.get(t, 0.0) + (EVENTS[t] if t % 3 == 0 else 1.0),
    lambda t, rate: math.hypot(t * 1e200, 0),
]


@pytest.mark.parametrize("function", OF_THE_STEP)
def test_a_function_of_the_step_is_exact_and_rolls(function):
    def run(xs, rate):
        found = []
        for t in range(len(xs)):
            xs = xs * 0.5
            found.append(function(t, rate))
        return xs, found

    compiled = autodiff.jit(run, strict=True)
    for length, rate in ((40, 0.3), (35, 0.1), (37, 0.2)):
        found, expected = (f(torch.ones(length), rate)[1] for f in (compiled, run))
        assert repr(found) == repr(expected)
    assert compiled.compilations <= 2


def test_numpys_items_are_carried_and_meet_tensors_as_in_eager():
    def run(x, counts):
        last = np.float64(0)
        for now in TIMES:
            x, last = x + (now - last) * x.sum().item(), now
        return x, last, counts * (last > 0)

    args = torch.ones(2) / 9, torch.arange(3)
    assert_same(autodiff.jit(run, strict=True)(*args), run(*args))


@pytest.mark.parametrize(
    "grow", [lambda n, k: n * k, lambda n, k: n + n, lambda n, k: k**4 * 10**13]
)
def test_an_int_that_outgrows_64_bits_is_eagers(grow):
    def run(x):
        n = 1
        for k in range(1, 70):
            n = grow(n, k)
            x = x + 1 / float(n)
        return x, n

    with pytest.warns(UserWarning, match="compiled code stopped"):
        assert_same(autodiff.jit(run)(torch.zeros(2)), run(torch.zeros(2)))


def test_the_logarithm_of_an_int_from_data_is_never_off_by_one():
    digits = autodiff.jit(lambda n: int(math.log(n.item(), 10)))
    assert digits(torch.tensor(99)) == 1
    with pytest.warns(UserWarning, match="last digit"):
        assert [digits(torch.tensor(n)) for n in (10, 1000)] == [1, int(math.log(1000, 10))]


def outcome(function, *args):
    try:
        return repr(function(*args))
    except (ArithmeticError, ValueError, TypeError) as error:
        return type(error)


@pytest.mark.filterwarnings("ignore:.*compiled code stopped")
@pytest.mark.parametrize(
    "name", "add sub mul truediv floordiv mod lt eq and_ lshift rshift".split()
)
def test_operators_on_run_time_numbers(name, monkeypatch):
    monkeypatch.setenv("AUTODIFF_KERNELS", "0")
    function = getattr(operator, name)
    compiled = autodiff.jit(lambda a, b: function(a.item(), b.item()))
    values = [True, False, -7, 0, 3, 70, -0.0, 2.5, -1.5, math.inf]
    values = values[:6] if name in ("and_", "lshift", "rshift") else values
    for pair in itertools.product(values, repeat=2):
        tensors = [torch.tensor(x, dtype=torch.float64 if type(x) is float else None) for x in pair]
        assert outcome(compiled, *tensors) == outcome(function, *pair), pair


def test_a_float_tensor_is_no_index():
    for function in (lambda n: range(n), lambda n: [1, 2, 3][n], lambda n: enumerate([], n)):
        with pytest.raises(TypeError, match="only integer tensors"):
            autodiff.jit(function, strict=True)(torch.tensor(1.7))


def test_the_items_that_are_not_picked_get_no_gradient():
    pick = autodiff.jit(lambda at, *items: items[at] * 2, strict=True)
    for at in (0, -1, 1):
        items = [torch.ones(2, requires_grad=True) for _ in range(3)]
        pick(torch.tensor(at), *items).sum().backward()
        assert [item.grad is not None for item in items] == [n == at % 3 for n in range(3)]


def test_a_tensor_of_the_model_gives_keys_until_it_changes():
    order, names = torch.tensor([2, 0, 1]), "abc"

    def spell(x):
        return {names[at.item()]: x[at] for at in order}

    compiled, x = autodiff.jit(spell), torch.randn(3)
    assert_same(compiled(x), spell(x))
    assert compiled.compilations == 1
    order.copy_(order.flip(0))
    with warnings.catch_warnings(action="ignore"):
        assert list(compiled(x)) == ["b", "a", "c"]


@pytest.mark.parametrize("dtype, large", [(torch.int8, 1000), (torch.float16, 1e6)])
def test_a_varying_number_that_overflows_a_dtype_is_refused(dtype, large):
    fill, x = autodiff.jit(lambda x, n: x.masked_fill(x > 0, n)), torch.ones(2, dtype=dtype)
    assert [fill(x, type(large)(n))[0] for n in (5, 7)] == [5, 7]
    with pytest.raises(RuntimeError, match="without overflow"):
        fill(x, large)


def test_the_trapezoid_rule_sums_bytes_without_wrapping():
    y = torch.tensor([200, 200, 200, 10], dtype=torch.uint8)
    assert_same(autodiff.jit(torch.trapezoid, strict=True)(y), torch.trapezoid(y))


def test_a_constant_tensor_gives_keys():
    spell = autodiff.jit(lambda x: {"abc"[at]: x for at in torch.tensor([2, 0])}, strict=True)
    assert list(spell(torch.ones(1))) == ["c", "a"]


def test_a_loop_over_numbers_alone_is_left_to_python():
    widths = [3, 5, 4] * 9
    graph = autodiff.trace(lambda x: x.repeat(max(n * 2 for n in widths)), torch.ones(1))
    assert "prim::Loop" not in str(graph)


@pytest.mark.parametrize(
    "function", [lambda rate: 1 / rate, math.log, lambda rate: math.exp(1000 - 999 * rate)]
)
def test_an_error_that_is_caught_holds_only_for_the_numbers_that_raise_it(function):
    def program(x, rate):
        try:
            return x * function(rate)
        except (ArithmeticError, ValueError):
            return -x

    compiled = autodiff.jit(program, strict=True)
    for rate in (0.0, 2.0, 0.0, 3.0):
        assert_same(compiled(torch.ones(2), rate), program(torch.ones(2), rate))
    assert compiled.compilations == 2
    assert not compiled.explain(torch.ones(2), 0.0).python_lines
