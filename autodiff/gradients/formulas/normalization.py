"""Gradients of softmax and standardisation."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from autodiff.gradients.formulas.table import Gradients, gradient_of
from autodiff.ir import ops
from autodiff.ir.graph import Value
from autodiff.ir.ops.composites import widen
from autodiff.ir.ops.reductions import average, count_of, keep_dims


@gradient_of(ops.softmax)
def softmax_gradient(grad: Value, result: Value, x: Value, dim: int) -> Gradients:
    grad, y = widen(grad), widen(result)
    return Gradients(x=y * (grad - ops.sum(grad * y, [dim], True)))


@gradient_of(ops.log_softmax)
def log_softmax_gradient(grad: Value, result: Value, x: Value, dim: int) -> Gradients:
    grad = widen(grad)
    return Gradients(x=grad - widen(result).exp() * ops.sum(grad, [dim], True))


@gradient_of(ops.logsumexp, ops.plain_logsumexp)
def logsumexp_gradient(
    grad: Value, result: Value, x: Value, dims: Sequence[int], keepdim: bool
) -> Gradients:
    return Gradients(x=keep_dims(grad, x, dims) * (x - keep_dims(result, x, dims)).exp())


@gradient_of(ops.standardize)
def standardize_gradient(
    grads: Sequence[Value | None], results: Sequence[Value], x: Value, dims: Sequence[int], eps: Any
) -> Gradients:
    """It does not read `x`: a scale applied to the result needs the result saved anyway."""
    grad, mean_grad, variance_grad, rstd_grad = grads
    y, _, _, rstd = results
    count = count_of(x, dims)
    parts = []
    if grad is not None:
        parts.append((grad - average(grad, dims) - y * average(grad * y, dims)) * rstd)
    if mean_grad is not None:
        parts.append(ops.expand(mean_grad / count, x.sizes))
    if variance_grad is not None:
        parts.append(y * (variance_grad * 2 / rstd / count))
    if rstd_grad is not None:
        parts.append(y * (-rstd_grad * (rstd * rstd) / count))
    return Gradients(x=functools.reduce(operator.add, parts))
