"""The core ops, by name: `ops.tanh(x)` emits a node, and `node.op is ops.tanh` recognises one."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any


def load() -> None:
    """Declare every op. Not done on import, because the families themselves import `Value`."""
    from autodiff.ir.ops.registry import Op

    for family in pkgutil.iter_modules(__path__):
        members = vars(importlib.import_module(f"{__name__}.{family.name}"))
        globals().update({name: item for name, item in members.items() if isinstance(item, Op)})


def __getattr__(name: str) -> Any:
    raise AttributeError(f"there is no op called {name!r}")
