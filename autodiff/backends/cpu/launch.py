"""Calling a graph's native code, through a Python function that is written for it."""

import ctypes
import struct
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autodiff.backends import buffers
from autodiff.backends.backend import Launcher, NativeCall, Runner
from autodiff.backends.cpu import target as targets
from autodiff.backends.cpu.emit.program import ENTRY, EmittedProgram
from autodiff.backends.cpu.linker import Loaded
from autodiff.backends.cpu.plan import CpuArtifact, CpuPlan, first_plan, next_plan
from autodiff.backends.cpu.restructure import restructure
from autodiff.backends.cpu.schedule.outline import outline
from autodiff.backends.cpu.schedule.packing import plan_products
from autodiff.backends.cpu.threads import THREAD_COUNT
from autodiff.backends.specializations import Specialization, Specializations
from autodiff.forks import in_each_child
from autodiff.ir import torch_private
from autodiff.ir.graph import Graph, Value
from autodiff.ir.sizes import Symbol
from autodiff.ir.types import ScalarType, TensorType
from autodiff.kernels.arena import Interval, lay_out, range_of
from autodiff.kernels.description import Program

_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)
_NUMBER_FORMATS = {torch.int64: "q", torch.float64: "d", torch.bool: "?7x"}

# A forked child would wait for ever on the parent's OpenMP threads.
in_each_child(lambda: torch.set_num_threads(1))


class CpuLauncher(Launcher[CpuArtifact, CpuPlan]):
    """The fallback gets tensors with no storage of their own."""

    def __init__(self, call: NativeCall) -> None:
        super().__init__(call)
        code = self.specializations
        has_halves = any(kind.dtype == torch.float16 for kind in code.types)
        self.is_usable = targets.current().converts_halves or not has_halves
        formats = [
            _NUMBER_FORMATS[value.dtype] if isinstance(value.type, ScalarType) else "Q"
            for value in code.inputs
        ]
        scope: dict[str, Any] = {
            "threads": torch.get_num_threads,
            "plans": self.plans,
            "prepare": self.prepare,
            "fallback": call.fallback,
            "needed": code.outer_symbols,
            "constants": code.constants,
            "pack": struct.Struct(f"={''.join(formats)}{len(call.graph.outputs)}Q").pack,
            "arenas": buffers.idle_arenas,
            "Arena": buffers.Arena,
            "profiler": torch.autograd.profiler,
            "label": self.profiler_label,
            "recover": self._recover,
        }
        source = _launcher_source(call.graph, code)
        exec(compile(source, f"<launcher of {self.name}>", "exec"), scope)
        self.run = scope["run"]
        self._drafts: Specializations[EmittedProgram] | None = None  # Never given to LLVM.

    def restructure(self, program: Program) -> None:
        restructure(program, targets.current(), _cores())
        plan_products(program.body, targets.current())  # It moves code, so it is verified too.

    def compile(self, program: Program) -> CpuArtifact:
        emitted = _emit(program)

        def listing() -> str:
            summary = textwrap.indent(outline(program, emitted.steps), ";   ")
            return f"; {self.name}\n{summary}\n{emitted.module}\n"

        self.log(listing)
        code = Loaded(emitted.module, ENTRY, emitted.target)
        return CpuArtifact(emitted, code, _ENTRY_TYPE(code.address))

    def can_read(self, value: Value, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and not tensor.is_neg()

    def plan(self, chosen: Specialization[CpuArtifact], items: Sequence[Any]) -> CpuPlan | None:
        given = {**chosen.symbols, THREAD_COUNT: torch.get_num_threads()}
        return first_plan(chosen.artifact, items, given, chosen.outputs)

    def arena_bytes(self, symbols: Mapping[Symbol, int]) -> int | None:
        if self._drafts is None:
            graph, orders = self.call.graph, self.call.orders
            self._drafts = Specializations(graph, orders, self.restructure, _emit, runs=False)
        code = self._drafts
        needed = {symbol: symbols[symbol] for symbol in code.needed_symbols}
        strides = [*(() for _ in self.call.graph.inputs), *(x.stride() for x in code.constants)]
        try:
            chosen = code.specialize(needed, strides) if self.is_usable else None
        except Exception as error:
            self.give_up("generating code", error)
            return None
        if chosen is None:
            return None
        values = {**symbols, **chosen.symbols, THREAD_COUNT: torch.get_num_threads()}
        ranges = {symbol: Interval(n, n) for symbol, n in values.items()}
        lives = chosen.artifact.lives.values()
        return lay_out([(max(range_of(n, ranges).high, 0), a, b) for n, a, b in lives], 0)[1]

    def _recover(self, key: Any, plan: CpuPlan, status: int, arena: buffers.Arena) -> Runner:
        """What to call after the code has stopped. It wrote to no input, so it can start again."""
        roomier = next_plan(plan, status, arena)
        if roomier is None:
            return self.call.fallback
        # Allocate first, so that a plan for which there is no memory is not kept.
        buffers.idle_arenas.append(buffers.Arena(roomier.arena_bytes))
        self.plans[key] = roomier
        return self.run


def _emit(program: Program) -> EmittedProgram:
    return EmittedProgram(program, targets.current(), _cores())


def _cores() -> int:
    return max(torch.get_num_threads(), 2)


def _launcher_source(graph: Graph, code: Specializations[CpuArtifact]) -> str:
    """Flat code, since on small tensors the call costs more than the kernel.

    The key holds all that a plan relies on. `pack` fails for a tensor with no storage.
    """
    names = [f"x{at}" for at in range(len(graph.inputs))]
    outputs = [f"y{at}" for at in range(len(graph.outputs))]
    key, passed = ["threads()"], []
    for name, value in zip(names, graph.inputs, strict=True):
        if isinstance(value.type, TensorType):
            key += [f"{name}.shape", f"{name}.stride()", f"{name}.dtype", f"{name}.is_neg()"]
        elif value.type.size is not None:
            key.append(name)
        passed.append(f"{name}.data_ptr()" if isinstance(value.type, TensorType) else name)
    key += [f"symbols[needed[{at}]]" for at in range(len(code.outer_symbols))]
    passed += [f"constants[{at}].data_ptr()" for at in range(len(code.constants))]
    passed += [f"{name}.data_ptr()" for name in outputs]
    returned = [
        f"{name}.item()" if isinstance(value.type, ScalarType) else name
        for name, value in zip(outputs, graph.outputs, strict=True)
    ]
    arguments = "".join(f"{name}, " for name in names)
    return f"""
def run({arguments}symbols=None):
    key = {", ".join(key)},
    plan = plans.get(key) or prepare(key, ({arguments}*constants,), symbols)
    if plan is None:
        return fallback({arguments}symbols=symbols)
    entry, table, size, [{", ".join(f"make_{name}" for name in outputs)}], _ = plan
    {"; ".join(f"{name} = make_{name}()" for name in outputs) or "pass"}
    try:
        addresses = pack({", ".join(passed)})
    except RuntimeError:
        return fallback({arguments}symbols=symbols)
    try:
        arena = arenas.pop()
        if arena.reserved < size:
            arena.reserve(size)
    except IndexError:
        arena = Arena(size)
    if profiler.{torch_private.PROFILER_FLAG}:
        with profiler.record_function(label):
            status = entry(addresses, table, arena.address)
    else:
        status = entry(addresses, table, arena.address)
    if status:
        return recover(key, plan, status, arena)({arguments}symbols=symbols)
    if arena.size <= {buffers.KEPT_ARENA_BYTES}:
        arenas.append(arena)
    return [{", ".join(returned)}]
"""
