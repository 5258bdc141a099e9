"""Matrix products: a register-tile microkernel, the packing of its panels, and the loops round it.

The right matrix is read in panels a few vectors wide. The left one is read an element at a time,
so any strides do. A convolution's rows are not evenly spaced: then a table of their offsets takes
the place of the stride between them.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from autodiff.backends.cpu.assembly import I64, PTR, VOID, Code, Kind, Module, Reg, Variable
from autodiff.backends.cpu.emit import memory
from autodiff.backends.cpu.linker import call_routine
from autodiff.backends.cpu.target import Target

_DEPTH = 256  # Of one pass over a panel, so that it stays near the core.
_LEFT_ROWS = 48  # Of one copied block of a transposed left matrix.

Source = Literal["direct", "packed", "rows", "columns"]
"""The right matrix: used where it is, packed before, or packed here from its rows or columns."""


class Microkernel(NamedTuple):
    vector: Kind
    vectors: int  # Across a panel.
    rows: int  # Of the largest register tile.
    masked: bool  # Whether the last panel may be narrower.
    table: Literal["", "left", "right"] = ""  # The matrix whose rows are looked up.
    widens: bool = False  # Whether the result is float64, though the operands are not.
    depth: int = _DEPTH  # The most terms that are added up in registers.

    @property
    def result(self) -> Kind:
        return self.vector.of("double") if self.widens else self.vector

    def stride_kind(self, side: str) -> Kind:
        return PTR if self.table == side else I64

    @property
    def width(self) -> int:
        return self.vector.lanes * self.vectors

    @property
    def name(self) -> str:
        traits = "masked" * self.masked, self.table, "wide" * self.widens
        return "_".join(filter(None, (self.vector.suffix, f"{self.vectors}x{self.rows}", *traits)))


class _Shape(NamedTuple):
    vectors: int
    rows: int
    slowness: float  # Time for each multiply-add, against the best shape's.


_FOR_32_REGISTERS = _Shape(4, 6, 1.0), _Shape(3, 8, 1.02), _Shape(2, 8, 1.08), _Shape(1, 8, 1.5)
# NEON holds a vector of the left matrix for each row, beside the sums and a row of the panel.
_FOR_NEON = _Shape(4, 5, 1.0), _Shape(3, 6, 1.02), _Shape(2, 8, 1.08), _Shape(1, 8, 1.5)
_FOR_16_REGISTERS = _Shape(2, 6, 1.0), _Shape(1, 8, 1.5)


def choose_microkernel(target: Target, element: str, columns: int, exact: bool) -> Microkernel:
    """The shape that wastes least on `columns`, which is only a guess unless `exact`."""
    vector = Kind(element, target.vector_bits // Kind(element).bits)
    on_x86 = _FOR_32_REGISTERS if target.vector_bits == 512 else _FOR_16_REGISTERS
    shapes = _FOR_NEON if target.has_neon else on_x86

    def cost(shape: _Shape) -> float:
        width = shape.vectors * vector.lanes
        return -(-columns // width) * width * shape.slowness

    vectors, rows, _ = min(shapes, key=cost)
    ragged = not exact or columns % (vectors * vector.lanes) != 0
    return Microkernel(vector, vectors, rows, ragged or target.has_cheap_masks)


def multiply(code: Code, kernel: Microkernel, source: Source, copy_left: bool, *args: Reg) -> None:
    """Takes rows, columns, depth, the left matrix and its two strides, the right matrix and its
    stride (between panels, if packed), then the result and its row stride."""
    name = f"autodiff_multiply_{kernel.name}_{kernel.depth}_{source}{'_copy' if copy_left else ''}"
    recipe = functools.partial(_write_multiply, kernel, source, copy_left)
    call_routine(code, VOID, name, recipe, *args)


def pack(code: Code, vector: Kind, vectors: int, source: Source, *args: Reg) -> None:
    """Fill one panel. Takes depth, columns, the matrix, its stride, and the panel."""
    writer = _write_pack_rows if source == "rows" else _write_pack_columns
    kinds = [arg.kind for arg in args]
    name = f"autodiff_pack_{vector.suffix}_{vectors}_{source}_{kinds[3].suffix}"
    call_routine(code, VOID, name, functools.partial(writer, vector, vectors, kinds), *args)


def _parameters(kernel: Microkernel) -> list[Kind]:
    left, right = map(kernel.stride_kind, ("left", "right"))
    return [I64, I64, I64, PTR, left, I64, PTR, right, PTR, I64]


def _row_offset(stride: Reg, row: Reg) -> Reg:
    if stride.kind == PTR:
        return memory.load(I64, memory.element_at(stride, "i64", row))
    return row * stride


def _write_multiply(
    kernel: Microkernel, source: Source, copy_left: bool, module: Module, name: str
) -> None:
    element, width = kernel.vector.element, kernel.width
    with module.function(name, VOID, _parameters(kernel)) as code:
        rows, columns, depth, left, down, across, right, stride, result, pitch = code.parameters

        def at(pointer: Reg, offset: Reg) -> Reg:
            return memory.element_at(pointer, element, offset)

        def panel_at(k: Reg, n: Reg, deep: Reg, wide: Reg) -> tuple[Reg, Reg]:
            """The panel whose corner is at row `k` and column `n`, and its row stride."""
            if kernel.table == "right":
                return at(right, n), memory.element_at(stride, "i64", k)
            if source == "direct":
                return at(right, k * stride + n), stride
            if source == "packed":
                return at(right, n * stride + k * width), n.like(width)
            panel = code.allocate(f"[{(_DEPTH + kernel.vector.lanes) * width} x {element}]")
            corner = at(right, k * stride + n if source == "rows" else n * stride + k)
            pack(code, kernel.vector, kernel.vectors, source, deep, wide, corner, stride, panel)
            return panel, n.like(width)

        def sweep(k: Reg, deep: Reg, first: Reg, count: Reg, *block: Reg) -> None:
            """`count` rows from `first`, given as an address and two strides, by every panel."""

            def times(shape: Microkernel, n: Reg, wide: Reg, *panel: Reg) -> None:
                call_routine(
                    code,
                    VOID,
                    f"autodiff_panel_{shape.name}",
                    functools.partial(_write_panel, shape),
                    *(count, wide, deep, *block, *panel),
                    memory.element_at(result, kernel.result.element, first * pitch + n),
                    *(pitch, k),
                )

            # Only a packed panel has room for whole vectors past the last column.
            packs_last = kernel.table == "right" and kernel.masked
            whole = columns / width * width if packs_last else columns
            with code.loop(0, whole, width) as n:
                wide = (columns - n).intrinsic("smin", width)
                shape = kernel._replace(masked=False) if packs_last else kernel
                times(shape, n, wide, *panel_at(k, n, deep, wide))
            if packs_last:
                wide, panel = columns - whole, code.allocate(f"[{_DEPTH * width} x {element}]")
                with code.when(wide > 0):
                    source_rows = panel_at(k, whole, deep, wide)
                    pack(
                        code, kernel.vector, kernel.vectors, "rows", deep, wide, *source_rows, panel
                    )
                    last, is_narrow = kernel._replace(table=""), wide <= kernel.vector.lanes
                    narrow = last._replace(vectors=1, rows=8)
                    for shape, fits in (narrow, is_narrow), (last, ~is_narrow):
                        with code.when(fits):
                            times(shape, whole, wide, panel, whole.like(width))

        reach = depth.intrinsic("smax", 1)  # With no depth, one empty pass writes the zeros.
        passes = (reach + (kernel.depth - 1)) / kernel.depth
        step = (reach + passes - 1) / passes
        with code.loop(0, reach, step) as k:
            deep = (depth - k).intrinsic("smin", step)
            if copy_left:
                block = code.allocate(f"[{_DEPTH * _LEFT_ROWS} x {element}]")
                with code.loop(0, rows, _LEFT_ROWS) as m:
                    count = (rows - m).intrinsic("smin", _LEFT_ROWS)
                    vectors, corner = _LEFT_ROWS // kernel.vector.lanes, at(left, k * across + m)
                    pack(code, kernel.vector, vectors, "rows", deep, count, corner, across, block)
                    sweep(k, deep, m, count, block, m.like(1), m.like(_LEFT_ROWS))
            else:
                sweep(k, deep, k.like(0), rows, at(left, k * across), down, across)
        code.ret()


def _write_panel(kernel: Microkernel, module: Module, name: str) -> None:
    """One panel times all rows. It adds to the result unless its last argument is 0."""
    vector, element = kernel.vector, kernel.vector.element
    with module.function(name, VOID, [*_parameters(kernel), I64]) as code:
        rows, columns, depth, left, down, across, panel, stride, result, pitch, adds = (
            code.parameters
        )
        starts = range(0, kernel.width, vector.lanes)
        masks = [
            memory.first_lanes(columns - start, vector.lanes) if kernel.masked else None
            for start in starts
        ]

        def tile(first: Reg, height: int) -> None:
            sums = [[Variable(code.constant(vector, 0)) for _ in starts] for _ in range(height)]
            offsets = (_row_offset(down, first + m) for m in range(height))
            lines = [memory.element_at(left, element, offset) for offset in offsets]

            def add_terms(k: Reg, factors: Iterable[Reg]) -> None:
                line = memory.element_at(panel, element, _row_offset(stride, k))
                parts = [memory.load(vector, memory.element_at(line, element, n)) for n in starts]
                for factor, totals in zip(factors, sums, strict=True):
                    for part, total in zip(parts, totals, strict=True):
                        total.set(factor.intrinsic("fmuladd", part, total.get()))

            def column(kind: Kind, along: Reg) -> Iterator[Reg]:
                return (memory.load(kind, memory.element_at(x, element, along)) for x in lines)

            by_lane: Reg | int = 0
            if "neon" in module.features:  # It multiplies by any lane, so one load serves them all.
                by_lane = across.eq(1).select(depth & -vector.lanes, 0)
                with code.loop(0, by_lane, vector.lanes) as k:
                    runs = list(column(vector, k))
                    for lane in range(vector.lanes):
                        add_terms(k + lane, (run.shuffle([lane] * vector.lanes) for run in runs))
            with code.loop(by_lane, depth) as k:
                add_terms(k, (x.splat(vector.lanes) for x in column(Kind(element), k * across)))
            cells = []
            for m, totals in enumerate(sums):
                line = memory.element_at(result, kernel.result.element, (first + m) * pitch)
                for n, total, mask in zip(starts, totals, masks, strict=True):
                    if kernel.widens:
                        total = Variable(total.get().convert("fpext", "double"))
                    cells.append((total, memory.element_at(line, kernel.result.element, n), mask))
            with code.when(adds.ne(0)):
                for total, address, mask in cells:
                    total.set(total.get() + memory.load(kernel.result, address, mask))
            if kernel.masked and "avx512vl" not in module.features:  # There masked stores are slow.
                with code.when(columns >= kernel.width):
                    for total, address, _ in cells:
                        memory.store(total.get(), address)
                with code.when(columns < kernel.width):
                    for total, address, mask in cells:
                        memory.store(total.get(), address, mask)
            else:
                for total, address, mask in cells:
                    memory.store(total.get(), address, mask)

        done = rows / kernel.rows * kernel.rows
        if kernel.rows == 6:  # One or two rows have too few sums to hide an addition's latency.
            is_few = (done > 0) & (rows > done) & (rows - done <= 2)
            done = is_few.select(done - kernel.rows, done)
        with code.loop(0, done, kernel.rows) as first:
            tile(first, kernel.rows)
        with code.loop(done, rows - 3, 4) as first:
            tile(first, 4)
        done = rows - ((rows - done) & 3)
        for height in (3, 2, 1) if kernel.rows == 6 else (2, 1):
            fits = rows - done >= height
            with code.when(fits):
                tile(done, height)
            done = fits.select(done + height, done)
        code.ret()


def _write_pack_rows(
    vector: Kind, vectors: int, kinds: list[Kind], module: Module, name: str
) -> None:
    element, width = vector.element, vector.lanes * vectors
    with module.function(name, VOID, kinds) as code:
        depth, columns, matrix, stride, panel = code.parameters
        starts = range(0, width, vector.lanes)

        def copy(masks: list[Reg] | list[None]) -> None:
            with code.loop(0, depth) as k:
                for n, mask in zip(starts, masks, strict=True):
                    part = memory.load(
                        vector, memory.element_at(matrix, element, _row_offset(stride, k) + n), mask
                    )
                    memory.store(part, memory.element_at(panel, element, k * width + n))

        with code.when(columns >= width):
            copy([None] * vectors)
        with code.when(columns < width):
            copy([memory.first_lanes(columns - n, vector.lanes) for n in starts])
        code.ret()


def _write_pack_columns(
    vector: Kind, vectors: int, kinds: list[Kind], module: Module, name: str
) -> None:
    element, lanes = vector.element, vector.lanes
    width = lanes * vectors
    with module.function(name, VOID, kinds) as code:
        depth, columns, matrix, stride, panel = code.parameters
        with code.loop(0, width, lanes) as n:
            # Columns past the end repeat the last one: their results are never stored.
            offsets = [(n + lane).intrinsic("smin", columns - 1) * stride for lane in range(lanes)]
            with code.loop(0, depth, lanes) as k:
                mask = memory.first_lanes(depth - k, lanes)
                start = memory.element_at(matrix, element, k)
                square = [
                    memory.load(vector, memory.element_at(start, element, offset), mask)
                    for offset in offsets
                ]
                corner = memory.element_at(panel, element, k * width + n)
                for row, part in enumerate(_transposed(square)):
                    memory.store(part, memory.element_at(corner, element, row * width))
        code.ret()


def _transposed(square: list[Reg]) -> list[Reg]:
    """Interleaving the two halves of the rows, log2(lanes) times, transposes."""
    lanes = len(square)
    low = [lane // 2 + lanes * (lane % 2) for lane in range(lanes)]
    high = [lane + lanes // 2 for lane in low]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(square[: lanes // 2], square[lanes // 2 :], strict=True)
        square = [a.shuffle(half, b) for a, b in pairs for half in (low, high)]
    return square
