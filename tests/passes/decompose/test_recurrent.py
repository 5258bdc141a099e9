"""Torch's recurrent modules as loops."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import autodiff
from tests.passes.decompose.checks import assert_compiles_like_eager, kinds, leaf

NETWORKS = {
    "lstm": lambda: nn.LSTM(2, 3, num_layers=2, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(2, 3, batch_first=True, bidirectional=True),
    "tanh": lambda: nn.RNN(2, 3, num_layers=2, bias=False),
    "relu": lambda: nn.RNN(2, 3, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_networks(name):
    assert_compiles_like_eager(NETWORKS[name]().double(), leaf(4, 5, 2))


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(cell):
    step = cell(2, 3).double()
    assert_compiles_like_eager(lambda x: step(x, step(x.sin())), leaf(4, 2))


def test_batch_and_length_are_symbolic():
    network = nn.GRU(2, 3)
    compiled = autodiff.jit(network, strict=True)
    for length, batch in (3, 4), (5, 2), (9, 7), (2, 3):
        x = torch.randn(length, batch, 2)
        torch.testing.assert_close(compiled(x), network(x))
    assert compiled.compilations == 2
    assert kinds(autodiff.trace(network, x)).count("prim::Loop") == 1


def test_dropout_falls_between_layers_in_training():
    network, x = nn.LSTM(2, 8, num_layers=2, dropout=0.5), torch.randn(3, 4, 2)
    compiled = autodiff.jit(network, strict=True)
    (first, (hidden, _)), (second, _) = compiled(x), compiled(x)
    assert not torch.equal(first, second)
    assert first.ne(0).all()
    torch.testing.assert_close(hidden[0], network(x)[1][0][0])
    torch.testing.assert_close(compiled.eval()(x), network(x))


def test_autocast_casts_the_weights_into_one_buffer():
    network, x = nn.RNN(2, 3, num_layers=2), torch.randn(4, 5, 2)
    compiled, weights = autodiff.jit(network, strict=True), list(network.parameters())
    with torch.autocast("cpu"):
        ours, theirs = compiled(x)[0], network(x)[0]
        casts = [
            node.output for node in autodiff.trace(network, x).walk() if node.kind == "aten::to"
        ]
    assert (sum(weight.numel() for weight in weights),) in [cast.sizes for cast in casts]
    found, expected = ((y, torch.autograd.grad(y.sum(), weights)) for y in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.05)


def test_weights_of_mixed_dtypes_are_an_error():
    network = nn.GRU(2, 3)
    network.weight_hh_l0 = nn.Parameter(network.weight_hh_l0.double())
    with pytest.raises(RuntimeError):
        autodiff.jit(network, strict=True)(torch.randn(3, 4, 2))


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
@pytest.mark.parametrize("directions", [1, 2])
def test_shapes_on_fake_cuda_tensors(directions):
    with FakeTensorMode():
        network = nn.LSTM(2, 3, 2, proj_size=2, bidirectional=directions == 2, device="meta")
        for name, weight in list(network.named_parameters()):
            setattr(network, name, nn.Parameter(torch.empty(weight.shape, device="cuda")))
        gradient = autodiff.jit(network, strict=True).gradient_for(
            torch.empty(4, 5, 2, device="cuda")
        )
    outputs = gradient.f.outputs[: gradient.f_real_outputs]
    states = 2 * directions
    assert [x.sizes for x in outputs] == [(4, 5, 2 * directions), (states, 5, 2), (states, 5, 3)]
    assert sorted(x.sizes for x in gradient.df.outputs) == sorted(
        p.shape for p in network.parameters()
    )
    assert {x.device.type for x in (*outputs, *gradient.df.outputs)} == {"cuda"}


def fused_cell(inner, outer, cell, bias):
    return torch.ops.aten._thnn_fused_lstm_cell(inner, outer, cell, bias, bias)


def plain_cell(gates, cell):
    write, keep, fresh, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * fresh.tanh()
    return show.sigmoid() * cell.tanh(), cell


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_the_fused_cell_and_its_backward(used):
    def both_ways(inner, outer, cell, bias, grads):
        hidden, new_cell, workspace = fused_cell(inner, outer, cell, bias)
        backward = torch.ops.aten._thnn_fused_lstm_cell_backward
        return (hidden, new_cell), backward(*grads, cell, new_cell, workspace, True)

    inner, outer, cell, bias = leaf(5, 12), leaf(5, 12), leaf(5, 3), leaf(12)
    grads = [leaf(5, 3) if at in used else None for at in (0, 1)]
    states, found = autodiff.jit(both_ways, strict=True)(inner, outer, cell, bias, grads)
    expected = plain_cell(inner + outer + bias + bias.detach(), cell)
    wanted = torch.autograd.grad(
        [expected[at] for at in used], (inner, outer, cell, bias), [grads[at] for at in used]
    )
    torch.testing.assert_close((states, found[:4]), (expected, wanted))


def test_the_fused_cell_checks_sizes():
    with pytest.raises(RuntimeError, match="gates"):
        autodiff.trace(fused_cell, leaf(5, 12), leaf(5, 8), leaf(5, 3), leaf(12))
