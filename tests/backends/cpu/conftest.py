import pytest
import torch

from autodiff.backends.cpu import launch, restructure
from autodiff.backends.cpu.emit import program
from autodiff.backends.cpu.restructure import layouts
from autodiff.backends.cpu.schedule import divide, loop_order, single_rows
from autodiff.backends.cpu.schedule.outline import outline
from autodiff.backends.cpu.target import Target


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def everything_pays(monkeypatch):
    """Small programs are restructured, divided and unrolled as large ones are."""
    monkeypatch.setattr(restructure, "WORTHWHILE", 0)
    monkeypatch.setattr(layouts, "LEAST_GAIN", -10)
    monkeypatch.setattr(loop_order, "HOT", 0)
    monkeypatch.setattr(divide, "WORK_PER_THREAD", 20)
    monkeypatch.setattr(program, "WORK_PER_THREAD", 20)
    monkeypatch.setattr(single_rows, "LARGE_STEP", 2)


@pytest.fixture
def masked_wide_vectors(monkeypatch):
    """AVX-512's schedule, in this processor's instructions."""
    monkeypatch.setattr(Target, "vector_bits", 512)


@pytest.fixture
def schedules(monkeypatch):
    """The outline of each program that is compiled."""
    found = []

    def emit(description):
        emitted = original(description)
        found.append(outline(description, emitted.steps))
        return emitted

    original = launch._emit
    monkeypatch.setattr(launch, "_emit", emit)
    return found
