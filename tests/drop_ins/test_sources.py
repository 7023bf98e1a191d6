"""What each way of loading does with its source: which weights reach the cache, and that the file may then go."""

import pickle

import numpy as np
import pytest
from onnx import helper

import armlet
from armlet.onnxruntime import InferenceSession
from armlet.tflite import Interpreter
from tests.importers.tflite.writer import Input, Output, Writer
from tests.support import onnx_model

SECRET = np.random.default_rng(0).normal(size=300_000).astype(np.float32)
ONES = np.ones_like(SECRET)


def network():
    net = armlet.Network()
    net.output("y", net.mul(net.input("x", SECRET.shape), SECRET))
    return net


def onnx_bytes():
    nodes = [helper.make_node("Mul", ["x", "w"], ["y"])]
    return onnx_model(nodes, {"x": SECRET.shape}, {"y": SECRET.shape}, {"w": SECRET}).SerializeToString()


def tflite_bytes():
    writer = Writer()
    for key, subgraph in (("ADD", writer.main), ("MUL", writer.subgraph())):
        x = Input(ONES)
        subgraph.outputs = subgraph.operator(key, [x, SECRET], [Output(shape=SECRET.shape)])
        writer.signature(key, subgraph, {"x": x}, {"y": subgraph.outputs[0]})
    return writer.to_bytes()


def second_signature(interpreter):
    return interpreter.get_signature_runner("MUL")(x=ONES)["y"]


def is_stored(folder):
    return any(SECRET[1000:1004].tobytes() in entry.read_bytes() for entry in folder.glob("*"))


IN_MEMORY = {
    "network": lambda **options: armlet.load(network(), **options).run(ONES)["y"],
    "bytes": lambda **options: armlet.load(onnx_bytes(), **options).with_shapes({"x": [None]}).run(ONES)["y"],
    "pickled": lambda **options: pickle.loads(pickle.dumps(armlet.load(onnx_bytes(), **options))).run(ONES)["y"],
    "session": lambda **options: InferenceSession(onnx_bytes(), **options).run(None, {"x": ONES})[0],
    "interpreter": lambda **options: second_signature(Interpreter(model_content=tflite_bytes(), **options)),
}


@pytest.mark.parametrize("way", IN_MEMORY)
def test_weights_from_memory_reach_the_cache_only_on_request(way, tmp_path_factory, monkeypatch):
    # One cache for every way, so that the kernels are compiled once.
    folder = tmp_path_factory.getbasetemp() / "sources"
    monkeypatch.setenv("ARMLET_CACHE_DIR", str(folder))
    for entry in folder.glob("*"):
        if entry.stat().st_size > SECRET.nbytes:
            entry.unlink()
    for options in ({}, {"cache": True}):
        np.testing.assert_array_equal(IN_MEMORY[way](**options), SECRET)
        assert is_stored(folder) == bool(options)


@pytest.mark.parametrize("use_cache", [None, False])
def test_a_signature_loads_after_its_file_has_gone(tmp_path, cache_folder, use_cache):
    path = tmp_path / "model.tflite"
    path.write_bytes(tflite_bytes())
    plain = armlet.tflite.OpResolverType.BUILTIN_REF
    interpreter = Interpreter(path, experimental_op_resolver_type=plain, cache=use_cache)
    path.write_bytes(b"")
    path.unlink()
    np.testing.assert_array_equal(second_signature(interpreter), SECRET)
    assert is_stored(cache_folder) == (use_cache is None)
