"""Models whose shapes depend on data, and what a model reports about a call."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import armlet
from armlet import ops
from tests.shared import shared_file
from tests.support import dense, integers, switch

LOOP = """<ir_version: 9, opset_import: ["": 17]>
    repeat (float[n, 2] x, int64 trips) => (float[n, 2] y) <bool yes = {1}, float[2, 2] w = {1, 1, 0, 1}> {
        y = Loop (trips, yes, x) <body = body (int64 i, bool go, float[n, 2] v) => (bool more, float[n, 2] next) {
            more = Identity (go)
            next = MatMul (v, w)
        }>
    }"""


def test_a_loops_body_is_planned_once_for_each_size_and_cached(toy):
    data = onnx.parser.parse_model(LOOP).SerializeToString()
    for _ in ("cold", "warm"):
        model = armlet.load(data, ["toy", "ref"], cache=True)
        toy.compiled.clear()
        for rows, trips in [(1, 0), (1, 3), (1, 50), (2, 4), (3, 4)]:
            x = integers(rows, 2)
            result = model.run({"x": x, "trips": trips})["y"]
            assert_array_equal(result, x @ np.float32([[1, trips], [0, 1]]))
            assert not np.shares_memory(result, x)
    assert not toy.compiled
    with pytest.raises(armlet.LimitError, match="loop_trips"):
        armlet.load(data, "ref", limits=armlet.Limits(loop_trips=5)).run({"x": x, "trips": 6})


def test_an_output_whose_size_depends_on_data(backends):
    net = armlet.Network()
    found = net.layer(ops.NonZero(), net.input("x", (4,)), name="find")
    net.output("y", net.add(found, found))
    model = armlet.load(net, backends)
    for x in ([0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0], [1, 0, 1, 0]):
        assert model.run(x)["y"].ravel().tolist() == (2 * np.flatnonzero(x)).tolist()
    seen = []
    model.debug(x, lambda layer, arrays: seen.append(arrays[0].ravel().tolist()))
    assert seen[-2:] == [[0, 2], [0, 4]]
    assert model.profile(x)[0].layers == ("find",)


def test_a_model_describes_its_latest_call(toy):
    model = armlet.load(dense(rows=None)[0], "toy")
    assert (model.plans, model.placement, model.weight_bytes) == ([], [], 0)
    model.run(integers(3, 8))
    (graph,) = model.optimized_graphs()
    assert [(layer.op.kind, layer.outputs[0].shape) for layer in graph.layers] == [("MatMul", (3, 8)), ("relu", (3, 8))]
    assert [(entry.backend, entry.fusion) for entry in model.placement] == [("toy", "bundled")] * 2
    assert model.weight_bytes == 8 * 8 * 4
    staged = armlet.load(switch(), "ref")
    staged.run({"x": [1, 2, 3], "rate": 1})
    assert [[layer.op.kind for layer in graph.layers] for graph in staged.optimized_graphs()] == [["mul"]]


def test_a_network_may_grow_after_it_is_loaded():
    net, meaning = dense(rows=None)
    model = armlet.load(net, "ref")
    net.output("z", net.input("more", (1,)))
    np.testing.assert_equal(model.run(integers(1, 8)), {"y": meaning(integers(1, 8))})


@pytest.mark.parametrize(
    ("name", "feed"),
    [
        ("mnist_lstm_f32.tflite", np.ones((1, 28, 28), "f")),
        (
            "silero_vad_f32.onnx",
            {"input": np.ones((1, 576), "f"), "state": np.ones((2, 1, 128), "f"), "sr": np.array(16000)},
        ),
    ],
)
def test_real_models_with_state_or_a_setting_repeat_through_the_shortcut(monkeypatch, name, feed):
    model = armlet.load(shared_file(name))
    first = model.run(feed)
    model.reset_state()
    monkeypatch.setattr("armlet.model.ports.accept_inputs", None)
    np.testing.assert_equal(model.run(feed), first)
