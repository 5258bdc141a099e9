"""Write out a short dimension, such as x, y and z, where code sums it or takes it apart.

The nests that are left all run over the long dimensions, so they merge, and the elements stay in
registers.
"""

import functools

import torch
from attrs import evolve

from autodiff.backends.cpu.restructure.dimensions import Dimension, dimensions_of, own_steps
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, product
from autodiff.kernels import description as kir
from autodiff.kernels.cost import instructions, points
from autodiff.kernels.elements import HALVES
from autodiff.kernels.merge import MOST_OPS
from autodiff.kernels.substitution import Substitution

_SHORT = 4
_FEWEST_POINTS = 8  # That must be left, to fill a vector.


def unroll_short_dimensions(statements: list[kir.Statement]) -> bool:
    nests = [statement for statement in statements if isinstance(statement, kir.Nest)]
    if not any(_is_short(axis) for nest in nests for axis in nest.axes):
        return False
    chosen: dict[kir.Nest, list[kir.Axis]] = {}
    for dimension in dimensions_of(nests):
        if not all(_is_short(axis) for _, axis in dimension.axes):
            continue
        cuts: dict[kir.Nest, list[kir.Axis]] = {}
        for nest, axis in dimension.axes:
            cuts.setdefault(nest, list(chosen.get(nest, ()))).append(axis)
        left = max(points(nest) // _copies(axes) for nest, axes in cuts.items())
        if left >= _FEWEST_POINTS and all(_can_unroll(*cut) for cut in cuts.items()):
            if _is_summed(dimension) or _is_taken_apart(dimension, nests):
                chosen.update(cuts)
    for at, statement in enumerate(statements):
        if isinstance(statement, kir.Nest) and statement in chosen:
            statements[at] = functools.reduce(_unrolled, chosen[statement], statement)
    return bool(chosen)


def _is_short(axis: kir.Axis) -> bool:
    return isinstance(axis.extent, int) and axis.extent <= _SHORT


def _copies(axes: list[kir.Axis]) -> int:
    return max(estimate(product(axis.extent for axis in axes)), 1)


def _can_unroll(nest: kir.Nest, axes: list[kir.Axis]) -> bool:
    if instructions(nest) * _copies(axes) > MOST_OPS:
        return False
    # Of several writes to one place, the last must stay the last.
    indices = kir.index_values(store.target.offset for store in nest.stores if not store.combine)
    return all(index.symbols.isdisjoint(axes) for index in indices)


def _is_summed(dimension: Dimension) -> bool:
    return any(_folds(store, axis) for nest, axis in dimension.axes for store in nest.stores)


def _folds(store: kir.Store, axis: kir.Axis) -> bool:
    return store.combine is not None and axis not in kir.free_symbols(store.target.offset)


def _is_taken_apart(dimension: Dimension, nests: list[kir.Nest]) -> bool:
    """Whether some nest uses only a part of it."""
    if len({axis.extent for _, axis in dimension.axes}) > 1:
        return True
    walking = {nest for nest, _ in dimension.axes}
    strides = {buffer: estimate(step) for buffer, step in dimension.strides}
    for nest in (nest for nest in nests if nest not in walking):
        for buffer, offset in kir.own_accesses(nest):
            if buffer in strides and not _spans(nest, offset, strides[buffer]):
                return True
    return False


def _spans(nest: kir.Nest, offset: Size, stride: int) -> bool:
    """Whether an axis runs across this stride, as that of a flattened tensor does."""
    pairs = zip(nest.axes, own_steps(offset, nest), strict=True)
    moves = (
        (abs(estimate(step)), estimate(axis.extent)) for axis, step in pairs if step is not None
    )
    return any(step <= stride < step * extent for step, extent in moves)


def _unrolled(nest: kir.Nest, axis: kir.Axis) -> kir.Nest:
    copies = [Substitution({axis: index}) for index in range(estimate(axis.extent))]
    axes = tuple(other for other in nest.axes if other is not axis)
    stores: list[kir.Store] = []
    for store in nest.stores:
        if _folds(store, axis):
            stores.append(_folded(store, [copy.scalar(store.value) for copy in copies], axes))
        else:
            stores += [copy.store(store) for copy in copies]
    return kir.Nest(axes, stores, [copy.check(check) for check in nest.checks for copy in copies])


def _folded(store: kir.Store, terms: list[kir.Scalar], axes: tuple[kir.Axis, ...]) -> kir.Store:
    dtype = torch.float32 if store.value.dtype in HALVES else store.value.dtype
    goes_on = store.accumulates or any(_folds(store, axis) for axis in axes)
    terms = [kir.cast(term, dtype) for term in terms]
    if store.combine == "add" and not goes_on:  # A sum of zeros with signs has none.
        terms.insert(0, kir.constant(0, dtype))
    total = functools.reduce(lambda x, y: kir.scalar(store.combiner, dtype, x, y), terms)
    if goes_on:
        return evolve(store, value=total)
    return evolve(store, value=kir.cast(total, store.target.buffer.dtype), combine=None)
