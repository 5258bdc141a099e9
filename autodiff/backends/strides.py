"""Strides: those that a kernel is specialised for, and those that its outputs must have."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from autodiff.ir.sizes import Size, contiguous_strides

Order = Sequence[int] | None
"""Dimensions from the outermost in memory to the innermost; None for a contiguous tensor."""

ANY_ORDER: Order = ()
"""For a tensor that only generated code will read: the back end chooses."""


class OutputLayout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=device)


def dense_strides(sizes: Sequence[Size], order: Order) -> tuple[Size, ...]:
    if not order:
        return contiguous_strides(sizes)
    by_dim = dict(zip(order, contiguous_strides([sizes[dim] for dim in order]), strict=True))
    return tuple(by_dim[dim] for dim in range(len(sizes)))


def stride_pattern(
    declared: Sequence[Size], sizes: Sequence[int], strides: Sequence[int]
) -> tuple[Size | None, ...]:
    """The strides in terms of the declared sizes; None for one that must be passed at run time."""
    static = all(isinstance(size, int) for size in declared)
    pattern: list[Size | None] = [0] * len(sizes)
    dense: Size | None = 1
    expected = 1
    for dim in sorted(range(len(sizes)), key=lambda dim: (strides[dim], -dim)):
        if declared[dim] == 1 or strides[dim] == 0:
            continue
        if static or (strides[dim] == expected and dense is not None):
            pattern[dim] = strides[dim] if static else dense
        else:
            pattern[dim] = dense = None
        dense = None if dense is None else dense * declared[dim]
        expected *= sizes[dim]
    return tuple(pattern)
