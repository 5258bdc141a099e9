"""What each command of the command line does. It takes a graph and returns the text to print."""

from __future__ import annotations

import difflib
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import TypeAlias

import torch

from autodiff.api.run import run as run_graph
from autodiff.api.sample_inputs import inputs_for
from autodiff.gradients.differentiate import differentiate
from autodiff.inspection.draw import draw as draw_graph
from autodiff.inspection.labels import type_label
from autodiff.ir.graph import Graph
from autodiff.ir.types import type_of
from autodiff.passes import stages
from autodiff.passes.constants import pool_constants
from autodiff.passes.cse import eliminate_common_subexpressions
from autodiff.passes.dce import eliminate_dead_code
from autodiff.passes.expand import expand_for_kernels
from autodiff.passes.fusion.fuse import fuse
from autodiff.passes.loops.hoist import hoist_invariants
from autodiff.passes.pipeline import Pass, Pipeline
from autodiff.passes.requires_grad import propagate_requires_grad
from autodiff.passes.shapes import propagate_shapes
from autodiff.passes.simplify import fold_constants, simplify
from autodiff.passes.undefined import lower_grad_of, specialize_undefined

Command: TypeAlias = Callable[[Graph, Namespace], str]

PASSES: dict[str, Pass] = {
    "shapes": propagate_shapes,
    "requires-grad": propagate_requires_grad,
    "dce": eliminate_dead_code,
    "cse": eliminate_common_subexpressions,
    "fold": fold_constants,
    "pool": pool_constants,
    "simplify": simplify,
    "undefined": specialize_undefined,
    "lower-grad-of": lower_grad_of,
    "hoist": hoist_invariants,
    "optimize": stages.optimize,
    "expand": expand_for_kernels,
    "lower": stages.lower,
    "fuse": fuse,
}

_INDEX_FIELDS = (
    "df_input_vjps",
    "df_input_captured_inputs",
    "df_input_captured_outputs",
    "df_output_vjps",
)


def passes_named(names: str) -> list[Pass]:
    """A pass goes by its short name, or by that of its function, as the log gives it."""
    known = {**{step.__name__: step for step in PASSES.values()}, **PASSES}
    wanted = [name for name in map(str.strip, names.split(",")) if name]
    for name in wanted:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}? " if close else ""
            raise ArgumentTypeError(f"unknown pass {name!r}: {hint}Choose from {', '.join(PASSES)}")
    return [known[name] for name in wanted]


def size_setting(text: str) -> tuple[str, int]:
    name, _, number = text.partition("=")
    if not number.isdecimal():
        raise ArgumentTypeError(f"expected a symbol and its value, as in s0=8, not {text!r}")
    return name, int(number)


def show(graph: Graph, options: Namespace) -> str:
    """Check the graph, and print it in canonical form."""
    return str(graph)


def grad(graph: Graph, options: Namespace) -> str:
    """Differentiate the graph, and print f, df and how they connect."""
    gradient = differentiate(graph)
    if options.only:
        return str(getattr(gradient, options.only))
    fields = [f"# f_real_outputs: {gradient.f_real_outputs}"]
    fields += [f"# {name}: {list(getattr(gradient, name))}" for name in _INDEX_FIELDS]
    return "\n".join([*fields, "", f"# f\n{gradient.f}", f"# df\n{gradient.df}"])


def opt(graph: Graph, options: Namespace) -> str:
    """Run passes in order, and print the result."""
    Pipeline(*options.passes)(graph)
    return str(graph)


def run(graph: Graph, options: Namespace) -> str:
    """Run the graph in the interpreter, and print its outputs."""
    torch.manual_seed(options.seed)
    outputs = run_graph(graph, *inputs_for(graph, options.input, dict(options.size)))
    lines = []
    for at, (value, item) in enumerate(zip(graph.outputs, outputs, strict=True)):
        kind = type_of(item) if isinstance(item, torch.Tensor) else value.type
        lines.append(f"{f'%{value.name}' if value.name else at} : {type_label(kind)} = {item}\n")
    return "".join(lines)


def draw(graph: Graph, options: Namespace) -> str:
    """Draw the graph."""
    picture = draw_graph(differentiate(graph) if options.grad else graph)
    if options.output is None:
        return picture.source
    kind = options.output.suffix.lower().removeprefix(".")
    if kind in ("dot", "gv"):
        options.output.write_text(picture.source, encoding="utf-8")
    elif kind in ("svg", "png", "pdf"):
        options.output.write_bytes(picture.pipe(format=kind))
    else:
        raise ValueError(f"{options.output} does not end in .svg, .png, .pdf or .dot")
    return ""
