"""Runs a program in eager, in the interpreter, on native kernels and as text, to second order."""

import os
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import torch

import autodiff
from autodiff.capture.faults import CompilerBug
from tests.fuzz import effects
from tests.fuzz.by_text import UNSEEN, Refused, through_text
from tests.fuzz.plans import choose_at_random

# Whether each route uses kernels. The last two go by way of a traced graph's text.
BACK_ENDS = {"interpreter": "0", "kernels": "1", "text": "0", "graph": "1"}
DEFAULT = ("interpreter", "kernels", "text")


class Finding(NamedTuple):
    back_end: str
    kind: str  # A shrunk program must still fail in this way.
    detail: str


class Strides(NamedTuple):
    """Those of the dimensions with several elements."""

    own: tuple[int, ...]
    without_gaps: tuple[int, ...]

    @staticmethod
    def of(x):
        x = x.detach().squeeze()
        return Strides(x.stride(), (x if 0 in x.stride() else torch.empty_like(x)).stride())


def observe(function, arguments, order=2):
    """Everything that a caller can see, by name."""
    outputs = function(*arguments)
    seen = {f"output {at}": x for at, x in enumerate(outputs)}
    seen |= {f"input {at}": x for at, x in enumerate(arguments)}
    seen |= effects.observed()
    seen |= {f"requires_grad {at}": x.requires_grad for at, x in enumerate(outputs)}
    for at, x in enumerate(outputs):
        seen[f"strides {at}"] = Strides.of(x) if x.numel() else None
        seen[f"aliases {at}"] = [_kinship(x, other) for other in (*arguments, *outputs)]
    leaves = [x for x in arguments if x.requires_grad and x.is_leaf]
    yield from seen.items()
    gradients = _gradients(outputs, leaves, create_graph=order > 1)
    yield from ((f"gradient {at}", x) for at, x in enumerate(gradients))
    # Whether a second derivative of zero is None follows from how each formula is written.
    for at, x in enumerate(_gradients(gradients, leaves) if order > 1 else ()):
        yield f"second_gradient {at}", torch.zeros_like(leaves[at]) if x is None else x


def _kinship(x, other):
    if x is other:
        return "same"
    memory = x.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
    return "shared" if memory and x.numel() and other.numel() else "apart"


def _gradients(values, leaves, create_graph=False):
    roots = [x for x in values if x is not None and x.requires_grad]
    if not roots:
        return [None] * len(leaves)
    weights = [(torch.arange(x.numel(), dtype=x.dtype) + 1).cos().view(x.shape) for x in roots]
    loss = sum((x * weight).sum() for x, weight in zip(roots, weights, strict=True))
    return torch.autograd.grad(loss, leaves, create_graph=create_graph, allow_unused=True)


def _until_error(observations):
    seen = {}
    try:
        for name, item in observations:
            seen[name] = item
    except RuntimeError:  # Eager refuses a backward pass after some writes in place.
        pass
    return seen


def _close(actual, expected, tolerance):
    if isinstance(expected, float) and type(actual) is type(expected):
        actual, expected = (torch.tensor(x, dtype=torch.float64) for x in (actual, expected))
    if not isinstance(expected, torch.Tensor) or not isinstance(actual, torch.Tensor):
        return type(actual) is type(expected) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    scale = 1 + expected.detach().nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def expectations(program, sizes, tolerance, order=2, ulps=(4,)):
    """What eager gives, up to the first result that rounding or underflow alone could change."""
    function, ulp = program.function(with_source=False), torch.finfo(program.dtype).eps
    plain = _until_error(observe(function, program.arguments(sizes), order))
    torch.set_flush_denormal(True)  # Eager's slopes at subnormal numbers are erratic.
    try:
        nudged = [
            _until_error(observe(function, program.arguments(sizes, n * ulp), order)) for n in ulps
        ]
    finally:
        torch.set_flush_denormal(False)
    stable = {}
    for name, item in plain.items():
        if not all(_close(each.get(name), item, tolerance / 10) for each in nudged):
            break
        stable[name] = item
    return stable


def check(program, back_ends=DEFAULT, strict=False, order=2):
    """The first difference from eager, or None. With `strict`, so is running eagerly."""
    if _check(program, back_ends, strict, order, ulps=[4]) is None:
        return None
    # One nudge may leave the sign of a rounding error as it was.
    return _check(program, back_ends, strict, order, ulps=range(1, 9))


def _check(program, back_ends, strict, order, ulps):
    tolerance = 1e-9 if program.dtype == torch.float64 else 3e-4
    calls = [(n, expectations(program, n, tolerance, order, ulps)) for n in program.sizes]
    # A view with gaps comes out of an arm or a step without them.
    has_blocks = any(line.endswith(":") for line in program.lines)
    for back_end in back_ends:
        with (
            mock.patch.dict(os.environ, AUTODIFF_KERNELS=BACK_ENDS[back_end]),
            mock.patch("autodiff.autograd.function.choose_plan", choose_at_random),
            warnings.catch_warnings(action="ignore"),
        ):
            compiled = autodiff.jit(
                program.function(), strict=strict, memory_budget=program.memory_budget
            )
            by_text = back_end in ("text", "graph")
            if by_text:
                compiled = through_text(program.function(), compiles=back_end == "graph")
            for sizes, expected in calls[:1] if by_text else calls:
                wanted = {
                    k: x for k, x in expected.items() if not by_text or k.split()[0] not in UNSEEN
                }
                observed = observe(compiled, program.arguments(sizes), order)
                if problem := _compare(observed, wanted, tolerance, has_blocks):
                    return Finding(back_end, problem[0], f"at {sizes}: {problem[1]}")
    return None


def _has_closed_gaps(actual, expected):
    return type(actual) is type(expected) is Strides and actual.own == expected.without_gaps


def _compare(observed, expected, tolerance, may_close_gaps):
    try:
        # Nothing past the last expectation is asked for: eager itself may refuse it.
        seen = (item for name, item in observed if name in expected)
        for (name, wanted), item in zip(expected.items(), seen, strict=False):
            if may_close_gaps and _has_closed_gaps(item, wanted):
                continue
            if not _close(item, wanted, tolerance):
                return name.split()[0], f"{name} is\n{item}\nbut in eager\n{wanted}"
    except Refused:
        pass
    except (Exception, CompilerBug) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} in {place.name}", "".join(traceback.format_exception(error))
    return None
