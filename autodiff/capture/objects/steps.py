"""Sequences and iterators as a rolled loop reads them: at an index known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from autodiff.capture.control.lists import lookup, stacking
from autodiff.capture.control.lists.segments import has_runs
from autodiff.capture.faults import acts_for_user
from autodiff.capture.memory.path_dependent.aliases import Aliased
from autodiff.capture.numbers.tables import is_real_numpy_type
from autodiff.capture.objects import places
from autodiff.capture.objects.ranges import Range, range_length
from autodiff.capture.objects.structure import Sealed, is_same
from autodiff.ir.errors import Location

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

# Stacking a short list so as to index it at run time costs more than unrolling does.
SHORTEST_TABLE = 9
_SHORTEST_SEQUENCE = 17


class Stepwise(NamedTuple):
    """Among what a capture has ruled out: the loops of this line take their items one by one."""

    location: Location | None


def start_over(location: Location | None, reason: str) -> Aliased:
    error = Aliased(reason)
    error.branch = Stepwise(location)
    return error


def used_again(location: Location | None) -> Aliased:
    return start_over(location, "an iterator is used again after a loop over it")


def _nothing(is_reached: Any) -> None:
    return None


class Steps(NamedTuple):
    """A sequence that can be read at an index which is only known at run time.

    `end` does what asking for an item beyond the last would, given whether the loop gets that far.
    """

    length: Any
    item: Callable[[Any], Any]
    end: Callable[[Any], None] = _nothing

    def one_by_one(self) -> Iterator[Any]:
        yield from map(self.item, range(self.length))
        self.end(True)


class Lazy(Sealed):
    """An iterator that a loop can roll, if nothing has been taken from it yet.

    Beside iterating `plain`, it may offer `steps`, a `whole` list, or to `push` its items.
    One that `searches` may pass over many items to find its next.
    """

    def __init__(self, cls: type, plain: Callable[[], Iterator[Any]], **ways: Any) -> None:
        self.cls, self._plain, self._ways = cls, plain, ways
        self.started: Iterator[Any] | None = None
        self.is_optional = False  # Whether it is over a NumPy array, which nobody expects rolled.

    def reachable(self) -> list[Any]:
        return [*self._ways.values(), self.started]

    def offer(self, **ways: Any) -> Lazy:
        self._ways.update(ways)
        return self

    def way(self, name: str) -> Any:
        return self._ways.get(name) if self.started is None else None

    def exhaust(self) -> None:
        self.started = (item for item in range(0))

    def spend(self, location: Location | None) -> None:
        """The loop at this place has taken some of its items, and how many is not kept."""

        def refuse() -> None:
            raise used_again(location)

        self.started = iter(refuse, None)

    def steps(self) -> Steps | None:
        """Asking may use up the iterators that this one draws on, so from then on steps serve."""
        steps = (way := self.way("steps")) and way()
        if steps:
            self._go_by(steps)
        return steps

    def _go_by(self, steps: Steps) -> None:
        self._ways = {"steps": lambda: steps}
        self._plain = steps.one_by_one

    @acts_for_user
    def take_first(self) -> Any:
        """`next(self)`, leaving the rest to be rolled if it can be."""
        steps = self.steps()
        if steps is None or (steps.length > 0) is not True:
            return next(self)
        self._go_by(Steps(steps.length - 1, lambda index: steps.item(index + 1), steps.end))
        return steps.item(0)

    def _iterator(self) -> Iterator[Any]:
        if self.started is None:
            self.started = self._plain()
        return self.started

    def __iter__(self) -> Lazy:
        return self

    @acts_for_user
    def __next__(self) -> Any:
        return next(self._iterator())

    def __getattr__(self, name: str) -> Any:
        if name not in ("send", "throw", "close"):
            raise AttributeError(f"'{self.cls.__name__}' object has no attribute '{name}'")
        if not hasattr(iterator := self._iterator(), name):
            next(iterator)  # It is spent.
        return getattr(iterator, name)


def is_rollable(item: Any) -> bool:
    return isinstance(item, (range, Range, torch.Tensor, Lazy)) or has_runs(item)


def is_number_array(item: Any) -> bool:
    """Whether this is a NumPy vector whose items can be run-time numbers."""
    return type(item) is np.ndarray and item.ndim == 1 and is_real_numpy_type(item.dtype.type)


def is_long_table(item: Any) -> bool:
    """Whether this looks like data for each step, rather than something for each layer."""
    if is_number_array(item):
        return len(item) >= _SHORTEST_SEQUENCE
    if type(item) not in (list, tuple) or len(item) < _SHORTEST_SEQUENCE:
        return False
    first = item[0]
    is_data = isinstance(first, torch.Tensor) and not isinstance(first, torch.nn.Parameter)
    return is_data or type(first) in (int, float)


def _number_steps(items: list[Any]) -> Steps | None:
    kind = type(items[0])
    if kind not in (int, float) or any(type(item) is not kind for item in items):
        return None
    first, stride = items[0], items[1] - items[0]
    if kind is int and all(item == first + at * stride for at, item in enumerate(items)):
        return Steps(len(items), lambda index: first + index * stride)
    if kind is int and max(map(abs, items)) >= 1 << 63:
        return None
    table = torch.tensor(items, dtype=torch.int64 if kind is int else torch.float64, device="cpu")
    return Steps(
        len(items), lambda index: items[index] if isinstance(index, int) else table[index].item()
    )


def steps_of(capture: Capture, item: Any) -> Steps | None:
    if isinstance(item, (range, Range)):
        return Steps(range_length(capture, item), lambda index: item.start + index * item.step)
    if isinstance(item, torch.Tensor):
        return Steps(capture.tracer.length(item), item.__getitem__) if item.dim() else None
    if isinstance(item, Lazy):
        capture.advance(item)
        return item.steps()
    if is_number_array(item) and len(item) >= SHORTEST_TABLE:
        return Steps(len(item), lambda index: capture.item(item, index))
    if type(item) not in (list, tuple):
        return None
    steps = _table_steps(capture, capture.external.items(item))
    return _live(capture, item, steps) if steps and type(item) is list else steps


def _live(capture: Capture, items: list[Any], table: Steps) -> Steps:
    """The table serves for as long as the loop leaves the list alone."""
    before, location = list(items), capture.location()

    def item_at(index: Any) -> Any:
        return table.item(index) if places.holds(items, before) else capture.item(items, index)

    def end(_: Any) -> None:
        if not places.holds(items, before):
            if not is_same(capture.call(len, items), table.length):
                raise start_over(location, "a loop changes the length of the list that it is over")

    return Steps(table.length, item_at, end)


def _table_steps(capture: Capture, items: list[Any]) -> Steps | None:
    if not has_runs(items) and (len(items) < SHORTEST_TABLE or capture.in_optimiser()):
        return None  # An optimiser's lists have an item for each parameter, not for each step.
    if not has_runs(items) and (numbers := _number_steps(items)) is not None:
        return numbers
    if (whole := stacking.joined(capture, items)) is None:
        return None

    def item_at(index: Any) -> Any:
        is_at_hand = isinstance(index, int) and not has_runs(items[: index + 1])
        return items[index] if is_at_hand else whole.item(capture, index)

    return Steps(whole.count(capture), item_at)


def table_item(capture: Capture, items: list[Any], index: Any) -> Any:
    """`items[index]` for an index that is only known at run time."""
    if len(items) > 1 and not has_runs(items) and type(items[0]) is float:
        if all(type(item) is float for item in items):
            return torch.tensor(items, dtype=torch.float64, device="cpu")[index].item()
    if items and isinstance(items[0], torch.Tensor) and all(item is items[0] for item in items):
        if capture.fails(index >= -len(items)) or capture.fails(index < len(items)):
            raise IndexError("list index out of range")
        return items[0]
    trips = next((body.trips for body in reversed(capture.rolling) if body), None)
    one_step_each = isinstance(trips, int) and trips <= len(items) < SHORTEST_TABLE
    if has_runs(items) or not one_step_each:
        return lookup.item_at(capture, items, index)
    return items[index]
