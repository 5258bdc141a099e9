"""What `jit` makes of an `nn.Module`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn

from autodiff.capture.calling.calls import Inlined

if TYPE_CHECKING:
    from autodiff.api.jit import CompiledFunction

_INSPECTION = ("graph_for", "gradient_for", "explain", "compilations")
_DELEGATED = (
    *("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict"),
    *("extra_repr", "register_full_backward_hook", "register_backward_hook"),
)


class CompiledModule(Inlined, nn.Module):
    """Shares the original's `__dict__`, so parameters, buffers, hooks and attributes are one."""

    __slots__ = ("_compiled",)
    _compiled: CompiledFunction

    def __init__(self, compiled: CompiledFunction) -> None:
        object.__setattr__(self, "_compiled", compiled)
        object.__setattr__(self, "__dict__", vars(compiled.__wrapped__))

    @property
    def __wrapped__(self) -> nn.Module:  # type: ignore[override]
        return self._compiled.__wrapped__

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    __call__ = forward  # The original's hooks are part of what is compiled.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled if name in _INSPECTION else self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def train(self, mode: bool = True) -> CompiledModule:
        self.__wrapped__.train(mode)
        return self

    def apply(self, fn: Any) -> CompiledModule:
        self.__wrapped__.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> CompiledModule:
        self.__wrapped__._apply(*args, **kwargs)
        return self

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]  # type: ignore[index]

    def __iter__(self) -> Any:
        return iter(self.__wrapped__)  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return CompiledModule, (self._compiled,)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self.__wrapped__), *_INSPECTION})

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"


def _delegate(name: str) -> property:
    return property(lambda self: getattr(self.__wrapped__, name))


for _name in _DELEGATED:
    setattr(CompiledModule, _name, _delegate(_name))
