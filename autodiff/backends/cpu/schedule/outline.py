"""A scheduled program as a few lines of text, to head its generated code in the log."""

from collections.abc import Iterable, Iterator
from typing import Any

from autodiff.backends.cpu.schedule.loop_order import OrderedNest
from autodiff.backends.cpu.schedule.packing import Pack, PlannedProduct
from autodiff.backends.cpu.schedule.tasks import WHOLE_SHARE, Task
from autodiff.kernels import description as kir
from autodiff.kernels.cost import instructions


def outline(program: kir.Program, steps: list[Any]) -> str:
    """Inputs are `x`, outputs `y` and temporaries `t`; one that each thread has to itself, `p`."""
    names = {buffer: f"x{at}" for at, buffer in enumerate(program.inputs)}
    names.update({buffer: f"y{at}" for at, buffer in enumerate(program.outputs)})
    return "\n".join(_lines(steps, names, Task([])))


def _lines(steps: list[Any], names: dict[kir.Buffer, str], task: Task) -> Iterator[str]:
    def listed(accesses: Iterable[kir.Access]) -> str:
        buffers = dict.fromkeys(access.buffer for access in accesses)
        return " ".join(
            names.setdefault(b, f"{'p' if b in task.private else 't'}{len(names)}") for b in buffers
        )

    for step in steps:
        if isinstance(step, Task):
            tile = f"tiles of {step.tile}" if step.tile < WHOLE_SHARE else "one tile a thread"
            yield "task" if step.rows is None else f"task over {step.rows} rows, {tile}"
            yield from (f"  {line}" for line in _lines(step.body, names, step))
        elif kir.bodies(step):
            heads: tuple[str, ...] = "if", "else"
            if isinstance(step, kir.Repeat):
                heads = "before the loop", f"loop of at most {step.index.extent} steps"
            elif isinstance(step, kir.Bind):
                heads = (f"with {step.symbol} from {listed(kir.own_reads(step))}",)
            for head, body in zip(heads, kir.bodies(step), strict=True):
                yield from [head] * bool(body)
                yield from (f"  {line}" for line in _lines(body, names, task))
        else:
            writes, reads = listed(kir.own_writes(step)), listed(kir.own_reads(step))
            yield f"{writes} = {_summary(step)} of {reads}"


def _summary(step: OrderedNest | Pack | PlannedProduct) -> str:
    if isinstance(step, PlannedProduct):
        extents = [axis.extent for axis in step.axes]
        return f"product {extents} ({step.source}, {step.kernel.name})"
    if isinstance(step, Pack):
        return f"pack {[axis.extent for axis in step.axes]} ({step.source})"
    if step.transposes:
        return f"transpose {[level.extent for level in step.levels]}"
    vectors = f"/{step.chains}x{step.lanes}" if step.chains > 1 else f"/{step.lanes}"
    loops = (
        f"{level.extent}{vectors if at == step.vector else ''}"
        for at, level in enumerate(step.levels)
    )
    folds = sum(store.combine is not None for store in step.stores)
    return f"sweep [{', '.join(loops)}] ({instructions(step)} ops, {folds} reductions)"
