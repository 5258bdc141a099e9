"""The ways to run a training step: forward, then the gradient of every argument that needs one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import autodiff
from benchmarks import programs
from benchmarks.workloads import Workload

Step = Callable[[], Sequence[Any]]
"""Returns the outputs, then the gradients."""

OURS, OURS_ONE_CALL, OURS_BUILTIN = "autodiff", "as one call", "jit(nn.LSTM)"
PEERS = ("eager", "TorchScript", "torch.compile", "compiled scan", "JAX", "nn.LSTM")
CONTENDERS = (*PEERS, OURS, OURS_ONE_CALL, OURS_BUILTIN)


def applies(contender: str, workload: Workload) -> bool:
    if contender in ("nn.LSTM", OURS_BUILTIN):
        return workload.program is programs.lstm_sequence
    if contender == "compiled scan":
        return workload.kind == "loop"
    return contender != "TorchScript" or workload.kind != "transformed loop"


def as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _trained(args: Sequence[Any]) -> list[Tensor]:
    return [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]


def training_step(
    forward: Callable[..., Any],
    args: list[Any],
    pulls: list[Tensor] | None = None,
    trained: list[Tensor] | None = None,
) -> Step:
    """Through torch's autograd engine. Without `pulls`, the cotangents are fixed ramps."""
    trained = _trained(args) if trained is None else trained
    if pulls is None:
        results = as_tuple(forward(*args))
        pulls = [torch.linspace(1, 2, y.numel(), dtype=y.dtype).view(y.shape) for y in results]

    def step() -> Sequence[Any]:
        outputs = as_tuple(forward(*args))
        return outputs + torch.autograd.grad(outputs, trained, pulls) if trained else outputs

    return step


def _one_call(program: Callable[..., Any], args: list[Any], pulls: list[Tensor]) -> Step:
    """Both directions in one compiled function, as JAX's step is."""
    places = [at for at, arg in enumerate(args) if getattr(arg, "requires_grad", False)]

    def both_ways(pulls: tuple[Tensor, ...], *data: Any) -> Sequence[Any]:
        def forward(*trained: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(places, trained, strict=True))
            return as_tuple(program(*(given.get(at, arg) for at, arg in enumerate(data))))

        if not places:
            return forward()
        outputs, backward = torch.func.vjp(forward, *(data[at] for at in places))
        return *outputs, *backward(pulls)

    compiled, cotangents = autodiff.jit(both_ways, strict=True), tuple(pulls)
    data = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
    return lambda: compiled(cotangents, *data)


def make_step(contender: str, workload: Workload, args: list[Any], pulls: list[Tensor]) -> Step:
    program, trained = workload.program, _trained(args)
    if contender == "JAX":
        from benchmarks import programs_jax

        return programs_jax.training_step(program.__name__, args, pulls)
    if contender == OURS_ONE_CALL:
        return _one_call(program, args, pulls)
    compilers: dict[str, Callable[[Any], Any]] = {
        "eager": lambda function: function,
        "TorchScript": torch.jit.script,
        "torch.compile": torch.compile,
        "compiled scan": _compiled_scan,
        "nn.LSTM": lambda _: _builtin_lstm(args, trained, lambda module: module),
        OURS_BUILTIN: lambda _: _builtin_lstm(args, trained, autodiff.jit),
        OURS: lambda function: autodiff.jit(function, strict=True),
    }
    return training_step(compilers[contender](program), args, pulls, trained)


def _compiled_scan(program: Callable[..., Any]) -> Callable[..., Any]:
    from benchmarks import programs_scan

    return torch.compile(getattr(programs_scan, program.__name__), fullgraph=True)


def _builtin_lstm(
    args: list[Tensor], trained: list[Tensor], wrap: Callable[[Any], Any]
) -> Callable[..., Any]:
    """torch's own LSTM with these weights. Its parameters take their places in `trained`."""
    width = args[1].size(1)
    module = torch.nn.LSTM(width, width, device=args[0].device, dtype=args[0].dtype)
    module.load_state_dict(dict(zip(module.state_dict(), args[3:], strict=True)))
    trained[3:] = module.parameters()
    module = wrap(module)

    def forward(inputs: Tensor, hidden: Tensor, cell: Tensor, *_: Tensor) -> Any:
        history, (_, last) = module(inputs, (hidden[None], cell[None]))
        return history, last[0]

    return forward
