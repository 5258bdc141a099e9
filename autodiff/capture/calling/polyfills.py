"""Native functions that loop, written in Python so that capture can roll them like the user's.

Each takes an item from its iterable just when the real function does.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

Function = Callable[..., Any]


# Consumers.


def collect(iterable: Iterable[Any]) -> list[Any]:
    return [item for item in iterable]


def relay(iterable: Iterable[Any], consume: Function) -> Any:
    """`yield from`. `consume` returns whether the consumer has left its loop."""
    for item in iterable:
        if consume(item):
            return True
    return False


def fold(function: Function, iterable: Iterable[Any], value: Any) -> Any:
    for item in iterable:
        value = function(value, item)
    return value


def fold_from_first(function: Function, iterable: Iterable[Any]) -> tuple[Any] | None:
    """The result in a tuple, or None if there are no items."""
    found: Any = None
    for item in iterable:
        found = (function(found[0], item) if found else item,)
    return found


def first(iterable: Iterable[Any], default: tuple[Any, ...]) -> Any:
    for item in iterable:
        return item
    if not default:
        raise StopIteration
    return default[0]


def any_(iterable: Iterable[Any]) -> bool:
    for item in iterable:
        if item:
            return True
    return False


def all_(iterable: Iterable[Any]) -> bool:
    for item in iterable:
        if not item:
            return False
    return True


# Producers.


def generate(iterable: Iterable[Any], bind: Function, test: Any, element: Function) -> Any:
    """A generator expression's last clause. `bind` gives the values of its target's names."""
    for item in iterable:
        values = bind(item)
        if test is None or test(*values):
            yield element(*values)


def generate_from(iterable: Iterable[Any], bind: Function, test: Any, inner: Function) -> Any:
    """Any other clause."""
    for item in iterable:
        values = bind(item)
        if test is None or test(*values):
            yield from inner(*values)


def map_(function: Function, iterable: Iterable[Any]) -> Iterator[Any]:
    for item in iterable:
        yield function(item)


def filter_(test: Function, iterable: Iterable[Any]) -> Iterator[Any]:
    for item in iterable:
        if test(item):
            yield item


def takewhile(test: Function, iterable: Iterable[Any]) -> Iterator[Any]:
    for item in iterable:
        if not test(item):
            return
        yield item


def enumerate_(iterable: Iterable[Any], position: int) -> Iterator[tuple[int, Any]]:
    for item in iterable:
        yield position, item
        position = position + 1


def beside(iterable: Iterable[Any], row: Function, before: Any, after: Any) -> Iterator[Any]:
    """`zip` with sequences, of which the shortest on either side has this length, if any."""
    if before is not None and before <= 0:
        return
    position = 0
    for item in iterable:
        if after is not None and position >= after:
            return
        yield row(position, item)
        position = position + 1
        if before is not None and position >= before:
            return


def pairwise(iterable: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    last: Any = None
    for item in iterable:
        if last:
            yield last[0], item
        last = (item,)


def chain(iterables: Iterable[Iterable[Any]]) -> Iterator[Any]:
    for iterable in iterables:
        yield from iterable


def accumulate(iterable: Iterable[Any], func: Any, initial: Any) -> Iterator[Any]:
    function = operator.add if func is None else func
    found: Any = None
    if initial is not None:
        found = (initial,)
        yield initial
    for item in iterable:
        found = (function(found[0], item) if found else item,)
        yield found[0]


def count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


def product(outer: Iterable[Any], inner: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for left in outer:
        for right in inner:
            yield left, right


def cached(function: Function, size: int | None, typed: bool) -> Function:
    """An `lru_cache` that the call itself makes."""
    known: dict[Any, Any] = {}

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        is_bare = len(args) == 1 and not kwargs and type(args[0]) in (int, str)
        kinds = tuple(map(type, (*args, *kwargs.values()))) if typed else is_bare
        key = args, tuple(kwargs.items()), kinds
        known[key] = value = known.pop(key) if key in known else function(*args, **kwargs)
        if size is not None and len(known) > size:
            del known[next(iter(known))]
        return value

    wrapper.cache_clear = known.clear  # type: ignore[attr-defined]
    return wrapper


def scan(step: Callable[[Any, Any], Any], carry: Any, sequences: list[Any]) -> Any:
    rows = []
    for at in range(len(sequences[0])):
        carry, outputs = step(carry, [sequence[at] for sequence in sequences])
        rows.append(outputs)
    columns = zip(*rows, strict=False)
    return carry, [None if column[0] is None else torch.stack(column) for column in columns]


def while_loop(goes_on: Callable[..., Any], step: Callable[..., Any], carried: Any) -> Any:
    carried = tuple(carried)
    while goes_on(*carried):
        result = step(*carried)
        carried = tuple(result) if isinstance(result, (tuple, list)) else (result,)
    return carried


def cond(holds: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Any) -> Any:
    return then(*operands) if holds else otherwise(*operands)
