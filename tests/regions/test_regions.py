"""Python runs the lines that can't be captured, and the code round them is compiled."""

import contextlib
import functools
import gc
import sys
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autodiff
from autodiff.capture.guards import History
from tests.oracle import assert_like_eager, assert_same, leaf
from tests.regions.outside import assert_same_effects, assert_same_failure, loops_of, tell, told


def scan(xs):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h + x)
    return h


def test_loops_on_both_sides_of_a_line_are_compiled():
    def run(xs):
        h = scan(xs)
        scale = float(np.abs(h.detach().numpy()).max())
        tell("between", h)
        for _ in range(40):
            h = h * scale
        return h

    xs = leaf(40, 3)
    compiled = assert_same_effects(run, xs, order=2)
    assert_same_effects(run, leaf(40, 3), compiled=compiled)
    report, first = compiled.explain(xs), run.__code__.co_firstlineno
    assert [loop.native for loop in report.loops] == [True, True]
    assert compiled.compilations == report.graphs
    assert "data leaves torch" in report.python_lines[0].reason
    assert report.python_lines[0].line == first + 2 and "Run by Python" in str(report)
    with pytest.raises(autodiff.CompileError, match="not one graph"):
        compiled.graph_for(xs)


class Timed(nn.Module):
    def forward(self, xs):
        self.__started = time.perf_counter()
        return scan(xs)


class Logged(Timed):
    @torch.enable_grad()
    def forward(self, xs):
        with contextlib.ExitStack() as stack:
            stack.callback(tell, "left")
            tell("entered")
            return super().forward(xs)


def test_a_line_deep_in_modules_costs_only_itself():
    model, xs = nn.Sequential(nn.Identity(), Logged()), leaf(40, 3)
    model[1].register_forward_hook(lambda module, args, out: tell(out))
    assert loops_of(assert_same_effects(model, xs), xs) == [True]


def test_variables_keep_their_meaning_across_regions():
    def run(x, flag):
        global counted
        total = x * 2

        def add(y):
            nonlocal total
            total = total + y

        if flag:
            extra = x.sin()
        gone = x.cos()
        tell(sorted(locals()))
        add(gone)
        del gone
        counted = total * 3
        tell(total, counted)
        try:
            return total + extra
        except UnboundLocalError:
            return total
        finally:
            tell("done")

    compiled = assert_same_effects(run, leaf(3), True)
    assert_same_effects(run, leaf(3), False, compiled=compiled)


def test_a_line_that_looks_at_its_frame_sees_every_variable():
    def run(x):
        scale = 6.0
        y = x * scale
        tell(sys._getframe().f_locals["scale"])
        return y

    assert_same_effects(run, leaf(3))


def test_a_generator_and_a_constructor_are_followed():
    class Result:
        def __init__(self, xs):
            gc.collect(0)
            self.value = scan(xs)

    def results(xs):
        for scale in (1.0, 2.0):
            tell("next")
            yield Result(xs * scale)

    def run(xs):
        return [result.value for result in results(xs)]

    xs = leaf(40, 3)
    assert loops_of(assert_same_effects(run, xs), xs) == [True]


def test_a_failed_check_repeats_no_effect():
    def make():
        log, x = [], torch.ones(3)

        def run():
            log.append(x * 2)
            tell("before")
            log.append(x * 3)
            if not (x < 0).all():
                raise ValueError("not negative")
            tell("after")

        return run, lambda: log

    assert_same_failure(make, ValueError)


def test_a_users_error_leaves_the_loop_compiled_for_later_calls():
    def run(xs, w):
        tell("start")
        h = xs[0]
        for x in xs:
            h = torch.tanh(h @ w + x)
        return h

    compiled, args = autodiff.jit(run, strict=True), (leaf(40, 3), leaf(3, 3))
    with pytest.raises(RuntimeError, match=r"size mismatch|cannot be multiplied"):
        compiled(args[0], leaf(4, 4))
    assert loops_of(assert_same_effects(run, *args, compiled=compiled), *args) == [True]


def test_a_result_that_capture_cannot_make_costs_no_loop():
    def run(xs):
        h = scan(xs)
        rows = iter(h)
        return h, rows

    xs, compiled = leaf(40, 3), autodiff.jit(run, strict=True)
    h, rows = compiled(xs)
    assert_same([h, next(rows)], [scan(xs), scan(xs)[0]])
    assert loops_of(compiled, xs) == [True]


def test_a_step_that_needs_python_is_compiled_and_warned_of():
    def run(h, w):
        for step in range(40):
            shift = float(np.median(h.detach().numpy()))
            for _ in range(2):
                h = torch.tanh(h @ w - shift) * 0.5 + h.sin() * 0.5
            if h.sum() > 100 or step == 37:
                break
        return h

    args = leaf(3, dtype=torch.float64), leaf(3, 3, dtype=torch.float64)
    with pytest.warns(UserWarning, match="loop is left to Python: a tensor's data") as warned:
        compiled = assert_same_effects(run, *args, strict=False)
    report = compiled.explain(*args)
    assert len(warned) == 1 and report.forward_kernels and report.loops[-1].in_python
    with pytest.raises(autodiff.CompileError, match="left to Python"):
        autodiff.jit(run, strict=True)(*args)


def test_python_sees_the_whole_gradient_of_a_tensor_between_regions():
    def run(x):
        h = x.sin()
        y = (h * h).exp()
        tell(y)
        h.register_hook(tell)
        return y + h

    assert_same_effects(run, leaf(3))


def test_a_backward_that_python_runs_keeps_objects_and_has_its_loops_compiled():
    class Field:
        def __init__(self, rate):
            self.rate = rate

    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, field, y):
            ctx.field = field
            for _ in range(40):
                y = y * field.rate
            return y

        @staticmethod
        def backward(ctx, grad):
            field = ctx.field
            tell("backward", grad)
            for _ in range(40):
                grad = grad * field.rate
            return None, grad

    def run(y):
        return Solve.apply(Field(0.99), y)

    y = leaf(3)
    assert loops_of(assert_same_effects(run, y), y) == [True, True]


def test_an_object_for_backward_that_each_call_makes_costs_no_compilation():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, y):
            ctx.layer = layer
            return y * 2

        @staticmethod
        def backward(ctx, grad):
            return None, ctx.layer(grad.detach().numpy())

    class Layer:
        def __call__(self, array):
            return torch.from_numpy(array * 2)

    def run(xs):
        layer, h = Layer(), scan(xs)
        for _ in range(2):
            h = Scale.apply(layer, h)
        return h

    compiled = assert_same_effects(run, xs := leaf(40, 3))
    before = compiled.compilations
    assert assert_same_effects(run, xs, compiled=compiled).compilations == before


@pytest.mark.filterwarnings("ignore:.*left to Python")
def test_a_region_that_would_be_compiled_for_each_step_is_left_alone():
    def run(h):
        history = []
        for _ in range(30):
            h = h * float(np.median(h.detach().numpy()) > -9)
            for _ in range(3):
                h = h.sin()
            history.append(h)
            h = h + history[len(history) // 2] * len(str(len(history)))
        return h

    assert assert_same_effects(run, leaf(3, dtype=torch.float64), strict=False).compilations <= 5


@pytest.mark.filterwarnings("ignore:.*left to Python")
@pytest.mark.parametrize("signs", [[1], [-1], [1, -1]], ids=["one way", "the other", "both"])
def test_a_step_may_choose_a_module_by_data(signs):
    class Reversed(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return -self.inner(x)

    def run(h, times):
        tell()
        for t in times:
            layer = nn.Tanh()
            if t > 0:
                layer = Reversed(layer)
            h = layer(h + t)
        return h

    args = leaf(3), torch.tensor(signs * 40, dtype=torch.float32)
    compiled = assert_same_effects(run, *args, strict=len(signs) == 1)
    assert len(signs) == 2 or loops_of(compiled, *args) == [True]


def test_a_checkpoint_sees_the_same_run_twice():
    def run(xs):
        tell("run")
        return scan(xs)

    outer = functools.partial(checkpoint, autodiff.jit(run), use_reentrant=False)
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert_like_eager(run, (leaf(9, 3),), compiled=outer)


def test_a_seed_inside_the_function_gives_eagers_numbers():
    def run(x):
        torch.manual_seed(3)
        return (x * torch.randn(3)).sin(), x.cos()

    assert_same_effects(run, leaf(3), strict=False)


def test_an_unfinished_generator_and_a_users_base_exception_leave_nothing_of_capture():
    class Leave(BaseException):
        pass

    def make():
        log = []

        def steps(x):
            try:
                while True:
                    yield x
            finally:
                log.append("closed")

        def run():
            log.append("started")
            for x in steps(torch.ones(2)):
                raise Leave(x * 2)

        return run, lambda: log

    assert_same_failure(make, Leave)


def test_the_loop_in_a_library_ops_python_kernel_is_compiled():
    with torch.library._scoped_library("regions_test", "FRAGMENT") as library:
        library.define("scan(Tensor xs) -> Tensor")
        library.impl("scan", scan, "CompositeImplicitAutograd")
        xs = leaf(40, 3)
        compiled = assert_like_eager(lambda xs: torch.ops.regions_test.scan(xs * 2), [xs])
        assert loops_of(compiled, xs) == [True]


def test_explain_makes_no_call():
    told.clear()
    report = autodiff.jit(lambda x: tell(x) or x * 2).explain(leaf(3))
    assert not told and not report.is_complete and len(report.python_lines) == 1


def test_a_message_gives_the_calls_that_lead_to_the_cause():
    def inner(x):
        return x.numpy()

    def outer(x):
        return inner(x)

    with pytest.raises(autodiff.CompileError, match=r"(?s)return inner\(x\).*return x.numpy\(\)"):
        autodiff.jit(outer, strict=True)(torch.ones(3))


def test_the_loop_inside_a_recurrent_module_is_listed():
    model, xs = autodiff.jit(nn.GRU(2, 2), strict=True), torch.randn(9, 1, 2)
    assert loops_of(model, xs) == [True]


def test_a_region_that_capture_refuses_at_its_very_end():
    def run(xs):
        h, rows = xs[0], []
        while len(rows) < len(xs) and h.abs().sum() < 99:
            h = 0.5 * h + xs[len(rows)]
            rows.append(h)
        stacked = torch.stack(rows)
        h[0].zero_()
        return stacked

    with warnings.catch_warnings(action="ignore"):
        assert_like_eager(run, (leaf(3, 2),), strict=False)


def test_regions_tell_explain_what_they_timed(monkeypatch):
    monkeypatch.setattr(History, "begin_capture", lambda self: self.choices.append("timed"))

    def run(xs):
        for x in xs:
            tell(1)
            xs = xs + x
        return scan(xs)

    compiled = autodiff.jit(run)
    compiled(xs := torch.randn(40, 2))
    assert len(compiled.explain(xs).choices) > compiled.compilations > 0


def test_a_function_under_torch_compile_is_called_as_it_is():
    inner = torch.compile(lambda x: x.sin(), backend="eager")

    def outer(x):
        y = inner(x * 2)
        return y + 1

    assert_like_eager(outer, [torch.randn(3, requires_grad=True)], strict=False)
