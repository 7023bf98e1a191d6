"""Convolutions and matrix products against sums written out cell by cell."""

import numpy as np
import pytest

from armlet import Quantization, ops
from tests.ops.support import (
    assert_close,
    assert_same,
    assert_within_a_step,
    decode,
    floats,
    integers,
    on_both_backends,
    quantized,
    run_network,
    run_workload,
)


def convolve(x, weights, stride, pads, dilation, groups):
    x = np.pad(x.astype(np.float64), [(0, 0), *pads, (0, 0)])
    spans = (np.array(weights.shape[1:-1]) - 1) * dilation + 1
    y = np.zeros((len(x), *((x.shape[1:-1] - spans) // stride + 1), len(weights)))
    for *cell, o in np.ndindex(y.shape[1:]):
        channels = np.split(x, groups, -1)[o * groups // len(weights)]
        window = map(slice, np.multiply(cell, stride), np.multiply(cell, stride) + spans, dilation)
        y[:, *cell, o] = (channels[:, *window] * weights[o]).reshape(len(x), -1).sum(1)
    return y


def convolve_transposed(x, weights, stride, pads, dilation, groups, extra):
    sizes = (np.array(x.shape[1:-1]) - 1) * stride + (np.array(weights.shape[1:-1]) - 1) * dilation + 1
    sizes = sizes + extra - np.sum(pads, 1)
    y = np.zeros((len(x), *sizes, len(weights)))
    for cell in np.ndindex(x.shape[1:-1]):
        for tap in np.ndindex(weights.shape[1:-1]):
            place = np.multiply(cell, stride) + np.multiply(tap, dilation) - np.array(pads)[:, 0]
            if ((place >= 0) & (place < sizes)).all():
                parts = zip(np.split(x[:, *cell], groups, -1), np.split(weights[:, *tap], groups), strict=True)
                y[:, *place] += np.concatenate([a @ w.T for a, w in parts], -1)
    return y


# input shape, weights shape, strides, padding, dilations, groups
GEOMETRIES = [
    ((2, 9, 4), (6, 3, 2), (2,), ((2, 1),), (2,), 2),
    ((1, 6, 7, 3), (5, 3, 2, 3), (2, 1), ((1, 1), (0, 1)), (1, 2), 1),
    ((1, 5, 5, 4), (8, 3, 3, 1), (1, 3), ((1, 1), (1, 1)), (1, 1), 4),
    ((1, 3, 4, 3, 2), (3, 2, 2, 3, 2), (1, 2, 2), ((0, 0), (1, 0), (1, 1)), (1, 1, 1), 1),
]


@on_both_backends
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_conv_in_both_layouts(backend, geometry):
    x, weights, bias = floats(*geometry[0]), floats(*geometry[1]), floats(geometry[1][0])
    options = dict(zip(("stride", "padding", "dilation", "groups"), geometry[2:], strict=True), activation="relu")
    expected = np.maximum(convolve(x, weights, *geometry[2:]) + bias, 0)
    assert_close(run_network(backend, lambda n, x: n.conv(x, weights, bias, **options), x), expected)
    x, weights, expected = (np.moveaxis(a, -1, 1) for a in (x, weights, expected))
    result = run_network(backend, lambda n, x: n.conv(x, weights, bias, layout="channels_first", **options), x)
    assert_close(result, expected)


@on_both_backends
def test_depthwise_conv_takes_the_weights_of_tflite_and_pytorch(backend):
    x, weights = floats(1, 5, 5, 4), floats(8, 3, 3, 1)
    expected = convolve(x, weights, (1, 1), ((1, 1), (1, 1)), (1, 1), 4)
    result = run_network(backend, lambda n, x: n.depthwise_conv(x, weights.swapaxes(0, 3), padding="same"), x)
    assert_close(result, expected)
    x, weights, expected = (np.moveaxis(a, -1, 1) for a in (x, weights, expected))
    assert_close(run_network(backend, lambda n, x: n.depthwise_conv(x, weights, padding=1, layout="NCHW"), x), expected)


@on_both_backends
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_conv_transpose_in_both_layouts(backend, geometry):
    x, weights, bias, groups = floats(*geometry[0]), floats(*geometry[1]), floats(geometry[1][0]), geometry[-1]
    options = dict(zip(("stride", "padding", "dilation", "groups"), geometry[2:], strict=True), output_padding=1)
    expected = convolve_transposed(x, weights, *geometry[2:], 1) + bias
    assert_close(run_network(backend, lambda n, x: n.conv_transpose(x, weights, bias, **options), x), expected)
    weights = np.concatenate([np.moveaxis(part, -1, 0) for part in np.split(weights, groups)])
    x, options["layout"] = np.moveaxis(x, -1, 1), "channels_first"
    result = run_network(backend, lambda n, x: n.conv_transpose(x, weights, bias, **options), x)
    assert_close(result, np.moveaxis(expected, -1, 1))


def test_conv_and_its_transpose_over_random_geometries():
    random = np.random.default_rng(0)
    for _ in range(150):
        size, window, stride, dilation = random.integers(1, 6, 4)
        x, weights, pads = floats(1, size, 2), floats(3, window, 2), random.integers(-3, 7, (1, 2))
        span = (window - 1) * dilation + 1
        if (size - 1) * stride + span > pads.sum():
            op = ops.ConvTranspose([stride], pads, [dilation])
            result = run_network("ref", lambda n, x, op=op, w=weights: n.layer(op, x, w), x)
            assert_close(result, convolve_transposed(x, weights, [stride], pads, [dilation], 1, 0))
        if size + abs(pads).sum() >= span:
            op = ops.Conv([stride], abs(pads), [dilation])
            result = run_network("ref", lambda n, x, op=op, w=weights: n.layer(op, x, w), x)
            assert_close(result, convolve(x, weights, [stride], abs(pads), [dilation], 1))


@pytest.mark.parametrize(
    ("padding", "sizes", "pads"),
    [("same", (), (0, 1)), ("same_lower", (), (1, 0)), ("same", (7,), (1, 1)), ("valid", (10,), (0, -1))],
)
def test_conv_transpose_padding_modes(padding, sizes, pads):
    x, weights = floats(1, 4, 2), floats(3, 3, 2)
    result = run_network("ref", lambda n, x: n.layer(ops.ConvTranspose([2], padding, sizes=sizes), x, weights), x)
    assert_close(result, convolve_transposed(x, weights, [2], [pads], [1], 1, 0))


@on_both_backends
@pytest.mark.parametrize("method", ["conv", "conv_transpose"])
@pytest.mark.parametrize(
    ("dtype", "scales", "zero_points"), [("int8", [0.01, 0.02, 0.005, 0.015], [0] * 4), ("uint8", [0.01], [120])]
)
def test_quantised_convolutions(backend, method, dtype, scales, zero_points):
    source, output = quantized(dtype, 0.02, 7), quantized(dtype, 0.1, 100)
    x, stored, bias = integers(1, 5, 4, 3, dtype=dtype), integers(4, 3, 3, 3, dtype=dtype), integers(4).astype(np.int32)
    weights = (stored - np.reshape(zero_points, (-1, 1, 1, 1))) * np.reshape(scales, (-1, 1, 1, 1))
    geometry = decode(x, source), weights, (2, 2), ((1, 1), (1, 1)), (1, 1), 1
    expected = convolve(*geometry) if method == "conv" else convolve_transposed(*geometry, 0)

    def build(net, x):
        constant = net.constant(stored, quantization=Quantization(scales, zero_points, 0))
        return getattr(net, method)(x, constant, bias, stride=2, padding=1, like=output)

    result = run_network(backend, build, x, quantization=source.quantization)
    assert_within_a_step(result, expected + bias * 0.02 * np.array(scales), output)


@on_both_backends
def test_fully_connected_and_batched_matmul(backend):
    x, weights, bias, other = floats(2, 3, 8), floats(5, 8), floats(5), floats(4, 1, 8, 2)

    def build(net, x, other):
        flat = net.fully_connected(net.reshape(x, (4, 12)), weights, keep_dims=False, activation="tanh")
        return [net.fully_connected(x, weights, bias), flat, net.matmul(x, other)]

    expected = [x @ weights.T + bias, np.tanh(x.reshape(6, 8) @ weights.T), x @ other]
    for result, wanted in zip(run_network(backend, build, x, other), expected, strict=True):
        assert_close(result, wanted)
    assert_close(run_network(backend, lambda n, x: n.fully_connected(x, weights), x[0, 0]), weights @ x[0, 0])


@on_both_backends
def test_a_quantised_sigmoid_after_a_product_sees_the_whole_range(backend):
    source, output, x, weights = (
        quantized("int8", 0.02),
        quantized("int8", 1 / 256, -128),
        integers(3, 8),
        integers(5, 8),
    )

    def build(net, x):
        return net.fully_connected(
            x, net.constant(weights, None, Quantization(0.01)), activation="sigmoid", like=output
        )

    result = run_network(backend, build, x, quantization=source.quantization)
    assert_within_a_step(result, 1 / (1 + np.exp(-decode(x, source) @ weights.T * 0.01)), output)


@on_both_backends
def test_a_sum_over_nothing_is_the_bias(backend):
    bias = floats(3)
    result = run_network(backend, lambda n, x: n.fully_connected(x, floats(3, 0), bias), floats(2, 0))
    assert_same(result, np.stack([bias, bias]))


def test_time_and_memory_follow_the_data_and_not_the_padding():
    x, huge = np.array([[[1], [5], [3]]], np.float32), 2**30
    assert run_workload("ref", ops.Pool("max", (huge,), padding="same"), x).ravel().tolist() == [5, 5, 5]
    op = ops.Pool("average", (huge,), (huge,), ((huge, huge),))
    assert run_workload("ref", op, x).ravel().tolist() == [0, 3]
