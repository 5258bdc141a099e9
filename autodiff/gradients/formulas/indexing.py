"""Gradients of gathers and scatters."""

from __future__ import annotations

from autodiff.gradients.formulas.table import Gradients, gradient_of
from autodiff.ir import ops
from autodiff.ir.graph import Value
from autodiff.ir.terms import zeros_like


@gradient_of(ops.gather)
def gather_gradient(grad: Value, result: Value, x: Value, *indices: Value) -> Gradients:
    return Gradients(x=ops.scatter_add(zeros_like(x), grad, *indices))


@gradient_of(ops.scatter_put)
def scatter_put_gradient(
    grad: Value, result: Value, x: Value, source: Value, *indices: Value
) -> Gradients:
    return Gradients(
        x=ops.scatter_put(grad, zeros_like(source), *indices), source=ops.gather(grad, *indices)
    )


@gradient_of(ops.scatter_add)
def scatter_add_gradient(
    grad: Value, result: Value, x: Value, source: Value, *indices: Value
) -> Gradients:
    return Gradients(x=grad, source=ops.gather(grad, *indices))
