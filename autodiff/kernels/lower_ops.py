"""The statements for each op that is more than a function of one element's index."""

from collections.abc import Callable, Sequence

import torch

from autodiff.ir import ops
from autodiff.ir.errors import Failure
from autodiff.ir.estimates import estimate
from autodiff.ir.graph import Node, Value
from autodiff.ir.ops.reductions import summed_dims
from autodiff.ir.ops.registry import Op
from autodiff.ir.ops.views import replace_at
from autodiff.ir.sizes import contiguous_strides, product
from autodiff.kernels.contraction import lower_contraction
from autodiff.kernels.description import (
    Axis,
    Check,
    Nest,
    Product,
    Store,
    Strided,
    cast,
    load,
    scalar,
)
from autodiff.kernels.elements import Index
from autodiff.kernels.materialize import Materializer

_COMBINE = {ops.sum: "add", ops.prod: "mul", ops.amax: "maximum", ops.amin: "minimum"}
_SCATTERS = (ops.select_scatter, ops.window_scatter, ops.scatter_add, ops.scatter_put)
_TINY_PRODUCT = 512  # Multiply-adds, below which a plain nest beats a microkernel.


def _reshape(storage: Materializer, node: Node) -> None:
    """A view, unless its readers would have to divide to find their elements."""
    view, base = node.output, node.inputs[0]
    runs = storage.elements.matching_runs(view.sizes, base.sizes)
    merges = any(sum(size != 1 for size in base.sizes[old]) > 1 for _, old in runs)
    if merges and not storage.reads_in_strides(view):
        storage.keep(view, _copy_for_reshape(storage, view, base))
    elif storage.deserves_storing(view):
        storage.store(view)


def _copy_for_reshape(storage: Materializer, view: Value, base: Value) -> Strided:
    strides = contiguous_strides(view.sizes)
    home = storage.homes.get(base)
    if home is not None and storage.is_contiguous(home, base.sizes):
        storage.copy(base, storage.homes.pop(base))
        return home._replace(strides=strides)
    place, source = storage.temporary(base), storage.address(base)
    keeps_matrices = base.rank > 2 and view.sizes[-2:] == base.sizes[-2:]
    if keeps_matrices and source is not None and source.strides[-2] == 1:
        # Transposed matrices stay so: a product transposes them faster than a copy can.
        place = place._replace(strides=(*place.strides[:-2], 1, base.sizes[-2]))
        strides = (*strides[:-2], 1, base.sizes[-2])
    storage.copy(base, place)
    return place._replace(strides=strides)


def _reduction(storage: Materializer, node: Node) -> None:
    x, result, elements = node.inputs[0], node.output, storage.elements
    if node.op is ops.sum_to_size:
        dims, combine = summed_dims(elements.sizes, x.sizes, result.sizes), "add"
        dropped: Sequence[int] = range(x.rank - result.rank)
    else:
        _, dims, keepdim = node.args
        combine, dropped = _COMBINE[node.op], () if keepdim else dims
    if elements.resolve(x).op is ops.contract:  # Its home is transposed, and worth one more copy.
        storage.homes.pop(result, None)
    place = storage.place_for(result)
    folds = not all(elements.is_one(x.sizes[dim]) for dim in dims)

    def store_at(index: Index) -> Store:
        kept = [0 if d in dims else i for d, i in enumerate(index) if d not in dropped]
        return Store(place.at(kept), elements.at(x, index), combine if folds else None, writer=node)

    if 0 in x.sizes:
        storage.fill(result, place, int(combine == "mul"))
    storage.write(x.sizes, store_at)
    storage.keep(result, place)


def _concat(storage: Materializer, node: Node) -> None:
    dim, place = node.attributes["dim"], _place_in_whole(storage, node.output)
    offset = place.offset
    for part in node.inputs:
        storage.copy(part, place._replace(offset=offset), writer=node)
        offset = offset + part.sizes[dim] * place.strides[dim]
    storage.keep(node.output, place)


def _place_in_whole(storage: Materializer, part: Value) -> Strided:
    """A concatenation that is only joined to more, as in padding, is made where it will go."""
    if part in storage.homes or len(part.uses) != 1:
        return storage.place_for(part)
    ((user, at),) = part.uses
    if user.op is not ops.concat or user.block is not part.block:
        return storage.place_for(part)
    whole = storage.homes[user.output] = _place_in_whole(storage, user.output)
    dim = user.attributes["dim"]
    before = sum(other.sizes[dim] for other in user.inputs[:at])
    return whole._replace(offset=whole.offset + before * whole.strides[dim])


def _scatter(storage: Materializer, node: Node) -> None:
    """A functional update: copy the base, unless nothing else reads it, then write."""
    base, stored = node.inputs[0], storage.elements.stored
    is_spare = base.block is node.block and len(base.uses) == 1 and base in stored
    if is_spare and base.op in (ops.concat, *_SCATTERS):
        place = stored[base]
    else:
        place = storage.place_for(_last_update(storage, node.output))
        storage.copy(base, place)
    if node.op in (ops.scatter_add, ops.scatter_put):
        _put_at_indices(storage, node, place, accumulate=node.op is ops.scatter_add)
    else:
        _put_slice(storage, node, place)
    storage.keep(node.output, place)


def _last_update(storage: Materializer, value: Value) -> Value:
    """The end of the chain of scatters that will all write to the memory of `value`."""
    while len(value.uses) == 1 and value not in storage.homes:
        (user,) = value.users
        if user.op not in _SCATTERS or user.inputs[0] is not value or user.block is not value.block:
            break
        value = user.output
    return value


def _put_slice(storage: Materializer, node: Node, place: Strided) -> None:
    base, source, _, first = node.inputs[:4]
    dim = node.args[2]
    if 0 in base.sizes:
        return
    if node.op is ops.window_scatter:
        step = node.args[4]
        reach = (source.sizes[dim] - 1) * step
        strides = replace_at(place.strides, dim, place.strides[dim] * step)
    else:
        reach, strides = 0, replace_at(place.strides, dim)
    start = storage.elements.position(first, base.sizes[dim] - 1 - reach)
    storage.copy(source, Strided(place.buffer, place.offset + start * place.strides[dim], strides))


def _put_at_indices(storage: Materializer, node: Node, place: Strided, accumulate: bool) -> None:
    table, source, *indices = node.inputs

    def store_at(index: Index) -> Store:
        target = place.at(storage.elements.gathered(table, indices, index))
        value = storage.elements.at(source, index)
        return Store(target, value, "add" if accumulate else None, accumulate, object())

    if 0 not in table.sizes:
        storage.write(source.sizes, store_at)


def _overwrite(storage: Materializer, node: Node) -> None:
    buffer, source = node.inputs[:2]
    place = storage.elements.place_of(buffer)
    if node.op is ops.overwrite_at:
        _put_at_indices(storage, node, place, node.attributes["accumulate"])
    elif 0 not in buffer.sizes:
        part = storage.address(node.inputs[2])
        assert part is not None, "a slice of a stored buffer has an address"
        storage.copy(source, part)
    storage.keep(node.output, place)


def _assert(storage: Materializer, node: Node) -> None:
    (condition,) = node.inputs
    if 0 not in condition.sizes:
        axes, index = storage.domain(condition.sizes)
        holds = cast(storage.elements.at(condition, index), torch.bool)
        failure = Failure(node.attributes["message"], node.attributes.get("guess"))
        storage.statements.append(Nest(axes, [], [Check(holds, failure)]))


def _product(storage: Materializer, node: Node) -> None:
    (x, y), result = node.inputs, node.output
    *batch, rows, columns = result.sizes
    inner = x.sizes[-1]
    if 0 in (*x.sizes, *y.sizes):
        storage.fill(result, storage.keep(result, storage.place_for(result)), 0)
        return
    left, right = (storage.address(v) or storage.store(v, storage.temporary(v)) for v in (x, y))
    # Packing a transposed matrix pays only if several rows, or several steps, use it.
    one_use = rows == 1 and right.strides[-1] != 1 and not storage.loop_depth
    if 1 in (columns, inner) or one_use or estimate(rows * columns * inner) <= _TINY_PRODUCT:
        _product_as_nest(storage, node, left, right)
        return
    if 1 not in right.strides[-2:]:
        right = storage.temporary(y)
        storage.copy(y, right)
    home = storage.homes.get(result)
    fits_home = home is not None and home.strides[-1] == 1
    place = storage.place_for(result) if fits_home else storage.temporary(result)
    axes = Axis("b", product(batch)), Axis("m", rows), Axis("n", columns), Axis("k", inner)
    b, m, n, k = (axis.size for axis in axes)
    lead = [b] if batch else []
    accesses = left.at([*lead, m, k]), right.at([*lead, k, n]), place.at([*lead, m, n])
    storage.statements.append(Product(*axes, *accesses))
    storage.keep(result, place)


def _product_as_nest(storage: Materializer, node: Node, left: Strided, right: Strided) -> None:
    result, inner = node.output, node.inputs[0].sizes[-1]
    wide = torch.promote_types(result.dtype, torch.float32)
    place = storage.place_for(result)

    def store_at(index: Index) -> Store:
        *lead, m, n, k = index
        factors = load(left.at([*lead, m, k])), load(right.at([*lead, k, n]))
        term = scalar(ops.mul, wide, *(cast(factor, wide) for factor in factors))
        if k == 0:  # There is one term.
            return Store(place.at(index[:-1]), cast(term, result.dtype), writer=node)
        return Store(place.at(index[:-1]), term, "add", writer=node)

    storage.write((*result.sizes, inner), store_at)
    storage.keep(result, place)


RULES: dict[Op, Callable[[Materializer, Node], None]] = {
    ops.reshape: _reshape,
    ops.concat: _concat,
    ops.assert_: _assert,
    ops.contract: lower_contraction,
    **dict.fromkeys((*_COMBINE, ops.sum_to_size), _reduction),
    **dict.fromkeys(_SCATTERS, _scatter),
    **dict.fromkeys((ops.overwrite, ops.overwrite_at), _overwrite),
    **dict.fromkeys((ops.mm, ops.bmm), _product),
}
