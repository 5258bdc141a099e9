"""Rewrites expressions so that each read, write and call goes through a hook.

The hooks are the methods of `Frame`, which rewritten code finds in the free variable `@`.
"""

import ast
from collections.abc import Callable
from types import CodeType
from typing import Any

from autodiff.capture.rewriting.liveness import Site, mangle
from autodiff.capture.rewriting.source import class_name_of

FRAME = "@"

# A target's structure: None for a single name, "*" for a starred one, else a tuple of shapes.
Shape = tuple[Any, ...] | str | None

_NEEDS_OWN_FRAME = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr)
_FRAME_READERS = {"locals", "vars", "globals", "dir"}
_ADAPTERS = {"iter", "zip", "enumerate", "map", "filter", "chain", "islice"}


class ExpressionRewriter(ast.NodeTransformer):
    """Nested functions, lambdas and classes are left alone: they are rewritten when called."""

    def __init__(self, code: CodeType, local_names: set[str]) -> None:
        self.code, self.local_names = code, local_names
        self.owner = class_name_of(code)
        self.sites: list[Site] = []
        self.at: dict[str, int] = {}

    # Building blocks. Each new node takes the position of the node being rewritten.

    def locate(self, node: Any) -> None:
        line, column = node.lineno, node.col_offset
        self.at = dict(lineno=line, col_offset=column, end_lineno=line, end_col_offset=column)

    def make(self, kind: Any, *fields: Any, **named: Any) -> Any:
        return kind(*fields, **named, **self.at)

    def name(self, name: str, context: type[ast.expr_context] = ast.Load) -> Any:
        return self.make(ast.Name, name, context())

    def hook(self, name: str, *args: Any) -> Any:
        method = self.make(ast.Attribute, self.name(FRAME), name, ast.Load())
        items = [arg if isinstance(arg, ast.AST) else self.make(ast.Constant, arg) for arg in args]
        return self.make(ast.Call, method, items, [])

    def parameters(self, *names: str) -> ast.arguments:
        return ast.arguments([], [self.make(ast.arg, n) for n in names], None, [], [], None, [])

    def thunk(self, body: ast.expr, *names: str) -> Any:
        return self.make(ast.Lambda, self.parameters(*names), body)

    def site(self, node: ast.AST, end: ast.stmt | None = None) -> int:
        self.sites.append(Site(self.code, node, end))
        return len(self.sites) - 1

    def slot(self, hook: str, *args: Any, context: ast.expr_context) -> Any:
        """An assignment target whose store or deletion runs a hook."""
        *holder, key = args
        key = key if isinstance(key, ast.AST) else self.make(ast.Constant, key)
        return self.make(ast.Subscript, self.hook(hook, *holder), key, context)

    def visit(self, node: Any) -> Any:
        outer = self.at
        if hasattr(node, "lineno"):
            self.locate(node)
        result = super().visit(node)
        self.at = outer
        return result

    # Places.

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        name = mangle(node.id, self.owner)
        if name in self.local_names:
            return node
        if isinstance(node.ctx, ast.Load):
            return self.hook("load", name)
        return self.slot("variables", name, context=node.ctx)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.visit(node.value), mangle(node.attr, self.owner)
        if isinstance(node.ctx, ast.Load):
            return self.hook("attribute", owner, name)
        return self.slot("attributes", owner, name, context=node.ctx)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.visit(node.value), self.visit(node.slice)
        if isinstance(node.ctx, ast.Load):
            return self.hook("item", owner, key)
        return self.slot("items", owner, key, context=node.ctx)

    def visit_Slice(self, node: ast.Slice) -> Any:
        parts = (part and self.visit(part) for part in (node.lower, node.upper, node.step))
        return self.hook("slice", *parts)

    # Calls and operators.

    def visit_Call(self, node: ast.Call) -> Any:
        callee = getattr(node.func, "id", None)
        if not node.args:
            if callee == "super" and "__class__" in self.code.co_freevars:
                this = self.name(self.code.co_varnames[0])
                return self.hook(
                    "call", self.visit(node.func), self.hook("load", "__class__"), this
                )
            if callee in _FRAME_READERS:
                return self.hook("refuse", f"`{callee}()` looks into the frame")
        if callee == "zip" and len(node.args) == 1 and isinstance(node.args[0], ast.Starred):
            rows = _as_list(node.args[0].value)
            call = self.hook("spread", self.visit(node.func), self.visit(rows))
        else:
            call = self.hook("call", self.visit(node.func), *map(self.visit, node.args))
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            keyword.value = value if keyword.arg else self.hook("mapping", value)
        call.keywords = node.keywords
        return call

    def visit_Starred(self, node: ast.Starred) -> Any:
        if isinstance(node.ctx, ast.Load):
            node.value = self.hook("each", self.visit(_as_list(node.value)))
        else:
            node.value = self.visit(node.value)
        return node

    def visit_List(self, node: ast.List | ast.Tuple) -> Any:
        for at, element in enumerate(node.elts):
            if isinstance(element, ast.Starred) and isinstance(node.ctx, ast.Load):
                element.value = self.hook("splice", self.visit(_as_list(element.value)))
            else:
                node.elts[at] = self.visit(element)
        return node

    visit_Tuple = visit_List

    def visit_Dict(self, node: ast.Dict) -> Any:
        for at, key in enumerate(node.keys):
            value = self.visit(node.values[at])
            node.values[at] = value if key else self.hook("mapping", value)
            if key is not None and not isinstance(key, ast.Constant):
                node.keys[at] = self.hook("key", self.visit(key))
        return node

    def visit_Set(self, node: ast.Set) -> Any:
        return self.hook("new_set", *map(self.visit, node.elts))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        kind = type(node.op).__name__
        return self.hook("binary", kind, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.operand, ast.Constant):
            return node
        return self.hook("unary", type(node.op).__name__, self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> Any:
        kinds = tuple(type(op).__name__ for op in node.ops)
        lazy = _may_defer(*node.comparators[1:])
        left, right, *rest = map(self.visit, (node.left, *node.comparators))
        if not rest:
            return self.hook("binary", kinds[0], left, right)
        if not lazy:
            return self.hook("refuse", "a chained comparison assigns or yields")
        return self.hook("chain", kinds, left, right, *map(self.thunk, rest))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return self.hook("format", self.visit(node.value), node.conversion, spec)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        return self.hook("join", *map(self.visit, node.values))

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        self.rewrite_defaults(node.args)
        return node

    def rewrite_defaults(self, arguments: ast.arguments) -> None:
        arguments.defaults = [self.visit(default) for default in arguments.defaults]
        arguments.kw_defaults = [item and self.visit(item) for item in arguments.kw_defaults]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        if mangle(node.target.id, self.owner) not in self.local_names:
            return self.hook("refuse", "`:=` assigns to a variable of an outer scope")
        node.value = self.visit(node.value)
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom) -> Any:
        node.value = self.hook("each", self.visit(node.value))
        return node

    # Conditions.

    def condition(self, node: ast.expr) -> Any:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, self.condition)
        return self.hook("truth", self.visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node, self.visit)

    def _short_circuit(self, node: ast.BoolOp, rewrite: Any) -> Any:
        if not _may_defer(*node.values[1:]):
            boxes = [self.hook("box", rewrite(value)) for value in node.values]
            return self.hook("unbox", self.make(ast.BoolOp, node.op, boxes))
        first, *rest = map(rewrite, node.values)
        is_and = isinstance(node.op, ast.And)
        return self.hook("short_circuit", is_and, first, *map(self.thunk, rest))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        lazy = _may_defer(node.body, node.orelse)
        test, arms = self.condition(node.test), [self.visit(node.body), self.visit(node.orelse)]
        if not lazy:
            return self.make(ast.IfExp, test, *arms)
        return self.hook("choose", test, *map(self.thunk, arms))

    # Comprehensions.

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        """A list comprehension becomes loops that append, so that it can be rolled."""
        if not _is_simple(node):
            return self._native_comprehension(node)
        return self.hook("collect", self.thunk(self._clauses(node, node.generators), "@list"))

    def _clauses(self, node: ast.ListComp, clauses: list[ast.comprehension]) -> Any:
        if not clauses:
            return self.hook("emit", self.name("@list"), self.visit(node.elt))
        clause = clauses[0]

        def body() -> Any:
            inner = self._clauses(node, clauses[1:])
            for test in reversed(clause.ifs):
                arms = self.thunk(inner), self.thunk(self.make(ast.Constant, None))
                inner = self.hook("choose", self.condition(test), *arms)
            return inner

        iterable, step = self.visit(clause.iter), self._function_of(clause.target, body)
        return self.hook("over", self.site(node), iterable, shape_of(clause.target), step)

    def _function_of(self, target: ast.expr, body: Callable[[], ast.expr]) -> Any:
        """A lambda with a parameter for each name in `target`."""
        outer, names = self.local_names, target_names(target)
        self.local_names = outer | {mangle(name, self.owner) for name in names}
        result = body()
        self.local_names = outer
        # A name that is repeated, as `_` often is, keeps its last value.
        names = [n if n not in names[at + 1 :] else f"@{at}" for at, n in enumerate(names)]
        return self.thunk(result, *names)

    def _native_comprehension(self, node: Any) -> Any:
        outer = self.local_names
        for clause in node.generators:
            clause.iter = self.hook("each", self.visit(clause.iter), shape_of(clause.target))
            names = {mangle(name, self.owner) for name in target_names(clause.target)}
            self.local_names = self.local_names | names
            clause.target = self.visit(clause.target)
            clause.ifs = [self.condition(test) for test in clause.ifs]
        if isinstance(node, ast.DictComp):
            node.key, node.value = self.hook("key", self.visit(node.key)), self.visit(node.value)
        else:
            element = self.visit(node.elt)
            node.elt = self.hook("key", element) if isinstance(node, ast.SetComp) else element
        self.local_names = outer
        return node

    visit_SetComp = visit_DictComp = _native_comprehension

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        if not _is_simple(node):
            return self._native_comprehension(node)
        return self._lazy_clauses(node, *node.generators)

    def _lazy_clauses(
        self, node: ast.GeneratorExp, clause: ast.comprehension, *more: ast.comprehension
    ) -> Any:
        def element() -> Any:
            return self._lazy_clauses(node, *more) if more else self.visit(node.elt)

        def passes() -> Any:
            return self.condition(self.make(ast.BoolOp, ast.And(), clause.ifs))

        iterable, target = self.visit(clause.iter), clause.target
        test = self._function_of(target, passes) if clause.ifs else None
        function = self._function_of(target, element)
        return self.hook("generate", iterable, shape_of(target), test, function, not more)


def shape_of(target: ast.expr) -> Shape:
    if isinstance(target, (ast.Tuple, ast.List)):
        return tuple(map(shape_of, target.elts))
    return "*" if isinstance(target, ast.Starred) else None


def target_names(target: ast.expr) -> list[str]:
    if isinstance(target, (ast.Tuple, ast.List)):
        return [name for part in target.elts for name in target_names(part)]
    if isinstance(target, ast.Starred):
        return target_names(target.value)
    return [target.id] if isinstance(target, ast.Name) else []


def _is_simple(node: ast.ListComp | ast.GeneratorExp) -> bool:
    """Whether the comprehension means the same with fresh variables for each item."""
    targets = [part for clause in node.generators for part in ast.walk(clause.target)]
    if any(isinstance(part, (ast.Attribute, ast.Subscript)) for part in targets):
        return False
    if _holds_generator(node.elt):  # It reads them later.
        return False
    # The first iterable is evaluated outside the comprehension, so its lambdas see none of them.
    inside = set(ast.walk(node)).difference(ast.walk(node.generators[0].iter))
    return _may_defer(node) and not any(isinstance(part, ast.Lambda) for part in inside)


def _holds_generator(node: ast.AST) -> bool:
    """Whether the value may keep a generator expression that has yet to run."""
    if isinstance(node, ast.Call):
        keeps = getattr(node.func, "id", getattr(node.func, "attr", None)) in _ADAPTERS
    else:
        keeps = isinstance(node, (ast.Tuple, ast.List, ast.Dict, ast.IfExp))
    inner = ast.iter_child_nodes(node) if keeps else ()
    return isinstance(node, ast.GeneratorExp) or any(map(_holds_generator, inner))


def _as_list(node: ast.expr) -> ast.expr:
    """A generator expression that is consumed at once may as well be a list."""
    if isinstance(node, ast.GeneratorExp):
        return ast.copy_location(ast.ListComp(node.elt, node.generators), node)
    return node


def _may_defer(*nodes: ast.expr) -> bool:
    """Whether these expressions mean the same inside a lambda."""
    return not any(isinstance(part, _NEEDS_OWN_FRAME) for node in nodes for part in ast.walk(node))
