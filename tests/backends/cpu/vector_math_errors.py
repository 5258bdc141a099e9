"""Compiling the vector math on its own, and measuring its error.

`python -m tests.backends.cpu.vector_math_errors [name ...]` prints the table of docs/accuracy.md.
"""

import ctypes
import functools
import re
import sys
import warnings

import attrs
import mpmath
import numpy as np
import torch

from autodiff.backends.cpu import target as targets
from autodiff.backends.cpu.assembly import I64, PTR, VOID, Kind, Module
from autodiff.backends.cpu.linker import Loaded
from autodiff.backends.cpu.target import AVX2, SSE4, Target
from autodiff.backends.cpu.vector_math import FUNCTIONS

DTYPES = {"float": np.float32, "double": np.float64}
BINARY = ("atan2", "pow", "fmod")

_NAMES_BY_BOUND = {
    0: "fmod",
    1: "exp exp2",
    1.5: "log log1p acos cosh pow",
    2: "sin cos atan atan2 sinh",
    2.5: "expm1 asin asinh acosh atanh",
    3: "sigmoid log2 log10 tanh erf",
    4: "tan",
    6: "erfc",
    9: "lgamma digamma",
}
BOUNDS = {name: ulps for ulps, names in _NAMES_BY_BOUND.items() for name in names.split()}


HOST = targets.current()
AVX512 = Target(targets.X86_64, "x86-64-v4", AVX2.features | {"avx512f", "avx512vl"})
RUNNABLE = {"host": HOST} | {
    name: attrs.evolve(older, triple=HOST.triple)
    for name, older in {"avx2": AVX2, "sse4": SSE4}.items()
    if older.features < HOST.features
}


def kind_for(element, target, lanes=None):
    return Kind(element, lanes or target.vector_bits // Kind(element).bits)


def arity(name):
    return 2 if name in BINARY else 1


@functools.cache
def compiled(name, element, target, lanes=None):
    """The function, on numpy arrays."""
    kind, module = kind_for(element, target, lanes), Module(target.features)
    with module.function("kernel", VOID, [I64, *[PTR] * (1 + arity(name))]) as code:
        count, *arrays = code.parameters
        with code.loop(0, count, kind.lanes) as index:
            out, *cells = (
                code.assign(PTR, f"getelementptr {element}, {a}, {index}") for a in arrays
            )
            values = [code.assign(kind, f"load {kind}, {cell}, align 4") for cell in cells]
            code.do(f"store {FUNCTIONS[name](*values)}, {out}, align 4")
        code.ret()
    loaded = Loaded(module, "kernel", target)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))

    def run(*arguments):
        size = len(arguments[0])
        padded = [np.pad(argument, (0, -size % kind.lanes)) for argument in arguments]
        result = np.empty_like(padded[0])
        kernel = signature(loaded.address)
        kernel(size, *(array.ctypes.data for array in (result, *padded)))
        return result[:size]

    return run


def usual_instructions(function, inputs, element, target):
    """The assembly of `function` at the target's full width, up to its first return."""
    kind, module = kind_for(element, target), Module(target.features)
    with module.function("kernel", kind, [kind] * inputs) as code:
        code.ret(function(*code.parameters))
    text = targets.assembly(str(module), target).split("\nkernel:")[1]
    return re.findall(r"^\t([a-z].*)$", text.split("\tret")[0], re.MULTILINE)


def arithmetic_count(name, element, target):
    """Vector instructions on the usual path, other than loads of constants and moves."""
    lines = usual_instructions(FUNCTIONS[name], arity(name), element, target)
    return sum(bool(re.match(r"(?!vmov|vp?broadcast|vzero)[vk]", line)) for line in lines)


def arguments(name, element, count):
    """Seeded arguments: any bit pattern, the usual range, and where this function is delicate."""
    random, dtype = np.random.default_rng(0), DTYPES[element]
    info = np.finfo(dtype)
    top, bottom = np.log(float(info.max)), np.log(float(info.smallest_subnormal))

    def anything():
        return np.frombuffer(random.bytes(count * info.bits // 8), dtype)

    def uniform(low, high):
        return random.uniform(low, high, count)

    def spread(low, high):
        return 2 ** uniform(low, high) * random.choice([-1, 1], count)

    if name == "pow":
        bases = [1 + spread(-info.nmant, -1), uniform(0.5, 2), abs(anything())]
        groups = [(base, uniform(bottom, top) / np.log(base)) for base in bases]
        groups += [(spread(-8, 8), uniform(-20, 20).round()), (uniform(0, 10), uniform(-4, 4))]
    elif name in BINARY:
        divisor = spread(-4, 4)
        groups = [(spread(-4, 60), spread(-4, 20)), (uniform(-4, 4), uniform(-4, 4))]
        groups.append((divisor * spread(0, info.nmant + 2).round(), divisor))
    else:
        usual = [uniform(-1, 1), uniform(0, 4), uniform(-30, 30), spread(-30, 45)]
        near_one = (1 + spread(-info.nmant, 0)) * random.choice([-1, 1, 2], count)
        limits = uniform(bottom, top) * 1.5
        right_angles = spread(0, info.nmant - 3).round() * (np.pi / 2)
        groups = [(x,) for x in (*usual, near_one, limits, right_angles)]
    groups.append([anything() for _ in range(arity(name))])
    return [np.concatenate(column).astype(dtype) for column in zip(*groups, strict=True)]


def eager(name, *inputs):
    return getattr(torch, name)(*map(torch.from_numpy, inputs)).numpy()


_IN_MPMATH = {
    "lgamma": lambda x: mpmath.loggamma(x).real,
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "pow": mpmath.power,
}


def _with_mpmath(name, *inputs):
    """The nearest doubles and what they leave. Where eager gives 0 or no number, that stands."""
    nearest = eager(name, *inputs)
    is_flushed = name in ("log1p", "tan", "erf") and inputs[0] != 0  # Eager's 0 is wrong there.
    rest, function = np.zeros_like(nearest), _IN_MPMATH.get(name) or getattr(mpmath, name)
    limit = 30 if name.startswith("erf") else np.inf  # Beyond, they are constant and slow.
    is_usual = np.all([(abs(x) < limit) & (x != 0) for x in inputs], axis=0)
    with mpmath.workprec(160):  # A power of 2^50 loses 50 bits.
        for at in np.flatnonzero(np.isfinite(nearest) & ((nearest != 0) | is_flushed) & is_usual):
            exact = function(*(mpmath.mpf(x[at]) for x in inputs))
            nearest[at] = float(exact)
            rest[at] = float(exact - nearest[at])
    return nearest, rest


_NOT_IN_NUMPY = ("erf", "erfc", "lgamma", "digamma")
# On Windows and Apple silicon a long double is a double. An fmod is exact in any type.
_HAS_LONG_DOUBLE = np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant
NEED_MPMATH = _NOT_IN_NUMPY if _HAS_LONG_DOUBLE else FUNCTIONS.keys() - {"fmod"}
_NUMPY_NAMES = {"pow": "power"} | {name: "arc" + name[1:] for name in FUNCTIONS if name[0] == "a"}


def reference(name, *inputs):
    """The true values, as the sum of two arrays."""
    if inputs[0].dtype == np.float64 and name in NEED_MPMATH:
        return _with_mpmath(name, *inputs)
    return _in_a_wider_type(name, *inputs), 0.0


def _in_a_wider_type(name, *inputs):
    single = inputs[0].dtype == np.float32
    wide = [array.astype(np.float64 if single else np.longdouble) for array in inputs]
    if name == "sigmoid":  # Eager's is 0 once the exp overflows.
        exp = np.exp(-wide[0])
        return np.where(exp > np.finfo(inputs[0].dtype).max, 0, 1 / (1 + exp))
    if name == "digamma":  # Eager's loses accuracy to pi * x near the poles.
        (x,), fraction = wide, wide[0] - wide[0].round()
        reflected = eager(name, 1 - x) - np.pi / np.tan(np.pi * fraction)
        return np.where((x < 0) & (fraction != 0), reflected, eager(name, x))
    if name in _NOT_IN_NUMPY:
        return eager(name, *wide)
    return getattr(np, _NUMPY_NAMES.get(name, name))(*wide)


def errors(name, got, exact, rest, x):
    """In ulps of the exact value; inf where only one of the two is NaN."""
    info, scale = np.finfo(got.dtype), abs(exact)
    if name == "digamma":  # Its negative zeros are differences of two larger terms.
        scale = np.where(x < 0, np.maximum(scale, np.maximum(1, np.log1p(abs(x)))), scale)
    _, exponent = np.frexp(np.clip(scale, info.tiny, info.max))

    def in_ulps(value):
        shift = info.nmant + 1 - exponent
        beyond = np.ldexp(1.0, info.maxexp + shift)  # Infinity counts as the next number.
        return np.clip(np.ldexp(np.asarray(value, exact.dtype), shift), -beyond, beyond)

    ulps = abs(in_ulps(got) - in_ulps(exact) - in_ulps(rest))
    return np.where(np.isnan(got) & np.isnan(exact), 0, np.where(np.isnan(ulps), np.inf, ulps))


def worst_error(name, element, inputs):
    """The largest error on any target that can run here, and its arguments."""
    exact = reference(name, *inputs)
    results = [compiled(name, element, target)(*inputs) for target in RUNNABLE.values()]
    ulps = np.max([errors(name, got, *exact, inputs[0]) for got in results], axis=0)
    return float(ulps.max()), [array[ulps.argmax()] for array in inputs]


def _sweep(name, element):
    slow = element == "double" and name in NEED_MPMATH
    yield arguments(name, element, 2_000 if slow else 200_000)
    if element == "float" and name not in BINARY:
        for start in range(0, 2**32, 2**23):  # A binade at a time.
            step = 13 if -8 <= (start >> 23 & 255) - 127 < 7 else 509
            yield [np.arange(start, start + 2**23, step, dtype=np.uint32).view(np.float32)]


def main(names):
    warnings.simplefilter("ignore", RuntimeWarning)
    for name in names:
        cells = [f"`{name}`", f"{BOUNDS[name]:g}"]
        for element in DTYPES:
            worst = max(worst_error(name, element, part)[0] for part in _sweep(name, element))
            counts = (arithmetic_count(name, element, target) for target in (AVX512, AVX2))
            cells += [f"{worst:.2f}", " / ".join(map(str, counts))]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or FUNCTIONS)
