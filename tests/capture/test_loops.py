"""Loops in many styles stay rolled, and give eager's results and gradients at every length."""

import collections
import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import pytest
import torch
from torch import nn

import autodiff
from tests.capture.scenarios import kinds
from tests.oracle import assert_like_eager, leaf

ROLLED, UNROLLED = [], []


def rolled(function):
    ROLLED.append(function)
    return function


def unrolled(function):
    UNROLLED.append(function)
    return function


class Pair(NamedTuple):
    fast: torch.Tensor
    slow: torch.Tensor


@dataclasses.dataclass
class Particle:
    position: torch.Tensor
    age: int = 0


@rolled
def over_a_tensor(xs, w):
    h = torch.zeros(3)
    for x in xs:
        h = (h * w + x).tanh()
    return h


@rolled
def backwards_with_insert(xs, w):
    h, out = w, []
    for t in reversed(range(len(xs))):
        h = h.sin() + xs[t]
        out.insert(0, h)
    return torch.stack(out)


@rolled
def fills_a_list_from_its_own_items(xs, w):
    forward, backward = [None] * len(xs), [None for _ in range(len(xs) + 1)]
    backward[-1] = w
    for t in range(len(xs)):
        forward[t] = xs[0] * w if t == 0 else (forward[t - 1] * w + xs[t]).tanh()
    for t in reversed(range(len(xs))):
        backward[t] = (backward[t + 1] * xs[t] + backward[-1]).sin()
    return torch.stack(forward), torch.stack(backward), backward[0]


@rolled
def prepends_by_rebinding(xs, w):
    out = []
    for x in xs:
        w = w.sin() + x
        out = [w] + out  # noqa: RUF005
    return torch.stack(out)


@rolled
def fresh_state_is_written_in_place(xs, w):
    recent = torch.zeros(2, 3)
    for x in xs:
        y = (recent.sum(0) * w + x).tanh()
        recent = recent.roll(1, 0)
        recent[0] = y
    return recent


@rolled
def ring_of_tensors(xs, w):
    ring = [torch.zeros(3)] * 3
    for t, x in enumerate(xs):
        ring[t % 3] = (ring[t % 3] * w + x).tanh()
    return torch.stack(ring)


@rolled
def ring_with_a_pointer(xs, w):
    ring, at = [w, w * 2, w * 3], 0
    for x in xs:
        ring[at] = (ring[at - 1] * ring[at] + x).tanh()
        at += 1
        if at == 3:
            at = 0
    return ring


@rolled
def updates_a_list_where_it_stands(xs, w):
    items = [x * w for x in xs]
    for t in range(len(items) - 2, -1, -1):
        items[t] = items[t] + items[t + 1].sin()
    for t in range(1, len(items)):
        items[t] = items[t] * items[t - 1].cos()
    return torch.stack(items)


@rolled
def reads_back_from_the_front(xs, w):
    out = [w, w * 2]
    for x in xs:
        out.insert(0, (out[0] * x - out[1] + out[-1]).tanh())
    return torch.stack(out)


@rolled
def revises_what_it_appended(xs, w):
    out, mirrored = [w], [None] * len(xs)
    for t, x in enumerate(xs, 1):
        out.append(x * w)
        out[-1] = (out[-1] + out[-2]).tanh()
        mirrored[-t] = out[-1] * 2
    return torch.stack(out), torch.stack(mirrored)


@rolled
def negative_stride(xs, w):
    for t in range(len(xs) - 1, -1, -2):
        w = w.cos() * xs[t] + t
    return w, t


@rolled
def zipped_and_enumerated(xs, w):
    for i, (a, b) in enumerate(zip(xs, xs[1:] * 2, strict=False), start=1):
        w = w + a * b / i
    return w


@rolled
def state_starts_as_none(xs, w):
    state = None
    for x in xs.unbind(0):
        state = Pair(x, x * w) if state is None else Pair(state.slow * x, state.fast + w)
    return state


@rolled
def special_first_step(xs, w):
    for t in range(xs.shape[0]):
        if t == 0:
            h = xs[0] * w
        else:
            h = h.tanh() + xs[t]
    return h


@rolled
def special_last_step(xs, w):
    h = w
    for t in range(len(xs)):
        h = h * xs[t]
        if t == len(xs) - 1:
            h = h.sum()
    return h


@rolled
def every_third_step(xs, w):
    kept = []
    for t, x in enumerate(xs):
        w = w.tanh() + x
        if t % 3 == 0:
            kept.append(w)
    return torch.stack(kept), len(kept)


@rolled
def state_in_a_dict_and_a_dataclass(xs, w):
    state = {"particle": Particle(w), "steps": 0}
    for x in xs:
        particle = state["particle"]
        particle.position = particle.position * 0.5 + x
        particle.age += 2
        state["steps"] += 1
    return state["particle"].position / state["steps"], state["particle"].age


@rolled
def state_in_a_closure(xs, w):
    total = w

    def add(x):
        nonlocal total
        total = total * 0.9 + x

    for x in xs:
        add(x)
    return total


@rolled
def in_place_sum(xs, w):
    total = 0
    for x in xs:
        total += x * w
    return total


@rolled
def in_place_then_replaced(xs, w):
    h = w * 1
    for x in xs:
        h += x
        h = h.sin()
    return h


@rolled
def buffer_written_by_index(xs, w):
    out = torch.zeros(len(xs) + 1, 3)
    for t in range(len(xs)):
        out[t + 1] = out[t].clone() * w + xs[t]
    return out


@rolled
def list_made_in_advance(xs, w):
    out = [None] * len(xs)
    for t in range(len(xs)):
        w = w.tanh() * xs[t]
        out[t] = w
    return torch.stack(out, 1)


@rolled
def read_back_from_the_end(xs, w):
    ys = [w, w * 2]
    for x in xs:
        ys.append(0.5 * ys[-1] - 0.2 * ys[-2] + x)
    return torch.stack(ys[2:])


@rolled
def read_back_by_index(xs, w):
    ys = [w]
    for t in range(len(xs)):
        ys.append(ys[t].sin() + xs[t])
    return torch.cat(ys), ys[-1], ys[0]


@rolled
def read_back_if_any(xs, w):
    ys = []
    for x in xs:
        ys.append(x + (ys[-1] if ys else w).tanh())
    return sum(ys)


@rolled
def grown_by_cat(xs, w):
    out = torch.empty(0, 3)
    for x in xs:
        w = w.cos() + x
        out = torch.cat([out, w[None]])
    return out


@rolled
def records_handed_to_the_next_loop(xs, w):
    records = []
    for t, x in enumerate(xs):
        w = w.tanh() + x
        records.append((w, x * 2, t))
    total = torch.zeros(3)
    for h, doubled, t in reversed(records):
        total = total * 0.5 + h * doubled * t
    return total


@rolled
def transposed_records(xs, w):
    first, second = zip(*[(x * w, x + w) for x in xs], strict=True)
    return torch.stack(first) * torch.stack(second)


@rolled
def lists_in_a_defaultdict(xs, w):
    log = collections.defaultdict(list)
    for x in xs:
        w = w.sin() + x
        log["w"].append(w)
        log["size"].append(w.sum())
    return {name: torch.stack(values) for name, values in log.items()}


@rolled
def list_returned(xs, w):
    return [x * w for x in xs], [Pair(x + w, x.sin()) for x in xs]


@rolled
def list_indexed_by_the_next_loop(xs, w):
    forward = [x * w for x in xs]
    h = torch.zeros(3)
    for t in range(len(forward) - 1, -1, -1):
        h = h.tanh() + forward[t]
    return h


@rolled
def two_appends_a_step(xs, w):
    out = []
    for x in xs:
        out.extend([x * w, x + w])
    return torch.stack(out)


@rolled
def nested(xs, w):
    out = []
    for x in xs:
        for k in range(4):
            w = (w + x / (k + 1)).tanh()
            out.append(w)
    return torch.stack(out)


@rolled
def triangular(xs, w):
    for i in range(len(xs)):
        for j in range(i):
            w = (w + xs[i] * xs[j]).tanh()
    return w * 1


@rolled
def over_layers_inside(xs, w):
    states = [w, w * 2]
    for x in xs:
        for layer in range(2):
            x = states[layer] = (states[layer] + x).tanh()
    return states


@rolled
def sliding_window(xs, w):
    window = collections.deque([w, w], maxlen=2)
    for x in xs:
        window.append(window[0] * 0.5 + window[1].sin() + x)
    return window[-1]


@rolled
def python_floats(xs, w):
    time, step = 0.0, 0.1
    for x in xs:
        w = w + step * math.cos(time) * x
        time += step
        step = min(step * 1.5, 0.3)
    return w, time


@rolled
def items_collected(xs, w):
    sizes = []
    for x in xs:
        w = w * 0.5 + x
        sizes.append(w.sum().item())
    return w, sizes, sum(sizes), torch.tensor(sizes)


@rolled
def counted_while(xs, w):
    t, out = 0, []
    while t < len(xs):
        w = w.tanh() + xs[t]
        out.append(w)
        t += 1
    return torch.stack(out), t


@rolled
def while_true_with_a_list(xs, w):
    h, out = xs.abs().sum(0) + 4, []
    while True:
        h = h * 0.5 + 0.01 * w
        out.append(h)
        if h.max() < 1:
            break
    return torch.stack(out)


@rolled
def continue_and_else(xs, w):
    for x in xs:
        if x[0] < 0:
            continue
        w = w + x
        if w.sum() > 3:
            break
    else:
        w = -w
    return w * 1


@rolled
def early_return(xs, w):
    for t, x in enumerate(xs):
        w = w + x.abs()
        if w.sum() > 6:
            return w * 2, t
    return w, -1


@rolled
def break_before_append(xs, w):
    out = [w]
    for x in xs:
        if x.sum() > 1.5:
            break
        out.append(x * w)
    return torch.stack(out)


@rolled
def sum_of_some_steps(xs, w):
    total, seen = 0.0, 0
    for x in xs:
        if x[0] > 0 and not x[1] > 2:
            total = total + x * w
            seen += 1
    return total / max(seen, 1) + w


@rolled
def best_so_far(xs, w):
    best = None
    for x in xs:
        score = (x * w).sum()
        if best is None or score > best:
            best = score
    return best


@rolled
def split_into_steps(xs, w):
    out = []
    for x in xs.repeat(3, 1).split(1):
        w = w.tanh() + x[0]
        out.append(w)
    return torch.stack(out)


@rolled
def count_from_data(xs, w):
    for _ in range(int((xs[:, 0] > 0).sum())):
        w = w.sin() + 1
    return w * 1


@rolled
def generator_summed(xs, w):
    return sum((x * w).sum() for x in xs) / len(xs)


@rolled
def endless_generator_left_by_its_consumer(xs, w):
    def halvings(h):
        while True:
            h = h * 0.5 + 0.01 * w
            yield h

    for h in halvings(xs.abs().sum(0) + 4):
        if h.max() < 1:
            break
    return h


@rolled
def lazy_pipeline(xs, w):
    scaled = (x * w for x in xs)
    for a, b in zip(scaled, map(torch.sin, xs), strict=True):
        w = w * 0.5 + a * b
    return w


@rolled
def reduce_and_accumulate(xs, w):
    states = list(itertools.accumulate(xs, lambda h, x: h.tanh() + x, initial=w))
    return functools.reduce(lambda total, h: total * 0.5 + h, states)


@rolled
def pairs_and_products(xs, w):
    for a, b in itertools.pairwise(xs):
        w = w.tanh() + a * b
    for t, k in itertools.product(range(len(xs)), range(3)):
        w = w.sin() + xs[t, k]
    return w


@rolled
def prepended_by_rebinding(xs, w):
    returns, later = [], 0
    for t in reversed(range(len(xs))):
        later = xs[t] * w + 0.9 * later
        returns = [later, *returns]
    return torch.stack(returns)


@rolled
def read_back_from_a_growing_cat(xs, w):
    out = w[None]
    for x in xs:
        out = torch.cat([out, (out[-1].tanh() + x)[None]])
    return out


@rolled
def first_item_taken_by_next(xs, w):
    items = iter(xs)
    h = next(items) * w
    for x in items:
        h = h.tanh() + x
    return h


@rolled
def idle_first_step(xs, w):
    t = 0
    while t < len(xs):
        if t % 2:
            w = w.tanh() + xs[t]
        t += 1
    return w * 1


@rolled
def generator_reads_what_the_body_writes(xs, w):
    total = 0
    for (y,) in zip(x * w for x in xs):
        total, w = total + y, y.tanh()
    return total


@unrolled
def attends_to_its_history(xs, w):
    ys = [w]
    for x in xs:
        ys.append(torch.stack(ys).mean(0) + x)
    return ys[-1]


@unrolled
def lists_one_tensor_that_changes(xs, w):
    h, out = w * 1, []
    for x in xs:
        h += x
        out.append(h)
    return torch.stack(out)


@unrolled
def last_item_changed_afterwards(xs, w):
    out = []
    for x in xs:
        w = w + x
        out.append(w)
    w *= 2
    return torch.stack(out)


@unrolled
def record_changed_by_the_next_step(xs, w):
    particle, history = Particle(w), []
    for x in xs:
        particle.position = particle.position + x
        particle = Particle(particle.position * 2)
        history.append(particle)
    return torch.stack([p.position for p in history])


@unrolled
def growing_slice(xs, w):
    for t in range(len(xs)):
        w = w + xs[: t + 1].mean(0)
    return w


@unrolled
def shared_iterator(xs, w):
    scales = itertools.count(1)
    for x in xs:
        w = w + x * next(scales)
    return w


@rolled
def generator_function(xs, w):
    def states(h):
        for x in xs:
            h = h.tanh() + x
            yield h

    return torch.stack(list(states(w)))


@unrolled
def carried_int_picks_a_dimension(xs, w):
    dim = 0
    for x in xs:
        w, dim = w + x, 1 - dim
    return torch.outer(w, w.sin()).sum(dim)


def check_lengths(function, lengths):
    compiled = autodiff.jit(function, strict=True)
    for length in lengths:
        args = leaf(length, 3), leaf(3)
        assert_like_eager(function, args, compiled=compiled)
    return compiled


@pytest.mark.parametrize("function", ROLLED)
def test_rolled(function):
    compiled = check_lengths(function, (6, 9, 7))
    assert compiled.compilations <= 2
    assert all(loop.rolled for loop in compiled.explain(leaf(8, 3), leaf(3)).loops)
    short, long = (kinds(function, leaf(n, 3), leaf(3)) for n in (40, 400))
    assert "prim::Loop" in short
    assert len(short) == len(long)


@pytest.mark.parametrize("function", UNROLLED)
def test_right_even_if_unrolled(function):
    check_lengths(function, (4, 5))


@pytest.mark.parametrize("function", [over_a_tensor, state_starts_as_none, read_back_by_index])
def test_lengths_from_one_to_fifty_compile_three_times_at_most(function):
    assert check_lengths(function, range(1, 51)).compilations <= 3


def test_loop_that_data_makes_shorter_than_its_peeled_step():
    def halve(x):
        total, last = 0, None
        while x.norm() > 1:
            x = x * 0.5
            total, last = total + x, x
        return total, last

    compiled = autodiff.jit(halve, strict=True)
    for scale in (5.0, 0.01, 40.0, 0.02):
        assert_like_eager(halve, [leaf(3) * scale], compiled=compiled)
    assert compiled.compilations == 2


def test_list_that_data_leaves_empty():
    def positives(xs):
        return [x * 2 for x in xs if x > 0]

    summed = autodiff.jit(lambda xs: sum(positives(xs)), strict=True)
    stacked = autodiff.jit(lambda xs: torch.stack(positives(xs)), strict=True)
    assert summed(torch.ones(5)).item() == stacked(torch.ones(5)).sum().item() == 10
    assert type(summed(-torch.ones(5))) is int
    with pytest.raises(RuntimeError, match="non-empty"):
        stacked(-torch.ones(5))


def gains_a_dimension(x, n):
    for _ in range(n):
        x = x.unsqueeze(-1) * 2
    return x


def test_long_unrolled_loop_warns_with_its_line_and_variable():
    line = gains_a_dimension.__code__.co_firstlineno + 1
    message = rf"test_loops.py:{line}: this loop is unrolled 33 times: `x`"
    with pytest.warns(UserWarning, match=message):
        autodiff.jit(gains_a_dimension)(torch.ones(1), 33)
    with pytest.raises(autodiff.CompileError, match=message):
        autodiff.jit(gains_a_dimension, strict=True)(torch.ones(1), 33)
    (loop,) = autodiff.jit(gains_a_dimension).explain(torch.ones(1), 5).loops
    assert (loop.line, loop.rolled) == (line, False)


def test_state_on_a_module_is_carried_and_kept():
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = nn.Parameter(torch.tensor(0.5))
            self.level, self.calls, self.trace = None, 0, []

        def forward(self, xs):
            self.level = None
            for x in xs:
                self.level = x if self.level is None else self.level * self.rate + x
                self.calls += 1
                self.trace.append(self.level.detach())
            return self.level

    eager, model = Leaky(), Leaky()
    compiled = autodiff.jit(model, strict=True)
    for length in (4, 5, 6, 7):
        xs = torch.randn(length, 2)
        torch.testing.assert_close(compiled(xs), eager(xs))
    assert model.calls == eager.calls
    torch.testing.assert_close([model.level, *model.trace], [eager.level, *eager.trace])
    assert compiled.compilations == 2
