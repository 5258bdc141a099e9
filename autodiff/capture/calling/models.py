"""Stand-ins for the built-in functions that would see through proxies, or read without guards.

Each takes the capture first. One that returns `NotImplemented` leaves the call to the usual path.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import string
import sys
import types
import typing
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from autodiff.capture.calling import natives, opaque, polyfills
from autodiff.capture.faults import acts_for_user
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects import (
    adapters,
    attributes,
    iteration,
    operators,
    pieces,
    places,
    ranges,
)
from autodiff.capture.objects.formatting import format_value, formatted
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.structure import assemble, is_atom
from autodiff.capture.origins import is_framework
from autodiff.capture.tensors.host import Unsupported

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

Model = Callable[..., Any]

MODELS: dict[int, Model] = {}
"""By the identity of what each stands for."""


def models(*callees: Any) -> Callable[[Model], Model]:
    def register(model: Model) -> Model:
        MODELS.update(dict.fromkeys(map(id, callees), model))
        return model

    return register


def _direct(callee: Any) -> Model:
    return lambda capture, /, *args, **kwargs: callee(*args, **kwargs)


_callee: Any
for _callee in (
    *(super, slice, issubclass, object, functools.partial, types.SimpleNamespace, types.MethodType),
    *(staticmethod, classmethod, property, object.__new__, object.__init__, dict.__new__),
    *(functools.wraps, functools.update_wrapper, weakref.ref),
    *(typing.cast, types.FunctionType.__get__),
):
    models(_callee)(_direct(_callee))

for _callee, _model in (
    (len, operators.length),
    (range, ranges.make_range),
    (zip, adapters.zip_),
    (enumerate, adapters.enumerate_),
    (reversed, adapters.reversed_),
    (list, iteration.to_list),
    (operator.getitem, operators.get_item),
    (operator.setitem, operators.set_item),
    (operator.contains, operators.contains),
    (object.__getattribute__, attributes.default_lookup),
    (type.__getattribute__, attributes.default_lookup),
    (object.__setattr__, attributes.default_store),
    (object.__delattr__, attributes.default_store),
    (nn.Module.__getattr__, attributes.module_lookup),
    (nn.Module.__setattr__, attributes.module_store),
    (warnings.warn, natives.warn),
    (torch.unbind, pieces.unbind),
    (torch.Tensor.unbind, pieces.unbind),
    (torch.chunk, pieces.chunk),
    (torch.Tensor.chunk, pieces.chunk),
):
    models(_callee)(_model)


def _operator(kind: str) -> Model:
    return lambda capture, left, right: operators.binary(capture, kind, left, right)


for _kind, _name in {**operators.ARITHMETIC, **operators.COMPARISONS}.items():
    models(getattr(operator, f"__{_name}__"))(_operator(_kind))
models(operator.is_)(_operator("Is"))
models(operator.is_not)(_operator("IsNot"))


@models(functools._lru_cache_wrapper)
def _new_cache(capture: Capture, function: Any, size: Any, typed: Any, _: Any) -> Any:
    return capture.call(polyfills.cached, function, size, typed)


@models(torch.autograd.profiler.record_function)
def _profiler_label(capture: Capture, *args: Any, **kwargs: Any) -> Any:
    """An optimiser's labels name work that is fused away."""
    return capture.call(contextlib.nullcontext) if capture.in_optimiser() else NotImplemented


# Types and attributes.


@models(isinstance)
@acts_for_user
def _isinstance(capture: Capture, item: Any, classes: Any) -> bool:
    if classes is torch.Tensor:  # So a parameter and a plain tensor can share their code.
        return isinstance(item, classes)
    visible = capture.visible_type(item)
    if visible is not type(item) and not isinstance(item, torch.Tensor):
        return issubclass(visible, classes)
    answer, external = isinstance(item, classes), capture.external
    if _asks_the_object(classes) and (source := external.source_of(item)):
        if id(places.instance_dict(item)) not in external.written:
            code = f"isinstance({source.code}, {external.guards.constant(classes)})"
            external.track(answer, code, f"isinstance({source.path}, ...)")
    return answer


def _asks_the_object(classes: Any) -> bool:
    """As a protocol does, or a class that others may yet be registered with."""
    if type(classes) is tuple:
        return any(map(_asks_the_object, classes))
    test = places.class_attribute(type(classes), "__instancecheck__")
    return isinstance(test, types.FunctionType) and not is_framework(classes.__module__)


@models(type)
def _type(capture: Capture, *args: Any) -> Any:
    if len(args) != 1:
        raise Unsupported("a class is defined inside the function")
    return capture.visible_type(args[0])


@models(callable)
def _callable(capture: Capture, item: Any) -> bool:
    return callable(item)


@models(hash)
def _hash(capture: Capture, item: Any) -> int:
    return _of_identity(capture, hash, capture.key(item))


@models(id)
def _id(capture: Capture, item: Any) -> int:
    capture.external.hashed(item)
    return _of_identity(capture, id, item)


def _of_identity(capture: Capture, function: Callable[[Any], int], item: Any) -> Any:
    """Libraries only tell objects apart by such a number, but the user's code may keep it."""
    source, name = capture.external.source_of(item), function.__name__
    if source is None or not capture.in_user_code():
        return function(item)
    return capture.external.track(
        function(item), f"{name}({source.code})", f"{name}({source.path})"
    )


@models(getattr)
def _getattr(capture: Capture, item: Any, name: Any, default: Any = MISSING) -> Any:
    return _look_up(capture, item, capture.concrete(name), lambda found: found, default)


@models(hasattr)
def _hasattr(capture: Capture, item: Any, name: Any) -> Any:
    return _look_up(capture, item, capture.concrete(name), lambda _: True, False)


def _look_up(capture: Capture, item: Any, name: str, answer: Any, default: Any) -> Any:
    def attempt() -> Any:
        try:
            return answer(capture.attribute(item, name))
        except AttributeError:
            if default is MISSING:
                raise
            return default

    return attributes.set_or_not_attribute(capture, item, name, attempt)


@models(setattr)
def _setattr(capture: Capture, item: Any, name: Any, value: Any) -> None:
    attributes.set_attribute(capture, item, capture.concrete(name), value)


@models(delattr)
def _delattr(capture: Capture, item: Any, name: Any) -> None:
    _setattr(capture, item, name, MISSING)


@models(vars)
def _vars(capture: Capture, item: Any) -> Any:
    return capture.attribute(item, "__dict__")


@models(copy.copy)
def _copy(capture: Capture, item: Any) -> Any:
    if is_atom(item) or isinstance(item, Number):
        return item
    customized = any(
        isinstance(places.class_attribute(type(item), name), types.FunctionType)
        for name in ("__copy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    )
    parts = None if customized else capture.take_apart(item)
    return NotImplemented if parts is None else assemble(*parts)


# Numbers and text.


def _conversion(function: Any, method: str) -> Model:
    def convert(capture: Capture, *args: Any, **kwargs: Any) -> Any:
        if args and places.is_python_class(type(args[0])):
            if not isinstance(args[0], (torch.Tensor, Number)):
                if isinstance(places.class_attribute(type(args[0]), method), types.FunctionType):
                    return capture.call_method(args[0], method, *args[1:], *kwargs.values())
            opaque.guard_for(capture, args[0], "__index__", "__float__", "__trunc__")
        return capture.apply(function, *map(capture.concrete, args), **kwargs)

    return convert


for _callee in (int, float, complex, abs, round):
    models(_callee)(_conversion(_callee, f"__{_callee.__name__}__"))
models(operator.index)(lambda capture, n: n if isinstance(n, torch.SymInt) else NotImplemented)


@models(bool, operator.truth)
def _bool(capture: Capture, item: Any = False) -> Any:
    return operators.truth(capture, item)


@models(str)
def _str(capture: Capture, *args: Any, **kwargs: Any) -> Any:
    return format_value(capture, args[0], ord("s"), "") if len(args) == 1 else NotImplemented


@models(repr)
def _repr(capture: Capture, item: Any) -> Any:
    return format_value(capture, item, ord("r"), "")


@models(format)
def _format(capture: Capture, item: Any, spec: str = "") -> Any:
    return format_value(capture, item, -1, spec)


@models(str.format)
def _format_fields(capture: Capture, template: str, /, *args: Any, **kwargs: Any) -> Any:
    if any(field and "." in field for _, field, _, _ in string.Formatter().parse(template)):
        opaque.Reach(capture).visit((args, kwargs))  # A field reads attributes.
    return formatted(capture, str.format, template, *args, **kwargs)


@models(dir)
def _dir(capture: Capture, *args: Any) -> Any:
    """As native code it gets guards on the object's own names, but not on those of classes."""
    for item in args:
        for cls in (item if isinstance(item, type) else type(item)).__mro__:
            if attributes.is_users_class(capture, cls):
                capture.external.guard_names(cls)
    return NotImplemented


@models(print)
def _print(capture: Capture, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("file") is None and id(vars(sys)) in capture.external.written:
        kwargs["file"] = capture.attribute(sys, "stdout")  # It may be redirected just for now.
    capture.replay(print, args, kwargs)
