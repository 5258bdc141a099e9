"""A size that bounds a count from data may be fixed later in the same capture."""

import torch

import autodiff


def shrink_negatives(rows, weight):
    rows = rows + 0.25
    for _ in range(2 * len(rows) + 1):
        rows[rows < 0] = rows[rows < 0].sin() * weight
    return rows * len(str(len(rows)))  # Text needs the number itself.


def test_the_bound_is_fixed_too():
    compiled, weight = autodiff.jit(shrink_negatives, strict=True), torch.tensor(0.5).double()
    for length in (10, 2):
        args = torch.randn(length, 3).double().requires_grad_(), weight.requires_grad_()
        results = [function(*args) for function in (compiled, shrink_negatives)]
        torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), args)] for y in results))
