"""Lists whose length is symbolic: one element, a `Segment`, stands for a run of like items."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.control.templates import Run, Template
from autodiff.capture.objects.structure import Held, Record, Sealed, is_atom
from autodiff.capture.tensors.host import SizeVaries, Unsupported
from autodiff.ir import ops
from autodiff.ir.graph import Value
from autodiff.ir.types import CPU, TensorType

if TYPE_CHECKING:
    from autodiff.capture.session import Capture


class Segment(Run):
    """Item `i` is `template` built from row `i` of each stack; without a template, the row.

    If it `is_unbound`, the rows are the user's own views. Any other stack is a copy of the items,
    so neither it nor an item built from it may be changed in place.
    """

    def __init__(
        self,
        template: Template | None,
        stacks: Sequence[Any],
        dim: int = 0,
        is_unbound: bool = False,
    ) -> None:
        self.template, self.stacks = template, tuple(stacks)
        self.dim, self.is_unbound = dim, is_unbound

    def count(self, capture: Capture) -> Any:
        return self.stacks[0].shape[self.dim]

    def item(self, capture: Capture, index: Any, is_copy: bool = True) -> Any:
        with torch.enable_grad():
            rows = [stack.select(self.dim, index) for stack in self.stacks]
            capture.item_gradients.picked(rows)
        if self.template is None:
            return rows[0]
        slots = self.template.slots
        leaves = [
            row if isinstance(slot.type, TensorType) else row.item()
            for row, slot in zip(rows, slots, strict=False)
        ]
        built = self.template.build_all(leaves)
        copies = [built[at] for at in self.template.mutable if is_copy]
        capture.aliases.watch(copies, "an item of a long list")
        for copy in copies:
            capture.aliases.note_copy(copy, self.stacks[:1])
        return built[self.template.roots[0]]

    def total(self, capture: Capture, dtype: torch.dtype) -> torch.Tensor:
        """The sum of the first stack's rows, laid out as they are."""
        stack, tracer = self.stacks[0], capture.tracer
        total = stack.any(self.dim) if dtype == torch.bool else stack.sum(self.dim, dtype=dtype)
        order = [dim - (dim > self.dim) for dim in tracer.order_of(stack) if dim != self.dim]
        return tracer.wrap(tracer.value_of(total), order=tuple(order))

    def sliced(self, capture: Capture, key: slice) -> Segment:
        with torch.enable_grad():
            stacks = [stack[(*[slice(None)] * self.dim, key)] for stack in self.stacks]
            capture.item_gradients.picked(stacks)
        return Segment(self.template, stacks, self.dim, self.is_unbound)

    def reversed(self, capture: Capture) -> Segment:
        with torch.enable_grad():
            stacks = [stack.flip(self.dim) for stack in self.stacks]
        capture.aliases.watch([*stacks, *self.stacks], "an item of a reversed list")
        note_stacks(capture, stacks, [[stack] for stack in self.stacks], None)
        capture.item_gradients.copied(stacks, self.stacks)
        return Segment(self.template, stacks, self.dim)


class Maybe(Record):
    """Inside a rolled loop: an item that is only there if a run-time condition holds."""

    def __init__(self, item: Any, is_present: Any) -> None:
        self.item, self.is_present = item, is_present

    def count(self, capture: Capture) -> Any:
        return capture.apply(int, self.is_present)


class Pending(Sealed):
    """Inside a rolled loop: the items that earlier steps added. Only the last few can be read.

    A list that was made in advance really goes on beyond what is in it now: `original` has its
    items before the loop. If it is filled backwards, it is held in reverse.
    """

    def __init__(
        self,
        holder: list[Any],
        added: Any,
        tail: list[Any],
        original: list[Any] | None,
        is_backwards: bool,
        hides_items: bool = True,
    ) -> None:
        self.hides_items = hides_items  # Else they are in the list, and this only marks its end.
        self.holder, self.added, self.tail = holder, added, tail
        self.original, self.is_backwards = original, is_backwards

    @property
    def is_in_front(self) -> bool:
        return self.is_backwards and self.original is None

    def count(self, capture: Capture) -> Any:
        if self.added is None or self.original is not None:
            raise ReadWhole(self.holder, "a step needs the length of a list that the loop fills")
        return self.added


class Growing(Unsupported):
    """Tells a loop that its steps read `items` to this `depth`, or store into it from `offset`.

    `body` is that loop's, if it is known.
    """

    def __init__(
        self, items: Any, depth: int = 0, offset: Any = None, stride: int = 1, body: Any = None
    ) -> None:
        super().__init__("a list is read or written by position in the loop that fills it")
        self.items, self.depth, self.offset, self.stride = items, depth, offset, stride
        self.body = body


class ReadWhole(SizeVaries):
    """Tells the loop that fills `items` that its steps read more of them than the last few."""

    def __init__(self, items: Any, reason: str, needs: tuple[Value, ...] = ()) -> None:
        super().__init__(reason, needs)
        self.items = items


RUNS = (Segment, Maybe, Pending, Held)


def has_runs(items: Any) -> bool:
    return type(items) in (list, tuple) and any(isinstance(item, RUNS) for item in items)


def stacks_among(items: Sequence[Any]) -> list[Any]:
    return [stack for item in items if isinstance(item, Segment) for stack in item.stacks]


def copied_stacks(built: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
    """The `leaves` that a loop or a branch hands on as stacks of copies, and not as tensors."""
    runs = [item for item in built if isinstance(item, Segment) and not item.is_unbound]
    stacks = set(map(id, stacks_among(runs)))
    return [leaf for leaf in leaves if id(leaf) in stacks]


def note_stacks(
    capture: Capture, stacks: Sequence[Any], rows: Sequence[Sequence[Any]], form: Template | None
) -> None:
    """Each stack copies its `rows`. The first also stands for the objects that hold them."""
    for stack, originals in zip(stacks, rows, strict=False):
        capture.aliases.note_copy(stack, [x for x in originals if isinstance(x, torch.Tensor)])
    capture.aliases.note_copy(stacks[0], form.objects if form else ())


def is_unfinished(items: Sequence[Any]) -> bool:
    return any(isinstance(item, (Maybe, Pending, Held)) for item in items)


def length(capture: Capture, items: Sequence[Any]) -> Any:
    runs = [item.count(capture) for item in items if isinstance(item, RUNS)]
    return sum(runs, len(items) - len(runs))


def expand(capture: Capture, items: Sequence[Any]) -> list[Any]:
    """One element for each item. This fixes the length."""
    found = []
    reason = "a step uses the whole of a list that grows in every step"
    for item in items:
        if isinstance(item, Pending):
            raise ReadWhole(item.holder, reason)
    for item in (item.released() if isinstance(item, Held) else item for item in items):
        if isinstance(item, Maybe):
            raise Unsupported(reason)
        if isinstance(item, Segment):
            found += [item.item(capture, at) for at in range(item.count(capture))]
        else:
            found.append(item)
    return found


def reverse(capture: Capture, items: Sequence[Any]) -> list[Any]:
    if is_unfinished(items):
        items = expand(capture, items)
    return [item.reversed(capture) if isinstance(item, Segment) else item for item in items[::-1]]


def row_of(capture: Capture, leaf: Any) -> torch.Tensor:
    """A tensor as it is; a number as a tensor that holds it exactly."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    value = capture.tracer.value_of(leaf)
    return capture.tracer.wrap(ops.full((), value, value.type.dtype, CPU))


def pick_rows(capture: Capture, stack: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Those rows of the stack, each laid out as it was."""
    return with_rows_like(capture, stack.index_select(0, positions.to(stack.device)), stack)


def with_rows_like(capture: Capture, stack: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """A copy of the stack, whose rows are laid out as the other's are."""
    order = 0, *(dim for dim in capture.tracer.order_of(other) if dim)
    return capture.tracer.wrap(capture.tracer.value_of(stack), order=order)


def make_segment(template: Template, stacks: Sequence[Any]) -> Segment:
    plain = template.nodes == [0] and isinstance(template.slots[0].type, TensorType)
    return Segment(None if plain else template, stacks)


def from_maybe(capture: Capture, maybe: Maybe) -> Segment:
    """A segment of one item or none."""
    template = Template(capture)
    template.add("an item", [maybe.item])
    positions = row_of(capture, maybe.is_present).unsqueeze(0).nonzero()[:, 0]
    with torch.enable_grad():
        rows = [row_of(capture, slot.last).unsqueeze(0) for slot in template.slots]
        stacks = [pick_rows(capture, row, positions) for row in rows] or [positions]
    what, location = "an item that a branch appends", capture.location()
    capture.aliases.watch([*stacks, *template.objects], what, branch=location)
    note_stacks(capture, stacks, [slot.samples for slot in template.slots], template)
    for stack, slot in zip(stacks, template.slots, strict=False):
        capture.aliases.watch([stack, slot.last], what, frozen=False, branch=location)
    return make_segment(template, stacks)


def split_at(capture: Capture, items: Sequence[Any], position: Any) -> tuple[list[Any], list[Any]]:
    """The items before a position within the list, and the rest. Lengths stay symbolic."""
    if not has_runs(items) or is_unfinished(items):
        items = expand(capture, items)
        return items[:position], items[position:]
    for at, item in enumerate(items):
        count = item.count(capture) if isinstance(item, Segment) else 1
        if position >= count:
            position = position - count
        elif position == 0:
            return list(items[:at]), list(items[at:])
        else:
            first, second = (
                item.sliced(capture, k) for k in (slice(position), slice(position, None))
            )
            return [*items[:at], first], [second, *items[at + 1 :]]
    return list(items), []


def cut_out(capture: Capture, items: list[Any], start: Any, stop: Any) -> tuple[Any, Any]:
    """The items before `start`, and those from `stop` on."""
    if (start >= 0) is not True or (stop <= length(capture, items)) is not True:
        raise Unsupported("a loop may store beyond the end of a list")
    return split_at(capture, items, start)[0], split_at(capture, items, stop)[1]


def repeated(capture: Capture, item: Any, count: Any) -> Segment | None:
    """`[item] * count`, for an item that is a constant or a tensor."""
    if isinstance(item, torch.Tensor):
        with torch.enable_grad():
            rows = item.expand(count, *item.shape)
        return Segment(None, [rows])
    if not is_atom(item):
        return None
    template = Template(capture)
    template.add("an item", [item])
    return Segment(template, [torch.zeros(count, device="cpu")])  # The stack only keeps the count.
