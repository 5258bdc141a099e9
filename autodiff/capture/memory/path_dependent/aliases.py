"""Loops and branches hand on values, not memory. This catches the cases where that would show."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autodiff.capture.memory.storage import Mark, Storage
from autodiff.capture.objects import places
from autodiff.capture.tensors.host import Unsupported
from autodiff.ir.errors import Location

if TYPE_CHECKING:
    from autodiff.capture.session import Capture


class Aliased(Unsupported):
    """Something that capture copied, where eager would have shared it, is changed in place."""

    branch: Hashable = None  # What to rule out: the branch that made the copy, if no loop did.


class Group(NamedTuple):
    """Things that may be one in eager, with their contents when they were copied."""

    what: str
    storages: dict[Storage, Any]
    holders: list[tuple[Any, Any]]
    branch: Location | None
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

    def position(self) -> tuple[int, int]:
        return len(self._groups), len(self._uses)

    def watch(
        self, items: Iterable[Any], what: str, frozen: bool = True, branch: Location | None = None
    ) -> None:
        group = Group(what, {}, [], branch, frozen)
        for item in items:
            if isinstance(item, (torch.Tensor, Storage)):
                storage = (
                    item if isinstance(item, Storage) else self._capture.tracer.storage_of(item)
                )
                storage.usage.is_handed_on = True
                linked = (
                    other for old in self._groups_of.get(storage, ()) for other in old.storages
                )
                group.storages.update({member: member.value for member in (storage, *linked)})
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
        for group in self._groups_of.get(storage, ()):
            self._uses.append(storage)
            if group.written() - {storage}:
                raise group.error()

    def check(self, start: tuple[int, int] = (0, 0), since: Mark | None = None) -> None:
        """At the end of the capture, or of the arm or step that began at `start` and `since`."""
        used = set(self._uses[start[1] :]) if since else set()
        for at, group in enumerate(self._groups):
            if at < start[0] and (group.is_frozen or not used):
                continue
            written = group.written()
            if (written and group.is_frozen) or not all(places.holds(*h) for h in group.holders):
                raise group.error()
            for storage in group.storages if written else ():
                is_older = since is not None and storage.serial < since.serial
                lives_on = storage in used if at < start[0] else storage.is_external or is_older
                if lives_on and written - {storage}:
                    raise group.error()

    def forget(self, start: tuple[int, int]) -> None:
        while len(self._groups) > start[0]:
            group = self._groups.pop()
            for storage in () if group.is_frozen else group.storages:
                self._groups_of[storage].pop()
