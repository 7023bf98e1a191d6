"""Programs whose sizes change at every call. Each yields (whether to time it, a feed), and is sent the outputs."""

from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator as Random

from armlet.tools.peers import Arrays

Calls = Generator[tuple[bool, Arrays], Arrays, None]


def _noise(rng: Random, *shape: int) -> np.ndarray:
    return rng.uniform(-1, 1, shape).astype(np.float32)


def sentences(rng: Random, turn: int) -> Calls:
    for call in range(43):
        ones = np.ones((rng.integers(1, 5), rng.integers(6, 100)), np.int64)
        words = rng.integers(1000, 20000, ones.shape)
        yield call > 2, {"input_ids": words, "attention_mask": ones, "token_type_ids": 0 * ones}


def text_lines(rng: Random, turn: int) -> Calls:
    for call in range(33):
        yield call > 2, {"x": _noise(rng, 1, 3, 48, int(rng.integers(64, 800)))}


def phonemes(rng: Random, turn: int) -> Calls:
    for call in range(9):
        length, without_noise = rng.integers(20, 120, 1), np.array([0, 1, 0], np.float32)
        yield call > 2, {"input": rng.integers(14, 60, (1, *length)), "input_lengths": length, "scales": without_noise}


def frames(rng: Random, turn: int) -> Calls:
    for call in range(43):
        yield call > 2, {"x": _noise(rng, int(rng.integers(50, 1000)), 1, 64)}


def clips(rng: Random, turn: int) -> Calls:
    for call in range(3):
        yield call > 0, {"input_features": _noise(rng, 1, 80, 3000)}


def transcript(rng: Random, turn: int) -> Calls:
    parts = [f"{n}.{side}.{part}" for n in range(4) for side in ("decoder", "encoder") for part in ("key", "value")]
    feed = {f"past_key_values.{part}": _noise(rng, 1, 6, 0, 64) for part in parts}
    feed["encoder_hidden_states"] = rng.normal(0, 1, (1, 1500, 384)).astype(np.float32)
    for call in range(44):
        tokens = rng.integers(0, 50000, (1, 1 if call else 4 + 44 * turn % 400))
        outputs = yield call > 3, feed | {"input_ids": tokens, "use_cache_branch": np.array([call > 0])}
        feed |= {f"past_key_values.{x}": outputs[f"present.{x}"] for x in parts if "decoder" in x or not call}


def _chat(rng: Random, tokens: int, outputs: Arrays | None = None) -> Arrays:
    parts = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    past = {f"past_key_values.{x}": outputs[f"present.{x}"] if outputs else _noise(rng, 1, 3, 0, 64) for x in parts}
    mask = np.ones((1, past["past_key_values.0.key"].shape[2] + tokens), np.int64)
    return past | {"input_ids": rng.integers(300, 5000, (1, tokens)), "attention_mask": mask}


def prompts(rng: Random, turn: int) -> Calls:
    for call in range(6):
        yield call > 1, _chat(rng, int(rng.integers(64, 192)))


def reply(context: int, rng: Random, turn: int) -> Calls:
    outputs = None
    for call in range(44):
        outputs = yield call > 3, _chat(rng, 1 if call else context + 44 * turn, outputs)


_GENERATED: dict[str, tuple[str, dict[str, tuple[int, ...]]]] = {
    "lstm.onnx": (
        """(float[?, 2, 1, 96] y) { y = LSTM <hidden_size = 96, direction = "bidirectional"> (x, w, r) }""",
        {"w": (2, 384, 64), "r": (2, 384, 96)},
    ),
    "loop.onnx": (
        """(float[?, 64] y) <int64 zero = {0}, bool go = {1}> {
            shape = Shape (x)
            trips = Gather (shape, zero)
            last, y = Loop (trips, go, h0, h0) <body = trip (int64 i, bool c, float[1, 64] h, float[?, 64] all) =>
                (bool d, float[1, 64] next, float[?, 64] more) {
                frame = Gather (x, i)
                mixed = MatMul (h, w)
                sum = Add (frame, mixed)
                next = Tanh (sum)
                more = Concat <axis = 0> (all, next)
                d = Identity (c)
            }>
        }""",
        {"w": (64, 64), "h0": (1, 64)},
    ),
}


def write_generated(folder: Path) -> None:
    """A two-way LSTM, and a loop that reads one frame a trip and appends to what it carries."""
    import onnx

    rng = np.random.default_rng(0)
    for name, (text, weights) in _GENERATED.items():
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g (float[T, 1, 64] x) => {text}')
        arrays = {key: rng.normal(0, 0.08, shape).astype(np.float32) for key, shape in weights.items()}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, key) for key, x in arrays.items())
        onnx.save(model, folder / name)


class Job(NamedTuple):
    file: str
    calls: Callable[[Random, int], Calls]
    tolerance: float = 1e-3
    """Those of quantised jobs are wide, because each rounding of an activation can fall either way."""


JOBS = {
    "embed_f32": Job("minilm_f32.onnx", sentences),
    "embed_int8": Job("minilm_dynint8.onnx", sentences, 0.2),
    "read": Job("ppocr_rec_f32.onnx", text_lines),
    "speak": Job("piper.onnx", phonemes, 1e-2),
    "lstm": Job("lstm.onnx", frames),
    "loop": Job("loop.onnx", frames),
    "listen_f32": Job("whisper_encoder_f32.onnx", clips, 1e-2),
    "listen_int8": Job("whisper_encoder_int8.onnx", clips, 0.4),
    "transcribe_f32": Job("whisper_decoder_f32.onnx", transcript),
    "transcribe_int8": Job("whisper_decoder_int8.onnx", transcript, 0.4),
    "prompt_f32": Job("smollm2_f32/model.onnx", prompts),
    "prompt_int4": Job("smollm2_int4/model.onnx", prompts, 0.2),
    "reply_f32": Job("smollm2_f32/model.onnx", partial(reply, 32)),
    "reply_int4": Job("smollm2_int4/model.onnx", partial(reply, 32), 0.2),
    "long_reply_int4": Job("smollm2_int4/model.onnx", partial(reply, 1000), 0.2),
}
