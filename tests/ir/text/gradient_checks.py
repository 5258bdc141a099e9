"""Compares a graph's values and gradients, through `differentiate` and `run`, with eager's."""

import torch

from autodiff.api.run import run
from autodiff.gradients.differentiate import differentiate
from autodiff.ir.verify import verify


def flatten(result):
    if isinstance(result, tuple):
        return [leaf for part in result for leaf in flatten(part)]
    return [result]


def is_variable(item):
    return isinstance(item, torch.Tensor) and item.is_floating_point()


def copied(args):
    return [arg.detach().clone() if isinstance(arg, torch.Tensor) else arg for arg in args]


def df_inputs(gradient, inputs, outputs, vjps):
    """`vjps` maps positions among the outputs of `f` to gradients."""
    return [
        *(vjps.get(at) for at in gradient.df_input_vjps),
        *(inputs[at] for at in gradient.df_input_captured_inputs),
        *(outputs[at] for at in gradient.df_input_captured_outputs),
    ]


def pull_back(gradient, inputs, vjps):
    outputs = run(gradient.f, *inputs)
    grads = run(gradient.df, *df_inputs(gradient, inputs, outputs, vjps))
    return dict(zip(gradient.df_output_vjps, grads, strict=True))


def assert_gradients_close(found, expected, inputs):
    for at, wanted in expected.items():
        zeros = torch.zeros_like(inputs[at])
        pair = [zeros if grad is None else grad for grad in (found.get(at), wanted)]
        torch.testing.assert_close(*pair)


def eager_gradients(outputs, vjps, leaves):
    used = [at for at in vjps if outputs[at] is not None and outputs[at].requires_grad]
    if not used:
        return dict.fromkeys(leaves)
    grads = torch.autograd.grad(
        [outputs[at] for at in used],
        list(leaves.values()),
        [vjps[at] for at in used],
        allow_unused=True,
        create_graph=True,
    )
    return dict(zip(leaves, grads, strict=True))


def assert_like_eager(graph, fn, args, second_order=True):
    verify(graph)
    leaves = {at: x.clone().requires_grad_() for at, x in enumerate(args) if is_variable(x)}
    expected = flatten(fn(*(leaves[at] * 1 if at in leaves else x for at, x in enumerate(args))))
    torch.testing.assert_close(list(run(graph, *copied(args))), expected)

    gradient = differentiate(graph)
    verify(gradient.f), verify(gradient.df)
    outputs = run(gradient.f, *args)
    torch.testing.assert_close(list(outputs[: gradient.f_real_outputs]), expected)
    vjps = {at: torch.randn_like(y) for at, y in enumerate(expected) if is_variable(y)}
    first = eager_gradients(expected, vjps, leaves)
    assert_gradients_close(pull_back(gradient, args, vjps), first, args)
    if second_order:
        directions = {at: torch.randn_like(args[at]) for at in leaves}
        found = second_gradients(gradient, args, outputs, vjps, directions)
        assert_gradients_close(found, eager_gradients(first, directions, leaves), args)


def second_gradients(gradient, args, outputs, vjps, directions):
    """Through `df`, and then through `f` again for the values that `df` captured."""
    inputs = df_inputs(gradient, args, outputs, vjps)
    seeds = {at: directions.get(source) for at, source in enumerate(gradient.df_output_vjps)}
    grads = pull_back(differentiate(gradient.df), inputs, seeds)
    captured = [grads.get(at) for at in range(len(gradient.df_input_vjps), len(inputs))]
    count = len(gradient.df_input_captured_inputs)
    through_outputs = dict(zip(gradient.df_input_captured_outputs, captured[count:], strict=True))
    total = pull_back(gradient, args, through_outputs)
    for at, grad in zip(gradient.df_input_captured_inputs, captured, strict=False):
        if grad is not None:
            total[at] = grad if total.get(at) is None else total[at] + grad
    return total
