"""Refuses text that is past a limit, by a quick scan, before any of it is parsed.

The reader checks each limit again, exactly: a size's terms, say, show only when it is worked out.
"""

import re

import numpy as np

from autodiff.ir.errors import ParseError

MAX_LENGTH = 16 * 2**20
MAX_NESTING = 64
MAX_RANK = 64
MAX_SIZE_LENGTH = 1000

TOO_DEEP = f"this is nested more than {MAX_NESTING} levels deep"
TOO_MANY_DIMENSIONS = f"a tensor has at most {MAX_RANK} dimensions"
TOO_LONG_A_SIZE = "this size expression is too long"

_SHORT = 2**14  # Characters. Such a text is parsed in a moment, whatever it holds.
_MOST_BRACKETS = MAX_NESTING + 4  # An item stands within those of a header, a type or attributes.
_IGNORED = re.compile(r'#[^\n]*|"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?')
_BLOCK = re.compile(r"block(?<![\w%.:]block)(?=[0-9]++\s*+\()")
_WIDE_TYPE = re.compile(rf":(?<!::)\s*+[A-Z]\w*+\((?:[^,():=]*+,){{{MAX_RANK}}}[^,():=]*+[,)]")
_LONG_INTEGER = re.compile(r"[0-9](?<![\w.%][0-9])[0-9]{20,}+(?![\w.])")


def check_limits(text: str) -> None:
    if len(text) > MAX_LENGTH:
        raise ParseError(f"the text is longer than {MAX_LENGTH:,} characters", 1, 1)
    if len(text) <= _SHORT:
        return
    code = _IGNORED.sub(lambda match: " " * len(match[0]), text)
    if found := _first_excess(code):
        at, message = found
        raise ParseError(message, text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at))


def _first_excess(code: str) -> tuple[int, str] | None:
    marked = _BLOCK.sub("\1    ", code).replace("->", "\2 ")
    characters = np.frombuffer(marked.encode("ascii", "replace"), np.uint8)

    def among(wanted: str) -> np.ndarray:
        return np.logical_or.reduce([characters == ord(each) for each in wanted])

    for opens, closes, limit in ("\1", "\2", MAX_NESTING), ("([", ")]", _MOST_BRACKETS):
        if (at := _too_deep(among(opens), among(closes), limit)) is not None:
            return at, TOO_DEEP
    items = np.cumsum(among(",%="), dtype=np.int32)
    if (at := _too_many(among("[?"), items, _MOST_BRACKETS)) is not None:
        return at, TOO_DEEP
    if (at := _too_many(among("+-*/"), items, MAX_SIZE_LENGTH)) is not None:
        return at, TOO_LONG_A_SIZE
    if match := _LONG_INTEGER.search(code):
        return match.start(), f"the integer {match[0][:40]} does not fit 64 bits"
    match = _WIDE_TYPE.search(code)
    return match and (match.start(), TOO_MANY_DIMENSIONS)


def _too_deep(opens: np.ndarray, closes: np.ndarray, limit: int) -> int | None:
    depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
    return int(np.argmax(depths > MAX_NESTING)) if depths.max() > limit else None


def _too_many(marks: np.ndarray, items: np.ndarray, limit: int) -> int | None:
    """The first of more than `limit` marks in one item. `items` numbers each character's."""
    groups = items[marks]
    crowded = groups[limit:] == groups[: max(len(groups) - limit, 0)]
    return int(np.flatnonzero(marks)[np.argmax(crowded)]) if crowded.any() else None
