"""Gradients with respect to an item of a list that capture holds as a row of a stack.

The row is a copy, made after the item's other uses, so their share of the gradient passes it by.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autodiff.capture.autograd.list_flow import ListValues
from autodiff.capture.autograd.unused_items import mask_unused_items, masked_for_now
from autodiff.capture.memory.path_dependent.aliases import Aliased
from autodiff.capture.memory.storage import Storage
from autodiff.ir import ops
from autodiff.ir.builder import Builder, builder
from autodiff.ir.control import channel_of
from autodiff.ir.graph import Value
from autodiff.ir.ordering import operands_first

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer


class Origin(NamedTuple):
    values: frozenset[Value]  # What eager might have computed from the very items.
    feeds: bool  # Whether the loop that made the items also used them.


class ItemGradients:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._origins: dict[Storage, Origin] = {}
        self._lists = ListValues({}, {}, set(), {})

    def looped(self, tensors: Iterable[Any], outputs: Sequence[Value], feeds: bool) -> None:
        """The tensors hold what a loop with these outputs listed."""
        self._record(tensors, Origin(frozenset(outputs), feeds))

    def listed(self, stacks: Sequence[Any], outputs: Sequence[Value], feeds: bool) -> None:
        """As `looped`, for outputs that were reversed, flattened or filtered to make a list."""
        self.looped(stacks, outputs, feeds)
        for value in map(self._tracer.value_of, stacks):
            while value not in outputs and value.node is not None and value.node.inputs:
                self._lists.copies[value] = None
                value = value.node.inputs[0]
            if (channel := channel_of(value)) is not None and channel.is_stack:
                self._lists.stacks[value] = None

    def stored(self, table: torch.Tensor, depth: int) -> None:
        """An item has just been put in this table, of lists within `depth` - 1 others."""
        self._lists.tables[self._tracer.value_of(table)] = depth

    def picked(self, parts: Iterable[torch.Tensor]) -> None:
        """These are an item or a slice of a list, and not of a tensor that the user stacked."""
        self._lists.picks.update(map(self._tracer.value_of, parts))

    def mask_unused(self) -> None:
        """Call it on the finished graph."""
        if self._may_have_unused:
            graph = self._tracer.graph
            # For `trace` the results stand in a list. A custom gradient can be differentiated too.
            listed, custom = (
                [value for node in graph.walk() if node.op is op for value in node.operands()]
                for op in (ops.list_construct, ops.custom_gradient)
            )
            results = filter(_may_carry_gradient, dict.fromkeys([*graph.outputs, *listed]))
            with Builder(graph.block):
                mask_unused_items(self._lists, [[result, *custom] for result in results])

    @contextlib.contextmanager
    def masking_unused(self, outputs: Sequence[Value]) -> Iterator[Sequence[Value]]:
        """While the gradient of the outputs is emitted. Gives the values to start it from."""
        if not self._may_have_unused:
            yield outputs
            return
        reader = builder().insert(ops.list_construct, outputs, [])
        with masked_for_now(self._lists, outputs):
            starts = list(reader.inputs)
            reader.erase()
            yield starts

    @property
    def _may_have_unused(self) -> bool:
        stacks, tables, picks, copies = self._lists
        return bool(tables or (stacks and (picks or copies)))

    def copied(self, stacks: Sequence[Any], sources: Sequence[torch.Tensor]) -> None:
        self._lists.copies.update(dict.fromkeys(map(self._tracer.value_of, stacks)))
        origins = [origin for source in sources if (origin := self._origin(source))]
        values = frozenset(map(self._tracer.value_of, sources))
        values = values.union(*(origin.values for origin in origins))
        self._record(stacks, Origin(values, any(origin.feeds for origin in origins)))

    def _record(self, tensors: Iterable[Any], origin: Origin) -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor):
                self._origins[self._tracer.storage_of(tensor)] = origin

    def _origin(self, tensor: Any) -> Origin | None:
        is_tensor = isinstance(tensor, torch.Tensor)
        return self._origins.get(self._tracer.storage_of(tensor)) if is_tensor else None

    def check_gradient(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Raise `Aliased` if the outputs may depend on one of the inputs by another name."""
        for target in inputs:
            if (origin := self._origin(target)) is None:
                continue
            ends = [self._tracer.value_of(x) for x in outputs if isinstance(x, torch.Tensor)]
            passed = operands_first(ends, taped_operands, {self._tracer.value_of(target)})
            if any(_may_carry_gradient(value) for value in origin.values.intersection(passed)):
                raise Aliased("`torch.autograd.grad` is taken for an item of a long list")

    def check_hook(self, tensor: Any) -> None:
        if self._origin(tensor) is not None:
            raise Aliased("a hook is put on an item of a long list")

    def feeds(self, stack: torch.Tensor) -> bool:
        """Whether anything else was computed from the items, so far."""
        if (origin := self._origin(stack)) is None:
            return False
        value = self._tracer.value_of(stack)
        return value.type.requires_grad and bool(origin.feeds or value.uses)


def taped_operands(value: Value) -> list[Value]:
    return value.node.operands() if value.node and _may_carry_gradient(value) else []


def _may_carry_gradient(value: Value) -> bool:
    return bool(getattr(value.type, "requires_grad", False))
