"""Gives a `while` loop, or one that breaks, a trip count that is known before it starts."""

from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.cloning import copy_node
from autodiff.ir.control import UNBOUNDED, Loop, drop_outputs, thread
from autodiff.ir.errors import UndecidableError
from autodiff.ir.graph import Value
from autodiff.ir.ops.registry import PURE
from autodiff.ir.sizes import size_max
from autodiff.passes.dce import prune
from autodiff.passes.loops.ranges import range_of

MAX_WHILES = 16
"""Counting copies a loop with those inside it, so a nest's graph grows exponentially."""


def _check_depth(loop: Loop) -> None:
    for node in (node for node in loop.body.walk() if node.op is ops.loop):
        nest = Loop(node).body.enclosing()
        if sum(each.op is ops.loop and Loop(each).can_break for each in nest) > MAX_WHILES:
            raise NotImplementedError(
                f"loops that can stop early are differentiated to {MAX_WHILES} levels of nesting, "
                f"and the one at {node.location} is deeper"
            )


def count_trips(loop: Loop) -> Loop:
    """Make `loop` a counted loop, in place, so that its tapes and stacks have a known length.

    A copy that computes only what the condition and the asserts need runs first and counts its
    trips. Raises `UndecidableError` if the body has an effect that cannot happen twice.
    """
    if loop.is_counted:
        return loop
    _check_depth(loop)
    limit, graph = loop.trips, loop.body.graph
    is_bounded = (
        loop.limit.is_constant and limit != UNBOUNDED and graph.facts.proves_at_most(0, limit)
    )
    most = limit if is_bounded else None
    if not loop.limit.is_constant and (ends := range_of(loop.limit)):
        most = size_max(ends.high, 0)
    symbol = graph.facts.fresh_symbol("trips", low=int(loop.always_runs), high=most)
    with Builder(loop.node):
        count = _run_to_count(loop) if loop.can_break else ops.maximum(limit, 0)
        ops.bind_size(count, size=symbol.size)
    loop.set_trips(symbol.size)
    return loop


def _run_to_count(loop: Loop) -> Value:
    for inner in loop.body.walk():
        if PURE not in inner.op.traits and inner.op not in (ops.assert_, ops.bind_size):
            raise UndecidableError(f"a loop with {inner.kind} in it cannot run twice to be counted")
    copy = Loop(copy_node(loop.node, loop.node, {}))
    drop_outputs(copy.node, copy.stacks)
    with Builder(copy.body):
        count = thread(copy.node, 0, copy.index + 1).output
    prune(copy.node, [count])
    return count
