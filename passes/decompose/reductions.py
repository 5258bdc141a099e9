"""Sums, products, extremes and counts."""

from __future__ import annotations

from typing import Any

import torch

from autodiff.ir import ops
from autodiff.ir.graph import Value
from autodiff.ir.ops.composites import widen
from autodiff.passes.decompose.operands import cast, count_of, folded_dims, require_floating
from autodiff.passes.decompose.table import decomposes


def accumulated(x: Value, dtype: torch.dtype | None) -> Value:
    """Unless told otherwise, integers and bools add up as `Long`."""
    return ops.to(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))


@decomposes("sum")
def total(
    input: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    x = accumulated(input, dtype)
    terms = ops.to(x, torch.int64) if x.dtype == torch.bool else widen(x)
    return ops.to(ops.sum(terms, folded_dims(x, dim), keepdim), x.dtype)


@decomposes("mean")
def mean(
    input: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    x = cast(input, dtype)
    require_floating(x)
    dims = folded_dims(x, dim)
    return ops.to(ops.sum(widen(x), dims, keepdim) / count_of(x, dims), x.dtype)
