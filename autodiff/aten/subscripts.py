"""`x[index]` and `x[index] = value`."""

from collections.abc import Callable
from typing import Any, NamedTuple, SupportsIndex

import torch

from autodiff.aten import indexing
from autodiff.aten.indexing import is_mask, spread
from autodiff.aten.integers import checked_index, lift, lower, slice_window
from autodiff.aten.masks import as_indices, is_nested
from autodiff.aten.operands import is_operand
from autodiff.aten.table import decomposes
from autodiff.aten.views import drop_leading_ones
from autodiff.ir import ops, shorthands, torch_private
from autodiff.ir.builder import builder
from autodiff.ir.errors import DimensionError
from autodiff.ir.graph import Value
from autodiff.ir.ops.composites import is_tensor_value
from autodiff.ir.sizes import Expr


class _Subscript(NamedTuple):
    view: Value  # After the integers, slices and Nones.
    tensors: list[Value | None]  # What is left to index the view with.
    write_backs: list[Callable[[Value], Value]]  # From a view's new value to its source's.


def _is_integer(item: Any) -> bool:
    if isinstance(item, Value):
        whole = not (item.dtype.is_floating_point or item.dtype.is_complex or is_mask(item))
        return whole and not item.rank
    return isinstance(item, (Expr, SupportsIndex)) and not isinstance(item, bool)


def _index_tensor(item: Any, device: torch.device) -> Value | None:
    """A tensor for an item that indexes by tensor, or None for a kind that is left to torch."""
    if is_tensor_value(item):
        return item if item.rank else None
    if not isinstance(item, (list, tuple, range)):
        return None
    if any(isinstance(part, (Value, Expr)) for part in item):
        if not all(map(_is_integer, item)):
            return None
        parts = [ops.full((1,), lower(lift(part)), torch.int64, device) for part in item]
        return ops.concat(*parts, dim=0)
    with torch_private.torch_function_disabled():
        table = torch.tensor(item, dtype=None if item else torch.int64, device="cpu")
    return builder().value(table)


def _items(x: Value, index: Any) -> list[Any] | None:
    """The items of a subscript, with lists as tensors. None if it is left to torch."""
    if isinstance(index, list) and not all(map(_is_number, index)):
        return None  # Torch reads some of these as tuples.
    items = []
    for item in index if isinstance(index, tuple) else (index,):
        if not (item is None or item is ... or isinstance(item, slice) or _is_integer(item)):
            item = _index_tensor(item, x.device)
            if item is None:
                return None
        items.append(item)
    return items if sum(item is ... for item in items) <= 1 else None


def _is_number(item: Any) -> bool:
    return is_operand(item) and not is_tensor_value(item)


def _span(item: Any) -> int:
    """How many dimensions an item indexes."""
    if item is None or item is ...:
        return 0
    return item.rank if is_tensor_value(item) and is_mask(item) else 1


def _take(x: Value, dim: int, item: Any) -> tuple[Value, Callable[[Value], Value]]:
    """The view that a None, an integer or a slice takes, and how to write it back."""
    if item is None:
        return shorthands.unsqueeze(x, dim), lambda new: shorthands.squeeze(new, dim)
    if not isinstance(item, slice):
        index = checked_index(item, x.sizes[dim])
        return ops.select(x, dim, index), lambda new: ops.select_scatter(x, new, dim, index)
    start, length, step = slice_window(item, x.sizes[dim])
    view = ops.window(x, dim, start, length, step)
    return view, lambda new: new if view is x else ops.window_scatter(x, new, dim, start, step)


def _apply_views(x: Value, items: list[Any]) -> _Subscript:
    unnamed = x.rank - sum(map(_span, items))
    if unnamed < 0:
        raise DimensionError(f"too many indices for {x.type}")
    tensors: list[Value | None] = []
    write_backs = []
    dim = 0
    for item in items:
        if item is ...:
            tensors += [None] * unnamed
            dim += unnamed
        elif is_tensor_value(item) and item.rank:
            tensors.append(item)
            dim += _span(item)
        else:
            x, write_back = _take(x, dim, item)
            write_backs.append(write_back)
            if item is None or isinstance(item, slice):
                tensors.append(None)
                dim += 1
    while tensors and tensors[-1] is None:
        tensors.pop()
    return _Subscript(x, tensors, write_backs)


@decomposes("Tensor.__getitem__", layout="view")
def subscript(x: Value, index: Any) -> Any:
    items = _items(x, index)
    has_mask = any(is_tensor_value(item) and is_mask(item) for item in items or ())
    if items is None or (has_mask and not is_nested()):
        return NotImplemented
    view, tensors, _ = _apply_views(x, items)
    return indexing.index(view, tensors) if tensors else view


def index_tensors(x: Value, index: Any) -> tuple[Value, list[Value | None]]:
    """For an index that `subscript` takes: `x` after its views, and what then indexes that."""
    view, tensors, _ = _apply_views(x, _items(x, index) or [])
    return view, as_indices(view, tensors) or tensors


def assign(x: Value, index: Any, value: Any) -> Any:
    """What `x` is after `x[index] = value`, or NotImplemented."""
    if is_tensor_value(index) and is_mask(index) and not index.rank:  # It masks a new dimension.
        new = assign(shorthands.unsqueeze(x, 0), ops.reshape(index, (1,)), value)
        return new if new is NotImplemented else shorthands.squeeze(new, 0)
    items = _items(x, index)
    if items is None or not is_operand(value):
        return NotImplemented
    view, tensors, write_backs = _apply_views(x, items)
    if not tensors:
        value = drop_leading_ones(value, view.rank) if is_tensor_value(value) else value
        new = spread(value, view.type)
        if x.type.requires_grad and view.type.numel == x.type.numel:
            new = ops.flat_in(new, view)  # What is overwritten gets zeros, not None.
    elif is_tensor_value(value) and value.dtype != x.dtype:
        return NotImplemented
    else:
        if is_tensor_value(value):
            value = drop_leading_ones(value, 0)
        else:
            value = spread(value, x.type.with_sizes(()))
        new = indexing.index_put(view, tensors, value)
        if new is NotImplemented:
            return new
    for write_back in reversed(write_backs):
        new = write_back(new)
    return new
