"""Give a reduction that cannot stay in registers a place in memory to add up in."""

from collections.abc import Container
from typing import NamedTuple

import torch
from attrs import evolve

from autodiff.backends.cpu.schedule.loop_order import Level, OrderedNest, folds
from autodiff.backends.cpu.threads import THREAD, THREAD_COUNT
from autodiff.ir.sizes import Size, contiguous_strides, product, symbols_of, upper_bound
from autodiff.kernels import description as kir
from autodiff.kernels.addresses import step_along
from autodiff.kernels.elements import HALVES

_EACH_THREAD = kir.Axis("thread", THREAD_COUNT.size)
LONG_SUM = 128  # Terms in a row, above which float32 is summed in float64.
_LINE = 16  # Elements between two threads' sums, so that they share no cache line.


class Brackets(NamedTuple):
    """Nests that start and finish the sums: round each tile, or round all of them."""

    before_tile: list[kir.Nest]
    after_tile: list[kir.Nest]
    before_all: list[kir.Nest]
    after_all: list[kir.Nest]
    private: list[kir.Buffer]  # Sums that each thread needs for itself.


def place_accumulators(
    sweep: OrderedNest, tiled: kir.Axis | None, repeated: bool, totals: Container[kir.Buffer]
) -> Brackets:
    """Rewrite the sweep's reductions in place. `repeated` says that every thread runs it whole, and
    all tiles add to the `totals`."""
    around, sweep.stores = Brackets([], [], [], [], []), list(sweep.stores)
    tables: dict[kir.Buffer, kir.Access] = {}
    for at, store in enumerate(sweep.stores):
        if store.accumulates and (table := store.target.buffer) in totals:
            mine = tables[table] = tables.get(table) or _table_for_each_thread(table, around)
            own_place = mine._replace(offset=mine.offset + store.target.offset)
            sweep.stores[at] = evolve(store, target=own_place)
        if store.combine is None or store.accumulates:
            continue
        folded = [level for level in sweep.levels if folds(store, level)]
        across_tiles = any(level.axes[0] is tiled for level in folded)
        inner = sweep.levels[sweep.folded_from(store) :]
        outer = [level for level in folded if level not in inner]
        value = kir.cast(store.value, _summing_dtype(store.value.dtype, store, sweep, []))
        dtype = _summing_dtype(value.dtype, store, sweep, inner)
        sweep.widened.update([at] if dtype != value.dtype else [])
        dtype = _summing_dtype(dtype, store, sweep, outer)
        if not outer and not across_tiles:  # A register will do.
            sweep.stores[at] = evolve(store, value=value)
            continue
        vector = None if sweep.vector is None else sweep.levels[sweep.vector]
        in_order = sorted(sweep.levels, key=lambda level: level is vector)
        kept = tuple(axis for level in in_order if level not in folded for axis in level.axes)
        extents = [_room_for(axis) for axis in kept]
        offset = sum(a.size * s for a, s in zip(kept, contiguous_strides(extents), strict=True))
        start = kir.constant(kir.identity(store.combine, dtype), dtype)
        if across_tiles:
            share = product(extents) + _LINE
            sums = kir.Buffer(dtype, share * THREAD_COUNT.size)
            target = kir.Access(sums, THREAD.size * share + offset)
            each = kir.Access(sums, _EACH_THREAD.size * share + offset)
            _join(around.before_all, (_EACH_THREAD, *kept), kir.Store(each, start))
            _join(around.after_all, (*kept, _EACH_THREAD), evolve(store, value=kir.load(each)))
        else:
            is_spread = vector and step_along(store.target.offset, vector.axis) not in (0, 1)
            own = repeated or is_spread or dtype != store.target.buffer.dtype
            target = (
                kir.Access(kir.Buffer(dtype, product(extents)), offset) if own else store.target
            )
            _join(around.before_tile, kept, kir.Store(target, start))
            if repeated:
                around.private.append(target.buffer)
            if own:
                total = kir.cast(kir.load(target), store.target.buffer.dtype)
                _join(around.after_tile, kept, kir.Store(store.target, total))
        sweep.stores[at] = kir.Store(target, value, store.combine, accumulates=True)
    return around


def _room_for(axis: kir.Axis) -> Size:
    """Its greatest extent in the loops around it: memory is laid out before they run."""
    steps = {symbol for symbol in symbols_of(axis.extent) if isinstance(symbol, kir.Axis)}
    most = upper_bound(axis.extent, steps)
    return axis.extent if most is None else most


def _table_for_each_thread(table: kir.Buffer, around: Brackets) -> kir.Access:
    """Threads scatter into tables of their own. This is where one's starts."""
    cell = kir.Axis("cell", product(table.sizes))
    share = cell.extent + _LINE
    copies = kir.Buffer(table.dtype, share * THREAD_COUNT.size)
    each = kir.Access(copies, _EACH_THREAD.size * share + cell.size)
    _join(around.before_all, (_EACH_THREAD, cell), kir.Store(each, kir.constant(0, table.dtype)))
    total = kir.Store(kir.Access(table, cell.size), kir.load(each), "add", accumulates=True)
    _join(around.after_all, (cell, _EACH_THREAD), total)
    return kir.Access(copies, THREAD.size * share)


def _summing_dtype(
    dtype: torch.dtype, store: kir.Store, sweep: OrderedNest, levels: list[Level]
) -> torch.dtype:
    """For a running sum over these levels."""
    dtype = torch.float32 if dtype in HALVES else dtype
    terms = product(level.extent for level in levels)
    if sweep.vector is not None and sweep.levels[sweep.vector] in levels:
        in_registers = sweep.vector >= sweep.folded_from(store)
        terms = terms // (sweep.lanes * (sweep.chains if in_registers else 1))
    long = not isinstance(terms, int) or terms > LONG_SUM
    return torch.float64 if dtype == torch.float32 and store.combine == "add" and long else dtype


def _join(nests: list[kir.Nest], axes: tuple[kir.Axis, ...], store: kir.Store) -> None:
    for nest in nests:
        if nest.axes == axes:
            nest.stores.append(store)
            return
    nests.append(kir.Nest(axes, [store]))
