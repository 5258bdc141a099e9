"""A quick test of torch's private hooks and of native code, once for each new combination.

A new torch can change a hook without renaming it, and that has given silently wrong gradients.
"""

import functools
import platform
import threading
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodiff import __version__
from autodiff.backends import disk_cache
from autodiff.backends.diagnostics import Diagnostics
from autodiff.backends.own_thread import in_own_thread
from autodiff.ir import switches

_THREAD_NAME = "autodiff self-check"


class Diagnosis(NamedTuple):
    """`problem` is empty if all is well. Otherwise either kernels or all compiling must be off."""

    problem: str = ""
    blames_kernels: bool = False

    def __str__(self) -> str:
        remedy = "kernels are off" if self.blames_kernels else "functions run eagerly"
        return f"failed, so {remedy}: {self.problem}" if self.problem else "passed"


class _Failed(Exception):
    """Carries a diagnosis past the cache, which keeps only a pass: a failure may not last."""


def combination() -> dict[str, str]:
    """All that the diagnosis depends on."""
    return {
        "autodiff": __version__,
        "torch": f"{torch.__version__} ({str(torch.version.git_version)[:9]})",
        "llvmlite": metadata.version("llvmlite"),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }


@functools.cache
def diagnosis() -> Diagnosis:
    def check() -> bytes:
        # Another thread's check may have turned the kernels off, and so hidden their fault.
        if (found := examine()).problem or switches.kernels() != kernels:
            raise _Failed(found)
        return b""

    kernels = switches.kernels()
    settings = kernels, switches.processor(), torch.backends.cpu.get_cpu_capability()
    try:
        disk_cache.fetch(f"self-check {combination()} {settings}", check)
    except _Failed as failure:
        return failure.args[0]
    return Diagnosis()


_reported: set[Diagnosis] = set()


def reason_not_to_compile(diagnostics: Diagnostics) -> str:
    """Empty if compiling is safe. The process gets one warning, and `strict` an error each time."""
    if (
        threading.current_thread().name.startswith(_THREAD_NAME)
        or not (found := diagnosis()).problem
    ):
        return ""
    reason = f"autodiff's self-check {found}"
    if diagnostics.is_strict or found not in _reported:
        diagnostics.report(diagnostics.definition, f"{reason}\n`autodiff doctor` has the details.")
        _reported.add(found)
    return "" if found.blames_kernels else reason


def examine() -> Diagnosis:
    if not (problem := in_own_thread(_THREAD_NAME, _difference_from_eager)):
        return Diagnosis()
    switches.turn_off_kernels()
    without_kernels = in_own_thread(_THREAD_NAME, _difference_from_eager)
    return Diagnosis(without_kernels or problem, blames_kernels=not without_kernels)


class _Reversed(torch.autograd.Function):
    """Its gradient is not its forward's, so a capture that misses `apply` shows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x * 1

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return -grad


def _sample(state: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """It has ties, a rare argument for the C library, and one output that feeds another."""
    state = _Reversed.apply(state).clamp(min=0)
    product = state @ weight
    return product, product * product, (state * 2.0**60).sin()


def _observe(function: Callable[..., tuple[Tensor, ...]]) -> dict[str, Tensor]:
    # Enough rows for two threads. The products are exact even in bfloat16, to which
    # `torch.set_float32_matmul_precision` lets some processors round their operands.
    numbers = torch.arange(4096 * 8, dtype=torch.float32, device="cpu")
    state = (numbers % 5 - 2).view(-1, 8).requires_grad_()
    weight = (numbers[:64] % 3 / 8).view(8, 8)
    product, square, wave = function(state, weight)
    (gradient,) = torch.autograd.grad((product + square + wave * 2.0**-60).sum(), state)
    return {"result": (square + wave).detach(), "gradient": gradient}


def _difference_from_eager() -> str:
    from autodiff.api.jit import jit

    try:
        expected, got = _observe(_sample), _observe(jit(_sample, strict=True))
    except Exception as error:
        return f"a small program raised {type(error).__name__}: {error}"
    wrong = (name for name in got if not got[name].allclose(expected[name], rtol=1e-3, atol=1e-3))
    return next((f"a small program's {name} is not eager's" for name in wrong), "")
