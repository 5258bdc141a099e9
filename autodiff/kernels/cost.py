"""Guesses at how long statements take. They steer schedules, and never change a result.

Every scheduler counts from here, and instructions are counted from each op's declared `cost`.
"""

from collections.abc import Iterator

from autodiff.ir.estimates import estimate
from autodiff.ir.ops.registry import Op
from autodiff.ir.sizes import product
from autodiff.kernels.description import (
    Nest,
    Product,
    Repeat,
    Scalar,
    Statement,
    bodies,
    index_values,
    own_accesses,
)

LANES = 16
_PER_CYCLE = 2  # Vector instructions.
_PACKING_ROWS = 4  # Packing a matrix takes as long as multiplying this many rows by it.
_TYPICAL_TRIPS = 64  # Of a loop that has a condition.


def points(statement: Nest | Product) -> int:
    return estimate(product(axis.extent for axis in statement.axes))


def instructions(nest: Nest) -> int:
    """About how many the nest takes for each vector of points."""
    return sum(map(cost_of, nest.scalars)) + len(nest.stores)


def cost_of(item: Scalar) -> int:
    return item.op.cost if isinstance(item.op, Op) else 1


def _uneven_accesses(nest: Nest) -> int:
    """Those that data place anew at every point, and so go lane by lane."""
    indices = (index_values([access.offset]) for access in own_accesses(nest))
    return sum(any(value.symbols.issuperset(nest.axes) for value in each) for each in indices)


def work(statement: Statement) -> int:
    """A rough count of processor cycles."""
    if isinstance(statement, Nest):
        each = instructions(statement) + LANES * _uneven_accesses(statement)
        return (points(statement) // LANES + 1) * (each // _PER_CYCLE + 1)
    if isinstance(statement, Product):
        batch, rows, columns, inner = (estimate(axis.extent) for axis in statement.axes)
        multiply_adds = batch * (rows + _PACKING_ROWS) * max(columns, LANES) * inner
        return multiply_adds // (LANES * _PER_CYCLE)
    inside = [sum(map(work, body)) for body in bodies(statement)]
    if not isinstance(statement, Repeat):
        return max(inside)
    prologue, step = inside
    return prologue + step * trips(statement)


def trips(loop: Repeat) -> int:
    most = estimate(loop.index.extent)
    return most if loop.condition is None else min(most, _TYPICAL_TRIPS)


def runs_of_leaves(body: list[Statement], runs: int = 1) -> Iterator[tuple[Nest | Product, int]]:
    """Each nest and product, with about how often it runs."""
    for statement in body:
        if isinstance(statement, (Nest, Product)):
            yield statement, runs
        for inner in bodies(statement):
            if isinstance(statement, Repeat) and inner is statement.body:
                yield from runs_of_leaves(inner, runs * max(trips(statement), 1))
            else:
                yield from runs_of_leaves(inner, runs)
