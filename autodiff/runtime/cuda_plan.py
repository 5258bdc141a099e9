"""A program's launches with every size known, so that a call only allocates and launches."""

from __future__ import annotations

import functools
import os
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autodiff.ir.sizes import Size, Symbol, substitute
from autodiff.ir.types import CPU
from autodiff.kernels.cuda.emit_kernel import Source, emit_kernel
from autodiff.kernels.cuda.schedule import HostLoop, Kernel, Step, launches, schedule, strides_along
from autodiff.kernels.cuda.tiling import ALIGNMENT
from autodiff.kernels.description import Access, Axis, Buffer, Footprint, Product, Program
from autodiff.runtime.buffers import lay_out
from autodiff.runtime.layouts import Layout

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


class Variant:
    """A program's schedule and sources, for inputs of given strides.

    The inputs at `on_host` are passed by value, unless the launches are to be replayed: a CUDA
    graph keeps its arguments, so it reads them from memory.
    """

    def __init__(self, program: Program, on_host: list[int]) -> None:
        self.program, self.on_host = program, on_host
        self.steps = schedule(program)
        self.has_host_loop = any(isinstance(step, HostLoop) for step in self.steps)
        self.by_value = set() if self.has_host_loop else {program.inputs[at] for at in on_host}
        self.sources = {
            step: emit_kernel(step, self.by_value)
            for step in launches(self.steps)
            if isinstance(step, Kernel)
        }
        if "kernels" in os.environ.get("AUTODIFF_LOG", ""):
            print(*(source.text for source, _ in self.sources.values()), sep="\n", file=sys.stderr)
        self.lives: dict[Buffer, tuple[Size, int, int]] = {}  # Bytes, first step and last step.
        for at, step in enumerate(self.steps):
            for launch in launches([step]):
                self._extend_lives(launch, at)
        for buffer in (*program.inputs, *program.outputs):
            self.lives.pop(buffer, None)

    def _extend_lives(self, launch: Kernel | Product, at: int) -> None:
        kernel = launch if isinstance(launch, Kernel) else Kernel([], [launch])
        footprint = Footprint.of(*kernel.body)
        for buffer in footprint.reads | footprint.writes:
            copies = kernel.programs if buffer in kernel.private else 1
            first = self.lives[buffer][1] if buffer in self.lives else at
            self.lives[buffer] = buffer.length * copies * buffer.dtype.itemsize, first, at


class _Call(NamedTuple):
    words: list[int]  # By slot: addresses, numbers passed by value, sizes and loop indices.
    tensors: list[Any]  # The inputs, the outputs, and the arena that holds the temporaries.
    stream: int | None


Action = Callable[[_Call], None]


class Plan:
    """`examples` show the inputs' layouts and alignment."""

    def __init__(
        self,
        variant: Variant,
        symbols: dict[Symbol, Any],
        examples: Sequence[Any],
        layouts: Sequence[Layout],
        device: torch.device,
    ) -> None:
        self._variant, self._symbols = variant, symbols
        self._layouts, self._device = layouts, device
        program = variant.program
        lives: list[Any] = [(self._size(size), *steps) for size, *steps in variant.lives.values()]
        self._offsets, self.arena_bytes = lay_out(lives, 0)
        self._passed = [*program.inputs, *program.outputs]
        self._slot_of: dict[Buffer | Symbol, int] = {
            buffer: slot for slot, buffer in enumerate([*self._passed, *variant.lives])
        }
        self._sizes: list[int] = []  # The first words of the slots after the buffers'.
        self._readers = [
            _as_word(buffer.dtype) if buffer in variant.by_value else torch.Tensor.data_ptr
            for buffer in self._passed
        ]
        self._unaligned = {
            buffer
            for buffer, item in zip(program.inputs, examples, strict=True)
            if buffer in variant.by_value or item.data_ptr() % ALIGNMENT
        }
        self._actions = [self._action(step) for step in variant.steps]

    def run(self, inputs: list[Any]) -> list[torch.Tensor]:
        device = self._device
        outputs = [layout.empty(device) for layout in self._layouts]
        tensors = inputs + outputs
        words = [read(item) for read, item in zip(self._readers, tensors, strict=True)]
        if self._offsets:
            arena = torch.empty(self.arena_bytes, dtype=torch.uint8, device=device)
            start = arena.data_ptr()
            words += [start + offset for offset in self._offsets]
            tensors.append(arena)
        stream = None if device == CPU else torch._C._cuda_getCurrentRawStream(device.index)
        call = _Call(words + self._sizes, tensors, stream)
        for action in self._actions:
            action(call)
        return outputs

    def _size(self, size: Size) -> Any:
        return substitute(size, self._symbols)

    def _slot(self, item: Buffer | Symbol) -> int:
        if item not in self._slot_of:
            assert isinstance(item, Symbol)
            self._slot_of[item] = len(self._slot_of)
            self._sizes.append(0 if isinstance(item, Axis) else self._symbols[item])
        return self._slot_of[item]

    def _varying(self, size: Size) -> Callable[[_Call], Any]:
        """Evaluates a size that may depend on the indices of loops."""
        rest = self._size(size)
        if isinstance(rest, int):
            return lambda call: rest
        slots = {index: self._slot(index) for index in rest.symbols}
        return lambda call: substitute(rest, {i: call.words[slot] for i, slot in slots.items()})

    def _action(self, step: Step) -> Action:
        if isinstance(step, Kernel):
            return self._kernel(step)
        return self._product(step) if isinstance(step, Product) else self._loop(step)

    def _kernel(self, kernel: Kernel) -> Action:
        source, parameters = self._variant.sources[kernel]
        slots = list(map(self._slot, parameters))
        aligned = tuple(
            item not in self._unaligned
            if isinstance(item, Buffer)
            else self._symbols.get(item, 1) % ALIGNMENT == 0
            for item in parameters
        )
        launch = launcher(source, aligned, self._size(kernel.programs), self._device)
        return lambda call: launch(*[call.words[slot] for slot in slots], stream=call.stream)

    def _product(self, item: Product) -> Action:
        batch = [] if item.batch.extent == 1 else [item.batch]
        left = self._view(item, item.left, [*batch, item.row, item.inner])
        right = self._view(item, item.right, [*batch, item.inner, item.column])
        result = self._view(item, item.result, [*batch, item.row, item.column])
        multiply: Any = torch.bmm if batch else torch.mm
        return lambda call: multiply(left(call), right(call), out=result(call))

    def _view(self, item: Product, access: Access, axes: list[Axis]) -> Callable[[_Call], Any]:
        steps, rest = strides_along(access, axes)
        sizes = [self._size(axis.extent) for axis in axes]
        strides = list(map(self._varying, steps))
        offset = self._varying(substitute(rest, {item.batch: 0}))
        slot, dtype = self._slot(access.buffer), access.buffer.dtype

        def view(call: _Call) -> torch.Tensor:
            if slot < len(self._passed):
                base = call.tensors[slot]
                start = base.storage_offset()
            else:
                base = call.tensors[-1].view(dtype)
                start = self._offsets[slot - len(self._passed)] // dtype.itemsize
            return base.as_strided(sizes, [s(call) for s in strides], start + offset(call))

        return view

    def _loop(self, loop: HostLoop) -> Action:
        slot, trips = self._slot(loop.index), self._varying(loop.trips)
        body = [self._action(step) for step in loop.body]

        def repeat(call: _Call) -> None:
            for index in range(trips(call))[:: -1 if loop.reverse else 1]:
                call.words[slot] = index
                for action in body:
                    action(call)

        return repeat


def as_number(item: Any) -> Any:
    return item.item() if isinstance(item, torch.Tensor) else item


def _as_word(dtype: torch.dtype) -> Callable[[Any], int]:
    if dtype.is_floating_point:
        return lambda item: _WORD.unpack(_DOUBLE.pack(as_number(item)))[0]
    return int


def launcher(
    source: Source, aligned: tuple[bool, ...], programs: int, device: torch.device
) -> Callable[..., None]:
    """A function that takes the kernel's arguments, as integers, and a stream."""
    if device == CPU:
        from autodiff.kernels.cuda.simulator import simulate

        return simulate(source, programs)
    from autodiff.kernels.cuda.compiler import compile_kernel

    return compile_kernel(source, aligned, _capability(device), device)[programs, 1, 1]


@functools.cache
def _capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
