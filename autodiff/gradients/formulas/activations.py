"""Gradients of activations and elementwise losses, with eager's choice at each kink."""

from __future__ import annotations

from typing import Any

from autodiff.gradients.formulas.composites import ROOT_TWO_PI
from autodiff.gradients.formulas.table import Gradients, gradient_of
from autodiff.ir import ops
from autodiff.ir.graph import Value
from autodiff.ir.ops.activations import GELU_CUBIC, GELU_SCALE, gelu_gate, normal_cdf, times

_BCE_FLOOR = 1e-12  # The least that eager divides by.


def _piecewise(x: Value, condition: Value, then: Any, otherwise: Any) -> Gradients:
    """A slope that is constant on each side. Its own gradient in `x` is zeros, not None."""
    return Gradients(x=ops.flat_in(ops.where(condition, then, otherwise), x))


@gradient_of(ops.gelu)
def gelu_gradient(grad: Value, result: Value, x: Value) -> Gradients:
    density = (x * x * -0.5).exp() * (1 / ROOT_TWO_PI)
    return Gradients(x=grad * (normal_cdf(x) + x * density))


@gradient_of(ops.gelu_tanh)
def gelu_tanh_gradient(grad: Value, result: Value, x: Value) -> Gradients:
    gate = gelu_gate(x)
    steepness = x * x * (3 * GELU_SCALE * GELU_CUBIC) + GELU_SCALE
    return Gradients(x=grad * (gate + x * gate * (1 - gate) * steepness))


@gradient_of(ops.silu)
def silu_gradient(grad: Value, result: Value, x: Value) -> Gradients:
    gate = x.sigmoid()
    return Gradients(x=grad * gate * (x * (1 - gate) + 1))


@gradient_of(ops.mish)
def mish_gradient(grad: Value, result: Value, x: Value) -> Gradients:
    gate = x.exp().log1p().tanh()
    return Gradients(x=grad * (gate + x * x.sigmoid() * (1 - gate * gate)))


@gradient_of(ops.softplus)
def softplus_gradient(grad: Value, result: Value, x: Value, beta: Any, threshold: Any) -> Gradients:
    scaled = times(x, beta)
    # At the threshold itself, the slope is the curve's and the second derivative the line's.
    gate = ops.where(scaled.eq(threshold), threshold, scaled).sigmoid()
    return Gradients(x=ops.where(scaled > threshold, grad, grad * gate))


@gradient_of(ops.log_sigmoid)
def log_sigmoid_gradient(grad: Value, result: Value, x: Value) -> Gradients:
    return Gradients(x=grad * (-x).sigmoid())


@gradient_of(ops.elu)
def elu_gradient(
    grad: Value, result: Value, x: Value, alpha: Any, scale: Any, input_scale: Any
) -> Gradients:
    # The exponential must not overflow where it is unused: 0 * inf would spoil the next order.
    slope = times(times(times(ops.where(x < 0, x, 0), input_scale).exp(), alpha), input_scale)
    return Gradients(x=times(ops.where(x <= 0, grad * slope, grad), scale))


@gradient_of(ops.leaky_relu)
def leaky_relu_gradient(grad: Value, result: Value, x: Value, slope: Any) -> Gradients:
    # With a positive slope the result has the input's sign, and the next layer saves it anyway.
    sign = result if isinstance(slope, float) and slope > 0 else x
    return _piecewise(sign, sign > 0, grad, grad * slope)


@gradient_of(ops.hardtanh)
def hardtanh_gradient(grad: Value, result: Value, x: Value, low: Any, high: Any) -> Gradients:
    return _piecewise(x, (x <= low) | (x >= high), 0, grad)


@gradient_of(ops.hardsigmoid)
def hardsigmoid_gradient(grad: Value, result: Value, x: Value) -> Gradients:
    return _piecewise(x, x.abs() < 3, grad * (1 / 6), 0)


@gradient_of(ops.hardswish)
def hardswish_gradient(grad: Value, result: Value, x: Value) -> Gradients:
    return Gradients(x=ops.where(x <= -3, 0, ops.where(x < 3, grad * (x / 3 + 0.5), grad)))


@gradient_of(ops.hardshrink, ops.softshrink)
def shrink_gradient(grad: Value, result: Value, x: Value, width: Any) -> Gradients:
    return _piecewise(x, x.abs() <= width, 0, grad)


@gradient_of(ops.threshold)
def threshold_gradient(grad: Value, result: Value, x: Value, limit: Any, value: Any) -> Gradients:
    return _piecewise(x, x <= limit, 0, grad)


@gradient_of(ops.huber)
def huber_gradient(grad: Value, result: Value, x: Value, delta: Any) -> Gradients:
    return Gradients(x=grad * ops.hardtanh(x, -delta, delta))


@gradient_of(ops.binary_cross_entropy)
def binary_cross_entropy_gradient(grad: Value, result: Value, x: Value, target: Value) -> Gradients:
    spread = ops.clamp_min((1 - x) * x, _BCE_FLOOR)
    return Gradients(x=grad * (x - target) / spread, target=-grad * ops.logit(x))


@gradient_of(ops.logit_cross_entropy)
def logit_cross_entropy_gradient(grad: Value, result: Value, x: Value, target: Value) -> Gradients:
    return Gradients(x=grad * (x.sigmoid() - target), target=-grad * x)
