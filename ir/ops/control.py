"""Loops, branches, asserts, lists, and the nodes that hold a subgraph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import frozen

from autodiff.ir.builder import build_block, builder
from autodiff.ir.errors import RunError
from autodiff.ir.facts import SizeFacts
from autodiff.ir.graph import Block, Node, Value
from autodiff.ir.ops.registry import GENERIC, NO_GRADIENT, PURE, declare, op
from autodiff.ir.sizes import Size
from autodiff.ir.types import INT, ListType, TensorType, Type

UNBOUNDED = (1 << 63) - 1
"""The trip count of a `while` loop."""

# A node with blocks is as pure as the nodes in them: see `has_effects`.
if_ = declare("prim::If(bool condition) -> Any...", {PURE})
loop = declare("prim::Loop(int trips, bool condition, Any... carried) -> Any...", {PURE})
fusion_group = declare("prim::FusionGroup[Subgraph](Any... inputs) -> Any...", {PURE})
differentiable_graph = declare(
    "prim::DifferentiableGraph[Subgraph](Any... inputs) -> Any...", {PURE}
)
list_unpack = declare("prim::ListUnpack(Any items) -> Any...", {PURE}, tuple)


@op("prim::ListConstruct(Any... items) -> Any", {PURE, GENERIC}, lambda *items: list(items))
def list_construct(sizes: SizeFacts, *items: Any) -> Type:
    return ListType(items[0] if items and hasattr(items[0], "requires_grad") else INT)


def _check(condition: Any, message: str, protects: bool = False) -> tuple[()]:
    if not (condition.all() if isinstance(condition, torch.Tensor) else condition):
        raise RunError(message)
    return ()


@op("prim::Assert[message](Operand condition) -> ()", {NO_GRADIENT, GENERIC}, _check)
def assert_(sizes: SizeFacts, condition: Any, message: str, protects: bool = False) -> tuple[()]:
    """Fails the run unless every element is true. A `raise` is an assert of False.

    With `protects`, the sizes of later ops rely on it, so none of them may move above it.
    """
    return ()


def has_effects(node: Node) -> bool:
    """Whether the node, or one inside it, must keep its order among others like it."""
    if PURE not in node.op.traits:
        return True
    blocks = node.blocks if node.subgraph is None else [node.subgraph.block]
    return any(has_effects(inner) for block in blocks for inner in block.nodes)


@frozen
class Loop:
    """The parts of a `prim::Loop`: TorchScript's, with stacked outputs and a direction added.

        finals..., stacks... = prim::Loop(trips, condition, initials...)
          block0(index, carried...):
            -> (go_on, updated..., stacked...)

    A loop is *counted* when both conditions are the constant True and `trips` is a size. Only
    a counted loop has stacks: row `index` of each is that step's stacked value. With the
    attribute `reverse`, its index runs from `trips - 1` down to 0.
    """

    node: Node

    @property
    def body(self) -> Block:
        return self.node.blocks[0]

    @property
    def trips(self) -> Any:
        return self.node.inputs[0].literal

    @property
    def index(self) -> Value:
        return self.body.parameters[0]

    @property
    def initials(self) -> list[Value]:
        return self.node.inputs[2:]

    @property
    def carried(self) -> list[Value]:
        return self.body.parameters[1:]

    @property
    def updated(self) -> list[Value]:
        return self.body.results[1 : len(self.body.parameters)]

    @property
    def stacked(self) -> list[Value]:
        return self.body.results[len(self.body.parameters) :]

    @property
    def finals(self) -> list[Value]:
        return self.node.outputs[: len(self.body.parameters) - 1]

    @property
    def stacks(self) -> list[Value]:
        return self.node.outputs[len(self.body.parameters) - 1 :]

    @property
    def reverse(self) -> bool:
        return bool(self.node.attributes.get("reverse"))

    @property
    def is_counted(self) -> bool:
        conditions = self.node.inputs[1], self.body.results[0]
        return self.node.inputs[0].is_constant and all(c.literal is True for c in conditions)

    def add_carried(self, initial: Value) -> int:
        """Carry one more value, unchanged until `set_updated`. Returns its place among them."""
        at, results = len(self.carried), self.body.results
        self.node.add_input(initial)
        parameter = self.body.add_parameter(initial.type)
        self.body.set_results([*results[: at + 1], parameter, *results[at + 1 :]])
        self.node.outputs.insert(at, Value(parameter.type, self.node))
        return at

    def set_initial(self, at: int, value: Value) -> None:
        self.node.set_input(at + 2, value)

    def set_updated(self, at: int, value: Value) -> None:
        self.body.end.set_input(at + 1, value)

    def add_stack(self, value: Value) -> Value:
        """Stack a value of the body. A number is stacked into a one-dimensional CPU tensor."""
        self.body.end.add_input(value)
        return self.node.add_output(stack_type(self.trips, value.type))


def stack_type(trips: Size, step: Any) -> TensorType:
    return TensorType((trips, *step.sizes), step.dtype, step.device, step.requires_grad)


def counted_loop(
    trips: Size,
    initials: Sequence[Any],
    body: Callable[..., Sequence[Any]],
    reverse: bool = False,
    types: Sequence[Type] | None = None,
    **attributes: Any,
) -> Loop:
    """Emit a loop. `body(index, *carried)` returns the updated values, then the stacked ones.

    The carried values have the types of `initials`, unless `types` are given.
    """
    starts = [builder().value(initial) for initial in initials]
    types = [start.type for start in starts] if types is None else types
    block = build_block([INT, *types], lambda *parameters: [True, *body(*parameters)])
    stacks = [stack_type(trips, value.type) for value in block.results[1 + len(starts) :]]
    if reverse:
        attributes["reverse"] = True
    inputs = [trips, True, *starts]
    return Loop(builder().insert(loop, inputs, [*types, *stacks], [block], **attributes))


def branch(
    condition: Value, then: Callable[[], Sequence[Any]], otherwise: Callable[[], Sequence[Any]]
) -> list[Value]:
    """Emit a `prim::If`. Its arms return values of the same types."""
    arms = [build_block([], then), build_block([], otherwise)]
    pairs = zip(*(arm.results for arm in arms), strict=True)
    types = [a.type if a.type.requires_grad else b.type for a, b in pairs]
    return builder().insert(if_, [condition], types, arms).outputs
