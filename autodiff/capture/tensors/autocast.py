"""Autocast's policies: the casts that eager puts in front of each function."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch

from autodiff.capture.tensors.ambient import autocast_dtype
from autodiff.ir import ops
from autodiff.ir.errors import ShapeError
from autodiff.ir.graph import Value
from autodiff.ir.types import TensorType

_LOWER = """
    _convolution addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d linalg_vecdot linear matmul __matmul__ __rmatmul__
    linalg_matmul mm prelu scaled_dot_product_attention einsum linalg_multi_dot chain_matmul
    rnn_tanh rnn_relu rnn_tanh_cell rnn_relu_cell lstm
"""
_FLOAT32 = """
    binary_cross_entropy_with_logits cdist cosine_embedding_loss cross_entropy hinge_embedding_loss
    huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    nll_loss poisson_nll_loss prod smooth_l1_loss soft_margin_loss triplet_margin_loss
"""
_CPU_FLOAT32 = """
    adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy cholesky
    cholesky_inverse cholesky_solve ctc_loss fake_quantize_per_tensor_affine fft_fft fft_fft2
    fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2 fft_irfftn
    fft_rfft fft_rfft2 fft_rfftn fractional_max_pool2d fractional_max_pool3d geqrf grid_sample
    grid_sampler inverse linalg_cholesky linalg_cholesky_ex linalg_cond linalg_eig linalg_eigh
    linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq
    linalg_matrix_rank linalg_qr linalg_solve linalg_svd linalg_svdvals linalg_tensorinv
    linalg_tensorsolve lu_solve max_pool3d max_unpool2d max_unpool3d nanquantile orgqr ormqr
    pinverse polar qr quantile reflection_pad replication_pad stft svd trace triangular_solve
    view_as_complex lu _lu_with_info grid_sampler_2d grid_sampler_3d
    adaptive_max_pool3d_with_indices
"""
_CUDA_FLOAT32 = """
    acos arccos asin arcsin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1
    frobenius_norm group_norm interpolate layer_norm linalg_matrix_norm linalg_norm
    linalg_vector_norm log log10 log1p log2 log_softmax logsumexp native_layer_norm norm normalize
    nuclear_norm pairwise_distance pdist pow __pow__ __rpow__ square reciprocal __rdiv__
    __rtruediv__ renorm rms_norm rsqrt sinh softmax softmin softplus sum tan
"""

# On the CPU these lower only their products, so the result is as wide as the state.
_STATE_POSITIONS = {"gru": 1, "gru_cell": 1, "lstm_cell": 2}


def _policies(lower: str, float32: str, widest: str) -> dict[str, str]:
    return {
        **dict.fromkeys((_LOWER + lower).split(), "lower"),
        **dict.fromkeys((_FLOAT32 + float32).split(), "float32"),
        **dict.fromkeys(widest.split(), "widest"),
    }


_POLICIES = {
    "cpu": _policies(
        "_addmm_activation tensordot inner cov corrcoef",
        _CPU_FLOAT32,
        "cat concat concatenate stack index_copy",
    ),
    "cuda": _policies(
        "addmv addr convolution mv gru gru_cell lstm_cell",
        _CUDA_FLOAT32,
        "addcdiv addcmul atan2 bilinear cross dot grid_sample grid_sampler index_put scatter_add "
        "tensordot vdot",
    ),
}


def _contracts(equation: str) -> bool:
    terms, _, kept = equation.partition("->")
    labels = [set(filter(str.isalpha, term)) for term in terms.split(",")]
    return any((a & b).difference(kept) for a, b in itertools.combinations(labels, 2))


def _policy_name(name: str, leaves: list[Any]) -> str:
    """`pad` and `einsum` are each one function for several ops."""
    if name == "einsum" and isinstance(leaves[0], str) and not _contracts(leaves[0]):
        return "mul"
    modes = {"reflect": "reflection_pad", "replicate": "replication_pad"}
    return next((modes[m] for m in leaves if name == "pad" and m in modes), name)


def cast_arguments(name: str, leaves: list[Any]) -> list[Any]:
    """The leaves of a call's arguments, as autocast hands them to the function."""
    for device, policies in _POLICIES.items():
        lower = autocast_dtype(device)
        eligible = {x for x in leaves if _is_eligible(x, device)} if lower else ()
        if lower is None or not eligible or any(isinstance(leaf, torch.dtype) for leaf in leaves):
            continue
        if name == "binary_cross_entropy" and device == "cuda":
            raise ShapeError("binary_cross_entropy is unsafe to autocast")
        policy = policies.get(_policy_name(name, leaves))
        if device == "cpu" and name in _STATE_POSITIONS:
            dtype = torch.promote_types(lower, leaves[_STATE_POSITIONS[name]].dtype)
            leaves = [ops.to(x, dtype) if _is_eligible(x, device) else x for x in leaves]
        elif policy is not None:
            widest = functools.reduce(torch.promote_types, (x.dtype for x in eligible))
            dtype = {"lower": lower, "float32": torch.float32, "widest": widest}[policy]
            leaves = [ops.to(x, dtype) if _is_eligible(x, device) else x for x in leaves]
    return leaves


def _is_eligible(leaf: Any, device: str) -> bool:
    if not isinstance(leaf, Value) or not isinstance(leaf.type, TensorType):
        return False
    dtype = leaf.dtype
    return leaf.device.type == device and dtype.is_floating_point and dtype != torch.float64
