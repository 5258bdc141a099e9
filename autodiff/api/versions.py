"""The code compiled so far for one function, and what happens to a call that fits none of it."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from attrs import evolve

from autodiff.api.self_check import reason_not_to_compile
from autodiff.backends.diagnostics import (
    BudgetWarning,
    Diagnostics,
    is_fault,
    located,
    note_if_vmap_refused,
    notes_of,
    text_of,
)
from autodiff.capture.assumptions import Guesses, corrected
from autodiff.capture.blame import Blame
from autodiff.capture.compiling import Captured, capture_call, definition_of
from autodiff.capture.control.branches import took_missing_arm
from autodiff.capture.entry import MISS, Entry, guarded
from autodiff.capture.faults import raise_first
from autodiff.capture.guards import GuardCode, History
from autodiff.capture.session import CaptureOptions
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.version import Version, capturing, compile_version, unrolling_complaints
from autodiff.ir import torch_private
from autodiff.ir.errors import CompileError, RunError, UndecidableError
from autodiff.ir.graph import Graph
from autodiff.regions.driver import Driver

RECOMPILE_LIMIT = 32
"""After this many versions of one function, Python runs the calls that fit none of them."""

_MOST_REFUSALS = 3  # Then the whole function is no longer tried.

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]


class Versions:
    """A call tries `entries` in order, and `miss` if none takes it.

    A version that was captured with guesses about its branches is reached only from the version
    whose guess failed, so it has no place in `entries`. A call that cannot be one graph goes to the
    `driver`, which compiles what it can of it.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, strict: bool, memory_budget: int | None
    ) -> None:
        self._function, self._memory_budget = function, memory_budget
        self._definition = definition_of(function)
        self._diagnostics = Diagnostics(name, strict, self._definition)
        self.choices = self._diagnostics.choices
        self._history = History(self.choices)
        self._by_guesses: dict[Guesses, list[Version]] = {}
        self.driver = Driver(self._diagnostics, memory_budget)
        self.entries: tuple[Entry, ...] = ()
        self._compilations = self._refusals = 0
        self._recompile_reasons: list[str] = []
        self._have_stopped: set[GuardCode] = set()

    @property
    def compilations(self) -> int:
        return self._compilations + self.driver.compilations

    @property
    def recompile_reasons(self) -> list[str]:
        return [*self._recompile_reasons, *self.driver.recompile_reasons]

    def miss(self, args: Args, kwargs: Kwargs, guesses: Guesses = ()) -> Any:
        """Compile for this call, and make it."""
        found = self._find_or_compile(args, kwargs, guesses)
        if isinstance(found, Captured):
            # Capture raised. If that is the user's error, Python raises it too, after its effects.
            assert found.error is not None
            self.driver.begin(blame := found.blame)
            run = functools.partial(self.driver.call, self._function, args, kwargs, blame)
            result = _with_notes_of(located(found.error, found.location), run)
            raise_first(found.bugs)
            self._keep(self._driven(found.guards, blame), guesses)
            return result
        if (result := found.entry(args, kwargs)) is not MISS:
            return result
        _, reason = found.guards.first_failure(args, kwargs)
        blame = self._blame(f"while it was compiled, {reason}")
        return self.driver.call(self._function, args, kwargs, blame)

    def version_for(self, args: Args, kwargs: Kwargs) -> Version:
        """The version for this call, which is not made."""
        found = self._find_or_compile(args, kwargs, ())
        if isinstance(found, Captured):
            assert found.error is not None
            raise located(found.error, found.location)
        return found

    # Compiling.

    def _find_or_compile(self, args: Args, kwargs: Kwargs, guesses: Guesses) -> Version | Captured:
        """A version that fits, compiled now if need be; or a capture that raised an exception."""
        if reason := reason_not_to_compile(self._diagnostics):
            eager = guarded(GuardCode(), ["return call(*args, **kwargs)"], call=self._function)
            return self._keep(Version(GuardCode(), eager, blame=self._blame(reason)), guesses)
        with capturing():
            # The version whose guards hold for longest tells what has changed.
            most_held = 0
            change = "a branch that could not be merged went the other way" if guesses else ""
            for version in self._by_guesses.get(guesses, ()):
                held, reason = version.guards.first_failure(args, kwargs)
                if held == len(version.guards.lines):
                    return version
                if held >= most_held:
                    most_held, change = held, reason
            if sum(map(len, self._by_guesses.values())) >= RECOMPILE_LIMIT:
                return self._give_up(change, guesses)
            captured = capture_call(self._function, args, kwargs, self._history, guesses)
            if isinstance(captured.error, Unsupported):
                return self._refuse(captured, guesses)
            if captured.error is not None:
                return captured
            version = self._keep(self._compile(captured, guesses), guesses)
            if change:
                self._recompile_reasons.append(change)
            return version

    def _compile(self, captured: Captured, guesses: Guesses) -> Version:
        for location, message in unrolling_complaints(captured.loops).items():
            self._diagnostics.report(location, message)
        rerun = functools.partial(self._rerun, captured.guards, guesses, captured.guesses)
        try:
            version = compile_version(captured, self._memory_budget, self._diagnostics, rerun)
        except BudgetWarning:
            raise
        except (NotImplementedError, UndecidableError) as error:  # Limits, and not faults.
            reason = f"compiling its graph raised {type(error).__name__}: {text_of(error)}"
            return self._driven(captured.guards, self._blame(reason))
        except Exception as error:
            return self._after_fault(captured.guards, "compiling its graph", error)
        self._compilations += 1
        return version

    def _keep(self, version: Version, guesses: Guesses, last: bool = False) -> Version:
        with capturing():
            self._by_guesses.setdefault(guesses, []).append(version)
            if not guesses:
                entry = version.entry
                self.entries = (*self.entries, entry) if last else (entry, *self.entries)
        return version

    def _replace(self, guards: GuardCode, guesses: Guesses, version: Version) -> None:
        with capturing():
            known = self._by_guesses[guesses]
            self._by_guesses[guesses] = [other for other in known if other.guards is not guards]
            self._keep(version, guesses)

    # Leaving the call to Python.

    def _blame(self, reason: str) -> Blame:
        return Blame(reason, chain=(self._definition,) if self._definition else ())

    def _driven(self, guards: GuardCode, blame: Blame) -> Version:
        names = {"call": self.driver.call, "function": self._function, "blame": blame.kept()}
        entry = guarded(guards, ["return call(function, args, kwargs, blame)"], **names)
        return Version(guards, entry, blame=blame.kept())

    def _refuse(self, captured: Captured, guesses: Guesses) -> Version:
        self.driver.begin(blame := captured.blame)
        self._refusals += not blame.is_ambient
        if self._refusals >= _MOST_REFUSALS and not (blame.is_ambient or self._compilations):
            return self._keep(self._driven(GuardCode(), blame), guesses, last=True)
        return self._keep(self._driven(captured.guards, blame), guesses)

    def _give_up(self, change: str, guesses: Guesses) -> Version:
        reason = f"it has reached the limit of {RECOMPILE_LIMIT} compilations, and now {change}"
        self._diagnostics.runs_eagerly(self._definition, reason)
        return self._keep(self._driven(GuardCode(), self._blame(reason)), guesses, last=True)

    def _after_fault(self, guards: GuardCode, activity: str, error: Exception) -> Version:
        reason = self._diagnostics.fault(activity, error, "it runs eagerly")
        return self._driven(guards, evolve(self._blame(reason), is_ambient=True, is_told=True))

    def _rerun(
        self,
        guards: GuardCode,
        given: Guesses,
        made: Guesses,
        error: Exception,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """The compiled code raised, before it wrote anything."""
        if isinstance(error, (CompileError, BudgetWarning, *torch_private.CHECKPOINT_ERRORS)):
            raise error
        if (better := corrected(given, made, error)) is not None:
            for version in self._by_guesses.get(better, ()):
                if (result := version.entry(args, kwargs)) is not MISS:
                    return result
            return self.miss(args, kwargs, better)
        if took_missing_arm(error) and (driven := self._blame_arm(args, kwargs, given)):
            self._replace(guards, given, self._driven(guards, driven))
            return self.driver.call(self._function, args, kwargs, driven)
        result = _with_notes_of(error, functools.partial(self._function, *args, **kwargs))
        if is_fault(error):
            self._replace(guards, given, self._after_fault(guards, "running its code", error))
        else:
            reason = f"its compiled code stopped: {text_of(error)}"
            self._diagnostics.runs_eagerly(self._definition, reason, error)
            if guards in self._have_stopped:
                self._replace(guards, given, self._driven(guards, self._blame(reason)))
            self._have_stopped.add(guards)
        return result

    def _blame_arm(self, args: Args, kwargs: Kwargs, guesses: Guesses) -> Blame | None:
        """Capture had left an arm out, in the hope that it would not be taken."""
        options = CaptureOptions(takes_every_arm=True)
        with capturing():
            captured = capture_call(self._function, args, kwargs, self._history, guesses, options)
        if not isinstance(captured.error, Unsupported):
            return None
        self.driver.begin(blame := captured.blame)
        return blame


def _with_notes_of(cause: BaseException, run: Callable[[], Any]) -> Any:
    """An error of eager's gets the notes of ours, which give the line, the op and the sizes."""
    try:
        return run()
    except Exception as error:
        for note in [] if isinstance(error, CompileError) else list(notes_of(cause)):
            error.add_note(note)
        if isinstance(cause, RunError):
            note_if_vmap_refused(error, f"its compiled code stopped: {text_of(cause)}")
        raise


def capture_graph(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Graph:
    """The graph of one call, which no version is made of."""
    if reason := reason_not_to_compile(Diagnostics("trace")):
        raise CompileError(reason)
    with capturing():
        captured = capture_call(function, args, kwargs, History())
    if isinstance(captured.error, (Unsupported, UndecidableError)):
        raise CompileError(str(captured.blame))
    if captured.error is not None and captured.has_picked_arms:
        hint = "That may be on a path which this call does not take: a branch was guessed."
        raise CompileError(f"{captured.blame}\n{hint}") from captured.error
    if captured.error is not None:
        raise located(captured.error, captured.location)
    assert captured.program is not None
    return captured.program.graph
