"""Outputs from which other outputs are computed, such as an LSTM's `c`.

The share of their gradient that comes from the other outputs stays inside `df`. Whoever asks for
such a gradient would get too little, so they get an error.
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Hook = Callable[[Tensor | None], Tensor | None]
_ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__


def _refusal(name: str, request: str) -> RuntimeError:
    return RuntimeError(
        f"an output of the compiled function {name} {request}, but another output is computed "
        "from it, and that share of its gradient never leaves the compiled backward. Compute the "
        "later output outside the compiled function."
    )


def reference_to(output: Tensor | None) -> Callable[[], Tensor | None]:
    """An output of `df` is None where its gradient turned out undefined."""
    return weakref.ref(output) if output is not None else lambda: None


def refuse_hooks(ctx: Any, missing: tuple[bool, ...]) -> None:
    for at, reference in ctx.feeding:
        output = reference()
        if ctx.hooks.get(at) or (output is not None and output.retains_grad):
            if missing.count(False) > (not missing[at]):
                raise _refusal(ctx.node.name, "has a hook or retains its gradient")


def refuse_as_grad_inputs(
    name: str, feeding: Tensor | None, later: Sequence[Tensor | None]
) -> None:
    """The engine tells no node what `autograd.grad` asked for, so a hook reads it off the call."""
    reference = reference_to(feeding)

    def check(grad: Tensor | None) -> None:
        if grad is not None and (output := reference()) is not None:
            caller = sys._getframe().f_back
            if caller is not None and caller.f_code is _ENGINE_CALL:
                if id(output) in map(id, caller.f_locals["args"][3]):
                    raise _refusal(name, "is among the inputs of torch.autograd.grad")

    for output in later:
        if output is not None and output.grad_fn is not None:
            _attach(output.grad_fn, output, check)


def register_hooks(ctx: Any, output: Tensor) -> None:
    """Torch would call them with None when only other outputs have gradients. Eager does not."""
    hooks: Any = output._backward_hooks
    ctx.hooks = {**ctx.hooks, output.output_nr: hooks}

    def call_hooks(grad: Tensor | None) -> Tensor | None:
        for hook in list(hooks.values()) if grad is not None else ():
            grad = grad if (changed := hook(grad)) is None else changed
        return grad

    _attach(ctx, output, call_hooks)


def _attach(ctx: Any, output: Any, hook: Hook) -> None:
    own, output._backward_hooks = output._backward_hooks, OrderedDict({0: hook})
    torch._C._FunctionBase._register_hook_dict(ctx, output)  # type: ignore[attr-defined]
    output._backward_hooks = own
