"""Temporaries that only one task uses: each thread gets a copy with room for one tile."""

from typing import NamedTuple

from autodiff.ir.sizes import Size
from autodiff.kernels.description import Access, Axis, Buffer
from autodiff.kernels.rows import RowSplit, slab_of


class Own(NamedTuple):
    """What a task's threads have copies of. Nothing else needs the `local` buffers. The `published`
    ones are single numbers, which end up the same in all tiles."""

    local: list[Buffer]
    published: list[Buffer]


class ThreadShare(NamedTuple):
    """A thread's copy has `length` elements. It starts `per_row` of them later for each row that
    comes before the tile."""

    length: Size
    per_row: Size = 0


def share_of(buffer: Buffer, split: RowSplit, room: int) -> ThreadShare:
    """For tiles of at most `room` rows."""
    if (span := split.span_of(buffer)) is None:
        return ThreadShare(buffer.length)
    spans = 1 if split.has_one_span(buffer) else (buffer.length + span - 1) // span
    per_row = span // split.rows
    return ThreadShare(spans * per_row * room, per_row)


def in_share(access: Access, axis: Axis, rows: Size, room: int) -> Access | None:
    """The place in a copy whose spans have room for so many rows. None if it has no span."""
    if (slab := slab_of(access, axis)) is None:
        return None
    return access._replace(offset=access.offset - slab.outer + slab.outer // rows * room)
