"""Matrix products that a microkernel would be wasted on become a multiplication and a sum.

Those are fused with the ops round them, and leave the layout of their operands free.
"""

import math
from collections.abc import Callable

import torch

from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.estimates import estimate
from autodiff.ir.graph import Graph, Node, Value
from autodiff.ir.shorthands import matrix_transpose, unsqueeze
from autodiff.ir.sizes import Size, fixed_bound
from autodiff.ir.types import CPU
from autodiff.passes.patterns import is_plain, made_by

_TINY = 512  # Multiply-adds of one matrix in a batch.
_SHORT = 6  # Each side of a tiny matrix that many rows are multiplied by.
_MANY = 16  # Matrices or rows, which fill the vectors.


def spell_out_tiny_products(graph: Graph) -> bool:
    """In loops, where the other rewrites would stack their operands for one long product."""

    def is_wanted(node: Node, batch: Size, rows: Size, columns: Size, depth: Size) -> bool:
        assert node.block is not None
        if node.op is ops.bmm:
            is_tiny = estimate(batch) >= _MANY and _most(rows * columns * depth) <= _TINY
        else:
            few, many = sorted((rows, columns), key=estimate)
            is_tiny = estimate(many) >= _MANY and max(_most(few), _most(depth)) <= _SHORT
        return is_tiny and any(outer.op is ops.loop for outer in node.block.enclosing())

    return _spell_out(graph, is_wanted)


def spell_out_thin_products(graph: Graph) -> bool:
    """Those that use each element of their larger matrices once, and so wait for memory."""

    def is_wanted(node: Node, batch: Size, rows: Size, columns: Size, depth: Size) -> bool:
        is_thin = 1 in (rows, columns, depth) or _most(rows * columns * depth) <= _TINY
        return node.op is ops.bmm and is_thin

    return _spell_out(graph, is_wanted)


def _most(size: Size) -> float:
    """The graph serves every call, so a size that is small in this one may not stay so."""
    most = fixed_bound(size)
    return math.inf if most is None else most


def _spell_out(graph: Graph, is_wanted: Callable[..., bool]) -> bool:
    changed = False
    for node in [node for node in graph.walk() if node.op in (ops.mm, ops.bmm) and is_plain(node)]:
        result = node.output
        sizes = (1, *result.sizes, node.inputs[0].sizes[-1])[-4:]
        is_float = result.dtype in (torch.float32, torch.float64)
        if is_float and result.device == CPU and 0 not in sizes:
            if is_wanted(node, *sizes):
                with Builder(node):
                    form = _by_batch if node.op is ops.bmm else _by_rows
                    node.replace_with([form(*node.inputs)])
                changed = True
    return changed


def _multiplied_out(x: Value, y: Value) -> Value:
    if x.sizes[-1] == 1:
        return x * y
    terms = unsqueeze(x, x.rank) * unsqueeze(y, y.rank - 2)
    return ops.sum(terms, [terms.rank - 2])


def _by_rows(x: Value, y: Value) -> Value:
    """The many rows get back the dimensions that were flattened into them."""
    if estimate(x.sizes[0]) < estimate(y.sizes[1]):
        return matrix_transpose(_by_rows(matrix_transpose(y), matrix_transpose(x)))
    rows = _with_batch(x, _batch_of(x, kept=1), kept=1)
    return ops.reshape(_multiplied_out(rows, y), (x.sizes[0], y.sizes[1]))


def _by_batch(x: Value, y: Value) -> Value:
    """The axes follow the larger matrix's, so that the loops of its neighbours match."""
    sizes = (*x.sizes[:2], y.sizes[2])
    source, is_transposed = _unswapped(x if estimate(x.type.numel) > estimate(y.type.numel) else y)
    x, y = (_with_batch(matrix, _batch_of(source, kept=2), kept=2) for matrix in (x, y))
    if is_transposed:
        return ops.reshape(matrix_transpose(_multiplied_out(*map(matrix_transpose, (y, x)))), sizes)
    return ops.reshape(_multiplied_out(x, y), sizes)


def _unswapped(matrix: Value) -> tuple[Value, bool]:
    swap = made_by(matrix, ops.permute)
    return (swap.inputs[0], True) if swap and swap.args[1] == (0, 2, 1) else (matrix, False)


def _batch_of(value: Value, kept: int) -> tuple[Size, ...]:
    """The dimensions that were flattened into its first. The last `kept` were not."""
    reshape = made_by(value, ops.reshape)
    if (
        reshape
        and reshape.inputs[0].rank > kept
        and reshape.inputs[0].sizes[-kept:] == value.sizes[1:]
    ):
        return reshape.inputs[0].sizes[:-kept]
    return value.sizes[:1]


def _with_batch(value: Value, batch: tuple[Size, ...], kept: int) -> Value:
    source, is_transposed = _unswapped(value)
    unflattened = ops.reshape(source, (*batch, *source.sizes[-kept:]))
    return matrix_transpose(unflattened) if is_transposed else unflattened
