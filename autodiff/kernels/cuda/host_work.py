"""Give a GPU loop's Python numbers a loop of their own, on the host.

A kernel could return `time += dt`, or raise for `xs[t + k]`, only by making the host wait. But
such numbers never depend on the device, so the host can work them out by itself first.
"""

from __future__ import annotations

from autodiff.ir import ops
from autodiff.ir.cloning import copy_node
from autodiff.ir.graph import Graph, Node, Value
from autodiff.ir.ops.control import has_effects
from autodiff.ir.symbols import is_barrier
from autodiff.ir.types import CPU
from autodiff.kernels.support import are_on, device_of, nodes_within, uses_triton


def separate_host_work(graph: Graph) -> bool:
    """Leaves dead code in both loops."""
    loops = [node for node in graph.nodes if node.op is ops.loop and _can_separate(node)]
    for loop in loops:
        renamed: dict[Value, Value] = {}
        on_host = copy_node(loop, loop, renamed)
        for old, new in zip(loop.outputs, on_host.outputs, strict=True):
            if are_on(CPU, [old]):
                old.replace_uses(new)
        for check in _checks(loop, on_host=True) + _checks(on_host, on_host=False):
            check.erase()
    return bool(loops)


def _checks(loop: Node, on_host: bool) -> list[Node]:
    asserts = (node for node in nodes_within(loop) if node.op is ops.assert_)
    return [node for node in asserts if are_on(CPU, node.inputs) == on_host]


def _can_separate(loop: Node) -> bool:
    device = device_of(loop)
    if device == CPU or not uses_triton(device):
        return False
    if not _checks(loop, on_host=True) and are_on(device, (v for v in loop.outputs if v.uses)):
        return False
    for node in nodes_within(loop):
        if is_barrier(node):
            return False
        if not node.blocks and node.op is not ops.assert_:
            if has_effects(node) or (device_of(node) != CPU and not are_on(device, node.outputs)):
                return False
    return True
