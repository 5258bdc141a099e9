"""How far each row of a table must run behind the last, and each stage of a row behind the first,
for all accesses to one element to keep their order."""

import itertools
from collections.abc import Iterator, Set
from typing import NamedTuple

from autodiff.ir.sizes import (
    Size,
    Symbol,
    proves_nonnegative,
    size_max,
    split_linear,
    substitute,
    symbols_of,
)
from autodiff.kernels import description as kir
from autodiff.kernels.addresses import unravel

_MOST_SKEW = 4
_MOST_USES = 96  # Of written buffers. Each pair is compared.


class Stage(NamedTuple):
    """A row runs `body` for each `column` in turn, and then goes on to its next stage."""

    column: kir.Axis
    body: list[kir.Statement]


class Timing(NamedTuple):
    skew: int
    lags: list[Size]  # One for each stage.


class _Touch(NamedTuple):
    stage: int
    buffer: kir.Buffer
    element: tuple[Size, ...]  # Empty if it is not known.
    writes: bool


class _Meeting(NamedTuple):
    """The stage `second` reaches an element of the stage `first` so many rows later (None is any
    number), and at least so many columns later."""

    first: int
    second: int
    rows: int | None
    columns: Size


def find_timing(stages: list[Stage], row: kir.Axis, own: Set[kir.Buffer]) -> Timing | None:
    """Each row has the `own` buffers to itself. On one diagonal, the stages run in their order."""
    uses = _uses(stages)
    if len(uses) > _MOST_USES:
        return None
    meetings = set(_Comparison(stages, row, own).meetings(uses))
    lags: list[Size] = [0] * len(stages)
    for first, second, rows, columns in sorted(meetings, key=lambda meeting: meeting.second):
        if first < second and rows in (0, None):
            lags[second] = size_max(lags[second], lags[first] - columns)
    between_rows = [meeting for meeting in meetings if meeting.rows is None or meeting.rows > 0]
    for skew in range(1, _MOST_SKEW + 1):
        if all(
            proves_nonnegative(skew * (rows or 1) + lags[second] - lags[first] + columns - 1)
            for first, second, rows, columns in between_rows
        ):
            return Timing(skew, lags)
    return None


def _uses(stages: list[Stage]) -> list[_Touch]:
    written = kir.Footprint.of(*(each for stage in stages for each in stage.body)).writes
    found = (
        _Touch(at, buffer, unravel(offset, buffer.sizes) or (), writes)
        for at, stage in enumerate(stages)
        for statement in kir.walk(stage.body)
        for writes, accesses in ((False, kir.own_reads), (True, kir.own_writes))
        for buffer, offset in accesses(statement)
        if buffer in written
    )
    return list(dict.fromkeys(found))


class _Comparison:
    """`twins` has a second symbol for each that varies, for the other of two accesses."""

    def __init__(self, stages: list[Stage], row: kir.Axis, own: Set[kir.Buffer]) -> None:
        self.stages, self.row, self.own = stages, row, own
        varying: list[Symbol] = [row, *(stage.column for stage in stages)]
        varying += kir.axes_in(each for stage in stages for each in stage.body)
        self.twins = {s: Symbol(s.name, s.low, s.high).size for s in varying}

    def meetings(self, uses: list[_Touch]) -> Iterator[_Meeting]:
        for first, second in itertools.product(uses, repeat=2):
            if first.buffer is second.buffer and (first.writes or second.writes):
                if meeting := self.meeting(first, second):
                    yield meeting

    def meeting(self, first: _Touch, second: _Touch) -> _Meeting | None:
        """None if the two never reach the same element."""
        columns = [self.stages[use.stage].column for use in (first, second)]
        rows = 0 if first.buffer in self.own else None
        earliest: Size = 0
        latest, exact = columns[0].extent - 1, None
        for x, y in zip(first.element, second.element, strict=False):
            if kir.computed_in(x) or kir.computed_in(y):
                continue
            apart = substitute(y, self.twins) - x
            if proves_nonnegative(apart - 1) or proves_nonnegative(-apart - 1):
                return None
            if isinstance(gap := self.gap(x, self.row, y, self.row), int):
                rows = 0 if first.buffer in self.own else gap
            if (gap := self.gap(x, columns[0], y, columns[1])) is not None:
                exact = gap
            elif (at := self.solve(x, columns[0], y)) is not None:
                latest = at
            elif (at := self.solve(y, columns[1], x)) is not None:
                earliest = at
        return _Meeting(
            first.stage, second.stage, rows, earliest - latest if exact is None else exact
        )

    def line(self, index: Size, axis: kir.Axis) -> tuple[Size, Size] | None:
        """The direction and the start of an index that follows this axis alone."""
        step, start = split_linear(index, axis)
        return (step, start) if step in (1, -1) and self.is_fixed(start) else None

    def is_fixed(self, index: Size) -> bool:
        return symbols_of(index).isdisjoint(self.twins)

    def gap(self, x: Size, along_x: kir.Axis, y: Size, along_y: kir.Axis) -> Size | None:
        """How much further along its axis `y` is, where the two are equal."""
        one, other = self.line(x, along_x), self.line(y, along_y)
        return (one[1] - other[1]) * one[0] if one and other and one[0] == other[0] else None

    def solve(self, index: Size, axis: kir.Axis, value: Size) -> Size | None:
        """Where along the axis the index has a fixed value."""
        line = self.line(index, axis)
        return (value - line[1]) * line[0] if line and self.is_fixed(value) else None
