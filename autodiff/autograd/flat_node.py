"""The usual autograd node as generated, flat code: on small tensors each Python call shows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from autodiff.autograd.dependent_outputs import reference_to, refuse_hooks, register_hooks
from autodiff.ir import torch_private

if TYPE_CHECKING:
    from autodiff.autograd.node import AutogradNode, Run


def can_be_flat(node: AutogradNode) -> bool:
    """Whether the node takes every input that needs a gradient, and makes every output."""
    split, part = node.split, node.part
    needing = [at for at, value in enumerate(split.f.inputs) if value.type.requires_grad]
    makes_all = part.outputs == list(range(split.real_outputs))
    return not (node.flags or node.aliased) and makes_all and needing == part.inputs


def flat_apply(node: AutogradNode, f: Run, general: Callable[..., Any]) -> Run:
    """Takes `f`'s inputs and returns the outputs that have vjps. Any backward pass but the usual
    one, in which just the real outputs have gradients, goes to `general`."""
    split, part = node.split, node.part
    inputs = [f"x{at}" for at in range(len(split.f.inputs))]
    outputs = [f"y{at}" for at in range(len(split.f.outputs))]
    values = (*inputs, *outputs)
    tensors = node.pick_tensors(values)
    numbers = node.pick_numbers(values) if node.pick_numbers else ()
    real, others = ([f"g{at}" for at in ats] for ats in (part.outputs, part.temporaries))
    unusual = [
        *(f"type({grad}) is not Tensor or not has_storage({grad})" for grad in real),
        *(f"{grad} is not None" for grad in others),
        "grad_enabled() or autocast_enabled() or anomaly_enabled()",
    ]
    saved = (*tensors, *numbers)
    captured = [saved[at] for at in node.captured_order]
    versions = (f"None if {x} is None or {x}.is_inference() else version_of({x})" for x in tensors)
    feeding = (f"({at}, ref({values[slot]}))" for at, slot in node.feeding)
    spread = [part.inputs.index(at) + 1 if at in part.inputs else 0 for at in range(len(inputs))]
    source = f"""
def forward(ctx, {_listed(inputs)}):
    {_listed(outputs)} = f({_listed(inputs)})
    ctx.materialize_grads = False
    ctx.to_save = ({_listed(tensors)})
    {"" if torch_private.UNPACKS_ONE_SAVED else f"ctx.versions = ({_listed(versions)})"}
    {f"ctx.numbers = {_listed(numbers)}" if numbers else ""}
    {f"ctx.feeding = {_listed(feeding)}" if node.feeding else ""}
    return {_listed(outputs[at] for at in part.vjps)}

def by_general_route(ctx, *grads):
    gradients = general(ctx, *grads)
    return {_listed(f"gradients[{at}]" for at in spread)}

def backward(ctx, {_listed(real + others)}):
    if df is None or {" or ".join(unusual)}:
        return first_or_unusual(ctx, {_listed(real + others)})
    {"refuse_hooks(ctx, usual)" if node.feeding else ""}
    try:
        ({_listed(tensors)}) = ctx.saved_tensors
    except RuntimeError:
        return by_general_route(ctx, {_listed(real + others)})
    {f"{_listed(numbers)} = ctx.numbers" if numbers else ""}
    return arrange(df({_listed(real + captured)}))

def first_or_unusual(ctx, *grads):
    global df, arrange
    gradients = by_general_route(ctx, *grads)
    if df is None and (compiled := node.backwards.get(usual)) and compiled.is_settled:
        arrange = arranger(compiled.inputs, {len(inputs)})
        df = compiled.run
    return gradients
"""
    scope: dict[str, Any] = {
        "f": f,
        "df": None,
        "node": node,
        "general": general,
        "arranger": _arranger,
        "usual": (False,) * len(real) + (True,) * len(others),
        "version_of": torch_private.version_of,
        "ref": reference_to,
        "refuse_hooks": refuse_hooks,
        "Tensor": torch.Tensor,
        "has_storage": torch_private.has_storage,
        "grad_enabled": torch.is_grad_enabled,
        "autocast_enabled": torch_private.is_any_autocast_enabled,
        "anomaly_enabled": torch.is_anomaly_enabled,
    }
    exec(compile(source, f"<autograd node of {node.name}>", "exec"), scope)
    function = function_class(scope["forward"])
    torch_private.backward_class(function).node = node
    return unwrapped_apply(function, scope["backward"])


def function_class(forward: Run) -> Any:
    """Torch names the outputs' `grad_fn` after it."""
    return type("CompiledFunction", (torch.autograd.Function,), {"forward": staticmethod(forward)})


def unwrapped_apply(function: Any, backward: Callable[..., Any]) -> Run:
    """`function.apply`, without the Python wrappers that torch puts round both directions."""
    torch_private.replace_node_methods(function, backward, register_hooks)
    context = torch_private.backward_class(function)
    context.numbers, context.hooks = (), {}
    return torch_private.native_apply(function)


def _arranger(returned: list[int], count: int) -> Callable[[Any], tuple[Any, ...]]:
    """From the gradients of the inputs `returned` to one for each input."""
    if returned == list(range(count)):
        return tuple
    places = [returned.index(at) if at in returned else -1 for at in range(count)]
    return lambda gradients: tuple([gradients[at] if at >= 0 else None for at in places])


def _listed(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)
