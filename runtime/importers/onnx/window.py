"""Convolution and pooling."""

from __future__ import annotations

from armlet import ops
from armlet.errors import expect
from armlet.graph import Tensor
from armlet.importers.onnx.common import Ints, channels_first, channels_last, choose
from armlet.importers.onnx.table import converts
from armlet.ops.window import Conv, Padding, Pool
from armlet.tracer import Tracer

_AUTO_PADS = {"NOTSET": "", "": "", "VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def padding(auto_pad: str, pads: Ints) -> Padding:
    half = len(pads) // 2
    expect(len(pads) == 2 * half, "pads for both ends of each axis", pads)
    return choose("auto_pad", auto_pad, _AUTO_PADS) or tuple(zip(pads[:half], pads[half:], strict=True)) or "valid"


def conv_descriptor(
    w: Tensor, auto_pad: str, dilations: Ints, group: int, kernel_shape: Ints, pads: Ints, strides: Ints
) -> Conv:
    expect(not kernel_shape or tuple(kernel_shape) == w.shape[2:], f"a kernel_shape to match {w.info}", kernel_shape)
    return Conv(tuple(strides), padding(auto_pad, pads), tuple(dilations), group)


@converts("Conv")
def conv(
    net: Tracer,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    op = conv_descriptor(w, auto_pad, dilations, group, kernel_shape, pads, strides)
    return channels_first(net, net.layer(op, channels_last(net, x), channels_last(net, w), *[bias] if bias else []))


def pool_descriptor(
    function: str,
    kernel_shape: Ints,
    strides: Ints,
    auto_pad: str,
    pads: Ints,
    dilations: Ints,
    ceil_mode: int,
    count_padding: int = 0,
) -> Pool:
    expect(kernel_shape, "a kernel_shape", "an empty one")
    window = (tuple(kernel_shape), tuple(strides), padding(auto_pad, pads), tuple(dilations))
    return Pool(function, *window, bool(ceil_mode), bool(count_padding))


def _pooled(net: Tracer, op: Pool, x: Tensor) -> Tensor:
    return channels_first(net, net.layer(op, channels_last(net, x)))


@converts("AveragePool")
def average_pool(
    net: Tracer,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    op = pool_descriptor("average", kernel_shape, strides, auto_pad, pads, dilations, ceil_mode, count_include_pad)
    return _pooled(net, op, x)


@converts("MaxPool")
def max_pool(
    net: Tracer,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Tensor]:
    op = pool_descriptor("max", kernel_shape, strides, auto_pad, pads, dilations, ceil_mode)
    return [_pooled(net, op, x)]


@converts("GlobalAveragePool")
def global_average_pool(net: Tracer, x: Tensor) -> Tensor:
    return _pooled(net, ops.Pool("average"), x)


@converts("GlobalMaxPool")
def global_max_pool(net: Tracer, x: Tensor) -> Tensor:
    return _pooled(net, ops.Pool("max"), x)
