"""Calls whose insides capture cannot watch. All that such code can reach is guarded beforehand."""

from __future__ import annotations

import collections
import contextvars
import copy
import enum
import operator
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from autodiff.capture.blame import NeedsPython
from autodiff.capture.calling import unseen_loops
from autodiff.capture.control.lists.segments import has_runs
from autodiff.capture.faults import acts_for_user
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects import attributes, containers, places
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.structure import ATOMS, FIXED, Record, Sealed, is_atom, take_apart
from autodiff.capture.origins import is_framework, is_library_file
from autodiff.capture.tensors.host import Unsupported

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_IMPURE_MODULES = {
    *("random", "_random", "time", "os", "posix", "io", "_io", "secrets", "uuid", "datetime"),
    *("logging", "subprocess", "warnings", "_warnings", "sys"),
}
_IMPURE_NAMES = {
    *("print", "open", "input", "exec", "eval", "globals"),
    *("manual_seed", "set_rng_state", "set_default_dtype"),
}
_IMPURE_IN_NUMPY = {
    *("load", "loadtxt", "genfromtxt", "fromregex", "open_memmap", "seterr", "set_printoptions"),
    *("save", "savetxt", "savez", "savez_compressed", "memmap"),
}
_HIDDEN_STATE: Any = (threading.local, contextvars.ContextVar, *weakref.ProxyTypes)
_MUTABLE = (dict, *places.UNKEYED)
_BUFFERS = (np.ndarray, bytearray)
_CALLED = (types.FunctionType, types.MethodType, torch.nn.Module)
# These would describe the stand-in that a callable is otherwise given as.
_ONLY_LOOKING = {
    *map(id, (dir, ascii, np.iterable, np.ndim, np.size, np.shape)),
    *map(id, (operator.not_, operator.countOf, operator.indexOf, operator.length_hint)),
}
_TYPE_TESTS = {"isinstance", "type"}


class Reach:
    """Guards everything that can be reached from some objects, and notes what could be written."""

    def __init__(self, capture: Capture) -> None:
        self.capture, self.external = capture, capture.external
        self.names: set[str] = set()
        self.looping: set[types.CodeType] = set()
        self.holders: list[tuple[Any, Any]] = []
        self.tensors: list[torch.Tensor] = []  # Those older than the call.
        self._seen: dict[int, Any] = {}

    def visit(self, item: Any) -> None:
        if is_atom(item) or isinstance(item, (Record, Sealed)) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, Number):
            return
        if isinstance(item, torch.Tensor):
            self.tensors += [item] if self.external.owns(item) else []
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, type):
            self._class(item)
        elif isinstance(item, types.ModuleType):
            self._refuse_impure(item.__name__)
        elif isinstance(item, (staticmethod, classmethod, property)):
            for name in ("__func__", "fget", "fset"):
                self.visit(getattr(item, name, None))
        elif isinstance(item, types.BuiltinFunctionType):
            self.visit(item.__self__)
        elif hasattr(type(item), "__next__"):
            self.capture.advance(item)
        elif isinstance(item, enum.Enum):
            self._member(item)
        elif not isinstance(item, FIXED):
            self._object(item)

    def visit_tensors(self) -> None:
        """Python code may also read their attributes, and ask which of them are one."""
        for tensor in self.tensors:  # It may grow.
            self.external.hashed(tensor)
            self._holder(self.external.attributes_of(tensor))
            if self.names & _TYPE_TESTS:
                self.external.guard_type(tensor)

    def _member(self, member: enum.Enum) -> None:
        if not is_atom(vars(member).get("_value_")):
            self._read(self.capture.attribute(member, "_value_"), True)

    def _refuse_impure(self, module: str) -> None:
        if module.partition(".")[0] in _IMPURE_MODULES or module.startswith("numpy.random"):
            raise Unsupported(f"code with no source uses `{module}`")

    def _holder(self, holder: Any) -> None:
        keyed = places.base_of(holder) is None
        keys = places.contents(holder) if keyed else ()
        items = (
            [self.external.read(holder, k) for k in keys] if keyed else self.external.items(holder)
        )
        if self.external.owns(holder) and not isinstance(holder, (tuple, frozenset)):
            self.holders.append((holder, places.contents(holder)))
        for item in items.values() if isinstance(items, dict) else items:
            self._read(item, self.external.owns(holder))

    def _read(self, item: Any, is_read_raw: bool) -> None:
        """Code that reads an external place sees the plain number there, not capture's variable."""
        if is_read_raw and isinstance(item, Number) and item.is_backed:
            item.specialize()
        elif is_read_raw and type(item) is tuple:
            for part in item:
                self._read(part, is_read_raw)
        self.visit(item)

    def _object(self, item: Any) -> None:
        cls = type(item)
        if isinstance(item, _HIDDEN_STATE):
            raise Unsupported(f"code that capture cannot follow may read a {cls.__name__}")
        for owner in cls.__mro__:
            self._refuse_impure(owner.__module__)
        if places.base_of(item) is not None or places.slots_of(cls):
            self._holder(item)
        if isinstance(item, types.MethodType):
            for name in ("__func__", "__self__"):
                self.visit(self.capture.attribute(item, name))
        elif (state := self.external.attributes_of(item)) is not None:
            self._holder(state)
        if hasattr(item, "keywords") and take_apart(item) is not None:
            for name in ("func", "args", "keywords"):
                self._read(self.capture.attribute(item, name), True)
        if isinstance(item, collections.defaultdict):
            self.visit(self.capture.attribute(item, "default_factory"))
        if type(item) is weakref.ref:
            self.visit(self.capture.call(item) if self.external.owns(item) else item())
        self.visit(cls)

    def _class(self, cls: type) -> None:
        self.visit(type(cls))
        for owner in cls.__mro__:
            if places.is_python_class(owner) and not is_framework(owner.__module__):
                self.external.guard_names(owner)
                self.holders.append((owner, places.contents(owner)))
                for name, member in list(vars(owner).items()):
                    is_method = isinstance(member, (types.FunctionType, staticmethod, classmethod))
                    if is_method or not name.startswith(("__", "_abc")):
                        self._read(self.external.read(owner, name), True)

    def _function(self, function: Any) -> None:
        self._refuse_impure(function.__module__ or "")
        code, external = function.__code__, self.external
        if is_library_file(code.co_filename) or "__create_fn__" in code.co_qualname:
            if is_framework(function.__module__) or not function.__closure__:
                return
        source = external.source_of(function)
        if source is not None and not is_library_file(code.co_filename):
            external.track(code, f"{source.code}.__code__", source.path)
            self._holder(external.attributes_of(function))
        for at, cell in enumerate(function.__closure__ or ()):
            if source is not None:
                external.register(cell, f"{source.code}.__closure__[{at}]", code.co_freevars[at])
            self._holder(cell)
        for name in ("__defaults__", "__kwdefaults__"):
            self._read(self.capture.attribute(function, name), source is not None)
        names = _names_in(code)
        self.names |= names
        if not is_library_file(code.co_filename):
            self.looping |= unseen_loops.looping(code)
        if impure := names & _IMPURE_NAMES:
            raise Unsupported(f"`{function.__name__}` has no source, and uses `{min(impure)}`")
        self._scope(function.__globals__, names)

    def _scope(self, scope: dict[str, Any], names: set[str]) -> None:
        for name in sorted(names):
            if name in scope:
                item = attributes.read_global(self.capture, scope, name, dynamic=False)
                is_new = id(item) not in self._seen
                self._read(item, True)
                if item is np and "random" in names:
                    self._refuse_impure("numpy.random")
                if item is np and (impure := names & _IMPURE_IN_NUMPY):
                    raise Unsupported(f"code with no source uses `numpy.{min(impure)}`")
                if isinstance(item, types.ModuleType) and is_new:
                    if not is_library_file(getattr(item, "__file__", None) or "<frozen>"):
                        self._scope(vars(item), names)
        if self.external.owns(scope):
            self.holders.append((scope, places.contents(scope)))

    def record_writes(self) -> None:
        for holder, before in self.holders:
            _record_write(self.capture, holder, holder, before)


def compared(capture: Capture, item: Any) -> Any:
    guard_for(capture, item, "__eq__", "__lt__", "__gt__")
    return capture.concrete(item)


def guard_for(capture: Capture, item: Any, *methods: str) -> None:
    """Native code is about to call these methods, and they may be written in Python."""
    for part in (item.start, item.stop, item.step) if type(item) is slice else (item,):
        if type(part) not in ATOMS and not isinstance(part, (torch.Tensor, Number)):
            members = (places.class_attribute(type(part), name) for name in methods)
            if any(isinstance(member, types.FunctionType) for member in members):
                Reach(capture).visit(part)


def _names_in(code: types.CodeType) -> set[str]:
    nested = (_names_in(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*nested)


def call_without_source(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The function is traced as it runs: loops unroll, and branches must be on constants."""
    capture.has_run_unseen_code = True
    reach = Reach(capture)
    reach.visit((function, args, kwargs))
    reach.visit_tensors()

    def plain(item: Any) -> Any:
        tested = isinstance(item, Number) and reach.names & _TYPE_TESTS
        return item.specialize() if tested else capture.concrete(item)

    def prepared(item: Any) -> Any:
        shared = isinstance(item, (list, dict)) and not has_runs(item)
        return item if shared else containers.expose(capture, item, plain, {})

    try:
        with unseen_loops.reported(capture, reach.looping):
            return function(*map(prepared, args), **{k: prepared(v) for k, v in kwargs.items()})
    finally:
        reach.record_writes()


@acts_for_user
def call_pure(
    capture: Capture, callee: Any, args: Any, kwargs: dict[str, Any], wants_numbers: bool = False
) -> Any:
    """Native code that touches only its arguments, and may call those that are functions."""
    is_numpy = (getattr(callee, "__module__", None) or "").startswith("numpy")
    name = getattr(callee, "__qualname__", "").partition(".")[0]
    if is_numpy and name in _IMPURE_IN_NUMPY:
        raise NeedsPython(f"`{name}` from `numpy` uses a file, or changes a setting")
    if wants_numbers and not kwargs and (found := _of_the_step(capture, callee, args)) is not None:
        return found
    reach, copies = Reach(capture), containers.Copies(capture)
    wants_numbers = wants_numbers or any(isinstance(arg, (str, bytes)) for arg in args[:1])
    may_call = id(callee) not in _ONLY_LOOKING
    buffers: list[tuple[Any, Any]] = []
    called = (type,) if getattr(callee, "__module__", None) == "itertools" else ()

    def plain(item: Any) -> Any:
        if isinstance(item, Number) and wants_numbers:
            return item.specialize()
        # NumPy also calls the functions in a list, as `piecewise` does.
        if not isinstance(item, type if is_numpy else (types.FunctionType, type)):
            reach.visit(item)
        buffer = item.base if isinstance(item, np.flatiter) else item
        if isinstance(buffer, _BUFFERS) and _is_older(capture, buffer):
            buffers.append((buffer, copy.copy(buffer)))
        return capture.concrete(item)

    def prepared(item: Any) -> Any:
        if may_call and isinstance(item, (*_CALLED, *called)):
            return copies.note(item, capture.callback(item))
        return copies.expose(item, plain)

    given = list(map(prepared, args))
    pairs = zip(args, given, strict=True)
    stand_ins = [(a, b, places.contents(b)) for a, b in pairs if isinstance(a, _MUTABLE)]
    try:
        return copies.restored(callee(*given, **{k: prepared(v) for k, v in kwargs.items()}))
    finally:
        for own, stand_in, before in stand_ins:
            _record_write(capture, own, stand_in, before)
        reach.record_writes()
        _refuse_changed(buffers)


def _is_older(capture: Capture, buffer: Any) -> bool:
    """Whether its memory was there before the step or the arm that is being captured."""
    older = capture.external.snapshots[-1].objects if capture.external.snapshots else {}
    if not isinstance(buffer, np.ndarray):
        return id(buffer) in older
    return any(isinstance(x, np.ndarray) and np.may_share_memory(x, buffer) for x in older.values())


def _refuse_changed(buffers: list[tuple[Any, Any]]) -> None:
    """No snapshot holds their contents, so they are put back here."""
    changed = [(item, before) for item, before in buffers if _bytes(item) != _bytes(before)]
    for item, before in changed:
        item[... if isinstance(item, np.ndarray) else slice(None)] = before
    if changed:
        name = type(changed[0][0]).__name__
        raise Unsupported(f"a loop or a run-time branch changes a `{name}` in place")


def _bytes(buffer: Any) -> bytes:
    return buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(buffer)


def _of_the_step(capture: Capture, function: Any, args: Any) -> Any:
    """A number that NumPy makes of a loop's index is read from a table. Else None."""
    if not any(isinstance(arg, Number) and not arg.is_backed for arg in args):
        return None
    if not all(isinstance(arg, (Number, int, float, np.generic, np.ndarray)) for arg in args):
        return None
    if not isinstance(getattr(function, "__self__", np), types.ModuleType):
        return None
    operands = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    return capture.tracer.numbers.tabulated(function, *operands)


def _record_write(capture: Capture, holder: Any, stand_in: Any, before: Any) -> None:
    """Take back what native code wrote to `stand_in`, and write it through the record."""
    if places.holds(stand_in, before):
        return
    after = places.contents(stand_in)
    places.refill(stand_in, before)
    if isinstance(before, list):
        capture.external.open(holder)
        places.refill(holder, after)
        return
    for key in {**before, **after}:
        if before.get(key, MISSING) is not (new := after.get(key, MISSING)):
            capture.external.write(holder, key, new)
