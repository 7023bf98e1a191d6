import numpy as np
import pytest

from armlet import Quantization, ops
from tests.passes.support import BYTES, OTHER_BYTES, dequantized_constant, kinds, noise, rewritten, start

COARSE = Quantization(0.4, -5)
PADS = [(0, 0), (1, 2), (0, 1), (0, 0)]


def stored_input():
    return start(1, 6, 7, 4, dtype=np.int8, quantization=BYTES)


def conv(net, x, *bias, axis=0):
    return net.layer(ops.Conv(padding="same"), x, dequantized_constant(net, noise(5, 3, 3, 4), axis), *bias)


def dense(net, x):
    return net.matmul(x, net.transpose(dequantized_constant(net, noise(5, 4), 0), (1, 0)))


def second(net, x):
    return net.dequantize(net.quantize(net.tanh(x), np.int8, OTHER_BYTES))


COMPUTING = {
    "conv": (conv, "Conv"),
    "conv with a float bias": (lambda net, x: conv(net, x, noise(5)), "Conv"),
    "padded conv": (lambda net, x: conv(net, net.pad(x, PADS)), "Conv"),
    "conv and relu": (lambda net, x: net.relu(conv(net, x)), "Conv clip"),
    "conv and a wide clip": (lambda net, x: net.clip(conv(net, x), -100, 100), "Conv"),
    "conv and a clip without zero": (lambda net, x: net.clip(conv(net, x), 1, 5), "Conv clip Quantize"),
    "conv, flattened": (lambda net, x: net.reshape(conv(net, x), (-1,)), "Conv Reshape"),
    "scales along the input channels": (lambda net, x: conv(net, x, axis=3), "Dequantize Conv Quantize"),
    "bias past int32": (lambda net, x: conv(net, x, noise(5) * 1e9), "Conv add Quantize"),
    "matmul and add": (lambda net, x: net.add(noise(5), dense(net, x)), "MatMul"),
    "two activations": (lambda net, x: net.matmul(x, net.transpose(x, (0, 1, 3, 2))), "Transpose MatMul"),
    "float weights": (lambda net, x: net.matmul(x, noise(4, 5)), "Dequantize MatMul Quantize"),
    "add": (lambda net, x: net.add(x, second(net, x)), "tanh add"),
    "add and relu": (lambda net, x: net.relu(net.add(x, second(net, x))), "tanh add clip"),
    "float operand": (lambda net, x: net.add(x, net.tanh(x)), "Dequantize tanh add Quantize"),
    "float constant": (lambda net, x: net.mul(x, noise(4)), "mul"),
    "pool": (lambda net, x: net.layer(ops.Pool("average", (2, 2)), x), "Pool"),
    "mean": (lambda net, x: net.reduce("mean", x, (1, 2)), "Reduce"),
    "softmax": (lambda net, x: net.softmax(x), "Softmax"),
    "resample": (lambda net, x: net.layer(ops.Resize((9, 9), mode="linear"), x), "Resample"),
    "nothing": (lambda net, x: x, "Quantize"),
}


@pytest.mark.parametrize("name", COMPUTING)
def test_float_layers_between_conversions_run_on_integers(name):
    build, expected = COMPUTING[name]
    net, x = stored_input()
    assert kinds(net, net.quantize(build(net, net.dequantize(x)), np.int8, COARSE), steps=1) == expected


MOVING = {
    "": lambda net, x: x,
    "Reshape": lambda net, x: net.reshape(x, (-1,)),
    "Transpose": lambda net, x: net.transpose(x, (0, 2, 1, 3)),
    "StridedSlice": lambda net, x: net.along(x, 1, slice(2, 5)),
    "BroadcastTo": lambda net, x: net.broadcast_to(x, (3, 6, 7, 4)),
    "Gather": lambda net, x: net.gather(x, [2, 0], 1),
    "Pad": lambda net, x: net.pad(x, PADS, value=0 if x.dtype.kind == "f" else 9),
    "Pool": lambda net, x: net.layer(ops.Pool("max", (3, 3), padding="same"), x),
    "Concat": lambda net, x: net.concat([x, x], 2),
}


@pytest.mark.parametrize("kind", MOVING)
def test_bytes_move_without_becoming_floats(kind):
    net, x = stored_input()
    assert kinds(net, net.quantize(MOVING[kind](net, net.dequantize(x)), np.int8, BYTES)) == kind


@pytest.mark.parametrize("kind", MOVING)
def test_quantisation_is_carried_through_plain_bytes(kind):
    net, x = stored_input()
    assert kinds(net, net.reinterpret(MOVING[kind](net, net.reinterpret(x, None)), BYTES)) == kind


def test_a_window_of_nothing_but_padding_keeps_its_plain_zero():
    net, x = stored_input()
    y = net.layer(ops.Pool("max", (2, 2), padding=((2, 2), (0, 0))), net.reinterpret(x, None))
    assert kinds(net, y) == "Reinterpret Pool"


def test_a_fill_between_two_levels_stays_float():
    net, x = stored_input()
    assert kinds(net, net.pad(net.dequantize(x), PADS, value=0.07), tolerance=0) == "Dequantize Pad"


def test_a_concatenation_requantises_only_the_parts_that_differ():
    net, x = stored_input()
    real = net.dequantize(x)
    y = net.layer(ops.ChannelShuffle(2), net.concat([real, second(net, real)], -1))
    graph = rewritten(net, net.quantize(y, np.int8, BYTES), steps=1)
    assert " ".join(layer.op.kind for layer in graph.layers) == "tanh Quantize Concat Reshape Transpose Reshape"
    assert all(layer.outputs[0].dtype == np.int8 for layer in graph.layers)


def test_wide_integers_do_not_survive_float32():
    net, x = start(3, dtype=np.int32, quantization=BYTES)
    y = net.quantize(net.dequantize(x), np.int32, BYTES)
    assert kinds(net, y, feed={"x": np.array([2**30 + 1, 5, -(2**29) - 1], np.int32)}) == "Dequantize Quantize"


def test_a_product_with_a_float_output_runs_on_integers():
    net, x = stored_input()
    product, offset = rewritten(net, conv(net, net.dequantize(x), noise(5))).layers
    assert [tensor.dtype for tensor in product.inputs] == [np.int8, np.int8]
    assert offset.op.kind == "add"  # rounding this bias would show in a float


def test_a_bias_in_whole_steps_is_an_integer():
    net, x = stored_input()
    bias = np.array([7, -300, 0, 12345, 1], np.float32) * np.float32(0.05 * 0.03)
    (product,) = rewritten(net, conv(net, net.dequantize(x), bias, axis=None)).layers
    assert product.inputs[2].value.tolist() == [7, -300, 0, 12345, 1]


def test_a_dead_channel_whose_bias_fills_an_int32_cannot_overflow():
    net, x = stored_input()
    scales = np.array([0.01, 2e-7], np.float32)
    weights = net.dequantize(net.constant(np.full((4, 2), 100, np.int8), quantization=Quantization(scales, 0, 1)))
    bias = (np.array([5, 2**31 - 2000]) * 0.05 * scales).astype(np.float32)
    y = net.quantize(net.matmul(net.dequantize(x), weights, bias), np.int8, COARSE)
    (product,) = rewritten(net, y).layers
    assert product.inputs[1].value.tolist() == [[100, 0]] * 4


def test_a_sum_that_could_overflow_stays_float():
    net, x = start(1, 70_000, dtype=np.int8, quantization=BYTES)
    weights = dequantized_constant(net, np.full((70_000, 1), 3.8))
    assert kinds(net, net.matmul(net.dequantize(x), weights)) == "Dequantize MatMul"


def test_a_float_result_that_others_read_is_computed_once():
    net, x = stored_input()
    y = conv(net, net.dequantize(x))
    assert kinds(net, net.quantize(y, np.int8, COARSE), y, steps=1) == "Conv Quantize"


@pytest.mark.parametrize(("zero_point", "expected"), [(-128, ""), (-127, "relu")])
def test_a_relu_below_the_lowest_level_goes(zero_point, expected):
    net, x = start(256, dtype=np.int8, quantization=Quantization(0.1, zero_point))
    assert kinds(net, net.relu(x), feed={"x": np.arange(-128, 128).astype(np.int8)}) == expected


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_rows_are_looked_up_before_they_are_dequantised(axis):
    net, indices = start(2, 3, dtype=np.int32)
    y = net.gather(dequantized_constant(net, noise(50, 8), axis), indices)
    graph = rewritten(net, y, feed={"x": np.array([[0, 49, -1], [7, 7, 20]], np.int32)}, tolerance=0)
    assert [x.dtype for layer in graph.layers for x in layer.inputs if x.shape == (50, 8)] == [np.int8]
