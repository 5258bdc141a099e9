"""What a trial learns of a loop while an arm is left out does not hold once that arm runs."""

import pytest
import torch

from tests.oracle import assert_like_eager


def only_the_break_can_be_rolled(rows):
    seen = {"count": 0}
    for row in rows:
        if row.sum() < -100:
            break
        if row.sum() > -1:
            seen["count"] += 1
            seen = dict(seen)
    return rows * seen["count"]


def only_the_return_can_be_rolled(rows):
    seen = [0]
    for t in range(len(rows)):
        if rows[t].sum() < -100:
            return rows
        if rows[t].sum() > -1:
            seen[0] += 1
            seen = list(seen)
    return rows * seen[0]


def only_the_break_of_a_while_can_be_rolled(rows):
    seen, t = {"count": 0}, 0
    while t < len(rows):
        if rows[t].sum() < -100:
            break
        if rows[t].sum() > -1:
            seen["count"] += 1
            seen = dict(seen)
        t += 1
    return rows * seen["count"]


def the_other_arm_raises_only_for_a_run_time_index(rows):
    total, names = rows[0] * 0, {str(t): t + 1 for t in range(9)}
    for t in range(len(rows)):
        if rows[t].sum() < -100:
            break
        total = total + rows[t] * names[f"{t}"]
    return total


def the_arm_moves_the_counter(rows):
    seen, t, total = {"count": 0}, 0, rows[0] * 0
    while t < 1:
        total = total + rows[t]
        if total.sum() < rows.sum():
            t -= 1
            if rows[0].sum() > -1:
                seen["count"] += 1
                seen = dict(seen)
        t += 1
    return total * seen["count"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "program",
    [
        only_the_break_can_be_rolled,
        only_the_return_can_be_rolled,
        only_the_break_of_a_while_can_be_rolled,
        the_other_arm_raises_only_for_a_run_time_index,
        the_arm_moves_the_counter,
    ],
)
def test_every_step_is_taken(program):
    assert_like_eager(program, [torch.rand(5, 3)], strict=False)
