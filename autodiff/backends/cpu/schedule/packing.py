"""Decide for each matrix product how its right matrix reaches the microkernel."""

import torch
from attrs import define, evolve, field

from autodiff.backends.cpu.emit.arithmetic import stored_kind
from autodiff.backends.cpu.emit.matmul import Microkernel, Source, choose_microkernel
from autodiff.backends.cpu.target import Target
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, Symbol, split_linear, substitute, symbols_of
from autodiff.kernels import description as kir

_NEAR_BYTES = 32 << 10  # A matrix this small stays in the first cache however it is laid out.
_SHARED_BYTES = 2 << 20  # Panels this small can be read by all threads from their caches.
_MANY_ROWS = 128  # Of the left matrix, which repay packing the right one ahead.
_LONG_SUM = 16 << 10  # Terms, above which the passes of a float32 product are added up in float64.
_SHORT_PASS = 64  # For a product that is float64 because it may cancel against another.


@define(eq=False)
class PlannedProduct(kir.Product):
    kernel: Microkernel
    source: Source

    @property
    def packs_itself(self) -> bool:
        return self.source in ("rows", "columns")


@define(eq=False)
class Pack(kir.Nest):
    """Copies a matrix into panels. Its axes are the columns and the rows; its one store gives the
    extent of each panel, not the order within it."""

    kernel: Microkernel = field(kw_only=True)
    source: Source = field(kw_only=True)

    @property
    def panels(self) -> kir.Buffer:
        return self.stores[0].target.buffer


def step_of(access: kir.Access, axis: kir.Axis) -> Size:
    return split_linear(access.offset, axis)[0]


def row_table(access: kir.Access, axis: kir.Axis) -> kir.Computed | None:
    """The part of the address that is looked up for each index of `axis`, if one is."""
    return next((i for i in kir.computed_in(access.offset) if axis in i.value.symbols), None)


def plan_products(statements: list[kir.Statement], target: Target) -> None:
    """Replace each product by a `PlannedProduct`, after the `Pack` that it needs."""
    _plan(statements, target, {}, in_loop=False)


def _plan(
    statements: list[kir.Statement], target: Target, packs: dict[object, Pack], in_loop: bool
) -> None:
    """`packs` holds those made so far whose matrix has not changed since."""
    planned: list[kir.Statement] = []
    for statement in statements:
        if isinstance(statement, kir.Repeat):
            _plan(statement.body, target, {}, in_loop=True)
            planned += _take_invariant_packs(statement, statement.index)
        elif isinstance(statement, kir.Bind):
            _plan(statement.body, target, {}, in_loop)
            planned += _take_invariant_packs(statement, statement.symbol)
        elif isinstance(statement, kir.Branch):
            _plan(statement.then, target, {}, in_loop)
            _plan(statement.otherwise, target, {}, in_loop)
        elif isinstance(statement, kir.Product):
            written = kir.Footprint.of(*statements).writes if in_loop else set()
            repeats = in_loop and statement.right.buffer not in written
            statement = _plan_product(statement, target, repeats, packs, planned)
        if packs:
            changed = kir.Footprint.of(statement).writes
            for key, pack in list(packs.items()):
                if not changed.isdisjoint(kir.Footprint.of(pack).reads):
                    del packs[key]
        planned += _with_wide_sums(statement)
    statements[:] = planned


def _with_wide_sums(product: kir.Statement) -> list[kir.Statement]:
    """A sum over all steps and all rows of a batch is longer than any that eager makes."""
    if not isinstance(product, PlannedProduct) or product.result.buffer.dtype != torch.float32:
        return [product]
    if estimate(product.inner.extent) <= _LONG_SUM:
        return [product]
    b, m, n, _ = product.axes
    offset = (b.size * m.extent + m.size) * n.extent + n.size
    sums = kir.Access(kir.Buffer(torch.float64, b.extent * m.extent * n.extent), offset)
    rounding = kir.Store(product.result, kir.cast(kir.load(sums), torch.float32), writer=product)
    wide = evolve(product, result=sums, kernel=product.kernel._replace(widens=True))
    return [wide, kir.Nest((b, m, n), [rounding])]


def _plan_product(
    product: kir.Product,
    target: Target,
    repeats: bool,
    packs: dict[object, Pack],
    planned: list[kir.Statement],
) -> PlannedProduct:
    """`repeats` says that a loop multiplies by the same matrix again and again."""
    right, columns = product.right, product.column.extent
    element = stored_kind(right.buffer.dtype).element
    kernel = choose_microkernel(target, element, estimate(columns), isinstance(columns, int))
    if product.result.buffer.dtype != right.buffer.dtype:
        kernel = kernel._replace(widens=True, depth=_SHORT_PASS)
    if row_table(product.left, product.row):
        kernel = kernel._replace(table="left")
    if row_table(right, product.inner):
        ragged = not isinstance(columns, int) or columns % kernel.width != 0
        kernel = kernel._replace(table="right", masked=ragged)
    source = "direct" if kernel.table == "right" else _choose_source(product, kernel, repeats)
    if source == "packed":
        strides = step_of(right, product.inner), step_of(right, product.column)
        key = right.buffer, _corner(product), strides, columns, product.inner.extent
        if key not in packs:
            packs[key] = _pack(product, kernel)
            planned.append(packs[key])
        right = kir.Access(packs[key].panels, _packed_offset(product, kernel))
    return PlannedProduct(*product.axes, product.left, right, product.result, kernel, source)


def _choose_source(product: kir.Product, kernel: Microkernel, repeats: bool) -> Source:
    right, itemsize = product.right, product.right.buffer.dtype.itemsize
    _, rows, columns, depth = (estimate(axis.extent) for axis in product.axes)
    whole_panels = isinstance(product.column.extent, int) and columns % kernel.width == 0
    if _layout(product) == "rows" and whole_panels:
        near = abs(estimate(step_of(right, product.inner))) * depth * itemsize <= _NEAR_BYTES
        if near or (rows <= kernel.rows and not repeats):
            return "direct"
    moves_with = kir.free_symbols(_corner(product))
    fixed = not any(isinstance(symbol, kir.Axis) for symbol in moves_with)
    tall = rows >= _MANY_ROWS and (columns * depth * itemsize <= _SHARED_BYTES or rows > columns)
    narrow = columns <= kernel.width < rows
    if product.batch not in moves_with and ((repeats and fixed) or tall or narrow):
        return "packed"
    return _layout(product)


def _layout(product: kir.Product) -> Source:
    return "rows" if step_of(product.right, product.column) == 1 else "columns"


def _corner(product: kir.Product) -> Size:
    """The offset of the right matrix's first element."""
    return substitute(product.right.offset, {product.column: 0, product.inner: 0})


def _panel_depth(product: kir.Product, kernel: Microkernel) -> Size:
    return product.inner.extent + kernel.vector.lanes  # Transposing writes whole squares.


def _packed_offset(product: kir.Product, kernel: Microkernel) -> Size:
    return product.column.size * _panel_depth(product, kernel) + product.inner.size


def _pack(product: kir.Product, kernel: Microkernel) -> Pack:
    columns = (product.column.extent + kernel.width - 1) // kernel.width * kernel.width
    panels = kir.Buffer(product.right.buffer.dtype, columns * _panel_depth(product, kernel))
    store = kir.Store(kir.Access(panels, _packed_offset(product, kernel)), kir.load(product.right))
    return Pack((product.column, product.inner), [store], kernel=kernel, source=_layout(product))


def _take_invariant_packs(scope: kir.Repeat | kir.Bind, varying: Symbol) -> list[kir.Statement]:
    """A weight is packed once for all steps."""
    written = kir.Footprint.of(scope).writes
    invariant: list[kir.Statement] = [
        statement
        for statement in scope.body
        if isinstance(statement, Pack)
        and varying not in statement.stores[0].value.symbols
        and varying not in symbols_of(*(axis.extent for axis in statement.axes))
        and written.isdisjoint(kir.Footprint.of(statement).reads)
    ]
    scope.body[:] = [statement for statement in scope.body if statement not in invariant]
    return invariant
