"""The inputs and outputs of `trace`, `graph_for` and `gradient_for` follow the call's."""

import collections
import dataclasses
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import autodiff
from tests.oracle import assert_same

A, B, C = torch.tensor([1.0, 2.0]), torch.tensor([10.0, 30.0]), torch.tensor([-4.0, 0.5])
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    scale: float


def gap(a, unused, rate, b):
    return b * (1 - rate) - a


def test_inputs_are_the_arguments_in_order_used_or_not():
    graph = autodiff.trace(gap, A, A, 0.5, b=A)
    assert graph.signature.inputs == tuple(("argument", n) for n in ("a", "unused", "rate", "b"))
    for each in graph, autodiff.parse(str(graph)):
        assert_same(autodiff.run(each, C, A, 0.25, B), (gap(C, A, 0.25, B),))


def test_an_argument_that_is_a_global_too_is_two_inputs():
    graph = autodiff.trace(lambda x: x - A * 2, A)
    assert_same(autodiff.run(graph, B, *graph.signature.captured), (B - A * 2,))


def test_containers_are_flattened():
    def function(pair, table, batch, count):
        return table["k"] * batch.scale - pair.second * count + batch.x / pair.first[0]

    graph = autodiff.trace(function, Pair([A], B), {"k": C}, Batch(A, 2.0), 3)
    names = ["pair.0.0", "pair.1", "table.k", "batch.x", "batch.scale"]
    assert [port.name for port in graph.signature.inputs] == names
    expected = function(Pair([B], C), {"k": A}, Batch(C, 5.0), 3)
    assert_same(autodiff.run(graph, B, C, A, C, 5.0), (expected,))


def test_a_float_stays_a_variable_unless_python_must_know_it():
    def function(x, order, scale):
        return torch.linalg.vector_norm(x, order) * (scale if scale > 0 else -1.0)

    graph = autodiff.trace(function, A, 2.0, 0.5)
    assert_same(autodiff.run(graph, A, 2.0, -3.0), (function(A, 2.0, -3.0),))
    with pytest.raises(RuntimeError, match=r"traced for order = 2\.0 only"):
        autodiff.run(graph, A, 1.0, 0.5)


def test_outputs_are_the_results_then_what_was_changed():
    def function(x, total, state):
        y = x * 2
        total += y
        state["last"] = y + 1
        return {"views": [x, y, y, y[1:]], "length": len(x), "nothing": None}

    graph = autodiff.trace(function, A, B.clone(), {})
    results = [("result", f"result.views.{at}") for at in range(4)] + [("result", "result.length")]
    assert graph.signature.outputs == (*results, ("mutated", "total"), ("stored", "state.last"))
    y = C * 2
    assert_same(autodiff.run(graph, C, B), (C, y, y, y[1:], 2, B + y, y + 1))


def test_a_modules_tensors_follow_its_arguments():
    model, x = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), torch.stack([A, B, C])
    graph = autodiff.trace(model, x)
    inputs, outputs, captured = graph.signature
    roles = {name: "parameter" for name, _ in model.named_parameters()}
    assert {name: role for role, name in inputs[1:]} == {
        name: roles.get(name, "buffer") for name in model.state_dict()
    }
    got = autodiff.run(graph, x, *captured)
    assert_same(got[0], model(x))
    assert {port.role for port in outputs[1:]} == {"mutated"} and len(outputs) == 4
    for port, value in zip(outputs[1:], got[1:], strict=True):
        assert_same(value, model.state_dict()[port.name])


def test_an_argument_that_comes_to_require_a_gradient_is_one_input():
    def slope(x):
        doubled = x * 2
        return torch.autograd.grad((x.requires_grad_() * doubled).sum(), x)[0]

    assert_same(autodiff.run(autodiff.trace(slope, A.clone()), B), (B * 2,))


def test_a_result_whose_type_the_data_decides_comes_with_a_flag():
    graph = autodiff.trace(lambda x: x * 2 if x.sum() > 0 else None, A)
    names = [port.name for port in graph.signature.outputs]
    assert names == ["result.second", "result.is_first"]
    assert_same(autodiff.run(graph, A), (A * 2, False))
    assert autodiff.run(graph, C)[1] is True


def test_a_flag_and_a_keyword_that_the_data_decides():
    def attend(x):
        mask = None if x.sum() > 0 else torch.eye(2)
        is_causal = mask is None
        return nn.functional.scaled_dot_product_attention(
            x, x, x, attn_mask=mask, is_causal=is_causal
        )

    x = torch.rand(1, 2, 2)
    graph = autodiff.trace(attend, x)
    for given in x, -x:
        assert_same(autodiff.run(graph, given), (attend(given),))


def test_the_caller_gives_a_draw_of_pythons():
    graph = autodiff.trace(lambda x: B * random.random() + x, A)
    assert [port.role for port in graph.signature.inputs] == ["argument", "draw", "buffer"]
    assert_same(autodiff.jit(graph, strict=True)(A, 0.25), B * 0.25 + A)


def test_counts_and_tables_that_follow_from_a_float_are_constants():
    dt = 0.1

    def steps(x):
        for t in range(round(1 / dt)):
            x = x * np.exp(-t * dt) + dt
        return x.repeat(int(30 * dt))

    graph = autodiff.trace(steps, A)
    assert_same(autodiff.run(graph, B, *graph.signature.captured), (steps(B),))


def test_a_backward_that_python_runs_reads_the_graphs_own_input():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.from_numpy(ctx.saved_tensors[0].detach().numpy() * 3)

    graph = autodiff.trace(lambda x: Square.apply(x), A.clone().requires_grad_())
    x = B.clone().requires_grad_()
    assert_same(torch.autograd.grad(autodiff.jit(graph)(x).sum(), x), (B * 3,))


def test_a_graph_with_a_hook_runs_but_gives_torch_no_gradient():
    def hooked(x):
        y = x * 2
        y.register_hook(torch.neg)
        return y * x

    x = A.clone().requires_grad_()
    (y,) = autodiff.run(autodiff.trace(hooked, x), x)
    assert_same(y, hooked(x))
    with pytest.raises(RuntimeError, match="use `jit"):
        y.sum().backward()


def test_the_known_answer_for_two_outputs():
    def function(a, b):
        d = b * b + b
        return d, (d + a) * a + b

    graph = autodiff.trace(function, torch.ones(2, 3, 4, requires_grad=True), torch.ones(2, 3, 4))
    gradient = autodiff.differentiate(graph)
    assert (gradient.df_input_captured_inputs, gradient.df_input_captured_outputs) == ([0], [2])
    assert (gradient.df_input_vjps, gradient.df_output_vjps) == ([1, 2], [0])


def test_compiled_graphs_follow_the_arguments():
    def function(a, unused, rate, b):
        return (b * rate).sin() * a

    args = A.clone().requires_grad_(), C, 0.5, B.clone().requires_grad_()
    compiled, plain = autodiff.jit(function, strict=True), [A, C, 0.5, B]
    assert_same(autodiff.run(compiled.graph_for(*args), *plain), (function(*plain),))
    gradient = compiled.gradient_for(*args)
    outputs = autodiff.run(gradient.f, *plain)
    got = autodiff.run(
        gradient.df,
        torch.ones(2),
        *(plain[at] for at in gradient.df_input_captured_inputs),
        *(outputs[at] for at in gradient.df_input_captured_outputs),
    )
    assert gradient.df_output_vjps == [0, 3]
    assert_same(got, torch.autograd.grad(function(*args).sum(), args[::3]))


def test_a_float_attribute_is_an_input_after_the_arguments():
    class Euler(torch.nn.Module):
        dt, sign, rate = 0.1, 1.0, 0.5

        def forward(self, x):
            x = x * self.dt + math.exp(self.rate)
            return x * self.sign if self.sign > 0 else x

    model = Euler()
    graph = autodiff.trace(model, A)
    names = ["Euler.dt", "number", "Euler.sign"]
    assert graph.signature.inputs[1:] == tuple(("number", name) for name in names)
    assert_same(autodiff.jit(graph, strict=True)(B), model(B))
    _, *others = graph.signature.captured
    model.dt = 0.3
    assert_same(autodiff.run(autodiff.parse(str(graph)), B, 0.3, *others), (model(B),))
    with pytest.raises(RuntimeError, match=r"sign = 1\.0 only"):
        autodiff.run(graph, B, 0.3, others[0], -1.0)


def test_an_argument_with_a_history_is_apart_from_the_same_global():
    scale = A.clone().requires_grad_() * 2

    def function(x):
        return x - 3 * scale

    graph = autodiff.trace(function, scale)
    assert_same(autodiff.run(graph, B, *graph.signature.captured)[0], function(B))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))

    def forward(self, total, table):
        self.total.add_(total * table[1] - table["1"])


def test_no_two_inputs_have_one_name():
    model, args = Accumulator(), (A, {1: B, "1": C})
    graph = autodiff.trace(model.forward, *args)
    assert [port.name for port in graph.signature.inputs] == [
        *("total", "table.1", "table.1_", "total_")
    ]
    assert graph.signature.outputs == (("mutated", "total_"),)
    outputs = autodiff.run(graph, A, B, C, *graph.signature.captured)
    model(*args)
    assert_same(outputs, (model.total,))


def test_every_kind_of_number_is_an_output():
    def function(x):
        return np.float64(2.0), 1j, x * 2, np.int64(3)

    assert_same(autodiff.run(autodiff.trace(function, A), A), (2.0, 1j, A * 2, 3))


def test_a_lowered_graph_gives_its_values_and_no_gradient():
    def function(x):
        return x.detach() * x

    compiled, x = autodiff.jit(function), A.clone().requires_grad_()
    for graph in compiled.graph_for(x), compiled.gradient_for(x).f:
        result = autodiff.run(graph, x)[0]
        assert_same(result, function(x))
        with pytest.raises(RuntimeError, match="use the graph from `trace`"):
            result.sum().backward()
        with pytest.raises(autodiff.CompileError, match="use the graph from `trace`"):
            autodiff.differentiate(graph)
        with pytest.raises(ValueError, match="use the graph from `trace`"):
            autodiff.jit(graph)(x)


def test_graphs_that_have_left_nothing_out_give_gradients():
    def function(x):
        return (x * x).tanh()

    compiled, x = autodiff.jit(function), A.clone().requires_grad_()
    expected = torch.autograd.grad(function(x).sum(), x)
    for graph in compiled.graph_for(x), compiled.gradient_for(x).f, autodiff.trace(function, A):
        assert_same(torch.autograd.grad(autodiff.run(graph, x)[0].sum(), x), expected)
    assert autodiff.differentiate(compiled.gradient_for(x).df).df_output_vjps
