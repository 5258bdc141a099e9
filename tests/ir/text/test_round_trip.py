"""`parse(str(g))` prints as `g` does, and holds the same constants."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import autodiff
from autodiff.api.run import run
from autodiff.gradients.differentiate import differentiate
from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.control import branch, counted_loop
from autodiff.ir.graph import Graph, constant_key
from autodiff.ir.parser import parse
from autodiff.ir.sizes import Symbol, size_max
from autodiff.ir.types import BOOL, DTYPE_NAMES, ScalarType, TensorType
from autodiff.passes import stages
from autodiff.passes.fusion.fuse import fuse
from tests.ir.text.gradient_checks import pull_back

repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def round_trip(graph):
    again = parse(str(graph))
    assert str(again) == str(graph)
    return again


def returning(*items):
    graph = Graph()
    graph.block.set_results(map(graph.constant, items))
    return graph


def recurrent():
    graph, steps = Graph(), Symbol("steps", 2).size
    xs = graph.block.add_parameter(TensorType((steps, 4), torch.float32, requires_grad=True), "xs")
    flag = graph.block.add_parameter(BOOL, "flag")
    with Builder(graph.block):

        def step(t, h):
            h = (h * ops.select(xs, 0, t) + 0.5).tanh()
            return [h, h]

        loop = counted_loop(steps, [ops.select(xs, 0, 0)], step, reverse=True)
        ops.assert_(flag, message='a "flag"\n# not a comment')
        (last,) = loop.finals
        chosen = branch(flag, lambda: [last.exp()], lambda: [-last])
    graph.block.set_results([*chosen, *loop.stacks])
    return graph


def test_blocks_gradients_and_subgraphs():
    graph = recurrent()
    gradient, inputs = differentiate(graph), (torch.randn(3, 4), True)
    expected = run(graph, *inputs)
    torch.testing.assert_close(run(round_trip(graph), *inputs), expected)
    round_trip(gradient.f), round_trip(gradient.df)
    stages.lower(graph)
    fuse(graph)
    assert "with prim::FusionGroup_0 = graph(" in str(graph)
    torch.testing.assert_close(run(round_trip(graph), *inputs), expected)


def test_nested_subgraphs_have_their_own_numbers():
    inner = "graph(%x : Float(2)):\n %y = aten::neg(%x)\n return (%y)"
    call = (
        "graph(%x : Float(2)):\n %y : Float(2) = prim::{}_0(%x)\n return (%y)\nwith prim::{}_0 = "
    )
    kinds = ["DifferentiableGraph"] * 2 + ["FusionGroup"]
    graph = round_trip(parse("".join(call.format(kind, kind) for kind in kinds) + inner))
    assert "with prim::FusionGroup_2" in str(graph)
    assert run(graph, torch.ones(2))[0].tolist() == [-1, -1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.linalg.pinv(x, rtol=1e-9),
        lambda x: torch.special.airy_ai(x.detach()) * x[x > 0].square().sum(),
        lambda x: x.detach().abs().igamma_(x.detach().exp()) * x.clone().polygamma_(2),
        lambda x: torch.ops.aten.linalg_pinv.default(x, 1e-9) + torch.ops.aten.quantile(x, 0.3),
        lambda x: (
            x * torch.stft(x, 2, 1, window=x[0, :2].detach(), return_complex=True).abs().sum()
        ),
        lambda x: x * F.multilabel_margin_loss(x, torch.zeros(3, 3, dtype=torch.int64)),
    ],
)
def test_a_foreign_op_of_torchs_runs_after_it_is_read(function):
    x = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    graph = round_trip(autodiff.trace(function, x))
    assert "prim::Foreign" in str(graph)
    gradient, vjp = autodiff.differentiate(graph), torch.randn_like(x)
    gradient.df = round_trip(gradient.df)
    torch.testing.assert_close(run(graph, x.detach())[0], function(x))
    expected = torch.autograd.grad(function(x), x, vjp)[0]
    torch.testing.assert_close(pull_back(gradient, [x.detach()], {0: vjp})[0], expected)


def test_text_calls_no_other_function():
    text = str(autodiff.trace(torch.linalg.pinv, torch.eye(2)))
    for path in "torch.save", "torch.from_file", "torch.Tensor.backward", "torch.ops.aten.set_":
        with pytest.raises(autodiff.ParseError, match="not a function that IR text may call"):
            parse(text.replace("torch.linalg.pinv", path))
    graph = round_trip(parse(re.sub(r"function=call\(.*\)(?=[],])", "function=<own>", text)))
    with pytest.raises(RuntimeError, match="IR text cannot store"):
        run(graph, torch.eye(2))


plain = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.sampled_from([-0.0, math.inf, -math.inf, math.nan, "\ud800", "\\", "\\101"]),
    st.sampled_from([*DTYPE_NAMES, *map(torch.device, ["cpu", "cuda", "cuda:1", "meta"])]),
)


@repeatable
@given(st.lists(st.recursive(plain, lambda item: st.lists(item).map(tuple), max_leaves=4)))
def test_constants(items):
    outputs = round_trip(returning(*items)).outputs
    assert constant_key([value.literal for value in outputs]) == constant_key(items)


@pytest.mark.parametrize("dtype", [d for d in DTYPE_NAMES if d != torch.complex32], ids=str)
@pytest.mark.parametrize("sizes", [(), (0, 2), (2, 3)])
def test_tensor_constants_are_exact(dtype, sizes):
    tensor = (torch.rand(sizes, dtype=torch.float64) * 100).to(dtype)
    (found,) = run(round_trip(returning(tensor)))
    assert (found.dtype, found.shape, found.tolist()) == (dtype, sizes, tensor.tolist())


def test_every_dtype_and_device():
    graph = Graph()
    for dtype in DTYPE_NAMES:
        for device in map(torch.device, ["cpu", "cuda:3", "meta"]):
            for wanted in (False, True):
                graph.block.add_parameter(
                    TensorType((2,), dtype, device).with_requires_grad(wanted)
                )
    assert [v.type for v in round_trip(graph).inputs] == [v.type for v in graph.inputs]


@repeatable
@given(st.data())
def test_size_expressions(data):
    # Out of alphabetical order, with a repeated name, a reserved name, and one that is signed.
    symbols = [Symbol(name, low).size for name, low in [("z", 2), ("a", 0), ("a", 2), ("inf", 1)]]
    signed = Symbol("u", None).size
    leaves = st.one_of(st.sampled_from([*symbols, signed]), st.integers(-3, 9))

    def combine(sizes):
        divisors = st.sampled_from([2, 3, symbols[0], symbols[2]])
        return st.one_of(
            st.builds(lambda a, b: a + b, sizes, sizes),
            st.builds(lambda a, b: a * b, sizes, leaves),
            st.builds(lambda a, b: a // b, sizes, divisors),
            st.builds(lambda a, b: a % b, sizes, divisors),
            st.builds(size_max, sizes, sizes),
        )

    graph = returning(data.draw(st.recursive(leaves, combine, max_leaves=5)))
    graph.block.add_parameter(TensorType(tuple(symbols), torch.float32))
    graph.block.add_parameter(ScalarType(torch.int64, signed))
    inputs = torch.empty(5, 3, 2, 1), -7
    assert run(round_trip(graph), *inputs) == run(graph, *inputs)


def test_names_are_made_legal_and_distinct():
    graph = Graph()
    for name in ["x", "x", "x.1", "self.rows[0]", "θ", "7", None]:
        graph.block.add_parameter(BOOL, name)
    names = [value.name for value in round_trip(graph).inputs]
    assert names == ["x", "x.1", "x.1.1", "self.rows_0_", "θ", None, None]


def test_text_does_not_depend_on_the_order_in_which_constants_were_made():
    graphs = [Graph(), Graph()]
    for graph, order in zip(graphs, [(1, 2.0, "unused", 9), (9, "unused", 2.0, 1)], strict=True):
        for item in order:
            graph.constant(item)
        graph.block.set_results([graph.constant(2.0), graph.constant(1)])
    assert str(graphs[0]) == str(graphs[1])
    assert "return (%0, %1)" in str(graphs[0])


def test_a_long_text_may_have_a_node_with_more_operands_than_a_tensor_has_dimensions():
    count = 1500
    names = [f"%x{at}" for at in range(count)]
    inputs = ", ".join(f"{name} : Float(2)" for name in names)
    text = f"""graph({inputs}):
      %list : Tensor[] = prim::ListConstruct({", ".join(names)})
      %dim : int = prim::Constant[value=0]()
      %y : Tensor = aten::stack(%list, %dim)
      return (%y)"""
    rows = torch.randn(count, 2)
    assert torch.equal(autodiff.run(autodiff.parse(text), *rows)[0], rows)
