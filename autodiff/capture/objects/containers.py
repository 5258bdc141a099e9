"""The methods of lists, tuples, deques, dicts and sets, with reads guarded and writes recorded."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.calling import opaque, polyfills
from autodiff.capture.control.carrying import is_invariant
from autodiff.capture.control.lists import lookup, positions, segments
from autodiff.capture.control.templates import TooEarly
from autodiff.capture.control.unions import may_be_unset, set_or_not
from autodiff.capture.faults import acts_for_user
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects import iteration, lookups, places
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.ranges import as_index
from autodiff.capture.objects.steps import table_item
from autodiff.capture.objects.structure import ATOMS, assemble, take_apart
from autodiff.capture.tensors.host import Unsupported

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_MUTATORS = {
    *("__init__", "__setitem__", "__delitem__", "__imul__", "__ior__", "__iand__", "__isub__"),
    *("__ixor__", "add", "appendleft", "clear", "difference_update", "discard", "extendleft"),
    *("insert", "intersection_update", "move_to_end", "pop", "popitem", "popleft", "remove"),
    *("reverse", "rotate", "sort", "symmetric_difference_update", "update"),
}
_BY_KEY = {"__getitem__", "__contains__", "get", "setdefault", "pop"}
_STORERS = {
    "insert",
    "appendleft",
    "__setitem__",
    "__init__",
}  # They never look at what they store.
_SEARCHES = {"__contains__", "index", "count", "remove"}


def call_method(capture: Capture, name: str, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the built-in method, whatever the container's own class overrides."""
    kind = (
        _Mapping if isinstance(container, dict)
        else _Set if isinstance(container, (set, frozenset))
        else _Sequence
    )  # fmt: skip
    model = kind(capture, container)
    special = getattr(model, f"on_{name.strip('_')}", None)
    if special is not None and name in _BY_KEY and isinstance(container, dict) and args:
        if type(args[0]) in ATOMS:
            return set_or_not(capture, container, args[0], lambda: special(*args, **kwargs))
    result = NotImplemented if special is None else special(*args, **kwargs)
    return model.generic(name, args, kwargs) if result is NotImplemented else result


class _Container:
    def __init__(self, capture: Capture, container: Any) -> None:
        self.capture, self.external, self.container = capture, capture.external, container
        self.base = places.base_of(container)

    @acts_for_user
    def generic(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        capture, method = self.capture, getattr(self.base, name)
        kwargs = {key: capture.callback(value) for key, value in kwargs.items()}
        copies = Copies(capture)
        visit = partial(opaque.compared, capture) if name in _SEARCHES else capture.concrete
        if name not in _STORERS:
            args = tuple(copies.expose(arg, visit) for arg in args)
        if name not in _MUTATORS:
            return copies.restored(method(copies.expose(self.container, visit), *args, **kwargs))
        self.external.open(self.container)
        if name in _SEARCHES:
            copies.expose(self.container, visit)
        if segments.has_runs(self.container):
            self.container[:] = segments.expand(capture, self.container)
        return method(self.container, *args, **kwargs)

    def on_iter(self) -> Any:
        return iteration.iterate_container(self.capture, self.container)

    def on_len(self) -> Any:
        if not self.external.is_open(self.container):
            self.external.original_items(self.container)
        return self.base.__len__(self.container)

    def on_contains(self, key: Any) -> Any:
        if lookups.is_run_time(key):
            keys = list(iteration.iterate_container(self.capture, self.container))
            if (found := lookups.is_among(self.capture, key, keys)) is not NotImplemented:
                return found
        if isinstance(self.container, frozenset):
            return frozenset.__contains__(self.container, self.capture.key(key))
        return self.external.has(self.container, self.capture.key(key))

    def on_clear(self) -> Any:
        self.external.clear(self.container)


class _Sequence(_Container):
    def on_len(self) -> Any:
        items = self.container
        if self.external.is_open(items) or isinstance(items, tuple):
            return segments.length(self.capture, list(self.base.__iter__(items)))
        if isinstance(items, deque) and items.maxlen is not None:
            return len(self.external.items(items))
        added = self.external.appended_to(items)
        return self.external.original_length(items) + segments.length(self.capture, added)

    @acts_for_user
    def on_getitem(self, key: Any) -> Any:
        capture, items = self.capture, self.container
        key = as_index(capture, key)
        if isinstance(key, Number):
            if key.is_backed and not segments.has_runs(items):
                key = key.specialize()
            elif not key.is_backed:
                positions.expect_growth(capture, items, key)
        if is_invariant(key) and segments.has_runs(items):
            positions.take_out(capture, items, key)
        if self._is_tail(key):  # Guards only those items, so the list may grow between calls.
            return [self.on_getitem(at) for at in range(key.start, 0)]
        if isinstance(key, int) and not self.external.is_open(items) and self.base is list:
            added = self.external.appended_to(items)
            if not added or (key < 0 and not segments.has_runs(added)):
                if key < 0 and -key <= len(added):
                    return added[key]
                return self.external.read_position(items, key + len(added), capture.in_user_code())
            if key < 0 and any(isinstance(item, segments.Pending) for item in added):
                return lookup.item_at(capture, items, key)
        found = (
            items if type(items) is list and self.external.is_open(items) else capture.items(items)
        )
        if isinstance(key, slice):
            moves = capture.rolling and any(map(lookups.is_run_time, (key.start, key.stop)))
            if moves and isinstance(key.stop, torch.SymInt):
                positions.expect_growth(capture, items, key.stop - 1)
            is_plain = not (moves or segments.has_runs(found))
            part = found[key] if is_plain else lookup.slice_of(capture, found, key)
            return tuple(part) if self.base is tuple else part
        if isinstance(key, Number):
            is_plain = not key.is_backed and not segments.has_runs(found)
            item = lookups.picked(capture, found, key) if is_plain else NotImplemented
            return table_item(capture, found, key) if item is NotImplemented else item
        return lookup.item_at(capture, found, key) if segments.has_runs(found) else found[key]

    def _is_tail(self, key: Any) -> bool:
        if (
            self.base is not list
            or not isinstance(key, slice)
            or self.external.is_open(self.container)
        ):
            return False
        from_end = type(key.start) is int and -len(self.container) <= key.start < 0
        return from_end and key.stop is key.step is None and not segments.has_runs(self.container)

    def on_setitem(self, key: Any, value: Any) -> Any:
        if isinstance(key, slice):
            return self.generic("__setitem__", (key, self._list(value)), {})
        if isinstance(key, (int, torch.SymInt)):
            if positions.store(self.capture, self.container, key, value):
                return None
        return NotImplemented

    def on_append(self, item: Any) -> None:
        self.external.append(self.container, [item])

    def on_extend(self, iterable: Any) -> None:
        if hasattr(type(iterable), "__next__"):  # It may read what it has added so far.
            self.capture.call(polyfills.relay, iterable, self.base.append.__get__(self.container))
        else:
            self.external.append(self.container, iteration.to_list(self.capture, iterable))

    def on_iadd(self, iterable: Any) -> Any:
        self.on_extend(iterable)
        return self.container

    def on_init(self, *args: Any, **kwargs: Any) -> Any:
        rest = map(self.capture.key, args[1:])
        return self.generic("__init__", (*map(self._list, args[:1]), *rest), kwargs)

    def on_insert(self, at: Any, item: Any) -> Any:
        if not (isinstance(at, int) and at == 0):
            return NotImplemented
        self.external.open(self.container)
        return self.base.insert(self.container, 0, item)

    def on_pop(self, *position: Any) -> Any:
        if not segments.has_runs(self.container) or position not in ((), (-1,), (0,)):
            return NotImplemented
        first = position == (0,)
        if first and segments.is_unfinished(self.container):
            raise TooEarly("a queue")  # Once it is full, its length stays the same.
        self.external.open(self.container)
        if not isinstance(self.container[0 if first else -1], segments.RUNS):
            return self.container.pop(*position)
        item = self.on_getitem(0 if first else -1)
        self.container[:] = self.on_getitem(slice(1, None) if first else slice(-1))
        return item

    def on_reverse(self) -> None:
        self.external.open(self.container)
        places.refill(
            self.container, segments.reverse(self.capture, places.contents(self.container))
        )

    def on_sort(self, **options: Any) -> None:
        self.external.open(self.container)
        items = self.capture.call(sorted, places.contents(self.container), **options)
        places.refill(self.container, items)

    def on_extendleft(self, iterable: Any) -> None:
        for item in self._list(iterable):
            self.generic("appendleft", (item,), {})

    def on_copy(self) -> Any:
        return (
            iteration.to_list(self.capture, self.container)
            if type(self.container) is list
            else NotImplemented
        )

    def on_add(self, other: Any) -> Any:
        if self.base is deque or not isinstance(other, self.base):
            return NotImplemented
        parts = [self.capture.items(side) for side in (self.container, other)]
        return self.base(parts[0] + parts[1])

    def on_mul(self, count: Any) -> Any:
        if self.base is deque or not isinstance(count, (int, torch.SymInt)):
            return NotImplemented
        items = iteration.to_list(self.capture, self.container)
        if self.base is list and isinstance(count, Number) and len(items) == 1:
            if (run := segments.repeated(self.capture, items[0], count)) is not None:
                return [run]
        return self.base(items * count.__index__())

    on_rmul = on_mul

    def on_contains(self, item: Any) -> Any:
        if not lookups.is_run_time(item):
            return NotImplemented
        return lookups.is_among(self.capture, item, self._list(self.container))

    def _list(self, iterable: Any) -> list[Any]:
        return list(iteration.iterate(self.capture, iterable))


class _Mapping(_Container):
    def _read(self, key: Any) -> Any:
        dynamic = self.capture.in_user_code() or self.capture.in_optimiser()  # As a rate is.
        return self.external.read(self.container, key, dynamic)

    def _write(self, key: Any, value: Any) -> None:
        if self.external.owns(self.container) and self.external.key_code(key) is None:
            raise Unsupported("an object made in the call becomes a key of a dict that outlives it")
        if may_be_unset(places.get(self.container, key)) and value is not MISSING:
            self._check_order(key)
        self.external.write(self.container, key, value)

    def _check_order(self, key: Any) -> None:
        """A key that was not there belongs after all that are."""
        pairs, negate = places.contents(self.container), self.capture.negate
        for other in list(pairs.values())[list(pairs).index(key) + 1 :]:
            is_absent = other.is_first if may_be_unset(other) else False
            is_in_order = negate(pairs[key].is_first) | is_absent
            self.capture.assume(is_in_order, "the order of a dict's keys depends on data")

    @acts_for_user
    def on_getitem(self, key: Any) -> Any:
        if (found := self._at_run_time(key, MISSING)) is not NotImplemented:
            return found
        mapping, key = self.container, self.capture.key(key)
        value = self._read(key)
        if value is not MISSING:
            return value
        if type(mapping) is defaultdict and mapping.default_factory is not None:
            value = self.capture.call(self.capture.attribute(mapping, "default_factory"))
            self._write(key, value)
            return value
        if type(mapping) is not defaultdict and hasattr(type(mapping), "__missing__"):
            return self.capture.call_method(mapping, "__missing__", key)
        raise KeyError(key)

    def _at_run_time(self, key: Any, default: Any) -> Any:
        if not lookups.is_run_time(key) or hasattr(type(self.container), "__missing__"):
            return NotImplemented
        return lookups.value_at(self.capture, self.external.items(self.container), key, default)

    def on_get(self, key: Any, default: Any = None) -> Any:
        if (found := self._at_run_time(key, default)) is not NotImplemented:
            return found
        value = self._read(self.capture.key(key))
        return default if value is MISSING else value

    def on_setitem(self, key: Any, value: Any) -> None:
        self._write(self.capture.key(key), value)

    def on_delitem(self, key: Any) -> None:
        if not self.on_contains(key):
            raise KeyError(key)
        self.on_setitem(key, MISSING)

    def on_pop(self, key: Any, default: Any = MISSING) -> Any:
        value = self.on_get(key := self.capture.key(key), MISSING)
        if value is MISSING and default is not MISSING:
            return default
        self.on_delitem(key)
        return value

    def on_setdefault(self, key: Any, default: Any = None) -> Any:
        if not self.on_contains(key):
            self.on_setitem(key, default)
        return self.on_getitem(key)

    def on_update(self, other: Any = (), /, **more: Any) -> None:
        for key, value in {**as_dict(self.capture, other), **more}.items():
            self.on_setitem(key, value)

    def on_init(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.container, defaultdict) and args:
            self.container.default_factory, *rest = args
            args = tuple(rest)
        return self.on_update(*args, **kwargs)

    def on_ior(self, other: Any) -> Any:
        self.on_update(other)
        return self.container

    def _seen(self) -> Any:
        """The mapping itself, or if it is external a copy of what capture sees in it."""
        if self.external.is_open(self.container):
            return self.container
        seen = self.capture.items(self.container)
        return self.container if places.holds(self.container, seen) else self.base(seen)

    def _view(self, name: str) -> Any:
        view = getattr(self.base, name)(seen := self._seen())
        if seen is not self.container:
            self.external.views[id(view)] = view, self.container, name
        return view

    def on_keys(self) -> Any:
        self.on_len()
        return self.base.keys(self.container)

    def on_values(self) -> Any:
        return self._view("values")

    def on_items(self) -> Any:
        return self._view("items")

    def on_copy(self) -> Any:
        if type(self.container) is defaultdict:
            factory = self.capture.attribute(self.container, "default_factory")
            return defaultdict(factory, self._seen())
        return self.base(self.base.items(self._seen()))


class _Set(_Container):
    def on_add(self, item: Any) -> None:
        self.external.open(self.container)
        set.add(self.container, self.capture.key(item))

    def on_init(self, iterable: Any = ()) -> None:
        self.on_update(iterable)

    def on_update(self, *iterables: Any) -> None:
        for iterable in iterables:
            for item in iteration.iterate(self.capture, iterable):
                self.on_add(item)


def as_dict(capture: Capture, source: Any) -> dict[Any, Any]:
    """`dict(source)`."""
    custom = hasattr(places.class_attribute(type(source), "__iter__"), "__code__")
    if isinstance(source, dict) and not custom:
        return capture.items(source)
    if hasattr(type(source), "keys"):
        keys = iteration.iterate(capture, capture.call_method(source, "keys"))
        return {key: capture.call_method(source, "__getitem__", key) for key in keys}
    pairs = (iteration.unpack(capture, p, (None, None)) for p in iteration.iterate(capture, source))
    return {capture.key(key): value for key, value in pairs}


class Copies:
    """What native code was given in place of the real objects, which its result must not keep."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._originals: dict[int, tuple[Any, Any]] = {}  # By the copy's identity.
        self._contents: list[tuple[Any, Any]] = []  # Of the mutable originals, as they were.
        self._seen: dict[int, Any] = {}

    def note(self, original: Any, copy: Any) -> Any:
        if copy is not original:
            self._originals[id(copy)] = original, copy
            if isinstance(original, (dict, *places.UNKEYED)):
                self._contents.append((original, places.contents(original)))
        return copy

    def expose(self, item: Any, visit: Callable[[Any], Any]) -> Any:
        return expose(self._capture, item, visit, self._seen, self.note)

    def restored(self, result: Any) -> Any:
        if id(result) in self._originals:
            return self._originals[id(result)][0]
        if not self._originals or id(result) in self._seen:
            return result
        if type(result).__module__ == "itertools":
            return self._lazily(result)
        if places.base_of(result) is None or self._capture.external.owns(result):
            return result
        form, children = take_apart(result)  # type: ignore[misc]
        real = [self._originals.get(id(child), (child,))[0] for child in children]
        return result if places.holds(real, children) else assemble(form, real)

    def _lazily(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            if not all(places.holds(*pair) for pair in self._contents):
                raise Unsupported("a container changes while native code iterates over it")
            if (item := next(iterator, MISSING)) is MISSING:
                return
            yield self.restored(item)


def expose(
    capture: Capture, item: Any, visit: Callable[[Any], Any], seen: dict[int, Any], note: Any = None
) -> Any:
    """`item` as native code may read it: guarded all through, and with no segments.

    `visit` gets whatever is not a container, and returns it or its replacement. `note` gets each
    container that is replaced, and its copy.
    """
    if isinstance(item, torch.Size) or places.base_of(item) is None:
        as_sequence = ["__getitem__"] if isinstance(item, Sequence) else []  # As `UserList` is.
        opaque.guard_for(capture, item, "__index__", "__float__", *as_sequence)
        return visit(item)
    if id(item) in seen:
        return seen[id(item)]
    seen[id(item)] = item
    items = capture.external.items(item)
    raw = list(places.base_of(item).__iter__(item))
    if isinstance(items, dict):
        items, raw = list(items.values()), list(places.contents(item).values())
    exposed = [expose(capture, part, visit, seen, note) for part in segments.expand(capture, items)]
    if len(exposed) != len(raw) or any(a is not b for a, b in zip(exposed, raw, strict=True)):
        form, children = take_apart(item)  # type: ignore[misc]
        if isinstance(form.items, int):
            form = form._replace(items=len(exposed))
        seen[id(item)] = assemble(form, [*exposed, *children[len(raw) :]])
        if note is not None:
            note(item, seen[id(item)])
    return seen[id(item)]
