"""Every private name of torch that the product uses, bound once.

A name that a new torch drops fails here, on import. Most are plain aliases, so that a warm call
pays nothing for them. `tests/test_layout.py` keeps private names out of every other file.
"""

import contextlib
import operator
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._higher_order_ops import associative_scan as _associative_scan
from torch._higher_order_ops import scan as _scan
from torch._higher_order_ops import while_loop as _while_loop
from torch.autograd import forward_ad
from torch.fx.experimental import proxy_tensor
from torch.nn.modules import module as module_globals
from torch.utils import _device, _python_dispatch, _pytree
from torch.utils.hooks import BackwardHook

_C: Any = torch._C

# The names under which the table of decompositions finds the functions behind `PackedSequence`.

PACK_PADDED, PAD_PACKED = "torch._pack_padded_sequence", "torch._pad_packed_sequence"

# Tensors and their memory.

version_of: Callable[[Tensor], int] = Tensor._version.__get__  # type: ignore[attr-defined]
base_of: Callable[[Tensor], Any] = Tensor._base.__get__  # type: ignore[union-attr]
hooks_of: Callable[[Tensor], Any] = Tensor._backward_hooks.__get__  # type: ignore[union-attr]
is_view = Tensor._is_view
is_zero_tensor = Tensor._is_zerotensor
is_alias_of = _C._is_alias_of
has_storage = _C._has_storage
storage_address = _C._storage_address
storage_handle = operator.attrgetter("_cdata")
storage_use_count = _C._storage_Use_Count
make_wrapper_subclass = Tensor._make_wrapper_subclass
LEGACY_TENSOR_CLASSES = torch._tensor_classes
PARAMETER_FLAG = "_is_param"  # What `isinstance(tensor, nn.Parameter)` looks for.
EXTENSION_FILE: str = _C.__file__  # It links torch's OpenMP runtime.


def fake_tensor_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode  # Slow to load.

    return FakeTensorMode()


def is_fake(tensor: Tensor) -> bool:
    return type(tensor).__module__ == "torch._subclasses.fake_tensor"


def cuda_stream(index: int) -> int:
    return _C._cuda_getCurrentRawStream(index)  # Only a CUDA build has it.


inline_script_calls = _C._jit_pass_inline

# Thread-wide modes.

set_grad_enabled = _C._set_grad_enabled
is_any_autocast_enabled = _C._is_any_autocast_enabled
autocast_disabled = _C._DisableAutocast
is_tracing = _C._is_tracing
is_forward_grad_enabled = _C._is_fwd_grad_enabled
forward_grad_enabled = forward_ad._set_fwd_grad_enabled
is_torch_function_enabled = _C._is_torch_function_enabled
torch_function_disabled = _C.DisableTorchFunction
torch_function_enabled = _C._EnableTorchFunction
function_modes = torch.overrides._get_current_function_mode_stack
count_function_modes = _C._len_torch_function_stack
count_dispatch_modes = _C._len_torch_dispatch_stack
dispatch_modes_disabled = _python_dispatch._disable_current_modes
TorchDispatchMode = _python_dispatch.TorchDispatchMode
DeviceContext = _device.DeviceContext
# Attributes that generated code reads, where a call would cost more.
FORWARD_AD_LEVEL = "_current_level"  # Of `torch.autograd.forward_ad`; negative outside it.
PROFILER_FLAG = "_is_profiler_enabled"  # Of `torch.autograd.profiler`.


def has_fake_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


# Modules whose Python code needs no rewriting: a function mode sees all that matters in them.
TRACED_MODULES = {
    *("torch._tensor", "torch._ops", "torch._jit_internal", "torch.jit._trace"),
    *("torch.utils._device", "torch.utils._python_dispatch", "torch.fx._symbolic_trace"),
}
GLOBAL_SETTERS = "_set_default_dtype", "_set_default_tensor_type"

# Training.

TENSOR_LISTS_FILE = torch.utils._foreach_utils.__file__
group_tensors = _C._group_tensors_by_device_and_dtype
count_owners = _C.TensorBase._use_count
_HIDING = torch._disable_dynamo(print).__code__


def _is_wrapper_of_dynamo(function: Any, context: str) -> bool:
    is_dynamos = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return is_dynamos and function.__code__.co_qualname.startswith(f"{context}.__call__")


def hidden_from_dynamo(function: Any) -> Any:
    """What a wrapper hides, or None. The first `torch.compile` wraps optimisers' methods so."""
    hides = _is_wrapper_of_dynamo(function, "DisableContext")
    return vars(function).get("__wrapped__") if hides or function.__code__ is _HIDING else None


def starts_dynamo(function: Any) -> bool:
    """Whether this is what `torch.compile` made of a function."""
    return _is_wrapper_of_dynamo(function, "_TorchDynamoContext")


def untagged(function: Any) -> Any:
    """A method of `nn.Module` as it was before `torch.compile` made it note each new instance."""
    if function.__globals__.get("__name__") != "torch._dynamo.mutation_guard":
        return function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return next(
        (cells[name].cell_contents for name in ("init", "setstate") if name in cells), function
    )


def for_each(name: str) -> Any:
    return getattr(torch, f"_foreach_{name}")


def has_leaf_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


# `torch.func`.

are_transforms_active = _C._are_functorch_transforms_active
broadcast_to_tree = _pytree._broadcast_to_and_flatten
scan, associative_scan, while_loop = _scan, _associative_scan, _while_loop
is_wrapped = _C._functorch.is_functorch_wrapped_tensor
unwrap_if_dead = _C._functorch.unwrap_if_dead
unwrap_batched = _C._functorch._unwrap_batched
unwrap_for_grad = _C._functorch._unwrap_for_grad
wrap_for_grad = _C._functorch._wrap_for_grad
is_batched = _C._functorch.is_batchedtensor
batch_level = _C._functorch.maybe_get_level
batch_dim = _C._functorch.maybe_get_bdim
unwrapped = _C._functorch.get_unwrapped
add_batch_dim = _C._functorch._add_batch_dim
remove_batch_dim = _C._functorch._remove_batch_dim
is_legacy_batched = _C._functorch.is_legacy_batchedtensor
add_legacy_batch_dim = torch._add_batch_dim
remove_legacy_batch_dim = torch._remove_batch_dim
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_map_only = _pytree.tree_map_only
TRANSFORM_ENTRIES = "_increment_nesting", "_enter_dual_level"  # How their names end.


def is_dual_level() -> bool:
    """Whether `forward_ad.dual_level` has been entered, as `torch.func.jvp` does too."""
    return forward_ad._current_level >= 0


def is_linearizing() -> bool:
    """Whether forward mode is being recorded by `make_fx` alone, as in `torch.func.linearize`."""
    if count_dispatch_modes() != 1 or not is_dual_level() or not proxy_tensor.get_proxy_mode():
        return False
    passive = DeviceContext, proxy_tensor.TorchFunctionMetadataMode
    return all(isinstance(mode, passive) for mode in function_modes())


def record_as_one_call(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """`function(*inputs)`, as a single node of the graph that `make_fx` is recording."""
    tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    with proxy_tensor.disable_proxy_modes_tracing():
        outputs = function(*inputs)
    call = tracer.create_proxy("call_function", function, (*map(tracer.unwrap_proxy, inputs),), {})
    return proxy_tensor.track_tensor_tree(outputs, call, constant=None, tracer=tracer)


def _is_under(kind: Any) -> bool:
    return any(level.key() == kind for level in _C._functorch.get_interpreter_stack() or ())


def is_functionalizing() -> bool:
    return _is_under(_C._functorch.TransformType.Functionalize)


@contextlib.contextmanager
def transforms_disabled(most: int = sys.maxsize) -> Iterator[None]:
    """Without the `most` innermost transforms."""
    levels: list[Any] = []
    try:
        while len(levels) < most and _C._functorch.peek_interpreter_stack() is not None:
            levels.append(_C._functorch.pop_dynamic_layer_stack())
        yield
    finally:
        for level in reversed(levels):
            _C._functorch.push_dynamic_layer_stack(level)


class InnermostTransform:
    """`kind` is "Vmap", "Grad" or "Jvp". Only the first has a `batch_size`, and no `lift`."""

    def __init__(self) -> None:
        self._level = _C._functorch.peek_interpreter_stack()  # The other only points to it.
        self.kind: str = self._level.key().name
        self.level: int = self._level.level()
        self._details = getattr(_C._functorch, f"C{self.kind}InterpreterPtr")(self._level)

    def batch_size(self) -> int:
        return self._details.batchSize()

    def lift(self, tensor: Tensor) -> Tensor:
        return self._details.lift(tensor)

    @contextlib.contextmanager
    def lowered(self) -> Iterator[None]:
        """As it was outside this transform."""
        with transforms_disabled(1):
            grad, forward = torch.is_grad_enabled(), is_forward_grad_enabled()
            if self.kind == "Grad":
                grad, forward = self._details.prevGradMode(), True
            elif self.kind == "Jvp":  # Only another of its kind can have tangents now.
                is_nested = _is_under(_C._functorch.TransformType.Jvp)
                forward = is_nested and self._details.prevFwdGradMode()
            with torch.set_grad_enabled(grad), forward_grad_enabled(forward):
                yield


def apply_on_one_level(function: Any, *args: Any) -> Any:
    """`function.apply`, as a node on the tape of the innermost transform alone."""
    was = _C._functorch.get_single_level_autograd_function_allowed()
    _C._functorch.set_single_level_autograd_function_allowed(True)
    try:
        return native_apply(function)(*args)
    finally:
        _C._functorch.set_single_level_autograd_function_allowed(was)


def is_generated_function(function: type) -> bool:
    """Whether this `autograd.Function` stands for another in a graph of `torch.compile`."""
    return function.__module__.startswith("torch._functorch")


# Operators.

OPERATOR_TYPES = torch._ops.OpOverload, torch._ops.OpOverloadPacket
schema_of = operator.attrgetter("_schema")
has_kernel = _C._dispatch_has_kernel
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def is_aten_function(function: Any) -> bool:
    """False for an op that a user or a library registered."""
    overloads = getattr(function, "overloadpacket", function)
    return getattr(overloads, "_qualified_op_name", "aten::").startswith("aten::")


OPERATOR_GLOBALS = vars(torch._ops)


def kernels_of(op: Any) -> dict[str, bool]:
    """For each dispatch key of an op that has one overload: whether Python registered it."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        if len(names := op.overloads()) != 1:
            return {}
        op = getattr(op, names[0])
    lines = (
        line.partition(": registered at ") for line in _C._dispatch_dump(op.name()).split("\n")
    )
    return {
        key.removesuffix("[alias]"): ".py:" in at for key, _, at in lines if at and key != "debug"
    }


def mkldnn_supports(dtype: torch.dtype) -> bool:
    """For a half type. Only a build with oneDNN has these ops."""
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


# Modules.

module_call = nn.Module._wrapped_call_impl
module_call_with_hooks = nn.Module._call_impl
COMPILED_CALL = "_compiled_call_impl"  # What `Module.compile` sets.
MODULE_TABLES = "_parameters", "_buffers", "_modules"
MODULE_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
HOOKS_OF_EVERY_MODULE = [vars(module_globals)[f"_global{name}"] for name in MODULE_HOOKS]
BUFFER_HOOKS = "_global_buffer_registration_hooks"  # In `torch.nn.modules.module`.
METHODS_THAT_PARENTS_CALL = "_apply", "_save_to_state_dict", "_load_from_state_dict"


class BackwardHookDriver(BackwardHook):
    """Torch's own rules for calling a module's hooks. It poses as the nodes they would hang on."""

    positions: list[int] | None
    fire: Callable[..., Any]
    pack_with_none = BackwardHook._pack_with_none

    def _apply_on_tensors(self, fn: Callable[..., None], args: Any) -> Any:
        fn(self)
        return args, self.positions

    def register_hook(self, hook: Callable[..., Any]) -> None:
        self.fire = hook


# The autograd engine.

run_backward = torch.autograd.Variable._execution_engine.run_backward
will_engine_execute = _C._will_engine_execute_node
raw_saved_tensors = operator.attrgetter("_raw_saved_tensors")
# In torch 2.11 a saved tensor cannot be checked on its own, so a node notes their versions.
UNPACKS_ONE_SAVED = hasattr(_C._autograd.SavedTensor, "unpack")
backward_class = operator.attrgetter("_backward_cls")
# The first is how an enclosing checkpoint ends its recomputation early.
CHECKPOINT_ERRORS = (
    torch.utils.checkpoint._StopRecomputationError,
    torch.utils.checkpoint.CheckpointError,
)
_ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__


def inputs_of_grad_calls() -> Sequence[Any]:
    """The engine tells no node what `autograd.grad` asked for, so this reads it off the call.

    On CUDA the engine runs nodes in a thread of its own, while the caller's waits in that call.
    """
    if (call := _engine_call_round(sys._getframe())) is not None:
        return call.f_locals["args"][3]
    calls = filter(None, map(_engine_call_round, sys._current_frames().values()))
    return [x for call in calls for x in call.f_locals["args"][3]]


def _engine_call_round(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code is not _ENGINE_CALL:
        frame = frame.f_back
    return frame


def hook_output(ctx: Any, output: Any, hook: Callable[[Any], Any]) -> None:
    """Hook one output of a node, apart from the hooks that the user gives it."""
    own, output._backward_hooks = output._backward_hooks, OrderedDict({0: hook})
    _C._FunctionBase._register_hook_dict(ctx, output)
    output._backward_hooks = own


# `autograd.Function`.

FunctionBase = torch.autograd.function._SingleLevelFunction
is_setup_context_defined = torch.autograd.function._is_setup_context_defined
_NATIVE_APPLY = vars(_C._FunctionBase)["apply"]
_PUBLIC_APPLY = vars(torch.autograd.Function)["apply"]
_HAS_NO_WRAPPER = _PUBLIC_APPLY is _NATIVE_APPLY  # From torch 2.14 on.
APPLY_WRAPPER = getattr(_PUBLIC_APPLY, "__func__", _PUBLIC_APPLY)

_apply_lock = threading.Lock()
_apply_replacements = 0


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def native_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without torch's Python wrapper."""
    return _NATIVE_APPLY.__get__(None, function)


def replace_node_methods(function: Any, backward: Any, register_hooks: Any) -> None:
    """The engine calls `backward` directly, and a first hook on an output `register_hooks`."""
    context = backward_class(function)
    context.apply, context._register_hook_dict = backward, register_hooks


@contextlib.contextmanager
def apply_replaced(apply: Callable[..., Any]) -> Iterator[None]:
    """For the whole process, `apply(cls, ...)` stands for the native `Function.apply`."""
    global _apply_replacements
    holder: Any = torch.autograd.Function if _HAS_NO_WRAPPER else FunctionBase
    with _apply_lock:
        _apply_replacements += 1
        holder.apply = classmethod(apply)
    try:
        yield
    finally:
        with _apply_lock:
            _apply_replacements -= 1
            if not _apply_replacements and _HAS_NO_WRAPPER:
                holder.apply = _NATIVE_APPLY
            elif not _apply_replacements:
                del holder.apply
