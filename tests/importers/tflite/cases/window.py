"""Convolution, products, pooling and resizing."""

import dataclasses

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

from tests.importers.tflite.cases.maker import (
    ALL,
    BYTES,
    FLOAT,
    HYBRID,
    RELU,
    RELU6,
    SAME,
    SIGNED,
    VALID,
    case,
)
from tests.importers.tflite.writer import Constant, Input, Output

BY_DEFAULT = {"kernels": OpResolverType.AUTO}  # where LiteRT as users run it is far from its reference kernels


def weighted(x_shape, weights_shape, axis, hybrid=False, per_channel=True, bias=True, output_shape=None, **options):
    def build(m):
        x, weights = m.x(*x_shape), m.weights(*weights_shape, axis=axis if per_channel else None, hybrid=hybrid)
        inputs = [x, weights] if output_shape is None else [list(output_shape), weights, x]
        return [*inputs, *([m.bias(weights_shape[axis], x, weights)] if bias else [])], m.y(-9, 10), options

    return build


def giving(shape, build):
    """XNNPACK passes over some operators unless the file declares their output's shape."""

    def declared(m):
        inputs, output, options = build(m)
        return inputs, dataclasses.replace(output, shape=shape), options

    return declared


def strided(h=1, w=1, padding=SAME, **options):
    return {"stride_h": h, "stride_w": w, "padding": padding, **options}


DILATED = {"dilation_h_factor": 2, "dilation_w_factor": 3}
for label, options in {
    "same": strided(2, 1, fused_activation_function=RELU6),
    "dilated": strided(padding=VALID, **DILATED),
}.items():
    for operator, shape, axis in (("CONV_2D", (5, 3, 2, 4), 0), ("DEPTHWISE_CONV_2D", (1, 3, 2, 8), 3)):
        case(operator, ALL, weighted((2, 8, 7, 4), shape, axis, **options), label)
        case(operator, FLOAT, weighted((2, 8, 7, 4), shape, axis, **HYBRID, **options), f"hybrid-{label}")
ONE_SCALE = weighted((2, 8, 7, 4), (5, 3, 2, 4), 0, per_channel=False, **HYBRID, **strided())
case("CONV_2D", FLOAT, giving((2, 8, 7, 5), ONE_SCALE), "one-scale", **BY_DEFAULT)
for label, depth, stride, options in (
    ("pointwise", 8, 1, {}),
    ("pointwise-dilated", 8, 1, DILATED),
    ("pointwise-strided", 8, 2, {}),
    ("pointwise-grouped", 4, 1, {}),
):
    pointwise = weighted((2, 6, 6, 8), (6, 1, 1, depth), 0, **HYBRID, **strided(stride, stride, **options))
    case("CONV_2D", FLOAT, giving((2, 6 // stride, 6 // stride, 6), pointwise), f"hybrid-{label}", **BY_DEFAULT)
case("CONV_2D", SIGNED, weighted((1, 5, 5, 6), (4, 3, 3, 3), 0, **strided()), "grouped")
VOLUME = {"stride_d": 2, "dilation_d_factor": 1, **strided(1, 2)}
case("CONV_3D", FLOAT, weighted((1, 5, 4, 6, 3), (3, 2, 2, 3, 4), 4, **VOLUME, fused_activation_function=RELU))
case("CONV_3D", FLOAT, weighted((1, 5, 6, 6, 3), (3, 2, 2, 3, 4), 4, bias=False, **VOLUME, **DILATED), "dilated")
case("CONV_3D_TRANSPOSE", FLOAT, weighted((1, 3, 4, 3, 2), (3, 2, 3, 4, 2), 3, output_shape=(1, 6, 4, 5, 4), **VOLUME))
for label, size, options in (
    ("same", (8, 5), strided(2, 2, fused_activation_function=RELU)),
    ("valid", (10, 10), strided(2, 3, VALID)),
):
    shapes = (2, 4, 3, 3), (5, 3, 4, 3), 0
    case("TRANSPOSE_CONV", ALL, weighted(*shapes, output_shape=(2, *size, 5), **options), label)
    case("TRANSPOSE_CONV", FLOAT, weighted(*shapes, output_shape=(2, *size, 5), **HYBRID, **options), f"hybrid-{label}")
case("FULLY_CONNECTED", ALL, weighted((2, 3, 4), (5, 12), 0, per_channel=False, fused_activation_function=RELU))
case("FULLY_CONNECTED", SIGNED, weighted((2, 3, 12), (5, 12), 0, keep_num_dims=True), "keep-dims")
case("FULLY_CONNECTED", BYTES, weighted((3, 12), (5, 12), 0, per_channel=False, bias=False), "no-bias")
for asymmetric in (False, True):
    option, label = {"asymmetric_quantize_inputs": asymmetric}, "hybrid" + "-asymmetric" * asymmetric
    case("FULLY_CONNECTED", FLOAT, weighted((3, 12), (5, 12), 0, **HYBRID, **option), label, **BY_DEFAULT)
    case(
        "BATCH_MATMUL",
        FLOAT,
        weighted((2, 3, 12), (2, 12, 5), 2, per_channel=False, bias=False, **HYBRID, **option),
        label,
        **BY_DEFAULT,
    )
case("BATCH_MATMUL", SIGNED, lambda m: ([m.x(2, 1, 3, 4), m.x(3, 4, 5, low=-1, high=1)], m.y(-9, 9), {"adj_x": False}))
case(
    "BATCH_MATMUL",
    SIGNED,
    lambda m: ([m.x(2, 4, 3), m.x(5, 4, low=-1, high=1)], m.y(-9, 9), {"adj_x": True, "adj_y": True}),
    "adjoint",
)
for label, options in {"same": strided(2, 1), "valid": strided(1, 2, VALID, fused_activation_function=RELU)}.items():
    window = {"filter_height": 3, "filter_width": 2, **options}
    case("MAX_POOL_2D AVERAGE_POOL_2D", ALL, lambda m, o=window: ([m.x(2, 6, 7, 5)], m.y(), o), label)
    case("L2_POOL_2D", FLOAT, lambda m, o=window: ([m.x(2, 6, 7, 5)], m.y(), o), label)
for label in ("", "align_corners", "half_pixel_centers"):
    options = {"align_corners": False} | ({label: True} if label else {})
    resize = lambda m, o=options: ([m.x(1, 4, 7, 3), [9, 5]], m.y(), o)  # noqa: E731
    case("RESIZE_NEAREST_NEIGHBOR", ALL, resize, label)
    case("RESIZE_BILINEAR", ALL, giving((1, 9, 5, 3), resize), label, **BY_DEFAULT)
    case("RESIZE_BILINEAR", FLOAT, lambda m, o=options: ([m.x(1, 2, 700, 1), [3, 1333]], m.y(), o), f"{label}-wide")
    awkward = giving((1, 14, 300, 3), lambda m, o=options: ([m.x(1, 4, 80, 3), [14, 300]], m.y(), o))
    case("RESIZE_BILINEAR", "int8 uint8 int16", awkward, f"{label}-awkward", **BY_DEFAULT)


def plain(m, *shape):
    """Integers of the whole range, with no quantisation."""
    limits = np.iinfo(m.dtype)
    return Input(m.random.integers(limits.min, limits.max, shape, m.dtype, endpoint=True))


for label, options in {"same": strided(2, 1), "valid": strided(1, 2, VALID)}.items():
    window = {"filter_height": 3, "filter_width": 2, **options}
    pool = lambda m, o=window: ([plain(m, 2, 6, 7, 5)], Output(m.dtype), o)  # noqa: E731
    case("MAX_POOL_2D AVERAGE_POOL_2D", "int8 uint8 int16", pool, f"plain-{label}")
case(
    "RESIZE_BILINEAR",
    "int8 uint8 int16",
    lambda m: ([plain(m, 1, 4, 5, 3), [8, 10]], Output(m.dtype), {"align_corners": False}),
    "plain",
)
case(
    "BATCH_MATMUL", "int8", lambda m: ([plain(m, 2, 3, 4), plain(m, 4, 5)], Output(np.int32), {"adj_x": False}), "plain"
)
case(
    "BATCH_MATMUL",
    "int8",
    lambda m: ([m.x(2, 3, 4, quantization=(0.03, 0)), m.weights(4, 5)], Output(np.int32), {"adj_x": False}),
    "sums",
)
case(
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    "int8",
    lambda m: ([plain(m, 1, 4, 5, 3), [8, 10]], Output(), {"align_corners": False}),
    "declared-float",
)

# A window that fits nowhere leaves no cells.
OVERSIZED = strided(2, 1, VALID)
for operator, shape, axis in (("CONV_2D", (5, 4, 2, 4), 0), ("DEPTHWISE_CONV_2D", (1, 4, 2, 8), 3)):
    case(operator, BYTES, weighted((2, 3, 7, 4), shape, axis, **OVERSIZED), "oversized")
case("CONV_3D", FLOAT, weighted((1, 2, 3, 4, 3), (3, 2, 2, 3, 4), 4, stride_d=1, **OVERSIZED), "oversized")
case(
    "MAX_POOL_2D AVERAGE_POOL_2D",
    BYTES,
    lambda m: ([m.x(2, 3, 7, 5)], m.y(), {"filter_height": 5, "filter_width": 2, **OVERSIZED}),
    "oversized",
)
case("FULLY_CONNECTED", FLOAT, weighted((2, 3, 0), (5, 0), 0, bias=False, keep_num_dims=False), "no-depth")


def with_bias_matrix(build):
    def changed(m):
        (*inputs, bias), *rest = build(m)
        return [*inputs, Constant(bias.value[None])], *rest

    return changed


for operator, build in {
    "FULLY_CONNECTED": weighted((3, 12), (5, 12), 0, **HYBRID, keep_num_dims=False),
    "CONV_2D": weighted((1, 4, 4, 3), (5, 2, 2, 3), 0, **HYBRID, **strided()),
}.items():
    case(operator, FLOAT, with_bias_matrix(build), "hybrid-bias-matrix", **BY_DEFAULT)


def rotation(shape, size):
    def build(m):
        signs = m.random.choice([-1, 1], size).tolist()
        return [m.x(*shape)], Output(shape=shape), {"hadamard_size": size, "random_binary_vector": signs}

    return build


for shape, size in (((3, 4), 1), ((1, 64), 64), ((2, 3, 96), 32)):
    case("aeq.hadamard_rotation", FLOAT, rotation(shape, size), f"of-{size}", **BY_DEFAULT)
