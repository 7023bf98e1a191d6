import hashlib

import numpy as np
import pytest

import armlet
from armlet.tools import peers
from tests.backends.parity import assert_same
from tests.shared import shared_file

# Of ref's outputs on x86. Every backend, core and thread count must give these bytes.
DIGESTS = {
    "kws_dscnn_int8.tflite": "5d29d92836f1d28c",
    "resnet8_int8.tflite": "1d187cdcac51771e",
    "vww_int8.tflite": "59529ba6f5785352",
}


def digest(path, **options):
    model, rng, hasher = armlet.load(path, **options), np.random.default_rng(0), hashlib.sha256()
    (info,) = model.inputs
    for spread in (128, 64, 32, 16, 8, 4):
        x = rng.integers(-spread, spread, info.shape) + (info.zero_point if spread < 32 else 0)
        hasher.update(next(iter(model.run(x.clip(-128, 127).astype(np.int8)).values())).tobytes())
    return hasher.hexdigest()[:16]


@pytest.mark.aarch64
@pytest.mark.parametrize("name", DIGESTS)
def test_integer_models_give_the_same_bytes_everywhere(name):
    assert digest(shared_file(name), backends=["ref"]) == DIGESTS[name]
    for threads in (1, 2):
        assert digest(shared_file(name), backends=["neon"], threads=threads) == DIGESTS[name]


@pytest.mark.parametrize("name", ["resnet8_int8.tflite", "resnet8_f32.tflite"])
def test_other_batches_share_their_kernels_and_give_each_item_its_own_answer(name):
    model, rng = armlet.load(shared_file(name), backends=["neon"], cache=False), np.random.default_rng(0)
    (info,) = model.inputs
    x = rng.integers(-128, 128, (7, *info.shape[1:])).astype(info.dtype)
    (alone,) = np.concatenate([list(model.run(item[None]).values()) for item in x], axis=1)
    kernels = []
    for batch in (2, 3, 7):
        (together,) = model.run(x[:batch]).values()
        assert_same(together, alone[:batch], scale=10)
        kernels.append(kernels_in_use(model))
    assert kernels[0] == kernels[1] == kernels[2]


def test_new_widths_compile_nothing_and_agree_with_onnx_runtime():
    path, rng = shared_file("ppocr_rec_f32.onnx"), np.random.default_rng(0)
    pytest.importorskip("onnxruntime")
    model, peer = armlet.load(path, backends=["neon"]), peers.onnxruntime(str(path), 1, oracle=True)
    kernels = []
    for width in (64, 200, 33, 97, 320):
        feed = {"x": rng.uniform(-1, 1, (1, 3, 48, width)).astype(np.float32)}
        np.testing.assert_allclose(*model.run(feed).values(), *peer(feed).values(), atol=1e-4)
        kernels.append(kernels_in_use(model))
    assert all(later <= kernels[1] for later in kernels[2:])


def kernels_in_use(model):
    return {code.symbol for plan in model.plans for layer in plan.planned.graph.layers for code in layer.op.code}
