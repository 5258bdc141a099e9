"""Gradients of the ops that fold dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.gradients.formulas.table import Gradients, gradient_of
from autodiff.ir import ops
from autodiff.ir.graph import Value
from autodiff.ir.ops.composites import widen
from autodiff.ir.ops.reductions import keep_dims
from autodiff.ir.types import TensorType, is_complete


@gradient_of(ops.sum)
def sum_gradient(
    grad: Value, result: Value, x: Value, dims: Sequence[int], keepdim: bool
) -> Gradients:
    return Gradients(x=ops.expand(keep_dims(grad, x, dims), x.sizes))


@gradient_of(ops.sum_to_size)
def sum_to_size_gradient(grad: Value, result: Value, x: Value, size: Any) -> Gradients:
    known = isinstance(x.type, TensorType) and is_complete(x.type)
    return Gradients(x=ops.expand(grad, x.sizes if known else ops.size(x)))


@gradient_of(ops.prod)
def prod_gradient(
    grad: Value, result: Value, x: Value, dims: Sequence[int], keepdim: bool
) -> Gradients:
    grad, partial = keep_dims(grad, x, dims), x
    for dim in dims:
        grad = grad * ops.product_of_others(partial, dim)
        partial = ops.prod(partial, [dim], True)
    return Gradients(x=grad)


@gradient_of(ops.amax, ops.amin)
def extreme_gradient(
    grad: Value, result: Value, x: Value, dims: Sequence[int], keepdim: bool
) -> Gradients:
    """Ties share the gradient evenly."""
    grad = widen(keep_dims(grad, x, dims))
    winners = ops.to(x.eq(keep_dims(result, x, dims)), grad.dtype)
    return Gradients(x=grad / ops.sum(winners, dims, True) * winners)
