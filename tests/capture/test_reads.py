"""Whatever Python state a function reads is seen afresh in each call."""

import collections
import contextlib
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import itertools
import operator
import re
import threading
import types
import typing
import unittest.mock
import weakref

import attrs
import numpy as np
import pytest
import torch
from torch import nn

import autodiff
from tests.capture.scenarios import scenario
from tests.oracle import assert_like_eager

X = torch.tensor([1.0, -2.0, 3.0])
SETTINGS = {"gain": 2, "sizes": [1, 2]}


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


@scenario
def test_tensor_that_is_only_asked_what_it_is(jit):
    f = jit(lambda x, mask: x if mask is None else -x)
    g = jit(lambda x: (x.dim(), isinstance(x, nn.Parameter), type(x).__name__))
    return f(X, X + 1), f(X, None), g(X), g(nn.Parameter(X, requires_grad=False))


@scenario
def test_identities_of_arguments(jit):
    first, second, calls = nn.ReLU(), nn.ReLU(), {}
    gains = {id(first): 2, id(second): 3}

    def fn(layer):
        calls[id(layer)] = True
        return X * gains[id(layer)], hash(layer)

    f = jit(fn)
    return [(f(m)[0], f(m)[1] == hash(m)) for m in (first, second)], len(calls)


@scenario
def test_values_of_types_that_cannot_be_taken_apart(jit):
    class Name(str):
        pass

    number, named = jit(lambda v: float(v)), jit(lambda name: {"a": 1, "b": 2}[name])
    is_set = jit(lambda span: bool(span))
    picked = jit(lambda pick: pick((4, 5)))
    return (
        [number(cls(n)) for cls in (decimal.Decimal, fractions.Fraction) for n in (1, 2)],
        [is_set(datetime.timedelta(days)) for days in (0, 1)],
        [named(Name(name)) for name in "ab"],
        [picked(operator.itemgetter(at)) for at in (0, 1)],
    )


@scenario
def test_views_of_dicts_and_classes(jit):
    class Options:
        gain = 1

    table = {"a": 1}
    proxy, values = types.MappingProxyType(table), table.values()
    readers = lambda: proxy["a"], lambda: sum(values), lambda: vars(Options)["gain"]
    functions, seen = list(map(jit, readers)), []
    for table["a"] in (1, 2, 3):
        Options.gain = table["a"]
        seen += [f() for f in functions]
    return seen


@scenario
def test_keys_that_the_call_makes(jit):
    Key, layer = collections.namedtuple("Key", "size"), nn.ReLU()
    table, weak = {X.shape: 1, Key(3): 1}, weakref.WeakKeyDictionary({layer: 1})
    readers = lambda x: table[x.shape], lambda x: table.get(Key(len(x) + 1)), lambda x: weak[layer]
    functions = list(map(jit, readers))
    before = [f(X) for f in functions]
    table[X.shape], table[Key(4)], weak[layer] = 2, 3, 4
    return before, [f(X) for f in functions]


@scenario
def test_global_that_comes_to_hide_a_built_in(jit):
    f = jit(lambda: pow(2, 3))
    before = f()
    with unittest.mock.patch.dict(globals(), pow=max):
        return before, f()


LEVEL = 1


class Levelled:
    """Each of its methods reads a global."""

    def __init__(self, value=1):
        self.value = value * LEVEL

    def __eq__(self, other):
        return LEVEL == 1

    def __lt__(self, other):
        return LEVEL == 1

    def __index__(self):
        return LEVEL


class LevelledError(Exception):
    def __init__(self):
        self.value = LEVEL


class LevelledPair(collections.namedtuple("Pair", "value other")):
    def __new__(cls):
        return super().__new__(cls, LEVEL, 0)


@dataclasses.dataclass
class WithFactory:
    part: Levelled = dataclasses.field(default_factory=Levelled)


@attrs.define
class WithConverter:
    value: int = attrs.field(converter=lambda value: value * LEVEL)


FIRST, SECOND = Levelled(), Levelled()


def sorted_in_place(items):
    items.sort()
    return items


def imported():
    from tests.capture.test_reads import LEVEL as level

    return level


@pytest.mark.parametrize(
    "read",
    [
        lambda: sorted([FIRST, SECOND])[0] is FIRST,
        lambda: sorted_in_place([FIRST, SECOND])[0] is FIRST,
        lambda: FIRST in [SECOND],
        lambda: (FIRST, SECOND).count(FIRST),
        lambda: X[FIRST] + X[:FIRST].sum(),
        lambda: len("abc"[FIRST:]),
        lambda: int(FIRST),
        lambda: LevelledError().value,
        lambda: LevelledPair().value,
        lambda: WithFactory().part.value,
        lambda: WithConverter(1).value,
        lambda: next(itertools.starmap(Levelled, [(1,)])).value,
        lambda: len(re.sub("a", lambda found: "b" * LEVEL, "a")),
        imported,
    ],
    ids=lambda read: read.__code__.co_firstlineno,
)
def test_a_global_that_is_read_by_way_of_native_code(read, monkeypatch):
    def program(x):
        return x * read()

    compiled = assert_like_eager(program, [X])
    monkeypatch.setitem(globals(), "LEVEL", 2)
    assert_like_eager(program, [X], compiled=compiled)


@scenario
def test_the_defaults_of_generated_constructors(jit):
    shared = types.SimpleNamespace(gain=2)
    Pair = collections.namedtuple("Pair", "settings", defaults=[shared])
    gains = [1]
    Options = attrs.make_class("Options", {"gains": attrs.field(default=gains)})
    f = jit(lambda x: (x * Pair().settings.gain, x * sum(Options().gains)))
    seen = [f(X)]
    shared.gain = 3
    seen.append(f(X))
    gains.append(4)
    return seen, f(X)


@scenario
def test_what_a_class_test_rests_on(jit):
    @typing.runtime_checkable
    class HasGain(typing.Protocol):
        gain: int

    item, kind = types.SimpleNamespace(), int

    def fn(x):
        match "text":
            case kind():
                return -x
        return x * isinstance(item, HasGain)

    f = jit(fn)
    seen = [f(X)]
    item.gain = 1
    seen.append(f(X))
    kind = str
    return seen, f(X)


@scenario
def test_a_replaced_attribute_hook(jit):
    class Lazy:
        def __getattr__(self, name):
            return 2

    item = Lazy()
    f = jit(lambda x: x * item.gain)
    before = f(X)
    Lazy.__getattr__ = lambda self, name: 7
    return before, f(X)


@scenario
def test_arguments_that_are_equal_but_not_alike(jit):
    f, grid = jit(lambda x, item: (x * 2, repr([*item]))), np.arange(4).reshape(2, 2)
    keys = frozenset([1]), frozenset([1.0]), {(1,): 0}, {(1.0,): 0}
    stop = jit(lambda x, span: x * span.stop)
    flat = jit(lambda x, array: x * array.ravel("K")[1].item())
    return (
        [f(X, item) for item in keys],
        [stop(X, span) for span in (range(0, 5, 2), range(0, 6, 2))],
        [flat(X, array) for array in (grid, np.asfortranarray(grid))],
    )
