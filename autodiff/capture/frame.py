"""The hooks that rewritten code calls. One `Frame` serves one call of one function."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CellType
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.blame import NeedsPython
from autodiff.capture.calling import polyfills
from autodiff.capture.control import branches, jumps
from autodiff.capture.control.branches import Variables
from autodiff.capture.control.jumps import Jump
from autodiff.capture.control.loops import FEW, SourceLoop
from autodiff.capture.deferral import intrinsic
from autodiff.capture.objects import (
    adapters,
    attributes,
    containers,
    formatting,
    iteration,
    operators,
    patterns,
    text,
)
from autodiff.capture.objects.places import MISSING, class_attribute, instance_dict
from autodiff.capture.objects.structure import Sealed
from autodiff.capture.rewriting.expressions import Shape
from autodiff.capture.rewriting.liveness import Site
from autodiff.capture.tensors.host import Unsupported

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

Part = Callable[..., Jump | None]


class _Assignable:
    """Lets a hook stand where Python expects something to assign to."""

    def __init__(self, get: Callable[[Any], Any], put: Callable[[Any, Any], None]) -> None:
        self.get, self.put = get, put

    def __setitem__(self, key: Any, value: Any) -> None:
        self.put(key, value)

    def __delitem__(self, key: Any) -> None:
        self.put(key, MISSING)


class _Truth:
    """Lets Python's own `and` and `or` test an object by way of the hooks."""

    def __init__(self, capture: Capture, item: Any) -> None:
        self.capture, self.item = capture, item

    def __bool__(self) -> bool:
        return bool(operators.truth(self.capture, self.item))


class _HookedManager:
    def __init__(self, capture: Capture, manager: Any) -> None:
        self.capture, self.manager = capture, manager

    def __enter__(self) -> Any:
        return self.capture.call_method(self.manager, "__enter__")

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if self.capture.is_over:
            return False
        swallows = self.capture.call_method(self.manager, "__exit__", kind, error, traceback)
        if swallows and error is not None:
            self.capture.before_catching(error)
        return bool(swallows) and not isinstance(error, Unsupported)


class EndedFrame:
    """Stands for a generator's `Frame` once capture is over. Any hook ends the generator."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getattr__(self, name: str) -> Any:
        raise GeneratorExit


class Frame(Sealed):
    def __init__(
        self,
        capture: Capture,
        function: Any,
        cells: dict[str, CellType],
        sites: list[Site],
        is_user: bool,
    ) -> None:
        self.capture, self.cells, self.sites, self.is_user = capture, cells, sites, is_user
        self.function, self.globals = function, function.__globals__
        self.push: Any = None  # In a generator that pushes: what takes each item.
        self.call, self.attribute = capture.call, capture.attribute
        self.key, self.callback = capture.key, capture.callback
        self.item, self.truth, self.choose = capture.item, capture.truth, capture.choose

    # Variables of outer scopes, attributes and items.

    def load(self, name: str) -> Any:
        if name.startswith("@"):
            return intrinsic(self.capture, name)
        if name in self.cells:
            value = self.capture.external.read(self.cells[name], None, self.is_user)
        elif self.is_user or name in self.globals or name not in vars(builtins):
            # The user may yet hide a built-in name.
            value = attributes.read_global(self.capture, self.globals, name, self.is_user)
        else:
            value = MISSING
        if value is MISSING and name not in self.cells:
            value = vars(builtins).get(name, MISSING)
        if value is MISSING:
            raise NameError(f"name '{name}' is not defined")
        return value

    def _store(self, name: str, value: Any) -> None:
        external = self.capture.external
        if name in self.cells:
            external.write(self.cells[name], None, value)
        else:
            external.fix(self.globals, "")
            external.write(self.globals, name, value)

    def variables(self) -> _Assignable:
        return _Assignable(self.load, self._store)

    def attributes(self, owner: Any) -> _Assignable:
        put = functools.partial(attributes.set_attribute, self.capture, owner)
        return _Assignable(functools.partial(self.attribute, owner), put)

    def items(self, owner: Any) -> _Assignable:
        put = functools.partial(operators.set_item, self.capture, owner)
        return _Assignable(functools.partial(self.item, owner), put)

    def place(self, target: _Assignable, key: Any) -> tuple[_Assignable, Any, Any]:
        return target, key, target.get(key)

    def update(self, place: tuple[_Assignable, Any, Any], kind: str, operand: Any) -> None:
        target, key, old = place
        target.put(key, self.in_place(kind, old, operand))

    slice = slice

    # Operators.

    def binary(self, kind: str, left: Any, right: Any) -> Any:
        return operators.binary(self.capture, kind, left, right)

    def in_place(self, kind: str, left: Any, right: Any) -> Any:
        return operators.in_place(self.capture, kind, left, right)

    def unary(self, kind: str, operand: Any) -> Any:
        return operators.unary(self.capture, kind, operand)

    def format(self, value: Any, conversion: int, spec: Any) -> Any:
        return formatting.format_value(self.capture, value, conversion, spec)

    def join(self, *pieces: Any) -> Any:
        return text.join(*pieces)

    def new_set(self, *items: Any) -> set[Any]:
        return set(map(self.key, items))

    def each(self, iterable: Any, shape: Shape = None) -> Iterator[Any]:
        items = iteration.iterate(self.capture, iterable)
        return (self.unpack(item, shape) for item in items) if isinstance(shape, tuple) else items

    def splice(self, iterable: Any) -> list[Any]:
        """`*iterable` in a list or a tuple."""
        if type(iterable) in (list, tuple):
            return self.capture.items(iterable)
        return iteration.to_list(self.capture, iterable)

    def own_class(self, cls: type) -> type:
        self.capture.own_classes.add(cls)
        return cls

    def spread(self, callee: Any, iterable: Any, /, **kwargs: Any) -> Any:
        """`*iterable` as the only argument of a call."""
        columns = adapters.transposed(self.capture, iterable) if callee is zip else None
        if columns is None:
            return self.call(callee, *self.each(iterable), **kwargs)
        return iter(columns)

    def unpack(self, value: Any, shape: Shape) -> Any:
        return iteration.unpack(self.capture, value, shape)

    def mapping(self, source: Any) -> dict[Any, Any]:
        if not hasattr(cls := self.capture.visible_type(self.capture.concrete(source)), "keys"):
            raise TypeError(f"'{cls.__name__}' object is not a mapping")
        return containers.as_dict(self.capture, source)

    # Conditional expressions.

    def short_circuit(self, is_and: bool, first: Any, *rest: Any) -> Any:
        if not rest:
            return first
        holds = self.truth(first)

        def go_on() -> Any:
            return self.short_circuit(is_and, rest[0](), *rest[1:])

        def stop() -> Any:
            is_bool = isinstance(first, torch.SymBool)
            return self.capture.visible_type(first)(not is_and) if is_bool else first

        return self.choose(holds, *((go_on, stop) if is_and else (stop, go_on)))

    def chain(self, kinds: tuple[str, ...], left: Any, right: Any, *rest: Any) -> Any:
        result = self.binary(kinds[0], left, right)
        if not rest:
            return result
        return self.short_circuit(
            True, result, lambda: self.chain(kinds[1:], right, rest[0](), *rest[1:])
        )

    def box(self, item: Any) -> _Truth:
        return _Truth(self.capture, item)

    def unbox(self, box: _Truth) -> Any:
        return box.item

    # Statements.

    def branch(self, site: int, condition: Any, then: Part, otherwise: Part | None) -> Jump | None:
        if condition is True:
            return then()
        otherwise = otherwise or _nothing
        if condition is False:
            return otherwise()
        return branches.branch(
            self.capture, condition, then, otherwise, Variables(self.sites[site], then)
        )

    def then(self, site: int, ending: Jump | None, rest: Part) -> Jump | None:
        if ending is None:
            return rest()
        return branches.then(self.capture, ending, rest, Variables(self.sites[site], rest))

    def for_loop(self, site: int, iterable: Any, body: Part, orelse: Part | None) -> Jump | None:
        if self.capture.is_region and self.capture.external.owns(iterable):
            if _wraps_a_range(iterable):
                raise NeedsPython(f"a `{type(iterable).__name__}` gives the items")
        loop = SourceLoop(self.capture, self.sites[site], body)
        loop.over(iterable)
        return loop.finish(orelse)

    def while_loop(self, site: int, test: Any, body: Part, orelse: Part | None) -> Jump | None:
        loop = SourceLoop(self.capture, self.sites[site], body)
        loop.while_(test)
        return loop.finish(orelse)

    def collect(self, fill: Callable[[list[Any]], None]) -> list[Any]:
        fill(items := list[Any]())
        return items

    def emit(self, items: list[Any], item: Any) -> None:
        items.append(item)

    def over(self, site: int, iterable: Any, shape: Shape, clause: Callable[..., None]) -> None:
        def body(item: Any) -> None:
            clause(*iteration.bound_values(self.capture, item, shape))

        SourceLoop(self.capture, self.sites[site], body, FEW).over(iterable)

    def generate(self, iterable: Any, shape: Shape, test: Any, element: Any, is_last: bool) -> Any:
        def bind(item: Any) -> list[Any]:
            return iteration.bound_values(self.capture, item, shape)

        return adapters.generated(self.capture, iterable, bind, test, element, is_last)

    def push_all(self, iterable: Any) -> Any:
        return self.call(polyfills.relay, iterable, self.push)

    def returning(self, value: Any) -> Jump:
        return jumps.certain(jumps.RETURN, value)

    def breaking(self) -> Jump:
        return jumps.certain(jumps.BREAK)

    def continuing(self) -> Jump:
        return jumps.certain(jumps.CONTINUE)

    def result(self, ending: Jump | None) -> Any:
        if ending is None:
            return None
        if jumps.ONWARD in ending.kinds and ending.value is not None:
            reason = "the function ends without `return`, so its result has another type"
            self.capture.assume(self.capture.negate(jumps.goes_on(self.capture, ending)), reason)
        return ending.value

    def raising(self) -> None:
        self.capture.raiser = sys._getframe(1)

    def fails(self, condition: Any) -> bool:
        if failed := self.capture.fails(condition):
            self.capture.raiser = sys._getframe(1)
        return failed

    def catching(self, classes: Any) -> Any:
        error = sys.exception()
        if isinstance(error, Unsupported):
            return ()
        if isinstance(error, classes):
            self.capture.before_catching(error)
        return classes

    def context(self, manager: Any) -> _HookedManager:
        return _HookedManager(self.capture, manager)

    def matches(self, subject: Any, pattern: Any) -> Any:
        return patterns.Match(self.capture).holds(subject, pattern)

    def bindings(self, subject: Any, pattern: Any) -> dict[Any, Any] | None:
        """For a pattern that has names."""
        attempt = patterns.Match(self.capture)
        return attempt.found if attempt.holds(subject, pattern) else None

    def importing(self) -> contextlib.AbstractContextManager[Any]:
        return self.capture.tracer.suspended()

    def imported(self, module: str, name: str, value: Any) -> Any:
        """What `from module import name` has just given, read again so that it is guarded."""
        with self.importing():
            source = importlib.import_module(module, self.globals.get("__package__"))
        return self.attribute(source, name) if name in vars(source) else value

    def refuse(self, reason: str) -> None:
        raise NeedsPython(reason)


def _wraps_a_range(item: Any) -> bool:
    """As a progress bar does. Its generator would unroll the loop, which running ahead does not."""
    if not inspect.isgeneratorfunction(class_attribute(type(item), "__iter__")):
        return False
    held = (instance_dict(item) or {}).values()
    return any(type(inner) is range and len(inner) >= FEW for inner in held)


def _nothing() -> None:
    return None
