"""The compiled code for one capture, behind its guards."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from attrs import Factory, define

from autodiff.autograd.function import CompiledGraph
from autodiff.autograd.transformed import under_transforms
from autodiff.backends.diagnostics import Diagnostics
from autodiff.capture.blame import Blame
from autodiff.capture.compiling import Captured
from autodiff.capture.control.loops import LONG_LOOP, LoopOutcome
from autodiff.capture.entry import Entry, guarded
from autodiff.capture.guards import GuardCode
from autodiff.forks import in_each_child
from autodiff.ir import ops
from autodiff.ir.errors import Location
from autodiff.ir.graph import Graph

_capturing = threading.RLock()
_STOPS = ops.detach, ops.no_grad, ops.custom_gradient


def capturing() -> Any:
    """Capture writes to the user's objects before it takes that back, so one runs at a time."""
    return _capturing


def _renew_lock() -> None:
    global _capturing
    _capturing = threading.RLock()


in_each_child(_renew_lock)


@define
class Version:
    """What serves the calls that one set of guards accepts. `blame` says why it has no graph."""

    guards: GuardCode
    entry: Entry
    gathering: list[str] = Factory(list)
    compiled: CompiledGraph | None = None
    loops: list[LoopOutcome] = Factory(list)
    blame: Blame | None = None
    hides_gradients: bool = False  # Whether a hook on an output would miss part of its gradient.
    examples: Sequence[Any] = ()  # Inputs without data, where there is no call to gather them from.
    stops_gradients: bool = False  # Anywhere, or changes them. Lowered graphs do not show it.

    def inputs_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The inputs that this call would give the graph."""
        return guarded(self.guards, self.gathering)(args, kwargs)


def compile_version(
    captured: Captured, budget: int | None, diagnostics: Diagnostics, rerun: Callable[..., Any]
) -> Version:
    """If the compiled code raises, the entry returns `rerun(error, args, kwargs)`."""
    program = captured.program
    assert program is not None
    for node in program.graph.walk():
        if node.op is ops.loop and node.location is None:  # No line of the user's led to it.
            node.location = diagnostics.definition
    loops = worst_of_each_line([*captured.loops, *_loops_inside_ops(program.graph, captured.loops)])
    stops = program.graph.stops_gradients or any(n.op in _STOPS for n in program.graph.walk())
    compiled = blame = None
    if program.is_transformed:
        run = under_transforms(
            program.graph, lambda derived: CompiledGraph(derived, None, budget, diagnostics).run
        )
        blame = Blame("under a transform it has a graph for each combination", is_ambient=True)
    else:
        compiled = CompiledGraph(
            program.graph, program.output_orders, budget, diagnostics, program.overwritten
        )
        run = compiled.run
    guards, run = captured.guards, program.adapt(run)
    check = functools.cache(lambda: guarded(guards, ["return True"]))

    def holds(args: Any, kwargs: Any) -> bool:
        return check()(args, kwargs) is True

    entry = guarded(guards, captured.running, run=run, rerun=rerun, holds=holds)
    hides = bool(compiled and compiled.has_dependent_outputs) or captured.lists_feeding_items
    return Version(guards, entry, captured.gathering, compiled, loops, blame, hides, (), stops)


def _loops_inside_ops(graph: Graph, written: Sequence[LoopOutcome]) -> list[LoopOutcome]:
    """Such as that of `nn.LSTM`, which is told by the line that calls it."""
    known = {loop.location for loop in written}
    found = (node.location for node in graph.walk() if node.op is ops.loop)
    return [LoopOutcome(at, True) for at in found if at is not None and at not in known]


def what_changed(versions: Sequence[Version], args: Any, kwargs: dict[str, Any]) -> str:
    """The version whose guards hold for longest tells."""
    failures = (version.guards.first_failure(args, kwargs) for version in reversed(versions))
    return max(failures, key=lambda failure: failure[0], default=(0, ""))[1]


def worst_of_each_line(loops: Sequence[LoopOutcome]) -> list[LoopOutcome]:
    """A line's loop may run many times. Its longest unrolled run speaks for it, if it has one."""
    worst: dict[Location, LoopOutcome] = {}
    for loop in loops:
        other = worst.setdefault(loop.location, loop)
        if not loop.rolled and (other.rolled or loop.steps > other.steps):
            worst[loop.location] = loop
    return list(worst.values())


def unrolling_complaints(loops: Sequence[LoopOutcome]) -> dict[Location, str]:
    return {
        loop.location: f"this loop is unrolled {loop.steps} times: {loop.reason}"
        for loop in worst_of_each_line(loops)
        if not loop.rolled and loop.steps > LONG_LOOP
    }
