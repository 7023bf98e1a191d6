"""`RunOptions.terminate` in the ONNX Runtime drop-in."""

import numpy as np
import onnx
import pytest

import armlet.onnxruntime as ort
from armlet import StoppedError
from armlet.backends.neon.launch import job
from armlet.host.stopping import check_stop

HEADER = '<ir_version: 9, opset_import: ["": 17]>'
COUNTING = """g (int64 n, float x) => (float y) {
    y = Loop (n, "", x) <body = trip (int64 i, bool go, float a) => (bool on, float b) {
        on = Identity (go)
        b = Neg (a)
    }>
}"""


def session(text):
    return ort.InferenceSession(onnx.parser.parse_model(HEADER + text).SerializeToString())


def test_a_call_is_refused_until_the_flag_is_cleared():
    negating, options, feed = session("g (float x) => (float y) { y = Neg (x) }"), ort.RunOptions(), {"x": 2.0}
    assert (options.terminate, negating.run(None, feed, options)) == (False, [-2])
    options.terminate = True
    with pytest.raises(StoppedError, match="terminate"):
        negating.run(None, feed, options)
    assert negating.run(None, feed) == [-2]
    options.terminate = False
    assert negating.run(None, feed, options) == [-2]


def test_a_native_loop_stops_between_its_trips(monkeypatch):
    looping, options, pauses = session(COUNTING), ort.RunOptions(), []

    def counted():
        pauses.append(None)
        options.terminate = len(pauses) >= 10
        check_stop()

    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(job, "CYCLES_BETWEEN_PAUSES", 1000)
        patch.setattr(job, "check_stop", counted)
        looping.run(None, {"n": np.array(100_000), "x": 1.0}, options)
    assert len(pauses) == 10
    assert looping.run(None, {"n": np.array(3), "x": 1.0}) == [-1]
