"""Scalars, sizes and memory accesses at one point of a loop nest, as vector instructions."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping

from autodiff.backends.cpu.assembly import I64, Code, Kind, Reg
from autodiff.backends.cpu.emit import arithmetic, memory
from autodiff.backends.cpu.schedule.loop_order import SHUFFLED_STEPS
from autodiff.backends.cpu.target import Target
from autodiff.ir.sizes import Atom, Size, Symbol, from_terms, terms_of
from autodiff.kernels.addresses import step_along
from autodiff.kernels.description import (
    Access,
    Axis,
    Buffer,
    Computed,
    Scalar,
    free_symbols,
    in_order,
    load,
)


class Surroundings(ABC):
    """What a nest needs from the function that it is in."""

    code: Code
    target: Target

    @abstractmethod
    def pointer(self, buffer: Buffer) -> Reg: ...

    @abstractmethod
    def symbol(self, symbol: Symbol) -> Reg: ...


class VectorEvaluator:
    """Scalars and sizes at the current point. Those that depend on `vector` have a lane each."""

    def __init__(self, outer: Surroundings) -> None:
        self.outer, self.code = outer, outer.code
        self.values: dict[Scalar, Reg] = {}
        # None stands for 0. The vector axis holds the index of its first lane.
        self.indices: dict[Atom, Reg | None] = {}
        self.vector: Axis | None = None
        self.lanes = 1
        self.count: Reg | None = None  # Of the lanes in use, when not all are.
        self.mask: Reg | None = None
        self._by_lane: dict[Size, list[Reg]] = {}
        self._spread: dict[Scalar, Reg] = {}

    def inside(self, indices: Mapping[Axis, Reg | None]) -> VectorEvaluator:
        """An evaluator for a loop's body. What it computes is not known here."""
        inner = copy.copy(self)
        inner.values, inner._by_lane = dict(self.values), dict(self._by_lane)
        inner.indices, inner._spread = dict(self.indices), dict(self._spread)
        inner.indices.update(indices.items())
        return inner

    def with_vector(self, axis: Axis, lanes: int, count: Reg | None) -> VectorEvaluator:
        self.vector, self.lanes, self.count = axis, lanes, count
        self.mask = count and memory.first_lanes(count, lanes)
        return self

    @property
    def used_lanes(self) -> int | None:
        """If that is known before the run."""
        if self.count is None:
            return self.lanes
        return int(self.count.name) if self.count.name.isdecimal() else None

    def evaluate(self, root: Scalar) -> Reg:
        for item in in_order([root]):
            self.compute(item)
        return self.values[root]

    def compute(self, item: Scalar) -> None:
        if item in self.values:
            return
        if item.op == "const":
            value = arithmetic.number(self.code, item.payload, item.dtype)
        elif item.op == "size":
            value = self.size(item.payload, self.lanes if self.vector in item.symbols else 1)
        elif item.op == "load":
            value = self.load(item.payload)
        elif item.op == "cast":
            value = arithmetic.cast(self.values[item.args[0]], item.args[0].dtype, item.dtype)
        else:
            lanes = max(self.values[arg].kind.lanes for arg in item.args)
            args = [self.operand(arg, lanes) for arg in item.args]
            value = arithmetic.apply(item.op, item.dtype, *args)
        self.values[item] = value

    def spread(self, item: Scalar, lanes: int) -> None:
        """Broadcast it for the loops inside: LLVM would do so again in each of their steps."""
        value = self.values[item]
        if value.kind.lanes == 1 and value.name.startswith("%"):
            is_flag = value.kind.bits == 1  # As a vector of bits, it would be packed and unpacked.
            self._spread[item] = (value.convert("sext", "i32") if is_flag else value).splat(lanes)

    def operand(self, item: Scalar, lanes: int) -> Reg:
        if lanes == 1 or (wide := self._spread.get(item)) is None:
            return self.values[item].splat(lanes)
        return wide < 0 if self.values[item].kind.bits == 1 else wide

    def size(self, size: Size, lanes: int = 1) -> Reg:
        """With one lane, the value at the vector's first."""
        kind = Kind("i64", lanes)
        total: Reg | None = None
        terms = sorted(terms_of(size).items(), key=lambda term: [a.order for a in term[0]])
        for monomial, coefficient in terms:
            starts_at_zero = any(self.indices.get(atom, True) is None for atom in monomial)
            if starts_at_zero and (self.vector not in monomial or lanes == 1):
                continue
            term = None if coefficient == 1 and monomial else self.code.constant(kind, coefficient)
            for atom in monomial:
                factor = self.atom(atom, lanes)
                term = factor if term is None else term * factor
            total = term if total is None else total + term
        return total or self.code.constant(kind, 0)

    def atom(self, atom: Atom, lanes: int) -> Reg:
        if isinstance(atom, Computed):
            return (self.values.get(atom.value) or self.evaluate(atom.value)).splat(lanes)
        if isinstance(atom, Symbol):
            first = self.indices[atom] if atom in self.indices else self.outer.symbol(atom)
            value = (first or self.code.constant(I64, 0)).splat(lanes)
            spreads = atom is self.vector and lanes > 1
            return value + memory.lane_numbers(self.code, value.kind) if spreads else value
        left, right = self.size(atom.left, lanes), self.size(atom.right, lanes)
        if atom.function == "max":
            return left.intrinsic("smax", right)
        if isinstance(atom.right, int):
            return (left < 0).select(left - (atom.right - 1), left) / right
        return arithmetic.floor_divide(left, right)

    def address(self, access: Access) -> Reg:
        element = arithmetic.stored_kind(access.buffer.dtype).element
        pointer = self.outer.pointer(access.buffer)
        return memory.element_at(pointer, element, self.size(access.offset))

    def step(self, access: Access) -> Size | None:
        """The elements from one lane to the next; None if they are not evenly spaced."""
        return 0 if self.vector is None else step_along(access.offset, self.vector)

    def lane_addresses(self, access: Access, step: Size | None) -> list[Reg]:
        """An address for each lane that may be in use. One that is not has the first lane's."""
        count = self.used_lanes or self.lanes
        if step is not None:
            first, gap = self.address(access), self.size(step)
            offsets = [gap * lane for lane in range(count)]
        else:
            terms = ({monomial: n} for monomial, n in terms_of(access.offset).items())
            moving = sum(t for t in map(from_terms, terms) if self.vector in free_symbols(t))
            if moving not in self._by_lane:
                self._by_lane[moving] = list(map(self.size(moving, self.lanes).lane, range(count)))
            first = self.address(access._replace(offset=access.offset - moving))
            offsets = self._by_lane[moving]
        if self.count is not None and self.used_lanes is None:
            offsets = [
                (self.count > lane).select(at, offsets[0]) for lane, at in enumerate(offsets)
            ]
        element = arithmetic.stored_kind(access.buffer.dtype).element
        return [memory.element_at(first, element, offset) for offset in offsets]

    def shuffles(self, step: Size | None, kind: Kind) -> bool:
        """Whether one wide masked access serves lanes that are `step` apart."""
        return step in SHUFFLED_STEPS and self.outer.target.has_cheap_masks and kind.bits >= 32

    def in_pieces(self) -> int | None:
        """The lanes of a ragged end, if they are better moved without a mask."""
        is_free = self.mask is None or self.outer.target.has_cheap_masks
        return None if is_free else self.used_lanes

    def load(self, access: Access) -> Reg:
        dtype, step = access.buffer.dtype, self.step(access)
        kind = arithmetic.stored_kind(dtype, 1 if step == 0 else self.lanes)
        if step == 1 and (count := self.in_pieces()):
            stored = memory.load_first(kind, self.address(access), count)
        elif step in (0, 1):
            stored = memory.load(kind, self.address(access), self.mask)
        elif step == -1:
            last = memory.element_at(self.address(access), kind.element, 1 - self.lanes)
            stored = _reversed(memory.load(kind, last, self.mask and _reversed(self.mask)))
        elif step == 2 and self.mask is None:
            stored = memory.load_alternate(kind, self.address(access))
        elif isinstance(step, int) and self.shuffles(step, kind):
            stored = memory.load_strided(kind, self.address(access), step, self.count)
        else:
            stored = memory.load_lanes(kind, self.lane_addresses(access, step))
        return arithmetic.from_stored(stored, dtype)

    def load_group(self, group: list[Access]) -> None:
        """Accesses that cover memory by turns share their loads."""
        if self.mask is None:
            dtype = group[0].buffer.dtype
            kind = arithmetic.stored_kind(dtype, self.lanes)
            parts = memory.load_interleaved(kind, self.address(group[0]), len(group))
            for access, part in zip(group, parts, strict=True):
                self.values[load(access)] = arithmetic.from_stored(part, dtype)

    def store(self, access: Access, value: Reg) -> None:
        step = self.step(access)
        stored = arithmetic.to_stored(value, access.buffer.dtype)
        stored = stored if step == 0 else stored.splat(self.lanes)
        if step == 1 and (count := self.in_pieces()):
            memory.store_first(stored, self.address(access), count)
        elif step in (0, 1):
            memory.store(stored, self.address(access), self.mask)
        elif step == -1 and self.mask is None:
            last = memory.element_at(self.address(access), stored.kind.element, 1 - self.lanes)
            memory.store(_reversed(stored), last)
        elif isinstance(step, int) and self.shuffles(step, stored.kind):
            memory.store_strided(stored, self.address(access), step, self.count)
        else:  # The first lane goes last, since the idle ones write to its place.
            for lane, address in reversed(list(enumerate(self.lane_addresses(access, step)))):
                memory.store(stored.lane(lane), address)


def _reversed(vector: Reg) -> Reg:
    return vector.shuffle(range(vector.kind.lanes - 1, -1, -1))
