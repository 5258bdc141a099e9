"""A list that the steps of a rolled loop add to, or fill."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from attrs import define

from autodiff.capture.control.carrying import is_invariant
from autodiff.capture.control.lists import lookup, segments, stacking
from autodiff.capture.control.lists.segments import Maybe, Pending, Segment
from autodiff.capture.control.resizing import LaterSymbols
from autodiff.capture.control.snapshots import Change
from autodiff.capture.control.templates import Mismatch, Template, TooEarly
from autodiff.capture.memory.layouts import Order
from autodiff.capture.objects import places
from autodiff.capture.tensors.arguments import leaves_of
from autodiff.capture.tensors.host import Unsupported

if TYPE_CHECKING:
    from autodiff.capture.session import Capture


@define
class Growth:
    """A list that steps add to. What they add is stacked."""

    holder: list[Any]
    path: str
    in_front: bool = False
    per_step: Any = 1  # None if it varies.
    depth: int = 0  # How many of the latest items a step reads back.
    has_grown: bool = False  # Else only an index has suggested that it will.
    is_read_whole: bool = False  # Then the loop carries all its items, as stacks that grow.
    form: Segment | None = None  # Which says how to build an item from them.
    offset: Any = None  # For a list made in advance: where the first step stores.
    stride: int = 1  # And how much further each other step does: 1 or -1.
    original: list[Any] | None = None  # And its items before the loop.
    rebound: Change | None = None  # For `items = items + [new]`: `holder` is then capture's own.

    @staticmethod
    def by_rebinding(change: Change) -> Growth | None:
        old, new = change.old, change.new
        if type(old) not in (list, tuple) or type(new) is not type(old) or len(new) <= len(old):
            return None
        for in_front in (False, True):
            if _extension(old, new, in_front) is not None:
                return Growth(list(old), change.path, in_front, rebound=change)
        return None

    @property
    def is_backwards(self) -> bool:
        return self.in_front or self.stride < 0

    def unfilled(self, capture: Capture, trips: Any) -> tuple[list[Any], list[Any]]:
        """For a list made in advance: its items on either side of those that the steps store."""
        capture.external.open(self.holder)
        start = self.offset if self.stride > 0 else self.offset - trips + 1
        return segments.cut_out(capture, self.holder, start, start + trips)

    def cut_to_offset(self, capture: Capture, trips: Any) -> None:
        """Storing at the index of a list made in advance is appending to the part behind it."""
        before, after = self.unfilled(capture, trips)
        self.original = list(self.holder)
        self.holder[:] = before if self.stride > 0 else segments.reverse(capture, after)

    def begin_step(self, capture: Capture, index: Any, tail: Any) -> None:
        if self.form is not None:
            capture.aliases.watch(tail, "an item of a list that a loop fills")
            self.holder[:] = [Segment(self.form.template, tail)]
            if self.original is not None:
                end = Pending(self.holder, 0, [], self.original, self.is_backwards, False)
                self.holder.append(end)
            return
        count = None if self.per_step is None else index * self.per_step
        pending = Pending(self.holder, count, list(tail), self.original, self.is_backwards)
        if self.in_front:
            self.holder.insert(0, pending)
        else:
            capture.external.append(self.holder, [pending])

    def reset(self) -> None:
        if self.rebound is not None:
            self.holder[:] = self.rebound.old

    def publish(self, capture: Capture) -> Any:
        """Give the rebound variable a copy of the list."""
        if self.rebound is not None:
            copy = type(self.rebound.old)(self.holder)
            capture.external.write(self.rebound.holder, self.rebound.key, copy)
            return copy

    def end_step(self, capture: Capture, published: Any) -> None:
        """Turn the rebinding of the variable into additions to the list."""
        if self.rebound is None:
            return
        new = places.get(self.rebound.holder, self.rebound.key)
        is_intact = type(new) is type(published) and _extension(self.holder, published, False) == []
        if not is_intact or _extension(published, new, self.in_front) is None:
            raise Mismatch(self.path, "a list that grows at one end", "another")
        self.holder[:] = new
        capture.external.write(self.rebound.holder, self.rebound.key, published)

    def first_stacks(self, local: LaterSymbols, capture: Capture) -> list[tuple[Any, ...]]:
        """For a list that is read whole: its items before the loop, and a likeness of one step."""
        capture.external.open(self.holder)
        self.form = None
        before = self.stacks(capture, local)
        added = self.per_step if isinstance(self.per_step, int) else 1
        with torch.enable_grad():
            return [before, tuple(x[:1].expand(x.shape[0] + added, *x.shape[1:]) for x in before)]

    def stacks(self, capture: Capture, pads_for: LaterSymbols) -> tuple[Any, ...]:
        items = [item for item in self.holder if not isinstance(item, Pending)]
        items = [segments.from_maybe(capture, x) if isinstance(x, Maybe) else x for x in items]
        if (whole := stacking.joined(capture, items, pads_for)) is None:
            raise Mismatch(self.path, "a list of unlike items, or of none", "a longer one")
        self.form = self.form or whole
        mine, theirs = self.form.template, whole.template
        if not (mine is theirs or (mine and theirs and mine.has_form_of(theirs))):
            raise Mismatch(self.path, "a list of one kind of item", "one of another")
        with torch.enable_grad():
            return tuple(stack.movedim(whole.dim, 0) for stack in whole.stacks)

    def last_items(self, capture: Capture) -> tuple[Any, ...]:
        items = self.holder if capture.external.is_open(self.holder) else None
        items = capture.external.appended_to(self.holder) if items is None else items
        if (segments.length(capture, items) >= self.depth) is not True:
            raise TooEarly(self.path)
        latest = reversed(range(self.depth)) if self.in_front else range(-self.depth, 0)
        return tuple(lookup.item_at(capture, items, at) for at in latest)


def _extension(old: Any, new: Any, in_front: bool) -> list[Any] | None:
    """What `new` has beyond the very items of `old`."""
    extra = len(new) - len(old)
    kept, added = (new[extra:], new[:extra]) if in_front else (new[: len(old)], new[len(old) :])
    same = extra >= 0 and all(a is b for a, b in zip(old, kept, strict=True))
    return list(added) if same else None


def count_added(capture: Capture, items: list[Any]) -> Any:
    if any(isinstance(item, Maybe) for item in items):
        return None
    return count if is_invariant(count := segments.length(capture, items)) else None


class AddedItems:
    """What one step adds to a list, as tensors to be stacked."""

    def __init__(self, capture: Capture, path: str, items: list[Any], local: LaterSymbols) -> None:
        self.capture = capture
        self._gather(path, items, local)
        tensors = (leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor))
        if any(local.are_in(*capture.tracer.type_of(leaf).sizes) for leaf in tensors):
            raise Unsupported(f"a step adds more and more items to `{path}`")

    def _gather(self, path: str, items: list[Any], local: LaterSymbols) -> None:
        capture = self.capture
        self.is_masked = any(isinstance(item, Maybe) for item in items)
        self.is_single = len(items) == 1 and not isinstance(items[0], Segment)
        plain = [item.item if isinstance(item, Maybe) else item for item in items]
        flags = [item.is_present if isinstance(item, Maybe) else True for item in items]
        self.template: Template | None
        self._joined = [] if self.is_single else leaves_of(plain)
        if self.is_single:
            self.template = Template(capture)
            self.template.pads_for = local
            self.template.add(f"{path}[-1]", plain)
            slots = self.template.slots
            self.leaves = [stacking.padded(capture, s.last, s.type) for s in slots] or [False]
            self.leaves += flags * self.is_masked
            return
        whole = stacking.joined(capture, plain, leaves_step=True)
        if whole is None or (self.is_masked and segments.has_runs(plain)):
            raise Unsupported(f"a step adds items of different kinds to `{path}`")
        self.template = whole.template
        with torch.enable_grad():
            self.leaves = [stack.movedim(whole.dim, 0) for stack in whole.stacks]
        if self.is_masked:
            self.leaves.append(torch.stack([segments.row_of(capture, flag) for flag in flags]))

    @property
    def tensors(self) -> list[torch.Tensor]:
        """As the step made them, before any padding or stacking."""
        template = self.template if self.is_single else None
        leaves = [slot.last for slot in template.slots] if template else self.leaves
        return [leaf for leaf in (*leaves, *self._joined) if isinstance(leaf, torch.Tensor)]

    @property
    def stack_orders(self) -> list[Order | None]:
        """For each leaf, the layout of a stack whose rows are laid out as the leaf is."""
        order_of = self.capture.tracer.order_of
        return [
            (0, *(dim + 1 for dim in order_of(leaf))) if isinstance(leaf, torch.Tensor) else None
            for leaf in self.leaves
        ]

    def segment(self, stacks: list[torch.Tensor], backwards: bool) -> Segment:
        with torch.enable_grad():
            stacks = [stack.flip(0) if backwards else stack for stack in stacks]
            if not self.is_single:
                stacks = [stack.flatten(0, 1) for stack in stacks]
            if self.is_masked:
                positions = stacks.pop().nonzero()[:, 0]
                stacks = [segments.pick_rows(self.capture, stack, positions) for stack in stacks]
        self.capture.aliases.watch(stacks, "an item of a list that a loop fills")
        segments.note_stacks(self.capture, stacks, [[leaf] for leaf in self.leaves], self.template)
        return (
            segments.make_segment(self.template, stacks) if self.template else Segment(None, stacks)
        )
