"""Which items of a long list are sure to be used. If all are, they need no marks."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from autodiff.capture.autograd.list_flow import ListFlow, depth_added
from autodiff.ir import ops
from autodiff.ir.control import Channel, Loop, channel_fed_by, channel_of, channels
from autodiff.ir.graph import Block, Node, Value
from autodiff.ir.ops.registry import PRODUCT, VIEW
from autodiff.ir.ordering import operands_first
from autodiff.ir.sizes import Size
from autodiff.passes.gradient_flow import GradientReach, upstream_of
from autodiff.passes.loops.rows import linear_in_index

_BOUNDED_SLOPE = {
    *(ops.add, ops.sub, ops.mul, ops.neg, ops.sum, ops.concat, ops.to, ops.clone),
    *(ops.tanh, ops.sigmoid, ops.relu),
}

_Use = tuple[Node, int]  # A node, and which of its inputs.
_Run = tuple[Size, Size]  # Where it starts and stops.


class _SureRows(NamedTuple):
    """The rows of a stack that get a gradient whenever one does."""

    runs: frozenset[_Run]
    is_whole: bool
    has_last: bool


def _in_all(uses: Iterable[_SureRows], length: Size) -> _SureRows:
    """For a list that goes one of several ways."""
    uses = list(uses)
    is_whole, has_last = all(use.is_whole for use in uses), all(use.has_last for use in uses)
    if len(uses) == 1 and not is_whole:
        return uses[0]
    runs = [(0, length)] if is_whole else [(length - 1, length)] if has_last else []
    return _SureRows(frozenset(runs), is_whole, has_last)


class ListUses:
    """In a backward pass that starts from all of the `roots`."""

    def __init__(self, flow: ListFlow, roots: Collection[Value]) -> None:
        self._flow, self._roots, self._reached = flow, set(roots), upstream_of(roots)
        self._uses: dict[Value, _SureRows] = {}

    def needs_marks(self, family: list[Value]) -> bool:
        flow, members = self._flow, {value for value in family if value in self._reached}
        if cells := members & flow.in_tables:
            return self._table_needs_marks(cells)
        if any(map(self._stack_needs_marks, members.intersection(flow.stacks))):
            return True
        return self._may_leave_out_an_item([x for x in members if x.op is ops.concat])

    def _may_leave_out_an_item(self, joins: list[Value]) -> bool:
        """Of the separate tensors that were copied into these lists, so as to be indexed."""
        is_used: dict[Value, bool] = {}
        for join in joins:
            assert join.node is not None
            at_most, use = join.block.graph.facts.proves_at_most, self._use_of(join)
            end: Size = 0
            for part in join.node.inputs:
                start, end = end, end + part.sizes[0]
                if part.type.requires_grad and part not in self._flow.depths:
                    item = part.node.inputs[0] if part.node and part.op is ops.reshape else part
                    is_read = any(at_most(a, start) and at_most(end, b) for a, b in use.runs)
                    is_used[item] = is_used.get(item) or use.is_whole or is_read
        return not all(used or self._has_other_uses(item) for item, used in is_used.items())

    def _has_other_uses(self, item: Value) -> bool:
        uses = (use for use in item.uses if use[0].op not in (ops.reshape, ops.concat))
        return any(self._sends_gradient(*use) for use in uses)

    def _stack_needs_marks(self, stack: Value) -> bool:
        if (use := self._use_of(stack)).is_whole:
            return False
        # Marks would keep the products for the weights' gradients in the loop.
        return not (use.has_last and _follows_the_state(stack))

    def _table_needs_marks(self, cells: set[Value]) -> bool:
        """Marks would slow down dynamic programming, so all its cells count as leading to the last.

        To prove that takes the arithmetic of its subscripts.
        """
        flow = self._flow
        stores = {value for value in cells if value.op is ops.select_scatter}
        items = [store.node.inputs[1] for store in stores if store.node and flow.depths[store] == 1]
        if cells.isdisjoint(upstream_of(items)):
            return True
        for table in (value for value in cells if value.op is ops.loop):
            if stores.isdisjoint(flow.after(table)):
                uses = [self._use_of(table)]
                uses += [self._use_of_rows(table)] if flow.depths[table] > 1 else []
                if not all(use.has_last for use in uses):
                    return True
        return False

    def _use_of(self, rows: Value) -> _SureRows:
        if rows in self._uses:
            return self._uses[rows]
        # A list that a loop carries leads back to itself. It is supposed whole, then less so.
        supposed, known = _in_all([], rows.sizes[0]), len(self._uses)
        while rows.node is None:
            self._uses[rows] = supposed
            found = _in_all([supposed, self._find_use(rows)], rows.sizes[0])
            if found == supposed:
                return found
            supposed, self._uses = found, dict(itertools.islice(self._uses.items(), known))
        self._uses[rows] = use = self._find_use(rows)
        return use

    def _find_use(self, rows: Value) -> _SureRows:
        at_most, length = rows.block.graph.facts.proves_at_most, rows.sizes[0]
        readers = [(user, at) for user, at in rows.uses if self._sends_gradient(user, at)]
        if len(readers) > 1 or self._goes_round(rows):
            readers = [reader for reader in readers if not self._skips_last_step(*reader)]
        sure = self._on_every_path(readers, rows.block) if len(readers) > 1 else readers
        runs = {run for reader in sure for run in self._runs_read(*reader)}
        if readers and not any(self._passes_on(*reader) for reader in readers):
            runs = {(0, length)}
        ends: list[Size] = [0]
        for end in ends:  # Peeled steps read runs that follow each other.
            ends += {stop for start, stop in runs if at_most(start, end)}.difference(ends)
        is_whole = any(at_most(length, end) for end in ends)
        has_last = is_whole or any(stop == length and start != stop for start, stop in runs)
        return _SureRows(frozenset(runs), is_whole, has_last)

    def _on_every_path(self, readers: list[_Use], block: Block) -> list[_Use]:
        """Those that get a gradient whichever way the branches of `block` and those within go."""
        around = set(block.enclosing())
        nests = {user: [user, *_inside(user, around)] for user, _ in readers}
        outputs = {value: value for nest in nests.values() for value in nest[-1].outputs}
        ends = [x for at, x in enumerate(block.results) if self._sends_gradient(block.end, at)]
        sure = GradientReach(block, outputs, must=True).of(*ends, *self._roots)

        def is_sure(nest: list[Node]) -> bool:
            is_used = nest[-1].op is ops.list_construct or not nest[-1].outputs
            is_used = is_used or not sure.isdisjoint(nest[-1].outputs)
            return is_used and all(node.op is not ops.if_ for node in nest)

        return [(user, at) for user, at in readers if is_sure(nests[user])]

    def _use_of_rows(self, lists: Value) -> _SureRows:
        """For a list of lists: within each row that is used at all."""
        flow = self._flow
        later = (value for value in flow.after(lists) if value in self._reached)
        rows = [x for x in later if x.op in (ops.select, ops.reshape) and x.rank == lists.rank - 1]
        uses = [self._use_of(row) for row in rows]
        if any(row.op is ops.reshape for row in rows):  # Its last item is not that of each row.
            uses = [use._replace(runs=frozenset(), has_last=use.is_whole) for use in uses]
        return _in_all(uses, lists.sizes[1])

    def _skips_last_step(self, user: Node, place: int) -> bool:
        """Whether each step hands the list on, and only the next step uses it."""
        channel = channel_fed_by(user, place)
        return bool(channel and user is not channel.node and channel.output not in self._reached)

    def _goes_round(self, rows: Value) -> bool:
        """Whether a step hands on items that it was given."""
        given = (channel.carried for use in rows.uses if (channel := channel_fed_by(*use)))
        return any(x in self._flow.depths and rows in self._flow.after(x) for x in given if x)

    def _sends_gradient(self, user: Node, place: int) -> bool:
        if (channel := channel_fed_by(user, place)) is not None:
            return channel.output in self._reached or channel.carried in self._reached
        if not user.outputs or user.op is ops.list_construct:
            return user.inputs[place] in self._roots
        return any(value in self._reached for value in user.outputs)

    def _passes_on(self, user: Node, place: int) -> bool:
        if (channel := channel_fed_by(user, place)) is not None:
            return channel.output in self._flow.depths or channel.carried in self._flow.depths
        return self._flow.moves_items(user) and user.output in self._flow.depths

    def _use_beyond(self, channel: Channel, user: Node, length: Size) -> _SureRows:
        if channel.is_stack:
            return self._use_of_rows(channel.output)
        is_entering = user is channel.node and Loop(user).always_runs
        ends = [channel.carried] if is_entering else [channel.carried, channel.output]
        return _in_all((self._use_of(end) for end in ends if end and end in self._reached), length)

    def _runs_read(self, user: Node, place: int) -> Iterator[_Run]:
        rows, args = user.inputs[place], user.args
        length, at_most = rows.sizes[0], rows.block.graph.facts.proves_at_most
        if not self._passes_on(user, place):
            yield 0, length
            return
        if (channel := channel_fed_by(user, place)) is not None:
            yield from self._use_beyond(channel, user, length).runs
            return
        if user.op is ops.select:
            if not isinstance(args[2], Value):
                yield args[2], args[2] + 1
            elif (run := self._run_of_a_loop(user)) is not None:
                yield run
            return
        if depth_added(user) > 0:
            yield from self._use_of_rows(user.output).runs
            return
        use = self._use_of(user.output)
        runs = [(0, user.output.sizes[0])] if use.is_whole else use.runs
        if user.op is ops.concat and user.attributes["dim"] == 0:
            before = sum(part.sizes[0] for part in user.inputs[:place])
            for start, stop in runs:
                first, end = start - before, stop - before
                yield (0 if at_most(first, 0) else first), (length if at_most(length, end) else end)
        elif user.op is ops.flip:
            yield from ((length - stop, length - start) for start, stop in runs)
        elif user.op is ops.window and args[4] == 1:
            yield from ((args[2] + start, args[2] + stop) for start, stop in runs)
        elif user.op is ops.window:
            if use.has_last:
                last = args[2] + (args[3] - 1) * args[4]
                yield last, last + 1
        elif user.op is ops.gather:
            if use.is_whole and _is_made_in_arms(rows):
                yield 0, length
        elif user.op is ops.reshape:
            if use.is_whole:
                yield 0, length
        elif user.op is not ops.select_scatter:
            yield from runs

    def _run_of_a_loop(self, pick: Node) -> _Run | None:
        """The rows that a loop picks one after another, if each of its steps uses its own."""
        assert pick.block is not None
        owner = pick.block.node
        if owner is None or owner.op is not ops.loop or not (loop := Loop(owner)).is_counted:
            return None
        stride, first = linear_in_index(loop, pick.inputs[2]) or (0, 0)
        if stride not in (1, -1) or not self._is_used_in_every_step(loop, pick.output):
            return None
        return (first, first + loop.trips) if stride == 1 else (first - loop.trips + 1, first + 1)

    def _is_used_in_every_step(self, loop: Loop, value: Value) -> bool:
        reach = GradientReach(loop.body, {x: x for x in (value, *loop.carried)}, must=True)
        live = [each for each in channels(loop.node) if each.output in self._reached]
        uses = {each: self._use_of(each.output) for each in live if each.is_stack}
        whole = {each for each, use in uses.items() if use.is_whole}
        last = {
            each for each in live if not each.is_stack or (uses[each].has_last and not loop.reverse)
        }
        steps = _steps_back(loop, reach, whole | last, whole)
        return all(value in reach.of(*_results(step)) for step in steps)


def _results(step: Iterable[Channel]) -> list[Value]:
    return [result for channel in step for result in channel.results]


def _steps_back(
    loop: Loop, reach: GradientReach, last: set[Channel], in_all: set[Channel]
) -> list[set[Channel]]:
    """The channels that get a gradient in each step from the last, until they repeat."""
    steps, now = [], last
    while now not in steps:
        steps.append(now)
        reached = reach.of(*_results(now))
        now = in_all | {each for each in channels(loop.node) if each.carried in reached}
    return steps


def _inside(user: Node, around: set[Node]) -> list[Node]:
    """The loops and branches that hold the node, from the innermost, up to those `around`."""
    assert user.block is not None
    return [node for node in user.block.enclosing() if node not in around]


def _is_made_in_arms(rows: Value) -> bool:
    """Whether a branch keeps the steps that add no item from the gradient of their filler."""
    while rows.node is not None and rows.op in (ops.flip, ops.clone):
        rows = rows.node.inputs[0]
    channel = channel_of(rows)
    return channel is not None and channel.is_stack and channel.sources[0].op is ops.if_


def _follows_the_state(stack: Value) -> bool:
    """Whether each item is a tame function of what the last one sends a gradient to in its step."""
    channel = channel_of(stack)
    assert channel is not None
    if (loop := Loop(channel.node)).reverse:
        return False

    def makers(values: Any) -> list[Node]:
        return [value.node for value in values if value.node and value.block is loop.body]

    def ancestors(values: Any) -> set[Node]:
        return set(operands_first(makers(values), lambda node: makers(node.operands())))

    reach = GradientReach(loop.body, {x: x for x in loop.carried}, must=True)
    _, *earlier = _steps_back(loop, reach, {channel}, set())
    state = set.intersection(*(ancestors(_results(step)) for step in earlier))
    return all(
        loop.index not in node.inputs
        and (node.op in _BOUNDED_SLOPE or not node.op.traits.isdisjoint((PRODUCT, VIEW)))
        for node in ancestors(channel.results) - state
    )
