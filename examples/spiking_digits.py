"""Classify handwritten digits with spiking neurons that keep their own state.

The digits are E. Alpaydin and C. Kaynak's UCI set, as the scikit-learn package ships them.
"""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import autodiff

try:
    from sklearn.datasets import load_digits
except ImportError:
    raise SystemExit("The digits come from a package: pip install scikit-learn") from None


class Spike(torch.autograd.Function):
    """A step going forward, and a smooth bump going backward."""

    @staticmethod
    def forward(ctx: Any, charge: Tensor) -> Tensor:
        ctx.save_for_backward(charge)
        return (charge >= 1).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad / (1 + 5 * (ctx.saved_tensors[0] - 1).abs()) ** 2


class Neurons(nn.Linear):
    """Leaky integrate-and-fire."""

    charge: Any = 0.0

    def forward(self, spikes: Tensor) -> Tensor:
        self.charge = 0.9 * self.charge + super().forward(spikes)
        fired = Spike.apply(self.charge)
        self.charge = self.charge - fired.detach()
        return fired


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(Neurons(64, 128), Neurons(128, 10))

    def forward(self, brightness: Tensor, ticks: int = 40) -> Tensor:
        """How often each output fires, when each pixel fires as often as it is bright."""
        for layer in self.layers:
            layer.charge = 0.0
        counts = torch.zeros(len(brightness), 10)
        for _ in range(ticks):
            counts = counts + self.layers((torch.rand_like(brightness) < brightness).float())
        return counts / ticks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, held_out = pixels.float() / 16, 360
    network = autodiff.jit(Network(), strict=True)
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
    for _ in (progress := trange(steps, unit="step")):
        rows = torch.randint(held_out, len(images), (64,))
        optimizer.zero_grad()
        loss = F.cross_entropy(10 * network(images[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    with torch.no_grad():
        right = network(images[:held_out]).argmax(1) == labels[:held_out]
    print(f"Digits right among {held_out} held out: {right.float().mean():.1%}")


if __name__ == "__main__":
    main()
