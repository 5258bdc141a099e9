"""Of two arms that cannot be merged, capture guesses one. Later code may fit only the other."""

import pytest
import torch

import autodiff
from tests.oracle import assert_like_eager, assert_same


def rows_or_total(x):
    rows, total = x * 2, x.sum(0)
    y = rows if x.sum() > 0 else total
    y.add_(1)
    return y.sum(1) * rows.sum()


def total_or_rows(x):
    rows, total = x * 2, x.sum(0)
    y = total if x.sum() < 0 else rows
    y.add_(1)
    return y.sum(1) * rows.sum()


@pytest.mark.parametrize("function", [rows_or_total, total_or_rows])
def test_the_arm_after_which_the_function_raises_is_left_out(function):
    x = torch.rand(3, 2, requires_grad=True)
    assert_same(autodiff.run(autodiff.trace(function, x), x)[0].detach(), function(x).detach())
    compiled = assert_like_eager(function, [x])
    with pytest.raises(IndexError, match="Dimension out of range"):
        compiled(-x)
    assert_like_eager(function, [x], compiled=compiled)


def test_trace_does_not_raise_the_error_of_a_guessed_path_as_the_calls_own():
    def function(x):
        y = torch.stack([*(a for a in (b for b in [c * 2 for c in x] if b[0] > 0) if a[1] > 0)])
        return y * y.detach().numpy().max()

    with pytest.raises(autodiff.CompileError, match="a branch was guessed"):
        autodiff.trace(function, torch.rand(3, 2))
