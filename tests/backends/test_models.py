import hashlib

import numpy as np
import pytest

import armlet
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
