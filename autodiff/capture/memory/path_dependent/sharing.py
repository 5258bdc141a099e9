"""Only values pass between a rolled loop's steps, so no write may reach one by another name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autodiff.capture.control.templates import ANY, Mismatch
from autodiff.capture.memory.path_dependent.aliases import Aliased
from autodiff.capture.memory.storage import Storage
from autodiff.capture.objects import places
from autodiff.ir.types import TensorType

if TYPE_CHECKING:
    from autodiff.capture.control.snapshots import Changes
    from autodiff.capture.control.trials import Trials


class Sharing(NamedTuple):
    """What eager would share with something else after the loop, and so must stay unwritten."""

    slots: list[int]  # Carried tensors, by their place among the template's slots.
    objects: list[int]  # Carried objects, by their place among its nodes.
    sources: list[Any]  # Tensors and objects older than the loop, which it hands on.
    # On some paths only: slots, and older memory, that are one. Of each group one may be written.
    possible: list[tuple[list[int], list[Storage]]]
    outdated: list[Storage]  # What the loop starts with, and whose copies its steps write.
    inherited: dict[int, Any]  # Objects that the loop starts with, by the node that may stay one.


def find_sharing(body: Trials, changes: Changes) -> Sharing:
    """Raises `Aliased` if the body cannot be rolled, and `Mismatch` if a step must be peeled."""
    sharing = Sharing([], [], [], [], [], {})
    written = {id(storage.root) for storage in body.inside.written_storages()}
    written.update(changes.additions, (holder for holder, _ in changes.places))
    listed = [leaf for rows in body.rows.values() for leaf in rows.tensors] + body.stored
    _among_tensors(body, sharing, listed, written)
    for rows in body.rows.values():
        listed += rows.template.objects if rows.template else ()
    _Lineage(body, sharing, written).follow(listed)
    return sharing


def _among_tensors(body: Trials, sharing: Sharing, listed: list[Any], written: set[int]) -> None:
    """What every step shares."""
    storage_of, slots = body.tracer.storage_of, body.template.slots
    handed_on = [slot.last for slot in slots if isinstance(slot.type, TensorType)] + listed
    owners = Counter(map(storage_of, handed_on))
    for storage in owners:
        storage.usage.is_handed_on = True
    sharing.sources.extend(filter(body.before.existed, handed_on))
    if any(id(storage_of(tensor)) in written for tensor in sharing.sources):
        raise Aliased("a step hands on a view of a tensor that the loop writes in place")
    incoming = {storage_of(item) for item in body.stand_ins if isinstance(item, torch.Tensor)}
    for at, (slot, stand_in) in enumerate(zip(slots, body.stand_ins, strict=True)):
        if not isinstance(slot.type, TensorType):
            continue
        initial, storage = slot.samples[0], storage_of(slot.last)
        is_shared = owners[storage] > 1 or body.before.existed(slot.last)
        if is_shared or storage in incoming:
            sharing.slots.append(at)
        if initial is not ANY and owners[storage_of(stand_in)]:
            sharing.sources.append(initial)
        if id(storage_of(stand_in)) in written:
            # A view that is handed on still lies in what the loop started with.
            if is_shared or (storage is storage_of(stand_in) and body.tracer.is_view(slot.last)):
                raise Aliased(f"`{slot.path}` is changed in place, and other names share it")
            if not body.has_peeled:
                raise Mismatch(slot.path, "the caller's tensor", "the last step's")


class _Bearer(NamedTuple):
    """A tensor or an object that the loop carries, by its place among the slots or the nodes."""

    at: int
    is_tensor: bool
    path: str


_Held = tuple[int, int]
"""The identity of some memory, and the step that made it: 0 for what is older than the loop."""


class _Lineage:
    """Follows memory from bearer to bearer, through all the choices that steps may make."""

    def __init__(self, body: Trials, sharing: Sharing, written: set[int]) -> None:
        self._body, self._sharing, self._written = body, sharing, written
        self._aliases = body.capture.aliases
        self._memory: dict[int, Any] = {}
        self._held: dict[_Bearer, set[_Held]] = {}  # What each may start the next step with.
        self._listed: set[_Held] = set()
        self._entering: dict[int, _Bearer] = {}  # By the memory of its stand-in.
        self._leaving: dict[_Bearer, list[Any]] = {}
        for at, slot in enumerate(body.template.slots):
            if isinstance(slot.type, TensorType):
                self._add(_Bearer(at, True, f"`{slot.path}`"), slot.samples, body.stand_ins[at])
        for at, samples in body.template.mutable.items():
            self._add(_Bearer(at, False, "an object"), samples, body.built[at])

    def _add(self, bearer: _Bearer, samples: Sequence[Any], stand_in: Any) -> None:
        first, last = self._aliases.memory_of(samples[0]), samples[-1]
        self._entering[self._identity(self._aliases.memory_of(stand_in))] = bearer
        self._held[bearer] = set() if first is ANY else {(self._identity(first), 0)}
        self._leaving[bearer] = self._origins([last])

    def _identity(self, memory: Any) -> int:
        self._memory[id(memory)] = memory
        return id(memory)

    def _origins(self, items: list[Any]) -> list[Any]:
        is_older = self._body.before.existed
        return [
            x for item in items if item is not ANY for x in self._aliases.origins(item, is_older)
        ]

    def _is_written(self, memory: Any) -> bool:
        attributes = None if isinstance(memory, Storage) else places.instance_dict(memory)
        return id(memory) in self._written or id(attributes) in self._written

    def follow(self, listed: list[Any]) -> None:
        listed, existed = self._origins(listed), self._body.before.existed
        older = [x for each in (listed, *self._leaving.values()) for x in each if existed(x)]
        if any(map(self._is_written, older)):
            raise Aliased("a step may hand on something that the loop changes in place")
        self._older = set(map(id, older))
        writers = [c for key, c in self._entering.items() if self._is_written(self._memory[key])]
        for bearer, held in self._held.items():
            if any(self._is_written(x) for key, _ in held for x in self._linked(key)):
                raise Mismatch(bearer.path.strip("`"), "written in place", "replaced")
        takers = self._takers()
        groups: dict[Any, tuple[Any, set[_Bearer]]] = {}
        for step in range(1, len(self._held) + 3):  # Enough to pass through every bearer.
            for bearer in writers:
                for each in self._held[bearer]:
                    self._check_write(bearer, each, takers)
            self._listed |= self._trace(listed, step)
            self._held = {c: self._trace(origins, step) for c, origins in self._leaving.items()}
            takers = self._takers()
            for (key, born), bearers in takers.items():
                if (key, born) in self._listed:
                    self._freeze(bearers)
                elif not born:
                    groups.setdefault(key, ([self._memory[key]], set()))[1].update(bearers)
                elif len(bearers) > 1:
                    groups[frozenset(bearers)] = [], bearers
        self._sharing.sources.extend(self._memory[key] for key, born in self._listed if not born)
        for memory, bearers in groups.values():
            if all(c.is_tensor for c in bearers) and all(isinstance(x, Storage) for x in memory):
                self._sharing.possible.append((sorted(c.at for c in bearers), memory))
            elif memory and self._is_inherited(memory[0], bearers):
                self._sharing.inherited[min(bearers).at] = memory[0]
            else:
                self._freeze(bearers)
                self._sharing.sources.extend(memory)

    def _is_inherited(self, memory: Any, bearers: set[_Bearer]) -> bool:
        """Whether the loop knows this object only as what its one bearer starts with."""
        bearer, *others = bearers
        if others or bearer.is_tensor or id(memory) in self._older:
            return False
        return self._body.template.mutable[bearer.at][0] is memory

    def _trace(self, origins: list[Any], step: int) -> set[_Held]:
        found: set[_Held] = set()
        for memory in origins:
            if (key := self._identity(memory)) in self._entering:
                found |= self._held[self._entering[key]]
            else:
                found.add((key, 0 if key in self._older else step))
        return found

    def _takers(self) -> dict[_Held, set[_Bearer]]:
        takers: dict[_Held, set[_Bearer]] = {}
        for bearer, held in self._held.items():
            for each in held:
                takers.setdefault(each, set()).add(bearer)
        return takers

    def _linked(self, key: int) -> list[Any]:
        memory = self._memory[key]
        return self._aliases.linked(memory) if isinstance(memory, Storage) else [memory]

    def _freeze(self, bearers: set[_Bearer]) -> None:
        for bearer in sorted(bearers):
            found = self._sharing.slots if bearer.is_tensor else self._sharing.objects
            found += [bearer.at] * (bearer.at not in found)

    def _check_write(self, bearer: _Bearer, held: _Held, takers: dict[_Held, set[_Bearer]]) -> None:
        """The write goes to the bearer's copy alone, so nothing else may see the original."""
        (key, born), body = held, self._body
        names = [held] if born else [(id(memory), 0) for memory in self._linked(key)]
        is_shared = any(x in self._listed or takers.get(x, set()) - {bearer} for x in names)
        if key in self._older or (born and is_shared):
            raise Aliased(f"{bearer.path} is changed in place, and other names may share it")
        if born or not isinstance(storage := self._memory[key], Storage):
            return
        round_it = [each for each in body.external.snapshots if each is not body.before]
        is_outer = storage.is_external or any(each.existed(storage) for each in round_it)
        if is_outer or is_shared or not body.used.isdisjoint(self._linked(key)):
            raise Mismatch(bearer.path.strip("`"), "a tensor with other names", "the last step's")
        self._sharing.outdated.extend({storage}.difference(self._sharing.outdated))
