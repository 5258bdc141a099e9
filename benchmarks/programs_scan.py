"""The loops again with torch's own `scan`, which `torch.compile` keeps rolled.

A step of `scan` may return no tensor twice, and none that it was given: hence the copies.
Nor may its backward, so views of what it is given are taken outside the step.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops.scan import scan

from benchmarks.programs import lstm_update, torque


def _scan_cells(update: Any, inputs: Tensor, hidden: Tensor, cell: Tensor) -> Any:
    def step(state: Any, x: Tensor) -> Any:
        hidden, cell = update(x, *state)
        return (hidden.clone(), cell.clone()), hidden.clone()

    last, history = scan(step, (hidden, cell), inputs)
    return history, last[1]


def lstm_sequence(inputs: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Any:
    w, u, bias = weights[0].t(), weights[1].t(), weights[2] + weights[3]

    def update(x: Tensor, hidden: Tensor, cell: Tensor) -> Any:
        return lstm_update(x @ w + hidden @ u + bias, cell)

    return _scan_cells(update, inputs, hidden, cell)


def layernorm_lstm(inputs: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Any:
    w, u, gain_w, gain_u, gain_cell, shift = weights
    w, u = w.t(), u.t()

    def update(x: Tensor, hidden: Tensor, cell: Tensor) -> Any:
        seen = F.layer_norm(x @ w, [len(gain_w)], gain_w, shift)
        recalled = F.layer_norm(hidden @ u, [len(gain_u)], gain_u)
        admit, retain, candidate, reveal = (seen + recalled).chunk(4, dim=1)
        cell = retain.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        return reveal.sigmoid() * F.layer_norm(cell, [len(gain_cell)], gain_cell).tanh(), cell

    return _scan_cells(update, inputs, hidden, cell)


def pendulum(theta: Tensor, omega: Tensor, arm: Tensor, friction: Tensor, count: int) -> Any:
    def step(state: Any, nothing: Tensor) -> Any:
        theta, omega = state
        middle = theta + 0.005 * omega, omega + 0.005 * torque(theta, omega, arm, friction)
        moved = theta + 0.01 * middle[1], omega + 0.01 * torque(*middle, arm, friction)
        return moved, nothing.clone()

    return tuple(scan(step, (theta, omega), theta.new_zeros(count))[0])


def crf_partition(unary: Tensor, pairwise: Tensor) -> Tensor:
    def step(alpha: Tensor, scores: Tensor) -> Any:
        return (alpha[:, :, None] + pairwise).logsumexp(dim=1) + scores, scores.new_zeros(())

    return scan(step, unary[0].clone(), unary[1:])[0].logsumexp(dim=1)


def selective_scan(signal: Tensor, ticks: Tensor, decay: Tensor, *factors: Tensor) -> Tensor:
    def step(memory: Tensor, now: Any) -> Any:
        value, tick, write, read = now
        memory = (tick * decay).exp() * memory + tick * write * value
        return memory.clone(), (memory * read).sum(dim=-1)

    empty = signal.new_zeros(*signal.shape[1:], decay.size(1))
    steps = signal[..., None], ticks[..., None], *(factor[:, :, None] for factor in factors)
    return scan(step, empty, steps)[1]


def joined_gates(inputs: Tensor, hidden: Tensor, w: Tensor, shift: Tensor) -> Tensor:
    def step(hidden: Tensor, x: Tensor) -> Any:
        retain, candidate = F.linear(torch.cat([x, hidden], dim=1), w, shift).chunk(2, dim=1)
        hidden = candidate.tanh().lerp(hidden, retain.sigmoid())
        return hidden, hidden.clone()

    return scan(step, hidden, inputs.transpose(0, 1))[1].transpose(0, 1)


def envelope(sound: Tensor, rise: Tensor, fall: Tensor) -> Tensor:
    def step(loudness: Tensor, frame: Tensor) -> Any:
        change = frame.abs() - loudness
        loudness = loudness + torch.where(change > 0, rise, fall) * change
        return loudness, loudness.clone()

    return scan(step, torch.zeros_like(rise), sound)[1]
