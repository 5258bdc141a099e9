"""`vmap`: nodes that were written for one row, emitted again for a batch of rows.

Plain nodes follow `batching.py`. Where rows disagree about a branch or a trip count, all of them
run it under a mask. What has no rule, or has sizes that differ by row, runs in a loop over rows.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from autodiff.ir import ops
from autodiff.ir.builder import Builder, build_block, builder, facts
from autodiff.ir.cloning import copy_node, look_up
from autodiff.ir.control import (
    UNBOUNDED,
    If,
    Loop,
    branch,
    channels,
    counted_loop,
    has_channels,
    insert_branch,
    insert_loop,
    stack_type,
)
from autodiff.ir.graph import Block, Graph, Node, Value, nested_nodes
from autodiff.ir.ops.registry import CONSTANT, PRODUCT, PURE
from autodiff.ir.shorthands import filled, move_dim, pad_with
from autodiff.ir.sizes import Size, Symbol
from autodiff.ir.symbols import own_symbols, symbols_defined, symbols_used
from autodiff.ir.types import BOOL, CPU, INT, ScalarType, TensorType, Type, is_complete, symbols_in
from autodiff.passes.batching import (
    Batched,
    all_rows,
    batching_rule,
    in_any_row,
    on_device,
    one_row,
    with_rank,
)
from autodiff.passes.conditional_work import (
    Uses,
    add_use_flag,
    can_be_repeated,
    surely_reached,
    taped_values,
    uses_in,
    work_for,
)
from autodiff.passes.gradient_flow import can_have_gradient
from autodiff.passes.loops.analysis import ON_UNDEFINED, cannot_fail
from autodiff.passes.patterns import is_plain

Operand: TypeAlias = Value | Batched

_REPEATABLE = (ops.assert_, ops.bind_size)
_WRITES = (ops.select_scatter, ops.window_scatter)


class Batch(NamedTuple):
    """The rows that are being computed."""

    size: Size
    # The random draws that differ by row. Each is made for `total` rows, and ours are `numbers` of
    # those, so a row's draw is the same in any chunk, and wherever it is recomputed.
    draws: Container[Node] = ()
    total: Size = 0
    numbers: Value | None = None
    mask: Value | None = None  # The rows that are meant to run, unless all are.
    taped: Container[Value] = ()  # The values that a gradient taken outside the `vmap` may pass.

    def row_numbers(self) -> Value:
        return self.numbers or ops.iota(self.size, CPU)


def vectorize(
    nodes: Sequence[Node],
    inputs: Mapping[Value, Value],
    size: Size,
    draws: Container[Node],
    outputs: Sequence[Value],
) -> dict[Value, Operand]:
    """Emit the nodes for `size` rows. `inputs` gives all the rows of each value that varies.

    The result has what each of their outputs became. Raises `NotImplementedError` if that would
    repeat an effect, or if the rows' results differ in size.
    """
    found: dict[Value, Operand] = {value: Batched(rows) for value, rows in inputs.items()}
    _Vectorizer(Batch(size, draws, size), found).start(nodes, outputs)
    return found


def vectorize_in_chunks(
    nodes: Sequence[Node],
    inputs: Mapping[Value, Value],
    size: Size,
    draws: Container[Node],
    outputs: Sequence[Value],
    chunk: int,
) -> dict[Value, Operand]:
    """As `vectorize`, in a loop over chunks of rows. It gives only the `outputs`."""
    if facts().at_most(size, chunk):
        return vectorize(nodes, inputs, size, draws, outputs)
    made = {*inputs, *(value for node in nodes for value in node.outputs)}
    outputs = [value for value in dict.fromkeys(outputs) if value in made]
    flags: list[bool] = []

    def part(start: Any, length: Size) -> list[Value]:
        batch = Batch(length, draws, size, ops.iota(length, CPU) + start)
        rows = {value: ops.window(whole, 0, start, length) for value, whole in inputs.items()}
        vectorizer = _Vectorizer(batch, {value: Batched(x) for value, x in rows.items()})
        vectorizer.start(nodes, outputs)
        flags[:] = map(vectorizer.varies, outputs)
        return list(map(vectorizer.rows_of, outputs))

    count, rest = size // chunk, size % chunk
    stacks = counted_loop(count, [], lambda index: part(index * chunk, chunk)).stacks
    wholes = [ops.reshape(stack, (count * chunk, *stack.sizes[2:])) for stack in stacks]
    if not facts().equal(rest, 0):
        pairs = zip(wholes, part(count * chunk, rest), strict=True)
        wholes = [ops.concat(*pair, dim=0) for pair in pairs]
    return {
        value: Batched(ops.reshape(rows, (size, *value.sizes)))
        if varies
        else one_row(rows, 0, value)
        for value, rows, varies in zip(outputs, wholes, flags, strict=True)
    }


def vmap_graph(graph: Graph, varying: Container[int], size: Size) -> tuple[Graph, list[bool]]:
    """A graph whose inputs at `varying` have `size` rows, and which of its outputs then do."""
    if not all(is_complete(value.type) for value in graph.inputs):
        raise NotImplementedError("vmap needs the sizes and dtypes of a graph's inputs")
    result = Graph(graph.facts)
    result.draws = graph.draws
    found: dict[Value, Operand] = {}
    for at, value in enumerate(graph.inputs):
        kind = stack_type(size, value.type) if at in varying else value.type
        parameter = result.block.add_parameter(kind, value.name)
        found[value] = Batched(parameter) if at in varying else parameter
    with graph.facts.frozen(), Builder(result.block):
        vectorizer = _Vectorizer(Batch(size), found)
        vectorizer.start(graph.nodes, graph.outputs, graph.block.end)
        flags = list(map(vectorizer.varies, graph.outputs))
        result.block.set_results(list(map(vectorizer.result, graph.outputs, flags)))
    return result, flags


def dependants(
    nodes: Iterable[Node], values: Iterable[Value], draws: Container[Node]
) -> list[Node]:
    """Those of the nodes that are computed from `values` or from `draws`."""
    reached, found = set(values), []
    symbols: set[Symbol] = set()
    for node in nodes:
        if (
            not reached.isdisjoint(node.operands())
            or any(inner in draws for inner in nested_nodes([node]))
            or (symbols and not symbols.isdisjoint(symbols_used(node)))
        ):
            found.append(node)
            reached.update(node.outputs)
            symbols |= symbols_defined(node)
    return found


class _Variation:
    """Which values differ between rows, and which nodes have sizes that do."""

    def __init__(self, varying: Iterable[Value], draws: Container[Node]) -> None:
        self.values, self._draws = set(varying), draws
        self.symbols: set[Symbol] = set()
        self.ragged: set[Node] = set()

    def extend(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op is not CONSTANT:
                self._visit(node)

    def reaches(self, node: Node) -> bool:
        if node in self.ragged or not self.values.isdisjoint(node.operands()):
            return True
        return any(inner in self._draws for inner in nested_nodes([node]))

    def is_masked(self, node: Node) -> bool:
        """Whether rows may disagree about what this loop or branch runs."""
        if node.op is ops.if_:
            return If(node).condition in self.values
        loop = Loop(node)
        return not self.values.isdisjoint((loop.limit, loop.enters, loop.goes_on))

    def _visit(self, node: Node) -> None:
        is_ragged = bool(self.symbols) and not self.symbols.isdisjoint(symbols_used(node))
        if not is_ragged and not self.reaches(node):
            return
        if is_ragged or symbols_defined(node):
            self.ragged.add(node)
            self.symbols |= symbols_defined(node)
        if node in self.ragged or not has_channels(node) or node.op is ops.grad_of:
            self.values.update(node.outputs)
            return
        count = -1
        while count != len(self.values):
            count = len(self.values)
            outer = set(self.symbols)
            for block in node.blocks:
                self.extend(block.nodes)
            self.symbols = outer
            for channel in channels(node):
                if self.is_masked(node) or not self.values.isdisjoint(channel.sources):
                    self.values.update(filter(None, (channel.output, channel.carried)))


class _Vectorizer:
    """Emits with the current builder. A value that `found` lacks is in scope as it is."""

    def __init__(self, batch: Batch, found: dict[Value, Operand]) -> None:
        self.batch, self.found = batch, found
        self._emitted: list[Node] = []
        self._unsure: set[Value] = set()  # Taped, but perhaps not in every row.

    def operand(self, value: Value) -> Operand:
        return self.found.get(value) or look_up(value, {}, builder().graph)

    def rows_of(self, value: Value) -> Value:
        operand = self.operand(value)
        if isinstance(operand, Value) and operand.node and operand.op is ops.defined_if:
            gradient, condition = operand.node.inputs
            return ops.defined_if(all_rows(gradient, self.batch.size), condition)
        return all_rows(operand, self.batch.size)

    def varies(self, value: Value) -> bool:
        return isinstance(self.found.get(value), Batched)

    def _analysed(self, nodes: Sequence[Node]) -> _Variation:
        operands = (value for node in nodes for value in node.operands())
        variation = _Variation(filter(self.varies, operands), self.batch.draws)
        variation.extend(nodes)
        return variation

    def start(
        self, nodes: Sequence[Node], results: Sequence[Value], end: Node | None = None
    ) -> None:
        varying = self._analysed(nodes).values
        if any(node.op in (ops.loop, ops.if_) for node in nested_nodes(nodes)):
            self.batch = self.batch._replace(taped=taped_values(nodes, results) & varying)
        self.run(nodes, results, end)

    def run(self, nodes: Sequence[Node], results: Sequence[Value], end: Node | None) -> None:
        nodes = [node for node in nodes if node.op is not CONSTANT]
        variation = self._analysed(nodes)
        if taped := {x for node in nodes for x in node.outputs if x in self.batch.taped}:
            self._unsure = taped - surely_reached(nodes, results)
        if end is not None and not variation.symbols.isdisjoint(own_symbols(end)):
            raise NotImplementedError("the rows of a batch have results of different sizes")
        ragged = [at for at, node in enumerate(nodes) if node in variation.ragged]
        start, stop = (ragged[0], ragged[-1] + 1) if ragged else (0, 0)
        # Sizes that differ by row stay within one loop over rows, from their first use to the last.
        varying = [node for node in nodes[start:stop] if variation.reaches(node)]
        together = dependants(nodes[start:stop], itertools.chain(*(n.outputs for n in varying)), ())
        members = {*varying, *together}
        for at, node in enumerate(nodes):
            if node not in members:
                with Builder(builder().before, node.location):
                    self._emit(node, variation)
                self._emitted.append(node)
            if at == stop - 1:
                self._ragged([each for each in nodes if each in members], variation.symbols)

    def _emit(self, node: Node, variation: _Variation) -> None:
        is_batched = variation.reaches(node) or any(map(self.varies, node.operands()))
        if not is_batched:
            shared: dict[Value, Any] = {x: self.operand(x) for x in node.operands()}
            results: Sequence[Operand] = copy_node(node, builder().before, shared).outputs
        elif node.op is ops.loop:
            results = self._loop(Loop(node))
        elif node.op is ops.if_:
            results = self._branch(node)
        elif node.op is ops.custom_gradient:
            results = self._custom_gradient(node)
        elif node.op is ops.uniform and not any(map(self.varies, node.inputs)):
            results = [Batched(_drawn(self.batch, *map(self.operand, node.inputs)))]
        elif (rule := self._rule(node)) is not None:
            args = [
                x if isinstance(x, Batched) else x.literal for x in map(self.operand, node.inputs)
            ]
            made = rule(node, self.batch.size, *args)
            results = list(map(Batched, made if node.op.returns_many else [made]))
        else:
            return self._row_by_row([node], ())
        self.found.update(zip(node.outputs, results, strict=True))

    def _rule(self, node: Node) -> Callable[..., Any] | None:
        if node in self.batch.draws or node.blocks or node.subgraph or not is_plain(node):
            return None
        return batching_rule(node, list(map(self.varies, node.inputs)))

    # A loop over rows.

    def _ragged(self, nodes: Sequence[Node], symbols: Iterable[Symbol]) -> None:
        """Earlier work that a row may never use joins the nodes, so that it gets no zeros."""
        read = (value for node in nodes for value in node.operands())
        ahead = work_for(read, self._emitted, self._unsure) if self._unsure else []
        try:
            for node in nested_nodes(ahead):
                _check_repeatable(node)
        except NotImplementedError:
            ahead = []
        before = {value: self.found[value] for node in ahead for value in node.outputs}
        self._row_by_row([*ahead, *nodes], symbols)
        self.found.update(before)

    def _row_by_row(self, nodes: Sequence[Node], symbols: Iterable[Symbol]) -> None:
        """The nodes as they are, once for each row. `symbols` are the sizes that differ by row."""
        inside, ragged = set(nested_nodes(nodes)), set(symbols)
        for node in inside:
            _check_repeatable(node)
        operands = dict.fromkeys(value for node in nodes for value in node.operands())
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if ragged.isdisjoint(symbols_in(value.type))
        ]

        def step(index: Value) -> list[Value]:
            renamed = {
                value: one_row(x.stacked, index, value) if isinstance(x, Batched) else x
                for value in operands
                if value.node not in inside
                for x in [self.operand(value)]
            }
            copies = [copy_node(node, builder().before, renamed) for node in nodes]
            for node, copy in zip(nested_nodes(nodes), nested_nodes(copies), strict=True):
                if node in self.batch.draws:
                    self._draw_for_row(copy, index, renamed, node)
            return [renamed[value] for value in outputs]

        stacks = counted_loop(self.batch.size, [], step).stacks
        self.found.update(zip(outputs, map(Batched, stacks), strict=True))

    def _draw_for_row(
        self, copy: Node, index: Value, renamed: dict[Value, Value], original: Node
    ) -> None:
        with Builder(copy):
            if copy.op is ops.uniform:
                row = ops.select(_drawn(self.batch, *copy.inputs), 0, index)
                copy.output.replace_uses(row)
                renamed[original.output] = row
                return
            number = ops.select(self.batch.row_numbers(), 0, index).item()
            for at, key in enumerate(copy.inputs):
                if key.op is ops.fold_key:
                    copy.set_input(at, ops.fold_key(key, number))

    # Blocks.

    def _inside(
        self,
        block: Block,
        given: Mapping[Value, Operand],
        batch: Batch | None = None,
        ahead: Sequence[Node] = (),
    ) -> _Vectorizer:
        """Emit `ahead` and the block. `given` has its parameters, and may replace outer values."""
        outer = {value: self.found[value] for value in block.free_values() if value in self.found}
        inner = _Vectorizer(batch or self.batch, {**outer, **given})
        inner.run([*ahead, *block.nodes], block.results, block.end)
        return inner

    def result(self, value: Value, varies: bool) -> Value:
        operand = self.rows_of(value) if varies else self.operand(value)
        assert isinstance(operand, Value)
        return operand

    def _type(self, value: Value, varies: bool = True) -> Type:
        return stack_type(self.batch.size, value.type) if varies else value.type

    def _choose(self, mask: Value, then: Value, otherwise: Value, like: Value) -> Value:
        return ops.where(on_device(with_rank(mask, like.rank), then.device), then, otherwise)

    def _or_row(self, mask: Value, rows: Value, first: Value, like: Value) -> Value:
        stand_in = ops.window(rows, 0, first, 1)
        stand_in = ops.detach(stand_in) if can_have_gradient(rows) else stand_in
        return self._choose(mask, rows, stand_in, like)

    def _branch(self, node: Node) -> Sequence[Operand]:
        variation, condition = self._analysed([node]), self.operand(If(node).condition)
        if isinstance(condition, Batched):
            taken = ops.to(condition.stacked, torch.bool)
            then, otherwise = map(self._arm, node.blocks, (taken, ~taken))
            triples = zip(then, otherwise, node.outputs, strict=True)
            return [Batched(self._choose(taken, *triple)) for triple in triples]
        flags = [output in variation.values for output in node.outputs]
        redone = self._redone_for(node)

        def arm(block: Block) -> Block:
            return build_block([], lambda: self._inside(block, redone)._results(block, flags))

        outputs = insert_branch(condition.literal, list(map(arm, node.blocks))).outputs
        return list(map(_operand, outputs, flags))

    def _results(self, block: Block, flags: Sequence[bool]) -> list[Value]:
        return list(map(self.result, block.results, flags))

    def _arm(self, block: Block, mask: Value) -> Sequence[Value]:
        """The block's results in the rows of `mask`, and anything at all in the others."""
        ahead = work_for(block.free_values(), self._emitted, self._unsure) if self._unsure else []
        taken = functools.partial(self._masked, block, mask, {}, ahead)
        if _are_harmless([*ahead, *block.nodes]):
            return taken()

        def nothing() -> list[Value]:
            return [filled(stack_type(self.batch.size, x.type), 0) for x in block.results]

        return branch(in_any_row(Batched(mask)), taken, nothing)

    def _masked(
        self, block: Block, mask: Value, given: Mapping[Value, Operand], ahead: Sequence[Node] = ()
    ) -> list[Value]:
        """As `_arm`, for a mask that holds in some row, unless the block is harmless.

        No gradient passes from the other rows to what the block reads. If the block could fail,
        those rows repeat the work of the first that is meant to run.
        """
        read = [*(value for node in ahead for value in node.operands()), *block.free_values()]
        outer = {value: self.operand(value) for value in read if value.node not in ahead}
        operands, batch = {**outer, **given}, self.batch
        batch = batch._replace(mask=mask if batch.mask is None else batch.mask & mask)
        if _are_harmless([*ahead, *block.nodes]) or batch.size == 0:
            for value, operand in operands.items():
                if can_have_gradient(value):
                    rows = all_rows(operand, batch.size)
                    operands[value] = Batched(self._choose(mask, rows, ops.detach(rows), value))
        else:
            first = _first_row(mask)
            for value, operand in operands.items():
                if isinstance(operand, Batched):
                    operands[value] = Batched(self._or_row(mask, operand.stacked, first, value))
            if batch.draws:
                numbers = batch.row_numbers()
                batch = batch._replace(numbers=ops.where(mask, numbers, numbers.select(0, first)))
        return list(map(self._inside(block, operands, batch, ahead).rows_of, block.results))

    def _loop(self, loop: Loop) -> Sequence[Operand]:
        variation = self._analysed([loop.node])
        if variation.is_masked(loop.node):
            return self._masked_loop(loop)
        flags = [output in variation.values for output in loop.node.outputs]
        redone = self._redone_for(loop.node)

        def step(index: Value, *carried: Value) -> list[Value]:
            starts = [index, *map(_operand, carried, flags)]
            given = dict(zip(loop.body.parameters, starts, strict=True))
            inner = self._inside(loop.body, {**redone, **given})
            return inner._results(loop.body, [False, *flags])

        initials = list(map(self.result, loop.initials, flags))
        body = build_block([INT, *map(_carried_type, initials, loop.carried)], step)
        limit, enters = (self.result(value, False).literal for value in (loop.limit, loop.enters))
        made = insert_loop(limit, enters, initials, body, **loop.node.attributes)
        stacks = [
            Batched(move_dim(stack, 1, 0)) if varies else stack
            for stack, varies in zip(made.stacks, flags[len(initials) :], strict=True)
        ]
        return [*map(_operand, made.finals, flags), *stacks]

    def _masked_loop(self, loop: Loop) -> Sequence[Operand]:
        """It runs while any row would. A row that has ended keeps its values."""
        limit = self.operand(loop.limit)

        def running(flags: Value, index: Any) -> Value:
            flags = ops.to(flags, torch.bool)
            return flags & (limit.stacked > index) if isinstance(limit, Batched) else flags

        def step(index: Value, active: Value, *carried: Value) -> list[Value]:
            starts: list[Operand] = list(map(Batched, carried))
            given = dict(zip(loop.body.parameters, [index, *starts], strict=True))
            goes_on, *updated = self._masked(loop.body, active, {**redone, **given})
            kept = []
            for new, old, like in zip(updated, starts, loop.carried, strict=True):
                kept.append(self._choose(active, new, all_rows(old, self.batch.size), like))
            active = active & running(goes_on, index + 1)
            return [in_any_row(Batched(active)), active, *kept]

        active = running(self.rows_of(loop.enters), 0)
        entering = active if self.varies(loop.enters) or isinstance(limit, Batched) else None
        redone, initials = self._redone_for(loop.node, entering), []
        for initial, final in zip(loop.initials, loop.finals, strict=True):
            # A row that takes no step still uses an initial value, if it uses the final one.
            found = {} if final in self.batch.taped else self._redone([initial], entering)
            initials.append(
                (_Vectorizer(self.batch, found) if found else self).result(initial, True)
            )
        body = build_block([INT, active.type, *map(_carried_type, initials, loop.carried)], step)
        most = UNBOUNDED if isinstance(limit, Batched) else limit.literal
        made = insert_loop(most, in_any_row(Batched(active)), [active, *initials], body)
        return list(map(Batched, made.finals[1:]))

    # Work that a row may never come to use.

    def _redone_for(self, node: Node, active: Value | None = None) -> dict[Value, Operand]:
        """What the node's blocks read, with a gradient only in the rows that come to use it.

        `active` has the rows that enter it, unless all do.
        """
        groups: dict[tuple[Uses, ...], list[Value]] = {}
        for value in dict.fromkeys(x for block in node.blocks for x in block.free_values()):
            if value in self._unsure and work_for([value], self._emitted, self._unsure):
                uses = tuple(uses_in(block, [value]) for block in node.blocks)
                groups.setdefault(uses, []).append(value)
        redone: dict[Value, Operand] = {}
        variation = self._analysed([node])
        for uses, values in groups.items():
            is_known = not _uses_vary(node, uses, variation) or not self._can_rehearse(node)
            redone |= self._redone(values, active if is_known else self._rehearsed(node, uses))
        return redone

    def _can_rehearse(self, node: Node) -> bool:
        return can_be_repeated(node) and not any(
            inner in self.batch.draws for inner in nested_nodes([node])
        )

    def _rehearsed(self, node: Node, uses: Sequence[Uses]) -> Value:
        """The rows that come to one of the uses. Only what decides that will be kept."""
        with _scratch_block(node) as block:
            block.set_results([add_use_flag(copy_node(node, block.end, {}), uses)])
            inner = self._inside(block, {}, self.batch._replace(taped=()))
            return ops.to(inner.rows_of(block.results[0]), torch.bool)

    def _redone(self, values: Sequence[Value], mask: Value | None) -> dict[Value, Operand]:
        """The values, worked out again with no gradient outside the mask."""
        if mask is None or not work_for(values, self._emitted, self._unsure):
            return {}
        with _scratch_block(self._emitted[-1]) as block:
            block.set_results(values)
            results = self._arm(block, mask)
        return {
            value: Batched(self._choose(mask, rows, ops.detach(self.rows_of(value)), value))
            for value, rows in zip(values, results, strict=True)
        }

    def _custom_gradient(self, node: Node) -> Sequence[Operand]:
        """Every tensor gains rows, so a shared operand's gradient is summed outside the node."""

        def derivative(block: Block) -> Block:
            flags = [value.type != BOOL for value in block.parameters]

            def body(*parameters: Value) -> list[Any]:
                given = dict(zip(block.parameters, _marked(parameters, flags), strict=True))
                return list(map(self._inside(block, given)._derivative_result, block.results))

            return build_block(list(map(self._type, block.parameters, flags)), body)

        inputs, types = list(map(self.rows_of, node.inputs)), list(map(self._type, node.outputs))
        if (mask := self.batch.mask) is not None:  # A user's rule may make something of zeros.
            for at in range(len(node.outputs), len(inputs)):
                rows = inputs[at]
                inputs[at] = self._choose(mask, rows, ops.detach(rows), node.inputs[at])
        blocks = list(map(derivative, node.blocks))
        made = builder().insert(node.op, inputs, types, blocks, **node.attributes)
        return list(map(Batched, made.outputs))

    def _derivative_result(self, value: Value) -> Value:
        if isinstance(value.type, TensorType):
            return self.rows_of(value)
        flag = self.operand(value)
        return in_any_row(flag) if isinstance(flag, Batched) else flag


@contextlib.contextmanager
def _scratch_block(beside: Node) -> Iterator[Block]:
    assert beside.block is not None
    block = Block(beside.block.graph)
    try:
        yield block
    finally:
        block.discard()


def _uses_vary(node: Node, uses: Sequence[Uses], variation: _Variation) -> bool:
    """Whether rows that all run a block of this node may differ in coming to one of the uses."""
    return any(
        variation.is_masked(inner) or _uses_vary(inner, deeper, variation)
        for block, own in zip(node.blocks, uses, strict=True)
        if own is not True
        for at, deeper in own
        for inner in [block.nodes[at]]
    )


def _marked(values: Iterable[Value], flags: Iterable[bool]) -> list[Operand]:
    return [Batched(x) if varies else x for x, varies in zip(values, flags, strict=False)]


def _check_repeatable(node: Node) -> None:
    where = f" at {node.location}" if node.location else ""
    name = node.attributes.get("name", node.kind)
    if node.block is not None and node is node.block.end:
        return
    if PURE not in node.op.traits and node.op not in _REPEATABLE:
        raise NotImplementedError(f"vmap would repeat the effects of {name}{where} for each row")
    is_typed = all(
        isinstance(value.type, (TensorType, ScalarType)) and is_complete(value.type)
        for value in node.outputs
    )
    if node.op in ON_UNDEFINED or not is_typed:
        raise NotImplementedError(f"vmap needs the sizes and dtypes of what {name}{where} gives")


def _are_harmless(nodes: Iterable[Node]) -> bool:
    """Whether any values may pass through the nodes, and sharing operands would save nothing."""
    return all(
        all(_are_harmless(arm.nodes) for arm in node.blocks)
        if node.op is ops.if_
        else node.op is ops.zero_unless
        or (node.op in _WRITES and all(value.is_constant for value in node.inputs[2:]))
        or (cannot_fail(node) and PRODUCT not in node.op.traits)
        for node in nodes
    )


def _operand(result: Value, varies: bool) -> Operand:
    return Batched(result) if varies else result


def _carried_type(initial: Value, old: Value) -> Type:
    kind = initial.type
    return (
        kind.with_requires_grad(old.type.requires_grad)
        if isinstance(kind, TensorType)
        else old.type
    )


def _first_row(mask: Value) -> Value:
    (size,) = mask.sizes
    rows = ops.where(mask, ops.iota(size, CPU), size - 1)
    if not facts().proves_at_most(1, size):  # It is then never run, but must be well typed.
        rows = pad_with(rows, 0, 0, 1, size)
    return ops.amin(rows, [0]).item()


def _drawn(batch: Batch, key: Any, size: Any, dtype: Any, device: Any) -> Value:
    drawn = ops.uniform(key, (batch.total, *size.literal), dtype, device)
    if batch.numbers is None:
        return drawn
    return ops.gather(drawn, on_device(batch.numbers, drawn.device))
