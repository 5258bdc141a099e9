"""Train a compiled recurrent model in several processes, on one machine or many.

    torchrun --standalone --nproc-per-node=2 examples/distributed.py [--shard]

The model learns to predict a noisy tone's next sample, for any pitch. Each process makes its own.
"""

import argparse
import gc
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import autodiff


class Forecaster(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell, self.predict = nn.GRUCell(1, width), nn.Linear(width, 1)

    def forward(self, signal: Tensor) -> Tensor:
        state, predictions = None, []
        for sample in signal:
            state = self.cell(sample, state)
            predictions.append(self.predict(state))
        return torch.stack(predictions)


def tones(length: int, count: int) -> Tensor:
    pitch, phase = 0.2 + torch.rand(count, 1), 6.28 * torch.rand(count, 1)
    clean = torch.sin(torch.arange(length).view(-1, 1, 1) * pitch + phase)
    return clean + 0.05 * torch.randn_like(clean)


def train(steps: int, shard: bool, device: torch.device) -> None:
    torch.manual_seed(0)
    model = autodiff.jit(Forecaster(32).to(device))  # Compile first, then distribute.
    model = fully_shard(model) if shard else DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    torch.manual_seed(1 + dist.get_rank())
    for step in range(1, steps + 1):
        signal = tones(65, 16).to(device)
        loss = (model(signal[:-1]) - signal[1:]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 50 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step:4}  loss {total.item() / dist.get_world_size():.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--shard", action="store_true", help="split the weights among processes")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    train(options.steps, options.shard, device)
    gc.collect()  # If the model outlives its group, torch can deadlock in freeing them.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
