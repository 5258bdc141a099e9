"""Python asks the right operand of a comparison first if it is of a subclass."""

import pytest
import torch
from torch import nn

import autodiff


@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter])
def test_a_comparison_has_the_strides_of_the_operand_that_eager_asks(kind):
    def compare(x, y):
        return x > y * 2, x * 2 <= y, x == y, y < x * 2

    x, y = torch.randn(4, 3).T, kind(torch.randn(3, 4))
    for got, expected in zip(autodiff.jit(compare, strict=True)(x, y), compare(x, y), strict=True):
        assert torch.equal(got, expected) and got.stride() == expected.stride()
