"""The reverse sweep: it visits nodes last first, and emits the gradient of each.

What it emits reads forward values directly, even those inside a loop or a branch. `Tapes` then
decides how each of them gets there.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Sequence

from autodiff.gradients.control_flow import reverse_branch, reverse_loop
from autodiff.gradients.cotangents import Cotangent, Cotangents, Flag, both, either
from autodiff.gradients.node_gradient import (
    erase_unused,
    inline_derivative,
    input_gradients,
    takes_flags,
)
from autodiff.gradients.supply import supply
from autodiff.gradients.tapes import Reverse, Tapes
from autodiff.ir import ops
from autodiff.ir.builder import Builder, build_block, builder
from autodiff.ir.graph import Block, Node, Value
from autodiff.ir.ops.control import Loop
from autodiff.ir.ops.registry import CONSTANT
from autodiff.ir.ordering import operands_first
from autodiff.ir.terms import zeros_like
from autodiff.passes.dce import must_run
from autodiff.passes.loops.counting import count_trips
from autodiff.passes.requires_grad import active_values, upstream_of


class Sweep:
    """`mirrors` maps each reverse loop body or arm to the forward block that it undoes."""

    def __init__(self, active: Container[Value]) -> None:
        self.active = active
        self.mirrors: dict[Block, Block] = {}
        self.reached: set[Value] = set()

    def run(self, nodes: Sequence[Node], sums: Cotangents) -> None:
        for node in reversed(nodes):
            self.step(node, sums)

    def step(self, node: Node, sums: Cotangents) -> None:
        """Send the cotangents of the node's outputs on to its operands."""
        reached = [output for output in node.outputs if output in sums]
        if not reached:
            return
        self.reached.update(reached)
        with Builder(builder().before, node.location):
            if node.op is ops.loop:
                reverse_loop(self, Loop(node), sums)
            elif node.op is ops.if_:
                reverse_branch(self, node, sums)
            elif node.op is ops.zero_unless:
                incoming, condition = sums[node.output], node.args[1]
                flag = both(incoming.defined, condition)
                sums.add(node.inputs[0], Cotangent(incoming.value, flag))
            elif any(value in self.active for value in node.inputs):
                (_apply_with_flags if takes_flags(node) else self._apply_formula)(node, sums)

    def _apply_formula(self, node: Node, sums: Cotangents) -> None:
        incoming = [sums.get(output) for output in node.outputs]
        flags = list(dict.fromkeys(c.defined for c in incoming if c is not None))
        defined: Flag = functools.reduce(either, flags)
        grads = [c and (c.value if len(flags) == 1 else c.or_zeros()) for c in incoming]
        if defined is not True and any(must_run(n) for b in node.blocks for n in b.nodes):
            gradients = self._only_if(defined, node, grads)
        else:
            gradients = input_gradients(node, grads, self.active)
        zeroed = {c.value for c in incoming if c is not None and c.zeroed and c.defined is defined}
        for value, gradient in gradients:
            if gradient.node is not None and gradient.op is ops.defined_if:
                tensor, condition = gradient.node.inputs
                sums.add(value, Cotangent(tensor, both(defined, condition)))
            else:
                sums.add(value, Cotangent(gradient, defined, gradient in zeroed))

    def _only_if(
        self, defined: Flag, node: Node, grads: Sequence[Value | None]
    ) -> list[tuple[Value, Value]]:
        """A user's derivative with effects must not run for an undefined gradient."""
        then = Block(builder().graph)
        with Builder(then, node.location):
            gradients = input_gradients(node, grads, self.active)
        then.set_results(gradient for _, gradient in gradients)
        otherwise = build_block([], lambda: [zeros_like(value) for value, _ in gradients])
        types = [value.type for value, _ in gradients]
        outputs = builder().insert(ops.if_, [defined], types, [then, otherwise]).outputs
        return [(value, output) for (value, _), output in zip(gradients, outputs, strict=True)]


def _apply_with_flags(node: Node, sums: Cotangents) -> None:
    incoming = [sums.get(output) for output in node.outputs]
    grads = [cotangent and cotangent.or_zeros() for cotangent in incoming]
    defined = [cotangent is not None and cotangent.defined for cotangent in incoming]
    targets, results = node.inputs[len(grads) :], inline_derivative(node, grads, defined)
    for target, gradient, flag in zip(targets, results, results[len(targets) :], strict=False):
        # The sweep with every gradient defined plans what is saved for all the others, so a
        # gradient is dropped here only if it is None whatever is defined.
        sums.add(target, Cotangent(gradient, _settled(flag) is True or flag.literal))


def _settled(flag: Value) -> Flag:
    """A flag's value, if the branches that choose it have constant conditions."""
    node = flag.node
    if node is None or node.op is not ops.if_:
        return flag.literal
    condition = _settled(node.inputs[0])
    if not isinstance(condition, bool):
        return flag
    return _settled(node.blocks[not condition].results[node.outputs.index(flag)])


def count_active_loops(active: Iterable[Value]) -> None:
    """Tapes have a length, so a `while` loop that is differentiated is counted first."""
    loops = {value.node: None for value in active if value.node and value.op is ops.loop}
    for node in loops:
        count_trips(Loop(node))


def nodes_between(outputs: Iterable[Value], active: Container[Value]) -> list[Node]:
    """The nodes of the active values that `outputs` are computed from, operands first."""

    def makers(values: Iterable[Value]) -> list[Node]:
        return [value.node for value in values if value.node and value in active]

    return operands_first(makers(outputs)[::-1], lambda node: makers(node.operands()))


def nodes_since(mark: Node) -> list[Node]:
    """What the current builder has emitted since `mark` was the node in front of it."""
    found = []
    node = builder().before.previous
    while node is not mark and node is not builder().block.end:
        if node.op is not CONSTANT:
            found.append(node)
        node = node.previous
    return found[::-1]


def backpropagate(
    outputs: Sequence[Value], cotangents: Sequence[Value | None], inputs: Sequence[Value]
) -> list[Value | None]:
    """Emit the gradients of `inputs`, with the current builder. None means no dependence.

    Raises `NotImplementedError` where the gradient would have to pass through the earlier steps
    of a loop that is still being written.
    """
    upstream = upstream_of(outputs)
    active = active_values(inputs, upstream)
    _refuse_earlier_steps(upstream, inputs)
    count_active_loops(value for value in upstream if value in active)
    nodes = nodes_between(outputs, active)
    sweep, sums = Sweep(active), Cotangents(active)
    mark = builder().before.previous
    for output, cotangent in zip(outputs, cotangents, strict=True):
        sums.add(output, None if cotangent is None else Cotangent(cotangent))
    sweep.run(nodes, sums)
    gradients = [_asserted(sums[value]) if value in sums else None for value in inputs]
    erase_unused(nodes_since(mark), {value for value in gradients if value is not None})
    if sweep.mirrors:
        reverse, tapes = Reverse(nodes_since(mark), sweep.mirrors), Tapes()
        tapes.extend(reverse)
        supply(reverse, tapes)
    return gradients


def _asserted(cotangent: Cotangent) -> Value:
    """The caller is promised a tensor, so a run in which eager would give None must fail."""
    if cotangent.defined is not True:
        ops.assert_(cotangent.defined, message="a differentiated tensor was not used in this run")
    return cotangent.value


def _refuse_earlier_steps(upstream: Iterable[Value], inputs: Sequence[Value]) -> None:
    open_blocks: list[Block] = []
    level: Builder | None = builder()
    while level is not None and level.graph is builder().graph:
        open_blocks.append(level.block)
        level = level.outer
    for value in upstream:
        if value.node is None and value.type.requires_grad and value.block in open_blocks:
            depth = open_blocks.index(value.block)
            outside = set(open_blocks[depth:]) - {value.block}
            if any(wanted.block in outside for wanted in inputs):
                raise NotImplementedError("the gradient would pass through a loop's earlier steps")
