"""The pass lists."""

from __future__ import annotations

from collections.abc import Callable

from autodiff.ir.graph import Graph, Node
from autodiff.passes.cse import eliminate_common_subexpressions
from autodiff.passes.dce import eliminate_dead_code
from autodiff.passes.expand import expand_for_kernels, runs_as_kernel
from autodiff.passes.pipeline import Pipeline

CLEAN_UP = Pipeline(eliminate_common_subexpressions, eliminate_dead_code)


def optimize(graph: Graph) -> None:
    """Keeps the signature, the values, and the gradients of every order."""
    CLEAN_UP(graph)


def lower(graph: Graph, expands: Callable[[Node], bool] = runs_as_kernel) -> None:
    """Readies a graph that will not be differentiated. `expands` picks the nodes for kernels."""
    Pipeline(lambda graph: expand_for_kernels(graph, expands), CLEAN_UP)(graph)
