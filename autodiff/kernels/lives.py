"""Temporaries share one arena: those that are never needed together get the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autodiff.ir.sizes import Size

_ALIGNMENT = 64


class Life(NamedTuple):
    """A temporary's size in bytes, and the first and last of a program's steps that use it."""

    size: Size
    first: int
    last: int


class _Placed(NamedTuple):
    offset: int
    end: int
    last: int


def lay_out(lives: Sequence[tuple[int, int, int]], start: int) -> tuple[list[int], int]:
    """Offsets from `start` up, for lives whose sizes are numbers, and the end of the highest."""
    offsets = [0] * len(lives)
    alive: list[_Placed] = []
    top = start = _aligned(start)
    earliest_then_largest = sorted((first, -size, at) for at, (size, first, _) in enumerate(lives))
    for *_, at in earliest_then_largest:
        size, first, last = lives[at]
        # The extra line keeps equal buffers from competing for the same cache sets.
        size = _aligned(size) + _ALIGNMENT
        alive = sorted(other for other in alive if other.last >= first)
        offset = start
        for other in alive:
            if offset + size <= other.offset:
                break
            offset = max(offset, other.end)
        alive.append(_Placed(offset, offset + size, last))
        offsets[at], top = offset, max(top, offset + size)
    return offsets, top


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
