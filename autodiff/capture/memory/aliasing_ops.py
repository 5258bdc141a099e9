"""Functions whose point is which memory their result uses, and those that write to arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F

from autodiff.aten import norms, subscripts
from autodiff.aten.casts import convert
from autodiff.aten.views import drop_leading_ones
from autodiff.capture.memory import writes
from autodiff.capture.memory.layouts import Layout, channels_order, format_order
from autodiff.capture.memory.storage import Arrangement, allocate, allocate_after, stop_gradient
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.tensors import dispatch, results
from autodiff.capture.tensors.ambient import default_device
from autodiff.capture.tensors.arguments import leaves_of, map_leaves, operand
from autodiff.capture.tensors.handlers import HANDLERS, handles
from autodiff.capture.tensors.host import Source, Unsupported
from autodiff.capture.tensors.proxy import Proxy
from autodiff.ir import ops
from autodiff.ir.builder import builder
from autodiff.ir.graph import Value
from autodiff.ir.ops.complex import COMPLEX_DTYPES, is_complex_item
from autodiff.ir.types import CPU

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer


@handles("Tensor.clone", "clone")
def clone(tracer: Tracer, input: torch.Tensor, *, memory_format: Any = None) -> Proxy:
    rule = functools.partial(results.preserved_order, memory_format)
    arrangement = Arrangement([tracer.view_of(input)], rule)
    return Proxy.of(allocate_after(ops.clone(operand(tracer, input)), arrangement))


@handles("Tensor.contiguous")
def contiguous(
    tracer: Tracer, x: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> torch.Tensor:
    def has_format(layout: Layout) -> bool:
        return layout.has_format(tracer.graph.facts, memory_format)

    view = tracer.view_of(x)
    format_order(view.type.rank, memory_format)
    is_kept = has_format(view.layout)
    result = x if is_kept else clone(tracer, x, memory_format=memory_format)
    tracer.rival_layouts.rely_on(tracer.host, view, has_format, tracer.view_of(result))
    return result


@handles("Tensor.copy_")
def copy_(tracer: Tracer, x: torch.Tensor, other: Any, non_blocking: bool = False) -> Any:
    view = tracer.view_of(x)
    if not isinstance(other, torch.Tensor):
        return dispatch.dispatch(tracer, torch.Tensor.fill_, (x, other), {})
    writes.check_overlap(view, [tracer.view_of(other)])
    kind, source = view.type, operand(tracer, other)
    new = convert(source, kind.dtype, kind.device)
    if new is NotImplemented:
        return new
    new = ops.expand(drop_leading_ones(new, kind.rank), kind.sizes)
    writes.overwrite(tracer, view, ops.clone(new))
    return x


@handles("Tensor.__setitem__")
def set_item(tracer: Tracer, x: torch.Tensor, index: Any, value: Any) -> Any:
    view = tracer.view_of(x)
    if isinstance(value, Proxy) and value._view.parent is view and value._index is index:
        return None  # The last step of `x[index] += y`, which has already written through.
    operands = map_leaves(functools.partial(operand, tracer), (x, index, value))
    if view.type.dtype not in COMPLEX_DTYPES and any(map(is_complex_item, operands)):
        return NotImplemented
    operands = (*operands[:2], writes.as_part(operands[2]))
    new = subscripts.assign(*operands)
    if new is NotImplemented:
        return new
    if isinstance(value, torch.Tensor) and tracer.storage_of(value) is view.storage.root:
        picked = dispatch.dispatch(tracer, torch.Tensor.__getitem__, (x, index), {})
        writes.check_overlap(picked._view, [tracer.view_of(value)])
    write = _unpermuted(new).node
    written = [] if write is None else [*write.inputs, *map(_unpermuted, write.inputs)]
    if new is not operands[2] and operands[0] in written:
        tracer.memory.write(view, new, torch.is_grad_enabled())
    else:
        writes.overwrite(tracer, view, ops.clone(new))
    return None


def _unpermuted(value: Value) -> Value:
    return value.node.inputs[0] if value.node and value.op is ops.permute else value


def _keep_statistics(function: Any, normalize: Callable[..., Any]) -> None:
    def handler(tracer: Tracer, *args: Any, **kwargs: Any) -> Proxy:
        operands, named = map_leaves(functools.partial(operand, tracer), (args, kwargs))
        result, *statistics = normalize(*operands, **named)
        names = "input", "running_mean", "running_var"
        given = dict(zip(names, args, strict=False)) | kwargs
        for name, new in zip(names[1:], statistics, strict=True):
            if new is not None:
                view = tracer.view_of(given[name])
                new = ops.to(new, view.type.dtype)
                tracer.memory.write(view, new, taped=False, bumps_version=False)
        layouts = [tracer.view_of(given["input"]).layout] * (normalize is norms.batch_norm)
        return Proxy.of(allocate(result, channels_order(result.rank, layouts)))

    HANDLERS[function] = handler


_keep_statistics(F.batch_norm, norms.batch_norm)
_keep_statistics(F.instance_norm, norms.instance_norm)


@handles("tensor")
def tensor(
    tracer: Tracer,
    data: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Any:
    if not isinstance(data, torch.Tensor) and hasattr(data, "flags") and data.ndim:
        data = from_array(tracer, data)
    order = None
    if isinstance(data, torch.Tensor):
        value, order = ops.clone(stop_gradient(tracer.view_of(data).read())), tracer.order_of(data)
    else:
        value = _from_numbers(tracer, data, dtype)
    value = convert(value, dtype, default_device() if device is None else device)
    if value is NotImplemented:
        raise Unsupported(f"a tensor is made with the dtype {dtype}")
    result = Proxy.of(allocate(value, order))
    return HANDLERS[torch.Tensor.requires_grad_](tracer, result, requires_grad)


def from_array(tracer: Tracer, array: Any) -> torch.Tensor:
    """A numpy array that the function did not make is viewed as a tensor again in each call."""
    converted, source = torch.from_numpy(array), tracer.host.source_of(array)
    if source is None:
        view = allocate(builder().value(converted.clone()))
        tracer.host.note_array(view.storage, array)
        return Proxy.of(view)
    variable = tracer.code.variable()
    binding = f"({variable} := {tracer.code.constant(torch.from_numpy)}({source.code}))"
    tracer.code.require(f"{binding} is not None", f"{source.path} changed")
    tracer.inputs.unwritable.add(
        tracer.inputs.view_of(converted, Source(variable, source.path)).storage
    )
    return converted


def _from_numbers(tracer: Tracer, data: Any, dtype: Any) -> Value:
    leaves = leaves_of(data)
    if not any(isinstance(leaf, (Number, torch.Tensor)) for leaf in leaves):
        return builder().value(torch.tensor(data, dtype=dtype, device="cpu"))

    def sample(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.zeros((), dtype=tracer.type_of(leaf).dtype, device="cpu")
        return leaf.python_type() if isinstance(leaf, Number) else leaf

    def element(leaf: Any) -> Value:
        if not isinstance(leaf, torch.Tensor):
            return ops.full((1,), tracer.numbers.argument(leaf), like.dtype, CPU)
        return convert(
            ops.reshape(stop_gradient(tracer.view_of(leaf).read()), (1,)), like.dtype, CPU
        )

    like = torch.tensor(map_leaves(sample, data), dtype=dtype, device="cpu")
    return ops.reshape(ops.concat(*map(element, leaves), dim=0), tuple(like.shape))


@handles("as_tensor")
def as_tensor(tracer: Tracer, data: Any, dtype: Any = None, device: Any = None) -> Any:
    if not isinstance(data, torch.Tensor):
        return tensor(tracer, data, dtype=dtype, device=device)
    device = default_device() if device is None else device
    return dispatch.dispatch(tracer, torch.Tensor.to, (data,), {"dtype": dtype, "device": device})


@handles("asarray")
def asarray(tracer: Tracer, obj: Any, *, dtype: Any = None, device: Any = None, **more: Any) -> Any:
    if more or isinstance(obj, torch.Tensor):
        raise Unsupported("`torch.asarray` is given a tensor, `copy` or `requires_grad`")
    return tensor(tracer, obj, dtype=dtype, device=device)


@handles("Tensor.new_tensor")
def new_tensor(
    tracer: Tracer, x: torch.Tensor, data: Any, dtype: Any = None, device: Any = None, **more: Any
) -> Any:
    kind = tracer.type_of(x)
    device = kind.device if device is None else device
    return tensor(tracer, data, dtype=dtype or kind.dtype, device=device, **more)


@handles("Tensor.new")
def new(tracer: Tracer, x: torch.Tensor, *args: Any) -> Any:
    is_contents = len(args) == 1 and isinstance(args[0], (Sequence, np.ndarray))
    if is_contents and type(args[0]) is not torch.Size:
        return new_tensor(tracer, x, args[0])
    if any(isinstance(arg, torch.Tensor) for arg in args):
        kinds = [tracer.type_of(each) for each in (x, *args) if isinstance(each, torch.Tensor)]
        if len(args) > 1 or len({(kind.dtype, kind.device) for kind in kinds}) > 1:
            raise Unsupported("`Tensor.new` is given a tensor of another type, or as a size")
        return dispatch.dispatch(tracer, torch.Tensor.__getitem__, (args[0], ...), {})
    return dispatch.dispatch(tracer, torch.Tensor.new_empty, (x, leaves_of(args) or [0]), {})


def _rebinds(name: str) -> None:
    """`unsqueeze_` and its like leave the memory alone, and change what the tensor is."""

    @handles(f"Tensor.{name}_")
    def rebind(tracer: Tracer, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        viewed = dispatch.dispatch(tracer, getattr(torch.Tensor, name), (x, *args), kwargs)
        return writes.rebind(x, viewed._view, f"{name}_")


for _name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims"):
    _rebinds(_name)
