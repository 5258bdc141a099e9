"""The bookkeeping of CUDA graphs, with a stand-in for capture."""

import gc

import pytest
import torch

from autodiff.kernels.cuda import schedule
from autodiff.runtime import cuda_graphs, cuda_plan
from autodiff.runtime.executable import Executable
from autodiff.runtime.interpreter import Interpreter
from tests.kernels.cuda.graphs import recurrence, recurrence_inputs
from tests.kernels.graphs import build


class StandInDriver:
    """As in a real capture, the launches don't run, and a replay repeats their arguments."""

    def __init__(self, monkeypatch):
        self.current_stream, self.captures, self.replays = 0, 0, 0
        self.captured = None
        action = cuda_plan.Plan._action

        def capturable(plan, step):
            launch = action(plan, step)
            if isinstance(step, schedule.HostLoop):
                return launch
            return lambda call: self.launch(launch, call)

        monkeypatch.setattr(cuda_plan.Plan, "_action", capturable)
        monkeypatch.setattr(cuda_graphs, "driver_for", lambda device: self)

    def launch(self, launch, call):
        if self.captured is None:
            launch(call)
        else:
            self.captured.append((launch, call.words.copy(), call))

    def stream(self):
        return self.current_stream

    def record(self, launch):
        self.captures += 1
        self.captured = captured = []
        outputs = launch()
        self.captured = None

        def replay():
            self.replays += 1
            for repeat, words, call in captured:
                call.words[:] = words
                repeat(call)

        return replay, outputs


@pytest.fixture
def driver(watch, monkeypatch):
    monkeypatch.setattr(schedule, "_POINTS_PER_LAUNCH", 1)  # No loop is light.
    return StandInDriver(monkeypatch)


def fresh_inputs(gain=0.1):
    return *recurrence_inputs(steps=3, rows=4, width=16)[:-1], gain


def make_checked_call():
    graph = build(recurrence, *fresh_inputs())
    run = Executable(graph).run

    def call(*inputs):
        outputs = run(*inputs)
        torch.testing.assert_close(list(outputs), Interpreter(graph)(*inputs))
        return outputs

    return call


def test_the_second_call_is_captured_and_replays_see_new_tensors_and_numbers(driver):
    call = make_checked_call()
    for gain, captures in ((0.1, 0), (0.2, 1), (-0.3, 1), (0.4, 1)):
        call(*fresh_inputs(gain))
        assert driver.captures == captures
    assert driver.replays == 3


def test_a_replay_leaves_earlier_results_alone(driver):
    call = make_checked_call()
    results = [(ys := call(*fresh_inputs()), [y.clone() for y in ys]) for _ in range(4)]
    for outputs, copies in results:
        assert all(map(torch.equal, outputs, copies))


def test_strided_and_expanded_inputs_are_replayed(driver):
    call = make_checked_call()
    for _ in range(3):
        xs, weight = torch.randn(3, 4, 33)[..., 1::2], torch.randn(16, 16).t()
        call(xs, torch.randn(16).expand(4, 16), weight, 0.1)
    assert driver.replays == 2


def test_each_stream_has_its_own_recording(driver):
    call = make_checked_call()
    for driver.current_stream in (0, 0, 7, 7, 0, 7):
        call(*fresh_inputs())
    assert (driver.captures, driver.replays) == (2, 4)


def test_nothing_is_recorded_inside_the_callers_capture(driver):
    call, driver.current_stream = make_checked_call(), None
    for _ in range(3):
        call(*fresh_inputs())
    assert driver.captures == 0


def test_a_recording_made_in_inference_mode_serves_outside_it(driver):
    call = make_checked_call()
    with torch.inference_mode():
        for _ in range(2):
            call(*fresh_inputs())
    call(*fresh_inputs())
    assert driver.replays == 2


def test_recordings_share_a_budget_and_give_it_back(driver, monkeypatch):
    gc.collect()
    kept = sum(other._bytes * len(other._recordings) for other in cuda_graphs._replayers)
    monkeypatch.setattr(cuda_graphs, "MOST_BYTES", kept + 6000)
    first, second = make_checked_call(), make_checked_call()
    for call in (first, first, second, second):
        call(*fresh_inputs())
    assert driver.captures == 1
    del first
    gc.collect()
    second(*fresh_inputs())
    assert driver.captures == 2
