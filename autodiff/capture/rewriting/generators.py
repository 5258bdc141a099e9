"""Turns a generator into a function that pushes its items, so that its loops can be rolled."""

from __future__ import annotations

import ast

from autodiff.capture.rewriting.source import Definition
from autodiff.capture.rewriting.syntax import own_statements

_YIELDS = (ast.Yield, ast.YieldFrom)


class Push(ast.expr):
    """Stands for a `yield`. It is true if the consumer has left its loop."""

    def __init__(self, source: ast.Yield | ast.YieldFrom) -> None:
        self.source = source


def push_items(tree: Definition) -> bool:
    """Each `yield` becomes `if Push(...): return`. False if the generator does not suit."""
    if isinstance(tree, ast.Lambda):
        return False
    statements = list(own_statements(tree.body))
    plain = [n for n in statements if isinstance(n, ast.Expr) and isinstance(n.value, _YIELDS)]
    if len(plain) != sum(isinstance(node, _YIELDS) for node in ast.walk(tree)):
        return False
    kinds = {type(node) for node in statements}
    if kinds & {ast.Try, ast.TryStar, ast.With} or not kinds & {ast.For, ast.While}:
        return False
    for node in plain:
        leave = ast.copy_location(ast.Return(None), node)
        vars(node).update(test=Push(vars(node).pop("value")), body=[leave], orelse=[])
        node.__class__ = ast.If  # type: ignore[assignment]
    return True
