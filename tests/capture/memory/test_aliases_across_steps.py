"""Loops and branches may hand on something under a second name, which later writes then reach."""

from types import SimpleNamespace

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


def argument_written_until_it_is_replaced(rows):
    state = rows[0]
    for row in rows[1:]:
        state.add_(1)
        if row.mean() > 100:
            state = state * 2
    return state * 1


def first_state_kept(rows):
    state, first = rows[0] * 2, None
    for row in rows:
        state.add_(1)
        state = state * row
        if first is None:
            first = state
    return state + first


def written_two_steps_later(rows):
    last = rows[2] * 2
    a, b, c = rows[0] * 2, rows[1] * 2, last
    for row in rows:
        a.add_(1)
        a, b, c = b, c, row * 0.5
    return a + last


def listed_and_written_two_steps_later(rows):
    a, b, kept = rows[0] * 2, rows[1] * 2, []
    for row in rows:
        a.add_(1)
        a, b = b, row * 2
        kept.append(b)
    return torch.stack(kept)


def listed_in_some_steps_and_written(rows):
    state, kept = rows[0] * 2, []
    for row in rows:
        state.add_(1)
        state = row * 2
        if row.mean() > -100:
            kept.append(state)
    return torch.stack(kept)


def listed_by_an_inner_loop(rows):
    state, total, kept = rows[0] * 2, rows[1], []
    for row in rows:
        state.add_(row)
        for _ in range(5):
            total = total * 0.9
            kept.append(state)
    return torch.stack(kept) + total


def picked_and_written_by_the_next_step(rows):
    state, ring = rows[0] * 2, [rows[1] * 2, rows[2] * 2]
    for t in range(len(rows)):
        state.add_(rows[t])
        state = ring[t % 2]
    return torch.stack(ring)


def passed_along_and_written_after_the_loop(rows):
    a, b, source, total = rows[0] * 2, rows[1] * 2, rows[2] * 2, rows[3]
    for row in rows:
        if row.mean() > -100:
            a = b
        b, total = source, total + row
    a.add_(1)
    return source + total


def chosen_by_an_inner_branch(rows):
    source, chosen = rows[0] * 2, rows[1] * 2
    if rows.sum() > -100:
        chosen = source if rows.sum() < 100 else source * 2
    source.add_(1)
    return chosen * 1


def twins_of_an_inner_branch(rows):
    if rows.sum() > -100:
        a = rows[0] * 2
        b = a if rows.sum() < 100 else a * 2
    else:
        a, b = rows[0] * 3, rows[1] * 3
    a.add_(1)
    return b * 1


def appended_by_a_branch(rows):
    item, box, kept = rows[0] * 2, [rows[1]], []
    if rows.sum() > -100:
        kept.append(item)
    if rows.sum() < 100:
        kept.append(box)
    item.add_(1)
    box[0] = rows[2]
    return kept[0] + kept[1][0]


def one_object_under_two_names(rows):
    if rows.sum() > -100:
        a = b = SimpleNamespace(v=rows[0])
    else:
        a, b = SimpleNamespace(v=rows[1]), SimpleNamespace(v=rows[2])
    a.v = a.v + 1
    return b.v


def object_remembered_and_changed(rows):
    state, best, total = SimpleNamespace(v=rows[0]), SimpleNamespace(v=rows[1]), rows[2]
    for row in rows:
        state.v = state.v + row
        total = total + best.v
        if row.mean() > -100:
            best = state
    return total


def object_listed_and_changed(rows):
    state, history = {"v": rows[0]}, []
    for row in rows:
        state["v"] = state["v"] + row
        history.append(state)
    return torch.stack([entry["v"] for entry in history])


def object_listed_and_changed_after_the_loop(rows):
    settings, history = [rows[0]], []
    for row in rows:
        history.append((settings, row * 2))
    settings[0] = rows[1]
    return torch.stack([entry[0] + row for entry, row in history])


def first_object_changed_after_the_loop(rows):
    first = best = {"v": rows[0]}
    for row in rows:
        if row.mean() > 100:
            best = {"v": row}
    best["v"] = best["v"] * 2
    return first


def read_from_a_table_and_written(rows):
    table, state = [None] * 40, rows[0] * 2
    for t in range(len(rows)):
        state.add_(1)
        table[t * 7 % 40] = rows[t] * 2
        state = table[t * 7 % 40] if t % 5 == 4 else state * 2
    return table[28]


def picked_by_steps_and_written_after_the_loop(rows):
    ring, total = [rows[0] * 2, rows[1] * 2], rows[2]
    picked = rows[3] * 2
    for t in range(len(rows)):
        picked = ring[t % 2]
        total = total + picked
    ring[0].add_(1)
    return picked + total


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        *(remembered_and_written_by_later_steps, remembered_in_the_first_step),
        *(best_shares_the_state, reset_to_a_tensor_that_is_then_written, listed_and_written),
        *(source_written_after_the_loop, twin_written_after_the_loop),
        argument_written_until_it_is_replaced,
        first_state_kept,
        written_two_steps_later,
        listed_and_written_two_steps_later,
        listed_in_some_steps_and_written,
        listed_by_an_inner_loop,
        picked_and_written_by_the_next_step,
        passed_along_and_written_after_the_loop,
        chosen_by_an_inner_branch,
        twins_of_an_inner_branch,
        appended_by_a_branch,
        one_object_under_two_names,
        object_remembered_and_changed,
        object_listed_and_changed,
        read_from_a_table_and_written,
        picked_by_steps_and_written_after_the_loop,
        first_object_changed_after_the_loop,
        object_listed_and_changed_after_the_loop,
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


def test_state_that_moves_between_variables_is_written_in_place_and_stays_rolled():
    def run(rows):
        a, b = rows[0] * 2, rows[1] * 2
        for row in rows:
            a += row
            a, b = b, a * 0.5
        return a + b

    rows = torch.randn(40, 3)
    assert [loop.rolled for loop in assert_like_eager(run, [rows]).explain(rows).loops] == [True]


def test_an_object_with_one_name_is_changed_after_the_loop_which_stays_rolled():
    def run(rows):
        best = {"v": rows[0]}
        for row in rows:
            if row.mean() > 0:
                best = {"v": row * 2}
        best["v"] = best["v"] + 1
        return best

    rows = torch.randn(40, 3)
    assert [loop.rolled for loop in assert_like_eager(run, [rows]).explain(rows).loops] == [True]


@pytest.mark.parametrize("position", [0, 1, 2, -1])
def test_an_item_that_data_picks_is_written_in_its_list(position):
    def run(rows, index):
        items = [rows[0] * 2, rows[1] * 2, rows[2] * 2]
        picked = items[int(index)]
        picked.add_(1)
        return torch.stack(items)

    assert_like_eager(run, [torch.randn(3, 2), torch.tensor(position)])
