"""A few kernels against the interpreter, once for each new device, Triton and torch."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from autodiff.backends import disk_cache
from autodiff.backends.cuda import driver
from autodiff.backends.diagnostics import Diagnostics
from autodiff.backends.interpreter import Interpreter
from autodiff.backends.own_thread import in_own_thread
from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.control import counted_loop
from autodiff.ir.graph import Graph, Value
from autodiff.ir.types import CPU, type_of

_THREAD_NAME = "autodiff device check"
_CALLS = 3  # Launched, recorded and replayed.


class DeviceFault(RuntimeError):
    pass


def is_running() -> bool:
    return threading.current_thread().name.startswith(_THREAD_NAME)


def require_sound(device: torch.device) -> None:
    if device != CPU and not is_running() and (problem := _problem_with(device)):
        raise DeviceFault(f"the self-check of {device} failed: {problem}")


@functools.cache
def _problem_with(device: torch.device) -> str:
    """Only a pass is kept on disk: a failure may not last."""

    def check() -> bytes:
        if not driver.can_wait(device):
            raise RuntimeError("call it once before you capture it in a CUDA graph")
        if problem := examine(device):
            raise DeviceFault(problem)
        return b""

    try:
        return disk_cache.fetch(f"self-check {driver.identity(device)}", check).decode()
    except DeviceFault as fault:
        return str(fault)


def examine(device: torch.device) -> str:
    """Empty if all is well."""
    return in_own_thread(_THREAD_NAME, functools.partial(_first_difference, device))


def _rows(x: Value, rows: Value) -> Sequence[Value]:
    shifted = (x - ops.amax(x, [1], True)).exp()
    weights = shifted / ops.sum(shifted, [1], True)
    return weights, ops.sum(weights, [0]), ops.scatter_add(x.sin(), weights, rows)


def _recurrence(xs: Value, weight: Value) -> Sequence[Value]:
    def step(index: Value, state: Value) -> list[Value]:
        return [(state.mm(weight) * 0.05 + xs.select(0, index)).tanh()] * 2

    return counted_loop(xs.sizes[0], [xs.select(0, 0)], step).stacks


def _samples() -> Iterator[tuple[str, Callable[..., Sequence[Value]], list[torch.Tensor]]]:
    generator = torch.Generator().manual_seed(0)
    noise = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device=CPU)
    yield "reductions", _rows, [noise(40, 300), torch.arange(40, device=CPU) % 3]
    yield "a persistent loop", _recurrence, [noise(3, 2, 70), noise(70, 70)]
    yield "tensor cores", _recurrence, [noise(3, 5, 32).half(), noise(32, 32).half()]
    yield "a CUDA graph", _recurrence, [noise(3, 2, 600), noise(600, 600)]


def _first_difference(device: torch.device) -> str:
    from autodiff.backends.compile import Executable

    for name, body, inputs in _samples():
        inputs, graph = [x.to(device) for x in inputs], Graph()
        with Builder(graph.block):
            graph.block.set_results(body(*(graph.block.add_parameter(type_of(x)) for x in inputs)))
        try:
            wanted = Interpreter(graph)(*inputs)
            run = Executable(graph, diagnostics=Diagnostics(name, strict=True)).run
            pairs = [pair for _ in range(_CALLS) for pair in zip(run(*inputs), wanted, strict=True)]
            # Wide enough for TF32, if the user has allowed it.
            if not all(torch.allclose(*pair, rtol=2e-2, atol=2e-2) for pair in pairs):
                return f"the results of {name} are not the interpreter's"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"{name} raised {type(error).__name__}: {error}"
    return ""
