"""The line that a frame has reached."""

from __future__ import annotations

import bisect
import types
import weakref

from autodiff.ir.errors import Location

_FAR = 4096  # Bytes into a function's code, from where a table pays.

# By identity, because hashing a code object reads all of it.
_tables: dict[int, list[tuple[int, int, int | None]]] = {}


def location_of(frame: types.FrameType) -> Location:
    """`f_lineno` decodes the lines from the start each time, so a long function is quadratic."""
    code, offset = frame.f_code, frame.f_lasti
    if offset < _FAR:
        return Location(code.co_filename, frame.f_lineno)
    if (table := _tables.get(id(code))) is None:
        table = _tables[id(code)] = list(code.co_lines())
        weakref.finalize(code, _tables.pop, id(code), None)
    _, _, line = table[bisect.bisect_right(table, offset, key=lambda span: span[0]) - 1]
    return Location(code.co_filename, line or frame.f_lineno)
