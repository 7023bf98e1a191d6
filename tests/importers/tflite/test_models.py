"""Published models whose formats or operators are out of the ordinary."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import armlet
from tests.importers.tflite.oracle import assert_matches_litert
from tests.shared import shared_file


def noise(model, seed):
    random = np.random.default_rng(seed)
    return {
        x.name: (random.uniform(-1, 1, x.shape) * (1 if x.dtype.kind == "f" else 127)).astype(x.dtype)
        for x in model.inputs
    }


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("mnist_lstm_f32", {"tolerance": 1e-4}),
        ("mnist_lstm_int8", {"steps": 4}),
        ("dtln_dynrange", {"tolerance": 1e-3, "kernels": OpResolverType.AUTO}),
        ("face_detect_sparse_f16", {"tolerance": 1e-3}),
        ("selfie_seg_f16", {"tolerance": 1e-3, "kernels": OpResolverType.AUTO}),
    ],
)
def test_agrees_with_litert_from_call_to_call(name, keywords):
    data = shared_file(f"{name}.tflite").read_bytes()
    model = armlet.load(data, backends=["ref"])
    assert_matches_litert(data, [noise(model, seed) for seed in range(2)], **keywords)


def test_a_model_with_a_bias_quantised_on_an_axis_it_lacks_runs():
    model = armlet.load(shared_file("person_detect_int8.tflite"), backends=["ref"])
    (scores,), info = model.run(noise(model, 0)).values(), model.outputs[0]
    assert ((scores.astype(int) - info.zero_point) * info.scale).sum() == pytest.approx(1, abs=0.01)


def test_a_spectrogram_has_no_complex_tensor():
    model, types = armlet.load(shared_file("yamnet_mixed.tflite"), backends=["ref"]), set()
    model.debug(noise(model, 0), lambda layer, outputs: types.update(x.dtype.name for x in outputs))
    assert types == {"float32", "int8"}
