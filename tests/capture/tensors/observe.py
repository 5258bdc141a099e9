"""Everything that a caller can see of one call, for comparing compiled code with eager."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import autodiff


def tensors_in(tree):
    return [item for item in tree_leaves(tree) if isinstance(item, torch.Tensor)]


def gradients(outputs, inputs, create_graph):
    outputs = [x for x in outputs if x is not None and x.requires_grad]
    if not outputs or not inputs:
        return [None] * len(inputs)
    weights = [
        torch.arange(at, at + x.numel()).cos().reshape(x.shape).to(x.dtype)
        for at, x in enumerate(outputs)
    ]
    return torch.autograd.grad(
        outputs, inputs, weights, allow_unused=True, create_graph=create_graph, retain_graph=True
    )


def observe(function, make_args, order):
    torch.manual_seed(1)
    args = make_args()
    given = tensors_in(args)
    roots = [x for x in given if x.requires_grad and x.is_leaf]
    result = function(*args)
    tensors = [*given, *tensors_in(result)]
    values = [x.detach().clone() for x in tensors]
    facts = {
        "others": [x for x in tree_leaves(result) if not isinstance(x, torch.Tensor)],
        "strides": [
            [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in tensors
        ],
        "requires_grad": [x.requires_grad for x in tensors],
        "identity": [[a is b for a in tensors] for b in tensors],
        "aliasing": [[torch._C._is_alias_of(a, b) for a in tensors] for b in tensors],
    }
    outputs = [x for x in tensors if not any(x is root for root in roots)]
    for level in range(order):
        outputs = gradients(outputs, roots, create_graph=level + 1 < order)
        if level == 0:
            facts["defined"] = [x is not None for x in outputs]
        pairs = zip(outputs, roots, strict=True)
        values += [torch.zeros_like(root) if x is None else x.detach() for x, root in pairs]
    return facts, values


def assert_agrees(function, *makers, order=2, **tolerances):
    """Compile `function` once, and call it on the arguments that each maker builds."""
    compiled = autodiff.jit(function, strict=True)
    for make_args in makers:
        expected_facts, expected_values = observe(function, make_args, order)
        facts, values = observe(compiled, make_args, order)
        torch.testing.assert_close(values, expected_values, equal_nan=True, **tolerances)
        assert facts == expected_facts
    return compiled


def cases(*functions):
    """Parametrize a test's `function` argument."""
    return pytest.mark.parametrize("function", functions, ids=lambda f: f.__name__)
