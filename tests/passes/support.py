"""Optimising a small hand-built network, and checking it against the original on ref."""

import numpy as np

import armlet
from armlet import Network, Quantization, TensorInfo, ops
from armlet.building.tracer import Tracer
from armlet.graph import Graph
from armlet.graph.quantization import quantize
from armlet.graph.sizes import any_symbols
from armlet.options import Limits
from armlet.passes import optimize

BYTES = Quantization(0.05, 3)
OTHER_BYTES = Quantization(0.08, -7)


def noise(*shape, dtype=np.float32):
    return np.random.default_rng([*shape, 0]).normal(size=shape).astype(dtype)


def start(*shape, dtype=np.float32, quantization=None):
    net = Network()
    return net, net.input("x", shape, dtype, quantization)


def conv(net, x, filters=4, window=3, **options):
    weights = noise(filters, window, window, x.shape[-1] // options.get("groups", 1), dtype=x.dtype) / window
    return net.layer(ops.Conv(**options), x, weights, noise(filters, dtype=x.dtype))


def planar_conv(net, x, filters=4):
    """As an importer writes a channels-first convolution."""
    return net.move_axis(conv(net, net.move_axis(x, 1, -1), filters, padding="same"), -1, 1)


def dequantized_constant(net, values, axis=None):
    scales = 0.03 if axis is None else np.linspace(0.02, 0.04, values.shape[axis])
    info = TensorInfo(values.shape, np.int8, Quantization(scales, 0 if axis is None else 2, axis))
    return net.dequantize(net.constant(quantize(values, info), quantization=info.quantization))


def traced(net):
    tracer = Tracer()
    with any_symbols():
        outputs = tracer.inline(net, list(net.inputs.values()))
    return Graph(net.inputs, dict(zip(net.outputs, outputs, strict=True)), tracer.layers)


def rewritten(net, *outputs, feed=None, steps=0, tolerance=1e-5):
    """The optimised graph, once it is seen to give the original's answers: floats nearly, integers within `steps`."""
    for index, output in enumerate(outputs):
        net.output(f"y{index}", output)
    graph = optimize(traced(net), Limits())
    assert graph.inputs == net.inputs
    assert list(graph.outputs) == list(net.outputs)
    if feed is None:
        feed = {name: (noise(*x.shape) * (2 if x.dtype.kind == "f" else 40)) for name, x in net.inputs.items()}
        feed = {name: values.astype(net.inputs[name].dtype) for name, values in feed.items()}
    want, got = (armlet.load(each, backends=["ref"], optimize=False).run(feed) for each in (net, graph))
    for name, array in want.items():
        assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype)
        scale = np.abs(array[np.isfinite(array)]).max(initial=0)
        allowed = tolerance * float(scale) if array.dtype.kind == "f" else steps
        np.testing.assert_allclose(got[name].astype(np.float64), array.astype(np.float64), rtol=0, atol=allowed)
    return graph


def kinds(net, *outputs, **options):
    """The kinds of the layers that are left, as one string."""
    return " ".join(layer.op.kind for layer in rewritten(net, *outputs, **options).layers)
