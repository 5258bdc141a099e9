"""The gradient of a counted loop is a counted loop the other way; that of a branch, a branch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.gradients.cotangents import Cotangent, Cotangents, Flag, both, either, in_any_step
from autodiff.ir import ops
from autodiff.ir.builder import Builder, builder, facts
from autodiff.ir.control import If, Loop, insert_branch, insert_loop, thread
from autodiff.ir.graph import Block, Node, Value
from autodiff.ir.shorthands import zeros_like
from autodiff.ir.types import BOOL, INT
from autodiff.passes.loops.rows import Rows, is_wasteful_to_stack, sliced_input

if TYPE_CHECKING:
    from autodiff.gradients.sweep import Sweep


def _or_zeros(cotangent: Cotangent | None, value: Value) -> Value:
    return zeros_like(value) if cotangent is None else cotangent.or_zeros()


def _flag(cotangent: Cotangent | None) -> Flag:
    return False if cotangent is None else cotangent.defined


def reverse_branch(sweep: Sweep, node: Node, sums: Cotangents) -> None:
    """Each arm continues the sums of the values that it reads, and returns those it changed."""
    outer = [value for value in node.operands() if value in sweep.active]
    arms, ends = [Block(builder().graph) for _ in node.blocks], []
    for arm, forward in zip(arms, node.blocks, strict=True):
        sweep.mirrors[arm] = forward
        inner = Cotangents(sweep.active)
        inner.update({value: sums[value] for value in outer if value in sums})
        with Builder(arm, node.location):
            for result, output in zip(forward.results, node.outputs, strict=True):
                inner.add(result, sums.get(output))
            sweep.run(forward.nodes, inner)
        ends.append(inner)
    changed = [v for v in outer if any(end.get(v) is not sums.get(v) for end in ends)]
    reverse = insert_branch(If(node).condition.literal, arms)
    for value in changed:
        totals = []
        for arm, end in zip(arms, ends, strict=True):
            with Builder(arm, node.location):
                totals.append(_or_zeros(end.get(value), value))
        first, second = flags = [_flag(end.get(value)) for end in ends]
        total = thread(reverse, *totals, kind=value.type).output
        defined = first if first is second else thread(reverse, *flags, kind=BOOL).output
        sums[value] = Cotangent(total, defined, zeroed=True)


def reverse_loop(sweep: Sweep, loop: Loop, sums: Cotangents) -> None:
    """Carried values and invariants get carried cotangents; slices of sequences, stacked ones."""
    starts = {
        c: sums[final] for c, final in zip(loop.carried, loop.finals, strict=True) if final in sums
    }
    if not facts().proves_at_most(loop.trips, 0):
        invariants = [value for value in loop.body.free_values() if value in sweep.active]
        starts.update({value: sums[value] for value in invariants if value in sums})
        # Whether each cotangent is defined in every step. A missing one is defined in none.
        always = {v: _flag(starts.get(v)) is True for v in (*starts, *invariants)}
        while True:
            step = _ReverseStep(sweep, loop, always, sums)
            settled = step.always_next()
            if settled == always:
                break
            step.block.discard()
            always = settled
        starts = step.emit(starts, sums)
    for carried, initial in zip(loop.carried, loop.initials, strict=True):
        sums.add(initial, starts.get(carried))


class _Slice(NamedTuple):
    """One step's cotangent for the rows that it read from a sequence."""

    sequence: Value
    visited: Rows
    row: Value  # Zeros where it is not defined.
    defined: Flag


class _ReverseStep:
    """The body of a reverse loop, under an assumption about which cotangents are defined."""

    def __init__(
        self, sweep: Sweep, loop: Loop, always: dict[Value, bool], outer: Cotangents
    ) -> None:
        self.loop, self.always = loop, always
        self.block = block = Block(builder().graph)
        sweep.mirrors[block] = loop.body
        self.index = block.add_parameter(INT)
        self.entering = {
            value: Cotangent(
                block.add_parameter(value.type), sure or block.add_parameter(BOOL), zeroed=True
            )
            for value, sure in always.items()
        }
        self.sums = sums = Cotangents(sweep.active)
        self.slices: list[_Slice] = []
        # Seeded first, a sum reads (accumulator + a) + b, which can be updated in place.
        sums.update({v: c for v, c in self.entering.items() if v.block is not loop.body})
        with Builder(block, loop.node.location):
            for carried, updated in zip(loop.carried, loop.updated, strict=True):
                sums.add(updated, self.entering.get(carried))
            for stack, stacked in zip(loop.stacks, loop.stacked, strict=True):
                if whole := outer.get(stack):
                    sums.add(stacked, whole._replace(value=ops.select(whole.value, 0, self.index)))
            for node in reversed(loop.body.nodes):
                row = sums.get(node.output) if len(node.outputs) == 1 else None
                source = row and sliced_input(loop, node.output)
                if row and source and not is_wasteful_to_stack(loop, row.value):
                    self.slices.append(_Slice(*source, row.or_zeros(), row.defined))
                    sweep.reached.add(node.output)
                else:
                    sweep.step(node, sums)
        sweep.reached.update(value for value in loop.carried if value in sums)

    def always_next(self) -> dict[Value, bool]:
        """The assumption, less what this step fails to keep up for the next."""
        always = dict(self.always)
        for value in self.loop.carried:
            if value in always or value in self.sums:
                always[value] = always.get(value, False) and _flag(self.sums.get(value)) is True
        return always

    def emit(self, starts: dict[Value, Cotangent], outer: Cotangents) -> dict[Value, Cotangent]:
        """Emit the loop, and update `outer`. Returns the cotangents of the initial values."""
        loop = self.loop
        slots = [
            value
            for value, entering in self.entering.items()
            if value.block is loop.body or self.sums[value] is not entering
        ]
        leaving = {value: _flag(self.sums.get(value)) for value in slots}
        flagged = [value for value in slots if self._must_carry_flag(value, leaving)]
        reverse = self._insert_loop(slots, flagged, starts)
        ran = facts().proves_at_most(1, loop.trips) or ops.gt(loop.trips, 0)

        final_flags = dict(zip(flagged, reverse.finals[len(slots) :], strict=True))
        ends = {}
        for value, final in zip(slots, reverse.finals, strict=False):
            flag = _flag(starts.get(value))
            if leaving[value] is True:
                flag = either(flag, ran)
            elif leaving[value] is False:
                flag = ran is not True and both(flag, ops.eq(loop.trips, 0))
            else:
                flag = final_flags.get(value, flag)
            if flag is not False:
                ends[value] = Cotangent(final, flag, zeroed=True)
        outer.update({value: end for value, end in ends.items() if value.block is not loop.body})
        for part, stack in zip(self.slices, reverse.stacks, strict=True):
            placed = part.visited.write(zeros_like(part.sequence), stack)
            defined = ran if part.defined is True else in_any_step(reverse, part.defined)
            outer.add(part.sequence, Cotangent(placed, defined, zeroed=True))
        return ends

    def _insert_loop(
        self, slots: list[Value], flagged: list[Value], starts: dict[Value, Cotangent]
    ) -> Loop:
        """It carries the cotangents of `slots` and the flags of `flagged`, and stacks the rows."""
        loop, block = self.loop, self.block
        parameters: list[Any] = [self.entering[value].value for value in slots]
        parameters += [self.entering[value].defined for value in flagged]
        block.parameters = [self.index, *parameters]
        rows = [part.row for part in self.slices]
        with Builder(block, loop.node.location):
            updated = _carried(self.sums, slots, flagged)
        block.set_results(map(builder().value, [True, *updated, *rows]))

        attributes = {
            name: item
            for name, item in loop.node.attributes.items()
            if name in ("chunks", "recompute")
        }
        attributes.update({} if loop.reverse else {"reverse": True})
        return insert_loop(loop.trips, True, _carried(starts, slots, flagged), block, **attributes)

    def _must_carry_flag(self, value: Value, leaving: dict[Value, Flag]) -> bool:
        flag = self.entering[value].defined
        if not isinstance(flag, Value):
            return False
        passed_on = *leaving.values(), *(part.defined for part in self.slices)
        read = bool(flag.uses) or any(other is flag for other in passed_on)
        return read or isinstance(leaving[value], Value)


def _carried(sums: dict[Value, Cotangent], slots: list[Value], flagged: list[Value]) -> list[Flag]:
    totals = [_or_zeros(sums.get(value), value) for value in slots]
    return [*totals, *(_flag(sums.get(value)) for value in flagged)]
