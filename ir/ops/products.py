"""Matrix products. Every other product is decomposed into these."""

from __future__ import annotations

import torch

from autodiff.ir.facts import SizeFacts
from autodiff.ir.ops.registry import PRODUCT, PURE, op
from autodiff.ir.ops.rules import same_device, same_dtype
from autodiff.ir.types import TensorType

_INNER = "the left matrix's columns and the right matrix's rows"


@op("aten::mm(Tensor x, Tensor y) -> Tensor", {PURE, PRODUCT}, torch.mm)
def mm(sizes: SizeFacts, x: TensorType, y: TensorType) -> TensorType:
    (rows, inner), (depth, columns) = x.sizes_of_rank(2), y.sizes_of_rank(2)
    sizes.require_equal(inner, depth, _INNER)
    return TensorType((rows, columns), same_dtype(x, y), same_device(x, y))


@op("aten::bmm(Tensor x, Tensor y) -> Tensor", {PURE, PRODUCT}, torch.bmm)
def bmm(sizes: SizeFacts, x: TensorType, y: TensorType) -> TensorType:
    (batch, rows, inner), (others, depth, columns) = x.sizes_of_rank(3), y.sizes_of_rank(3)
    sizes.require_equal(batch, others, "the batch sizes")
    sizes.require_equal(inner, depth, _INNER)
    return TensorType((batch, rows, columns), same_dtype(x, y), same_device(x, y))
