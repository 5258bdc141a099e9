"""Decide for each matrix product how its right matrix reaches the microkernel."""

from __future__ import annotations

from attrs import define, field

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, split_linear, substitute
from autodiff.kernels.cpu.arithmetic import stored_kind
from autodiff.kernels.cpu.matmul import Microkernel, Source, choose_microkernel
from autodiff.kernels.cpu.target import Target
from autodiff.kernels.description import (
    Access,
    Axis,
    Branch,
    Buffer,
    Footprint,
    Nest,
    Product,
    Repeat,
    Statement,
    Store,
    free_symbols,
    load,
    own_reads,
)

_NEAR_BYTES = 32 << 10  # A matrix this small stays in the first cache however it is laid out.
_SHARED_BYTES = 2 << 20
_MANY_ROWS = 128


@define(eq=False)
class PlannedProduct(Product):
    kernel: Microkernel
    source: Source


@define(eq=False)
class Pack(Nest):
    """Copies a matrix into panels. Its axes are the columns and the rows; its one store gives the
    extent of each panel, not the order within it."""

    kernel: Microkernel = field(kw_only=True)
    source: Source = field(kw_only=True)


def step_of(access: Access, axis: Axis) -> Size:
    return split_linear(access.offset, axis)[0]


def plan_products(statements: list[Statement], target: Target) -> None:
    _plan(statements, target, {}, in_loop=False)


def _plan(
    statements: list[Statement], target: Target, packs: dict[object, Pack], in_loop: bool
) -> None:
    planned: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Repeat):
            _plan(statement.body, target, {}, in_loop=True)
            planned += _take_invariant_packs(statement)
        elif isinstance(statement, Branch):
            _plan(statement.then, target, {}, in_loop)
            _plan(statement.otherwise, target, {}, in_loop)
        elif isinstance(statement, Product):
            written = Footprint.of(*statements).writes if in_loop else set()
            repeats = in_loop and statement.right.buffer not in written
            statement = _plan_product(statement, target, repeats, packs, planned)
        if packs:
            changed = Footprint.of(statement).writes
            for key in [key for key, pack in packs.items() if own_reads(pack)[0].buffer in changed]:
                del packs[key]
        planned.append(statement)
    statements[:] = planned


def _plan_product(
    product: Product,
    target: Target,
    repeats: bool,
    packs: dict[object, Pack],
    planned: list[Statement],
) -> PlannedProduct:
    right, dtype = product.right, product.result.buffer.dtype
    rows, columns, depth = (a.extent for a in (product.row, product.column, product.inner))
    element = stored_kind(dtype).element
    kernel = choose_microkernel(target, element, estimate(columns), isinstance(columns, int))
    source: Source = "rows" if step_of(right, product.column) == 1 else "columns"
    pitch = step_of(right, product.inner)
    near = abs(estimate(pitch * depth)) * dtype.itemsize <= _NEAR_BYTES
    whole = isinstance(columns, int) and columns % kernel.width == 0
    corner = substitute(right.offset, {product.column: 0, product.inner: 0})
    fixed = not any(isinstance(symbol, Axis) for symbol in free_symbols(corner))
    shared = estimate(columns * depth) * dtype.itemsize <= _SHARED_BYTES
    tall = estimate(rows) >= _MANY_ROWS and (shared or estimate(rows) > estimate(columns))
    narrow = estimate(columns) <= kernel.width < estimate(rows)
    if source == "rows" and whole and (near or (estimate(rows) <= kernel.rows and not repeats)):
        source = "direct"
    elif product.batch not in free_symbols(corner) and ((repeats and fixed) or tall or narrow):
        key = right.buffer, corner, pitch, step_of(right, product.column), columns, depth
        deep = depth + kernel.vector.lanes  # Transposing writes whole squares.
        if key not in packs:
            panels = Buffer(
                dtype, (columns + kernel.width - 1) // kernel.width * kernel.width * deep
            )
            place = Access(panels, product.column.size * deep + product.inner.size)
            axes = product.column, product.inner
            packs[key] = Pack(axes, [Store(place, load(right))], kernel=kernel, source=source)
            planned.append(packs[key])
        panels = packs[key].stores[0].target.buffer
        right, source = Access(panels, product.column.size * deep + product.inner.size), "packed"
    axes4 = product.batch, product.row, product.column, product.inner
    return PlannedProduct(*axes4, product.left, right, product.result, kernel, source)


def _take_invariant_packs(loop: Repeat) -> list[Statement]:
    """A weight is packed once for all steps."""
    written = Footprint.of(loop).writes
    invariant: list[Statement] = [
        statement
        for statement in loop.body
        if isinstance(statement, Pack)
        and loop.index not in statement.stores[0].value.symbols
        and written.isdisjoint(Footprint.of(statement).reads)
    ]
    loop.body[:] = [statement for statement in loop.body if statement not in invariant]
    return invariant
