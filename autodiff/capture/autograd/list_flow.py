"""Which values of a graph hold the items of a long list, and how one list comes from another."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from autodiff.ir import ops
from autodiff.ir.control import channel_fed_by
from autodiff.ir.graph import Node, Value
from autodiff.ir.ordering import operands_first


class ListValues(NamedTuple):
    """What capture has noted. Nothing in the graph tells a list from a tensor that was stacked."""

    stacks: dict[Value, None]  # The lists that loops fill.
    tables: dict[Value, int]  # After each store, with how deeply the table is nested.
    picks: set[Value]  # Items and slices of lists.
    copies: dict[Value, None]  # Lists that were joined, reversed, flattened or filtered.


def depth_added(node: Node) -> int:
    """By an op that moves items: it may pick a row, flatten rows, or make a row of a list."""
    return node.output.rank - node.inputs[0].rank


class ListFlow:
    """Among the values that a gradient can reach.

    `depths` says how many leading dimensions of each count items. An item that is picked has 0.
    """

    def __init__(self, lists: ListValues, reached: Container[Value]) -> None:
        self._picks, self._copies, self._reached = lists.picks, lists.copies, reached
        self.depths: dict[Value, int] = {}
        stores = [value for value in lists.tables if value.op is ops.select_scatter]
        self.in_tables = set(filter(self._matters, stores))
        self._later: dict[Value, dict[Value, None]] = {}
        self.stacks = [stack for stack in lists.stacks if self._matters(stack)]
        self._spread([(store, lists.tables[store]) for store in stores])  # Before what fills them.
        self._spread([(stack, 1 + self._is_flattened(stack)) for stack in self.stacks])
        joins = [value.node for value in self._copies if value.node and value.op is ops.concat]
        self._spread([(join.output, join.attributes["dim"] + 1) for join in joins])

    def _matters(self, value: Value) -> bool:
        return value in self._reached and value.type.requires_grad

    def _spread(self, pending: list[tuple[Value, int]]) -> None:
        for value, depth in pending:
            if not self._matters(value) or depth <= self.depths.get(value, -1):
                continue
            self.depths[value], later = depth, self._later.setdefault(value, {})
            for result, new_depth in self._results(value, depth) if depth else ():
                if self._matters(result):
                    later[result] = None
                    pending.append((result, new_depth))
                    if value in self.in_tables and result.op is not ops.clone:
                        self.in_tables.add(result)

    def _results(self, rows: Value, depth: int) -> Iterator[tuple[Value, int]]:
        for user, place in rows.uses:
            if (channel := channel_fed_by(user, place)) is not None:
                if channel.node.op is not ops.grad_of:
                    yield channel.output, depth + channel.is_stack
                    yield from [(channel.carried, depth)] if channel.carried else ()
            elif user.op is ops.select_scatter and rows in self.in_tables:
                yield user.output, depth + place
            elif self.moves_items(user):
                if (new_depth := depth + depth_added(user)) or user.op is ops.select:
                    yield user.output, new_depth

    def moves_items(self, node: Node) -> bool:
        """As opposed to the rows of a tensor that the user stacked."""
        op, args = node.op, node.args
        if op is ops.clone:
            return True
        if op is ops.permute:
            depth = self.depths.get(node.inputs[0], 1)
            return tuple(args[1][:depth]) == tuple(range(depth))
        if op is ops.select or op is ops.window:
            return (node.output in self._picks or node.inputs[0] in self.in_tables) and args[1] == 0
        if op is ops.select_scatter:
            return node.output in self.in_tables
        if op is ops.concat:
            return node.output in self._copies
        if op is ops.flip:
            return node.output in self._copies and tuple(args[1]) == (0,)
        if op is ops.reshape and node.output.sizes == (1, *node.inputs[0].sizes):
            return all(
                user.op is ops.concat and self.moves_items(user) for user in node.output.users
            )
        if op is ops.reshape:
            return node.output in self._copies and node.output.rank == node.inputs[0].rank - 1
        return op is ops.gather and node.output in self._copies

    def _is_flattened(self, stack: Value) -> bool:
        """Whether each step adds several items."""
        return any(
            depth_added(user) < 0 or self._is_flattened(user.output)
            for user in stack.users
            if user.op in (ops.reshape, ops.flip, ops.clone) and self.moves_items(user)
        )

    def is_divided(self, family: Iterable[Value]) -> bool:
        """Whether any op takes only some of the items."""
        return any(value.op in (ops.select, ops.window, ops.gather) for value in family)

    def after(self, value: Value) -> list[Value]:
        """The value, and all that its items are moved to."""
        return operands_first([value], lambda each: list(self._later[each]))

    def families(self) -> Iterator[list[Value]]:
        """The values between which items move."""
        beside = {value: list(later) for value, later in self._later.items()}
        for value, later in self._later.items():
            for result in later:
                beside[result].append(value)
        seen: set[Value] = set()
        found = (operands_first([value], beside.__getitem__, seen) for value in self.depths)
        return filter(None, found)
