"""Why a capture failed, and the chain of calls that led there."""

from __future__ import annotations

import copy
import itertools
import os
import sys
import traceback
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from attrs import evolve, frozen

from autodiff.capture.origins import is_compiler_file, is_framework, is_library_file
from autodiff.capture.rewriting.expressions import FRAME
from autodiff.capture.rewriting.source import original_of
from autodiff.capture.tensors.host import Unsupported
from autodiff.ir.errors import Location

_AUTOGRAD = os.path.join(os.path.dirname(__file__), "autograd", "")


class NeedsPython(Unsupported):
    """The line can never be captured, wherever it stands and whatever it is given."""


class Unrollable(NeedsPython):
    """A loop can be neither rolled nor unrolled."""


class Unfit(Unsupported):
    """An argument's value cannot be guarded."""

    def __init__(self, reason: str, argument: str) -> None:
        super().__init__(reason)
        self.argument = argument


class Progress(NamedTuple):
    """Where one call of a function had got to. For an excerpt, `code` is what it was cut from."""

    code: types.CodeType
    function: Any
    line: int
    column: int
    callee: Any  # None, unless the source spells out a call there.


@frozen
class Blame:
    """`calls` and `chain` start with the outermost. Both are empty if no line is at fault."""

    reason: str
    calls: tuple[Progress, ...] = ()
    chain: tuple[Location, ...] = ()
    cause: Exception | None = None
    needs_python: bool = False
    is_unrollable: bool = False
    concerns_autograd: bool = False
    is_ambient: bool = False  # Whether it is torch's state that rules capture out, not the code.
    is_told: bool = False  # Whether the user has been warned of it.
    argument: str | None = None  # The parameter whose value rules it out.

    @property
    def location(self) -> Location | None:
        """The innermost line of the user's own code, or failing that of a library's."""
        own = [location for location in self.chain if not is_library_file(location.file)]
        return next(reversed(own or self.chain), None)

    @property
    def text(self) -> str:
        if len(self.chain) < 2:
            return self.reason
        lines = (f"  {location}: {location.text}" for location in self.chain)
        return "\n".join([self.reason, "The calls that lead there:", *lines])

    def __str__(self) -> str:
        return f"{self.location}: {self.text}" if self.location else self.text

    def kept(self) -> Blame:
        """Without what would keep the call's objects alive."""
        return evolve(self, calls=(), cause=self.cause and _without_frames(self.cause))


def _without_frames(error: Exception) -> Exception | None:
    try:
        return copy.copy(error)
    except Exception:  # Its class is not made from its `args`.
        return None


def _hooks_of(frame: types.FrameType) -> Any:
    return frame.f_locals.get(FRAME) if FRAME in frame.f_code.co_freevars else None


def _calls_at(positions: Sequence[tuple[types.FrameType, int, int]]) -> tuple[Progress, ...]:
    """From frames, outermost first, each with the instruction and the line that it had reached."""
    calls: dict[int, Progress] = {}  # By the hooks, which all the parts of one call share.
    inner_frames = [frame for frame, _, _ in positions[1:]]
    for (frame, instruction, line), inner in itertools.zip_longest(positions, inner_frames):
        if (hooks := _hooks_of(frame)) is not None:
            spans = frame.f_code.co_positions()
            _, _, column, _ = next(itertools.islice(spans, instruction // 2, None))
            is_call = inner is not None and inner.f_code.co_qualname == "Capture.call"
            callee = inner.f_locals["callee"] if is_call else None
            code = original_of(hooks.function.__code__)
            calls[id(hooks)] = Progress(code, hooks.function, line, column or 0, callee)
    return tuple(calls.values())


def calls_under_way() -> tuple[Progress, ...]:
    stack = traceback.walk_stack(sys._getframe(1))
    return _calls_at([(frame, frame.f_lasti, line) for frame, line in stack][::-1])


def blame_for(error: BaseException, reason: str) -> Blame:
    positions = []
    chain: dict[int, Location] = {}
    link, innermost = error.__traceback__, ""
    while link is not None:
        frame, innermost = link.tb_frame, link.tb_frame.f_code.co_filename
        positions.append((frame, link.tb_lasti, link.tb_lineno))
        location = Location(innermost, link.tb_lineno)
        is_plumbing = is_compiler_file(innermost) or is_framework(frame.f_globals.get("__name__"))
        if not is_plumbing and (location.text or not chain):
            chain[id(_hooks_of(frame) or frame)] = location
        link = link.tb_next
    is_autograds = innermost.startswith(_AUTOGRAD) or "autograd" in reason
    return Blame(
        reason,
        _calls_at(positions),
        tuple(location for location, _ in itertools.groupby(chain.values())),
        error if isinstance(error, Exception) else None,
        needs_python=isinstance(error, NeedsPython),
        is_unrollable=isinstance(error, Unrollable),
        concerns_autograd=is_autograds and not isinstance(error, NeedsPython),
        argument=error.argument if isinstance(error, Unfit) else None,
    )
