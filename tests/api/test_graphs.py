"""`jit` of a graph, and of what TorchScript has compiled."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autodiff
from autodiff.ir.errors import ShapeError
from tests.compatibility import programs
from tests.ir.text import test_torchscript as scripts
from tests.ir.text.gradient_checks import df_inputs
from tests.ir.text.test_dialects import by_dtype
from tests.oracle import assert_like_eager, assert_same, leaf

pytestmark = scripts.pytestmark

RECURRENCE = """
graph(%xs : Float(t, n), %h : Float(n), %trips : int):
  %true : bool = prim::Constant[value=1]()
  %zero : int = prim::Constant[value=0]()
  %last : Float(n) = prim::Loop(%trips, %true, %h)
    block0(%i : int, %state : Float(n)):
      %x = aten::select(%xs, %zero, %i)
      %product = aten::mul(%x, %state)
      %next = aten::tanh(%product)
      -> (%true, %next)
  return (%last)
"""


def recurrence(xs, h, trips):
    for i in range(trips):
        h = (xs[i] * h).tanh()
    return h


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("AUTODIFF_KERNELS", "0")


def doubles():
    return leaf(3, 4, dtype=torch.float64), leaf(6, 4, dtype=torch.float64)


@pytest.mark.parametrize("kind", ["Float(t, n)", "Float(*, *)", "Tensor"])
def test_a_loop_of_text_is_native_at_any_size(kind):
    text = RECURRENCE.replace("Float(t, n)", kind)
    text = text if "t, n" in kind else text.replace("Float(n)", "Tensor")
    compiled = autodiff.jit(autodiff.parse(text), strict=True)
    for length in 5, 7, 9:
        args = leaf(length, 3), leaf(3), length - 1
        assert_like_eager(recurrence, args, compiled=compiled)
    assert compiled.compilations == 2
    assert [loop.native for loop in compiled.explain(*args).loops] == [True]
    with pytest.raises(IndexError):
        compiled(*args[:2], 10)


def test_inputs_that_do_not_fit_raise_as_in_run():
    compiled = autodiff.jit(autodiff.parse(RECURRENCE))
    with pytest.raises(ShapeError, match="n is 3"):
        compiled(leaf(2, 3), leaf(1), 2)
    with pytest.raises(ShapeError, match="got Double"):
        compiled(leaf(2, 3).double(), leaf(3), 2)
    with pytest.raises(TypeError, match="takes 3, but got 2"):
        compiled(leaf(2, 3), leaf(3))


@pytest.mark.parametrize("function", programs.FUNCTIONS, ids=lambda f: f.__name__)
def test_a_traced_graph_and_its_gradient(function, interpreted):
    args = programs.arguments()
    graph = autodiff.parse(str(autodiff.trace(function, *args)))
    assert_like_eager(function, args, compiled=autodiff.jit(graph, strict=True))
    gradient, plain = autodiff.differentiate(graph), [x.detach() for x in args]
    outputs = autodiff.run(gradient.f, *plain)
    inputs = df_inputs(gradient, plain, outputs, {0: torch.ones_like(outputs[0])})
    assert_same(autodiff.jit(gradient.df, strict=True)(*inputs), autodiff.run(gradient.df, *inputs))


def test_a_traced_module_keeps_its_parameters(interpreted):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(4, 3)
    compiled = autodiff.jit(autodiff.trace(model, x), strict=True)
    parameters = list(model.parameters())
    assert_same(*(torch.autograd.grad(f(x).sum(), parameters) for f in (compiled, model)))
    assert_same(pickle.loads(pickle.dumps(compiled))(x), model(x))
    with pytest.raises(ValueError, match="trace with a tensor that requires one"):
        compiled(leaf(4, 3))


def test_a_traced_draw_is_new_in_each_call(interpreted):
    x = leaf(200)
    compiled = autodiff.jit(autodiff.trace(lambda x: F.dropout(x, 0.5), x), strict=True)
    first, second = compiled(x), compiled(x)
    assert not torch.equal(first, second)
    assert_same(torch.autograd.grad(first.sum(), x)[0], (first / x).detach())


@pytest.mark.parametrize("function", scripts.STRAIGHT)
def test_a_scripted_function(function, interpreted):
    compiled = autodiff.jit(torch.jit.script(function), strict=True)
    assert_like_eager(function, doubles(), compiled=compiled)


@pytest.mark.parametrize("function", scripts.UNLIKE_PYTHONS)
def test_an_operator_whose_python_function_takes_other_arguments(function, interpreted):
    compiled = autodiff.jit(torch.jit.script(function), strict=True)
    assert_like_eager(function, doubles(), compiled=compiled)


@pytest.mark.parametrize("function", scripts.LOOPS)
def test_scripted_control_flow(function, interpreted):
    compiled = autodiff.jit(torch.jit.script(function), strict=True)
    assert_like_eager(function, (*doubles(), 3), compiled=compiled)


def test_a_scripted_helper_is_inlined_in_a_loop():
    @torch.jit.script
    def step(x, h, scale: float = 2.0):
        return (x * h * scale).tanh()

    def function(xs, h):
        for x in xs:
            h = step(x, h=h) + step(x, h, 1)
        return h

    args = leaf(40, 3), leaf(3)
    report = assert_like_eager(function, args).explain(*args)
    assert [loop.native for loop in report.loops] == [True] and not report.foreign_ops


def test_torchs_trace_keeps_its_exact_constants_and_takes_other_sizes(interpreted):
    table = torch.randn(20, dtype=torch.float64)
    traced = torch.jit.trace(
        lambda x: (x * table / 3.1415926535).sum(1), torch.ones(2, 20).double()
    )
    assert_like_eager(traced, [leaf(5, 20, dtype=torch.float64)])


def test_sizes_in_torchs_trace_stay_known(interpreted):
    def split_heads(x):
        heads = x.view(x.size(0), 2, torch.div(x.size(1), 2, rounding_mode="trunc"))
        return heads.transpose(0, 1).view(2, 1, x.size(0) * 1, -1).sin()

    traced = torch.jit.trace(split_heads, torch.ones(3, 4))
    assert_like_eager(traced, [leaf(5, 6)])


@pytest.mark.parametrize("training", [True, False])
def test_a_scripted_module(training, interpreted):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
    compiled = autodiff.jit(torch.jit.script(copy.deepcopy(model)), strict=True)
    assert_like_eager(model.train(training), [leaf(5, 3)], compiled=compiled.train(training))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_script_compares_dtypes(dtype, interpreted):
    args = [leaf(3, 4).detach().to(dtype).requires_grad_(), leaf(4)]
    compiled = autodiff.jit(torch.jit.script(by_dtype), strict=True)
    assert_like_eager(by_dtype, args, compiled=compiled)


def test_the_larger_of_an_int_and_a_float_is_a_float_in_a_script(interpreted):
    scripted = torch.jit.CompilationUnit("def f(x, a: float):\n  return x * max(a, 3)\n").f
    x = torch.arange(3)
    assert_same(autodiff.jit(scripted, strict=True)(x, 2.5), scripted(x, 2.5))


def in_containers(x, pair: tuple[float, list[int]], table: dict[str, list[float]], to: torch.dtype):
    pair[1].append(1)
    table["a"].append(1.0)
    return x * pair[0], x * table["a"][0], x.to(to) * len(pair[1])


def test_a_script_converts_and_copies_nested_arguments(interpreted):
    scripted, args = torch.jit.script(in_containers), ((2, [1]), {"a": [2]}, torch.int16)
    compiled = autodiff.jit(scripted, strict=True)
    for _ in range(2):
        assert_same(compiled(torch.arange(3), *args), scripted(torch.arange(3), *args))
    assert args[:2] == ((2, [1]), {"a": [2]})


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = [1.0]

    def forward(self, x):
        self.seen.append(2.0)
        return x * len(self.seen)


def test_a_scripted_modules_list_keeps_its_changes():
    compiled = autodiff.jit(torch.jit.script(Remembering()))
    with pytest.warns(match="may change `self.seen`"):
        assert [compiled(torch.ones(())).item() for _ in range(3)] == [2, 3, 4]


def passed_through_no_grad(x):
    with torch.no_grad():
        same, also_same = x.contiguous(), x.to(x.dtype)
        copied, cast = x.t().contiguous(), x.double()
    return same * 2 + also_same * 3 + copied.t() * x + cast * x


def test_an_op_with_nothing_to_do_under_no_grad_keeps_the_history(interpreted):
    compiled = autodiff.jit(torch.jit.script(passed_through_no_grad), strict=True)
    assert_like_eager(passed_through_no_grad, [leaf(2, 3)], compiled=compiled)


def test_a_script_that_first_ran_unoptimised(interpreted):
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(5, affine=False)).double())
    x = leaf(4, 5).double()
    with torch.jit.optimized_execution(False):
        expected = model(x)
    torch.testing.assert_close(autodiff.jit(model, strict=True)(x), expected)


def test_a_scripted_module_without_a_forward(interpreted):
    model, x = nn.GRU(3, 2).double(), leaf(4, 1, 3).double()
    compiled = autodiff.jit(torch.jit.script(model), strict=True)  # Torch keeps only its overloads.
    torch.testing.assert_close(autodiff.jit(compiled.forward__0, strict=True)(x), model(x))


def test_script_that_cannot_be_read_runs_as_it_is(capsys):
    @torch.jit.script
    def noisy(x):
        print("called")
        return x * 2

    with pytest.warns(UserWarning, match="prim::Print"):
        assert autodiff.jit(noisy)(torch.ones(1)).item() == 2
    assert capsys.readouterr().out == "called\n"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.adaptive_max_pool2d(x, 2),
        lambda x: F.adaptive_max_pool3d(x, 2),
        lambda x: torch.cdist(x, x * 2, compute_mode="donot_use_mm_for_euclid_dist"),
        lambda x: x[torch.where(x > 0)].sum(),
    ],
)
def test_a_traced_operator_that_differs_from_pythons_function(function, interpreted):
    x = leaf(2, 3, 4, 4)  # A batch of two unpacks as if it were values and indices.
    compiled = autodiff.jit(torch.jit.trace(function, x), strict=True)
    assert_like_eager(function, [x], compiled=compiled)


def test_core_ops_on_numbers_keep_their_types_in_an_untyped_graph(interpreted):
    graph = autodiff.parse("""
        graph(%x : Tensor, %a : float, %n : int):
          %floor : float = aten::floor(%a)
          %round : float = aten::round(%n)
          %rest : float = aten::fmod(%n, %n)
          %power : int = aten::pow(%n, %n)
          %y : Tensor = aten::mul(%x, %floor)
          %z : Tensor = aten::mul(%x, %power)
          return (%y, %z, %round, %rest)
    """)
    x = torch.arange(3)
    for outputs in autodiff.run(graph, x, 2.5, 3), autodiff.jit(graph, strict=True)(x, 2.5, 3):
        assert_same(outputs, (x * 2.0, x * 27, 3.0, 0.0))
