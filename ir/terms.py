"""Short spellings for what formulas, rewrites and decompositions emit most."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.ir import ops
from autodiff.ir.graph import Value
from autodiff.ir.ops.views import replace_at
from autodiff.ir.types import TensorType


def filled(kind: TensorType, value: Any) -> Value:
    return ops.full(kind.sizes, value, kind.dtype, kind.device)


def zeros_like(x: Value) -> Value:
    return filled(x.type, 0)


def unsqueeze(x: Value, dim: int) -> Value:
    return ops.reshape(x, (*x.sizes[:dim], 1, *x.sizes[dim:]))


def squeeze(x: Value, dim: int) -> Value:
    return ops.reshape(x, replace_at(x.sizes, dim))


def move_dim(x: Value, source: int, target: int) -> Value:
    order = [dim for dim in range(x.rank) if dim != source]
    order.insert(target, source)
    return ops.permute(x, order)


def matrix_transpose(x: Value) -> Value:
    return move_dim(x, x.rank - 1, x.rank - 2)


def stack(parts: Sequence[Value], dim: int = 0) -> Value:
    return ops.concat(*[unsqueeze(part, dim) for part in parts], dim=dim)


def positions(x: Value, dim: int) -> Value:
    """Each element's index along `dim`, shaped to broadcast against `x`."""
    shape = [size if at == dim else 1 for at, size in enumerate(x.sizes)]
    return ops.reshape(ops.iota(x.sizes[dim], x.device), shape)
