"""The functions of torch that text may call, and how a node's inputs become their arguments."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from autodiff.ir import torch_private
from autodiff.ir.graph import Value
from autodiff.ir.ops.registry import NO_DEFAULT
from autodiff.ir.ops.script import ScriptOp, TorchCall, script_op
from autodiff.ir.types import (
    BOOL,
    DTYPE,
    INT,
    NONE,
    ListType,
    NamedType,
    ScalarType,
    Type,
    is_tensor,
)

# Documented functions that touch files, storage, devices or autograd's state.
_FORBIDDEN = re.compile(
    r"from_file|set_|set_data|resize_(as_)?|as_strided.*|empty_strided|record_stream|pin_memory"
    r"|retain_grad|requires_grad_|backward"
    r"|.*(sparse|quantize|mkldnn).*"
)
_UNDOCUMENTED = frozenset(
    "_convolution rsub linear layer_norm group_norm batch_norm instance_norm embedding dropout "
    "dropout_ feature_dropout alpha_dropout log_softmax cross_entropy_loss nll_loss_nd "
    "constant_pad_nd frobenius_norm lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell "
    "rnn_relu_cell alias lift_fresh numpy_T unsafe_chunk __and__ __or__ __xor__ __iand__ __ior__ "
    "im2col col2im feature_alpha_dropout rrelu_with_noise embedding_renorm_ max_unpool2d "
    "log_sigmoid grid_sampler grid_sampler_2d grid_sampler_3d _convolution_mode "
    "_safe_softmax matrix_H native_group_norm native_layer_norm split_with_sizes slice index "
    "clamp_min clamp_max scalar_tensor "
    "_weight_norm nuclear_norm affine_grid_generator max_unpool3d broadcast_tensors __lshift__ "
    "__rshift__ __ixor__ _unsafe_view _shape_as_tensor _softmax _log_softmax "
    "_softmax_backward_data _log_softmax_backward_data nll_loss2d unsafe_split "
    "_unique2 unique_dim nonzero_numpy".split()
)
# Their families, and the derivatives that TorchScript's own backward graphs call.
_UNDOCUMENTED_KINDS = re.compile(
    r"_?upsample_[a-z_]+[123]d(_aa)?|(reflection|replication)_pad[123]d"
    r"|(tanh|sigmoid|threshold|gelu|silu|elu|softplus|hardtanh|leaky_relu|select|slice)_backward"
)
_NAMESPACES = {
    "": (torch, torch.Tensor, torch.nn.functional),
    "linalg_": (torch.linalg,),
    "special_": (torch.special,),
    "fft_": (torch.fft,),
}
_UPDATE_STATISTICS = ("batch_norm", "instance_norm")

_DTYPE_CODES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool "
    "qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 "
    "float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64".split()
)
CODE_OF_DTYPE = {getattr(torch, name): code for code, name in enumerate(_DTYPE_CODES)}
CODE_OF_DTYPE[torch.float8_e8m0fnu] = 44
_DTYPE_OF_CODE = {code: dtype for dtype, code in CODE_OF_DTYPE.items()}
_MEMORY_FORMATS = "contiguous_format preserve_format channels_last channels_last_3d".split()


def dtype_of(code: Any) -> Any:
    """TorchScript writes a dtype as an integer."""
    return _DTYPE_OF_CODE[code] if isinstance(code, int) else code


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "dtype": dtype_of,
    "memory_format": lambda code: getattr(torch, _MEMORY_FORMATS[code]),
    "layout": lambda code: torch.strided,
}


class _Formal(NamedTuple):
    name: str
    default: Any
    keyword_only: bool
    is_dtype: bool = False  # Whatever its name.


def accepts(wanted: str, kind: Type) -> bool:
    """Whether a value of type `kind` fits a parameter, typed as we or as torch would write it."""
    if optional := re.fullmatch(r"Optional\[(.*)\]|(.*)\?", wanted):
        return kind == NONE or accepts(optional[1] or optional[2], kind)
    if listed := re.fullmatch(r"List\[(.*)\]|(.*)\[\]", wanted):
        return isinstance(kind, ListType) and accepts(listed[1] or listed[2], kind.element)
    is_number = isinstance(kind, ScalarType)
    if wanted in ("Tensor", "Operand"):
        return is_tensor(kind) or (is_number and wanted == "Operand")
    if wanted in ("int", "bool"):
        return isinstance(kind, ScalarType) and kind.dtype in (torch.int64, torch.bool)
    if wanted in ("float", "Scalar", "number"):
        return is_number or kind == NamedType("Scalar")
    return wanted == "Any" or wanted == str(kind)


def accepts_argument(argument: Any, kind: Type) -> bool:
    wanted = re.sub("ScalarType|Layout|MemoryFormat", "int", str(argument.real_type))
    if kind == DTYPE and argument.name == "dtype":
        kind = INT
    # A parameter such as `int[2]` takes one integer too.
    return accepts(wanted, kind) or (bool(argument.N) and accepts("int", kind))


def _is_public(name: str) -> bool:
    if name in _UNDOCUMENTED or _UNDOCUMENTED_KINDS.fullmatch(name):
        return True
    if name.endswith("_") and not name.endswith("__") and _is_public(name[:-1]):
        return True
    return any(
        inspect.getattr_static(namespace, name.removeprefix(prefix), _Undocumented).__doc__
        for prefix, namespaces in _NAMESPACES.items()
        for namespace in namespaces
        if name.startswith(prefix) and not name.startswith("_")
    )


class _Undocumented:
    pass


def overloads(name: str) -> Iterator[Any]:
    """The tensor operators called `aten::<name>`. None of them has an effect outside tensors."""
    if _FORBIDDEN.fullmatch(name) or not _is_public(name):
        return
    packet: Any = getattr(torch.ops.aten, name, None)
    for variant in packet.overloads() if hasattr(packet, "overloads") else ():
        overload = getattr(packet, variant)
        has_out = any(argument.is_out for argument in torch_private.schema_of(overload).arguments)
        if torch_private.has_kernel(overload.name()) and not has_out:
            yield overload


def aten_op(kind: str, inputs: Sequence[Value], outputs: Sequence[Type | None]) -> ScriptOp | None:
    """The op for the overload that these types select."""
    name = kind.removeprefix("aten::")
    candidates = [
        each for each in overloads(name) if _fits(torch_private.schema_of(each), inputs, outputs)
    ]
    if not candidates:
        return None
    overload = min(candidates, key=lambda each: _distance(torch_private.schema_of(each), inputs))
    schema = torch_private.schema_of(overload)
    parameters = [
        _Formal(
            a.name,
            a.default_value if a.has_default_value() else NO_DEFAULT,
            a.kwarg_only,
            "ScalarType" in str(a.real_type),
        )
        for a in schema.arguments
    ]
    draws = torch.Tag.nondeterministic_seeded in overload.tags
    call = TorchCall(name, overload, _binder(parameters, 0))
    return _call_op(kind, call, inputs, len(schema.returns) != 1, schema.is_mutable, draws)


def _distance(schema: Any, inputs: Sequence[Value]) -> tuple[int, int]:
    """An int passes for a bool only if nothing fits better: `correction=2` is not `unbiased`."""
    pairs = zip(schema.arguments, inputs, strict=False)
    flags = sum((str(wanted.type) == "bool") != (value.type == BOOL) for wanted, value in pairs)
    return len(schema.arguments), flags


def _fits(schema: Any, inputs: Sequence[Value], outputs: Sequence[Type | None]) -> bool:
    arguments, results = schema.arguments, schema.returns
    return (
        len(inputs) <= len(arguments)
        and all(argument.has_default_value() for argument in arguments[len(inputs) :])
        and all(map(accepts_argument, arguments, [value.type for value in inputs]))
        and len(outputs) == len(results)
        and all(
            kind is None or accepts(str(result.type), kind)
            for result, kind in zip(results, outputs, strict=True)
        )
    )


def functional_op(kind: str, inputs: Sequence[Value]) -> ScriptOp | None:
    """The op for a `prim::CallFunction` of a function that torch writes in Python.

    TorchScript prints only the function's name, and passes every argument, defaults included.
    """
    name = inputs[0].literal if inputs else None
    function = python_function(name) if isinstance(name, str) else None
    if function is None:
        return None
    parameters = [
        _Formal(p.name, NO_DEFAULT if p.default is p.empty else p.default, False)
        for p in inspect.signature(function).parameters.values()
    ]
    if len(parameters) != len(inputs) - 1 or not inputs[1:] or not is_tensor(inputs[1].type):
        return None
    call = TorchCall(function.__name__.lstrip("_"), function, _binder(parameters, 1))
    _, keywords = call.bind([value.literal for value in inputs])
    mutates = bool(keywords.get("inplace")) or keywords.get("max_norm") is not None
    draws = bool(re.search("dropout|rrelu|gumbel|fractional|attention", call.name))
    return _call_op(kind, call, inputs, False, mutates, draws)


def python_function(name: str) -> Callable[..., Any] | None:
    for module in torch.nn.functional, torch.functional:
        # `F.threshold` and `F.max_pool2d` are printed under their names with an underscore.
        function, public = (vars(module).get(each) for each in (name, name.removeprefix("_")))
        if name.startswith("__") or not inspect.isfunction(public) or not public.__doc__:
            continue
        if inspect.isfunction(function) and function.__module__ == module.__name__:
            return function
    return None


def _grad_sum_to_size(x: torch.Tensor, size: Sequence[int] | None) -> torch.Tensor:
    return x if size is None else x.sum_to_size(size)


def _variadic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(operands[:-1], operands[-1])


# The ops that only TorchScript's own interpreter has, with how many inputs each takes.
_INTERPRETERS_OWN: dict[str, tuple[Callable[..., Any], range]] = {
    "aten::_grad_sum_to_size": (_grad_sum_to_size, range(2, 3)),
    "prim::VarConcat": (_variadic(torch.cat), range(2, 2**16)),
    "prim::VarStack": (_variadic(torch.stack), range(2, 2**16)),
}


# Its ways to move or cast a tensor: the kind, the parameters after the tensor, and what is implied.
_FLAGS = {"non_blocking": "bool", "copy": "bool"}
_MOVES: tuple[tuple[str, dict[str, str], dict[str, Any]], ...] = (
    ("aten::to", {"device": "Device?", "dtype": "int?", **_FLAGS}, {}),
    ("aten::to", {"dtype": "int?", **_FLAGS}, {}),
    ("aten::to", _FLAGS, {}),
    ("aten::as_tensor", {"dtype": "int?", "device": "Device?"}, {}),
    ("aten::cpu", {}, {"device": torch.device("cpu")}),
    ("aten::cuda", {}, {"device": torch.device("cuda")}),
)


def _move_op(kind: str, parameters: dict[str, str], implied: dict[str, Any]) -> ScriptOp:
    formals = [_Formal(name, False if name in _FLAGS else None, True) for name in parameters]
    bind = _binder(formals, 1)
    call = TorchCall("to", torch.Tensor.to, lambda inputs: ([inputs[0]], bind(inputs)[1] | implied))
    return script_op(kind, call.run, returns_many=False, pure=True, call=call)


def interpreters_op(kind: str, inputs: Sequence[Value]) -> ScriptOp | None:
    for name, parameters, implied in _MOVES:
        wanted = ["Tensor", *parameters.values()]
        if name == kind and len(inputs) == len(wanted):
            if all(map(accepts, wanted, (value.type for value in inputs))):
                return _move_op(kind, parameters, implied)
    function, counts = _INTERPRETERS_OWN.get(kind, (None, ()))
    if function is None or len(inputs) not in counts or not is_tensor(inputs[0].type):
        return None
    call = TorchCall(kind.partition("::")[2], function, lambda inputs: (list(inputs), {}))
    return script_op(kind, function, returns_many=False, pure=True, call=call)


def _call_op(
    kind: str, call: TorchCall, inputs: Sequence[Value], many: bool, mutates: bool, draws: bool
) -> ScriptOp:
    if call.name in _UPDATE_STATISTICS:
        mutates = any(value.literal is True for value in inputs[:-1])
    args, keywords = call.bind([value.literal for value in inputs])
    if call.name.endswith("dropout"):
        draws = keywords.get("training", args[-1]) is not False
    elif "attention" in call.name:
        draws = "dropout_p" in keywords
    pure = not (mutates or draws)
    return script_op(kind, call.run, many, pure, call=call, mutates=mutates, draws=draws)


def _binder(
    parameters: list[_Formal], skipped: int
) -> Callable[[Sequence[Any]], tuple[list[Any], dict[str, Any]]]:
    def bind(inputs: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        args, keywords = [], {}
        for formal, item in zip(parameters, inputs[skipped:], strict=False):
            name, default, keyword_only, is_dtype = formal
            if type(item) is type(default) and item == default:
                continue
            if is_dtype:
                item = dtype_of(item)
            elif name in _DECODERS and isinstance(item, int):
                item = _DECODERS[name](item)
            if default is NO_DEFAULT and not keyword_only:
                args.append(item)
            else:
                keywords[name] = item
        return args, keywords

    return bind
