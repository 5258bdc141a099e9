"""Makes the copies of a `while` loop take the same steps.

Such a loop is run once to count its steps, and again in the backward pass of a loop round it. Each
copy is scheduled by itself, so its sums may be added in another order. A solver that picks its step
size from an error estimate turns that last digit into other steps, and the gradient then mixes two
trajectories. A sum in float64 rounds to the same float32 in any order, all but always.
"""

import torch

from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.control import Loop
from autodiff.ir.graph import Graph, Node
from autodiff.ir.sizes import StepIndex, symbols_of
from autodiff.passes.loops.analysis import loops_in
from autodiff.passes.patterns import is_plain


def widen_replayed_sums(graph: Graph) -> bool:
    bodies = (loop.body for loop in loops_in(graph.block) if _ends_by_data(loop))
    sums = dict.fromkeys(node for body in bodies for node in body.walk() if _is_narrow_sum(node))
    for node in sums:
        with Builder(node):
            total = ops.sum(ops.to(node.inputs[0], torch.float64), *node.args[1:])
            node.replace_with([ops.to(total, torch.float32)])
    return bool(sums)


def _ends_by_data(loop: Loop) -> bool:
    if not loop.is_counted:
        return loop.can_break
    counts = (symbol for symbol in symbols_of(loop.trips) if not isinstance(symbol, StepIndex))
    return not loop.reverse and any(symbol.hint is None for symbol in counts)


def _is_narrow_sum(node: Node) -> bool:
    if node.op is not ops.sum or not is_plain(node):
        return False
    return node.output.dtype == torch.float32 and node.output.device.type in ("cpu", "cuda")
