"""The types of IR values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from attrs import frozen

from autodiff.ir.errors import DimensionError, ShapeError
from autodiff.ir.sizes import UNKNOWN, Expr, Size, Symbol, product, symbols_of

CPU = torch.device("cpu")

DTYPE_NAMES = {
    torch.float32: "Float",
    torch.float64: "Double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Long",
    torch.int32: "Int",
    torch.int16: "Short",
    torch.int8: "Char",
    torch.uint8: "Byte",
    torch.bool: "Bool",
    torch.complex32: "ComplexHalf",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
    torch.uint16: "UInt16",
    torch.uint32: "UInt32",
    torch.uint64: "UInt64",
    torch.float8_e4m3fn: "Float8_e4m3fn",
    torch.float8_e4m3fnuz: "Float8_e4m3fnuz",
    torch.float8_e5m2: "Float8_e5m2",
    torch.float8_e5m2fnuz: "Float8_e5m2fnuz",
}


def is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@frozen
class TensorType:
    """A tensor of known rank and dtype. It has no strides: layout is the back end's choice."""

    sizes: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device = CPU
    requires_grad: bool = False

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def numel(self) -> Size:
        return product(self.sizes)

    def with_sizes(self, sizes: tuple[Size, ...] | list[Size]) -> TensorType:
        return TensorType(tuple(sizes), self.dtype, self.device, self.requires_grad)

    def with_dtype(self, dtype: torch.dtype) -> TensorType:
        wanted = self.requires_grad and is_differentiable(dtype)
        return TensorType(self.sizes, dtype, self.device, wanted)

    def with_requires_grad(self, wanted: bool) -> TensorType:
        wanted = wanted and is_differentiable(self.dtype)
        if wanted == self.requires_grad:
            return self
        return TensorType(self.sizes, self.dtype, self.device, wanted)

    def sizes_of_rank(self, rank: int) -> tuple[Size, ...]:
        if self.rank != rank:
            raise ShapeError(f"expected {rank} dimensions, but got {self}")
        return self.sizes

    def __str__(self) -> str:
        details = [str(size) for size in self.sizes]
        if not self.requires_grad and is_differentiable(self.dtype):
            details.append("requires_grad=0")
        if self.device != CPU:
            details.append(f"device={self.device}")
        return f"{DTYPE_NAMES.get(self.dtype, str(self.dtype))}({', '.join(details)})"


@frozen
class AnyTensorType:
    """`Tensor`: rank, dtype and device are known only at run time."""

    requires_grad: bool = True

    def with_requires_grad(self, wanted: bool) -> AnyTensorType:
        return AnyTensorType(wanted)

    def __str__(self) -> str:
        return "Tensor" if self.requires_grad else "Tensor(requires_grad=0)"


@frozen
class ScalarType:
    """A Python number. An `int` whose `size` is set equals that size expression."""

    dtype: torch.dtype
    size: Expr | None = None

    # A number broadcasts like a tensor with no dimensions.
    sizes = ()
    rank = 0
    numel = 1
    device = CPU
    requires_grad = False

    def __str__(self) -> str:
        name = _SCALAR_NAMES[self.dtype]
        return name if self.size is None else f"{name}({self.size})"


@frozen
class ListType:
    element: Type
    requires_grad = False

    def __str__(self) -> str:
        return f"{self.element}[]"


@frozen
class NamedType:
    """A type with no structure that the compiler looks into, such as `str` or `Device`."""

    name: str
    requires_grad = False

    def __str__(self) -> str:
        return self.name


Type: TypeAlias = TensorType | AnyTensorType | ScalarType | ListType | NamedType

_SCALAR_NAMES = {
    torch.int64: "int",
    torch.float64: "float",
    torch.bool: "bool",
    torch.complex128: "complex",
}
INT, FLOAT, BOOL, COMPLEX = (ScalarType(dtype) for dtype in _SCALAR_NAMES)
INT_LIST = ListType(INT)
TENSOR = AnyTensorType()
NONE, STRING = NamedType("NoneType"), NamedType("str")
DTYPE, DEVICE = NamedType("ScalarType"), NamedType("Device")

_PLAIN_TYPES: dict[type, Type] = {
    bool: BOOL,
    int: INT,
    Expr: INT,
    float: FLOAT,
    complex: COMPLEX,
    str: STRING,
    type(None): NONE,
    torch.dtype: DTYPE,
    torch.device: DEVICE,
}


def type_of(item: Any) -> Type:
    """The type of a constant or of a run-time argument."""
    if plain := _PLAIN_TYPES.get(type(item)):
        return plain
    if isinstance(item, torch.Tensor):
        return TensorType(tuple(item.shape), item.dtype, item.device, item.requires_grad)
    if isinstance(item, (tuple, list)):
        return ListType(type_of(item[0])) if item else INT_LIST
    raise TypeError(f"the IR has no type for {type(item).__name__}")


def is_tensor(kind: Type) -> bool:
    return isinstance(kind, (TensorType, AnyTensorType))


def is_complete(kind: Type) -> bool:
    """Whether no `Tensor` and no `*` hides anything in this type."""
    if isinstance(kind, TensorType):
        return id(UNKNOWN) not in map(id, kind.sizes)
    if isinstance(kind, ListType):
        return is_complete(kind.element)
    return not isinstance(kind, AnyTensorType)


def sizes_in(kind: Type) -> tuple[Size, ...]:
    if isinstance(kind, ScalarType) and kind.size is not None:
        return (kind.size,)
    return kind.sizes if isinstance(kind, TensorType) else ()


def symbols_in(kind: Type) -> frozenset[Symbol]:
    return symbols_of(*sizes_in(kind))


def map_sizes(kind: Type, change: Callable[[Size], Size]) -> Type:
    if isinstance(kind, ScalarType) and kind.size is not None:
        size = change(kind.size)
        return ScalarType(kind.dtype, size if isinstance(size, Expr) else None)
    if isinstance(kind, TensorType):
        return kind.with_sizes([change(size) for size in kind.sizes])
    return kind


def wrap_dim(dim: int, rank: int) -> int:
    """`dim` counted from the front. As in torch, a 0-d tensor accepts 0 and -1."""
    span = max(rank, 1)
    if not -span <= dim < span:
        raise DimensionError(f"dimension {dim} is out of range [{-span}, {span - 1}]")
    return dim % span
