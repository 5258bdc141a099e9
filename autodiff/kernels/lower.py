"""From a graph of fusion groups, products, loops and branches to a kernel description."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from autodiff.ir import ops
from autodiff.ir.control import If, Loop
from autodiff.ir.estimates import estimate
from autodiff.ir.graph import Block, Graph, Node, Value
from autodiff.ir.ops.registry import CONSTANT, Op
from autodiff.ir.sizes import Size, contiguous_strides, symbols_of
from autodiff.kernels.description import (
    Axis,
    Bind,
    Branch,
    Buffer,
    Program,
    Repeat,
    Statement,
    Store,
    Strided,
    cast,
    index_values,
    load,
    loads_in,
)
from autodiff.kernels.elements import Index
from autodiff.kernels.lower_ops import RULES
from autodiff.kernels.materialize import Materializer
from autodiff.kernels.merge import simplify_program
from autodiff.kernels.support import settles_sizes

_MOST_TRIPS = 1 << 62  # Leaves room for arithmetic on the index.


def tensor_constants(graph: Graph) -> list[Value]:
    """A program takes these after the graph's inputs."""
    found = [n.output for n in graph.nodes if n.op is CONSTANT and not n.output.is_constant]
    for node in graph.walk():
        if node.subgraph is not None:
            found += tensor_constants(node.subgraph)
    return found


def lower(graph: Graph, input_strides: Sequence[Index], output_strides: Sequence[Index]) -> Program:
    """`input_strides` are for the graph's inputs, then its tensor constants."""
    lowering = _Lowering(graph.facts)
    inputs = [*graph.inputs, *tensor_constants(graph)]
    sources, targets = (
        [_passed(value, each) for value, each in zip(values, strides, strict=True)]
        for values, strides in ((inputs, input_strides), (graph.outputs, output_strides))
    )
    lowering.elements.stored.update(zip(inputs, sources, strict=True))
    lowering.block_into(graph.block, list(zip(graph.outputs, targets, strict=True)))
    program = Program(
        [place.buffer for place in sources],
        [place.buffer for place in targets],
        lowering.statements,
    )
    simplify_program(program)
    return program


def _passed(value: Value, strides: Index) -> Strided:
    """The place of an input or an output."""
    order = sorted(range(value.rank), key=lambda dim: -estimate(strides[dim]))
    sizes = tuple(value.sizes[dim] for dim in order)
    dense = zip(order, sizes, contiguous_strides(sizes), strict=True)
    is_dense = all(size == 1 or strides[dim] == stride for dim, size, stride in dense)
    return Strided(Buffer(value.dtype, 0, sizes if is_dense else ()), 0, strides)


class _Lowering(Materializer):
    """Walks blocks, fusion groups, loops and branches. `RULES` has the other ops."""

    @contextmanager
    def collecting(self) -> Iterator[list[Statement]]:
        """Emit into a new list. What is stored there is forgotten afterwards: it may not run."""
        outer, stored = self.statements, dict(self.elements.stored)
        self.statements = []
        yield self.statements
        self.statements, self.elements.stored = outer, stored
        self.elements.forget()

    def block_into(self, block: Block, results: Sequence[tuple[Value, Strided]]) -> None:
        """Emit the block, and leave each of these values in the place beside it."""
        for value, place in results:
            if value.block is block:
                self.prefer(value, place)
        self.block(block)
        for value, place in results:
            if self.homes.get(value) is place:
                del self.homes[value]
            self.copy(value, place)

    def block(self, block: Block) -> None:
        for node in block.nodes:
            if node.op in _STRUCTURE:
                _STRUCTURE[node.op](self, node)
            elif settles_sizes(node):
                self.settle_sizes(node)
            elif node.op in RULES:
                RULES[node.op](self, node)
            elif node.op is not CONSTANT:
                for value in node.outputs:
                    if self.deserves_storing(value):
                        self.store(value)

    def fusion_group(self, node: Node) -> None:
        subgraph = node.subgraph
        assert subgraph is not None
        self.elements.same.update(zip(subgraph.inputs, node.inputs, strict=True))
        for outer, inner in zip(node.outputs, subgraph.outputs, strict=True):
            if outer in self.homes:
                self.homes.setdefault(inner, self.homes.pop(outer))
        self.block(subgraph.block)
        for outer, inner in zip(node.outputs, subgraph.outputs, strict=True):
            self.elements.same[outer] = inner
            if inner not in self.elements.stored:
                self.store(inner)

    def loop(self, node: Node) -> None:
        loop = Loop(node)
        limit: Size = loop.trips if loop.limit.is_constant else _MOST_TRIPS
        index = Axis("t", min(limit, _MOST_TRIPS) if isinstance(limit, int) else limit)
        trips = self.elements.at(loop.limit, ())
        reused = node.attributes.get("reuses", ())
        states = [
            self.elements.place_of(initial) if at in reused else self.temporary(initial)
            for at, initial in enumerate(loop.initials)
        ]
        updates = list(zip(loop.updated, states, strict=True))
        stacks = [self.place_for(stack) for stack in loop.stacks]
        rows = [
            Strided(place.buffer, place.offset + index.size * place.strides[0], place.strides[1:])
            for place in stacks
        ]
        copied = self.compact_invariants(loop)
        going = None  # Where the condition is kept, if there is one.
        with self.collecting() as prologue:
            for initial, state in zip(loop.initials, states, strict=True):
                self.copy(initial, state)
            if loop.can_break:
                going = self.temporary(loop.enters)
                self.copy(loop.enters, going)
                updates.append((loop.goes_on, going))
        with self.collecting() as body:
            self.elements.numbers[loop.index] = index.size
            self.elements.stored.update(zip(loop.carried, states, strict=True))
            self.loop_depth += 1
            self.block_into(loop.body, list(zip(loop.stacked, rows, strict=True)))
            self.loop_depth -= 1
            self.assign_together(updates)
        condition = None if going is None else load(going.at(()))
        self.statements.append(Repeat(index, trips, loop.reverse, condition, prologue, body))
        self.elements.stored.update(zip(node.outputs, states + stacks, strict=True))
        for value, place in copied.items():  # The loop may be in an arm, or in another loop.
            del self.elements.stored[value]
            self.elements.stored.update({} if place is None else {value: place})
            self.elements.forget()

    def compact_invariants(self, loop: Loop) -> dict[Value, Strided | None]:
        """Copy what each step would gather, such as a column. Gives where each was, if anywhere."""
        copied: dict[Value, Strided | None] = {}
        for value in map(self.elements.resolve, loop.body.free_values()):
            if value not in copied and self.is_scattered(value):
                copied[value] = self.elements.stored.get(value)
                self.store(value, self.temporary(value))
        return copied

    def assign_together(self, updates: list[tuple[Value, Strided]]) -> None:
        """`a, b = b, a`: read every old value before writing any. Merging removes the copies."""
        states = {state.buffer for _, state in updates}
        staged = []
        for value, state in updates:
            source = self.address(value)
            if source is None or not states.isdisjoint(_buffers_behind(source)):
                _, index = self.domain(value.sizes)
                if source is not None and source.at(index) == state.at(index):
                    continue
                source = self.temporary(value)
                self.copy(value, source)
            staged.append((value.sizes, source, state))
        for sizes, source, state in staged:
            self.write(sizes, _copier(source, state))

    def branch(self, node: Node) -> None:
        condition = cast(self.elements.at(If(node).condition, ()), torch.bool)
        in_place = node.attributes.get("updates", ())
        places = {
            at: self.place_for(value) for at, value in enumerate(node.outputs) if at not in in_place
        }
        arms = []
        for arm in node.blocks:
            with self.collecting() as statements:
                results = [(arm.results[at], places[at]) for at in places if at not in in_place]
                self.block_into(arm, results)
                for at in in_place:
                    places[at] = self.elements.place_of(arm.results[at])
            arms.append(statements)
        self.statements.append(Branch(condition, *arms))
        self.elements.stored.update((node.outputs[at], place) for at, place in places.items())

    def settle_sizes(self, node: Node) -> None:
        """The rest of the enclosing loop's step, or branch's arm, goes inside a new statement."""
        operand = self.elements.at(node.inputs[0], ())
        rest: list[Statement] = []
        if node.op is ops.bind_size:
            size = self.elements.numbers[node.output] = node.attributes["size"]
            (symbol,) = symbols_of(size)
            self.elements.bound.add(symbol)
            self.statements.append(Bind(symbol, cast(operand, torch.int64), rest))
        else:  # Other checks let the code run on, but past this one its addresses would be wrong.
            RULES[node.op](self, node)
            self.statements.append(Branch(cast(operand, torch.bool), rest, []))
        self.statements = rest


def _buffers_behind(place: Strided) -> list[Buffer]:
    """The place's own, and those that its address is read from, as `table[i]` reads `i`."""
    indices = index_values([place.offset, *place.strides])
    return [place.buffer, *(access.buffer for access in loads_in(indices))]


def _copier(source: Strided, target: Strided) -> Callable[[Index], Store]:
    return lambda index: Store(target.at(index), load(source.at(index)), writer=object())


_STRUCTURE: dict[Op, Callable[[_Lowering, Node], None]] = {
    ops.fusion_group: _Lowering.fusion_group,
    ops.loop: _Lowering.loop,
    ops.if_: _Lowering.branch,
}
