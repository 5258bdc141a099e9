"""What a branch or a loop hands on is a copy. Neither `is` nor a later write may show that."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import autodiff
from tests.oracle import assert_like_eager

pytestmark = pytest.mark.filterwarnings("ignore")


def chosen_tensor(xs, x):
    y = x * 2
    chosen = x if xs.sum() > 0 else y
    return chosen is x, chosen is y


def chosen_object(xs, x):
    first, second = SimpleNamespace(v=x * 3), SimpleNamespace(v=x * 4)
    chosen = first if xs.sum() > 0 else second
    return chosen is first, chosen is second


def carried_tensor(xs, x):
    best, count = x, 0
    for row in xs:
        count += best is x
        if row[0] > 0.5:
            best = row * 2
    return count


def object_written_after_a_python_line(xs, x):
    first, second = SimpleNamespace(v=x * 3), SimpleNamespace(v=x * 4)
    chosen = first if xs.sum() > 0 else second
    np.asarray(x).sum()
    chosen.v = chosen.v + 1
    return first.v, second.v


def array_written_under_its_tensor(xs, x):
    array = np.zeros(3, np.float32)
    shared = torch.from_numpy(array)
    array[0] = 5
    return shared + x


@pytest.mark.parametrize(
    "function",
    [
        *(chosen_tensor, chosen_object, carried_tensor),
        *(object_written_after_a_python_line, array_written_under_its_tensor),
    ],
)
def test_names_share_what_they_do_in_eager(function):
    xs, x, compiled = torch.rand(8, 3), torch.rand(3), autodiff.jit(function)
    for sign in (1, -1):
        assert_like_eager(function, [xs * sign, x], compiled=compiled)


@pytest.mark.parametrize(
    "resize", [lambda h: h[1:] * 2, lambda h: torch.cat([h.sum(0, True), h]).tanh()]
)
def test_a_loop_of_no_steps_returns_the_tensor_that_it_would_resize(resize):
    def resized(h, steps):
        for _ in range(int(steps)):
            h = resize(h)
        return h

    h, compiled = torch.rand(3, 9).T, autodiff.jit(resized, strict=True)
    assert_like_eager(resized, [h, torch.tensor(3)], compiled=compiled)
    assert compiled(h, torch.tensor(0)) is h


def test_a_write_after_a_loop_of_no_steps_reaches_the_tensor_that_it_would_extend():
    def extended(h, row, steps):
        for _ in range(int(steps)):
            h = torch.cat([h, row * 2])
        return h.add_(1) * 1

    compiled = autodiff.jit(extended, strict=True)
    for steps in 3, 0:
        args = torch.rand(2, 3), torch.rand(1, 3), torch.tensor(steps)
        assert_like_eager(extended, args, compiled=compiled)


def test_a_new_tensor_is_none_that_a_loop_carries():
    def smooth(xs, h):
        for x in xs:
            new = 0.5 * h + x
            h = new if new is not h else x
        return h

    assert_like_eager(smooth, [torch.rand(40, 3), torch.rand(3)])


def test_an_array_may_be_refilled_once_its_tensor_is_done_with():
    def shifted(x):
        array = np.zeros(3, np.float32)
        for k in range(3):
            array[k] = k + 1
            x = x + torch.from_numpy(array)
        return x

    assert_like_eager(shifted, [torch.rand(3)])


def test_a_merge_that_fails_half_way_leaves_no_branch():
    def transposed(x, y):
        chosen, level = y * 2, float(y.mean())
        for i in range(3):
            if level > 1.0:
                continue
            chosen = x.t()
            x[i] = chosen.clone()[0]
        return chosen

    assert_like_eager(transposed, [torch.randn(3, 3, requires_grad=True) * 1, torch.zeros(3, 3)])


def test_a_store_that_turns_out_to_move_with_a_counter():
    def numbered(xs):
        items, at, total = list(range(50)), 0, 0
        for x in xs:
            at, items[at] = at + 1, -at
            total = total + x
        return items[:4], total

    assert_like_eager(numbered, [torch.randn(40, 3)], strict=False)
