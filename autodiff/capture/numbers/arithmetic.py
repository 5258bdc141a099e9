"""Computing with number proxies: as polynomials if it can, else as guard code, else as IR."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from autodiff.aten.integers import number_in
from autodiff.capture.faults import acts_for_user
from autodiff.capture.guards import raises, size_code, symbol_code
from autodiff.capture.memory.storage import is_in_scope
from autodiff.capture.numbers import contents, numpy_scalars, overflow, scalar_ops
from autodiff.capture.numbers.complex_numbers import COMPLEX_OPS, is_complex_arithmetic
from autodiff.capture.numbers.proxies import (
    Number,
    NumPyFloat,
    SymBool,
    SymComplex,
    SymFloat,
    SymInt,
    as_numpy,
    as_plain,
)
from autodiff.capture.numbers.scalar_ops import SCALAR_OPS
from autodiff.capture.numbers.tables import Recipe, Tables
from autodiff.capture.tensors.host import SizeVaries, Source, Unsupported
from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.facts import Condition, negate
from autodiff.ir.graph import Block, Value
from autodiff.ir.sizes import (
    Atom,
    Expr,
    Size,
    StepIndex,
    Symbol,
    hint_of,
    product,
    size_max,
    size_min,
    substitute,
    symbols_of,
)
from autodiff.ir.types import COMPLEX, FLOAT

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer

_POLYNOMIAL: dict[Any, Callable[..., Size]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{f: f for f in (operator.floordiv, operator.mod)},
    **dict.fromkeys((int, round, operator.pos, math.floor, math.ceil, math.trunc), lambda n: n),
    abs: lambda size: size_max(size, -size),
    min: size_min,
    max: size_max,
}
_CONDITIONS: dict[Any, Callable[..., Condition]] = {
    operator.eq: lambda a, b: Condition(a - b, "=="),
    operator.ne: lambda a, b: Condition(a - b, "!="),
    operator.lt: lambda a, b: Condition(b - a - 1, ">="),
    operator.le: lambda a, b: Condition(b - a, ">="),
    operator.gt: lambda a, b: Condition(a - b - 1, ">="),
    operator.ge: lambda a, b: Condition(a - b, ">="),
    operator.not_: lambda a: Condition(a, "=="),
    bool: lambda a: Condition(a, "!="),
}
_FLOATS: dict[type, type[SymFloat]] = {float: SymFloat, np.float64: NumPyFloat, complex: SymComplex}
_SCALARS = (int, float, complex, np.number, np.bool_, Number)
_LARGEST_EXPANDED_POWER = 4
_LARGEST_POLYNOMIAL = 32  # Terms. An unrolled recurrence on ints could double them in each step.


class Numbers:
    """One capture's numbers. It is also the `run_time_integers` that decompositions consult."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._facts, self._code = tracer, tracer.graph.facts, tracer.code
        self._serials = itertools.count()
        self._shared: dict[Hashable, Symbol] = {}
        self._computed: dict[str, Any] = {}
        self._floats: dict[Value, SymFloat] = {}
        self._specialized: set[str] = set()
        self._values: dict[Symbol, Value] = {}  # Of the run-time symbols that no node has bound.
        self._polynomials: dict[Value, Size] = {}
        # Floats whose last digit may not be Python's, and whether a logarithm of an int is why.
        self._approximate: dict[Value, bool] = {}
        self.tables = Tables(tracer)
        self._counts: dict[Any, Value] = {}
        # A loop's index stays an IR value once it is bound, so that passes see `xs[t]` move.
        self._bound_indices: set[Symbol] = set()
        self.steady: set[Block] = set()  # The bodies of the loops whose sizes may not change.
        self.stands_alone = False  # Whether the graph is to run with no guard code before it.

    # Backed numbers.

    def symbol(self, code: str, value: int, reason: str, record: Hashable = None) -> Size:
        """A size for the int that `code` gives. Those with an equal `record` share a symbol."""
        if -2 < value < 2:
            self._code.require_value(code, value, reason)
            return value
        if record in self._shared:
            self._code.require(f"{code} == {symbol_code(self._shared[record])}", reason)
            return self._shared[record].size
        low, high, test = (2, None, ">= 2") if value > 0 else (None, -2, "<= -2")
        symbol = Symbol(f"s{next(self._serials)}", low, high, value)
        self._code.require(f"({symbol_code(symbol)} := {code}) {test}", reason)
        if record is not None:
            self._shared[record] = symbol
        return symbol.size

    def external(self, source: Source, value: Any, dynamic: bool) -> Any:
        kind, reason = type(value), f"{source.path} changed"
        record = self._tracer.history.observe((source.path, kind.__name__), _comparable(value))
        if kind in _FLOATS and (dynamic or record is not None):
            number = self._backed_float(source.code, value, reason)
            number.path = source.path
            return number
        self._code.require(f"type({source.code}) is {self._code.constant(kind)}", reason)
        if kind is int and (dynamic or record is not None) and abs(value) < 1 << 62:
            return self.from_size(self.symbol(source.code, value, reason, record))
        self._code.require_value(source.code, value, reason)
        return value

    def _backed_float(self, code: str, value: float, reason: str) -> SymFloat:
        variable, kind = self._code.variable(), type(value)
        self._code.require(f"type({variable} := {code}) is {self._code.constant(kind)}", reason)
        return _FLOATS[kind](self, None, variable, value)

    @acts_for_user
    def compute(self, function: Any, operands: list[Any]) -> Any:
        """Work on backed numbers is done by the guard code, before the graph runs."""
        callee, listed = self._code.constant(function), ", ".join(map(self.code_of, operands))
        code = f"{callee}({listed})"
        try:
            result = function(*map(self.present_value, operands))
        except Exception as error:  # The function may catch it, and go on another way.
            test = f"{self._code.constant(raises)}({self._code.constant(type(error))}, "
            self._code.require(f"{test}{callee}, {listed})", f"{function.__name__} now succeeds")
            with self._tracer.resumed():  # It is eager's own error.
                raise
        if code not in self._computed:
            reason = f"the result of {function.__name__} on a varying number changed"
            if type(result) in _FLOATS:
                result = self._backed_float(code, result, reason)
            elif type(result) is int and abs(result) < 1 << 62 and not self.stands_alone:
                self._code.require(f"type({code}) is int", reason)
                result = self.from_size(self.symbol(code, result, reason))
            else:
                self._code.require_value(code, result, reason)
            self._computed[code] = result
        return self._computed[code]

    def present_value(self, number: Any) -> Any:
        """That of a backed number in this call. It is not guarded."""
        if isinstance(number, SymInt):
            return hint_of(number.size)
        return number.present if isinstance(number, SymFloat) else number

    def code_of(self, number: Any) -> str:
        if isinstance(number, SymInt):
            return f"({size_code(number.size)})"
        return getattr(number, "code", None) or self._code.literal(number)

    def specialize(self, number: Number) -> Any:
        if not number.is_backed and numpy_scalars.is_numpys(number):
            return number.python_type(self.specialize(as_plain(number)))
        if isinstance(number, SymInt):
            size = self._facts.resolve(number.size)
            if hint_of(size) is not None:
                return self._facts.specialize(size)
            needs = tuple(self._values[s] for s in symbols_of(size) if s in self._values)
        elif isinstance(number, SymFloat) and number.code is not None:
            if number.code not in self._specialized:
                self._specialized.add(number.code)
                self._code.require_value(number.code, number.present, "a float changed")
            return number.present
        else:
            needs = (self.value_of(number),)
        if len(needs) == 1:
            with self._tracer.working():
                known = contents.guarded_value(self._tracer, needs[0])
            if known is not None and not isinstance(number, SymInt):
                return known
            if known is not None:
                symbols = (s for s in symbols_of(size) if s in self._values)
                rest = self.from_size(substitute(size, dict.fromkeys(symbols, known)))
                return rest if isinstance(rest, int) else rest.specialize()
        raise Unsupported("Python needs a number that is only known at run time", needs)

    def read(self, value: Value, only_zero: bool = False) -> Any:
        """The Python value of a number that a decomposition was given as an IR value."""
        if only_zero and (value not in self._floats or self._floats[value].present != 0):
            return value
        number = self.from_value(value) if value.rank == 0 else value
        if not isinstance(number, Number):
            raise Unsupported("a tensor's contents select what an op does", (value,))
        return number.specialize()

    # Run-time numbers.

    def runtime_int(
        self,
        value: Value,
        low: Size | None = None,
        high: Size | None = None,
        kind: type[Symbol] = Symbol,
    ) -> Any:
        symbol = self._facts.fresh_symbol("u", low, high, kind)
        self._values[symbol], self._polynomials[value] = value, symbol.size
        return SymInt(self, symbol.size)

    def from_size(self, size: Size) -> Any:
        size = self._facts.resolve(size)
        return size if isinstance(size, int) else SymInt(self, size)

    def from_value(self, value: Value) -> Any:
        if value.is_constant:
            literal = value.literal
            return self.from_size(literal) if isinstance(literal, Expr) else literal
        if value in self._floats:
            return self._floats[value]
        if value.dtype == torch.int64:
            return self.from_size(self.polynomial(value))
        if value.dtype.is_complex:
            return SymComplex(self, value)
        return SymBool(self, value) if value.dtype == torch.bool else SymFloat(self, value)

    def value_behind(self, symbol: Symbol) -> Value | None:
        return self._values.get(symbol)

    def polynomial(self, value: Value) -> Size:
        if value not in self._polynomials:
            self.runtime_int(value)
        return self._polynomials[value]

    def operand(self, size: Size) -> Any:
        """`size` as an op's argument: itself, or an IR value if it holds run-time symbols."""
        size = self._facts.resolve(size)
        if isinstance(size, int) or self._values.keys().isdisjoint(size.symbols):
            return size
        overflow.check_polynomial(size, self._atom_operand)
        total: Any = 0
        for monomial, coefficient in size.terms.items():
            factors = [self._atom_operand(atom) for atom in monomial]
            factors += [coefficient] * (coefficient != 1 or not factors)
            term = functools.reduce(operator.mul, factors)
            total = term if total == 0 else total + term
        self._polynomials.setdefault(total, size)
        return total

    def _atom_operand(self, atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return self._values.get(atom, atom.size)
        if self._values.keys().isdisjoint(symbols_of(atom.left, atom.right)):
            return Expr({(atom,): 1})
        function = ops.maximum if atom.function == "max" else ops.floor_divide
        return function(self.operand(atom.left), self.operand(atom.right))

    def size(self, size: Size) -> Size:
        """`size`, with its run-time symbols bound so that types may mention them."""
        unbound = (symbols_of(size) & self._values.keys()) - self._bound_indices
        for symbol in sorted(unbound, key=lambda s: s.order):
            value = self._values[symbol]
            if (body := self._tracer.body_round(value.block)) in self.steady:
                raise SizeVaries("a size changes from step to step of a loop", (value,), body, size)
            with Builder((value.node or value.block.end).next):
                ops.bind_size(value, size=symbol.size)
            if isinstance(symbol, StepIndex):
                self._bound_indices.add(symbol)
            else:
                del self._values[symbol]
        return size

    def count(self, key: Any, emit: Callable[[], Value], most: Size) -> Size:
        """So `x[mask]` and `y[mask]` are known to be as long as each other."""
        if key not in self._counts or not is_in_scope(self._counts[key]):
            symbol = self._facts.fresh_symbol("u", 0, most)
            self._counts[key] = ops.bind_size(emit(), size=symbol.size)
        return self._counts[key].type.size

    def as_size(self, number: Any) -> Size:
        return self.size(number.size) if isinstance(number, SymInt) else operator.index(number)

    def argument(self, number: Any) -> Any:
        """A number as a decomposition takes it: a constant, a size or an IR value."""
        if isinstance(number, SymInt):
            return self.operand(number.size)
        if isinstance(number, SymFloat) and number.code is not None:
            is_complex = isinstance(number, SymComplex)
            if number.code in self._specialized:
                return number.present if is_complex else float(number.present)
            if number.value is None:
                code = f"float({number.code})" if isinstance(number, NumPyFloat) else number.code
                number.value = self._tracer.inputs.add(COMPLEX if is_complex else FLOAT, code)
                self._floats[number.value] = number
        return number.value if isinstance(number, (SymFloat, SymBool)) else number

    def value_of(self, number: Any) -> Value:
        argument = self.argument(number)
        return argument if isinstance(argument, Value) else self._tracer.graph.constant(argument)

    # Operations.

    def apply(self, function: Any, *arguments: Any) -> Any:
        """`function(*arguments)`, or NotImplemented if that is not arithmetic on numbers."""
        if not isinstance(function, Hashable):  # As a key from `cmp_to_key` is not.
            return NotImplemented
        if function in (pow, operator.pow):
            function = operator.pow if len(arguments) == 2 else pow
        if isinstance(function, np.ufunc):
            return self._apply_ufunc(function, arguments)
        from_math = getattr(function, "__module__", None) in ("math", "cmath")
        if not (
            from_math
            or function in SCALAR_OPS
            or function in COMPLEX_OPS
            or function in (divmod, pow)
        ):
            return NotImplemented
        reads_tensors = from_math or function in (int, float, complex, bool, operator.not_)
        accepted = (*_SCALARS, torch.Tensor) if reads_tensors else _SCALARS
        with self._tracer.working():
            if function in (min, max):
                return self._extreme(function, arguments)
            if all(isinstance(argument, accepted) for argument in arguments):
                return self._apply(function, [self._number(argument) for argument in arguments])
            if any(isinstance(argument, (torch.Tensor, list, tuple)) for argument in arguments):
                return NotImplemented
            return function(*(a.specialize() if isinstance(a, Number) else a for a in arguments))

    def _apply_ufunc(self, function: np.ufunc, arguments: tuple[Any, ...]) -> Any:
        if not all(isinstance(argument, _SCALARS) for argument in arguments):
            return NotImplemented
        if all(x.is_backed for x in arguments if isinstance(x, Number)):
            return self.compute(function, list(arguments))
        found = self.tabulated(function, *arguments)
        return NotImplemented if found is None else found

    def tabulated(self, function: Any, *operands: Any) -> Any:
        """What a pure function gives, if its operands depend on loops' indices alone. Else None."""
        with self._tracer.working():
            return self.tables.look_up(function, operands)

    def _number(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self.from_value(number_in(self._tracer.value_of(item)))
        if type(item) is SymInt:
            return self.from_size(item.size)
        return item

    def _extreme(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        items = arguments[0] if len(arguments) == 1 else arguments
        if not isinstance(items, (tuple, list)) or not items:
            return NotImplemented
        if not all(isinstance(item, _SCALARS) for item in items):
            return NotImplemented
        return functools.reduce(lambda a, b: self._apply(function, [a, b]), items)

    def _apply(self, function: Any, operands: list[Any]) -> Any:
        proxies = [operand for operand in operands if isinstance(operand, Number)]
        if not proxies:
            return function(*operands)
        if function is divmod:
            return self._apply(operator.floordiv, operands), self._apply(operator.mod, operands)
        is_backed = all(proxy.is_backed for proxy in proxies)
        if not is_backed and is_complex_arithmetic(function, operands):
            if function not in COMPLEX_OPS or any(map(numpy_scalars.is_numpys, operands)):
                return self._by_python(function, operands)
            return self._emit(function, operands, COMPLEX_OPS)
        if not is_backed and any(map(numpy_scalars.is_numpys, operands)):
            return self._apply_to_numpys(function, operands)
        if all(isinstance(operand, (int, SymInt)) for operand in operands):
            sizes = [n.size if isinstance(n, SymInt) else int(n) for n in operands]
            if (result := self._apply_to_sizes(function, sizes)) is not None:
                return result
        if is_backed:
            return self.compute(function, operands)
        if function not in SCALAR_OPS or (function is round and len(operands) > 1):
            return self._by_python(function, operands)
        return self._emit(function, operands)

    def _by_python(self, function: Any, operands: list[Any]) -> Any:
        if (found := self.tables.look_up(function, operands)) is not None:
            return found
        return function(*(n.specialize() if isinstance(n, Number) else n for n in operands))

    def _apply_to_numpys(self, function: Any, operands: list[Any]) -> Any:
        if function is abs or (
            function.__module__ == "_operator" and function is not operator.not_
        ):
            result = numpy_scalars.apply(self, function, operands)
            return self._by_python(function, operands) if result is None else result
        if function is round and len(operands) > 1:
            return self._by_python(function, operands)
        result = self._apply(function, list(map(as_plain, operands)))
        kind, *others = set(map(numpy_scalars.type_of, operands))
        return as_numpy(kind, result) if function in (min, max) and not others else result

    def _emit(self, function: Any, operands: list[Any], table: Any = SCALAR_OPS) -> Any:
        values = [self.value_of(n) if isinstance(n, Number) else n for n in operands]
        inputs = [value for value in values if isinstance(value, Value)]
        doubts = [self._approximate[value] for value in inputs if value in self._approximate]
        if doubts and function in scalar_ops.DISCONTINUOUS:
            if (found := self.tables.look_up(function, operands)) is not None:
                return found
            if any(doubts) and function in scalar_ops.ROUNDINGS - {round}:
                scalar_ops.check_rounding(values[0])
        result = table[function](*values)
        if result not in inputs and not result.is_constant:
            self.tables.recipes.setdefault(result, Recipe(function, operands))
            if result.type == FLOAT and (doubts or function in scalar_ops.APPROXIMATE):
                of_int = function in (math.log, math.log10) and isinstance(operands[0], SymInt)
                self._approximate[result] = of_int or any(doubts)
        return self.from_value(result)

    def _apply_to_sizes(self, function: Any, sizes: list[Size]) -> Any:
        if function in _CONDITIONS:
            return self._settle(_CONDITIONS[function](*sizes))
        if function is operator.pow and sizes[1] in range(_LARGEST_EXPANDED_POWER + 1):
            return self.from_size(product([sizes[0]] * operator.index(sizes[1])))  # type: ignore[arg-type]
        if function not in _POLYNOMIAL or (function is round and len(sizes) > 1):
            return None
        if any(isinstance(size, Expr) and len(size.terms) > _LARGEST_POLYNOMIAL for size in sizes):
            return None
        divides = function in (operator.floordiv, operator.mod)
        if divides and self._settle(Condition(sizes[1], "!=")) is not True:
            return None
        return self.from_size(_POLYNOMIAL[function](*sizes))

    def _settle(self, condition: Condition) -> bool | None:
        """Whether the condition holds, unless only the run can tell."""
        if hint_of(self._facts.resolve(condition.size)) is not None:
            return self._facts.decide(condition)
        if self._facts.proves(condition):
            return True
        return False if self._facts.proves(negate(condition)) else None


def _comparable(number: Any) -> Hashable:
    return repr(number) if isinstance(number, (float, complex)) else number
