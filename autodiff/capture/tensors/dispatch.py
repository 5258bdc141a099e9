"""Capturing one call of a torch function: by its decomposition, its body, or as a foreign op."""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from autodiff.aten.complex import emit_on_complex
from autodiff.aten.table import BY_FUNCTION, Decomposition
from autodiff.capture.foreign import nodes, rivals
from autodiff.capture.memory.layouts import channels_order, format_order
from autodiff.capture.memory.storage import View
from autodiff.capture.memory.view_results import view_or_copy, wrap_subscript, wrap_views
from autodiff.capture.memory.writes import check_overlap, rebind, store
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.tensors.ambient import default_device
from autodiff.capture.tensors.arguments import (
    as_source,
    fill,
    leaves_of,
    map_leaves,
    name_of,
    operand,
    operands,
)
from autodiff.capture.tensors.handlers import HANDLERS, handles
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.proxy import Proxy
from autodiff.capture.tensors.results import wrap_results
from autodiff.ir import ops, torch_private
from autodiff.ir.builder import facts
from autodiff.ir.errors import UndecidableError
from autodiff.ir.graph import Value
from autodiff.ir.ops.complex import is_complex_item

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer

_NUMPY_NAMES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
}
_AUGMENTED = {f"__i{name}__": f"__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}
_FOLDS_BATCHES = ("matmul", "__matmul__", "linear", "einsum")


def dispatch(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if handler := HANDLERS.get(function):
        result = handler(tracer, *args, **kwargs)
        if result is not NotImplemented:
            return result
    if kwargs.get("out") is not None:
        return _call_with_out(tracer, function, args, dict(kwargs))
    if "requires_grad" in kwargs:
        kwargs = dict(kwargs)
        wanted = kwargs.pop("requires_grad")
        result = dispatch(tracer, function, args, kwargs)
        return HANDLERS[torch.Tensor.requires_grad_](tracer, result) if wanted else result

    name = name_of(function)
    tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not tensors:
        if function not in BY_FUNCTION and not _makes_tensors(function, name):
            return function(*map_leaves(_plain, args), **map_leaves(_plain, kwargs))
        if kwargs.get("device") is None and default_device() is not None:
            kwargs = {**kwargs, "device": default_device()}
    for tensor in tensors:
        tracer.ambient.admit(tracer.code, tracer.type_of(tensor).device)
    if (kwargs.get("sparse") or kwargs.get("sparse_grad")) and torch.is_grad_enabled():
        if any(tracer.type_of(tensor).requires_grad for tensor in tensors):
            raise Unsupported(f"{name} is asked for a sparse gradient")

    entry, in_place = _look_up(function, name)
    if entry is not None:
        in_place = in_place or _flag(function, args, kwargs, "inplace")
        result = _decompose(tracer, function, entry, args, kwargs, tensors, in_place)
        if result is not NotImplemented:
            return result
    elif isinstance(function, types.FunctionType) and function not in tracer.bodies:
        return _trace_body(tracer, function, args, kwargs)
    if getattr(function, "__name__", "") in ("__get__", "__set__") and name not in ("real", "imag"):
        if entry is None:
            raise Unsupported(f"it uses the attribute `{name}` of a tensor")
    return nodes.call(tracer, function, args, kwargs)


def _plain(item: Any) -> Any:
    return item.specialize() if isinstance(item, Number) else item


def _makes_tensors(function: Any, name: str) -> bool:
    if isinstance(function, type) or name in ("promote_types", "can_cast"):
        return False
    is_operator = isinstance(function, torch_private.OPERATOR_TYPES)
    return is_operator or name.startswith("sparse_") or hasattr(torch.ops.aten, name)


@functools.cache
def _look_up(function: Any, name: str) -> tuple[Decomposition | None, bool]:
    """The function's entry, and whether that gives new contents for the first argument."""
    in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
    if function in BY_FUNCTION or not in_place:
        return BY_FUNCTION.get(function), in_place
    for space in (torch.Tensor, torch, F):
        if getattr(space, name, None) is function or (space is torch.Tensor and name == "pow_"):
            entry = BY_FUNCTION.get(getattr(space, _AUGMENTED.get(name, name[:-1]), None))
            if entry is not None and entry.layout != "view":
                return entry, True
    return None, True


def _flag(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> bool:
    if name in kwargs or not isinstance(function, types.FunctionType):
        return bool(kwargs.get(name))
    code = function.__code__
    return bool(dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)).get(name))


def _decompose(
    tracer: Tracer,
    function: Any,
    entry: Decomposition,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tensors: list[torch.Tensor],
    in_place: bool,
) -> Any:
    if not isinstance(function, types.FunctionType):
        kwargs = {_NUMPY_NAMES.get(key, key): item for key, item in kwargs.items()}
    kwargs = {key: item for key, item in kwargs.items() if key != "out"}
    views = [tracer.view_of(tensor) for tensor in tensors]
    leaves = leaves_of((args, kwargs))
    if entry.layout == "view":
        views = [as_source(view) for view in views]
        sources = iter(views)
        leaves = [
            next(sources).read() if isinstance(leaf, torch.Tensor) else operand(tracer, leaf)
            for leaf in leaves
        ]
        if name_of(function) in ("H", "mH", "adjoint") and views[0].type.dtype.is_complex:
            return NotImplemented
    else:
        leaves = operands(tracer, "" if in_place else name_of(function), leaves)
        if entry.name in _FOLDS_BATCHES and len(views) > 1:
            copied = [view.read() for view in views if _is_copied_to_fold(view)]
            leaves = [ops.clone(x) if isinstance(x, Value) and x in copied else x for x in leaves]
    positional, named = fill((args, kwargs), leaves)
    if rivals.torch_is_faster(tracer, function, entry, positional):
        return NotImplemented
    try:
        if entry.layout != "view" and any(map(is_complex_item, leaves)):
            result = emit_on_complex(entry.name, entry.emit, positional, named)
        else:
            result = entry.emit(*positional, **named)
    except (TypeError, UndecidableError):  # An overload, or a size, that the entry does not cover.
        return NotImplemented
    if result is NotImplemented:
        return result
    if entry.layout == "view":
        if entry.name == "__getitem__":
            return wrap_subscript(tracer, entry, views, positional, result, args[1])
        return wrap_views(tracer, entry, tensors, views, result)
    if entry.name == "einsum" and len(views) == 1 and views[0].read() in leaves:
        return Proxy.of(view_or_copy(tracer, entry, views[0], result))
    if in_place:
        check_overlap(views[0], views[1:])
        store(tracer, views[0], result, entry.name)
        return tensors[0]
    if _returns_its_argument(entry, views, leaves, result, kwargs):
        return tensors[0]

    def layout_of(value: Value) -> Any:
        return entry.relayout(value, *positional, **named) if entry.relayout else entry.layout

    memory_format = kwargs.get("memory_format")
    return wrap_results(tracer, result, leaves, views, layout_of, memory_format)


def _is_copied_to_fold(view: View) -> bool:
    """Whether a product may save a copy of this argument, leaving the caller free to change it."""
    if not view.storage.is_external or view.type.rank < 3:
        return False
    return not view.layout.has_format(facts(), torch.contiguous_format)


def _returns_its_argument(
    entry: Decomposition, views: list[View], leaves: list[Any], result: Any, kwargs: dict[str, Any]
) -> bool:
    if entry.layout != "cast" and "dropout" not in entry.name:
        return False
    if result is not leaves[0] or kwargs.get("copy"):
        return False
    wanted = kwargs.get("memory_format")
    if wanted in (None, torch.preserve_format):
        return True
    return channels_order(result.rank, [views[0].layout]) == format_order(result.rank, wanted)


def _call_with_out(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    out = kwargs.pop("out")
    targets = leaves_of(out)
    tensors = [x for x in leaves_of((args, kwargs)) if isinstance(x, torch.Tensor)]
    if torch.is_grad_enabled() and any(tracer.type_of(x).requires_grad for x in tensors + targets):
        raise RuntimeError("functions with out= arguments do not support differentiation")
    if not tensors:
        kind = tracer.type_of(targets[0])
        kwargs = {"dtype": kind.dtype, "device": kind.device, **kwargs}
    with torch_private.autocast_disabled():
        result = dispatch(tracer, function, args, kwargs)
    entry = BY_FUNCTION.get(function)
    for target, part in zip(targets, leaves_of(result), strict=True):
        view, new = tracer.view_of(target), tracer.view_of(part)
        if view.type.dtype != new.type.dtype and not (entry and entry.layout == "pointwise"):
            raise Unsupported("the dtype of an `out=` tensor is not that of the result")
        if facts().proves_equal(view.type.sizes, new.type.sizes):
            check_overlap(view, [tracer.view_of(x) for x in tensors])
            store(tracer, view, new.read(), name_of(function))
        elif 0 in view.type.sizes and view.type.dtype == new.type.dtype:
            rebind(target, new, "out=")
        else:
            raise Unsupported("an `out=` tensor would be resized")
    return fill(result, targets)


# Functions of torch that are written in Python.


@handles("nn.functional.multi_head_attention_forward")
def _attend(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """`nn.Transformer` looks at a mask's data to hint that it is causal. The mask says as much."""
    if isinstance(kwargs.get("is_causal"), Number) and kwargs.get("attn_mask") is not None:
        return dispatch(tracer, F.multi_head_attention_forward, args, kwargs | {"is_causal": False})
    return NotImplemented


def _trace_body(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def followed(item: Any) -> Any:
        """The body runs unseen, but a function that it is given must not."""
        is_callback = callable(item) and not isinstance(item, (type, torch.Tensor))
        return functools.partial(tracer.host.call, item) if is_callback else item

    args, kwargs = map(followed, args), {name: followed(item) for name, item in kwargs.items()}
    tracer.bodies.append(function)
    try:
        with tracer.resumed():
            return _without_dispatch(function)(*args, **kwargs)
    finally:
        tracer.bodies.pop()


def _isinstance(item: Any, classes: Any) -> bool:
    """A float that is a variable is still a float, as `lp_pool1d` asks of its exponent."""
    is_number = isinstance(item, Number) and issubclass(item.python_type, classes)
    return is_number or isinstance(item, classes)


@functools.cache
def _without_dispatch(function: types.FunctionType) -> types.FunctionType:
    """A copy of the function that runs its body, where the original would hand us the call."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**function.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    names["isinstance"] = _isinstance
    copy = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
