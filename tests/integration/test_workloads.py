"""The benchmark's programs give eager's results, at sizes that leave ragged tiles and vectors."""

import pytest
import torch

import autodiff
from benchmarks.contenders import OURS, as_tuple, make_step
from benchmarks.measure import worst_error
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("variant", ["odd", "batch1"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_training_step(name, variant):
    workload = WORKLOADS[name]
    args = workload.build(variant, "cpu")
    args = [
        a.detach().double().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a
        for a in args
    ]
    pulls = [torch.randn_like(output) for output in as_tuple(workload.program(*args))]
    ours, eager = (make_step(who, workload, args, pulls)() for who in (OURS, "eager"))
    assert worst_error(ours, eager) < 1e-10


@pytest.mark.parametrize("name", [name for name in WORKLOADS if WORKLOADS[name].has_loop])
def test_the_loop_is_rolled_and_native(name):
    workload = WORKLOADS[name]
    report = autodiff.jit(workload.program).explain(*workload.build("standard", "cpu"))
    assert [(loop.rolled, loop.native) for loop in report.loops] == [(True, True)]
