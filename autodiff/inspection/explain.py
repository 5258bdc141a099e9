"""Reads a compiled function's graphs, and reports what runs and what is kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from autodiff.inspection.labels import byte_count, op_name, type_label
from autodiff.inspection.report import Direction, Kernel, LoopReport, Report, SavedTensor
from autodiff.ir import ops
from autodiff.ir.errors import Location
from autodiff.ir.graph import Graph, Node, Value
from autodiff.ir.ops.registry import CONSTANT, PRODUCT, VIEW
from autodiff.ir.types import TensorType, map_sizes
from autodiff.kernels.support import has_native_form, kernels_enabled, runs_natively
from autodiff.passes.lambda_lift import Gradient
from autodiff.runtime.function import CompiledGraph
from autodiff.runtime.interpreter import Frame


class CapturedLoop(Protocol):
    """A loop of the user's. `reason` says why it was unrolled."""

    @property
    def location(self) -> Location: ...
    @property
    def rolled(self) -> bool: ...
    @property
    def reason(self) -> str | None: ...


def explain(
    name: str,
    compiled: CompiledGraph | None,
    loops: Sequence[CapturedLoop],
    fallback_reason: str | None,
    recompile_reasons: Sequence[str],
    input_values: Sequence[Any],
) -> Report:
    """`input_values` are the graph's inputs in one call: they give symbolic sizes their values."""
    if compiled is None:
        reason = fallback_reason or "no reason was recorded"
        return Report(name, Direction(), None, [], [], [], reason, list(recompile_reasons))
    gradient = compiled.gradient
    has_backward = gradient is not None and bool(gradient.df_output_vjps)
    graphs = [gradient.f, gradient.df] if has_backward else [compiled.forward_graph]
    nodes = [node for graph in graphs for node in graph.walk()]
    foreign = [node.attributes["name"] for node in graphs[0].walk() if node.op is ops.foreign]
    return Report(
        name,
        _direction(graphs[0]),
        _direction(graphs[1]) if has_backward else None,
        _saved(gradient, input_values) if has_backward else [],
        list(dict.fromkeys(foreign)),
        list(dict.fromkeys(_loop(loop, nodes) for loop in loops)),
        None,
        list(recompile_reasons),
    )


def _direction(graph: Graph) -> Direction:
    nodes = [node for node in graph.walk() if node.op is not CONSTANT and not node.blocks]
    kernels = [_kernel(node) for node in nodes if node.op is ops.fusion_group]
    products = [node for node in nodes if PRODUCT in node.op.traits]
    calls = [_call_name(node) for node in nodes if _calls_torch(node)]
    return Direction(tuple(kernels), len(products), tuple(calls))


def _calls_torch(node: Node) -> bool:
    computes = any(isinstance(value.type, TensorType) for value in node.outputs)
    return computes and not (node.op.traits & {PRODUCT, VIEW} or has_native_form(node))


def _call_name(node: Node) -> str:
    return str(node.attributes.get("name", op_name(node)))


def _kernel(group: Node) -> Kernel:
    assert group.subgraph is not None
    nodes = [node for node in group.subgraph.walk() if node.op is not CONSTANT]
    location = next((node.location for node in nodes if node.location), group.location)
    return Kernel(tuple(map(op_name, nodes)), location, _is_in_loop(group))


def _is_in_loop(node: Node) -> bool:
    owner = None if node.block is None else node.block.node
    return owner is not None and (owner.op is ops.loop or _is_in_loop(owner))


def _saved(gradient: Gradient, input_values: Sequence[Any]) -> list[SavedTensor]:
    f, frame = gradient.f, Frame([], {})
    frame.bind(f.inputs, input_values, set())
    named = {f.inputs[at]: f"input {at}" for at in gradient.df_input_captured_inputs}
    named |= {f.outputs[at]: "" for at in gradient.df_input_captured_outputs}
    saved = []
    for value, fallback in named.items():
        if isinstance(value.type, TensorType):
            kind = map_sizes(value.type, frame.size)
            count, source = byte_count(kind), _source(value)
            saved.append(
                SavedTensor(
                    value.name or (source and op_name(source)) or fallback,
                    type_label(kind),
                    count if isinstance(count, int) else None,
                    value.node is None,
                    source.location if source else None,
                )
            )
    return saved


def _source(value: Value) -> Node | None:
    """The node that computes a value, inside whichever kernel or loop."""
    node = value.node
    if node is None:
        return None
    at = node.outputs.index(value)
    if node.subgraph is not None:
        return _source(node.subgraph.outputs[at]) or node
    return _source(node.blocks[0].results[at + 1]) or node if node.op is ops.loop else node


def _loop(loop: CapturedLoop, nodes: Sequence[Node]) -> LoopReport:
    file, line = loop.location
    if not loop.rolled:
        return LoopReport(file, line, rolled=False, native=False, reason=loop.reason)
    own = (node for node in nodes if node.op is ops.loop and node.location == loop.location)
    stepped = next((node for node in own if not runs_natively(node)), None)
    reason = _why_not_native(stepped) if stepped else None
    return LoopReport(file, line, rolled=True, native=stepped is None, reason=reason)


def _why_not_native(loop: Node) -> str:
    if not kernels_enabled():
        return "AUTODIFF_KERNELS is 0"
    inside = (node for node in loop.blocks[0].walk() if not node.blocks and node.op is not CONSTANT)
    names = dict.fromkeys(_call_name(node) for node in inside if not has_native_form(node))
    return f"each step calls torch for {', '.join(names)}" if names else "it is not on the CPU"
