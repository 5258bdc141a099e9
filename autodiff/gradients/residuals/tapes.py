"""How the reverse pass gets the forward values that it reads: saved, taped or computed again.

One minimum cut decides for all depths at once. A kept value leaves a loop as a stack and an arm
as one more output of its branch, and is read back in the block that mirrors its own.
"""

from collections.abc import Container, Iterable, Sequence, Set
from typing import NamedTuple

from autodiff.gradients.residuals import costs
from autodiff.gradients.residuals.undo import UndoLog, possible_logs
from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.control import Loop, hand_out
from autodiff.ir.estimates import estimate
from autodiff.ir.graph import Block, Node, Value, nested_nodes
from autodiff.ir.ops.registry import CONSTANT, INLINE, POINTWISE, PRODUCT, VIEW
from autodiff.ir.ordering import operands_first
from autodiff.ir.shorthands import padded_to
from autodiff.ir.sizes import Size, Symbol, size_max, substitute, symbols_of, upper_bound
from autodiff.ir.symbols import symbols_defined, symbols_used
from autodiff.ir.types import TensorType, Type, symbols_in
from autodiff.passes.min_cut import NEVER, choose_recomputed
from autodiff.passes.patterns import SLICE_OF
from autodiff.passes.segments import can_run_again, is_inside_segment

_TABLE_SHARE = 4  # A loop that writes less than one part in so many of a buffer fills a table.
# Their gradients read no tensor.
_MOVING = (*SLICE_OF, ops.scatter_put, ops.scatter_add, ops.add, ops.full, ops.zero_unless)


class Reverse(NamedTuple):
    """What a sweep emitted, and the forward block that each of its blocks mirrors."""

    nodes: Sequence[Node]
    mirrors: dict[Block, Block]

    def mirrored(self, nodes: Iterable[Node]) -> list[Block]:
        """The forward blocks that the blocks of these nodes mirror."""
        return [self.mirrors[b] for node in nodes for b in node.blocks if b in self.mirrors]


def owner_of(block: Block) -> Node:
    assert block.node is not None
    return block.node


def _existing_exits(block: Block, value: Value) -> list[Value]:
    """The outputs of its loop or branch by which `value` already leaves `block`."""
    node = owner_of(block)
    if node.op is ops.loop:
        inner, outer = Loop(node).stacked, Loop(node).stacks
    else:
        inner, outer = block.results, node.outputs
    return [output for result, output in zip(inner, outer, strict=True) if result is value]


def has_snapshots(block: Block) -> bool:
    return block.node is not None and bool(block.node.attributes.get("snapshots"))


def _picks(value: Value) -> list[Value]:
    """What reductions and the like make of `value`, or of a view of it."""
    found = []
    for user in value.users:
        for output in user.outputs:
            if VIEW in user.op.traits:
                found += _picks(output)
            elif user.op.traits.isdisjoint((INLINE, PRODUCT)):
                found.append(output)
    return found


class Tapes:
    """The forward values that are kept. It serves any number of reverse passes over one graph.

    The values of `top` are kept in `saved`, and those in `free` cost nothing. With no `top`, the
    reverse pass stands where it can read all but the values inside loops and branches.
    """

    def __init__(self, top: Block | None = None, free: Container[Value] = ()) -> None:
        self.top, self.free = top, free
        self.saved: dict[Value, None] = {}
        self.exits: dict[Value, Value] = {}  # From a value in a block to the output that holds it.
        # A carried value that is read from the stack of the previous steps' results.
        self.lagging: dict[Value, Value] = {}
        # For each mirrored block, the exits of the sizes that it binds.
        self.symbols: dict[Block, dict[Symbol, Value]] = {}
        self.logs: dict[Value, UndoLog] = {}  # For each version of a buffer that could have one.
        self._replayed: set[Node] = set()  # Loops and branches that the reverse pass runs again.
        self._needed: dict[Value, None] = {}
        self._work = costs.RecomputeCosts([])

    def is_distant(self, value: Value) -> bool:
        """Whether this is a forward value that a reverse pass cannot simply name."""
        block = value.block
        return (block is self.top or block in self.symbols) and value.op is not CONSTANT

    def extend(self, reverse: Reverse) -> list[Value]:
        """Keep what `reverse` needs beyond what is kept already. Returns what it reads."""
        nodes = nested_nodes(reverse.nodes)
        mirrored = reverse.mirrored(nodes)
        for block in mirrored:
            self._enter(block)
        read = [value for node in nodes for value in node.inputs if self.is_distant(value)]
        replayed = [node for node in map(owner_of, mirrored) if self._runs_again(node)]
        again = [value for node in replayed for value in node.operands()]
        needed = dict.fromkeys([*read, *filter(self.is_distant, again)])
        self._needed.update(needed)
        self._work = costs.RecomputeCosts(nodes)
        recomputed = choose_recomputed(needed, self._save_cost, self._recompute_cost)
        self._keep_all(self._leaves(needed, recomputed))
        return [*read, *(log.final for block in mirrored for log in self.logs_of(block))]

    def logs_of(self, block: Block) -> list[UndoLog]:
        """Those that are in use, of the buffers that a loop's body carries."""
        return [self.logs[value] for value in block.parameters if self.is_undone(value)]

    def is_undone(self, value: Value) -> bool:
        return value in self.logs and bool(self.logs[value].olds) and value not in self.exits

    def saved_for(self, reverse: Reverse) -> list[Value]:
        """Those of the saved values that `reverse` is supplied from."""
        nodes = nested_nodes(reverse.nodes)
        mirrored = reverse.mirrored(nodes)
        read = [value for node in nodes for value in node.inputs]
        read += [outer for block in mirrored for outer in self.symbols[block].values()]
        read += [
            value for block in mirrored for log in self.logs_of(block) for value in log.sources
        ]
        read += [
            v for block in mirrored if has_snapshots(block) for v in owner_of(block).operands()
        ]
        seen = set(operands_first(read, lambda v: self.sources(v) if self.is_distant(v) else ()))
        return [value for value in self.saved if value in seen]

    def sources(self, value: Value) -> Sequence[Value]:
        """What a reverse pass makes `value` from."""
        if value in self.saved or self._is_implied(value):
            return ()
        if value in self.exits:
            return [self.exits[value]]
        if self.is_undone(value):
            return self.logs[value].sources
        if value in self.lagging:
            loop = Loop(owner_of(value.block))
            return [self.lagging[value], loop.initials[loop.carried.index(value)]]
        assert value.node is not None, f"{value} is needed, but was not kept"
        return value.node.operands()

    def _enter(self, block: Block) -> None:
        """Note a mirrored block, after those that enclose it."""
        if block in self.symbols:
            return
        node = owner_of(block)
        parent = node.block
        assert parent is not None
        if parent in self.symbols:
            # Its tapes cannot be kept for every step round it, so it runs again to fill them.
            varies = self.symbols[parent].keys() & symbols_used(node)
            if (varies and not self._is_better_padded(node, varies)) or _tapes_only_carried(parent):
                self._replayed.add(node)
        numbers = {
            symbol: inner.inputs[0]
            if inner.op is ops.bind_size
            else block.graph.constant(symbol.size)
            for inner in block.nodes
            for symbol in sorted(symbols_defined(inner), key=lambda symbol: symbol.order)
        }
        index = Loop(node).index if node.op is ops.loop else None
        self.symbols[block] = {
            symbol: value if value is index else self._exit(block, value)
            for symbol, value in numbers.items()
        }
        if index and not (node.segment or _tapes_only_carried(block) or has_snapshots(block)):
            logs = (log for log in possible_logs(Loop(node)) if self._is_worth_logging(log))
            self.logs.update((version, log) for log in logs for version in log.versions)

    def _is_better_padded(self, node: Node, varying: Set[Symbol]) -> bool:
        """Whether a loop fills a table, all of which would be kept for each run to start from."""
        if node.op is not ops.loop or node.block is None or not Loop(node).is_counted:
            return False
        if any(self._most(symbol.size, node.block) is None for symbol in varying):
            return False
        loop = Loop(node)
        steps = self._most(loop.trips, node.block)
        table = max(map(_elements, loop.carried), default=0)
        if steps is None or table <= _TABLE_SHARE * estimate(steps):
            return False
        large = (
            inner
            for inner in loop.body.walk()
            if _TABLE_SHARE * estimate(steps) * max(map(_elements, inner.outputs), default=0)
            > table
            if VIEW not in inner.op.traits and not inner.blocks
        )
        return all(inner.op in _MOVING for inner in large)

    def _is_worth_logging(self, log: UndoLog) -> bool:
        return self._log_cost(log) < costs.save_cost(log.versions[0])

    def _log_cost(self, log: UndoLog) -> int:
        """The final buffer is also copied for the reverse loop to write to."""
        tapes = sum(self._tape_cost(write.new) for write in log.writes)
        return tapes + 2 * costs.save_cost(log.final)

    def _most(self, size: Size, block: Block) -> Size | None:
        """What the size never exceeds, whatever the block binds in each of its runs."""
        bound, node = self.symbols[block], owner_of(block)
        steps: dict[Symbol, Size] = {}
        if node.op is ops.loop:
            step = Symbol("step", 0, Loop(node).trips - 1).size
            steps = {symbol: step for symbol, source in bound.items() if source.block is block}
        return upper_bound(substitute(size, steps), {*bound, *symbols_of(*steps.values())})

    def _padded_type(self, value: Value) -> Type | None:
        """A type with room for `value` in every run of its block, if there is one."""
        block, kind = value.block, value.type
        bound, node = self.symbols[block], owner_of(block)
        if bound.keys().isdisjoint(symbols_in(kind)):
            return kind
        if not isinstance(kind, TensorType):
            return None
        room = [self._most(size, block) for size in kind.sizes]
        sizes = [size_max(size, 0) for size in room if size is not None]
        from_data = {symbol for symbol in symbols_of(*sizes) if symbol.hint is None}
        if len(sizes) < kind.rank or (from_data and not from_data <= symbols_used(node)):
            return None
        return kind.with_sizes(sizes)

    def _tape_cost(self, value: Value) -> int:
        padded = self._padded_type(value) if value.block in self.symbols else value.type
        return NEVER if padded is None else costs.save_cost(value, padded)

    def _runs_again(self, node: Node) -> bool:
        """Whether the reverse pass needs all the operands of this loop or branch."""
        return node in self._replayed or has_snapshots(node.blocks[0]) or self._is_in_segment(node)

    def _is_in_segment(self, node: Node) -> bool:
        if not node.segment or node.block is None or symbols_defined(node):
            return False
        return (node.block is self.top or node.block in self.symbols) and can_run_again(node)

    def _is_transient(self, value: Value) -> bool:
        """Whether it is never kept, since its segment is computed again."""
        node = value.node
        if node is None or not isinstance(value.type, TensorType) or self.is_kept(value):
            return False
        if not self._is_in_segment(node) or not is_inside_segment(value):
            return False
        # A maximum that is saved would not be found in an operand that is computed again.
        return not self._work.must_match(node) or all(map(self._is_transient, _picks(value)))

    def _is_implied(self, value: Value) -> bool:
        """An index, a bound size and a snapshot are known in the mirror without being kept."""
        block = value.block
        if value.node is None and block is not self.top:
            return value is Loop(owner_of(block)).index or has_snapshots(block)
        return value.op is ops.bind_size

    def is_kept(self, value: Value) -> bool:
        is_taped = value in self.exits or value in self.lagging or self.is_undone(value)
        return is_taped or value in self.saved

    def _save_cost(self, value: Value) -> int:
        if not self.is_distant(value) or self._is_implied(value) or self.is_kept(value):
            return 0
        block = value.block
        if value.node in self._replayed:
            return NEVER
        if self._is_transient(value):
            return NEVER
        if block is self.top:
            return 0 if value in self.free else costs.save_cost(value)
        if self._has_free_exit(value):
            return 0
        if value.node is not None and _tapes_only_carried(block):
            return NEVER
        if value in self.logs:
            return self._log_cost(self.logs[value])
        if not self.symbols[block].keys().isdisjoint(symbols_in(value.type)):
            # Work on all the steps so far is done again, or its tapes would be quadratic.
            return self._tape_cost(value) if _is_read_from_buffer(value) else NEVER
        return costs.save_cost(value)

    def _recompute_cost(self, node: Node) -> int:
        if node in self._replayed:
            return 0
        # Computing a segment's result again would bring all its values back before their turn.
        if node.op is ops.clone and self._is_transient(node.inputs[0]):
            return self._work.of(node) if is_inside_segment(node.output) else costs.LAST_RESORT
        return self._work.of(node)

    def _has_free_exit(self, value: Value) -> bool:
        """Whether it leaves its block anyway, by an output that costs nothing more."""
        outer = self._usable_exit(value.block, value)
        return outer is not None and (outer in self._needed or not self._save_cost(outer))

    def _usable_exit(self, block: Block, value: Value) -> Value | None:
        """The tapes of a segment's loop all come from its second run, so that they agree."""
        is_rerun = self._is_in_segment(owner_of(block))
        exits = _existing_exits(block, value)
        return next((outer for outer in exits if not is_rerun or self._is_transient(outer)), None)

    def _leaves(self, needed: Iterable[Value], recomputed: set[Node]) -> dict[Value, None]:
        """The values to keep, so that the `recomputed` nodes can make all that is needed."""
        leaves: dict[Value, None] = {}
        seen: set[Value] = set()
        pending = list(needed)[::-1]
        while pending:
            value = pending.pop()
            if value in seen or not self.is_distant(value) or self._is_implied(value):
                continue
            seen.add(value)
            is_made = value.node in recomputed or self._is_transient(value)
            if is_made and value.node and self._save_cost(value):
                pending += value.node.operands()
            elif self._save_cost(value) >= NEVER:
                raise NotImplementedError(f"{value} can be neither saved nor computed again")
            else:
                leaves[value] = None
        return leaves

    def _keep_all(self, leaves: dict[Value, None]) -> None:
        for value in leaves:
            if not self.is_kept(value) and (value in self.logs or not self._lag(value, leaves)):
                self._keep(value)

    def _start_log(self, log: UndoLog) -> None:
        log.olds = [write.read_old() for write in log.writes]
        self._keep(log.final)
        for old in log.olds:
            self._tape(old)
        pending = [value for write in log.writes for value in write.positions]
        for value in pending:  # Arithmetic on the index is done again, so kernels see its range.
            if not self.is_distant(value) or self._is_implied(value) or self.is_kept(value):
                continue
            if value.node and POINTWISE in value.node.op.traits:
                pending += value.node.inputs
            else:
                self._keep(value)

    def _lag(self, value: Value, leaves: Container[Value]) -> bool:
        """Read a carried tensor off the tape of its next value, if that is kept anyway."""
        block = value.block
        if value.node is not None or block is self.top or not isinstance(value.type, TensorType):
            return False
        loop = Loop(owner_of(block))
        at = loop.carried.index(value)
        initial, updated = loop.initials[at], loop.updated[at]
        if updated.node is None or updated.block is not block:
            return False
        if updated.node in self._replayed or _tapes_only_carried(block):
            return False
        if self._is_transient(updated):
            return False
        if updated not in leaves and not self._has_free_exit(updated):
            return False
        self._keep(updated)
        self.lagging[value] = self.exits[updated]
        if initial not in self._needed:
            self._keep(initial)
        return True

    def _keep(self, value: Value) -> None:
        if not self.is_distant(value) or self.is_kept(value) or value.node in self._replayed:
            return
        if self._is_transient(value):
            return
        if value.block is self.top:
            self.saved[value] = None
        elif value in self.logs:
            self._start_log(self.logs[value])
        else:
            self._tape(value)

    def _tape(self, value: Value) -> None:
        kind, padded = self._padded_type(value), value
        if isinstance(kind, TensorType) and kind != value.type:
            with Builder(value.block):
                padded = padded_to(value, kind.sizes)
        self.exits[value] = self._exit(value.block, padded)

    def _exit(self, block: Block, value: Value) -> Value:
        outer = self._usable_exit(block, value) or hand_out(block, value)
        self._keep(outer)
        return outer


def _elements(value: Value) -> int:
    return estimate(value.type.numel) if isinstance(value.type, TensorType) else 0


def _is_read_from_buffer(value: Value) -> bool:
    while value.node is not None and VIEW in value.node.op.traits:
        value = value.node.inputs[0]
    writes = *SLICE_OF, ops.scatter_put, ops.scatter_add, ops.loop, ops.if_
    return value.node is None or value.op is ops.gather or value.op in writes


def _tapes_only_carried(block: Block) -> bool:
    return bool(owner_of(block).attributes.get("recompute"))
