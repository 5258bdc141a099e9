"""The gradient of a move between devices. No other op of this family has one."""

from __future__ import annotations

import torch

from autodiff.gradients.formulas.table import Gradients, gradient_of
from autodiff.ir import ops
from autodiff.ir.graph import Value


@gradient_of(ops.to_device)
def to_device_gradient(grad: Value, result: Value, x: Value, device: torch.device) -> Gradients:
    return Gradients(x=ops.to_device(grad, x.device))
