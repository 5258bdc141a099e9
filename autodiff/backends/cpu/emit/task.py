"""A task as one function: its sweeps, products, loops and branches.

Pointers and sizes come from the call's *slots*, through a list of slot numbers that is passed
along. So tasks that differ only in their buffers, as a model's layers do, share their code.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from autodiff.backends.cpu import slots
from autodiff.backends.cpu.assembly import I64, PTR, Code, Kind, Reg
from autodiff.backends.cpu.emit import matmul, memory
from autodiff.backends.cpu.emit.arithmetic import stored_kind
from autodiff.backends.cpu.emit.evaluator import VectorEvaluator
from autodiff.backends.cpu.emit.flow import Flow
from autodiff.backends.cpu.emit.nest import Span, SweepEmitter
from autodiff.backends.cpu.schedule.loop_order import Level, OrderedNest
from autodiff.backends.cpu.schedule.packing import Pack, PlannedProduct, row_table, step_of
from autodiff.backends.cpu.schedule.tasks import Task
from autodiff.backends.cpu.target import Target
from autodiff.backends.cpu.threads import THREAD
from autodiff.ir.errors import Failure
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, Symbol, product, substitute
from autodiff.kernels.description import Access, Axis, Buffer, common_factor

# A transposed left matrix is copied when it has this many rows, this many bytes apart.
_MANY_ROWS, _FAR_ROWS = 128, 512
_LINE_BYTES = 64  # Left free after each private copy, so that copies share no cache line.


class TaskEmitter(Flow):
    """`used` lists what the function reads from slots: buffers, symbols and failures."""

    def __init__(self, code: Code, target: Target, task: Task, on_stack: set[Buffer]) -> None:
        shared, self.numbers, thread, self.first_row, self.end_row = code.parameters
        super().__init__(code, target, shared, thread)
        self.task, self.on_stack = task, on_stack
        self.used: dict[Any, Reg] = {}
        self.pointers: dict[Buffer, Reg] = {}
        self.indices: dict[Symbol, Reg] = {THREAD: thread}

    def emit(self) -> None:
        row = self.first_row
        for symbol, extent in reversed(self.task.coordinates):
            count = VectorEvaluator(self).size(extent)
            row, self.indices[symbol] = row / count, row - row / count * count
        self.statements(self.task.body)
        self.begin_exit()
        self.code.ret()

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit at the function's start, where every later instruction can see the result."""
        body, self.code.lines = self.code.lines, self.code.entry
        yield
        self.code.lines = body

    def from_slot(self, item: Any, kind: Kind) -> Reg:
        if item not in self.used:
            with self.at_entry():
                entry = memory.element_at(self.numbers, "i32", len(self.used))
                number = memory.load(Kind("i32"), entry).convert("sext", "i64")
                self.used[item] = slots.read_slot(self.slots, number, kind)
        return self.used[item]

    def symbol(self, symbol: Symbol) -> Reg:
        return self.indices.get(symbol) or self.from_slot(symbol, I64)

    def pointer(self, buffer: Buffer) -> Reg:
        if buffer not in self.pointers:
            with self.at_entry():
                self.pointers[buffer] = self.locate(buffer)
        return self.pointers[buffer]

    def locate(self, buffer: Buffer) -> Reg:
        """The address of element 0. A copy that holds only this tile begins after it."""
        element = stored_kind(buffer.dtype).element
        if buffer in self.on_stack:
            return self.code.allocate(f"[{buffer.length} x {element}]")
        base = self.from_slot(buffer, PTR)
        if buffer not in self.task.private:
            return base
        sizes = VectorEvaluator(self)
        own = sizes.size(private_bytes(self.task, buffer)) * self.thread
        base = memory.element_at(base, "i8", own)
        per_row = sizes.size(self.task.private[buffer].per_row)
        return memory.element_at(base, element, -self.first_row * per_row)

    def fail(self, failure: Failure) -> None:
        """The first failure stands: a wrong guess makes later checks fail too."""
        number = self.from_slot(failure, I64)
        with self.code.when(slots.read_slot(self.slots, slots.STATUS).eq(0)):
            slots.write_slot(self.slots, slots.STATUS, number)

    def enter_step(self, index: Axis, value: Reg) -> None:
        self.indices[index] = value

    def statements(self, body: list[Any]) -> None:
        for statement in body:
            if isinstance(statement, OrderedNest):
                SweepEmitter(self, statement, partial(self.bounds, statement)).emit(self.fail)
            elif isinstance(statement, Pack):
                self.pack(statement)
            elif isinstance(statement, PlannedProduct):
                self.product(statement)
            else:
                self.control(statement)

    def bounds(self, statement: Any, level: Level) -> Span | None:
        task, axis = self.task, level.axes[0]
        if task.rows is None or task.axes[statement] is not axis:
            return None
        scale = axis.extent // task.rows * product(inner.extent for inner in level.axes[1:])
        factor = VectorEvaluator(self).size(scale)
        divisor = math.gcd(task.granule, common_factor(task.rows)) * common_factor(scale)
        return Span(self.first_row * factor, self.end_row * factor, divisor)

    def range_of(self, statement: Any, axis: Axis, sizes: VectorEvaluator) -> tuple[Reg, Reg]:
        """The start and the end of the axis within this tile."""
        tile = self.bounds(statement, Level((axis,)))
        if tile is None:
            return self.code.constant(I64, 0), sizes.size(axis.extent)
        return tile.start, tile.stop

    def pack(self, pack: Pack) -> None:
        (column, inner), (store,), kernel = pack.axes, pack.stores, pack.kernel
        source, sizes = store.value.payload, VectorEvaluator(self)
        start, stop = self.range_of(pack, column, sizes)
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
        sizes, left, right = VectorEvaluator(self), product.left, product.right
        row, column, inner = product.row, product.column, product.inner
        counts = []
        for axis in (row, column, inner):
            start, stop = self.range_of(product, axis, sizes)
            sizes.indices[axis] = start
            counts.append(stop - start)
        by_columns = product.source in ("columns", "packed")

        def operand(access: Access, *axes: Axis) -> list[Reg]:
            strides = [sizes.size(step_of(access, axis)) for axis in axes]
            if table := row_table(access, axes[0]):
                strides[0] = sizes.address(table.value.payload)
                access = access._replace(offset=substitute(access.offset, {table: 0}))
            return [sizes.address(access), *strides]

        with self.code.loop(*self.range_of(product, product.batch, sizes)) as batch:
            sizes.indices[product.batch] = batch
            matmul.multiply(
                self.code,
                product.kernel,
                product.source,
                _copies_left(product),
                *counts,
                *operand(left, row, inner),
                *operand(right, column if by_columns else inner),
                *operand(product.result, row),
            )


def _copies_left(product: PlannedProduct) -> bool:
    """Whether reading a transposed left matrix in place would miss the cache at each step."""
    left = product.left
    return (
        product.source == "packed"
        and step_of(left, product.row) == 1
        and estimate(step_of(left, product.inner)) * left.buffer.dtype.itemsize >= _FAR_ROWS
        and estimate(product.inner.extent) >= _MANY_ROWS
    )


def private_bytes(task: Task, buffer: Buffer) -> Size:
    """The room that each thread's copy takes."""
    length = task.private[buffer].length
    return (length * buffer.dtype.itemsize + 2 * _LINE_BYTES - 1) // _LINE_BYTES * _LINE_BYTES
