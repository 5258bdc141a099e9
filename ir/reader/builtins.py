"""TorchScript's ops on numbers, strings, lists and tuples, and its questions about tensors."""

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from autodiff.ir.errors import RunError
from autodiff.ir.reader.torch_calls import CODE_OF_DTYPE, dtype_of

_EXCEPTIONS = {
    kind.__name__: kind
    for kind in (AssertionError, IndexError, KeyError, NotImplementedError, TypeError, ValueError)
}


def _raise(message: str, name: str | None = None) -> NoReturn:
    if name is None and message.startswith("AssertionError: "):
        name, _, message = message.partition(": ")
    raise _EXCEPTIONS.get(str(name).removeprefix("builtins."), RunError)(message)


def _format(template: str, *items: Any) -> str:
    """Not `str.format`, whose fields can read attributes."""
    for item in items:
        template = template.replace("{}", str(item), 1)
    return template


def _tensor(data: Any, dtype: Any = None, device: Any = None, _: bool = False) -> torch.Tensor:
    return torch.tensor(data, dtype=dtype_of(dtype), device=device)


def _number_to_tensor(number: Any) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)


def _broadcast_sizes(*sizes: Any) -> list[int]:
    return list(torch.broadcast_shapes(*sizes))


def _list_with_default(sizes: Any, defaults: Any) -> list[int]:
    tail = defaults[len(defaults) - len(sizes) :]
    return [default if size is None else size for size, default in zip(sizes, tail, strict=True)]


def _dictionary(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _returning_list(change: Callable[..., Any]) -> Callable[..., Any]:
    def run(items: list[Any], *args: Any) -> list[Any]:
        change(items, *args)
        return items

    return run


def _set_item(items: Any, key: Any, item: Any) -> Any:
    items[key] = item
    return items


def _delete(items: Any, key: Any) -> None:
    del items[key]


def detached_unless_same(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Under `no_grad`, an op that has nothing to do returns the very tensor, with its history."""
    return x if result is x else result.detach()


def _on_lists_too(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A constant list, or a tensor's sizes, is a tuple at run time."""
    return lambda x, y: function(*(list(each) if type(each) is tuple else each for each in (x, y)))


def _aten(functions: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    return {f"aten::{name}": function for name, function in functions.items()}


_MATH = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc exp expm1 fabs floor "
    "degrees fmod gamma gcd isfinite isinf isnan ldexp lgamma log log10 log1p pow radians sin sinh "
    "sqrt tan tanh"
)

ON_NUMBERS: dict[str, Callable[..., Any]] = _aten(
    {
        **{name: getattr(math, name) for name in _MATH.split()},
        **{name: getattr(operator, name) for name in "sub mul neg lt le gt ge".split()},
        **{name: _on_lists_too(getattr(operator, name)) for name in ("add", "eq", "ne")},
        **{f"__{name}__": getattr(operator, f"__{name}__") for name in ("and", "or", "xor")},
        "__lshift__": operator.lshift,
        "__rshift__": operator.rshift,
        "__not__": operator.not_,
        "__contains__": operator.contains,
        "__range_length": lambda start, stop, step: len(range(start, stop, step)),
        "__round_to_zero_floordiv": lambda x, y: x // y if (x < 0) == (y < 0) else -(-x // y),
        "__derive_index": lambda index, start, step: start + index * step,
        "div": operator.truediv,
        "floordiv": operator.floordiv,
        "mathremainder": math.remainder,
        "remainder": operator.mod,
        "round": lambda number: float(round(number)),
        "slice": lambda items, start, stop, step: items[start:stop:step],
        "sum": lambda items: sum(items),
        "any": any,
        "all": all,
        "list": lambda items: list(items),
        "copy": lambda items: dict(items) if isinstance(items, dict) else list(items),
        "tensor": _tensor,
        "as_tensor": _tensor,
        "count": lambda items, item: items.count(item),
        "device": lambda name: torch.device(name),
        "dict": lambda items=(): dict(items),
        "divmod": divmod,
        "index": lambda items, item: items.index(item),
        "items": lambda table: list(table.items()),
        "keys": lambda table: list(table),
        "list_with_default": _list_with_default,
        "lower": lambda text: text.lower(),
        "sorted": lambda items: sorted(items),
        "upper": lambda text: text.upper(),
        "values": lambda table: list(table.values()),
        "_size_if_not_equal": lambda size, other: None if list(size) == list(other) else size,
    }
) | {
    "prim::abs": abs,
    "prim::BroadcastSizes": _broadcast_sizes,
    "prim::type": lambda device: device.type,
    "prim::max": max,
    "prim::min": min,
    "prim::NumToTensor": _number_to_tensor,
    "prim::RaiseException": _raise,
    "prim::Uninitialized": lambda: None,
}
"""These take no tensor: with one, the op of the same kind is torch's."""

GIVING_FLOATS: dict[str, Callable[..., Any]] = {
    "prim::max": lambda *numbers: float(max(*numbers)),
    "prim::min": lambda *numbers: float(min(*numbers)),
}
"""Those that give a float where one is declared, though Python's may pick an int."""

ON_ANYTHING: dict[str, Callable[..., Any]] = _aten(
    {
        "__getitem__": operator.getitem,
        "__is__": operator.is_,
        "__isnot__": operator.is_not,
        "Bool": lambda x: bool(x),
        "Float": lambda x: float(x),
        "FloatImplicit": lambda x: float(x),
        "Int": lambda x: int(x),
        "IntImplicit": lambda x: int(x),
        "ScalarImplicit": lambda x: x.item(),
        "dim": lambda x: x.dim(),
        "format": _format,
        "get": lambda table, key, default=None: table.get(key, default),
        "is_complex": lambda x: x.is_complex(),
        "is_floating_point": lambda x: x.is_floating_point(),
        "item": lambda x: x.item(),
        "len": len,
        "str": lambda x: str(x),
        "numel": lambda x: x.numel(),
        "size": lambda x, dim=None: list(x.shape) if dim is None else x.size(dim),
        "warn": lambda message, level=None: None,
    }
) | {
    "prim::AutogradAllNonZero": lambda *gradients: all(x is not None for x in gradients),
    "prim::AutogradAllZero": lambda *gradients: all(x is None for x in gradients),
    "prim::DictConstruct": _dictionary,
    "prim::IfThenElse": lambda condition, first, second: first if condition else second,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::TupleUnpack": lambda items: items,
    "prim::data": lambda x: None if x is None else x.detach(),
    "prim::device": lambda x: x.device,
    "prim::dtype": lambda x: CODE_OF_DTYPE[x.dtype],
    "prim::is_cpu": lambda x: x.is_cpu,
    "prim::is_cuda": lambda x: x.is_cuda,
    "prim::is_meta": lambda x: x.is_meta,
    "prim::is_nested": lambda x: x.is_nested,
    "prim::is_quantized": lambda x: x.is_quantized,
    "prim::is_sparse": lambda x: x.is_sparse,
    "prim::tolist": lambda x, rank, element: x.tolist(),
    "prim::layout": lambda x: int(x.layout != torch.strided),
    "prim::unchecked_cast": lambda x: x,
}

LIST_CHANGES: dict[str, Callable[..., Any]] = _aten(
    {
        "Delete": _delete,
        "_set_item": _set_item,
        "remove": list.remove,
        "setdefault": dict.setdefault,
        "sort": lambda items, reverse=False: items.sort(reverse=reverse),
        "update": dict.update,
        "add_": _returning_list(list.extend),
        "append": _returning_list(list.append),
        "clear": lambda items: items.clear(),
        "extend": list.extend,
        "insert": list.insert,
        "pop": lambda items, *where: items.pop(*where),
        "reverse": list.reverse,
    }
)
