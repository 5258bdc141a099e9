"""Python's own semantics: generators, early exits, containers changed in flight, and numbers."""

import functools
import itertools
import math

import numpy as np

from tests.fuzz.families import family, provide
from tests.fuzz.generator import choices, indented, named


def running(h, rows):
    """Yields one tensor again and again, changed in place."""
    for row in rows:
        h.mul_(0.5).add_(row.mean())
        yield h


def decaying(h, notes):
    while True:
        h = (h * 0.7).tanh()
        notes.append(h.sum())
        yield h


def guarded(h, rows, notes):
    """The `try` keeps this one from being rolled."""
    for row in rows:
        try:
            h = h.tanh() + row.mean()
        finally:
            notes.append(len(row))
        yield h


def noted(x, notes):
    notes.append(x.sum())
    return x


class Cell:
    state, gain, steps = None, 0.5, 0

    def advance(self, x):
        self.state = x * 1 if self.state is None else (self.state * self.gain + x).tanh()
        self.steps += 1
        return self.state


provide(running=running, decaying=decaying, guarded=guarded, noted=noted, Cell=Cell)
provide(itertools=itertools, functools=functools, math=math, np=np, TIMES=np.linspace(-1, 2, 12))

# IT is an iterable of tensors, U one of its items, and N a new tensor.
SOURCES = """
    s | list(s) | [U * 2 for U in s] | (noted(U, log) for U in s) | running(x + 0.5, s)
    guarded(x, s, log) | itertools.islice(decaying(x, log), len(s)) | map(Cell().advance, s)
    (U for _, U in zip(range(len(s)), decaying(x, log))) | reversed([x, x * 2, x.sin()])
"""
ADAPTERS = """
    (U.tanh() for U in IT) | (U for U in IT if U.sum() > c) | filter(lambda U: U.mean() < c, IT)
    (U * n for n, U in enumerate(IT, k)) | map(torch.sin, IT) | itertools.islice(IT, k + 1)
    (U for U, _ in zip(IT, s[1:])) | (U for _, U in zip(s[1:], IT)) | itertools.accumulate(IT)
    itertools.takewhile(lambda U: U.sum() < 2, IT) | itertools.chain(IT, [y]) | iter(IT)
    (U + n for U in IT for n in range(2)) | (U - V for U, V in itertools.pairwise(IT))
"""
CONSUMERS = """
    N = sum(IT, y.sum()) | N = torch.stack([*IT]) | N = torch.stack(list(IT)).sum(0)
    N = y * any(U.sum() > c for U in IT) | N = y + all(U.mean() < 0.4 for U in IT)
    N = next((U for U in IT if U.sum() > c), y) * 1 | N = max(U.sum() for U in IT) * 1
    N = min(IT, key=torch.sum, default=y) * 1 | N = y * sum(U.mean().item() > c for U in IT)
    N = functools.reduce(lambda U, V: U.tanh() + V, IT) * 1
"""
# N is the state, U the step's tensor, R a list with a row for each step, and D a dict.
STEPS = """
    N = N * 0.5 + U.sum() | log.append(N.sum()) | box.count += 1 | box.last = U.sum() * N
    D["seen"] = D.get("seen", N) + U.mean() | N = N + ("seen" in D) | D = dict(D, at=t)
    D["at"] = D["at"] + 1; D = dict(D) | N = N + getattr(box, "extra", 0.25) | box.extra = N.sum()
    R[t] = R[t] * N.mean() | R[(t + 1) % len(R)] = U.tanh() | N = N + R[t - 1].mean()
    N = N * 0.5 + float(NUMBER) | N = N * 0.5 + NUMBER | log.append(NUMBER)
"""
NUMBERS = """
    np.exp(-t / 4) | TIMES[t] * t | ~(TIMES[t] > 0.3) | int(math.log(t + 1, 2)) | t in {1, 4}
    math.floor(3 * math.cos(math.pi * t / 3)) | math.comb(t, 2) | {0: 0.5, 2: 1.5}.get(t, 1.0)
    np.int64(t) // 2 - 1 | round(t / 3, 1) | TIMES[t] < U.sum().item() | (t - 2) % 3 << k
"""
TESTS = "U.sum() > c | N.mean() < c | t % 2 == 1 | t == 2 | TIMES[t] > -0.5"


def _pick(writer, table):
    return writer.chance.choice(choices(table))


def _iterable(writer):
    source = _pick(writer, SOURCES)
    for _ in range(writer.chance.randrange(3)):
        source = _pick(writer, ADAPTERS).replace("IT", source)
    return source


@family(weight=2, deepest=1)
def pipeline(writer, depth):
    for _ in range(3):
        name = writer.fresh()
        line = writer.fill(_pick(writer, CONSUMERS).replace("IT", _iterable(writer)))
        if writer.add([named(line, N=name)], [name]):
            return


@family(weight=3, deepest=0)
def walk(writer, depth):
    """A loop over an iterator, whose steps change objects, and may leave early."""
    chance = writer.chance
    for _ in range(3):
        names = {hole: writer.fresh(stem) for hole, stem in zip("NRDU", "hrdu", strict=True)}
        body = []
        for _ in range(chance.randint(1, 4)):
            lines = (
                _pick(writer, STEPS).replace("NUMBER", f"({_pick(writer, NUMBERS)})").split("; ")
            )
            lines += chance.choice([[], [], [], ["break"], ["continue"]])
            if lines[-1] in ("break", "continue") or chance.random() < 0.3:
                lines = [f"if {_pick(writer, TESTS)}:", *indented(lines)]
            body += lines
        head = ["N = x * 0.5", "R = [V * 1 for V in s]", 'D = {"at": 0}']
        head.append(f"for t, U in enumerate({chance.choice(['R', 's', _iterable(writer)])}):")
        tail = ["N = N + R[-1].sum()", "log.append(dict(D))"][: chance.randrange(3)]
        text = writer.fill("\n".join([*head, *indented(body), *tail]), t=writer.fresh("t"))
        if writer.add(named(text, **names).splitlines(), [names["N"]]):
            return
