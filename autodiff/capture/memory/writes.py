"""Changing a tensor in place, with the checks that eager makes first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.autograd import forward_mode
from autodiff.capture.memory.layouts import Layout
from autodiff.capture.memory.storage import View
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.proxy import Proxy
from autodiff.ir import ops
from autodiff.ir.builder import builder, facts
from autodiff.ir.errors import ShapeError
from autodiff.ir.graph import Value
from autodiff.ir.sizes import product

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer


def rebind(x: torch.Tensor, view: View, what: str) -> torch.Tensor:
    """Make `x` stand for `view` from now on."""
    if not isinstance(x, Proxy) or x._block is not builder().block:
        raise Unsupported(f"`{what}` changes a tensor that was made outside the function or loop")
    x._view, x._index = view, Proxy._index
    return x


def overwrite(tracer: Tracer, view: View, new: Value) -> None:
    """Store contents that owe nothing to the old ones, whose gradient is then zeros, not None."""
    taped = torch.is_grad_enabled()
    if taped and view.type.requires_grad and view.type.numel == view.storage.whole.type.numel:
        new = ops.where(True, new, view.read())
    elif view.parent is not None:
        new = as_part(new)
    tracer.memory.write(view, new, taped)


def as_part(new: Any) -> Any:
    """What is written into a larger tensor, whose tangent keeps its dtype: `tangent_dtypes.py`."""
    if forward_mode.is_on() and isinstance(new, Value) and new.type.requires_grad:
        return ops.where(True, new, ops.detach(new))
    return new


def store(tracer: Tracer, view: View, result: Value, name: str) -> None:
    """Write an op's result to one of its arguments, with eager's checks."""
    kind = view.type
    if not torch.can_cast(result.dtype, kind.dtype):
        raise ShapeError(f"the {result.dtype} result of {name} cannot be stored in {kind.dtype}")
    if result.rank != kind.rank or result.device != kind.device:
        raise ShapeError(f"the result of {name}, {result.type}, cannot be stored in {kind}")
    for have, want in zip(result.sizes, kind.sizes, strict=True):
        facts().require_equal(have, want, f"the sizes of the result of {name} and of its target")
    keeps_tangent_dtype = forward_mode.is_on() and not kind.rank  # See `tangent_dtypes.py`.
    if keeps_tangent_dtype or (name.endswith("_") and not name.endswith("__")):
        overwrite(tracer, view, ops.to(result, kind.dtype))
    else:
        tracer.memory.write(view, ops.to(result, kind.dtype), torch.is_grad_enabled())


def check_overlap(target: View, operands: Sequence[Any]) -> None:
    """Eager refuses to read and write memory that partly overlaps, where it can tell."""
    for operand in operands:
        if operand is target or operand.storage.root is not target.storage.root:
            continue
        spans = [_span(view.layout) for view in (target, operand)]
        if spans[0] is None or spans[1] is None:
            continue
        (start, end), (other_start, other_end) = spans[0], spans[1]
        # An assignment drops the leading dimensions, of size 1, that its value has too many.
        extra = max(len(operand.layout.strides) - len(target.layout.strides), 0)
        same = spans[0] == spans[1] and target.layout.strides == operand.layout.strides[extra:]
        if not same and start < other_end and other_start < end:
            raise ShapeError("an op reads and writes memory that partly overlaps")


def _span(layout: Layout) -> tuple[int, int] | None:
    count = product(layout.sizes)
    if isinstance(layout.offset, int) and isinstance(count, int) and layout.is_dense(facts()):
        return layout.offset, layout.offset + count
    return None
