"""The vector math against wider arithmetic, against eager's special values, and as assembly."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

from autodiff.backends.cpu.target import APPLE_M1, AVX2, SSE4
from autodiff.backends.cpu.vector_math import FUNCTIONS
from tests.backends.cpu.vector_math_errors import (
    AVX512,
    BOUNDS,
    DTYPES,
    HOST,
    NEED_MPMATH,
    RUNNABLE,
    arguments,
    arithmetic_count,
    arity,
    compiled,
    eager,
    reference,
    usual_instructions,
    worst_error,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_function = pytest.mark.parametrize("name", FUNCTIONS)
every_element = pytest.mark.parametrize("element", DTYPES)
every_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=list(RUNNABLE))


def neighbours(x, reach, dtype):
    """The floats within `reach` steps of each of `x`."""
    centres = np.array(x, dtype).reshape(-1, 1)
    integer = f"i{centres.itemsize}"
    return (centres.view(integer) + np.arange(-reach, reach + 1, dtype=integer)).view(dtype).ravel()


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 2.5, 3, 2.0**info.nmant + 1]
    sizes += [2.0 ** (info.nmant + 1), info.max, np.inf, np.nan]
    return np.array(sizes + [-size for size in sizes], dtype)


def assert_same_bits(got, expected):
    np.testing.assert_array_equal(got, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


@every_element
@every_function
def test_error_is_within_the_bound(name, element):
    count = 60 if element == "double" and name in NEED_MPMATH else 8000
    ulps, where = worst_error(name, element, arguments(name, element, count))
    assert ulps <= BOUNDS[name], where


@every_element
@every_function
def test_special_values_are_eagers(name, element):
    cases = list(itertools.product(special_values(DTYPES[element]), repeat=arity(name)))
    inputs = [np.array(column) for column in zip(*cases, strict=True)]
    # One at a time: eager's vector loop gives NaN for an fmod whose quotient overflows.
    expected = np.concatenate([eager(name, *(np.array([x]) for x in case)) for case in cases])
    if name in ("log1p", "tan", "erf"):  # On some processors eager takes the tiniest for 0.
        true = reference(name, *inputs)[0].astype(expected.dtype)
        expected = np.where((expected == 0) & (inputs[0] != 0), true, expected)
    for target in RUNNABLE.values():
        got = compiled(name, element, target)(*inputs)
        exact = ~np.isfinite(expected) | np.isin(expected, [-1, 0, 1]) | ~np.isfinite(got)
        assert_same_bits(got[exact], expected[exact])
    ulps, where = worst_error(name, element, inputs)
    assert ulps <= BOUNDS[name], where


@every_target
@every_element
@pytest.mark.parametrize("name", ["exp", "exp2", "expm1", "sigmoid", "sinh", "cosh"])
def test_overflow_and_underflow_begin_where_they_should(name, element, target):
    dtype = DTYPES[element]
    info, log = np.finfo(dtype), np.log2 if name == "exp2" else np.log
    top, bottom = log(float(info.max)), log(float(info.smallest_subnormal)) - log(2)
    x = neighbours([top, -top, top + log(2), -top - log(2), bottom], 20, dtype)
    expected = np.concatenate([eager(name, x[at : at + 1]) for at in range(len(x))])
    got = compiled(name, element, target)(x)
    np.testing.assert_array_equal(np.isinf(got), np.isinf(expected))
    np.testing.assert_array_equal(got == 0, expected == 0)


@every_target
@every_element
@pytest.mark.parametrize("name", ["tanh", "sigmoid", "erf"])
def test_saturates_at_exactly_one(name, element, target):
    x = np.linspace(0, 50, 200_000, dtype=DTYPES[element])
    got = compiled(name, element, target)(x)
    assert got.max() == 1
    # On some processors, eager's tanh and erf are 1 before the true value rounds to that.
    wide, half_ulp = x.astype(np.float64), np.finfo(x.dtype).eps / 4
    is_one = {
        "tanh": 2 / (np.exp(2 * wide) + 1) < half_ulp,
        "sigmoid": eager("sigmoid", x) == 1,
        "erf": eager("erfc", wide) < half_ulp,
    }
    start = x[is_one[name]].min()
    assert (got[x > start + 0.01] == 1).all()


@every_target
@every_element
def test_representable_results_are_exact(element, target):
    dtype = DTYPES[element]
    info = np.finfo(dtype)

    def check(name, expected, *inputs):
        got = compiled(name, element, target)(*(np.array(x, dtype) for x in inputs))
        assert_same_bits(got, np.array(expected, dtype))

    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    twos = np.ldexp(1.0, exponents)
    check("exp2", twos, exponents)
    check("log2", exponents, twos)
    check("pow", twos, np.full_like(twos, 2), exponents)
    check("log10", range(-30, 31), [float(f"1e{power}") for power in range(-30, 31)])
    pairs = [(x, y) for x in range(-300, 300) for y in range(40) if abs(x**y) < 2**info.nmant]
    check("pow", [x**y for x, y in pairs], *zip(*pairs, strict=True))
    roots = np.arange(4000)
    check("pow", roots, roots**2, np.full(4000, 0.5))
    (x,) = arguments("exp", element, 2000)
    check("pow", x, x, np.ones_like(x))


@every_element
@every_function
def test_lane_count_and_target_do_not_change_the_bits(name, element):
    inputs = arguments(name, element, 1000)
    expected = compiled(name, element, HOST)(*inputs)
    for target in RUNNABLE.values():
        if ("fma" in target.features) == ("fma" in HOST.features):
            assert_same_bits(compiled(name, element, target)(*inputs), expected)
    for lanes in (1, 2, 4, 8, 16) if name in ("exp", "log", "cos", "pow") else (1,):
        assert_same_bits(compiled(name, element, HOST, lanes)(*inputs), expected)


@every_element
@every_function
def test_is_vector_code_on_each_processor(name, element):
    scalar = {
        APPLE_M1: r"bl?\t|f(?!mov)\w+\t[sd]\d",
        AVX2: r"call|v(?!mov|broadcast)\w+s[sd]\t",
        SSE4: r"call|(add|sub|mul|div)s[sd]\t",
    }
    for target, pattern in scalar.items():
        lines = usual_instructions(FUNCTIONS[name], arity(name), element, target)
        assert len(lines) > 10
        assert not [line for line in lines if re.match(pattern, line)]


@pytest.mark.parametrize(
    ("name", "most"), [("exp", 13), ("log", 15), ("sigmoid", 15), ("tanh", 17), ("erf", 23)]
)
def test_hot_functions_stay_short(name, most):
    assert arithmetic_count(name, "float", AVX512) <= most


def test_exp_masks_lanes_that_would_underflow():
    lines = usual_instructions(FUNCTIONS["exp"], 1, "float", AVX512)
    assert any(line.startswith("vscalefps") and "{z}" in line for line in lines)


def test_sin_and_cos_share_their_work():
    def products(function):
        lines = usual_instructions(function, 1, "float", AVX2)
        return sum(line.startswith(("vfm", "vfnm", "vmul")) for line in lines)

    sin, cos = FUNCTIONS["sin"], FUNCTIONS["cos"]
    assert products(lambda x: sin(x) + cos(x)) == products(sin) > 0


def test_the_documented_bounds_are_the_tested_ones():
    page = (Path(__file__).parents[3] / "docs" / "accuracy.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \|", page, re.MULTILINE)
    assert {name: float(bound) for name, bound in rows} == BOUNDS
