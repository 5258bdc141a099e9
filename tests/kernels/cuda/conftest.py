"""A test that takes `device` runs in Triton's interpreter, and again on a GPU if there is one."""

import pytest
import torch

from autodiff.kernels.cuda import schedule, tiling


@pytest.fixture
def watch(monkeypatch):
    """Sends CPU tensors through simulated kernels, and checks their memory accesses."""
    pytest.importorskip("triton")
    from tests.kernels.cuda.watch import Watch

    monkeypatch.setenv("AUTODIFF_KERNELS", "triton")
    return Watch(monkeypatch)


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "gpu":
        return torch.device("cuda", torch.cuda.current_device())
    request.getfixturevalue("watch")
    return torch.device("cpu")


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Small tensors then take the paths of large ones: many programs, loops and launches."""
    monkeypatch.setattr(tiling, "BLOCK", 16)
    monkeypatch.setattr(tiling, "WARP", 2)
    monkeypatch.setattr(tiling, "_SHORT_LOOP", 1)
    for name, value in (("BLOCK", 16), ("WARP", 2), ("ENOUGH_PROGRAMS", 4)):
        monkeypatch.setattr(schedule, name, value)
    monkeypatch.setattr(schedule, "_POINTS_PER_LAUNCH", 8)
