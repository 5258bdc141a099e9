"""Sizes and indices: integers, or polynomials over symbols, floor divisions and maxima.

Every size is kept in one normal form, so `==` tells whether two are the same expression.
Whether they have the same *value* is a question for `SizeFacts`. The form is ours because
every shape rule and index passes through it; sympy is loaded only to divide polynomials.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeAlias

from autodiff.ir.errors import UndecidableError

MAX_PRODUCT = 2**16
"""The most factors that a product of sizes may have, over all its terms, when multiplied out."""

_serials = itertools.count()


class Symbol:
    """An unknown integer in `[low, high]`. `hint` is its value in the call being captured."""

    __slots__ = ("definition", "high", "hint", "low", "name", "order")

    def __init__(
        self,
        name: str,
        low: Size | None = 0,
        high: Size | None = None,
        hint: int | None = None,
        definition: Size | None = None,
    ) -> None:
        self.name, self.low, self.high, self.hint = name, low, high, hint
        self.definition = definition  # For a symbol that stands for a quotient of others.
        self.order: tuple[Any, ...] = (next(_serials),)

    @property
    def size(self) -> Expr:
        return Expr({(self,): 1})

    def __repr__(self) -> str:
        return self.name


class StepIndex(Symbol):
    """The index of a loop. It takes every value up to `high`, unless the loop is left early."""

    __slots__ = ()


class Apply:
    """`floordiv` or `max` of two sizes, where it does not simplify."""

    __slots__ = ("function", "left", "order", "right")

    def __init__(self, function: str, left: Size, right: Size) -> None:
        self.function, self.left, self.right = function, left, right
        newest = max(symbol.order[0] for symbol in symbols_of(left, right))
        self.order: tuple[Any, ...] = (newest, len(repr(self)), repr(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Apply) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[str, Size, Size]:
        return self.function, self.left, self.right

    def __repr__(self) -> str:
        return _format_atom(self, lambda symbol: symbol.name)


Atom: TypeAlias = Symbol | Apply
Monomial: TypeAlias = tuple[Atom, ...]
SymbolNamer: TypeAlias = Callable[[Symbol], str]


class Expr:
    """A polynomial that is not a constant. Arithmetic returns a plain `int` when it can."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        found: set[Symbol] = set()
        for monomial in terms:
            for atom in monomial:
                if isinstance(atom, Symbol):
                    found.add(atom)
                else:
                    found |= symbols_of(atom.left, atom.right)
        self.symbols = frozenset(found)
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of the size {self} is a question for SizeFacts")

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, (int, Expr)):
            return NotImplemented
        if self is UNKNOWN or other is UNKNOWN:
            return UNKNOWN
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, (int, Expr)):
            return NotImplemented
        if self is UNKNOWN or other is UNKNOWN:
            return UNKNOWN
        if isinstance(other, int):
            return self if other == 1 else from_terms({m: c * other for m, c in self.terms.items()})
        pairs = len(self.terms) * len(other.terms)
        if pairs * (max(map(len, self.terms)) + max(map(len, other.terms))) > MAX_PRODUCT:
            raise UndecidableError(
                f"a product of sizes multiplies out to more than {MAX_PRODUCT:,} factors"
            )
        terms: dict[Monomial, int] = {}
        for (m, c), (n, d) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(m + n, key=lambda atom: atom.order))
            terms[monomial] = terms.get(monomial, 0) + c * d
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1 if isinstance(other, (int, Expr)) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other) if isinstance(other, (int, Expr)) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        # Remainders have no atom of their own, so `n // k * k + n % k` cancels to `n`.
        return self - self // other * other if isinstance(other, (int, Expr)) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        return format_size(self)


Size: TypeAlias = int | Expr

UNKNOWN = Symbol("*").size
"""Any size, 0 and 1 included. Two of them are not known to be equal."""


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expr) else ({(): size} if size else {})


def from_terms(terms: Mapping[Monomial, int]) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(kept) if any(kept) else kept.get((), 0)


def symbols_of(*sizes: Size) -> frozenset[Symbol]:
    found: frozenset[Symbol] = frozenset()
    for size in sizes:
        if isinstance(size, Expr) and size is not UNKNOWN:
            found |= size.symbols
    return found


def as_symbol(size: Size | None) -> Symbol | None:
    """The symbol that `size` is, if it is nothing more."""
    if isinstance(size, Expr) and size is not UNKNOWN and len(size.terms) == 1:
        ((monomial, coefficient),) = size.terms.items()
        if coefficient == 1 and len(monomial) == 1 and isinstance(monomial[0], Symbol):
            return monomial[0]
    return None


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def contiguous_strides(sizes: Iterable[Size]) -> tuple[Size, ...]:
    strides: list[Size] = []
    step: Size = 1
    for size in reversed(list(sizes)):
        strides.append(step)
        step = step * (max(size, 1) if isinstance(size, int) else size)
    return tuple(reversed(strides))


def split_linear(size: Size, atom: Atom) -> tuple[Size, Size]:
    """`(a, b)` with `size == a * atom + b`. `a` still holds `atom` if `size` is not linear."""
    factor: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(size).items():
        if atom in monomial:
            at = monomial.index(atom)
            factor[monomial[:at] + monomial[at + 1 :]] = coefficient
        else:
            rest[monomial] = coefficient
    return from_terms(factor), from_terms(rest)


def floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if dividend is UNKNOWN or divisor is UNKNOWN:
        return UNKNOWN
    if divisor == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if isinstance(divisor, int) and divisor < 0:
        return floor_divide(-dividend, -divisor)
    quotient, rest = _divide(dividend, divisor)
    if rest == 0:
        return quotient
    if isinstance(rest, int) and isinstance(divisor, int):
        return quotient + rest // divisor
    if proves_nonnegative(rest) and proves_nonnegative(divisor - 1 - rest):
        return quotient
    common = math.gcd(*terms_of(rest).values(), *terms_of(divisor).values())
    rest, divisor = (
        from_terms({m: c // common for m, c in terms_of(side).items()}) for side in (rest, divisor)
    )
    return quotient + Expr({(Apply("floordiv", rest, divisor),): 1})


def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """`(q, r)` with `dividend == q * divisor + r`."""
    if len(terms_of(divisor)) > 1:
        return _divide_polynomials(dividend, divisor)
    ((factors, scale),) = terms_of(divisor).items()
    quotient: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(dividend).items():
        remaining = list(monomial)
        if all(factors.count(atom) <= monomial.count(atom) for atom in factors):
            for atom in factors:
                remaining.remove(atom)
            if coefficient % scale == 0 or not monomial:
                quotient[tuple(remaining)] = coefficient // scale
    whole = from_terms(quotient)
    return whole, dividend - whole * divisor


def _divide_polynomials(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    if dividend == divisor:
        return 1, 0
    if not symbols_of(divisor) <= symbols_of(dividend):
        return 0, dividend
    import sympy

    used = {atom for side in (dividend, divisor) for m in terms_of(side) for atom in m}
    atoms = sorted(used, key=lambda atom: atom.order)
    names = sympy.symbols(f"x:{len(atoms)}")
    top, bottom = (
        sympy.Poly.from_dict(
            {tuple(m.count(atom) for atom in atoms): c for m, c in terms_of(side).items()}, *names
        )
        for side in (dividend, divisor)
    )
    quotient = from_terms(
        {
            tuple(a for a, power in zip(atoms, powers, strict=True) for _ in range(power)): int(c)
            for powers, c in top.div(bottom, auto=False)[0].terms()
        }
    )
    return quotient, dividend - quotient * divisor


def size_max(left: Size, right: Size) -> Size:
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    if proves_nonnegative(left - right):
        return left
    if proves_nonnegative(right - left):
        return right
    return Expr({(Apply("max", *sorted((left, right), key=repr)),): 1})


def size_min(left: Size, right: Size) -> Size:
    return -size_max(-left, -right)


def proves_nonnegative(size: Size, depth: int = 12) -> bool:
    """Whether the symbols' bounds alone show `size >= 0`. Removes the newest atom, and recurses."""
    if isinstance(size, int):
        return size >= 0
    if size is UNKNOWN or depth == 0:
        return False
    atom = max((atom for monomial in size.terms for atom in monomial), key=lambda a: a.order)
    factor, rest = split_linear(size, atom)
    rising = proves_nonnegative(factor, depth - 1)
    if not rising and not proves_nonnegative(-factor, depth - 1):
        return False

    def holds_at(bound: Size | None) -> bool:
        return bound is not None and proves_nonnegative(factor * bound + rest, depth - 1)

    if isinstance(atom, Symbol):
        return holds_at(atom.low if rising else atom.high)
    if atom.function == "max":
        return (any if rising else all)(holds_at(side) for side in (atom.left, atom.right))
    top, bottom = atom.left, atom.right
    if not proves_nonnegative(bottom - 1, depth - 1):
        return False
    if rising and proves_nonnegative(top, depth - 1) and holds_at(0):
        return True
    scaled = factor * (top - bottom + 1 if rising else top) + rest * bottom
    return proves_nonnegative(scaled + bottom - 1, depth - 1)


def upper_bound(size: Size, unknown: Container[Symbol], depth: int = 12) -> Size | None:
    """What `size` never exceeds, without the `unknown` symbols. None if their bounds give none."""
    atoms = [
        atom
        for monomial in terms_of(size)
        for atom in monomial
        if any(symbol in unknown for symbol in Expr({(atom,): 1}).symbols)
    ]
    if not atoms or depth == 0:
        return None if atoms else size
    atom = max(atoms, key=lambda a: a.order)
    factor, rest = split_linear(size, atom)
    rising = proves_nonnegative(factor)
    if not rising and not proves_nonnegative(-factor):
        return None

    def at(bound: Size | None) -> Size | None:
        return None if bound is None else upper_bound(factor * bound + rest, unknown, depth - 1)

    if isinstance(atom, Symbol):
        return at(atom.high if rising else atom.low)
    if atom.function == "max":
        sides = [side for side in (at(atom.left), at(atom.right)) if side is not None]
        if len(sides) == 2:
            return (size_max if rising else size_min)(*sides)
        return None if rising or not sides else sides[0]
    top, bottom = atom.left, atom.right
    if not isinstance(bottom, int):
        is_plain = proves_nonnegative(top) and proves_nonnegative(bottom - 1)
        return at(top if rising else 0) if is_plain else None
    scaled = factor * (top if rising else top - bottom + 1) + rest * bottom
    found = upper_bound(scaled, unknown, depth - 1)
    return None if found is None else found // bottom


def fixed_bound(size: Size) -> int | None:
    """A number that `size` exceeds in no call, if there is one."""
    most = upper_bound(size, symbols_of(size))
    return most if isinstance(most, int) else None


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    """`size` with some symbols replaced, simplified again."""
    if isinstance(size, int) or not any(symbol in values for symbol in size.symbols):
        return size
    total: Size = 0
    for monomial, coefficient in size.terms.items():
        term: Size = coefficient
        for atom in monomial:
            if isinstance(atom, Symbol):
                term = term * (values[atom] if atom in values else atom.size)
            else:
                function = size_max if atom.function == "max" else floor_divide
                term = term * function(
                    substitute(atom.left, values), substitute(atom.right, values)
                )
        total = total + term
    return total


def hint_of(size: Size) -> int | None:
    """The value in the call being captured, unless it depends on data."""
    symbols = symbols_of(size)
    hints = {symbol: symbol.hint for symbol in symbols if symbol.hint is not None}
    if len(hints) < len(symbols):  # Even if the others cancel out now, no guard could read them.
        return None
    value = substitute(size, hints)
    return value if isinstance(value, int) else None


def format_size(size: Size, name: SymbolNamer = lambda symbol: symbol.name) -> str:
    """Text that is both IR and Python. The order in which symbols were made does not show."""
    if isinstance(size, int):
        return str(size)
    if size is UNKNOWN:
        return "*"
    terms = [
        (sorted(_format_atom(atom, name) for atom in monomial), coefficient)
        for monomial, coefficient in size.terms.items()
    ]
    text = ""
    for factors, coefficient in sorted(terms, key=lambda term: (-len(term[0]), term[0])):
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + "*".join(factors)
    return text


def _format_atom(atom: Atom, name: SymbolNamer) -> str:
    if isinstance(atom, Symbol):
        return name(atom)
    sides = [(format_size(side, name), side) for side in (atom.left, atom.right)]
    if atom.function == "max":
        return f"max({', '.join(sorted(text for text, _ in sides))})"
    top, bottom = (t if isinstance(s, int) or as_symbol(s) else f"({t})" for t, s in sides)
    return f"({top} // {bottom})"
