"""Which compiled form of a graph serves a call: there is one for each layout and scale."""

from collections.abc import Callable, Mapping, Sequence, Set
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from autodiff.backends.interpreter import Environment
from autodiff.backends.strides import ANY_ORDER, Order, OutputLayout, dense_strides, stride_pattern
from autodiff.collector import collector_paused
from autodiff.ir import switches
from autodiff.ir.estimates import expecting
from autodiff.ir.graph import Block, Graph, Value
from autodiff.ir.ops.registry import CONSTANT
from autodiff.ir.sizes import Size, Symbol, contiguous_strides, product, symbols_of
from autodiff.ir.symbols import bound_by, own_symbols, symbols_defined
from autodiff.ir.types import CPU, TensorType
from autodiff.kernels.description import Program
from autodiff.kernels.lower import lower, tensor_constants
from autodiff.kernels.support import nodes_within
from autodiff.kernels.verify import verify_program

_MOST_LAYOUTS = 8  # After these, strides are passed at run time.
_SMALL_BITS = 13  # All smaller tensors are scheduled alike.
_SCALE_BITS = 4  # Above that, tensors 16 times as large are scheduled again.

Strides = list[tuple[Size, ...]]
Artifact = TypeVar("Artifact")


class Specialization(NamedTuple, Generic[Artifact]):
    """The code for a call, the values of its symbols, and the outputs that it fills."""

    artifact: Artifact
    symbols: dict[Symbol, int]
    outputs: list[OutputLayout]


class _Compiled(NamedTuple, Generic[Artifact]):
    artifact: Artifact
    strides: Strides  # Of the inputs.
    orders: list[Order]  # Of the outputs.


class Specializations(Generic[Artifact]):
    """`inputs` are the graph's, then its tensor `constants`. The caller gives `outer_symbols`.

    `open_sizes` are the tensors' sizes that only the run itself settles.
    """

    def __init__(
        self,
        graph: Graph,
        orders: Sequence[Order],
        restructure: Callable[[Program], None],
        build: Callable[[Program], Artifact],
        runs: bool = True,
    ) -> None:
        self._graph, self._orders = graph, orders
        self._restructure, self._build = restructure, build
        self._runs = runs  # Code that is only measured may be given sizes that no call has.
        constants = tensor_constants(graph)
        self.constants = [value.node.attributes["value"] for value in constants if value.node]
        self.inputs = [*graph.inputs, *constants]
        self._output_strides = [
            dense_strides(value.sizes, order)
            for value, order in zip(graph.outputs, orders, strict=True)
        ]
        known = self.needed_symbols = _free_symbols(graph.block).union(bound_by(graph.inputs))
        self.outer_symbols = sorted(known - set(bound_by(graph.inputs)), key=lambda s: s.order)
        made = (v for node in graph.nodes for inner in nodes_within(node) for v in inner.outputs)
        self.types = {v.type for v in (*self.inputs, *made) if isinstance(v.type, TensorType)}
        sizes = {size for kind in self.types for size in kind.sizes if not isinstance(size, int)}
        self.open_sizes = {size for size in sizes if not symbols_of(size) <= known}
        self._settled_sizes = sizes - self.open_sizes
        self._element_counts = {
            product(size for size in kind.sizes if size not in self.open_sizes)
            for kind in self.types
            if not self._settled_sizes.isdisjoint(kind.sizes)
        }
        self._artifacts: dict[Any, _Compiled[Artifact]] = {}
        self._layouts: set[Any] = set()

    def choose(
        self, items: Sequence[Any], symbols: Any, is_readable: Callable[[Value, Any], bool]
    ) -> Specialization[Artifact] | None:
        """None if no code can take these items."""
        frame = Environment({symbol: symbols[symbol] for symbol in self.outer_symbols})
        frame.bind(self.inputs, items)
        # The code's safety rests on its inputs being all that it takes them to be.
        pairs = list(zip(self.inputs, items, strict=True))
        if not all(_is_as_declared(value, item, frame, is_readable) for value, item in pairs):
            return None
        return self.specialize(frame.symbols, [x.stride() if v.rank else () for v, x in pairs])

    def specialize(
        self, symbols: Mapping[Symbol, int], strides: Sequence[Sequence[int]]
    ) -> Specialization[Artifact] | None:
        """It needs no tensor. An input with no `strides` is contiguous.

        The sizes that come out as 0 get code of their own, but only on the CPU: else it is None.
        """
        frame = Environment(dict(symbols))
        empty = frozenset(size for size in self._settled_sizes if frame.size(size) <= 0)
        if empty:
            made = (frame.size(size) for value in self._graph.outputs for size in value.sizes)
            if min(made, default=0) < 0 or any(kind.device != CPU for kind in self.types):
                return None
        largest = max(map(frame.size, self._element_counts), default=0)
        scale = max(largest.bit_length() - _SMALL_BITS + _SCALE_BITS - 1, 0) // _SCALE_BITS
        pairs = zip(self.inputs, strides, strict=True)
        actual: list[Any] = [
            given or contiguous_strides(frame.sizes(v.sizes)) for v, given in pairs
        ]
        key = self._patterns(frame, actual), scale, empty
        compiled = self._artifacts.get(key)
        declared = compiled.strides if compiled else _with_symbols(key[0])
        for stride, number in zip(chain(*declared), chain(*actual), strict=True):
            for symbol in symbols_of(stride):
                frame.symbols.setdefault(symbol, number)
        if compiled is None:
            compiled = self._artifacts[key] = self._compile(declared, frame.symbols, empty)
        layouts = [
            _layout(frame.sizes(value.sizes), order, value.dtype)
            for value, order in zip(self._graph.outputs, compiled.orders, strict=True)
        ]
        return Specialization(compiled.artifact, frame.symbols, layouts)

    def _patterns(self, frame: Environment, actual: Sequence[Any]) -> Any:
        """The strides to specialise for; None for one that is passed at run time."""
        patterns = tuple(
            stride_pattern(value.sizes, frame.sizes(value.sizes), strides)
            for value, strides in zip(self.inputs, actual, strict=True)
        )
        if patterns not in self._layouts and len(self._layouts) >= _MOST_LAYOUTS:
            return tuple(tuple(s if s in (0, 1) else None for s in each) for each in patterns)
        self._layouts.add(patterns)
        return patterns

    def _compile(
        self, strides: Strides, symbols: dict[Symbol, int], empty: Set[Size]
    ) -> _Compiled[Artifact]:
        with collector_paused(), expecting(symbols):
            graph = _emptied(self._graph.copy(), empty) if empty else self._graph
            program = lower(graph, strides, self._output_strides)
            outputs = list(zip(program.outputs, graph.outputs, self._orders, strict=True))
            for buffer, value, order in outputs:
                if order == ANY_ORDER and buffer.sizes == value.sizes:
                    program.orders[buffer] = list(range(value.rank))
            self._restructure(program)
            if switches.verifies() and self._runs:
                values = *graph.inputs, *tensor_constants(graph), *graph.outputs
                spans = map(_span, values, (*strides, *self._output_strides))
                verify_program(program, list(spans), symbols)
            orders = [program.orders.get(buffer, order) for buffer, _, order in outputs]
            return _Compiled(self._build(program), strides, orders)


def _layout(sizes: tuple[Any, ...], order: Order, dtype: torch.dtype) -> OutputLayout:
    strides: Any = dense_strides(sizes, order)
    return OutputLayout(sizes, strides, dtype)


def _emptied(graph: Graph, empty: Set[Size]) -> Graph:
    """With a plain 0 for each of these sizes, so that lowering leaves out what has no elements."""
    values = list(graph.inputs)
    for node in graph.walk():
        values += (*node.outputs, *(value for block in node.blocks for value in block.parameters))
        if node.subgraph is not None:
            _emptied(node.subgraph, empty)
    for value in values:
        if isinstance(value.type, TensorType):
            value.type = value.type.with_sizes([0 if n in empty else n for n in value.sizes])
    return graph


def _with_symbols(patterns: Any) -> Strides:
    return [tuple(Symbol("stride", 1).size if s is None else s for s in each) for each in patterns]


def _span(value: Value, strides: Sequence[Size]) -> Size:
    """The elements from a tensor's first to its last."""
    steps = ((size - 1) * stride for size, stride in zip(value.sizes, strides, strict=True))
    return 0 if 0 in value.sizes else 1 + sum(steps)


def _is_as_declared(
    value: Value, item: Any, frame: Environment, is_readable: Callable[[Value, Any], bool]
) -> bool:
    if not isinstance(value.type, TensorType):
        return not isinstance(item, torch.Tensor)
    same = item.shape == frame.sizes(value.sizes) and item.dtype == value.dtype
    return same and is_readable(value, item)


def _free_symbols(block: Block) -> set[Symbol]:
    """Those that the block needs before any of its own nodes has bound them."""
    needed = own_symbols(block.end)
    for node in reversed(block.nodes):
        if node.op is CONSTANT:  # It counts where it is used.
            continue
        inner = node.blocks if node.subgraph is None else [node.subgraph.block]
        needed.update(own_symbols(node), *map(_free_symbols, inner))
        needed -= symbols_defined(node)
    return needed
