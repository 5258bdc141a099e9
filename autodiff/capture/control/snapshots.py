"""The state that some code can reach: what it changes of it, and putting it back."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from types import BuiltinMethodType, CellType, FunctionType, MethodWrapperType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autodiff.capture.control.templates import Mismatch, TooEarly
from autodiff.capture.control.unions import may_be_unset
from autodiff.capture.memory.path_dependent.aliases import UNKNOWN_ORIGIN
from autodiff.capture.memory.storage import Storage
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects import places
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.structure import ATOMS, Sealed, is_same, take_apart
from autodiff.capture.objects.tracking import DICT_VIEWS
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.proxy import own_attributes

if TYPE_CHECKING:
    from autodiff.capture.session import Capture


class Change(NamedTuple):
    holder: Any
    key: Any
    path: str
    old: Any
    new: Any


class Addition(NamedTuple):
    """Items put at one end of a list."""

    holder: list[Any]
    path: str
    items: list[Any]
    in_front: bool


class Changes(NamedTuple):
    places: dict[tuple[int, Any], Change]
    additions: dict[int, Addition]


class Snapshot:
    """Shallow copies of the internal objects that `roots` reach, and of written external ones.

    While it is entered, nothing may happen that `restore` could not take back.
    """

    def __init__(self, capture: Capture, roots: Iterable[Any]) -> None:
        self.capture, self.external = capture, capture.external
        self.objects: dict[int, Any] = {}
        self._saved: dict[int, tuple[Any, Any, str]] = {}
        self._written = {key: record.copy() for key, record in self.external.written.items()}
        pending = [(root, "") for root in roots] + [(capture.replays, "what is printed")]
        pending += [(cls, cls.__name__) for cls in capture.own_classes]
        for key, record in self._written.items():
            holder, path = record.holder, self._path_of(record.holder)
            self._saved[key] = holder, places.contents(holder), path
            if record.whole:
                pending += _members(self._saved[key][1], path)
            pending += [(places.get(holder, name), _step(path, name)) for name in record.keys]
            pending += [(item, path) for item in self.external.appended_to(holder)]
        self._walk(pending)
        self.mark = capture.tracer.snapshot()

    def __enter__(self) -> Snapshot:
        self.external.snapshots.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.external.snapshots.pop()

    def _path_of(self, holder: Any) -> str:
        source = self.external.source_of(holder)
        return source.path if source else ""

    def _walk(self, pending: list[tuple[Any, str]]) -> None:
        for item, path in pending:  # It grows, so the nearest name for an object comes first.
            if type(item) in ATOMS or id(item) in self.objects or self.external.owns(item):
                continue
            self.objects[id(item)] = item
            if isinstance(item, FunctionType):
                pending += zip(item.__closure__ or (), item.__code__.co_freevars, strict=True)
                pending += [(item.__defaults__, path), (item.__kwdefaults__, path)]
                pending.append((vars(item), path + "."))
            elif isinstance(item, type) and item in self.capture.own_classes:
                pending += self._save(item, path + ".")
            elif isinstance(item, DICT_VIEWS):
                pending += [(mapping, path) for mapping in gc.get_referents(item)]
            elif isinstance(item, BaseException) and not isinstance(item, Unsupported):
                pending += [(vars(item), path + "."), (item.args, path)]
            elif self.capture.is_frame(item):
                pending += [(cell, name) for name, cell in item.cells.items()]
                pending.append((item.push, path))
            elif isinstance(item, (BuiltinMethodType, MethodWrapperType)):
                pending.append((item.__self__, path))
            elif isinstance(item, Sealed):
                pending += [(part, path) for part in item.reachable()]
            elif isinstance(item, torch.Tensor):
                pending += _members(own_attributes(item), path + ".")
            elif isinstance(item, CellType):
                pending += self._save(item, path)
            elif (parts := take_apart(item)) is not None:
                form, children = parts
                if not form.is_mutable or not places.is_holder(item):
                    pending += [(child, path) for child in children]
                    continue
                if places.base_of(item) is not None or places.slots_of(type(item)):
                    pending += self._save(item, path)
                if (attributes := places.instance_dict(item)) is not None:
                    pending.append((attributes, path + "."))

    def _save(self, holder: Any, path: str) -> list[tuple[Any, str]]:
        contents = places.contents(holder)
        self._saved[id(holder)] = holder, contents, path
        keys = contents if isinstance(contents, dict) else ()
        return _members(contents, path) + [(k, path) for k in keys if type(k) not in ATOMS]

    def opened(self, holder: Any) -> None:
        """An external holder is about to be refilled with what capture sees in it."""
        external = self.external
        record = self._written.setdefault(id(holder), external.written[id(holder)].untouched())
        before = self._saved.get(id(holder), (holder, record.original))[1]
        if isinstance(holder, dict):
            now: Any = {
                key: value if key in record.keys else external.original(holder, key)
                for key, value in before.items()
            }
        else:
            now = external.original_items(holder) + before[len(record.original) :]
            now = before if record.appended and getattr(holder, "maxlen", None) else now
        record.whole = True
        self._saved[id(holder)] = holder, now, self._path_of(holder)

    def restore(self) -> None:
        external = self.external
        for key, record in external.written.items():
            if key not in self._written:
                external.undo(record)
        for holder, contents, _ in self._saved.values():
            if not places.holds(holder, contents):
                places.refill(holder, contents)
        external.written = {key: record.copy() for key, record in self._written.items()}
        self.capture.tracer.restore(self.mark)

    def changes(self) -> Changes:
        found = Changes({}, {})
        fresh = {
            key: (record.holder, record.original, self._path_of(record.holder))
            for key, record in self.external.written.items()
            if key not in self._saved
        }
        for holder, before, path in (*self._saved.values(), *fresh.values()):
            if isinstance(before, dict):
                self._compare_keyed(holder, before, path, found)
            elif not places.holds(holder, before):
                _compare_sequence(holder, before, path, found)
        return found

    def _compare_keyed(self, holder: Any, before: Any, path: str, found: Changes) -> None:
        record, earlier = self.external.written.get(id(holder)), self._written.get(id(holder))
        partial = record is not None and not record.whole
        if isinstance(holder, dict) and not path.endswith("."):
            _require_order(before, places.contents(holder), path)
        for key in record.keys if record and partial else {**before, **places.contents(holder)}:
            old, new = before.get(key, MISSING), places.get(holder, key)
            if partial and (earlier is None or key not in earlier.keys):
                old = self.external.original(holder, key)
            if not is_same(old, new):
                found.places[id(holder), key] = Change(holder, key, _step(path, key), old, new)

    def changed_holders(self) -> list[Any]:
        """However they have changed."""
        saved = self._saved.values()
        found = [holder for holder, before, _ in saved if not places.holds(holder, before)]
        return found + [
            r.holder for key, r in self.external.written.items() if key not in self._saved
        ]

    def written_storages(self) -> list[Any]:
        return self.capture.tracer.written_since(self.mark)

    def existed(self, item: Any) -> bool:
        if isinstance(item := self.capture.aliases.memory_of(item), Storage):
            return item.serial < self.mark.serial
        return id(item) in self.objects or self.external.owns(item) or item is UNKNOWN_ORIGIN


def _require_order(before: dict[Any, Any], now: dict[Any, Any], path: str) -> None:
    """A graph carries a dict's values, but not the order of its keys."""
    sure = [key for key in now if not any(may_be_unset(side.get(key)) for side in (before, now))]
    kept = list(filter(set(sure).__contains__, before))
    if kept != sure[: len(kept)]:
        raise Mismatch(path, "keys in one order", "keys in another")


def _compare_sequence(holder: Any, before: list[Any], path: str, found: Changes) -> None:
    now = places.contents(holder)
    extra = len(now) - len(before)
    if isinstance(holder, set):
        raise Unsupported(f"the set `{path}` changes")
    if extra == 0:
        for at, (old, new) in enumerate(zip(before, now, strict=True)):
            if not is_same(old, new):
                found.places[id(holder), at] = Change(holder, at, _step(path, at), old, new)
        return
    if extra > 0 and isinstance(holder, list):
        if all(old is new for old, new in zip(before, now, strict=False)):
            found.additions[id(holder)] = Addition(holder, path, now[len(before) :], False)
            return
        if all(old is new for old, new in zip(before, now[extra:], strict=True)):
            found.additions[id(holder)] = Addition(holder, path, now[:extra], True)
            return
    if extra > 0 and getattr(holder, "maxlen", None):
        raise TooEarly(path)
    raise Mismatch(path, f"{len(before)} items long", f"{len(now)} items long")


def _step(path: str, key: Any) -> str:
    if key is None:
        return path
    if path.endswith(".") or not path:
        return f"{path}{key}"
    return f"{path}[{key!r}]" if type(key) in ATOMS else f"{path}[...]"


def _members(contents: Any, path: str) -> list[tuple[Any, str]]:
    pairs = contents.items() if isinstance(contents, dict) else enumerate(contents)
    return [
        (item, _step(path, key))
        for key, item in pairs
        if type(item) not in ATOMS
        and (not isinstance(item, (torch.Tensor, Number)) or own_attributes(item))
    ]
