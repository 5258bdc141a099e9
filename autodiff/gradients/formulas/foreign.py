"""Gradients of the nodes that call Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import frozen

from autodiff.gradients.formulas.table import Gradients, gradient_of
from autodiff.ir import ops
from autodiff.ir.builder import builder
from autodiff.ir.graph import Value
from autodiff.ir.types import TensorType, is_differentiable


@frozen(repr=False)
class Pullback:
    """Reruns `function` under torch's autograd. It takes its inputs, then some outputs' gradients.

    Called on tensors that require a gradient it records its own work, so it can be pulled back too.
    """

    function: Callable[..., Sequence[Any]]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        operands, gradients = list(arguments[: -len(self.outputs)]), arguments[-len(self.outputs) :]
        recording = torch.is_grad_enabled()
        with torch.enable_grad():
            for at in self.inputs:
                x = operands[at]
                taped = recording and x.requires_grad
                operands[at] = x.view_as(x) if taped else x.detach().requires_grad_()
            results = self.function(*operands)
            pairs = [(results[at], g) for at, g in zip(self.outputs, gradients, strict=True)]
            live = [pair for pair in pairs if pair[0].requires_grad]
            targets = [operands[at] for at in self.inputs]
            if not live:
                return [torch.zeros_like(target) for target in targets]
            outputs, cotangents = zip(*live, strict=True)
            found = torch.autograd.grad(
                outputs, targets, cotangents, create_graph=recording, allow_unused=True
            )
        return [
            torch.zeros_like(target) if gradient is None else gradient.to_dense().clone()
            for target, gradient in zip(targets, found, strict=True)
        ]

    def __repr__(self) -> str:
        return f"vjp({self.function!r})"


def _wants_gradient(item: Any) -> bool:
    return isinstance(item, Value) and isinstance(item.type, TensorType) and item.type.requires_grad


@gradient_of(ops.foreign)
def foreign_gradient(
    grad: Sequence[Value | None],
    result: Sequence[Value],
    *inputs: Any,
    name: str,
    function: Callable[..., Sequence[Any]],
    flat_in: Sequence[int] = (),
    **_: Any,
) -> Gradients:
    given = [at for at, g in enumerate(grad) if g is not None and is_differentiable(g.dtype)]
    wanted = [at for at, item in enumerate(inputs) if _wants_gradient(item) and at not in flat_in]
    if not given or not wanted:
        return {}
    node = builder().insert(
        ops.foreign,
        [*inputs, *(grad[at] for at in given)],
        [inputs[at].type for at in wanted],
        name=name,
        function=Pullback(function, tuple(given), tuple(wanted)),
    )
    if flat_in:
        node.attributes["flat_in"] = flat_in
    found = dict(zip(wanted, node.outputs, strict=True))
    return {"inputs": [found.get(at) for at in range(len(inputs))]}


@gradient_of(ops.python_call)
def python_call_gradient(
    grad: Sequence[Value | None], result: Sequence[Value], *inputs: Any, name: str, **_: Any
) -> Gradients:
    message = f"{name} has side effects, so autodiff cannot rerun it for a higher derivative"
    ops.assert_(ops.eq(result[-1], False), message=message)
    return {}
