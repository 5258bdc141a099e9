"""Layouts, saved tensors and gradients where eager does something unexpected."""

import pytest
import torch
import torch.nn.functional as F

import autodiff
from tests.capture.tensors.observe import assert_agrees, cases
from tests.samples import data, leaf


def channels_inside(x):
    return x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()


def stacks(x):
    return [torch.stack([x, x], dim) for dim in range(5)]


def mixed_joins(x):
    return torch.cat([x, x.contiguous()], 1), torch.stack([x.contiguous(), x]), torch.cat([x, x])


def rotations(x):
    return [x.rot90(turns, (1, 3)) for turns in range(4)]


def line_convolutions(x):
    lines, weight = x[:, :, 0], x[:, :, 1, :2]
    return F.conv1d(lines, weight), F.conv_transpose1d(lines[:, :2], weight)


def solutions(x):
    a = x[0, :, :, :4]
    return (
        torch.linalg.matrix_power(a, -1),
        torch.linalg.solve_ex(a, a[:, 0])[0],
        torch.linalg.solve(a, a[:, 0]),
        torch.linalg.solve(a, a.sin(), left=False),
    )


def least_squares(x):
    return torch.linalg.lstsq(x[0, 0, :, :2], x[0, 1], driver="gels").solution


def lookups(x):
    i, plain = (x[0, :, 0] > 0).long(), x.contiguous()
    by_strided = x[i], x[:, i], x[i, :, i], x[1, ::2, i[0]], x[:, i, i[0]], x[..., [0, 2]]
    return *by_strided, plain[i], plain[:, i.T], plain[i, :, i.contiguous()]


def padded_after_a_new_dimension(x):
    rows = x[0].contiguous().mT
    return [F.pad(y, (1, 2)) for y in (rows.unflatten(-1, (4, 1)), rows.unsqueeze(-1))]


@cases(
    padded_after_a_new_dimension,
    lookups,
    stacks,
    mixed_joins,
    rotations,
    line_convolutions,
    solutions,
    least_squares,
)
def test_strides_follow_eager(function):
    assert_agrees(function, lambda: (channels_inside(data(2, 3, 4, 5)),), order=1)


@pytest.mark.parametrize("level", [3.3, -977.1, 1e30])
def test_rows_of_equal_elements_are_normalised_to_zeros(level):
    x = level * torch.rand(20, 1).expand(20, 7)
    normalised = autodiff.jit(lambda x: F.layer_norm(x, [7]), strict=True)(x.contiguous())
    torch.testing.assert_close(normalised, torch.zeros(20, 7))


def test_unbatched_volume_in_channels_last_is_refused():
    pool = autodiff.jit(lambda x: F.max_pool3d(x, 2), strict=True)
    with pytest.raises(RuntimeError, match="memory format"):
        pool(channels_inside(data(2, 3, 4, 5)))


def scaled(x, y):
    return torch.ldexp(x, y)


def broadcast_product(x, y):
    return y[:1] @ x


def contracted(x, y):
    return torch.einsum("ij,ij->", x[0].t(), y[0])


def projected(x, y):
    return F.linear(x, y[0])


@cases(scaled, broadcast_product, contracted, projected)
def test_an_input_that_eager_does_not_save_may_change(function):
    source, y = leaf(3, 3, 3), leaf(3, 3, 3)

    def gradients(run):
        x = (source.transpose(0, 1) if function is projected else source) * 1
        total = run(x, y).sum()
        x.detach().zero_()
        return torch.autograd.grad(total, [source, y])

    torch.testing.assert_close(gradients(autodiff.jit(function, strict=True)), gradients(function))


def test_backward_repeats_only_where_eager_saves_nothing():
    x = leaf(3)
    total = autodiff.jit(lambda x: (x + 1).mean(), strict=True)(x)
    for _ in range(3):
        total.backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x))
    doubled = autodiff.jit(lambda x: (x * 2).sum(), strict=True)(x)
    doubled.backward()
    with pytest.raises(RuntimeError, match="second time"):
        doubled.backward()


def test_hooks_on_one_tensor_run_in_order():
    def hooked(x):
        h = x.sin()
        early = h * h
        h.register_hook(lambda g: g * 2)
        h.register_hook(lambda g: g + 1)
        h.register_hook(lambda g: g * g)
        return early + h.exp()

    assert_agrees(hooked, lambda: (leaf(3),), order=1)


def test_foreign_gradient_of_an_empty_argument_is_none():
    assert_agrees(
        lambda a, tau: torch.linalg.householder_product(a, tau),
        lambda: (leaf(0, 0), leaf(0)),
        order=1,
    )


def test_take_along_dim_wraps_only_along_a_given_dimension():
    far = torch.tensor([-7, -1, 4])
    assert_agrees(lambda x: x.take_along_dim(far, 0), lambda: (leaf(3),), lambda: (leaf(4),))
    with pytest.raises(RuntimeError, match="out of bounds"):
        autodiff.jit(lambda x: x.take_along_dim(far[1:2]), strict=True)(data(3))


def test_spectra_keep_sizes_symbolic():
    def filtered(x):
        spectrum = torch.fft.rfft(x, dim=0)
        parts = spectrum.real, spectrum.conj().imag * 2, torch.view_as_real(spectrum).sum(-1)
        return parts[0] * parts[1] + parts[2], torch.fft.irfft(spectrum * 2, len(x), dim=0)

    makers = [lambda n=n: (leaf(n, 3),) for n in range(4, 12)]
    assert assert_agrees(filtered, *makers, order=1).compilations == 2


def test_separate_parts_of_one_buffer_may_be_written():
    def advance(position, velocity, gain):
        position.add_(velocity)
        return position * velocity * gain

    def halves():
        return *data(2, 3), leaf(3)

    def views():
        state = data(6)
        return state[3:], state[:3], leaf(3)

    compiled = assert_agrees(advance, views, halves, views)
    state = data(6)
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        compiled(state[:3], state[2:5], leaf(3))


class Amplify(torch.autograd.Function):
    @staticmethod
    def forward(x, gain=3.0):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gain, None


amplify = Amplify.apply


def test_apply_is_captured_however_it_is_reached():
    takes_keywords = torch.__version__ >= "2.13"

    def amplified(x):
        louder = Amplify.apply(x, gain=5.0) if takes_keywords else Amplify.apply(x, 5.0)
        return amplify(x).sin() + louder.cos()

    assert assert_agrees(amplified, *[lambda: (leaf(3),)] * 3).compilations == 1


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
@pytest.mark.parametrize("callee", ["amplify", "Amplify.apply"])
def test_code_without_source_keeps_a_custom_backward(callee):
    x, compiled = leaf(3), autodiff.jit(eval(f"lambda x: {callee}(x).sum()"))
    for _ in range(2):
        assert torch.autograd.grad(compiled(x), x)[0].tolist() == [3, 3, 3]
    assert compiled.compilations <= 1


def test_sparse_gradient_stays_sparse():
    table = torch.nn.Embedding(5, 3, sparse=True)
    with pytest.warns(match="sparse gradient"):
        autodiff.jit(table)(torch.tensor([1, 1])).sum().backward()
    assert table.weight.grad.is_sparse


def test_third_derivative_of_layer_norm_matches_differences():
    norm = autodiff.jit(lambda x: F.layer_norm(x, (3,)) ** 2, strict=True)
    assert torch.autograd.gradgradcheck(
        lambda x: torch.autograd.grad(norm(x)[0], x, create_graph=True), leaf(3)
    )
