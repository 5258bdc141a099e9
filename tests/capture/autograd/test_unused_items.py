"""An item of a rolled loop's list that nothing uses gets no gradient, whatever its slope."""

import pytest
import torch

import autodiff
from autodiff.ir import ops
from tests.oracle import assert_like_eager


def distances(xs, w):
    """The slope is infinite in step 3."""
    h, ys = xs[0], []
    for x in xs:
        h = 0.5 * h + x
        ys.append((x * x @ w).sqrt() * h)
    return ys


def arguments(steps=40):
    xs = torch.rand(steps, 2, 3, dtype=torch.float64)
    xs[3] = 0
    return xs.requires_grad_(), torch.rand(3, 3, dtype=torch.float64).requires_grad_()


def after_four_steps(ys):
    total = torch.zeros_like(ys[0])
    for t, y in enumerate(ys):
        if t < 4:
            continue
        total = total + y * y
    return total


def until_enough(ys):
    total = torch.zeros_like(ys[0])
    for y in ys:
        total = total + y
        if total.sum() > (ys[0] + ys[1]).sum() + 1e-9:
            break
    return total


def where_positive(ys):
    total = torch.zeros_like(ys[0])
    for y in ys:
        if y.sum() > 0:
            total = total + y
    return total


def after_ten_rounds(ys):
    for _ in range(10):
        ys = [y * 1.1 for y in ys]
    return ys[-1]


def after_rotations(ys):
    for _ in range(10):
        ys = ys[1:] + ys[:1]
    return ys[-1] * 2


def of_an_earlier_round(ys):
    rounds = [ys]
    for _ in range(10):
        rounds.append([y * 0.5 for y in rounds[-1]])
    return rounds[-2][0]


def after_stores(ys):
    first = ys[0]
    for k in range(10):
        ys[k * 7 % 5] = first * k
    return sum(ys)


def unless_the_total_is_wanted(ys):
    total = sum(ys)
    return total if ys[0].sum() < 0 else ys[-1] * 2


USES = {
    "last": lambda ys: ys[-1],
    "two": lambda ys: ys[2] + ys[9],
    "beside a reader of all": lambda ys: ys[-1] * torch.stack(ys).detach().sum(),
    "tail": lambda ys: torch.stack(ys[4:]),
    "every other": lambda ys: sum(ys[::2]),
    "after a first item": lambda ys: torch.cat([torch.ones_like(ys[0]), *ys][6::3]),
    "of the reversed": lambda ys: torch.stack(ys[::-1][:-4]),
    "a slice of a slice": lambda ys: sum(ys[1:][1::2]),
    "by another loop": lambda ys: sum(ys[t] * ys[t - 1] for t in range(5, len(ys))),
    "by a loop that counts down": lambda ys: sum(ys[t] for t in range(len(ys) - 1, 3, -1)),
    "through another list": lambda ys: torch.stack([y.sin() for y in ys][4:]),
    "through a reversed list": lambda ys: sum([y * 2 for y in reversed(ys[1:])][:-3]),
    "after a warm-up": lambda ys: torch.stack([y for t, y in enumerate(ys) if t > 3]),
    "before a cut": lambda ys: sum(ys[t].sin() for t in range(len(ys)) if not t > 2),
    "past a continue": after_four_steps,
    "by data": lambda ys: ys[torch.stack(ys).detach().sum((1, 2)).argmax()],
    "until a break": until_enough,
    "by a test of data": where_positive,
    "by a test of the index": lambda ys: sum(y for t, y in enumerate(ys) if t % 3),
    "filtered": lambda ys: torch.stack([y for y in ys if y.sum() > 0]),
    "six slices": lambda ys: torch.stack(ys[1:-1][1:-1][::-1][1:-1][1:-1][1:]),
    "all, for an arm not taken": unless_the_total_is_wanted,
    "of a list that a branch chooses": lambda ys: sum(
        ([y * 2 for y in ys] if ys[0].sum() > 0 else [y * 3 for y in ys])[4:]
    ),
    "of a list of lists": lambda ys: sum(z[-1] for z in [[y * k for y in ys] for k in range(9)]),
    "carried by a loop": after_ten_rounds,
    "rotated by a loop": after_rotations,
    "of an earlier round": of_an_earlier_round,
    "overwritten": after_stores,
    "all, in an arm not taken": lambda ys: sum(ys) if ys[0].sum() < 0 else ys[-1] * 2,
}


@pytest.mark.parametrize("name", USES)
def test_items_picked_inside_the_function(name):
    def run(xs, w):
        return USES[name](distances(xs, w))

    args = arguments()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(run(*args).sum(), args))
    compiled = assert_like_eager(run, args)
    assert_like_eager(run, arguments(45), compiled=compiled)


def in_some_steps(ys, t, make):
    if t % 3 == 0:
        ys.append(make(0))


def made_in_all_steps(ys, t, make):
    y = make(0)
    if t % 3 != 0:
        ys.append(y)


def two_in_a_step(ys, t, make):
    ys += [make(0), make(1)]


def by_an_inner_loop(ys, t, make):
    for shift in range(20):
        ys.append(make(shift))


def one_in_front(ys, t, make):
    ys.insert(0, make(0))


def two_in_front(ys, t, make):
    ys.insert(0, make(0))
    ys.insert(0, make(1))


FILLS = {
    in_some_steps: lambda ys: ys[2:],
    made_in_all_steps: lambda ys: ys,
    two_in_a_step: lambda ys: ys[7:],
    by_an_inner_loop: lambda ys: ys[61:],
    one_in_front: lambda ys: ys[:-4],
    two_in_front: lambda ys: ys[:-7],
}


@pytest.mark.parametrize("fill", FILLS)
def test_other_ways_to_fill_the_list(fill):
    cut = FILLS[fill]

    def run(xs, w):
        ys = []
        for t, x in enumerate(xs):
            fill(ys, t, lambda shift, x=x: (x * x @ w + shift).sqrt())
        return torch.stack(cut(ys))

    args = arguments()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(run(*args).sum(), args))
    assert_like_eager(run, args)


def beside_the_stack(xs, w):
    ys = distances(xs, w)
    return ys[-1] * 2, torch.stack(ys)


def beside_a_running_total(xs, w):
    total, ys = 0 * xs[0], []
    for x in xs:
        ys.append((x * x @ w).sqrt())
        total = total + ys[-1]
    return ys[-1] * 2, total


def in_a_table(xs, w):
    table = [[xs[0] * 0 for _ in range(20)] for _ in xs]
    for i, x in enumerate(xs):
        for j in range(20):
            table[i][j] = (x * x @ w * (j + 1)).sqrt()
    return table[-1][-1] * 2, None


def among_separate_tensors(xs, w):
    ys = [(x * x @ w).sqrt() for x in (xs[2], xs[3], xs[4], xs[5], xs[6], xs[7])]
    return sum(ys[2 + t % 4] * x for t, x in enumerate(xs)), None


@pytest.mark.parametrize(
    "function", [beside_the_stack, beside_a_running_total, in_a_table, among_separate_tensors]
)
def test_items_that_the_first_result_does_not_use(function):
    args, compiled = arguments(), autodiff.jit(function, strict=True)
    assert all(g.isfinite().all() for g in torch.autograd.grad(function(*args)[0].sum(), args))
    assert_like_eager(lambda *a: function(*a)[0], args, compiled=lambda *a: compiled(*a)[0])


def test_steps_after_the_last_item():
    def run(xs, w):
        h, ys = xs[0], []
        for t, x in enumerate(xs.flip(0)):
            h = (x * x @ w).sqrt() + 0.5 * h
            if t % 10 == 0:
                ys.append(h)
        return torch.stack(ys)

    assert_like_eager(run, arguments())


def test_two_lists_joined():
    def run(xs, w):
        return torch.stack((distances(xs, w) + distances(xs.flip(0), w))[4:-4])

    assert_like_eager(run, arguments())


def by_autograd(f, w):
    y = f(w)
    return torch.autograd.grad(y, w, torch.ones_like(y), create_graph=True)[0]


def in_each_step(f, w):
    for _ in range(20):
        w = w + 1e-3 * by_autograd(f, w)
    return w


@pytest.mark.parametrize(
    "gradient", [by_autograd, in_each_step, lambda f, w: torch.func.grad(lambda w: f(w).sum())(w)]
)
def test_a_gradient_taken_inside_the_function(gradient):
    def run(xs, w):
        return gradient(lambda w: torch.stack(distances(xs, w)[4:]), w)

    xs, w = arguments()
    compiled = assert_like_eager(run, (xs + 1, w))
    torch.testing.assert_close(compiled(xs + 0, w), run(xs, w))


def test_items_that_are_used_only_after_an_inner_gradient():
    def run(xs, w):
        ys = distances(xs, w)
        return by_autograd(lambda _: ys[-1], w) * ys[5].sum()

    xs, w = arguments()
    assert_like_eager(run, (xs + 1, w))


def test_transforms_through_the_masks():
    def run(xs, w):
        return torch.stack(distances(xs, w)[4:])

    xs, w = (x.detach() + 1 for x in arguments())
    graph = autodiff.trace(run, xs, w.clone().requires_grad_())
    assert marks_in(graph)
    compiled = autodiff.jit(graph)

    def transformed(f):
        rows = torch.func.vmap(torch.func.grad(lambda w: f(xs, w).sum()))(torch.stack([w, 2 * w]))
        return rows, torch.func.jvp(lambda w: f(xs, w), (w,), (w,))

    torch.testing.assert_close(transformed(compiled), transformed(run))


def marks_in(graph):
    return [node for node in graph.walk() if node.op is ops.custom_gradient]


def second_layer(ys):
    h, hs = torch.zeros_like(ys[0]), []
    for y in ys:
        h = (h + y).tanh()
        hs.append(h)
    return hs[-1]


@pytest.mark.parametrize(
    "use",
    [
        torch.stack,
        second_layer,
        lambda ys: ys[0] + sum(ys[1:]),
        lambda ys: torch.stack([y.sin() for y in reversed(ys)]),
        lambda ys: torch.stack([y * 2 if y.sum() > 1 else y for y in ys]),
    ],
)
def test_a_list_whose_items_are_all_used_has_no_marks(use):
    assert not marks_in(autodiff.trace(lambda xs, w: use(distances(xs, w)), *arguments()))


def alignment_by_rows(costs):
    above = [costs[0, 0] * j for j in range(costs.size(1) + 1)]
    for line in costs:
        row = [line[0] * 2]
        for j, cost in enumerate(line):
            row.append(cost + torch.stack([above[j], above[j + 1], row[-1]]).logsumexp(0))
        above = row
    return above[-1]


def alignment_by_table(costs):
    table = [[costs[0, 0] * 0] * (costs.size(1) + 1) for _ in range(len(costs) + 1)]
    for i in range(len(costs)):
        for j in range(costs.size(1)):
            table[i + 1][j + 1] = costs[i, j] + torch.logaddexp(table[i][j + 1], table[i + 1][j])
    return table[-1][-1]


@pytest.mark.parametrize("function", [alignment_by_rows, alignment_by_table])
def test_dynamic_programming_has_no_marks(function):
    assert not marks_in(autodiff.trace(function, torch.rand(40, 50, 2, requires_grad=True)))


def test_second_derivatives_through_the_masks():
    xs, w = arguments()
    assert_like_eager(lambda xs, w: torch.stack(distances(xs, w)[4:]), (xs + 1, w), order=2)


def test_an_item_that_feeds_later_steps_is_used():
    def run(xs, w):
        total, totals = 0 * xs[0], []
        for y in distances(xs, w):
            total = total + y
            totals.append(total)
        return torch.stack(totals[20:])

    xs, w = arguments()
    assert_like_eager(run, (xs + 1, w))


def test_rows_of_a_stacked_tensor_get_zeros_as_in_eager():
    args = arguments()
    compiled = autodiff.jit(lambda xs, w: torch.stack(distances(xs, w))[4:], strict=True)
    assert torch.autograd.grad(compiled(*args).sum(), args)[1].isnan().all()


def test_a_plain_readout_needs_no_masks():
    def run(xs, w):
        h, ys = xs[0], []
        for x in xs:
            h = (h @ w + x).tanh()
            ys.append(h @ w)
        return ys[-1]

    df = autodiff.jit(run, strict=True).gradient_for(*arguments()).df
    assert not any(node.op is ops.where for node in df.walk())


def states_and_distances(xs, w):
    h, ys = xs[0], []
    for x in xs:
        h = (x * x @ w).sqrt() + 0.5 * h
        ys.append(h)
    return ys


@pytest.mark.parametrize("function", [distances, states_and_distances])
def test_items_picked_by_the_caller_raise_instead_of_giving_nan(function):
    compiled, (xs, w) = autodiff.jit(function, strict=True), arguments()
    with pytest.raises(RuntimeError, match="Pick those items inside"):
        compiled(xs, w)[1].sum().backward()
    assert_like_eager(
        lambda xs, w: function(xs, w)[1], (xs + 1, w), compiled=lambda *a: compiled(*a)[1]
    )
    (compiled(xs + 1, w)[1] * torch.nan).sum().backward()  # Not the unused items' doing.
