"""Find an axis along which statements split into parts that never read each other's results.

Such a run of statements, loops and products included, can be done a tile of rows at a time: on
any thread or GPU block, with no barrier, and with its temporaries the size of a tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, from_terms, split_linear, symbols_of, terms_of
from autodiff.kernels.cost import work
from autodiff.kernels.description import (
    Access,
    Axis,
    Buffer,
    Nest,
    Product,
    Repeat,
    Statement,
    Store,
    free_symbols,
    leaves_in,
    own_accesses,
    own_reads,
    own_writes,
    proves_within,
    walk,
)

_DIVISORS_TRIED = 3
_REPEATED_SHARE = 4  # At most one part in so many of a loop's work is done again by every tile.


class Slab(NamedTuple):
    """An access keeps to its own share of each `span` elements. Its span starts at `outer`."""

    span: Size
    outer: Size


def slab_of(access: Access, axis: Axis) -> Slab | None:
    """None unless each index of `axis` is proved to have elements of its own."""
    step, rest = split_linear(access.offset, axis)
    if step == 0 or axis in symbols_of(rest):  # An index from data may vary by row: it is clamped.
        return None
    if any(isinstance(symbol, Axis) for symbol in free_symbols(step)):
        return None
    span = step * axis.extent
    within = {}
    for monomial, coefficient in terms_of(rest).items():
        term = from_terms({monomial: coefficient})
        if isinstance(term, int) and isinstance(span, int):
            within[monomial] = term % span
        elif not _is_multiple(term, span):
            within[monomial] = coefficient
    inner = from_terms(within)
    if not proves_within(inner, step - 1):
        # A span with several terms divides only their sum.
        inner = rest % span if len(terms_of(span)) > 1 else inner
        if not proves_within(inner, step - 1):
            return None
    return Slab(span, rest - inner)


def _is_multiple(size: Size, unit: Size) -> bool:
    if len(terms_of(unit)) > 1:
        return False
    ((factors, scale),) = terms_of(unit).items()
    ((monomial, coefficient),) = terms_of(size).items()
    return coefficient % scale == 0 and all(factors.count(a) <= monomial.count(a) for a in factors)


def row_axes(statement: Statement) -> list[Axis]:
    """The axes that the statement could be cut along, the most promising first."""
    if isinstance(statement, Product):
        return [a for a in (statement.batch, statement.row, statement.column) if a.extent != 1]
    if not isinstance(statement, Nest):
        return []
    if any(store.combine for store in statement.stores):
        return list(statement.axes)
    targets = [store.target.offset for store in statement.stores]
    return sorted(
        statement.axes, key=lambda axis: -max((_step(at, axis) for at in targets), default=0)
    )


def _step(offset: Size, axis: Axis) -> int:
    return abs(estimate(split_linear(offset, axis)[0]))


class RowSplit:
    """A choice of axis for each statement. One with none is done again for every tile.

    Tiles are counted in `rows`; an axis may be a whole multiple of it. `totals` are the targets
    of reductions across the rows, which are complete only after the last tile. In a loop, only
    the buffers that `can_wait` until it has ended may be totals. Anywhere, only they may be
    totals of a scatter.
    """

    def __init__(self, rows: Size, can_wait: Set[Buffer] = frozenset()) -> None:
        self.rows, self.can_wait = rows, can_wait
        self.axes: dict[Statement, Axis | None] = {}
        self.slabs: dict[Buffer, set[Slab | None]] = {}  # Of every access so far.
        self.split: set[Buffer] = set()  # Each tile writes its own share of these,
        self.repeated: set[Buffer] = set()  # and all of these.
        self.totals: set[Buffer] = set()

    def copy(self) -> RowSplit:
        other = RowSplit(self.rows, self.can_wait)
        other.axes = dict(self.axes)
        other.slabs = {buffer: set(slabs) for buffer, slabs in self.slabs.items()}
        other.split, other.repeated = set(self.split), set(self.repeated)
        other.totals = set(self.totals)
        return other

    def add(self, statement: Statement, axis: Axis | None, in_loop: bool = False) -> bool:
        """Take in one statement, without those inside it. A refusal changes nothing."""
        rows = self.rows if axis is None else _common_rows(self.rows, axis.extent)
        if rows is None or (in_loop and rows != self.rows):
            return False
        writes = own_writes(statement)
        totals = set() if axis is None else _totals_across(statement, axis, self.can_wait)
        if in_loop:
            totals &= self.can_wait
        found: dict[Buffer, set[Slab | None]] = {}
        for access in (*own_reads(statement), *writes):
            slab = None if axis is None else slab_of(access, axis)
            found.setdefault(access.buffer, set(self.slabs.get(access.buffer, ()))).add(slab)
        written = {access.buffer for access in writes} - totals
        if not self.totals.isdisjoint(found) or not totals.isdisjoint(self.slabs):
            return False
        if not written.isdisjoint(self.split if axis is None else self.repeated):
            return False
        for buffer, slabs in found.items():
            if buffer in self.split or (axis is not None and buffer in written):
                if None in slabs or len({slab.span for slab in slabs if slab}) > 1:
                    return False
        self.rows, self.axes[statement] = rows, axis
        self.slabs.update(found)
        self.totals |= totals
        (self.repeated if axis is None else self.split).update(written)
        return True

    def span_of(self, buffer: Buffer) -> Size | None:
        """The elements that one index of all rows takes, if each tile writes its own share."""
        if buffer not in self.split:
            return None
        return next(slab.span for slab in self.slabs[buffer] if slab)

    def has_one_span(self, buffer: Buffer) -> bool:
        """Whether the rows are its outermost dimension."""
        return all(slab and slab.outer == 0 for slab in self.slabs[buffer])

    def goes_with(self, other: RowSplit) -> bool:
        """Whether they cut the same statements, each along another axis."""
        pairs = ((axis, other.axes[statement]) for statement, axis in self.axes.items())
        return all(a is b if a is None or b is None else a is not b for a, b in pairs)


def _totals_across(statement: Statement, axis: Axis, tables: Set[Buffer]) -> set[Buffer]:
    def is_total(store: Store) -> bool:
        if store.accumulates:
            return store.target.buffer in tables and slab_of(store.target, axis) is None
        return bool(store.combine) and axis not in free_symbols(store.target.offset)

    stores = statement.stores if isinstance(statement, Nest) else []
    return {store.target.buffer for store in stores if is_total(store)}


def _common_rows(rows: Size, extent: Size) -> Size | None:
    """The smaller of the two, if it is proved to divide the other."""
    if isinstance(rows, int) and isinstance(extent, int):
        return math.gcd(rows, extent) if 0 in (rows % extent, extent % rows) else None
    if rows == extent:
        return rows
    if len(terms_of(rows)) == len(terms_of(extent)) == 1:
        return rows if _is_multiple(extent, rows) else None
    return None


def loop_splits(loop: Repeat, can_wait: Set[Buffer] = frozenset()) -> Iterator[RowSplit]:
    """The ways to give each tile its rows for the whole loop."""
    statements = list(walk([loop]))
    leaves = leaves_in([loop])
    if not leaves:
        return
    inner = leaves_in(loop.body)
    heaviest = max(inner or leaves, key=work)
    extents = {axis.extent for leaf in leaves for axis in row_axes(leaf)}
    for axis in row_axes(heaviest):
        divisors = [rows for rows in extents if _common_rows(rows, axis.extent) == rows]
        for rows in sorted(divisors, key=estimate, reverse=True)[:_DIVISORS_TRIED]:
            split = RowSplit(rows, can_wait)
            if split.add(heaviest, axis, in_loop=True) and _spread(split, statements):
                repeated = sum(work(leaf) for leaf in inner if split.axes[leaf] is None)
                if repeated * _REPEATED_SHARE <= sum(map(work, inner)):
                    yield split
                    break


def _follows_reads(split: RowSplit, statement: Statement) -> bool:
    """Add a statement that nothing binds, along the axis by which others cut what it reads."""
    for axis in row_axes(statement):
        for access in own_reads(statement):
            spans = {slab.span for slab in split.slabs.get(access.buffer, ()) if slab}
            if spans and (slab := slab_of(access, axis)) and slab.span in spans:
                return split.add(statement, axis, in_loop=True)
    return False


def _spread(split: RowSplit, statements: Sequence[Statement]) -> bool:
    """Choose axes for the rest, first for those that share a buffer with the ones chosen."""
    buffers = {s: {a.buffer for a in own_accesses(s)} for s in statements}
    written = {access.buffer for statement in statements for access in own_writes(statement)}
    pending = [statement for statement in statements if statement not in split.axes]

    def is_bound(buffer: Buffer) -> bool:
        return buffer in written and any(split.slabs.get(buffer, ()))

    while pending:
        bound = [s for s in pending if any(map(is_bound, buffers[s]))]
        for statement in bound:
            if not any(split.add(statement, axis, in_loop=True) for axis in row_axes(statement)):
                return False
        if not bound and not any(_follows_reads(split, statement) for statement in pending):
            return all(split.add(statement, None, in_loop=True) for statement in pending)
        pending = [statement for statement in pending if statement not in split.axes]
    return True
