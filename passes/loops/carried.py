"""Takes from a loop the carried values and the stacks that it need not compute."""

from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.control import Channel, Loop, drop_outputs
from autodiff.ir.graph import Graph, Value
from autodiff.ir.shorthands import filled
from autodiff.ir.types import INT, ScalarType, TensorType
from autodiff.passes.dce import erase_unused
from autodiff.passes.loops.analysis import is_invariant, loops_in, may_run_after, sequence_loops
from autodiff.passes.loops.rows import rows_of, sliced_input
from autodiff.passes.patterns import made_by


def simplify_loop_outputs(graph: Graph) -> bool:
    changed = False
    for loop in loops_in(graph.block):
        with Builder(loop.node):
            dropped = _carried_elsewhere(loop) | _stacked_elsewhere(loop)
        if dropped:
            drop_outputs(loop.node, dropped)
            changed = True
    return changed


def _carried_elsewhere(loop: Loop) -> set[Value]:
    """Replaces the carried values that have a simpler form, and returns their finals."""
    dropped = set()
    first_with: dict[tuple[Value, Value], tuple[Value, Value]] = {}
    for at, (carried, final) in enumerate(zip(loop.carried, loop.finals, strict=True)):
        initial, updated = Channel(loop.node, at).sources  # As the earlier replacements left them.
        if updated is carried or (updated is initial and is_invariant(loop, updated)):
            found = initial, initial
        elif not carried.uses and is_invariant(loop, updated) and loop.always_runs:
            found = initial, updated
        elif not carried.uses and _is_flag(loop, initial, updated):
            found = initial, ops.where(ops.gt(loop.trips, 0), updated, initial)
        else:
            found = _as_counter(loop, carried, initial, updated) or first_with.setdefault(
                (initial, updated), (carried, final)
            )
        if found[0] is not carried:
            carried.replace_uses(found[0])
            final.replace_uses(found[1])
            dropped.add(final)
    return dropped


def _is_flag(loop: Loop, initial: Value, updated: Value) -> bool:
    """A number that only tells whether the loop has run."""
    number = isinstance(initial.type, ScalarType) and initial.type == updated.type
    return number and loop.is_counted and is_invariant(loop, updated)


def _as_counter(
    loop: Loop, carried: Value, initial: Value, updated: Value
) -> tuple[Value, Value] | None:
    """`i += 1` in terms of the index, so that `xs[i]` is seen to be a moving slice."""
    step = made_by(updated, ops.add, ops.sub)
    if step is None or carried.type != INT or not loop.is_counted or loop.reverse:
        return None
    operand, stride, alpha = step.args
    if operand is not carried or type(stride) is not int or alpha != 1:
        return None
    stride = stride if step.op is ops.add else -stride
    trips = loop.trips if loop.always_runs else ops.maximum(loop.trips, 0)
    final = initial + ops.mul(trips, stride)
    with Builder(loop.body.end.next):
        return initial + loop.index * stride, final


def _stacked_elsewhere(loop: Loop) -> set[Value]:
    """Replaces the stacks that need no loop, or repeat another, and returns them."""
    dropped = set()
    first_of: dict[Value, Value] = {}
    for step, stack in zip(loop.stacked, loop.stacks, strict=True):
        found = _known_stack(loop, step, stack.type) or first_of.setdefault(step, stack)
        if found is not stack:
            stack.replace_uses(found)
            dropped.add(stack)
    return dropped


def _known_stack(loop: Loop, step: Value, kind: TensorType) -> Value | None:
    if step.type.requires_grad and not may_run_after(loop):
        return None
    if source := sliced_input(loop, step):
        whole, rows = source
        return rows.read(whole)
    if (full := made_by(step, ops.full)) and is_invariant(loop, full.inputs[1]):
        return filled(kind, full.inputs[1])
    if step is loop.index:
        return ops.iota(loop.trips, kind.device)
    if not is_invariant(loop, step):
        return None
    return ops.expand(step, kind.sizes) if isinstance(step.type, TensorType) else filled(kind, step)


def stack_written_buffers(graph: Graph) -> bool:
    """A carried buffer that is only written, one new slice in each step, becomes a stack."""
    loops = sequence_loops(graph)
    return any([_stack(loop, at) for loop in loops for at in range(len(loop.carried))])


def _stack(loop: Loop, at: int) -> bool:
    buffer, updated = loop.carried[at], loop.updated[at]
    write = made_by(updated, ops.select_scatter, ops.window_scatter)
    if write is None or list(buffer.uses) != [(write, 0)] or len(updated.uses) != 1:
        return False
    if (rows := rows_of(loop, write)) is None:
        return False
    with Builder(loop.node.next, write.location):
        written = rows.write(loop.initials[at], loop.add_stack(write.inputs[1]))
    loop.finals[at].replace_uses(written)
    loop.set_updated(at, buffer)
    erase_unused([write])
    return True
