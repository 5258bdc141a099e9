"""`zip`, `enumerate`, `map`, `reversed` and generator expressions, such that loops can roll."""

from __future__ import annotations

import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.calling import polyfills
from autodiff.capture.control.lists import segments, stacking
from autodiff.capture.control.lists.segments import has_runs
from autodiff.capture.control.templates import Compound
from autodiff.capture.faults import acts_for_user
from autodiff.capture.objects import places
from autodiff.capture.objects.iteration import iterate, require_iterable, walk
from autodiff.capture.objects.ranges import as_index
from autodiff.capture.objects.steps import (
    Lazy,
    Steps,
    Stepwise,
    is_long_table,
    is_number_array,
    is_rollable,
    start_over,
    steps_of,
)
from autodiff.ir.types import TensorType

if TYPE_CHECKING:
    from autodiff.capture.session import Capture


_LONGEST_UNROLLED = 32  # A generator that is cut off no later than this is simply run.


def pushing(capture: Capture, polyfill: Any, *args: Any) -> Callable[[Any], Any]:
    """The way to `push` of a generator among the polyfills."""
    return lambda consume: capture.call(polyfill, *args).way("push")(consume)


def only_pushes(item: Any) -> bool:
    return isinstance(item, Lazy) and bool(item.way("push")) and not item.way("endless")


def _if_rollable(iterator: Lazy, sources: Any) -> Lazy | None:
    firm = [x for x in sources if is_rollable(x) and not (isinstance(x, Lazy) and x.is_optional)]
    iterator.is_optional = not firm
    has_array = any(is_number_array(x) and is_long_table(x) for x in sources)
    return iterator if has_array or any(map(is_rollable, sources)) else None


def is_long(count: Any) -> bool:
    return not isinstance(count, int) or count > _LONGEST_UNROLLED


def zip_(capture: Capture, *iterables: Any, strict: bool = False) -> Any:
    iterators = [item for item in iterables if isinstance(item, Lazy)]
    for item in iterables:
        require_iterable(capture, item)

    def plain() -> Iterator[Any]:
        return zip(*[iterate(capture, item) for item in iterables], strict=strict)

    def steps_for(item: Any) -> Steps | None:
        return (isinstance(item, Lazy) and item.way("endless")) or steps_of(capture, item)

    def steps() -> Steps | None:
        if len(set(map(id, iterators))) < len(iterators):  # As in `zip(pairs, pairs)`.
            return None
        parts: list[Any] = list(map(steps_for, iterables))
        if None in parts:
            offer_to_push(parts)
            return None
        count = _shortest(capture, parts)
        if count is None:
            return None
        if strict and any(
            part.length is None or capture.fails(part.length == count) for part in parts
        ):
            return None
        for iterator in iterators:
            iterator.spend(capture.location())
        end = functools.partial(_end_zip, capture, parts, iterables, count)
        return Steps(count, lambda index: tuple(part.item(index) for part in parts), end)

    def offer_to_push(parts: list[Any]) -> None:
        """One generator can lead, if reading the others does nothing else."""
        at = parts.index(None)
        others = [item for item in iterators if item is not iterables[at]]
        if strict or parts.count(None) > 1 or not only_pushes(iterables[at]):
            return
        if not all(item.way("endless") for item in others) or list in map(type, iterables):
            return
        bounds = _shortest(capture, parts[:at]), _shortest(capture, parts[at + 1 :])

        def row(index: Any, item: Any) -> tuple[Any, ...]:
            return tuple(item if part is None else part.item(index) for part in parts)

        def push(consume: Any) -> None:
            for iterator in others:
                iterator.spend(capture.location())
            pushing(capture, polyfills.beside, iterables[at], row, *bounds)(consume)

        if all(map(is_long, bounds)):
            zipped.offer(push=push)

    zipped = Lazy(zip, plain, steps=steps)
    return _if_rollable(zipped, iterables) or plain()


def _shortest(capture: Capture, parts: list[Steps]) -> Any:
    """None if they are all endless."""
    count = None
    for length in (part.length for part in parts if part.length is not None):
        shorter = True if count is None else length < count
        if not isinstance(shorter, bool):
            count = capture.apply(min, count, length)
        elif shorter:
            count = length
    return count


def _end_zip(
    capture: Capture, parts: list[Steps], iterables: Any, count: Any, goes_on: Any
) -> None:
    """`zip` takes one more item from each iterable before the first that has run out."""

    def take(part: Steps) -> None:
        part.item(count)

    for part, iterable in zip(parts, iterables, strict=True):
        if part.length is None:
            continue
        has_more = part.length > count
        part.end(goes_on & capture.negate(has_more))
        goes_on = goes_on & has_more
        if isinstance(iterable, Lazy):
            capture.choose(goes_on, functools.partial(take, part), lambda: None)


def transposed(capture: Capture, rows: Any) -> list[tuple[Any, ...]] | None:
    """`zip(*rows)`, if the rows are flat tuples of tensors and their count is symbolic."""
    whole = stacking.joined(capture, capture.items(rows)) if has_runs(rows) else None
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


def _taken_steps(capture: Capture, iterable: Any, item: Callable[[Any, Any], Any]) -> Steps | None:
    """Steps that give `item(index, its item)`, after which an iterator is spent."""
    inner = steps_of(capture, iterable)
    if inner is None:
        return None
    if isinstance(iterable, Lazy):
        iterable.spend(capture.location())
    return inner._replace(item=lambda index: item(index, inner.item(index)))


@acts_for_user
def enumerate_(capture: Capture, iterable: Any, start: Any = 0) -> Any:
    start = as_index(capture, start)
    start = start if isinstance(start, torch.SymInt) else operator.index(start)

    def plain() -> Iterator[Any]:
        if isinstance(start, int):
            return enumerate(iterate(capture, iterable), start)
        return ((start + at, item) for at, item in enumerate(iterate(capture, iterable)))

    def steps() -> Steps | None:
        return _taken_steps(capture, iterable, lambda index, item: (start + index, item))

    push = pushing(capture, polyfills.enumerate_, iterable, start)
    return _if_rollable(Lazy(enumerate, plain, steps=steps, push=push), [iterable]) or plain()


def mapped(capture: Capture, cls: type, function: Callable[[Any], Any], iterable: Any) -> Lazy:
    """An iterator over `function(item)`."""
    require_iterable(capture, iterable)

    def plain() -> Iterator[Any]:
        return (function(item) for item in iterate(capture, iterable))

    def steps() -> Steps | None:
        if not is_rollable(iterable):
            return None
        return _taken_steps(capture, iterable, lambda _, item: function(item))

    return Lazy(cls, plain, steps=steps, push=pushing(capture, polyfills.map_, function, iterable))


def change_check(capture: Capture, items: Any) -> Callable[[], None] | None:
    """What starts the capture over if the list is no longer as it is now. None once it has."""
    before, location = list(items) if type(items) is list else None, capture.location()

    def check() -> None:
        if before is not None and not places.holds(items, before):
            raise start_over(location, "a list changes after an iterator over it is made")

    return None if before is not None and Stepwise(location) in capture.unrolled else check


def over_copy(capture: Capture, cls: type, copy: Any, check: Callable[[], None]) -> Lazy:
    """An iterator over slices of a sequence, which serve for as long as `check` passes."""

    def checked(item: Any) -> Any:
        check()
        return item

    def plain() -> Iterator[Any]:
        yield from map(checked, iterate(capture, copy))
        check()

    def steps() -> Steps | None:
        inner = _taken_steps(capture, copy, lambda _, item: checked(item))
        return inner and inner._replace(end=lambda goes_on: inner.end(checked(goes_on)))

    push = pushing(capture, polyfills.map_, checked, copy)
    return Lazy(cls, plain, steps=steps, push=lambda consume: checked(push(consume)))


def generated(
    capture: Capture, iterable: Any, bind: Any, test: Any, element: Any, is_last: bool
) -> Lazy:
    """One clause of a generator expression. Unless it `is_last`, `element` gives the next."""
    if is_last and test is None:
        return mapped(capture, types.GeneratorType, lambda item: element(*bind(item)), iterable)
    require_iterable(capture, iterable)
    polyfill = polyfills.generate if is_last else polyfills.generate_from
    return capture.call(polyfill, iterable, bind, test, element).offer(searches=True)


def reversed_(capture: Capture, sequence: Any) -> Any:
    def plain() -> Iterator[Any]:
        if isinstance(sequence, list):
            return walk(capture, sequence, backwards=True)
        if isinstance(sequence, (deque, dict)) and capture.external.is_open(sequence):
            return reversed(sequence)
        if isinstance(places.class_attribute(type(sequence), "__getitem__"), types.FunctionType):
            if not hasattr(type(sequence), "__reversed__"):
                positions = reversed(range(capture.call(len, sequence)))
                return (capture.item(sequence, at) for at in positions)
        return reversed(list(iterate(capture, sequence)))

    def steps() -> Steps | None:
        inner = steps_of(capture, sequence)
        return inner and inner._replace(item=lambda index: inner.item(inner.length - 1 - index))

    if isinstance(sequence, torch.Tensor):
        return sequence.flip(0) if sequence.dim() else sequence
    if isinstance(places.class_attribute(type(sequence), "__reversed__"), types.FunctionType):
        return capture.call_method(sequence, "__reversed__")
    if hasattr(type(sequence), "__next__") or isinstance(sequence, (set, frozenset)):
        raise TypeError(f"'{capture.visible_type(sequence).__name__}' object is not reversible")
    if has_runs(sequence):
        if (check := change_check(capture, sequence)) is None:
            return plain()

        def checking(way: Callable[[], Any]) -> Callable[[], Any]:
            return lambda: check() or way()

        whole = checking(lambda: segments.reverse(capture, capture.items(sequence)))
        return Lazy(reversed, checking(plain), steps=checking(steps), whole=whole)
    return Lazy(reversed, plain, steps=steps) if is_rollable(sequence) else plain()
