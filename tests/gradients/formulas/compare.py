"""Compares a compiled function with eager, to second order, on awkward values."""

import math

import torch

import autodiff

KINKS = [-3.0, -2.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 2.0, 3.0, 6.0]
SMOOTH = [-25.0, -4.3, -1.7, -0.3, 0.2, 0.8, 1.4, 5.1, 25.0]
EXTREMES = [-math.inf, math.inf, math.nan]


def leaf(values, dtype=torch.float64):
    return torch.as_tensor(values, dtype=dtype).clone().requires_grad_()


def normal(*sizes):
    return torch.randn(sizes, dtype=torch.float64, requires_grad=True)


def _derivatives(function, args, order):
    args = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
    inputs = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    results = function(*args)
    levels = [list(results) if isinstance(results, (tuple, list)) else [results]]
    generator = torch.Generator().manual_seed(0)
    for _ in range(order):
        live = [y for y in levels[-1] if y is not None and y.requires_grad]
        seeds = [torch.rand(y.shape, generator=generator).to(y.dtype) + 0.5 for y in live]
        found = [None] * len(inputs)
        if live:
            found = torch.autograd.grad(live, inputs, seeds, create_graph=True, allow_unused=True)
        if len(levels) > 1:  # Beyond the first order, a missing gradient stands for zeros.
            pairs = zip(found, inputs, strict=True)
            found = [torch.zeros_like(x) if g is None else g for g, x in pairs]
        levels.append(list(found))
    return levels


def assert_like_eager(function, *args, order=2):
    compiled = autodiff.jit(function, strict=True)
    pairs = zip(*(_derivatives(f, args, order) for f in (compiled, function)), strict=True)
    for level, (actual, expected) in enumerate(pairs):
        torch.testing.assert_close(
            actual,
            expected,
            equal_nan=True,
            msg=lambda text, a=actual, e=expected, n=level: f"order {n}: {text}\n{a}\n{e}",
        )
    foreign = compiled.explain(*args).foreign_ops
    assert not foreign, foreign
    return compiled
