"""Loops whose sizes depend on the step or on data are rolled, native and eager's equal.

`python -m tests.capture.control.test_changing_sizes` checks them all to second order, and for
other lengths.
"""

import pytest
import torch

import autodiff
from tests.capture.control.size_programs import PROGRAMS
from tests.oracle import assert_like_eager, assert_same, leaf

CALLS_TORCH = {"unique_in_a_step"}
THOROUGH = "forward_substitution", "cache_by_cat"


def arguments(length):
    return leaf(length, 3, dtype=torch.float64), leaf(3, 3, dtype=torch.float64)


def check(name, lengths, order):
    compiled = None
    for length in lengths:
        args = arguments(length)
        compiled = assert_like_eager(PROGRAMS[name], args, order, compiled=compiled)
    loops = compiled.explain(*args).loops
    assert loops and all(loop.rolled for loop in loops)
    assert name in CALLS_TORCH or all(loop.native for loop in loops)
    return compiled


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in THOROUGH])
def test_rolled_and_native(name):
    check(name, [9], order=1)


@pytest.mark.parametrize("name", THOROUGH)
def test_second_order_at_any_length(name):
    assert check(name, [6, 9], order=2).compilations == 2


@pytest.mark.parametrize("name", ["cache_by_cat", "forward_substitution", "prefix_attention"])
def test_what_is_saved_grows_as_the_mathematics_does(name):
    def saved(length):
        report = autodiff.jit(PROGRAMS[name]).explain(*arguments(length))
        return sum(tensor.bytes for tensor in report.saved if not tensor.is_input)

    matrix = 8 * 400 * 400 * (name == "forward_substitution")
    assert saved(400) - matrix <= 40 * 400 * 3 * 8


def test_a_size_that_turns_negative_or_an_index_into_nothing_gives_eagers_error():
    def negative(xs):
        return [xs.new_ones(4 - t).sum() * x for t, x in enumerate(xs)]

    def into_nothing(xs, at):
        return [xs[t + 1 :][at].sum() for t in range(len(xs))]

    def ambiguous(xs):
        return [xs[:t].view(t, -1).sum() for t in range(len(xs))]

    xs = torch.ones(9, 3)
    with pytest.raises(RuntimeError, match="ambiguous"):
        autodiff.jit(ambiguous, strict=True)(xs)
    with pytest.raises(RuntimeError, match="negative dimension"):
        autodiff.jit(negative, strict=True)(xs)
    with pytest.raises(IndexError, match="size 0"):
        autodiff.jit(into_nothing, strict=True)(xs, torch.tensor([0]))


def test_state_that_outgrows_its_room_compiles_again():
    def climb(x, top):
        while x[-1] < top:
            x = torch.cat([x, x.amax(0, keepdim=True) + 1])
        return x

    compiled = autodiff.jit(climb, strict=True)
    for top in 40, 700, 20:
        assert torch.equal(compiled(torch.zeros(2), torch.tensor(top))[1:], torch.arange(top + 1.0))
    assert compiled.compilations == 2


def test_a_write_through_a_shrinking_view_reaches_its_base():
    def staircase(xs):
        base = rest = xs * 1
        for _ in range(len(xs) - 1):
            rest = rest[1:]
            rest += 1
        return base

    assert_like_eager(staircase, [leaf(8, 2)])


@pytest.mark.filterwarnings("ignore:.*cannot keep to memory_budget")
def test_steps_that_run_again_from_snapshots_keep_their_own_sizes(monkeypatch):
    def f(x):
        items = [x * 0.5]
        for _ in range(6):
            items.append(torch.stack([item * items[0] for item in items]).logsumexp(0).sin() + x)
        return items[-1]

    monkeypatch.setenv("AUTODIFF_KERNELS", "0")
    compiled = autodiff.jit(f, strict=True, memory_budget=1)
    assert_like_eager(f, [leaf(2, dtype=torch.float64)], order=2, compiled=compiled)


@pytest.mark.filterwarnings("ignore:.*cannot keep to memory_budget")
def test_a_step_left_over_from_chunks_keeps_its_own_sizes(monkeypatch):
    def f(xs, w):
        h, last = w.mean(), w
        for t in range(1, 8):
            rows = xs[:t] @ w
            last = (rows * len(rows))[-1:].sum(0)
            h = (h + last.mean()).tanh()
        return h * last

    monkeypatch.setenv("AUTODIFF_KERNELS", "0")
    args = leaf(3, 9, 19, dtype=torch.float64), leaf(19, 19, dtype=torch.float64) / 19
    assert_like_eager(f, args, order=2, compiled=autodiff.jit(f, strict=True, memory_budget=1))


def test_the_last_of_no_elements_is_an_empty_slice():
    assert_like_eager(lambda xs: [x[x > 0][-1:].sum() for x in xs], [leaf(9, 1)])


def test_a_size_of_zero_stays_native(monkeypatch):
    def tail(xs):
        return xs[len(xs) // 4 * 4 :].sin().sum(0) + xs[0]

    compiled = autodiff.jit(tail, strict=True)
    monkeypatch.setattr("autodiff.backends.interpreter.Interpreter.__call__", None)
    for length in 5, 6, 8:
        assert_like_eager(tail, [leaf(length, 2)], compiled=compiled)


def test_a_resized_tensor_that_steps_replace_loses_its_history():
    def replaced(xs, start):
        for t in range(7):
            start = xs[: t + 1].sum(0)
        return start

    compiled = autodiff.jit(replaced, strict=True)
    for rows in 9, 10:
        assert not compiled(torch.randn(3, rows, 2), leaf(6, 2)).requires_grad


def test_no_gradient_reaches_a_resized_tensor_that_was_replaced():
    def replaced(xs, start):
        for t in range(7):
            start = (xs[: t + 1].sum(0) * t).abs().sqrt()  # The first step's slope is infinite.
        return start

    assert_like_eager(replaced, [leaf(5, 3, 2), leaf(6, 2)], order=2)


def test_no_guard_reads_the_step():
    def tree_product(v):
        while len(v) > 1:
            v = torch.nn.functional.pad(v, (0, 1)) if len(v) % 2 else v
            v = v[0::2] * v[1::2]
        return v

    compiled = autodiff.jit(tree_product, strict=True)
    for length in 7, 9, 9:
        assert_like_eager(tree_product, [leaf(length)], compiled=compiled)
    assert compiled.compilations == 2


def test_a_matrix_whose_width_changes_within_one_panel_is_packed_in_each_step():
    def similarities(xs):
        for t in range(1, 12):
            total = (xs[:t] @ xs[:t].T).tanh().sum()
        return total

    assert_like_eager(similarities, [leaf(5, 57, dtype=torch.float64)])


def test_a_count_that_can_only_fit_by_broadcasting_is_not_taken_for_a_mistake():
    def added(s):
        rows = []
        for t in range(1, len(s)):
            rows.append(s * s[t])
            if t == 1:
                break
        return s + torch.stack(rows, -1)

    s = leaf(3, 1, 4)
    assert_like_eager(added, [s])
    assert_same(autodiff.run(autodiff.trace(added, s), s)[0], added(s))


if __name__ == "__main__":
    for each in PROGRAMS:
        print(each, check(each, [9, 11, 14], order=2).compilations, "compilations")
