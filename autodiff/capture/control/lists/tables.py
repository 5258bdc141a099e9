"""A list, or a list of lists, that a rolled loop stores into anywhere: `cost[i][j] = x`.

Its items become one tensor that is written in place. A second says which places still hold what the
list was made with, such as `None` or `0.0`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autodiff.capture.control.lists import segments
from autodiff.capture.control.lists.segments import Segment
from autodiff.capture.control.templates import Template
from autodiff.capture.control.unions import Either
from autodiff.capture.memory.path_dependent.aliases import UNKNOWN_ORIGIN, Aliased
from autodiff.capture.objects.structure import Held, is_atom, is_same
from autodiff.capture.tensors.host import SizeVaries, Unsupported
from autodiff.ir.graph import Block
from autodiff.ir.shorthands import filled
from autodiff.ir.types import TensorType

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_ITEM = "an item of a table"


class Tabulate(SizeVaries):
    """Tells the outermost loop that `items` are older than to hold them as a table of `kind`."""

    def __init__(self, items: list[Any], kind: TensorType | None, body: Block) -> None:
        super().__init__("a step stores anywhere in a list", (), body)
        self.items, self.kind = items, kind


def ask_for_table(capture: Capture, items: Any, value: Any = None) -> None:
    """Raise `Tabulate`, if some loop can answer it."""
    bodies = list(filter(None, capture.rolling))
    if type(items) is list and not capture.external.owns(items):
        for body in bodies:
            if body.before.existed(items):
                kind = capture.tracer.type_of(value) if isinstance(value, torch.Tensor) else None
                raise Tabulate(items, kind, body.block)


def note_row(capture: Capture, row: Any, items: Any) -> None:
    """`row` is a copy of one of the `items`, so a store into it must go to them."""
    if type(row) is list:
        for body in filter(None, capture.rolling):
            body.rows_read[id(row)] = row, items


def check_row(capture: Capture, row: list[Any], value: Any) -> None:
    for body in filter(None, capture.rolling):
        if id(row) in body.rows_read and isinstance(value, torch.Tensor):
            ask_for_table(capture, body.rows_read[id(row)][1], value)


class HeldTable(Held):
    """The only element of its `owner`. `marks` are 0 for a tensor, and else number a filler.

    With a `guess`, no filler is taken to be read. Otherwise an item is `Either`.
    """

    def __init__(
        self, capture: Capture, whole: _Whole, values: Any, marks: Any, owner: list[Any]
    ) -> None:
        self._capture, self._whole, self._owner = capture, whole, owner
        self._values, self._marks = values, marks

    def count(self, capture: Capture) -> Any:
        return self._marks.shape[0]

    def _check_owner(self, items: Sequence[Any]) -> None:
        if items is not self._owner or len(items) != 1:
            raise Aliased("a table is copied or changes its length")

    def read(self, items: Sequence[Any], index: Any) -> Any:
        self._check_owner(items)
        with torch.enable_grad():
            values, marks = self._values[index], self._marks[index]
            if isinstance(index, slice):
                return [self._copy(values, marks)]
            if marks.dim():
                row = self.row(index, [])
                self._capture.aliases.watch([row], "a row of a table")
                return row
            if self._whole.kind is None:
                return self._filler(marks)
            (item,) = self._copy(values[None], marks[None], may_be_filler=True).stacks[0]
        if self._whole.guess is not None or not self._whole.fillers:
            return item
        return Either(self._filler(marks), item, self._capture.truth(marks > 0))

    def row(self, index: Any, owner: list[Any]) -> list[Any]:
        with torch.enable_grad():
            parts = self._values[index], self._marks[index]
        owner[:] = [HeldTable(self._capture, self._whole, *parts, owner)]
        return owner

    def _filler(self, mark: torch.Tensor) -> Any:
        first, *others = fillers = self._whole.fillers
        if not others:
            return first
        if type(first) not in (int, float) or any(type(x) is not type(first) for x in others):
            raise Unsupported("a table starts with items of different types")
        dtype = torch.int64 if type(first) is int else torch.float64
        return torch.tensor([first, *fillers], dtype=dtype, device="cpu")[mark].item()

    def _copy(self, values: Any, marks: Any, may_be_filler: bool = False) -> Segment:
        """The items as they are now, which later stores leave alone."""
        capture, whole = self._capture, self._whole
        if whole.fillers and whole.guess is not None:
            are_set = capture.truth((marks == 0).all())
            capture.assume(are_set, "a step reads what a table started with", guess=whole.guess)
        elif whole.fillers and not may_be_filler:
            raise Aliased("a table is read whole while some places hold no tensor")
        copy = values.clone()
        capture.aliases.watch([copy], _ITEM)
        capture.aliases.note_copy(copy, [UNKNOWN_ORIGIN])
        capture.item_gradients.looped([copy], [capture.tracer.value_of(whole.values)], feeds=True)
        if marks.dim() == 1:
            return Segment(None, [copy])
        # Rows are shared with the table in eager, so it must stay as it is.
        capture.aliases.watch([self._values], "a table whose rows are listed")
        template = Template(capture)
        template.add("a row", [[Segment(None, [copy.sum(0, dtype=copy.dtype)])]])
        return Segment(template, [copy])

    def released(self) -> Segment:
        """For all but a subscript. Whoever asked may go on to look, so it must stay as it is."""
        self._capture.aliases.watch([self._values], "a table that is read whole")
        with torch.enable_grad():
            return self._copy(self._values, self._marks)

    def store(self, items: Sequence[Any], index: Any, value: Any) -> None:
        capture, whole = self._capture, self._whole
        self._check_owner(items)
        if self._marks.dim() > 1 or not isinstance(value, torch.Tensor):
            raise Aliased("a table is given something other than a tensor")
        kind = capture.tracer.type_of(value)
        if whole.kind is None:
            ask_for_table(capture, whole.items, value)
        if whole.kind is None or not _are_alike(capture, kind, whole.kind):
            raise Aliased("a table is given tensors of different types")
        capture.aliases.watch([value], _ITEM)
        for body in filter(None, capture.rolling):
            body.stored.append(value)
        with torch.enable_grad():
            self._values[index] = value
        self._marks[index] = 0
        capture.item_gradients.stored(whole.values, whole.values.dim() - kind.rank)


class _Whole(NamedTuple):
    """What a table's rows have in common. `kind` is None until a tensor has been seen."""

    items: list[Any]
    kind: TensorType | None
    values: Any
    fillers: list[Any]
    guess: int | None


def _are_alike(capture: Capture, left: TensorType, right: TensorType) -> bool:
    same = capture.tracer.graph.facts.proves_equal(left.sizes, right.sizes)
    return same and (left.dtype, left.device) == (right.dtype, right.device)


class HeldTables:
    """Those that one loop asks for. If it cannot be rolled, the lists are put back."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._kinds: dict[int, TensorType | None] = {}
        self._before: dict[int, tuple[list[Any], list[Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def put_back(self) -> None:
        for holder, contents in self._before.values():
            holder[:] = contents

    def add(self, wanted: Tabulate) -> None:
        capture, items = self._capture, wanted.items
        if id(items) in self._kinds:
            if wanted.kind is None or self._kinds[id(items)] is not None:
                raise wanted
            for holder in (items, *self._before[id(items)][1]):
                if type(holder) is list:
                    holder[:] = self._before[id(holder)][1]
        rows = [item for item in items if type(item) is list]
        if len(set(map(id, rows))) < len(rows) or any(map(capture.external.owns, rows)):
            raise Unsupported("the rows of a table are one list, or are older than the call")
        self._before.update((id(holder), (holder, list(holder))) for holder in (items, *rows))
        cells = _Cells(capture, wanted.kind)
        with torch.enable_grad():
            values, marks = cells.gather(items)
        number, is_likely = capture.guess_in_loop() if cells.fillers else (None, False)
        whole = _Whole(items, cells.kind, values, cells.fillers, number if is_likely else None)
        table, at = HeldTable(capture, whole, values, marks, items), 0
        for item in items:
            if type(item) is list:
                table.row(at, item)
            at += segments.length(capture, [item])
        items[:] = [table]
        self._kinds[id(items)] = cells.kind


class _Cells:
    """Turns lists into tensors. A run is taken at once: its tensors start with the `lead` sizes."""

    def __init__(self, capture: Capture, kind: TensorType | None) -> None:
        self._capture, self.kind = capture, kind
        self.fillers: list[Any] = []

    def gather(self, items: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        self.kind = self.kind or self._first_kind(items, 0)
        values, marks = self._list(items, ())
        if marks.dim() > 2:
            raise Unsupported("a table is nested more than two deep")
        return values.clone(), marks.clone()

    def _first_kind(self, item: Any, lead: int) -> TensorType | None:
        if isinstance(item, torch.Tensor):
            kind = self._capture.tracer.type_of(item)
            return kind.with_sizes(kind.sizes[lead:])
        if isinstance(item, Segment):
            stacks = [stack.movedim(item.dim + lead, lead) for stack in item.stacks]
            return self._first_kind(_built(item, stacks), lead + 1)
        found = (self._first_kind(x, lead) for x, _ in _repeats(item if type(item) is list else []))
        return next(filter(None, found), None)

    def _list(self, items: list[Any], lead: tuple[Any, ...]) -> tuple[Any, Any]:
        if not items or segments.is_unfinished(items):
            raise Unsupported("a table is empty, or is still being filled")
        parts = [self._run(item, count, lead) for item, count in _repeats(items)]
        if len({marks.dim() for _, marks in parts}) > 1:
            raise Unsupported("a table holds both rows and other items")
        values, marks = (torch.cat(each, len(lead)) for each in zip(*parts, strict=True))
        self._capture.item_gradients.copied([values], [part for part, _ in parts])
        return values, marks

    def _run(self, item: Any, count: int, lead: tuple[Any, ...]) -> list[Any]:
        dim = len(lead)
        if not isinstance(item, Segment):
            parts = [part.unsqueeze(dim) for part in self._item(item, lead)]
            return [x.expand(*lead, count, *x.shape[dim + 1 :]) for x in parts]
        stacks = [stack.movedim(item.dim + dim, dim) for stack in item.stacks]
        return list(self._item(_built(item, stacks), (*lead, stacks[0].shape[dim])))

    def _item(self, item: Any, lead: tuple[Any, ...]) -> tuple[Any, Any]:
        capture, mark = self._capture, 0
        if type(item) is list:
            return self._list(item, lead)
        if isinstance(item, torch.Tensor):
            kind = capture.tracer.type_of(item)
            kind = kind.with_sizes(kind.sizes[len(lead) :])
            if self.kind is None or not _are_alike(capture, kind, self.kind):
                raise Unsupported("a table holds tensors of different types")
            capture.aliases.watch([item], _ITEM)
        elif is_atom(item):
            if not any(is_same(item, filler) for filler in self.fillers):
                self.fillers.append(item)
            mark = 1 + [is_same(item, filler) for filler in self.fillers].index(True)
            item = torch.zeros((), device="cpu")
            if self.kind is not None:
                item = capture.tracer.wrap(filled(self.kind, 0))
            item = item.expand((*lead, *item.shape))
        else:
            raise Unsupported("a table holds something other than tensors and constants")
        return item, torch.full(lead, mark, device="cpu")


def _built(run: Segment, stacks: list[Any]) -> Any:
    """An item of the run, with a whole stack for each of its tensors."""
    if run.template is None:
        return stacks[0]
    if not all(isinstance(slot.type, TensorType) for slot in run.template.slots):
        raise Unsupported("a table starts with numbers that a loop has computed")
    return run.template.build(stacks)[0]


def _repeats(items: list[Any]) -> Iterator[tuple[Any, int]]:
    """Each stretch of equal items, as `[x] * n` makes, with its length."""

    def key(item: Any) -> Any:
        if isinstance(item, Segment) or (type(item) is list and segments.has_runs(item)):
            return object()
        return tuple(map(id, item)) if type(item) is list else id(item)

    for _, stretch in itertools.groupby(items, key):
        first, *others = stretch
        yield first, 1 + len(others)
