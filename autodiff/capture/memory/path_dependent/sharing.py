"""Only values pass between a rolled loop's steps, so no write may reach one by another name."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autodiff.capture.control.templates import ANY, Mismatch
from autodiff.capture.memory.path_dependent.aliases import Aliased
from autodiff.capture.memory.path_dependent.choices import choice_of
from autodiff.capture.memory.storage import Storage
from autodiff.ir.types import TensorType

if TYPE_CHECKING:
    from autodiff.capture.control.trials import Trials


class Sharing(NamedTuple):
    """What eager would share with something else after the loop, and so must stay unwritten."""

    slots: list[int]  # Carried tensors, by their place among the template's slots.
    objects: list[int]  # Carried objects, by their place among its nodes.
    sources: list[Any]  # Tensors and objects older than the loop, which it hands on.
    # On some paths only: slots, and older memory, that are one. Of each group one may be written.
    possible: list[tuple[list[int], list[Storage]]]


def find_sharing(body: Trials) -> Sharing:
    """Raises `Aliased` if the body cannot be rolled, and `Mismatch` if a step must be peeled."""
    sharing = Sharing([], [], [], [])
    _among_tensors(body, sharing)
    listed = {
        id(sample)
        for rows in body.rows.values()
        for samples in (rows.template.mutable.values() if rows.template else ())
        for sample in samples
    }
    for at, (*_, last) in body.template.mutable.items():
        if id(last) in listed or body.before.existed(last):
            sharing.objects.append(at)
        if body.before.existed(last):
            sharing.sources.append(last)
    return sharing


def _among_tensors(body: Trials, sharing: Sharing) -> None:
    storage_of, slots = body.tracer.storage_of, body.template.slots
    written = {storage.root for storage in body.inside.written_storages()}
    handed_on = [slot.last for slot in slots if isinstance(slot.type, TensorType)]
    handed_on += [leaf for rows in body.rows.values() for leaf in rows.tensors]
    handed_on += body.stored
    owners = Counter(map(storage_of, handed_on))
    for storage in owners:
        storage.usage.is_handed_on = True
    sharing.sources.extend(filter(body.before.existed, handed_on))
    if any(storage_of(tensor) in written for tensor in sharing.sources):
        raise Aliased("a step hands on a view of a tensor that the loop writes in place")
    _through_choices(body, sharing, handed_on, written)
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
        if storage_of(stand_in) in written:
            # A view that is handed on still lies in what the loop started with.
            if is_shared or (storage is storage_of(stand_in) and body.tracer.is_view(slot.last)):
                raise Aliased(f"`{slot.path}` is changed in place, and other names share it")
            if not body.has_peeled:
                raise Mismatch(slot.path, "the caller's tensor", "the last step's")
        if initial is not ANY and storage_of(initial) in written:
            raise Mismatch(slot.path, "written in place", "replaced")


def _through_choices(
    body: Trials, sharing: Sharing, handed_on: list[Any], written: set[Storage]
) -> None:
    """The same for what a branch or an inner loop chose, which may be any of its options."""
    storage_of, oldest = body.tracer.storage_of, body.before.mark.serial
    pairs = enumerate(zip(body.template.slots, body.stand_ins, strict=True))
    carried = {at: pair for at, pair in pairs if isinstance(pair[0].type, TensorType)}
    takers: dict[Storage, list[int | None]] = {}  # Slots, and None for an item of a list.
    chosen: set[Storage] = set()
    for at, tensor in itertools.zip_longest(carried, handed_on):
        options = _options_of(storage_of(tensor), oldest)
        chosen.update(options[1:])
        for option in options:
            takers.setdefault(option, []).append(at)
    starts = {storage_of(stand_in): slot.samples[0] for slot, stand_in in carried.values()}
    for option in (option for option in takers if option in chosen):
        slots, is_older = [at for at in takers[option] if at is not None], option.serial < oldest
        if is_older and option in written:
            raise Aliased("a step may hand on a tensor that the loop writes in place")
        if is_older and None in takers[option]:
            sharing.sources.append(option)
        for slot, stand_in in (carried[at] for at in slots):
            if (is_older or takers[option][1:]) and storage_of(stand_in) in written:
                raise Aliased(f"`{slot.path}` is changed in place, and other names may share it")
        older = [option] if is_older else []
        if starts.get(option, ANY) is not ANY:
            older.append(storage_of(starts[option]))
        if slots and len(slots) + len(older) > 1:
            sharing.possible.append((slots, older))


def _options_of(storage: Storage, oldest: int) -> list[Storage]:
    """Itself, then all that it may be by the choices made in the step."""
    found = [storage]
    for each in found:
        if each.serial >= oldest and (choice := choice_of(each)) is not None:
            roots = dict.fromkeys(view.storage.root for view in choice.options_of(each))
            found += [root for root in roots if root not in found]
    return found
