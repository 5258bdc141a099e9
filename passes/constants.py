"""Copying constants into a part of a graph, and pooling them again."""

from __future__ import annotations

from autodiff.ir.graph import Graph, Node, Value, nested_nodes
from autodiff.ir.ops.registry import CONSTANT


def copy_constants(part: list[Node]) -> list[Node]:
    """Give consecutive nodes their own constants, so that none is captured. Returns the copies."""
    copies: dict[Value, Node] = {}
    for node in nested_nodes(part):
        for at, value in enumerate(node.inputs):
            if value.node is not None and value.op is CONSTANT:
                if value not in copies:
                    copy = Node(CONSTANT, (), [value.type], dict(value.node.attributes))
                    copies[value] = copy.move_before(part[0])
                node.set_input(at, copies[value].output)
    return list(copies.values())


def pool_constants(graph: Graph) -> None:
    """Keep one node for each distinct constant, at the top of the graph."""
    for node in [node for node in graph.walk() if node.op is CONSTANT]:
        pooled = graph.constant(node.attributes["value"])
        if pooled is not node.output:
            node.replace_with([pooled])
