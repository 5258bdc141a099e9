"""Which nodes of a fused graph have a native form."""

from __future__ import annotations

import os

import torch

from autodiff.ir import ops
from autodiff.ir.graph import Node
from autodiff.ir.ops.registry import CONSTANT
from autodiff.ir.types import CPU, TensorType
from autodiff.passes.fusion.fuse import has_kernel_types, is_free

_STRUCTURE = (ops.fusion_group, ops.loop, ops.if_, ops.overwrite, ops.overwrite_at)


def kernels_enabled() -> bool:
    return os.environ.get("AUTODIFF_KERNELS") != "0"


def device_of(node: Node) -> torch.device:
    """The one device other than the CPU that the node touches, if there is one."""
    tensors = (v for v in (*node.operands(), *node.outputs) if isinstance(v.type, TensorType))
    return next((value.device for value in tensors if value.device != CPU), CPU)


def has_native_form(node: Node) -> bool:
    """Whether a kernel description can hold the node and all that is inside it."""
    if node.op is CONSTANT or is_free(node):
        return has_kernel_types(node)
    if node.op in (ops.mm, ops.bmm):
        return has_kernel_types(node) and node.output.dtype in (torch.float32, torch.float64)
    if node.op not in _STRUCTURE or not has_kernel_types(node):
        return False
    return all(has_native_form(inner) for block in node.blocks for inner in block.nodes)


def runs_natively(node: Node) -> bool:
    """Whether the node, a loop for one, runs with no Python inside it."""
    return kernels_enabled() and device_of(node) == CPU and has_native_form(node)
