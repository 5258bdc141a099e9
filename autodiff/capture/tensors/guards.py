"""The conditions under which a capture holds, as Python code, and what earlier captures saw."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from autodiff.ir.sizes import Size, Symbol, format_size


class Guard(NamedTuple):
    """`code` is an expression, which may bind variables. `reason` says what failing it means."""

    code: str
    reason: str


class GuardCode:
    """Collects guards, in order, with the globals and variables that their code mentions."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.names: dict[str, Any] = {}
        self._name_of: dict[int, str] = {}
        self._serials = itertools.count()

    def add(self, code: str, reason: str) -> None:
        self.guards.append(Guard(code, reason))

    def variable(self) -> str:
        return f"t_{next(self._serials)}"

    def name(self, item: Any) -> str:
        """A global that holds `item`."""
        if id(item) not in self._name_of:
            self._name_of[id(item)] = self.variable()
            self.names[self._name_of[id(item)]] = item
        return self._name_of[id(item)]

    def literal(self, item: Any) -> str:
        plain = type(item) in (int, bool) or (type(item) is float and math.isfinite(item))
        return f"({item!r})" if plain else self.name(item)

    def require_value(self, code: str, value: Any, reason: str) -> None:
        """Guard that `code`, whose type is already guarded, gives `value`."""
        if isinstance(value, float) and (value == 0 or value != value):
            self.add(f"{code}.hex() == {value.hex()!r}", reason)
        else:
            self.add(f"{code} == {self.literal(value)}", reason)


def symbol_code(symbol: Symbol) -> str:
    if symbol.definition is not None:
        return f"({size_code(symbol.definition)})"
    return f"t_{symbol.name}"


def size_code(size: Size) -> str:
    return format_size(size, symbol_code)


class History:
    """The sizes and numbers that each capture of one function saw."""

    def __init__(self) -> None:
        self._captures = 0
        self._seen: dict[Hashable, dict[int, Hashable]] = {}

    def begin_capture(self) -> None:
        self._captures += 1

    def observe(self, key: Hashable, value: Hashable) -> Hashable | None:
        """None if `key` has always had this value; else a record, equal for keys that agree."""
        values = self._seen.setdefault(key, {})
        values[self._captures] = value
        return tuple(values.items()) if len(set(values.values())) > 1 else None
