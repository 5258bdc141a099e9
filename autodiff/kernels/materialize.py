"""Which values get a place in memory, and the nests that fill those places."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from autodiff.ir import ops
from autodiff.ir.control import Loop
from autodiff.ir.estimates import estimate
from autodiff.ir.facts import SizeFacts
from autodiff.ir.graph import Value
from autodiff.ir.ops.registry import POINTWISE, TRANSCENDENTAL_COST, VIEW
from autodiff.ir.sizes import Size, contiguous_strides, product, size_max, split_linear
from autodiff.ir.types import CPU, TensorType
from autodiff.kernels.cost import LANES
from autodiff.kernels.description import (
    Access,
    Axis,
    Buffer,
    Nest,
    Statement,
    Store,
    Strided,
    constant,
    free_symbols,
    in_order,
)
from autodiff.kernels.elements import Elements, Index

_CHEAP = 2  # A value of at most this many instructions is computed again, never stored.
_DEAREST_INDEX = 6 * TRANSCENDENTAL_COST
_SMALL_VIEW = 1 << 16  # Elements.
_DEEPEST = 48  # Keeps the recursion in `Elements` shallow.


class _Weight(NamedTuple):
    """What it takes to compute a value's element from stored ones."""

    instructions: int
    depth: int


class Materializer:
    """Emits into `statements`. `homes` says where a value should go, to save a later copy."""

    def __init__(self, sizes: SizeFacts) -> None:
        self.elements = Elements(sizes)
        self.statements: list[Statement] = []
        self.homes: dict[Value, Strided] = {}
        self.loop_depth = 0
        self._axes: dict[tuple[int, Size], Axis] = {}
        self._weights: dict[Value, _Weight] = {}

    def domain(self, sizes: Sequence[Size]) -> tuple[tuple[Axis, ...], Index]:
        """Axes and an index for a shape. Like shapes share axes, so their nests can merge."""
        axes: list[Axis] = []
        index: list[Size] = []
        for size in sizes:
            if self.elements.is_one(size):
                index.append(0)
                continue
            key = len(axes), size
            if key not in self._axes:
                self._axes[key] = Axis(f"i{len(axes)}", size)
            axes.append(self._axes[key])
            index.append(axes[-1].size)
        return tuple(axes), tuple(index)

    def temporary(self, value: Value) -> Strided:
        # Even when it is empty it has room for a clamped index to hit.
        sizes, is_open = value.sizes, self.elements.is_open
        room = product(size_max(size, 1) if is_open(size) else size for size in sizes)
        buffer = Buffer(value.dtype, room, () if any(map(is_open, sizes)) else sizes)
        return Strided(buffer, 0, contiguous_strides(sizes))

    def place_for(self, value: Value) -> Strided:
        return self.homes.pop(value, None) or self.temporary(value)

    def is_contiguous(self, place: Strided, sizes: Sequence[Size]) -> bool:
        dims = zip(sizes, place.strides, contiguous_strides(sizes), strict=True)
        return all(given == dense or self.elements.is_one(size) for size, given, dense in dims)

    def prefer(self, value: Value, place: Strided) -> None:
        """Ask that `value`, or what it rearranges, be made right in `place`."""
        if (found := self._through_views(value, place)) is not None:
            self.homes.setdefault(*found)
            if found[0].op is ops.fusion_group and self.homes[found[0]] is found[1]:
                self._prefer_stacks(*found, {})

    def _prefer_stacks(self, value: Value, place: Strided, outer: dict[Value, Value]) -> bool:
        """Loops whose stacks are only joined fill their parts of `place`. Whether there are any.

        `outer` has the operand for each input of the fusion group that `value` is in.
        """
        if (found := self._through_views(value, place)) is None:
            return False
        value, place = found
        if value in outer:
            return self._prefer_stacks(outer[value], place, {})
        if (node := value.node) is None:
            return False
        if node.op is ops.fusion_group and node.subgraph is not None:
            pairs = zip(node.subgraph.inputs, node.inputs, strict=True)
            inner = {name: operand for name, operand in pairs if operand.block is node.block}
            result = node.subgraph.outputs[node.outputs.index(value)]
            fills = self._prefer_stacks(result, place, inner)
        elif node.op is ops.concat:
            dim, offset, fills = node.attributes["dim"], place.offset, False
            for part in node.inputs:
                fills |= self._prefer_stacks(part, place._replace(offset=offset), outer)
                offset = offset + part.sizes[dim] * place.strides[dim]
        else:
            fills = node.op is ops.loop and value in Loop(node).stacks
        if fills:
            self.homes.setdefault(value, place)
        return fills

    def _through_views(self, value: Value, place: Strided) -> tuple[Value, Strided] | None:
        """What `value` rearranges, and where that must be for `value` to be in `place`."""
        while value.node is not None and value.op in (ops.permute, ops.reshape):
            base = value.node.inputs[0]
            if base.block is not value.block:
                return None
            if value.op is ops.permute:
                order = value.node.args[1]
                strides = tuple(place.strides[order.index(dim)] for dim in range(base.rank))
            elif (reshaped := self._reshaped_strides(place, value, base)) is not None:
                strides = reshaped
            else:
                return None
            value, place = base, place._replace(strides=strides)
        return value, place

    def _reshaped_strides(self, place: Strided, view: Value, base: Value) -> Index | None:
        """The strides that put `base` where its reshaped `view` is, if any do."""
        strides: list[Size] = []
        for new, old in self.elements.matching_runs(view.sizes, base.sizes):
            dims = zip(view.sizes[new], place.strides[new], strict=True)
            long = [(size, stride) for size, stride in dims if not self.elements.is_one(size)]
            unit = long[-1][1] if long else 1
            dense = contiguous_strides([size for size, _ in long])
            if any(stride != step * unit for (_, stride), step in zip(long, dense, strict=True)):
                return None
            strides += [step * unit for step in contiguous_strides(base.sizes[old])]
        return tuple(strides)

    def write(self, sizes: Sequence[Size], store_at: Callable[[Index], Store]) -> None:
        """Emit a nest over a shape, with the store that `store_at` gives for its index."""
        if 0 in sizes:
            return
        axes, index = self.domain(sizes)
        store = store_at(index)
        unchanged = store.value.op == "load" and store.value.payload == store.target
        if store.combine or not unchanged:
            self.statements.append(Nest(axes, [store]))

    def copy(self, value: Value, place: Strided, writer: object = None) -> None:
        self.write(
            value.sizes,
            lambda i: Store(place.at(i), self.elements.at(value, i), writer=writer or object()),
        )

    def fill(self, value: Value, place: Strided, number: int) -> None:
        filler = constant(number, value.dtype)
        self.write(value.sizes, lambda index: Store(place.at(index), filler, writer=object()))

    def keep(self, value: Value, place: Strided) -> Strided:
        """Note that `value` has been written to `place`, and is read from there."""
        self.elements.stored[self.elements.resolve(value)] = place
        self.elements.forget()
        return place

    def store(self, value: Value, place: Strided | None = None) -> Strided:
        place = place or self.place_for(value)
        self.copy(value, place)
        return self.keep(value, place)

    def address(self, value: Value) -> Strided | None:
        """Where `value` already is, if it is a plain view of memory."""
        axes, index = self.domain(value.sizes)
        element = self.elements.at(value, index)
        return _as_strided(element.payload, axes, index) if element.op == "load" else None

    def is_scattered(self, value: Value) -> bool:
        """Whether `value` is a small view of memory that no long dimension walks in steps of 1."""
        if not isinstance(value.type, TensorType) or value.device != CPU or not value.rank:
            return False
        if estimate(value.sizes[-1]) < LANES or estimate(value.type.numel) > _SMALL_VIEW:
            return False
        if (place := self.address(value)) is None or place.strides[-1] == 0:
            return False
        dims = zip(value.sizes, place.strides, strict=True)
        return not any(stride == 1 and estimate(size) >= LANES for size, stride in dims)

    def reads_in_strides(self, value: Value) -> bool:
        """Whether computing `value` walks through memory in even steps, with no division."""
        axes, index = self.domain(value.sizes)
        items = in_order([self.elements.at(value, index)], into_indices=False)
        return all(_as_strided(item.payload, axes, index) for item in items if item.op == "load")

    def deserves_storing(self, value: Value) -> bool:
        """Whether to store a pointwise value, instead of computing it at each use."""
        node = value.node
        assert node is not None
        operands = {self.elements.resolve(operand) for operand in node.inputs}
        weights = [
            self._weights[x]
            for x in operands
            if x in self._weights and x not in self.elements.stored
        ]
        own = node.op.cost
        cost = own + sum(weight.instructions for weight in weights)
        depth = 1 + max((weight.depth for weight in weights), default=0)
        self._weights[value] = _Weight(cost, depth)
        if depth > _DEEPEST:
            return True
        # A stored index could no longer be proved to be in range.
        is_index = not value.rank and not value.dtype.is_floating_point and cost < _DEAREST_INDEX
        return own > 0 and cost > _CHEAP and not is_index and _times_read(value) > 1


def _as_strided(access: Access, axes: Sequence[Axis], index: Index) -> Strided | None:
    """The tensor whose element at `index` is `access`, if the address is linear in the axes."""
    offset, steps = access.offset, {}
    for axis in axes:
        steps[axis.size], offset = split_linear(offset, axis)
    if any(not free_symbols(part).isdisjoint(axes) for part in (offset, *steps.values())):
        return None
    return Strided(access.buffer, offset, tuple(steps.get(i, 0) for i in index))  # type: ignore[arg-type]


def _times_read(value: Value) -> int:
    """About how often each element is read. Slices are taken to be disjoint."""
    whole = sliced = 0
    for user in value.users:
        if user.op in (ops.select, ops.window, ops.constant_chunk):
            sliced = max(sliced, *map(_times_read, user.outputs))
        elif user.op in (ops.expand, ops.gather, ops.unfold):
            whole += 2
        elif VIEW in user.op.traits:
            whole += _times_read(user.output)
        elif POINTWISE in user.op.traits and user.output.type.numel != value.type.numel:
            whole += 2
        else:
            whole += 1
    return whole + sliced
