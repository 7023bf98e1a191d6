"""Running one layer, as a workload or as a network."""

import numpy as np
import pytest

import armlet
from armlet import Network, Quantization, QueueDescriptor, TensorHandle, TensorInfo
from armlet.building.tracer import infer_outputs

on_both_backends = pytest.mark.parametrize("backend", ["ref", "neon"])


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(*shape, dtype=np.int8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def quantized(dtype, scale, zero_point=0):
    return TensorInfo((), dtype, Quantization(scale, zero_point))


def decode(stored, info):
    return (stored.astype(np.float64) - info.zero_point) * info.scale


def encode(real, info):
    limits = np.iinfo(info.dtype)
    return np.clip(np.rint(real / info.scale) + info.zero_point, limits.min, limits.max).astype(info.dtype)


def run_workload(backend, op, x, quantization=None, like=None):
    source = TensorHandle.wrap(x, quantization)
    (info,) = infer_outputs(op, [source.as_tensor()], [like] if like else [])
    result = TensorHandle(info)
    factory = armlet.get_backend(backend).create_workload_factory()
    factory.create_workload(QueueDescriptor(op, [source], [result])).execute()
    return result.array


def run_network(backend, build, *arrays, quantization=None):
    """The output, or list of outputs, of `build(net, *inputs)`. Integer inputs take `quantization`."""
    net, feeds = Network(), {f"x{i}": array for i, array in enumerate(arrays)}
    inputs = [net.input(n, a.shape, a.dtype, quantization if a.dtype.kind in "iu" else None) for n, a in feeds.items()]
    built = build(net, *inputs)
    declared = built if isinstance(built, list) else [built]
    for i, tensor in enumerate(declared):
        net.output(f"y{i}", tensor)
    results = list(armlet.load(net, backends=[backend]).run(feeds).values())
    for tensor, result in zip(declared, results, strict=True):
        assert tensor.dtype == result.dtype
        assert tensor.info.is_open or tensor.shape == result.shape
    return results if isinstance(built, list) else results[0]


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_within_a_step(actual, real, info):
    assert (actual.dtype, actual.shape) == (info.dtype, real.shape)
    assert np.abs(actual.astype(int) - encode(real, info)).max() <= 1
