"""A gradient is None exactly where eager's is, also when only the run can tell."""

import pytest
import torch

import autodiff
from tests.gradients.support import assert_same, kinds
from tests.oracle import assert_like_eager, leaf


def positive(*sizes):
    return (torch.rand(sizes, dtype=torch.float64) + 0.5).requires_grad_()


def gradients_and_hessian_rows(function, args):
    inputs = [x for x in args if x.requires_grad]

    def grad(y):
        if y is None or not y.requires_grad:
            return [None] * len(inputs)
        return torch.autograd.grad(y.sum(), inputs, create_graph=True, allow_unused=True)

    first = grad(function(*args))
    return [*first, *(second for gradient in first for second in grad(gradient))]


def assert_nones_agree(function, *calls):
    compiled = autodiff.jit(function, strict=True)
    for args in calls:
        assert_same(*(gradients_and_hessian_rows(f, args) for f in (compiled, function)))


@torch.library.custom_op("undefined_tests::scale", mutates_args=())
def scale(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return x * gain


def scale_backward(ctx, grad):
    """A negative gain is not trained."""
    x, gain = ctx.saved_tensors
    return grad * gain, grad * x if gain.sum() > 0 else None


scale.register_autograd(
    scale_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def test_a_custom_op_decides_in_each_backward():
    negative = (-positive(2)).detach().requires_grad_()
    assert_nones_agree(
        lambda x, gain: scale(x.sin(), gain * 2),
        (positive(2), positive(2)),
        (positive(2), negative),
    )


def test_a_none_from_a_foreign_op_is_not_multiplied_as_zeros():
    x, gain = positive(2), torch.zeros(2, dtype=torch.float64, requires_grad=True)
    assert_nones_agree(lambda x, gain: scale(x, gain.sqrt()) + gain, (x, gain))


def test_a_foreign_op_in_a_loop():
    def function(h, gains):
        for gain in gains:
            h = scale(h, gain).sin()
        return h

    signs = torch.ones(40, 1), -torch.ones(40, 1), torch.arange(40.0).unsqueeze(1) % 2 - 0.5
    calls = [(positive(2), (positive(40, 2) * s).detach().requires_grad_()) for s in signs]
    assert_nones_agree(function, *calls)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: torch.linalg.vector_norm(torch.fft.fft(x), 0) + y,
        lambda x, y: torch._foreach_sin([x, y])[0],
        lambda x, y: torch.fft.fft(x).real * y,
    ],
    ids=["no gradient", "unused result", "linear"],
)
def test_torchs_own_foreign_ops(function):
    assert_nones_agree(function, (positive(3), positive(3)))


def test_a_foreign_op_that_always_gives_gradients_needs_no_flags():
    compiled = autodiff.jit(lambda x: torch.linalg.pinv(x.sin()), strict=True)
    assert "prim::DefinedIf" not in kinds(compiled.gradient_for(positive(2, 2)).df)


def test_second_derivatives_skip_an_untaken_arm():
    def function(x, w, v):
        return (x * w).sin() ** 2 if x.sum() > 0 else (x * v).exp()

    assert_nones_agree(function, (positive(2), positive(2), positive(2)))


def test_second_derivatives_skip_the_steps_that_do_not_run():
    def function(a, b, w, trips):
        for _ in range(int(trips)):
            a, b = (a * b).sin(), (b * w).sin()
        return a * a

    inputs = positive(2), positive(2), positive(2)
    assert_nones_agree(function, *((*inputs, torch.tensor(trips)) for trips in (2, 1, 0)))


def gated(xs, h):
    for x in xs:
        root = (x * h).abs().sqrt()
        if x.sum() > 0:
            h = (h + root).tanh()
    return h


def test_rows_that_only_some_steps_use():
    signs = torch.arange(40.0).unsqueeze(1) % 3, torch.zeros(40, 1)
    calls = [((positive(40, 2) * s).detach().requires_grad_(), positive(2)) for s in signs]
    assert_nones_agree(gated, *calls)


def test_no_step_handles_the_whole_gradient_of_a_sequence_that_only_some_steps_use():
    df = autodiff.jit(gated, strict=True).gradient_for(positive(40, 2), positive(2)).df
    (loop,) = [node for node in df.walk() if node.kind == "prim::Loop"]
    carried = loop.blocks[0].parameters
    assert max(value.type.numel for value in carried) == 2


def test_second_derivative_when_a_branch_leaves_a_gradient_undefined():
    def either_weight(x, first, second):
        return (x * first).tanh() if x.sum() > 0 else (x * second).tanh()

    assert_like_eager(either_weight, (leaf(2, 3), leaf(3), leaf(2, 3)), order=2)


@pytest.mark.parametrize("row", [lambda rows, t: rows[0], lambda rows, t: rows[t]])
def test_rows_that_a_loop_of_no_steps_would_store(row):
    def store(x, rows, steps):
        x = x * x
        for t in range(int(steps)):
            x[t] = row(rows, t)
        return x

    calls = [(positive(6, 2), positive(6, 2), torch.tensor(steps)) for steps in (3, 0)]
    assert_nones_agree(store, *calls)
