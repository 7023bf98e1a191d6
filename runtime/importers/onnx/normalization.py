"""Operators that normalise."""

from __future__ import annotations

import math

import numpy as np

from armlet import ops
from armlet.errors import UnsupportedError, expect
from armlet.graph import Tensor
from armlet.importers.onnx.common import choose, element_type, per_channel, widened
from armlet.importers.onnx.table import converts
from armlet.tensor import normalize_axis
from armlet.tracer import Tracer


def _normalized(net: Tracer, x: Tensor, axis: int, epsilon: float, center: bool = True) -> Tensor:
    """Over every axis from `axis` on."""
    rows = net.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return net.reshape(net.layer(ops.Normalize(float(epsilon), center), rows), x.shape)


def _stashed(net: Tracer, x: Tensor, stash_type: int) -> Tensor:
    """Normalize works in at least float32 by itself, so only float64 has to be asked for."""
    return net.cast(x, np.float64) if element_type(stash_type) == np.float64 else x


def _moments(net: Tracer, x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    mean = net.reduce("mean", x, axes, keep_dims=True)
    return mean, net.reduce("mean", net.elementwise("squared_difference", x, mean), axes, keep_dims=True)


def _affine(net: Tracer, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    expect(x.rank >= 2 and scale.shape == bias.shape == x.shape[1:2], f"a scale and bias for {x.info}", scale.info)
    return net.add(net.mul(x, per_channel(net, scale, 1, x.rank)), per_channel(net, bias, 1, x.rank))


@converts("LayerNormalization")
def layer_normalization(
    net: Tracer,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axis = normalize_axis(axis, x.rank)
    y = net.mul(net.cast(_normalized(net, _stashed(net, x, stash_type), axis, epsilon), x.dtype), scale)
    outputs = [net.add(y, bias) if bias else y]
    if len(net.like) > 1:
        mean, variance = _moments(net, net.cast(x, element_type(stash_type)), list(range(axis, x.rank)))
        outputs += [mean, net.elementwise("rsqrt", net.add(variance, epsilon))]
    return outputs


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    net: Tracer, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    y = _normalized(net, _stashed(net, x, stash_type), normalize_axis(axis, x.rank), epsilon, center=False)
    return net.mul(net.cast(y, scale.dtype), scale)


@converts("InstanceNormalization")
def instance_normalization(net: Tracer, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _affine(net, _normalized(net, x, 2, epsilon), scale, bias)


@converts("GroupNormalization", since=21)
def group_normalization(
    net: Tracer, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    y = _normalized(net, _stashed(net, _groups(net, x, num_groups), stash_type), 2, epsilon)
    return _affine(net, net.reshape(net.cast(y, x.dtype), x.shape), scale, bias)


@converts("GroupNormalization")
def group_normalization_before_21(
    net: Tracer, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    """The scale and bias are for each group, where later opsets have them for each channel."""
    return net.reshape(instance_normalization(net, _groups(net, x, num_groups), scale, bias, epsilon=epsilon), x.shape)


def _groups(net: Tracer, x: Tensor, count: int) -> Tensor:
    expect(x.rank >= 2 and count > 0 and x.shape[1] % count == 0, f"channels that make {count} groups", x.info)
    return net.reshape(x, (x.shape[0], count, math.prod(x.shape[1:]) // count))


@converts("BatchNormalization", since=14)
def batch_normalization(
    net: Tracer,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Tensor]:
    wide, running = widened(net, x), []
    if training_mode:
        current = [net.reshape(m, mean.shape) for m in _moments(net, wide, [0, *range(2, x.rank)])]
        for old, new in zip((mean, variance), current, strict=True):
            running.append(net.add(net.mul(old, momentum), net.cast(net.mul(new, 1 - momentum), old.dtype)))
        mean, variance = current
    scale, bias, mean, variance = (
        net.reshape(net.cast(p, wide.dtype), (*p.shape, *[1] * (x.rank - 1 - p.rank)))
        for p in (scale, bias, mean, variance)
    )
    factor = net.div(scale, net.elementwise("sqrt", net.add(variance, epsilon)))
    y = net.add(net.mul(x, net.cast(factor, x.dtype)), net.cast(net.sub(bias, net.mul(mean, factor)), x.dtype))
    expect(y.shape == x.shape, f"parameters for the channels of {x.info}", scale.info)
    return [y, *running]


@converts("BatchNormalization")
def batch_normalization_before_14(
    net: Tracer,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
) -> list[Tensor]:
    """The number of outputs tells the mode, and the parameters' rank tells `spatial`."""
    if len(net.like) > 1:
        raise UnsupportedError("before opset 14, its outputs beyond the first are for training")
    return batch_normalization(net, x, scale, bias, mean, variance, epsilon=epsilon)


@converts("LpNormalization")
def lp_normalization(net: Tracer, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    wide = widened(net, x)
    norm = net.reduce("sum", net.elementwise(choose("p", p, {1: "abs", 2: "square"}), wide), [axis], keep_dims=True)
    norm = net.elementwise("sqrt", norm) if p == 2 else norm
    return net.cast(net.where(net.elementwise("equal", norm, 0.0), 0.0, net.div(wide, norm)), x.dtype)
