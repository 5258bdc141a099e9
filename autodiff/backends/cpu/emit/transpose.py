"""A transposing copy, a block of registers at a time."""

import functools

from autodiff.backends.cpu.assembly import I64, PTR, VOID, Kind, Module, Reg
from autodiff.backends.cpu.emit import memory
from autodiff.backends.cpu.linker import call_routine

_GROUP_BITS = 128  # Shuffles are cheap within so many, and loads can fill each group by itself.


def transpose(vector: Kind, by_columns: bool, *args: Reg) -> None:
    """Takes the source's rows and columns, the source and its pitch, the target and its pitch.

    It finishes a few columns at a time if `by_columns`, or else a few rows: lines that are far
    apart compete for the cache, so each is best used up at once.
    """
    name = f"autodiff_transpose_{vector.suffix}_{'columns' if by_columns else 'rows'}"
    recipe = functools.partial(_write_transpose, vector, by_columns)
    call_routine(args[0].code, VOID, name, recipe, *args)


def transposed_block(kind: Kind, rows: list[Reg]) -> list[Reg]:
    """Given the address of a row for each lane, a vector for each of the first few columns."""
    group = _GROUP_BITS // kind.bits
    pieces = [memory.load(Kind(kind.element, group), row) for row in rows]
    square = [memory.joined(pieces[at::group]) for at in range(group)]
    low = [
        lane // group * group + lane % group // 2 + lane % 2 * kind.lanes
        for lane in range(kind.lanes)
    ]
    high = [lane + group // 2 for lane in low]
    for _ in range(group.bit_length() - 1):  # Interleaving the halves so often transposes.
        pairs = zip(square[: group // 2], square[group // 2 :], strict=True)
        square = [a.shuffle(half, b) for a, b in pairs for half in (low, high)]
    return square


def _write_transpose(vector: Kind, by_columns: bool, module: Module, name: str) -> None:
    element, group = vector.element, _GROUP_BITS // vector.bits
    with module.function(name, VOID, [I64, I64, PTR, I64, PTR, I64]) as code:
        rows, columns, source, source_pitch, target, target_pitch = code.parameters

        def block(kind: Kind, row: Reg, column: Reg) -> None:
            corner = memory.element_at(source, element, row * source_pitch + column)
            lines = [
                memory.element_at(corner, element, source_pitch * n) for n in range(kind.lanes)
            ]
            parts = transposed_block(kind, lines) if lines[1:] else [memory.load(kind, corner)]
            corner = memory.element_at(target, element, column * target_pitch + row)
            for n, part in enumerate(parts):
                memory.store(part, memory.element_at(corner, element, target_pitch * n))

        def region(lanes: int, down: tuple[Reg | int, Reg], across: tuple[Reg | int, Reg]) -> None:
            loops = [(*down, lanes), (*across, group if lanes > 1 else 1)]
            order = -1 if by_columns else 1
            with code.loop(*loops[::order][0]) as outer, code.loop(*loops[::order][1]) as inner:
                block(Kind(element, lanes), *(outer, inner)[::order])

        whole, done = columns & -group, rows.like(0)
        for lanes in (n for n in (16, 8, 4, 2) if group <= n <= vector.lanes):
            region(lanes, (done, done := rows & -lanes), (0, whole))
        region(1, (done, rows), (0, whole))
        region(1, (0, rows), (whole, columns))
        code.ret()
