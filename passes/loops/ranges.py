"""The least and the most that an integer made of loop indices can be."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from autodiff.ir import ops
from autodiff.ir.control import UNBOUNDED, Loop
from autodiff.ir.graph import Value
from autodiff.ir.ops.registry import Op
from autodiff.ir.sizes import Expr, Size, size_max, size_min
from autodiff.ir.types import ScalarType

_DEEPEST = 12  # Operations in one expression.


class Ends(NamedTuple):
    """Both ends are included."""

    low: Size
    high: Size


def range_of(value: Value, depth: int = _DEEPEST) -> Ends | None:
    if value.is_constant:
        return Ends(value.literal, value.literal) if type(value.literal) in (int, Expr) else None
    if not isinstance(value.type, ScalarType) or value.dtype != torch.int64 or not depth:
        return None
    if (node := value.node) is None:
        return _range_of_index(value, depth)
    if node.op not in _MONOTONIC or (node.op in (ops.add, ops.sub) and node.args[2] != 1):
        return None
    operands = node.inputs[1:] if node.op is ops.where else node.inputs[:2]
    ranges = [ends for operand in operands if (ends := range_of(operand, depth - 1))]
    return _MONOTONIC[node.op](*ranges) if len(ranges) == len(operands) else None


def _range_of_index(value: Value, depth: int) -> Ends | None:
    owner = value.block.node
    if owner is None or owner.op is not ops.loop or value is not Loop(owner).index:
        return None
    trips = range_of(Loop(owner).limit, depth - 1)
    return Ends(0, trips.high - 1) if trips and trips.high != UNBOUNDED else None


def _number(ends: Ends) -> int | None:
    return ends.low if isinstance(ends.low, int) and ends.low == ends.high else None


def _product(x: Ends, y: Ends) -> Ends | None:
    for scaled, factor in (x, _number(y)), (y, _number(x)):
        if factor is not None:
            return Ends(*(end * factor for end in scaled[:: 1 if factor >= 0 else -1]))
    return None


def _quotient(x: Ends, y: Ends) -> Ends | None:
    divisor = _number(y) or 0
    return Ends(x.low // divisor, x.high // divisor) if divisor > 0 else None


_MONOTONIC: dict[Op, Callable[..., Ends | None]] = {
    ops.add: lambda x, y: Ends(x.low + y.low, x.high + y.high),
    ops.sub: lambda x, y: Ends(x.low - y.high, x.high - y.low),
    ops.neg: lambda x: Ends(-x.high, -x.low),
    ops.mul: _product,
    ops.floor_divide: _quotient,
    ops.maximum: lambda x, y: Ends(*map(size_max, x, y)),
    ops.minimum: lambda x, y: Ends(*map(size_min, x, y)),
    ops.where: lambda x, y: Ends(size_min(x.low, y.low), size_max(x.high, y.high)),
}
