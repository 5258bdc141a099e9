"""A loop stays rolled although Python has a part in each of its steps."""

import functools
import io
import logging
import operator
import runpy
import time
import types
import weakref

import numpy as np
import pytest
import torch

import autodiff
from autodiff.regions import ahead
from tests.oracle import assert_same, leaf
from tests.regions.outside import assert_same_effects, assert_same_failure, loops_of, tell, told

tqdm = pytest.importorskip("tqdm").tqdm
LEFT_TO_PYTHON = "ignore:.*(left to Python|runs eagerly)"


class Watched:
    """Gives the items of another iterable, or what `change` makes of them."""

    def __init__(self, items, change=lambda at, item: item):
        self.items, self.change = items, change

    def __iter__(self):
        for at, item in enumerate(self.items):
            tell("item", at)
            yield self.change(at, item)
        tell("end")


def test_a_progress_bar_counts_the_steps_of_a_native_loop():
    def run(xs):
        h, ys = xs[0], []
        bar = tqdm(xs, file=io.StringIO())
        for t, x in enumerate(bar):
            h = torch.tanh(h + x * t)
            ys.append(h)
            if t % 10 == 0:
                bar.set_description(f"{h.sum().item():.1f}")
        return torch.stack(ys), bar.n, bar.desc

    xs = leaf(40, 3)
    assert loops_of(assert_same_effects(run, xs), xs) == [True]


def test_a_disabled_bar_made_before_the_loop_does_not_unroll_it():
    def run(x):
        bar = tqdm(range(40), disable=True)
        for _ in bar:
            x = x.sin()
        return x

    x = leaf(3)
    assert loops_of(assert_same_effects(run, x), x) == [True]


def test_python_keeps_up_with_a_long_loop_chunk_by_chunk(monkeypatch):
    monkeypatch.setattr(ahead, "_FIRST_CHUNK", 8)
    monkeypatch.setattr(ahead, "_CHUNK_SECONDS", 0)
    runs, note = [], ahead._Execution._finish

    def finish(self, *args):
        runs.append(len(told))
        return note(self, *args)

    def run(h):
        ys = [h]
        for t in Watched(reversed(range(50))):
            ys.append(ys[-1].sin() + t)
            tell(t, ys[-1])
        return torch.stack(ys), t

    monkeypatch.setattr(ahead._Execution, "_finish", finish)
    compiled = assert_same_effects(run, h := leaf(3, dtype=torch.float64), calls=1)
    assert len(set(runs)) > 5 and compiled.explain(h).graphs == 1


def test_statements_at_any_depth_keep_their_order(capsys):
    def cell(h, x):
        h = torch.tanh(h + x)
        tell("cell", h)
        return h

    def run(xs):
        h, sums = xs[0], np.zeros(3, np.float32)
        for x in Watched(xs):
            h = cell(h, x)
            if h[0] > 0:
                tell("positive")
            sums += h.detach().numpy()
            print("step")
            if x[0] > 1.5:
                break
        return h, torch.from_numpy(sums)

    xs = leaf(40, 3)
    assert loops_of(assert_same_effects(run, xs), xs) == [True]
    assert capsys.readouterr().out.count("step") == 4 * (1 + int((xs[:, 0] > 1.5).nonzero()[0]))


def test_a_while_loop_stays_rolled_and_may_return():
    def run(h):
        while h.norm() > 1e-3:
            h = h * 0.9
            tell(h)
            if h.norm() < 0.01:
                return h * 2
        return h

    h = leaf(3)
    assert loops_of(assert_same_effects(run, h), h) == [True]


def test_a_loop_writes_in_place_to_a_tensor_from_before_it():
    def run(xs):
        out, h = torch.zeros(40, 3), xs[0]
        for t in Watched(range(40)):
            h = torch.tanh(h + xs[t])
            out[t] = h
        return out

    xs = leaf(40, 3)
    assert loops_of(assert_same_effects(run, xs), xs) == [True]


@pytest.mark.filterwarnings(LEFT_TO_PYTHON)
def test_an_exception_leaves_the_state_of_its_own_step():
    def check(t):
        tell(t)
        if t == 17:
            raise ValueError("stop")

    def make():
        state = types.SimpleNamespace(h=torch.ones(3), steps=0)

        def run():
            while True:
                state.h = state.h.sin()
                state.steps += 1
                check(state.steps)

        return run, lambda: vars(state)

    assert_same_failure(make, ValueError)


def doubled(h):
    tell("doubled")
    return h * 2


class Doubler:
    def __init__(self, h):
        self.h = h

    @property
    def twice(self):
        return doubled(self.h)

    def __neg__(self):
        return doubled(self.h)

    def __iter__(self):
        yield doubled(self.h)


class Hooked(torch.nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(self.doubles)

    @staticmethod
    def doubles(module, args, result):
        return doubled(result)


hooked = Hooked()


@pytest.mark.filterwarnings(LEFT_TO_PYTHON)
@pytest.mark.parametrize(
    ("twice", "stays_rolled"),
    [
        (doubled, True),
        (hooked, True),
        (operator.attrgetter("twice"), False),
        (operator.neg, False),
        (sum, False),
    ],
)
def test_a_step_that_is_taken_again_repeats_no_effect(twice, stays_rolled):
    def check(t):
        tell(t)
        if t == 17:
            raise ValueError("stop")

    def run(h, steps):
        for t in range(steps):
            h = doubled(h).sin()
            h = twice(h if stays_rolled else Doubler(h)).sin()
            check(t)
        return h

    assert_same_failure(lambda: (functools.partial(run, torch.ones(3), 40), list), ValueError)
    h = leaf(3)
    assert any(loops_of(assert_same_effects(run, h, 12, strict=False), h, 12)) == stays_rolled


@pytest.mark.filterwarnings(LEFT_TO_PYTHON)
@pytest.mark.parametrize(
    "change", [lambda at, t: t + (at > 20), lambda at, t: (1 // (20 - at) and t) or t]
)
def test_an_iterator_may_depart_from_the_forecast(change):
    def run(h):
        try:
            for t in Watched(range(40), change):
                h = h.sin() + t
                tell(t)
        except ZeroDivisionError:
            tell("failed")
        return h

    assert_same_effects(run, leaf(3, dtype=torch.float64), strict=False)


rates = {"now": 0.9}


def slow_down():
    time.perf_counter()
    rates["now"] *= 0.9


def nudge(h, t):
    if t > 20:
        h.numpy()[0] += 1


def through_a_global(h):
    rates["now"] = 0.9
    for _ in range(40):
        h = h * rates["now"] + 1
        slow_down()
    return h


def through_numpy(h):
    for t in range(40):
        h = h.sin()
        nudge(h, t)
    return h


def through_shared_memory(h):
    w = torch.ones(3)
    view = w.numpy()
    for t in range(40):
        h = h.sin() * w
        view[0] = np.random.RandomState(t).rand()
    return h


def through_a_kept_view(h):
    kept = []
    for _ in range(40):
        h.mul_(0.9)
        h = h + 1
        kept.append(h.numpy())
    return torch.from_numpy(np.stack(kept))


def through_a_list(h):
    log = []
    for _ in range(40):
        h = h.sin() + len(log)
        log.append(h.numpy())
    return h


def through_a_tensor_made_from_an_array(h):
    array = np.zeros(3)
    w = torch.from_numpy(array[1:])
    for t in range(40):
        h = h.sin() + w.sum()
        array[1] = np.random.RandomState(t).rand()
    return h


def through_the_list_of_items(h):
    shifts = [0.1] * 40
    tell()
    for shift in shifts:
        h = h.sin() + shift
        shifts[-1] = 5.0
        tell()
    return h


def through_the_array_of_items(h):
    shifts = np.ones(40)
    tell()
    for shift in shifts:
        h = h.sin() + shift
        shifts.fill(time.perf_counter() * 0)
    return h


@pytest.mark.filterwarnings(LEFT_TO_PYTHON)
@pytest.mark.parametrize(
    "run",
    [
        *(through_a_global, through_numpy, through_shared_memory, through_a_kept_view),
        *(through_a_list, through_a_tensor_made_from_an_array),
        *(through_the_list_of_items, through_the_array_of_items),
    ],
)
def test_python_may_change_what_the_next_step_reads(run):
    assert_same_effects(run, torch.randn(3), strict=False)


class Meter:
    steps, totals = 0, types.SimpleNamespace(steps=0)

    def show(self):
        tell(time.perf_counter() * 0 + self.steps + self.totals.steps)


def by_a_class_attribute(h):
    Meter.steps, meter = 0, Meter()
    for _ in range(40):
        h, Meter.steps = h.sin(), Meter.steps + 1
        meter.show()
    return h


def by_an_object_of_the_class(h):
    totals, meter = Meter.totals, Meter()
    for t in range(40):
        h, totals.steps = h.sin(), t
        meter.show()
    return h


def by_a_weak_reference(h):
    meter = Meter()
    proxy = weakref.proxy(meter)
    tell()
    for t in range(40):
        h, meter.steps = h.sin(), t
        Meter.show(proxy)
    return h


def by_a_log_filter(h):
    meter, log = Meter(), logging.Logger("steps")
    log.addFilter(lambda record: meter.show())
    for t in range(40):
        h, meter.steps = h.sin(), t
        log.info("%s", time.perf_counter())
    return h


def by_a_view_in_numpy(h):
    out = torch.zeros(40, 3)
    view = out.numpy()
    for t in range(40):
        out[t] = h = h.sin()
        tell(float(view.sum()))
    return h


def by_a_closure(h):
    readers = []
    for _ in range(40):
        h = h.sin()
        readers.append((time.perf_counter(), lambda: h))  # noqa: B023
    return readers[0][1]()


@pytest.mark.filterwarnings(LEFT_TO_PYTHON)
@pytest.mark.parametrize(
    "run",
    [
        *(by_a_class_attribute, by_an_object_of_the_class, by_a_weak_reference),
        *(by_a_log_filter, by_a_view_in_numpy, by_a_closure),
    ],
)
def test_python_may_read_what_the_step_wrote(run):
    assert_same_effects(run, torch.randn(3), strict=False)


INSTALLED = """
import time
state, seen = {}, []

def log():
    seen.append(time.perf_counter() * 0 + state["step"])

def run(h):
    state["step"] = -1
    for t in range(40):
        h, state["step"] = h.sin(), t
        log()
    return h
"""


@pytest.mark.filterwarnings(LEFT_TO_PYTHON)
def test_the_globals_of_an_installed_program_are_followed(tmp_path):
    (file := tmp_path / "site-packages" / "installed.py").parent.mkdir()
    file.write_text(INSTALLED)
    scope = runpy.run_path(str(file), run_name="installed")
    autodiff.jit(scope["run"])(torch.ones(3))
    assert scope["seen"] == list(range(40))


@pytest.mark.filterwarnings(LEFT_TO_PYTHON)
def test_python_may_cut_a_steps_gradient():
    def cut(h):
        time.perf_counter()
        h.detach_()

    def run(x):
        h = x
        for _ in range(40):
            h = h.sin() + x
            cut(h)
        return h + x

    assert_same_effects(run, leaf(3), strict=False)


@pytest.mark.filterwarnings(LEFT_TO_PYTHON)
def test_an_iterator_may_give_arrays_where_ints_were_forecast():
    def run(h):
        for row in Watched(range(9), lambda at, t: np.full(3, t, np.float32)):
            h = h.sin() + torch.from_numpy(row)
        return h

    assert_same_effects(run, leaf(3), strict=False)


@pytest.mark.parametrize("items", [np.arange(40), np.linspace(0, 1, 40)], ids=["int", "float"])
def test_the_items_of_an_array_are_numpys_scalars(items):
    def run(h):
        for item in Watched(items):
            h = h.sin() + item
            tell(item.round(2), item)
        return h, item

    h = leaf(3, dtype=torch.float64)
    assert loops_of(assert_same_effects(run, h), h) == [True]


def test_python_saw_the_random_steps_that_count_when_the_items_end_early():
    def first_of(items):
        for item in items:
            if tell() or item == 30:
                return
            yield item

    def run(h):
        ys = []
        for _ in first_of(range(40)):
            ys.append(h := h + torch.randn(3))
            tell(h)
        return ys

    told.clear()
    assert_same(autodiff.jit(run, strict=True)(torch.zeros(3)), [x[0] for x in told if x])


@pytest.mark.parametrize("stop", [100, 25], ids=["whole", "returns"])
def test_a_schedule_in_a_list_of_mixed_floats_is_an_input(stop):
    def anneal(x, schedule):
        for t, eps in enumerate(schedule):
            x = x - eps * torch.tanh(x)
            if t == stop:
                return x * 2, eps
        return x, eps

    def run(x):
        logs = np.arange(np.log(x.abs().max().item()), -9, -0.25)
        return anneal(x, [0.5, *np.exp(logs[:20]), 0.25, *np.exp(logs[20:]), 0.125])

    compiled, counts = autodiff.jit(run, strict=True), []
    for scale in (1, 2, 4, 8, 16, 32):
        x = (torch.linspace(0, scale, 5, dtype=torch.float64)).requires_grad_()
        assert_same_effects(run, x, compiled=compiled, calls=1)
        counts.append(compiled.compilations)
    assert counts[-2] == counts[-1] and loops_of(compiled, x) == [True]


def test_a_schedule_from_numpy_is_an_input():
    def run(x):
        for eps in np.exp(np.arange(np.log(x.abs().max().item()), -6, -0.25)):
            x = x - eps * torch.tanh(x)
        return x

    compiled = autodiff.jit(run, strict=True)
    for _ in range(3):
        assert_same(compiled(x := leaf(5, dtype=torch.float64)), run(x))
    assert compiled.compilations <= 2 and loops_of(compiled, x) == [True]
