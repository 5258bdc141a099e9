"""Every copy of a `while` loop takes the same steps, however it is scheduled."""

import torch

import autodiff
from autodiff.ir import ops


def settle(xs, w):
    """Its sums decide the size of each step."""
    h = xs[0]
    for x in xs:
        time = x.new_zeros(())
        while time < 1:
            slope = ((h + x)[..., None] * w).tanh().sum(-1)
            size = 0.3 / (1 + slope.detach().square().mean())
            h, time = h + size * slope, time + size
    return h


def sums_in(block):
    for node in block.walk():
        if node.subgraph is not None:
            yield from sums_in(node.subgraph.block)
        elif node.op is ops.sum:
            yield node


def test_no_copy_adds_in_float32():
    args = torch.randn(6, 4, 3), torch.randn(5, requires_grad=True)
    gradient = autodiff.jit(settle, strict=True).gradient_for(*args)
    for graph in gradient.f, gradient.df:
        loops = [node for node in graph.walk() if node.op is ops.loop]
        replays = [x for x in loops if x.block.node and not x.attributes.get("reverse")]
        dtypes = {node.output.dtype for loop in replays for node in sums_in(loop.blocks[0])}
        assert dtypes == {torch.float64}
