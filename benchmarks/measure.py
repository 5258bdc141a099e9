"""Measure one contender on one workload, in this process, and print the result as JSON."""

import importlib
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from benchmarks.contenders import OURS, OURS_ONE_CALL, Step, as_tuple, make_step
from benchmarks.memory import added_peak
from benchmarks.workloads import WORKLOADS

WARM_UP_SECONDS, TIMED_SECONDS, ROUNDS = 0.3, 0.9, 9
_OUR_MODULES = ("autodiff.api.transforms", "autodiff.backends.cpu.launch")
_TORCHS_COMPILER = ("torch._dynamo", "torch._inductor.compile_fx")
IMPORTED_BEFOREHAND = {  # Importing is no part of a first step.
    "JAX": ("jax", "jax.numpy"),
    "torch.compile": _TORCHS_COMPILER,
    "compiled scan": _TORCHS_COMPILER,
    OURS: _OUR_MODULES,
    OURS_ONE_CALL: _OUR_MODULES,
}
CACHE_VARIABLES = ("AUTODIFF_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-9}


def _clock(device: str) -> float:
    """The time at which the device has done all the work that it was given."""
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds_per_step(step: Step, device: str) -> float:
    """The median of several rounds' means. TorchScript needs a few calls to optimise."""

    def timed(count: int) -> float:
        start = _clock(device)
        for _ in range(count):
            step()
        return (_clock(device) - start) / count

    timed(4)
    guess = timed(max(int(WARM_UP_SECONDS / timed(2)), 1))
    return statistics.median(timed(int(TIMED_SECONDS / ROUNDS / guess) + 1) for _ in range(ROUNDS))


def saved_bytes(step: Step) -> int:
    """Of the distinct storages that autograd keeps for backward, inputs and outputs included."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step()
    return sum(storages.values())


def worst_error(got: Sequence[Any], wanted: Sequence[torch.Tensor]) -> float:
    """As a share of the largest element of the tensor that it is in. A NaN counts as 1."""
    errors = []
    for item, reference in zip(got, wanted, strict=True):
        tensor = item if isinstance(item, torch.Tensor) else torch.from_numpy(numpy.array(item))
        gap = (tensor.detach().cpu() - reference.detach().cpu()).abs().max()
        scale = reference.detach().cpu().abs().max().clamp(min=1e-30)
        errors.append((gap / scale).nan_to_num(1).item())
    return max(errors)


def measure(
    name: str,
    contender: str,
    variant: str,
    device: str,
    what: str = "all",
    before_timing: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """If `what` is "peak", nothing is timed."""
    torch.backends.cudnn.allow_tf32 = False  # Or `nn.LSTM` alone would compute in less precision.
    workload = WORKLOADS[name]
    args = workload.build(variant, device)
    with torch.no_grad():
        outputs = as_tuple(workload.program(*args))
    pulls = [torch.randn_like(out) if out.dim() else torch.ones_like(out) for out in outputs]
    wanted = make_step("eager", workload, args, pulls)()
    for module in IMPORTED_BEFOREHAND.get(contender, ()):
        importlib.import_module(module)
    start = _clock(device)
    step = make_step(contender, workload, args, pulls)
    step()
    first = _clock(device) - start
    before_timing()
    seconds = seconds_per_step(step, device) if what == "all" else None
    is_trained = any(getattr(arg, "requires_grad", False) for arg in args)
    is_trained = is_trained and contender != OURS_ONE_CALL
    error = worst_error(step(), wanted)
    return {
        "seconds": seconds,
        "peak": None if contender == "JAX" else added_peak(step, device),  # It keeps its pools.
        "first": first,
        "saved": saved_bytes(step) if is_trained else 0,  # `torch.func.grad` allows no hooks.
        "failure": None if error <= TOLERANCE[args[0].dtype] else f"differs by {error:.1e}",
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(measure(*sys.argv[1:])))
