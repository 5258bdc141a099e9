"""Objects that a step changes and then replaces, as in `state["v"] = v; state = dict(state)`.

The loop carries their contents. Each step's object is dropped once it has been changed, so only the
one that the loop starts with could show a missing write. A peeled step makes that one, and it is
*stale* from then on: nothing may read it.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.control.snapshots import Change
from autodiff.capture.control.templates import ANY, Mismatch
from autodiff.capture.memory.path_dependent.aliases import Aliased
from autodiff.capture.objects import places
from autodiff.capture.objects.structure import Sealed

if TYPE_CHECKING:
    from autodiff.capture.control.trials import Trials


class Replaced:
    def __init__(self, body: Trials) -> None:
        self._body = body
        self._firsts: dict[int, Any] = {}  # The objects that the loop starts with.
        self._changes: dict[tuple[int, Any], Change] = {}  # Those that they lack.

    def takes(self, change: Change) -> bool:
        """Whether the change is to an object that lives for one step only."""
        body = self._body
        if id(change.holder) in body.external.stale:
            raise _shared(change)
        if body.before.existed(change.holder) or id(change.holder) in body.growths:
            return False
        for at, (first, *_) in body.template.mutable.items():
            for holder, own in zip(_holders(body.built[at]), _holders(first), strict=False):
                if holder is change.holder and isinstance(own, dict) and first is not ANY:
                    if not body.has_peeled:
                        raise Mismatch(change.path, "the caller's object", "the last step's")
                    if body.external.owns(first):
                        raise _shared(change)
                    self._firsts[id(first)] = first
                    self._changes[id(own), change.key] = change._replace(holder=own)
                    return True
        raise _shared(change)

    def learn(self) -> bool:
        """Returns whether it found nothing new. The first trial took them for places to carry."""
        stale = {key: change.holder for (key, _), change in self._changes.items()}
        self._body.external.stale.update(stale)
        carried = self._body.carried
        return not [carried.pop(place) for place in list(carried) if place[0] in stale]

    def check(self) -> None:
        """Each must be handed on under one name, and be made anew in every step."""
        body, mutable = self._body, self._body.template.mutable
        names = Counter(id(end) for ends in mutable.values() for end in (ends[0], ends[-1]))
        for at, (first, *_, last) in mutable.items():
            is_shared = at in body.sharing.objects or max(names[id(first)], names[id(last)]) > 1
            if id(first) in self._firsts and (is_shared or body.inside.existed(last)):
                raise _shared(next(iter(self._changes.values())))

    def end_trial(self) -> None:
        for key, _ in self._changes:
            self._body.external.stale.pop(key, None)

    def after_loop(self) -> bool:
        """Returns whether there are any."""
        for change in self._changes.values():
            self._body.external.stale[id(change.holder)] = change.holder
            places.put(change.holder, change.key, Sealed())  # So that no copy of it is of use.
        return bool(self._changes)

    def inherit(self, copy: Any, first: Any, what: str) -> None:
        """The steps may leave `first` in place. If its copy is changed, it must go out of use."""
        body, aliases = self._body, self._body.capture.aliases
        retry = what, body.variables.site
        has_items = places.base_of(first) or places.slots_of(type(first))
        fields = None if has_items else places.instance_dict(first)
        fields = first if type(first) in (dict, list) else fields
        if retry not in body.capture.unrolled or not fields or body.external.owns(first):
            aliases.watch([copy, first], what, branch=retry)
            return
        trap = torch.zeros((), device="cpu")  # It also stops a copy of `first`, or its return.
        aliases.forbid(aliases.memory_of(trap), what, None)
        body.external.stale[id(fields)] = fields
        for key in range(len(fields)) if type(fields) is list else list(fields):
            places.put(fields, key, trap)
        aliases.watch([first], what)


def _holders(item: Any) -> tuple[Any, Any]:
    return item, places.instance_dict(item)


def _shared(change: Change) -> Aliased:
    return Aliased(f"a step changes `{change.path}` in an object that it then replaces")
