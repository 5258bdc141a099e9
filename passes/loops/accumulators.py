"""Finds the carried values that only add up terms, such as a weight's gradient or a loss."""

from typing import NamedTuple

import torch

from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.control import Channel, Loop, channel_fed_by
from autodiff.ir.estimates import estimate
from autodiff.ir.graph import Graph, Node, Value
from autodiff.ir.shorthands import filled
from autodiff.ir.types import CPU, TensorType
from autodiff.passes.loops.analysis import loops_in
from autodiff.passes.patterns import is_plain, is_zeros

_SMALL = 64  # Elements.


class Addend(NamedTuple):
    value: Value
    subtracted: bool


class Accumulator(NamedTuple):
    """Carried value number `at` is updated by `chain`, whose nodes each add or subtract a term."""

    at: int
    chain: list[Node]
    terms: list[Addend]


def accumulators_of(loop: Loop) -> list[Accumulator]:
    found = (_follow(loop, at) for at in range(len(loop.carried)))
    return [accumulator for accumulator in found if accumulator is not None]


def _follow(loop: Loop, at: int) -> Accumulator | None:
    total, found = loop.carried[at], Accumulator(at, [], [])
    if not isinstance(total.type, TensorType) or total.dtype == torch.bool:
        return None
    while len(total.uses) == 1:
        ((node, place),) = total.uses
        if node is loop.body.end:
            comes_round = channel_fed_by(node, place) == Channel(loop.node, at)
            return found if found.chain and comes_round else None
        adds = node.op is ops.add or (node.op is ops.sub and place == 0)
        if not adds or node.block is not loop.body or node.args[2:] != [1] or not is_plain(node):
            break
        term = node.inputs[1 - place]
        if not isinstance(term.type, TensorType) or term.dtype != total.dtype:
            break
        if term.device != total.device:
            break
        found.chain.append(node)
        found.terms.append(Addend(term, node.op is ops.sub))
        total = node.output
    return None


def keep_terms(loop: Loop, accumulator: Accumulator, kept: list[Addend]) -> None:
    """Leave only these terms in the loop."""
    with Builder(loop.body, accumulator.chain[0].location):
        loop.set_updated(accumulator.at, _add_up(loop.carried[accumulator.at], kept))
    for node in reversed(accumulator.chain):
        node.erase()


def add_to_final(loop: Loop, at: int, terms: list[Addend], alone: bool) -> None:
    """Add what was summed after the loop. If `alone`, the loop adds nothing itself."""
    final = loop.finals[at]
    uses = list(final.uses)
    total = loop.initials[at] if alone else final
    (first, subtracted), *rest = terms
    if is_zeros(total) and not subtracted:
        total, terms = ops.expand(first, final.sizes), rest
    total = _add_up(total, terms)
    for node, place in uses:
        node.set_input(place, total)


def restart_inner_sums(graph: Graph) -> bool:
    """A small sum over a nest of loops is made row by row, so that no row waits for another's."""
    changed = False
    for loop in loops_in(graph.block):
        outer = loop.node.block and loop.node.block.node
        for at, _, _ in accumulators_of(loop) if outer and outer.op is ops.loop else ():
            initial, final = loop.initials[at], loop.finals[at]
            is_small = estimate(initial.type.numel) <= _SMALL and initial.device == CPU
            if is_small and initial.dtype.is_floating_point and initial.op is not ops.full:
                uses = list(final.uses)
                with Builder(loop.node):  # Of the zeros, only -0.0 changes no sum.
                    nothing = filled(final.type, -0.0)
                Channel(loop.node, at).feed(lambda source: source, [nothing, loop.updated[at]])
                with Builder(loop.node.next):
                    total = initial + final
                for node, place in uses:
                    node.set_input(place, total)
                changed = True
    return changed


def _add_up(total: Value, terms: list[Addend]) -> Value:
    for term, subtracted in terms:
        total = total - term if subtracted else total + term
    return total
