"""From a live function to a copy that runs its rewritten code, with its closure guarded."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from typing import TYPE_CHECKING, Any

from autodiff.capture.origins import is_framework, is_framework_file
from autodiff.capture.rewriting.statements import Rewritten, rewrite

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

# Keyed by identity, because code objects from different files can be equal.
_rewritten: dict[tuple[int, bool], tuple[weakref.ref[types.CodeType], Rewritten | None]] = {}


def rewrite_once(code: types.CodeType, pushes: bool = False) -> Rewritten | None:
    key = id(code), pushes
    if key not in _rewritten:
        _rewritten[key] = (
            weakref.ref(code, functools.partial(_rewritten.pop, key)),
            rewrite(code, pushes),
        )
    return _rewritten[key][1]


def instrumented(
    capture: Capture, function: Any, rewritten: Rewritten, given: int, push: Any
) -> Any:
    """For a call with `given` positional arguments. `push` takes a pushing generator's items."""
    code, external = function.__code__, capture.external
    if capture.deferral is not None and push is None and code in capture.deferral.variants.codes:
        rewritten = rewrite_once(capture.deferral.variants.codes[code]) or rewritten
    capture.own_code |= rewritten.defines
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
    if cells and not (
        id(code) in capture.own_code
        or capture.has_run_unseen_code
        or is_framework(function.__module__)
    ):
        external.fix(function, function.__name__)  # Nothing in this call can have made it.
    if (source := external.source_of(function)) is not None:
        for at, (name, cell) in enumerate(cells.items()):
            if source.code in external.guards.names and not external.owns(cell):
                external.fix(cell, name)
            else:
                external.register(cell, f"{source.code}.__closure__[{at}]", name)
        if not is_framework(function.__module__):
            if not is_framework_file(code.co_filename):
                external.track(code, f"{source.code}.__code__", source.path)
            if defaults and given < code.co_argcount:
                defaults = capture.attribute(function, "__defaults__")
            if keyword_defaults:
                keyword_defaults = external.items(capture.attribute(function, "__kwdefaults__"))
    frame = capture.frame(function, cells, rewritten.sites)
    frame.push, hooks = push, types.CellType(frame)
    if code.co_flags & inspect.CO_GENERATOR:
        capture.generator_hooks.append(hooks)
    closure = tuple(cells.get(name, hooks) for name in rewritten.code.co_freevars)
    result = types.FunctionType(rewritten.code, function.__globals__, None, defaults, closure)
    result.__kwdefaults__ = keyword_defaults
    return result
