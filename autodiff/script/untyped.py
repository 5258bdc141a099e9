"""Gradients for text whose sizes are unknown, or whose ops are TorchScript's.

Formulas need sizes, so such nodes go into a `prim::Deferred`. Its subgraph is rewritten in core
ops and differentiated when it runs, and its gradient is the same node, one order higher.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from autodiff.ir import ops
from autodiff.ir.builder import Builder, builder
from autodiff.ir.cloning import copy_node, look_up
from autodiff.ir.errors import CompileError
from autodiff.ir.graph import Graph, Node, Value, nested_nodes
from autodiff.ir.ops.registry import CONSTANT, GENERIC
from autodiff.ir.ops.script import ScriptOp, is_complex, mutates
from autodiff.ir.sizes import Expr, Symbol, symbols_of
from autodiff.ir.symbols import symbols_defined
from autodiff.ir.types import CPU, NONE, ListType, NamedType, Type, is_complete, is_tensor
from autodiff.script.shapes import propagate_shapes

LOWERED = (
    "a graph from `graph_for` or `gradient_for` keeps only its values, not its `detach` or custom "
    "gradients: for a gradient, use the graph from `trace`"
)
_STATISTICS = ("aten::batch_norm", "aten::instance_norm")
_MAKES_COMPLEX = re.compile("fft_|stft|complex|polar|view_as_complex|linalg_eig(vals)?$")


def prepare_untyped(graph: Graph) -> Graph:
    """The graph, changed in place or wrapped, so that the sweep can see through all of it."""
    if graph.stops_gradients and not graph.differentiable:
        raise CompileError(LOWERED)
    propagate_shapes(graph)
    _detach_statistics(graph)
    if mutates(graph) or any(map(_defeats_the_sweep, graph.walk())):
        return _wrap_graph(graph)
    for node in graph.nodes:
        if node.op in (ops.if_, ops.loop) and not _is_typed_core(node):
            _wrap_node(node)
    return graph


def needs_deferring(node: Node) -> bool:
    if isinstance(node.op, ScriptOp) or node.op is ops.deferred:
        return True
    if GENERIC in node.op.traits or node.op.shape_rule is None:
        return False
    lists = (isinstance(value.type, ListType) and not value.is_constant for value in node.inputs)
    return any(lists) or not _is_typed(node)


def deferred_gradient(node: Node, grads: Sequence[Value | None]) -> list[Value | None]:
    """Takes a gradient or None for each output, and emits one for each input."""
    if node.op is ops.deferred:
        assert node.subgraph is not None
        seed, *operands = node.inputs
        subgraph, order = node.subgraph.copy(), node.attributes["order"]
    else:
        seed, operands, order = builder().value(0), _variables(node.inputs), 0
        subgraph = _subgraph([node], operands, node.outputs)
        _detach_constant_inputs(subgraph)
    types = [value.type if is_tensor(value.type) else NONE for value in operands]
    inputs = [seed, *operands, *grads]
    gradient = builder().insert(ops.deferred, inputs, types, Subgraph=subgraph, order=order + 1)
    # A value that is passed twice has a gradient for each place, or one for both.
    unclaimed: dict[Value, list[Value]] = {}
    for operand, output in zip(operands, gradient.outputs, strict=True):
        if is_tensor(operand.type):
            unclaimed.setdefault(operand, []).append(output)
    return [unclaimed[value].pop(0) if unclaimed.get(value) else None for value in node.inputs]


def _detach_constant_inputs(graph: Graph) -> None:
    """Torch refuses to differentiate some operands, such as a loss's weights."""
    for value in graph.inputs:
        if is_tensor(value.type) and not value.type.requires_grad:
            with Builder(graph.block.end.next) as here:
                node = here.insert(ops.detach, [value], [value.type])
            value.replace_uses(node.output)
            node.set_input(0, value)


def _detach_statistics(graph: Graph) -> None:
    """Text does not tell a buffer from a parameter, and torch refuses these a gradient."""
    for node in list(graph.walk()):
        for at in (3, 4) if node.kind in _STATISTICS else ():
            if is_tensor(kind := node.inputs[at].type):
                with Builder(node) as here:
                    node.set_input(at, here.insert(ops.detach, [node.inputs[at]], [kind]).output)


def _holds_tensors(kind: Type) -> bool:
    if isinstance(kind, ListType):
        return is_tensor(kind.element) or _holds_tensors(kind.element)
    return isinstance(kind, NamedType) and kind.name.startswith(("(", "Dict("))


def _defeats_the_sweep(node: Node) -> bool:
    """A second draw would differ, a list hides its tensors, and a `Tensor` may be complex."""
    op = node.op
    if isinstance(op, ScriptOp) and (op.draws or (op.call and _MAKES_COMPLEX.match(op.call.name))):
        return True
    if any(is_complex(value.type) for value in (*node.inputs, *node.outputs)):
        if isinstance(op, ScriptOp) or not _is_typed(node):
            return True
    return any(_holds_tensors(value.type) for value in node.outputs)


def _is_typed(node: Node) -> bool:
    return all(is_complete(value.type) for value in (*node.inputs, *node.outputs))


def _is_typed_core(node: Node) -> bool:
    nested = [inner for block in node.blocks for inner in (*block.walk(), block.end)]
    return _is_typed(node) and all(
        _is_typed(each) and not needs_deferring(each) and each.op is not ops.list_construct
        for each in nested
    )


def _variables(values: Sequence[Value], inner: Collection[Symbol] = ()) -> list[Value]:
    """A subgraph holds its own constants, but for sizes whose symbols are bound outside it."""

    def is_outer(item: Any) -> bool:
        parts = item if isinstance(item, tuple) else (item,)
        symbols = symbols_of(*(part for part in parts if isinstance(part, Expr)))
        return bool(symbols) and symbols.isdisjoint(inner)

    return [v for v in dict.fromkeys(values) if v.op is not CONSTANT or is_outer(v.literal)]


def _subgraph(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    graph = Graph(builder().graph.facts)
    renamed = {value: graph.block.add_parameter(value.type, value.name) for value in inputs}
    for node in nodes:
        if node.op is not CONSTANT:
            copy_node(node, graph.block.end, renamed)
    graph.block.set_results(look_up(value, renamed, graph) for value in outputs)
    return graph


def _wrap_node(node: Node) -> None:
    inner = {symbol for each in nested_nodes([node]) for symbol in symbols_defined(each)}
    operands = _variables(node.operands(), inner)
    with Builder(node) as here:
        subgraph = _subgraph([node], operands, node.outputs)
        types = [value.type for value in node.outputs]
        wrapper = here.insert(ops.deferred, [0, *operands], types, Subgraph=subgraph, order=0)
    node.replace_with(wrapper.outputs)


def _wrap_graph(graph: Graph) -> Graph:
    for at, value in enumerate(graph.outputs):
        if _holds_tensors(value.type) and value.node is not None:
            raise CompileError(
                f"output {at} is a {value.type}, and only a tensor can be given a gradient: "
                "stack the tensors, or return them as a tuple"
            )
    outer = Graph(graph.facts)
    inputs = [outer.block.add_parameter(value.type, value.name) for value in graph.inputs]
    draws = any(draws_randomly(node) for node in graph.walk())
    with Builder(outer.block) as here:
        seed = ops.seed(CPU) if draws else 0
        types = [value.type for value in graph.outputs]
        wrapper = here.insert(ops.deferred, [seed, *inputs], types, Subgraph=graph, order=0)
    outer.block.set_results(wrapper.outputs)
    return outer


def draws_randomly(node: Node) -> bool:
    op = node.op
    return op is ops.seed or (isinstance(op, ScriptOp) and (op.draws or op.core is ops.seed))
