"""What a kernel computes, for any device: loop nests, products and control flow over buffers.

Addresses are size expressions over the nests' axes, so views cost nothing. Sizes, strides and
numbers may all be known only at run time.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from attrs import Factory, define, evolve, field

from autodiff.ir.errors import Failure
from autodiff.ir.graph import constant_key
from autodiff.ir.ops.registry import BY_NAME, Op
from autodiff.ir.ordering import operands_first
from autodiff.ir.sizes import Size, Symbol, proves_nonnegative, symbols_of, terms_of


def common_factor(size: Size) -> int:
    """The largest number that divides the size whatever its symbols are."""
    return math.gcd(*terms_of(size).values())


def proves_within(index: Size, high: Size) -> bool:
    return proves_nonnegative(index) and proves_nonnegative(high - index)


class Axis(Symbol):
    """The index of a loop that runs over `range(extent)`."""

    __slots__ = ("extent",)

    def __init__(self, name: str, extent: Size, hint: int | None = None) -> None:
        super().__init__(name, 0, extent - 1, hint)
        self.extent = extent


def domain_of(sizes: Sequence[Size]) -> tuple[tuple[Axis, ...], tuple[Size, ...]]:
    """New axes for a shape, and its index. A dimension of size 1 needs none."""
    axes = [None if size == 1 else Axis(f"i{at}", size) for at, size in enumerate(sizes)]
    return tuple(filter(None, axes)), tuple(0 if axis is None else axis.size for axis in axes)


class Computed(Symbol):
    """An index that comes from data. `value` clamps it, so no address can leave its buffer."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: Scalar, high: Size) -> None:
        super().__init__("index", 0, high)
        self.value = value


_indices: weakref.WeakValueDictionary[Any, Computed] = weakref.WeakValueDictionary()


def computed(value: Scalar, high: Size) -> Computed:
    """Equal indices are one symbol, so that equal addresses are equal expressions."""
    found = _indices.get((id(value), high))
    if found is None:
        found = _indices[id(value), high] = Computed(value, high)
    return found


@define(eq=False)
class Buffer:
    """Memory for one tensor: a temporary, or an input or output of the program."""

    dtype: torch.dtype
    length: Size  # In elements. Unused for a program's inputs and outputs.
    sizes: tuple[Size, ...] = ()  # From the outermost in memory, if it is one dense tensor.

    @property
    def nbytes(self) -> Size:
        return self.length * self.dtype.itemsize


class Access(NamedTuple):
    """One element. `offset` counts elements from the buffer's start."""

    buffer: Buffer
    offset: Size


class Strided(NamedTuple):
    """Where a tensor's elements are."""

    buffer: Buffer
    offset: Size
    strides: tuple[Size, ...]

    def at(self, index: Sequence[Size]) -> Access:
        steps = (i * stride for i, stride in zip(index, self.strides, strict=True))
        return Access(self.buffer, sum(steps, self.offset))


ScalarOp: TypeAlias = Op | Literal["const", "size", "load", "cast", "shift_right_unsigned"]


class Scalar:
    """One element's computation. Equal computations are one object: make them with `scalar`.

    `op` is `const`, `size` or `load`, whose `payload` is a number, a size or an access; `cast`;
    `shift_right_unsigned`; or a pointwise op. The operands of an op have one dtype, but for
    a `where`'s condition, and for numbers beside half-precision tensors, which are float32.
    """

    __slots__ = ("__weakref__", "args", "dtype", "op", "payload", "symbols")

    def __init__(
        self, op: ScalarOp, dtype: torch.dtype, args: tuple[Scalar, ...], payload: Any
    ) -> None:
        self.op, self.dtype, self.args, self.payload = op, dtype, args, payload
        self.symbols: frozenset[Symbol] = free_symbols(self.size).union(*(a.symbols for a in args))

    @property
    def size(self) -> Size:
        """The size expression that this evaluates, if any."""
        if self.op == "load":
            return self.payload.offset
        return self.payload if self.op == "size" else 0


_scalars: weakref.WeakValueDictionary[Any, Scalar] = weakref.WeakValueDictionary()


def scalar(op: ScalarOp, dtype: torch.dtype, *args: Scalar, payload: Any = None) -> Scalar:
    key = op, dtype, tuple(map(id, args)), constant_key(payload) if op == "const" else payload
    found = _scalars.get(key)
    if found is None:
        found = _scalars[key] = Scalar(op, dtype, args, payload)
    return found


def constant(number: Any, dtype: torch.dtype) -> Scalar:
    return scalar("const", dtype, payload=number)


def load(access: Access) -> Scalar:
    return scalar("load", access.buffer.dtype, payload=access)


def from_size(size: Size) -> Scalar:
    if isinstance(size, int):
        return constant(size, torch.int64)
    return scalar("size", torch.int64, payload=size)


def cast(value: Scalar, dtype: torch.dtype) -> Scalar:
    return value if value.dtype == dtype else scalar("cast", dtype, value)


def computed_in(size: Size) -> list[Computed]:
    """The indices in `size` that come from data, oldest first."""
    found = [] if isinstance(size, int) else [s for s in size.symbols if type(s) is Computed]
    return sorted(found, key=lambda symbol: symbol.order) if found[1:] else found


def free_symbols(size: Size) -> frozenset[Symbol]:
    """The symbols that `size` depends on, through computed indices too."""
    indices = computed_in(size)
    return (
        symbols_of(size).union(*(i.value.symbols for i in indices)) if indices else symbols_of(size)
    )


def in_order(roots: Iterable[Scalar], into_indices: bool = True) -> list[Scalar]:
    """Every scalar that `roots` need, each after its operands."""

    def operands(item: Scalar) -> Sequence[Scalar]:
        if item.args or not into_indices:
            return item.args
        return [index.value for index in reversed(computed_in(item.size))]

    return operands_first(list(roots), operands)


def index_values(sizes: Iterable[Size]) -> list[Scalar]:
    """The scalars that compute the data-dependent indices in these sizes."""
    return [index.value for size in sizes for index in computed_in(size)]


def loads_in(roots: Iterable[Scalar]) -> list[Access]:
    return [item.payload for item in in_order(roots) if item.op == "load"]


@define(frozen=True, eq=False)
class Store:
    """Writes `value` at each point of a nest.

    With `combine` (`add`, `mul`, `maximum` or `minimum`), the points that share a target are
    folded together, and with what the target held if the store `accumulates`. Stores with the same
    `writer` never overlap.
    """

    target: Access
    value: Scalar
    combine: str | None = None
    accumulates: bool = False
    writer: object = None

    @property
    def combiner(self) -> Op:
        return BY_NAME[self.combine or ""]


def identity(combine: str, dtype: torch.dtype) -> Any:
    """What a reduction starts from."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if dtype == torch.bool:
        return combine == "minimum"
    if dtype.is_floating_point:
        return float("inf" if combine == "minimum" else "-inf")
    return torch.iinfo(dtype).max if combine == "minimum" else torch.iinfo(dtype).min


class Check(NamedTuple):
    """Fails the run if `holds` is false at any point."""

    holds: Scalar
    failure: Failure


@define(eq=False)
class Nest:
    """One pass over `axes`, in any order. Every load sees memory as it was before the pass."""

    axes: tuple[Axis, ...]
    stores: list[Store]
    checks: list[Check] = Factory(list)
    _known: tuple[Any, list[Scalar], list[Access]] = field(init=False, default=(None, [], []))

    @property
    def roots(self) -> list[Scalar]:
        """The scalars that each point needs."""
        indices = index_values(store.target.offset for store in self.stores)
        return [*(s.value for s in self.stores), *(c.holds for c in self.checks), *indices]

    @property
    def scalars(self) -> list[Scalar]:
        """All that the roots need, in order. Every scheduler asks, many times."""
        return self._analysed()[1]

    @property
    def loads(self) -> list[Access]:
        return self._analysed()[2]

    def _analysed(self) -> tuple[Any, list[Scalar], list[Access]]:
        if self._known[0] != (parts := (*self.stores, *self.checks)):
            items = in_order(self.roots)
            self._known = parts, items, [item.payload for item in items if item.op == "load"]
        return self._known

    def scatters(self, store: Store) -> bool:
        """Whether the data decide which points write to the same place."""
        indices = computed_in(store.target.offset)
        return store.accumulates or any(not i.value.symbols.isdisjoint(self.axes) for i in indices)


@define(eq=False)
class Product:
    """`result[batch, row, column]` is the sum over `inner` of `left * right`.

    All three addresses are linear in the axes. `result`'s columns are adjacent, and so are
    `right`'s columns or its rows. Only the CPU's back end takes more: any address for each `batch`,
    a `Computed` offset for each row of one operand, and a float64 result of float32 operands.
    """

    batch: Axis
    row: Axis
    column: Axis
    inner: Axis
    left: Access
    right: Access
    result: Access

    @property
    def axes(self) -> tuple[Axis, Axis, Axis, Axis]:
        return self.batch, self.row, self.column, self.inner


@define(eq=False)
class Repeat:
    """Runs `prologue`, then `body` for each `index` below `trips` while `condition` holds."""

    index: Axis
    trips: Scalar
    reverse: bool
    condition: Scalar | None
    prologue: list[Any]
    body: list[Any]

    @property
    def is_counted(self) -> bool:
        """Whether the index takes every value."""
        return self.condition is None and self.trips is from_size(self.index.extent)


def counted(index: Axis, body: list[Any], reverse: bool = False) -> Repeat:
    return Repeat(index, from_size(index.extent), reverse, None, [], body)


@define(eq=False)
class Branch:
    condition: Scalar
    then: list[Any]
    otherwise: list[Any]


@define(eq=False)
class Bind:
    """Runs `body` with `symbol` standing for `value`: the length of a `while` loop's tapes, say.

    Any other size is known before the program starts, and is not 0. One that mentions `symbol` may
    be. Only the CPU's back end takes this statement.
    """

    symbol: Symbol
    value: Scalar
    body: list[Any]


Statement: TypeAlias = Nest | Product | Repeat | Branch | Bind


@define(eq=False)
class Program:
    """An input that is a number is a buffer of one element. `orders` has the outputs that may be
    laid out in any way, each with its dimensions from the outermost in memory to the innermost."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    body: list[Statement]
    orders: dict[Buffer, list[int]] = Factory(dict)


def bodies(statement: Any) -> list[list[Any]]:
    """The lists of statements inside this one. A back end may put steps of its own in them."""
    if isinstance(statement, Repeat):
        return [statement.prologue, statement.body]
    if isinstance(statement, Bind):
        return [statement.body]
    return [statement.then, statement.otherwise] if isinstance(statement, Branch) else []


def with_bodies(statement: Any, change: Callable[[list[Any]], list[Any]]) -> Any:
    """A copy of the statement, with `change` applied to each list of statements inside it."""
    names = {Repeat: ("prologue", "body"), Bind: ("body",), Branch: ("then", "otherwise")}
    return evolve(statement, **{n: change(getattr(statement, n)) for n in names[type(statement)]})


def walk(statements: Iterable[Any]) -> Iterator[Any]:
    for statement in statements:
        yield statement
        for body in bodies(statement):
            yield from walk(body)


def leaves_in(statements: Iterable[Any]) -> list[Nest | Product]:
    return [statement for statement in walk(statements) if isinstance(statement, (Nest, Product))]


def axes_in(statements: Iterable[Any]) -> list[Axis]:
    """Those of the nests and products, and the indices of the loops."""
    return [
        axis
        for each in walk(statements)
        for axis in ([each.index] if isinstance(each, Repeat) else getattr(each, "axes", ()))
    ]


def bound_in(statements: Iterable[Any]) -> set[Symbol]:
    return {statement.symbol for statement in walk(statements) if isinstance(statement, Bind)}


def own_reads(statement: Statement) -> list[Access]:
    """What the statement reads, apart from the statements inside it."""
    if isinstance(statement, Nest):
        return statement.loads + [s.target for s in statement.stores if s.accumulates]
    if isinstance(statement, Product):
        accesses = statement.left, statement.right, statement.result
        indices = index_values(access.offset for access in accesses)
        return [statement.left, statement.right, *loads_in(indices)]
    if isinstance(statement, Bind):
        return loads_in([statement.value])
    tests = [statement.condition, statement.trips if isinstance(statement, Repeat) else None]
    return loads_in(test for test in tests if test is not None)


def own_writes(statement: Statement) -> list[Access]:
    if isinstance(statement, Nest):
        return [store.target for store in statement.stores]
    return [statement.result] if isinstance(statement, Product) else []


def own_accesses(statement: Statement) -> list[Access]:
    return [*own_reads(statement), *own_writes(statement)]


class Footprint(NamedTuple):
    """The buffers that some statements read and write."""

    reads: set[Buffer]
    writes: set[Buffer]

    @staticmethod
    def of(*statements: Statement) -> Footprint:
        inner = list(walk(statements))
        return Footprint(
            {access.buffer for statement in inner for access in own_reads(statement)},
            {access.buffer for statement in inner for access in own_writes(statement)},
        )

    def conflicts(self, other: Footprint) -> bool:
        """Whether the order of the two matters."""
        return not (
            self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
            and self.reads.isdisjoint(other.writes)
        )

    def touches(self, other: Footprint) -> bool:
        """Whether the two share any buffer."""
        return self.conflicts(other) or not self.reads.isdisjoint(other.reads)

    def add(self, other: Footprint) -> None:
        self.reads.update(other.reads)
        self.writes.update(other.writes)
