"""Replay the launches of a program that has loops as one CUDA graph.

A graph keeps its kernels' arguments. So it works on its own copies of the inputs, numbers included,
its results are copied out, and it serves one set of sizes on one stream.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Symbol, substitute
from autodiff.ir.types import CPU
from autodiff.kernels.cuda.schedule import HostLoop, Step
from autodiff.runtime.cuda_plan import Plan, Variant, as_number
from autodiff.runtime.layouts import Layout

MOST_BYTES = 2 << 30  # That all recordings together keep.
MOST_LAUNCHES = 50_000  # In one graph.

Outputs = list[torch.Tensor]


class Driver:
    """All that this module asks of `torch.cuda`, for one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side_streams: dict[int, torch.cuda.Stream] = {}

    def stream(self) -> int | None:
        """The current stream; None while the caller is capturing a graph of its own."""
        if torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_stream(self._device).cuda_stream

    def record(self, launch: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
        """A function that repeats the launches, and the tensors that it fills.

        `torch.cuda.graph` would wait for the device. Each stream has its own side stream, since
        the graphs captured on one share its cuBLAS workspace.
        """
        current = torch.cuda.current_stream(self._device)
        if current.cuda_stream not in self._side_streams:
            self._side_streams[current.cuda_stream] = torch.cuda.Stream(self._device)
        side, graph = self._side_streams[current.cuda_stream], torch.cuda.CUDAGraph()
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                launch()  # cuBLAS may not set itself up during a capture.
                with _capturing(graph):
                    outputs = launch()
        finally:
            current.wait_stream(side)
        return graph.replay, outputs


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if gc.isenabled():  # It could destroy another graph, which CUDA forbids during a capture.
            gc.disable()
            undo.callback(gc.enable)
        graph.capture_begin(capture_error_mode="thread_local")
        undo.callback(graph.capture_end)
        yield


@functools.cache
def driver_for(device: torch.device) -> Driver | None:
    return None if device == CPU else Driver(device)


class _Recording(NamedTuple):
    inputs: list[torch.Tensor]
    replay: Callable[[], None]
    outputs: Outputs


_lock = threading.RLock()  # One thread's copies and replay must be queued with no other's between.
_replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()


class Replayer:
    """The first call launches each step, as sizes that never return would not repay a capture.
    So do all calls whose recording would pass the limits above."""

    def __init__(
        self,
        variant: Variant,
        symbols: dict[Symbol, Any],
        examples: Sequence[Any],
        layouts: Sequence[Layout],
        device: torch.device,
    ) -> None:
        self._device, self._on_host = device, variant.on_host
        self._dtypes = [buffer.dtype for buffer in variant.program.inputs]
        inputs = self._on_device(examples)
        self._plan = Plan(variant, symbols, inputs, layouts, device)
        self._bytes = self._plan.arena_bytes + sum(_span(x).nbytes for x in inputs)
        self._bytes += sum(math.prod(layout.sizes) * layout.dtype.itemsize for layout in layouts)
        self._may_record = _count_launches(variant.steps, symbols) <= MOST_LAUNCHES
        self._seen: set[Any] = set()
        self._recordings: dict[Any, _Recording] = {}
        with _lock:
            _replayers.add(self)

    def run(self, inputs: list[Any]) -> Outputs:
        driver = driver_for(self._device)
        stream = driver and driver.stream()
        if driver is not None and stream is not None and self._may_record:
            key = stream, _product_settings()
            with _lock:
                if key in self._seen and key not in self._recordings and self._has_room():
                    try:
                        self._recordings[key] = self._record(driver, inputs)
                    except torch.OutOfMemoryError:  # Plain launches need less.
                        self._may_record = False
                self._seen.add(key)
                if key in self._recordings:
                    return self._replay(self._recordings[key], inputs)
        return self._plan.run(self._on_device(inputs))

    def _on_device(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """A fill passes its number by value, where a copy would wait for the device."""
        tensors = list(inputs)
        for at in self._on_host:
            empty = torch.empty((), dtype=self._dtypes[at], device=self._device)
            tensors[at] = empty.fill_(as_number(inputs[at]))
        return tensors

    def _has_room(self) -> bool:
        kept = sum(other._bytes * len(other._recordings) for other in _replayers)
        return kept + self._bytes <= MOST_BYTES

    def _record(self, driver: Driver, inputs: list[Any]) -> _Recording:
        with torch.inference_mode(False), torch.no_grad():  # Later calls may be outside it.
            own = [
                _span(x).clone().as_strided(x.shape, x.stride()) for x in self._on_device(inputs)
            ]
            replay, outputs = driver.record(lambda: self._plan.run(own))
            return _Recording(list(map(_span, own)), replay, outputs)

    def _replay(self, recording: _Recording, inputs: list[Any]) -> Outputs:
        for at, (own, item) in enumerate(zip(recording.inputs, inputs, strict=True)):
            if at in self._on_host:
                own.fill_(as_number(item))
            else:
                own.copy_(_span(item))
        recording.replay()
        return [
            Layout(y.shape, y.stride(), y.dtype).empty(y.device).copy_(y) for y in recording.outputs
        ]


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from the tensor's first element to its last, whatever its strides."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _product_settings() -> tuple[Any, ...]:
    """A graph keeps the cuBLAS kernels that these chose."""
    settings = torch.backends.cuda.matmul
    return (
        settings.fp32_precision,
        settings.allow_fp16_accumulation,
        settings.allow_fp16_reduced_precision_reduction,
        settings.allow_bf16_reduced_precision_reduction,
    )


def _count_launches(steps: Sequence[Step], symbols: dict[Symbol, Any]) -> int:
    return sum(
        estimate(substitute(step.trips, symbols)) * _count_launches(step.body, symbols)
        if isinstance(step, HostLoop)
        else 1
        for step in steps
    )
