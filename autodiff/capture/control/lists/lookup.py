"""Indexing and slicing a list that has runs, or that a rolled loop is still filling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.control.carrying import is_invariant
from autodiff.capture.control.lists import tables
from autodiff.capture.control.lists.segments import (
    Growing,
    Pending,
    ReadWhole,
    Segment,
    expand,
    has_runs,
    is_unfinished,
    length,
    reverse,
)
from autodiff.capture.control.lists.stacking import joined

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_NO_FIXED_DISTANCE = "a step reads a growing list at no fixed distance from its end"
_WRITTEN = "an item that data picks from a list is changed in place"
_NOT_STORED = "a step reads a place in a list where no step has stored yet"


def item_at(capture: Capture, items: Sequence[Any], index: Any) -> Any:
    """`items[index]`, where the list has runs or the index is only known at run time."""
    if items and isinstance(items[0], tables.HeldTable):
        return items[0].read(items, index)
    item = _item_among(capture, items, index)
    tables.note_row(capture, item, items)
    return item


def _item_among(capture: Capture, items: Sequence[Any], index: Any) -> Any:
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
    if items and isinstance(items[0], Segment) and (index >= 0) is True:
        if (index < items[0].count(capture)) is True:  # Then nothing need be joined.
            return items[0].item(capture, index)
    retry = None if capture.rolling or has_runs(items) else (_WRITTEN, capture.location())
    if retry in capture.unrolled:
        return _guessed_item(capture, items, index)
    if (whole := joined(capture, items, retry=retry)) is not None:
        return whole.item(capture, index)
    # A list that an index runs off is growing, whereas layers of unlike sizes are better unrolled.
    if capture.rolling and not is_invariant(index) and (index < length(capture, items)) is not True:
        if all(isinstance(item, torch.Tensor) for item in items):
            if (whole := joined(capture, items, pads_for=())) is not None:
                return whole.item(capture, index)
    has_gaps = any(map(_is_gap, items)) and any(isinstance(x, torch.Tensor) for x in items)
    if not is_invariant(index) and (has_gaps or any(type(item) is list for item in items)):
        tables.ask_for_table(capture, items)
    return expand(capture, items)[index]


def _guessed_item(capture: Capture, items: Sequence[Any], index: Any) -> Any:
    """The item itself. Each position that calls pick gets code of its own."""
    low, high = 0, len(items)
    if capture.fails(index >= -high) or capture.fails(index < high):
        raise IndexError("list index out of range")
    while high - low > 1:
        middle = (low + high) // 2
        is_before = capture.guess(capture.truth(index % len(items) < middle), True, _WRITTEN)
        low, high = (low, middle) if is_before else (middle, high)
    return items[low]


def _is_gap(item: Any) -> bool:
    """Whether this is `None`, or a run of one constant."""
    template = item.template if isinstance(item, Segment) else None
    return item is None or (template is not None and not template.slots)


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
    if not pending.hides_items and (position >= length(capture, before + after)) is not True:
        if not capture.fails(position >= 0, _NOT_STORED):
            return item_at(capture, before + after, position)
    if pending.added is None:
        raise ReadWhole(pending.holder, _NO_FIXED_DISTANCE)
    depth = length(capture, before + after) + pending.added - position
    if isinstance(depth, torch.SymInt):  # Unrolling an inner loop over lags would fix it.
        raise ReadWhole(pending.holder, _NO_FIXED_DISTANCE, (capture.tracer.value_of(depth),))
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
        raise ReadWhole(pending.holder, _NO_FIXED_DISTANCE)
    if depth <= len(after):
        return after[-depth]
    depth -= len(after)
    if depth > len(pending.tail):
        raise Growing(pending.holder, depth)
    return pending.tail[-depth]


def slice_of(capture: Capture, items: Sequence[Any], key: slice) -> list[Any]:
    start, stop, step = key.start, key.stop, key.step
    if items and isinstance(items[0], tables.HeldTable):
        if step == -1 and start is stop is None:
            return reverse(capture, items[0].read(items, slice(None)))
        return items[0].read(items, key)
    if any(isinstance(item, Pending) and not item.hides_items for item in items):
        before, pending, after = _around_pending(items)
        if stop is not None and not pending.is_backwards and (stop >= 0) is True:
            is_stored = stop <= length(capture, before + after)
            if (start is None or (start >= 0) is True) and not capture.fails(
                is_stored, _NOT_STORED
            ):
                return slice_of(capture, before + after, key)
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
