"""Random graphs of core ops, for comparing native code with the interpreter."""

import math
import random

import torch

from autodiff.backends.compile import Executable
from autodiff.backends.interpreter import Interpreter
from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.control import branch, counted_loop
from autodiff.ir.graph import Graph
from autodiff.ir.shorthands import matrix_transpose, unsqueeze
from autodiff.ir.types import type_of
from autodiff.passes.dce import eliminate_dead_code


def build(body, *inputs):
    graph = Graph()
    parameters = [graph.block.add_parameter(type_of(item)) for item in inputs]
    with Builder(graph.block):
        results = body(*parameters)
    graph.block.set_results(results if isinstance(results, (list, tuple)) else [results])
    eliminate_dead_code(graph)
    return graph


def assert_like_interpreter(graph, *inputs, **tolerances):
    before = [x.clone() if torch.is_tensor(x) else x for x in inputs]
    wanted = Interpreter(graph)(*inputs)
    got = Executable(graph).run(*inputs)
    torch.testing.assert_close(list(got), wanted, equal_nan=True, **tolerances)
    torch.testing.assert_close(list(inputs), before, equal_nan=True, rtol=0, atol=0)


class RandomGraph:
    def __init__(self, seed, scale=None, most_trips=4):
        self.random = rng = random.Random(seed)
        torch.manual_seed(seed)
        scale = scale or rng.choice([(1, 2, 3, 4, 6), (2, 5, 16, 24, 33), (4, 64, 70, 128, 200)])
        self.lengths, self.most_trips = rng.sample(scale, 3), most_trips
        self.graph, self.inputs = Graph(), []
        with Builder(self.graph.block):
            pool = [self.fresh(self.shape()) for _ in range(2)]
            self.grow(pool, rng.randint(3, 14), depth=0)
            self.graph.block.set_results([pool[-1], *rng.sample(pool, 2)])
        eliminate_dead_code(self.graph)

    def shape(self):
        while True:
            shape = [
                self.random.choice(self.lengths) for _ in range(self.random.choice([1, 2, 2, 2, 3]))
            ]
            if math.prod(shape) < 200_000:
                return shape

    def fresh(self, shape):
        tensor = torch.randn(shape, dtype=torch.float64)
        layout = self.random.randrange(8) if shape else 7
        if layout == 0:
            tensor = tensor.transpose(0, -1).contiguous().transpose(0, -1)
        elif layout == 1:
            tensor = torch.stack([tensor] * 3, -1)[..., 1]
        elif layout == 2:
            tensor = tensor[:1].expand(shape)
        return self.given(tensor)

    def given(self, tensor):
        self.inputs.append(tensor)
        return self.graph.block.add_parameter(type_of(tensor))

    def like(self, pool, sizes):
        same = [x for x in pool if x.sizes == tuple(sizes)]
        return (
            self.random.choice(same) if same and self.random.random() < 0.8 else self.fresh(sizes)
        )

    def grow(self, pool, count, depth):
        kinds = "unary binary binary binary view reduce concat product gather scatter".split()
        for _ in range(count):
            x = pool[-1] if self.random.random() < 0.6 else self.random.choice(pool)
            kind = self.random.choice(kinds + ["loop", "branch"] * (depth < 2))
            if x.rank and x.type.numel < 200_000:
                result = getattr(self, kind)(pool, x, self.random.randrange(x.rank), depth)
                pool += result if isinstance(result, list) else [result]
            else:
                pool.append(x.tanh() * self.fresh(self.shape() if not x.rank else []))

    def unary(self, pool, x, dim, depth):
        return self.random.choice([ops.tanh, ops.sigmoid, ops.sin, ops.neg, ops.relu])(x)

    def binary(self, pool, x, dim, depth):
        sizes = list(x.sizes)
        if self.random.random() < 0.4:
            sizes = self.random.choice([sizes[dim:], [*sizes[:dim], 1, *sizes[dim + 1 :]]])
        return self.random.choice([ops.add, ops.sub, ops.mul, ops.maximum])(
            x, self.like(pool, sizes)
        )

    def view(self, pool, x, dim, depth):
        rng, size = self.random, x.sizes[dim]
        start = rng.randrange(size)
        step = rng.choice([1, 1, 2, 3])
        merged = (*x.sizes[:dim], math.prod(x.sizes[dim : dim + 2]), *x.sizes[dim + 2 :])
        parts = 2 if size % 2 == 0 else 1
        return rng.choice(
            [
                lambda: x.permute(rng.sample(range(x.rank), x.rank)),
                lambda: x.select(dim, start),
                lambda: x.window(dim, start, -(-(size - start) // step), step),
                lambda: x.flip([dim]),
                lambda: x.reshape(merged),
                lambda: x.reshape(x.sizes[::-1]),
                lambda: x.reshape((*x.sizes[:dim], parts, size // parts, *x.sizes[dim + 1 :])),
                lambda: unsqueeze(x, dim).expand((*x.sizes[:dim], 3, *x.sizes[dim:])),
                lambda: list(x.constant_chunk(chunks=parts, dim=dim)),
                lambda: x.unfold(dim, min(size, 2), step),
            ]
        )()

    def reduce(self, pool, x, dim, depth):
        dims = sorted({dim, self.random.randrange(x.rank)})
        keep = self.random.random() < 0.6
        folded = self.random.choice([ops.sum, ops.sum, ops.amax, ops.amin])(x, dims, keep) * 0.1
        return [folded, x - folded] if keep else folded

    def concat(self, pool, x, dim, depth):
        return ops.concat(x, self.like(pool, x.sizes), x.tanh(), dim=dim)

    def product(self, pool, x, dim, depth):
        if x.rank not in (2, 3) or x.sizes[-1] > 600:
            return x.cos()
        *batch, _, inner = x.sizes
        columns = self.random.choice(self.lengths)
        if self.random.random() < 0.5:
            y = matrix_transpose(self.like(pool, [*batch, columns, inner]))
        else:
            y = self.like(pool, [*batch, inner, columns])
        return ((ops.bmm if batch else ops.mm)(x, y) * 0.1).tanh()

    def gather(self, pool, x, dim, depth):
        return ops.gather(x, *[self.given(torch.randint(n, (5,))) for n in x.sizes[: dim + 1]])

    def scatter(self, pool, x, dim, depth):
        size, choice = x.sizes[dim], self.random.randrange(3)
        if choice == 0:
            indices = [self.given(torch.randint(n, (20,))) for n in x.sizes[: dim + 1]]
            return ops.scatter_add(x, self.like(pool, (20, *x.sizes[dim + 1 :])), *indices)
        if choice == 1:
            return x.select_scatter(x.select(dim, 0).sin(), dim, size - 1)
        return x.window_scatter(x.window(dim, 0, size // 2 + 1), dim, size - size // 2 - 1)

    def updated(self, pool, state):
        same = [x for x in pool if x.sizes == state.sizes]
        return same[-1].tanh() if self.random.random() < 0.8 else self.random.choice(same)

    def loop(self, pool, x, dim, depth):
        trips = min(x.sizes[dim], self.most_trips)
        sequence = self.fresh([trips, *x.sizes])
        in_place = self.random.random() < 0.4

        def step(index, a, b):
            inner = [*pool, b, a * sequence.select(0, index)]
            if in_place:
                old = a.select(dim, index)
                written = a.select_scatter(old.sin() + a.select(dim, 0), dim, index)
                return [written, (b + old.sum(list(range(old.rank)))).tanh(), old]
            self.grow(inner, self.random.randint(1, 5), depth + 1)
            return [self.updated(inner, a), self.updated(inner, b), inner[-1]]

        initials = [x, self.like(pool, x.sizes)]
        return list(
            counted_loop(trips, initials, step, reverse=self.random.randrange(2)).node.outputs
        )

    def branch(self, pool, x, dim, depth):
        def arm():
            inner = [*pool, x]
            self.grow(inner, self.random.randint(0, 3), depth + 1)
            return [self.updated(inner, x)]

        return list(branch(ops.item(self.fresh([]) > 0), arm, arm))


def best_paths(table):
    """Dynamic programming: each cell is written from the one above it and the one to its left."""

    def row(i, table):
        def cell(j, table):
            above, line = table.select(0, i), table.select(0, i + 1)
            best = above.select(0, j + 1).maximum(line.select(0, j)) + line.select(0, j + 1)
            return [table.select_scatter(line.select_scatter(best, 0, j + 1), 0, i + 1)]

        return counted_loop(table.sizes[1] - 1, [table], cell).finals

    return counted_loop(table.sizes[0] - 1, [table], row).finals
