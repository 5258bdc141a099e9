"""Loops that keep their state in many kinds of place."""

import dataclasses
import math
from typing import NamedTuple

import torch


class Pair(NamedTuple):
    fast: torch.Tensor
    slow: torch.Tensor


@dataclasses.dataclass
class Particle:
    position: torch.Tensor
    age: int = 0


def fresh_state_is_written_in_place(xs, w):
    recent = torch.zeros(2, 3)
    for x in xs:
        y = (recent.sum(0) * w + x).tanh()
        recent = recent.roll(1, 0)
        recent[0] = y
    return recent


def state_starts_as_none(xs, w):
    state = None
    for x in xs.unbind(0):
        state = Pair(x, x * w) if state is None else Pair(state.slow * x, state.fast + w)
    return state


def special_first_step(xs, w):
    for t in range(xs.shape[0]):
        if t == 0:
            h = xs[0] * w
        else:
            h = h.tanh() + xs[t]
    return h


def special_last_step(xs, w):
    h = w
    for t in range(len(xs)):
        h = h * xs[t]
        if t == len(xs) - 1:
            h = h.sum()
    return h


def state_in_a_dict_and_a_dataclass(xs, w):
    state = {"particle": Particle(w), "steps": 0}
    for x in xs:
        particle = state["particle"]
        particle.position = particle.position * 0.5 + x
        particle.age += 2
        state["steps"] += 1
    return state["particle"].position / state["steps"], state["particle"].age


def state_in_a_closure(xs, w):
    total = w

    def add(x):
        nonlocal total
        total = total * 0.9 + x

    for x in xs:
        add(x)
    return total


def in_place_sum(xs, w):
    total = 0
    for x in xs:
        total += x * w
    return total


def in_place_then_replaced(xs, w):
    h = w * 1
    for x in xs:
        h += x
        h = h.sin()
    return h


def buffer_written_by_index(xs, w):
    out = torch.zeros(len(xs) + 1, 3)
    for t in range(len(xs)):
        out[t + 1] = out[t].clone() * w + xs[t]
    return out


def over_layers_inside(xs, w):
    states = [w, w * 2]
    for x in xs:
        for layer in range(2):
            x = states[layer] = (states[layer] + x).tanh()
    return states


def python_floats(xs, w):
    time, step = 0.0, 0.1
    for x in xs:
        w = w + step * math.cos(time) * x
        time += step
        step = min(step * 1.5, 0.3)
    return w, time


def sum_of_some_steps(xs, w):
    total, seen = 0.0, 0
    for x in xs:
        if x[0] > 0 and not x[1] > 2:
            total = total + x * w
            seen += 1
    return total / max(seen, 1) + w


def best_so_far(xs, w):
    best = None
    for x in xs:
        score = (x * w).sum()
        if best is None or score > best:
            best = score
    return best
