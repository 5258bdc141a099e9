"""Emits the `prim::Loop` for a settled body, and gives Python the state that follows it."""

import itertools
from typing import Any, NamedTuple

import torch

from autodiff.capture.control import jumps
from autodiff.capture.control.branches import placeholder
from autodiff.capture.control.carrying import is_invariant, like, size_of
from autodiff.capture.control.jumps import Jump
from autodiff.capture.control.lists.growth import Growth
from autodiff.capture.control.lists.segments import copied_stacks
from autodiff.capture.control.templates import ANY, Slot
from autodiff.capture.control.trials import CODE, TRIPS, VALUE, Trials
from autodiff.capture.objects.places import MISSING
from autodiff.capture.tensors.host import SizeVaries
from autodiff.ir import ops
from autodiff.ir.builder import builder
from autodiff.ir.control import Loop, insert_loop
from autodiff.ir.errors import Location
from autodiff.ir.graph import Value
from autodiff.ir.sizes import as_symbol, substitute
from autodiff.ir.types import INT, TensorType
from autodiff.passes.loops.counting import count_trips


class Rolled(NamedTuple):
    ending: Jump | None
    has_leftovers: bool  # Whether run-time numbers or copies outlive the loop.


def emit_loop(body: Trials, location: Location) -> Rolled:
    capture = body.capture
    enters = jumps.goes_on(capture, body.entry)
    must_step = body.needs_a_step or location in capture.unrolled
    if must_step:
        reason = "a loop whose result must be its own takes no step"
        if not capture.guess(enters, True, reason):
            body.block.discard()
            return Rolled(body.entry and jumps.having_jumped(body.entry), False)
        if not capture.guess(body.trips is None or body.trips > 0, True, reason):
            body.block.discard()
            return Rolled(body.entry, False)
    if body.stacked:
        _allow_open_length(body, enters)
    initials = _initials(body)
    loop = insert_loop(body.limit, body.tracer.value_of(enters), initials, body.block)
    loop.node.location = location
    if body.stacked and not loop.is_counted:
        count_trips(loop)
    has_leftovers = _Aftermath(body, loop, must_step or loop.always_runs).hand_on()
    return Rolled(jumps.jump(body.kinds, body.own[CODE], body.own[VALUE]), has_leftovers)


def _allow_open_length(body: Trials, enters: Any) -> None:
    """The length of the loop's stacks may change between the steps of a loop round it."""
    numbers, outer = body.tracer.numbers, body.tracer.body_round(builder().block)
    try:
        if isinstance(body.limit, Value):
            body.limit = numbers.as_size(body.trips)
        if outer in numbers.steady and (len(body.kinds) > 1 or enters is not True):
            raise SizeVaries("a list's length depends on data inside another loop", (), outer)
    except SizeVaries:
        body.block.discard()
        raise


def _initials(body: Trials) -> list[Value]:
    value_of, initials = body.tracer.value_of, []
    for at, slot in enumerate(body.template.slots):
        initial = None if slot.samples[0] is ANY else value_of(slot.samples[0])
        if at in body.resized_slots:
            initial = body.resized_slots[at].initial(initial)
        initials.append(placeholder(slot.type) if initial is None else initial)
    initials += [storage.read() for storage in body.storages]
    for entry in body.carried.values():
        if entry.joined is not None and entry.joined.depth:
            initials.append(entry.joined.last_rows(value_of(entry.samples[0])))
    for resized in body.resized_slots.values():
        initials += [builder().value(extent.start) for extent in resized.counted.values()]
    return initials


class _Aftermath:
    """Puts the loop's outputs in the places that its steps write."""

    def __init__(self, body: Trials, loop: Loop, always_steps: bool) -> None:
        self.body, self.loop, self.always_steps = body, loop, always_steps
        self.capture, self.tracer, self.external = body.capture, body.tracer, body.external
        if always_steps:
            self.capture.conditional_grad.note_always_steps(loop)
        self.feeds = any(value.uses and _requires_grad(value) for value in body.stacked)
        orders = [order for rows in body.rows.values() for order in rows.stack_orders]
        stacks = [
            self.tracer.wrap(loop.add_stack(value), order=order)
            for value, order in itertools.zip_longest(body.stacked, orders)
        ]
        self.stacks = iter(stacks)  # Those of the lists, then those of the tensors that grow.

    def hand_on(self) -> bool:
        """Returns whether run-time numbers or copies outlive the loop."""
        body = self.body
        shares = self._carried() | body.replaced.after_loop()
        self._lists()
        self._counters_and_concatenations()
        for storage in body.sharing.outdated:
            self.capture.aliases.forbid(storage, "what a loop starts with", body.variables.site)
        numbers = any(not isinstance(slot.type, TensorType) for slot in body.template.slots)
        return numbers or shares or bool(body.rows) or body.varies

    def _carried(self) -> bool:
        """Returns whether eager would share any of it with something else."""
        body, template, finals = self.body, self.body.template, self.loop.finals
        for storage, value in zip(body.storages, finals[len(template.slots) :], strict=False):
            self.tracer.set_stored(storage, value)
        for storage in body.sharing.outdated:  # What shares it must see that it is written.
            self.tracer.set_stored(storage, ops.clone(storage.read()))
        leaves = list(map(self._final, template.slots, finals))
        if body.resized_slots:
            self._cut_to_size(leaves)
        for at, (slot, leaf) in enumerate(zip(template.slots, leaves, strict=True)):
            if isinstance(leaf, torch.Tensor):
                self._note_choice(slot, leaf, body.stand_ins[at])
        built = template.build_all(leaves)
        template.note_copies(built, skipped=self.always_steps)
        shared = [leaves[at] for at in body.sharing.slots]
        shared += [built[at] for at in body.sharing.objects]
        general = [entry for entry in body.carried.values() if entry.is_general]
        shared += [built[at] for e, at in zip(general, template.roots, strict=True) if e.is_run]
        watch, what = self.capture.aliases.watch, "a value that a loop hands on"
        watch([*shared, *body.sharing.sources, *copied_stacks(built, leaves)], what)
        for at, first in body.sharing.inherited.items():
            body.replaced.inherit(built[at], first, what)
        for slots, older in body.sharing.possible:
            group = [*(leaves[at] for at in slots), *older]
            watch(group, what, frozen=False, branch=self.loop.node.location)
        self.capture.item_gradients.looped(shared, self.loop.node.outputs, self.feeds)
        for entry, root in zip(general, template.roots, strict=True):
            self.external.write(entry.holder, entry.key, built[root])
        for holder in body.dead.values():
            self.external.write(holder, None, MISSING)
        # A write that shows these first makes the loop take a step. After that it is unrolled.
        may_show = body.sharing.possible and self.loop.node.location in self.capture.unrolled
        return bool(shared or body.sharing.sources or body.sharing.inherited or may_show)

    def _cut_to_size(self, leaves: list[Any]) -> None:
        """Replace each buffer by the tensor that it holds."""
        body, tracer = self.body, self.tracer
        counts = iter(self.loop.finals[len(leaves) + len(body.storages) :])
        if self.loop.is_counted:
            trips = self.loop.trips
        elif len(body.kinds) == 1:
            trips = size_of(body.trips)
        else:
            at = next(
                at for at, slot in enumerate(body.template.slots) if slot.last is body.trips_so_far
            )
            trips = size_of(leaves[at])
            (taken,) = trips.symbols
            taken.low, taken.high = int(self.always_steps), body.most_steps()
        for at, resized in body.resized_slots.items():
            value = resized.final(tracer.value_of(leaves[at]), trips, counts)
            leaves[at] = tracer.wrap(value, like=leaves[at])

    def _lists(self) -> None:
        for key, rows in self.body.rows.items():
            growth = self.body.growths[key]
            run = rows.segment([next(self.stacks) for _ in rows.leaves], growth.is_backwards)
            self.capture.item_gradients.listed(run.stacks, self.loop.node.outputs, self.feeds)
            self._extend(growth, run)

    def _counters_and_concatenations(self) -> None:
        body = self.body
        taken = body.trips if len(body.kinds) == 1 else body.own[TRIPS]
        for entry in body.carried.values():
            if entry.stride is not None:
                self.external.write(
                    entry.holder, entry.key, entry.samples[0] + entry.stride * taken
                )
            elif entry.joined is not None:
                with torch.enable_grad():
                    whole = entry.joined.finish(self.capture, entry.samples[0], next(self.stacks))
                self._watch_if_no_step(whole, entry.samples[0])
                self.external.write(entry.holder, entry.key, whole)

    def _note_choice(self, slot: Slot, final: torch.Tensor, stand_in: torch.Tensor) -> None:
        initial, node = slot.samples[0], self.loop.node
        self.tracer.record_choice(node, final, [initial, slot.last], stand_in, self.always_steps)
        self._watch_if_no_step(final, initial)

    def _watch_if_no_step(self, final: torch.Tensor, initial: Any) -> None:
        if initial is not ANY and not self.always_steps:
            what, location = "a value that a loop of no steps hands on", self.loop.node.location
            self.capture.aliases.watch([final, initial], what, frozen=False, branch=location)

    def _final(self, slot: Slot, value: Value) -> Any:
        """An int that depends on the index alone is known without running the loop."""
        body = self.body
        last, numbers = slot.last, self.tracer.numbers
        if slot.type == INT and len(body.kinds) == 1 and is_invariant(body.trips):
            if isinstance(last, torch.SymInt):
                at_end: Any = {as_symbol(body.index.size): body.limit - 1}
                last = numbers.from_size(substitute(last.size, at_end))  # type: ignore[attr-defined]
            if is_invariant(last):
                return last
        updated = self.loop.updated[self.loop.finals.index(value)]
        if self.always_steps and value.type.requires_grad and not updated.type.requires_grad:
            value = ops.detach(value)  # Only what the loop starts with requires a gradient.
        return self.tracer.wrap(value, like=like(last, slot.type))

    def _extend(self, growth: Growth, run: Any) -> None:
        growth.reset()
        if growth.in_front:
            self.external.open(growth.holder)
            growth.holder.insert(0, run)
        elif growth.offset is None:
            self.external.append(growth.holder, [run])
        else:
            before, after = growth.unfilled(self.capture, self.body.trips)
            growth.holder[:] = [*before, run, *after]
        growth.publish(self.capture)


def _requires_grad(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.requires_grad
