"""Steps that broadcast a changing size, or raise an exception that is caught, still compile."""

import contextlib
import itertools

import pytest
import torch

from tests.oracle import assert_like_eager, leaf


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("AUTODIFF_KERNELS", "0")


def short_last_window(xs, h):
    for t in range(len(xs)):
        h = (h * xs[t:][:2]).tanh()
    return h


def short_first_window(xs, h):
    for t in range(len(xs)):
        h = (h + xs[: t + 1][-2:].expand(2)).tanh()
    return h


def short_at_both_ends(xs, h):
    for t in range(len(xs) + 1):
        h = h.tanh() * 2
        h += xs[max(t - 1, 0) : t + 1]
    return h


@pytest.mark.parametrize("function", [short_last_window, short_first_window, short_at_both_ends])
def test_an_end_that_broadcasts_is_peeled(function):
    compiled = None
    for length in (40, 41, 50):
        compiled = assert_like_eager(function, (leaf(length), leaf(2)), compiled=compiled)
    count = compiled.compilations
    assert_like_eager(function, (leaf(60), leaf(2)), compiled=compiled)
    assert compiled.compilations == count


def every_other_step(xs, h):
    for t in range(len(xs)):
        h = h * xs[: 1 + t % 2]
    return h


def by_a_carried_width(xs, h):
    width = 2
    for t in range(len(xs)):
        h, width = h * xs[:width] + t, 3 - width
    return h


def until_three(xs):
    for t in range(len(xs)):
        if t == 3:
            raise ValueError(t)
        yield xs[t]


def caught_behind_enumerate(xs, h):
    try:
        for t, x in enumerate(until_three(xs)):
            h = h * x + t
    except ValueError as error:
        h = h + error.args[0]
    return h


def suppressed(xs, h):
    with contextlib.suppress(ValueError):
        for x in until_three(xs):
            h = h * x
    return h


@pytest.mark.parametrize(
    "function", [every_other_step, by_a_carried_width, caught_behind_enumerate, suppressed]
)
def test_a_step_in_the_middle_unrolls_the_loop(function):
    assert_like_eager(function, (leaf(7), leaf(2)))


def test_sizes_that_differ_are_still_eagers_error():
    compiled = assert_like_eager(short_last_window, (leaf(7), leaf(2)))
    with pytest.raises(RuntimeError, match="must match"):
        compiled(torch.randn(7), torch.randn(3))


@pytest.mark.parametrize("adapter", [filter, map, itertools.takewhile])
@pytest.mark.parametrize("items", [range(6), [0, 1, 2, 3, 4]])
def test_stop_iteration_from_a_function_ends_the_iterator(adapter, items):
    def following(t):
        if t == 3:
            raise StopIteration
        return t + 1

    def run(xs, h):
        for t in adapter(following, items):
            h = h * xs[t]
        return h

    assert_like_eager(run, (leaf(7), leaf(2)))


def counts_in_its_test(xs, h):
    t = 0
    while (t := t + 1) < len(xs):
        h = h + xs[t]
    return h * t


def calls_in_its_test(xs, h):
    t, seen = 0, []

    def has_more():
        nonlocal h
        h = h * 0.9
        seen.append(h)
        return t < len(xs)

    while has_more():
        h, t = h + xs[t], t + 1
    return torch.stack(seen)


@pytest.mark.parametrize("function", [counts_in_its_test, calls_in_its_test])
def test_the_test_of_a_counted_while_loop_has_its_effects(function):
    args = leaf(40), leaf(2)
    assert assert_like_eager(function, args).explain(*args).loops[0].rolled
