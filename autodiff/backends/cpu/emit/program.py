"""A whole program as one native function, `status = entry(addresses, table, arena)`.

`addresses` holds the inputs and the outputs: a pointer for each tensor, a value for each number.
`table` holds the first values of the slots, which the function copies to the arena's start. The
temporaries lie after them, at offsets in the table, so one function serves all sizes.

The function allocates nothing. For a size that it binds as it runs, the table gives a *capacity*,
up to which the temporaries have room; at a larger value it stops, to be run again with more.
"""

import hashlib
from collections import Counter
from typing import Any

from autodiff.backends.cpu import slots, threads
from autodiff.backends.cpu.assembly import I64, PTR, VOID, Module, Reg, Variable
from autodiff.backends.cpu.emit.evaluator import VectorEvaluator
from autodiff.backends.cpu.emit.flow import EXIT, Flow
from autodiff.backends.cpu.emit.task import TaskEmitter, private_bytes
from autodiff.backends.cpu.schedule.divide import WORK_PER_THREAD, schedule
from autodiff.backends.cpu.schedule.tasks import Task
from autodiff.backends.cpu.target import Target
from autodiff.backends.cpu.threads import THREAD_COUNT
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, Symbol
from autodiff.kernels.arena import Lifetime, least_value
from autodiff.kernels.description import Axis, Bind, Buffer, Footprint, Program, own_reads, walk

ENTRY = "entry"
# What the table holds for an input or an output. Only a `TENSOR` must have an address other than 0.
UNCHECKED, TENSOR, NUMBER = range(3)
_SHARED_BYTES = 128 << 10  # From here up, temporaries of one loop's step share memory.
_STACK_BYTES = 512  # A temporary this small may live in registers.


class EmittedProgram(Flow):
    """`slot_of` numbers the buffers, symbols and failures. `passed` are the inputs and the
    outputs, and `lives` has the other buffers. `capacities` has a symbol for the capacity of each
    symbol that the function binds."""

    def __init__(self, program: Program, target: Target, cores: int) -> None:
        self.module = Module(target.features)
        self.steps = schedule(program, target, cores)
        self.slot_of: dict[Any, int] = {THREAD_COUNT: slots.THREADS}
        self.slot_count = slots.RESERVED_SLOTS
        self.lives: dict[Buffer, Lifetime] = {}
        self.capacities: dict[Symbol, Symbol] = {}
        self.passed = [*program.inputs, *program.outputs]
        self._users = Counter(buffer for step in walk(self.steps) for buffer in _buffers_of(step))
        self._passed = set(self.passed)
        self._step = 0  # The tasks so far.
        self._loops: list[range] = []  # The steps of each loop's body, inner loops first.
        for buffer in self.passed:
            self.slot(buffer)
        with self.module.function(ENTRY, I64, [PTR, PTR, PTR]) as code:
            super().__init__(code, target, code.parameters[2], code.constant(I64, 0))
            self.statements(self.steps)
            self._extend_lives_over_loops()
            self.begin_exit()
            code.ret(slots.read_slot(self.slots, slots.STATUS))
            # The first instructions are written last, when the slots have been counted.
            body, code.lines = code.lines, []
            self._fill_slots(*code.parameters[:2])
            code.lines += body

    def slot(self, item: Any) -> int:
        if item not in self.slot_of:
            self.slot_of[item] = self.slot_count
            self.slot_count += 1
        return self.slot_of[item]

    def _fill_slots(self, addresses: Reg, table: Reg) -> None:
        """The table is the slots' values, then for each slot whether to add the arena's address."""
        code, first = self.code, slots.RESERVED_SLOTS
        arena = self.slots.convert("ptrtoint", "i64")
        with code.loop(0, self.slot_count) as at:
            base = slots.read_slot(table, at + self.slot_count) * arena
            slots.write_slot(self.slots, at, slots.read_slot(table, at) + base)
        missing = Variable(code.constant(I64, 0))
        with code.loop(0, len(self.passed)) as at:
            given, role = slots.read_slot(addresses, at), slots.read_slot(table, at + first)
            own = slots.slot_address(addresses, at).convert("ptrtoint", "i64")
            slots.write_slot(self.slots, at + first, role.eq(NUMBER).select(own, given))
            missing.set((role.eq(TENSOR) & given.eq(0)).select(slots.NO_STORAGE, missing.get()))
        slots.write_slot(self.slots, slots.STATUS, missing.get())
        self.leave_if(missing.get().ne(0), EXIT)

    def pointer(self, buffer: Buffer) -> Reg:
        self._extend_life(buffer, buffer.nbytes)
        return slots.read_slot(self.slots, self.slot(buffer), PTR)

    def symbol(self, symbol: Symbol) -> Reg:
        return slots.read_slot(self.slots, self.slot(symbol))

    def enter_step(self, index: Axis, value: Reg) -> None:
        slots.write_slot(self.slots, self.slot(index), value)

    def _extend_life(self, buffer: Buffer, size: Size) -> None:
        if buffer not in self._passed:
            first = self.lives[buffer].first if buffer in self.lives else self._step
            self.lives[buffer] = Lifetime(size, first, self._step)

    def statements(self, body: list[Any]) -> None:
        for step in body:
            if isinstance(step, Task):
                self._call(step)
                self._step += 1
            elif isinstance(step, Bind):
                self._bind(step)
            else:
                self.control(step)

    def loop_body(self, body: list[Any]) -> None:
        first = self._step
        self.statements(body)
        self._loops.append(range(first, self._step))

    def _extend_lives_over_loops(self) -> None:
        """What is also used outside a body must outlast it. Small buffers do too: shared, they
        would save little and move between the threads' caches."""
        for buffer, (size, first, last) in self.lives.items():
            is_small = estimate(size) < _SHARED_BYTES
            for steps in self._loops:
                overlaps = first < steps.stop and last >= steps.start
                if overlaps and (is_small or first not in steps or last not in steps):
                    first, last = min(first, steps.start), max(last, steps.stop - 1)
            self.lives[buffer] = Lifetime(size, first, last)

    def _bind(self, bind: Bind) -> None:
        code, symbol, slot = self.code, bind.symbol, self.slot(bind.symbol)
        # After a failure the value may be anything.
        self.leave_if(slots.read_slot(self.slots, slots.STATUS).ne(0), EXIT)
        outer, value = self.symbol(symbol), VectorEvaluator(self).evaluate(bind.value)
        slots.write_slot(self.slots, slot, value)
        capacity = self.symbol(self.capacities.setdefault(symbol, Symbol("capacity")))
        least = least_value(symbol)
        unfit = (value < (-capacity if least is None else least)) | (value > capacity)
        with code.when(unfit, rarely=True):
            slots.write_slot(self.slots, slots.STATUS, value.like(slot))
        self.leave_if(unfit, EXIT)
        self.statements(bind.body)
        slots.write_slot(self.slots, slot, outer)

    def _call(self, task: Task) -> None:
        function, used = self._define(task)
        for item in used:
            if item in task.private:
                self._extend_life(item, private_bytes(task, item) * THREAD_COUNT.size)
            elif isinstance(item, Buffer):
                self._extend_life(item, item.nbytes)
        listed = ", ".join(f"i32 {self.slot(item)}" for item in used)
        name = f"slots{len(self.module.definitions)}"
        self.module.definitions[name] = f"@{name} = private constant [{len(used)} x i32] [{listed}]"
        code, zero = self.code, self.thread
        numbers = Reg(code, PTR, f"@{name}")
        if task.rows is None:
            code.call(VOID, function, self.slots, numbers, zero, zero, zero)
            return
        rows = VectorEvaluator(self).size(task.rows)
        # OpenMP rebuilds its pool when the team's size changes, so it is all threads or one.
        available = self.symbol(THREAD_COUNT)
        worth_it = task.work >= 2 * WORK_PER_THREAD or not isinstance(task.rows, int)
        team = (rows > task.granule).select(available, 1) if worth_it else zero.like(1)
        job = self.slots, numbers, rows, zero.like(task.granule), zero.like(task.tile)
        threads.run_tiles(code, team, Reg(code, PTR, f"@{function}"), *job)

    def _fits_on_stack(self, buffer: Buffer, task: Task) -> bool:
        if buffer in self._passed or self._users[buffer] > 1:
            return False
        whole_copy_each = buffer in task.private and task.private[buffer].per_row == 0
        small = isinstance(buffer.nbytes, int) and buffer.nbytes <= _STACK_BYTES
        return small and (task.rows is None or whole_copy_each)

    def _define(self, task: Task) -> tuple[str, list[Any]]:
        """The task's function, named by its text so that equal ones are one, and what it uses."""
        on_stack = {buffer for buffer in _buffers_of(task) if self._fits_on_stack(buffer, task)}
        with self.module.function("task", VOID, threads.TASK_PARAMETERS, "noinline") as code:
            emitter = TaskEmitter(code, self.target, task, on_stack)
            emitter.emit()
        text = self.module.definitions.pop("task")
        name = f"task_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        self.module.definitions[name] = text.replace("@task(", f"@{name}(", 1)
        return name, list(emitter.used)


def _buffers_of(step: Any) -> set[Buffer]:
    if isinstance(step, Task):
        footprint = Footprint.of(*step.body)
        return footprint.reads | footprint.writes
    return {access.buffer for access in own_reads(step)}
