"""Turning objects into text: what is shown is guarded, or copied for the run to show."""

from __future__ import annotations

import sys
import traceback
import types
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.calling import opaque
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects import places
from autodiff.capture.objects.structure import assemble
from autodiff.capture.objects.text import UNSAID, Formatted, Text, is_shown_by_value

if TYPE_CHECKING:
    from autodiff.capture.session import Capture


def format_value(capture: Capture, value: Any, conversion: int, spec: Any) -> str | Text:
    """One field of an f-string."""
    if isinstance(value, Text) and conversion != ord("r") and spec == "":
        return value
    if words_an_untaken_error(capture):
        return UNSAID
    shown = frozen(capture, value, opaque.Reach(capture))
    return Text.of(((shown, conversion, capture.concrete(spec)),))


def formatted(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> str | Text:
    """A use of `%` or `str.format`."""
    args, kwargs = frozen(capture, (args, kwargs), opaque.Reach(capture))
    return Text.of((Formatted(function, args, kwargs),))


def frozen(
    capture: Capture, item: Any, reach: opaque.Reach | None = None, within: tuple[int, ...] = ()
) -> Any:
    """A copy that later writes leave as it is. `reach` guards whatever else its text rests on."""
    if isinstance(item, torch.Tensor):
        return capture.tracer.wrap(capture.tracer.value_of(item), like=item)
    if isinstance(item, Number) or id(item) in within:
        return item
    parts = capture.take_apart(item) if is_shown_by_value(item) else None
    if reach is not None and _has_own_text(type(item)):
        reach.visit(item if parts is None else type(item))
    if parts is None:
        return item
    form, children = parts
    return assemble(
        form, [frozen(capture, child, reach, (*within, id(item))) for child in children]
    )


def _has_own_text(cls: type) -> bool:
    methods = (places.class_attribute(cls, name) for name in ("__str__", "__repr__", "__format__"))
    return any(isinstance(method, types.FunctionType) for method in methods)


def words_an_untaken_error(capture: Capture) -> bool:
    """Eager would raise such an error in its own words, so its text must cost no guard."""
    if capture.raiser is None or not capture.external.snapshots:
        return False
    return any(frame is capture.raiser for frame, _ in traceback.walk_stack(sys._getframe()))
