"""What torch prints for scripted and traced functions reads, runs and differentiates."""

import math
from typing import Optional

import pytest
import torch
import torch.nn.functional as F

from autodiff.api.run import run
from autodiff.gradients.differentiate import differentiate
from autodiff.ir.errors import CompileError, ParseError
from autodiff.ir.ops.script import ScriptOp
from autodiff.ir.parser import parse
from autodiff.script.shapes import propagate_shapes
from tests.ir.text.gradient_checks import assert_like_eager, pull_back

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


def randn(*sizes):
    return torch.randn(sizes, dtype=torch.float64)


def read(graph):
    parsed = parse(str(graph))
    assert str(parse(str(parsed))) == str(parsed)
    return parsed


def polynomial(x, w):
    return (x * w[0] + 2) * x - x / 4 + (1 - x) ** 2


def gated_cell(x, w):
    keep, new = (x @ w.t() + w[:, 0]).chunk(2, -1)
    return keep.sigmoid() * new.tanh(), new


def reductions(x, w):
    best, where = x.max(1)
    return x.sum() + w.mean(dim=(0, 1)), best * x.sum(-1), where, x.var(0), w.amax([-1], True)


def reshaping(x, w):
    rows = x.view(x.size(0) * 2, -1).transpose(0, 1).contiguous()
    joined = torch.cat([x, w[1:, :]], 0).unsqueeze(-1).permute(2, 0, 1).flatten(1)
    return rows[:, ::2].sin(), joined.square(), torch.stack([x[0], w[-1]], 1).reshape(-1).exp()


def network(x, w):
    hidden = F.gelu(F.linear(x, w, w[:, 1]), approximate="tanh")
    hidden = F.layer_norm(F.dropout(hidden, 0.5, False), [6])
    return F.log_softmax(F.leaky_relu(hidden, 0.25), dim=-1), F.mse_loss(F.silu(x), w[:3])


def casts(x, w):
    ones = torch.ones(x.size(0), 1, dtype=torch.float64)
    steps = torch.arange(x.size(1)) * 0.5
    return (x * ones + steps).to(torch.float32).double().tanh(), (w > 0).type_as(w) * w.clone()


def masks(x, w):
    chosen = torch.where(x > 0, x, x * x).masked_fill(x > 1, 0.5).clamp(min=-0.5)
    return chosen, w[torch.tensor([0, 2, 2])].cos(), x.detach() * x


def products(x, w):
    return torch.einsum("ij,kj->ik", x, w).softmax(0), torch.addmm(w[:, 0], x, w.t(), alpha=2)


def convolution(x, w):
    image = F.conv2d(w[None, None], x[None, None, :2, :2], padding=1)
    return F.max_pool2d(image, 2).tanh()


def in_place(x, w):
    y = x * 2
    row = y[1]
    y.neg_()
    y += w[:3]
    y[0, 1:] = w[0, :3].exp()
    row.sub_(w[5].square())
    return y.sin(), row.cos(), (w * w[0]).relu_()


def no_formula(x, w):
    return torch.special.bessel_j0(w.detach()) * w, torch.fft.rfft(x).abs(), w[w > 0].square().sum()


STRAIGHT = [
    polynomial,
    gated_cell,
    reductions,
    reshaping,
    network,
    casts,
    masks,
    products,
    convolution,
    in_place,
    no_formula,
]


@pytest.mark.parametrize("fn", STRAIGHT)
def test_scripted(fn):
    assert_like_eager(read(torch.jit.script(fn).graph), fn, [randn(3, 4), randn(6, 4)])


@pytest.mark.parametrize("fn", STRAIGHT)
def test_traced(fn):
    examples = randn(3, 4).requires_grad_(), randn(6, 4).requires_grad_()
    graph = read(torch.jit.trace(fn, examples, check_trace=False).graph)
    assert_like_eager(graph, fn, [x.detach() for x in examples])


@pytest.mark.parametrize("fn", [fn for fn in STRAIGHT if fn not in (in_place, no_formula)])
def test_known_sizes_turn_every_script_op_into_core_ops(fn):
    text = str(torch.jit.script(fn).graph)
    text = text.replace("Tensor,", "Double(3, 4),", 1).replace("Tensor):", "Double(6, 4)):", 1)
    graph = parse(text)
    propagate_shapes(graph)
    assert not [node.kind for node in graph.walk() if isinstance(node.op, ScriptOp)]
    assert_like_eager(graph, fn, [randn(3, 4), randn(6, 4)])


def mean_by_default(x, w):
    labels, weights = (w[:3] > 0).double(), w[0].detach().abs()
    return (
        F.binary_cross_entropy_with_logits(x, labels, pos_weight=weights),
        F.hinge_embedding_loss(x, labels * 2 - 1),
        F.margin_ranking_loss(x, w[3:], labels * 2 - 1),
        F.triplet_margin_loss(x, w[:3], w[3:]),
    )


def corrected(x, w):
    return x.var([1], correction=2), torch.norm(w, 2.0, [1], True), x.norm()


def spread_operands(x, w):
    return torch.tensordot(x, w, ([1], [1])), torch.block_diag(x, w)


UNLIKE_PYTHONS = [mean_by_default, corrected, spread_operands]


@pytest.mark.parametrize("fn", UNLIKE_PYTHONS)
def test_an_operator_whose_python_function_takes_other_arguments(fn):
    graph = read(torch.jit.script(fn).inlined_graph)
    assert_like_eager(graph, fn, [randn(3, 4), randn(6, 4)], second_order=False)


def recurrence(x, w, steps: int):
    state, states = torch.zeros_like(x[0]), []
    for t in range(steps):
        state = torch.tanh(x[t - 1] + w[:4] @ state)
        states.append(state)
    return torch.stack(states), len(states)


def carried(x, w, steps: int):
    for t in range(1, x.size(0) * steps, 2):
        x = (x * w[t % 3]).sin() / math.sqrt(x.size(1))
    return x


def halving(x, w, steps: int):
    count = 0
    while bool(x.abs().sum() > 1):
        x = x * w[0].sigmoid()
        count += 1
        if count > steps:
            break
    return x * count


def branching(x, w, steps: int):
    if steps > 2 and x.dim() == 2:
        return x.mm(w.t()).tanh() * float(w.sum().item())
    return w * w


def filling(x, w, steps: int):
    table = torch.zeros(steps, 4, dtype=x.dtype)
    for t in range(steps):
        table[t] = (table[t - 1].clone() + x[0]).sin() * w[t]
    return table


def growing(x, w, steps: int):
    for _ in range(steps):
        x = torch.cat([x, x[-1:] * w[0]])
    return x


def size_lists(x, w, steps: int):
    pair, sizes = (2, 6), list(x.size())
    if sizes == [3, 4]:
        sizes[0] = 1
    rows = [row * steps for row in w.unbind(0)]
    pooled = torch.max_pool2d(w.view([1] + list(w.shape)), [2, 2])  # noqa: RUF005
    return x.view(pair).sin(), (rows[-1] + rows.pop(0)).view(sizes), pooled, torch.norm(x, dim=1)


LOOPS = [recurrence, carried, halving, branching, filling, growing, size_lists]


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("fn", LOOPS)
def test_control_flow(fn, steps, typed):
    text = str(torch.jit.script(fn).graph)
    if typed:
        text = text.replace("Tensor,", "Double(3, 4),", 1).replace("Tensor,", "Double(6, 4),", 1)
    # A number that is read from a tensor has no gradient, in eager or here.
    assert_like_eager(read(text), fn, [randn(3, 4), randn(6, 4), steps])


def test_optional_argument():
    def affine(x, bias: Optional[torch.Tensor]):  # noqa: UP045
        return x * x if bias is None else x * bias

    graph = read(torch.jit.script(affine).graph)
    assert_like_eager(graph, affine, [randn(2, 3), randn(3)])
    assert_like_eager(graph, affine, [randn(2, 3), None])


def test_integer_tensor_argument():
    def lookup(table, rows):
        return F.cross_entropy(F.embedding(rows, table), rows) * (rows * table[0]).sum()

    graph = read(torch.jit.script(lookup).graph)
    assert_like_eager(graph, lookup, [randn(4, 3), torch.tensor([0, 2, 2])])


def test_raise_and_assert_keep_their_classes():
    def guarded(x, n: int):
        assert n < 10, "too many"
        if n < 0:
            raise ValueError(f"{n} is negative")
        return x * n

    graph = read(torch.jit.script(guarded).graph)
    assert_like_eager(graph, guarded, [randn(2), 3])
    with pytest.raises(ValueError, match="-1 is negative"):
        run(graph, randn(2), -1)
    with pytest.raises(AssertionError, match="too many"):
        run(differentiate(graph).f, randn(2), 11)


def test_backward_sees_the_draw_of_forward():
    def noisy(x):
        return F.dropout(x, 0.5, True) * torch.rand_like(x)

    gradient, x = differentiate(read(torch.jit.script(noisy).graph)), randn(50)
    torch.manual_seed(1)
    (first, *_), (second, *_) = run(gradient.f, x), run(gradient.f, x)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    torch.testing.assert_close(pull_back(gradient, [x], {0: torch.ones_like(x)})[0], first / x)


def test_run_writes_to_an_input_but_f_does_not():
    def bump(x):
        return x.add_(1).square()

    graph, x = read(torch.jit.script(bump).graph), torch.zeros(2)
    run(differentiate(graph).f, x)
    assert x.tolist() == [0, 0]
    run(graph, x)
    assert x.tolist() == [1, 1]


def test_traced_number_does_not_promote():
    graph = read(
        torch.jit.trace(lambda x, n: (x * 2.5, n * 0.5), (torch.ones(()), torch.arange(3))).graph
    )
    assert [y.dtype for y in run(graph, torch.ones(()), torch.arange(3))] == [torch.float32] * 2


@pytest.mark.parametrize(
    "table",
    [
        torch.tensor([1.5, -2.0, math.inf]),
        torch.tensor([[1, 2], [3, 4]]),
        torch.arange(8.0).view(2, 2, 2),
        torch.tensor([True, False]),
        torch.tensor([1e-5, 2e-5]),
        torch.tensor([[1e5, 2.5e5]]),
        torch.arange(10.0)[None] + 0.5,
        torch.zeros(0),
    ],
)
def test_traced_constant(table):
    graph = read(torch.jit.trace(lambda x: x * table, torch.ones(())).graph)
    torch.testing.assert_close(run(graph, torch.ones(()))[0], table.float())


def helper(x):
    return x + 1


def test_what_torch_leaves_out_of_the_text_is_named():
    def caller(x):
        return helper(x) * x

    large, x = torch.ones(11), torch.ones(11)
    for graph, cause in [
        (torch.jit.trace(lambda x: x * large, x).graph, "more than 10 elements"),
        (torch.jit.trace(torch.nn.Sequential(torch.nn.Linear(11, 1)), x).graph, "inlined_graph"),
        (torch.jit.script(caller).graph, "inlined_graph"),
    ]:
        with pytest.raises(ParseError, match=cause):
            read(graph)
    assert_like_eager(read(torch.jit.script(caller).inlined_graph), caller, [randn(2)])


def test_returned_list_is_refused_a_gradient():
    def pieces(x):
        return x.unbind(0)

    graph = read(torch.jit.script(pieces).graph)
    assert len(run(graph, randn(3))[0]) == 3
    with pytest.raises(CompileError, match="output 0"):
        differentiate(graph)


def returns_early(x, n: int):
    for i in range(n):
        x = x.sin() * 2
        if i == 1:
            return x * 3, (x.cos(), i)
    return x, (x * x, -1)


def returns_a_pair_or_none(x, n: int) -> tuple[torch.Tensor, int] | None:
    return None if n else (x, n)


@pytest.mark.parametrize("trips", [1, 3])
def test_a_tuple_that_a_branch_chooses_is_flattened(trips):
    graph = read(torch.jit.script(returns_early).graph)
    assert_like_eager(graph, returns_early, [randn(3), trips])
    assert run(read(torch.jit.script(returns_a_pair_or_none).graph), randn(3), trips) == (None,)


def test_running_statistics_get_no_gradient():
    def normalised(x, mean, variance):
        return torch.batch_norm(x, None, None, mean, variance, False, 0.1, 1e-5, False)

    x, *statistics = randn(4, 3).requires_grad_(), randn(3), randn(3).exp()
    gradient, vjp = differentiate(read(torch.jit.script(normalised).graph)), randn(4, 3)
    grads = pull_back(gradient, [x.detach(), *statistics], {0: vjp})
    torch.testing.assert_close(grads[0], torch.autograd.grad(normalised(x, *statistics), x, vjp)[0])
    assert grads.get(1) is None and grads.get(2) is None


def test_a_size_that_is_bound_inside_a_deferred_branch():
    def tail(x, other, n: int):
        if n > 0:
            x = x * x[n:].sum() + other.softmax(0)
        return x

    text = str(torch.jit.script(tail).graph).replace("Tensor", "Double(4)", 1)
    assert_like_eager(parse(text), tail, [randn(4), randn(4), 2])


def test_what_torchs_optimiser_makes_of_loops_branches_and_constants():
    def function(x, n: int):
        for i in range(n):
            x = x.sin() * torch.ones(3, dtype=torch.float64) + (1 if i > 2 else 2)
        return x

    scripted = torch.jit.script(function)
    for _ in range(3):
        scripted(randn(3), 11)
    graph = read(torch.jit.last_executed_optimized_graph())
    for trips in -3, 11:
        assert_like_eager(graph, function, [randn(3), trips])
