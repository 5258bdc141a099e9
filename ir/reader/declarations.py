"""Syntax to types, and to constants of a declared type."""

import re
from typing import Any

import torch
from lark import Token

from autodiff.ir.reader.items import ItemReader, Unstored, device_named, dtype_named
from autodiff.ir.reader.limits import MAX_RANK, TOO_MANY_DIMENSIONS
from autodiff.ir.reader.syntax import Syntax, check_nesting, error_at, shorten
from autodiff.ir.sizes import UNKNOWN, Expr
from autodiff.ir.types import (
    BOOL,
    COMPLEX,
    CPU,
    DEVICE,
    DTYPE,
    DTYPE_NAMES,
    FLOAT,
    INT,
    NONE,
    STRING,
    TENSOR,
    AnyTensorType,
    ListType,
    NamedType,
    ScalarType,
    TensorType,
    Type,
    is_complete,
    is_tensor,
    type_of,
)

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_CONSTANTS = (int, float, complex, str, Expr, torch.dtype, torch.device)
_PLAIN_TYPES: dict[str, Type] = {
    **{
        str(kind): kind for kind in (INT, FLOAT, BOOL, COMPLEX, TENSOR, NONE, STRING, DTYPE, DEVICE)
    },
    **{name: NamedType(name) for name in ("Scalar", "Function", "Generator", "Layout", "Any")},
    **dict.fromkeys(("Dynamic", "Undefined", "UndefinedTensor", "AutogradZeroTensor"), TENSOR),
    "None": NONE,
    "number": NamedType("Scalar"),
    "Number": NamedType("Scalar"),
    "string": STRING,
}


def read_type(items: ItemReader, syntax: Syntax, depth: int = 0) -> Type:
    check_nesting(syntax, depth)
    head, *rest = syntax.children
    if syntax.data == "list_type":
        return ListType(read_type(items, head, depth + 1))
    if syntax.data == "optional_type":
        kind = read_type(items, head, depth + 1)  # Any value may be None.
        return kind if elements_of(kind) is None else NamedType(f"{kind}?")  # Do not unpack it.
    if syntax.data == "field":
        return read_type(items, rest[0], depth)
    if syntax.data in ("tuple_type", "named_tuple_type", "dict_type"):
        parts = ", ".join(str(read_type(items, part, depth + 1)) for part in rest)
        return NamedType(f"{'Dict' if syntax.data == 'dict_type' else ''}({parts})")
    if syntax.data == "plain_type" and head in _PLAIN_TYPES:
        return _PLAIN_TYPES[head]
    if head == "int" and len(rest) == 1:
        size = items.size(rest[0])
        return ScalarType(torch.int64, size) if isinstance(size, Expr) else INT
    if head == "Tensor" or (head in _DTYPES and syntax.data == "detailed_type"):
        return _tensor_type(items, head, rest)
    if head in _DTYPES:
        raise error_at(
            head, f"{head} needs its sizes, as in {head}(2, 3), {head}(*, *) or {head}()"
        )
    if head.startswith("__torch__"):
        return NamedType(str(head))
    raise error_at(head, f"there is no type called {shorten(head)!r}")


def elements_of(kind: Type) -> list[Type] | None:
    """The types in a tuple, with their tensors left open. None for any other type."""
    name = str(kind)
    if not (name.startswith("(") and name.endswith(")")):
        return None
    parts, depth = [""], 0
    for piece in re.split(r"(, |[()])", name[1:-1]):
        depth += (piece == "(") - (piece == ")")
        if piece == ", " and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return [_open_type(part) for part in parts if part]


def _open_type(name: str) -> Type:
    if name.endswith("[]"):
        return ListType(_open_type(name[:-2]))
    stem = name.partition("(")[0]
    return TENSOR if stem in _DTYPES else _PLAIN_TYPES.get(stem, NamedType(name))


def left_open(kind: Type) -> Type:
    """`kind` without the sizes and dtypes that a trace or a profile happened to see."""
    if isinstance(kind, ListType):
        return ListType(left_open(kind.element))
    return TENSOR if is_tensor(kind) else kind


def _tensor_type(items: ItemReader, name: Token, details: list[Syntax]) -> Type:
    sizes, device, requires_grad = [], CPU, True
    for detail in details:
        if isinstance(detail, Token) or detail.data != "setting":
            sizes.append(items.dimension(detail))
            continue
        key, value = detail.children
        if key == "device":
            device = device_named(value if isinstance(value, Token) else "", value)
            items.is_torchs |= device == CPU
        elif key == "requires_grad" and value in ("0", "1", "False", "True"):
            requires_grad = value in ("1", "True")
        elif key != "strides":
            raise error_at(key, "expected strides=[...], requires_grad=0 or 1, or device=...")
    if name == "Tensor":
        if sizes:
            raise error_at(name, "a type with sizes names its dtype, as in Float(2, 3)")
        return AnyTensorType(requires_grad)
    if len(sizes) > MAX_RANK:
        raise error_at(name, TOO_MANY_DIMENSIONS)
    return TensorType(tuple(sizes), _DTYPES[name], device).with_requires_grad(requires_grad)


def read_constant(items: ItemReader, syntax: Syntax, kind: Type | None) -> Any:
    """The value of a `prim::Constant` whose output is declared as `kind`."""
    if isinstance(syntax, Token) and syntax.type in ("TORCH_SCALAR", "TORCH_TENSOR"):
        if kind is None or isinstance(kind, AnyTensorType):
            kind = _printed_type(syntax)
        return _tensor(printed_elements(syntax), kind, syntax)
    item = items.read(syntax)
    if isinstance(item, Unstored):
        raise error_at(
            syntax,
            "the constant's contents were left out of the text, as torch does for a tensor of "
            "more than 10 elements: make it an argument of the function",
        )
    if kind is not None and is_tensor(kind) and item is not None:
        return _tensor(item if isinstance(item, tuple) else (item,), kind, syntax)
    if not _is_plain(item):
        raise error_at(syntax, "a constant cannot hold *, a call, or an object that was left out")
    item = _converted(item, kind, syntax)
    if isinstance(kind, (ScalarType, ListType)) or kind in (NONE, STRING, DTYPE, DEVICE):
        found = type_of(item)
        wanted = ScalarType(kind.dtype) if isinstance(kind, ScalarType) else kind
        if found != wanted and not (item == () and isinstance(kind, ListType)):
            raise error_at(syntax, f"the constant is declared as {kind}, but its value is {found}")
    return item


def _is_plain(item: Any) -> bool:
    if isinstance(item, tuple):
        return all(map(_is_plain, item))
    return item is not UNKNOWN and (item is None or isinstance(item, _CONSTANTS))


def _converted(item: Any, kind: Type | None, where: Syntax) -> Any:
    """TorchScript's short forms: 1 for True and for 1.0, and a string for a device or a dtype."""
    if isinstance(kind, ListType) and isinstance(item, tuple):
        if all(type(part) is int for part in item):
            return tuple(_converted(part, kind.element, where) for part in item)
    elif type(item) is int and kind == FLOAT:
        return float(item)
    elif type(item) is int and kind == BOOL and item in (0, 1):
        return bool(item)
    elif isinstance(item, str) and kind in (DEVICE, DTYPE):
        return (device_named if kind == DEVICE else dtype_named)(item, where)
    return item


def _printed_type(token: Token) -> Type | None:
    """Torch's table ends in `[ CPUFloatType{2,3} ]`. Its optimiser declares only `Tensor`."""
    found = re.search(r"CPU(\w+)Type\{([0-9]{1,18}(,[0-9]{1,18}){0,63})\}", token)
    if found is None or found[1] not in _DTYPES:
        return None
    return TensorType(tuple(map(int, found[2].split(","))), _DTYPES[found[1]])


def printed_elements(token: Token) -> tuple[Any, ...]:
    """The numbers in torch's table, which may have headings and a common factor."""
    table = re.sub(r"\([0-9,]+\.,\.\) =|Columns [0-9]+ to [0-9]+|\[.*|[{}]", " ", token)
    factor, _, table = table.rpartition("*")
    try:
        if pairs := re.findall(r"\(([^(),]+),([^(),]+)\)", table):  # As C++ prints a complex.
            return tuple(complex(float(real), float(imag)) for real, imag in pairs)
        numbers = [int(n) if n.lstrip("-").isdigit() else float(n) for n in table.split()]
        return tuple(number * float(factor) for number in numbers) if factor else tuple(numbers)
    except (ValueError, OverflowError):
        raise error_at(token, "the tensor's elements are not all numbers") from None


def _tensor(elements: tuple[Any, ...], kind: Type | None, where: Syntax) -> torch.Tensor:
    if kind is None or isinstance(kind, AnyTensorType):
        raise error_at(where, "a tensor constant needs a type with its dtype and sizes")
    if not isinstance(kind, TensorType) or not is_complete(kind):
        raise error_at(where, f"the constant is declared as {kind}, but its value is a tensor")
    sizes = [size for size in kind.sizes if isinstance(size, int)]
    if kind.numel != len(elements) or len(sizes) < kind.rank:
        raise error_at(where, f"{kind} does not hold {len(elements)} elements")
    real = (int, float) if kind.dtype.is_floating_point else int
    numbers = (int, float, complex) if kind.dtype.is_complex else real
    if not all(isinstance(element, numbers) for element in elements):
        raise error_at(where, f"these elements are not all numbers that {kind} can hold")
    # A graph for a device that this machine lacks can still be read, printed and drawn.
    usable = kind.device.type == "cuda" and (kind.device.index or 0) < torch.cuda.device_count()
    try:
        tensor = torch.tensor(elements, dtype=kind.dtype, device=kind.device if usable else CPU)
        return tensor.reshape(sizes)
    except (RuntimeError, ValueError, OverflowError):
        raise error_at(where, f"these elements do not fit {kind}") from None
