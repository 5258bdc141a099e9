"""Each op gets eager's dtype under autocast."""

import pytest
import torch
import torch.nn.functional as F

import autodiff
from tests.capture.tensors.observe import assert_agrees, leaf

CALLS = {
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "matmul": lambda x, w: (x @ w).softmax(1) + 1,
    "einsum": lambda x, w: torch.einsum("ij,jk->ik", x, w),
    "outer": lambda x, w: torch.einsum("i,j->ij", x[0], w[0]),
    "conv": lambda x, w: F.conv1d(x[None], w[..., None]),
    "loss": lambda x, w: F.mse_loss(x @ w, x),
    "cross_entropy": lambda x, w: F.cross_entropy(x @ w, torch.arange(4)),
    "norm": lambda x, w: F.layer_norm(x @ w, [4], w[0], w[1]),
    "cat": lambda x, w: torch.cat([x @ w, x]),
    "residual": lambda x, w: (x + x @ w).sum(0),
    "attention": lambda x, w: F.scaled_dot_product_attention(x[None], x[None], w[None]),
    "reflect": lambda x, w: F.pad(x @ w, (1, 1), mode="reflect"),
    "foreign": lambda x, w: torch.linalg.svdvals(x @ w),
    "float64": lambda x, w: x.double() @ w.double(),
}
BFLOAT16 = {"rtol": 3e-2, "atol": 3e-2}


def arguments():
    return leaf(4, 4, dtype=torch.float32), leaf(4, 4, dtype=torch.float32)


@pytest.mark.parametrize("name", CALLS)
def test_cpu(name):
    with torch.autocast("cpu"):
        assert_agrees(CALLS[name], arguments, order=0, **BFLOAT16)


def test_regions_inside_the_function():
    def function(x, w):
        with torch.autocast("cpu"):
            low = x @ w
            with torch.autocast("cpu", enabled=False):
                full = x @ w
        return low, full

    assert_agrees(function, arguments, order=1, **BFLOAT16)


def test_entering_autocast_is_seen():
    compiled, args = autodiff.jit(lambda x, w: x @ w, strict=True), arguments()
    for dtype in (torch.bfloat16, torch.float16):
        assert compiled(*args).dtype == torch.float32
        with torch.autocast("cpu", dtype):
            assert compiled(*args).dtype == dtype


@pytest.mark.parametrize("name", ["linear", "matmul", "loss", "norm", "residual", "attention"])
def test_fake_cuda(name):
    from torch._subclasses.fake_tensor import FakeTensorMode

    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            args = [torch.empty(4, 4, device="cuda") for _ in range(2)]
            function = CALLS[name]
            expected = {"matmul": 32, "loss": 32, "norm": 32, "residual": 32}.get(name, 16)
            dtype = autodiff.trace(function, *args).outputs[0].dtype
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert dtype == getattr(torch, f"float{expected}")
