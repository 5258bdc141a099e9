"""A branch in a loop may hand on a tensor under a second name, which later writes then reach."""

import pytest
import torch

from tests.oracle import assert_like_eager


def remembered_and_written_by_later_steps(rows):
    level, seen, total = rows[0] + 0.5, None, 0
    for row in rows:
        level.mul_(0.5).add_(row)
        if seen is not None:
            total = total + seen
        if row.mean() < 0.1:
            seen = level
    return total


def remembered_in_the_first_step(rows):
    level, seen = rows[0] + 0.5, rows[0] * 0
    for t, row in enumerate(rows):
        level.mul_(0.5).add_(row)
        if level.mean() < 100:
            seen = level if t == 0 else seen.tanh() + level
    return seen * 1


def best_shares_the_state(rows):
    state, best, total = rows[0] * 2, rows[1] * 2, 0
    for row in rows:
        state.add_(row)
        total, state = total + best, state.sin()
        if row.mean() > 0:
            best = state
    return total


def reset_to_a_tensor_that_is_then_written(rows):
    start, state = rows[0] * 2, rows[1] * 2
    for row in rows:
        state.add_(row)
        if row.mean() > 0:
            state = start
    return start + state


def source_written_after_the_loop(rows):
    start, state = rows[0] * 2, rows[1] * 2
    for row in rows:
        state = start if row.mean() > -100 else state.sin()
    start.add_(1)
    return state * 1


def twin_written_after_the_loop(rows):
    state, best = rows[0] * 2, rows[1] * 2
    for row in rows:
        state = (state + row).sin()
        if row.mean() > -100:
            best = state
    state.add_(1)
    return best * 1


def listed_and_written(rows):
    level, kept = rows[0] * 2, []
    for row in rows:
        level.add_(row)
        kept.append(level if row.mean() > 0 else row * 2)
    return torch.stack(kept)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        *(remembered_and_written_by_later_steps, remembered_in_the_first_step),
        *(best_shares_the_state, reset_to_a_tensor_that_is_then_written, listed_and_written),
        *(source_written_after_the_loop, twin_written_after_the_loop),
    ],
)
def test_the_write_shows_under_both_names(program):
    assert_like_eager(program, [torch.randn(9, 3)], strict=False)


def test_state_that_has_one_name_is_written_in_place_and_stays_rolled():
    def run(rows):
        total, best = rows[0] * 0, rows[0] * 1
        for row in rows:
            total += row
            if row.mean() > 0:
                total, best = total * 0.5, row * 2
        best += 1
        return total + best

    rows = torch.randn(40, 3)
    assert [loop.rolled for loop in assert_like_eager(run, [rows]).explain(rows).loops] == [True]
