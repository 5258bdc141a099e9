"""No gradient for the items of a rolled loop's list that nothing uses.

The items are the rows of one stack, so the unused would get zeros. Eager sends them nothing, which
matters where their slope is infinite: `torch.stack(distances[1:])` after a first distance of 0.

So each item gets a *mark*, a number that is sliced, joined and picked along with it. Whatever uses
the item gives its mark a gradient of 1, and a step passes its item's gradient on only if it finds
one there. The marks' values are never read, so the forward pass drops them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autodiff.capture.autograd.list_flow import ListFlow, ListValues, depth_added
from autodiff.capture.autograd.list_uses import ListUses
from autodiff.ir import ops
from autodiff.ir.builder import Builder, build_block, builder
from autodiff.ir.control import (
    Channel,
    Loop,
    channel_fed_by,
    channels,
    has_channels,
    open_blocks,
    thread,
)
from autodiff.ir.graph import Block, Node, Value
from autodiff.ir.ops.gradients import ITEM_MADE, ITEM_ROLES, ITEM_USED, role_of
from autodiff.ir.ops.registry import NO_GRADIENT
from autodiff.ir.shorthands import filled
from autodiff.ir.sizes import Size
from autodiff.ir.types import BOOL, CPU, TensorType
from autodiff.passes.batching import on_device
from autodiff.passes.gradient_flow import upstream_of


def mask_unused_items(lists: ListValues, backwards: Sequence[Sequence[Value]]) -> None:
    """Each of `backwards` has the values that some backward pass may start from."""
    flow = ListFlow(lists, upstream_of(root for roots in backwards for root in roots))
    unsure = [family for family in flow.families() if flow.is_divided(family)]
    depths: dict[Value, int] = {}
    for roots in backwards:
        if unsure := [family for family in unsure if family[0] not in depths]:
            for family in filter(ListUses(flow, roots).needs_marks, unsure):
                depths.update((value, flow.depths[value]) for value in family)
    marks = _Marks(depths)
    for block in _unfinished_blocks() if depths else ():
        marks.follow(block)


@contextlib.contextmanager
def masked_for_now(lists: ListValues, roots: Sequence[Value]) -> Iterator[None]:
    """For a gradient in the middle of the graph. Later lines may yet use other items."""
    earlier = set(_markers())
    mask_unused_items(lists, [roots])
    try:
        yield
    finally:
        for node in _markers():  # Also the copies that the gradient computes again.
            if node not in earlier:
                node.replace_with(node.inputs[: len(node.outputs)])


def _unfinished_blocks() -> list[Block]:
    """The graph's own block, then those that are in no node yet."""
    return [block for block in reversed(open_blocks()) if block.node is None]


def _markers() -> list[Node]:
    nodes = (node for block in _unfinished_blocks() for node in block.walk())
    return [node for node in nodes if role_of(node) in ITEM_ROLES]


class _Marks:
    """Does to the marks what is done to the lists, and has all other readers report to them."""

    def __init__(self, depths: dict[Value, int]) -> None:
        self._depths = depths
        self._marks: dict[Value, Value] = {}

    def follow(self, block: Block) -> None:
        reporting: dict[Value, Value] = {}
        for node in (*block.nodes, block.end):
            if node.outputs and node.outputs[0] in self._depths and not node.blocks:
                self._move(node)
            elif NO_GRADIENT not in node.op.traits:
                for at, value in enumerate(node.inputs):
                    if value in self._marks and not self._is_threaded(channel_fed_by(node, at)):
                        if value not in reporting:
                            with Builder(node):
                                reporting[value] = _used(value, self._marks[value])
                        node.set_input(at, reporting[value])
            if node.blocks:
                self._follow_into(node)

    def _is_threaded(self, channel: Channel | None) -> bool:
        return channel is not None and not self._depths.keys().isdisjoint(_ends(channel))

    def _follow_into(self, node: Node) -> None:
        threaded = list(filter(self._is_threaded, channels(node))) if has_channels(node) else []
        depths = {c.output: max(self._depths.get(end, 0) for end in _ends(c)) for c in threaded}
        for channel in [each for each in threaded if each.carried is not None]:
            start = self._entering(*channel.uses[0], depths[channel.output])
            added = thread(node, start, kind=start.type.with_requires_grad(True))
            self._marks.update(zip(_ends(channel), _ends(added), strict=True))
        for inner in node.blocks:
            self.follow(inner)
        for output, depth in depths.items():
            channel = Channel(node, node.outputs.index(output))  # Threading moves the stacks.
            uses = (use for use in channel.uses if use[0] is not node)
            marks = [self._entering(*use, depth - channel.is_stack) for use in uses]
            if channel.is_stack:
                self._marks[output] = Loop(node).add_stack(marks[0])
            elif channel.carried is not None:
                Loop(node).set_updated(node.outputs.index(self._marks[output]), marks[0])
            else:
                kind = marks[0].type.with_requires_grad(True)
                self._marks[output] = thread(node, *marks, kind=kind).output

    def _move(self, node: Node) -> None:
        op, depth = node.op, self._depths[node.output]
        if op is ops.concat:
            marks = [self._entering(node, at, depth) for at in range(len(node.inputs))]
        else:
            marks = [self._entering(node, 0, depth - depth_added(node))]
            marks += [self._entering(node, 1, depth - 1)] if op is ops.select_scatter else []
        with Builder(node):
            if op is ops.concat:
                moved = ops.concat(*marks, **node.attributes)
            elif op is ops.clone or op is ops.permute:
                moved = marks[0]
            elif op is ops.reshape:
                moved = ops.reshape(marks[0], node.output.sizes[:depth])
            elif op is ops.gather:
                moved = ops.gather(marks[0], on_device(node.inputs[1], CPU))
            else:
                moved = op(*marks, *node.args[len(marks) :])
        self._marks[node.output] = moved

    def _entering(self, user: Node, place: int, depth: int) -> Value:
        """The marks of an input. One that is no list is masked as a whole."""
        items = user.inputs[place]
        marks, sizes = self._marks.get(items), items.sizes[:depth]
        with Builder(user):
            if marks is None and not items.type.requires_grad:
                return filled(_mark_type(sizes), 0)
            if marks is None:
                items, marks = _made(items)
                user.set_input(place, items)
            return ops.expand(
                ops.reshape(marks, (*marks.sizes, *[1] * (depth - marks.rank))), sizes
            )


def _ends(channel: Channel) -> list[Value]:
    return [channel.output] if channel.carried is None else [channel.output, channel.carried]


def _mark_type(sizes: Sequence[Size]) -> TensorType:
    return TensorType(tuple(sizes), torch.float32, CPU)


def _made(item: Value) -> tuple[Value, Value]:
    kind = _mark_type(())
    types = [item.type, kind.with_requires_grad(item.type.requires_grad)]
    backward = build_block(
        [*types, *types, BOOL, BOOL], lambda gradient, uses, *_: [gradient, uses.item() > 0]
    )
    forward = build_block([item.type, *types], lambda tangent, *_: [tangent, None])
    result, mark = _insert(ITEM_MADE, [item, filled(kind, 0), item], types, [backward, forward])
    return result, mark


def _used(items: Value, marks: Value) -> Value:
    kind = items.type
    backward = build_block([kind, kind], lambda gradient, _: [gradient, filled(marks.type, 1)])
    forward = build_block([kind, marks.type, kind], lambda tangent, *_: [tangent])
    return _insert(ITEM_USED, [items, items, marks], [kind], [backward, forward])[0]


def _insert(role: str, inputs: list[Value], types: list[Any], blocks: list[Block]) -> list[Value]:
    attributes = {"name": role, "results": len(types), "role": role}
    return builder().insert(ops.custom_gradient, inputs, types, blocks, **attributes).outputs
