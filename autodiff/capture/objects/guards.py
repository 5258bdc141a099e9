"""The straight-line Python that finds a call's inputs and checks what capture assumed of them."""

from __future__ import annotations

import functools
import os
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

from autodiff.capture.objects.places import MISSING

_PACKAGE = f"{Path(__file__).absolute().parents[2]}{os.sep}"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Line(NamedTuple):
    """Binds `variable` to `expression`, or without one requires that `expression` is true."""

    variable: str | None
    expression: str
    reason: str


class GuardCode:
    """The lines run in the order in which capture read things, so each may rely on the earlier."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.names: dict[str, Any] = {"MISSING": MISSING}
        self._constants: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._required: set[str] = set()

    def constant(self, item: Any) -> str:
        if item is None or type(item) in (bool, int) or (type(item) is str and len(item) < 80):
            return repr(item)
        if id(item) not in self._constants:
            name = self._constants[id(item)] = f"c{len(self._constants)}"
            self.names[name] = item
        return self._constants[id(item)]

    def bind(self, expression: str, path: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            variable = self._variables[expression] = f"v{len(self._variables)}"
            self.lines.append(Line(variable, expression, f"`{path}` is gone"))
        return self._variables[expression]

    def require(self, expression: str, reason: str) -> None:
        if expression not in self._required:
            self._required.add(expression)
            self.lines.append(Line(None, expression, reason))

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


@functools.cache
def is_library_file(filename: str) -> bool:
    """Whether code in this file was installed, rather than written by the user."""
    installed = f"{os.sep}site-packages{os.sep}" in filename or "dist-packages" in filename
    return installed or filename.startswith((_STANDARD_LIBRARY, _PACKAGE, "<frozen"))


def is_framework(module: str | None) -> bool:
    """Whether the functions and classes of this module can be trusted not to be replaced."""
    return isinstance(module, str) and module.partition(".")[0] in _FRAMEWORKS


_FRAMEWORKS = {
    *("torch", "autodiff", "builtins", "math", "operator", "functools", "itertools"),
    *("collections", "contextlib", "typing", "abc", "copy", "dataclasses", "enum", "numbers"),
}
