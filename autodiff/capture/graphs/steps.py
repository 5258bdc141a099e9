"""What the Python for a graph calls, during capture, in the place of each node."""

import functools
import inspect
import operator
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from autodiff.capture.control.unions import Either, both_ways
from autodiff.capture.graphs.replay import emit_checked
from autodiff.capture.tensors.arguments import map_leaves, operand
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.tracer import current_tracer
from autodiff.ir import ops
from autodiff.ir.draws import fresh_key
from autodiff.ir.graph import Node, Value
from autodiff.ir.ops import gradients
from autodiff.ir.ops.registry import GENERIC, PURE, VIEW, Op, Role
from autodiff.ir.ops.script import ScriptOp, TorchCall
from autodiff.ir.reader import builtins
from autodiff.ir.reader.resolve import RETYPING, script_meaning
from autodiff.ir.reader.torch_calls import CODE_OF_DTYPE
from autodiff.ir.types import is_tensor
from autodiff.script.calls import path_of, python_arguments

Step = Callable[..., Any]

_PLAIN_PYTHON = (builtins.__name__, gradients.__name__)
_SCALED = ("aten::add", "aten::sub")  # On numbers, TorchScript's have no `alpha`.


def step_for(node: Node) -> tuple[Step, list[Value]]:
    """A function that gives the node's outputs, and the inputs that it takes."""
    op, inputs = node.op, node.inputs
    op = op.core or op if isinstance(op, ScriptOp) else op
    if not isinstance(op, ScriptOp) and (op.kind.startswith("aten::") or op is ops.list_construct):
        # Capture knows which of torch's functions alias, and does arithmetic on sizes itself.
        on_numbers = not any(is_tensor(value.type) for value in inputs)
        if on_numbers and op.kind in RETYPING:
            return _core_step(op, node.attributes), inputs
        if on_numbers and op.kind in _SCALED:
            inputs = inputs[:2] if inputs[2].literal == 1 else inputs
        script = script_meaning(op.kind, inputs, [None] * len(node.outputs))
        op, inputs = (script, inputs) if script else (op, node.inputs)
    if isinstance(op, ScriptOp):
        return (_torch_step(op.call, len(node.outputs)) if op.call else _followed(op.eager)), inputs
    if op.shape_rule is None and op not in (ops.list_unpack, ops.autograd_zero):
        raise Unsupported(f"{op.kind} is compiled only in a graph whose types all have sizes")
    if op is ops.seed or (PURE in op.traits and op.traits.isdisjoint((VIEW, GENERIC))):
        if op.shape_rule is not None:
            return _core_step(op, node.attributes), inputs
    assert op.eager is not None
    eager = _followed(op.eager)
    return (functools.partial(eager, **node.attributes) if node.attributes else eager), inputs


def _followed(function: Any) -> Step:
    if not inspect.isfunction(function) or function.__module__ not in _PLAIN_PYTHON:
        return function
    return _as_a_users(function)


@functools.cache
def _as_a_users(function: Any) -> Step:
    """Capture runs the compiler's own functions as they are, but it follows this copy."""
    scope = {**function.__globals__, "__name__": "graph"}
    return types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )


def _in_capture(step: Step) -> Step:
    """`step` takes the capture first, and no argument whose type depends on a branch."""

    def call(*args: Any) -> Any:
        tracer = current_tracer()
        assert tracer is not None
        capture: Any = tracer.host
        if Either in map(type, args):
            return both_ways(capture, call, args)
        return step(capture, *args)

    return call


def _core_step(op: Op, attributes: dict[str, Any]) -> Step:
    def step(capture: Any, *args: Any) -> Any:
        tracer, items = capture.tracer, list(map(capture.expose, args))
        with tracer.working():
            as_operand = functools.partial(operand, tracer)
            sizes = [at for at, each in enumerate(op.parameters) if each.role is Role.SIZE]
            items = [
                map_leaves(tracer.numbers.as_size if at in sizes else as_operand, item)
                for at, item in enumerate(items)
            ]
            items = [tuple(item) if isinstance(item, list) else item for item in items]
            if op is ops.seed:
                return tracer.wrap(fresh_key(*items))
            return map_leaves(tracer.wrap, emit_checked(op, items, attributes))

    return _in_capture(step)


def _torch_step(call: TorchCall, outputs: int) -> Step:
    function = _python_function(call)

    def step(capture: Any, *inputs: Any) -> Any:
        if function is not None:
            args, keywords = python_arguments(call, inputs)
            try:
                result = capture.call(function, *args, **keywords)
                if outputs < 2 or isinstance(result, (tuple, list)):  # It may give only the first.
                    return CODE_OF_DTYPE[result] if type(result) is torch.dtype else result
            except TypeError:  # Python's function lacks this overload.
                pass
        args, keywords = call.bind(inputs)
        return capture.call(call.function, *args, **keywords)

    return _in_capture(step)


def _python_function(call: TorchCall) -> Step | None:
    """The function of torch's Python API, for an operator: capture knows only those."""
    if inspect.isfunction(call.function):
        return None
    if resized := _UPSAMPLE.fullmatch(call.name):
        return functools.partial(_upsample, resized[1].replace("_", "-"), bool(resized[2]))
    if call.name in _SPELLED:
        return _SPELLED[call.name]
    if call.name.startswith("adaptive_max_pool"):
        return functools.partial(getattr(F, call.name), return_indices=True)
    if not call.name.endswith("_") and (path := path_of(call)):
        root, _, rest = path.partition(".")
        return operator.attrgetter(rest)(_ROOTS[root])
    if call.name.endswith("_loss"):  # Its default `reduction` may not be the operator's.
        return None
    root, _, rest = call.name.partition("_")
    places = [(_ROOTS[space], call.name) for space in ("Tensor", "torch", "F")]
    for space, name in [(_ROOTS[root], rest)] if root in _ROOTS else places:
        found = getattr(space, name, None)
        if inspect.isbuiltin(found) or inspect.ismethoddescriptor(found):
            return found
    return None


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    end = None if type(end) is int and end >= 2**62 else end
    return x[(*[slice(None)] * (dim % x.dim()), slice(start, end, step))]


def _index(x: Any, indices: Sequence[Any]) -> Any:
    return x[_subscript(indices)]


def _index_put(x: Any, indices: Sequence[Any], source: Any, accumulate: bool = False) -> Any:
    if accumulate:
        return x.index_put_(tuple(indices), source, accumulate)
    x[_subscript(indices)] = source
    return x


def _subscript(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _to(x: Any, *targets: Any, layout: Any = None, pin_memory: Any = None, **named: Any) -> Any:
    return x.to(*targets, **named)


def _convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups, *_ = options
    if transposed:
        convolve = getattr(torch, f"conv_transpose{x.dim() - 2}d")
        return convolve(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(torch, f"conv{x.dim() - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    return F.batch_norm(x, mean, variance, weight, bias, *options[:3])


def _instance_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    return F.instance_norm(x, mean, variance, weight, bias, *options[:3])


def _upsample(mode: str, antialias: bool, x: Any, size: Any, *options: Any) -> Any:
    """The overload that `F.interpolate` calls. The others have no last positional list."""
    *align, scales = options or [False]
    if (size is None) == (scales is None) or isinstance(scales, bool):
        raise TypeError
    return F.interpolate(x, size, scales, mode, next(iter(align), None), antialias=antialias)


_UPSAMPLE = re.compile(r"_?upsample_([a-z_]+)[123]d(_aa)?")
_ROOTS = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "F": F,
    "fft": torch.fft,
    "linalg": torch.linalg,
    "special": torch.special,
}
_SPELLED: dict[str, Step] = {
    "_convolution": _convolution,
    "alias": lambda x: x[...],
    "batch_norm": _batch_norm,
    "block_diag": lambda tensors: torch.block_diag(*tensors),
    "broadcast_tensors": lambda tensors: list(torch.broadcast_tensors(*tensors)),
    "cartesian_prod": lambda tensors: torch.cartesian_prod(*tensors),
    "index": _index,
    "instance_norm": _instance_norm,
    "index_put_": _index_put,
    "lift_fresh": lambda x: x,
    "slice": _slice,
    "nonzero_numpy": lambda x: list(x.nonzero(as_tuple=True)),
    "tensordot": lambda a, b, *dims: torch.tensordot(a, b, dims),
    "to": _to,
}
