"""Calling a graph's Triton kernels: one variant for each layout, one plan for each set of sizes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autodiff.ir.errors import RunError
from autodiff.ir.graph import Graph, Value
from autodiff.ir.sizes import Size, Symbol
from autodiff.ir.symbols import bound_by, symbols_used
from autodiff.ir.types import CPU, ScalarType, TensorType, sizes_in
from autodiff.kernels.cuda.tiling import ALIGNMENT
from autodiff.kernels.lower import lower, tensor_constants
from autodiff.kernels.support import adds_at_indices, nodes_within
from autodiff.runtime import cuda_graphs
from autodiff.runtime.cuda_plan import Layout, Plan, Variant
from autodiff.runtime.interpreter import Frame
from autodiff.runtime.layouts import Order, dense_strides, stride_pattern

_MOST_PLANS = 256
_MOST_VARIANTS = 8  # After these, strides are passed at run time.

_UNSEEN: Any = object()

Call = Callable[[list[Any]], list[Any]]


class TritonFunction:
    """`run(*inputs, symbols=None)` queues the work on the current stream of `device`, and returns
    fresh outputs. What the kernels cannot take goes to `fallback`, as does everything once they
    have failed to compile or launch."""

    def __init__(
        self,
        graph: Graph,
        orders: Sequence[Order],
        name: str,
        fallback: Callable[..., Sequence[Any]],
        device: torch.device,
    ) -> None:
        self._graph, self._name, self._fallback, self._device = graph, name, fallback, device
        constants = tensor_constants(graph)
        self._constants = [value.node.attributes["value"] for value in constants if value.node]
        self._inputs = [*graph.inputs, *constants]
        self._output_strides = [
            dense_strides(value.sizes, order)
            for value, order in zip(graph.outputs, orders, strict=True)
        ]
        used = set().union(*(symbols_used(node) for node in (*graph.nodes, graph.block.end)))
        self._symbols = sorted(used - set(bound_by(graph.inputs)), key=lambda s: s.order)
        nodes = [inner for node in graph.nodes for inner in nodes_within(node)]
        values = [*self._inputs, *(value for node in nodes for value in node.outputs)]
        self._sizes = {
            size
            for value in values
            if isinstance(value.type, TensorType)
            for size in sizes_in(value.type)
            if not isinstance(size, int)
        }
        self._is_deterministic = not any(map(adds_at_indices, nodes))
        self._tensors = self._positions(lambda v: isinstance(v.type, TensorType))
        self._size_numbers = self._positions(
            lambda v: isinstance(v.type, ScalarType) and sizes_in(v.type)
        )
        # A CPU tensor beside CUDA tensors is 0-d, or the kernels read it through a 0-d view.
        self._visitors = self._positions(
            lambda v: isinstance(v.type, TensorType) and v.device != device
        )
        self._numbers_out = [
            at for at, v in enumerate(graph.outputs) if isinstance(v.type, ScalarType)
        ]
        self._variants: dict[Any, Variant] = {}
        self._calls: dict[Any, Call | None] = {}
        self._has_failed = False

    def _positions(self, test: Callable[[Value], Any]) -> list[int]:
        return [at for at, value in enumerate(self._inputs) if test(value)]

    def run(self, *inputs: Any, symbols: Any = None) -> Sequence[Any]:
        wants_order = not self._is_deterministic and torch.are_deterministic_algorithms_enabled()
        if not self._has_failed and not wants_order:
            try:
                outputs = self._run_kernels([*inputs, *self._constants], symbols)
                if outputs is not None:
                    return outputs
            except (RunError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if os.environ.get("AUTODIFF_VERIFY") == "1":
                    raise
                self._has_failed = True
                message = f"autodiff: {self._name} runs in the interpreter: no kernels ({error!r})"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self._fallback(*inputs, symbols=symbols)

    def _run_kernels(self, items: list[Any], symbols: Any) -> Sequence[Any] | None:
        for at in self._visitors:
            if items[at].dim():  # The clone is not pinned, so the driver copies it at once.
                items[at] = items[at].clone().to(self._device, non_blocking=True)
        tensors = [items[at] for at in self._tensors]
        key = (
            *[symbols[symbol] for symbol in self._symbols],
            *[items[at] for at in self._size_numbers],
            *[(x.shape, x.stride(), x.dtype, x.device, _alignment(x)) for x in tensors],
        )
        if self._device != CPU and torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):
                return self._launch(key, items, symbols)
        return self._launch(key, items, symbols)

    def _launch(self, key: Any, items: list[Any], symbols: Any) -> Sequence[Any] | None:
        call = self._calls.get(key, _UNSEEN)
        if call is _UNSEEN:
            if len(self._calls) >= _MOST_PLANS:
                self._calls.clear()
            call = self._calls[key] = self._prepare(items, symbols)
        if call is None:
            return None
        if torch.autograd.profiler._is_profiler_enabled:
            with torch.autograd.profiler.record_function(f"autodiff::{self._name}"):
                outputs = call(items)
        else:
            outputs = call(items)
        for at in self._numbers_out:  # Only when the kernels are simulated.
            outputs[at] = outputs[at].item()
        return outputs

    def _prepare(self, items: list[Any], symbols: Any) -> Call | None:
        frame = Frame([], {symbol: symbols[symbol] for symbol in self._symbols})
        frame.bind(self._inputs, items, set())
        if not all(self._fits(v, item, frame) for v, item in zip(self._inputs, items, strict=True)):
            return None
        if any(frame.size(size) <= 0 for size in self._sizes):
            return None
        variant = self._variant(items)
        for strides, item in zip(variant.strides, items, strict=True):
            for stride, actual in zip(strides, item.stride() if strides else (), strict=True):
                for symbol in () if isinstance(stride, int) else stride.symbols:
                    frame.symbols.setdefault(symbol, actual)
        layouts = [
            Layout(tuple(map(frame.size, v.sizes)), tuple(map(frame.size, strides)), v.dtype)
            for v, strides in zip(self._graph.outputs, self._output_strides, strict=True)
        ]
        if variant.has_host_loop:
            return cuda_graphs.Replayer(variant, frame.symbols, items, layouts, self._device).run
        return Plan(variant, frame.symbols, items, layouts, self._device).run

    def _fits(self, value: Value, item: Any, frame: Frame) -> bool:
        """Whether the item is all that the kernels take it to be. Their safety rests on this."""
        if not isinstance(value.type, TensorType):
            return not isinstance(item, torch.Tensor)
        device = self._device if value.rank else value.device
        same = item.shape == tuple(map(frame.size, value.sizes)) and item.dtype == value.dtype
        return same and item.device == device and _alignment(item) is not None

    def _variant(self, items: list[Any]) -> Variant:
        patterns = tuple(
            stride_pattern(value.sizes, item.shape, item.stride()) if value.rank else ()
            for value, item in zip(self._inputs, items, strict=True)
        )
        if patterns not in self._variants and len(self._variants) >= _MOST_VARIANTS:
            patterns = tuple(tuple(s if s in (0, 1) else None for s in each) for each in patterns)
        if patterns not in self._variants:
            strides: list[tuple[Size, ...]] = [
                tuple(Symbol("stride", 1).size if s is None else s for s in pattern)
                for pattern in patterns
            ]
            program = lower(self._graph, strides, self._output_strides)
            on_host = self._positions(lambda v: not v.rank and v.device == CPU)
            self._variants[patterns] = Variant(program, strides, on_host)
        return self._variants[patterns]


def _alignment(tensor: torch.Tensor) -> bool | None:
    """Whether its address allows wide loads; None if its elements are not plainly in memory."""
    if tensor.is_neg() or not torch._C._has_storage(tensor):
        return None
    address = tensor.data_ptr()
    return address % ALIGNMENT == 0 if address or not tensor.numel() else None
