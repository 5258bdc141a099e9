"""Which loops are faster run twice than taped.

A tape that outgrows the caches goes to memory and back. If steps are cheap, it is quicker to keep
the state only every few steps, and to fill a short tape again from there.
"""

import math
from collections.abc import Callable

from autodiff.ir import ops
from autodiff.ir.control import Loop
from autodiff.ir.graph import Block, Node
from autodiff.ir.ops.registry import CONSTANT, KERNEL, POINTWISE, TRANSCENDENTAL_COST, VIEW
from autodiff.ir.sizes import Size
from autodiff.ir.types import CPU, TensorType
from autodiff.passes.patterns import is_plain

UNCACHED_BYTES = 32 << 20
"""A tape this large has left the cache by the time that it is read."""

_INSTRUCTIONS_PER_BYTE = 2  # As long as it takes to write one to memory and read it back.
_BLOCK_BYTES = 256 << 10  # Of state, that fit the second cache.
_FEWEST_STEPS = 16  # In a block, so that the states that are kept are few.

Number = Callable[[Size], int]


def block_length(loop: Loop, state: int, taped: int, number: Number) -> int | None:
    """The steps between two states that are kept, if that beats tapes of so many bytes."""
    trips, length = number(loop.trips), max(_BLOCK_BYTES // max(state, 1), _FEWEST_STEPS)
    spared = taped - trips // length * state
    if trips < 2 * length or spared < max(UNCACHED_BYTES, taped // 2):
        return None
    return length if trips * _work(loop.body, number) <= spared * _INSTRUCTIONS_PER_BYTE else None


def _work(block: Block, number: Number) -> float:
    """Instructions, with one for each element. Infinite where that is not known."""
    return sum(_node_work(node, number) for node in block.nodes)


def _node_work(node: Node, number: Number) -> float:
    op = node.op
    if op is ops.loop:
        loop = Loop(node)
        return number(loop.trips) * _work(loop.body, number) if loop.is_counted else math.inf
    if op is ops.if_:
        return max(_work(arm, number) for arm in node.blocks)
    if op is CONSTANT or VIEW in op.traits:
        return 0
    tensors = [v for v in (*node.inputs, *node.outputs) if isinstance(v.type, TensorType)]
    if not is_plain(node) or any(value.device != CPU for value in tensors):
        return math.inf
    elements = max((number(value.type.numel) for value in tensors), default=1)
    if op in (ops.mm, ops.bmm):
        return number(node.output.type.numel * node.inputs[0].sizes[-1])
    if KERNEL in op.traits or op in (ops.detach, ops.clone):
        return elements * op.cost
    return elements * TRANSCENDENTAL_COST if op.expansion and POINTWISE in op.traits else math.inf
