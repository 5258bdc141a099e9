"""In-place updates. Only the last pass before fusion makes them, and only of a loop's own buffers.

Each returns its first input, changed. Nothing reads the old contents afterwards, and no node may
move across one.
"""

from __future__ import annotations

import torch

from autodiff.ir.facts import SizeFacts
from autodiff.ir.ops.registry import op
from autodiff.ir.types import TensorType


def _overwrite(buffer: torch.Tensor, source: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    part.copy_(source)
    return buffer


@op("prim::Overwrite(Tensor buffer, Tensor source, Tensor part) -> Tensor", (), _overwrite)
def overwrite(
    sizes: SizeFacts, buffer: TensorType, source: TensorType, part: TensorType
) -> TensorType:
    """Writes `source` to `part`, a view of `buffer`."""
    return buffer


@op(
    "prim::OverwriteAt[accumulate](Tensor buffer, Tensor source, Tensor... indices) -> Tensor",
    (),
    lambda buffer, source, *indices, accumulate: buffer.index_put_(
        indices, source, bool(accumulate)
    ),
)
def overwrite_at(
    sizes: SizeFacts, buffer: TensorType, *operands: TensorType, accumulate: bool
) -> TensorType:
    return buffer
