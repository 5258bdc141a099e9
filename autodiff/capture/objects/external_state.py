"""The places in external objects: guards on what is read, and a record of what is written.

Writes really happen during capture, and are undone when it ends.
"""

from __future__ import annotations

import contextlib
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from attrs import Factory, define, evolve

from autodiff.capture.control.unions import may_be_unset, settled
from autodiff.capture.guards import GuardCode
from autodiff.capture.memory.path_dependent.aliases import Aliased
from autodiff.capture.objects import places
from autodiff.capture.objects.grad_places import GRAD, GradPlace
from autodiff.capture.objects.places import EVERYTHING, MISSING
from autodiff.capture.objects.structure import Held, is_atom
from autodiff.capture.objects.tracking import Tracker, same_keys
from autodiff.capture.tensors.host import Source, Unsupported

if TYPE_CHECKING:
    from autodiff.capture.control.snapshots import Snapshot
    from autodiff.capture.tensors.tracer import Tracer


@define
class Written:
    """What has been done to one external holder."""

    holder: Any
    original: Any
    keys: dict[Any, bool] = Factory(dict)  # For each key written: whether it was ever removed.
    whole: bool = False  # All of the original is guarded, and all of the holder is replayed.
    appended: int = 0

    def copy(self) -> Written:
        return evolve(self, keys=dict(self.keys))

    def untouched(self) -> Written:
        return Written(self.holder, self.original)


class ExternalState(Tracker):
    def __init__(self, guards: GuardCode, tracer: Tracer) -> None:
        super().__init__(guards, tracer)
        self.has_unsure_keys = False  # Whether some dict has a key that only some paths set.
        self.stale: dict[int, Any] = {}  # Holders that lack a write which a rolled step made.
        self.written: dict[int, Written] = {}
        self.snapshots: list[Snapshot] = []  # Those of the loops and branches being captured.
        self._reads: list[tuple[Any, Any]] | None = None
        # These two are by identity. Iterators that went on after the loop at that place had ended:
        self.overrun: dict[int, tuple[Any, Any]] = {}
        # And views of a copy of an external dict, each with the dict and the view's name.
        self.views: dict[int, tuple[Any, Any, str]] = {}
        self._grad_places: dict[int, GradPlace] = {}  # By the identity of the tensor.

    def grad_place(self, tensor: torch.Tensor, source: Source) -> GradPlace:
        if id(tensor) not in self._grad_places:
            place = self._grad_places[id(tensor)] = GradPlace({GRAD: tensor.grad})
            self.register(place, source.code, f"{source.path}.")
        return self._grad_places[id(tensor)]

    # Reading.

    def place_code(self, holder: Any, key: Any, present: bool) -> tuple[str, str] | None:
        """Guard code for what a place of an external holder has, and its name for the user."""
        code, path = self._sources[id(holder)][1]
        if isinstance(holder, types.CellType):
            if present:
                return f"{code}.cell_contents", path
            return f"{self.guards.constant(places.get)}({code}, None)", path
        if type(holder) is GradPlace:
            return f"{code}.{GRAD}", f"{path}{GRAD}"
        name = self.key_code(key)
        if name is None:
            return None
        path = f"{path}{key}" if path.endswith(".") or not path else f"{path}[{_shown(key)}]"
        if isinstance(holder, type):
            return f"{code}.__dict__.get({name}, MISSING)", f"{holder.__name__}.{key}"
        if type(holder) in (dict, OrderedDict, list, deque) and present:
            return f"{code}[{name}]", path
        return f"{self.guards.constant(places.get)}({code}, {name})", path

    def read(self, holder: Any, key: Any, dynamic: bool = False) -> Any:
        """What a place holds, or `MISSING`. Lists are read by `read_position`."""
        self._note_read(holder, key)
        value = places.get(holder, key)
        if id(holder) not in self._sources:
            return value
        written = self.written.get(id(holder))
        if written is not None and (written.whole or key in written.keys):
            return value
        return self._track_place(holder, key, value, dynamic)

    @contextlib.contextmanager
    def noting_reads(self) -> Iterator[list[tuple[Any, Any]]]:
        """Collects the holder and the key of each read meanwhile, external or not."""
        enclosing, self._reads = self._reads, []
        try:
            yield self._reads
        finally:
            self._reads = enclosing

    def refuse_unnoted_read(self, path: str) -> None:
        """For state that is in no place, so that a later change of it could not be found."""
        if self._reads is not None:
            raise Unsupported(f"code that runs in the backward pass reads `{path}`")

    def _note_read(self, holder: Any, key: Any) -> None:
        if id(holder) in self.stale:
            raise Aliased(
                "a step changes an object that it then replaces, and other names share it"
            )
        if self.has_unsure_keys and isinstance(holder, dict):
            for name in places.contents(holder) if key is EVERYTHING else [key]:
                if may_be_unset(either := places.get(holder, name)):
                    self.write(holder, name, settled(self.tracer.host, either))
        if self._reads is not None:
            self._reads.append((holder, key))

    def _track_place(self, holder: Any, key: Any, value: Any, dynamic: bool) -> Any:
        if isinstance(holder, dict):
            key = self._stored_key(holder, key)
        if value is MISSING and isinstance(holder, dict):
            self._require_presence(holder, key, False)
            return value
        place = self.place_code(holder, key, value is not MISSING)
        return value if place is None else self.track(value, *place, dynamic)

    def _stored_key(self, holder: Any, key: Any) -> Any:
        """A key made during capture may equal one of the holder's, which then all need guards."""
        if self.key_code(key) is not None or type(key).__eq__ is object.__eq__:
            return key
        return {stored: stored for stored in self.original_items(holder)}.get(key, key)

    def has(self, holder: dict[Any, Any] | set[Any], key: Any) -> bool:
        self._note_read(holder, key if isinstance(holder, dict) else EVERYTHING)
        present = places.base_of(holder).__contains__(holder, key)
        written = self.written.get(id(holder))
        if self.owns(holder) and not (written and (written.whole or key in written.keys)):
            self._require_presence(holder, self._stored_key(holder, key), present)
        return present

    def _require_presence(self, holder: Any, key: Any, present: bool) -> None:
        if (name := self.key_code(key)) is not None:
            code, path = self._sources[id(holder)][1]
            if type(holder) not in (dict, OrderedDict, set):
                code = f"dict.keys({code})" if isinstance(holder, dict) else f"set({code})"
            verb = "lost" if present else "gained"
            reason = f"`{path.rstrip('.') or 'the module'}` {verb} {_shown(key)}"
            self.guards.require(f"{name} {'in' if present else 'not in'} {code}", reason)

    def original(self, holder: Any, key: Any) -> Any:
        """What a written place held when the call began."""
        value = self.written[id(holder)].original.get(key, MISSING)
        return self._track_place(holder, key, value, dynamic=False)

    def is_open(self, holder: Any) -> bool:
        """Whether the holder can be read with no further guard. Asking counts as reading it."""
        self._note_read(holder, EVERYTHING)
        written = self.written.get(id(holder))
        return not self.owns(holder) or (written is not None and written.whole)

    def _original_contents(self, holder: Any) -> Any:
        written = self.written.get(id(holder))
        return places.contents(holder) if written is None else written.original

    def appended_to(self, holder: Any) -> list[Any]:
        written = self.written.get(id(holder))
        return places.contents(holder)[-written.appended :] if written and written.appended else []

    def original_length(self, holder: Any) -> Any:
        """The length when the call began: a variable, once it has been seen to change."""
        code, path = self._sources[id(holder)][1]
        length = f"{places.base_of(holder).__name__}.__len__" if _is_subclass(holder) else "len"
        count = len(self._original_contents(holder))
        return self.track(count, f"{length}({code})", f"len({path})")

    def read_position(self, holder: Any, at: int, dynamic: bool) -> Any:
        """An item of the original list or deque, counted from either end."""
        original = self._original_contents(holder)
        if not -len(original) <= at < len(original):
            self.original_items(holder)
            raise IndexError("list index out of range")
        return self._track_place(holder, at, original[at], dynamic)

    def original_items(self, holder: Any, dynamic: bool = False) -> list[Any]:
        code, path = self._sources[id(holder)][1]
        original, reason = self._original_contents(holder), f"`{path}` changed"
        if isinstance(holder, (set, dict)):
            names = [self.key_code(key) or self._fix_key(key, path) for key in original]
            if not names:
                self.guards.require(f"not len({code})", reason)
            else:
                base = self.guards.constant(places.base_of(holder))
                keys = f"{base}.__iter__({code})" if _is_subclass(holder) else code
                if all(type(key) is str for key in original):
                    expected = f"[*{keys}] == {self.guards.constant(list(original))}"
                else:
                    expected = f"{self.guards.constant(same_keys)}({keys}, [{', '.join(names)}])"
                self.guards.require(expected, reason)
            return list(original)
        self.guards.require(f"len({code}) == {len(original)}", f"`{path}` changed its length")
        return [self._track_place(holder, at, item, dynamic) for at, item in enumerate(original)]

    def guard_names(self, cls: type) -> None:
        code, path = self.fix(cls, cls.__name__)
        names = self.guards.constant(set(self._original_contents(cls)))
        self.guards.require(f"{code}.__dict__.keys() == {names}", f"`{path}` changed")

    def _fix_key(self, key: Any, path: str) -> str:
        return self.fix(key, f"a key of {path}").code

    def items(self, holder: Any, dynamic: bool = False) -> Any:
        """All that a container holds, as `places.contents` gives it."""
        if isinstance(holder, (tuple, frozenset)):
            items = list(places.base_of(holder).__iter__(holder))
            source = self.source_of(holder)
            if source is None or isinstance(holder, frozenset):
                return items
            return list(self.track(tuple(items), f"tuple({source.code})", source.path, dynamic))
        if self.is_open(holder):
            is_held = type(holder) is list and holder and isinstance(holder[0], Held)
            return [holder[0].released()] if is_held else places.contents(holder)
        original = self.original_items(holder, dynamic)
        if isinstance(holder, dict):
            return {key: self.read(holder, key, dynamic) for key in places.contents(holder)}
        items = original + self.appended_to(holder)
        limit = holder.maxlen if isinstance(holder, deque) else None
        return items[-limit:] if limit else items

    # Writing.

    def _record(self, holder: Any) -> Written:
        if id(holder) not in self.written:
            self.written[id(holder)] = Written(holder, places.contents(holder))
        return self.written[id(holder)]

    def write(self, holder: Any, key: Any, value: Any) -> None:
        if isinstance(holder, places.UNKEYED):
            self.open(holder)
        elif self.owns(holder):
            keys = self._record(holder).keys
            keys[key] = keys.get(key, False) or value is MISSING
        places.put(holder, key, value)

    def append(self, holder: list[Any] | deque[Any], items: list[Any]) -> None:
        if self.snapshots and isinstance(holder, deque):
            self.open(holder)
        if not self.is_open(holder):
            self._record(holder).appended += len(items)
        places.base_of(holder).extend(holder, items)

    def open(self, holder: Any) -> None:
        """Prepare for any change at all."""
        if not self.is_open(holder):
            items = self.items(holder, dynamic=True)
            record = self._record(holder)
            for snapshot in self.snapshots:
                snapshot.opened(holder)
            record.whole = True
            places.refill(holder, items)

    def clear(self, holder: Any) -> None:
        """Nothing of the original survives, so nothing of it needs a guard."""
        if self.snapshots:
            self.open(holder)
        elif self.owns(holder):
            self._record(holder).whole = True
        places.base_of(holder).clear(holder)

    def undo(self, written: Written) -> None:
        if (
            written.whole
            or isinstance(written.holder, places.UNKEYED)
            or any(written.keys.values())
        ):
            places.refill(written.holder, written.original)
        else:
            for key in written.keys:
                places.put(written.holder, key, written.original.get(key, MISSING))

    def undo_all(self) -> None:
        for written in self.written.values():
            self.undo(written)
        for array, original in self.arrays:
            if array.tobytes() != original.tobytes():
                array[...] = original


def _is_subclass(holder: Any) -> bool:
    return places.is_python_class(type(holder))


def _shown(key: Any) -> str:
    return repr(key) if is_atom(key) else "..."
