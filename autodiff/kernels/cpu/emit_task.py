"""A task as one function: its sweeps, products, loops and branches.

Pointers and sizes come from the call's *slots*, through a list of slot numbers that is passed
along. So tasks that differ only in their buffers, as a model's layers do, share their code.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, Symbol, product
from autodiff.kernels.cpu import matmul, memory, threads
from autodiff.kernels.cpu.accumulators import THREAD
from autodiff.kernels.cpu.arithmetic import stored_kind
from autodiff.kernels.cpu.assembly import I64, PTR, Code, Kind, Reg
from autodiff.kernels.cpu.emit_nest import Evaluator, Surroundings, SweepEmitter
from autodiff.kernels.cpu.loop_order import Level, Sweep
from autodiff.kernels.cpu.packing import Pack, PlannedProduct, step_of
from autodiff.kernels.cpu.target import Target
from autodiff.kernels.cpu.tasks import PlannedRepeat, Task
from autodiff.kernels.description import Access, Axis, Branch, Buffer, common_factor

_WORK_BETWEEN_POLLS = 1 << 25
_FAR_ROWS = 512  # Bytes between a transposed left matrix's rows, from which it is copied.
PADDING = 64  # Bytes after each private copy, so that copies share no cache line.


class Flow(Surroundings):
    """Loops and branches, for tasks and for the function that calls them."""

    def __init__(self, code: Code, target: Target, slots: Reg, thread: Reg) -> None:
        self.code, self.target, self.slots, self.thread = code, target, slots, thread

    @abstractmethod
    def statements(self, body: list[Any]) -> None: ...

    @abstractmethod
    def enter_step(self, index: Axis, value: Reg) -> None: ...

    def control(self, statement: PlannedRepeat | Branch) -> None:
        code = self.code
        if isinstance(statement, Branch):
            holds = Evaluator(self).evaluate(statement.condition)
            then, otherwise, after = (code.fresh(name) for name in ("then", "else", "joined"))
            code.branch(holds, then, otherwise)
            for label, body in ((then, statement.then), (otherwise, statement.otherwise)):
                code.label(label)
                self.statements(body)
                code.jump(after)
            code.label(after)
            return
        self.statements(statement.prologue)
        trips = Evaluator(self).evaluate(statement.trips)
        stop = code.fresh("stop")
        period = 1 << max(_WORK_BETWEEN_POLLS // (statement.step_work + 8), 1).bit_length()
        with code.loop(0, trips) as step:
            if statement.condition is not None:
                self.leave_if(~Evaluator(self).evaluate(statement.condition), stop)
            extent = statement.index.extent
            if not isinstance(extent, int) or extent >= period:
                with code.when((step & (period - 1)).eq(period - 1), rarely=True):
                    self.leave_if(threads.should_stop(self.slots, self.thread), "failed")
            self.enter_step(statement.index, trips - 1 - step if statement.reverse else step)
            self.statements(statement.body)
        code.jump(stop)
        code.label(stop)

    def leave_if(self, condition: Reg, label: str) -> None:
        onwards = self.code.fresh("onwards")
        self.code.branch(condition, label, onwards)
        self.code.label(onwards)


class TaskEmitter(Flow):
    """`used` lists what the function reads from slots: buffers, symbols and failure messages."""

    def __init__(self, code: Code, target: Target, task: Task, on_stack: set[Buffer]) -> None:
        slots, self.numbers, thread, self.first_row, self.end_row = code.parameters
        super().__init__(code, target, slots, thread)
        self.task, self.on_stack = task, on_stack
        self.used: dict[Any, Reg] = {}
        self.pointers: dict[Buffer, Reg] = {}
        self.indices: dict[Symbol, Reg] = {THREAD: thread}

    def emit(self) -> None:
        self.statements(self.task.body)
        self.code.jump("failed")
        self.code.label("failed")
        self.code.ret()

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        body, self.code.lines = self.code.lines, self.code.entry
        yield
        self.code.lines = body

    def from_slot(self, item: Any, kind: Kind) -> Reg:
        if item not in self.used:
            with self.at_entry():
                entry = memory.element_at(self.numbers, "i32", len(self.used))
                number = memory.load(Kind("i32"), entry).convert("sext", "i64")
                self.used[item] = threads.read_slot(self.slots, number, kind)
        return self.used[item]

    def symbol(self, symbol: Symbol) -> Reg:
        return self.indices.get(symbol) or self.from_slot(symbol, I64)

    def pointer(self, buffer: Buffer) -> Reg:
        if buffer not in self.pointers:
            with self.at_entry():
                self.pointers[buffer] = self.locate(buffer)
        return self.pointers[buffer]

    def locate(self, buffer: Buffer) -> Reg:
        element = stored_kind(buffer.dtype).element
        if buffer in self.on_stack:
            return self.code.allocate(f"[{buffer.length} x {element}]")
        base = self.from_slot(buffer, PTR)
        if buffer not in self.task.private:
            return base
        sizes = Evaluator(self)
        own = sizes.size(private_bytes(self.task, buffer)) * self.thread
        base = memory.element_at(base, "i8", own)
        span = self.task.private[buffer]
        if span is None:
            return base
        assert self.task.rows is not None
        return memory.element_at(
            base, element, -self.first_row * sizes.size(span // self.task.rows)
        )

    def fail(self, message: str) -> None:
        threads.write_slot(self.slots, threads.STATUS, self.from_slot(message, I64))

    def enter_step(self, index: Axis, value: Reg) -> None:
        self.indices[index] = value

    def statements(self, body: list[Any]) -> None:
        for statement in body:
            if isinstance(statement, Sweep):
                SweepEmitter(self, statement, partial(self.bounds, statement)).emit(self.fail)
            elif isinstance(statement, Pack):
                self.pack(statement)
            elif isinstance(statement, PlannedProduct):
                self.product(statement)
            else:
                self.control(statement)

    def bounds(self, statement: Any, level: Level) -> tuple[Reg, Reg, int] | None:
        task, axis = self.task, level.axes[0]
        if task.rows is None or task.axes[statement] is not axis:
            return None
        scale = axis.extent // task.rows * product(inner.extent for inner in level.axes[1:])
        factor = Evaluator(self).size(scale)
        divisor = math.gcd(task.granule, common_factor(task.rows)) * common_factor(scale)
        return self.first_row * factor, self.end_row * factor, divisor

    def span_of(self, statement: Any, axis: Axis, sizes: Evaluator) -> tuple[Reg, Reg]:
        """The start and the end of the axis within this tile."""
        tile = self.bounds(statement, Level((axis,)))
        return tile[:2] if tile else (self.code.constant(I64, 0), sizes.size(axis.extent))

    def pack(self, pack: Pack) -> None:
        (column, inner), (store,), kernel = pack.axes, pack.stores, pack.kernel
        source, sizes = store.value.payload, Evaluator(self)
        start, stop = self.span_of(pack, column, sizes)
        stride = sizes.size(step_of(source, inner if pack.source == "rows" else column))
        with self.code.loop(start, stop, kernel.width) as first:
            sizes.indices.update({column: first, inner: None})
            matmul.pack(
                self.code,
                *(kernel.vector, kernel.vectors, pack.source),
                *(sizes.size(inner.extent), (stop - first).intrinsic("smin", kernel.width)),
                *(sizes.address(source), stride, sizes.address(store.target)),
            )

    def product(self, product: PlannedProduct) -> None:
        sizes, left, right = Evaluator(self), product.left, product.right
        row, column, inner = product.row, product.column, product.inner
        counts = []
        for axis in (row, column, inner):
            start, stop = self.span_of(product, axis, sizes)
            sizes.indices[axis] = start
            counts.append(stop - start)
        by_columns = product.source in ("columns", "packed")
        copy_left = (
            product.source == "packed"
            and step_of(left, row) == 1
            and estimate(step_of(left, inner)) * left.buffer.dtype.itemsize >= _FAR_ROWS
            and estimate(inner.extent) >= 128
        )

        def operand(access: Access, *axes: Axis) -> list[Reg]:
            return [sizes.address(access), *(sizes.size(step_of(access, axis)) for axis in axes)]

        with self.code.loop(*self.span_of(product, product.batch, sizes)) as batch:
            sizes.indices[product.batch] = batch
            matmul.multiply(
                self.code,
                product.kernel,
                product.source,
                copy_left,
                *counts,
                *operand(left, row, inner),
                *operand(right, column if by_columns else inner),
                *operand(product.result, row),
            )


def private_bytes(task: Task, buffer: Buffer) -> Size:
    """The room that each thread's copy takes."""
    span, rows = task.private[buffer], task.rows
    length = buffer.length
    if span is not None and rows is not None:
        length = span // rows * (min(task.tile, rows) if isinstance(rows, int) else task.tile)
    return (length * buffer.dtype.itemsize + 2 * PADDING - 1) // PADDING * PADDING
