"""What generated code calls on real tensors, before and after the graph runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch


def are_apart(written: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """Whether no written tensor shares its storage with any other tensor."""
    address = torch._C._storage_address  # type: ignore[attr-defined]
    addresses = set(map(address, written))
    return len(addresses) == len(written) and addresses.isdisjoint(map(address, others))


def write_taped(target: torch.Tensor, new: torch.Tensor) -> None:
    with torch.enable_grad():
        target.copy_(new)


def write_untaped(targets: list[torch.Tensor], news: list[torch.Tensor]) -> None:
    with torch.no_grad():
        for target, new in zip(targets, news, strict=True):
            target.copy_(new)


def without_grad(make: Callable[[], torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        return make()


def on_tape(output: torch.Tensor) -> torch.Tensor:
    """For an output that requires a gradient only because the function made a leaf."""
    if output.requires_grad:
        return output
    with torch.enable_grad():
        return output.requires_grad_().clone()
