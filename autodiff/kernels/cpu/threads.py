"""Sharing tiles among the threads of torch's own OpenMP pool, and noticing Ctrl-C."""

from __future__ import annotations

from autodiff.kernels.cpu.assembly import I32, I64, PTR, VOID, Code, Kind, Module, Reg
from autodiff.kernels.cpu.linker import call_routine, process_function

# A call's first slots, each 64 bits.
STATUS, THREADS, EXCEPTION = 0, 1, 2
RESERVED_SLOTS = EXCEPTION + 3
INTERRUPTED, NO_STORAGE = -1, -2  # A positive status numbers a failed check.

TASK_PARAMETERS = (PTR, PTR, I64, I64, I64)
"""The slots, the task's slot numbers, the thread, and the tile's first and end rows."""
_JOB = (PTR, PTR, PTR, I64, I64, I64)  # The task, its first two arguments, rows, granule, tile.


def slot_address(slots: Reg, number: Reg | int) -> Reg:
    position = number if isinstance(number, Reg) else f"i64 {number}"
    return slots.code.assign(PTR, f"getelementptr i64, {slots}, {position}")


def read_slot(slots: Reg, number: Reg | int, kind: Kind = I64) -> Reg:
    return slots.code.assign(kind, f"load {kind}, {slot_address(slots, number)}")


def write_slot(slots: Reg, number: Reg | int, value: Reg) -> None:
    slots.code.do(f"store {value}, {slot_address(slots, number)}")


def run_tiles(code: Code, threads: Reg, *job: Reg) -> None:
    """Call a task for each tile. A thread's rows are adjacent, and a multiple of the granule."""
    call_routine(code, VOID, "autodiff_run_tiles", _write_run_tiles, threads, *job)


def _write_run_tiles(module: Module, name: str) -> None:
    with module.function("own_tiles", VOID, [PTR, I64, I64]) as code:
        job, thread, team = code.parameters
        task, slots, numbers, rows, granule, tile = (
            read_slot(job, at, kind) for at, kind in enumerate(_JOB)
        )
        granules = (rows + granule - 1) / granule
        first = granules * thread / team * granule
        end = (granules * (thread + 1) / team * granule).intrinsic("smin", rows)
        with code.loop(first, end, tile) as start:
            code.call(
                VOID, task, slots, numbers, thread, start, (start + tile).intrinsic("smin", end)
            )
        code.ret()
    has_pool = process_function("GOMP_parallel") is not None
    if has_pool:
        with module.function("worker", VOID, [PTR]) as code:
            place = (code.call(I32, f"omp_get_{what}") for what in ("thread_num", "num_threads"))
            code.call(
                VOID, "own_tiles", code.parameters[0], *(n.convert("sext", "i64") for n in place)
            )
            code.ret()
    with module.function(name, VOID, [I64, *_JOB]) as code:
        threads, *fields = code.parameters
        job = code.allocate(f"[{len(_JOB)} x i64]")
        for at, field in enumerate(fields):
            write_slot(job, at, field)
        if has_pool:
            with code.when(threads > 1):
                team = threads.convert("trunc", "i32")
                code.call(VOID, "GOMP_parallel", Reg(code, PTR, "@worker"), job, team, team.like(0))
                code.ret()
                code.label(code.fresh("unreachable"))
        code.call(VOID, "own_tiles", job, threads.like(0), threads.like(1))
        code.ret()


def should_stop(slots: Reg, thread: Reg) -> Reg:
    """Whether the call has failed. The calling thread first lets Python handle any signal."""
    return call_routine(slots.code, I64, "autodiff_poll", _write_poll, slots, thread).ne(0)


def _write_poll(module: Module, name: str) -> None:
    with module.function(name, I64, [PTR, I64]) as code:
        slots, thread = code.parameters

        def status() -> Reg:
            return code.assign(I64, f"load volatile i64, {slot_address(slots, STATUS)}")

        with code.when(thread.eq(0) & status().eq(0)):
            state = code.call(I32, "PyGILState_Ensure")
            with code.when(code.call(I32, "PyErr_CheckSignals").ne(0)):
                parts = (slot_address(slots, EXCEPTION + at) for at in range(3))
                code.call(VOID, "PyErr_Fetch", *parts)
                write_slot(slots, STATUS, thread.like(INTERRUPTED))
            code.call(VOID, "PyGILState_Release", state)
        code.ret(status())
