"""An IR value's element at a given index, as a scalar computation on stored buffers."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autodiff.ir import ops
from autodiff.ir.facts import SizeFacts
from autodiff.ir.graph import Node, Value
from autodiff.ir.ops.random import GOLDEN, MIX_ROUNDS, fraction_bits
from autodiff.ir.ops.rules import promote
from autodiff.ir.sizes import (
    Expr,
    Size,
    Symbol,
    contiguous_strides,
    proves_nonnegative,
    size_max,
    symbols_of,
)
from autodiff.ir.types import ScalarType
from autodiff.kernels.description import (
    Scalar,
    ScalarOp,
    Strided,
    cast,
    computed,
    constant,
    from_size,
    load,
    proves_within,
    scalar,
)

Index = tuple[Size, ...]
HALVES = (torch.float16, torch.bfloat16)
_COMPARISONS = (ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge)
_SIZE_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.neg, ops.floor_divide, ops.remainder)
_LONG = torch.int64


class Elements:
    """Values in `stored` are loaded; any other is computed in place from its node's inputs."""

    def __init__(self, sizes: SizeFacts) -> None:
        self.sizes = sizes
        self.stored: dict[Value, Strided] = {}
        self.same: dict[Value, Value] = {}  # Across the edge of a fusion group.
        self.numbers: dict[Value, Size] = {}  # Loop indices, and sizes bound on the way.
        self.bound: set[Symbol] = set()  # The symbols of those sizes.
        self._known: dict[tuple[Value, Index], Scalar] = {}

    def resolve(self, value: Value) -> Value:
        while value in self.same:
            value = self.same[value]
        return value

    def place_of(self, value: Value) -> Strided:
        return self.stored[self.resolve(value)]

    def at(self, value: Value, index: Index) -> Scalar:
        value = self.resolve(value)
        if value in self.stored:
            if 0 in value.sizes:  # Only a failed assert lets anything ask.
                return constant(0, value.dtype)
            return load(self.stored[value].at(index))
        if (value, index) not in self._known:
            self._known[value, index] = self._compute(value, index)
        return self._known[value, index]

    def forget(self) -> None:
        """Drop what was computed, after a value has moved to or from memory."""
        self._known.clear()

    def broadcast(self, value: Value, index: Index) -> Scalar:
        """The element at an index into a shape that `value` is broadcast to."""
        return self.at(value, self._unbroadcast(value, index))

    def _unbroadcast(self, value: Value, index: Index) -> Index:
        aligned = zip(value.sizes, index[len(index) - value.rank :], strict=True)
        return tuple(0 if self.is_one(size) else i for size, i in aligned)

    def is_one(self, size: Size) -> bool:
        return self.sizes.proves_equal(size, 1)

    def is_open(self, size: Size) -> bool:
        """Whether the code itself settles the size, which may then be 0."""
        return not self.bound.isdisjoint(symbols_of(size))

    def position(self, value: Value, high: Size) -> Size:
        """A run-time `int` as an index in `[0, high]`."""
        size = self._as_size(value)
        # A constant was checked by its reader's shape rule.
        if size is not None and (value.is_constant or proves_within(size, high)):
            return size
        return self.clamp(self.at(value, ()), high)

    def clamp(self, index: Scalar, high: Size) -> Size:
        """`index` as a size in `[0, high]`."""
        if index.op == "size" and proves_within(index.payload, high):
            return index.payload
        below = scalar(ops.minimum, _LONG, index, from_size(high))
        return computed(scalar(ops.maximum, _LONG, below, from_size(0)), high).size

    def _as_size(self, value: Value) -> Size | None:
        """The number as an expression in sizes and loop indices, if it is one."""
        value = self.resolve(value)
        if value in self.numbers:
            return self.numbers[value]
        if value.is_constant:
            return value.literal if type(value.literal) in (int, Expr) else None
        if value.node is None or value in self.stored or value.type != ScalarType(_LONG):
            return value.type.size if isinstance(value.type, ScalarType) else None
        if value.op not in _SIZE_ARITHMETIC:
            return None
        operands: list[Any] = [self._as_size(operand) for operand in value.node.inputs]
        if any(operand is None for operand in operands):
            return None
        if value.op is ops.neg:
            return -operands[0]
        x, y, *alpha = operands
        if alpha:
            return x + y * alpha[0] if value.op is ops.add else x - y * alpha[0]
        if value.op is ops.mul:
            return x * y
        if not proves_nonnegative(y - 1):
            return None
        if value.op is ops.floor_divide:
            return x // y
        return x % y

    def _compute(self, value: Value, index: Index) -> Scalar:
        if value in self.numbers:
            return from_size(self.numbers[value])
        if value.is_constant:
            literal = value.literal
            return (
                from_size(literal) if isinstance(literal, Expr) else constant(literal, value.dtype)
            )
        node = value.node
        assert node is not None, "a block's parameters are stored"
        source = self._viewed(value, index)
        if source is not None:
            return self.at(node.inputs[0], source)
        if node.op is ops.gather:
            return self.at(node.inputs[0], self.gathered(node.inputs[0], node.inputs[1:], index))
        if node.op is ops.full:
            return cast(self.at(node.inputs[1], ()), value.dtype)
        if node.op is ops.iota:
            return from_size(index[0])
        if node.op is ops.item:
            return cast(self.at(node.inputs[0], (0,) * node.inputs[0].rank), value.dtype)
        if node.op is ops.fold_key:
            return _mix(*(cast(self.at(operand, ()), _LONG) for operand in node.inputs))
        if node.op is ops.uniform:
            counter = _flatten(index, value.sizes)
            return _uniform(_mix(self.at(node.inputs[0], ()), from_size(counter)), value.dtype)
        return self._pointwise(node, index)

    def _viewed(self, view: Value, index: Index) -> Index | None:
        """The index into a view's first input; None if `view` is not a view."""
        node = view.node
        assert node is not None
        base, *args = node.inputs
        if node.op is ops.reshape:
            return self._reshaped(index, view.sizes, base.sizes)
        if node.op is ops.expand:
            return self._unbroadcast(base, index)
        if node.op is ops.permute:
            return tuple(index[args[0].literal.index(dim)] for dim in range(base.rank))
        if node.op is ops.flip:
            flipped = args[0].literal
            return tuple(view.sizes[d] - 1 - i if d in flipped else i for d, i in enumerate(index))
        if node.op is ops.select:
            dim = args[0].literal
            return *index[:dim], self.position(args[1], base.sizes[dim] - 1), *index[dim:]
        if node.op is ops.unfold:
            dim, _, step = node.args[1:]
            return *index[:dim], index[dim] * step + index[-1], *index[dim + 1 : -1]
        if node.op is ops.diagonal:
            shift, first, second = node.args[1:]
            along = {first: index[-1] + size_max(-shift, 0), second: index[-1] + size_max(shift, 0)}
            others = iter(index)
            return tuple(along[dim] if dim in along else next(others) for dim in range(base.rank))
        if node.op is ops.window:
            dim, length, step = args[0].literal, args[2].literal, args[3].literal
            start = self.position(args[1], base.sizes[dim] - 1 - (length - 1) * step)
        elif node.op is ops.constant_chunk:
            dim, step = node.attributes["dim"], 1
            start = view.sizes[dim] * node.outputs.index(view)
        else:
            return None
        return *index[:dim], start + index[dim] * step, *index[dim + 1 :]

    def gathered(self, table: Value, indices: Sequence[Value], index: Index) -> Index:
        """The index into `table` of an element that `indices` pick from it."""
        picked = len(index) - (table.rank - len(indices))
        rows = []
        for positions, size in zip(indices, table.sizes, strict=False):
            position = self.broadcast(positions, index[:picked])
            if self.is_open(size) and not proves_nonnegative(size - 1):
                # An empty table has no row to clamp to, so its load must stay in the empty loops.
                anchor = scalar(ops.mul, _LONG, from_size(sum(index[:picked])), from_size(0))
                position = scalar(ops.add, _LONG, position, anchor)
            rows.append(self.clamp(position, size - 1))
        return *rows, *index[picked:]

    def _reshaped(self, index: Index, new: Index, old: Index) -> Index:
        if 0 in old:
            return (0,) * len(old)
        result: list[Size] = []
        for new_dims, old_dims in self.matching_runs(new, old):
            flat = _flatten(index[new_dims], new[new_dims])
            above: Size = 0
            for size, stride in zip(old[old_dims], contiguous_strides(old[old_dims]), strict=True):
                quotient = above if self.is_one(size) else flat // stride
                result.append(0 if self.is_one(size) else quotient - above * size)
                above = quotient
        return tuple(result)

    def matching_runs(self, new: Index, old: Index) -> Iterator[tuple[slice, slice]]:
        """Split two shapes into the shortest runs of dimensions with equal element counts."""
        first_new = first_old = 0
        count: Size = 1
        for last_new, size in enumerate(new[:-1]):
            count = count * size
            other: Size = 1
            for last_old in range(first_old, len(old)):
                other = other * old[last_old]
                if self.sizes.proves_equal(count, other):
                    yield slice(first_new, last_new + 1), slice(first_old, last_old + 1)
                    first_new, first_old, count = last_new + 1, last_old + 1, 1
                    break
        yield slice(first_new, None), slice(first_old, None)

    def _pointwise(self, node: Node, index: Index) -> Scalar:
        dtype = node.output.dtype
        if node.op in (ops.to, ops.clone, ops.detach):
            return cast(self.broadcast(node.inputs[0], index), dtype)
        if node.op is ops.where:
            condition, x, y = (self.broadcast(operand, index) for operand in node.inputs)
            return scalar(ops.where, dtype, condition, cast(x, dtype), cast(y, dtype))
        operands = node.inputs
        common = promote([x.type for x in operands]) if node.op in _COMPARISONS else dtype
        # As in eager, a number beside a half-precision tensor is not rounded to it first.
        keeps_precision = common in HALVES and node.op in (ops.add, ops.sub, ops.mul, ops.div)
        args = [
            cast(
                self.broadcast(operand, index),
                torch.float32 if keeps_precision and operand.dtype != common else common,
            )
            for operand in operands
        ]
        if len(args) == 3:  # A sum or difference, whose second term is scaled.
            alpha = args.pop()
            if operands[2].literal != 1:
                args[1] = scalar(ops.mul, alpha.dtype, args[1], alpha)
        return scalar(node.op, dtype, *args)


def _flatten(index: Index, sizes: Index) -> Size:
    return sum(i * stride for i, stride in zip(index, contiguous_strides(sizes), strict=True))


def _mix(key: Scalar, counter: Scalar) -> Scalar:
    """64 random bits: the same as the interpreter draws."""

    def apply(op: ScalarOp, x: Scalar, y: Scalar | int) -> Scalar:
        return scalar(op, _LONG, x, constant(y, _LONG) if isinstance(y, int) else y)

    state = apply(ops.add, apply(ops.mul, counter, GOLDEN), apply(ops.add, key, GOLDEN))
    for shift, factor in MIX_ROUNDS:
        state = apply(ops.bitwise_xor, state, apply("shift_right_unsigned", state, shift))
        state = state if factor == 1 else apply(ops.mul, state, factor)
    return state


def _uniform(state: Scalar, dtype: torch.dtype) -> Scalar:
    bits = fraction_bits(dtype)
    top = scalar("shift_right_unsigned", _LONG, state, constant(64 - bits, _LONG))
    whole = cast(cast(top, torch.int32) if bits < 32 else top, dtype)
    return scalar(ops.mul, dtype, whole, constant(2.0**-bits, dtype))
