"""The user's code behind torch's decorators and callbacks, and torch's managers as state."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.overrides import handle_torch_function, has_torch_function, wrap_torch_function

import autodiff
from tests.capture.scenarios import scenario
from tests.oracle import assert_like_eager, leaf

X = torch.tensor([[1.0, -2.0], [0.5, 3.0]])


def _overridable(function):
    def wrapper(x):
        if has_torch_function((x,)):
            return handle_torch_function(wrapper, (x,), x)
        return function(x)

    return wrapper


@scenario
def test_a_decorated_function_is_guarded_and_has_its_effects(jit):
    state, seen = SimpleNamespace(scale=1.0, calls=0), []

    def scaled(x):
        state.calls += 1
        return x @ x * state.scale

    decorators = torch.autocast("cpu"), torch.jit.script_if_tracing
    for decorator in (*decorators, wrap_torch_function(lambda x: (x,)), _overridable):
        compiled = jit(decorator(scaled))
        for state.scale in (2.0, 3.0):
            seen += [compiled(X), state.calls]
    return seen


def test_a_loop_under_the_autocast_decorator_is_rolled():
    @torch.autocast("cpu", enabled=False)
    def scan(xs):
        h = xs[0]
        for x in xs:
            h = h.sin() + x
        return h

    xs = leaf(50, 2)
    assert assert_like_eager(scan, [xs]).explain(xs).loops[0].rolled


@scenario
def test_a_decorator_that_the_call_applies(jit):
    state = SimpleNamespace()

    @jit
    def outer(x):
        y = x * 2

        @torch.autocast("cpu")
        def inner(z):
            return z @ y * state.scale

        return inner(x)

    return [outer(X * state.scale) for state.scale in (1.0, 2.0, 4.0)]


@scenario
def test_a_forward_that_is_wrapped_on_the_instance(jit):
    layer = nn.Linear(2, 2, bias=False)
    layer.forward = torch.autocast("cpu")(layer.forward)
    compiled = jit(layer)
    return [compiled(X) for layer.weight in (nn.Parameter(X), nn.Parameter(X.T * 2))]


@scenario
def test_a_custom_function_with_decorated_methods(jit):
    state, seen = SimpleNamespace(calls=0), []

    class Reverse(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
        def forward(ctx, x):
            state.calls += 1
            return x * state.scale

        @staticmethod
        @once_differentiable
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            return -grad * state.scale

    compiled, x = jit(lambda x: Reverse.apply(x).sum()), leaf(2)
    for state.scale in (2.0, 3.0):
        seen += [y := compiled(x), torch.autograd.grad(y, x), state.calls]
    return seen


@scenario
def test_a_custom_function_whose_methods_are_replaced(jit):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    compiled, x, seen = jit(lambda x: Double.apply(x).sum()), leaf(2), []
    for name in ("unused", "backward", "forward"):
        setattr(Double, name, staticmethod(lambda ctx, x: x * 5))
        seen += [y := compiled(x), torch.autograd.grad(y, x)]
    return seen


def _managers():
    yield from (torch.autocast("cpu", enabled=False), torch.autocast("cpu"))
    yield from (torch.inference_mode(False), torch.inference_mode())


@scenario
def test_the_settings_of_a_manager_that_is_given(jit):
    @jit
    def square(x, manager):
        with manager:
            return x @ x

    x = X.clone().requires_grad_()
    return [square(x, manager) for manager in _managers()]


@scenario
def test_the_settings_of_a_decorator(jit):
    compiled, x = jit(lambda f, x: f(x)), X.clone().requires_grad_()
    return [compiled(manager(lambda x: x @ x), x) for manager in _managers()]


def test_entering_a_manager_does_not_recompile():
    manager = torch.autocast("cpu")
    compiled = autodiff.jit(manager(lambda x: x @ x), strict=True)
    compiled(X)
    with torch.autocast("cpu", dtype=torch.float16), manager:
        pass
    compiled(X)
    assert compiled.compilations == 1


@scenario
def test_a_function_that_torch_calls_back(jit):
    loss = nn.TripletMarginWithDistanceLoss(distance_function=nn.PairwiseDistance())
    compiled, triplet = jit(loss), torch.randn(3, 4, 3)
    return [compiled(*triplet) for loss.distance_function.norm in (1.0, 2.0)]
