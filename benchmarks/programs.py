"""The timed programs, in plain PyTorch. They keep to what TorchScript can also compile."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def lstm_update(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    admit, retain, candidate, reveal = gates.chunk(4, dim=1)
    cell = retain.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return reveal.sigmoid() * cell.tanh(), cell


def lstm_cell(
    x: Tensor, hidden: Tensor, cell: Tensor, w: Tensor, u: Tensor, bw: Tensor, bu: Tensor
) -> tuple[Tensor, Tensor]:
    return lstm_update(x @ w.t() + hidden @ u.t() + bw + bu, cell)


def milstm_cell(
    x: Tensor,
    hidden: Tensor,
    cell: Tensor,
    w: Tensor,
    u: Tensor,
    both: Tensor,
    outer: Tensor,
    inner: Tensor,
    shift: Tensor,
) -> tuple[Tensor, Tensor]:
    seen, recalled = x @ w.t(), hidden @ u.t()
    return lstm_update(both * seen * recalled + outer * seen + inner * recalled + shift, cell)


def gated_gelu(x: Tensor, gate: Tensor, shift: Tensor, gain: Tensor) -> Tensor:
    z = x + shift
    bend = torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z))
    return 0.5 * z * (bend + 1.0) * gate.sigmoid() * gain + x


def norm_softmax(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    offset = x - x.mean(dim=-1, keepdim=True)
    spread = (offset * offset).mean(dim=-1, keepdim=True)
    return (offset * (spread + 1e-5).rsqrt() * gain + shift).log_softmax(dim=-1)


def box_loss(guess: Tensor, truth: Tensor) -> Tensor:
    """One minus the intersection over union of boxes given as corner and extent."""
    near = torch.maximum(guess[:, :2], truth[:, :2])
    far = torch.minimum(guess[:, :2] + guess[:, 2:], truth[:, :2] + truth[:, 2:])
    extent = torch.clamp(far - near, min=0.0)
    common = extent[:, 0] * extent[:, 1]
    either = guess[:, 2] * guess[:, 3] + truth[:, 2] * truth[:, 3] - common
    return torch.mean(1.0 - common / (either + 1e-6))


def transformer_block(
    x: Tensor,
    gain1: Tensor,
    shift1: Tensor,
    project: Tensor,
    merge: Tensor,
    gain2: Tensor,
    shift2: Tensor,
    widen: Tensor,
    narrow: Tensor,
) -> Tensor:
    sequences, tokens, width = x.size(0), x.size(1), x.size(2)
    head = width // 4
    packed = F.linear(F.layer_norm(x, [width], gain1, shift1), project)
    query, key, value = packed.view(sequences, tokens, 3, 4, head).permute(2, 0, 3, 1, 4).unbind(0)
    attention = (query @ key.transpose(2, 3) / math.sqrt(head)).softmax(dim=-1)
    x = x + F.linear((attention @ value).transpose(1, 2).reshape(sequences, tokens, width), merge)
    hidden = F.gelu(F.linear(F.layer_norm(x, [width], gain2, shift2), widen))
    return x + F.linear(hidden, narrow)


def lstm_sequence(
    inputs: Tensor, hidden: Tensor, cell: Tensor, w: Tensor, u: Tensor, bw: Tensor, bu: Tensor
) -> tuple[Tensor, Tensor]:
    history = []
    for step in range(len(inputs)):
        hidden, cell = lstm_cell(inputs[step], hidden, cell, w, u, bw, bu)
        history.append(hidden)
    return torch.stack(history), cell


def layernorm_lstm(
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    w: Tensor,
    u: Tensor,
    gain_w: Tensor,
    gain_u: Tensor,
    gain_cell: Tensor,
    shift: Tensor,
) -> tuple[Tensor, Tensor]:
    history = []
    for x in inputs.unbind(0):
        seen = F.layer_norm(F.linear(x, w), [len(w)], gain_w, shift)
        recalled = F.layer_norm(F.linear(hidden, u), [len(u)], gain_u)
        admit, retain, candidate, reveal = (seen + recalled).chunk(4, dim=1)
        cell = retain.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        hidden = reveal.sigmoid() * torch.tanh(F.layer_norm(cell, [len(gain_cell)], gain_cell))
        history.append(hidden)
    return torch.stack(history), cell


def torque(theta: Tensor, omega: Tensor, arm: Tensor, friction: Tensor) -> Tensor:
    return -9.81 / arm * theta.sin() - friction * omega


def pendulum(
    theta: Tensor, omega: Tensor, arm: Tensor, friction: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """The midpoint rule."""
    tick = 0.01
    for _ in range(count):
        mid_theta = theta + tick / 2 * omega
        mid_omega = omega + tick / 2 * torque(theta, omega, arm, friction)
        theta = theta + tick * mid_omega
        omega = omega + tick * torque(mid_theta, mid_omega, arm, friction)
    return theta, omega


def crf_partition(unary: Tensor, pairwise: Tensor) -> Tensor:
    alpha = unary[0]
    for step in range(1, len(unary)):
        alpha = (alpha[:, :, None] + pairwise).logsumexp(dim=1) + unary[step]
    return alpha.logsumexp(dim=1)


def selective_scan(
    signal: Tensor, ticks: Tensor, decay: Tensor, write: Tensor, read: Tensor
) -> Tensor:
    memory = signal.new_zeros([signal.size(1), signal.size(2), decay.size(1)])
    readings = []
    for step in range(len(signal)):
        tick = ticks[step][:, :, None]
        drive = tick * write[step][:, None, :] * signal[step][:, :, None]
        memory = (tick * decay).exp() * memory + drive
        readings.append(torch.sum(memory * read[step][:, None, :], dim=-1))
    return torch.stack(readings)


def joined_gates(inputs: Tensor, hidden: Tensor, w: Tensor, shift: Tensor) -> Tensor:
    """A minimal gated unit, batch first, with one weight for the input and the state."""
    history = []
    for step in range(inputs.size(1)):
        joined = torch.cat([inputs[:, step], hidden], dim=1)
        retain, candidate = F.linear(joined, w, shift).chunk(2, dim=1)
        hidden = candidate.tanh().lerp(hidden, retain.sigmoid())
        history.append(hidden)
    return torch.stack(history, dim=1)


def envelope(sound: Tensor, rise: Tensor, fall: Tensor) -> Tensor:
    loudness = sound.new_zeros([sound.size(1)])
    curve = []
    for frame in sound.unbind(0):
        change = frame.abs() - loudness
        loudness = loudness + torch.where(change > 0, rise, fall) * change
        curve.append(loudness)
    return torch.stack(curve)


def three_ops(x: Tensor, y: Tensor) -> Tensor:
    """So small that only the cost of a call shows."""
    return (x * y).tanh() + x
