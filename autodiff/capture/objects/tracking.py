"""Objects older than the call, and the guards on what each of them is.

Each such *external* object has a `Source`, the guard code that finds it again from the arguments
or from a constant.
"""

from __future__ import annotations

import array
import datetime
import decimal
import itertools
import math
import operator
import re
import types
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from autodiff.capture.guards import GuardCode
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects import places
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.structure import Sealed, assemble, is_atom, is_permanent, take_apart
from autodiff.capture.origins import is_framework
from autodiff.capture.tensors.host import Source, Unsupported

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer

# Native types whose state capture cannot take apart, but which `repr` shows in full.
_SHOWN_WHOLE: Any = (
    *(int, float, complex, str, bytes, decimal.Decimal, array.array),
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
)
DICT_VIEWS: Any = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))


class Tracker(Sealed):
    def __init__(self, guards: GuardCode, tracer: Tracer) -> None:
        self.guards, self.tracer = guards, tracer
        self.seen: dict[str, Any] = {}  # What capture got for each guard expression.
        self.arrays: list[tuple[np.ndarray, np.ndarray]] = []  # Each with a copy of it as it was.
        self._sources: dict[int, tuple[Any, Source]] = {}
        self._hashed: dict[int, Source] = {}
        # By its identity: a tuple as capture holds it, the real one, and each place that has that.
        self._tuples: dict[int, tuple[Any, Any, list[str]]] = {}

    def source_of(self, item: Any) -> Source | None:
        found = self._sources.get(id(item))
        return None if found is None else found[1]

    def owns(self, item: Any) -> bool:
        return id(item) in self._sources

    def register(self, item: Any, code: str, path: str) -> Source:
        known = self.source_of(item)
        if known is None:
            known = Source(code, path)
            self._sources[id(item)] = item, known
        elif known.code != code:
            reason = f"`{path}` and `{known.path}` are no longer one object"
            self.guards.require(f"{code} is {known.code}", reason)
        return known

    def fix(self, item: Any, path: str) -> Source:
        """Make `item` external, as a constant of the guard code."""
        return self.source_of(item) or self.register(item, self.guards.constant(item), path)

    def track(self, value: Any, code: str, path: str, dynamic: bool = False) -> Any:
        """Guard the value that `code` yields. With `dynamic`, a float stays a variable."""
        if code not in self.seen:
            self.seen[code] = self._track(value, code, path, dynamic)
        return self.seen[code]

    def _track(self, value: Any, code: str, path: str, dynamic: bool) -> Any:
        guards, cls = self.guards, type(value)
        changed = f"`{path}` changed"
        if value is None or value is MISSING or cls is bool or _is_fixed(value):
            guards.require(f"{code} is {guards.constant(value)}", changed)
            if _is_fixed(value):
                self.fix(value, getattr(value, "__name__", path))
            return value
        variable = guards.bind(code, path)
        if cls in (int, float, complex, np.float64):
            dynamic = dynamic and cls is float and math.isfinite(value)
            return self.tracer.external_number(Source(variable, path), value, dynamic)
        if isinstance(value, torch.Tensor) or self.owns(value):
            self.register(value, variable, path)
            return value
        guards.require(f"type({variable}) is {guards.constant(cls)}", f"`{path}` changed its type")
        if is_atom(value):
            exact = isinstance(value, (np.generic, range))
            left, right = (f"repr({variable})", repr(value)) if exact else (variable, value)
            guards.require(f"{left} == {guards.constant(right)}", changed)
        elif cls is slice or (isinstance(value, tuple) and not cls.__dictoffset__):
            return self._track_immutable(value, variable, path, dynamic)
        else:
            self._track_object(value, variable, path)
        return value

    def _track_immutable(self, value: Any, variable: str, path: str, dynamic: bool) -> Any:
        form, children = take_apart(value)  # type: ignore[misc]
        if isinstance(value, slice):
            steps = [".start", ".stop", ".step"]
        else:
            steps = [f"[{at}]" for at in range(len(children))]
            self.guards.require(f"len({variable}) == {len(steps)}", f"`{path}` changed its length")
        seen = [
            self.track(child, variable + step, path + step, dynamic)
            for child, step in zip(children, steps, strict=True)
        ]
        same = all(new is old for new, old in zip(seen, children, strict=True))
        held = value if same else assemble(form, seen)
        self._tuples.setdefault(id(held), (held, value, []))[2].append(variable)
        return held

    def are_one_tuple(self, left: Any, right: Any) -> bool | None:
        """`is`, with guards, if both are tuples older than the call. Those have no `Source`."""
        if id(left) not in self._tuples or id(right) not in self._tuples:
            return None
        (_, first, codes), (_, second, others) = self._tuples[id(left)], self._tuples[id(right)]
        for code, other in itertools.product(codes, others):
            test = f"{code} {'is' if first is second else 'is not'} {other}"
            self.guards.require(test, "whether two tuples are one object changed")
        return first is second

    def _track_object(self, value: Any, variable: str, path: str) -> None:
        guards, changed = self.guards, f"`{path}` changed"
        self.register(value, variable, path)
        if isinstance(value, types.FunctionType):
            code, scope = guards.constant(value.__code__), guards.constant(value.__globals__)
            guards.require(
                f"{variable}.__code__ is {code} and {variable}.__globals__ is {scope}", changed
            )
        elif isinstance(value, (types.BuiltinFunctionType, types.MethodWrapperType)):
            guards.require(f"{variable}.__name__ == {value.__name__!r}", changed)
            self.track(value.__self__, f"{variable}.__self__", path)
        elif isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                raise Unsupported(f"`{path}` is a NumPy array of objects")
            self.arrays.append((value, value.copy()))
            state = (
                f"({variable}.shape, {variable}.strides, {variable}.dtype, {variable}.tobytes())"
            )
            expected = guards.constant((value.shape, value.strides, value.dtype, value.tobytes()))
            guards.require(f"{state} == {expected}", changed)
        elif isinstance(value, _SHOWN_WHOLE):
            shown = guards.constant(_whole_value(value))
            guards.require(f"{guards.constant(_whole_value)}({variable}) == {shown}", changed)
        elif isinstance(value, re.Match):
            guards.require(f"{variable} is {guards.constant(value)}", changed)
        elif isinstance(value, DICT_VIEWS):
            self._track_view(value, variable, path)
        elif isinstance(value, (bytearray, memoryview, torch.autograd.function.FunctionCtx)):
            raise Unsupported(f"`{path}` is a {type(value).__name__}")
        elif isinstance(value, frozenset):
            keys = guards.constant(list(frozenset.__iter__(value)))
            guards.require(f"{guards.constant(same_keys)}({variable}, {keys})", changed)
        elif isinstance(value, deque):
            guards.require(f"{variable}.maxlen == {value.maxlen}", changed)

    def _track_view(self, view: Any, variable: str, path: str) -> None:
        """Only native code reads such a view, so all that it shows is guarded as it is."""
        is_mapping = isinstance(view, types.MappingProxyType)
        contents = tuple(view.items() if is_mapping else view)
        pending = [self.track(contents, f"tuple({variable}{'.items()' * is_mapping})", path)]
        for item in pending:
            if isinstance(item, Number):
                item.specialize()
            elif type(item) is tuple:
                pending += item

    def guard_type(self, tensor: torch.Tensor) -> None:
        """The tracer lets a parameter stand for a plain tensor, and guards no unused tensor."""
        if source := self.source_of(tensor):
            test = f"type({source.code}) is {self.guards.constant(type(tensor))}"
            self.guards.require(test, f"`{source.path}` changed its type")

    def guard_unused_tensors(self) -> None:
        """Even `mask is None` rests on `mask` being a tensor."""
        for item, _ in self._sources.values():
            if isinstance(item, torch.Tensor) and id(item) not in self.tracer.inputs.storages:
                self.guard_type(item)

    def attributes_of(self, item: Any) -> dict[str, Any] | None:
        """The object's `__dict__`, which is external if the object is."""
        attributes = places.instance_dict(item)
        source = self.source_of(item)
        if attributes is not None and source is not None and not self.owns(attributes):
            code = self.guards.bind(f"{source.code}.__dict__", source.path)
            self.register(attributes, code, source.path + ".")
        return attributes

    def key_code(self, key: Any) -> str | None:
        """Guard code for a key, or None if the key was made during capture."""
        if source := self.source_of(key):
            return source.code
        if type(key) is tuple:
            parts = [self.key_code(part) for part in key]
            return None if None in parts else f"({''.join(f'{part}, ' for part in parts)})"
        if type(key) is weakref.ref and (source := self.source_of(key())):
            return f"{self.guards.constant(weakref.ref)}({source.code})"
        is_constant = is_atom(key) or _is_fixed(key) or type(key) is torch.Size
        return self.guards.constant(key) if is_constant else None

    def hashed(self, item: Any) -> None:
        """Note that it mattered which other objects `item` is."""
        if (source := self.source_of(item)) and not _is_fixed(item):
            self._hashed[id(item)] = source

    def guard_aliasing(self, changed: list[Any]) -> None:
        """Objects that were distinct must stay so, where a write or a hash could tell."""
        kinds = {type(holder) for holder in changed}
        holders = [source for item, source in self._sources.values() if type(item) in kinds]
        for group in (holders, list(self._hashed.values())):
            if len(group) > 1 and not all(source.code in self.guards.names for source in group):
                identities = ", ".join(f"id({source.code})" for source in group)
                reason = "two objects that were distinct are now one"
                self.guards.require(f"len({{{identities}}}) == {len(group)}", reason)


def _is_fixed(value: Any) -> bool:
    """Whether the value is guarded by its identity alone."""
    is_frameworks = isinstance(value, types.FunctionType) and is_framework(value.__module__)
    return is_frameworks or is_permanent(value)


def same_keys(keys: Any, expected: Any) -> bool:
    """Equal keys may still differ in their types, or come in another order."""
    found = list(keys)
    return len(found) == len(expected) and all(map(_same_key, found, expected))


def _same_key(key: Any, other: Any) -> bool:
    if key is other or type(key) is not type(other) or isinstance(key, torch.Tensor):
        return key is other
    return same_keys(key, other) if isinstance(key, tuple) else key == other


def _whole_value(value: Any) -> str:
    """By the built-in type's `repr`, which a subclass cannot override."""
    return next(cls for cls in _SHOWN_WHOLE if isinstance(value, cls)).__repr__(value)
