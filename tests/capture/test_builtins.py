"""Each stand-in for a built-in gives what the real one does: the result, its type, or the error."""

import collections
import copy
import dataclasses
import functools
import itertools
import math
import operator
import types
from fractions import Fraction

import numpy as np
import pytest
import torch

import autodiff
from tests.oracle import assert_like_eager, assert_same, leaf


class Loud:
    """Each special method says that it was called."""

    def __init__(self, log):
        self.log = log

    def __index__(self):
        self.log.append("index")
        return 2

    def __radd__(self, other):
        self.log.append("radd")
        return self

    __add__ = __radd__

    def __round__(self, ndigits=None):
        return ndigits

    def __len__(self):
        self.log.append("len")
        return 2

    def __getitem__(self, at):
        self.log.append(at)
        return (5, 6)[at]


def exhausted(iterator):
    return list(iterator), list(iterator)


def viewed(table, name):
    view = getattr(table, name)()
    table["z"] = 3
    return list(view)


# `xs` has 6 rows, `n` is a tensor of 3, `rate` a float argument, and `log` an outer list.
CASES = [
    lambda xs, n, rate, log: type(enumerate(xs)).__name__ + type(map(abs, [1])).__name__,
    lambda xs, n, rate, log: isinstance((x for x in [1]), types.GeneratorType),
    lambda xs, n, rate, log: isinstance(iter(xs), collections.abc.Iterator),
    lambda xs, n, rate, log: [type(it).__name__ for it in (iter(range(3)), iter(xs))],
    lambda xs, n, rate, log: enumerate(xs, 1.5),
    lambda xs, n, rate, log: list(enumerate(iterable="ab", start=n)),
    lambda xs, n, rate, log: list(enumerate("ab", Loud(log))),
    lambda xs, n, rate, log: exhausted(zip(xs, range(9), strict=False)),
    lambda xs, n, rate, log: exhausted(x * 2 for x in xs if x.size(0)),
    lambda xs, n, rate, log: list(zip(xs, range(5), strict=True)),
    lambda xs, n, rate, log: list(zip(*[xs[0], xs[1]], strict=True)),
    lambda xs, n, rate, log: zip(xs, 3, strict=False) and None,
    lambda xs, n, rate, log: map(abs, 3) and None,
    lambda xs, n, rate, log: (x for x in 3) and None,
    lambda xs, n, rate, log: list(map(abs)),
    lambda xs, n, rate, log: list(filter(None, [0, 1, "", "a"])),
    lambda xs, n, rate, log: [x for x in reversed(Loud(log))],
    lambda xs, n, rate, log: list(reversed({1: 2, 3: 4}.items())),
    lambda xs, n, rate, log: list(reversed(range(n))),
    lambda xs, n, rate, log: next(iter(()), 1, 2),
    lambda xs, n, rate, log: next(x for x in () if x),
    lambda xs, n, rate, log: list(iter(lambda: log.append(0) or len(log), 3)),
    lambda xs, n, rate, log: (sum([(1,), (2,)], ()), sum([0.1] * 10), sum(0.1 for _ in range(10))),
    lambda xs, n, rate, log: sum(["a"], ""),
    lambda xs, n, rate, log: sum(log.append(t) or Loud(log) for t in range(2)) and None,
    lambda xs, n, rate, log: (sum(xs), sum(xs > 0), sum(x.half() for x in xs).dtype, sum(())),
    lambda xs, n, rate, log: sum([Fraction(1, 3)] * 3) == 1,
    lambda xs, n, rate, log: (max(1, 1.0), max(1.0, 1), min(True, 1), max(rate, 0), min(rate, 0)),
    lambda xs, n, rate, log: (max(math.nan, rate), max(rate, math.nan), min(0.0, -0.0)),
    lambda xs, n, rate, log: (max(n.item(), 2), min(n.item(), 0.5)),
    lambda xs, n, rate, log: (max([], default=None), max("ab", key=None), min([(1, 2), (1, 1)])),
    lambda xs, n, rate, log: max(1, 2, default=3),
    lambda xs, n, rate, log: max([]),
    lambda xs, n, rate, log: max(),
    lambda xs, n, rate, log: max(range(6), key=lambda t: xs[t, 0].item()),
    lambda xs, n, rate, log: (any([]), all([]), any(xs[:, 0] > 0), all([n, 0, xs])),
    lambda xs, n, rate, log: sorted([3, 1, 2], key=lambda k: log.append(k) or -k, reverse=True),
    lambda xs, n, rate, log: sorted([2, 1], abs),
    lambda xs, n, rate, log: (dict([(1, 2)], source=3), dict(zip("ab", xs, strict=False))),
    lambda xs, n, rate, log: (viewed({"a": rate}, "values"), viewed({"a": rate}, "items")),
    lambda xs, n, rate, log: tuple(pair := (1, 2)) is pair,
    lambda xs, n, rate, log: (3 in range(n), n.item() in range(0, 9, 3), 3.0 in [n.item()]),
    lambda xs, n, rate, log: (range(n)[-1], range(n)[::2], range(n).index(1), len(range(n, 0))),
    lambda xs, n, rate, log: (range(n) == range(3), bool(range(n, 3)), range(n).stop),
    lambda xs, n, rate, log: range(1, 5, n - 3),
    lambda xs, n, rate, log: (int("11", 2), int(-rate), float("inf"), abs(-n.item()), int(n > 0)),
    lambda xs, n, rate, log: (
        round(2.5),
        round(n.item() / 2),
        round(rate, ndigits=1),
        round(25, -1),
    ),
    lambda xs, n, rate, log: (divmod(-n.item(), 2), divmod(rate, -0.2), pow(n.item(), 2, 5)),
    lambda xs, n, rate, log: (n.item() ** -1, (-n.item()) ** 3, 2 ** n.item(), ~(n.item() > 0)),
    lambda xs, n, rate, log: (-n.item()) ** 0.5,
    lambda xs, n, rate, log: (n.item() is True, (n.item() > 0) is True, n.item() == "3"),
    lambda xs, n, rate, log: (n.item() + 2**53 + 2 == float(2**53 + 4), n.item() + 2**64 > 0),
    lambda xs, n, rate, log: (n.item().real, rate.is_integer(), rate.hex(), hash(rate)),
    lambda xs, n, rate, log: (operator.index(n), operator.neg(n), operator.is_(n, n), bool(n)),
    lambda xs, n, rate, log: operator.index(rate),
    lambda xs, n, rate, log: (
        math.floor(n / 2),
        math.fmod(-n.item(), 2),
        math.copysign(1, -0.0 * n),
    ),
    lambda xs, n, rate, log: (
        math.prod([n.item(), 2]),
        math.fsum([rate] * 3),
        math.isclose(rate, 1),
    ),
    lambda xs, n, rate, log: math.sqrt(-n.item()),
    lambda xs, n, rate, log: math.log(n.item() - 3),
    lambda xs, n, rate, log: math.exp(n.item() * 1000),
    lambda xs, n, rate, log: (math.exp(-math.inf * n.item()), math.atan2(0 * -n.item(), -1)),
    lambda xs, n, rate, log: (math.degrees(n.item()), math.radians(n.item()), math.hypot(n, 4)),
    lambda xs, n, rate, log: (
        np.float32(rate),
        np.sqrt(rate),
        np.int64(2) * n.item(),
        np.sign(-rate),
    ),
    lambda xs, n, rate, log: (np.float64(1) / (n.item() - 2), np.True_ + (n.item() > 0)),
    lambda xs, n, rate, log: (n * np.True_, np.float32(2) * n, np.arange(9)[n.item()]),
    lambda xs, n, rate, log: list(itertools.accumulate([None, 1], lambda a, b: (a, b))),
    lambda xs, n, rate, log: list(itertools.accumulate(xs, initial=0)),
    lambda xs, n, rate, log: list(itertools.islice(xs, -1)),
    lambda xs, n, rate, log: list(itertools.islice(xs, 1, None, 2)) + list(itertools.islice(xs, 0)),
    lambda xs, n, rate, log: list(itertools.islice(itertools.count(rate, 0.1), 3)),
    lambda xs, n, rate, log: itertools.count("a") and None,
    lambda xs, n, rate, log: list(itertools.product(range(2), range(n))),
    lambda xs, n, rate, log: list(itertools.product("ab", repeat=2)),
    lambda xs, n, rate, log: list(itertools.pairwise(xs)) + list(itertools.pairwise(xs[:1])),
    lambda xs, n, rate, log: list(itertools.chain.from_iterable([xs[:2], [1]])),
    lambda xs, n, rate, log: list(itertools.zip_longest(xs[:2], "a")),
    lambda xs, n, rate, log: list(itertools.dropwhile(lambda t: log.append(t) or t < 1, range(3))),
    lambda xs, n, rate, log: list(itertools.starmap(torch.add, zip(xs, xs, strict=True))),
    lambda xs, n, rate, log: functools.reduce(operator.add, []),
    lambda xs, n, rate, log: (functools.reduce(max, [], None), functools.reduce(max, [None])),
    lambda xs, n, rate, log: functools.reduce(max, [1], 2, 3),
    lambda xs, n, rate, log: functools.partial(torch.add, alpha=2)(xs, n, alpha=rate),
    lambda xs, n, rate, log: (isinstance(n.item(), int | str), isinstance(rate, float), type(rate)),
    lambda xs, n, rate, log: (callable(rate), hasattr(rate, "shape"), getattr(xs, "absent", 1)),
    lambda xs, n, rate, log: getattr(xs, 3, None),
    lambda xs, n, rate, log: (copy.copy([xs, rate]), copy.copy(range(n)), copy.copy({1, 2})),
    lambda xs, n, rate, log: (str(rate), repr(n.item()), format(rate, ".1f"), f"{n.item() > 0}"),
    lambda xs, n, rate, log: (len(Loud(log)), [x for x in Loud(log)], [1, 2, 3][Loud(log)]),
    lambda xs, n, rate, log: (
        operator.is_(n.item() > 0, True),
        operator.is_not(n.item() > 0, True),
    ),
    lambda xs, n, rate, log: sorted([rate, 1, 0], key=functools.cmp_to_key(operator.sub)),
    lambda xs, n, rate, log: (round(number=rate), pow(base=2, exp=rate)),
    lambda xs, n, rate, log: round(Loud(log), ndigits=2),
    lambda xs, n, rate, log: n.float().item() << 1,
    lambda xs, n, rate, log: n.item() >> -1,
    lambda xs, n, rate, log: {**[("a", 1)]},
    lambda xs, n, rate, log: (nan := n.item() * math.nan) in [nan],
    lambda xs, n, rate, log: sum([int(x[0] < 9) * 2**62 for x in xs]),
    lambda xs, n, rate, log: [list(g) for (g,) in [((t for _ in "a"),) for t in range(3)]],
    lambda xs, n, rate, log: [list(g) for g in [enumerate(t for _ in "a") for t in range(3)]],
    lambda xs, n, rate, log: (it := reversed(d := collections.deque("ab")), d.reverse(), *it)[2:],
]


def observe(function):
    torch.manual_seed(0)
    log = []
    try:
        return function(torch.randn(6, 2), torch.tensor(3), 0.75, log), log
    except Exception as error:
        return type(error), log


@pytest.mark.filterwarnings("ignore:.*eagerly")
@pytest.mark.parametrize("function", CASES, ids=lambda case: case.__code__.co_firstlineno)
def test_like_the_real_one(function, monkeypatch):
    monkeypatch.setenv("AUTODIFF_KERNELS", "0")
    assert_same(observe(autodiff.jit(function)), observe(function))


@pytest.mark.parametrize(
    "hand_on",
    [
        lambda item: dict.fromkeys("ab", item)["a"],
        lambda item: operator.itemgetter(0)([item]),
        lambda item: ({"a": item} | {"b": 1})["a"],
        lambda item: collections.deque([item])[0],
        lambda item: collections.deque([item]).copy()[0],
        lambda item: next(itertools.repeat(item)),
        lambda item: next(itertools.zip_longest([], [0], fillvalue=item))[0],
    ],
)
def test_native_code_hands_on_the_very_list_that_it_is_given(hand_on):
    def program(xs):
        ys = [x * 2 for x in xs]
        hand_on(ys).append(xs[0])
        return torch.stack(ys)

    assert_like_eager(program, [leaf(40, 2)])


@pytest.mark.filterwarnings("ignore")
def test_a_native_iterator_sees_its_list_grow():
    def program(xs):
        ys = [x * 2 for x in xs]
        kept = itertools.dropwhile(lambda y: False, ys)
        ys.append(xs[0])
        return sum(kept)

    assert_like_eager(program, [leaf(40, 2)], strict=False)


@dataclasses.dataclass
class Point:
    x: object
    y: object = 0


def classify(subject):
    match subject:
        case None | True:
            return "singleton"
        case 0 | 2.5 | "a":
            return "literal"
        case int(whole) if whole > 4:
            return "large", whole
        case int() | float() as number:
            return "number", number
        case [float(), bool(flag)]:
            return "flagged", flag
        case [1, *rest]:
            return "head", rest
        case [first, *_, last, 7]:
            return "ends", first, last
        case [2, other] | [other, 2]:
            return "either", other
        case {"a": 1, **rest}:
            return "mapping", rest
        case {"b": [*items] as whole}:
            whole.append(0)
            return "nested", items, subject
        case Point(1, y=y) | Point(x=float(y)):
            return "point", y
        case str(text):
            return "text", text
    return "other"


def test_patterns_see_numbers_that_vary_as_eager_does():
    def program(x, n, rate):
        plain = None, n, rate, f"{rate}", range(n), x.shape, {1}, collections.defaultdict(list)
        lists = (
            (rate, bool(x[0] > 0)),
            [1, rate, n],
            [3, 4, n, 7],
            (n, 2),
            collections.deque([2, n]),
        )
        others = {"a": 1, "z": rate}, {"b": [f"{rate}"]}, Point(1, rate), Point(rate), Point(n)
        return [classify(subject) for subject in (*plain, *lists, *others)]

    compiled = autodiff.jit(program, strict=True)
    for args in (torch.ones(2), 3, 0.5), (-torch.ones(2), 5, 2.5), (torch.ones(2), 6, 1.5):
        assert_same(compiled(*args), program(*args))


def test_a_match_on_the_step_and_on_data_is_rolled():
    def program(xs, h):
        for t, x in enumerate(xs):
            match t % 4, bool(x.sum() > 0):
                case 0, _:
                    continue
                case 1 | 2, True:
                    h = h + x
                case _, False if h.sum() > 6:
                    break
            h = h * 0.9
        return h, t

    args = leaf(40, 2), leaf(2)
    assert assert_like_eager(program, args).explain(*args).loops[0].rolled
