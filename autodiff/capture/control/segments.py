"""Lists whose length is symbolic: one element, a `Segment`, stands for a run of like items."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.control.templates import Mismatch, Run, Template
from autodiff.capture.objects.structure import Record, Sealed, is_atom
from autodiff.capture.tensors.host import Unsupported
from autodiff.ir import ops
from autodiff.ir.types import CPU, TensorType

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_NO_FIXED_DISTANCE = "a step reads a growing list at no fixed distance from its end"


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

    def item(self, capture: Capture, index: Any) -> Any:
        with torch.enable_grad():
            rows = [stack.select(self.dim, index) for stack in self.stacks]
        if self.template is None:
            return rows[0]
        slots = self.template.slots
        leaves = [
            row if isinstance(slot.type, TensorType) else row.item()
            for row, slot in zip(rows, slots, strict=False)
        ]
        built = self.template.build_all(leaves)
        capture.copies.watch([built[at] for at in self.template.mutable], "an item of a long list")
        return built[self.template.roots[0]]

    def total(self, capture: Capture) -> torch.Tensor:
        """The sum of the first stack's rows, laid out as they are. Bools add up to ints."""
        stack, tracer = self.stacks[0], capture.tracer
        total = stack.sum(self.dim, dtype=torch.int64 if stack.dtype == torch.bool else stack.dtype)
        order = [dim - (dim > self.dim) for dim in tracer.order_of(stack) if dim != self.dim]
        return tracer.wrap(tracer.value_of(total), order=tuple(order))

    def sliced(self, capture: Capture, key: slice) -> Segment:
        with torch.enable_grad():
            stacks = [stack[(*[slice(None)] * self.dim, key)] for stack in self.stacks]
        return Segment(self.template, stacks, self.dim, self.is_unbound)

    def reversed(self, capture: Capture) -> Segment:
        with torch.enable_grad():
            stacks = [stack.flip(self.dim) for stack in self.stacks]
        capture.copies.watch([*stacks, *self.stacks], "an item of a reversed list")
        capture.lineage.copied(stacks, self.stacks)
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
    ) -> None:
        self.holder, self.added, self.tail = holder, added, tail
        self.original, self.is_backwards = original, is_backwards

    @property
    def is_in_front(self) -> bool:
        return self.is_backwards and self.original is None

    def count(self, capture: Capture) -> Any:
        if self.added is None or self.original is not None:
            raise Unsupported("a step needs the length of a list that the loop fills")
        return self.added


class Growing(Unsupported):
    """Tells a loop that its steps read `items` to this `depth`, or store into it from `offset`."""

    def __init__(self, items: Any, depth: int = 0, offset: Any = None, stride: int = 1) -> None:
        super().__init__("a list is read or written by position in the loop that fills it")
        self.items, self.depth, self.offset, self.stride = items, depth, offset, stride


RUNS = (Segment, Maybe, Pending)


def has_runs(items: Any) -> bool:
    return type(items) in (list, tuple) and any(isinstance(item, RUNS) for item in items)


def is_unfinished(items: Sequence[Any]) -> bool:
    return any(isinstance(item, (Maybe, Pending)) for item in items)


def length(capture: Capture, items: Sequence[Any]) -> Any:
    runs = [item.count(capture) for item in items if isinstance(item, RUNS)]
    return sum(runs, len(items) - len(runs))


def expand(capture: Capture, items: Sequence[Any]) -> list[Any]:
    """One element for each item. This fixes the length."""
    found = []
    for item in items:
        if isinstance(item, (Maybe, Pending)):
            raise Unsupported("a step uses the whole of a list that grows in every step")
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
        stacks = [row.index_select(0, positions.to(row.device)) for row in rows] or [positions]
    capture.copies.watch(stacks, "an item that a branch appends")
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


def joined(capture: Capture, items: Sequence[Any]) -> Segment | None:
    """All the items as one segment, if they are alike."""
    if len(items) == 1 and isinstance(items[0], Segment):
        return items[0]
    if not items or is_unfinished(items):
        return None
    samples = [_sample(capture, item) for item in items]
    template = Template(capture)
    try:
        template.add("an item", samples)
    except Mismatch:
        return None
    if not template.slots:
        return None
    stacks = []
    with torch.enable_grad():
        for slot in template.slots:
            pairs = zip(items, samples, slot.samples, strict=True)
            stacks.append(torch.cat([_rows(capture, *pair) for pair in pairs]))
    originals = [s for slot in template.slots for s in slot.samples if isinstance(s, torch.Tensor)]
    capture.copies.watch([*stacks, *originals], "an item of a list that is indexed at run time")
    runs = [stack for item in items if isinstance(item, Segment) for stack in item.stacks]
    capture.lineage.copied(stacks, [*runs, *originals])
    return make_segment(template, stacks)


def _sample(capture: Capture, item: Any) -> Any:
    """For a segment, an item whose leaves remember the stacks that they stand for."""
    if not isinstance(item, Segment):
        return item
    leaves = []
    for at, stack in enumerate(item.stacks if not item.template or item.template.slots else ()):
        kind = capture.tracer.type_of(stack)
        with torch.enable_grad():
            row = stack.sum(item.dim, dtype=kind.dtype)  # Has a row's type even with no rows.
        is_number = item.template and not isinstance(item.template.slots[at].type, TensorType)
        leaves.append(row.item() if is_number else row)
        capture.stands_for[id(leaves[-1])] = leaves[-1], stack
    return leaves[0] if item.template is None else item.template.build(leaves)[0]


def _rows(capture: Capture, item: Any, sample: Any, leaf: Any) -> torch.Tensor:
    if not isinstance(item, Segment):
        return row_of(capture, leaf).unsqueeze(0)
    if id(leaf) in capture.stands_for:
        return capture.stands_for[id(leaf)][1].movedim(item.dim, 0)
    row = row_of(capture, leaf)
    return row.expand(item.count(capture), *row.shape)


def item_at(capture: Capture, items: Sequence[Any], index: Any) -> Any:
    """`items[index]`, where the list has runs or the index is only known at run time."""
    if any(isinstance(item, Pending) for item in items):
        return _read_back(capture, items, index)
    if is_unfinished(items):
        return expand(capture, items)
    if isinstance(index, int):
        backwards = index < 0
        left: Any = -index - 1 if backwards else index
        for at, item in enumerate(items[::-1] if backwards else items):
            if not isinstance(item, Segment):
                if left == 0:
                    return item
                left = left - 1
                continue
            inside = at == len(items) - 1 or left < item.count(capture)
            if not isinstance(inside, bool):
                break
            if inside:
                return item.item(capture, -left - 1 if backwards else left)
            left = left - item.count(capture)
        else:
            raise IndexError("list index out of range")
    if (whole := joined(capture, items)) is not None:
        return whole.item(capture, index)
    return expand(capture, items)[index]


def _read_back(capture: Capture, items: Any, index: Any) -> Any:
    before, pending, after = _around_pending(items)
    if pending.is_in_front:
        if isinstance(index, int) and -len(after) <= index < 0 and not has_runs(after):
            return after[index]
        return latest(items, index + 1)
    position = index
    if pending.original is not None:
        count = length(capture, pending.original)
        index = index + count if (index < 0) is True else index
        position = count - 1 - index if pending.is_backwards else index
    elif isinstance(index, int) and index < 0:
        return latest(items, -index)
    if isinstance(position, int) and position >= 0 and (position < length(capture, before)) is True:
        return item_at(capture, before, position)
    if pending.added is None:
        raise Unsupported(_NO_FIXED_DISTANCE)
    depth = length(capture, before + after) + pending.added - position
    if isinstance(depth, torch.SymInt):  # Unrolling an inner loop over lags would fix it.
        raise Unsupported(_NO_FIXED_DISTANCE, (capture.tracer.value_of(depth),))
    if depth < 1 and pending.original is not None and (index >= 0) is True:
        return item_at(capture, pending.original, index)  # No step has stored there yet.
    return latest(items, depth)


def _around_pending(items: Any) -> tuple[list[Any], Pending, list[Any]]:
    at = next(at for at, item in enumerate(items) if isinstance(item, Pending))
    return items[:at], items[at], items[at + 1 :]


def latest(items: Any, depth: Any) -> Any:
    """Of a list that the loop fills, the item that was added `depth` items ago."""
    before, pending, after = _around_pending(items)
    after = before[::-1] if pending.is_in_front else after
    if not isinstance(depth, int) or depth < 1 or has_runs(after):
        raise Unsupported(_NO_FIXED_DISTANCE)
    if depth <= len(after):
        return after[-depth]
    depth -= len(after)
    if depth > len(pending.tail):
        raise Growing(pending.holder, depth)
    return pending.tail[-depth]


def slice_of(capture: Capture, items: Sequence[Any], key: slice) -> list[Any]:
    start, stop, step = key.start, key.stop, key.step
    if is_unfinished(items):
        if isinstance(start, int) and start < 0 and stop is None and step is None:
            return [item_at(capture, items, at) for at in range(start, 0)]
        return expand(capture, items)
    if start is None and stop is None and step in (None, 1, -1):
        return reverse(capture, items) if step == -1 else list(items)
    if step is None and stop is None and isinstance(start, int) and start >= 0:
        if start < len(items) and not has_runs(items[:start]):
            return list(items[start:])
    if (step is None or step > 0) and (whole := joined(capture, items)) is not None:
        return [whole.sliced(capture, key)]
    return expand(capture, items)[key]


def stack(capture: Capture, items: Sequence[Any], dim: int = 0) -> Any:
    """`torch.stack` of a list with runs."""
    if not _holds_tensors(items):
        return torch.stack(expand(capture, items), dim)
    parts = [
        item.stacks[0].movedim(item.dim, dim) if isinstance(item, Segment) else item.unsqueeze(dim)
        for item in items
    ]
    return torch.cat([part.contiguous() for part in parts], dim)


def concatenate(capture: Capture, items: Sequence[Any], dim: int = 0) -> Any:
    """`torch.cat` of a list with runs."""
    if not _holds_tensors(items):
        return torch.cat(expand(capture, items), dim)
    parts = []
    for item in items:
        if isinstance(item, Segment):
            rank = item.stacks[0].dim() - 1
            if not -rank <= dim < rank:
                raise IndexError(f"tensors of {rank} dimensions cannot be joined along {dim}")
            item = item.stacks[0].movedim(item.dim, dim % rank).flatten(dim % rank, dim % rank + 1)
        parts.append(item)
    return torch.cat(parts, dim).contiguous()


def _holds_tensors(items: Sequence[Any]) -> bool:
    return all(
        isinstance(item, torch.Tensor) or (isinstance(item, Segment) and item.template is None)
        for item in items
    )
