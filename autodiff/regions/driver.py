"""Runs the calls of one compiled function that cannot be one graph, and learns how to divide them.

Python runs the function, with real values. Each region between the statements that capture refused
is compiled as a function of its own, with its own guards and effects. So whatever happens to one
region, no effect of an earlier one is repeated.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from attrs import evolve

from autodiff.backends.diagnostics import Diagnostics, note_if_vmap_refused
from autodiff.capture.blame import Blame, Progress
from autodiff.capture.control.loops import LONG_LOOP
from autodiff.capture.faults import raise_first
from autodiff.capture.origins import is_library_file
from autodiff.capture.tensors.tracer import current_tracer
from autodiff.capture.version import Version, unrolling_complaints
from autodiff.ir import torch_private
from autodiff.ir.errors import Location
from autodiff.regions import callees
from autodiff.regions.activation import Activation
from autodiff.regions.outline import Statement, outline_of
from autodiff.regions.plan import Plan
from autodiff.regions.region import Region

_GRADIENT_WATCHERS = {"register_hook", "retain_grad", "grad_fn"}


class Driver:
    def __init__(self, diagnostics: Diagnostics, budget: int | None) -> None:
        self.diagnostics, self.budget = diagnostics, budget
        self._plans: dict[tuple[str, CodeType], Plan | None] = {}
        self._known: dict[int, tuple[CodeType, Plan | None]] = {}  # The same, by identity.
        self.autograd_functions: dict[str, Any] = {}
        self.compilations = self.tensor_work = 0
        self.recompile_reasons: list[str] = []
        self.versions: dict[Region, Version] = {}  # Those that ran in the latest call.
        self.python_loops: dict[Location, str] = {}  # With the reason.
        self.has_run = False
        self.bugs: list[BaseException] = []  # Of capture, unless the call raises too.
        self._blames: list[tuple[Plan | None, Blame]] = []
        self._reasons: dict[tuple[Plan, int], Blame] = {}  # Of each stop.
        self._complaints: dict[Location, str] = {}
        self.has_refused_autograd = False
        # These undo what an exception in capture led to, if it turns out to be the user's error.
        self._provisional: list[Callable[[], None]] = []

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], blame: Blame) -> Any:
        """Warnings come last, so that under `strict` no handler of the user's sees the error."""
        self.has_run = True
        if blame.is_ambient or _must_stay_whole():
            if not blame.is_told:
                self.diagnostics.runs_eagerly(blame.location, blame.text, blame.cause)
            return function(*args, **kwargs)
        self.versions, self.python_loops = {}, {}
        try:
            result = self.follow(function, None)(*args, **kwargs)
        except Exception as error:
            note_if_vmap_refused(error, str(blame))
            self.bugs.clear()
            while self._provisional:
                self._provisional.pop()()
            raise
        self._provisional.clear()
        raise_first(self.bugs)
        for location, message in list(self._complaints.items()):
            self.diagnostics.report(location, message)
        if not (self.compilations or self._complaints):
            self.diagnostics.runs_eagerly(blame.location, blame.text, blame.cause)
        return result

    def call_later(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For code that torch calls, such as a `backward`."""
        if current_tracer() is not None or _must_stay_whole():
            return function(*args, **kwargs)
        return self.follow(function, None)(*args, **kwargs)

    # Following calls.

    def follow(self, callee: Any, caller: Activation | None) -> Any:
        """What to call, just once, in place of `callee`."""
        if type(callee) is FunctionType:
            return self._driven(caller, callee)
        return callees.resolve(self, callee, functools.partial(self._driven, caller))

    def _driven(self, caller: Activation | None, function: FunctionType) -> Any:
        known = self._known.get(id(function.__code__))
        plan = self._plan_of(function.__code__, function) if known is None else known[1]
        if plan is None or (plan.backoff.skips() and not (caller and caller.performed)):
            return function
        return plan.driven(function, Activation(self, plan, function.__globals__, caller))

    def _plan_of(self, code: CodeType, function: FunctionType) -> Plan | None:
        if id(code) not in self._known:
            if (key := (code.co_filename, code)) not in self._plans:
                outline = outline_of(code) if callees.is_followed(function) else None
                has_regions = callees.has_regions(function)
                choices = self.diagnostics.choices
                self._plans[key] = None if outline is None else Plan(outline, has_regions, choices)
            self._known[id(code)] = code, self._plans[key]
        return self._known[id(code)][1]

    def statements_at(self, calls: Sequence[Progress]) -> list[tuple[Plan, Statement]]:
        """The statement that each call had reached, as far as they can be followed."""
        plans = ((self._plan_of(call.code, call.function), call) for call in calls)
        found = ((plan, plan.outline.at(call.line, call.column)) for plan, call in plans if plan)
        return [(plan, statement) for plan, statement in found if statement is not None]

    def follows(self, calls: Sequence[Progress]) -> bool:
        """Whether Python would make none of these calls unseen, as it does that of a property."""

        def follow(function: FunctionType) -> Any:
            return function if self._plan_of(function.__code__, function) is None else follow

        return all(
            callees.resolve(self, outer.callee, follow) is not outer.callee
            and self._plan_of(inner.code, inner.function) is not None
            for outer, inner in itertools.pairwise(calls)
        )

    def scopes_at(self, calls: Sequence[Progress]) -> dict[Any, dict[str, Any]]:
        return {self._plan_of(c.code, c.function): c.function.__globals__ for c in calls}

    # Dividing.

    def begin(self, blame: Blame) -> None:
        """The whole function could not be captured."""
        path = self._path_of(blame, [])
        self._blames.append((None, blame.kept()))
        self._stop_along(path, blame)

    def _path_of(self, blame: Blame, plans: list[Plan]) -> list[tuple[Plan, Statement]]:
        path = self.statements_at(blame.calls)
        if blame.cause is not None:
            self._provisional += [plan.restorer() for plan in {*plans, *(p for p, _ in path)}]
            told: dict[str, Any] = {"_blames": list(self._blames), "_reasons": dict(self._reasons)}
            told["has_refused_autograd"] = self.has_refused_autograd
            self._provisional.append(lambda: vars(self).update(told))
        self.has_refused_autograd |= blame.concerns_autograd
        return path

    def divide(self, region: Region, blame: Blame) -> None:
        """Afterwards the region is gone: it is smaller, or its statement is a stop."""
        plan, statements = region.plan, region.statements
        path = self._path_of(blame, [plan])
        culprit = path[0][1] if path and path[0][0] is plan else None
        outer = next((s for s in culprit.outwards() if s in statements), None) if culprit else None
        if blame.argument in plan.outline.variables:
            users = (s for s in statements if blame.argument in plan.outline.mentioned([s.node]))
            outer = next(users, None)
        if outer is None and len(statements) > 1:
            return plan.cut_before(_middle(statements))
        outer = outer or statements[0]
        if outer is not statements[0] and not blame.needs_python:
            return plan.cut_before(outer)  # With real values to start from, it may yet compile.
        if not blame.calls:
            location = plan.outline.location(outer)
            blame = evolve(blame, chain=(location,))
        self._blames.append((plan, blame.kept()))
        self._stop(plan, [outer], blame)
        return self._stop_along(path, blame)

    def _stop_along(self, path: Sequence[tuple[Plan, Statement]], blame: Blame) -> None:
        """This spares a capture for each call on the way. A loop is given up only if it must be."""
        for plan, innermost in path:
            for statement in reversed(list(innermost.outwards())):
                if statement.is_loop and not blame.needs_python:
                    if statement.number not in plan.stops:
                        plan.cut_before(statement)
                    return
                self._stop(plan, [statement], blame)

    def _stop(self, plan: Plan, statements: Sequence[Statement], blame: Blame) -> None:
        for statement in statements:
            self._reasons.setdefault((plan, statement.number), blame.kept())
        plan.stop_at(statements)
        if blame.is_unrollable:
            plan.never_ahead.update(statement.number for statement in statements)

    def watches_gradients(self, plan: Plan) -> bool:
        """Whether Python may ask for the gradient of a tensor that passes between regions."""
        names = set(plan.outline.code.co_names)
        asks = not names.isdisjoint(_GRADIENT_WATCHERS) or {"autograd", "grad"} <= names
        return self.has_refused_autograd or asks

    # What there is to tell.

    def note_run(self, region: Region, version: Version) -> None:
        self.versions[region] = version
        self.tensor_work += 1

    def forget_run(self, region: Region) -> None:
        del self.versions[region]

    def note_postponed(self, path: Sequence[tuple[Plan, Statement]], blame: Blame) -> None:
        """Python must be able to catch up with the statement, at whatever depth."""
        self._blames.append((path[0][0], blame.kept()))
        self._stop_along(path, evolve(blame, needs_python=True))

    def note_compilation(self, version: Version, args: Any, change: str) -> None:
        self.compilations += 1
        self.recompile_reasons += [change] if change else []
        self._complaints.update(unrolling_complaints(version.loops))
        version.examples = [
            torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, torch.Tensor) else x
            for x in version.inputs_for(args, {})
        ]

    def note_python_loop(self, plan: Plan, loop: Statement, steps: int) -> None:
        location = plan.outline.location(loop)
        blame = self._reasons.get((plan, loop.number))
        ahead = plan.aheads.get(loop.number)
        is_over_data = loop.number in plan.never_ahead or (ahead is not None and ahead.was_tried)
        if blame is None or (steps <= LONG_LOOP and not is_over_data):  # It may be over layers.
            return
        self.python_loops[location] = blame.reason
        if steps > LONG_LOOP:
            self._complaints.setdefault(location, f"this loop is left to Python: {blame.text}")

    @property
    def python_lines(self) -> list[Blame]:
        """A library's own business, such as drawing a progress bar, is told by the call to it."""
        found: dict[Any, Blame] = {}
        for plan, blame in self._blames:
            if (
                not plan
                or plan.backoff.has_paid
                or not is_library_file(plan.outline.code.co_filename)
            ):
                key = (plan, blame.argument) if blame.argument else blame.location
                found.setdefault(key, blame)
        return list(found.values())


def _must_stay_whole() -> bool:
    """A checkpoint runs the call twice, and both runs must save the same tensors."""
    return torch_private.has_saved_tensor_hooks() or torch_private.are_transforms_active()


def _middle(statements: Sequence[Statement]) -> Statement:
    return statements[len(statements) // 2]
