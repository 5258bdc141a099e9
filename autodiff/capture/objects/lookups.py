"""Looking in a plain container for a number that is only known at run time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.control.branches import depends_on_data
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.structure import is_atom
from autodiff.capture.tensors.arguments import leaves_of

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_MOST_COMPARED = 32
_MOST_BRANCHES = 8  # In a loop's step.


def is_run_time(item: Any) -> bool:
    return isinstance(item, Number) and not item.is_backed


def is_among(capture: Capture, number: Any, items: Sequence[Any]) -> Any:
    """`number in items`, or NotImplemented."""
    if any(item is number for item in items):  # Even if it is a NaN.
        return True
    if not all(is_atom(item) or isinstance(item, (Number, torch.Tensor)) for item in items):
        return NotImplemented
    if len(items) > _MOST_COMPARED and all(map(is_atom, items)):
        found = capture.tracer.numbers.tabulated(operator.contains, frozenset(items), number)
        if found is not None:
            return found
    tests = (capture.truth(capture.call(operator.eq, number, item)) for item in items)
    return functools.reduce(operator.or_, tests, False)


def value_at(capture: Capture, pairs: dict[Any, Any], number: Any, default: Any = MISSING) -> Any:
    """`pairs[number]`, or `pairs.get(number, default)`; or NotImplemented."""
    if not pairs or not all(type(key) in (int, float, bool) for key in pairs):
        return NotImplemented
    if all(map(is_atom, pairs.values())) and (default is MISSING or is_atom(default)):
        function, *rest = (operator.getitem,) if default is MISSING else (dict.get, default)
        if (found := capture.tracer.numbers.tabulated(function, pairs, number, *rest)) is not None:
            return found
    can_merge = all(isinstance(v, (torch.Tensor, Number, int, float)) for v in pairs.values())
    if len(pairs) > _MOST_BRANCHES or not can_merge:
        return NotImplemented
    cases = list(pairs.items())
    if default is MISSING:
        if capture.fails(is_among(capture, number, list(pairs)), "a dict lacks a key"):
            return NotImplemented
        default = cases.pop()[1]
    for key, value in cases:
        default = capture.choose(number == key, lambda v=value: v, lambda rest=default: rest)
    return default


def picked(capture: Capture, items: Sequence[Any], index: Any) -> Any:
    """`items[index]` by branches, so that the others get no gradient. Or NotImplemented."""
    tensors = [leaf for leaf in leaves_of(items) if isinstance(leaf, torch.Tensor)]
    if not any(capture.tracer.type_of(tensor).requires_grad for tensor in tensors):
        return NotImplemented
    if any(capture.rolling):
        if len(items) > _MOST_BRANCHES or not depends_on_data(capture.tracer.value_of(index)):
            return NotImplemented
    if capture.fails(index >= -len(items)) or capture.fails(index < len(items)):
        raise IndexError("list index out of range")
    position = index % len(items)

    def between(start: int, stop: int) -> Any:
        if stop - start == 1:
            return items[start]
        middle = (start + stop) // 2
        halves = (functools.partial(between, *ends) for ends in ((start, middle), (middle, stop)))
        return capture.choose(position < middle, *halves)

    return between(0, len(items))
