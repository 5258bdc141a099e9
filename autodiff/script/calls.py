"""TorchScript's calls of torch, written in core ops by the table of decompositions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autodiff.aten.complex import emit_on_complex
from autodiff.aten.indexing import spread
from autodiff.aten.subscripts import subscript
from autodiff.aten.table import BY_PATH
from autodiff.aten.views import drop_leading_ones, slice_
from autodiff.ir import ops, torch_private
from autodiff.ir.builder import builder
from autodiff.ir.graph import Value
from autodiff.ir.ops.complex import conjugate_transpose, is_complex_item
from autodiff.ir.ops.registry import CONSTANT
from autodiff.ir.ops.script import TorchCall

# Python has words where the operators have numbers.
_WORDS = {
    "reduction": ("none", "mean", "sum"),
    "compute_mode": (
        "use_mm_for_euclid_dist_if_necessary",
        "use_mm_for_euclid_dist",
        "donot_use_mm_for_euclid_dist",
    ),
}


def _index(x: Value, indices: Sequence[Value | None]) -> Any:
    return subscript(x, tuple(slice(None) if index is None else index for index in indices))


def _copy(x: Value, source: Value, non_blocking: bool = False) -> Value:
    return spread(drop_leading_ones(source, x.rank), x.type)


def _to(x: Value, *targets: Any, layout: Any = None, pin_memory: Any = None, **named: Any) -> Any:
    return BY_PATH["Tensor.to"].emit(x, *targets, **named)


def _convolution(x: Value, weight: Value, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups, *_ = options
    if transposed:
        emit = BY_PATH[f"torch.conv_transpose{x.rank - 2}d"].emit
        return emit(x, weight, bias, stride, padding, output_padding, groups, dilation)
    emit = BY_PATH[f"torch.conv{x.rank - 2}d"].emit
    return emit(x, weight, bias, stride, padding, dilation, groups)


# Torch's own functions of these names reduce nothing by default, unlike its operators.
_LOSSES = (
    "binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss kl_div "
    "margin_ranking_loss triplet_margin_loss"
)
_RENAMED = {
    **{name: f"F.{name}" for name in _LOSSES.split()},
    "cross_entropy_loss": "F.cross_entropy",
    "log_sigmoid": "F.logsigmoid",
    "mH": "Tensor.mH.__get__",
    "matrix_H": "Tensor.H.__get__",
    "mT": "Tensor.mT.__get__",
    "nll_loss_nd": "F.nll_loss",
    "numpy_T": "Tensor.T.__get__",
}
# Python spells these with syntax, or capture handles them itself.
_WITHOUT_A_FUNCTION: dict[str, Callable[..., Any]] = {
    "_convolution": _convolution,
    "_grad_sum_to_size": lambda x, size: x if size is None else ops.sum_to_size(x, tuple(size)),
    "VarConcat": lambda *parts: BY_PATH["torch.cat"].emit(parts[:-1], parts[-1]),
    "VarStack": lambda *parts: BY_PATH["torch.stack"].emit(parts[:-1], parts[-1]),
    "alias": lambda x: x,
    "clone": lambda x, memory_format=None: ops.clone(x),
    "contiguous": lambda x, memory_format=None: x,
    "copy_": _copy,
    "detach": ops.detach,
    "detach_": ops.detach,
    "index": _index,
    "lift_fresh": lambda x: x,
    "slice": slice_,
    "tensordot": lambda a, b, *dims: BY_PATH["torch.tensordot"].emit(a, b, dims),
    "to": _to,
    "view_as_complex": ops.from_pairs,
}
_ON_ANY_DTYPE = ("alias", "clone", "contiguous", "detach", "index", "lift_fresh", "slice")
_COMPLEX_VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("adjoint", "mH", "matrix_H"), conjugate_transpose),
    "conj": ops.conjugate,
    "imag": ops.imag_part,
    "real": ops.real_part,
    "resolve_conj": lambda x: x,
    "view_as_real": ops.as_pairs,
}


def _decomposition(call: TorchCall) -> Callable[..., Any] | None:
    """For a call that writes to its first argument, it gives that argument's new value."""
    if call.name in _WITHOUT_A_FUNCTION:
        return _WITHOUT_A_FUNCTION[call.name]
    path = path_of(call)
    return None if path is None else BY_PATH[path].emit


def path_of(call: TorchCall) -> str | None:
    """The function in the table of decompositions that takes this call's arguments."""
    if inspect.isfunction(call.function):
        paths = [f"{'F' if '.nn.' in call.function.__module__ else 'torch'}.{call.name}"]
    elif call.name in _RENAMED:
        paths = [_RENAMED[call.name]]
    else:
        name = call.name if call.name.endswith("__") else call.name.rstrip("_")
        paths = [
            f"torch.{name}",
            f"Tensor.{name}",
            f"Tensor.{call.name}",
            name.replace("_", ".", 1),
            f"torch.{name.replace('_', '.', 1)}",
        ]
        if not hasattr(torch, name):  # Where both exist, their parameters differ.
            paths.append(f"F.{name}")
    return next((path for path in paths if path in BY_PATH), None)


def python_arguments(call: TorchCall, inputs: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    args, keywords = call.bind(inputs)
    for name, words in _WORDS.items():
        if isinstance(keywords.get(name), int):
            keywords[name] = words[keywords[name]]
    return args, keywords


def emit_call(call: TorchCall, inputs: Sequence[Any]) -> Any:
    """What the call returns, or NotImplemented. A list among the inputs is a Python list."""
    if call.name in _COMPLEX_VIEWS and is_complex_item(inputs[0]):
        return attempt(lambda: _COMPLEX_VIEWS[call.name](inputs[0]))
    emit = _decomposition(call)
    if emit is None:
        return NotImplemented
    args, keywords = python_arguments(call, inputs)
    keywords.pop("inplace", None)
    if isinstance(keywords.get("dtype"), Value):  # That of a tensor whose type is open.
        return NotImplemented
    with torch_private.autocast_disabled():  # What text means does not depend on where it is read.
        if _has_complex([*args, *keywords.values()]) and not _only_moves_elements(call):
            name = call.name.removeprefix("linalg_")
            return attempt(lambda: emit_on_complex(name, emit, args, keywords))
        return attempt(lambda: emit(*args, **keywords))


def _only_moves_elements(call: TorchCall) -> bool:
    path = path_of(call)
    return call.name in _ON_ANY_DTYPE or (path is not None and BY_PATH[path].layout == "view")


def _has_complex(item: Any) -> bool:
    return any(map(_has_complex, item)) if isinstance(item, list) else is_complex_item(item)


def attempt(emit: Callable[[], Any]) -> Any:
    """What `emit` returns. If it declines or fails, NotImplemented, and it leaves no node.

    A decomposition has Python's signature, which does not cover every overload of TorchScript's.
    Torch's own function then runs, and it is what raises if the arguments are wrong.
    """
    end = builder().before
    kept = end.previous
    try:
        result = emit()
    except Exception:
        result = NotImplemented
    if result is NotImplemented:
        while end.previous is not kept and end.previous.op is not CONSTANT:
            end.previous.erase()
    return result
