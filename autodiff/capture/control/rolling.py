"""Emits the `prim::Loop` for a settled body, and gives Python the state that follows it."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from autodiff.capture.control import jumps
from autodiff.capture.control.branches import placeholder
from autodiff.capture.control.carrying import (
    Growth,
    is_invariant,
    like,
)
from autodiff.capture.control.jumps import Jump
from autodiff.capture.control.templates import ANY, Slot
from autodiff.capture.control.trials import CODE, TRIPS, VALUE, Trials
from autodiff.capture.objects.places import MISSING
from autodiff.capture.tensors.host import Unsupported
from autodiff.ir import ops
from autodiff.ir.builder import builder
from autodiff.ir.errors import Location
from autodiff.ir.graph import Value
from autodiff.ir.ops.control import Loop
from autodiff.ir.sizes import as_symbol, substitute
from autodiff.ir.types import INT, TensorType
from autodiff.passes.loops.analysis import always_runs
from autodiff.passes.loops.counting import count_trips


class RolledLoop:
    def __init__(self, body: Trials) -> None:
        self.body, self.capture = body, body.capture
        self.tracer, self.outside = body.tracer, body.outside
        self.has_leftovers = False  # Whether run-time numbers or copies outlive the loop.

    def emit(self, location: Location) -> Jump | None:
        body = self.body
        capture, tracer, slots = self.capture, self.tracer, body.template.slots
        enters = jumps.goes_on(capture, body.entry)
        is_sure_to_step = body.needs_a_step or location in capture.unrolled
        if is_sure_to_step:
            reason = "a loop that sets a variable takes no step"
            if not capture.guess(enters, True, reason):
                body.block.discard()
                return body.entry and jumps.having_jumped(body.entry)
            if not capture.guess(body.trips is None or body.trips > 0, True, reason):
                body.block.discard()
                return body.entry
        initials = [
            placeholder(slot.type) if slot.samples[0] is ANY else tracer.value_of(slot.samples[0])
            for slot in slots
        ]
        initials += [storage.read() for storage in body.storages]
        for entry in body.carried.values():
            if entry.joined is not None and entry.joined.depth:
                initials.append(entry.joined.last_rows(tracer.value_of(entry.samples[0])))
        types = [parameter.type for parameter in body.block.parameters[1:]]
        inputs = [body.limit, tracer.value_of(enters), *initials]
        loop = Loop(builder().insert(ops.loop, inputs, types, [body.block]))
        loop.node.location = location
        if body.stacked and not loop.is_counted:
            if capture.rolling:
                self._abandon(loop)
            count_trips(loop)
        self.feeds = any(value.uses and _requires_grad(value) for value in body.stacked)
        orders = [order for rows in body.rows.values() for order in rows.stack_orders]
        stacks = [
            tracer.wrap(loop.add_stack(value), order=order)
            for value, order in itertools.zip_longest(body.stacked, orders)
        ]
        self.outputs = list(loop.node.outputs)
        self.loop, self.always_steps = loop, is_sure_to_step or always_runs(loop)
        self._hand_on(loop.finals, stacks)
        return jumps.jump(body.kinds, body.own[CODE], body.own[VALUE])

    def _abandon(self, loop: Loop) -> None:
        loop.node.erase()
        raise Unsupported("a list's length depends on data inside another loop")

    def _hand_on(self, finals: list[Value], stacks: list[torch.Tensor]) -> None:
        body = self.body
        capture, tracer, template = self.capture, self.tracer, body.template
        for storage, value in zip(body.storages, finals[len(template.slots) :], strict=False):
            tracer.set_stored(storage, value)
        leaves = [
            self._final(slot, value) for slot, value in zip(template.slots, finals, strict=False)
        ]
        for slot, leaf, stand_in in zip(template.slots, leaves, body.stand_ins, strict=True):
            if isinstance(leaf, torch.Tensor):
                self._note_choice(slot, leaf, stand_in)
        built = template.build_all(leaves)
        shared = [leaves[at] for at in body.sharing.slots] + [
            built[at] for at in body.sharing.objects
        ]
        capture.copies.watch([*shared, *body.sharing.sources], "a value that a loop hands on")
        capture.lineage.looped(shared, self.outputs, self.feeds)
        general = [entry for entry in body.carried.values() if entry.is_general]
        for entry, root in zip(general, template.roots, strict=True):
            self.outside.write(entry.holder, entry.key, built[root])
        for holder in body.dead.values():
            self.outside.write(holder, None, MISSING)
        for key, rows in body.rows.items():
            own, stacks = stacks[: len(rows.leaves)], stacks[len(rows.leaves) :]
            run = rows.segment(own, body.growths[key].is_backwards)
            capture.lineage.looped(run.stacks, self.outputs, self.feeds)
            self._extend(body.growths[key], run)
        taken = body.trips if len(body.kinds) == 1 else body.own[TRIPS]
        for entry in body.carried.values():
            if entry.stride is not None:
                self.outside.write(entry.holder, entry.key, entry.samples[0] + entry.stride * taken)
            elif entry.joined is not None:
                with torch.enable_grad():
                    whole = entry.joined.finish(capture, entry.samples[0], stacks.pop(0))
                self.outside.write(entry.holder, entry.key, whole)
        numbers = any(not isinstance(slot.type, TensorType) for slot in template.slots)
        self.has_leftovers = numbers or bool(body.rows or shared or body.sharing.sources)

    def _note_choice(self, slot: Slot, final: torch.Tensor, stand_in: torch.Tensor) -> None:
        initial, node = slot.samples[0], self.loop.node
        self.tracer.record_choice(node, final, [initial, slot.last], stand_in, self.always_steps)
        if initial is not ANY and not self.always_steps:
            what = "a value that a loop of no steps hands on"
            self.capture.copies.watch([final, initial], what, frozen=False, branch=node.location)

    def _final(self, slot: Any, value: Value) -> Any:
        """An int that depends on the index alone is known without running the loop."""
        body = self.body
        last, numbers = slot.last, self.tracer.numbers
        if slot.type == INT and len(body.kinds) == 1 and is_invariant(body.trips):
            if isinstance(last, torch.SymInt):
                at_end: Any = {as_symbol(body.index.size): body.limit - 1}
                last = numbers.from_size(substitute(last.size, at_end))  # type: ignore[attr-defined]
            if is_invariant(last):
                return last
        return self.tracer.wrap(value, like=like(last, slot.type))

    def _extend(self, growth: Growth, run: Any) -> None:
        growth.reset()
        if growth.in_front:
            self.outside.open(growth.holder)
            growth.holder.insert(0, run)
        elif growth.offset is None:
            self.outside.append(growth.holder, [run])
        else:
            before, after = growth.unfilled(self.capture, self.body.trips)
            growth.holder[:] = [*before, run, *after]
        growth.publish(self.capture)


def _requires_grad(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.requires_grad
