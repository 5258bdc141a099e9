"""What is known about a graph's sizes. Shape rules ask here, and it proves, guards or raises."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from autodiff.ir.errors import ShapeError, UndecidableError
from autodiff.ir.sizes import (
    UNKNOWN,
    Apply,
    Expr,
    Size,
    Symbol,
    as_symbol,
    format_size,
    hint_of,
    proves_nonnegative,
    split_linear,
    substitute,
    symbols_of,
    terms_of,
)


class Condition(NamedTuple):
    """`size <relation> 0`."""

    size: Size
    relation: Literal["==", "!=", ">="]

    def __str__(self) -> str:
        return f"{format_size(self.size, _defined_name)} {self.relation} 0"


def _defined_name(symbol: Symbol) -> str:
    if symbol.definition is None:
        return symbol.name
    return f"({format_size(symbol.definition, _defined_name)})"


class Unchecked(NamedTuple):
    """A requirement that only the run can settle. The builder turns it into an assert."""

    condition: Condition
    message: str
    guess: int | None = None


class SizeFacts:
    """While `capturing`, an open question is settled by the hints and becomes a guard."""

    def __init__(self, capturing: bool = False) -> None:
        self.capturing = capturing
        self.guards: list[Condition] = []
        self.unchecked: list[Unchecked] = []
        # Capture's: it numbers the guess that two sizes are equal, if it can do without that.
        self.guess_no_broadcast: Callable[[Size, Size], int | None] | None = None
        self.replacements: dict[Symbol, Size] = {}
        # What the guards say, resolved: for each relation, the sizes that stand in it to zero.
        self._known: dict[str, set[Size]] = {"==": set(), "!=": set(), ">=": set()}
        self._bound_at: dict[Size, int] = {}  # Where among the guards each expression is bounded.
        self._symbols_made = 0

    def fresh_symbol(
        self, stem: str, low: Size | None = 0, high: Size | None = None, kind: type[Symbol] = Symbol
    ) -> Symbol:
        """A symbol with no hint, and a name of its own."""
        self._symbols_made += 1
        return kind(f"{stem}{self._symbols_made}", low, high)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Within this, no question adds a guard."""
        was, self.capturing = self.capturing, False
        try:
            yield
        finally:
            self.capturing = was

    def resolve(self, size: Size) -> Size:
        """`size` without the symbols that guards have shown equal to something else."""
        return substitute(size, self.replacements) if self.replacements else size

    # Proofs add no guard.

    def proves(self, condition: Condition) -> bool:
        size, relation = self.resolve(condition.size), condition.relation
        if isinstance(size, int):
            return {"==": size == 0, "!=": size != 0, ">=": size >= 0}[relation]
        if size is UNKNOWN:
            return False
        known = self._known[relation]
        if relation == ">=":
            return any(proves_nonnegative(size - fact) for fact in (0, *known))
        if size in known or -size in known:
            return True
        if relation == "==":
            return self.proves_at_most(size, 0) and self.proves_at_most(0, size)
        return self.proves_at_most(size, -1) or self.proves_at_most(1, size)

    def proves_equal(self, left: Size | Sequence[Size], right: Size | Sequence[Size]) -> bool:
        if isinstance(left, int) and isinstance(right, int):
            return left == right
        if not isinstance(left, (int, Expr)) or not isinstance(right, (int, Expr)):
            assert isinstance(left, Sequence) and isinstance(right, Sequence)
            return len(left) == len(right) and all(map(self.proves_equal, left, right))
        if left == right and left is not UNKNOWN:
            return True
        return self.proves(Condition(left - right, "=="))

    def proves_at_most(self, left: Size, right: Size) -> bool:
        if isinstance(left, int) and isinstance(right, int):
            return left <= right
        return self.proves(Condition(right - left, ">="))

    # Decisions guard what they cannot prove.

    def decide(self, condition: Condition) -> bool:
        """Raises `UndecidableError` if that needs a guard which cannot be added."""
        if self.proves(condition):
            return True
        opposite = negate(condition)
        if self.proves(opposite):
            return False
        hint = hint_of(condition.size)
        if hint is None or not self.capturing:
            raise UndecidableError(f"whether {condition} is only known at run time")
        holds = self.proves(Condition(hint, condition.relation))
        self._guard(condition if holds else opposite)
        return holds

    def equal(self, left: Size, right: Size) -> bool:
        if isinstance(left, int) and isinstance(right, int):
            return left == right
        return self.decide(Condition(left - right, "=="))

    def at_most(self, left: Size, right: Size) -> bool:
        return self.decide(Condition(right - left, ">="))

    def specialize(self, size: Size) -> int:
        """The size's present value, guarded."""
        hint = hint_of(self.resolve(size))
        if hint is None or not self.equal(size, hint):
            raise UndecidableError(f"the value of {size} is only known at run time")
        return hint

    # Requirements raise when they fail, and are checked at run time when they depend on data.

    def require(self, condition: Condition, message: str) -> None:
        try:
            holds = self.decide(condition)
        except UndecidableError:
            if self.capturing and condition.size is not UNKNOWN:
                self.unchecked.append(Unchecked(condition, message))
            return
        if not holds:
            raise ShapeError(message)

    def require_equal(self, left: Size, right: Size, what: str) -> None:
        if left != right:
            self.require(Condition(left - right, "=="), f"{what} differ: {left} and {right}")

    def require_no_broadcast(self, left: Size, right: Size, what: str) -> None:
        """As `require_equal`, where eager would also take a size of 1."""
        if self.capturing and self.proves(Condition(left - right, "!=")):
            for size in left, right:  # The fault is the user's only if neither can be 1.
                if hint_of(self.resolve(size)) is None:
                    self.equal(size, 1)
        known = len(self.unchecked)
        self.require_equal(left, right, what)
        if len(self.unchecked) > known and self.guess_no_broadcast is not None:
            pending, self.unchecked = self.unchecked, []  # If it raises, their op is never emitted.
            guess = self.guess_no_broadcast(left, right)
            self.unchecked = [*pending[:-1], pending[-1]._replace(guess=guess)]

    def require_at_most(self, left: Size, right: Size, message: str) -> None:
        if not (isinstance(left, int) and isinstance(right, int) and left <= right):
            self.require(Condition(right - left, ">="), message)

    def _guard(self, condition: Condition) -> None:
        condition = condition._replace(size=self.resolve(condition.size))
        if condition.relation == ">=":
            self._guard_bound(condition)
            return
        self.guards.append(condition)
        if condition.relation == "!=" or not self._eliminate(condition.size):
            self._known[condition.relation].add(condition.size)

    def _guard_bound(self, condition: Condition) -> None:
        """A tighter bound takes the last one's place, so `x[0]` to `x[999]` leave one guard."""
        size, known = condition.size, self._known[">="]
        at = self._bound_at.setdefault(size - terms_of(size).get((), 0), len(self.guards))
        if at < len(self.guards):
            known.discard(self.resolve(self.guards[at].size))
        self.guards[at : at + 1] = [condition]
        known.add(size)
        if len(symbols_of(size)) == 1:
            (symbol,) = symbols_of(size)
            factor, rest = split_linear(size, symbol)
            if isinstance(factor, int) and isinstance(rest, int):
                if factor > 0:
                    symbol.low = -(rest // factor)
                else:
                    symbol.high = rest // -factor

    def _eliminate(self, zero: Size) -> bool:
        """Solve `zero == 0` for one symbol, so that equal sizes become equal expressions."""
        for symbol in sorted(symbols_of(zero), key=lambda s: s.order, reverse=True):
            factor, rest = split_linear(zero, symbol)
            if isinstance(factor, int) and factor and symbol not in symbols_of(rest):
                if all(coefficient % factor == 0 for coefficient in terms_of(rest).values()):
                    self._replace(symbol, -rest // factor)
                    return True
        for monomial in terms_of(zero):
            atom = monomial[0] if len(monomial) == 1 else None
            if isinstance(atom, Apply) and atom.function == "floordiv":
                dividend, divisor = as_symbol(atom.left), atom.right
                if dividend is None or not isinstance(divisor, int):
                    continue
                if atom.left % divisor in (zero, -zero):
                    low = -(-dividend.low // divisor) if isinstance(dividend.low, int) else None
                    whole = atom.left // divisor
                    part = Symbol(f"{dividend.name}_{divisor}", low, None, hint_of(whole), whole)
                    self._replace(dividend, part.size * divisor)
                    return True
        return False

    def _replace(self, symbol: Symbol, size: Size) -> None:
        change = {symbol: size}
        self.replacements = {s: substitute(old, change) for s, old in self.replacements.items()}
        self.replacements[symbol] = size
        for relation, known in self._known.items():
            self._known[relation] = {substitute(fact, change) for fact in known}


def negate(condition: Condition) -> Condition:
    if condition.relation == ">=":
        return Condition(-condition.size - 1, ">=")
    return Condition(condition.size, "!=" if condition.relation == "==" else "==")
