"""Gradients of the ops that differentiation itself adds."""

from __future__ import annotations

from typing import Any

from autodiff.gradients.formulas.table import Gradients, gradient_of
from autodiff.ir import ops
from autodiff.ir.graph import Value


@gradient_of(ops.autograd_add)
def autograd_add_gradient(grad: Value, result: Value, x: Value, y: Value) -> Gradients:
    return Gradients(x=grad, y=grad)


@gradient_of(ops.defined_if)
def defined_if_gradient(grad: Value, result: Value, gradient: Value, condition: Any) -> Gradients:
    """An undefined result has no users, so `grad` arrives only where `condition` held."""
    return Gradients(gradient=grad)
