"""The examples' own logic, which needs no download."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.importers.onnx.models import declare, i64, model, node, normal, run

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def example(name, *libraries):
    for library in libraries:
        pytest.importorskip(library)
    return runpy.run_path(str(EXAMPLES / name))


def test_long_sound_is_cut_in_its_silences_and_loses_nothing():
    transcribe = example("transcribe.py", "tokenizers", "kaldi_native_fbank", "soundfile", "soxr")
    samples = normal(70 * 16000)
    samples[27 * 16000 : 27 * 16000 + 1600] = 0
    pieces = list(transcribe["windows"](samples))
    assert len(pieces[0]) == 27 * 16000 + 800
    assert max(map(len, pieces)) <= 30 * 16000
    np.testing.assert_array_equal(np.concatenate(pieces), samples)
    assert transcribe["log_mel"](pieces[-1], 80).shape == (1, 80, 3000)


def test_the_chats_decoder_gives_the_same_logits_however_its_cache_was_filled(tmp_path):
    pasts = [f"past_key_values.0.{part}" for part in ("key", "value")]
    inputs = [declare(name, np.int64, (1, None)) for name in ("input_ids", "attention_mask")]
    inputs += [declare(name, shape=(1, 2, None, 4)) for name in pasts]
    nodes = [
        node("Gather", "table,input_ids", "x"),
        node(
            "Attention",
            f"x,x,x,,{','.join(pasts)}",
            "logits,present.0.key,present.0.value",
            q_num_heads=2,
            kv_num_heads=2,
            is_causal=1,
        ),
    ]
    proto = model(nodes, inputs, ["logits", "present.0.key", "present.0.value"], {"table": normal(50, 8)}, opset=23)
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    config = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
    decoder = example("chat.py", "tokenizers", "jinja2")["Decoder"](tmp_path / "model.onnx", config)
    story = np.random.default_rng(0).integers(0, 50, 310).tolist()
    for tokens in (story[:300], story[:301], story[:310], story[:310], story[5:20]):
        feed = {"input_ids": i64(tokens), "attention_mask": np.ones((1, len(tokens)), np.int64)}
        wanted, *_ = run(proto, feed | decoder.empty_cache)
        np.testing.assert_allclose(decoder.logits_after(tokens), wanted[0, -1], atol=1e-5)
