"""Capturing one call of a torch function: by its decomposition, its body, or as a foreign op."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from autodiff.capture.tensors import foreign
from autodiff.capture.tensors.ambient import default_device
from autodiff.capture.tensors.arguments import fill, leaves_of, map_leaves, name_of
from autodiff.capture.tensors.handlers import HANDLERS, handles
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.layouts import (
    Layout,
    Order,
    channels_order,
    format_order,
    pointwise_order,
)
from autodiff.capture.tensors.memory import (
    Arrangement,
    View,
    allocate,
    allocate_after,
    check_overlap,
    own_value,
)
from autodiff.capture.tensors.numbers import Number
from autodiff.capture.tensors.operands import as_source, operand, operands
from autodiff.capture.tensors.proxy import Proxy
from autodiff.capture.tensors.views import layout_after, steps_between
from autodiff.ir import ops
from autodiff.ir.builder import builder, facts
from autodiff.ir.errors import ShapeError, UndecidableError
from autodiff.ir.graph import Value
from autodiff.ir.sizes import Expr, Size
from autodiff.ir.types import TensorType
from autodiff.passes.decompose.table import BY_FUNCTION, Arranged, Decomposition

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
_VIEWS_OF_EACH_ARGUMENT = (
    "broadcast_tensors",
    "meshgrid",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
)
_MAY_RETURN_ITS_ARGUMENT = (
    "flatten",
    "broadcast_tensors",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
)
_MAKES_MANY_VIEWS = ("unbind", "split", "split_with_sizes", "chunk")
_CONTIGUOUS = torch.contiguous_format
_NEVER_COPIES = ("view", "view_as")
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
    return foreign.call(tracer, function, args, kwargs)


def _plain(item: Any) -> Any:
    return item.specialize() if isinstance(item, Number) else item


def _makes_tensors(function: Any, name: str) -> bool:
    if isinstance(function, type) or name in ("promote_types", "can_cast"):
        return False
    is_operator = isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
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


def _is_complex(item: Any) -> bool:
    dtype = item.dtype if isinstance(item, Value) else item
    return isinstance(item, complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)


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
        if any(map(_is_complex, leaves)):
            return NotImplemented
        if entry.name in _FOLDS_BATCHES and len(views) > 1:
            copied = [view.read() for view in views if _is_copied_to_fold(view)]
            leaves = [ops.clone(x) if isinstance(x, Value) and x in copied else x for x in leaves]
    positional, named = fill((args, kwargs), leaves)
    try:
        result = entry.emit(*positional, **named)
    except (TypeError, UndecidableError):  # An overload, or a size, that the entry does not cover.
        return NotImplemented
    if result is NotImplemented:
        return result
    if entry.layout == "view":
        if entry.name == "__getitem__":
            return _wrap_subscript(tracer, entry, views[0], result, args[1])
        return _wrap_views(tracer, entry, tensors, views, result)
    if entry.name == "einsum" and len(views) == 1 and views[0].read() in leaves:
        return Proxy.of(_view_or_copy(tracer, entry, views[0], result))
    if in_place:
        check_overlap(views[0], views[1:])
        _store(tracer, views[0], result, entry.name)
        return tensors[0]
    if _returns_its_argument(entry, views, leaves, result, kwargs):
        return tensors[0]

    def wrap(item: Any) -> Any:
        if isinstance(item, Expr):
            return tracer.numbers.from_size(item)
        if not isinstance(item, Value):
            return item
        if not isinstance(item.type, TensorType):
            return tracer.numbers.from_value(item)
        shared = any(item is other for other in seen)
        seen.append(item)
        layout = entry.relayout(item, *positional, **named) if entry.relayout else entry.layout
        rule = functools.partial(_order, layout, item.sizes, kwargs.get("memory_format"))
        operands = [] if layout == "contiguous" else views
        return Proxy.of(
            allocate_after(ops.clone(item) if shared else item, Arrangement(operands, rule))
        )

    seen = list(leaves)
    return map_leaves(wrap, result)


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


def preserved_order(memory_format: Any, layouts: list[Layout]) -> Order | None:
    if memory_format in (None, torch.preserve_format):
        return layouts[0].order
    return format_order(len(layouts[0].sizes), memory_format)


def _order(layout: Any, sizes: Sequence[Size], wanted: Any, layouts: list[Layout]) -> Order | None:
    rank = len(sizes)
    if callable(layout):
        formats = [channels_order(len(x.sizes), [x]) is not None for x in layouts]
        layout = layout(list(map(Arranged, (x.order for x in layouts), formats)))
    if isinstance(layout, tuple):
        return layout
    if layout in ("preserve", "cast") and layouts and len(layouts[0].sizes) == rank:
        return preserved_order(wanted, layouts)
    if wanted is not None:
        return format_order(rank, wanted)
    if layout in ("pointwise", "reflected"):
        return pointwise_order(sizes, layouts[::-1] if layout == "reflected" else layouts)
    if layout == "channels":
        return channels_order(rank, layouts)
    if layout == "columns" and rank >= 2:
        return *range(rank - 2), rank - 1, rank - 2
    return None


# Views.


def _wrap_views(
    tracer: Tracer,
    entry: Decomposition,
    tensors: list[torch.Tensor],
    sources: list[View],
    result: Any,
) -> Any:
    def wrap(at: int, value: Value) -> torch.Tensor:
        at = at if entry.name in _VIEWS_OF_EACH_ARGUMENT else 0
        if entry.name in _MAY_RETURN_ITS_ARGUMENT and value is sources[at].read():
            return tensors[at]
        view = _view_or_copy(tracer, entry, sources[at], value)
        view.one_of_many |= entry.name in _MAKES_MANY_VIEWS
        return Proxy.of(view)

    if isinstance(result, Value):
        return wrap(0, result)
    return tuple(wrap(at, value) for at, value in enumerate(result))


def _wrap_subscript(
    tracer: Tracer, entry: Decomposition, source: View, result: Value, index: Any
) -> Proxy:
    view = _view_or_copy(tracer, entry, source, result)
    first, *others = index if isinstance(index, tuple) and index else (index,)
    picks_rows = view.parent is None and not others and isinstance(first, (torch.Tensor, list))
    if picks_rows and result.rank == source.type.rank:  # The other dimensions keep their order.
        view = allocate_after(result, Arrangement([source], _rows_outermost))
    proxy = Proxy.of(view)
    proxy._index = index
    return proxy


def _rows_outermost(layouts: list[Layout]) -> Order:
    return 0, *(dim for dim in layouts[0].order if dim)


def _view_or_copy(tracer: Tracer, entry: Decomposition, source: View, value: Value) -> View:
    steps = steps_between(source.read(), value)
    if steps is None:
        return allocate(value)

    def viewed(layout: Layout | None) -> Layout | None:
        """None where eager has to copy."""
        if entry.name == "ravel" and layout and not layout.has_format(facts(), _CONTIGUOUS):
            return None
        for step in steps:
            layout = layout and layout_after(layout, step)
        return layout

    if (layout := viewed(source.layout)) is not None:
        view = source.derive(steps, value if steps else own_value(value), layout)
    elif entry.name in _NEVER_COPIES:
        raise ShapeError("the view's sizes do not fit the tensor's strides; use `reshape`")
    else:
        view = allocate(ops.clone(value))
    if any(step.emit is ops.reshape for step in steps):
        tracer.rival_layouts.rely_on(source, lambda rival: viewed(rival) is None, view)
    return view


def rebind(x: torch.Tensor, view: View, what: str) -> torch.Tensor:
    """Make `x` stand for `view` from now on."""
    if not isinstance(x, Proxy) or x._block is not builder().block:
        raise Unsupported(f"`{what}` changes a tensor that was made outside the function or loop")
    x._view, x._index = view, Proxy._index
    return x


# Writes.


def overwrite(tracer: Tracer, view: View, new: Value) -> None:
    """Store contents that owe nothing to the old ones, whose gradient is then zeros, not None."""
    taped = torch.is_grad_enabled()
    if taped and view.type.requires_grad and view.type.numel == view.storage.whole.type.numel:
        new = ops.where(True, new, view.read())
    tracer.memory.write(view, new, taped)


def _store(tracer: Tracer, view: View, result: Value, name: str) -> None:
    """Write an op's result to one of its arguments, with eager's checks."""
    kind = view.type
    if not torch.can_cast(result.dtype, kind.dtype):
        raise ShapeError(f"the {result.dtype} result of {name} cannot be stored in {kind.dtype}")
    if result.rank != kind.rank or result.device != kind.device:
        raise ShapeError(f"the result of {name}, {result.type}, cannot be stored in {kind}")
    for have, want in zip(result.sizes, kind.sizes, strict=True):
        facts().require_equal(have, want, f"the sizes of the result of {name} and of its target")
    if name.endswith("_") and not name.endswith("__"):
        overwrite(tracer, view, ops.to(result, kind.dtype))
    else:
        tracer.memory.write(view, ops.to(result, kind.dtype), torch.is_grad_enabled())


def _call_with_out(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    out = kwargs.pop("out")
    targets = leaves_of(out)
    tensors = [x for x in leaves_of((args, kwargs)) if isinstance(x, torch.Tensor)]
    if torch.is_grad_enabled() and any(tracer.type_of(x).requires_grad for x in tensors + targets):
        raise RuntimeError("functions with out= arguments do not support differentiation")
    if not tensors:
        kind = tracer.type_of(targets[0])
        kwargs = {"dtype": kind.dtype, "device": kind.device, **kwargs}
    with torch._C._DisableAutocast():
        result = dispatch(tracer, function, args, kwargs)
    entry = BY_FUNCTION.get(function)
    for target, part in zip(targets, leaves_of(result), strict=True):
        view, new = tracer.view_of(target), tracer.view_of(part)
        if view.type.dtype != new.type.dtype and not (entry and entry.layout == "pointwise"):
            raise Unsupported("the dtype of an `out=` tensor is not that of the result")
        if facts().proves_equal(view.type.sizes, new.type.sizes):
            check_overlap(view, [tracer.view_of(x) for x in tensors])
            _store(tracer, view, new.read(), name_of(function))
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
    tracer.bodies.append(function)
    try:
        with tracer.resumed():
            return _without_dispatch(function)(*args, **kwargs)
    finally:
        tracer.bodies.pop()


@functools.cache
def _without_dispatch(function: types.FunctionType) -> types.FunctionType:
    """A copy of the function that runs its body, where the original would hand us the call."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**function.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    copy = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
