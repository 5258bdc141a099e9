"""Each workload is a program and its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import programs, transforms

VARIANTS = ("standard", "odd", "batch1", "large", "float64")


class Sizes(NamedTuple):
    """How a variant changes the standard sizes. `odd` makes each a little smaller, and odd."""

    variant: str

    def batch(self, size: int) -> int:
        return {"odd": size * 7 // 8 | 1, "batch1": 1, "large": size * 10}.get(self.variant, size)

    def width(self, size: int) -> int:
        return size * 9 // 10 | 1 if self.variant == "odd" else size


def noise(*shape: int) -> Tensor:
    return torch.randn(shape).requires_grad_()


def weight(*shape: int) -> Tensor:
    return (torch.randn(shape) * shape[-1] ** -0.5).requires_grad_()


def constant(length: int, value: float) -> Tensor:
    return torch.full((length,), value).requires_grad_()


def recurrent(sizes: Sizes, steps: int | None, batch: int, width: int, vectors: int) -> list[Any]:
    """An LSTM's input (a sequence, given `steps`), two states, two matrices, and `vectors`."""
    batch, width = sizes.batch(batch), sizes.width(width)
    x = weight(batch, width) if steps is None else noise(steps, batch, width)
    states = weight(batch, width), weight(batch, width)
    matrices = weight(4 * width, width), weight(4 * width, width)
    return [x, *states, *matrices, *(weight(4 * width) for _ in range(vectors))]


def rowwise(sizes: Sizes, inputs: int, rows: int, width: int) -> list[Any]:
    width = sizes.width(width)
    return [*(noise(sizes.batch(rows), width) for _ in range(inputs)), weight(width), weight(width)]


def boxes(sizes: Sizes) -> list[Any]:
    return [torch.rand(sizes.batch(256), 4).requires_grad_(wanted) for wanted in (True, False)]


def transformer(sizes: Sizes) -> list[Any]:
    n = 4 * sizes.width(64)
    shapes = [(n,), (n,), (3 * n, n), (n, n), (n,), (n,), (4 * n, n), (n, 4 * n)]
    return [noise(sizes.batch(8), sizes.width(128), n), *(weight(*shape) for shape in shapes)]


def normalized(sizes: Sizes) -> list[Any]:
    n = sizes.width(128)
    # With a recurrent gain near 1 the sequence is chaotic, and no two roundings agree.
    gains = constant(4 * n, 1.0), constant(4 * n, 0.25), constant(n, 1.0)
    return [*recurrent(sizes, 100, 32, 128, 0), *gains, weight(4 * n)]


def pendulums(sizes: Sizes) -> list[Any]:
    return [*(torch.rand(sizes.batch(256)).add(0.5).requires_grad_() for _ in range(4)), 200]


def tags(sizes: Sizes) -> list[Any]:
    count = sizes.width(24)
    return [noise(100, sizes.batch(32), count), weight(count, count)]


def state_space(sizes: Sizes) -> list[Any]:
    batch, channels, order = sizes.batch(8), sizes.width(128), sizes.width(16)
    ticks = torch.rand(100, batch, channels).mul(0.1).requires_grad_()
    decay = torch.rand(channels, order).neg().requires_grad_()
    signal, write, read = (weight(100, batch, width) for width in (channels, order, order))
    return [signal, ticks, decay, write, read]


def joined(sizes: Sizes) -> list[Any]:
    batch, inputs, n = sizes.batch(13), sizes.width(70), sizes.width(90)
    return [noise(batch, 100, inputs), weight(batch, n), weight(2 * n, inputs + n), weight(2 * n)]


def sound(sizes: Sizes) -> list[Any]:
    channels = sizes.batch(2)
    return [noise(4410, channels), constant(channels, 0.4), constant(channels, 0.05)]


def populations(sizes: Sizes) -> list[Any]:
    batch = sizes.batch(256)
    return [*(torch.rand(batch, count).add(0.5).requires_grad_() for count in (2, 4)), 200]


def samples(sizes: Sizes) -> list[Any]:
    inputs, n = sizes.width(8), sizes.width(32)
    tensors = noise(sizes.batch(64), 50, inputs), weight(n, inputs), weight(n, n), weight(n)
    return [tensor.detach() for tensor in tensors]


class Workload(NamedTuple):
    program: Callable[..., Any]
    arguments: Callable[[Sizes], list[Any]]
    has_loop: bool = False

    @property
    def kind(self) -> str:
        if self.program.__module__ == transforms.__name__:
            return "transformed loop"
        return "loop" if self.has_loop else "straight-line"

    def build(self, variant: str, device: str) -> list[Any]:
        torch.manual_seed(0)
        dtype = torch.float64 if variant == "float64" else torch.float32
        return [
            arg.detach().to(device, dtype).requires_grad_(arg.requires_grad)
            if isinstance(arg, Tensor)
            else arg
            for arg in self.arguments(Sizes(variant))
        ]


WORKLOADS = {
    "lstm_cell": Workload(programs.lstm_cell, lambda s: recurrent(s, None, 64, 256, 2)),
    "milstm_cell": Workload(programs.milstm_cell, lambda s: recurrent(s, None, 64, 256, 4)),
    "gated_gelu": Workload(programs.gated_gelu, lambda s: rowwise(s, 2, 1024, 1024)),
    "norm_softmax": Workload(programs.norm_softmax, lambda s: rowwise(s, 1, 2048, 512)),
    "box_loss": Workload(programs.box_loss, boxes),
    "transformer_block": Workload(programs.transformer_block, transformer),
    "three_ops": Workload(programs.three_ops, lambda s: [noise(16), noise(16)]),
    "lstm_sequence": Workload(
        programs.lstm_sequence, lambda s: recurrent(s, 100, 64, 256, 2), True
    ),
    "lstm_small": Workload(programs.lstm_sequence, lambda s: recurrent(s, 100, 8, 32, 2), True),
    "layernorm_lstm": Workload(programs.layernorm_lstm, normalized, True),
    "pendulum": Workload(programs.pendulum, pendulums, True),
    "crf_partition": Workload(programs.crf_partition, tags, True),
    "selective_scan": Workload(programs.selective_scan, state_space, True),
    "joined_gates": Workload(programs.joined_gates, joined, True),
    "envelope": Workload(programs.envelope, sound, True),
    "ensemble": Workload(transforms.ensemble, populations, True),
    "sample_gradients": Workload(transforms.sample_gradients, samples, True),
    "loop_jacobian": Workload(
        transforms.loop_jacobian, lambda s: [torch.randn(s.width(40)), 200], True
    ),
}
