"""Plain loops, each beside the hand-written kernel that its field installs to avoid it.

A specialist's library is imported when it is called, so that the loops run without it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.programs import lstm_sequence
from benchmarks.spellings import trained


class Duel(NamedTuple):
    """Both functions take `args`, and give the same results."""

    loop: Callable[..., Any]
    specialist: Callable[..., Any]
    args: list[Any]


def _onednn(inputs: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Any:
    states = hidden[None], cell[None]
    history, _, last = torch.lstm(inputs, states, weights, True, 1, 0.0, True, False, False)
    return history, last[0]


def recurrent_layer() -> Duel:
    layer, data = torch.nn.LSTM(96, 96), torch.randn(152, 24, 96)
    return Duel(lstm_sequence, _onednn, trained(data[2:], data[0], data[1], *layer.parameters()))


def _transcription_loss(scores: Tensor, text: Tensor) -> Tensor:
    """CTC, with a row for the paths that end in each letter, and one for those in a blank."""
    log_probs, impossible = scores.log_softmax(dim=2), -1e30
    repeats = F.pad(text[:, 1:] == text[:, :-1], (1, 0), value=True)
    in_letter = scores.new_full(text.shape, impossible)
    in_blank = F.pad(in_letter, (1, 0), value=0.0)
    for frame in log_probs:
        after_letter = F.pad(in_letter, (1, 0), value=impossible)
        ways = in_letter, in_blank[:, :-1], after_letter[:, :-1].masked_fill(repeats, impossible)
        in_letter = torch.stack(ways).logsumexp(dim=0) + frame.gather(1, text)
        in_blank = torch.logaddexp(in_blank, after_letter) + frame[:, :1]
    return -torch.logaddexp(in_letter[:, -1], in_blank[:, -1])


def _ctc_loss(scores: Tensor, text: Tensor) -> Tensor:
    lengths = [[length] * len(text) for length in (len(scores), text.size(1))]
    return F.ctc_loss(scores.log_softmax(dim=2), text, *lengths, reduction="none")


def transcription() -> Duel:
    args = [*trained(torch.randn(500, 8, 29)), torch.randint(1, 29, (8, 120))]
    return Duel(_transcription_loss, _ctc_loss, args)


def _warping_cost(first: Tensor, second: Tensor) -> Tensor:
    """Soft dynamic time warping, with a temperature of 1."""
    distances = (first.unsqueeze(2) - second.unsqueeze(1)).pow(2).sum(3)
    pairs, rows, columns = distances.shape
    score = F.pad(distances.new_zeros(pairs, 1, 1), (0, columns, 0, rows), value=-math.inf)
    for i in range(rows):
        for j in range(columns):
            paths = torch.stack([score[:, i, j], score[:, i, j + 1], score[:, i + 1, j]], dim=1)
            score[:, i + 1, j + 1] = paths.logsumexp(dim=1) - distances[:, i, j]
    return -score[:, -1, -1]


def _pysdtw(first: Tensor, second: Tensor) -> Tensor:
    import pysdtw

    return pysdtw.SoftDTW(gamma=1.0, use_cuda=False)(first, second)


def warping(pairs: int, length: int) -> Duel:
    return Duel(_warping_cost, _pysdtw, trained(*torch.randn(2, pairs, length, 3)))


def _smoothed_gain(wanted: Tensor, level: Tensor, attack: Tensor, release: Tensor) -> Tensor:
    curve = torch.empty_like(wanted)
    for t in range(wanted.size(1)):
        level = level.lerp(wanted[:, t], torch.where(level > wanted[:, t], attack, release))
        curve[:, t] = level
    return curve


def _torchcomp(*args: Tensor) -> Tensor:
    import torchcomp

    return torchcomp.compressor_core(*args)


def gain_smoothing() -> Duel:
    level, attack, release = torch.rand(3, 32)
    args = trained(torch.rand(32, 32_768), level, 0.1 + attack / 5, 0.01 + release / 50)
    return Duel(_smoothed_gain, _torchcomp, args)


def _all_pole_filter(excitation: Tensor, coefficients: Tensor) -> Tensor:
    recent, voice = torch.zeros_like(coefficients[:, 0]), []
    for sample, taps in zip(excitation.unbind(1), coefficients.unbind(1), strict=True):
        voice.append(sample - (taps * recent).sum(1))
        recent = torch.cat([voice[-1][:, None], recent[:, :-1]], dim=1)
    return torch.stack(voice, dim=1)


def _torchlpc(*args: Tensor) -> Tensor:
    import torchlpc

    return torchlpc.sample_wise_lpc(*args)


def speech_synthesis() -> Duel:
    args = trained(torch.randn(16, 16_000), 0.03 * torch.randn(16, 16_000, 12))
    return Duel(_all_pole_filter, _torchlpc, args)


def _signature(path: Tensor) -> Tensor:
    """To the third level, by Horner's rule."""
    first = torch.zeros_like(path[:, 0])
    second = first[:, :, None] * first[:, None]
    third = second[..., None] * first[:, None, None]
    for t in range(path.size(1) - 1):
        move = path[:, t + 1] - path[:, t]
        inner = second + (first + move / 3)[:, :, None] * move[:, None] / 2
        third = third + inner[..., None] * move[:, None, None]
        second = second + (first + move / 2)[:, :, None] * move[:, None]
        first = first + move
    return torch.cat([first, second.flatten(1), third.flatten(1)], dim=1)


def _pysiglib(path: Tensor) -> Tensor:
    from pysiglib import torch_api

    return torch_api.sig(path, 3, n_jobs=torch.get_num_threads())


def path_signature() -> Duel:
    return Duel(_signature, _pysiglib, trained(torch.randn(96, 300, 5).cumsum(1) / 17))


def _fast_weights(
    query: Tensor, key: Tensor, value: Tensor, forget: Tensor, rate: Tensor
) -> Tensor:
    """The gated delta rule: each step of online regression, with decay."""
    weights, answers = key.new_zeros(len(key), key.size(2), key.size(3), value.size(3)), []
    for q, k, v, g, r in zip(
        *(x.unbind(1) for x in (query, key, value, forget, rate)), strict=True
    ):
        weights = g.exp()[..., None, None] * weights
        error = v[..., None, :] - k[..., None, :] @ weights
        weights = weights + k[..., None] * (r[..., None, None] * error)
        answers.append((q[..., None, :] @ weights).squeeze(2))
    return torch.stack(answers, dim=1) * key.size(3) ** -0.5


def _chunked_delta_rule(*args: Tensor) -> Tensor:
    from transformers.models.qwen3_next import modeling_qwen3_next

    return modeling_qwen3_next.torch_chunk_gated_delta_rule(*args)[0]


def linear_attention(heads: int, width: int) -> Duel:
    query, key, value = torch.randn(3, 2, 768, heads, width)
    forget, rate = torch.rand(2, 2, 768, heads)
    args = trained(F.normalize(query, dim=3), F.normalize(key, dim=3), value, -forget / 8, rate)
    return Duel(_fast_weights, _chunked_delta_rule, args)


_SPACING, _TICK = 4.0, 0.0005


def _echoes(speed: Tensor, pulse: Tensor, source: Tensor, sensors: Tensor) -> Tensor:
    """The acoustic wave equation in a closed box, to second order."""
    courant, shot = (speed * _TICK).square(), torch.arange(len(pulse))[:, None]
    pressure = previous = speed.new_zeros(len(pulse), *speed.shape)
    heard = []
    for push in pulse.unbind(2):
        heard.append(pressure[shot, sensors[:, :, 0], sensors[:, :, 1]])
        box = F.pad(pressure, (1, 1, 1, 1))
        around = box[:, :-2, 1:-1] + box[:, 2:, 1:-1] + box[:, 1:-1, :-2] + box[:, 1:-1, 2:]
        curvature = (around - 4 * pressure) / _SPACING**2
        curvature = curvature.index_put((shot, *source.unbind(2)), -push, accumulate=True)
        pressure, previous = 2 * pressure - previous + courant * curvature, pressure
    return torch.stack(heard, dim=2)


def _deepwave(speed: Tensor, pulse: Tensor, source: Tensor, sensors: Tensor) -> Tensor:
    import deepwave

    survey = {"source_amplitudes": pulse, "source_locations": source, "receiver_locations": sensors}
    return deepwave.scalar(speed, _SPACING, _TICK, **survey, accuracy=2, pml_width=0)[-1]


def acoustics() -> Duel:
    pulse = torch.sin(torch.arange(500) / 12) * torch.exp(-torch.arange(500) / 40)
    source = torch.tensor([[[30, 40]], [[60, 64]], [[90, 20]], [[64, 100]]])
    sensors = torch.stack([torch.full((32,), 50), torch.arange(0, 128, 4)], dim=1).repeat(4, 1, 1)
    medium = trained(1500 + 300 * torch.rand(128, 128), pulse.repeat(4, 1, 1))
    return Duel(_echoes, _deepwave, [*medium, source, sensors])


DUELS: dict[str, tuple[str, Callable[[], Duel]]] = {
    "recurrent_layer": ("oneDNN", recurrent_layer),
    "transcription": ("`ctc_loss`", transcription),
    "warping": ("pysdtw", partial(warping, 48, 80)),
    "warping_one_pair": ("pysdtw", partial(warping, 1, 700)),
    "gain_smoothing": ("torchcomp", gain_smoothing),
    "speech_synthesis": ("torchlpc", speech_synthesis),
    "path_signature": ("pySigLib", path_signature),
    "linear_attention": ("transformers", partial(linear_attention, 6, 48)),
    "linear_attention_wide": ("transformers", partial(linear_attention, 2, 128)),
    "acoustics": ("Deepwave", acoustics),
}
"""With each duel, who wrote the specialist."""
