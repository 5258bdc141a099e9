"""The function of a foreign op as text, and back, where it is one of torch's documented ones.

call("torch.linalg.pinv", [input()], dict(hermitian=True), kept=[0])
vjp(call(...), outputs=[0], inputs=[0])
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autodiff.ir import torch_private
from autodiff.ir.foreign import BoundCall, Pullback, PureCall, UnderAutocast
from autodiff.ir.reader.torch_calls import overloads, python_function
from autodiff.ir.trees import fill, leaves_of

_SPACES = {
    "torch": (torch, ""),
    "torch.Tensor": (torch.Tensor, ""),
    "torch.nn.functional": (torch.nn.functional, ""),
    "torch.linalg": (torch.linalg, "linalg_"),
    "torch.special": (torch.special, "special_"),
    "torch.fft": (torch.fft, "fft_"),
}
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_SPECIAL_METHODS = {
    *("__getitem__", "__setitem__"),
    *(f"__{form}{name}__" for name in _OPERATORS for form in ("", "r", "i")),
}
_OPTIONS = {
    str(option): option
    for option in (
        *(torch.strided, torch.contiguous_format, torch.preserve_format),
        *(torch.channels_last, torch.channels_last_3d),
    )
}


class _NodeInput:
    """Where a call takes one of the node's inputs."""


def function_at(path: str) -> Callable[..., Any] | None:
    """The function of torch that has this name, if text may call it."""
    space, _, name = path.rpartition(".")
    if space.startswith("torch.ops.aten"):
        found = overloads(space.removeprefix("torch.ops.aten.") if space[14:] else name)
        named = [each for each in found if path in _paths_of_operator(each)]
        return (named[0] if space[14:] else named[0].overloadpacket) if named else None
    if space not in _SPACES:
        return None
    owner, prefix = _SPACES[space]
    function = getattr(owner, name, None)
    if owner is torch.Tensor and name in _SPECIAL_METHODS:
        return function
    if name.startswith("_") or not inspect.isroutine(function):
        return None
    is_pythons = owner is not torch.Tensor and python_function(name) is not None
    return function if is_pythons or any(overloads(prefix + name)) else None


def _paths_of_operator(operator: Any) -> tuple[str, str]:
    return f"torch.ops.{operator}", f"torch.ops.{getattr(operator, 'overloadpacket', operator)}"


def _paths(function: Any) -> Iterator[str]:
    if isinstance(function, torch_private.OPERATOR_TYPES):
        yield _paths_of_operator(function)[0]
    name = getattr(function, "__name__", "")
    for space, (_, prefix) in _SPACES.items():
        yield f"{space}.{name.removeprefix(prefix)}"
        yield f"{space}.{name.removeprefix('_')}"


def _path_of(function: Any) -> str | None:
    """Where Python wraps a native function under its own name, its operator stands for it."""
    if path := next((path for path in _paths(function) if function_at(path) is function), None):
        return path
    is_torchs = inspect.isbuiltin(function) and str(function.__module__).split(".")[0] == "torch"
    operator = f"torch.ops.aten.{function.__name__}" if is_torchs else ""
    return operator if function_at(operator) else None


def spell(function: Any, plain: Callable[[Any], str]) -> str | None:
    """None if text cannot hold it. `plain` formats an ordinary attribute."""
    if isinstance(function, Pullback):
        inner = spell(function.function, plain)
        ends = f"outputs={plain(function.outputs)}, inputs={plain(function.inputs)}"
        return inner and f"vjp({inner}, {ends})"
    if isinstance(function, UnderAutocast):
        inner = spell(function.call, plain)
        casts = ", ".join(map(plain, (function.device_type, function.lower, function.dtypes)))
        return inner and f"autocast({inner}, {casts})"
    if not isinstance(function, PureCall):
        return None
    call = function.call
    path = _path_of(call.function)
    leaves = [
        _NodeInput() if at in call.slots else leaf for at, leaf in enumerate(leaves_of(call.tree))
    ]
    if not path or not all(map(_has_a_spelling, leaves)):
        return None
    args, keywords = fill(call.tree, leaves)
    settings = {
        "kept": function.kept,
        "written": function.written,
        "copied": tuple(function.copied.items()),
        "draws_on": function.draws_on,
    }
    parts = [plain(path), _spell_tree(tuple(args), plain), _spell_tree(keywords, plain)]
    parts += [f"{name}={plain(item)}" for name, item in settings.items() if item]
    return f"call({', '.join(parts)})"


def _has_a_spelling(leaf: Any) -> bool:
    plain = (bool, int, float, complex, str, torch.dtype, torch.device, _NodeInput)
    return leaf is None or leaf is ... or type(leaf) in plain or str(leaf) in _OPTIONS


def _spell_tree(item: Any, plain: Callable[[Any], str]) -> str:
    inner = functools.partial(_spell_tree, plain=plain)
    if isinstance(item, dict):
        return f"dict({', '.join(f'{key}={inner(part)}' for key, part in item.items())})"
    if isinstance(item, slice):
        return f"slice({inner(item.start)}, {inner(item.stop)}, {inner(item.step)})"
    if isinstance(item, (list, tuple)):
        parts = ", ".join(map(inner, item))
        return f"list({parts})" if isinstance(item, list) else f"[{parts}]"
    if isinstance(item, (torch.layout, torch.memory_format)):
        return f'option("{item}")'
    return (
        "input()" if isinstance(item, _NodeInput) else "ellipsis()" if item is ... else plain(item)
    )


def _call(
    path: str,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    kept: tuple[int, ...],
    written: tuple[int, ...] = (),
    copied: Any = (),
    draws_on: torch.device | None = None,
) -> PureCall:
    if (function := function_at(path)) is None:
        raise ValueError(f"{path[:60]} is not a function that IR text may call")
    tree = tuple(args), dict(keywords)
    leaves = leaves_of(tree)
    if not all(map(_has_a_spelling, leaves)):
        raise ValueError("a call's arguments are constants and input()")
    slots = tuple(at for at, leaf in enumerate(leaves) if isinstance(leaf, _NodeInput))
    tree = fill(tree, [None if isinstance(leaf, _NodeInput) else leaf for leaf in leaves])
    return PureCall(BoundCall(function, tree, slots), dict(copied), written, kept, draws_on)


CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "call": _call,
    "vjp": Pullback,
    "autocast": UnderAutocast,
    "input": _NodeInput,
    "ellipsis": lambda: ...,
    "slice": slice,
    "list": lambda *items: list(items),
    "dict": lambda **items: items,
    "option": _OPTIONS.__getitem__,
}
"""What the text of a foreign op's function is made with."""
