"""Statements that are left out of a rolled loop, for Python to run with the values of each step.

Code that `autodiff/regions/` writes marks them with calls of `@defer`, and each step with `@step`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from autodiff.capture.blame import Progress, calls_under_way
from autodiff.capture.memory.storage import Storage
from autodiff.capture.numbers.numpy_scalars import type_of
from autodiff.capture.numbers.proxies import Number, as_numpy
from autodiff.capture.objects import places
from autodiff.capture.objects.external_state import ExternalState
from autodiff.capture.objects.grad_places import GradPlace
from autodiff.capture.objects.structure import Sealed, is_atom
from autodiff.capture.tensors.host import Unsupported
from autodiff.ir import ops

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_MOST_KINDS = 12
_MOST_PEELED = 6


class Variants(NamedTuple):
    """For a function's code, the same with some statements deferred.

    To take a step again, Python must leave those out. It can only in calls that it `follows`.
    """

    codes: Mapping[CodeType, CodeType]
    follows: Callable[[Sequence[Progress]], bool]


class Boxed(Sealed):
    """An object that only deferred statements use, and of which nothing need be guarded."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def reachable(self) -> list[Any]:
        return [self.item]


class Use(NamedTuple):
    """How compiled code uses an object that outlives it."""

    read: frozenset[Any]
    written: frozenset[Any]  # `EVERYTHING`, for a list.


class Uncommitted(NamedTuple):
    """What an entry returns for such a loop. Nothing is written until `commit` gives the result."""

    result: Any
    calls: list[Any]
    objects: list[Any]
    uses: list[Use]  # Of each of those.
    guards_hold: Callable[[], Any]
    commit: Callable[[], Any]


class NotingState(ExternalState):
    @functools.cached_property
    def keys_read(self) -> dict[int, tuple[Any, set[Any]]]:
        """By the identity of each external holder."""
        return {}

    def _note_read(self, holder: Any, key: Any) -> None:
        super()._note_read(holder, key)
        if self.owns(holder) and type(holder) is not GradPlace:  # Its tensor is listed whole.
            noted = key if type(key) is str else places.EVERYTHING
            self.keys_read.setdefault(id(holder), (holder, set()))[1].add(noted)


class _Intrinsic(Sealed):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


def intrinsic(capture: Capture, name: str) -> Any:
    """A function that only code written by the compiler can name."""
    if name == "@range":
        return range
    plain: dict[str, Any] = {"@peek": _peek, "@as_numpy": _as_numpy}
    return _Intrinsic(plain.get(name) or getattr(capture.deferral, name[1:]))


def _as_numpy(number: Any) -> Any:
    return as_numpy(np.int64 if type_of(number) is int else np.float64, number)


def _peek(reader: FunctionType) -> Any:
    """The one variable that the function reads, which may be unbound."""
    (cell,) = reader.__closure__ or ()
    return places.get(cell, None)


class Deferral:
    """Each kind of call has a list of rows: a serial number, the step, and the values that vary."""

    def __init__(self, capture: Capture, variants: Variants) -> None:
        self._capture, self.variants = capture, variants
        self._position: dict[str, Any] = {"serial": 0, "step": 0}
        self._rows: list[list[Any]] = [[] for _ in range(_MOST_KINDS)]
        self._kinds: dict[Any, tuple[int, list[Any], list[Any]]] = {}
        self._handed: set[Storage] = set()
        self._overwritten: set[Storage] = set()
        capture.replays += [self._position, *self._rows]  # Snapshots look there.

    def step(self, index: Any, counts: bool) -> None:
        if type(index) is int and index > _MOST_PEELED:
            raise Unsupported("its steps differ too much to be rolled")
        if counts:
            self._position["step"] = index

    def defer(self, statement: int, updated: int | None, *values: Any) -> None:
        """The value at `updated` is the target of an augmented assignment."""
        capture = self._capture
        if any(body is not None and body.trips is None for body in capture.rolling):
            raise Unsupported("only what Python does might end a `while` loop")
        if capture.tracer.autograd.backward_depth or capture.modes() != (capture.tracer.ambient, 0):
            raise Unsupported("a statement runs in another mode than its loop")
        if not self.variants.follows(calls_under_way()):
            raise Unsupported("Python would come to a statement by a call that it does not follow")
        if updated is not None and not isinstance(values[updated], Boxed):
            raise Unsupported("a statement assigns a variable")
        fixed = [value if capture.external.owns(value) else places.MISSING for value in values]
        pairs = zip(values, fixed, strict=True)
        varying = [self._frozen(value) for value, known in pairs if known is places.MISSING]
        ranks = [capture.tracer.type_of(x).rank for x in varying if isinstance(x, torch.Tensor)]
        key = statement, *map(id, fixed), *ranks
        if key not in self._kinds:
            if len(self._kinds) == _MOST_KINDS:
                raise Unsupported("a step leaves too many statements to Python")
            self._kinds[key] = statement, fixed, self._rows[len(self._kinds)]
        position = self._position
        self._kinds[key][2].append((position["serial"], position["step"], *varying))
        position["serial"] = capture.apply(operator.add, position["serial"], 1)

    def _frozen(self, value: Any) -> Any:
        tracer = self._capture.tracer
        if isinstance(value, torch.Tensor):
            self._handed.add(tracer.storage_of(value))
            return tracer.wrap(tracer.value_of(value), like=value)
        if type(value) in (tuple, torch.Size):
            return type(value)(map(self._frozen, value))
        if not (is_atom(value) or isinstance(value, Number)):
            raise Unsupported(f"Python needs a {type(value).__name__} that the loop makes")
        return value

    def note_write(self, storage: Storage) -> None:
        self._overwritten.add(storage.root)

    def calls(self) -> list[Any]:
        """For each kind: the statement, its fixed values with gaps for the others, and the rows."""
        tracer = self._capture.tracer
        if self._handed and any(s in self._handed or s.choice for s in self._overwritten):
            raise Unsupported("Python could keep a tensor that the loop then changes in place")
        if tracer.autograd.requests or any(n.op is ops.python_call for n in tracer.graph.walk()):
            raise Unsupported("the loop has effects that cannot wait")
        return [kind for kind in self._kinds.values() if kind[2]]

    def uses(self) -> tuple[list[str], list[Use]]:
        """The guard code for each external object that is read or written, and how it is."""
        external, whole = self._capture.external, frozenset([places.EVERYTHING])
        stored = (storage.external for storage in self._capture.tracer.inputs.storages.values())
        found = {x.source.code: Use(whole, frozenset()) for x in stored if x is not None}
        assert isinstance(external, NotingState)
        used: dict[int, Any] = {key: (r.holder, ()) for key, r in external.written.items()}
        used |= external.keys_read | {id(array): (array, whole) for array, _ in external.arrays}
        for key, (holder, read) in used.items():
            record = external.written.get(key)
            keys = frozenset(record.keys if record and not record.whole else ())
            written = keys or whole if record else frozenset()
            if (source := external.source_of(holder)) is not None:
                found[source.code] = Use(frozenset(read), written)
        return list(found), list(found.values())
