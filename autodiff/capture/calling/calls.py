"""Decides how each call is captured: rewritten, modelled, handed to the tracer, or refused."""

from __future__ import annotations

import functools
import inspect
import types
from typing import TYPE_CHECKING, Any

import torch
from torch import nn, overrides

from autodiff.capture.blame import NeedsPython
from autodiff.capture.calling import (
    iterable_models,  # noqa: F401  (It adds to MODELS.)
    list_models,  # noqa: F401  (So does this.)
    natives,
    opaque,
    polyfills,
    python_kernels,
    transform_models,
)
from autodiff.capture.calling.construction import instantiate
from autodiff.capture.calling.instrumenting import instrumented, rewrite_once
from autodiff.capture.calling.models import MODELS, models
from autodiff.capture.control.unions import Either, both_ways
from autodiff.capture.faults import acts_for_user
from autodiff.capture.graphs.scripted import SCRIPTED, call_scripted, has_scripted_forward
from autodiff.capture.objects import containers, places
from autodiff.capture.objects.steps import Lazy
from autodiff.capture.objects.structure import Sealed
from autodiff.capture.origins import is_framework, is_library_file, is_optimiser_file
from autodiff.capture.rewriting.expressions import FRAME
from autodiff.capture.rewriting.statements import Rewritten
from autodiff.capture.tensors.host import Unsupported
from autodiff.ir import torch_private
from autodiff.ir.torch_private import MODULE_HOOKS

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_NATIVE_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Inlined:
    """The base of compiled callables. Called during a capture, one runs what it was made from."""

    __wrapped__: Any

    def unwrap(self, capture: Capture) -> Any:
        source, inner = capture.external.source_of(self), self.__wrapped__
        if source is None:
            return inner
        return capture.external.track(inner, f"{source.code}.__wrapped__", source.path)


def call(capture: Capture, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cls = type(callee)
    if cls is types.MethodType:
        function, owner = callee.__func__, callee.__self__
        if isinstance(owner, Lazy):
            capture.advance(owner)
        elif capture.external.owns(callee):
            function, owner = (capture.attribute(callee, n) for n in ("__func__", "__self__"))
        elif not capture.external.owns(function) and _is_member(capture, function, owner):
            capture.external.fix(function, function.__name__)
        return call(capture, function, (owner, *args), kwargs)
    if cls in _NATIVE_METHODS and not isinstance(callee.__self__, (types.ModuleType, type)):
        if callee.__self__ is not None and (unbound := _unbound(callee)) is not None:
            return call(capture, unbound, (callee.__self__, *args), kwargs)
    if cls is types.MethodWrapperType and callee.__name__ == "__call__":  # As by a metaclass.
        if isinstance(callee.__self__, type):
            return instantiate(capture, callee.__self__, *args, **kwargs)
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
    if cls in SCRIPTED:
        return call_scripted(capture, callee, args, kwargs)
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
    if isinstance(callee, torch_private.OPERATOR_TYPES):
        if (kernel := python_kernels.kernel_of(capture, callee, args, kwargs)) is not None:
            return call(capture, kernel, args, kwargs)
    elif isinstance(method, types.FunctionType):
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


@acts_for_user
def _call_function(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    function = torch_private.untagged(function)
    code, module = function.__code__, function.__globals__.get("__name__")
    if FRAME in code.co_freevars:
        return function(*args, **kwargs)
    if id(code) in transform_models.BY_CODE:
        return transform_models.call_transformed(capture, function, args, kwargs)
    if _wraps_optimiser_code(function) or _only_makes_overridable(function, module):
        return call(capture, capture.attribute(function, "__wrapped__"), args, kwargs)
    if is_framework(module):
        replacement = capture.tracer.replacement(function)
        if replacement is not None:
            return replacement(*args, **kwargs)
        if _belongs_to_tracer(function, module):
            return natives.call_traced(capture, function, args, kwargs)
        if module.startswith("autodiff.") and module != polyfills.__name__:
            return function(*args, **kwargs)
    if is_library_file(code.co_filename):
        result = natives.call_standard(capture, function, args, kwargs)
        if result is not NotImplemented:
            return result
    if code.co_flags & _ASYNC:
        raise Unsupported("coroutines cannot be compiled")
    rewritten = rewrite_once(code)
    if rewritten is None:
        return opaque.call_without_source(capture, function, args, kwargs)

    def run(version: Rewritten, push: Any = None) -> Any:
        result = instrumented(capture, function, version, len(args), push)(*args, **kwargs)
        if code.co_flags & inspect.CO_GENERATOR and push is None:
            capture.generators.add(result)
        return result

    may_push = module == polyfills.__name__ or not is_framework(module)
    if code.co_flags & inspect.CO_GENERATOR and may_push:
        if (pushing := rewrite_once(code, pushes=True)) is not None:
            push = functools.partial(run, pushing)
            return Lazy(types.GeneratorType, lambda: run(rewritten), push=push)
    return run(rewritten)


def _wraps_optimiser_code(function: Any) -> bool:
    """What else torch hides from its own compiler may have effects in native code."""
    inner = torch_private.hidden_from_dynamo(function)
    return isinstance(inner, types.FunctionType) and is_optimiser_file(inner.__code__.co_filename)


def _only_makes_overridable(function: Any, module: str | None) -> bool:
    """Whether this is what `wrap_torch_function` made of a function of the user's."""
    return module == overrides.__name__ and not is_framework(function.__module__)


def _belongs_to_tracer(function: Any, module: str) -> bool:
    if not module.startswith("torch"):
        return False
    if "handle_torch_function" in function.__code__.co_names:
        return True
    # A decorator's wrapper, such as that of `autocast`, would run the user's function unseen.
    is_wrapper = function.__closure__ and "__wrapped__" in vars(function)
    return module in natives.TRACED_MODULES and not is_wrapper


@models(torch_private.TorchDispatchMode.__enter__)
def _enter_dispatch_mode(capture: Capture, mode: Any) -> None:
    raise NeedsPython(f"a `{type(mode).__name__}` must see each of torch's ops")


@models(overrides.TorchFunctionMode.__enter__)
def _enter_function_mode(capture: Capture, mode: Any) -> Any:
    """Torch would call the mode unseen. Its `__exit__` takes off whichever mode is on top."""

    class Followed(overrides.TorchFunctionMode):
        def __torch_function__(self, *args: Any, **kwargs: Any) -> Any:
            return capture.call_method(mode, "__torch_function__", *args, **kwargs)

    if is_framework(type(mode).__module__):
        return NotImplemented
    Followed().__enter__()
    return mode


@models(*(getattr(overrides, f"has_torch_function{kind}") for kind in ("", "_unary", "_variadic")))
def _has_torch_function(capture: Capture, *args: Any) -> Any:
    """The tracer's mode would be handed the user's function, and run it unseen."""
    return False if capture.in_user_code() else NotImplemented


@models(torch_private.module_call)
def call_module(capture: Capture, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    guards, source = capture.external.guards, capture.external.source_of(module)
    shared = torch_private.HOOKS_OF_EVERY_MODULE
    own = [vars(module)[name] for name in MODULE_HOOKS]
    if any((*own, *shared)) or any(id(hooks) in capture.external.written for hooks in own):
        return capture.call(torch_private.module_call_with_hooks, module, *args, **kwargs)
    anywhere = " or ".join(map(guards.constant, shared))
    guards.require(f"not ({anywhere})", "a hook was added to every module")
    if source is not None:
        table = capture.external.source_of(capture.external.attributes_of(module))
        present = " or ".join(f"{table.code}[{name!r}]" for name in MODULE_HOOKS)  # type: ignore[union-attr]
        guards.require(f"not ({present})", f"a hook was added to `{source.path}`")
    if has_scripted_forward(module):
        return call_scripted(capture, module, args, kwargs)
    return capture.call(capture.attribute(module, "forward"), *args, **kwargs)
