"""A step that reads and writes a few cells of a table costs those cells, at every order."""

import pytest
import torch

import autodiff
from autodiff.backends.cpu import launch
from autodiff.kernels.cost import points, runs_of_leaves
from tests.oracle import assert_like_eager, leaf


def empty_table(costs):
    return costs.new_zeros(len(costs) + 1, len(costs) + 1)


def under_a_condition(costs):
    table = empty_table(costs)
    for i in range(len(costs)):
        for j in range(len(costs)):
            if costs[i, j] > 0:
                table[i + 1, j + 1] = (table[i, j] + costs[i, j]).sin()
            else:
                table[i + 1, j + 1] = table[i + 1, j].clone() * costs[i, j]
    return table.sum()


def triangle(costs):
    table = empty_table(costs)
    for span in range(1, len(costs)):
        for i in range(len(costs) - span):
            j = i + span
            table[i, j] = (table[i + 1, j] + table[i, j - 1] + costs[i, j]).sin()
    return table[0].sum()


def band(costs):
    table, reach = empty_table(costs), len(costs) // 2
    for i in range(len(costs)):
        for j in range(max(0, i - reach), min(len(costs), i + reach)):
            table[i + 1, j + 1] = (table[i, j] + table[i + 1, j]).sin() * costs[i, j] + 1
    return table.sum()


def ring(costs):
    cells, total = costs.new_zeros(len(costs)), 0
    for t, cost in enumerate(costs.flatten()):
        cells[t % len(costs)] = (cost * cells[(t + 1) % len(costs)].clone()).cos()
        total = total + cells[t % len(costs)]
    return total


PROGRAMS = [under_a_condition, triangle, band, ring]


@pytest.mark.parametrize("program", PROGRAMS)
def test_derivatives(program):
    assert_like_eager(program, [leaf(9, 9, dtype=torch.float64)], order=2)


@pytest.mark.parametrize("program", PROGRAMS)
def test_work_grows_with_the_cells(program, monkeypatch):
    """By the cost model, in each kernel of two derivatives. One sweep of a row a cell is cubic."""
    side, work, emit = 60, [], launch._emit

    def count(description):
        leaves = runs_of_leaves(description.body)
        work.append(sum(runs * points(statement) for statement, runs in leaves))
        return emit(description)

    monkeypatch.setattr(launch, "_emit", count)
    costs = leaf(side, side)
    result = autodiff.jit(program, strict=True)(costs)
    (gradient,) = torch.autograd.grad(result.square(), costs, create_graph=True)
    gradient.square().sum().backward()
    assert len(work) >= 3 and max(work) < side**3 / 2
