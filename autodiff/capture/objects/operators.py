"""Operators, truth, length and subscripts, dispatched as Python would dispatch them."""

from __future__ import annotations

import functools
import operator
import types
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from autodiff.capture.calling import opaque
from autodiff.capture.control.unions import splits, splits_owner
from autodiff.capture.faults import acts_for_user
from autodiff.capture.numbers.proxies import Number, as_numpy, as_plain
from autodiff.capture.numbers.tables import Recipe
from autodiff.capture.objects import (
    containers,
    formatting,
    iteration,
    lookups,
    places,
    ranges,
    text,
)
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.ranges import Range
from autodiff.capture.objects.steps import is_number_array
from autodiff.capture.objects.structure import ATOMS, is_same
from autodiff.capture.objects.text import Text
from autodiff.capture.origins import is_framework

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

ARITHMETIC = {
    **dict(Add="add", Sub="sub", Mult="mul", Div="truediv", FloorDiv="floordiv", Mod="mod"),
    **dict(Pow="pow", MatMult="matmul", LShift="lshift", RShift="rshift"),
    **dict(BitAnd="and", BitOr="or", BitXor="xor"),
}
COMPARISONS = dict(Eq="eq", NotEq="ne", Lt="lt", LtE="le", Gt="gt", GtE="ge")
_MIRRORED = dict(eq="eq", ne="ne", lt="gt", le="ge", gt="lt", ge="le")
_UNARY = dict(USub="neg", UAdd="pos", Invert="invert")
_SEQUENCE_OPERATORS = {"add", "mul"}


def _is_simple(item: Any) -> bool:
    return type(item) in ATOMS or isinstance(item, (torch.Tensor, Number))


def _overrides(item: Any, method: str) -> bool:
    member = places.class_attribute(type(item), method)
    return isinstance(member, types.FunctionType) and not _is_simple(item)


@splits
@acts_for_user
def binary(capture: Capture, kind: str, left: Any, right: Any) -> Any:
    if kind in ("Is", "IsNot"):
        same = identical(capture, left, right)
        return same if kind == "Is" else capture.negate(same)
    if kind in ("In", "NotIn"):
        found = contains(capture, right, left)
        return found if kind == "In" else capture.negate(found)
    name = ARITHMETIC.get(kind) or COMPARISONS[kind]
    function = getattr(operator, f"__{name}__")
    if name in ("eq", "ne") and any(side is None or type(side) is str for side in (left, right)):
        if any(isinstance(side, (torch.Tensor, Number)) for side in (left, right)):
            return name == "ne"
    if any(isinstance(side, torch.Tensor) for side in (left, right)):
        left, right = _beside_tensor(capture, left), _beside_tensor(capture, right)
    if kind in COMPARISONS and all(isinstance(side, torch.Tensor) for side in (left, right)):
        return _compare_tensors(capture, name, left, right)
    if _is_simple(left) and _is_simple(right) and not (name == "mod" and isinstance(left, str)):
        return function(left, right)
    if any(isinstance(side, (np.number, np.bool_)) for side in (left, right)):
        if any(isinstance(side, Number) for side in (left, right)):
            return capture.apply(function, left, right)
    if name == "add" and isinstance(left, (str, Text)) and isinstance(right, (str, Text)):
        return text.join(left, right)
    if name == "mod" and isinstance(left, str):
        return formatting.formatted(capture, operator.mod, left, right)
    if name in ("eq", "ne") and _is_shape(capture, left) and _is_shape(capture, right):
        if len(left) == len(right) and any(map(lookups.is_run_time, (*left, *right))):
            same = functools.reduce(operator.and_, map(operator.eq, left, right))
            return same if name == "eq" else capture.negate(same)
    left, right = capture.concrete(left), capture.concrete(right)
    attempts = [
        (left, f"__{name}__", right),
        (right, f"__{_MIRRORED.get(name, 'r' + name)}__", left),
    ]
    if any(_overrides(owner, method) for owner, method, _ in attempts):
        return _dispatch(capture, name, attempts)
    if name == "ne" and any(_overrides(side, "__eq__") for side in (left, right)):
        return capture.negate(binary(capture, "Eq", left, right))
    if name in _SEQUENCE_OPERATORS:
        for owner, method, other in attempts[: 2 if name == "mul" else 1]:
            if type(owner) in (list, tuple) and not isinstance(other, (torch.Size, torch.Tensor)):
                result = containers.call_method(capture, method, owner, other)
                if result is not NotImplemented:
                    return result
    if name in ("eq", "ne"):
        identical(capture, left, right)
        if not any(places.base_of(side) for side in (left, right)):
            return function(left, right)
    if any(isinstance(side, torch.Tensor) for side in (left, right)):
        return function(capture.expose(left), capture.expose(right))
    return opaque.call_pure(capture, function, (left, right), {}, _has_array(left, right))


def _compare_tensors(capture: Capture, name: str, left: Any, right: Any) -> Any:
    """Python asks a subclass first, and the strides follow it. Being a proxy must not count."""
    first, second = capture.visible_type(left), capture.visible_type(right)
    if second is not first and issubclass(second, first):
        name, left, right = _MIRRORED[name], right, left
    return getattr(left, f"__{name}__")(right)


def _is_shape(capture: Capture, item: Any) -> bool:
    if type(item) not in (tuple, torch.Size) or capture.external.owns(item):
        return False
    return all(isinstance(size, (int, torch.SymInt)) for size in item)


def _beside_tensor(capture: Capture, item: Any) -> Any:
    """Torch takes NumPy's bool for a float."""
    is_bool = (item.python_type if isinstance(item, Number) else type(item)) is np.bool_
    return capture.apply(float, item) if is_bool else item


def _has_array(*operands: Any) -> bool:
    return any(hasattr(type(operand), "__array_ufunc__") for operand in operands)


def _dispatch(capture: Capture, name: str, attempts: list[tuple[Any, str, Any]]) -> Any:
    (left, _, right), reflected = attempts
    if (
        type(right) is not type(left)
        and isinstance(right, type(left))
        and _overrides(*reflected[:2])
    ):
        attempts = attempts[::-1]
    for owner, method, other in attempts:
        if places.class_attribute(type(owner), method) is MISSING:
            continue
        if _overrides(owner, method):
            result = capture.call_method(owner, method, other)
        elif _is_simple(owner) and not _is_simple(other):
            continue
        else:
            result = getattr(capture.expose(owner), method)(capture.expose(other))
        if result is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return identical(capture, left, right) == (name == "eq")
    raise TypeError(f"`{name}` is not supported for {type(left)} and {type(right)}")


@splits
def in_place(capture: Capture, kind: str, left: Any, right: Any) -> Any:
    method = f"__i{ARITHMETIC[kind]}__"
    if isinstance(left, torch.Tensor) and not _overrides(right, f"__r{ARITHMETIC[kind]}__"):
        return getattr(operator, method)(left, capture.expose(_beside_tensor(capture, right)))
    if not _is_simple(left) and places.class_attribute(type(left), method) is not MISSING:
        result = capture.call_method(left, method, right)
        if result is not NotImplemented:
            return result
    return binary(capture, kind, left, right)


@splits
@acts_for_user
def unary(capture: Capture, kind: str, operand: Any) -> Any:
    if kind == "Not":
        return capture.negate(truth(capture, operand))
    method = f"__{_UNARY[kind]}__"
    if _overrides(operand, method):
        return capture.call_method(operand, method)
    return getattr(operator, method)(operand)


def identical(capture: Capture, left: Any, right: Any) -> Any:
    for number, other in ((left, right), (right, left)):
        if isinstance(number, Number) and number is not other:
            return capture.visible_type(other) is number.python_type and number == other
    if (known := capture.external.are_one_tuple(left, right)) is not None:
        return known
    if left is not right and type(left) is type(right) and not is_same(left, right):
        first, second = capture.external.source_of(left), capture.external.source_of(right)
        names = capture.external.guards.names
        if first and second and not (first.code in names and second.code in names):
            reason = f"`{first.path}` and `{second.path}` are now one object"
            capture.external.guards.require(f"{first.code} is not {second.code}", reason)
    if capture.in_user_code():  # Torch asks only to take a shortcut, as attention does.
        capture.aliases.check_distinct(left, right)
    return left is right


def contains(capture: Capture, container: Any, item: Any) -> Any:
    container = capture.concrete(container)
    if isinstance(container, torch.Tensor):
        return truth(capture, (container == item).any())
    if type(container) is range and lookups.is_run_time(item) and isinstance(item, torch.SymInt):
        place, rest = divmod(as_plain(item) - container.start, container.step)
        return (rest == 0) & (place >= 0) & (place < len(container))
    if isinstance(container, (str, range, torch.Size, types.MappingProxyType)):
        return capture.key(item) in container
    if hasattr(type(container), "__contains__"):
        if isinstance(container, (list, tuple)):
            for other in (item, *capture.items(container)):
                capture.external.hashed(other)
        return truth(capture, capture.call_method(container, "__contains__", item))
    return any(
        identical(capture, other, item) or binary(capture, "Eq", other, item)
        for other in iteration.iterate(capture, container)
    )


@splits
def truth(capture: Capture, item: Any) -> Any:
    """A bool, or a symbolic one if it is only known at run time."""
    if type(item) in ATOMS:
        return bool(item)
    if isinstance(item, (torch.Tensor, Number)):
        known = capture.tracer.truth(item)
        known = known if isinstance(known, bool) else capture.recall(known)
        if isinstance(known, bool):
            return known
        return as_plain(item) if isinstance(item, torch.SymBool) else capture.tracer.wrap(known)
    if _overrides(item, "__bool__"):
        return truth(capture, capture.call_method(item, "__bool__"))
    if isinstance(item, (Range, Text)) or places.base_of(item) or _overrides(item, "__len__"):
        return length(capture, item) > 0
    return bool(item)


@splits
@acts_for_user
def length(capture: Capture, item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return capture.tracer.length(item)
    if isinstance(item, Range):
        return ranges.range_length(capture, item)
    if isinstance(item, torch.Size) or not (places.base_of(item) or _overrides(item, "__len__")):
        return len(capture.concrete(item))
    return capture.call_method(item, "__len__")


@splits
@acts_for_user
def get_item(capture: Capture, owner: Any, key: Any) -> Any:
    if isinstance(owner, torch.Tensor):
        return owner[capture.expose(key)]
    opaque.guard_for(capture, key, "__index__")
    if isinstance(owner, Range) or (isinstance(owner, range) and isinstance(key, Number)):
        return ranges.range_item(capture, owner, key)
    if isinstance(key, Number) and not key.is_backed and is_number_array(owner):
        return _array_item(capture, owner, ranges.as_index(capture, key))
    if type(owner) in (list, tuple, dict):
        return containers.call_method(capture, "__getitem__", owner, key)
    if isinstance(owner, type):  # A registry may be a class.
        if _is_users(places.class_attribute(type(owner), "__getitem__")):
            return capture.call_method(owner, "__getitem__", key)
        if not _overrides(owner, "__getitem__"):
            if _is_users(getattr(getattr(owner, "__class_getitem__", None), "__func__", None)):
                return capture.call(capture.attribute(owner, "__class_getitem__"), key)
    if isinstance(owner, (torch.Size, str, range, type, Text)) or not hasattr(owner, "__getitem__"):
        return capture.concrete(owner)[key]
    if isinstance(key, Number) and _overrides(owner, "__getitem__"):
        if isinstance(owner, torch.nn.Module):
            key = key.specialize()
    return capture.call_method(owner, "__getitem__", key)


def _is_users(method: Any) -> bool:
    return isinstance(method, types.FunctionType) and not is_framework(method.__module__)


def _array_item(capture: Capture, array: np.ndarray, index: Any) -> Any:
    plain = torch.tensor(array.astype(np.int64) if array.dtype.kind == "u" else array, device="cpu")
    number = plain[index].item()
    recipe = Recipe(operator.getitem, (array.copy(), index))
    capture.tracer.numbers.tables.recipes[capture.tracer.value_of(number)] = recipe
    return as_numpy(array.dtype.type, number)


@splits_owner
@acts_for_user
def set_item(capture: Capture, owner: Any, key: Any, value: Any) -> None:
    """Setting `MISSING` deletes."""
    opaque.guard_for(capture, key, "__index__")
    if value is MISSING:
        capture.call_method(owner, "__delitem__", key)
    elif isinstance(owner, torch.Tensor):
        owner[capture.expose(key)] = capture.expose(value)
    else:
        capture.call_method(owner, "__setitem__", key, value)
