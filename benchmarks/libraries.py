"""Training steps written with other people's libraries. Each builds a module and its arguments."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Use = tuple[nn.Module, tuple[Tensor, ...]]


class Spiking(nn.Module):
    def __init__(self) -> None:
        from snntorch import Leaky, surrogate

        super().__init__()
        self.synapses = nn.ModuleList([nn.Linear(64, 96), nn.Linear(96, 10)])
        self.hidden, self.last = Leaky(0.9, spike_grad=surrogate.fast_sigmoid()), Leaky(0.9)

    def forward(self, trains: Tensor, labels: Tensor) -> Tensor:
        hidden, last, fired = self.hidden.reset_mem(), self.last.reset_mem(), []
        for train in trains:
            spikes, hidden = self.hidden(self.synapses[0](train), hidden)
            spikes, last = self.last(self.synapses[1](spikes), last)
            fired.append(spikes)
        return F.cross_entropy(torch.stack(fired).mean(0), labels)


class Tagging(nn.Module):
    def __init__(self) -> None:
        from torchcrf import CRF

        super().__init__()
        self.emit, self.crf = nn.Linear(32, 9), CRF(9)

    def forward(self, words: Tensor, tags: Tensor, mask: Tensor) -> Tensor:
        return -self.crf(self.emit(words), tags, mask=mask, reduction="token_mean")


class Flow(nn.Module):
    def __init__(self) -> None:
        from torchdiffeq import odeint

        super().__init__()
        self.solve = odeint
        self.field = nn.Sequential(nn.Linear(2, 48), nn.Tanh(), nn.Linear(48, 2))

    def forward(self, start: Tensor, times: Tensor) -> Tensor:
        return self.solve(lambda _, y: self.field(y), start, times, method="rk4").square().mean()


def _tagged_words() -> tuple[Tensor, ...]:
    mask = torch.arange(50)[:, None] < torch.randint(10, 51, (16,))
    return torch.randn(50, 16, 32), torch.randint(9, (50, 16)), mask


LIBRARIES: dict[str, Callable[[], Use]] = {
    "snntorch": lambda: (Spiking(), (torch.rand(50, 16, 64).round(), torch.randint(10, (16,)))),
    "torchcrf": lambda: (Tagging(), _tagged_words()),
    "torchdiffeq": lambda: (Flow(), (torch.randn(16, 2), torch.linspace(0, 1, 50))),
}
