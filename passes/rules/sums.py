"""Sums of tensors that are zero but for a slice: the gradients of selects, windows and gathers.

Here alone an added zero is dropped, so that an element which is -0.0 keeps its sign.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

from autodiff.ir import ops
from autodiff.ir.builder import facts
from autodiff.ir.graph import Node, Value
from autodiff.ir.ops.views import replace_at
from autodiff.ir.sizes import Size, substitute, symbols_of
from autodiff.ir.terms import filled
from autodiff.ir.types import TensorType
from autodiff.passes.rewrite import Rules, fits, is_used_once, is_zeros, made_by
from autodiff.passes.rules.pieces import Slot, slot_of, written_rows

TILING = Rules()


def is_plain_sum(node: Node | None) -> bool:
    """Whether the node adds two tensors of its own type, with no broadcast."""
    if node is None or node.op is not ops.add or node.args[2:] != [1]:
        return False
    kind, sizes = node.output.type, facts()
    return isinstance(kind, TensorType) and all(fits(sizes, x.type, kind) for x in node.inputs[:2])


def addends(root: Node) -> list[Value]:
    """The leaves of a tree of sums, from the left; none unless `root` is the tree's root."""
    if not is_plain_sum(root):
        return []
    if is_used_once(root.output) and is_plain_sum(user := root.output.users[0]):
        if user.block is root.block:
            return []
    leaves, pending = [], root.inputs[1::-1]
    while pending:
        value = pending.pop()
        if value.node and is_used_once(value) and is_plain_sum(value.node):
            pending += value.node.inputs[1::-1]
        else:
            leaves.append(value)
    return leaves


def total_of(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


def scatter_into_zeros(value: Value) -> Node | None:
    node = made_by(value, ops.select_scatter, ops.window_scatter, ops.scatter_add)
    return node if node is not None and is_zeros(node.inputs[0]) else None


@TILING.on(ops.add)
def concatenate_tiles(node: Node, *_: Any) -> Value | None:
    """Disjoint slices, each scattered into zeros and then summed, are a concatenation."""
    dense: list[Value] = []
    tiles: dict[Slot, list[Node]] = {}
    for value in addends(node):
        scatter = scatter_into_zeros(value)
        slot = scatter and scatter.op is not ops.scatter_add and slot_of(scatter)
        if scatter and slot:
            tiles.setdefault(slot, []).append(scatter)
        else:
            dense.append(value)
    count = sum(map(len, tiles.values()))
    if count < 2:
        return None
    kind, sums = node.output.type, []
    for layer in _layers(tiles):
        dim = layer[0].dim
        covered = sum(slot.length for slot in layer)
        if len(layer) > 1 and not facts().proves_at_most(2 * covered + 1, kind.sizes[dim]):
            sums.append(_concatenate(kind, {slot: tiles[slot] for slot in layer}))
        else:
            sums += [_scatter_sum(tiles[slot]) for slot in layer]
    return total_of([*dense, *sums]) if len(sums) < count else None


def _sort_key(slot: Slot) -> tuple[int, Size]:
    """Where the slot lies if all symbols are large. The order that this suggests is then proved."""
    return slot.dim, substitute(slot.start, dict.fromkeys(symbols_of(slot.start), 1 << 20))


def _layers(slots: Iterable[Slot]) -> list[list[Slot]]:
    """The slots in groups, within which each comes before the next."""
    layers: list[list[Slot]] = []
    for slot in sorted(slots, key=_sort_key):
        for layer in layers[-8:]:
            if layer[-1].precedes(slot):
                layer.append(slot)
                break
        else:
            layers.append([slot])
    return layers


def _scatter_sum(scatters: list[Node]) -> Value:
    first = scatters[0]
    if len(scatters) == 1:
        return first.output
    if all(scatter.op is first.op for scatter in scatters):
        return first.op(first.inputs[0], total_of(s.inputs[1] for s in scatters), *first.args[2:])
    return ops.window_scatter(
        first.inputs[0], total_of(map(written_rows, scatters)), *first.args[2:4]
    )


def _concatenate(kind: TensorType, tiles: dict[Slot, list[Node]]) -> Value:
    dim = next(iter(tiles)).dim
    parts: list[Value] = []

    def leave_gap(length: Size) -> None:
        if length != 0:
            parts.append(filled(kind.with_sizes(replace_at(kind.sizes, dim, length)), 0))

    end: Size = 0
    for slot, scatters in tiles.items():
        leave_gap(slot.start - end)
        parts.append(total_of(map(written_rows, scatters)))
        end = slot.end
    leave_gap(kind.sizes[dim] - end)
    return ops.concat(*parts, dim=dim)
