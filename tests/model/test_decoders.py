"""Decoders as exporters write them, with their caches carried."""

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from numpy.testing import assert_allclose

import armlet
from armlet.backends.neon.workloads import NeonWorkloadFactory
from armlet.host import cache
from armlet.tools import peers
from tests.importers.tflite.writer import Constant, Input, Output, Writer

WIDTH, LENGTH, PROMPT = 512, 48, 24

CONCATENATING = """<ir_version: 9, opset_import: ["": 17]>
    decode (float[b, n, 32] x, float[b, 2, t, 16] past_key, float[b, 2, t, 16] past_value, float[b, 1, n, m] mask)
        => (float[b, 2, n, 16] y, float[b, 2, m, 16] key, float[b, 2, m, 16] value)
        <int64[4] heads = {0, 0, 2, 16}, float scale = {0.25}> {
        split = Reshape (x, heads)
        query = Transpose <perm = [0, 2, 1, 3]> (split)
        new_key = Sin (query)
        new_value = Cos (query)
        key = Concat <axis = -2> (past_key, new_key)
        value = Concat <axis = -2> (past_value, new_value)
        turned = Transpose <perm = [0, 1, 3, 2]> (key)
        scores = MatMul (query, turned)
        scaled = Mul (scores, scale)
        masked = Add (scaled, mask)
        weights = Softmax <axis = -1> (masked)
        y = MatMul (weights, value)
    }"""


def kinds(model):
    return [layer.op.kind for layer in model.optimized_graphs()[0].layers]


def test_plain_concatenations_get_the_fused_attention_and_an_in_place_cache(backends):
    data, rng = onnx.parser.parse_model(CONCATENATING).SerializeToString(), np.random.default_rng(0)
    peer = peers.onnxruntime(data, 1)
    model = armlet.load(data, backends, carry={"key": "past_key", "value": "past_value"})
    past = dict.fromkeys(("past_key", "past_value"), np.zeros((1, 2, 0, 16), np.float32))
    for rows in (5, 1, 1, 3, 1):
        before = past["past_key"].shape[2]
        mask = np.triu(np.full((1, 1, rows, before + rows), -1e9, np.float32), before + 1)
        feed = {"x": rng.standard_normal((1, rows, 32), np.float32), "mask": mask}
        want = peer(feed | past)
        assert_allclose(model.run(feed if before else feed | past)["y"], want["y"], atol=1e-5)
        past = {"past_key": want["key"], "past_value": want["value"]}
    assert [kinds(model).count(kind) for kind in ("Append", "Attention", "Concat", "Softmax")] == [2, 1, 0, 0]


def prefill_and_decode(dtype):
    """Both signatures project their rows, write them to the cache at `start`, and multiply them by all of it."""
    model, rng = Writer(), np.random.default_rng(0)
    values = rng.integers(-127, 128, (WIDTH, WIDTH))
    weights = Constant(values.astype(dtype), (1e-3, 0)) if dtype == np.int8 else Constant((values / 1e3).astype(dtype))
    for key, rows, graph in (("prefill", PROMPT, model.main), ("decode", 1, model.subgraph())):
        x, old = (Input(np.zeros((1, n, WIDTH), np.float32)) for n in (rows, LENGTH))
        start = Input(np.zeros(3, np.int32))
        (keys,) = graph.operator("FULLY_CONNECTED", [x, weights, None], [Output(shape=x.shape)], keep_num_dims=True)
        (new,) = graph.operator("DYNAMIC_UPDATE_SLICE", [old, keys, start], [Output(shape=old.shape)])
        (y,) = graph.operator("BATCH_MATMUL", [x, new], [Output(shape=(1, rows, LENGTH))], adj_y=True)
        graph.outputs = [y, new]
        model.signature(key, graph, {"x": x, "start": start, "kv": old}, {"y": y, "kv": new})
    return model.to_bytes()


@pytest.mark.parametrize(("dtype", "as_bytes"), [(np.float32, False), (np.int8, True)])
def test_prefill_and_decode_update_one_cache_in_place_and_share_weights(tmp_path, monkeypatch, dtype, as_bytes):
    monkeypatch.setenv("ARMLET_CACHE_DIR", str(tmp_path / "cache"))
    programs, build = [], NeonWorkloadFactory.build
    monkeypatch.setattr(NeonWorkloadFactory, "build", lambda self, x: programs.append(x.op) or build(self, x))
    path, rng = tmp_path / "decoder.tflite", np.random.default_rng(1)
    path.write_bytes(prefill_and_decode(dtype))
    source, peer = path.read_bytes() if as_bytes else path, Interpreter(str(path))
    models = {key: armlet.load(source, signature=key, carry={"kv": "kv"}, cache=True) for key in ("prefill", "decode")}
    kv = np.zeros((1, LENGTH, WIDTH), np.float32)
    for key, rows, position in [("prefill", PROMPT, 0), *(("decode", 1, PROMPT + i) for i in range(4))]:
        if position == PROMPT:
            models["decode"].set_state(models["prefill"].get_state())
        # Quantising these rows to int8 loses nothing, however it is done.
        x = rng.choice(np.float32([-1, 1]), (1, rows, WIDTH))
        feed = {"x": x, "start": np.int32([0, position, 0])}
        want = peer.get_signature_runner(key)(**feed, kv=kv)
        assert_allclose(models[key].run(feed)["y"], want["y"], atol=0.01 * np.abs(want["y"]).max())
        kv = want["kv"]

    weight_bytes = WIDTH * WIDTH * np.dtype(dtype).itemsize
    first, second = (x for program in programs for x in program.constants if x.nbytes >= weight_bytes)
    assert np.shares_memory(first, second)
    if not as_bytes:  # of which the cache keeps the networks too
        assert cache.usage().nbytes < 1.5 * weight_bytes
    assert all("Overwrite" in kinds(model) for model in models.values())
