"""Iteration, plain or by a symbolic index: ranges, tensors, `zip`, `enumerate` and `reversed`."""

from __future__ import annotations

import builtins
import itertools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from autodiff.capture.calling import recipes
from autodiff.capture.control import segments
from autodiff.capture.control.either import splits
from autodiff.capture.control.segments import RUNS, has_runs
from autodiff.capture.control.templates import Compound
from autodiff.capture.objects import places
from autodiff.capture.objects.structure import Record, Sealed
from autodiff.capture.rewriting.expressions import Shape
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.numbers import Number
from autodiff.ir.types import TensorType

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

# Stacking a short list so as to index it at run time costs more than unrolling does.
_SHORTEST_TABLE = 9
_SHORTEST_SEQUENCE = 17


class Steps(NamedTuple):
    """A sequence that can be read at an index which is only known at run time."""

    length: Any
    item: Callable[[Any], Any]


class Range(Record):
    """A `range` with a symbolic start or stop."""

    def __init__(self, start: Any, stop: Any, step: int) -> None:
        self.start, self.stop, self.step = start, stop, step

    def concrete(self) -> range:
        return range(self.start, self.stop, self.step)


class Lazy(Sealed):
    """An iterator that a loop can roll, if nothing has been taken from it yet.

    Beside iterating `plain`, it may offer `steps`, a `whole` list, or to `push` its items.
    """

    def __init__(self, cls: type, plain: Callable[[], Iterator[Any]], **ways: Any) -> None:
        self.cls, self._plain, self._ways = cls, plain, ways
        self._started: Iterator[Any] | None = None

    def reachable(self) -> list[Any]:
        return list(self._ways.values())

    def offer(self, **ways: Any) -> Lazy:
        self._ways.update(ways)
        return self

    def way(self, name: str) -> Any:
        return self._ways.get(name) if self._started is None else None

    def spend(self, is_exhausted: bool) -> None:
        self._started = iter(()) if is_exhausted else _spent()

    def steps(self) -> Steps | None:
        """Asking may use up the iterators that this one draws on, so from then on steps serve."""
        steps = (way := self.way("steps")) and way()
        if steps:
            self._go_by(steps)
        return steps

    def _go_by(self, steps: Steps) -> None:
        self._ways = {"steps": lambda: steps}
        self._plain = lambda: map(steps.item, range(steps.length))

    def take_first(self) -> Any:
        """`next(self)`, leaving the rest to be rolled if it can be."""
        steps = self.steps()
        if steps is None or (steps.length > 0) is not True:
            return next(self)
        self._go_by(Steps(steps.length - 1, lambda index: steps.item(index + 1)))
        return steps.item(0)

    def _iterator(self) -> Iterator[Any]:
        if self._started is None:
            self._started = self._plain()
        return self._started

    def __iter__(self) -> Lazy:
        return self

    def __next__(self) -> Any:
        return next(self._iterator())

    def __getattr__(self, name: str) -> Any:
        if name not in ("send", "throw", "close"):
            raise AttributeError(f"'{self.cls.__name__}' object has no attribute '{name}'")
        return getattr(self._iterator(), name)


def _spent() -> Iterator[Any]:
    raise Unsupported("an iterator is used again after a loop over it")
    yield


def make_range(capture: Capture, *args: Any) -> range | Range:
    args = tuple(capture.apply(int, a) if isinstance(a, torch.Tensor) else a for a in args)
    if not 0 < len(args) <= 3 or not all(isinstance(arg, (int, torch.SymInt)) for arg in args):
        return range(*args)
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    if isinstance(start, Number) or isinstance(stop, Number):
        return Range(start, stop, range(0, 0, step).step)
    return range(start, stop, step)


def range_length(capture: Capture, span: range | Range) -> Any:
    if isinstance(span, range):
        return len(span)
    distance = span.stop - span.start if span.step > 0 else span.start - span.stop
    count = (distance + abs(span.step) - 1) // abs(span.step)
    positive = count >= 0
    return (
        (count if positive else 0) if isinstance(positive, bool) else capture.apply(max, count, 0)
    )


def range_item(capture: Capture, span: range | Range, key: Any) -> Any:
    count = range_length(capture, span)
    if isinstance(key, slice):
        if key.start is None and key.stop is None and key.step == -1:
            last = span.start + (count - 1) * span.step
            return make_range(capture, last, span.start - span.step, -span.step)
        if key.stop is None and key.step is None and isinstance(key.start, int) and key.start >= 0:
            return make_range(capture, span.start + key.start * span.step, span.stop, span.step)
        return (span.concrete() if isinstance(span, Range) else span)[key]
    key = key + count if key < 0 else key
    if capture.fails(key >= 0) or capture.fails(key < count):
        raise IndexError("range object index out of range")
    return span.start + key * span.step


def is_rollable(item: Any) -> bool:
    return isinstance(item, (range, Range, torch.Tensor, Lazy)) or has_runs(item)


def is_number_array(item: Any) -> bool:
    """Whether this is a NumPy vector whose items compute as Python's numbers do."""
    return type(item) is np.ndarray and item.ndim == 1 and item.dtype in (np.float64, np.int64)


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
    if is_number_array(item) and len(item) >= _SHORTEST_TABLE:
        return Steps(len(item), lambda index: capture.item(item, index))
    if type(item) not in (list, tuple):
        return None
    items = capture.outside.items(item)
    if not has_runs(items) and len(items) < _SHORTEST_TABLE:
        return None
    if not has_runs(items) and (numbers := _number_steps(items)) is not None:
        return numbers
    if (whole := segments.joined(capture, items)) is None:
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
    one_step_each = isinstance(trips, int) and trips <= len(items) < _SHORTEST_TABLE
    if has_runs(items) or not one_step_each:
        return segments.item_at(capture, items, index)
    return items[index]


def iterate(capture: Capture, item: Any) -> Iterator[Any]:
    """`iter(item)`, with everything that it yields guarded."""
    item = capture.concrete(item)
    cls = type(item)
    if cls in (range, str, bytes, torch.Size) or isinstance(item, torch.Tensor):
        return iter(item)
    method = places.class_attribute(cls, "__iter__")
    if isinstance(method, types.FunctionType) and not isinstance(item, Sealed):
        item = capture.call_method(item, "__iter__")
        method = None
    if isinstance(following := places.class_attribute(type(item), "__next__"), types.FunctionType):
        if not isinstance(item, Sealed):
            return _by_calls(lambda _: capture.call_method(item, "__next__"), StopIteration)
    if following is not places.MISSING:
        capture.advance(item)
        return item
    if places.base_of(item) is not None:
        return iterate_container(capture, item)
    if method is places.MISSING and places.is_python_class(cls) and hasattr(cls, "__getitem__"):
        return _by_calls(lambda at: capture.call_method(item, "__getitem__", at), IndexError)
    return iter(capture.expose(item))


def iterate_container(capture: Capture, container: Any) -> Iterator[Any]:
    if not capture.outside.is_open(container):
        if isinstance(container, dict):
            capture.outside.original_items(container)
            return places.base_of(container).__iter__(container)
        return iter(segments.expand(capture, capture.items(container)))
    items = places.base_of(container).__iter__(container)
    return _without_runs(capture, items) if isinstance(container, (list, tuple)) else items


def _without_runs(capture: Capture, items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, RUNS):
            yield from segments.expand(capture, [item])
        else:
            yield item


def _by_calls(step: Callable[[int], Any], end: type[Exception]) -> Iterator[Any]:
    for at in itertools.count():
        try:
            item = step(at)
        except end:
            return
        yield item


@splits
def unpack(capture: Capture, value: Any, shape: Shape) -> Any:
    """`value` in a form that Python can unpack to a target of this shape without reading more."""
    if not isinstance(shape, tuple):
        return value
    items = iterate(capture, value)
    found = list(items if "*" in shape else itertools.islice(items, len(shape) + 1))
    star = shape.index("*") if "*" in shape else len(shape)
    for at, part in enumerate(shape):
        position = at if at < star else at - len(shape)
        if isinstance(part, tuple) and -len(found) <= position < len(found):
            found[position] = unpack(capture, found[position], part)
    return found


def bound_values(capture: Capture, value: Any, shape: Shape) -> list[Any]:
    """What each name of a target of this shape is given."""
    if not isinstance(shape, tuple):
        return [value]
    found = list(iterate(capture, value))
    if "*" in shape and len(found) >= len(shape) - 1:
        star = shape.index("*")
        end = len(found) - (len(shape) - star - 1)
        found[star:end] = [found[star:end]]
    pairs = zip(found, shape, strict=True)
    return [bound for item, part in pairs for bound in bound_values(capture, item, part)]


def zip_(capture: Capture, *iterables: Any, strict: bool = False) -> Any:
    def plain() -> Iterator[Any]:
        return zip(*[iterate(capture, item) for item in iterables], strict=strict)

    def steps() -> Steps | None:
        if len({id(it) for it in iterables if isinstance(it, Lazy)}) < sum(
            isinstance(it, Lazy) for it in iterables
        ):
            return None
        endless = [isinstance(item, Lazy) and item.way("endless") for item in iterables]
        parts = [way or steps_of(capture, it) for way, it in zip(endless, iterables, strict=True)]
        if any(part is None for part in parts):
            return None
        found: list[Any] = parts
        finite = [part for part in found if part.length is not None]
        if not finite or (strict and any(endless)):
            return None
        count = finite[0].length
        for part in finite[1:]:
            if strict and capture.fails(part.length == count):
                return None
            shorter = part.length < count
            if not isinstance(shorter, bool):
                count = capture.apply(min, count, part.length)
            elif shorter:
                count = part.length
        for item in iterables:
            if isinstance(item, Lazy):
                item.spend(is_exhausted=False)
        return Steps(count, lambda index: tuple(part.item(index) for part in found))

    return Lazy(zip, plain, steps=steps) if any(map(is_rollable, iterables)) else plain()


def transposed(capture: Capture, rows: Any) -> list[tuple[Any, ...]] | None:
    """`zip(*rows)`, if the rows are flat tuples of tensors and their count is symbolic."""
    whole = segments.joined(capture, capture.items(rows)) if has_runs(rows) else None
    if whole is None or whole.template is None or (whole.count(capture) > 0) is not True:
        return None
    nodes, slots = whole.template.nodes, whole.template.slots
    root: Any = nodes[whole.template.roots[0]]
    if not isinstance(root, Compound) or not issubclass(root.form.cls, (tuple, list)):
        return None
    columns: list[Any] = [nodes[child] for child in root.children]
    if not all(isinstance(at, int) and isinstance(slots[at].type, TensorType) for at in columns):
        return None
    return [(segments.Segment(None, [whole.stacks[at]], whole.dim),) for at in columns]


def enumerate_(capture: Capture, iterable: Any, start: Any = 0) -> Any:
    def plain() -> Iterator[Any]:
        return ((start + at, item) for at, item in enumerate(iterate(capture, iterable)))

    def steps() -> Steps | None:
        inner = steps_of(capture, iterable)
        if inner and isinstance(iterable, Lazy):
            iterable.spend(is_exhausted=False)
        return inner and Steps(inner.length, lambda index: (start + index, inner.item(index)))

    return Lazy(enumerate, plain, steps=steps) if is_rollable(iterable) else plain()


def mapped(capture: Capture, cls: type, function: Callable[[Any], Any], iterable: Any) -> Any:
    """An iterator over `function(item)`."""
    if not is_rollable(iterable):
        return map(function, iterate(capture, iterable))

    def steps() -> Steps | None:
        inner = steps_of(capture, iterable)
        if inner and isinstance(iterable, Lazy):
            iterable.spend(is_exhausted=False)
        return inner and Steps(inner.length, lambda index: function(inner.item(index)))

    return Lazy(cls, lambda: map(function, iterate(capture, iterable)), steps=steps)


def reversed_(capture: Capture, sequence: Any) -> Any:
    def plain() -> Iterator[Any]:
        return builtins.reversed(list(iterate(capture, sequence)))

    def steps() -> Steps | None:
        inner = steps_of(capture, sequence)
        return inner and Steps(inner.length, lambda index: inner.item(inner.length - 1 - index))

    if isinstance(sequence, torch.Tensor):
        return sequence.flip(0) if sequence.dim() else sequence
    if isinstance(places.class_attribute(type(sequence), "__reversed__"), types.FunctionType):
        return capture.call_method(sequence, "__reversed__")
    if hasattr(type(sequence), "__next__") or isinstance(sequence, (set, frozenset)):
        raise TypeError(f"'{capture.visible_type(sequence).__name__}' object is not reversible")
    if has_runs(sequence):
        return Lazy(
            reversed,
            plain,
            steps=steps,
            whole=lambda: segments.reverse(capture, capture.items(sequence)),
        )
    return Lazy(reversed, plain, steps=steps) if is_rollable(sequence) else plain()


def to_list(capture: Capture, iterable: Any = ()) -> list[Any]:
    """`list(iterable)`, keeping a symbolic length symbolic."""
    if type(iterable) in (list, tuple):
        items = capture.items(iterable)
        return segments.expand(capture, items) if segments.is_unfinished(items) else items
    if isinstance(iterable, torch.Tensor) and iterable.dim():
        return list(unbind(capture, iterable))
    if isinstance(iterable, Lazy):
        if (whole := iterable.way("whole")) is None:
            return capture.call(recipes.collect, iterable)
        capture.advance(iterable)
        iterable.spend(is_exhausted=True)
        return whole()
    return list(iterate(capture, iterable))


def unbind(capture: Capture, input: torch.Tensor, dim: int = 0) -> tuple[Any, ...]:
    if not input.dim() or (isinstance(count := input.size(dim), int) and count < 2):
        return input.unbind(dim)
    if not torch.is_grad_enabled() and input.requires_grad:
        return input.unbind(dim)
    return (segments.Segment(None, [input], dim % input.dim(), is_unbound=True),)


def split(capture: Capture, tensor: torch.Tensor, size: Any, dim: int = 0) -> Any:
    """Many pieces are a segment, and perhaps a short one. A few are more likely a cell's gates."""
    if isinstance(size, int) and size > 0 and tensor.dim():
        total = tensor.size(dim)
        is_time = isinstance(total, Number) and (size == 1 or total >= size)
        if is_time or total >= size * _SHORTEST_TABLE:
            dim, count = dim % tensor.dim(), total // size
            parts = (
                [tensor] if total % size == 0 else tensor.split([count * size, total % size], dim)
            )
            return (*unbind(capture, parts[0].unflatten(dim, (count, size)), dim), *parts[1:])
    return tensor.split(size, dim)


def chunk(capture: Capture, input: torch.Tensor, chunks: Any, dim: int = 0) -> Any:
    if input.dim() and (isinstance(chunks, Number) or chunks >= _SHORTEST_TABLE):
        if isinstance(size := input.size(dim) // chunks, int) and size * chunks == input.size(dim):
            return split(capture, input, size, dim)
    return input.chunk(chunks, dim)
