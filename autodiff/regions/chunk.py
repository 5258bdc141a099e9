"""Some steps of a loop that Python started, as a region whose effects wait for Python's."""

from __future__ import annotations

import ast
import functools
from collections.abc import Hashable, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

from autodiff.capture.compiling import Captured
from autodiff.capture.deferral import Variants
from autodiff.capture.guards import History
from autodiff.capture.rewriting.syntax import may_jump
from autodiff.ir.graph import Graph
from autodiff.regions import excerpts, forecast
from autodiff.regions.excerpts import Excerpt, load
from autodiff.regions.forecast import Forecast
from autodiff.regions.outline import Statement, own_nodes
from autodiff.regions.postponed import Postponed, variant_of, with_markers
from autodiff.regions.region import Region

if TYPE_CHECKING:
    from autodiff.regions.activation import Activation
    from autodiff.regions.plan import Plan

COUNT, INDEX, HAS_LEFT = "<varying count>", "<index>", "<has left>"


class _ChunkHistory(History):
    """Where a chunk starts and how long it is are variables from the first."""

    def observe(self, key: Hashable, value: Hashable) -> Hashable | None:
        return key if "<varying" in str(key) else super().observe(key, value)


class Chunk(Region):
    """`items` is None for a `while` loop."""

    def __init__(
        self, plan: Plan, loop: Statement, items: Forecast | None, postponed: Sequence[Postponed]
    ) -> None:
        super().__init__(plan, [loop])
        self.history, self.postponed = _ChunkHistory(plan.choices), postponed
        self.may_leave = items is None or may_jump(loop.node.body, (ast.Break, ast.Return))  # type: ignore[attr-defined]
        self._body = self._steps(loop, items)

    def _marked(self, plan: Plan) -> list[tuple[int, Postponed]]:
        return [(at, one) for at, one in enumerate(self.postponed) if one.plan is plan]

    def _steps(self, loop: Statement, items: Forecast | None) -> list[ast.stmt]:
        node: Any = with_markers([loop], self._marked(self.plan))[0]
        first: ast.stmt
        if items is None:
            first = ast.If(node.test, [ast.Pass()], [ast.Break()])
        else:
            first = ast.Assign([node.target], forecast.item_expression(items, INDEX))
        step = ast.Expr(excerpts.call("@step", load(INDEX), ast.Constant(bool(self.postponed))))
        indices = excerpts.call("@range", load(COUNT))
        steps = ast.For(ast.Name(INDEX, ast.Store()), indices, [step, first, *node.body], [])
        body: list[ast.stmt] = [ast.copy_location(steps, node)]
        if self.may_leave:
            steps.orelse = [_assignment(HAS_LEFT, False)]
            body.insert(0, _assignment(HAS_LEFT, True))
        excerpts.place(ast.Module(body, []), node.lineno)
        return body

    @functools.cached_property
    def excerpt(self) -> Excerpt:
        outline, (loop,) = self.plan.outline, self.statements
        live = outline.live_between_steps(loop)
        reports = frozenset([INDEX, HAS_LEFT] if self.may_leave else [])
        given = {name for name in excerpts.names_in(self._body) if name.startswith("<")}
        target = outline.written([loop.node.target] if isinstance(loop.node, ast.For) else [])
        before = live - target | given - {INDEX, HAS_LEFT}
        return Excerpt(
            outline, self._body, before, live | reports, outline.live_at_return(loop) | reports
        )

    @functools.cached_property
    def only_postponed(self) -> frozenset[str]:
        """The variables that compiled code merely hands on."""
        nodes = list(own_nodes(self._body))
        markers = (n for n in nodes if getattr(getattr(n, "func", None), "id", "") == "@defer")
        handed = {id(arg) for marker in markers for arg in marker.args}  # type: ignore[attr-defined]
        parts = (part for node in self._body for part in ast.walk(node))
        used = [part for part in parts if isinstance(part, ast.Name) and id(part) not in handed]
        return frozenset(self.excerpt.inputs) - self.plan.outline.mentioned(used) - _invented(used)

    @functools.cached_property
    def _marked_codes(self) -> dict[CodeType, CodeType]:
        others = {one.plan for one in self.postponed} - {self.plan}
        return {plan.outline.code: variant_of(plan.outline, self._marked(plan)) for plan in others}

    def variants(self, activation: Activation) -> Variants | None:
        return Variants(self._marked_codes, activation.driver.follows)

    def _varying_numbers(self, args: Any, change: str, earlier: Sequence[str]) -> None:
        return None

    def is_worthwhile(self, activation: Activation, captured: Captured, graph: Graph) -> bool:
        self._rolls = any(x.rolled and x.location == self.location for x in captured.loops)
        return self._rolls


def _invented(names: Sequence[ast.Name]) -> set[str]:
    return {name.id for name in names if name.id.startswith("<")}


def _assignment(name: str, value: bool) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], ast.Constant(value))
