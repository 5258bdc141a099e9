"""Calls into native code and the standard library: which are pure, and which can be replayed."""

from __future__ import annotations

import collections
import contextvars
import dis
import logging
import sys
import threading
import types
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from autodiff.capture.autograd import custom_functions
from autodiff.capture.blame import NeedsPython
from autodiff.capture.calling import draws, opaque
from autodiff.capture.control.snapshots import Snapshot
from autodiff.capture.control.unions import Either, both_ways
from autodiff.capture.faults import acts_for_user
from autodiff.capture.guards import raises
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects import places
from autodiff.capture.objects.structure import is_atom, take_apart
from autodiff.capture.tensors.host import Unsupported
from autodiff.ir import torch_private

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

MUTABLE_CONTAINERS = (
    *(list, dict, set, collections.OrderedDict, collections.defaultdict, collections.deque),
)

# Modules of torch whose Python code runs as it is: the tracer sees all that matters in them.
TRACED_MODULES = torch_private.TRACED_MODULES | {
    *("torch.autograd.function", "torch.autograd.grad_mode", "torch.autograd.profiler"),
    *("torch.amp.autocast_mode", "torch.cpu.amp.autocast_mode", "torch.cuda.amp.autocast_mode"),
    *("torch.overrides", "torch.cuda", "torch.compiler", "torch.onnx"),
}
_PURE_MODULES = {
    *("builtins", "math", "cmath", "_operator", "operator", "itertools", "functools", "_functools"),
    *("collections", "_collections", "re", "_sre", "_abc", "_bisect", "types", "weakref"),
    *("_weakref", "numpy", "unicodedata", "_struct", "decimal", "_typing", "typing"),
}
_IMPURE_NAMES = {
    *("open", "input", "exec", "eval", "breakpoint", "__import__", "locals", "globals", "fromfile"),
    *("tofile", "manual_seed", "seed", "initial_seed", "set_state", "get_state", "set_num_threads"),
    *("dump", "proxy", "from_file", "set_flush_denormal", *torch_private.GLOBAL_SETTERS),
}
# These inspect classes and functions, which do not change, and are slow to follow line by line.
_REFLECTIVE_MODULES = {"abc", "enum", "inspect", "typing", "importlib", "packaging"}
_IMPURE_MODULES = {"random", "threading", "subprocess", "tempfile", "socket", "pathlib"}
_LOGGING = {"debug", "info", "warning", "error", "critical", "log"}
_SCOPED_STATE = ("grad_enabled", "autocast", "sdp")  # Settings that the tracer follows.
_TRACED_STATE = {"is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"}
_QUESTIONS = {"rank", "size", "name", "nbytes"}  # Methods of native objects that change nothing.
_SHOWN: dict[str, dict[Any, Any]] = {}  # For each file, the warnings that were given already.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


@acts_for_user
def call_torch(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tracer's mode sees the call."""
    if custom_functions.is_apply(function):  # It exposes what it must.
        return function(*args, **kwargs)
    if capture.tracer.numbers.stands_alone and any(map(_has_cases, kwargs.values())):
        return _call_for_each_case(capture, function, args, kwargs)
    if kwargs:
        kwargs = {name: capture.expose(value) for name, value in kwargs.items()}
    return function(*map(capture.expose, args), **kwargs)


@acts_for_user
def call_traced(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Python code of torch's that runs as it is."""
    if args and capture.external.owns(args[0]):
        _guard_settings(capture, args[0])
    result = call_torch(capture, function, args, kwargs)
    if isinstance(result, types.FunctionType) and result.__closure__:
        if result.__globals__ is function.__globals__:  # It is a decorator, and this is new.
            capture.own_code.add(id(result.__code__))
    return result


def _guard_settings(capture: Capture, manager: Any) -> None:
    """Of a context manager that is older than the call. What entering it stores is no setting."""
    entries = [vars(cls).get("__enter__") for cls in type(manager).__mro__]
    codes = [entry.__code__ for entry in entries if isinstance(entry, types.FunctionType)]
    if not codes or (settings := capture.external.attributes_of(manager)) is None:
        return
    stored = {i.argval for c in codes for i in dis.get_instructions(c) if i.opname == "STORE_ATTR"}
    for name, value in list(settings.items()):
        if name not in stored and is_atom(value):
            capture.key(capture.external.read(settings, name))


def _has_cases(item: Any) -> bool:
    return type(item) is Either or isinstance(item, torch.SymBool)


def _call_for_each_case(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For an option that data decides, where there is no Python to leave the line to."""
    name, item = next((name, item) for name, item in kwargs.items() if _has_cases(item))

    def case(option: Any) -> Any:
        return call_torch(capture, function, args, {**kwargs, name: option})

    return both_ways(capture, case, (item if type(item) is Either else Either(True, False, item),))


def call_native(capture: Capture, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(callee, "__name__", type(callee).__name__)
    owner = getattr(callee, "__self__", None)
    if isinstance(callee, (types.MethodDescriptorType, types.WrapperDescriptorType)) and args:
        owner = args[0]
    if args and isinstance(args[0], draws.GENERATORS):
        owner = args[0]
    if callee is torch.device:
        with capture.tracer.suspended():
            return callee(*map(capture.key, args), **kwargs)
    if isinstance(owner, torch.Tensor):
        return call_torch(capture, callee, args, kwargs)
    if not callable(callee):
        raise TypeError(f"'{capture.visible_type(callee).__name__}' object is not callable")
    if isinstance(owner, draws.GENERATORS):
        return draws.draw(
            capture, owner, name, args[1:] if args and args[0] is owner else args, kwargs
        )
    if isinstance(callee, weakref.ref) and (source := capture.external.source_of(callee)):
        return capture.external.track(callee(), f"{source.code}()", source.path)
    if isinstance(owner, contextvars.ContextVar):
        if name == "get" and not capture.context_depths.get(owner):
            capture.external.refuse_unnoted_read(owner.name)
            return _ask_each_call(capture, callee, args, kwargs)
        capture.context_depths[owner] += {"set": 1, "reset": -1}.get(name, 0)
        return callee(*args, **kwargs)
    if isinstance(owner, _LOCKS) and name in ("__enter__", "__exit__"):  # Even a failure frees it.
        return callee(*args, **kwargs)
    if (owner is sys.stdout or owner is sys.stderr) and name in ("write", "flush"):
        return capture.replay(getattr(owner, name), args[1:], kwargs)
    module = _module_of(callee, owner)
    if name in _IMPURE_NAMES or module not in (*_PURE_MODULES, "torch"):
        raise NeedsPython(f"`{name}` from `{module}` may do or give something else in every call")
    if args and _is_method_of_stateful(capture, callee, name, args[0], module):
        if name in _QUESTIONS and len(args) == 1:
            return _ask_object_each_call(capture, args[0], name)
        label = f"{type(args[0]).__name__}.{name}"
        raise NeedsPython(f"`{label}` may read or change state that native code keeps")
    if module == "torch":
        return _call_native_of_torch(capture, callee, name, args, kwargs)
    if any(isinstance(arg, (Number, torch.Tensor)) for arg in args) and not kwargs:
        result = capture.tracer.numbers.apply(callee, *args)
        if result is not NotImplemented:
            return result
    return opaque.call_pure(capture, callee, args, kwargs, wants_numbers=module == "numpy")


def _is_method_of_stateful(
    capture: Capture, callee: Any, name: str, item: Any, module: str
) -> bool:
    """For an outer object of torch's or an extension's native class. Values define `==`."""
    cls = type(item)
    if is_atom(item) or isinstance(item, type) or cls.__eq__ is not object.__eq__:
        return False
    if not capture.external.owns(item):
        return False
    if (definer := getattr(callee, "__objclass__", object)) is not object:
        is_torch = module == "torch" or isinstance(item, torch.autograd.graph.Node)
        return is_torch or places.is_python_class(definer)  # As an extension's classes seem.
    members = (vars(base).get(name) for base in cls.__mro__)
    return any(getattr(member, "__func__", None) is callee for member in members)  # pybind11's.


def _ask_object_each_call(capture: Capture, item: Any, name: str) -> Any:
    source = capture.external.source_of(item)
    assert source is not None
    with capture.tracer.suspended():
        answer = getattr(item, name)()
    return capture.external.track(answer, f"{source.code}.{name}()", f"{source.path}.{name}()")


def _call_native_of_torch(
    capture: Capture, callee: Any, name: str, args: Any, kwargs: dict[str, Any]
) -> Any:
    if name.lstrip("_").startswith("set_") and not any(word in name for word in _SCOPED_STATE):
        raise NeedsPython(f"`{name}` changes a setting of torch")
    if name.startswith(("_get_", "is_", "get_")) and not args and name not in _TRACED_STATE:
        return _ask_each_call(capture, callee, args, kwargs)
    return call_torch(capture, capture.tracer.replacement(callee) or callee, args, kwargs)


def _module_of(callee: Any, owner: Any) -> str:
    if isinstance(callee, np.ufunc):
        return "numpy"
    if owner is not None and not isinstance(owner, types.ModuleType):
        cls = owner if isinstance(owner, type) else type(owner)
        module = next(c for c in cls.__mro__ if not places.is_python_class(c)).__module__
        module = cls.__module__ if cls.__module__.startswith(("torch", "numpy")) else module
    else:
        module = getattr(callee, "__module__", "") or getattr(owner, "__name__", "")
    module = module or type(callee).__module__
    return module if module.startswith("numpy.random") else module.partition(".")[0]


def call_standard(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An installed Python function that is not to be followed. Else `NotImplemented`."""
    module, name = function.__globals__.get("__name__", ""), function.__name__
    package = module.partition(".")[0]
    if args and isinstance(args[0], draws.GENERATORS):
        return draws.draw(capture, args[0], name, args[1:], kwargs)
    if name in _LOGGING and package == "logging":
        return capture.replay(function, args, kwargs)
    if package == "logging" and name.startswith(("set", "add", "remove", "disable", "basic")):
        raise NeedsPython(f"`{name}` must keep its order with what is logged")
    if args and isinstance(args[0], logging.Logger) and name.endswith("_once"):
        return capture.replay(function, args, kwargs)
    if package in _IMPURE_MODULES or module in ("torch.random", "torch.serialization"):
        raise NeedsPython(f"`{module}.{name}` may do or give something else in every call")
    if package == "os" and args and name in ("__getitem__", "getenv"):
        capture.external.refuse_unnoted_read("os.environ")
        return _ask_each_call(capture, function, args, kwargs)
    if package in ("numpy", "re"):
        return opaque.call_pure(capture, function, args, kwargs, wants_numbers=True)
    if package == "typing" and name == "__call__":  # `Box[int](...)` runs the class's own code.
        capture.external.fix(args[0], "a generic class")
        return NotImplemented
    if package in _REFLECTIVE_MODULES or (module == "collections" and name == "namedtuple"):
        with capture.tracer.suspended():
            return function(
                *[a.specialize() if isinstance(a, Number) else a for a in args], **kwargs
            )
    return NotImplemented


def call_cached(capture: Capture, cached: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A function under `lru_cache`. Nothing made by capture may get into the cache."""
    if _call_code(capture, cached, args, kwargs) is None:
        capture.external.fix(cached.__wrapped__, cached.__name__)
        return _call_past_cache(capture, cached, args, kwargs)
    if args and isinstance(args[0], logging.Logger):
        return capture.replay(cached, args, kwargs)
    return _ask_each_call(capture, cached, args, kwargs)


def _call_past_cache(capture: Capture, cached: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """That is sound if nothing shows how often the function runs."""

    def draws() -> int:
        return capture.tracer.graph.draws + len(capture.draws)

    before, snapshot = draws(), Snapshot(capture, ())
    result = capture.call(cached.__wrapped__, *args, **kwargs)
    if draws() != before or snapshot.changed_holders():
        raise NeedsPython(f"the cached function `{cached.__name__}` draws or has effects")
    return result


def _call_code(capture: Capture, callee: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    external = capture.external
    codes = [external.key_code(value) for value in (*args, *kwargs.values())]
    if None in codes or any(isinstance(value, torch.Tensor) for value in args):
        return None
    labels = [*[""] * len(args), *(f"{name}=" for name in kwargs)]
    listed = ", ".join(f"{label}{code}" for label, code in zip(labels, codes, strict=True))
    return f"{external.guards.constant(callee)}({listed})"


def _ask_each_call(capture: Capture, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A question with no side effect, which the guards can put again."""
    code = _call_code(capture, callee, args, kwargs)
    if code is None:
        raise Unsupported(f"`{callee.__name__}` is given something that a guard cannot give it")
    with capture.tracer.suspended():
        try:
            answer = callee(*args, **kwargs)
        except LookupError:
            test = f"{capture.guards.constant(raises)}(LookupError, lambda: {code})"
            capture.guards.require(test, "a look-up now succeeds")
            raise
    return capture.external.track(answer, code, f"{callee.__name__}(...)")


def warn(capture: Capture, message: Any, category: Any = None, *_: Any, **__: Any) -> None:
    if isinstance(message, Warning) and take_apart(message) is None:
        message, category = str(message), type(message)
    file, line = capture.location() or ("", 0)
    arguments = (message, category or UserWarning, file, line)
    capture.replay(_warn, arguments, {})


def _warn(message: Any, category: Any, file: str, line: int) -> None:
    warnings.warn_explicit(message, category, file, line, registry=_SHOWN.setdefault(file, {}))
