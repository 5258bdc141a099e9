"""Rewrites of whole functions, against eager, where NaN or infinity would show a wrong one."""

import math

import pytest
import torch

from autodiff.ir import ops
from tests.oracle import assert_like_eager, leaf

STEPS = 40


def used_in_a_branch(xs, w, h):
    for t in range(len(xs)):
        p = xs[t] @ w
        if t < STEPS - 2:
            h = (h + p).tanh()
    return h


def used_a_step_later(xs, w, h):
    p = h * 2
    for x in xs:
        h = (h + p).tanh()
        p = x @ w
    return h


def used_by_an_inner_loop_that_stops_running(xs, w, h):
    for t in range(len(xs)):
        p = xs[t] @ w
        for _ in range(STEPS - 1 - t):
            h = (h + p).tanh()
    return h


def used_after_the_state_is_recorded(xs, w, h):
    states = []
    for x in xs:
        states.append(h)
        h = (h + x @ w).tanh()
    return torch.stack(states)


@pytest.mark.parametrize(
    "function",
    [
        used_in_a_branch,
        used_a_step_later,
        used_by_an_inner_loop_that_stops_running,
        used_after_the_state_is_recorded,
    ],
)
def test_a_step_whose_product_is_unused_adds_nothing_to_the_gradient(function):
    xs = torch.randn(STEPS, 2, 3, dtype=torch.float64)
    xs[-1] = math.nan
    w, h = leaf(3, 3, dtype=torch.float64), leaf(2, 3, dtype=torch.float64)
    assert_like_eager(function, (xs, w, h))


def used_in_both_arms(xs, w, h):
    for t in range(len(xs)):
        p = xs[t] @ w
        h = (h + p).tanh() if h.sum() > 0 else (h * p).sin()
    return h


def used_by_one_of_two_joined_stacks(xs, w, h):
    before, after = [], []
    for x in xs:
        before.append(h)
        h = (h + x @ w).tanh()
        after.append(h)
    return torch.stack(before) * torch.stack(after)


@pytest.mark.parametrize("function", [used_in_both_arms, used_by_one_of_two_joined_stacks])
def test_a_product_that_every_step_uses_leaves_the_loop(function):
    args = [leaf(*size, dtype=torch.float64) for size in ((STEPS, 2, 3), (3, 3), (2, 3))]
    graph = assert_like_eager(function, args).gradient_for(*args).f
    (loop,) = (node for node in graph.walk() if node.op is ops.loop)
    assert all(node.op is not ops.mm for node in loop.blocks[0].walk())


def test_an_empty_expansion_sends_zeros_back():
    def root_of_nothing(x):
        return x.expand(0, 3).sqrt().sum()

    assert_like_eager(root_of_nothing, (torch.zeros(3, requires_grad=True),))


def test_a_factor_that_overflows_stays_with_its_term():
    def total(xs):
        h, result = xs[0], torch.zeros(())
        for x in xs:
            h = -h * x
            result = result + h.sum() * 1e300
        return result

    assert_like_eager(total, (torch.ones(STEPS + 1, 2),))
