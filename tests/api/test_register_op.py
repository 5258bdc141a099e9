"""A registered op is one node under `jit`, and the same function outside it."""

import numpy
import pytest
import torch

import autodiff
from tests.samples import leaf

softplus = autodiff.register_op(
    "numpy_softplus",
    eager=lambda x, scale=1.0: torch.as_tensor(numpy.logaddexp(0, x.numpy() * scale)),
    shape=lambda x, scale: x,
    gradient=lambda grad, result, x, scale: {"x": grad * scale * torch.sigmoid(x * scale)},
)

ends = autodiff.register_op(
    "ends",
    eager=lambda x, weight: (x[1:] * weight, x[:1]),
    shape=lambda x, weight: (x.with_sizes([x.sizes[0] - 1]), x.with_sizes([1])),
    gradient=lambda grad, result, x, weight: {
        "x": torch.cat([grad[1], grad[0] * weight]),
        "weight": grad[0] * x[1:],
    },
)


def strictly(fn):
    return autodiff.jit(fn, strict=True)


@pytest.mark.parametrize("wrap", [lambda fn: fn, strictly])
def test_values_and_gradients(wrap):
    fn, x = wrap(lambda x: softplus(x.sin(), scale=2.0) * x), leaf(3, 2)
    torch.testing.assert_close(fn(x), torch.nn.functional.softplus(2 * x.sin()) * x)
    assert torch.autograd.gradcheck(fn, (x,)) and torch.autograd.gradgradcheck(fn, (x,))


def test_one_node_that_is_not_foreign():
    compiled, x = strictly(lambda x: softplus(x * x)), leaf(4)
    kinds = [node.kind for node in compiled.gradient_for(x).f.walk()]
    assert kinds.count("custom::numpy_softplus") == 1
    report = compiled.explain(x)
    assert not report.foreign_ops and report.backward_kernels == 1


@pytest.mark.parametrize("wrap", [lambda fn: fn, strictly])
def test_two_results_and_changing_sizes(wrap):
    fn = wrap(lambda x, weight: ends(x.exp(), weight))
    for length in range(3, 8):
        assert torch.autograd.gradcheck(fn, (leaf(length), leaf()))
    assert getattr(fn, "compilations", 0) <= 2


def test_inside_a_rolled_loop():
    def scan(xs):
        h = xs[0]
        for x in xs:
            h = softplus(h * x, 0.5)
        return h

    xs = leaf(40, 2)
    assert strictly(scan).explain(xs).loops[0].rolled
    torch.testing.assert_close(
        *(torch.autograd.grad(f(xs).sum(), xs) for f in (strictly(scan), scan))
    )


def test_text_can_run_it():
    x = leaf(3)
    graph = autodiff.parse(str(autodiff.trace(softplus, x)))
    torch.testing.assert_close(autodiff.run(graph, x), (softplus(x),))


def test_a_formula_that_calls_its_own_op_has_a_second_derivative():
    mirror = autodiff.register_op(
        "mirror",
        eager=lambda x: x.flip(0),
        shape=lambda x: x,
        gradient=lambda grad, result, x: {"x": mirror(grad)},
    )
    assert torch.autograd.gradgradcheck(strictly(lambda x: mirror(x).sin() * x), (leaf(3),))


def test_parameters_need_names():
    with pytest.raises(TypeError, match="named parameters"):
        autodiff.register_op("tan", eager=torch.tan, shape=lambda x: x, gradient=dict)


def test_a_wrong_shape_rule_is_caught():
    total = autodiff.register_op(
        "total", eager=lambda x: x.sum(), shape=lambda x: x, gradient=lambda grad, result, x: {}
    )
    for fn in total, strictly(total):
        with pytest.raises(RuntimeError, match=r"returned Double\(.*`shape` says Double\(3"):
            fn(leaf(3))


def test_a_wrong_formula_is_named():
    twice = autodiff.register_op(
        "twice", eager=lambda x: x * 2, shape=lambda x: x, gradient=lambda grad, y, x: {"z": grad}
    )
    with pytest.raises(TypeError, match=r"keys among \['x'\]"):
        twice(leaf()).backward()
