"""A graph as TorchScript-style text."""

from __future__ import annotations

import json
from typing import Any

import torch

from autodiff.ir.graph import Block, Graph, Node, Value


def print_graph(graph: Graph) -> str:
    return _Printer().graph(graph)


def format_attribute(item: Any) -> str:
    if isinstance(item, bool):
        return str(int(item))
    if isinstance(item, (tuple, list)):
        return f"[{', '.join(map(format_attribute, item))}]"
    if isinstance(item, (str, torch.device, torch.dtype)):
        return json.dumps(str(item).removeprefix("torch."))
    return repr(item)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.taken: set[str] = set()
        self.subgraphs: list[tuple[str, Graph]] = []

    def name(self, value: Value) -> str:
        if value not in self.names:
            name = value.name or str(len(self.names))
            while name in self.taken:
                name = f"{name}.{len(self.names)}"
            self.taken.add(name)
            self.names[value] = f"%{name}"
        return self.names[value]

    def typed(self, values: list[Value], separator: str = ", ") -> str:
        return separator.join(f"{self.name(value)} : {value.type}" for value in values)

    def used(self, values: list[Value]) -> str:
        return ", ".join(map(self.name, values))

    def graph(self, graph: Graph) -> str:
        lines = ["graph(" + self.typed(graph.inputs, ",\n      ") + "):"]
        lines += self.nodes(graph.block, "  ")
        lines.append(f"  return ({self.used(graph.outputs)})")
        lines += [f"with {name} = {print_graph(inner).rstrip()}" for name, inner in self.subgraphs]
        return "\n".join(lines) + "\n"

    def nodes(self, block: Block, indent: str) -> list[str]:
        return [line for node in block.nodes for line in self.node(node, indent)]

    def node(self, node: Node, indent: str) -> list[str]:
        kind = node.kind
        if node.subgraph is not None:
            kind = f"{kind}_{len(self.subgraphs)}"
            self.subgraphs.append((kind, node.subgraph))
        shown = ", ".join(
            f"{name}={format_attribute(item)}"
            for name, item in node.attributes.items()
            if name != "Subgraph" and item is not None
        )
        call = f"{kind}{f'[{shown}]' if shown else ''}({self.used(node.inputs)})"
        lines = [f"{indent}{self.typed(node.outputs)} = {call}"]
        for number, block in enumerate(node.blocks):
            lines.append(f"{indent}  block{number}({self.typed(block.parameters)}):")
            lines += self.nodes(block, indent + "    ")
            lines.append(f"{indent}    -> ({self.used(block.results)})")
        return lines
