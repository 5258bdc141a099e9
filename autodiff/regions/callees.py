"""Which calls are followed from a statement that Python runs, and how."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from autodiff.capture.objects import places
from autodiff.capture.origins import is_compiler_file, is_framework, is_standard_file
from autodiff.ir import torch_private

if TYPE_CHECKING:
    from autodiff.regions.driver import Driver

Follow = Callable[[Any], Any]
_STATIC_METHODS = ("forward", "backward", "vjp")


def is_followed(function: types.FunctionType) -> bool:
    """Whether it may have loops over tensors, or call a function that has."""
    code, module = function.__code__, function.__globals__.get("__name__") or ""
    if is_compiler_file(code.co_filename):
        return False
    if torch_private.starts_dynamo(function):  # It would trace the code that follows it.
        return False
    if is_framework(module):
        return has_regions(function) or _is_wrapper(function)
    return not is_standard_file(code.co_filename) and module.partition(".")[0] != "numpy"


def has_regions(function: types.FunctionType) -> bool:
    """Of the framework's own code only the modules compute. The rest merely leads to the user's."""
    module = function.__globals__.get("__name__") or ""
    return not is_framework(module) or function.__name__ == function.__code__.co_name == "forward"


def _is_wrapper(function: types.FunctionType) -> bool:
    if function is torch_private.module_call_with_hooks:
        return True
    calls_module = function.__code__.co_qualname.startswith(_MODULE_CALL)
    return calls_module or "__wrapped__" in vars(function)


_MODULE_CALL = torch_private.module_call_with_hooks.__qualname__


def resolve(driver: Driver, callee: Any, follow: Follow) -> Any:
    """`callee`, with what `follow` gives in place of the Python function that it comes down to."""
    cls = type(callee)
    if cls is types.FunctionType:
        return follow(callee)
    if cls is types.MethodType:
        function, owner = callee.__func__, callee.__self__
        if function is torch_private.APPLY_WRAPPER:
            return types.MethodType(function, _followed_class(driver, owner))
        found = resolve(driver, function, follow)
        return callee if found is function else types.MethodType(found, owner)
    if cls is types.BuiltinFunctionType:
        owner = callee.__self__
        if type(owner) is type(torch.autograd.Function) and callee.__name__ == "apply":
            return torch_private.native_apply(_followed_class(driver, owner))
        return callee
    if cls is functools.partial:
        found = resolve(driver, callee.func, follow)
        return callee if found is callee.func else cls(found, *callee.args, **callee.keywords)
    if cls is type:
        return _constructor(callee, follow)
    method = places.class_attribute(cls, "__call__")
    if method is torch_private.module_call:
        return _module_call(driver, callee, follow)
    if type(method) is types.FunctionType and (found := follow(method)) is not method:
        return types.MethodType(found, callee)
    return callee


def _module_call(driver: Driver, module: nn.Module, follow: Follow) -> Any:
    state = vars(module)
    if state.get(torch_private.COMPILED_CALL) is not None:
        return module
    if any(map(state.get, torch_private.MODULE_HOOKS)) or any(torch_private.HOOKS_OF_EVERY_MODULE):
        return types.MethodType(follow(torch_private.module_call_with_hooks), module)
    return resolve(driver, module.forward, follow)


def _constructor(cls: Any, follow: Follow) -> Any:
    initialize = places.class_attribute(cls, "__init__")
    if cls.__new__ is not object.__new__ or type(initialize) is not types.FunctionType:
        return cls
    if (found := follow(initialize)) is initialize:
        return cls

    def construct(*args: Any, **kwargs: Any) -> Any:
        found(item := object.__new__(cls), *args, **kwargs)
        return item

    return construct


def _followed_class(driver: Driver, cls: Any) -> Any:
    """Torch applies the function itself, with a real `ctx`. Its two directions are followed."""
    if is_framework(cls.__module__):
        return cls
    members = {name: getattr(cls, name) for name in _STATIC_METHODS}
    known = driver.autograd_functions.get(cls.__qualname__)
    if known is None or known[0] is not cls or known[1] != members:
        own = {
            name: staticmethod(_following(driver, member))
            for name, member in members.items()
            if member is not getattr(torch.autograd.Function, name)
        }
        names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        known = cls, members, type(cls)(cls.__name__, (cls,), own | names)
        driver.autograd_functions[cls.__qualname__] = known
    return known[2]


def _following(driver: Driver, function: Any) -> Any:
    @functools.wraps(function)
    def followed(*args: Any, **kwargs: Any) -> Any:
        return driver.call_later(function, args, kwargs)

    return followed
