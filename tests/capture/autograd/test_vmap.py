"""`torch.vmap` inside `jit`: against eager's, and where that refuses, against a loop over rows."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import autodiff
from tests.oracle import assert_like_eager, assert_same, leaf


@pytest.fixture(autouse=True)
def interpreted(request, monkeypatch):
    """Kernels take time to compile, so only the tests of loops and masks get them."""
    if not any(word in request.node.name for word in ("trips", "loops", "rolled", "arm")):
        monkeypatch.setenv("AUTODIFF_KERNELS", "0")


def doubles(*size):
    return leaf(*size, dtype=torch.float64)


def assert_like_rows(function, rows, shared=(), order=1, **options):
    """`function(*row, *shared)`, mapped by us and by Python."""
    dims = (0,) * len(rows) + (None,) * len(shared)

    def by_python(*args):
        picked = zip(*args[: len(rows)], strict=True)
        return torch.stack([function(*row, *args[len(rows) :]) for row in picked])

    compiled = autodiff.vmap(function, dims, strict=True, **options)
    return assert_like_eager(by_python, (*rows, *shared), order, compiled=compiled)


def test_dims_trees_nesting_and_shared_results():
    def inner(pair, scale, shift):
        return {"sum": pair[0] * scale + pair[1].sum() + shift, "shared": scale.sin(), "n": 3}

    def run(x, y, scale):
        dims = {"sum": -1, "shared": 0, "n": None}
        mapped = vmap(inner, ((1, -1), None), dims)((x, y), scale, shift=2)
        return mapped, vmap(vmap(torch.dot, (None, 0)), (0, None))(x, x)

    assert_like_eager(run, (doubles(3, 4), doubles(2, 4), doubles(3)), order=2)


def test_a_function_mapped_beforehand_follows_its_state_and_the_batch_size():
    state = {"scale": 2}
    mapped = vmap(lambda x: (x * state["scale"]).cumsum(0))
    compiled = assert_like_eager(lambda x: mapped(x), (leaf(4, 3),))
    state["scale"] = 3
    for rows in (5, 6, 1, 0):
        assert_like_eager(lambda x: mapped(x), (leaf(rows, 3),), compiled=compiled)


def test_an_untaken_arm_reaches_no_value_and_no_gradient():
    def light(x, w):
        return (x * w).log() if x.sum() > 0 else (-x * w).sqrt()

    def heavy(x, w):
        if x.sum() > 0:
            assert x[0] > 0
            return torch.linalg.cholesky(torch.diag(x * w)) @ w
        return (-x * w).sqrt()

    x = (torch.rand(4, 2).double() + 0.1) * torch.tensor([[1], [-1], [1], [-1]])
    w = (torch.rand(2).double() + 1).requires_grad_()
    assert_like_rows(light, [x.requires_grad_()], [w], order=2)
    compiled = assert_like_rows(heavy, [x], [w], order=2)
    assert_same(compiled(-x.abs(), w), (x.abs() * w).sqrt())


def test_a_rejected_trial_before_an_arm_reaches_no_gradient():
    def cautious(x, w):
        root = x[0]
        for _ in range(3):
            root = root.sqrt() + w[0, 0]
            trial = (w @ x + 1).log()
            x = trial if trial.isfinite().all() else x * 0.5
        return x * root if root > 0 else x

    x, w = torch.tensor([[1.0, 2.0], [-4.0, 0.5], [3.0, -9.0]]).double(), torch.eye(2).double()
    assert_like_rows(cautious, [x.requires_grad_()], [w.requires_grad_()])


def read_by_steps(y, root):
    while 0 < y < 5:
        y = y + root
    return y


def carried_by_steps(y, root):
    while 0 < y < 5:
        y, root = y + root, root * 1.5
    return y


def read_by_counted_steps(y, root):
    for _ in range(int(y)):
        y = y + root
    return y


def read_by_an_arm(y, root):
    while y.abs() < 9:
        y = y + root if y > 0 else y * 2
    return y


def read_by_an_inner_loop(y, root):
    for bound in range(6):
        y = y * 1.1
        while 0 < y < bound:
            y = y + root
    return y


@pytest.mark.parametrize(
    "steps",
    [read_by_steps, carried_by_steps, read_by_counted_steps, read_by_an_arm, read_by_an_inner_loop],
)
def test_work_that_a_row_never_uses_reaches_no_gradient(steps):
    x = torch.tensor([1.5, -1.0, 2.5, 7.0], dtype=torch.float64, requires_grad=True)
    scale = torch.tensor(1.2, dtype=torch.float64, requires_grad=True)
    assert_like_rows(lambda x, scale: steps(x, (x * scale).sqrt()), [x], [scale])


def newton(x, rate):
    root = x
    while (root * root - x).abs() > 1e-3:
        root = root - rate * (root * root - x) / root
    return root


def test_each_row_makes_its_own_trips():
    x = torch.tensor([1.0, 2.0, 900.0, 0.3], dtype=torch.float64, requires_grad=True)
    compiled = assert_like_rows(newton, [x], [torch.tensor(0.5).double().requires_grad_()])
    assert all(loop.native for loop in compiled.explain(x, torch.tensor(0.5).double()).loops)


def test_an_empty_batch_makes_no_trips():
    def shrink(x, w):
        while x.sum() > 1:
            x = w @ x
        return x

    found = autodiff.vmap(shrink, (0, None), strict=True)(torch.ones(0, 2), torch.eye(2))
    assert found.shape == (0, 2)


def test_lengths_and_indices_that_differ_by_row():
    def prefix(x, length, w):
        h, seen = w.new_zeros(2), x.clone()
        for t in range(length):
            h = torch.tanh(w @ h + x[t])
            if h.sum() > 1.5:
                break
        seen[int(length) - 1] = h
        return seen * x[int(length) // 2]

    assert_like_rows(prefix, [doubles(4, 5, 2), torch.tensor([1, 5, 3, 2])], [doubles(2, 2)])


def test_gradients_of_rows_with_their_own_trips_and_arms():
    def loss(x, w):
        return newton(x, 0.5) * w if x > 0 else x * x

    x, w = torch.tensor([4.0, -2.0, 50.0]).double(), torch.tensor(1.5).double()
    found = autodiff.vmap(grad(loss, (0, 1)), (0, None), strict=True)(x, w)
    rows = [grad(loss, (0, 1))(row, w) for row in x]
    assert_same(found, tuple(map(torch.stack, zip(*rows, strict=True))))


def test_a_result_that_is_flat_in_its_row():
    assert_like_rows(lambda x: torch.fill(x, 2.0), [doubles(3, 4)])


def test_sizes_that_depend_on_a_row_and_foreign_ops_run_row_by_row():
    def ragged(x, w):
        return x[x > 0].square().sum() * torch.special.bessel_j0(x.detach()) + w

    assert_like_rows(ragged, [doubles(3, 4)], [doubles(4)])


@pytest.mark.parametrize("chunk", [1, 2, 5, 9])
def test_chunks(chunk):
    def run(x, w):
        return vmap(lambda row: ((w @ row).tanh(), w.sum()), chunk_size=chunk)(x)

    assert_like_eager(run, (leaf(5, 3), leaf(2, 3)))


@pytest.mark.parametrize("chunk", [None, 4])
def test_randomness(chunk):
    def noisy(x):
        for _ in range(3):
            x = x * torch.rand(4) if x.sum() > 0 else x
        return x

    x = torch.ones(6, 4, requires_grad=True)
    for randomness, distinct in (("same", 1), ("different", 6)):
        y = autodiff.vmap(noisy, randomness=randomness, chunk_size=chunk, strict=True)(x)
        assert len(y.detach().unique(dim=0)) == distinct
        assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())


def test_rows_draw_apart_from_a_generator():
    generator, x = torch.Generator(), torch.zeros(3)

    def noisy(x):
        return x + torch.rand((), generator=generator)

    assert len(autodiff.vmap(noisy, randomness="same", strict=True)(x).unique()) == 1
    with pytest.warns(UserWarning, match="Generator"):
        assert len(autodiff.vmap(noisy, randomness="different")(x).unique()) == 3
    with pytest.raises(RuntimeError, match="randomness error mode"):
        autodiff.vmap(noisy)(x)


class UnitGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def test_a_skipped_backward_makes_nothing_of_zeros():
    def function(x, w):
        while x.abs().sum() < 6:
            x = UnitGradient.apply(x * (2 + w * w)) if x[0] > 0 else x * 3
        return x

    x = torch.tensor([[0.1, 0.2], [-1.0, 0.5], [2.0, 1.0]]).double().requires_grad_()
    assert_like_rows(function, [x], [doubles(2)])


def test_writes_and_views_are_eagers():
    def run(x, counter):
        def row(x):
            counter.add_(1)
            x[0] = x[1] * 2
            return x[1:]

        return vmap(row, in_dims=1)(x)

    assert_like_eager(run, (torch.randn(3, 4), torch.zeros(())))
    x = torch.randn(3, 4)
    assert autodiff.vmap(lambda row: row[1], strict=True)(x).data_ptr() == x[0, 1].data_ptr()


def test_an_ensemble_with_its_own_filters_and_statistics():
    def member(x, weight, mean, variance):
        y = F.batch_norm(F.conv2d(x, weight, groups=2), mean, variance, training=True)
        return F.max_pool2d(y, 2).max()

    def run(*args):
        return vmap(member, (None, 0, 0, 0))(*args)

    statistics = torch.zeros(3, 4).double(), torch.ones(3, 4).double()
    assert_like_eager(run, (doubles(2, 2, 5, 5), doubles(3, 4, 1, 2, 2), *statistics))


@pytest.mark.parametrize("rows", [3, 9])
def test_small_matrices_through_nested_loops_that_differ_by_row(rows):
    def halved(x, count, w):
        for step in range(count):
            while x.abs().max() > 0.5:
                x = x * 0.5
            x = torch.stack([x[1], x[0].relu()]) @ w @ x.T + step
        return x

    assert_like_rows(halved, [doubles(rows, 2, 2), torch.arange(rows) % 4], [doubles(2, 2)])


def test_a_batch_of_gradients_taken_inside():
    def run(x, rows):
        return torch.autograd.grad(x.sin(), x, rows, create_graph=True, is_grads_batched=True)

    assert_like_eager(run, (doubles(3), doubles(4, 3)))


def test_a_row_is_memory_of_its_own():
    def second(x):
        return torch.as_strided_copy(x.clone(), (1,), (1,), storage_offset=1)

    assert_like_rows(second, [doubles(3, 2)])


def test_vmap_in_a_rolled_step():
    def run(w, x):
        for _ in range(40):
            x = vmap(lambda row, w: torch.tanh(w @ row), (0, None))(x, w)
        return x

    args = doubles(3, 3), torch.randn(4, 3).double()
    assert [loop.native for loop in assert_like_eager(run, args).explain(*args).loops] == [True]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: vmap(torch.add)(x, x[:2]),
        lambda x: vmap(torch.sin, in_dims=2)(x),
        lambda x: vmap(torch.add, in_dims=(0,))(x, x),
        lambda x: vmap(torch.sin, in_dims=None)(x),
        lambda x: vmap(torch.sin, out_dims=3)(x),
        lambda x: vmap(torch.sin, out_dims=None)(x),
        lambda x: vmap(lambda row: 1.0)(x),
        lambda x: vmap(torch.rand_like)(x),
        lambda x: vmap(torch.sin, randomness="never")(x),
        lambda x: vmap(torch.sin, chunk_size=0)(x),
        lambda x: vmap(torch.zeros(2).add_)(x),
    ],
)
def test_errors_are_torchs(call):
    x = torch.randn(3, 2)
    with pytest.raises(Exception) as eager:
        call(x)
    with pytest.raises(eager.type) as ours:
        autodiff.jit(call, strict=True)(x)
    assert str(ours.value) == str(eager.value)


def test_a_row_cannot_leave_its_vmap():
    def leak(x):
        kept = []
        vmap(lambda row: kept.append(row * 2) or row)(x)
        return kept[0]

    with pytest.raises(autodiff.CompileError, match="after its vmap"):
        autodiff.trace(leak, torch.randn(3, 2))


def test_eagers_refusal_says_why_it_was_asked():
    def checked(x):
        assert x < 2
        return x

    with pytest.raises(RuntimeError, match="compiled code stopped"):
        autodiff.vmap(checked)(torch.arange(3.0))
    with pytest.raises(RuntimeError, match="sizes depend on their data"):
        autodiff.vmap(lambda x: x[x > 0] if x.sum() > 0 else x[x < 0])(torch.randn(3, 2))
