"""Layouts, staging, unrolling and wavefronts change the schedule, and no result."""

import re

import pytest
import torch

import autodiff
from autodiff.passes import memory_plan, recomputation
from tests.backends.cpu import loops
from tests.kernels.graphs import RandomGraph, assert_like_interpreter
from tests.oracle import assert_like_eager, leaf


@pytest.mark.parametrize("seed", range(100, 125))
def test_random_graphs(seed, everything_pays, request):
    if seed % 3 == 0:
        request.getfixturevalue("masked_wide_vectors")
    case = RandomGraph(seed, scale=(2, 3, 4, 19, 40), most_trips=19)
    assert_like_interpreter(case.graph, *case.inputs)


@pytest.mark.parametrize("make", loops.LOOPS, ids=lambda make: make.__name__)
def test_at_fixed_sizes(make, everything_pays):
    assert_like_eager(*make(37, 19))


def test_one_head_at_a_time():
    assert_like_eager(*loops.memories_of_heads(3, 5, width=40))


@pytest.mark.parametrize(
    "make", [loops.filter_over_last_axis, loops.springs, loops.alignment], ids=lambda f: f.__name__
)
def test_at_sizes_that_vary(make, everything_pays, masked_wide_vectors):
    run, args = make(20, 17)
    compiled = assert_like_eager(run, args)
    for sizes in (36, 21), (3, 2), (18, 35):
        assert_like_eager(run, make(*sizes)[1], compiled=compiled)


def test_a_second_derivative_reads_tapes_of_any_layout(everything_pays):
    assert_like_eager(*loops.satellites(16, 3), order=2)


def trained(run, args):
    compiled = autodiff.jit(run, strict=True)
    args = [x.detach().float().requires_grad_() if x.requires_grad else x for x in args]
    results = compiled(*args)
    (results[0] if isinstance(results, tuple) else results).sum().backward()


def steps(schedule):
    """The lines inside the innermost loops."""
    lines = schedule.splitlines()
    depth = max(len(line) - len(line.lstrip()) for line in lines if "loop of" in line)
    return [line for line in lines if line.startswith(" " * (depth + 2)) and "sweep" in line]


@pytest.mark.parametrize("make", [loops.satellites, loops.small_matrices], ids=lambda f: f.__name__)
def test_the_batch_fills_the_vectors_of_small_state(make, schedules):
    trained(*make(512, 40))
    assert len(schedules) == 2
    for schedule in schedules:
        assert "product" not in schedule
        assert all(re.search(r"512/", line) for line in steps(schedule) if "512" in line)
        assert any("512/" in line for line in steps(schedule))


def test_time_along_the_last_axis_is_transposed_in_blocks(schedules):
    trained(*loops.filter_over_last_axis(64, 1024))
    for schedule in schedules:
        assert re.search(r"loop of .*\n(.*\n)*.*transpose.*\n(.*\n)*.*loop of", schedule)


@pytest.mark.parametrize("make", [loops.alignment, loops.rows_as_lists], ids=lambda f: f.__name__)
def test_one_table_is_filled_by_diagonals_both_ways(make, schedules):
    trained(*make(0, 150))
    assert [bool(re.search(r"sweep \[.*diagonal.*/", each)) for each in schedules] == [True, True]


def test_a_batch_and_its_heads_are_all_shared_among_threads(schedules):
    run, args = loops.memories_of_heads(3, 8, width=64)
    assert_like_eager(run, [x.detach() for x in args])
    assert "task over 6 rows" in schedules[0]


def test_a_gather_and_a_scatter_are_shared_among_threads(schedules):
    trained(*loops.springs(4000, 3))
    scatters = re.findall(r"(task.*)\n.*sweep \[20000\].*reductions", schedules[0])
    assert scatters and all("over 20000 rows" in task for task in scatters)


def test_a_long_tape_of_cheap_steps_is_filled_again(monkeypatch):
    def run(drive, decay, weight):
        state = torch.zeros_like(decay)
        for row in drive:
            state = state * decay + row if weight is None else (state * decay + row) @ weight
        return state

    def saved(weight):
        args = leaf(256, 1, 256), torch.rand(64, 256, requires_grad=True), weight
        return assert_like_eager(run, args).explain(*args).saved_bytes

    tape = 256 * 64 * 256 * 4
    monkeypatch.setattr(recomputation, "UNCACHED_BYTES", tape // 2)
    monkeypatch.setattr(memory_plan, "UNCACHED_BYTES", tape // 2)
    assert saved(None) < tape // 8
    assert saved(torch.eye(256)) >= tape


@pytest.mark.parametrize("rows, columns", [(4, 4), (19, 7), (37, 70), (5, 129)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_transposing_copies(rows, columns, dtype, schedules):
    x = torch.arange(3 * rows * columns).view(3, rows, columns).to(dtype)
    assert_like_eager(lambda x: x.mT.contiguous(), [x])
    assert "transpose" in schedules[0]


def test_a_recomputed_sum_still_finds_its_maximum(everything_pays):
    assert_like_eager(lambda x, y: (x * y).sum(1).amax(0) * y[0], [leaf(24, 3), leaf(24, 3)])


def test_a_backward_in_python_gets_contiguous_tensors(everything_pays):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            in_memory = x.detach().numpy().ravel(order="K")
            return 2 * torch.from_numpy(in_memory).view(x.shape) * gradient

    run, args = loops.satellites(64, 5)
    assert_like_eager(lambda *args: Square.apply(run(*args)[0]).sum(1), args, strict=False)


def test_matrices_that_were_tiny_in_the_first_calls_may_grow(schedules):
    def run(state, motion):
        for _ in range(5):
            state = (state @ motion).tanh()
        return state

    compiled = autodiff.jit(run, strict=True)
    for n in 3, 4, 40:
        args = [loops.double(16, n, n).detach() / n for _ in range(2)]
        assert_like_eager(run, args, compiled=compiled)
    assert "product" in schedules[-1]
