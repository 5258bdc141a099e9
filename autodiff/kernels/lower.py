"""From a graph of fusion groups, products, loops and branches to a kernel description."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from autodiff.ir import ops
from autodiff.ir.estimates import estimate
from autodiff.ir.graph import Block, Graph, Node, Value
from autodiff.ir.ops.control import Loop
from autodiff.ir.ops.reductions import summed_dims
from autodiff.ir.ops.registry import CONSTANT, Op
from autodiff.ir.ops.views import replace_at
from autodiff.ir.sizes import Size, contiguous_strides, product
from autodiff.kernels.description import (
    Axis,
    Branch,
    Buffer,
    Check,
    Nest,
    Product,
    Program,
    Repeat,
    Statement,
    Store,
    Strided,
    cast,
    constant,
    load,
    scalar,
)
from autodiff.kernels.elements import Index
from autodiff.kernels.merge import simplify_program
from autodiff.kernels.storing import Storage

_COMBINE = {ops.sum: "add", ops.prod: "mul", ops.amax: "maximum", ops.amin: "minimum"}
_TINY_PRODUCT = 512  # Multiply-adds, below which a plain nest beats a microkernel.
_MOST_TRIPS = 1 << 62


def tensor_constants(graph: Graph) -> list[Value]:
    """A program takes these after the graph's inputs."""
    found = [n.output for n in graph.nodes if n.op is CONSTANT and not n.output.is_constant]
    for node in graph.walk():
        if node.subgraph is not None:
            found += tensor_constants(node.subgraph)
    return found


def lower(graph: Graph, input_strides: Sequence[Index], output_strides: Sequence[Index]) -> Program:
    lowering = _Lowering(graph.facts)
    inputs = [*graph.inputs, *tensor_constants(graph)]
    sources, targets = (
        [Strided(Buffer(v.dtype, 0), 0, s) for v, s in zip(values, strides, strict=True)]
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


class _Lowering(Storage):
    _loop_depth = 0

    @contextmanager
    def collecting(self) -> Iterator[list[Statement]]:
        """Emit into a new list. What is stored there is forgotten afterwards: it may not run."""
        outer, stored = self.statements, dict(self.elements.stored)
        self.statements = []
        yield self.statements
        self.statements, self.elements.stored = outer, stored
        self.elements.forget()

    def block_into(self, block: Block, results: Sequence[tuple[Value, Strided]]) -> None:
        for value, place in results:
            if value.block is block:
                self.prefer(value, place)
        self.block(block)
        for value, place in results:
            self.deliver(value, place)

    def deliver(self, value: Value, place: Strided) -> None:
        if self.homes.get(value) is place:
            del self.homes[value]
        self.copy(value, place)

    def block(self, block: Block) -> None:
        for node in block.nodes:
            if node.op in _RULES:
                _RULES[node.op](self, node)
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

    def reshape(self, node: Node) -> None:
        view, base = node.output, node.inputs[0]
        runs = self.elements.matching_runs(view.sizes, base.sizes)
        merges = any(sum(size != 1 for size in base.sizes[old]) > 1 for _, old in runs)
        if merges and not self.reads_in_strides(view):
            self.keep(view, self.copy_for_reshape(view, base))
        elif self.deserves_storing(view):
            self.store(view)

    def copy_for_reshape(self, view: Value, base: Value) -> Strided:
        home = self.homes.get(base)
        if home is not None and self.is_contiguous(home, base.sizes):
            self.copy(base, self.homes.pop(base))
            return home._replace(strides=contiguous_strides(view.sizes))
        place, source = self.temporary(base), self.address(base)
        strides = contiguous_strides(view.sizes)
        if (
            source
            and base.rank > 2
            and source.strides[-2] == 1
            and view.sizes[-2:] == base.sizes[-2:]
        ):
            # Transposed matrices stay so: a product transposes them faster than a copy can.
            place = place._replace(strides=(*place.strides[:-2], 1, base.sizes[-2]))
            strides = (*strides[:-2], 1, base.sizes[-2])
        self.copy(base, place)
        return place._replace(strides=strides)

    def reduction(self, node: Node) -> None:
        x, result = node.inputs[0], node.output
        if node.op is ops.sum_to_size:
            dims, combine = summed_dims(self.elements.sizes, x.sizes, result.sizes), "add"
            dropped: Sequence[int] = range(x.rank - result.rank)
        else:
            dims, combine = node.args[1], _COMBINE[node.op]
            dropped = () if node.args[2] else dims
        place = self.place_for(result)
        folds = not all(self.elements.is_one(x.sizes[dim]) for dim in dims)

        def store_at(index: Index) -> Store:
            kept = [0 if d in dims else i for d, i in enumerate(index) if d not in dropped]
            value = self.elements.at(x, index)
            return Store(place.at(kept), value, combine if folds else None, writer=node)

        if 0 in x.sizes:
            self.fill(result, place, int(combine == "mul"))
        self.write(x.sizes, store_at)
        self.keep(result, place)

    def fill(self, value: Value, place: Strided, number: int) -> None:
        filler = constant(number, value.dtype)
        self.write(value.sizes, lambda index: Store(place.at(index), filler, writer=object()))

    def concat(self, node: Node) -> None:
        dim, place = node.attributes["dim"], self.place_for(node.output)
        offset = place.offset
        for part in node.inputs:
            self.copy(part, place._replace(offset=offset), writer=node)
            offset = offset + part.sizes[dim] * place.strides[dim]
        self.keep(node.output, place)

    def scatter(self, node: Node) -> None:
        """A functional update: copy the base, unless nothing else reads it, then write."""
        base, source = node.inputs[:2]
        stored = self.elements.stored
        own = base.node is not None and base.block is node.block and len(base.uses) == 1
        if own and base in stored and (base.op is ops.concat or base.op in _SCATTERS):
            place = stored[base]
        else:
            last = node.output
            while len(last.uses) == 1 and last.users[0].op in _SCATTERS and last not in self.homes:
                if last.users[0].inputs[0] is not last or last.users[0].block is not node.block:
                    break
                last = last.users[0].output
            place = self.place_for(last)
            self.copy(base, place)
        if node.op in (ops.scatter_add, ops.scatter_put):
            self.put(node, place, node.op is ops.scatter_add)
        else:
            dim, step = node.args[2], node.args[4] if node.op is ops.window_scatter else 0
            length = source.sizes[dim] if step else 1
            start = self.elements.position(
                node.inputs[3], base.sizes[dim] - 1 - (length - 1) * step
            )
            strides = replace_at(place.strides, dim, *([place.strides[dim] * step] if step else []))
            if 0 not in base.sizes:
                offset = place.offset + start * place.strides[dim]
                self.copy(source, Strided(place.buffer, offset, strides))
        self.keep(node.output, place)

    def put(self, node: Node, place: Strided, accumulate: bool) -> None:
        table, source, *indices = node.inputs

        def store_at(index: Index) -> Store:
            target = place.at(self.elements.gathered(table, indices, index))
            value = self.elements.at(source, index)
            return Store(target, value, "add" if accumulate else None, accumulate, object())

        if 0 not in table.sizes:
            self.write(source.sizes, store_at)

    def overwrite(self, node: Node) -> None:
        buffer, source = node.inputs[:2]
        place = self.elements.stored[self.elements.resolve(buffer)]
        if node.op is ops.overwrite_at:
            self.put(node, place, node.attributes["accumulate"])
        elif 0 not in buffer.sizes:
            part = self.address(node.inputs[2])
            assert part is not None, "a slice of a stored buffer has an address"
            self.copy(source, part)
        self.keep(node.output, place)

    def assert_(self, node: Node) -> None:
        (condition,) = node.inputs
        if 0 not in condition.sizes:
            axes, index = self.domain(condition.sizes)
            holds = cast(self.elements.at(condition, index), torch.bool)
            self.statements.append(Nest(axes, [], [Check(holds, node.attributes["message"])]))

    def product(self, node: Node) -> None:
        (x, y), result = node.inputs, node.output
        *batch, rows, columns = result.sizes
        inner = x.sizes[-1]
        if 0 in result.sizes or inner == 0:
            self.fill(result, self.keep(result, self.place_for(result)), 0)
            return
        left, right = (self.address(v) or self.store(v, self.temporary(v)) for v in (x, y))
        # Packing a transposed matrix pays only if several rows, or several steps, use it.
        one_use = rows == 1 and right.strides[-1] != 1 and not self._loop_depth
        if 1 in (columns, inner) or one_use or estimate(rows * columns * inner) <= _TINY_PRODUCT:
            self.product_as_nest(node, left, right)
            return
        if 1 not in right.strides[-2:]:
            right = self.temporary(y)
            self.copy(y, right)
        home = self.homes.get(result)
        place = self.place_for(result) if home and home.strides[-1] == 1 else self.temporary(result)
        axes = [
            Axis(*named)
            for named in zip("bmnk", (product(batch), rows, columns, inner), strict=True)
        ]
        b, m, n, k = (axis.size for axis in axes)
        lead = [b] * len(batch)
        accesses = left.at([*lead, m, k]), right.at([*lead, k, n]), place.at([*lead, m, n])
        self.statements.append(Product(*axes, *accesses))  # type: ignore[call-arg,arg-type]
        self.keep(result, place)

    def product_as_nest(self, node: Node, left: Strided, right: Strided) -> None:
        result, inner = node.output, node.inputs[0].sizes[-1]
        wide = torch.promote_types(result.dtype, torch.float32)
        place = self.place_for(result)

        def store_at(index: Index) -> Store:
            *lead, m, n, k = index
            factors = load(left.at([*lead, m, k])), load(right.at([*lead, k, n]))
            term = scalar("mul", wide, *(cast(factor, wide) for factor in factors))
            if k == 0:
                return Store(place.at(index[:-1]), cast(term, result.dtype), writer=node)
            return Store(place.at(index[:-1]), term, "add", writer=node)

        self.write((*result.sizes, inner), store_at)
        self.keep(result, place)

    def loop(self, node: Node) -> None:
        loop, stored = Loop(node), self.elements.stored
        limit: Size = loop.trips if node.inputs[0].is_constant else _MOST_TRIPS
        index = Axis("t", min(limit, _MOST_TRIPS) if isinstance(limit, int) else limit)
        trips = self.elements.at(node.inputs[0], ())
        reused = node.attributes.get("reuses", ())
        states = [
            stored[self.elements.resolve(initial)] if at in reused else self.temporary(initial)
            for at, initial in enumerate(loop.initials)
        ]
        updates = list(zip(loop.updated, states, strict=True))
        stacks = [self.place_for(stack) for stack in loop.stacks]
        rows = [
            Strided(place.buffer, place.offset + index.size * place.strides[0], place.strides[1:])
            for place in stacks
        ]
        going = None
        with self.collecting() as prologue:
            for initial, state in zip(loop.initials, states, strict=True):
                self.copy(initial, state)
            if not all(test.literal is True for test in (node.inputs[1], loop.body.results[0])):
                going = self.temporary(node.inputs[1])
                self.copy(node.inputs[1], going)
                updates.append((loop.body.results[0], going))
        with self.collecting() as body:
            self.elements.numbers[loop.index] = index.size
            self.elements.stored.update(zip(loop.carried, states, strict=True))
            self._loop_depth += 1
            self.block_into(loop.body, list(zip(loop.stacked, rows, strict=True)))
            self._loop_depth -= 1
            self.assign_together(updates)
        condition = None if going is None else load(going.at(()))
        self.statements.append(Repeat(index, trips, loop.reverse, condition, prologue, body))
        self.elements.stored.update(zip(node.outputs, states + stacks, strict=True))

    def assign_together(self, updates: list[tuple[Value, Strided]]) -> None:
        """`a, b = b, a`: read every old value before writing any. Merging removes the copies."""
        states = {state.buffer for _, state in updates}
        staged = []
        for value, state in updates:
            source = self.address(value)
            if source is None or source.buffer in states:
                _, index = self.domain(value.sizes)
                if source is not None and source.at(index) == state.at(index):
                    continue
                source = self.temporary(value)
                self.copy(value, source)
            staged.append((value.sizes, source, state))
        for sizes, source, state in staged:
            self.write(sizes, _copier(source, state))

    def branch(self, node: Node) -> None:
        condition = cast(self.elements.at(node.inputs[0], ()), torch.bool)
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
                    places[at] = self.elements.stored[self.elements.resolve(arm.results[at])]
            arms.append(statements)
        self.statements.append(Branch(condition, *arms))
        self.elements.stored.update((node.outputs[at], place) for at, place in places.items())


def _copier(source: Strided, target: Strided) -> Callable[[Index], Store]:
    return lambda index: Store(target.at(index), load(source.at(index)), writer=object())


_SCATTERS = (ops.select_scatter, ops.window_scatter, ops.scatter_add, ops.scatter_put)
_RULES: dict[Op, Callable[[_Lowering, Node], None]] = {
    ops.fusion_group: _Lowering.fusion_group,
    ops.reshape: _Lowering.reshape,
    ops.concat: _Lowering.concat,
    ops.assert_: _Lowering.assert_,
    ops.loop: _Lowering.loop,
    ops.if_: _Lowering.branch,
    **dict.fromkeys((*_COMBINE, ops.sum_to_size), _Lowering.reduction),
    **dict.fromkeys(_SCATTERS, _Lowering.scatter),
    **dict.fromkeys((ops.overwrite, ops.overwrite_at), _Lowering.overwrite),
    **dict.fromkeys((ops.mm, ops.bmm), _Lowering.product),
}
