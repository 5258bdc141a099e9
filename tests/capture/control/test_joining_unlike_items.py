"""`stack` and `cat` of items whose rank, size or dtype depends on a run-time branch."""

import pytest
import torch

import autodiff
from tests.oracle import assert_like_eager, leaf


def ranks(xs):
    return torch.stack([x * 2 if x[0] > 0 else x.sum() for x in xs])


def ranks_side_by_side(xs):
    return torch.hstack([x * 2 if x[0] > 0 else x.sum() for x in xs])


def dtypes(xs):
    return torch.stack([x * 2 if x[0] > 0 else torch.ones(3) for x in xs])


def widths(xs):
    return torch.cat([x[None] * 2 if x[0] > 0 else x[None, :1] for x in xs], -1)


def within_a_step(xs):
    total = xs[0, 0]
    for x in xs:
        item = x * 2 if x[0] > 0 else x.sum()
        total = total + torch.stack([item, item]).prod(0).sum()
    return total


@pytest.mark.parametrize("function", [ranks, ranks_side_by_side, dtypes, widths, within_a_step])
def test_whichever_arms_are_taken(function):
    xs, compiled = leaf(6, 3, dtype=torch.float64), None
    mixes = function not in (ranks, ranks_side_by_side)
    for signs in [[1], [-1], [1, -1, -1]][: 2 + mixes]:
        signed = xs.abs() * torch.tensor(signs).repeat(6 // len(signs))[:, None]
        compiled = assert_like_eager(function, [signed], compiled=compiled)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.unbind()[1],
        lambda x: sum(x.unbind()),
        lambda x: torch.stack(x.unbind(1)[::-1]),
        lambda x: {"rows": list(x)}["rows"][-1],
    ],
)
def test_pieces_of_a_tensor_whose_size_a_branch_chooses(use):
    def function(x, y):
        return use(x * 2 if x.sum() > 0 else y)

    compiled = autodiff.jit(function, strict=True)
    for sign in 1, -1:
        x = (torch.rand(3, 4) * sign).requires_grad_()
        assert_like_eager(function, [x, leaf(5, 4)], compiled=compiled)


def test_items_keep_their_strides_if_a_step_adds_several():
    def function(xs):
        items = [x + n for x in xs for n in range(2)]
        return sum(items), items[3]

    xs = torch.randn(5, 4, 2).mT.requires_grad_()
    compiled = assert_like_eager(function, [xs])
    assert [y.stride() for y in compiled(xs)] == [y.stride() for y in function(xs)]
