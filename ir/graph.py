"""Graphs, blocks, nodes and values, in SSA form. Every edit keeps the use lists right."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from autodiff.ir.errors import Location
from autodiff.ir.facts import SizeFacts
from autodiff.ir.operators import Term
from autodiff.ir.ops.registry import CONSTANT, RETURN, Op
from autodiff.ir.signature import Signature
from autodiff.ir.types import Type, type_of


class Value(Term):
    """The output of `node`, or a parameter of `owner` when `node` is None."""

    __slots__ = ("name", "node", "owner", "type", "uses")

    def __init__(
        self, kind: Type, node: Node | None, owner: Block | None = None, name: str | None = None
    ) -> None:
        self.type, self.node, self.owner, self.name = kind, node, owner, name
        self.uses: dict[tuple[Node, int], None] = {}  # An ordered set.

    @property
    def block(self) -> Block:
        block = self.owner if self.node is None else self.node.block
        assert block is not None, "the value's node is in no block"
        return block

    @property
    def op(self) -> Op | None:
        return None if self.node is None else self.node.op

    @property
    def is_constant(self) -> bool:
        """Whether this is a constant other than a tensor. It may be a size expression."""
        node = self.node
        if node is None or node.op is not CONSTANT:
            return False
        return not isinstance(node.attributes["value"], torch.Tensor)

    @property
    def literal(self) -> Any:
        """The Python value of a constant; any other value as it is."""
        node = self.node
        if node is None or node.op is not CONSTANT:
            return self
        item = node.attributes["value"]
        return self if isinstance(item, torch.Tensor) else item

    @property
    def users(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses))

    def replace_uses(self, other: Value) -> None:
        for node, index in list(self.uses):
            node.set_input(index, other)

    def __repr__(self) -> str:
        return f"<%{self.name or (self.node.kind if self.node else 'parameter')} : {self.type}>"


class Node:
    """One application of an op. Its blocks may use any value that is in scope at the node."""

    __slots__ = (
        "attributes",
        "block",
        "blocks",
        "inputs",
        "location",
        "next",
        "op",
        "outputs",
        "previous",
        "segment",
    )

    def __init__(
        self,
        op: Op,
        inputs: Iterable[Value] = (),
        output_types: Iterable[Type] = (),
        attributes: dict[str, Any] | None = None,
        location: Location | None = None,
    ) -> None:
        self.op, self.attributes, self.location = op, attributes or {}, location
        self.inputs: list[Value] = []
        self.outputs = [Value(kind, self) for kind in output_types]
        self.blocks: list[Block] = []
        self.block: Block | None = None
        self.segment = 0  # See `passes/segments.py`.
        self.previous = self.next = self
        for value in inputs:
            self.add_input(value)

    @property
    def kind(self) -> str:
        return self.op.kind

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def args(self) -> list[Any]:
        """The inputs, with constants as Python values."""
        return [value.literal for value in self.inputs]

    @property
    def subgraph(self) -> Graph | None:
        return self.attributes.get("Subgraph")

    @property
    def regions(self) -> list[Block]:
        """Its blocks, or its subgraph's."""
        return self.blocks if (subgraph := self.subgraph) is None else [subgraph.block]

    def add_input(self, value: Value) -> None:
        value.uses[self, len(self.inputs)] = None
        self.inputs.append(value)

    def set_input(self, index: int, value: Value) -> None:
        del self.inputs[index].uses[self, index]
        self.inputs[index] = value
        value.uses[self, index] = None

    def set_inputs(self, values: Iterable[Value]) -> None:
        values = list(values)
        for index, value in enumerate(self.inputs):
            del value.uses[self, index]
        self.inputs = []
        for value in values:
            self.add_input(value)

    def add_output(self, kind: Type) -> Value:
        self.outputs.append(Value(kind, self))
        return self.outputs[-1]

    def add_block(self, block: Block) -> Block:
        block.node = self
        self.blocks.append(block)
        return block

    def move_before(self, anchor: Node) -> Node:
        self.unlink()
        self.block, self.previous, self.next = anchor.block, anchor.previous, anchor
        anchor.previous.next = anchor.previous = self
        return self

    def unlink(self) -> None:
        self.previous.next, self.next.previous = self.next, self.previous
        self.previous = self.next = self
        self.block = None

    def erase(self) -> None:
        """Remove the node, and its uses of other values."""
        for block in self.blocks:
            block.discard()
        self.set_inputs(())
        self.unlink()

    def replace_with(self, values: Sequence[Value]) -> None:
        for output, value in zip(self.outputs, values, strict=True):
            output.replace_uses(value)
        self.erase()

    def operands(self) -> list[Value]:
        """All that the node reads: its inputs, then the outer values that its blocks use."""
        if not self.blocks:
            return self.inputs
        outer = [value for block in self.blocks for value in block.free_values()]
        return [*self.inputs, *dict.fromkeys(outer)]

    def __repr__(self) -> str:
        return f"<{self.kind} at {self.location}>"


class Block:
    """Parameters, a list of nodes, and results. `end` is the node that returns the results."""

    __slots__ = ("end", "graph", "node", "parameters")

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.node: Node | None = None
        self.parameters: list[Value] = []
        self.end = Node(RETURN)
        self.end.block = self

    @property
    def nodes(self) -> list[Node]:
        """A snapshot, so the block may be edited while it is iterated."""
        found = []
        node = self.end.next
        while node is not self.end:
            found.append(node)
            node = node.next
        return found

    @property
    def results(self) -> list[Value]:
        return self.end.inputs

    def set_results(self, values: Iterable[Value]) -> None:
        self.end.set_inputs(values)

    def add_parameter(self, kind: Type, name: str | None = None) -> Value:
        self.parameters.append(Value(kind, None, self, name))
        return self.parameters[-1]

    def enclosing(self) -> Iterator[Node]:
        """The nodes whose blocks hold this one, from the innermost out."""
        block: Block | None = self
        while block is not None and block.node is not None:
            yield block.node
            block = block.node.block

    def walk(self) -> Iterator[Node]:
        """Every node, nested ones included, in program order."""
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()

    def free_values(self) -> list[Value]:
        """The values from outside that the block uses, constants included."""
        used = [value for node in (*self.nodes, self.end) for value in node.operands()]
        return [value for value in dict.fromkeys(used) if value.block is not self]

    def move_out(self, before: Node, arguments: Sequence[Value] = ()) -> list[Value]:
        """Move the nodes in front of `before`, to run on `arguments`, and return the results."""
        for parameter, argument in zip(self.parameters, arguments, strict=True):
            parameter.replace_uses(argument)
        for node in self.nodes:
            node.move_before(before)
        return list(self.results)

    def discard(self) -> None:
        """Give up the block's uses of values, so that it can be dropped."""
        for node in (self.end, *reversed(self.nodes)):
            for block in node.blocks:
                block.discard()
            node.set_inputs(())


class Graph:
    """A function. Its constants are pooled at the top; a subgraph has its own."""

    def __init__(self, facts: SizeFacts | None = None) -> None:
        self.facts = facts or SizeFacts()
        self.block = Block(self)
        self.draws = 0  # How many random keys have been handed out.
        self.differentiable = True  # Until it is lowered, passes must keep its gradients too.
        self.fixes_requires_grad = True  # TorchScript's graphs hold for other flags as well.
        # Whether its source has a `detach` or the like, which it may have dropped as needless.
        self.stops_gradients = False
        self.signature: Signature | None = None  # Only a traced graph has one.
        self._constants: dict[Any, Value] = {}

    @property
    def inputs(self) -> list[Value]:
        return self.block.parameters

    @property
    def outputs(self) -> list[Value]:
        return self.block.results

    @property
    def nodes(self) -> list[Node]:
        return self.block.nodes

    def walk(self) -> Iterator[Node]:
        return self.block.walk()

    def constant(self, item: Any) -> Value:
        """The pooled constant that holds `item`."""
        item = tuple(item) if isinstance(item, (list, tuple)) else item
        key = constant_key(item)
        value = self._constants.get(key)
        if value is None or value.node is None or value.node.block is not self.block:
            node = Node(CONSTANT, (), [type_of(item)], {"value": item})
            value = self._constants[key] = node.move_before(self.block.end.next).output
        return value

    def copy(self) -> Graph:
        from autodiff.ir.cloning import copy_graph

        return copy_graph(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        # The default would recurse along the node list, and copy ops and symbols too.
        copy = self.copy()
        copy.signature = self.signature
        return copy

    def __str__(self) -> str:
        from autodiff.ir.printer import print_graph

        return print_graph(self)

    __repr__ = __str__


def nested_nodes(nodes: Iterable[Node]) -> list[Node]:
    """The nodes and those in their blocks, with the nodes that return the blocks' results."""
    found = []
    for node in nodes:
        found.append(node)
        for block in node.blocks:
            found += nested_nodes([*block.nodes, block.end])
    return found


def constant_key(item: Any) -> Any:
    """Equal only for interchangeable constants: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(item, (tuple, list)):
        return tuple(map(constant_key, item))
    if isinstance(item, (float, complex)):
        return type(item), repr(item)
    return type(item), id(item) if isinstance(item, torch.Tensor) else item
