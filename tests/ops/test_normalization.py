"""Reductions, softmax and normalisations."""

import numpy as np
import pytest

from tests.ops.support import (
    assert_close,
    assert_within_a_step,
    decode,
    floats,
    integers,
    on_both_backends,
    quantized,
    run_network,
)

pytestmark = on_both_backends
SCALE, OFFSET, MEAN, VARIANCE = floats(5), floats(5, seed=1), floats(5, seed=2), floats(5, seed=3) ** 2 + 0.5


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def over_windows(function, x, size, axes):
    result = np.empty_like(x)
    for cell in np.ndindex(x.shape):
        window = [slice(max(i - (size - 1) // 2, 0), i + size // 2 + 1) if a in axes else i for a, i in enumerate(cell)]
        result[cell] = function(x[*window])
    return result


def response(x, size, axes):
    return x / (2 + 0.1 * over_windows(np.sum, x * x, size, axes)) ** 0.75


def channels_first(build):
    return lambda n, x: n.move_axis(build(n, n.move_axis(x, -1, 1)), 1, -1)


CASES = {
    "sum": (lambda n, x: n.sum(x, (0, -1)), lambda x: x.sum((0, -1))),
    "mean": (lambda n, x: n.mean(x, (1, 2), keep_dims=True), lambda x: x.mean((1, 2), keepdims=True)),
    "prod": (lambda n, x: n.prod(x, 1), lambda x: x.prod(1)),
    "max": (lambda n, x: n.max(x), np.max),
    "min": (lambda n, x: n.min(x, 2), lambda x: x.min(2)),
    "l2": (lambda n, x: n.l2_normalize(x), lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)),
    "batch": (
        lambda n, x: n.batch_norm(x, MEAN, VARIANCE, SCALE, OFFSET, epsilon=0.1),
        lambda x: (x - MEAN) / np.sqrt(VARIANCE + 0.1) * SCALE + OFFSET,
    ),
    "batch_nchw_without_scale": (
        channels_first(lambda n, x: n.batch_norm(x, MEAN, VARIANCE, offset=OFFSET, layout="NCHW")),
        lambda x: (x - MEAN) / np.sqrt(VARIANCE + 1e-5) + OFFSET,
    ),
    "instance": (lambda n, x: n.instance_norm(x, SCALE, OFFSET), lambda x: standardized(x, (1, 2)) * SCALE + OFFSET),
    "instance_nchw": (
        channels_first(lambda n, x: n.instance_norm(x, 2, 1, layout="NCHW")),
        lambda x: standardized(x, (1, 2)) * 2 + 1,
    ),
    "layer": (lambda n, x: n.layer_norm(x, SCALE, OFFSET, axis=2), lambda x: standardized(x, (2, 3)) * SCALE + OFFSET),
    "rms": (lambda n, x: n.layer_norm(x, center=False), lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)),
    "across": (lambda n, x: n.local_response_norm(x, 4, 0.1, 0.75, 2), lambda x: response(x, 4, [3])),
    "across_all_nchw": (
        channels_first(lambda n, x: n.local_response_norm(x, 10**9, 0.1, 0.75, 2, layout="NCHW")),
        lambda x: response(x, 99, [3]),
    ),
    "within": (lambda n, x: n.local_response_norm(x, 3, 0.1, 0.75, 2, within=True), lambda x: response(x, 3, [1, 2])),
    "contrast": (
        lambda n, x: n.local_response_norm(x, 3, 0.1, 0.75, 2, within=True, contrast=True),
        lambda x: response(x - over_windows(np.mean, x, 3, [1, 2]), 3, [1, 2]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_float(backend, name):
    build, expected = CASES[name]
    x = floats(2, 3, 4, 5)
    assert_close(run_network(backend, build, x), expected(x.astype(np.float64)))


@pytest.mark.parametrize("name", ["sum", "mean", "max", "l2", "batch", "instance", "layer", "across"])
def test_quantised(backend, name):
    build, expected = CASES[name]
    x, info = integers(2, 3, 4, 5) // 2, quantized("int8", 0.03, 4)
    assert_within_a_step(
        run_network(backend, build, x, quantization=info.quantization), expected(decode(x, info)), info
    )


@pytest.mark.parametrize("axis", [0, -1])
def test_softmax_and_its_logarithm(backend, axis):
    x, info = integers(4, 19), quantized("int8", 0.03, 4)
    powers = np.exp(0.5 * decode(x, info))
    expected = powers / powers.sum(axis, keepdims=True)

    def build(net, x):
        return [net.softmax(x, axis, beta=0.5), net.log_softmax(x, axis, beta=0.5)]

    plain, logarithm = run_network(backend, build, (decode(x, info) + 100).astype(np.float32))
    assert_close(plain, expected)
    assert_close(logarithm, np.log(expected))
    plain, logarithm = run_network(backend, build, x, quantization=info.quantization)
    assert_within_a_step(plain, expected, quantized("int8", 1 / 256, -128))
    assert_within_a_step(logarithm, np.log(expected), quantized("int8", 1 / 16, 127))


def test_reductions_over_nothing(backend):
    results = run_network(backend, lambda n, x: [n.sum(x, 1), n.prod(x, 1), n.max(x, 1), n.mean(x, 1)], floats(1, 0))
    assert_close(np.concatenate(results), [0, 1, -np.inf, np.nan])


def test_a_zero_vector_normalises_to_zero(backend):
    assert run_network(backend, lambda n, x: n.l2_normalize(x), np.zeros(3, np.float32)).tolist() == [0, 0, 0]
