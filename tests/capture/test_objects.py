"""Classes, and keys and attributes that only some steps set."""

import dataclasses
import runpy

import pytest
import torch

import autodiff
from tests.capture.scenarios import scenario
from tests.oracle import assert_like_eager, assert_same


@scenario
def test_a_default_of_none_on_the_class(jit):
    @dataclasses.dataclass
    class Estimate:
        mean: torch.Tensor
        cache: object = None

    return vars(jit(lambda x: Estimate(x * 2))(torch.randn(2)))


@scenario
def test_a_metaclass_that_calls_super(jit):
    class Counting(type):
        made = 0

        def __call__(cls, *args):
            Counting.made += 1
            return super().__call__(*args)

    class Clipped(metaclass=Counting):
        def __init__(self, x):
            self.x = x if x.sum() > 0 else -x

    clip = jit(lambda x: Clipped(x).x * 2)
    return clip(torch.ones(2)), clip(-torch.ones(2)), Counting.made


class Monitor:
    alarms = 0


def counted_on_the_instance(xs, monitor, table):
    for x in xs:
        if x > 1:
            monitor.alarms += 1


def remembered_if_seen(xs, monitor, table):
    for x in xs:
        if x > 1:
            monitor.peak = x + getattr(monitor, "peak", 0.5 * x)
    return hasattr(monitor, "peak")


def keyed_by_sign(xs, monitor, table):
    for t, x in enumerate(xs):
        if x > 1:
            table["total"] = table.get("total", x * 0) + x
            table.setdefault("first", t)
    return "first" in table, len(table)


def added_on_the_way_out(xs, monitor, table):
    notes, x = {}, xs.abs().sum()
    while True:
        x = x * 0.5
        if x > 0.1:
            continue
        notes["last"] = x * 2
        return notes["last"] + 1, notes


def kept_in_a_new_dict(xs, monitor, table):
    found = {}
    for x in xs:
        if x > 1:
            found["large"] = x
    return found


@pytest.mark.parametrize(
    "function",
    [
        counted_on_the_instance,
        remembered_if_seen,
        keyed_by_sign,
        added_on_the_way_out,
        kept_in_a_new_dict,
    ],
)
def test_what_only_some_steps_set(function):
    def observe(function, scale):
        torch.manual_seed(0)
        monitor, table = Monitor(), {}
        result = function(torch.randn(40) * scale, monitor, table)
        return result, vars(monitor), table, list(table)

    compiled = autodiff.jit(function, strict=True)
    for scale in (1, 0.1, 2):
        assert_same(observe(compiled, scale), observe(function, scale))
    assert compiled.compilations <= 4  # The length of a dict needs code for each set of keys.


def copied_state(xs):
    state = {"level": xs[0] * 0}
    for x in xs:
        state["level"] = state["level"] * 0.9 + x
        fresh = dict(state)
        fresh["level"] = fresh["level"].tanh()
        state = fresh
    return state


def padded_on_the_way_out(xs):
    z, sizes = xs[0], []
    for k in range(len(xs)):
        z = z * 0.5
        sizes.append(z.abs())
        if sizes[-1] < 1e-3:
            for _ in range(len(xs) - 1 - k):
                sizes.append(sizes[-1])
            break
    return torch.stack(sizes)


def ints_and_floats(xs):
    return torch.tensor([x.item() if x > 0.5 else 0 for x in xs])


def traced_back(xs):
    paths = []
    for start in range(2):
        path = [start]
        for x in xs[: (xs.abs() < 99).sum()]:
            path.append((path[-1] + (x > 0).item()) % 3)
        paths.append(path)
    return torch.tensor(paths)


@pytest.mark.parametrize(
    "function", [copied_state, padded_on_the_way_out, ints_and_floats, traced_back]
)
def test_rolls(function):
    compiled = autodiff.jit(function, strict=True)
    for scale in (1, 1e-2):
        xs = (torch.linspace(1, -1, 40) * scale).requires_grad_()
        assert_like_eager(function, [xs], compiled=compiled)


@scenario
def test_a_replaced_object_that_another_name_keeps(jit):
    def run(xs):
        state, kept = {"level": xs[0]}, []
        for x in xs:
            state["level"] = state["level"] + x
            state = dict(state)
            kept.append(state)
        return kept

    return jit(run)(torch.randn(6))


@scenario
def test_stored_state_is_detached_in_place(jit):
    weight, state = torch.randn(3, requires_grad=True), {"level": torch.zeros(3)}

    def run(x):
        first = state["level"][0] * 1
        old = state["level"].detach_()
        state["level"] = old * 0.9 + weight * x
        return state["level"].sum() + first, old

    run, seen = jit(run), []
    for _ in range(3):
        before = state["level"]
        loss, old = run(torch.randn(3))
        seen += [old is before, before.requires_grad]
        seen += torch.autograd.grad(loss, weight, retain_graph=True)
    return seen


@scenario
def test_requires_grad_is_switched_on_and_off(jit):
    def slope(q):
        q.requires_grad_(True)
        (gradient,) = torch.autograd.grad(q.cosh().sum(), q)
        q.requires_grad_(False)
        return gradient

    def leapfrog(q, p):
        for _ in range(40):
            p = p - 0.01 * slope(q)
            q = q + 0.01 * (p - 0.01 * slope(q))
        return q, p

    start = torch.randn(3)
    return jit(leapfrog)(start, torch.randn(3)), start.requires_grad


@scenario
def test_a_loop_starts_from_a_new_leaf(jit):
    def run(xs):
        level = torch.zeros(3, requires_grad=True)
        for x in xs:
            level = level * 0.9 + x
        return level

    xs = torch.randn(6, 3, requires_grad=True)
    return torch.autograd.grad(jit(run)(xs).sum(), xs)


@scenario
def test_a_legacy_constructor_shares_the_tensor_that_it_is_given(jit):
    x = torch.randn(3)
    return jit(lambda x: torch.FloatTensor(x).add_(1) * 2)(x), x


def test_a_library_is_not_told_that_it_is_compiled(tmp_path):
    path = tmp_path / "site-packages" / "asking.py"
    path.parent.mkdir()
    path.write_text("import torch\ndef ask(x):\n    return x + torch.compiler.is_compiling()\n")
    assert autodiff.jit(runpy.run_path(str(path))["ask"], strict=True)(torch.zeros(())) == 0


def _in_a_function():
    def count():
        count.calls += 1
        return count.calls

    count.calls = 0
    return count


def _in_a_class():
    class Counter:
        def __call__(self):
            type(self).calls += 1
            return self.calls

    Counter.calls = 0
    return Counter()


def _in_a_keyword_default():
    def count(*, calls=[]):  # noqa: B006
        calls.append(0)
        return len(calls)

    return count


def _in_an_exception():
    error = ValueError()
    error.calls = 0
    return lambda: setattr(error, "calls", error.calls + 1) or error.calls


def _behind_a_view():
    view = {"calls": []}.values()
    return lambda: sum(calls.append(0) or len(calls) for calls in view)


def _in_the_order_of_keys():
    turns = {1: 0, 2: 0, 3: 0}

    def take():
        turns[key] = turns.pop(key := next(iter(turns)))
        return key

    return take


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        *(_in_a_function, _in_a_class, _in_a_keyword_default, _in_an_exception),
        *(_behind_a_view, _in_the_order_of_keys),
    ],
)
def test_state_of_a_loop_or_a_branch_in_an_unusual_place(make):
    def loop(xs):
        advance = make()
        return sum(x * advance() for x in xs)

    def branch(x):
        advance = make()
        if x.sum() > 0:
            advance()
        return x * advance()

    assert_like_eager(loop, [torch.randn(40, 2, requires_grad=True)], strict=False)
    compiled = assert_like_eager(branch, [torch.ones(2)], strict=False)
    assert_like_eager(branch, [-torch.ones(2)], compiled=compiled)


@pytest.mark.filterwarnings("ignore")
@scenario(strict=False)
def test_a_generator_that_is_left_unfinished_runs_its_finally(jit):
    log = []

    def source(x):
        try:
            yield x
        finally:
            log.append("closed")

    def fn(xs):
        h = next(items := source(xs[0]))  # noqa: F841
        for x in xs:
            h = h + x
        return h

    return jit(fn)(torch.ones(40, 2)), log
