"""Gradients with respect to an item of a list that capture holds as a row of a stack.

The row is a copy, made after the item's other uses, so their share of the gradient passes it by.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autodiff.capture.control.copies import Aliased
from autodiff.capture.tensors.memory import Storage
from autodiff.ir.graph import Value

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer

_ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__


class Origin(NamedTuple):
    values: frozenset[Value]  # What eager might have computed from the very items.
    feeds: bool  # Whether the loop that made the items also used them.


class Lineage:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._origins: dict[Storage, Origin] = {}

    def looped(self, tensors: Iterable[Any], outputs: Iterable[Value], feeds: bool) -> None:
        """The tensors hold what a loop with these outputs listed."""
        self._record(tensors, Origin(frozenset(outputs), feeds))

    def copied(self, stacks: Iterable[Any], sources: Sequence[torch.Tensor]) -> None:
        origins = [origin for source in sources if (origin := self._origin(source))]
        values = frozenset(map(self._tracer.value_of, sources))
        values = values.union(*(origin.values for origin in origins))
        self._record(stacks, Origin(values, any(origin.feeds for origin in origins)))

    def _record(self, tensors: Iterable[Any], origin: Origin) -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor):
                self._origins[self._tracer.storage_of(tensor)] = origin

    def _origin(self, tensor: Any) -> Origin | None:
        is_tensor = isinstance(tensor, torch.Tensor)
        return self._origins.get(self._tracer.storage_of(tensor)) if is_tensor else None

    def check_gradient(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Raise `Aliased` if the outputs may depend on one of the inputs by another name."""
        for target in inputs:
            if (origin := self._origin(target)) is None:
                continue
            waiting = [self._tracer.value_of(x) for x in outputs if isinstance(x, torch.Tensor)]
            seen = {self._tracer.value_of(target)}
            while waiting:
                if (value := waiting.pop()) in seen or not _may_carry_gradient(value):
                    continue
                if value in origin.values:
                    raise Aliased("`torch.autograd.grad` is taken for an item of a long list")
                seen.add(value)
                if (node := value.node) is not None:
                    waiting += node.inputs
                    waiting += (free for block in node.blocks for free in block.free_values())

    def check_hook(self, tensor: Any) -> None:
        if self._origin(tensor) is not None:
            raise Aliased("a hook is put on an item of a long list")

    def feeds(self, stack: torch.Tensor) -> bool:
        """Whether anything else was computed from the items, so far."""
        if (origin := self._origin(stack)) is None:
            return False
        value = self._tracer.value_of(stack)
        return value.type.requires_grad and bool(origin.feeds or value.uses)


def _may_carry_gradient(value: Value) -> bool:
    return bool(getattr(value.type, "requires_grad", False))


# After the run.


def rows_of(stack: torch.Tensor, dim: int, feeds: bool) -> Sequence[torch.Tensor]:
    """The items. If others were computed from them, asking for their gradients is an error."""
    is_taped = stack.requires_grad and not torch._C._are_functorch_transforms_active()
    if not (feeds and is_taped and stack.size(dim)):
        return [row.clone() for row in stack.unbind(dim)]
    *rows, sentinel = _Rows.apply(stack, dim)
    sentinel.register_hook(_refuse_as_grad_inputs)
    sentinel.grad_fn.rows = [weakref.ref(row) for row in rows]
    return rows


class _Rows(torch.autograd.Function):
    """One node for all the items, so that a hook on its extra output runs whichever is reached."""

    @staticmethod
    def forward(ctx: Any, stack: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
        ctx.dim = dim
        ctx.set_materialize_grads(False)
        return *(row.clone() for row in stack.unbind(dim)), stack.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        for reference in ctx.rows:
            if (row := reference()) is not None and (row.retains_grad or row._backward_hooks):
                raise _refusal("has a hook or retains its gradient")
        given = next((gradient for gradient in gradients if gradient is not None), None)
        if given is None:
            return None, None
        zero = torch.zeros_like(given)
        return torch.stack([zero if g is None else g for g in gradients[:-1]], ctx.dim), None


def _refuse_as_grad_inputs(_: Any) -> None:
    """The engine tells no node what `autograd.grad` asked for, so this reads it off the call."""
    caller = sys._getframe().f_back
    if caller is not None and caller.f_code is _ENGINE_CALL:
        nodes = (getattr(item, "grad_fn", None) for item in caller.f_locals["args"][3])
        if any(isinstance(node, _Rows._backward_cls) for node in nodes):
            raise _refusal("is among the inputs of torch.autograd.grad")


def _refusal(request: str) -> RuntimeError:
    return RuntimeError(
        f"an item of a list that a compiled loop filled {request}, but other results are computed "
        "from it, and that share of its gradient never leaves the compiled backward. To get it, "
        "add a tensor of zeros to the item in each step, and ask for that tensor's gradient."
    )
