"""The minimum cut, against trying every choice."""

import itertools
import random

import pytest

from autodiff.passes import min_cut
from tests.gradients.support import build
from tests.samples import leaf


def total_cost(needed, recomputed, saving, work):
    cost, seen, pending = 0, set(), list(needed)
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            cost += work[value.node] if value.node in recomputed else saving[value]
            pending += value.node.inputs if value.node in recomputed else []
    return cost


@pytest.mark.parametrize("small", [0, 400], ids=["networkx", "direct"])
@pytest.mark.parametrize("seed", range(10))
def test_the_cut_is_the_cheapest_choice(seed, small, monkeypatch):
    monkeypatch.setattr(min_cut, "_SMALL", small)
    rng = random.Random(seed)

    def program(*values):
        for _ in range(8):
            values = *values, rng.choice(values[-3:]) * rng.choice(values)
        return values

    graph = build(program, leaf(1), leaf(1))
    saving = {value: rng.choice([0, 5, 10, 10, 20]) for value in graph.outputs}
    work = {node: rng.choice([0, 1, 2, 50]) for node in graph.nodes}
    needed = rng.sample(graph.outputs, 3)
    chosen = min_cut.choose_recomputed(needed, saving.get, work.get)
    choices = (nodes for size in range(9) for nodes in itertools.combinations(graph.nodes, size))
    best = min(total_cost(needed, nodes, saving, work) for nodes in choices)
    assert total_cost(needed, chosen, saving, work) == best


def test_a_component_that_is_split_still_gets_a_sound_cut(monkeypatch):
    monkeypatch.setattr(min_cut, "_LARGEST", 10)

    def program(x):
        needed = []
        for _ in range(50):
            x = -x
            needed += [x.sin(), x.cos()]
        return needed

    graph = build(program, leaf(1))
    saving = {value: 10 for node in graph.nodes for value in (*node.inputs, *node.outputs)}
    work = dict.fromkeys(graph.nodes, 1)
    chosen = min_cut.choose_recomputed(graph.outputs, saving.get, work.get)
    assert total_cost(graph.outputs, chosen, saving, work) < 10 * len(graph.outputs)
