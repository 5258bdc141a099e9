"""`jit` and `trace`: a function, the code compiled for it so far, and what happens on a miss."""

from __future__ import annotations

import functools
import os
import threading
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from attrs import Factory, define

from autodiff.capture.calling.calls import Inlined
from autodiff.capture.compiling import Captured, capture_call, definition_of
from autodiff.capture.control.loops import LONG_LOOP, LoopReport
from autodiff.capture.control.speculation import Guesses, corrected
from autodiff.capture.entry import MISS, Entry, guarded
from autodiff.capture.objects.guards import GuardCode
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.tracer import History, current_tracer
from autodiff.ir.errors import CompileError, Location
from autodiff.ir.graph import Graph
from autodiff.runtime.function import CompiledGraph

if TYPE_CHECKING:
    from autodiff.capture.session import Capture
    from autodiff.gradients.differentiate import Gradient
    from autodiff.inspection.explain import Report

RECOMPILE_LIMIT = 32
"""After this many versions of one function, calls that fit none of them run eagerly."""

# Capture writes to the user's objects before it takes the writes back, so only one runs at a time.
_capturing = threading.RLock()


def _renew_lock() -> None:
    global _capturing
    _capturing = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


@define
class Version:
    """What serves the calls that one set of guards accepts."""

    guards: GuardCode
    entry: Entry
    gathering: list[str]
    compiled: CompiledGraph | None = None
    loops: list[LoopReport] = Factory(list)
    fallback: str | None = None

    def inputs_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return guarded(self.guards, self.gathering)(args, kwargs)


class CompiledFunction(Inlined):
    """Calls its function as eager would, through compiled code."""

    def __init__(self, function: Any, strict: bool, memory_budget: int | None) -> None:
        if not isinstance(function, torch.nn.Module):
            functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._strict, self._memory_budget = strict, memory_budget
        self._history = History()
        self._versions: dict[Guesses, list[Version]] = {}
        self._entries: tuple[Entry, ...] = ()
        self._recompile_reasons: list[str] = []
        self._warned: set[tuple[Location | None, str]] = set()
        self.compilations = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (tracer := current_tracer()) is not None:
            return tracer.host.call(self.__wrapped__, *args, **kwargs)
        for entry in self._entries:
            result = entry(args, kwargs)
            if result is not MISS:
                return result
        return self._miss(args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else CompiledMethod(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name. Compiled code is never copied."""
        if getattr(self.__wrapped__, "__globals__", {}).get(self._name) is self:
            return self._name
        return CompiledFunction, (self.__wrapped__, self._strict, self._memory_budget)

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"

    # Inspection.

    def graph_for(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The optimised forward graph for these arguments."""
        return self._compiled_for(args, kwargs).forward_graph

    def gradient_for(self, /, *args: Any, **kwargs: Any) -> Gradient:
        """The optimised `f` and `df` for these arguments, as they run."""
        return self._compiled_for(args, kwargs).gradient

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """What was compiled for these arguments, what was not, and why."""
        from autodiff.inspection.explain import explain

        version = self._inspect(args, kwargs)
        inputs = version.inputs_for(args, kwargs) if version.compiled else []
        loops, reasons = _summarize(version.loops), self._recompile_reasons
        return explain(self._name, version.compiled, loops, version.fallback, reasons, inputs)

    def _compiled_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CompiledGraph:
        version = self._inspect(args, kwargs)
        if version.compiled is None:
            raise CompileError(version.fallback)
        return version.compiled

    def _inspect(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Version:
        found = self._version_for(args, kwargs)
        if isinstance(found, Version):
            return found
        assert found.error is not None
        raise _located(found.error, found.location)

    # Compiling.

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], guesses: Guesses = ()) -> Any:
        found = self._version_for(args, kwargs, guesses)
        if isinstance(found, Version):
            result = found.entry(args, kwargs)
            if result is not MISS:
                return result
            _, reason = found.guards.first_failure(args, kwargs)
            self._complain(definition_of(self.__wrapped__), f"while it was compiled, {reason}")
            return self.__wrapped__(*args, **kwargs)
        # Capture raised. If that is the user's error, eager raises it too, after its effects.
        assert found.error is not None
        result = self._run_eagerly(found.error, found.location, args, kwargs)
        self._fall_back(found, guesses)
        return result

    def _version_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], guesses: Guesses = ()
    ) -> Version | Captured:
        """A version that fits, compiled now if need be; or a capture that raised an exception."""
        with _capturing:
            passed, reason = (
                -1,
                "a branch that could not be merged went the other way" * bool(guesses),
            )
            for version in self._versions.get(guesses, ()):
                miss = version.guards.first_failure(args, kwargs)
                if miss[0] == len(version.guards.lines):
                    return version
                if miss[0] >= passed:
                    passed, reason = miss
            if sum(map(len, self._versions.values())) >= RECOMPILE_LIMIT:
                return self._give_up(reason, guesses)
            captured = capture_call(self.__wrapped__, args, kwargs, self._history, guesses)
            if isinstance(captured.error, Unsupported):
                return self._fall_back(captured, guesses)
            if captured.error is not None:
                return captured
            version = self._keep(self._compile(captured, guesses), guesses)
            self._recompile_reasons += [reason] * bool(reason)
            return version

    def _compile(self, captured: Captured, guesses: Guesses) -> Version:
        program = captured.program
        assert program is not None
        for loop in _summarize(captured.loops):
            if not loop.rolled and loop.steps > LONG_LOOP:
                message = f"this loop is unrolled {loop.steps} times: {loop.reason}"
                self._report(loop.location, message)
        try:
            compiled = CompiledGraph(
                program.graph,
                program.output_orders,
                self._memory_budget,
                self._name,
                program.overwritten,
            )
            run = program.adapt(compiled.run)
        except Exception as error:
            reason = f"compiling its graph raised {type(error).__name__}: {_text(error)}"
            return self._eager_version(captured.guards, definition_of(self.__wrapped__), reason)
        rerun = functools.partial(self._rerun, guesses, captured.guesses)
        entry = guarded(captured.guards, captured.running, run=run, rerun=rerun)
        self.compilations += 1
        return Version(captured.guards, entry, captured.gathering, compiled, captured.loops)

    def _keep(self, version: Version, guesses: Guesses) -> Version:
        with _capturing:
            self._versions.setdefault(guesses, []).append(version)
            if not guesses:
                self._entries = (version.entry, *self._entries)
        return version

    # Running eagerly.

    def _eager_version(self, guards: GuardCode, location: Location | None, reason: str) -> Version:
        self._complain(location, reason)
        entry = guarded(guards, ["return function(*args, **kwargs)"], function=self.__wrapped__)
        return Version(guards, entry, [], fallback=f"{location}: {reason}" if location else reason)

    def _fall_back(self, captured: Captured, guesses: Guesses) -> Version:
        version = self._eager_version(captured.guards, captured.location, captured.reason)
        return self._keep(version, guesses)

    def _give_up(self, latest: str, guesses: Guesses) -> Version:
        reason = f"it has reached the limit of {RECOMPILE_LIMIT} compilations, and now {latest}"
        version = self._eager_version(GuardCode(), definition_of(self.__wrapped__), reason)
        self._versions.setdefault(guesses, []).append(version)
        self._entries += (version.entry,) * (not guesses)  # Last, since it accepts every call.
        return version

    def _rerun(
        self, given: Guesses, made: Guesses, error: Exception, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """The compiled code raised, before it wrote anything."""
        if type(error).__module__ == "torch.utils.checkpoint":
            raise error  # How an enclosing checkpoint ends its recomputation early.
        if (better := corrected(given, made, error)) is not None:
            for version in self._versions.get(better, ()):
                if (result := version.entry(args, kwargs)) is not MISS:
                    return result
            return self._miss(args, kwargs, better)
        result = self._run_eagerly(error, None, args, kwargs)
        self._complain(
            definition_of(self.__wrapped__), f"its compiled code stopped: {_text(error)}"
        )
        return result

    def _run_eagerly(
        self, cause: BaseException, location: Location | None, args: Any, kwargs: Any
    ) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except Exception as error:
            notes = getattr(cause, "__notes__", [])
            for note in notes or [f"at {location}"] * (location is not None):
                error.add_note(note)
            raise

    def _complain(self, location: Location | None, reason: str) -> None:
        self._report(location, f"`{self._name}` cannot be compiled, so it runs eagerly: {reason}")

    def _report(self, location: Location | None, message: str) -> None:
        headline, *details = message.splitlines()
        lines = [f"{location}: {headline}" if location else headline]
        lines += [f"    {location.text}"] if location and location.text else []
        lines += [f"  {detail}" for detail in details]
        if self._strict:
            raise CompileError("\n".join(lines))
        if (location, headline) not in self._warned:
            self._warned.add((location, headline))
            warnings.warn_explicit("\n".join(lines), UserWarning, *(location or (self._name, 0)))


class CompiledMethod(Inlined):
    """A compiled function, bound to an instance. All instances share its compiled code."""

    def __init__(self, function: CompiledFunction, instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    @property
    def __wrapped__(self) -> Any:  # type: ignore[override]
        return types.MethodType(self.__func__.__wrapped__, self.__self__)

    def unwrap(self, capture: Capture) -> Any:
        if capture.outside.owns(self):
            return super().unwrap(capture)
        return types.MethodType(self.__func__.unwrap(capture), self.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__dict__.get("__func__"), name)
        bound = name in ("graph_for", "gradient_for", "explain")
        return functools.partial(member, self.__self__) if bound else member

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__func__._name)


def _summarize(loops: list[LoopReport]) -> list[LoopReport]:
    """One report for each line: its worst."""
    worst: dict[Location, LoopReport] = {}
    for loop in loops:
        other = worst.setdefault(loop.location, loop)
        if not loop.rolled and (other.rolled or loop.steps > other.steps):
            worst[loop.location] = loop
    return list(worst.values())


def _text(error: BaseException) -> str:
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def _located(error: BaseException, location: Location | None) -> BaseException:
    if location is not None and not hasattr(error, "__notes__"):
        error.add_note(f"at {location}")
    return error


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    strict: bool = False,
    memory_budget: int | None = None,
) -> Any:
    """Compile a function, a method or a module. The result behaves as the original does.

    What cannot be compiled runs eagerly after a warning, or with `strict` raises `CompileError`.
    `memory_budget` bounds, in bytes, what loops save for their gradients.
    """
    if memory_budget is not None and (isinstance(memory_budget, bool) or not memory_budget > 0):
        raise ValueError(f"memory_budget must be a positive number of bytes, not {memory_budget}")
    if function is None:
        return functools.partial(jit, strict=strict, memory_budget=memory_budget)
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(jit(function.__func__, strict=strict, memory_budget=memory_budget))
    if not callable(function):
        raise TypeError(f"jit takes a function or a module, not {type(function).__name__}")
    compiled = CompiledFunction(function, strict, memory_budget and int(memory_budget))
    if isinstance(function, torch.nn.Module):
        from autodiff.api.module import CompiledModule

        return CompiledModule(compiled)
    return compiled


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of one call, before optimisation. Nothing is computed on the arguments' data."""
    with _capturing:
        captured = capture_call(function, args, kwargs, History())
    if isinstance(captured.error, Unsupported):
        raise CompileError(f"{captured.location}: {captured.reason}")
    if captured.error is not None:
        raise _located(captured.error, captured.location)
    assert captured.program is not None
    return captured.program.graph
