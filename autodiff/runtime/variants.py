"""Which compiled form of a graph serves a call: there is one for each layout and scale."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from autodiff.ir.estimates import expecting
from autodiff.ir.graph import Graph, Value
from autodiff.ir.sizes import Size, Symbol
from autodiff.ir.symbols import bound_by, symbols_used
from autodiff.ir.types import TensorType
from autodiff.kernels.description import Program
from autodiff.kernels.lower import lower, tensor_constants
from autodiff.kernels.support import nodes_within
from autodiff.runtime.collector import collector_paused
from autodiff.runtime.interpreter import Frame
from autodiff.runtime.layouts import Layout, Order, dense_strides, stride_pattern

MOST_PLANS = 256
"""Sets of sizes for which a function keeps its calls ready."""
_MOST_LAYOUTS = 8  # After these, strides are passed at run time.
_SMALL_BITS = 13  # All smaller tensors are scheduled alike.
_SCALE_BITS = 4  # Above that, tensors 16 times as large are scheduled again.

Strides = list[tuple[Size, ...]]
Compiled = TypeVar("Compiled")


class Variants(Generic[Compiled]):
    """`inputs` are the graph's, then its tensor `constants`. The caller gives `outer_symbols`."""

    def __init__(
        self, graph: Graph, orders: Sequence[Order], build: Callable[[Program], Compiled]
    ) -> None:
        self._graph, self._build = graph, build
        constants = tensor_constants(graph)
        self.constants = [value.node.attributes["value"] for value in constants if value.node]
        self.inputs = [*graph.inputs, *constants]
        self._output_strides = [
            dense_strides(value.sizes, order)
            for value, order in zip(graph.outputs, orders, strict=True)
        ]
        used = set().union(*(symbols_used(node) for node in (*graph.nodes, graph.block.end)))
        self.outer_symbols = sorted(used - set(bound_by(graph.inputs)), key=lambda s: s.order)
        made = (v for node in graph.nodes for inner in nodes_within(node) for v in inner.outputs)
        self.types = {v.type for v in (*self.inputs, *made) if isinstance(v.type, TensorType)}
        self._compiled: dict[Any, tuple[Compiled, Strides]] = {}
        self._layouts: set[Any] = set()

    def choose(
        self, items: Sequence[Any], symbols: Any, is_readable: Callable[[Value, Any], bool]
    ) -> tuple[Compiled, dict[Symbol, int], list[Layout]] | None:
        """The code, its symbols' values and its outputs; None if it cannot take these items."""
        frame = Frame([], {symbol: symbols[symbol] for symbol in self.outer_symbols})
        frame.bind(self.inputs, items, set())
        # The code's safety rests on its inputs being all that it takes them to be.
        for value, item in zip(self.inputs, items, strict=True):
            if not isinstance(value.type, TensorType):
                if isinstance(item, torch.Tensor):
                    return None
            elif item.shape != tuple(map(frame.size, value.sizes)) or item.dtype != value.dtype:
                return None
            elif not is_readable(value, item):
                return None
        varying = [kind for kind in self.types if not isinstance(kind.numel, int)]
        if any(frame.size(size) <= 0 for kind in varying for size in kind.sizes):
            return None
        largest = max((frame.size(kind.numel) for kind in varying), default=0)
        scale = max(largest.bit_length() - _SMALL_BITS + _SCALE_BITS - 1, 0) // _SCALE_BITS
        compiled, strides = self._variant(self._patterns(items), scale, frame.symbols)
        for declared, item in zip(strides, items, strict=True):
            for stride, actual in zip(declared, item.stride() if declared else (), strict=True):
                for symbol in () if isinstance(stride, int) else stride.symbols:
                    frame.symbols.setdefault(symbol, actual)
        layouts = [
            Layout(tuple(map(frame.size, v.sizes)), tuple(map(frame.size, each)), v.dtype)
            for v, each in zip(self._graph.outputs, self._output_strides, strict=True)
        ]
        return compiled, frame.symbols, layouts

    def _patterns(self, items: Sequence[Any]) -> Any:
        patterns = tuple(
            stride_pattern(value.sizes, item.shape, item.stride()) if value.rank else ()
            for value, item in zip(self.inputs, items, strict=True)
        )
        if patterns not in self._layouts and len(self._layouts) >= _MOST_LAYOUTS:
            return tuple(tuple(s if s in (0, 1) else None for s in each) for each in patterns)
        self._layouts.add(patterns)
        return patterns

    def _variant(
        self, patterns: Any, scale: int, symbols: dict[Symbol, int]
    ) -> tuple[Compiled, Strides]:
        if (patterns, scale) not in self._compiled:
            strides = [
                tuple(Symbol("stride", 1).size if s is None else s for s in pattern)
                for pattern in patterns
            ]
            with collector_paused(), expecting(symbols):
                program = lower(self._graph, strides, self._output_strides)
                self._compiled[patterns, scale] = self._build(program), strides
        return self._compiled[patterns, scale]
