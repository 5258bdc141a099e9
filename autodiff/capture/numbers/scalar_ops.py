"""Python's arithmetic on run-time numbers, as IR. Where Python would raise, an assert fails."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from autodiff.capture.numbers import overflow
from autodiff.ir import ops
from autodiff.ir.graph import Value
from autodiff.ir.types import type_of


def _dtype(number: Any) -> torch.dtype:
    kind: Any = number.type if isinstance(number, Value) else type_of(number)
    return kind.dtype


def _real(number: Any) -> Any:
    return float(number) if isinstance(number, (int, float)) else ops.to(number, torch.float64)


def _counted(number: Any) -> Any:
    """In arithmetic a bool counts as an int."""
    if _dtype(number) != torch.bool:
        return number
    return int(number) if isinstance(number, bool) else ops.to(number, torch.int64)


def _is_finite(number: Any) -> Value:
    return ops.lt(ops.abs(_real(number)), math.inf)


def _arithmetic(name: str) -> Callable[..., Value]:
    def compute(*operands: Any) -> Value:
        result = getattr(ops, name)(*map(_counted, operands))
        may_grow = name in ("add", "sub", "mul") and torch.bool not in map(_dtype, operands)
        if may_grow and result.dtype == torch.int64:
            overflow.check(getattr(ops, name)(*map(_real, operands)))
        return result

    return compute


def _plain(name: str) -> Callable[..., Value]:
    return lambda *operands: getattr(ops, name)(*operands)


def _division(name: str) -> Callable[..., Value]:
    def divide(dividend: Any, divisor: Any) -> Value:
        if not isinstance(divisor, (int, float)):
            ops.assert_(ops.ne(divisor, 0), message="division by zero")
        elif not divisor:
            raise ZeroDivisionError("division by zero")
        return _arithmetic(name)(dividend, divisor)

    return divide


def _checked(result: Value, *operands: Any) -> Value:
    """Python raises where finite operands give NaN or an infinity."""
    acceptable = _is_finite(result)
    for operand in operands:
        if isinstance(operand, Value):
            acceptable = acceptable | ops.ne(operand, operand)
    ops.assert_(acceptable, message="math domain or range error")
    return result


def _math(name: str) -> Callable[..., Value]:
    return lambda *operands: _checked(getattr(ops, name)(*map(_real, operands)), *operands)


def _power(base: Any, exponent: Any) -> Value:
    base, exponent = _counted(base), _counted(exponent)
    whole = _dtype(base) == _dtype(exponent) == torch.int64
    if not whole or (isinstance(exponent, int) and exponent < 0):
        return _math("pow")(base, exponent)
    fits = ops.abs(ops.pow(_real(base), _real(exponent))) < 2.0**63
    ops.assert_(fits & ops.ge(exponent, 0), message="the power is not a 64-bit integer")
    return ops.pow(base, exponent)


def _shift(scale: Callable[..., Value]) -> Callable[..., Value]:
    def shift(number: Any, bits: Any) -> Value:
        if torch.float64 in (_dtype(number), _dtype(bits)):
            raise TypeError("a float cannot be shifted, or count bits")
        if isinstance(bits, int) and bits < 0:
            raise ValueError("negative shift count")
        return scale(_counted(number), _power(2, bits))

    return shift


def _rounding(name: str) -> Callable[..., Value]:
    def to_integer(number: Value) -> Value:
        if number.dtype != torch.float64:
            return _counted(number)
        ops.assert_(ops.abs(number) < 2.0**63, message="the float is not a 64-bit integer")
        return ops.to(getattr(ops, name)(number), torch.int64)

    return to_integer


def _logarithm(number: Any, base: Any = None) -> Value:
    natural = _math("log")(number)
    return natural if base is None else _division("div")(natural, _math("log")(base))


def _hypotenuse(*sides: Any) -> Value:
    """Scaled, so that no square overflows or vanishes."""
    lengths = [
        abs(side) if isinstance(side, float) else ops.abs(side) for side in map(_real, sides)
    ]
    scale = functools.reduce(ops.maximum, lengths, 5e-324)
    ratios = [length / scale for length in lengths]
    return _checked(scale * ops.sqrt(sum(ratio * ratio for ratio in ratios)))


def check_rounding(number: Value) -> None:
    """For a float that may be an ulp off, and is about to become an int."""
    is_clear = ops.abs(number - ops.round(number)) >= ops.abs(number) * 1e-14
    ops.assert_(is_clear, message="the last digit of a logarithm decides an int")


def _extreme(beats: str) -> Callable[..., Value]:
    return lambda first, second: ops.where(getattr(ops, beats)(second, first), second, first)


_MATH_NAMES = (
    "sqrt exp expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh "
    "atanh erf erfc lgamma pow fmod copysign"
)

SCALAR_OPS: dict[Any, Callable[..., Value]] = {
    **{getattr(math, name): _math(name) for name in _MATH_NAMES.split()},
    **{getattr(operator, name): _arithmetic(name) for name in ("add", "sub", "mul", "neg")},
    **{getattr(operator, name): _plain(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{getattr(math, name): _rounding(name) for name in ("floor", "ceil", "trunc")},
    operator.truediv: _division("div"),
    operator.floordiv: _division("floor_divide"),
    operator.mod: _division("remainder"),
    operator.pow: _power,
    operator.pos: _counted,
    operator.and_: _plain("bitwise_and"),
    operator.or_: _plain("bitwise_or"),
    operator.xor: _plain("bitwise_xor"),
    operator.lshift: _shift(_arithmetic("mul")),
    operator.rshift: _shift(operator.floordiv),
    operator.invert: _arithmetic("bitwise_not"),
    operator.not_: lambda number: ops.eq(number, 0),
    abs: _arithmetic("abs"),
    bool: lambda number: number if number.dtype == torch.bool else ops.ne(number, 0),
    int: _rounding("trunc"),
    round: _rounding("round"),
    float: _real,
    min: _extreme("lt"),
    max: _extreme("gt"),
    math.log: _logarithm,
    math.fabs: lambda number: ops.abs(_real(number)),
    math.hypot: _hypotenuse,
    math.degrees: lambda angle: _real(angle) * (180 / math.pi),
    math.radians: lambda angle: _real(angle) * (math.pi / 180),
    math.isnan: lambda number: ops.ne(number, number),
    math.isinf: lambda number: ops.eq(ops.abs(_real(number)), math.inf),
    math.isfinite: _is_finite,
}

_EXACT, _ALSO = {math.sqrt, math.fmod, math.copysign}, {math.log, math.hypot, operator.pow}
APPROXIMATE = {getattr(math, name) for name in _MATH_NAMES.split()} - _EXACT | _ALSO
"""Those whose last digit may not be Python's."""

ROUNDINGS = {int, round, math.floor, math.ceil, math.trunc}
DISCONTINUOUS = ROUNDINGS | {
    *(getattr(operator, name) for name in "eq ne lt le gt ge not_ floordiv mod".split()),
    *(bool, math.fmod),
}
