"""Other people's libraries, used the ordinary way, compile unchanged with their loops rolled."""

import copy

import pytest
import torch
from torch import nn

import autodiff
from benchmarks.libraries import LIBRARIES
from tests.oracle import assert_same


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_training_step_is_eagers(name):
    pytest.importorskip(name)
    model, args = LIBRARIES[name]()
    compiled = autodiff.jit(copy.deepcopy(model), strict=True)
    for _ in range(2):
        losses = compiled(*args), model(*args)
        assert_same(*losses)
        ours, eager = (
            torch.autograd.grad(loss, list(each.parameters()))
            for loss, each in zip(losses, (compiled, model), strict=True)
        )
        assert_same(ours, eager)
    loops = compiled.explain(*args).loops
    assert loops and all(loop.rolled for loop in loops)
    assert all(loop.native for loop in loops)


def test_einops_inside_a_loop():
    einops = pytest.importorskip("einops")

    class Mixer(nn.Linear):
        def forward(self, frames):
            state = 0
            for frame in frames:
                patches = einops.rearrange(frame, "b (h p) (w q) -> b (h w) (p q)", p=2, q=2)
                state = (
                    state + einops.reduce(super().forward(patches), "b n c -> b c", "mean")
                ).sin()
            return state

    model, frames = Mixer(4, 3), torch.randn(40, 2, 4, 6)
    assert_same(autodiff.jit(model, strict=True)(frames), model(frames))
