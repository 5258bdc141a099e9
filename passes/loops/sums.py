"""Sums over the steps move after the loop, so that no accumulator mixes the rows of a batch.

total += a @ b                one product of the stacks of `a` and `b`
total += scatter(zeros, g)    one scatter of the stack of `g`
total += v.sum(0)             a sum of the stack of `v` if there is one, else of a carried `v`
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from autodiff.ir import ops
from autodiff.ir.builder import Builder, builder, facts
from autodiff.ir.control import Loop, thread
from autodiff.ir.graph import Graph, Node, Value
from autodiff.ir.shorthands import filled, matrix_transpose, move_dim
from autodiff.ir.sizes import Expr, product
from autodiff.ir.types import TensorType
from autodiff.passes.batching import merge_steps, with_rank
from autodiff.passes.dce import erase_unused
from autodiff.passes.loops.accumulators import (
    Accumulator,
    Addend,
    accumulators_of,
    add_to_final,
    keep_terms,
)
from autodiff.passes.loops.analysis import may_run_after, sequence_loops, symbols_bound_in
from autodiff.passes.loops.rows import is_wasteful_to_stack, rows_of
from autodiff.passes.loops.sequences import Sequences, is_checkpointed, outer_copy, varies
from autodiff.passes.patterns import is_plain, made_by
from autodiff.passes.rules.sums import is_plain_sum, scatter_into_zeros, total_of

_LARGEST_FACTOR = 2.0**32
_REARRANGING = (ops.reshape, ops.permute, ops.expand, ops.flip, ops.neg)


class _LinearStep(NamedTuple):
    """A node that is linear in its input number `place`."""

    node: Node
    place: int


class _Summand(NamedTuple):
    """An addend is `core` put through `path`, whose nodes are linear and the same in each step."""

    core: Value
    path: tuple[_LinearStep, ...]  # From the outside in.
    subtracted: bool

    def with_core(self, loop: Loop, core: Value) -> Addend:
        """Emit the addend that another core gives."""
        for node, place in reversed(self.path):
            args = [outer_copy(loop, x) if x.op is ops.full else x for x in node.inputs]
            core = node.op(*args[:place], core, *args[place + 1 :])
        return Addend(core, self.subtracted)


class _Partition(NamedTuple):
    """Which of an accumulator's terms stay in the loop, and which move."""

    accumulator: Accumulator
    kept: list[Addend]
    moved: list[_Summand]


def sum_after_loops(graph: Graph) -> bool:
    return any([_move_sums(loop) for loop in sequence_loops(graph) if may_run_after(loop)])


def _move_sums(loop: Loop) -> bool:
    accumulators = accumulators_of(loop)
    if not accumulators or symbols_bound_in(loop):
        return False
    with Builder(loop.node.next):
        needed = _needed_by_the_rest(loop, accumulators)
        plans = [plan for each in accumulators if (plan := _plan(loop, each, needed))]
        sequences = Sequences(loop)
        # Products and scatters come first, because other sums can use the stacks that they add.
        totals = {
            term.core: total
            for plan in plans
            for term in plan.moved
            if term.core.node not in needed and (total := _contract(sequences, term.core))
        }
        carried: dict[Hashable, Value] = {}
        for accumulator, kept, moved in plans:
            finished = _finish(sequences, moved, totals, carried)
            keep_terms(loop, accumulator, kept)
            add_to_final(loop, accumulator.at, finished, alone=not kept)
    erase_unused(term.value.node for plan in plans for term in plan.accumulator.terms)
    return bool(plans)


def _needed_by_the_rest(loop: Loop, accumulators: list[Accumulator]) -> set[Node]:
    """The nodes that stay in the body whatever becomes of the accumulators."""
    skipped = {node for accumulator in accumulators for node in accumulator.chain}
    needed: set[Node] = set()
    for node in reversed((*loop.body.nodes, loop.body.end)):
        if node not in skipped and (node in needed or not node.outputs):
            needed.update(value.node for value in node.operands() if value.node is not None)
    return needed - skipped


def _plan(loop: Loop, accumulator: Accumulator, needed: set[Node]) -> _Partition | None:
    kept, moved = [], []
    pending = [_Summand(value, (), subtracted) for value, subtracted in reversed(accumulator.terms)]
    while pending:
        term = pending.pop()
        node = term.core.node
        free = node is not None and node.block is loop.body and node not in needed
        if free and node and _is_plain_difference_or_sum(node) and len(term.core.uses) == 1:
            flips = node.op is ops.sub
            pending.append(term._replace(core=node.inputs[1], subtracted=term.subtracted != flips))
            pending.append(term._replace(core=node.inputs[0]))
        elif free and node and (inside := _masked_before_summing(node)) is not None:
            pending.append(term._replace(core=inside))
        elif free and node and (place := _linear_input(loop, node)) is not None:
            path = (*term.path, _LinearStep(node, place))
            pending.append(_Summand(node.inputs[place], path, term.subtracted))
        elif (free and _is_contractible(loop, term.core)) or any(map(_reduces, term.path)):
            moved.append(term)
        else:
            kept.append(term)
    if not moved:
        return None
    # What stays is rebuilt from its core, since its path may have led to moved terms too.
    with Builder(loop.body):
        return _Partition(accumulator, [term.with_core(loop, term.core) for term in kept], moved)


def _masked_before_summing(node: Node) -> Value | None:
    """A sum under one flag for all its elements, as the sum of masked terms."""
    if node.op is not ops.where or node.inputs[0].rank or node.args[2] != 0:
        return None
    total = made_by(node.inputs[1], ops.sum, ops.sum_to_size)
    if total is None or total.block is not node.block or total.output.type != node.output.type:
        return None
    if len(total.output.uses) > 1:
        return None
    with Builder(node):
        return total.op(ops.where(node.inputs[0], total.inputs[0], 0), *total.args[1:])


def _is_plain_difference_or_sum(node: Node) -> bool:
    if node.op is ops.sub and node.args[2:] == [1]:
        return all(x.type.sizes == node.output.sizes and x.rank for x in node.inputs[:2])
    return is_plain_sum(node)


def _linear_input(loop: Loop, node: Node) -> int | None:
    """The input in which the node is linear, if its other inputs are the same in every step."""
    if not is_plain(node) or not node.outputs or not isinstance(node.outputs[0].type, TensorType):
        return None
    if node.op in (*_REARRANGING, ops.sum, ops.sum_to_size):
        return 0
    if node.op in (ops.mul, ops.div) and node.output.dtype in (torch.float32, torch.float64):
        # The factor of a mean.
        place = int(node.op is ops.mul and node.inputs[0].is_constant)
        scaled, factor = node.inputs[place], node.inputs[1 - place].literal
        return place if _is_moderate(factor) and scaled.type == node.output.type else None
    if node.op is not ops.scatter_add and scatter_into_zeros(node.outputs[0]):
        return 1 if all(value.is_constant for value in node.inputs[2:]) else None
    return None


def _is_moderate(factor: Any) -> bool:
    """Whether it may scale a sum instead of each term. Zero, infinity and NaN may not."""
    if isinstance(factor, Expr):
        return facts().proves_at_most(1, factor)
    return isinstance(factor, (int, float)) and 1 / _LARGEST_FACTOR < abs(factor) < _LARGEST_FACTOR


def _reduces(link: _LinearStep) -> bool:
    return link.node.op in (ops.sum, ops.sum_to_size)


def _is_contractible(loop: Loop, core: Value) -> bool:
    if core.node is not None and is_checkpointed(loop, core.node):
        return False
    if made_by(core, ops.mm, ops.bmm, ops.filter_gradient):
        return True
    scatter = scatter_into_zeros(core)
    if scatter is None or scatter.op is ops.scatter_add:
        return scatter is not None
    return bool(rows_of(loop, scatter)) and not is_wasteful_to_stack(loop, scatter.inputs[1])


def _contract(sequences: Sequences, core: Value) -> Value | None:
    """The sum of `core` over all steps, if that is one product or one scatter."""
    loop, node = sequences.loop, core.node
    if node is None or node.block is not loop.body or not _is_contractible(loop, core):
        return None
    builder().location = node.location
    if node.op is ops.mm or node.op is ops.bmm:
        left, right = map(sequences.of, node.inputs)
        return node.op(matrix_transpose(_join_rows(matrix_transpose(left))), _join_rows(right))
    if node.op is ops.filter_gradient:
        images = (merge_steps(sequences.of(value)) for value in node.inputs[:2])
        return ops.filter_gradient(*images, *node.args[2:])
    zeros, source = filled(core.type, 0), sequences.of(node.inputs[1])
    if rows := rows_of(loop, node):
        return rows.write(zeros, source)
    rank = max(index.rank for index in node.inputs[2:])
    indices = [with_rank(sequences.of(index), rank) for index in node.inputs[2:]]
    return ops.scatter_add(zeros, source, *indices)


def _join_rows(stacked: Value) -> Value:
    """The steps' matrices, one below another."""
    stacked = move_dim(stacked, 0, stacked.rank - 3)
    *batch, steps, rows, columns = stacked.sizes
    return ops.reshape(stacked, (*batch, product((steps, rows)), columns))


def _finish(
    sequences: Sequences,
    terms: list[_Summand],
    totals: dict[Value, Value],
    carried: dict[Hashable, Value],
) -> list[Addend]:
    """Each term's sum over all steps. Terms with like paths share one carried value."""
    loop, finished = sequences.loop, []
    alike: dict[Hashable, list[_Summand]] = {}
    for term in terms:
        if term.core in totals:
            finished.append(term.with_core(loop, totals[term.core]))
        elif sequences.is_at_hand(term.core) or not varies(loop, term.core):
            total = ops.sum(sequences.of(term.core), [0])
            finished.append(term.with_core(loop, total))
        else:
            path = tuple((n.op, at, *n.inputs[:at], *n.inputs[at + 1 :]) for n, at in term.path)
            alike.setdefault((term.core.sizes, term.subtracted, path), []).append(term)
    for group in alike.values():
        cores = tuple(term.core for term in group)
        if cores not in carried:
            carried[cores] = _carry_sum(loop, cores)
        finished.append(group[0].with_core(loop, carried[cores]))
    return finished


def _carry_sum(loop: Loop, values: tuple[Value, ...]) -> Value:
    """The sum of these values over all steps, in a new carried value."""
    with Builder(loop.body, builder().location) as in_body:
        addend = total_of(values)
    with Builder(loop.node):
        zeros = filled(addend.type, 0)
    total = thread(loop.node, zeros, kind=addend.type)  # Unlike zeros, it may require a gradient.
    with in_body:
        loop.set_updated(total.at, loop.carried[total.at] + addend)
    return total.output
