"""Pairs of programs that spell the same mathematics differently. Each should be as fast."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Spelling(NamedTuple):
    program: Callable[..., Any]
    args: list[Any]


def trained(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach().contiguous().requires_grad_() for tensor in tensors]


def orbits(position: Tensor, velocity: Tensor, mass: Tensor, steps: int, xyz: int) -> Tensor:
    """Satellites of separate stars, by the leapfrog rule. `xyz` is the coordinates' dimension."""
    for _ in range(steps):
        position = position + 0.005 * velocity
        distance = position.square().sum(xyz, keepdim=True).sqrt()
        velocity = velocity - 0.01 * mass * position / distance**3
        position = position + 0.005 * velocity
    return position


def coordinates() -> tuple[Spelling, Spelling]:
    position, velocity, mass = 1 + torch.rand(2048, 3), torch.randn(2048, 3), torch.rand(2048, 1)
    return (
        Spelling(orbits, [*trained(position, velocity, mass), 200, 1]),
        Spelling(orbits, [*trained(position.T, velocity.T, mass.T), 200, 0]),
    )


def resonator(drive: Tensor, first: Tensor, second: Tensor, time: int) -> Tensor:
    """A two-pole filter for each channel."""
    last = earlier = torch.zeros_like(first)
    response = []
    for sample in drive.unbind(time):
        last, earlier = sample + first * last + second * earlier, last
        response.append(last)
    return torch.stack(response, time)


def _resonators(length: int, time: int) -> Spelling:
    drive = torch.randn(length, 64).movedim(0, time)
    return Spelling(resonator, [*trained(drive, torch.rand(64), -0.5 * torch.rand(64)), time])


def time_axis() -> tuple[Spelling, Spelling]:
    return _resonators(8000, time=1), _resonators(8000, time=0)


def row_length() -> tuple[Spelling, Spelling]:
    return _resonators(8192, time=1), _resonators(8200, time=1)


def covariances(covariance: Tensor, motion: Tensor, noise: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        covariance = motion @ covariance @ motion.mT + noise
    return covariance


def covariances_batch_last(covariance: Tensor, motion: Tensor, noise: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        moved = (motion[:, :, None] * covariance[None]).sum(1)
        covariance = (moved[:, None] * motion[None]).sum(2) + noise
    return covariance


def small_matrices() -> tuple[Spelling, Spelling]:
    matrices = torch.rand(3, 512, 3, 3) / 2
    return (
        Spelling(covariances, [*trained(*matrices), 200]),
        Spelling(covariances_batch_last, [*trained(*matrices.movedim(1, -1)), 200]),
    )


def soft_maximum(diagonal: Tensor, above: Tensor, left: Tensor, gap: Tensor) -> Tensor:
    return torch.stack([diagonal, above - gap, left - gap]).logsumexp(0)


def alignment_by_table(scores: Tensor, gap: Tensor) -> Tensor:
    """Needleman and Wunsch's score, smoothed."""
    rows, columns = scores.shape
    best = scores.new_zeros(rows + 1, columns + 1)
    for i in range(rows):
        for j in range(columns):
            match = best[i, j] + scores[i, j]
            best[i + 1, j + 1] = soft_maximum(match, best[i, j + 1], best[i + 1, j], gap)
    return best[-1, -1]


def alignment_by_rows(scores: Tensor, gap: Tensor) -> Tensor:
    above = scores.new_zeros(scores.size(1) + 1)
    for row_scores in scores:
        row = [scores.new_zeros(())]
        for j, score in enumerate(row_scores):
            row.append(soft_maximum(above[j] + score, above[j + 1], row[-1], gap))
        above = torch.stack(row)
    return above[-1]


def table_or_rows() -> tuple[Spelling, Spelling]:
    args = trained(torch.randn(300, 300), torch.tensor(1.0))
    return Spelling(alignment_by_rows, args), Spelling(alignment_by_table, args)


def echo_by_ring(sound: Tensor, feedback: Tensor, delay: int) -> Tensor:
    ring, heard = sound.new_zeros(delay, sound.size(1)), []
    for t, sample in enumerate(sound):
        heard.append(sample + feedback * ring[t % delay].tanh())
        ring[t % delay] = heard[-1]
    return torch.stack(heard)


def echo_by_history(sound: Tensor, feedback: Tensor, delay: int) -> Tensor:
    heard = sound.new_zeros(delay + len(sound), sound.size(1))
    for t, sample in enumerate(sound):
        heard[t + delay] = sample + feedback * heard[t].tanh()
    return heard[delay:]


def ring_buffer() -> tuple[Spelling, Spelling]:
    args = [*trained(torch.randn(20_000, 16), torch.rand(16)), 1000]
    return Spelling(echo_by_ring, args), Spelling(echo_by_history, args)


PAIRS: dict[str, Callable[[], tuple[Spelling, Spelling]]] = {
    pair.__name__: pair
    for pair in (coordinates, time_axis, row_length, small_matrices, table_or_rows, ring_buffer)
}
