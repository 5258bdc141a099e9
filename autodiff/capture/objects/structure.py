"""Takes Python objects apart into a form and children, and puts new ones together."""

import enum
import functools
import re
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autodiff.capture.numbers.proxies import as_numpy
from autodiff.capture.objects import places
from autodiff.ir import torch_private

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo}
)
"""Immutable types, whose instances are interchangeable when they are equal."""

FIXED = (
    *(type, types.ModuleType, types.CodeType, enum.Enum, re.Pattern, property, np.dtype, np.ufunc),
    *(staticmethod, classmethod, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
    *(types.GenericAlias, types.UnionType, functools._lru_cache_wrapper),
    *torch_private.OPERATOR_TYPES,
)
"""Types whose instances are never made afresh by a call, so that only their identity matters."""


class Form(NamedTuple):
    """All of an object but its children: first its items, then its attributes, then its slots."""

    cls: type
    items: tuple[Any, ...] | int = 0
    attributes: tuple[str, ...] = ()
    slots: tuple[str, ...] = ()
    extra: Any = None

    @property
    def is_mutable(self) -> bool:
        return self.cls is not torch.Tensor and not issubclass(self.cls, _IMMUTABLE)


class Record:
    """The base of capture's own immutable objects. Their `__dict__` holds their children."""


class Sealed:
    """The base of capture's own objects that are never taken apart."""

    def reachable(self) -> list[Any]:
        """The objects that using this one might change."""
        return []


class Held(Sealed):
    """The only element of a list whose items capture keeps in another form."""

    count: Any  # It takes the capture, as that of any run does.

    def released(self) -> Any:
        """A run of the items as they are now."""
        raise NotImplementedError


def is_atom(item: Any) -> bool:
    return type(item) in ATOMS or isinstance(item, np.generic)


def is_permanent(item: Any) -> bool:
    """Whether no call makes this object afresh, as it does a closure or a bound method."""
    if isinstance(item, types.BuiltinFunctionType):
        return item.__self__ is None or isinstance(item.__self__, (types.ModuleType, type))
    if isinstance(item, types.FunctionType):
        return "<" not in item.__code__.co_qualname
    return type(item) is object or isinstance(item, FIXED)


def is_same(left: Any, right: Any) -> bool:
    """Whether no program could tell the two apart, `is` aside."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if type(left) in (tuple, torch.Size):
        return len(left) == len(right) and all(map(is_same, left, right))
    if isinstance(left, torch.SymInt):
        return bool(left.size == right.size)  # type: ignore[attr-defined]
    return is_atom(left) and repr(left) == repr(right)


def take_apart(item: Any) -> tuple[Form, list[Any]] | None:
    """None for tensors, numbers, and objects whose state cannot be seen."""
    cls = type(item)
    if cls in (tuple, list):
        return Form(cls, len(item)), list(item)
    if cls in ATOMS or isinstance(item, (torch.Tensor, Sealed, *_NUMBERS, *FIXED)):
        return None
    if cls in _SPECIAL:
        extra, children = _SPECIAL[cls][0](item)
        return Form(cls, len(children), extra=extra), children
    base = places.base_of(item)
    if base is None and not all(map(places.is_python_class, cls.__mro__[:-1])):
        if cls is not types.SimpleNamespace:
            return None
    items: tuple[Any, ...] | int = 0
    children = []
    extra = item.maxlen if base is deque else None
    if isinstance(item, dict):
        pairs = places.contents(item)
        items, children = tuple(pairs), list(pairs.values())
        extra = item.default_factory if isinstance(item, defaultdict) else None
    elif base is not None:
        children = list(base.__iter__(item))
        items = len(children)
    attributes = places.instance_dict(item) or {}
    slots = places.contents(item) if base is None else {}
    form = Form(cls, items, tuple(attributes), tuple(slots), extra)
    factory = [extra] if callable(extra) and not is_permanent(extra) else []  # It may be a closure.
    return form, [*children, *attributes.values(), *slots.values(), *factory]


def assemble(form: Form, children: Sequence[Any]) -> Any:
    """No `__init__` runs: its effects are among the children already."""
    cls, keys = form.cls, form.items
    if cls in (tuple, list):
        return cls(children)
    if cls is torch.Tensor:
        tensor, *values = children
        vars(tensor).update(zip(form.attributes, values, strict=True))
        return tensor
    if issubclass(cls, np.generic):
        return as_numpy(cls, *children)
    if cls in _SPECIAL:
        return _SPECIAL[cls][1](form.extra, *children)
    count = keys if isinstance(keys, int) else len(keys)
    end = count + len(form.attributes) + len(form.slots)
    children, extra = children[:end], children[end] if len(children) > end else form.extra
    native: Any = next(owner for owner in cls.__mro__ if not _is_python_subclass(owner))
    if issubclass(cls, (tuple, frozenset)):
        item = native.__new__(cls, children[:count])
    else:
        item = native.__new__(cls)
        if native in (deque, defaultdict):
            native.__init__(item, *([()] if native is deque else []), extra)
        if not isinstance(keys, int):
            places.refill(item, dict(zip(keys, children, strict=False)))
        elif count:
            places.refill(item, children[:count])
    if form.attributes:
        pairs = zip(form.attributes, children[count:], strict=False)
        kept = (pair for pair in pairs if pair[1] is not places.MISSING or issubclass(cls, Record))
        object.__getattribute__(item, "__dict__").update(kept)
    for name, child in zip(form.slots, children[count + len(form.attributes) :], strict=True):
        places.put(item, name, child)
    return item


def _is_python_subclass(cls: type) -> bool:
    return places.is_python_class(cls) and "n_sequence_fields" not in cls.__dict__


def _function_parts(function: Any) -> tuple[Any, list[Any]]:
    labels = tuple(getattr(function, name) for name in _LABELS)
    extra = function.__code__, _ByIdentity(function.__globals__), labels
    parts = function.__closure__, function.__defaults__, function.__kwdefaults__
    return extra, [*parts, vars(function)]


def _make_function(extra: Any, closure: Any, defaults: Any, named: Any, attributes: Any) -> Any:
    code, scope, labels = extra
    function = types.FunctionType(code, scope.item, None, defaults, closure)
    function.__kwdefaults__, function.__dict__ = named, attributes
    for name, label in zip(_LABELS, labels, strict=True):
        setattr(function, name, label)
    return function


def _make_partial(_: None, function: Any, args: Any, keywords: Any, attributes: Any) -> Any:
    call = functools.partial(function, *args, **keywords)
    vars(call).update(attributes)
    return call


def _make_cell(_: None, value: Any) -> types.CellType:
    return types.CellType() if value is places.MISSING else types.CellType(value)


class _ByIdentity:
    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.item is self.item


_LABELS = ("__name__", "__qualname__", "__module__", "__doc__")
_IMMUTABLE = (tuple, frozenset, slice, types.MethodType, Record, np.generic)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SPECIAL: dict[type, tuple[Any, Any]] = {
    slice: (lambda s: (None, [s.start, s.stop, s.step]), lambda _, *parts: slice(*parts)),
    types.CellType: (lambda cell: (None, [places.get(cell, None)]), _make_cell),
    types.FunctionType: (_function_parts, _make_function),
    types.MethodType: (
        lambda method: (None, [method.__func__, method.__self__]),
        lambda _, function, owner: types.MethodType(function, owner),
    ),
    functools.partial: (
        lambda call: (None, [call.func, call.args, call.keywords, vars(call)]),
        _make_partial,
    ),
    weakref.ref: (
        lambda link: (None, [link()]),
        lambda _, target: None if target is None else weakref.ref(target),
    ),
}
