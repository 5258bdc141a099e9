"""Nested loops, and loops that data ends or cuts short."""

import torch


def nested(xs, w):
    out = []
    for x in xs:
        for k in range(4):
            w = (w + x / (k + 1)).tanh()
            out.append(w)
    return torch.stack(out)


def triangular(xs, w):
    for i in range(len(xs)):
        for j in range(i):
            w = (w + xs[i] * xs[j]).tanh()
    return w * 1


def counted_while(xs, w):
    t, out = 0, []
    while t < len(xs):
        w = w.tanh() + xs[t]
        out.append(w)
        t += 1
    return torch.stack(out), t


def while_true_with_a_list(xs, w):
    h, out = xs.abs().sum(0) + 4, []
    while True:
        h = h * 0.5 + 0.01 * w
        out.append(h)
        if h.max() < 1:
            break
    return torch.stack(out)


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


def early_return(xs, w):
    for t, x in enumerate(xs):
        w = w + x.abs()
        if w.sum() > 6:
            return w * 2, t
    return w, -1


def break_before_append(xs, w):
    out = [w]
    for x in xs:
        if x.sum() > 1.5:
            break
        out.append(x * w)
    return torch.stack(out)


def count_from_data(xs, w):
    for _ in range(int((xs[:, 0] > 0).sum())):
        w = w.sin() + 1
    return w * 1


def idle_first_step(xs, w):
    t = 0
    while t < len(xs):
        if t % 2:
            w = w.tanh() + xs[t]
        t += 1
    return w * 1
