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
from autodiff.ir.graph import Graph
from autodiff.ir.sizes import Symbol, substitute
from autodiff.ir.types import ScalarType, TensorType
from autodiff.kernels.cpu import slots
from autodiff.kernels.cpu import target as targets
from autodiff.kernels.cpu.emit_program import EMPTY, ENTRY, NUMBER, TENSOR, EmittedProgram
from autodiff.kernels.cpu.linker import Loaded
from autodiff.kernels.cpu.outline import outline
from autodiff.kernels.cpu.threads import THREAD_COUNT
from autodiff.kernels.description import Axis, Buffer, Program
from autodiff.runtime import buffers
from autodiff.runtime.layouts import Order
from autodiff.runtime.variants import MOST_PLANS, Variants

_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)
_NUMBER_FORMATS = {torch.int64: "q", torch.float64: "d", torch.bool: "?7x"}

# A forked child would wait for ever on the parent's OpenMP threads.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Variant(NamedTuple):
    program: EmittedProgram
    code: Loaded
    entry: Any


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
        self._variants = Variants(graph, orders, self._compile)
        has_halves = any(kind.dtype == torch.float16 for kind in self._variants.types)
        self._can_compile = targets.current().converts_halves or not has_halves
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
        key += [f"symbols[needed[{at}]]" for at in range(len(self._variants.outer_symbols))]
        passed += [f"constants[{at}].data_ptr()" for at in range(len(self._variants.constants))]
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
            for value in self._variants.inputs
        ]
        scope = {
            "threads": torch.get_num_threads,
            "plans": self._plans,
            "prepare": self._prepare,
            "fallback": self._fallback,
            "needed": self._variants.outer_symbols,
            "constants": self._variants.constants,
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
        items = [*inputs, *self._variants.constants]
        chosen = self._choose(items, symbols) if self._can_compile else None
        if chosen is None:
            return None
        variant, values, layouts = chosen
        roles = [
            NUMBER if not isinstance(item, torch.Tensor) else TENSOR if item.numel() else EMPTY
            for item in items
        ]
        table, size = _table(variant.program, roles, {**values, THREAD_COUNT: key[0]})
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        makers = [buffers.allocator(*layout) for layout in layouts]
        plan = self._plans[key] = variant.entry, table, size, variant, *makers
        return plan

    def _choose(self, items: list[Any], symbols: Any) -> Any:
        try:
            return self._variants.choose(items, symbols, lambda _, x: x.is_cpu and not x.is_neg())
        except Exception as error:
            if os.environ.get("AUTODIFF_VERIFY") == "1":
                raise
            self._can_compile = False
            message = f"autodiff: {self._name} runs in the interpreter: no native code ({error!r})"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return None

    def _compile(self, description: Program) -> Variant:
        target = targets.current()
        program = EmittedProgram(description, target, max(torch.get_num_threads(), 2))
        if "kernels" in os.environ.get("AUTODIFF_LOG", ""):
            summary = textwrap.indent(outline(description, program.steps), ";   ")
            print(f"; {self._name}\n{summary}\n{program.module}\n", file=sys.stderr)
        code = Loaded(program.module, ENTRY, target)
        return Variant(program, code, _ENTRY_TYPE(code.address))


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
    cells = (ctypes.c_void_p * slots.RESERVED_SLOTS).from_address(arena.address)
    exception = [ctypes.c_void_p(cells[at]) for at in slots.EXCEPTION]
    if exception[0]:
        ctypes.pythonapi.PyErr_Restore(*exception)
    for item, slot in variant.program.slot_of.items():
        if slot == status:
            raise RunError(item)
