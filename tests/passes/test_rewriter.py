import dataclasses
import sys

import numpy as np
import pytest

import armlet
from armlet import ops, passes
from armlet.importers.onnx.reader import read
from armlet.options import Limits
from tests.passes.support import BYTES, noise, planar_conv, rewritten, start, traced
from tests.shared import shared_file


def residual_blocks(net, x, count):
    for _ in range(count):
        x = net.add(x, net.relu(net.mul(planar_conv(net, x), 0.1)))
    return x


def shuffles(net, x, count):
    x = net.dequantize(net.quantize(x, np.int8, BYTES))
    for _ in range(count):
        x = net.reshape(net.transpose(x, (0, 3, 2, 1)), x.shape)
    return net.quantize(x, np.uint8, BYTES)


def nested_concats(net, x, count):
    y = x
    for _ in range(count):
        y = net.concat([y, x], 1)
    return net.quantize(y, np.int8, BYTES)


def constant_chain(net, x, count):
    for _ in range(count):
        x = net.add(net.mul(x, 1.001), 0.01)
    return x


def restacked(net, x, count):
    stack = net.concat([net.maximum(x, float(step)) for step in range(count)])
    return net.concat([net.tanh(net.along(stack, 0, step)) for step in range(count)])


def calls_to_optimize(build, count):
    net, x = start(1, 4, 3, 5)
    net.output("y", build(net, x, count))
    graph, calls = traced(net), 0

    def counter(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(counter)
    try:
        passes.optimize(graph, Limits())
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("build", [residual_blocks, shuffles, nested_concats, constant_chain, restacked])
def test_work_grows_linearly_with_depth(build):
    assert calls_to_optimize(build, 300) <= 10.5 * calls_to_optimize(build, 30)


def test_ten_thousand_layers_need_no_deep_recursion():
    net, x = start(1, 4, 3, 5)
    net.output("y", shuffles(net, x, 5000))
    graph = passes.optimize(traced(net), Limits())
    assert all(layer.outputs[0].dtype.itemsize == 1 for layer in graph.layers)


def test_a_graph_at_the_layer_limit_is_accepted():
    net, x = start(1, 4, 3, 5)
    net.output("y", residual_blocks(net, x, 3))
    graph = traced(net)
    assert len(passes.optimize(graph, Limits(layers=len(graph.layers))).layers) == 11


def test_the_source_graph_is_left_as_it_was():
    net, x = start(1, 4, 3, 5)
    net.output("y", residual_blocks(net, x, 2))
    graph = traced(net)

    def contents():
        layers = [(layer.op, layer.inputs, layer.outputs) for layer in graph.layers]
        return layers, [x.value.tobytes() for _, inputs, _ in layers for x in inputs if x.value is not None]

    before = contents()
    passes.optimize(graph, Limits())
    assert contents() == before


def test_empty_tensors_and_several_outputs_pass_through():
    net, x = start(0, 3)
    padded = net.pad(net.transpose(x, (1, 0)), [(0, 0), (1, 1)])
    outputs = net.layer_outputs(ops.TopK(1), net.add(padded, noise(3, 2)))
    rewritten(net, *outputs, x)


@pytest.mark.parametrize("other", [{"sizes": (9, 4)}, {"sizes": (8, 8), "coordinates": "align_corners"}])
def test_different_resizes_of_one_tensor_stay_apart(other):
    net, x = start(1, 5, 5, 3)
    resizes = [net.layer(ops.Resize(axes=(1, 2), mode="linear", **each), x) for each in ({"sizes": (8, 8)}, other)]
    assert len(rewritten(net, *resizes).layers) == 2


@pytest.mark.parametrize("name", " ".join(ops.FAMILIES.values()).split())
def test_a_descriptor_compares_all_its_fields_or_none(name):
    kind = getattr(ops, name)
    owner = next(base for base in kind.__mro__ if "__eq__" in vars(base))
    assert owner is object or dataclasses.fields(owner) == dataclasses.fields(kind)


def optimized_layers(name):
    path = shared_file(name)
    net = read(path.read_bytes(), path, Limits(), None)
    for x in net.inputs.values():
        x.info = x.info.replace(shape=[abs(extent) for extent in x.shape])
    return passes.optimize(traced(net), Limits()).layers


@pytest.mark.parametrize("name", ["mobilenet_v2.onnx", "ultraface_rfb_f32.onnx", "mobilenet_v2_qdq.onnx"])
def test_a_published_planar_model_is_transposed_once(name):
    assert sum(layer.op.kind == "Transpose" for layer in optimized_layers(name)) == 1


@pytest.mark.parametrize("name", ["shufflenet_v2_int8.onnx", "mobilenet_v2_qdq.onnx"])
def test_a_published_quantised_model_holds_no_floats(name):
    assert all(layer.outputs[0].quantization for layer in optimized_layers(name)[:-1])


def test_the_journal_numbers_rewrites_says_why_one_declined_and_can_stop_after_any(monkeypatch):
    net = armlet.Network()
    padded = net.pad(net.input("x", (1, 5, 5, 2)), [(0, 0), (1, 1), (1, 1), (0, 0)], value=1, name="pad")
    y = net.conv(padded, np.ones((3, 3, 3, 2), np.float32), name="conv")
    net.output("y", net.add(net.mul(y, 2.0, name="scale"), 1.0, name="shift"))
    model = armlet.load(net, "ref")
    made = [(x.number, x.rule, x.layer) for x in model.rewrites() if x.number]
    assert made == [(1, "fold_into_product_before", "scale"), (2, "fold_into_product_before", "shift")]
    assert ("pad_in_conv", "conv", None, "the padding's value is not zero") in model.rewrites()
    for count in range(3):
        monkeypatch.setenv("ARMLET_REWRITES", str(count))
        assert len(armlet.load(net, "ref").placement) == 4 - count
    monkeypatch.setenv("ARMLET_REWRITES", "some")
    with pytest.raises(armlet.OptionError, match="ARMLET_REWRITES"):
        armlet.load(net, "ref")
