"""Checks a kernel description, on which the memory safety of generated code rests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from autodiff.ir import ops
from autodiff.ir.errors import VerifyError
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, Symbol, proves_nonnegative, split_linear, substitute, symbols_of
from autodiff.kernels import description
from autodiff.kernels.description import Access, Axis, Bind, Buffer, Computed, Nest, Product, Repeat
from autodiff.kernels.elements import HALVES


class _Scope(NamedTuple):
    symbols: frozenset[Symbol]
    values: Mapping[Symbol, int]  # Of the symbols, where the statement is sure to run with them.


def verify_program(
    program: description.Program, lengths: Sequence[Size], symbols: Mapping[Symbol, int]
) -> None:
    """`lengths` are the inputs' and then the outputs'. `symbols` are those of one call."""
    verifier = _ProgramVerifier(program, lengths, symbols)
    written = verifier.body(program.body, _Scope(frozenset(symbols), symbols), set(program.inputs))
    for at, buffer in enumerate(program.outputs):
        _require(buffer in written or verifier.lengths[buffer] == 0, f"output {at} is not written")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise VerifyError(f"in a kernel description: {fault}")


class _ProgramVerifier:
    def __init__(
        self, program: description.Program, lengths: Sequence[Size], symbols: Mapping[Symbol, int]
    ) -> None:
        self.inputs, self.symbols = set(program.inputs), symbols
        self.lengths = dict(zip((*program.inputs, *program.outputs), lengths, strict=True))

    def body(
        self, body: list[description.Statement], scope: _Scope, written: set[Buffer]
    ) -> set[Buffer]:
        """Returns the buffers that some path has written by its end."""
        written = set(written)
        for statement in body:
            self._statement(statement, scope, written)
            written.update(access.buffer for access in description.own_writes(statement))
            if isinstance(statement, Repeat):
                values = scope.values if statement.condition is None else {}
                step = _Scope(scope.symbols | {statement.index}, values)
                written = self.body(statement.body, step, written)
            elif inner := description.bodies(statement):
                bound = {statement.symbol} if isinstance(statement, Bind) else set()
                arms = [self.body(arm, _Scope(scope.symbols | bound, {}), written) for arm in inner]
                written.update(*arms)
        return written

    def _statement(
        self, statement: description.Statement, scope: _Scope, written: set[Buffer]
    ) -> None:
        if isinstance(statement, Repeat):  # Its condition is first read after its prologue.
            written |= self.body(statement.prologue, scope, written)
        axes = statement.axes if isinstance(statement, (Nest, Product)) else ()
        _require(scope.symbols.isdisjoint(axes), f"one of the axes {axes} is bound twice")
        visible = scope.symbols.union(axes)
        reads, writes = description.own_reads(statement), description.own_writes(statement)
        scalars = description.in_order(_typed_roots(statement))
        sizes = [*(item.size for item in scalars), *(access.offset for access in (*reads, *writes))]
        for symbol in symbols_of(*sizes, *(axis.extent for axis in axes)) - visible:
            _require(isinstance(symbol, Computed), f"{symbol} is not in scope")
        for item in scalars:
            _check_dtypes(item)
        _require(all(a.buffer in written for a in reads), "a buffer is read before it is written")
        _require(self.inputs.isdisjoint(a.buffer for a in writes), "an input is stored to")
        extents = [substitute(s.extent, self.symbols) for s in visible if isinstance(s, Axis)]
        if not any(proves_nonnegative(-extent) for extent in extents):
            self._check_bounds({*reads, *writes}, scope.values)

    def _check_bounds(self, accesses: Iterable[Access], values: Mapping[Symbol, int]) -> None:
        for buffer, offset in accesses:
            length = self.lengths.get(buffer, buffer.length)
            for beyond in (-1 - offset, offset - length):
                outside = proves_nonnegative(_at_highest_corner(substitute(beyond, values), values))
                _require(not outside, f"the offset {offset} leaves a buffer of {length} elements")


def _at_highest_corner(size: Size, values: Mapping[Symbol, int]) -> Size:
    """A value that `size` takes, with each index at one end of its range: if linear, its most.

    It is -1 if some range is empty there, so that nothing runs.
    """
    highs: list[Size] = []
    while indices := [s for s in symbols_of(size) if isinstance(s, (Axis, Computed))]:
        index = max(indices, key=lambda symbol: symbol.order)
        rises = estimate(split_linear(size, index)[0]) >= 0
        assert index.high is not None
        high = substitute(index.high, values)
        size, *highs = (substitute(n, {index: high if rises else 0}) for n in (size, high, *highs))
    return -1 if any(_may_be_empty(high) for high in highs) else size


def _may_be_empty(high: Size) -> bool:
    depends = any(isinstance(symbol, Axis) for symbol in symbols_of(high))
    return not proves_nonnegative(high) if depends else proves_nonnegative(-1 - high)


def _typed_roots(statement: description.Statement) -> list[description.Scalar]:
    """What the statement evaluates, each checked to have the dtype that its place calls for."""
    wanted: list[tuple[description.Scalar | None, torch.dtype]]
    if isinstance(statement, Product):
        dtype = statement.left.buffer.dtype
        sums = statement.result.buffer.dtype
        _require(sums in (dtype, torch.float64), f"a product's dtype is not {dtype}")
        wanted = [(description.load(side), dtype) for side in (statement.left, statement.right)]
    elif isinstance(statement, Nest):
        wanted = [(check.holds, torch.bool) for check in statement.checks]
        for store in statement.stores:
            dtype = store.target.buffer.dtype
            is_wide_sum = store.combine and dtype in HALVES and store.value.dtype == torch.float32
            wanted.append((store.value, torch.float32 if is_wide_sum else dtype))
    elif isinstance(statement, Bind):
        wanted = [(statement.value, torch.int64)]
    else:
        trips = statement.trips if isinstance(statement, Repeat) else None
        wanted = [(statement.condition, torch.bool), (trips, torch.int64)]
    for item, dtype in wanted:
        _require(item is None or item.dtype == dtype, f"a value's dtype is not {dtype}")
    return statement.roots if isinstance(statement, Nest) else [x for x, _ in wanted if x]


def _check_dtypes(item: description.Scalar) -> None:
    dtypes = [arg.dtype for arg in item.args]
    if item.op is ops.where:
        _require(dtypes.pop(0) == torch.bool, "a condition's dtype is not torch.bool")
    if item.dtype in HALVES:  # Numbers beside them are float32.
        dtypes = [dtype for dtype in dtypes if dtype != torch.float32]
    _require(len(set(dtypes)) <= 1, f"{item.op} mixes the dtypes {dtypes}")
