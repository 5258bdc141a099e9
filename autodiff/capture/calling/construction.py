"""Making an instance of a class, step by step as `type.__call__` does."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.blame import NeedsPython
from autodiff.capture.calling import natives, opaque
from autodiff.capture.calling.models import models
from autodiff.capture.faults import acts_for_user
from autodiff.capture.objects import attributes, formatting, places
from autodiff.capture.objects.structure import Record, Sealed, is_atom
from autodiff.capture.origins import is_framework

if TYPE_CHECKING:
    from autodiff.capture.session import Capture


@models(type.__call__)
@acts_for_user
def instantiate(capture: Capture, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if (replacement := capture.tracer.replacement(cls)) is not None:
        return natives.call_torch(capture, replacement, args, kwargs)
    if issubclass(cls, BaseException):
        return _make_exception(capture, cls, args, kwargs)
    if issubclass(cls, (Record, Sealed)) or cls.__module__ in natives.TRACED_MODULES:
        return cls(*args, **kwargs)
    if not places.is_python_class(cls) and cls not in natives.MUTABLE_CONTAINERS:
        return natives.call_native(capture, cls, args, kwargs)
    if isinstance(places.class_attribute(cls, "__del__"), types.FunctionType):
        raise NeedsPython(f"a `{cls.__name__}` runs code when it is freed")
    new: Any = cls.__new__
    if isinstance(new, types.FunctionType):
        new = capture.attribute(cls, "__new__")
        if hasattr(cls, "_fields") and _has_no_file(new):
            item = _with_guards(capture, new)(cls, *args, **kwargs)
        else:
            item = capture.call(new, cls, *args, **kwargs)
    elif hasattr(cls, "_fields") or not issubclass(cls, (tuple, frozenset, torch.Tensor)):
        item = new(cls) if new is object.__new__ else new(cls, *args, **kwargs)
    else:
        item = natives.call_native(capture, new, (cls, *args), kwargs)
    if not isinstance(item, cls) or isinstance(item, torch.Tensor):
        return item
    initialize = attributes.class_member(capture, type(item).__mro__, "__init__")
    if _is_generated(cls, initialize):
        _initialize_record(capture, item, initialize, args, kwargs)
    elif initialize is not object.__init__:
        capture.call(initialize, item, *args, **kwargs)
    elif new is object.__new__ and (args or kwargs):
        raise TypeError(f"{cls.__name__}() takes no arguments")
    return item


def _make_exception(capture: Capture, cls: type, args: Any, kwargs: Any) -> Any:
    """Its class's own code runs unseen, so that the message stays as it is given."""
    reach, initialize = opaque.Reach(capture), places.class_attribute(cls, "__init__")
    if isinstance(initialize, types.FunctionType) and not is_framework(initialize.__module__):
        if not formatting.words_an_untaken_error(capture):
            reach.visit((cls, args, kwargs))
    error = cls(*args, **kwargs)
    reach.record_writes()
    return error


def _is_generated(cls: type, initialize: Any) -> bool:
    is_record = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__attrs_attrs__")
    return is_record and _has_no_file(initialize)


def _has_no_file(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(("<string", "<attrs"))


def _with_guards(capture: Capture, function: Any, factories: Any = ()) -> Any:
    """A copy of a generated function whose defaults are guarded, and factories captured."""

    def captured(item: Any) -> Any:
        if not any(item is factory for factory in factories):
            return item
        if capture.external.owns(function):
            capture.external.track(item, capture.guards.constant(item), "a default factory")
        return capture.callback(item)

    defaults, named = function.__defaults__, function.__kwdefaults__
    if not all(map(is_atom, (*(defaults or ()), *(named or {}).values()))):
        defaults = capture.attribute(function, "__defaults__")
        named = named and capture.items(capture.attribute(function, "__kwdefaults__"))
    cells = [types.CellType(captured(cell.cell_contents)) for cell in function.__closure__ or ()]
    scope = function.__globals__
    if factories:
        scope = scope | {n: captured(scope[n]) for n in function.__code__.co_names if n in scope}
    copy = types.FunctionType(function.__code__, scope, None, defaults, tuple(cells))
    copy.__kwdefaults__ = named
    return copy


def _initialize_record(
    capture: Capture, item: Any, initialize: Any, args: Any, kwargs: Any
) -> None:
    """Run a dataclass's generated `__init__`, which has no source, on a stand-in for `item`."""

    def flush(stand_in: Any) -> None:
        for name in list(vars(stand_in)):  # What a frozen class set, past `__setattr__`.
            attributes.default_store(capture, item, name, vars(stand_in).pop(name))

    class StandIn:
        def __setattr__(self, name: str, value: Any) -> None:
            attributes.set_attribute(capture, item, name, value)

        def __getattr__(self, name: str) -> Any:
            flush(self)
            return capture.callback(capture.attribute(item, name))

    factories = [f.default_factory for f in getattr(item, "__dataclass_fields__", {}).values()]
    for field in getattr(item, "__attrs_attrs__", ()):
        if not getattr(field.default, "takes_self", True):
            factories.append(field.default.factory)
        factories.append(field.converter)
    guarded = _with_guards(capture, initialize, list(filter(callable, factories)))
    guarded(stand_in := StandIn(), *args, **kwargs)
    flush(stand_in)
