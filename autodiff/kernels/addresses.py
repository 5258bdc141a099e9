"""Questions about addresses: how they move along axes, what they index, and whether two meet."""

import functools
import math
from collections.abc import Sequence

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import (
    Apply,
    Expr,
    Monomial,
    Size,
    Symbol,
    contiguous_strides,
    from_terms,
    proves_nonnegative,
    terms_of,
)
from autodiff.kernels.description import Access, Axis, Computed, common_factor, free_symbols

Steps = tuple[Size | None, ...]
"""How far an address moves along each of some axes. None where that is not the same everywhere."""


@functools.lru_cache(maxsize=1024)
def steps_along(offset: Size, axes: tuple[Symbol, ...]) -> Steps:
    terms: dict[object, dict[Monomial, int]] = {axis: {} for axis in axes}
    uneven: set[object] = set()
    for monomial, coefficient in terms_of(offset).items():
        moving = {atom for atom in monomial if atom in terms}
        hidden = set[object]()
        for atom in monomial:
            if isinstance(atom, (Apply, Computed)):
                hidden.update(free_symbols(Expr({(atom,): 1})).intersection(axes))
        rest = tuple(atom for atom in monomial if atom not in moving)
        if hidden or len(monomial) - len(rest) > 1:
            uneven |= moving | hidden
        elif moving:
            terms[moving.pop()][rest] = coefficient
    return tuple(None if axis in uneven else from_terms(terms[axis]) for axis in axes)


def step_along(offset: Size, axis: Symbol) -> Size | None:
    return steps_along(offset, (axis,))[0]


def unravel(offset: Size, sizes: Sequence[Size]) -> tuple[Size, ...] | None:
    """The index at this offset of a contiguous tensor, if it can be told without dividing."""
    known, index, rest = _quotients(offset), [], offset
    for stride in contiguous_strides(sizes):
        index.append(rest // stride)
        if not _quotients(index[-1]) <= known:
            return None
        rest = rest - index[-1] * stride
    return tuple(index)


def _quotients(size: Size) -> set[Apply]:
    return {atom for monomial in terms_of(size) for atom in monomial if isinstance(atom, Apply)}


def never_meet(first: Access, second: Access, axes: tuple[Axis, ...]) -> bool:
    """Whether no point of a nest reaches through one an element that any reaches through the other.

    They must be a fixed gap apart: more than the short steps cover, and less than the long ones.
    """
    if first.buffer is not second.buffer:
        return True
    gap = first.offset - second.offset
    if gap == 0 or not free_symbols(gap).isdisjoint(axes):
        return False
    moves: list[tuple[Size, Size]] = []
    for axis, step in zip(axes, steps_along(first.offset, axes), strict=True):
        if step is None or (length := _magnitude(step)) is None:
            return False
        moves += [(length, axis.extent)] if length != 0 else []
    moves.sort(key=lambda move: estimate(move[0]))
    if (distance := _magnitude(gap)) is None:
        return False
    reach: Size = 0
    for at, (step, extent) in enumerate(moves):
        if _falls_between(distance, reach, [longer for longer, _ in moves[at:]]):
            return True
        reach = reach + step * (extent - 1)
    return proves_nonnegative(distance - reach - 1)


def _magnitude(size: Size) -> Size | None:
    return next(filter(proves_nonnegative, (size, -size)), None)


def _falls_between(distance: Size, reach: Size, steps: list[Size]) -> bool:
    """Whether `distance` is more than `reach` from every sum of multiples of the steps."""
    unit: Size = math.gcd(*map(common_factor, steps))
    if len(steps) == 1 and not isinstance(steps[0], int):
        unit = steps[0]
    elif isinstance(distance, int):
        distance = distance % unit
    return all(proves_nonnegative(room - reach - 1) for room in (distance, unit - distance))
