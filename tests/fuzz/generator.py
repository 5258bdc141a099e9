"""Writes random programs. Each new statement is tried in eager, and kept only if it works."""

import dataclasses
import functools
import random
import re
import warnings

import torch

from tests.fuzz import families
from tests.fuzz.program import Input, Program

# x, y, z are tensors; d and e dimensions of x; c a number; k a small integer; t a loop's index.
POINTWISE = """
    x + y | x - y | x * y | x * y | x / (y.abs() + 1) | x * c | c - x | x + c | x / 4 | -x | x * x
    x.tanh() | x.sigmoid() | x.sin() | x.relu() | x.abs() | (-x * x).exp() | (x * x + 1).log()
    (x * x + 0.5).sqrt() | (x * x + 1).rsqrt() | x ** 2 | x ** 3 | torch.maximum(x, y)
    x.clamp(-0.7, 0.9) | torch.where(x > c, y, z) | torch.where(m, x, y) | x.masked_fill(m, c)
    x * m | torch.lerp(x, y, 0.3) | F.gelu(x) | F.silu(x) | F.softplus(x) | x.detach() * y
    x.clone() | torch.add(x, y, alpha=c) | x + torch.zeros_like(y) | x * torch.ones_like(y)
    (x > y).to(x.dtype) * z | x * x.size(d) | x * torch.arange(x.size(-1)) | torch.addcmul(x, y, z)
    torch.logaddexp(x, y)
"""
VIEWS = """
    x.transpose(d, e) | x.unsqueeze(d) | x.unsqueeze(-1) | x.squeeze(d) | x.select(d, k) | x.flip(d)
    x[1:] | x[:-1] | x[..., ::2] | x[..., 1:3] | x[:, k] | x[k] | x[-1] | x.flatten() | x.flatten(1)
    x.reshape(-1, x.size(0)) | x.reshape(y.shape) | x.expand_as(y) | x.expand(2, *x.shape) | x.mT
    x.chunk(2, d)[0] | x.chunk(2, d)[-1] | x.unbind(d)[k] | x.contiguous() | x.roll(1, d)
    x.movedim(d, e) | torch.cat([x, y], d) | torch.cat([x, y, x], d) | torch.stack([x, y], d)
    F.pad(x, (1, 2)) | x.tril() | x.diagonal() | x.narrow(d, 1, 1) | x.repeat_interleave(2, d)
    x[i] | x[:, i] | F.embedding(i, x) | x.index_select(d, i.flatten())
    x.gather(d, y.argmax(d, keepdim=True)) | x.unflatten(-1, (2, -1))
"""
REDUCTIONS = """
    x.sum(d) | x.sum(d, keepdim=True) | x.sum() | x.mean(d) | x.mean() | x.mean(d, keepdim=True)
    x.amax(d) | x.max(d).values | x.logsumexp(d) | x.softmax(d) | x.log_softmax(d) | x.cumsum(d)
    x.var(d, correction=0) | F.layer_norm(x, x.shape[-1:]) | x.tanh().prod(d) | x.sum((d, e))
    x.sort(d).values | F.mse_loss(x, y.expand_as(x))
"""
PRODUCTS = """
    x @ y | x @ y | x @ y.mT | x.mT @ y | F.linear(x, y) | F.linear(x, y, z) | (x @ y).mT
    torch.cat([x, y], -1) @ z | torch.outer(x, y) | x @ w | x @ w | F.linear(x, w)
    torch.cat([x, y], -1) @ torch.cat([w, w.mT])
"""
IN_LOOPS = """
    s[t] | s[t] | s[t] @ w | s[-1 - t] | s[t - 1] | s[t : t + 1] | x[t] | x[:, t] | x[..., t]
    x[t % 2] | x * t | x / (t + 1) | x * 0.9 ** t | x * (i > t - 1) | x[i[t]] | s[t] * x
    s[t].sum() * x
"""
WRITES = """
    x.add_(y) | x.mul_(c) | x += y | x[k] = y | x[k] = c | x[:, k] = y | x[1:] += y
    x[..., ::2] *= y | x.tanh_() | x.relu_() | x.copy_(y) | x.masked_fill_(m, c)
    x.transpose(d, e).sub_(y) | x[i] += c | x[0].zero_() | x.view(-1)[k] = y.sum()
    x.index_add_(0, i, y) | x[m] = c | x.clamp_(min=-0.4)
"""
WRITES_IN_LOOPS = "x[t] = y | x[t] += y | x[:, t] = y | x[t] = x[t - 1] * 0.5 + y"
STATES = "x * 0.5 | s[0] * 1 | torch.zeros_like(x) | x.sum() | x | s[0]"
CONDITIONS = "x.sum() > 0.1 | x.mean().item() < c | x.size(d) > 2 | m.any() | (x > 1.3).any()"
CONDITIONS_IN_LOOPS = "t % 2 == 0 | t > 0 | t == 1 | s[t].sum() > 0"
RANGES = """
    range(s.size(0)) | range(s.size(0)) | range(1, len(s)) | reversed(range(len(s))) | range(k + 1)
    range(0, len(s), 2) | range(2, len(s)) | range(int(i.sum()) % len(s))
"""
ENOUGH_LINES = 20  # The outputs depend on little that lies further back.
SHAPES = [("B", "H")] * 4 + [
    ("H",),
    ("B", 1),
    (),
    ("T", "B", "H"),
    ("B", "T", "H"),
    ("H", 2),
    ("T",),
]


def choices(*tables):
    return [each.strip() for table in tables for each in re.split(r"[|\n]", table) if each.strip()]


def generate(seed, files=None):
    """`files` names the families to draw on. By default a program has about half of them."""
    chance, known = random.Random(seed), families.by_file()
    files = [name for name in known if chance.random() < 0.5] if files is None else files
    return Writer(chance, [each for name in files for each in known[name]]).write()


class Writer:
    """`names` are the tensors so far, and `indices` those of the loops being written."""

    def __init__(self, chance, families):
        self.chance, self.families, self.count, self.indices = chance, families, 0, []
        pick = chance.choice
        inputs = [
            Input("s", ("T", "B", "H"), pick(["leaf", "leaf", "plain", "transposed"])),
            Input("w", ("H", "H"), pick(["leaf", "transposed"])),
            Input("m", pick([("B", "H"), ("B", 1), ("H",)]), "mask"),
            Input("i", pick([("B",), ("T", "B")]), "index"),
        ]
        kinds = ["leaf", "leaf", "leaf", "plain", "transposed"]
        inputs += [Input(f"a{at}", pick(SHAPES), pick(kinds)) for at in range(3)]
        sizes = [{"T": pick([2, 3, 5]), "B": pick([1, 2, 3, 9]), "H": pick([2, 4, 6, 19])}]
        for _ in range(pick([0, 0, 2])):
            sizes.append({**sizes[-1], pick("TTBH"): pick([2, 4, 7, 10])})
        dtype = pick([torch.float64] * 3 + [torch.float32])
        # While a block is being written, its lines stand in the program as straight-line code.
        self.program = Program(tuple(inputs), tuple(sizes), dtype)
        self.names = ["s", "w", "a0", "a1", "a2"]
        self.values = self.run(())

    def write(self):
        self.block(self.chance.randint(2, 9), depth=0)
        recent = self.names[5:][-4:] or self.names
        outputs = {recent[-1], *self.chance.sample(recent, min(2, len(recent)))}
        budget = self.chance.choice([None, None, 1])
        return dataclasses.replace(
            self.program, outputs=tuple(sorted(outputs)), memory_budget=budget
        )

    def run(self, lines):
        """The variables after the lines, or None if they fail or give wild numbers at any size."""
        trial = dataclasses.replace(self.program, lines=lines, outputs=("locals()",))
        function = trial.function(with_source=False)
        for sizes in trial.sizes:
            try:
                with warnings.catch_warnings(action="error"):
                    (values,) = function(*trial.arguments(sizes))
            except Exception:
                return None
            for name in self.names:
                x = values.get(name)
                if not isinstance(x, torch.Tensor) or x.dtype != trial.dtype or x.dim() > 4:
                    return None
                if x.numel() > 4000 or not (x.detach().abs() < 300).all():
                    return None
        return values

    def add(self, lines, new=()):
        """Keep the lines if they work. `new` are the tensors that they make."""
        self.names += new
        values = self.run((*self.program.lines, *lines))
        if values is None:
            del self.names[len(self.names) - len(new) :]
            return False
        self.program = dataclasses.replace(self.program, lines=(*self.program.lines, *lines))
        self.values = values
        return True

    def fresh(self, stem="v"):
        self.count += 1
        return f"{stem}{self.count}"

    def tensor(self):
        """Recent ones are likelier, so that chains grow long."""
        return self.names[-1 - min(int(self.chance.expovariate(0.3)), len(self.names) - 1)]

    def fill(self, template, **given):
        chance = self.chance
        x = given.get("x") or self.tensor()
        rank = max(getattr(self.values.get(x), "ndim", 2), 1)  # `x` may be made by the same lines.
        holes = {
            "x": x,
            "y": self.tensor(),
            "z": chance.choice(self.names),
            "d": chance.randrange(-rank, rank),
            "e": chance.randrange(rank),
            "c": chance.choice([0.37, -1.25, 2, 0.0, 1, -1]),
            "k": chance.randrange(3),
            "t": chance.choice(self.indices or ["t"]),
            **given,
        }
        return re.sub(r"(?<![\w.])[xyzdeckt]\b", lambda hole: str(holes[hole[0]]), template)

    def block(self, length, depth):
        for _ in range(length):
            if depth == 0 and len(self.program.lines) >= ENOUGH_LINES:
                return
            options = [self.assignment] * 7 + [self.mutation]
            options += [self.loop, self.loop, self.branch] if depth == 0 else []
            options += [self.chance.choice([self.loop, self.branch])] if depth == 1 else []
            extra = [each for each in self.families if depth <= each.deepest]
            weights = [1] * len(options) + [each.weight for each in extra]
            options += [functools.partial(each.write, self) for each in extra]
            self.chance.choices(options, weights)[0](depth)

    def assignment(self, depth):
        tables = [POINTWISE, POINTWISE, VIEWS, REDUCTIONS, PRODUCTS]
        templates = choices(self.chance.choice(tables + [IN_LOOPS] * 2 * bool(self.indices)))
        name = self.fresh()
        for _ in range(6):
            if self.add([f"{name} = {self.fill(self.chance.choice(templates))}"], [name]):
                return

    def mutation(self, depth):
        templates = choices(WRITES, *[WRITES_IN_LOOPS] * 4 * bool(self.indices))
        for _ in range(6):
            template, copy = self.chance.choice(templates), self.fresh()
            if self.chance.random() < 0.5:
                if self.add([self.fill(template)]):
                    return
            elif self.add([f"{copy} = {self.tensor()} + 0.5"], [copy]):
                self.add([self.fill(template, x=copy)])
                return

    def inner_lines(self, depth, head=(), updated=()):
        """A block that changes the `updated` variables, and the last variable that it makes."""
        before = self.program, list(self.names), self.values
        self.add(head)
        start = len(self.program.lines)
        self.block(self.chance.randint(1, 4), depth + 1)
        for name in updated:
            self.update(name)
        lines, last = list(self.program.lines[start:]), self.names[-1]
        self.program, self.names, self.values = before
        return lines, last

    def update(self, name):
        forms = ["x + y", "(x * y).tanh()", "(x @ w + y).tanh()", "0.5 * x + y", "y * 1.5", "y"]
        for form in self.chance.sample(forms, 3):
            y = self.tensor()
            for reduced in (y, f"{y}.sum(0)", f"{y}.mean()"):
                line = f"{name} = {self.fill(form, x=name, y=reduced)}"
                values = self.run((*self.program.lines, line))
                if values is not None and values[name].shape == self.values[name].shape:
                    self.add([line])
                    return

    def state(self):
        names = []
        for _ in range(self.chance.randint(1, 2)):
            name = self.fresh("h")
            form = self.chance.choice(choices(STATES))
            names += [name] if self.add([f"{name} = {self.fill(form)}"], [name]) else []
        return names

    def condition(self):
        tables = [CONDITIONS] + [CONDITIONS_IN_LOOPS] * 2 * bool(self.indices)
        return self.fill(self.chance.choice(choices(*tables)))

    def branch(self, depth):
        state = self.state()
        lines = [f"if {self.condition()}:", *indented(self.inner_lines(depth, (), state)[0])]
        if self.chance.random() < 0.6:
            lines += ["else:", *indented(self.inner_lines(depth, (), state[:1])[0])]
        self.add(lines)

    def loop(self, depth):
        chance, state, index, rows = self.chance, self.state(), self.fresh("t"), self.fresh("rows")
        self.indices.append(index)
        body, last = self.inner_lines(depth, [f"{index} = 1"], state)
        collects = chance.random() < 0.5
        body += [f"{rows}.append({chance.choice([last, *state])})"] * collects
        if chance.random() < 0.2:
            body += [f"if {self.condition()}:", f"    {chance.choice(['break', 'continue'])}"]
            body += [f"{name} = {name} * 0.9" for name in state[:1]]
        self.indices.pop()
        head = [f"for {index} in {self.fill(chance.choice(choices(RANGES)))}:"]
        if chance.random() < 0.15 and state:
            more = f"{index} + 1 < len(s) and {state[0]}.abs().sum() < 9"
            head, body = [f"{index} = -1", f"while {more}:"], [f"{index} += 1", *body]
        lines, new = [f"{rows} = []"] * collects + head + indented(body), []
        if collects:
            new = [self.fresh()]
            join = chance.choice(["torch.stack({})", "torch.stack({}, -1)", "sum({})"])
            if "sum" in join and any(line.lstrip().startswith("if ") for line in body):
                join += ".contiguous()"  # The items may have the strides of another arm.
            lines.append(f"{new[0]} = {join.format(rows)}")
        self.add(lines, new)


def indented(lines):
    return [f"    {line}" for line in lines or ["pass"]]


def named(template, **names):
    for hole, name in names.items():
        template = re.sub(rf"\b{hole}\b", name, template)
    return template
