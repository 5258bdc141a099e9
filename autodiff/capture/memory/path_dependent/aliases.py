"""Loops and branches hand on values, not memory. This catches the cases where that would show."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autodiff.capture.memory.path_dependent.choices import choice_of
from autodiff.capture.memory.storage import Mark, Storage
from autodiff.capture.objects import places
from autodiff.capture.tensors.host import Unsupported

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

UNKNOWN_ORIGIN: Any = object()
"""What a copy is of, when that may be any number of things that have other names."""


class Aliased(Unsupported):
    """Something that capture copied, where eager would have shared it, is changed in place."""

    branch: Hashable = None  # What to rule out: the branch that made the copy, if no loop did.


class Group(NamedTuple):
    """Things that may be one in eager, with their contents when they were copied."""

    what: str
    storages: dict[Storage, Any]
    holders: list[tuple[Any, Any]]
    branch: Hashable
    items: list[Any]
    is_frozen: bool  # Else one storage may be written, provided that the others are done with.

    def written(self) -> set[Storage]:
        return {storage for storage, value in self.storages.items() if storage.value is not value}

    def error(self) -> Aliased:
        error = Aliased(f"{self.what} is changed in place, and other names may share it")
        error.branch = self.branch
        return error


class AliasWatch:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._groups: list[Group] = []
        self._groups_of: dict[Storage, list[Group]] = {}
        self._uses: list[Storage] = []
        self._originals: dict[int, tuple[Any, list[Any]]] = {}  # By the identity of each copy.
        self._outdated: dict[Storage, Group] = {}
        self._arrays: dict[Storage, tuple[Any, bytes]] = {}

    def memory_of(self, item: Any) -> Any:
        """What a write to a tensor or an object changes."""
        return self._capture.tracer.storage_of(item) if isinstance(item, torch.Tensor) else item

    def note_copy(self, copy: Any, originals: Iterable[Any]) -> None:
        """In eager, `copy` or its rows would be some of these very tensors and objects."""
        copy = self.memory_of(copy)
        found = self._originals.setdefault(id(copy), (copy, []))[1]
        found += map(self.memory_of, originals)

    def note_array(self, storage: Storage, array: Any) -> None:
        self._arrays[storage] = array, array.tobytes()

    def origins(self, item: Any, is_older: Callable[[Any], bool]) -> list[Any]:
        """Its memory, then all that it may be, back to what is older than an arm or a step."""
        found = [self.memory_of(item)]
        seen = set(map(id, found))
        for each in found:
            if is_older(each):
                continue
            options = self._originals.get(id(each), (each, []))[1]
            if isinstance(each, Storage) and (choice := choice_of(each)) is not None:
                options = [*options, *(view.storage.root for view in choice.options_of(each))]
            found += {id(x): x for x in options if id(x) not in seen}.values()
            seen.update(map(id, options))
        return found

    def check_distinct(self, left: Any, right: Any) -> None:
        """Before `left is right` says no. Only Python can tell, if either is a copy."""
        is_tensor = [isinstance(x, torch.Tensor) for x in (left, right)]
        if left is right or not (all(is_tensor) or (type(left) is type(right) and self._originals)):
            return
        mine, theirs = (self.origins(x, lambda _: False) for x in (left, right))
        shares = mine[0] is not theirs[0] and not set(map(id, mine)).isdisjoint(map(id, theirs))
        if shares or _may_be_carried(mine, theirs) or _may_be_carried(theirs, mine):
            error = Aliased("whether two names share a value depends on a loop or a branch")
            copy = id(max(mine, theirs, key=len)[0])
            error.branch = next((g.branch for g in self._groups if copy in map(id, g.items)), None)
            raise error

    def check_outliving(self, items: Iterable[Any]) -> None:
        """An object that a branch copied must not outlive the call beside its original."""
        kept, owns = set(map(id, items)), self._capture.external.owns
        for group in self._groups:
            if group.branch is not None and group.holders and id(group.items[0]) in kept:
                if any(id(x) in kept or owns(x) for x in group.items[1:]):
                    raise group.error()

    def linked(self, storage: Storage) -> list[Storage]:
        """Itself, and those that it may be one with."""
        groups = self._groups_of.get(storage, ())
        return [storage, *(other for group in groups for other in group.storages)]

    def forbid(self, storage: Storage, what: str, branch: Hashable) -> None:
        """It lacks a write that went to a copy, so it must not be used again."""
        self._outdated[storage] = Group(what, {}, [], branch, [], True)

    def used_since(self, start: tuple[int, int]) -> set[Storage]:
        return set(self._uses[start[1] :])

    def position(self) -> tuple[int, int]:
        return len(self._groups), len(self._uses)

    def watch(
        self, items: Iterable[Any], what: str, frozen: bool = True, branch: Hashable = None
    ) -> None:
        group = Group(what, {}, [], branch, [], frozen)
        group.items.extend(map(self.memory_of, items))
        for item in group.items:
            if isinstance(item, Storage):
                item.usage.is_handed_on = True
                group.storages.update({member: member.value for member in self.linked(item)})
            elif places.is_holder(item):
                has_items = places.base_of(item) or places.slots_of(type(item))
                for holder in (places.instance_dict(item), item if has_items else None):
                    if holder is not None:
                        group.holders.append((holder, places.contents(holder)))
        self._groups.append(group)
        for storage in () if frozen else group.storages:
            self._groups_of.setdefault(storage, []).append(group)

    def note_use(self, storage: Storage) -> None:
        storage.usage.note_use()
        if self._capture.external.snapshots:
            self._uses.append(storage)
        if (shared := self._arrays.get(storage)) and shared[0].tobytes() != shared[1]:
            raise Unsupported("a NumPy array is changed while a tensor shares its memory")
        if storage in self._outdated:
            raise self._outdated[storage].error()
        for group in self._groups_of.get(storage, ()):
            if group.written() - {storage}:
                raise group.error()

    def check(self, start: tuple[int, int] = (0, 0), since: Mark | None = None) -> None:
        """At the end of the capture, or of the arm or step that began at `start` and `since`."""
        used = self.used_since(start) & self._groups_of.keys() if since else set()
        for at, group in enumerate(self._groups):
            if at < start[0] and (group.is_frozen or not used):
                continue
            written = group.written()
            if (written and group.is_frozen) or not all(places.holds(*h) for h in group.holders):
                raise group.error()
            for storage in group.storages if written else ():
                is_older = since is not None and storage.serial < since.serial
                lives_on = storage in used if at < start[0] else storage.is_external or is_older
                if written - {storage} and (lives_on or self._is_frozen(storage, at)):
                    raise group.error()

    def _is_frozen(self, storage: Storage, before: int) -> bool:
        """Then it has other names, which are not watched for use."""
        return any(g.is_frozen and storage in g.storages for g in self._groups[:before])

    def forget(self, start: tuple[int, int]) -> None:
        while len(self._groups) > start[0]:
            group = self._groups.pop()
            for storage in () if group.is_frozen else group.storages:
                self._groups_of[storage].pop()


def _may_be_carried(origins: list[Any], others: list[Any]) -> bool:
    """Whether one of the `origins` is what a step starts with, and one of the `others` is older."""
    starts = [x for x in origins if isinstance(x, Storage) and x.choice and x.choice.node is None]
    return any(isinstance(x, Storage) and x.serial < at.serial for at in starts for x in others)
