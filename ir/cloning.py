"""Copying nodes, blocks and graphs. `renamed` maps old values to new ones, and is filled in."""

from collections.abc import Sequence

from autodiff.ir import ops
from autodiff.ir.graph import Block, Graph, Node, Value
from autodiff.ir.ops.registry import CONSTANT


def look_up(value: Value, renamed: dict[Value, Value], graph: Graph) -> Value:
    """The copy of `value`. Constants go to `graph`'s pool; other outer values stay themselves."""
    if value in renamed:
        return renamed[value]
    if value.node is not None and value.node.op is CONSTANT:
        return graph.constant(value.node.attributes["value"])
    return value


def copy_node(node: Node, before: Node, renamed: dict[Value, Value]) -> Node:
    assert before.block is not None
    graph = before.block.graph
    copy = Node(
        node.op,
        [look_up(value, renamed, graph) for value in node.inputs],
        [value.type for value in node.outputs],
        dict(node.attributes),
        node.location,
    )
    copy.segment = node.segment
    if node.subgraph is not None:
        copy.attributes["Subgraph"] = copy_graph(node.subgraph)
    for block in node.blocks:
        _fill(copy.add_block(Block(graph)), block, renamed)
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        new.name = old.name
        renamed[old] = new
    return copy.move_before(before)


def inline_block(
    block: Block,
    arguments: Sequence[Value],
    before: Node,
    renamed: dict[Value, Value] | None = None,
) -> list[Value]:
    """Copy the block's nodes in front of `before`, and return its results there."""
    assert before.block is not None
    renamed = {} if renamed is None else renamed
    renamed.update(zip(block.parameters, arguments, strict=True))
    for node in block.nodes:
        if node.op is not CONSTANT:
            copy_node(node, before, renamed)
    return [look_up(value, renamed, before.block.graph) for value in block.results]


def inline_subgraphs(graph: Graph) -> None:
    """Put the nodes of each fusion group and differentiable graph in its place."""
    for node in list(graph.walk()):
        if node.subgraph is not None and node.op in (ops.fusion_group, ops.differentiable_graph):
            inline_subgraphs(node.subgraph)
            node.replace_with(inline_block(node.subgraph.block, node.inputs, node))


def copy_graph(graph: Graph, renamed: dict[Value, Value] | None = None) -> Graph:
    copy = Graph(graph.facts)
    copy.draws, copy.differentiable = graph.draws, graph.differentiable
    copy.fixes_requires_grad = graph.fixes_requires_grad
    copy.stops_gradients = graph.stops_gradients
    _fill(copy.block, graph.block, {} if renamed is None else renamed)
    return copy


def _fill(target: Block, source: Block, renamed: dict[Value, Value]) -> None:
    parameters = [target.add_parameter(value.type, value.name) for value in source.parameters]
    target.set_results(inline_block(source, parameters, target.end, renamed))
