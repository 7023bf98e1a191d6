"""One plan serves many sizes, positions and trip counts."""

import itertools
import logging
import signal

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import armlet
from armlet.host import cache
from tests.support import dense, integers, onnx_dense


def parsed(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model.SerializeToString()


def noise(*shape):
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype(np.float32)


CONSTANTS = {
    "w": noise(8, 8),
    "h0": noise(1, 8),
    "table": noise(500, 8),
    "lstm_w": noise(2, 24, 8),
    "lstm_r": noise(2, 24, 6),
    "gru_w": noise(1, 18, 8),
    "gru_r": noise(1, 18, 6),
    "third": np.float32([1 / 3, 1]),
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "unit": np.int64(1),
    "yes": np.array(True),
    "bound": np.float32(0.1),
}
LOOP = "s = Shape <end = 1> (x) trips = Squeeze (s)"
STEP = "row = Gather (x, i) mixed = MatMul (h, w) sum = Add (row, mixed) next = Tanh (sum)"
MODELS = {
    "lstm": 'seq = Unsqueeze (x, one) y = LSTM <hidden_size = 6, direction = "bidirectional"> (seq, lstm_w, lstm_r)',
    "gru": "seq = Unsqueeze (x, one) y = GRU <hidden_size = 6> (seq, gru_w, gru_r)",
    "scan": """last, y = Scan (h0, x) <num_scan_inputs = 1, body = b (float[1, 8] h, float[8] row)
        => (float[1, 8] next, float[1, 8] out) { sum = Add (row, h) next = Tanh (sum) out = Neg (next) }>""",
    "a loop that appends": f"""{LOOP} last, y = Loop (trips, yes, h0, h0) <body = b (int64 i, bool c, float[1, 8] h,
        float[?, 8] all) => (bool d, float[1, 8] next, float[?, 8] more) {{
        {STEP} more = Concat <axis = 0> (all, next) d = Identity (c) }}>""",
    "a loop that slices by its trip": f"""{LOOP} y = Loop (trips, yes, h0) <body = b (int64 i, bool c, float[1, 8] h)
        => (bool d, float[1, 8] next) {{ from = Unsqueeze (i, zero) to = Add (from, one) row = Slice (x, from, to, zero)
        sum = Add (row, h) next = Tanh (sum) d = Identity (c) }}>""",
    "a loop that breaks": f"""{LOOP} last, y = Loop (trips, yes, h0) <body = b (int64 i, bool c, float[1, 8] h)
        => (bool d, float[1, 8] next, float[1, 8] out) {{
        {STEP} out = Neg (next) mean = ReduceMean <keepdims = 0> (next) d = Less (mean, bound) }}>""",
    "a branch on data": """mean = ReduceMean <keepdims = 0> (x) c = Less (mean, bound) y = If (c) <
        then_branch = a () => (float[?, 8] p) { p = MatMul (x, w) },
        else_branch = b () => (float[?, 8] q) { q = Relu (x) }>""",
    "a moving slice": "s = Shape <end = 1> (x) to = Add (at, s) rows = Slice (table, at, to, zero) y = Add (x, rows)",
    "a range": f"""{LOOP} from = Squeeze (at) to = Add (from, trips)
        r = Range (from, to, unit) y = Gather (table, r)""",
    "an extent from data": "c = Greater (x, bound) i = NonZero (c) j = Transpose (i) v = GatherND (x, j) y = Tanh (v)",
    "a resize by a third": 'y = Resize <mode = "linear"> (x, , third)',
}


@pytest.mark.parametrize("name", MODELS)
def test_a_few_plans_serve_every_size_and_position(name, backends, caplog):
    data = parsed(f"(float[n, 8] x, int64[1] at) => (float[] y) {{ {MODELS[name]} }}", **CONSTANTS)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    model, peer = armlet.load(data, backends), onnxruntime.InferenceSession(data, options)
    with caplog.at_level(logging.INFO, "armlet"):
        for call, rows in enumerate(range(9, 250, 7)):
            feed = {"x": noise(rows, 8) + np.float32(call % 2 / 4), "at": np.int64([3 * call])}
            assert_allclose(model.run(feed)["y"], peer.run(None, feed)[0], atol=2e-5, strict=True)
    assert sum(message.startswith("planned") for message in caplog.messages) <= 3 * len(model.plans)
    assert name == "a resize by a third" or {x.backend for x in model.placement} <= {backends[0], "runtime"}


def test_a_recurrences_plan_does_not_grow_with_its_length():
    def size(rows):
        model = armlet.load(parsed(f"(float[{rows}, 8] x) => (float[] y) {{ {MODELS['lstm']} }}", **CONSTANTS))
        (workload,) = model.plans[0].workloads
        return len(workload.program.phases)

    assert size(20) == size(2_000_000)


def test_a_long_loop_can_be_interrupted():
    body = """b (int64 i, bool c, float[8, 8] h) => (bool d, float[8, 8] g) {
        p = MatMul (h, w) g = Tanh (p) d = Identity (c) }"""
    data = parsed(f"(int64 trips) => (float[] y) {{ y = Loop (trips, yes, w) <body = {body}> }}", **CONSTANTS)
    model = armlet.load(data, limits=armlet.Limits(loop_trips=2**50))
    first, _ = (model.run(trips)["y"] for trips in (3, 4))
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            model.run(2**40)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert_array_equal(model.run(3)["y"], first)


def test_a_new_process_and_a_compiled_file_serve_new_sizes_without_planning(cache_folder, tmp_path, monkeypatch):
    model, meaning = onnx_dense(24, "n")
    onnx.save(model, path := tmp_path / "model.onnx")
    armlet.compile(path, tmp_path / "model.armlet", examples=integers(5, 24))
    first = armlet.load(path)
    for rows in (5, 6):
        first.run(integers(rows, 24))
    models = [armlet.load(path), armlet.load(tmp_path / "model.armlet", trusted=True)]
    stored = cache.usage()
    monkeypatch.setattr("armlet.planning.planner.Planner.plan", None)
    for model, rows in itertools.product(models, (77, 2, 1000)):
        assert_array_equal(model.run(integers(rows, 24))["y"], meaning(integers(rows, 24)))
    assert cache.usage() == stored


def test_limits_hold_for_each_size_that_a_general_plan_is_given():
    net = armlet.Network()
    x = net.input("x", (None, 4))
    net.output("y", net.matmul(x, net.transpose(x, (1, 0))))
    model = armlet.load(net, limits=armlet.Limits(tensor_bytes=1 << 16))
    for rows in (5, 6, 128):
        model.run(integers(rows, 4))
    with pytest.raises(armlet.LimitError, match="tensor_bytes"):
        model.run(integers(129, 4))


def test_a_large_outputs_memory_serves_again_only_when_nothing_refers_to_it():
    net, meaning = dense(rows=1 << 17)
    model, feeds = armlet.load(net), [integers(1 << 17, 8, seed=seed) for seed in range(4)]
    kept = [model.run(x)["y"][5:].T for x in feeds]
    for x, y in zip(feeds, kept, strict=True):
        assert_array_equal(y, meaning(x)[5:].T)
    del kept, y
    assert len({model.run(x)["y"].ctypes.data for x in feeds}) == 1
