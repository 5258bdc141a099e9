"""Conditions that only the run can decide, and that capture goes on without knowing.

Where outcomes cannot be merged, one is *guessed* and the run checks it. If that check fails, the
call is captured again with the guess reversed.
"""

import contextlib
import operator
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from autodiff.capture.control.trials import Trials
from autodiff.capture.memory.storage import open_blocks
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects.structure import Sealed
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.tracer import Tracer
from autodiff.ir import ops
from autodiff.ir.builder import builder
from autodiff.ir.errors import Location, RunError
from autodiff.ir.graph import Block, Value

_FIRST_MOST_STEPS, _MORE_STEPS = 512, 8

Guesses = tuple[bool, ...]
"""The outcome supposed for each such branch, in the order in which capture met them."""


def corrected(given: Guesses, made: Guesses, error: BaseException) -> Guesses | None:
    """The guesses to start from next, if `error` says that one of those `made` was wrong.

    The last of those `given` is itself a correction, and reversing it again would never end.
    """
    number = error.guess if isinstance(error, RunError) else None
    if number is None or number == len(given) - 1:
        return None
    return *made[:number], not made[number]


class Assumptions(Sealed):
    """Each assumption becomes a check in the graph. `guesses` are outcomes to try first."""

    tracer: Tracer

    def __init__(self, guesses: Guesses) -> None:
        self.guesses, self._guesses_made = list(guesses), 0
        self.arms_picked: list[int] = []  # The numbers of those guesses, bar the given ones.
        self.rolling: list[Trials | None] = []  # None is a branch within the loop before it.
        self._refuted: set[tuple[Location | None, str]] = set()
        self._guesses_of_steps: dict[Hashable, tuple[int, bool]] = {}
        self._known: dict[Value, list[tuple[Block, bool]]] = {}

    def negate(self, condition: Any) -> Any:
        if isinstance(condition, (torch.Tensor, Number)):
            return self.tracer.numbers.apply(operator.not_, condition)
        return not condition

    def fails(self, condition: Any, reason: str = "an assertion fails", **attributes: Any) -> bool:
        """Whether the condition is known to be false. If only the run can tell, it will check."""
        if isinstance(condition, bool):
            return not condition
        ops.assert_(self.tracer.value_of(condition), message=reason, **attributes)
        return False

    def assume(self, condition: Any, reason: str, **attributes: Any) -> None:
        """If it turns out false the call is run again, which a backward pass cannot be."""
        if condition is False or (condition is not True and self.tracer.autograd.backward_depth):
            raise Unsupported(reason)
        self.fails(condition, reason, **attributes)

    def guess(self, condition: Any, likely: bool, reason: str) -> bool:
        """Settle on one outcome, which the run checks. Outside loops, the other can be compiled."""
        if isinstance(condition, bool):
            return condition
        if self.rolling:
            self.suppose(condition, likely, reason)
            return likely
        number = self._next_guess(likely)
        self.suppose(condition, self.guesses[number], reason, guess=number)
        return self.guesses[number]

    def pick_arm(self, condition: Any, likely: bool, reason: str) -> bool:
        """Guess a branch. If later code raises, capture can try the other arm."""
        if not self.rolling and self._guesses_made == len(self.guesses):
            self.arms_picked.append(self._guesses_made)
        return self.guess(condition, likely, reason)

    def guess_for_all_steps(self, condition: Any, site: Hashable, reason: str) -> bool:
        """In a rolled loop, whose trials must all make the same guess."""
        if site not in self._guesses_of_steps:
            self._guesses_of_steps[site] = self.guess_in_loop()
        number, holds = self._guesses_of_steps[site]
        self.suppose(condition, holds, reason, guess=number)
        return holds

    def guess_most_steps(self) -> tuple[int, int]:
        """A bound on the trips of a loop that has none, and the number of that guess."""
        steps = _FIRST_MOST_STEPS
        while not (guess := self.guess_in_loop())[1]:
            steps *= _MORE_STEPS
        return steps, guess[0]

    def guess_in_loop(self) -> tuple[int, bool]:
        """A number for checks that steps make, and False if one of them has failed before."""
        number = self._next_guess(True)
        return number, self.guesses[number]

    def guess_for_line(self, topic: str) -> int | None:
        """Capture meets a step's line many times over, and a failure counts for all the rest."""
        key = builder().location, topic
        if key not in self._refuted:
            number, is_likely = self.guess_in_loop()
            if is_likely:
                return number
            self._refuted.add(key)
        return None

    def _next_guess(self, likely: bool) -> int:
        number = self._guesses_made
        self._guesses_made += 1
        self.guesses += [likely] * (number == len(self.guesses))
        return number

    def suppose(self, condition: Any, holds: bool, reason: str, **attributes: Any) -> None:
        self.assume(condition if holds else self.negate(condition), reason, **attributes)
        self.note(condition, holds)

    def note(self, condition: Any, holds: bool) -> None:
        """From here to the end of the block, the condition is known."""
        value = self.tracer.value_of(condition)
        self._known.setdefault(value, []).append((builder().block, holds))

    def recall(self, condition: Value) -> Value | bool:
        for block, holds in self._known.get(condition, ()):
            if block in open_blocks():
                return holds
        return condition

    @contextlib.contextmanager
    def inside(self, body: Trials | None) -> Iterator[None]:
        self.rolling.append(body)
        try:
            yield
        finally:
            self.rolling.pop()

    def branching(self) -> contextlib.AbstractContextManager[Any]:
        return self.inside(None) if self.rolling else contextlib.nullcontext()
