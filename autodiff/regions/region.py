"""A run of statements, and the code compiled for it so far."""

from __future__ import annotations

import ast
import enum
import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from attrs import Factory, define

from autodiff.backends.diagnostics import is_fault, text_of
from autodiff.capture import version as versions
from autodiff.capture.assumptions import Guesses, corrected
from autodiff.capture.blame import Blame
from autodiff.capture.compiling import Captured, capture_call
from autodiff.capture.control.branches import took_missing_arm
from autodiff.capture.control.loops import LONG_LOOP
from autodiff.capture.deferral import Variants
from autodiff.capture.entry import MISS, guarded
from autodiff.capture.guards import GuardCode, History
from autodiff.capture.origins import is_library_file
from autodiff.capture.rewriting.syntax import may_jump
from autodiff.capture.session import CaptureOptions
from autodiff.capture.version import Version
from autodiff.ir import ops, torch_private
from autodiff.ir.errors import CompileError, UndecidableError
from autodiff.ir.graph import Graph
from autodiff.ir.ops.gradients import ITEM_ROLES, KEPT_HISTORY, role_of
from autodiff.ir.ops.registry import CONSTANT
from autodiff.ir.types import TensorType
from autodiff.regions.excerpts import Excerpt
from autodiff.regions.forecast import FLOATS
from autodiff.regions.outline import LOOPS, Statement, has_loop, own_nodes

if TYPE_CHECKING:
    from autodiff.regions.activation import Activation
    from autodiff.regions.plan import Plan

_MOST_VERSIONS = 8
_FEWEST_OPS = 8  # Eager runs fewer in the time that it takes to enter and leave compiled code.
_PATIENCE = 4
_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.AugAssign)


class Declined(enum.Enum):
    """Why Python is to run the statements this time."""

    SLIGHT = "they do too little work on tensors"
    UNKNOWN = "no version fits, though one might for what they call"
    STOPPED = "the compiled code stopped, before it wrote anything"


class Backoff:
    """Code in which nothing compiled runs is tried ever more rarely, since trying takes time."""

    def __init__(self) -> None:
        self.idle = 0  # Runs since compiled code last had a part in one.
        self.has_paid = False

    def reset(self) -> None:
        self.idle, self.has_paid = 0, True

    def skips(self) -> bool:
        idle = self.idle = self.idle + 1
        return idle > _PATIENCE and idle & (idle - 1) != 0


@define
class _Variant:
    """The versions for one set of unbound variables."""

    by_guesses: dict[Guesses, list[Version]] = Factory(dict)
    calls: int = 0
    misses: int = 0
    changes: list[str] = Factory(list)  # What led to each version but the first.

    @property
    def is_restless(self) -> bool:
        """Whether one guard keeps failing, as that on a growing list's length does."""
        return len(set(self.changes[-2:])) == 1 < len(self.changes) and 2 * self.misses > self.calls


class Region:
    def __init__(self, plan: Plan, statements: Sequence[Statement]) -> None:
        self.plan, self.statements, self.end = plan, statements, statements[-1].end
        self.location = plan.outline.location(statements[0])
        self.backoff, self.history = Backoff(), History(plan.choices)
        self._variants: dict[int, _Variant] = {}
        self._captures = self._stoppages = 0
        self.takes_every_arm = False
        self._is_compiled = self._rolls = self.works_on_tensors = self.draws = False

    @functools.cached_property
    def excerpt(self) -> Excerpt:
        outline, nodes = self.plan.outline, [statement.node for statement in self.statements]
        first, exits = self.statements[0], outline.live_after(self.statements[-1])
        live = exits.normal.union(*exits) if may_jump(nodes) else exits.normal
        return Excerpt(
            outline, nodes, outline.live_before(first), live, outline.live_at_return(first)
        )

    @functools.cached_property
    def has_loop(self) -> bool:
        return has_loop(statement.node for statement in self.statements)

    @functools.cached_property
    def _most_ops(self) -> float:
        nodes = list(own_nodes(statement.node for statement in self.statements))
        if self.has_loop or any(isinstance(node, ast.Call) for node in nodes):
            return float("inf")
        return sum(isinstance(node, _OPERATORS) for node in nodes)

    def _fewest_ops(self, activation: Activation) -> int:
        """Outside loops, the user's own lines are compiled however little they do."""
        is_minor = activation.is_repeated or is_library_file(self.location.file)
        return _FEWEST_OPS if is_minor else 1

    def run(self, activation: Activation) -> Any:
        """What the excerpt returns, or a `Declined`, or the `Blame` if it cannot be compiled."""
        if not self._is_compiled and self._most_ops < self._fewest_ops(activation):
            return Declined.SLIGHT
        unbound, args = self.excerpt.arguments(activation.cells, activation.scope)
        return self.call(activation, unbound, args, ())

    def call(self, activation: Activation, unbound: int, args: Any, guesses: Guesses) -> Any:
        variant = self._variants.get(unbound) or self._variants.setdefault(unbound, _Variant())
        variant.calls += 1
        for version in variant.by_guesses.get(guesses, ()):
            if (result := version.entry(args, {})) is not MISS:
                break
        else:
            found = self._after_miss(activation, variant, args, guesses)
            if not isinstance(found, Version):
                return found
            version = found
            if (result := version.entry(args, {})) is MISS:
                return Declined.STOPPED
        if isinstance(result, _Stoppage):
            if (better := corrected(guesses, result.guesses, result.error)) is not None:
                return self.call(activation, unbound, args, better)
            return self._after_stoppage(activation, unbound, args, result.error)
        if version.compiled is not None:
            self.backoff.reset()
            activation.note_run(self, version)
        return result

    def _after_stoppage(
        self, activation: Activation, unbound: int, args: Any, error: Exception
    ) -> Any:
        """Once, it may be the user's error, which Python is about to raise."""
        driver = activation.driver
        if isinstance(error, (CompileError, *torch_private.CHECKPOINT_ERRORS)):
            raise error
        if is_fault(error):
            return Blame(driver.diagnostics.fault("running its code", error, "Python runs it"))
        if took_missing_arm(error) and not self.takes_every_arm:
            self.takes_every_arm, self._variants = True, {}  # This capture will name the line.
            return self.call(activation, unbound, args, ())
        self._stoppages += 1
        if self._stoppages == 1:
            return Declined.STOPPED
        return Blame(f"its compiled code stopped: {text_of(error)}")

    # Compiling.

    def _after_miss(
        self, activation: Activation, variant: _Variant, args: Any, guesses: Guesses
    ) -> Version | Declined | Blame:
        known = variant.by_guesses.setdefault(guesses, [])
        variant.misses += 1
        if not self.has_loop and any(map(_is_long_list, args)):
            return Declined.UNKNOWN  # As `torch.stack(ys)` is given. Each item would be an input.
        is_urgent = self.has_loop or self._rolls or not known
        is_urgent = is_urgent or (self._is_compiled and not activation.is_repeated)
        if known and activation.is_repeated and variant.is_restless:
            is_urgent = False
        if not is_urgent and variant.misses <= 2 * 4 ** (len(known) - 1):
            return Declined.UNKNOWN  # The first steps of a loop often differ from the rest.
        change = versions.what_changed(known, args, {}) if self._is_compiled else ""
        if name := self._varying_numbers(args, change, variant.changes):
            return Blame(f"the numbers in `{name}` vary", argument=name)
        if self._captures >= _MOST_VERSIONS:
            if self._is_compiled and is_urgent:
                return Blame(f"it was compiled {_MOST_VERSIONS} times, and now {change}")
            return Declined.SLIGHT if self.has_loop else Declined.UNKNOWN
        self._captures += 1
        variant.changes += [change] if change else []
        with versions.capturing():
            variants = self.variants(activation)
            options = CaptureOptions(variants, self.takes_every_arm, is_region=True)
            captured = capture_call(operator.call, args, {}, self.history, guesses, options)
            version = self._compile(activation, captured)
        if isinstance(version, Version):
            if version.compiled is not None and version.inputs_for(args, {}) is MISS:
                return Blame(f"while it was compiled, {captured.guards.first_failure(args, {})[1]}")
            known.insert(0, version)
            if version.compiled is not None:
                activation.driver.note_compilation(version, args, change)
        return version

    def _varying_numbers(self, args: Any, change: str, earlier: Sequence[str]) -> str | None:
        """A list or an array that a loop which Python starts would take as one input."""
        for name, item in zip(args[0].__code__.co_varnames, args[1:], strict=False):
            if type(item) is np.ndarray and change == f"`{name}` changed" and change in earlier:
                return name
            if type(item) is list and len(item) > LONG_LOOP // 2:
                kinds = set(map(type, item))
                if kinds <= FLOATS and (kinds != {float} or change.startswith(f"`{name}")):
                    return name
        return None

    def variants(self, activation: Activation) -> Variants | None:
        return None

    def is_worthwhile(self, activation: Activation, captured: Captured, graph: Graph) -> bool:
        count = sum(
            node.op is not CONSTANT
            and node.op is not ops.foreign
            and any(isinstance(value.type, TensorType) for value in node.outputs)
            for node in graph.walk()
        )
        self.works_on_tensors |= count > 0
        rolls = any(node.op is ops.loop for node in graph.walk())
        self._rolls |= rolls
        return rolls or count >= self._fewest_ops(activation)

    def _is_better_followed(self, captured: Captured) -> bool:
        """A counter's first values get code of their own, which the loops it calls need not."""
        loops = (s.node for s in self.statements[0].outwards() if s is not self.statements[0])
        targets = [node.target for node in loops if isinstance(node, ast.For)]
        counters = self.plan.outline.written(targets).intersection(self.excerpt.inputs)
        lines = range(self.location.line, (self.statements[-1].node.end_lineno or 0) + 1)
        rolled = [loop.location for loop in captured.loops if loop.rolled]
        own = any(at.file == self.location.file and at.line in lines for at in rolled)
        has_statement_loop = any(
            isinstance(n, LOOPS) for s in self.statements for n in own_nodes([s.node])
        )
        return bool(counters and rolled) and not (own or has_statement_loop)

    def _compile(self, activation: Activation, captured: Captured) -> Version | Blame:
        driver, program = activation.driver, captured.program
        if program is None:
            blame = captured.blame
            driver.bugs += captured.bugs
            return _giving(captured.guards, Declined.STOPPED) if blame.is_ambient else blame
        if not self.is_worthwhile(activation, captured, program.graph):
            return _giving(captured.guards, Declined.SLIGHT)
        if program.graph.draws and not self._rolls:
            # Whether this is compiled varies with earlier calls, and a seed's numbers must not.
            return Blame("it draws random numbers, outside a rolled loop")
        if driver.has_refused_autograd and any(
            node.op is ops.custom_gradient and role_of(node) not in (KEPT_HISTORY, *ITEM_ROLES)
            for node in program.graph.walk()
        ):
            return Blame("its hook or `backward` may rest on what Python does next")
        if self._is_better_followed(captured):
            return _giving(GuardCode(), Declined.UNKNOWN)
        rerun = functools.partial(_Stoppage, captured.guesses)
        try:
            version = versions.compile_version(captured, driver.budget, driver.diagnostics, rerun)
        except (NotImplementedError, UndecidableError) as error:  # Limits, and not faults.
            return Blame(f"compiling its graph raised {type(error).__name__}: {text_of(error)}")
        except Exception as error:
            return Blame(driver.diagnostics.fault("compiling its graph", error, "Python runs it"))
        if driver.watches_gradients(self.plan) and version.hides_gradients:
            return Blame("the function looks at gradients that its compiled code would hide")
        self._is_compiled, self.draws = True, self.draws or bool(program.graph.draws)
        return version


class _Stoppage:
    """What an entry returns when its compiled code raises."""

    def __init__(self, guesses: Guesses, error: Exception, *call: Any) -> None:
        self.guesses, self.error = guesses, error.with_traceback(None)


def _is_long_list(item: Any) -> bool:
    return type(item) is list and len(item) > LONG_LOOP and isinstance(item[-1], torch.Tensor)


def _giving(guards: GuardCode, verdict: Declined) -> Version:
    return Version(guards, guarded(guards, ["return verdict"], verdict=verdict))
