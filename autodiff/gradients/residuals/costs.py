"""What it costs to save a value, and to compute it again, in hundredths of a saved byte.

Saving costs its bytes, so a cut is never larger than what the formulas read directly.
"""

from collections.abc import Sequence

from autodiff.ir import ops
from autodiff.ir.control import Loop
from autodiff.ir.estimates import TYPICAL_SIZE, estimate
from autodiff.ir.graph import Block, Node, Value
from autodiff.ir.ops.registry import (
    INLINE,
    POINTWISE,
    PRODUCT,
    REDUCTION,
    TRANSCENDENTAL_COST,
    VIEW,
)
from autodiff.ir.types import ScalarType, TensorType, Type, is_complete
from autodiff.passes.min_cut import NEVER
from autodiff.passes.segments import can_run_again

_BYTE = 100
_COPIED_BYTE = 102  # A view or a step's value needs a copy that its source does not.
LAST_RESORT = NEVER >> 20
_MOST_BYTES = 1 << 62  # Guessed trips multiply with depth, and must stay below those.

# The cost of arithmetic for each byte of its result: of a cheap op, and of a transcendental one.
# The less time a saved byte takes, the dearer arithmetic is beside it.
_TINY, _BESIDE_CALL_OVERHEAD = 4096, (1, 2)
_CACHED, _BESIDE_CACHE = 1 << 20, (5, 150)
_BESIDE_MEMORY = (2, 25)
_STORING = 75  # A value that a product reads is written to memory even if it is recomputed.


def _repeats(block: Block) -> int:
    """About how many times the block runs."""
    node = block.node
    if node is None or node.block is None:
        return 1
    trips = Loop(node).trips if node.op is ops.loop else 1
    steps = TYPICAL_SIZE if isinstance(trips, Value) else max(estimate(trips), 1)
    return _repeats(node.block) * steps


def _total_bytes(value: Value, kind: Type | None = None) -> int:
    kind = kind or value.type
    if not isinstance(kind, (TensorType, ScalarType)):
        return 1
    total = max(estimate(kind.numel), 1) * kind.dtype.itemsize * _repeats(value.block)
    return min(total, _MOST_BYTES)


def save_cost(value: Value, padded: Type | None = None) -> int:
    kind = padded or value.type
    if not isinstance(kind, (TensorType, ScalarType)) or not is_complete(kind):
        return NEVER
    copied = value.block.node is not None or (value.op is not None and VIEW in value.op.traits)
    return _total_bytes(value, kind) * (_COPIED_BYTE if copied else _BYTE) + 1


class RecomputeCosts:
    """The cost of running each forward node again, for the sake of these reverse nodes."""

    def __init__(self, reverse: Sequence[Node]) -> None:
        products = (node for node in reverse if PRODUCT in node.op.traits)
        self._stored = {_source(value).node for node in products for value in node.inputs}
        # To find which element a maximum came from, its operand must match it to the last bit.
        tests = (node for node in reverse if node.op is ops.eq or node.op is ops.ne)
        compared = [_source(value).node for node in tests for value in node.inputs]
        picks = [n for n in compared if n and n.op.traits.isdisjoint((INLINE, PRODUCT))]
        self._exact = {_source(value).node for node in picks for value in node.inputs}

    def must_match(self, node: Node) -> bool:
        """Whether a maximum is taken of its result, and then looked for in it."""
        return node in self._exact

    def of(self, node: Node) -> int:
        if not can_run_again(node):
            return NEVER << 1
        if _only_passes_on(node):
            return 0
        # A number read from a tensor may choose a branch, which must be the same both ways.
        rounds = not node.op.traits.isdisjoint((POINTWISE, REDUCTION))
        if node.op is ops.item or (node in self._exact and rounds):
            return LAST_RESORT
        if not node.blocks and not any(isinstance(v.type, TensorType) for v in node.outputs):
            return 1
        reduces = REDUCTION in node.op.traits
        if not reduces and INLINE not in node.op.traits:
            return LAST_RESORT
        worked = _total_bytes(node.inputs[0] if reduces else node.outputs[0])
        slow = node.op.cost >= TRANSCENDENTAL_COST or node.op is ops.gather
        if worked <= _TINY and node.outputs[0].block.node is None:
            return worked * _BESIDE_CALL_OVERHEAD[slow]
        if reduces:
            return worked * _BYTE
        rates = _BESIDE_CACHE if worked <= _CACHED else _BESIDE_MEMORY
        return worked * (rates[slow] + _STORING * (node in self._stored))


def _only_passes_on(node: Node) -> bool:
    return VIEW in node.op.traits or node.op in (ops.detach, ops.clone, ops.custom_gradient)


def _source(value: Value) -> Value:
    """The tensor that `value` is a view of, or itself."""
    while value.node is not None and VIEW in value.node.op.traits:
        value = value.node.inputs[0]
    return value
