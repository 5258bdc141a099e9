"""What passes from one step of a rolled loop to the next, found by running the step on trial."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from attrs import define

from autodiff.capture.control import segments
from autodiff.capture.control.segments import Maybe, Pending, Segment
from autodiff.capture.control.snapshots import Change
from autodiff.capture.control.templates import Mismatch, Template, TooEarly
from autodiff.capture.objects import places
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.layouts import Order
from autodiff.capture.tensors.numbers import Number
from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.graph import Block, Node, Value
from autodiff.ir.ops.views import replace_at
from autodiff.ir.sizes import Symbol
from autodiff.ir.symbols import symbols_used
from autodiff.ir.types import TensorType

if TYPE_CHECKING:
    from autodiff.capture.session import Capture


@define
class Carried:
    """A place that steps write. `samples` has its value before the loop, then after each trial."""

    holder: Any
    key: Any
    path: str
    samples: list[Any]
    stride: Any = None  # For a counter: what each step adds.
    joined: Concatenation | None = None

    @property
    def is_general(self) -> bool:
        return self.stride is None and self.joined is None


def is_invariant(number: Any) -> bool:
    return type(number) is int or (isinstance(number, torch.SymInt) and number.is_backed)  # type: ignore[attr-defined]


def size_of(number: Any) -> Any:
    """The polynomial of an int or of a symbolic one."""
    return number if isinstance(number, int) else number.size


def stride_between(old: Any, new: Any) -> Any:
    """What was added to an int, if it is the same in every step. Else None."""
    if all(type(n) is int or isinstance(n, torch.SymInt) for n in (old, new)):
        return stride if is_invariant(stride := new - old) else None
    return None


@define
class Concatenation:
    """A tensor that every step extends with `cat`. Its pieces are stacked instead."""

    dim: int
    in_front: bool
    requires_grad: bool
    grown: Any = None
    symbol: Any = None
    depth: int = 0  # How many of the latest rows a step reads back.

    @staticmethod
    def find(capture: Capture, old: Any, new: Any) -> Concatenation | None:
        if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
            return None
        before, node = capture.tracer.value_of(old), capture.tracer.value_of(new).node
        if node is None or node.op is not ops.concat or node.inputs.count(before) != 1:
            return None
        if before not in (node.inputs[0], node.inputs[-1]):
            return None
        return Concatenation(
            node.attributes["dim"], node.inputs[0] is not before, node.output.type.requires_grad
        )

    def stand_in(self, capture: Capture, block: Block, initial: torch.Tensor) -> torch.Tensor:
        """The tensor so far. It is no parameter of the block: only the `cat` may use it."""
        kind = capture.tracer.type_of(initial)
        self.symbol = Symbol("grown", low=kind.sizes[self.dim])
        sizes = replace_at(kind.sizes, self.dim, self.symbol.size)
        kind = kind.with_sizes(sizes).with_requires_grad(self.requires_grad)
        self.grown = Value(kind, None, block)
        return capture.tracer.wrap(self.grown)

    def take_piece(
        self, capture: Capture, block: Block, new: Any, path: str
    ) -> tuple[Value, list[Value]]:
        """Remove the `cat`. Returns what it added, and the next value of any rows to be carried."""
        refusal = Unsupported(f"`{path}` grows in every step, and each step uses all of it")
        node = capture.tracer.value_of(new).node if isinstance(new, torch.Tensor) else None
        if node is None or node.op is not ops.concat or node.inputs.count(self.grown) != 1:
            raise refusal
        if node.inputs[-1 if self.in_front else 0] is not self.grown:
            raise refusal
        readers = [user for user in (*self.grown.users, *node.output.users) if user is not node]
        offsets = [self._offset_of(reader) for reader in readers]
        if None in offsets:
            raise refusal
        with Builder(node):
            piece = ops.concat(
                *[part for part in node.inputs if part is not self.grown], dim=self.dim
            )
            carried = self._carry_rows(block, node, piece, readers, offsets) if readers else []
        node.erase()
        if any(self.symbol in symbols_used(other) for other in block.nodes):
            raise refusal
        return piece, carried

    def _offset_of(self, reader: Node) -> int | None:
        """Where a read starts, counted from the end of the tensor so far."""
        if self.in_front or reader.op not in (ops.select, ops.window) or reader.args[1] != self.dim:
            return None
        start = reader.args[2]
        offset = None if isinstance(start, Value) else start - self.symbol.size
        return offset if isinstance(offset, int) else None

    def _carry_rows(
        self, block: Block, cat: Node, piece: Value, readers: list[Node], offsets: Any
    ) -> list[Value]:
        self.depth = max(1, -min(offsets))
        kind = cat.output.type
        rows = block.add_parameter(kind.with_sizes(replace_at(kind.sizes, self.dim, self.depth)))
        longer = ops.concat(rows, piece, dim=self.dim)
        for reader, offset in zip(readers, offsets, strict=True):
            reader.set_input(0, rows if reader.inputs[0] is self.grown else longer)
            reader.set_input(2, block.graph.constant(self.depth + offset))
        return [self.last_rows(longer)]

    def last_rows(self, whole: Value) -> Value:
        return ops.window(whole, self.dim, whole.sizes[self.dim] - self.depth, self.depth, 1)

    def finish(self, capture: Capture, initial: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        run = Segment(None, [stack.flip(0) if self.in_front else stack])
        parts = [run, initial] if self.in_front else [initial, run]
        return segments.concatenate(capture, parts, self.dim)


@define
class Growth:
    """A list that steps add to. What they add is stacked."""

    holder: list[Any]
    path: str
    in_front: bool = False
    per_step: Any = 1  # None if it varies.
    depth: int = 0  # How many of the latest items a step reads back.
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
        capture.outside.open(self.holder)
        start = self.offset if self.stride > 0 else self.offset - trips + 1
        return segments.cut_out(capture, self.holder, start, start + trips)

    def cut_to_offset(self, capture: Capture, trips: Any) -> None:
        """Storing at the index of a list made in advance is appending to the part behind it."""
        before, after = self.unfilled(capture, trips)
        self.original = list(self.holder)
        self.holder[:] = before if self.stride > 0 else segments.reverse(capture, after)

    def begin_step(self, capture: Capture, index: Any, tail: Any) -> None:
        count = None if self.per_step is None else index * self.per_step
        pending = Pending(self.holder, count, list(tail), self.original, self.is_backwards)
        if self.in_front:
            self.holder.insert(0, pending)
        else:
            capture.outside.append(self.holder, [pending])

    def reset(self) -> None:
        if self.rebound is not None:
            self.holder[:] = self.rebound.old

    def publish(self, capture: Capture) -> Any:
        """Give the rebound variable a copy of the list."""
        if self.rebound is not None:
            copy = type(self.rebound.old)(self.holder)
            capture.outside.write(self.rebound.holder, self.rebound.key, copy)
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
        capture.outside.write(self.rebound.holder, self.rebound.key, published)

    def last_items(self, capture: Capture) -> tuple[Any, ...]:
        items = self.holder if capture.outside.is_open(self.holder) else None
        items = capture.outside.appended_to(self.holder) if items is None else items
        if (segments.length(capture, items) >= self.depth) is not True:
            raise TooEarly(self.path)
        latest = reversed(range(self.depth)) if self.in_front else range(-self.depth, 0)
        return tuple(segments.item_at(capture, items, at) for at in latest)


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


class Rows:
    """What one step adds to a list, as tensors to be stacked."""

    def __init__(self, capture: Capture, path: str, items: list[Any]) -> None:
        self.capture = capture
        self.is_masked = any(isinstance(item, Maybe) for item in items)
        self.is_single = len(items) == 1 and not isinstance(items[0], Segment)
        plain = [item.item if isinstance(item, Maybe) else item for item in items]
        flags = [item.is_present if isinstance(item, Maybe) else True for item in items]
        self.template: Template | None
        if self.is_single:
            self.template = Template(capture)
            self.template.add(f"{path}[-1]", plain)
            self.leaves = [slot.last for slot in self.template.slots] or [False]
            self.leaves += flags * self.is_masked
            return
        whole = segments.joined(capture, plain)
        if whole is None or (self.is_masked and segments.has_runs(plain)):
            raise Unsupported(f"a step adds items of different kinds to `{path}`")
        self.template = whole.template
        with torch.enable_grad():
            self.leaves = [stack.movedim(whole.dim, 0) for stack in whole.stacks]
        if self.is_masked:
            self.leaves.append(torch.stack([segments.row_of(capture, flag) for flag in flags]))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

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
                stacks = [stack.index_select(0, positions.to(stack.device)) for stack in stacks]
        self.capture.copies.watch(stacks, "an item of a list that a loop fills")
        return (
            segments.make_segment(self.template, stacks) if self.template else Segment(None, stacks)
        )


def like(sample: Any, kind: Any) -> torch.Tensor | None:
    """The tensor whose layout a new one of this type takes."""
    return sample if isinstance(kind, TensorType) and not isinstance(sample, Number) else None
