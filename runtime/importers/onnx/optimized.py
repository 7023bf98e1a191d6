"""The com.microsoft operators that ONNX Runtime's graph optimiser leaves in the files that it saves."""

from __future__ import annotations

import numpy as np

from armlet.building.tracer import Tracer
from armlet.errors import expect
from armlet.graph import Tensor
from armlet.importers.onnx import quantized, window
from armlet.importers.onnx.common import Floats, Ints, channels_first, channels_last, choose
from armlet.importers.onnx.linear import gemm
from armlet.importers.onnx.table import converts, find_converter

_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Tanh", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""The attributes of each, in the order of FusedConv's `activation_params`."""


def _activated(net: Tracer, x: Tensor, activation: str, given: dict[str, float | None]) -> Tensor:
    if not activation:
        return x
    if activation == "Softsign":
        return net.div(x, net.add(net.elementwise("abs", x), 1.0))
    if activation == "ThresholdedRelu":
        return net.where(net.elementwise("greater", x, 1.0 if given["alpha"] is None else given["alpha"]), x, 0.0)
    names = choose("activation", activation, _ACTIVATIONS)
    converter = find_converter(activation, 1)
    assert converter is not None
    return converter(net, x, **{name: given[name] for name in names if given.get(name) is not None})


@converts("com.microsoft.FusedConv")
def fused_conv(
    net: Tracer,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    names = choose("activation", activation, _ACTIVATIONS) if activation else ()
    expect(len(activation_params) >= len(names), f"{len(names)} activation_params", len(activation_params))
    op = window.conv_descriptor(w, auto_pad, dilations, group, kernel_shape, pads, strides)
    y = channels_first(net, net.layer(op, channels_last(net, x), channels_last(net, w), *[bias] if bias else []))
    given: dict[str, float | None] = dict(zip(names, activation_params, strict=False))
    return _activated(net, net.add(y, addend) if addend else y, activation, given)


@converts("com.microsoft.FusedGemm")
def fused_gemm(
    net: Tracer,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = gemm(net, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(net, y, activation, given)


@converts("com.microsoft.QLinearConv")
def qlinear_conv(
    net: Tracer,
    x: Tensor,
    *others: Tensor,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """`channels_last` is about the input and the output. The weights keep their usual order."""
    expect(len(others) in (7, 8), "8 or 9 inputs", 1 + len(others))
    channels = -1 if channels_last else 1
    y = quantized.qlinear_conv(
        net,
        net.move_axis(x, channels, 1),
        *others,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return net.move_axis(y, 1, channels)


@converts("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(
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
) -> Tensor:
    expect(x.dtype in (np.int8, np.uint8), "an 8-bit input", x.dtype)
    (y, *_) = window.max_pool(
        net,
        channels_first(net, x),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    return channels_last(net, y)


@converts("MemcpyFromHost", "MemcpyToHost")
def copy_between_devices(net: Tracer, x: Tensor) -> Tensor:
    return x
