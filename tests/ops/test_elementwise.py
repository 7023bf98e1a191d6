"""Activations, arithmetic, comparisons and conversions."""

import math

import numpy as np
import pytest

from armlet import Quantization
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
)

pytestmark = on_both_backends

ACTIVATIONS = {
    ("sigmoid",): lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    ("tanh",): np.tanh,
    ("tanh", 2, 0.5): lambda x: 2 * np.tanh(0.5 * x),
    ("linear", -1.5, 0.25): lambda x: 0.25 - 1.5 * x,
    ("relu",): lambda x: x * (x > 0),
    ("relu6",): lambda x: x.clip(0, 6),
    ("bounded_relu", 1.5, -0.5): lambda x: x.clip(-0.5, 1.5),
    ("soft_relu",): lambda x: np.log(1 + np.exp(x)),
    ("leaky_relu", 0.2): lambda x: np.maximum(x, 0.2 * x),
    ("abs",): np.abs,
    ("square",): lambda x: x * x,
    ("elu", 0.7): lambda x: np.where(x > 0, x, 0.7 * (np.exp(x) - 1)),
    ("hard_swish",): lambda x: x * (x + 3).clip(0, 6) / 6,
    ("hard_sigmoid",): lambda x: (x / 5 + 0.5).clip(0, 1),
    ("gelu",): lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    ("silu",): lambda x: x / (1 + np.exp(-x)),
    ("softsign",): lambda x: x / (1 + abs(x)),
    ("thresholded_relu", 0.52): lambda x: x * (x > 0.52),
}


def test_activations(backend):
    x = floats(3, 11) * 4
    results = run_network(backend, lambda n, x: [n.activation(x, *arguments) for arguments in ACTIVATIONS], x)
    for result, function in zip(results, ACTIVATIONS.values(), strict=True):
        assert_close(result, function(x.astype(np.float64)))


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -5), ("uint8", 131)])
def test_quantised_activations(backend, dtype, zero_point):
    x, source, output = np.arange(256).astype(dtype), quantized(dtype, 0.05, zero_point), quantized(dtype, 0.03, 60)

    def build(net, x):
        return [net.activation(x, *arguments, like=output) for arguments in ACTIVATIONS]

    results = run_network(backend, build, x, quantization=source.quantization)
    for result, function in zip(results, ACTIVATIONS.values(), strict=True):
        assert_within_a_step(result, function(decode(x, source)), output)


def test_unary_functions(backend):
    x = abs(floats(37)) * 3 + 0.1
    functions = {name: getattr(np, name) for name in ("abs", "exp", "sqrt", "log", "sin", "cos", "ceil", "floor")}
    functions |= {"rsqrt": lambda x: x**-0.5, "neg": lambda x: -x}
    results = run_network(backend, lambda n, x: [getattr(n, name)(x) for name in functions], x)
    for result, function in zip(results, functions.values(), strict=True):
        assert_close(result, function(x.astype(np.float64)))


BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "squared_difference": lambda a, b: (a - b) ** 2,
    "floor_div": np.floor_divide,
    "prelu": lambda a, b: np.maximum(a, 0) + b * np.minimum(a, 0),
    "pow": np.power,
}


@pytest.mark.parametrize("name", BINARY)
def test_binary_functions_broadcast(backend, name):
    a, b = floats(2, 1, 9), floats(3, 1)
    a = abs(a) if name == "pow" else a
    assert_close(run_network(backend, lambda n, a, b: getattr(n, name)(a, b), a, b), BINARY[name](a, b))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "maximum", "squared_difference"])
def test_quantised_binary_functions(backend, name):
    a, b, source, output = integers(2, 19), integers(19), quantized("int8", 0.02, 9), quantized("int8", 0.05, -20)

    def build(net, a, b):
        return getattr(net, name)(a, b, like=output)

    result = run_network(backend, build, a, b, quantization=source.quantization)
    assert_within_a_step(result, BINARY[name](decode(a, source), decode(b, source)), output)


@pytest.mark.parametrize("a", [np.array([1, 2, 3, np.nan], np.float32), np.array([0, 1, 2, 1]) + 2**60])
def test_comparisons(backend, a):
    names, b = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"], a[1:2]
    results = run_network(backend, lambda n, a, b: [getattr(n, name)(a, b) for name in names], a, b)
    for name, result in zip(names, results, strict=True):
        assert_same(result, getattr(np, name)(a, b))


def test_logic(backend):
    a, b = np.array([[True], [False]]), np.array([True, False])
    results = run_network(backend, lambda n, a, b: [n.logical_and(a, b), n.logical_or(a, b), n.logical_not(a)], a, b)
    for result, expected in zip(results, [a & b, a | b, ~a], strict=True):
        assert_same(result, expected)


def test_integer_arithmetic_is_exact(backend):
    a, b = np.array([7, -7, 2**62 + 1, 5]), np.array([2, 2, 1, 0])
    results = run_network(backend, lambda n, a, b: [n.div(a, b), n.floor_div(a, b), n.floor(a)], a, b)
    assert [result.tolist() for result in results] == [[3, -3, 2**62 + 1, 0], [3, -4, 2**62 + 1, 0], a.tolist()]


def test_conversions(backend):
    x = np.array([-300, -1.25, 0.25, 0.75, 2.9, 1e9, np.nan], np.float32)

    def build(net, x):
        stored = net.quantize(x, "int8", Quantization(0.5, 1))
        return [net.cast(x, "int8"), stored, net.dequantize(stored), net.cast(net.cast(x, "float16"), "float32")]

    cast, stored, real, half = run_network(backend, build, x)
    assert cast.tolist() == [-128, -1, 0, 0, 2, 127, 0]
    assert stored.tolist() == [-128, -1, 1, 3, 7, 127, 1]
    assert real.tolist() == [-64.5, -1, 0, 1, 3, 63, 0]
    assert_same(half, np.array([-300, -1.25, 0.25, 0.75, 2.900390625, np.inf, np.nan], np.float32))


def test_fake_quantisation_keeps_zero_exact(backend):
    x = np.array([-5, -0.3, 0, 0.3, 0.8, 5], np.float32)
    assert_close(
        run_network(backend, lambda n, x: n.fake_quantize(x, -0.4, 1.1, bits=2), x), [-0.5, -0.5, 0, 0.5, 1, 1]
    )


def test_add_mul_add(backend):
    a, b, scale, offset = floats(2, 3, 5), floats(2, 3, 5, seed=1), floats(5), floats(5, seed=1)
    total, y = run_network(backend, lambda n, a, b: n.add_mul_add(a, b, scale, offset, "relu"), a, b)
    assert_close(total, a + b)
    assert_close(y, np.maximum((a + b) * scale + offset, 0))


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 2, 1, 2, 1, 2, 3)])
def test_scalars_empty_tensors_and_rank_8(backend, shape):
    x = np.asarray(floats(*shape))
    assert_close(
        run_network(backend, lambda n, x: n.sub(1, n.gelu(n.abs(x))), x),
        1 - ACTIVATIONS["gelu",](abs(x)) if x.size else x,
    )
