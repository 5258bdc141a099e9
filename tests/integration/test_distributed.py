"""Two gloo processes train a compiled model to the weights that they give an eager one."""

import contextlib
import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import autodiff

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="names the loopback as Unix does")


@pytest.fixture(scope="module", autouse=True)
def on_the_loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        yield


class Recurrence(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.cell, self.head, self.branches = nn.GRUCell(3, 6), nn.Linear(6, 2), branches
        if branches:
            self.other_head, self.never_used = nn.Linear(6, 2), nn.Linear(2, 2)

    def forward(self, xs):
        h = None
        for x in xs:
            h = self.cell(x, h)
        if self.branches and xs.mean() > 0:  # The ranks disagree in some steps.
            return self.other_head(h).square().mean()
        return self.head(h).square().mean()


def replicated(model, compile):
    return DistributedDataParallel(compile(model), find_unused_parameters=model.branches)


def sharded_then_compiled(model, compile):
    return compile(fully_shard(model))


def compiled_then_sharded(model, compile):
    return fully_shard(compile(model))


def sharded_by_layer(model, compile):
    fully_shard(model.head)
    return compile(fully_shard(model))


# How the model is wrapped, whether it branches, and how many batches make one step.
SETUPS = {
    "replicated": (replicated, False, 1),
    "no_sync": (replicated, False, 2),
    "unused_parameters": (replicated, True, 1),
    "unused_parameters_and_no_sync": (replicated, True, 2),
    "sharded_then_compiled": (sharded_then_compiled, False, 2),
    "compiled_then_sharded": (compiled_then_sharded, False, 1),
    "sharded_by_layer": (sharded_by_layer, False, 1),
}


def trained_weights(model, batches, accumulated):
    # With decay, a gradient of zeros moves a weight, and one of None does not.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, weight_decay=0.1)
    for step, batch in enumerate(batches, 1):
        waits = step % accumulated and hasattr(model, "no_sync")
        with model.no_sync() if waits else contextlib.nullcontext():
            model(batch).backward()
        if not step % accumulated:
            optimizer.step()
            optimizer.zero_grad()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def train_one_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(rank)
    batches, results = torch.randn(6, 40, 4, 3), {}
    for name, (wrap, branches, accumulated) in SETUPS.items():
        torch.manual_seed(0)
        model, made = Recurrence(branches), []

        def compile(model, made=made):
            made.append(autodiff.jit(model, strict=True))
            return made[0]

        models = wrap(copy.deepcopy(model), compile), wrap(copy.deepcopy(model), lambda x: x)
        weights = [trained_weights(each, batches, accumulated) for each in models]
        results[name] = *weights, list(model.parameters()), made[0].compilations
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(train_one_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_each_way_to_distribute_gives_eagers_weights(results):
    for name in SETUPS:
        for ours, eager, initial, compilations in (rank[name] for rank in results):
            torch.testing.assert_close(ours, eager, msg=lambda text, name=name: f"{name}: {text}")
            assert not torch.equal(ours[0], initial[0]), name
            assert 1 <= compilations <= 3, name


def test_the_example_learns_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "distributed.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", example, "--steps", "150"]
    printed = subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=300
    ).stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert losses[-1] < 0.5 * losses[0]
