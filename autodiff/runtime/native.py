"""Calling a graph's native code: one variant for each layout, one plan for each set of sizes."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autodiff.ir.errors import RunError
from autodiff.ir.graph import Graph, Value
from autodiff.ir.sizes import Size, Symbol, substitute
from autodiff.ir.symbols import bound_by, symbols_used
from autodiff.ir.types import CPU, ScalarType, TensorType, sizes_in
from autodiff.kernels.cpu import target as targets
from autodiff.kernels.cpu import threads
from autodiff.kernels.cpu.accumulators import THREAD_COUNT
from autodiff.kernels.cpu.emit_program import EMPTY, ENTRY, NUMBER, TENSOR, EmittedProgram
from autodiff.kernels.cpu.linker import Loaded
from autodiff.kernels.cpu.outline import outline
from autodiff.kernels.description import Axis, Buffer
from autodiff.kernels.lower import lower, tensor_constants
from autodiff.runtime import buffers
from autodiff.runtime.collector import collector_paused
from autodiff.runtime.interpreter import Frame
from autodiff.runtime.layouts import Order, dense_strides, stride_pattern

_MOST_PLANS = 256
_MOST_VARIANTS = 8  # After these, strides are passed at run time.
_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)
_NUMBER_FORMATS = {torch.int64: "q", torch.float64: "d", torch.bool: "?7x"}

# A forked child would wait for ever on the parent's OpenMP threads.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Variant(NamedTuple):
    program: EmittedProgram
    code: Loaded
    entry: Any
    strides: list[tuple[Size, ...]]


class NativeFunction:
    """`run(*inputs, symbols=None)` returns fresh outputs. What the code cannot take goes to
    `fallback`: tensors with no storage of their own, or sizes that come out as 0."""

    def __init__(
        self,
        graph: Graph,
        orders: Sequence[Order],
        name: str,
        fallback: Callable[..., Sequence[Any]],
    ) -> None:
        self._graph, self._name, self._fallback = graph, name, fallback
        self._constants = [
            value.node.attributes["value"] for value in tensor_constants(graph) if value.node
        ]
        self._inputs = [*graph.inputs, *tensor_constants(graph)]
        self._output_strides = [
            dense_strides(value.sizes, order)
            for value, order in zip(graph.outputs, orders, strict=True)
        ]
        used = set().union(*(symbols_used(node) for node in (*graph.nodes, graph.block.end)))
        self._symbols = sorted(used - set(bound_by(graph.inputs)), key=lambda s: s.order)
        self._sizes = {
            s for v in _all_values(graph) for s in sizes_in(v.type) if not isinstance(s, int)
        }
        self._variants: dict[Any, Variant | None] = {}
        self._plans: dict[Any, tuple[Any, ...] | None] = {}
        self.run = self._write_launcher()

    def _write_launcher(self) -> Callable[..., Sequence[Any]]:
        """Flat code, since on small tensors the call costs more than the kernel."""
        graph = self._graph
        names = [f"x{at}" for at in range(len(graph.inputs))]
        outputs = [f"y{at}" for at in range(len(graph.outputs))]
        key, passed = ["threads()"], []
        for name, value in zip(names, graph.inputs, strict=True):
            if isinstance(value.type, TensorType):
                key += [f"{name}.shape", f"{name}.stride()", f"{name}.dtype", f"{name}.is_neg()"]
            elif value.type.size is not None:
                key.append(name)
            passed.append(f"{name}.data_ptr()" if isinstance(value.type, TensorType) else name)
        key += [f"symbols[needed[{at}]]" for at in range(len(self._symbols))]
        passed += [f"constants[{at}].data_ptr()" for at in range(len(self._constants))]
        passed += [f"{name}.data_ptr()" for name in outputs]
        returned = [
            f"{name}.item()" if isinstance(value.type, ScalarType) else name
            for name, value in zip(outputs, graph.outputs, strict=True)
        ]
        arguments = "".join(f"{name}, " for name in names)
        source = f"""
def run({arguments}symbols=None):
    key = {", ".join(key)},
    plan = plans.get(key) or prepare(key, ({arguments}), symbols)
    if plan is None:
        return fallback({arguments}symbols=symbols)
    entry, table, size, variant, {"".join(f"make_{name}, " for name in outputs)} = plan
    {"; ".join(f"{name} = make_{name}()" for name in outputs) or "pass"}
    try:
        addresses = pack({", ".join(passed)})
    except RuntimeError:
        return fallback({arguments}symbols=symbols)
    try:
        arena = arenas.pop()
        if arena.size < size:
            del arena
            arena = Arena(size)
    except IndexError:
        arena = Arena(size)
    if profiler._is_profiler_enabled:
        with profiler.record_function(label):
            status = entry(addresses, table, arena.address)
    else:
        status = entry(addresses, table, arena.address)
    if status:
        report(status, arena, variant)
        return fallback({arguments}symbols=symbols)
    if size <= {buffers.KEPT_ARENA_BYTES}:
        arenas.append(arena)
    return [{", ".join(returned)}]
"""
        formats = [
            _NUMBER_FORMATS[value.dtype] if isinstance(value.type, ScalarType) else "Q"
            for value in self._inputs
        ]
        scope = {
            "threads": torch.get_num_threads,
            "plans": self._plans,
            "prepare": self._prepare,
            "fallback": self._fallback,
            "needed": self._symbols,
            "constants": self._constants,
            "pack": struct.Struct(f"={''.join(formats)}{len(outputs)}Q").pack,
            "arenas": buffers.idle_arenas,
            "Arena": buffers.Arena,
            "profiler": torch.autograd.profiler,
            "label": f"autodiff::{self._name}",
            "report": _report,
        }
        exec(compile(source, f"<launcher of {self._name}>", "exec"), scope)
        return scope["run"]  # type: ignore[return-value]

    def _prepare(self, key: Any, inputs: tuple[Any, ...], symbols: Any) -> tuple[Any, ...] | None:
        frame = Frame([], {symbol: symbols[symbol] for symbol in self._symbols})
        items = [*inputs, *self._constants]
        frame.bind(self._inputs, items, set())
        if not all(_fits(v, item, frame) for v, item in zip(self._inputs, items, strict=True)):
            return None
        if any(frame.size(size) <= 0 for size in self._sizes):
            return None
        variant = self._variant(items)
        if variant is None:
            return None
        for strides, item in zip(variant.strides, items, strict=True):
            for stride, actual in zip(strides, item.stride() if strides else (), strict=True):
                for symbol in () if isinstance(stride, int) else stride.symbols:
                    frame.symbols.setdefault(symbol, actual)
        frame.symbols[THREAD_COUNT] = torch.get_num_threads()
        shapes = [tuple(map(frame.size, value.sizes)) for value in self._graph.outputs]
        makers = [
            buffers.allocator(shape, tuple(map(frame.size, strides)), value.dtype)
            for value, shape, strides in zip(
                self._graph.outputs, shapes, self._output_strides, strict=True
            )
        ]
        roles = [
            NUMBER if not isinstance(item, torch.Tensor) else TENSOR if item.numel() else EMPTY
            for item in items
        ]
        table, size = _table(variant.program, roles, frame.symbols)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan = self._plans[key] = variant.entry, table, size, variant, *makers
        return plan

    def _variant(self, items: list[Any]) -> Variant | None:
        patterns = tuple(
            stride_pattern(value.sizes, item.shape, item.stride()) if value.rank else ()
            for value, item in zip(self._inputs, items, strict=True)
        )
        if patterns not in self._variants and len(self._variants) >= _MOST_VARIANTS:
            patterns = tuple(tuple(s if s in (0, 1) else None for s in each) for each in patterns)
        if patterns not in self._variants:
            strides = [
                tuple(Symbol("stride", 1).size if s is None else s for s in pattern)
                for pattern in patterns
            ]
            self._variants[patterns] = self._compile(strides, targets.current())
        return self._variants[patterns]

    @collector_paused()
    def _compile(self, strides: list[tuple[Size, ...]], target: targets.Target) -> Variant | None:
        if not target.converts_halves and any(
            getattr(value.type, "dtype", None) == torch.float16
            for value in _all_values(self._graph)
        ):
            return None
        try:
            description = lower(self._graph, strides, self._output_strides)
            program = EmittedProgram(description, target, max(torch.get_num_threads(), 2))
            if "kernels" in os.environ.get("AUTODIFF_LOG", ""):
                summary = textwrap.indent(outline(description, program.steps), ";   ")
                print(f"; {self._name}\n{summary}\n{program.module}\n", file=sys.stderr)
            code = Loaded(program.module, ENTRY, target)
        except Exception as error:
            if os.environ.get("AUTODIFF_VERIFY") == "1":
                raise
            message = f"autodiff: {self._name} runs in the interpreter: no native code ({error!r})"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return None
        return Variant(program, code, _ENTRY_TYPE(code.address), strides)


def _all_values(graph: Graph) -> list[Value]:
    values = list(graph.inputs)
    for node in graph.walk():
        values += node.outputs if node.subgraph is None else _all_values(node.subgraph)
    return [value for value in values if isinstance(value.type, TensorType)]


def _fits(value: Value, item: Any, frame: Frame) -> bool:
    """Whether the item is all that the code takes it to be. Its safety rests on this."""
    if not isinstance(value.type, TensorType):
        return not isinstance(item, torch.Tensor)
    sizes = tuple(map(frame.size, value.sizes))
    same = item.shape == sizes and item.dtype == value.dtype and item.device == CPU
    return same and not item.is_neg()


def _table(
    program: EmittedProgram, roles: list[int], symbols: dict[Symbol, Any]
) -> tuple[bytes, int]:
    """The slots' first values, and the size of the arena."""
    count = program.slot_count
    values, relative = [0] * count, [0] * count
    lives: list[Any] = [
        (substitute(size, symbols), first, last) for size, first, last in program.lives.values()
    ]
    offsets, size = buffers.lay_out(lives, 8 * count)
    for buffer, offset in zip(program.lives, offsets, strict=True):
        values[program.slot_of[buffer]], relative[program.slot_of[buffer]] = offset, 1
    for buffer, role in zip(program.passed, roles, strict=False):
        values[program.slot_of[buffer]] = role
    for item, slot in program.slot_of.items():
        if isinstance(item, str):
            values[slot] = slot
        elif not isinstance(item, (Buffer, Axis)):
            values[slot] = symbols[item]
    return struct.pack(f"={2 * count}q", *values, *relative), size


def _report(status: int, arena: buffers.Arena, variant: Variant) -> None:
    """Raise what stopped the call. It returns if only the interpreter can run these inputs."""
    slots = (ctypes.c_void_p * threads.RESERVED_SLOTS).from_address(arena.address)
    if slots[threads.EXCEPTION]:
        ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, slots[threads.EXCEPTION :]))
    for item, slot in variant.program.slot_of.items():
        if slot == status:
            raise RunError(item)
