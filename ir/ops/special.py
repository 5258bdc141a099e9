"""Special functions that have a formula but no kernel: torch computes their values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autodiff.ir.facts import SizeFacts
from autodiff.ir.ops.registry import COSTLY, PURE, Op, declare, op
from autodiff.ir.ops.rules import broadcast, same_device, same_dtype
from autodiff.ir.types import TensorType


def _elementwise(sizes: SizeFacts, *operands: TensorType) -> TensorType:
    shape = broadcast(sizes, (x.sizes for x in operands))
    return TensorType(shape, same_dtype(*operands), same_device(*operands, cpu_scalars=True))


def _special(name: str, operands: str, eager: Callable[..., Any]) -> Op:
    parameters = ", ".join(f"Tensor {operand}" for operand in operands.split())
    return declare(f"aten::{name}({parameters}) -> Tensor", {PURE, COSTLY}, eager, _elementwise)


erfinv = _special("erfinv", "x", torch.erfinv)
erfcx = _special("special_erfcx", "x", torch.special.erfcx)
ndtri = _special("special_ndtri", "x", torch.special.ndtri)
log_ndtr = _special("special_log_ndtr", "x", torch.special.log_ndtr)
i0 = _special("i0", "x", torch.i0)
i0e = _special("special_i0e", "x", torch.special.i0e)
i1 = _special("special_i1", "x", torch.special.i1)
i1e = _special("special_i1e", "x", torch.special.i1e)


@op("aten::polygamma(int order, Tensor x) -> Tensor", {PURE, COSTLY}, torch.polygamma)
def polygamma(sizes: SizeFacts, order: int, x: TensorType) -> TensorType:
    return x
