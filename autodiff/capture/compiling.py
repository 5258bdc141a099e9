"""Captures one call of a function, and leaves no trace of having done so."""

from __future__ import annotations

import contextvars
import inspect
import operator
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from attrs import Factory, define, evolve

from autodiff.capture import entry
from autodiff.capture.assumptions import Guesses
from autodiff.capture.autograd import outer_transforms
from autodiff.capture.blame import Blame, Unfit, blame_for
from autodiff.capture.control import broadcasts
from autodiff.capture.control.loops import LoopOutcome
from autodiff.capture.control.templates import needs_number
from autodiff.capture.epilogue import Epilogue
from autodiff.capture.faults import check_expected, raise_first, unexpected
from autodiff.capture.guards import GuardCode, History
from autodiff.capture.memory.path_dependent.aliases import Aliased
from autodiff.capture.origins import is_library_file
from autodiff.capture.rewriting.expressions import FRAME
from autodiff.capture.session import Capture, CaptureOptions
from autodiff.capture.tensors.host import Unsupported
from autodiff.collector import collector_paused
from autodiff.ir.errors import Location, UndecidableError

if TYPE_CHECKING:
    from autodiff.capture.tensors.program import CapturedProgram

_MOST_RESTARTS = 4
_MOST_FRAMES = 4000  # Far deeper, the C stack may overflow.
_FRAMES_PER_CALL = 12  # Hooks and parts stand between a function and the next that it calls.


@define
class Captured:
    """The guards, and either a program with the statements that run it, or why there is none."""

    guards: GuardCode
    loops: list[LoopOutcome] = Factory(list)
    guesses: Guesses = ()
    program: CapturedProgram | None = None
    running: list[str] = Factory(list)
    gathering: list[str] = Factory(list)
    error: BaseException | None = None
    location: Location | None = None
    has_started: bool = False  # Whether torch's own state let capture begin.
    has_picked_arms: bool = False  # Then an error may be of a path that the call does not take.
    lists_feeding_items: bool = False
    bugs: list[BaseException] = Factory(list)

    @property
    def reason(self) -> str:
        error = self.error
        if isinstance(error, Unsupported):
            return error.reason
        return f"capturing it raised {type(error).__name__}: {error}"

    @property
    def blame(self) -> Blame:
        assert self.error is not None
        blame = blame_for(self.error, self.reason)
        chain = blame.chain or ((self.location,) if self.location else ())
        return evolve(blame, chain=chain, is_ambient=not self.has_started)


@collector_paused()
def capture_call(
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    history: History,
    guesses: Guesses = (),
    options: CaptureOptions = CaptureOptions(),  # noqa: B008
) -> Captured:
    """If what a rolled loop leaves behind stops the capture, it starts again with that unrolled.

    If the function raises after an arm that was guessed, it starts again with the other.
    """
    unrolled: dict[Hashable, BaseException] = {}
    untried: list[Guesses] = []
    callee = args[0] if function is operator.call else function
    scope, failures = getattr(code_owner(callee), "__globals__", None), []
    with _deeper_recursion():
        for _ in range(_MOST_RESTARTS):
            capture = Capture(history, unrolled, guesses, scope, options)
            captured = contextvars.copy_context().run(_attempt, capture, function, args, kwargs)
            error = captured.error
            if not isinstance(error, Exception):  # Otherwise only eager can tell whose it is.
                raise_first(captured.bugs)
            if error is None:
                return captured
            failures.append(captured)
            symbolic = isinstance(error, (Aliased, UndecidableError)) or needs_number(error)
            if isinstance(error, Aliased) and error.branch and error.branch not in unrolled:
                unrolled[error.branch] = error
                continue
            if symbolic and capture.suspects:
                unrolled[capture.suspects[-1]] = Unsupported(f"after it, {captured.reason}")
                continue
            if isinstance(error, Exception) and not captured.bugs:
                made = capture.guesses
                untried += [(*made[:at], not made[at]) for at in capture.arms_picked]
            if not untried:
                break
            guesses = untried.pop()
    return failures[0]


def _attempt(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> Captured:
    captured, tracer = Captured(capture.guards), capture.tracer
    unexpected.set(captured.bugs)
    try:
        capture.guards.require(f"len(args) == {len(args)}", "the number of arguments changed")
        with tracer, outer_transforms.set_aside(tracer), broadcasts.guessing(capture):
            captured.has_started = True
            seen = _track_call(capture, function, args, kwargs)
            epilogue = Epilogue(capture, capture.run(*seen))
            tracer.autograd.check_ending(epilogue.leaves)
            arrays = [array for array, _ in capture.external.arrays]
            program = tracer.finish(epilogue.leaves, arrays)
            capture.aliases.check()
            capture.item_gradients.mask_unused()
        captured.loops, captured.guesses = capture.loops, tuple(capture.guesses)
        captured.lists_feeding_items = epilogue.lists_feeding_items
        captured.running = entry.running(capture, program, epilogue)
        captured.gathering = entry.gathering(capture, program)
        captured.program = program  # Last, since a capture that fails must have none.
    except (Exception, Unsupported) as error:
        check_expected(error)
        captured.location = _location_of(error) or definition_of(function)
        captured.error = error
        if isinstance(error, Unsupported) and capture.was_raising(error):
            captured.error = RuntimeError(error.reason)  # The user's own error was on its way.
            captured.error.__traceback__ = error.__traceback__
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or not capture.was_raising(error):
            raise
        # It must follow the call's effects, and may hold what capture made.
        stand_in = RuntimeError(f"it raises {type(error).__name__}")
        captured.error = stand_in.with_traceback(error.__traceback__)
    finally:
        capture.end()
    captured.has_picked_arms = bool(capture.arms_picked)
    capture.external.guard_unused_tensors()
    capture.guards.extend(tracer.guards())
    return captured


def _track_call(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    external, guards = capture.external, capture.guards
    expected = f"[*kwargs] == {list(kwargs)!r}" if kwargs else "not kwargs"
    guards.require(expected, "the keyword arguments changed")
    if function is operator.call:  # A function that is made anew for each call, as an excerpt is.
        names = ["<excerpt>", *args[0].__code__.co_varnames]
        seen = [_track_variable(capture, arg, at, names[at]) for at, arg in enumerate(args)]
        return seen[0], seen[1:], {}
    names = _positional_names(function)
    names += [f"args[{at}]" for at in range(len(names), len(args))]
    function = external.track(function, guards.constant(function), "self")
    args = [external.track(arg, f"args[{at}]", names[at], True) for at, arg in enumerate(args)]
    kwargs = {
        key: external.track(arg, f"kwargs[{key!r}]", key, True) for key, arg in kwargs.items()
    }
    return function, args, kwargs


def _track_variable(capture: Capture, value: Any, at: int, name: str) -> Any:
    try:
        return capture.external.track(value, f"args[{at}]", name, True)
    except Unsupported as error:
        raise Unfit(error.reason, name) from None


def _positional_names(function: Any) -> list[str]:
    callee = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        parameters = inspect.signature(callee, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def code_owner(function: Any) -> Any:
    """The plain function behind a module, a method or a partial."""
    while not inspect.isfunction(function):
        inner: Any
        if isinstance(function, torch.nn.Module):
            inner = getattr(function, "forward", None)  # A scripted module may have none.
        else:
            inner = getattr(function, "__func__", None) or getattr(function, "func", None)
        if inner is None:
            return type(function).__call__
        function = inner
    return function


def definition_of(function: Any) -> Location | None:
    code = getattr(inspect.unwrap(code_owner(inspect.unwrap(function))), "__code__", None)
    return code and Location(code.co_filename, code.co_firstlineno)


def _location_of(error: BaseException) -> Location | None:
    own = library = None
    traceback = error.__traceback__
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not is_library_file(code.co_filename):
            own = Location(code.co_filename, traceback.tb_lineno)
        elif FRAME in code.co_freevars:
            library = Location(code.co_filename, traceback.tb_lineno)
        traceback = traceback.tb_next
    return own or library


@contextmanager
def _deeper_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, min(limit * _FRAMES_PER_CALL, _MOST_FRAMES)))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
