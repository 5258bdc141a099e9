"""Conditions whose outcomes cannot be merged: one is compiled, and the run checks that it holds.

When such a check fails, the call is captured again with that one guess reversed.
"""

from __future__ import annotations

import re

from autodiff.ir.errors import RunError

Guesses = tuple[bool, ...]
"""The outcome supposed for each such branch, in the order in which capture met them."""

_MESSAGE = re.compile(r"guess (\d+) about a branch is wrong")


def message(number: int, reason: str) -> str:
    return f"guess {number} about a branch is wrong: {reason}"


def corrected(given: Guesses, made: Guesses, error: BaseException) -> Guesses | None:
    """The guesses to start from next, if `error` says that one of those `made` was wrong.

    The last of those `given` is itself a correction, and reversing it again would never end.
    """
    found = _MESSAGE.search(str(error)) if isinstance(error, RunError) else None
    if found is None or (number := int(found[1])) == len(given) - 1:
        return None
    return *made[:number], not made[number]
