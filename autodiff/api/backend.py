"""The entry point of `torch.compile(model, backend="autodiff")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from autodiff.api.jit import jit


def backend(
    graph_module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one graph that `torch.compile` has captured. `options` are those of `jit`.

    The graph is Python like any other, so it is captured on its first call, and the examples go
    unused. There is one way to compile, so `mode` changes nothing.
    """

    def forward(*inputs: Any) -> Any:
        return graph_module.forward(*inputs)

    return jit(forward, **(options or {}))
