"""Choose which dimension of the data is innermost in memory, and so fills the vectors.

State of shape `[n, 3]` is kept as `[3, n]`, and a batch of small matrices with the batch last.
Temporaries and tapes can be laid out in any way. An input that is read many times is copied first.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from autodiff.backends.cpu.restructure.dimensions import Dimension, dimensions_of
from autodiff.backends.cpu.schedule.loop_order import LoopOrder
from autodiff.backends.cpu.target import Target
from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, contiguous_strides, product
from autodiff.kernels import description as kir
from autodiff.kernels.addresses import unravel
from autodiff.kernels.cost import LANES, points, runs_of_leaves, work
from autodiff.kernels.substitution import Substitution

LEAST_GAIN = 0.1  # Of the program's instructions.
_NEGLIGIBLE = 0.01
_MOST_TRIED = 3
_SHORTEST = 4  # Elements of a dimension that may become the vector.
_REREAD = 4  # Times that an input's elements must be read, to be worth a copy.
_COPY_COST = 1  # Instructions for each element.


class _Move(NamedTuple):
    """A buffer's elements go to `buffer`, with dimension `dim` last, and so to these offsets."""

    buffer: kir.Buffer
    dim: int
    offsets: dict[Size, Size]


Moves = dict[kir.Buffer, _Move]


class _Option(NamedTuple):
    dimension: Dimension
    moves: Moves


def choose_layouts(program: kir.Program, target: Target, threads: int) -> None:
    moves = _LayoutChoice(program, target, threads).best_moves()
    if not moves:
        return
    program.body = Substitution(move=_mover(moves)).statements(program.body)
    for buffer, move in moves.items():
        if move.buffer is not buffer:
            program.body.insert(0, _copy(buffer, move))
        if buffer in program.orders:
            program.orders[buffer] = list(_to_end(tuple(program.orders[buffer]), move.dim))
        move.buffer.sizes = _to_end(buffer.sizes, move.dim)


def _mover(moves: Moves) -> Callable[[kir.Access], kir.Access]:
    def move(access: kir.Access) -> kir.Access:
        if (found := moves.get(access.buffer)) is None:
            return access
        # An index from data is a new symbol by now, if its own table has moved.
        offset = found.offsets.get(access.offset)
        if offset is None:
            offset = _moved_offset(access.offset, access.buffer.sizes, found.dim)
        assert offset is not None
        return kir.Access(found.buffer, offset)

    return move


def _to_end(items: tuple[Any, ...], at: int) -> tuple[Any, ...]:
    return *items[:at], *items[at + 1 :], items[at]


def _moved_offset(offset: Size, sizes: tuple[Size, ...], dim: int) -> Size | None:
    above, size, below = product(sizes[:dim]), sizes[dim], product(sizes[dim + 1 :])
    if (index := unravel(offset, (above, size, below))) is None:
        return None
    return (index[0] * below + index[2]) * size + index[1]


def _copy(source: kir.Buffer, move: _Move) -> kir.Nest:
    sizes, dim = source.sizes, move.dim
    extents = product(sizes[:dim]), sizes[dim], product(sizes[dim + 1 :])
    axes, (above, along, below) = kir.domain_of(extents)
    old = kir.Access(source, (above * extents[1] + along) * extents[2] + below)
    new = kir.Access(move.buffer, (above * extents[2] + below) * extents[1] + along)
    return kir.Nest(axes, [kir.Store(new, kir.load(old), writer=object())])


class _LayoutChoice:
    """Costs are instructions, over all the runs of a nest."""

    def __init__(self, program: kir.Program, target: Target, threads: int) -> None:
        self.target, self.threads, self.inputs = target, threads, set(program.inputs)
        leaves = dict(runs_of_leaves(program.body))
        self.runs = {leaf: runs for leaf, runs in leaves.items() if isinstance(leaf, kir.Nest)}
        self.works = {leaf: work(leaf) * runs for leaf, runs in leaves.items()}
        self.pinned = {buffer for buffer in program.outputs if buffer not in program.orders}
        self.offsets: dict[kir.Buffer, set[Size]] = {}
        self.users: dict[kir.Buffer, dict[kir.Nest, None]] = {}
        for statement in kir.walk(program.body):
            for buffer, offset in kir.own_accesses(statement):
                self.offsets.setdefault(buffer, set()).add(offset)
                if isinstance(statement, kir.Product):
                    self.pinned.add(buffer)
                elif isinstance(statement, kir.Nest):
                    self.users.setdefault(buffer, {})[statement] = None
        self.costs: dict[kir.Nest, float] = {}
        self.moved_offset = functools.cache(_moved_offset)  # Like buffers have like offsets.

    def best_moves(self) -> Moves:
        """Greedily, a dimension at a time. Each buffer moves once at most."""
        least = _NEGLIGIBLE * sum(self.works.values())
        wasted = {nest: self.waste(nest) for nest in self.runs if self.works[nest] >= least}
        unweighed = sum(n for leaf, n in self.works.items() if leaf not in wasted)
        wanted = LEAST_GAIN * (sum(self.costs.values()) + 4 * unweighed)
        if sum(wasted.values()) < wanted:
            return {}
        promise = Counter[Dimension]()
        for dimension in dimensions_of(self.runs):
            for nest, axis in dimension.axes:
                if (length := min(estimate(axis.extent), LANES)) >= _SHORTEST:
                    promise[dimension] += int(wasted.get(nest, 0) * length / LANES)
        promising = (each for each, n in promise.most_common() if 2 * n >= wanted)
        options = (_Option(each, moves) for each in promising for moves in self.moves_for(each))
        tried, chosen = list(itertools.islice(options, _MOST_TRIED)), Moves()
        while tried:
            trials = [self.trial(*option, chosen) for option in tried]
            (gain, costs), best = max(zip(trials, tried, strict=True), key=lambda pair: pair[0][0])
            if gain < (wanted / 4 if chosen else wanted):
                break
            chosen = {**best.moves, **chosen}
            self.costs.update(costs)
            left = zip(tried, trials, strict=True)
            tried = [each for each, (gain, _) in left if gain > 0 and each.moves.keys() - chosen]
        return chosen

    def waste(self, nest: kir.Nest) -> float:
        order = LoopOrder(nest, self.target)
        self.costs[nest] = order.least_cost() * self.runs[nest]
        full = order.instructions * points(nest) / order.widest
        return max(self.costs[nest] - full * self.runs[nest], 0)

    def moves_for(self, dimension: Dimension) -> Iterator[Moves]:
        """A buffer may have it twice, as one of all pairs does: then it may stay, or be turned."""
        dims: dict[kir.Buffer, list[int]] = {}
        for buffer, step in dimension.strides:
            strides = enumerate(zip(buffer.sizes, contiguous_strides(buffer.sizes), strict=True))
            found = [dim for dim, (size, stride) in strides if size != 1 and stride == step]
            dims[buffer] = sorted([*dims.get(buffer, ()), *found])
        last: Moves = {}
        for depth in (1, 2):
            moves = ((b, self.move_of(b, each[-depth:][0])) for b, each in dims.items() if each)
            if (usable := {buffer: move for buffer, move in moves if move}).keys() - last.keys():
                yield (last := usable)

    def move_of(self, buffer: kir.Buffer, dim: int) -> _Move | None:
        sizes, home = buffer.sizes, buffer
        if buffer in self.pinned or product(sizes[dim + 1 :]) == 1:
            return None
        if buffer in self.inputs:
            reads = sum(points(nest) * self.runs[nest] for nest in self.users[buffer])
            if reads < _REREAD * estimate(product(sizes)):
                return None
            home = kir.Buffer(buffer.dtype, product(sizes))
        offsets = {old: self.moved_offset(old, sizes, dim) for old in self.offsets[buffer]}
        known = {old: new for old, new in offsets.items() if new is not None}
        return _Move(home, dim, known) if len(known) == len(offsets) else None

    def trial(
        self, dimension: Dimension, moves: Moves, chosen: Mapping[kir.Buffer, _Move]
    ) -> tuple[float, dict[kir.Nest, float]]:
        """The gain from these moves beside the chosen ones, and the new costs."""
        added = [buffer for buffer in moves if buffer not in chosen]
        cost = functools.partial(self.cost, move=_mover({**moves, **chosen}))
        costs = {nest: 0.0 for buffer in added for nest in self.users[buffer]}
        heaviest, rows = max(dimension.axes, key=lambda pair: self.works[pair[0]])
        was_divided = len(heaviest.axes) > 1 and rows is heaviest.axes[0]
        gain, slowdown = 0.0, self.fewer_threads(rows) if was_divided else 1
        for nest in costs:
            if nest not in self.costs:
                self.waste(nest)
            costs[nest] = cost(nest)
            gain += self.costs[nest] - costs[nest] * (slowdown if self.runs[nest] > 1 else 1)
        copies = (moves[buffer].buffer.length for buffer in added if buffer in self.inputs)
        return gain - _COPY_COST * estimate(sum(copies)), costs

    def cost(self, nest: kir.Nest, move: Callable[[kir.Access], kir.Access]) -> float:
        return LoopOrder(nest, self.target, move=move).least_cost() * self.runs[nest]

    def fewer_threads(self, rows: kir.Axis) -> float:
        """By what factor, if they share out the rows by whole vectors, and not one by one."""
        count = max(estimate(rows.extent), 1)
        return min(self.threads, count) / min(self.threads, -(-count // LANES))
