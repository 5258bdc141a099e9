"""Whole models, unchanged and under `strict=True`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autodiff


def convolve(channels_in, channels_out, size, stride):
    convolution = nn.Conv2d(channels_in, channels_out, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out))


class Residual(nn.Module):
    def __init__(self, channels_in, channels_out, stride):
        super().__init__()
        self.first = convolve(channels_in, channels_out, 3, stride)
        self.second = convolve(channels_out, channels_out, 3, 1)
        self.skip = nn.Identity() if stride == 1 else convolve(channels_in, channels_out, 1, stride)

    def forward(self, x):
        y = self.second(F.relu(self.first(x), inplace=True))
        y += self.skip(x)
        return y.relu_()


def resnet18(width, classes):
    layers = [convolve(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stride in (1, 1, 2, 1, 2, 1, 2, 1):
        layers.append(Residual(width, width * stride, stride))
        width *= stride
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def assert_trains_alike(model, loss_of, steps=2):
    """In float64, so that no rounding flips a ReLU or a maximum."""
    eager = model.double()
    compiled = autodiff.jit(copy.deepcopy(eager), strict=True)
    for _ in range(steps):
        seen = []
        for module in (compiled, eager):
            loss = loss_of(module)
            gradients = torch.autograd.grad(loss, list(module.parameters()))
            seen.append((loss, gradients, module.state_dict()))
        torch.testing.assert_close(*seen)
    assert compiled.compilations == 1


def test_resnet18_in_training_mode():
    images, labels = torch.randn(3, 3, 40, 40, dtype=torch.float64), torch.tensor([1, 4, 0])
    assert_trains_alike(resnet18(4, 5), lambda net: F.cross_entropy(net(images), labels))


def test_transformer_encoder_with_masks():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    x = torch.randn(2, 5, 8, dtype=torch.float64)
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert_trains_alike(
        nn.TransformerEncoder(layer, 2), lambda net: net(x, future, padding).sin().sum()
    )


def test_gpt2_from_transformers():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    tokens = torch.randint(20, (2, 6))
    model = transformers.GPT2LMHeadModel(config).eval()
    assert_trains_alike(model, lambda net: net(input_ids=tokens).logits.sin().sum())
