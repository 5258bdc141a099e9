"""Whatever Python state a function reads is seen afresh, and whatever it writes is written once."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import random
import threading
import types

import attrs
import numpy as np
import pytest
import torch
from torch import nn

import autodiff
from tests.capture.scenarios import scenario

X = torch.tensor([1.0, -2.0, 3.0])
SETTINGS = {"gain": 2, "sizes": [1, 2]}
CALLS = 0


@scenario
def test_containers_read_in_every_way(jit):
    SETTINGS.update(gain=2, sizes=[1, 2])

    def fn(x):
        sizes = SETTINGS["sizes"]
        first, *_ = sizes
        x = x * SETTINGS.get("gain") + SETTINGS.get("shift", 0) + len(sizes) + first
        return x + sum(sizes) + max(sizes) + (3 in sizes) + torch.tensor(sizes).sum()

    f, seen = jit(fn), []
    for change in (
        lambda: None,
        lambda: SETTINGS.update(gain=2.0),
        lambda: SETTINGS.update(shift=5),
        lambda: SETTINGS["sizes"].append(3),
        lambda: SETTINGS["sizes"].reverse(),
        lambda: SETTINGS.pop("shift"),
    ):
        change()
        seen.append(f(X))
    return seen


@scenario
def test_class_attributes_properties_slots_and_defaults(jit):
    class Base:
        scale = 2

        def apply(self, x, power=1):
            return (x * self.scale) ** power

    class Child(Base):
        __slots__ = ("__shift",)

        def __init__(self):
            self.__shift = 1

        @property
        def shift(self):
            return self.__shift

        def apply(self, x):
            return super().apply(x) + self.shift

    child = Child()
    f, seen = jit(lambda x: child.apply(x)), []
    for change in (
        lambda: None,
        lambda: setattr(Base, "scale", 3),
        lambda: setattr(Child, "scale", 4),
        lambda: setattr(child, "scale", 5),
        lambda: setattr(child, "_Child__shift", 7),
        lambda: setattr(Base.apply, "__defaults__", (2,)),
        lambda: setattr(Base, "apply", lambda self, x: -x),
    ):
        change()
        seen.append(f(X))
    return seen


@scenario
def test_counters_and_logs(jit):
    global CALLS
    CALLS, count, log, seen_names = 0, 0, [], set()
    recent, totals = collections.deque(maxlen=2), collections.Counter()

    def fn(x):
        global CALLS
        nonlocal count
        CALLS += 1
        count += 2
        log.append(x.sum())
        recent.append(x * CALLS)
        totals["calls"] += 1
        seen_names.add("fn")
        return x * count + log[-1] + len(log)

    f = jit(fn)
    results = [f(X + at) for at in range(40)]
    return results, CALLS, count, log, list(recent), dict(totals), sorted(seen_names)


@scenario
def test_write_of_the_present_value_is_still_replayed(jit):
    state = types.SimpleNamespace(ready=True, cache=1)

    def fn(x):
        state.ready = True
        del state.cache
        return x

    f, seen = jit(fn), []
    for _ in range(2):
        f(X)
        seen.append(dict(vars(state)))
        state.ready, state.cache = False, 1
    return seen


@scenario
def test_arguments_that_become_one_object(jit):
    def fn(a, b, x):
        a["v"] = x * 2
        return b["v"] + 1, a is b

    f, shared = jit(fn), {"v": X}
    return f({"v": X}, {"v": -X}, X), f(shared, shared, X), f({"v": X}, {"v": X}, X)


@scenario
def test_argument_lists_are_changed(jit):
    def fn(items, x):
        items[0] = items.pop() + x
        items += [x]
        return items

    f, seen = jit(fn), []
    for _ in range(2):
        items = [X, X * 2, 0.5]
        seen.append((f(items, X) is items, items))
    return seen


@scenario
def test_new_objects_are_new_in_every_call(jit):
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor
        notes: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            self.double = self.value * 2

    @attrs.frozen
    class Frozen:
        value: torch.Tensor

    def fn(x):
        result = Result(x + 1)
        normal = torch.distributions.Normal(x, 1.0)
        return result, result, Frozen(x * 3), normal, lambda y: y + result.value

    f = jit(fn)
    (a, b, frozen, normal, add), other = f(X), f(X * 2)[0]
    return a is b, a.notes is other.notes, a.double, other.value, frozen.value, normal.mean, add(X)


@scenario
def test_operators_and_protocols_of_user_classes(jit):
    class Dual:
        factor = 2

        def __init__(self, value):
            self.value = value

        def __rmul__(self, other):
            return Dual(self.value * other * self.factor)

        def __iter__(self):
            yield self.value * self.factor

        def __bool__(self):
            return self.factor > 2

    def fn(x):
        (value,) = 3 * Dual(x)
        return value if Dual(x) else -value

    f = jit(fn)
    before = f(X)
    Dual.factor = 3
    return before, f(X)


@scenario
def test_callbacks_of_native_functions(jit):
    weights = {"a": 1, "b": 2}

    def fn(x):
        order = sorted(weights, key=lambda name: weights[name])
        parts = map(lambda name: x * weights[name], order)
        return functools.reduce(lambda total, part: total * 2 + part, parts)

    f = jit(fn)
    before = f(X)
    weights["a"] = 5
    return before, f(X)


@scenario
def test_context_managers_enums_and_match(jit):
    class Mode(enum.Enum):
        ADD, MULTIPLY = 1, 2

    state = {"mode": Mode.ADD, "depth": 0}

    @contextlib.contextmanager
    def nested():
        state["depth"] += 1
        try:
            yield state["depth"]
        finally:
            state["depth"] -= 1

    def fn(x):
        with nested() as depth:
            match state["mode"]:
                case Mode.ADD:
                    return x + depth
                case _:
                    return x * (depth + state["mode"].value)

    f = jit(fn)
    before = f(X)
    state["mode"] = Mode.MULTIPLY
    return before, f(X), state["depth"]


@scenario
def test_proxies_do_not_show(jit):
    def fn(x, rate):
        n = x.shape[0]
        types_seen = type(x * 2) is torch.Tensor, type(rate) is float, isinstance(n, int)
        return types_seen, isinstance(range(n), range), f"{n} at {rate:.2f}", copy.copy(rate)

    f = jit(fn)
    return [f(torch.ones(n), n / 8) for n in (2, 3, 4)]


@scenario
def test_numpy_values_and_cached_functions(jit):
    table = np.array([1.0, 2.0, 3.0], dtype=np.float32)

    @functools.cache
    def ramp(n):
        return torch.arange(n)

    def fn(x):
        return x * torch.tensor(table) / np.sqrt(x.shape[0]) + ramp(3)

    f = jit(fn)
    before = f(X)
    table[0] = 9
    ramp(3).add_(1)
    return before, f(X)


@scenario
def test_function_without_source(jit):
    scope = {"GAIN": 2, "torch": torch, "STATE": {}}
    exec(
        "def fn(x):\n  for _ in range(3): x = torch.sin(x) * GAIN\n  STATE['x'] = x\n  return x",
        scope,
    )
    f = jit(scope["fn"])
    before = f(X)
    scope["GAIN"] = 3
    return before, f(X), f(X * 2), scope["STATE"]


@scenario
def test_python_random_numbers_are_drawn_for_each_call(jit):
    def fn(x):
        if random.random() < 0.5:
            x = -x
        return x * random.gauss(0, 1) + np.random.rand()

    f = jit(fn)
    random.seed(1)
    np.random.seed(1)
    return [f(X) for _ in range(6)]


@scenario
def test_forward_hooks_and_functional_call(jit):
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), []
    model[0].register_forward_hook(lambda module, args, out: seen.append(out.detach()))

    def fn(x):
        doubled = {name: p * 2 for name, p in model.named_parameters()}
        return torch.func.functional_call(model, doubled, (x,)) + model(x)

    f = jit(fn)
    return f(X), f(-X), seen, [type(p).__name__ for p in model.parameters()]


@scenario
def test_closure_of_a_custom_function(jit):
    slope = 2

    class Steep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * slope

        @staticmethod
        def backward(ctx, grad):
            return grad

    f = jit(lambda x: Steep.apply(x))
    before, slope = f(X), 3
    return before, f(X)


@scenario
def test_thread_local_and_local_class(jit):
    local = threading.local()

    def fn(x):
        class Scaled:
            def __call__(self, y):
                return y * getattr(local, "gain", 1) + x

        return Scaled()(x)

    f = jit(fn)
    before, local.gain = f(X), 4
    return before, f(X), f(-X)


@scenario
def test_tail_of_a_list_that_grows_between_calls(jit):
    history = []

    def fn(x):
        history.append(x.sum().item())
        return x * sum(history[-3:])

    f = jit(fn)
    return [f(X * at) for at in range(40)], history


def test_changing_floats_do_not_recompile():
    options = types.SimpleNamespace(temperature=1.0)
    compiled = autodiff.jit(lambda x, rate: x * rate / options.temperature, strict=True)
    for step in range(1, 6):
        options.temperature = step / 3
        torch.testing.assert_close(compiled(X, step / 7), X * (step / 7) / (step / 3))
    assert compiled.compilations == 1


def test_print_happens_once_a_call(capsys):
    def fn(x):
        print(f"sum {x.sum().item():.1f}", "%d items" % len(x), sep=", ")  # noqa: UP031
        return x * 2

    compiled = autodiff.jit(fn, strict=True)
    compiled(X), compiled(X * 2)
    assert capsys.readouterr().out == "sum 2.0, 3 items\nsum 4.0, 3 items\n"


@pytest.mark.parametrize("stop", [KeyboardInterrupt, autodiff.CompileError])
def test_failed_capture_leaves_no_effect(stop):
    log, state = [], types.SimpleNamespace(value=0)

    def fn(x):
        log.append(x * 2)
        state.value = x * 3
        if stop is KeyboardInterrupt:
            raise KeyboardInterrupt
        return x.numpy()

    with pytest.raises(stop):
        autodiff.jit(fn, strict=True)(X)
    assert (log, vars(state)) == ([], {"value": 0})
