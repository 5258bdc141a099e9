"""The straight-line Python that finds a call's inputs and checks what capture assumed of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from autodiff.capture.objects.places import MISSING
from autodiff.ir.sizes import Size, Symbol, format_size


class Line(NamedTuple):
    """Binds `variable` to `expression`, or without one requires that `expression` is true."""

    variable: str | None
    expression: str
    reason: str


class GuardCode:
    """The lines run in the order in which capture read things, so each may rely on the earlier.

    `prefix` keeps its names apart from those of code that it will `extend`.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix, self._serials = prefix, itertools.count()
        self.lines: list[Line] = []
        self.names: dict[str, Any] = {"MISSING": MISSING}
        self._constants: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._required: set[str] = set()

    def constant(self, item: Any) -> str:
        if item is None or type(item) in (bool, int) or (type(item) is str and len(item) < 80):
            return repr(item)
        if id(item) not in self._constants:
            name = self._constants[id(item)] = f"{self._prefix}c{len(self._constants)}"
            self.names[name] = item
        return self._constants[id(item)]

    def literal(self, item: Any) -> str:
        """Code that may stand beside any operator, and is the same for equal numbers."""
        plain = type(item) in (int, bool) or (type(item) is float and math.isfinite(item))
        return f"({item!r})" if plain else self.constant(item)

    def variable(self) -> str:
        return f"{self._prefix}v{next(self._serials)}"

    def bind(self, expression: str, path: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            variable = self._variables[expression] = self.variable()
            self.lines.append(Line(variable, expression, f"`{path}` is gone"))
        return self._variables[expression]

    def require(self, expression: str, reason: str) -> None:
        if expression not in self._required:
            self._required.add(expression)
            self.lines.append(Line(None, expression, reason))

    def require_value(self, code: str, value: Any, reason: str) -> None:
        """Guard that `code`, whose type is already guarded, gives `value`."""
        if isinstance(value, float) and (value == 0 or value != value):
            self.require(f"{code}.hex() == {value.hex()!r}", reason)
        elif isinstance(value, complex):  # The signs of its zeros count.
            self.require(f"repr({code}) == {repr(value)!r}", reason)
        else:
            self.require(f"{code} == {self.literal(value)}", reason)

    def extend(self, other: GuardCode) -> None:
        self.names.update(other.names)
        self.lines += [line for line in other.lines if line.expression not in self._required]

    def statements(self, on_failure: str) -> list[str]:
        return [
            f"{variable} = {expression}" if variable else f"if not ({expression}): {on_failure}"
            for variable, expression, _ in self.lines
        ]

    def first_failure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, str]:
        """How many lines hold for this call, and why the next one does not."""
        scope = {**self.names, "args": args, "kwargs": kwargs}
        for at, (variable, expression, reason) in enumerate(self.lines):
            try:
                result = eval(expression, scope)
                if variable:
                    scope[variable] = result
                elif not result:
                    return at, reason
            except Exception:
                return at, reason
        return len(self.lines), "something changed while the guards ran"


def raises(kind: type[Exception], function: Any, *args: Any) -> bool:
    try:
        function(*args)
    except kind:
        return True
    return False


def symbol_code(symbol: Symbol) -> str:
    if symbol.definition is not None:
        return f"({size_code(symbol.definition)})"
    return f"t_{symbol.name}"


def size_code(size: Size) -> str:
    return format_size(size, symbol_code)


class History:
    """The sizes and numbers that each capture of one function saw. `choices` is for `explain`."""

    def __init__(self, choices: list[str] | None = None) -> None:
        self.choices = [] if choices is None else choices
        self._captures = 0
        self._seen: dict[Hashable, dict[int, Hashable]] = {}

    def begin_capture(self) -> None:
        self._captures += 1

    def observe(self, key: Hashable, value: Hashable) -> Hashable | None:
        """None if `key` has always had this value; else a record, equal for keys that agree."""
        values = self._seen.setdefault(key, {})
        values[self._captures] = value
        return tuple(values.items()) if len(set(values.values())) > 1 else None
