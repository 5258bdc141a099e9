"""A number is read from a buffer as it was, wherever an arm then updates that in place."""

import pytest
import torch

from tests.oracle import assert_like_eager, leaf


def in_the_other_arm(xs):
    table, total = xs[:, 0].detach() * 1, xs[0]
    for t in range(len(xs)):
        at, number = (t + 1) % len(xs), 0.0
        if xs[t, 1] > 0:
            table[at] = table[t] + 1
        else:
            number = table[at].item()
        table[at] += 2
        total = total * 0.5 + xs[t] * number
    return total, table


def in_both_arms(xs):
    table, total = xs[:, 0].detach() * 1, xs[0]
    for t in range(len(xs)):
        before = table[t].item()
        if xs[t, 1] > 0:
            number = table[t - 1].item()
            table[t - 1] = 3.0
        else:
            number = table[t].item()
            table[t] = 4.0
        total = total * before + xs[t] * number
    return total, table


def in_the_gradient_of_a_list(xs):
    rows, last = [x * 1 for x in xs], xs[0]
    for t, x in enumerate(xs):
        if x[1] > 1:
            last = last + rows[t - 1].mean()
            break
        rows[(t + 1) % len(rows)] = x.tanh()
    return last


@pytest.mark.parametrize("function", [in_the_other_arm, in_both_arms, in_the_gradient_of_a_list])
def test_an_item_of_a_buffer_that_an_arm_updates(function):
    assert_like_eager(function, [leaf(40, 3, dtype=torch.float64)])
