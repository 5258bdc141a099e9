"""Size expressions against plain integers. The prover may fail to prove, but never be wrong."""

import itertools
import operator

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autodiff.ir.errors import ShapeError, UndecidableError
from autodiff.ir.facts import Condition, SizeFacts
from autodiff.ir.sizes import (
    UNKNOWN,
    Symbol,
    format_size,
    hint_of,
    proves_nonnegative,
    size_max,
    size_min,
    substitute,
)

SEEDED = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
ON_INTEGERS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "max": max,
    "min": min,
}
ON_SIZES = {**ON_INTEGERS, "max": size_max, "min": size_min}
HOLDS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}

trees = st.recursive(
    st.sampled_from("abc") | st.integers(-3, 6),
    lambda inner: st.tuples(st.sampled_from(list(ON_INTEGERS)), inner, inner),
    max_leaves=6,
)
lows = st.tuples(*[st.sampled_from([None, -2, 0, 1, 2])] * 2)
relations = st.sampled_from(list(HOLDS))


def evaluate(tree, leaves, functions):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    function, left, right = tree
    return functions[function](
        evaluate(left, leaves, functions), evaluate(right, leaves, functions)
    )


def defined(tree, leaves, functions=ON_INTEGERS):
    try:
        return evaluate(tree, leaves, functions)
    except ZeroDivisionError:
        return None


def make_symbols(bounds):
    """`c` is bounded by `a`, as a loop's index is by its trip count."""
    a, b = Symbol("a", bounds[0]), Symbol("b", bounds[1], 5)
    return {"a": a, "b": b, "c": Symbol("c", 0, a.size - 1)}


def points(bounds):
    first, second = (-3 if low is None else low for low in bounds)
    for a, b in itertools.product(range(first, 10), range(second, 6)):
        yield from ({"a": a, "b": b, "c": c} for c in {0, a // 2, a - 1} if 0 <= c < a)


def as_size(tree, symbols):
    return defined(tree, {name: symbol.size for name, symbol in symbols.items()}, ON_SIZES)


@SEEDED
@given(trees, lows)
def test_normal_form_text_and_proofs_agree_with_integers(tree, bounds):
    symbols = make_symbols(bounds)
    if (size := as_size(tree, symbols)) is None:
        return
    proved = [offset for offset in (-2, -1, 0, 1, 2) if proves_nonnegative(size + offset)]
    text = compile(format_size(size), "size", "eval")
    for point in points(bounds):
        if (value := defined(tree, point)) is not None:
            assert substitute(size, {symbols[name]: at for name, at in point.items()}) == value
            assert eval(text, dict(point)) == value
            assert all(value + offset >= 0 for offset in proved)


@SEEDED
@given(st.lists(st.tuples(trees, relations), min_size=1, max_size=3), st.data())
def test_decisions_hold_wherever_the_guards_do(questions, data):
    hints = {name: data.draw(st.integers(2, 8)) for name in "abc"}
    symbols = {name: Symbol(name, 2, None, hint) for name, hint in hints.items()}
    facts, answers = SizeFacts(capturing=True), []
    for tree, relation in questions:
        if defined(tree, hints) is not None:
            size = as_size(tree, symbols)
            answers.append((tree, relation, facts.decide(Condition(size, relation)), size))
    guards = [compile(str(guard), "guard", "eval") for guard in facts.guards]
    assert all(eval(guard, dict(hints)) for guard in guards)
    for values in itertools.product(range(2, 9), repeat=3):
        point = dict(zip("abc", values, strict=True))
        if any(defined(tree, point) is None for tree, *_ in answers):
            continue
        if all(eval(guard, dict(point)) for guard in guards):
            for tree, relation, answer, size in answers:
                assert HOLDS[relation](defined(tree, point), 0) == answer
                text = str(Condition(facts.resolve(size) - defined(tree, point), "=="))
                assert eval(text, dict(point))


def test_what_shapes_need_is_proved():
    n, k = Symbol("n", 2).size, Symbol("k", 1).size
    facts = SizeFacts()
    assert n // k * k + n % k == n
    assert (4 * n) // 2 == 2 * n and (n * k) // k == n and (n * k + n) // (k + 1) == n
    assert facts.proves_at_most(n // k * k, n) and facts.proves_at_most(0, n % k)
    assert facts.proves_at_most(n % 3, 2) and facts.proves_at_most(1, (n + 1) // 2)
    assert facts.proves_at_most(size_min(n, k), k)


def test_divisibility_is_guarded_once():
    n = Symbol("n", 2, None, 12).size
    facts = SizeFacts(capturing=True)
    facts.require_equal(n // 4 * 4, n, "sizes")
    assert facts.proves_equal(n % 2, 0) and hint_of(facts.resolve(n)) == 12
    assert len(facts.guards) == 1


def test_data_dependent_sizes_are_checked_at_run_time():
    n = Symbol("n").size
    facts = SizeFacts(capturing=True)
    with pytest.raises(UndecidableError):
        facts.equal(n, 3)
    facts.require_equal(n, 3, "sizes")
    assert len(facts.unchecked) == 1 and not facts.guards
    with pytest.raises(ShapeError):
        facts.require_equal(n + 1, 0, "sizes")


def test_two_unknown_sizes_are_not_equal():
    assert not SizeFacts().proves_equal(UNKNOWN, UNKNOWN)


def test_a_tighter_bound_replaces_the_guard_before_it():
    facts = SizeFacts(capturing=True)
    rows, skipped = Symbol("rows", 2, hint=100).size, Symbol("skipped", 2, hint=7).size
    for index in range(90):
        assert facts.at_most(skipped + index, rows)
    assert list(map(str, facts.guards)) == ["rows - skipped - 89 >= 0"]
    assert facts.proves_at_most(skipped + 50, rows)
