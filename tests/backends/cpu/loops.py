"""Loops whose plain schedule is poor. Each takes a batch and a length, and gives its arguments."""

import torch

from tests.oracle import leaf


def double(*size):
    return leaf(*size, dtype=torch.float64)


def satellites(batch, length):
    def run(x, v, mass):
        for _ in range(length):
            r = (x.square().sum(1, keepdim=True) + 1).sqrt()
            v = v + 0.1 * (torch.linalg.cross(v, x) * 0.1 - mass * x / r**3)
            x = x + 0.1 * v
        return x, v[:, 1]

    return run, (double(batch, 3), double(batch, 3), double(batch, 1))


def filter_over_last_axis(batch, length):
    def run(sound, taps):
        level, levels = torch.zeros_like(taps[:, 0, 0]), []
        for t in range(1, sound.size(1)):
            level = (sound[:, t] * taps[:, t, 0] - sound[:, t - 1] + level * taps[:, t, 1]).tanh()
            levels.append(torch.stack([level, sound[:, t] * 2], dim=1))
        return torch.stack(levels, dim=1)

    return run, (double(batch, length), double(batch, length, 2))


def small_matrices(batch, length):
    def run(state, motion, shared):
        for _ in range(length):
            state = (motion @ state @ shared.T + shared @ state.mT).tanh()
        return state

    return run, (double(batch, 3, 3), double(batch, 3, 3), double(3, 3))


def flattened_outer_products(batch, length):
    def run(path):
        second, third = path.new_zeros(len(path), 25), path.new_zeros(len(path), 125)
        for step in path.unbind(1):
            square = (step[:, :, None] * step[:, None]).flatten(1)
            third = third * 0.5 + (second[:, :, None] * step[:, None]).flatten(1)
            third = third + (step[:, :, None] * square[:, None]).flatten(1)
            second = second * 0.5 + square
        return third

    return run, (double(batch, length, 5),)


def springs(batch, length):
    def run(x, ends):
        i, j = ends.unbind(1)
        for _ in range(length):
            pull = x[j] - x[i]
            pull = pull / (pull.square().sum(1, keepdim=True) + 1)
            x = x + 0.1 * torch.zeros_like(x).index_add(0, i, pull).index_add(0, j, -pull)
        return x

    return run, (double(batch, 3), torch.randint(batch, (5 * batch, 2)))


def memories_of_heads(batch, length, width=6):
    def run(keys, values, decay):
        memory, reads = keys.new_zeros(keys.size(0), 2, width, width), []
        for t in range(keys.size(1)):
            recalled = (keys[:, t, :, None] @ memory)[:, :, 0]
            change = keys[:, t, :, :, None] @ (values[:, t] - recalled)[:, :, None]
            memory = memory * decay[:, t, :, None, None].sigmoid() + change / width**2
            reads.append((memory @ values[:, t, :, :, None])[..., 0])
        return torch.stack(reads, dim=1)

    sizes = batch, length, 2
    return run, (double(*sizes, width), double(*sizes, width), double(*sizes))


def alignment(batch, length, reads=((-1, -1), (-1, 0), (0, -1))):
    def run(costs, gap):
        rows, columns = costs.shape[1:]
        table = costs.new_zeros(len(costs), rows + 2, columns + 4)
        for i in range(2, rows + 2):
            table[:, i, 1] = table[:, i - 1, 1] + gap
            for j in range(2, columns + 2):
                earlier = torch.stack([table[:, i + di, j + dj] for di, dj in reads])
                table[:, i, j] = costs[:, i - 2, j - 2] + (earlier - gap).logsumexp(0) * 0.5
        return table[:, -1], table[:, :, -3]

    return run, (double(batch % 5 + 1, length, length + 3), double())


def alignment_that_looks_ahead(batch, length):
    return alignment(batch, length, ((-1, 2), (-2, 0), (0, -2), (0, 1)))


def relaxation_in_one_row(batch, length):
    def run(costs):
        row, total = costs.new_zeros(costs.size(1) + 1), costs.new_zeros(())
        for i in range(len(costs)):
            left = costs[i, 0]
            for j in range(costs.size(1)):
                left = (left * 0.5 + row[j + 1] - row[j] + costs[i, j]).tanh()
                row[j] = left
                total = total + left
        return row, total

    return run, (double(length, length + batch % 3),)


def rows_as_lists(batch, length):
    def run(costs):
        above = costs.new_zeros(costs.size(1) + 1, costs.size(2))
        for line in costs:
            row = [line[0] * 2]
            for j, cost in enumerate(line):
                row.append(torch.stack([above[j] + cost, above[j + 1], row[-1]]).logsumexp(0).sin())
            above = torch.stack(row)
        return above

    return run, (double(length, length + 2, batch % 3 + 1),)


def rows_that_wait_for_the_last(batch, length):
    """No skew will do."""

    def run(costs):
        table = costs.new_zeros(len(costs) + 1, costs.size(1) + 1)
        for i in range(len(costs)):
            table[i + 1, 0] = table[i, -1]
            for j in range(costs.size(1)):
                table[i + 1, j + 1] = (table[i + 1, j] + table[i, j] + costs[i, j]).sin() + 1
        return table

    return run, (double(length, length),)


def rows_read_backwards(batch, length):
    """Nor here."""

    def run(costs):
        table, last = costs.new_zeros(len(costs) + 1, costs.size(1)), costs.size(1) - 1
        for i in range(len(costs)):
            for j in range(costs.size(1)):
                table[i + 1, j] = (table[i, last - j] + table[i, j] + costs[i, j]).sin()
        return table

    return run, (double(length, length),)


LOOPS = [
    *(satellites, filter_over_last_axis, small_matrices, flattened_outer_products, springs),
    *(memories_of_heads, alignment, alignment_that_looks_ahead, relaxation_in_one_row),
    *(rows_as_lists, rows_that_wait_for_the_last, rows_read_backwards),
]
