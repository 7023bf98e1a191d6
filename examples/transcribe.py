"""Turn speech in a sound file into text, with Whisper.

python examples/transcribe.py [--model HUB_NAME_OR_FOLDER] [--language CODE] SOUND.wav

Needs `pip install armlet[decoders]`. The model is an ONNX export by Optimum, with a merged decoder.
"""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path

import kaldi_native_fbank as fbank
import numpy as np
import soundfile
import soxr
from tokenizers import Tokenizer

import armlet

RATE = 16000
WINDOW = 30 * RATE  # Whisper hears this much at a time
FRAME = RATE // 100


def read_sound(path: Path) -> np.ndarray:
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(axis=1), rate, RATE)


def windows(samples: np.ndarray) -> Iterator[np.ndarray]:
    """Pieces that Whisper can hear. Each ends at the quietest tenth of a second near its end, so between words."""
    while len(samples) > WINDOW:
        tenths = np.square(samples[WINDOW - 5 * RATE : WINDOW]).reshape(50, -1).sum(axis=1)
        end = WINDOW - 5 * RATE + tenths.argmin() * (RATE // 10) + RATE // 20
        yield samples[:end]
        samples = samples[end:]
    if len(samples):
        yield samples


def log_mel(samples: np.ndarray, bins: int) -> np.ndarray:
    """[1, bins, frames], for a window that is filled up with silence."""
    options = fbank.WhisperFeatureOptions()
    options.dim = bins
    bank = fbank.OnlineWhisperFbank(options)
    # Kaldi centres a frame half a step later than Whisper does.
    bank.accept_waveform(RATE, np.pad(samples, (FRAME // 2, WINDOW - len(samples))))
    bank.input_finished()
    logs = np.log10(np.maximum([bank.get_frame(i) for i in range(WINDOW // FRAME)], 1e-10))
    return np.float32((np.maximum(logs, logs.max() - 8) + 4).T[None] / 4)


class Whisper:
    def __init__(self, folder: Path, variant: str = "", threads: int | None = None) -> None:
        self.config = json.loads((folder / "config.json").read_bytes())
        self.generation = json.loads((folder / "generation_config.json").read_bytes())
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        layers, heads = range(self.config["decoder_layers"]), self.config["decoder_attention_heads"]
        own, self.heard = (
            {
                f"present.{n}.{side}.{part}": f"past_key_values.{n}.{side}.{part}"
                for n in layers
                for part in ("key", "value")
            }
            for side in ("decoder", "encoder")
        )
        nothing = np.zeros((1, heads, 0, self.config["d_model"] // heads), np.float32)
        self.empty_cache = dict.fromkeys([*own.values(), *self.heard.values()], nothing)
        # The files also give every layer's attention scores, which would take more time and memory than the rest.
        encoder, decoder = (folder / f"onnx/{name}{variant}.onnx" for name in ("encoder_model", "decoder_model_merged"))
        self.encoder = armlet.load(encoder, threads=threads, outputs=["last_hidden_state"])
        self.decoder = armlet.load(decoder, threads=threads, outputs=["logits", *self.heard], carry=own)

    def transcribe(self, samples: np.ndarray, language: str | None = None) -> str:
        """Up to 30 seconds at 16 kHz. Without a language, the model says which it hears."""
        generation = self.generation
        features = {"input_features": log_mel(samples, self.config["num_mel_bins"])}
        feed = {"encoder_hidden_states": self.encoder.run(features)["last_hidden_state"]}

        def step(tokens: list[int], past: dict[str, np.ndarray], cached: bool = True) -> dict[str, np.ndarray]:
            return self.decoder.run(
                feed | past | {"input_ids": np.int64([tokens]), "use_cache_branch": np.array([cached])}
            )

        # The first call makes keys and values from the sound, which all later ones read.
        first = step([generation["decoder_start_token_id"]], self.empty_cache, cached=False)
        heard = {past: first[present] for present, past in self.heard.items()}
        prompt = [generation["no_timestamps_token_id"]]
        if languages := generation.get("lang_to_id"):
            if language and f"<|{language}|>" not in languages:
                raise ValueError(
                    f"expected a language among {' '.join(x.strip('<|>') for x in languages)}, got {language!r}"
                )
            likeliest = max(languages.values(), key=lambda token: first["logits"][0, -1, token])
            prompt[:0] = languages.get(f"<|{language}|>", likeliest), generation["task_to_id"]["transcribe"]
        for token in prompt[:-1]:  # some exports mask nothing once they have a cache, so they take one token a call
            step([token], heard)
        tokens, end = prompt[-1:], generation["eos_token_id"]
        while tokens[-1] != end and len(tokens) < self.config["max_target_positions"] // 2:
            logits = step(tokens[-1:], heard)["logits"][0, -1]
            logits[generation["suppress_tokens"] + generation["begin_suppress_tokens"] * (len(tokens) == 1)] = -np.inf
            tokens.append(int(logits[: end + 1].argmax()))  # timestamps and other special tokens come after the end
        return self.tokenizer.decode(tokens[1:]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sound", type=Path)
    parser.add_argument("--model", default="Xenova/whisper-tiny")
    parser.add_argument("--int8", action="store_true", help="use the quantised files, which are smaller and faster")
    parser.add_argument("--language", help="such as en or de")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    samples, folder, variant = read_sound(args.sound), Path(args.model), "_quantized" * args.int8
    if not folder.is_dir():
        from huggingface_hub import hf_hub_download

        for name in (
            f"onnx/encoder_model{variant}.onnx",
            f"onnx/decoder_model_merged{variant}.onnx",
            "tokenizer.json",
            "generation_config.json",
            "config.json",
        ):
            folder = Path(hf_hub_download(args.model, name)).parent
    whisper = Whisper(folder, variant, args.threads)
    for window in windows(samples):
        text = whisper.transcribe(window, args.language)
        print(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text), flush=True)  # no terminal commands


if __name__ == "__main__":
    main()
