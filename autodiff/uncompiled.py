"""The public functions for a torch that lacks a private name which the compiler needs."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch


def _value_and_grad(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    both = torch.func.grad_and_value(*args, **kwargs)
    return lambda *args, **kwargs: both(*args, **kwargs)[::-1]


def _jit(function: Any = None) -> Any:
    return _jit if function is None else function


def problem_of(error: Exception) -> str:
    return f"autodiff cannot compile under torch {torch.__version__}: {error}"


def stand_in(name: str, error: Exception) -> Callable[..., Any]:
    """What does the same in eager PyTorch, after one warning. The graph API has no such thing."""
    problem = problem_of(error)
    own: dict[str, Callable[..., Any]] = {"jit": _jit, "value_and_grad": _value_and_grad}
    if (eager := own.get(name) or getattr(torch.func, name, None)) is None:
        raise ImportError(problem) from error

    def call(*args: Any, strict: bool = False, **kwargs: Any) -> Any:
        if strict:
            raise ImportError(problem) from error
        _warn_once(f"{problem}; functions run eagerly")
        kwargs.pop("memory_budget", None)
        return eager(*args, **kwargs)

    return call


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)
