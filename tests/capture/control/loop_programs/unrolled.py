"""Loops that cannot be rolled, and must be right all the same."""

import dataclasses
import itertools

import torch


@dataclasses.dataclass
class Particle:
    position: torch.Tensor
    age: int = 0


def attends_to_its_history(xs, w):
    ys = [w]
    for x in xs:
        ys.append(torch.stack(ys).mean(0) + x)
    return ys[-1]


def lists_one_tensor_that_changes(xs, w):
    h, out = w * 1, []
    for x in xs:
        h += x
        out.append(h)
    return torch.stack(out)


def last_item_changed_afterwards(xs, w):
    out = []
    for x in xs:
        w = w + x
        out.append(w)
    w *= 2
    return torch.stack(out)


def record_changed_by_the_next_step(xs, w):
    particle, history = Particle(w), []
    for x in xs:
        particle.position = particle.position + x
        particle = Particle(particle.position * 2)
        history.append(particle)
    return torch.stack([p.position for p in history])


def growing_slice(xs, w):
    for t in range(len(xs)):
        w = w + xs[: t + 1].mean(0)
    return w


def shared_iterator(xs, w):
    scales = itertools.count(1)
    for x in xs:
        w = w + x * next(scales)
    return w


def carried_int_picks_a_dimension(xs, w):
    dim = 0
    for x in xs:
        w, dim = w + x, 1 - dim
    return torch.outer(w, w.sin()).sum(dim)
