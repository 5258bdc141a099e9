"""`run` names what is wrong with its inputs."""

import pytest
import torch

from autodiff import trace
from autodiff.api.run import run
from autodiff.ir.errors import RunError, ShapeError
from autodiff.ir.parser import parse
from tests.oracle import assert_like_eager, assert_same, leaf


def product(a, b):
    return parse(f"graph(%a : {a}, %b : {b}):\n  %c = aten::mul(%a, %b)\n  return (%c)")


def test_returns_a_tuple():
    outputs = run(product("Float(n, 2)", "float"), torch.ones(3, 2), 2)
    torch.testing.assert_close(outputs, (torch.full((3, 2), 2.0),))
    assert type(outputs) is tuple


def test_changing_an_output_leaves_the_graphs_constant():
    graph = parse("graph(): %c : Float(2) = prim::Constant[value=[1.0, 2.0]]() return (%c)")
    run(graph)[0].zero_()
    assert run(graph)[0].tolist() == [1, 2]


def test_none_is_an_undefined_gradient():
    text = "graph(%a : Float(n), %b : Float(n)): %c = prim::AutogradAdd(%a, %b) return (%c, %a)"
    total, undefined = run(parse(text), None, torch.ones(2))
    assert total.tolist() == [1, 1] and undefined is None


@pytest.mark.parametrize(
    ("types", "inputs", "error", "cause"),
    [
        (("Tensor", "Tensor"), [torch.ones(1)], TypeError, "takes 2, but got 1"),
        (("Tensor", "Tensor"), [torch.ones(1), 2.0], TypeError, r"\(%b\) as Tensor, but got float"),
        (("Tensor", "int"), [torch.ones(1), 2.5], TypeError, "as int, but got float"),
        (("Float(2)", "int"), [torch.ones(3), 1], ShapeError, r"Float\(2\), but got Float\(3\)"),
        (("Float(*)", "int"), [torch.ones(2, 2), 1], ShapeError, r"got Float\(2, 2\)"),
        (("Float(2)", "int"), [torch.ones(2).double(), 1], ShapeError, r"got Double\(2\)"),
        (("Float(n)", "Float(n)"), [torch.ones(2), torch.ones(1)], ShapeError, "n is 2"),
        (("Float(2*n)", "int"), [torch.ones(3), 1], ShapeError, r"got Float\(3\)"),
        (("Float(n)", "int(n)"), [torch.ones(3), 4], ShapeError, "got 4"),
        (("Float(*)", "Float(*)"), [torch.ones(2), torch.ones(3)], RuntimeError, "must match"),
        (
            ("Float(2)", "Float(2)"),
            [torch.ones(2), torch.ones(2, device="meta")],
            ShapeError,
            "same device, but found cpu and meta",
        ),
    ],
)
def test_bad_inputs(types, inputs, error, cause):
    with pytest.raises(error, match=cause):
        run(product(*types), *inputs)


def test_a_size_symbol_takes_its_value_from_an_input():
    graph = parse("graph(%a : Float(n)): %n : int = prim::Constant[value=n]() return (%n)")
    assert run(graph, torch.ones(4)) == (4,)
    with pytest.raises(ShapeError, match="gives the size k a value"):
        run(parse(str(graph).replace("value=n", "value=k")), torch.ones(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.max() * x,
        lambda x: x.median() * x.sum(),
        lambda x: x.min().exp(),
        lambda x: x.angle(),
        lambda x: x.div(2, rounding_mode="floor") * x,
    ],
)
def test_autograd_follows_ops_that_exist_for_their_gradient(function):
    x = torch.tensor([3.0, -1.0, 3.0, -1.0, 2.0], requires_grad=True)
    graph = trace(function, x)
    assert_like_eager(function, [x], order=2, compiled=lambda x: run(graph, x)[0])


def test_no_gradient_goes_to_an_input_that_was_traced_without_one():
    def function(x, y):
        return x * x.detach() * y

    x, y = leaf(3), leaf(3)
    (result,) = run(trace(function, x.detach(), y), x, y)
    grads = (torch.autograd.grad(z.sum(), y, retain_graph=True) for z in (result, function(x, y)))
    assert_same(*grads)
    with pytest.raises(RunError, match="trace with a tensor that requires one"):
        result.sum().backward()
