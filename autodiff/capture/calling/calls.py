"""Decides how each call is captured: rewritten, modelled, handed to the tracer, or refused."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals

from autodiff.capture.calling import (
    iterable_models,  # noqa: F401  (It adds to MODELS.)
    natives,
    opaque,
    recipes,
)
from autodiff.capture.calling.models import MODELS
from autodiff.capture.control.either import Either, both_ways
from autodiff.capture.objects import attributes, containers, places
from autodiff.capture.objects.guards import is_framework, is_library_file
from autodiff.capture.objects.iteration import Lazy
from autodiff.capture.objects.structure import Record, Sealed
from autodiff.capture.rewriting.expressions import FRAME
from autodiff.capture.rewriting.statements import Rewritten, rewrite
from autodiff.capture.tensors.host import Unsupported

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_NATIVE_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# Keyed by identity, because code objects from different files can be equal.
_rewritten: dict[tuple[int, bool], tuple[weakref.ref[types.CodeType], Rewritten | None]] = {}


class Inlined:
    """The base of compiled callables. Called during a capture, one runs what it was made from."""

    __wrapped__: Any

    def unwrap(self, capture: Capture) -> Any:
        source, inner = capture.outside.source_of(self), self.__wrapped__
        if source is None:
            return inner
        return capture.outside.track(inner, f"{source.code}.__wrapped__", source.path)


def call(capture: Capture, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cls = type(callee)
    if cls is types.MethodType:
        function, owner = callee.__func__, callee.__self__
        if capture.outside.owns(callee):
            function, owner = (capture.attribute(callee, n) for n in ("__func__", "__self__"))
        elif not capture.outside.owns(function) and _is_member(capture, function, owner):
            capture.outside.fix(function, function.__name__)
        return call(capture, function, (owner, *args), kwargs)
    if cls in _NATIVE_METHODS and not isinstance(callee.__self__, (types.ModuleType, type)):
        if callee.__self__ is not None and (unbound := _unbound(callee)) is not None:
            return call(capture, unbound, (callee.__self__, *args), kwargs)
    if cls is Either or (Either in map(type, args) and _looks_at_arguments(callee)):
        return both_ways(capture, lambda f, *rest: call(capture, f, rest, kwargs), (callee, *args))
    if (model := MODELS.get(id(callee))) is not None:
        result = model(capture, *args, **kwargs)
        if result is not NotImplemented:
            return result
    if cls is types.FunctionType:
        return _call_function(capture, callee, args, kwargs)
    if cls in DESCRIPTORS and args and places.base_of(args[0]) is not None:
        if callee.__objclass__ not in (object, torch.Size):
            return containers.call_method(capture, callee.__name__, *args, **kwargs)
    if isinstance(callee, Inlined):
        return call(capture, callee.unwrap(capture), args, kwargs)
    if isinstance(callee, functools.partial):
        function, bound, named = (
            capture.attribute(callee, n) for n in ("func", "args", "keywords")
        )
        return call(capture, function, (*bound, *args), {**capture.items(named), **kwargs})
    if isinstance(callee, functools._lru_cache_wrapper):
        return natives.call_cached(capture, callee, args, kwargs)
    if isinstance(callee, Sealed):
        return callee(*args, **kwargs)  # type: ignore[operator]
    method = places.class_attribute(cls, "__call__")
    if method is nn.Module.__call__:
        return call_module(capture, callee, *args, **kwargs)
    if isinstance(method, types.FunctionType) and not cls.__module__.startswith("torch._ops"):
        return capture.call_method(callee, "__call__", *args, **kwargs)
    if isinstance(callee, type):
        return instantiate(capture, callee, *args, **kwargs)
    return natives.call_native(capture, callee, args, kwargs)


def _looks_at_arguments(callee: Any) -> bool:
    """Whether the callee is code that capture does not follow, and no mere store."""
    if isinstance(callee, types.FunctionType):
        return _belongs_to_tracer(callee, callee.__module__ or "")
    if getattr(callee, "__name__", None) in ("append", "__setitem__", "__setattr__"):
        return False
    return not places.is_python_class(callee if isinstance(callee, type) else type(callee))


def _is_member(capture: Capture, function: Any, owner: Any) -> bool:
    if not capture.own_classes.isdisjoint(type(owner).__mro__):
        return False
    name = getattr(function, "__name__", "")
    return places.class_attribute(type(owner), name) is function


def _unbound(method: Any) -> Any:
    for owner in type(method.__self__).__mro__:
        member = owner.__dict__.get(method.__name__)
        if isinstance(member, DESCRIPTORS) and member.__get__(method.__self__) == method:
            return member
    return None


def _call_function(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    code, module = function.__code__, function.__globals__.get("__name__")
    if FRAME in code.co_freevars:
        return function(*args, **kwargs)
    if is_framework(module):
        replacement = capture.tracer.replacement(function)
        if replacement is not None:
            return replacement(*args, **kwargs)
        if _belongs_to_tracer(function, module):
            return natives.call_torch(capture, function, args, kwargs)
        if module.startswith("autodiff.") and module != recipes.__name__:
            return function(*args, **kwargs)
    if is_library_file(code.co_filename):
        result = natives.call_standard(capture, function, args, kwargs)
        if result is not NotImplemented:
            return result
    if code.co_flags & _ASYNC:
        raise Unsupported("coroutines cannot be compiled")
    rewritten = _rewrite_once(code)
    if rewritten is None:
        return opaque.call_without_source(capture, function, args, kwargs)

    def run(version: Rewritten, push: Any = None) -> Any:
        return _instrumented(capture, function, version, len(args), push)(*args, **kwargs)

    may_push = module == recipes.__name__ or not is_library_file(code.co_filename)
    if code.co_flags & inspect.CO_GENERATOR and may_push:
        if (pushing := _rewrite_once(code, pushes=True)) is not None:
            push = functools.partial(run, pushing)
            return Lazy(types.GeneratorType, lambda: run(rewritten), push=push)
    return run(rewritten)


def _belongs_to_tracer(function: Any, module: str) -> bool:
    if not module.startswith("torch"):
        return False
    names = function.__code__.co_names
    return "handle_torch_function" in names or module in _TRACED_MODULES


_TRACED_MODULES = {
    *("torch._tensor", "torch.autograd.function", "torch.autograd.grad_mode", "torch._ops"),
    *("torch.amp.autocast_mode", "torch.cpu.amp.autocast_mode", "torch.cuda.amp.autocast_mode"),
    *("torch._jit_internal", "torch.jit._trace", "torch.overrides", "torch.utils._device"),
    *("torch.cuda", "torch.compiler", "torch.fx._symbolic_trace", "torch.onnx"),
    *("torch.autograd.profiler", "torch.utils._python_dispatch"),
}


def _rewrite_once(code: types.CodeType, pushes: bool = False) -> Rewritten | None:
    key = id(code), pushes
    if key not in _rewritten:
        _rewritten[key] = (
            weakref.ref(code, functools.partial(_rewritten.pop, key)),
            rewrite(code, pushes),
        )
    return _rewritten[key][1]


def _instrumented(
    capture: Capture, function: Any, rewritten: Rewritten, given: int, push: Any
) -> Any:
    code, outside = function.__code__, capture.outside
    capture.own_code |= rewritten.defines
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
    if cells and not (
        id(code) in capture.own_code
        or capture.has_run_unseen_code
        or is_framework(function.__module__)
    ):
        outside.fix(function, function.__name__)  # Nothing in this call can have made it.
    if (source := outside.source_of(function)) is not None:
        for at, (name, cell) in enumerate(cells.items()):
            if source.code in outside.guards.names and not outside.owns(cell):
                outside.fix(cell, name)
            else:
                outside.register(cell, f"{source.code}.__closure__[{at}]", name)
        if not is_framework(function.__module__):
            if not is_library_file(code.co_filename):
                outside.track(code, f"{source.code}.__code__", source.path)
            if defaults and given < code.co_argcount:
                defaults = capture.attribute(function, "__defaults__")
            if keyword_defaults:
                keyword_defaults = outside.items(capture.attribute(function, "__kwdefaults__"))
    frame = capture.frame(function, cells, rewritten.sites)
    frame.push, hooks = push, types.CellType(frame)
    closure = tuple(cells.get(name, hooks) for name in rewritten.code.co_freevars)
    result = types.FunctionType(rewritten.code, function.__globals__, None, defaults, closure)
    result.__kwdefaults__ = keyword_defaults
    return result


def call_module(capture: Capture, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`nn.Module.__call__`."""
    guards, source = capture.outside.guards, capture.outside.source_of(module)
    shared = [vars(module_globals)[f"_global{name}"] for name in _HOOKS]
    own = [vars(module)[name] for name in _HOOKS]
    if any((*own, *shared)) or any(id(hooks) in capture.outside.written for hooks in own):
        return capture.call(nn.Module._call_impl, module, *args, **kwargs)
    anywhere = " or ".join(map(guards.constant, shared))
    guards.require(f"not ({anywhere})", "a hook was added to every module")
    if source is not None:
        table = capture.outside.source_of(capture.outside.attributes_of(module))
        present = " or ".join(f"{table.code}[{name!r}]" for name in _HOOKS)  # type: ignore[union-attr]
        guards.require(f"not ({present})", f"a hook was added to `{source.path}`")
    return capture.call(capture.attribute(module, "forward"), *args, **kwargs)


def instantiate(capture: Capture, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """`type.__call__`."""
    if (replacement := capture.tracer.replacement(cls)) is not None:
        return natives.call_torch(capture, replacement, args, kwargs)
    if issubclass(cls, BaseException):
        return cls(*args, **kwargs)
    if issubclass(cls, (Record, Sealed)) or cls.__module__ in _TRACED_MODULES:
        return cls(*args, **kwargs)
    if not places.is_python_class(cls) and cls not in natives.MUTABLE_CONTAINERS:
        return natives.call_native(capture, cls, args, kwargs)
    new: Any = cls.__new__
    if isinstance(new, types.FunctionType) and not hasattr(cls, "_fields"):
        item = capture.call(capture.attribute(cls, "__new__"), cls, *args, **kwargs)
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
    return item


def _is_generated(cls: type, initialize: Any) -> bool:
    is_record = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__attrs_attrs__")
    code = getattr(initialize, "__code__", None)
    return is_record and code is not None and code.co_filename.startswith(("<string", "<attrs"))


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

    for field in getattr(item, "__dataclass_fields__", {}).values():
        if isinstance(field.default_factory, types.FunctionType):
            opaque.Reach(capture).visit(field.default_factory)
    initialize(stand_in := StandIn(), *args, **kwargs)
    flush(stand_in)


MODELS[id(nn.Module._wrapped_call_impl)] = call_module
MODELS[id(type.__call__)] = instantiate
