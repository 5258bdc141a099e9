"""Writes, views and aliasing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autodiff
from tests.capture.scenarios import python_reasons
from tests.capture.tensors.observe import assert_agrees, cases
from tests.samples import data, leaf


def view_sees_later_write(x, y):
    t = x + 1
    corner = t[1:, :2]
    t.mul_(2)
    t[2] = y[0]
    return corner * y[:2, :2]


def write_through_nested_views(x, y):
    t = x + 0
    t.t()[1:].t().view(3, 3)[:, ::2].add_(y[:, :3].sin()[:, ::2])
    t.view(-1)[5] = 7
    return t


def write_through_chunks_of_rows(x, y):
    t = x.new_zeros(3, 4)
    t[:, :2] += y[:, 2:]
    t[0] -= x[1]
    t[..., -1].copy_(x[0, 0])
    return t


def write_through_diagonal(x, y):
    t = x * 2
    t.diagonal(1).copy_(y[:, 0])
    t.t().diagonal().zero_()
    return t


def write_through_one_row_of_an_expansion(x, y):
    t = x[0] * 2
    t.expand(3, 4)[1].add_(1)
    return t


def reshape_copies_only_when_it_must(x, y):
    t = x * 2
    t.reshape(-1).add_(1)
    t.t().reshape(-1).add_(10)
    t[:, :2].flatten().add_(100)
    t.contiguous().add_(1000)
    t.t().contiguous().zero_()
    t.to(t.dtype).neg_()
    return t


def outputs_share_a_temporary(x, y):
    t = x * y
    return t, t[1], t.t(), t, t.detach(), t.view(3, 4)


def outputs_view_the_inputs(x, y):
    return x, x[0], y.t()[1:], y.detach(), x.expand(2, 3, 4), x[:], torch.einsum("ij->ji", x)


def sole_views_keep_their_strides(x, y):
    return (x + 1).t(), (x + 2)[:, 1:], (x + 3)[1], (y.sum(0) * 2).expand(2, 4)


def equal_results_stay_apart(x, y):
    return x.sin(), x.sin(), x.clone(), torch.zeros(2), torch.zeros(2), torch.tensor([1.0])


def untaped_write_keeps_history(x, y):
    t = x + y
    with torch.no_grad():
        t[0].clamp_(min=0)
    t.data.mul_(2)
    t.detach()[1] = 3
    return t * y


def detached_alias_gains_history(x, y):
    t = x + 1
    alias = t.detach()
    alias += y
    t.add_(1)
    return t * 2, alias * 3


def masks_and_indices(x, y):
    t = x + 0
    t[t > 0.5] = 0.0
    t[torch.tensor([0, 2])] = y[:2]
    t[1, [0, 3]] += 1
    t[t.sum() > 0.2] -= 1
    t[:1][0] = t[:1]
    return t.masked_fill_(y > 1, -1)


def activations_in_place(x, y):
    t = x + y
    row = t[0]
    F.leaky_relu(t, 0.5, inplace=True)
    return row * 2, torch.relu_(x + 1), F.dropout(x, 0.5, training=False)


def results_go_to_out(x, y):
    target, grown = torch.empty(4, 3, dtype=x.dtype).t(), torch.empty(0, dtype=x.dtype)
    torch.mul(x.detach(), 2, out=target)
    torch.cat([x.detach(), y.detach()], out=grown)
    return target, grown


def shape_changes_in_place(x, y):
    t = x + y
    t.t_().unsqueeze_(0)
    return t * 2, t.shape


def overwritten_contents_get_zeros(x, y):
    copied, cleared, assigned = x * 1, x * 2, x * 3
    assigned[...] = y
    return copied.copy_(y), cleared.view(-1).zero_(), assigned


def augmented_operators(x, y):
    n = (x > 0).long() + 5
    n //= 2
    n <<= 2
    n %= 7
    n |= 1
    n **= 2
    return n


@cases(
    view_sees_later_write,
    write_through_nested_views,
    write_through_chunks_of_rows,
    write_through_diagonal,
    write_through_one_row_of_an_expansion,
    reshape_copies_only_when_it_must,
    outputs_share_a_temporary,
    outputs_view_the_inputs,
    sole_views_keep_their_strides,
    equal_results_stay_apart,
    untaped_write_keeps_history,
    detached_alias_gains_history,
    masks_and_indices,
    activations_in_place,
    results_go_to_out,
    shape_changes_in_place,
    overwritten_contents_get_zeros,
    augmented_operators,
)
def test_temporaries(function):
    assert_agrees(function, lambda: (leaf(3, 4), leaf(3, 4)))


def test_results_follow_the_layout_of_inputs():
    def function(x, bias):
        return x + bias, x.clone(), torch.zeros_like(x), x.flatten(1), x.float(), x[[1, 0]]

    assert_agrees(
        function,
        lambda: (data(2, 3, 4, 5), data(5)),
        lambda: (data(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), data(5)),
        lambda: (data(2, 3, 5, 4).mT, data(5)),
        lambda: (data(2, 3, 4, 10)[..., ::2], data(5)),
        lambda: (data(2, 1, 4, 5).expand(2, 3, 4, 5), data(5)),
    )


def test_written_input_gets_history_and_backward_sees_old_contents():
    def function(state, w):
        before = state.clone() * w
        state[1:].add_(w[1:].sin())
        return before, state[0]

    assert_agrees(function, lambda: (data(3), leaf(3)))


def test_parameter_updated_under_no_grad_stays_a_leaf():
    def function(w, x):
        with torch.no_grad():
            w -= 0.1 * x
        return (w * w * x).sum()

    assert_agrees(function, lambda: (leaf(3), data(3)))


def test_running_statistics_survive_two_forwards_before_backward():
    eager, model = nn.BatchNorm1d(3), autodiff.jit(nn.BatchNorm1d(3), strict=True)
    batches = torch.randn(2, 5, 3)
    for module in (eager, model):
        (module(batches[0]) * module(batches[1])).sum().backward()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close(model.weight.grad, eager.weight.grad)


def test_written_inputs_that_overlap_are_not_in_one_graph():
    def function(a, b):
        a.add_(1)
        return b * 1

    compiled, x = autodiff.jit(function), torch.zeros(4)
    compiled(torch.zeros(3), torch.zeros(3))
    assert compiled(x[:3], x[1:]).tolist() == [1, 1, 0]
    assert "shares memory" in python_reasons(compiled, x[:3], x[1:])


def leaf_is_written(x):
    x.add_(1)


def view_of_leaf_is_written(x):
    x[0].zero_()


def expansion_is_written(x):
    (x[0] * 2).expand(3, 3).add_(1)


def float_is_stored_in_integers(x):
    x.long().add_(0.5)


def result_outgrows_target(x):
    (x[0] * 2).add_(x)


def view_needs_a_copy(x):
    (x * 2).t().view(-1)


def one_of_many_views_is_written(x):
    (x * 2).chunk(3)[0].add_(1)


def source_overlaps_target(x):
    t = x.detach() * 2
    t[1:] += t[:-1]


@cases(
    leaf_is_written,
    view_of_leaf_is_written,
    expansion_is_written,
    float_is_stored_in_integers,
    result_outgrows_target,
    view_needs_a_copy,
    one_of_many_views_is_written,
    source_overlaps_target,
)
def test_what_eager_refuses_is_refused(function):
    with pytest.raises(RuntimeError) as expected:
        function(leaf(3, 3))
    with pytest.raises(RuntimeError) as raised:
        autodiff.jit(function, strict=True)(leaf(3, 3))
    assert str(expected.value) in str(raised.value)


def writes_through_contiguous(x):
    y = x[3:] * 1
    y.T.contiguous().add_(1)
    return y


def writes_through_flatten(x):
    y = x[3:] * 1
    y[:, :2].flatten().add_(1)
    return y


@cases(writes_through_contiguous, writes_through_flatten)
@pytest.mark.parametrize("lengths", [(9, 10, 4), (9, 4, 10)])
def test_size_of_one_makes_a_view_of_a_copy(function, lengths):
    assert_agrees(function, *(lambda n=n: (leaf(n, 3),) for n in lengths))


def test_one_row_that_data_picks_makes_a_view_of_a_copy():
    def masked(x, mask):
        y = x[mask]
        y.T.contiguous().add_(1)
        return y

    compiled, x = autodiff.jit(masked), torch.zeros(6, 3)
    assert compiled(x, torch.arange(6) < 2).sum() == 0
    with pytest.warns(UserWarning, match="a size of 1"):
        assert compiled(x, torch.arange(6) < 1).sum() == 3
