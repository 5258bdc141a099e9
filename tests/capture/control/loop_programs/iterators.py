"""Loops over Python's iterators and generators."""

import functools
import itertools

import torch


def over_a_tensor(xs, w):
    h = torch.zeros(3)
    for x in xs:
        h = (h * w + x).tanh()
    return h


def negative_stride(xs, w):
    for t in range(len(xs) - 1, -1, -2):
        w = w.cos() * xs[t] + t
    return w, t


def zipped_and_enumerated(xs, w):
    for i, (a, b) in enumerate(zip(xs, xs[1:] * 2, strict=False), start=1):
        w = w + a * b / i
    return w


def split_into_steps(xs, w):
    out = []
    for x in xs.repeat(3, 1).split(1):
        w = w.tanh() + x[0]
        out.append(w)
    return torch.stack(out)


def generator_summed(xs, w):
    return sum((x * w).sum() for x in xs) / len(xs)


def endless_generator_left_by_its_consumer(xs, w):
    def halvings(h):
        while True:
            h = h * 0.5 + 0.01 * w
            yield h

    for h in halvings(xs.abs().sum(0) + 4):
        if h.max() < 1:
            break
    return h


def lazy_pipeline(xs, w):
    scaled = (x * w for x in xs)
    for a, b in zip(scaled, map(torch.sin, xs), strict=True):
        w = w * 0.5 + a * b
    return w


def reduce_and_accumulate(xs, w):
    states = list(itertools.accumulate(xs, lambda h, x: h.tanh() + x, initial=w))
    return functools.reduce(lambda total, h: total * 0.5 + h, states)


def pairs_and_products(xs, w):
    for a, b in itertools.pairwise(xs):
        w = w.tanh() + a * b
    for t, k in itertools.product(range(len(xs)), range(3)):
        w = w.sin() + xs[t, k]
    return w


def first_item_taken_by_next(xs, w):
    items = iter(xs)
    h = next(items) * w
    for x in items:
        h = h.tanh() + x
    return h


def generator_reads_what_the_body_writes(xs, w):
    total = 0
    for (y,) in zip(x * w for x in xs):
        total, w = total + y, y.tanh()
    return total


def generator_function(xs, w):
    def states(h):
        for x in xs:
            h = h.tanh() + x
            yield h

    return torch.stack(list(states(w)))
