"""Rewrites a function so that its loop bodies and branch arms can be run at will.

Each becomes a nested function, a *part*, that shares the variables of the original and returns
how it ended: None if it fell through, else a `Jump`.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

from autodiff.capture.rewriting.exits import move_exits
from autodiff.capture.rewriting.expressions import FRAME, ExpressionRewriter, shape_of
from autodiff.capture.rewriting.liveness import Site, mangle
from autodiff.capture.rewriting.source import compile_definition, definition_of, nested_identities
from autodiff.capture.rewriting.syntax import (
    ENDINGS,
    Push,
    may_jump,
    only_arm_that_goes_on,
    own_statements,
    push_items,
)

_OUTLINED = (ast.If, ast.For, ast.While)


class Rewritten(NamedTuple):
    code: CodeType
    sites: list[Site]
    defines: frozenset[int]  # The identities of the code nested in it.


def rewrite(code: CodeType, pushes: bool = False) -> Rewritten | None:
    """`code` with hooks, or None if its source cannot be had.

    With `pushes`, a generator becomes a function that hands each item to a hook, so that its loops
    can be rolled. That gives None unless it has a loop, and only ever yields in a plain statement.
    """
    tree = definition_of(code)
    if tree is None:
        return None
    flags = move_exits(tree)
    if pushes and not push_items(tree):
        return None
    rewriter = StatementRewriter(code, bool(code.co_flags & inspect.CO_GENERATOR) and not pushes)
    rewriter.local_names |= flags
    rewriter.locate(tree)
    if isinstance(tree, ast.Lambda):
        tree.body = rewriter.visit(tree.body)
    else:
        tree.body = rewriter.function_body(tree.body)
    compiled = compile_definition(tree, code, [FRAME])
    return Rewritten(compiled, rewriter.sites, nested_identities(compiled))


class StatementRewriter(ExpressionRewriter):
    """With `outlines`, loops and branches become parts. Otherwise they stay in place."""

    def __init__(self, code: CodeType, yields: bool) -> None:
        names = {*code.co_varnames, *code.co_cellvars}
        super().__init__(code, {name for name in names if not name.startswith("@")})
        self.yields, self.outlines = yields, False
        self.parts = 0

    def function_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        statements = list(own_statements(body))
        # A `yield` cannot move into another function, and a part cannot cancel an exception.
        self.outlines = (
            not self.yields
            and any(isinstance(node, (*_OUTLINED, ast.Match)) for node in statements)
            and not any(may_jump(getattr(node, "finalbody", [])) for node in statements)
        )
        self.local_names -= self._comprehension_only(body)
        if not self.outlines:
            return self._nonempty(body)
        whole, name = self.part(body)
        # An annotation makes a name local without giving it a value.
        declarations = [
            self.make(ast.AnnAssign, self.name(n, ast.Store), self.make(ast.Constant, 0), None, 1)
            for n in sorted(self.local_names)
        ]
        return [*declarations, whole, self.make(ast.Return, self.hook("result", self._run(name)))]

    def _comprehension_only(self, body: list[ast.stmt]) -> set[str]:
        """From Python 3.12 a comprehension's variables are listed among its function's."""
        inner: set[ast.AST] = set()
        nodes = [node for statement in body for node in ast.walk(statement)]
        for node in nodes:
            if isinstance(node, ast.comprehension):
                inner.update(ast.walk(node.target))
        if not inner:
            return set()
        names = {node.id for node in inner if isinstance(node, ast.Name)}
        for node in nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in inner:
                names.discard(node.id)
            names -= {getattr(node, "name", None), getattr(node, "asname", None)}
        return names - set(inspect.getargs(self.code).args) - set(self.code.co_cellvars)

    # Blocks.

    def part(self, body: Sequence[ast.stmt], *parameters: str, first: Any = None) -> Any:
        """The definition of a part, and an expression that names it."""
        return self.define([*(first or ()), *self.block(body)], *parameters)

    def define(self, statements: list[ast.stmt], *parameters: str) -> Any:
        self.parts += 1
        name = f"@part{self.parts}"
        shared = [self.make(ast.Nonlocal, sorted(self.local_names))] if self.local_names else []
        body = [*shared, *statements, self.make(ast.Pass)]
        definition = self.make(ast.FunctionDef, name, self.parameters(*parameters), body, [], None)
        definition.type_params = []
        return definition, self.name(name)

    def _run(self, part: ast.expr) -> Any:
        return self.make(ast.Call, part, [], [])

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        outer, done = self.at, []
        for at, node in enumerate(statements):
            self.locate(node)
            if not (self.outlines and may_jump([node])):
                done += self._statement(node, node, jumps=False)
                continue
            rest = list(statements[at + 1 :])
            if rest and (arm := only_arm_that_goes_on(node)) is not None:
                arm.extend(rest)  # It only runs after that arm.
                done += self._statement(node, rest[-1], jumps=True)
            elif rest and not isinstance(node, ENDINGS):
                site = self.site(node, rest[-1])
                head, head_name = self.define(self._statement(node, node, jumps=True))
                tail, tail_name = self.part(rest)
                ending = self.hook("then", site, self._run(head_name), tail_name)
                done += [head, tail, self.make(ast.Return, ending)]
            else:
                done += self._statement(node, node, jumps=True)
            break
        self.at = outer
        return done

    def _statement(self, node: ast.stmt, end: ast.stmt, jumps: bool) -> list[ast.stmt]:
        if isinstance(node, ast.Match):
            return self._match(node, end, jumps)
        if self.outlines and isinstance(node, _OUTLINED):
            *definitions, call = self._outline(node, self.site(node, end))
            return [*definitions, self.make(ast.Return if jumps else ast.Expr, call)]
        result = self.visit(node)
        return result if isinstance(result, list) else [result]

    def _outline(self, node: ast.If | ast.For | ast.While, site: int) -> list[Any]:
        if isinstance(node, ast.For):
            bind = self.visit(
                self.make(ast.Assign, [node.target], _AlreadyRewritten(self.name("@item")))
            )
            hook, head = "for_loop", self.visit(node.iter)
            body, body_name = self.part(node.body, "@item", first=[bind])
            definitions = [body]
        elif isinstance(node, ast.While):
            test, head = self.define([self.make(ast.Return, self.condition(node.test))])
            body, body_name = self.part(node.body)
            hook, definitions = "while_loop", [test, body]
        else:
            hook, head = "branch", self.condition(node.test)
            body, body_name = self.part(node.body)
            definitions = [body]
        else_name = None
        if node.orelse:
            orelse, else_name = self.part(node.orelse)
            definitions.append(orelse)
        return [*definitions, self.hook(hook, site, head, body_name, else_name)]

    def _nonempty(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        return self.block(statements) or [self.make(ast.Pass)]

    # Control flow that stays in place, where nothing is outlined.

    def visit_If(self, node: ast.If | ast.While) -> Any:
        node.test = self.condition(node.test)
        node.body, node.orelse = self._nonempty(node.body), self.block(node.orelse)
        return node

    visit_While = visit_If

    def visit_For(self, node: ast.For) -> Any:
        node.iter = self.hook("each", self.visit(node.iter), shape_of(node.target))
        node.target = self.visit(node.target)
        node.body, node.orelse = self._nonempty(node.body), self.block(node.orelse)
        return node

    # Jumps.

    def visit_Return(self, node: ast.Return) -> Any:
        value = self.visit(node.value) if node.value else self.make(ast.Constant, None)
        node.value = self.hook("returning", value) if self.outlines else value
        return node

    def visit_Break(self, node: ast.Break) -> Any:
        return self.make(ast.Return, self.hook("breaking")) if self.outlines else node

    def visit_Continue(self, node: ast.Continue) -> Any:
        return self.make(ast.Return, self.hook("continuing")) if self.outlines else node

    def visit_Raise(self, node: ast.Raise) -> Any:
        return [self.make(ast.Expr, self.hook("raising")), self.generic_visit(node)]

    def visit_Assert(self, node: ast.Assert) -> Any:
        failed = self.hook("fails", self.condition(node.test))
        node.test, node.msg = self.make(ast.Constant, False), node.msg and self.visit(node.msg)
        debug = self.make(ast.BoolOp, ast.And(), [self.name("__debug__"), failed])
        return self.make(ast.If, debug, [node], [])

    # Compound statements.

    def visit_With(self, node: ast.With) -> Any:
        for item in node.items:
            item.context_expr = self.hook("context", self.visit(item.context_expr))
            item.optional_vars = item.optional_vars and self.visit(item.optional_vars)
        node.body = self._nonempty(node.body)
        return node

    def visit_Try(self, node: ast.Try | ast.TryStar) -> Any:
        before: list[ast.stmt] = []
        if self.outlines and node.orelse and may_jump(node.body):
            site = self.site(node, node)
            (body, body_name), (orelse, else_name) = self.part(node.body), self.part(node.orelse)
            before = [body, orelse]
            target = self.name("@ending", ast.Store)
            node.body = [self.make(ast.Assign, [target], self._run(body_name))]
            ending = self.hook("then", site, self.name("@ending"), else_name)
            node.orelse = [self.make(ast.Return, ending)]
        else:
            node.body, node.orelse = self._nonempty(node.body), self.block(node.orelse)
        for handler in node.handlers:
            caught = (
                self.visit(handler.type) if handler.type else self.hook("load", "BaseException")
            )
            handler.type, handler.body = self.hook("catching", caught), self._nonempty(handler.body)
        node.finalbody = self._nonempty(node.finalbody) if node.finalbody else []
        return [*before, node]

    visit_TryStar = visit_Try

    def _match(self, node: ast.Match, end: ast.stmt, jumps: bool) -> list[ast.stmt]:
        """As a chain of `if`s, each of which takes the statement's position, and so its exits."""
        subject, chain = f"@subject{node.lineno}", list[Any]()
        for case in reversed(node.cases):
            chain = [self.make(ast.If, self._case_test(subject, case), case.body, chain)]
        store = self.make(ast.Assign, [self.name(subject, ast.Store)], self.visit(node.subject))
        return [store, *self._statement(chain[0], end, jumps)]

    def _case_test(self, subject: str, case: ast.match_case) -> ast.expr:
        given = self.name(subject), self._described(case.pattern)
        fields = (vars(part) for part in ast.walk(case.pattern))
        names = sorted({name for f in fields if (name := f.get("name") or f.get("rest"))})
        guards = [case.guard] if case.guard else []
        if not names:
            test = _AlreadyRewritten(self.hook("matches", *given))
            return self.make(ast.BoolOp, ast.And(), [test, *guards])
        found = self.make(
            ast.NamedExpr, self.name("@found", ast.Store), self.hook("bindings", *given)
        )
        values = (_AlreadyRewritten(self.hook("item", self.name("@found"), n)) for n in names)
        stores = [
            self.make(ast.NamedExpr, self.name(name, ast.Store), value)
            for name, value in zip(names, values, strict=True)
        ]
        bound = self.visit(self.make(ast.Tuple, stores, ast.Load()))  # It is always true.
        test = _AlreadyRewritten(self.make(ast.BoolOp, ast.And(), [found, bound]))
        return self.make(ast.BoolOp, ast.And(), [test, *guards])

    def _described(self, part: Any) -> ast.expr:
        """An expression for a pattern as `Match` takes it."""
        if isinstance(part, ast.expr):
            return self.thunk(self.visit(part))
        if isinstance(part, ast.pattern):
            part = [type(part).__name__, *(value for _, value in ast.iter_fields(part))]
        if isinstance(part, list):
            return self.make(ast.Tuple, list(map(self._described, part)), ast.Load())
        return self.make(ast.Constant, part)

    # Simple statements.

    def visit_Assign(self, node: ast.Assign) -> Any:
        value = self.visit(node.value)
        shapes = {shape for shape in map(shape_of, node.targets) if shape is not None}
        targets = [self.visit(target) for target in node.targets]
        if not shapes:
            return self.make(ast.Assign, targets, value)
        if len(targets) == 1:
            return self.make(ast.Assign, targets, self.hook("unpack", value, *shapes))
        return [
            self.make(ast.Assign, [self.name("@value", ast.Store)], value),
            *(
                self.make(ast.Assign, [t], self.hook("unpack", self.name("@value"), shape_of(t)))
                for t in targets
            ),
        ]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return self.make(ast.Pass) if self.outlines else node
        return self.make(ast.Assign, [self.visit(node.target)], self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        kind, target, value = (
            type(node.op).__name__,
            self.visit(node.target),
            self.visit(node.value),
        )
        if isinstance(target, ast.Name):
            updated = self.hook("in_place", kind, self.name(target.id), value)
            return self.make(ast.Assign, [target], updated)
        place = self.hook("place", target.value, target.slice)
        return self.make(ast.Expr, self.hook("update", place, kind, value))

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> Any:
        return self.make(ast.With, [ast.withitem(self.hook("importing"))], [node])

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        module, statements = "." * node.level + (node.module or ""), [self.visit_Import(node)]
        for alias in node.names:
            name = alias.asname or alias.name
            value = self.hook("imported", module, alias.name, self.name(name))
            statements.append(
                self.make(ast.Assign, [self.visit(self.name(name, ast.Store))], value)
            )
        return statements

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> Any:
        return self.make(ast.Pass)

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if mangle(node.name, self.owner) not in self.local_names:
            return self.make(ast.Expr, self.hook("refuse", "`def` binds a name of an outer scope"))
        self.rewrite_defaults(node.args)
        node.decorator_list = [self._decorator(item) for item in node.decorator_list]
        return node

    def _decorator(self, node: ast.expr) -> Any:
        self.locate(node)  # The first decorator's line is where the definition's code starts.
        return self.hook("callback", self.visit(node))

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        plain = all(isinstance(item, (ast.FunctionDef, ast.Pass, ast.Expr)) for item in node.body)
        if not plain or node.keywords or mangle(node.name, self.owner) not in self.local_names:
            return self.make(ast.Expr, self.hook("refuse", "it defines a class with attributes"))
        node.bases = [self.visit(base) for base in node.bases]
        marker = self.make(ast.Attribute, self.name(FRAME), "own_class", ast.Load())
        node.decorator_list = [*map(self._decorator, node.decorator_list), marker]
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> Any:
        return node

    def visit_Push(self, node: Push) -> Any:
        hook = "push_all" if isinstance(node.source, ast.YieldFrom) else "push"
        return self.hook(hook, node.source.value and self.visit(node.source.value))

    def visit__AlreadyRewritten(self, node: _AlreadyRewritten) -> Any:
        return node.expression


class _AlreadyRewritten(ast.expr):
    """An expression that is already rewritten."""

    def __init__(self, expression: ast.expr) -> None:
        self.expression = expression
