"""Pointwise functions match eager at kinks, ties, poles, infinities and NaN."""

import pytest
import torch
import torch.nn.functional as F

import autodiff
from tests.gradients.formulas.compare import (
    EXTREMES,
    KINKS,
    SMOOTH,
    assert_like_eager,
    leaf,
    normal,
)

UNARY = {
    **{
        name: getattr(torch, name)
        for name in (
            "abs neg sign floor ceil round trunc frac sqrt rsqrt reciprocal square exp exp2 expm1 "
            "log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
            "sigmoid erf erfc erfinv lgamma sinc relu angle nan_to_num deg2rad logit"
        ).split()
    },
    **{
        name: getattr(F, name)
        for name in (
            "gelu silu mish softplus elu selu celu leaky_relu hardtanh relu6 hardsigmoid hardswish "
            "hardshrink softshrink logsigmoid softsign tanhshrink"
        ).split()
    },
    **{name: getattr(torch.special, name) for name in ("entr", "ndtr", "i0e", "i1", "i1e")},
    **{f"pow {n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.5, -1.5, 0.3)},
    **{f"rpow {n}": lambda x, n=n: n**x for n in (0, 1, 2.5)},
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus sharp": lambda x: F.softplus(x, 2, 4),
    "threshold": lambda x: F.threshold(x, 1, -7),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp crossed": lambda x: x.clamp(2, -1),
    "clamp low": lambda x: x.clamp(min=0),
    "clamp high": lambda x: x.clamp(max=0.5),
    "number over": lambda x: 3 / x,
    "masked_fill": lambda x: x.masked_fill(x > 1, -5),
}
BINARY = {
    **{
        name: getattr(torch, name)
        for name in (
            "add sub mul div pow fmod remainder maximum minimum fmax fmin atan2 hypot copysign "
            "logaddexp logaddexp2 xlogy clamp_min clamp_max"
        ).split()
    },
    "xlog1py": torch.special.xlog1py,
    "floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "clamp": lambda x, y: torch.clamp(x, y, y.flip(0)),
    "lerp": lambda x, y: torch.lerp(x, y, 0.3),
}


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    order = 1 if name == "hardsigmoid" else 2  # Eager has no second derivative for it.
    assert_like_eager(UNARY[name], leaf(KINKS + SMOOTH), order=order)


def test_clamped_logit():
    assert_like_eager(lambda x: x.logit(0.2), leaf(KINKS + SMOOTH), order=1)


@pytest.mark.parametrize("name", UNARY)
def test_unary_at_extremes(name):
    assert_like_eager(UNARY[name], leaf(EXTREMES), order=1)


def pairs(values):
    return [leaf(column) for column in torch.cartesian_prod(*[torch.tensor(values)] * 2).T]


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    assert_like_eager(BINARY[name], *pairs([-2.0, -1.0, -0.0, 0.0, 0.75, 1.0, 3.0]))


@pytest.mark.parametrize("name", BINARY)
def test_binary_at_extremes(name):
    assert_like_eager(BINARY[name], *pairs([*EXTREMES, -2.0, 0.0, 1.0]), order=1)


@pytest.mark.parametrize(
    "left", [torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float32], ids=str
)
def test_promotion(left):
    def mix(x, integers, scalar):
        others = integers, scalar, 2, 2.5, True
        return [op(x, y) for y in others for op in (torch.add, torch.mul, torch.div, torch.lt)]

    x = torch.tensor([0, 1, 2]).to(left)
    scalar = torch.tensor(2.0, dtype=torch.float64)
    assert_like_eager(mix, x, torch.tensor([3, 2, 1]), scalar, order=0)


def test_changing_numbers_do_not_recompile():
    def scaled(x, a, b):
        return F.leaky_relu(x.clamp(-a, b), a).add(x.abs() ** b, alpha=a).lerp(F.elu(x, b), a)

    compiled, x = autodiff.jit(scaled, strict=True), normal(7)
    for step in range(6):
        numbers = 0.1 + step / 7, 1.1 + step / 3
        results = compiled(x, *numbers), scaled(x, *numbers)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))
    assert compiled.compilations <= 2


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(divide):
    compiled = autodiff.jit(lambda x, y: divide(x, y), strict=True)
    x, y = torch.tensor([7, -7, 7]), torch.tensor([2, 2, -2])
    torch.testing.assert_close(compiled(x, y), divide(x, y))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, y * 0)


@pytest.mark.parametrize("activation", [F.relu, F.leaky_relu, F.hardtanh])
def test_second_gradient_of_a_kink_is_zero_and_not_missing(activation):
    x = normal(5)
    y = autodiff.jit(lambda x: activation(x), strict=True)(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], torch.zeros_like(x))


def test_a_scale_is_not_rounded_to_half_precision():
    x, scale = torch.tensor([0.25, -0.5]).half(), torch.tensor(65536.0)
    assert_like_eager(lambda x, scale: (x * scale, x * 1024 / scale, scale * x), x, scale, order=0)
