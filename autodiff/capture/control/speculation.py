"""Conditions whose outcomes cannot be merged: one is compiled, and the run checks that it holds.

When such a check fails, the call is captured again with that one guess reversed.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from autodiff.ir.errors import RunError

Guesses = tuple[bool, ...]
"""The outcome supposed for each such branch, in the order in which capture met them."""

_MESSAGE = re.compile(r"guess (\d+) about a branch is wrong")


def message(number: int, reason: str) -> str:
    return f"guess {number} about a branch is wrong: {reason}"


def corrected(guesses: Sequence[bool], error: BaseException) -> Guesses | None:
    """The guesses to start from next, if `error` says that one of these was wrong."""
    found = _MESSAGE.search(str(error)) if isinstance(error, RunError) else None
    if found is None:
        return None
    number = int(found[1])
    return *guesses[:number], not guesses[number]
