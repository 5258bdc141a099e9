"""Merge nests over the same axes into one pass, then drop the stores that nothing reads."""

from collections.abc import Iterable

from attrs import evolve

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, Symbol
from autodiff.kernels.addresses import never_meet
from autodiff.kernels.cost import points
from autodiff.kernels.description import (
    Access,
    Axis,
    Buffer,
    Check,
    Footprint,
    Nest,
    Product,
    Program,
    Scalar,
    Statement,
    bodies,
    in_order,
    index_values,
    loads_in,
    own_reads,
    scalar,
)
from autodiff.kernels.substitution import Substitution

_LOOK_BACK = 32  # Statements that a nest may move above.
MOST_OPS = 320  # A longer body spills registers and compiles slowly.
_MOST_STORES = 24
_SMALL = 4096  # Points, below which sharing the loop is reason enough to merge.
_VECTOR = 8  # Points of an axis that can fill one.


def simplify_program(program: Program) -> None:
    _merge_all(program.body)
    drop_unread(program)


def _merge_all(statements: list[Statement]) -> None:
    for statement in statements:
        for body in bodies(statement):
            _merge_all(body)
    merge_nests(statements)


def merge_nests(statements: list[Statement], thorough: bool = False) -> None:
    """A `thorough` merge also takes nests whose axes only cut the same points alike, as those of a
    reshape do, and nests that use different parts of one buffer."""
    done: list[tuple[Statement, Footprint]] = []
    for statement in statements:
        done.append((statement, Footprint.of(statement)))
        at = _merge_upwards(done, len(done) - 1, thorough)
        while thorough and at is not None:
            at = _merge_upwards(done, at, thorough)
    statements[:] = [statement for statement, _ in done]


def _merge_upwards(done: list[tuple[Statement, Footprint]], at: int, thorough: bool) -> int | None:
    """The position of the nest that took this one in, if one did."""
    nest, footprint = done[at]
    if not isinstance(nest, Nest):
        return None
    small = points(nest) <= _SMALL
    for above in reversed(range(max(at - _LOOK_BACK, 0), at)):
        earlier, theirs = done[above]
        if isinstance(earlier, Nest) and (small or footprint.touches(theirs)):
            pair = (earlier, nest) if earlier.axes == nest.axes else None
            if pair is None and thorough:
                pair = _aligned(earlier, nest, not footprint.reads.isdisjoint(theirs.writes))
            if pair and (merged := _merged(*pair, thorough)):
                theirs.add(footprint)
                done[above] = merged, theirs
                del done[at]
                return above
        if footprint.conflicts(theirs):
            break
    return None


def _aligned(first: Nest, second: Nest, may_cut: bool) -> tuple[Nest, Nest] | None:
    """Both over the same axes, into which each of their own is cut."""
    extents = _common_cuts(*([axis.extent for axis in nest.axes] for nest in (first, second)))
    if extents is None:
        return None
    if len(extents) == len(first.axes) == len(second.axes):
        return first, _over(second, first.axes)
    if not may_cut or max(map(estimate, (extents[0], extents[-1]))) < _VECTOR:
        return None
    axes = tuple(Axis(f"i{at}", extent) for at, extent in enumerate(extents))
    return _over(first, axes), _over(second, axes)


def _common_cuts(first: list[Size], second: list[Size]) -> list[Size] | None:
    extents: list[Size] = []
    while first and second:
        a, b = first[0], second[0]
        if a != b:
            if not (isinstance(a, int) and isinstance(b, int)) or max(a, b) % min(a, b):
                return None
            first[:1], second[:1] = ([b, a // b], [b]) if a > b else ([a], [a, b // a])
        extents.append(first.pop(0))
        del second[0]
    return None if first or second else extents


def _over(nest: Nest, axes: tuple[Axis, ...]) -> Nest:
    values: dict[Symbol, Size] = {}
    parts = iter(axes)
    for axis in nest.axes:
        index: Size = 0
        count: Size = 1
        while count != axis.extent:
            part = next(parts)
            index, count = index * part.extent + part.size, count * part.extent
        values[axis] = index
    return evolve(Substitution(values).statement(nest), axes=axes)


def _merged(first: Nest, second: Nest, thorough: bool) -> Nest | None:
    """One nest for both, if each point of `second` depends on no other point of `first`."""
    stores = [*first.stores, *second.stores]
    if len(stores) > _MOST_STORES or any(first.scatters(store) for store in stores):
        return None
    earlier, later = first.scalars, in_order(second.roots, into_indices=False)
    if len(earlier) + len(later) > MOST_OPS:
        return None

    def meet(one: Access, other: Access) -> bool:
        return one.buffer is other.buffer and not (thorough and never_meet(one, other, first.axes))

    plain, replacing = _plain_values(first), _plain_values(second) if thorough else {}
    kept = [store for store in first.stores if store.combine or store.target not in replacing]
    if any(meet(a, s.target) for a in _unforwarded(second, later, plain) for s in first.stores):
        return None
    for store in second.stores:
        used = [other.target for other in kept if other.writer is not store.writer]
        used += [access for access in first.loads if access != store.target or store.combine]
        if any(meet(access, store.target) for access in used):
            return None
    forwarded = _forward(later, plain)
    kept += [evolve(store, value=forwarded[store.value]) for store in second.stores]
    checks = [Check(forwarded[holds], failure) for holds, failure in second.checks]
    return Nest(first.axes, kept, first.checks + checks)


def _plain_values(nest: Nest) -> dict[Access, Scalar]:
    """What is final as soon as its own point has run."""
    return {store.target: store.value for store in nest.stores if not store.combine}


def _unforwarded(nest: Nest, items: list[Scalar], known: dict[Access, Scalar]) -> list[Access]:
    """What the nest, whose scalars are `items`, must read from memory."""
    waiting = [item.payload for item in items if item.op == "load" and item.payload not in known]
    sizes = [*(item.size for item in items), *(store.target.offset for store in nest.stores)]
    return waiting + loads_in(index_values(sizes))


def _forward(ordered: Iterable[Scalar], values: dict[Access, Scalar]) -> dict[Scalar, Scalar]:
    """Each scalar, with its loads of just-stored elements replaced by the stored values."""
    new: dict[Scalar, Scalar] = {}
    for item in ordered:
        if item.args:
            new[item] = scalar(item.op, item.dtype, *(new[arg] for arg in item.args))
        else:
            new[item] = values.get(item.payload, item) if item.op == "load" else item
    return new


def drop_unread(program: Program) -> None:
    while _drop_stores(program.body, {*program.outputs, *Footprint.of(*program.body).reads}):
        pass


def _drop_stores(statements: list[Statement], needed: set[Buffer]) -> bool:
    """Returns whether some read went with them."""
    kept, fewer_reads = [], False
    for statement in statements:
        for body in bodies(statement):
            fewer_reads |= _drop_stores(body, needed)
        if isinstance(statement, Product) and statement.result.buffer not in needed:
            fewer_reads = True
            continue
        if isinstance(statement, Nest):
            stores = [store for store in statement.stores if store.target.buffer in needed]
            if len(stores) < len(statement.stores):
                before, statement.stores = len(own_reads(statement)), stores
                fewer_reads |= len(own_reads(statement)) < before
            if not stores and not statement.checks:
                continue
        kept.append(statement)
    statements[:] = kept
    return fewer_reads
