"""Chat with a small language model, and stream its replies. Each line that you type is a turn.

python examples/chat.py [--model HUB_NAME_OR_FOLDER] [MESSAGE]

Needs `pip install armlet[decoders]`. The model is an ONNX export by Optimum or by ONNX Runtime's model builder.
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

import armlet

TOKENS_AT_ONCE = 256  # a model gives logits for every token of a call, which for a long prompt is a lot of memory


def read_json(path: Path) -> dict:
    return json.loads(path.read_bytes()) if path.exists() else {}


class Decoder:
    """A language model that keeps its cache, and so only reads the tokens that are new to it."""

    def __init__(self, path: Path, config: dict, threads: int | None = None) -> None:
        parts = [f"{layer}.{part}" for layer in range(config["num_hidden_layers"]) for part in ("key", "value")]
        carry = {f"present.{part}": f"past_key_values.{part}" for part in parts}
        self.model = armlet.load(path, threads=threads, carry=carry)
        self.inputs = {info.name: info for info in self.model.inputs}
        heads = config["num_attention_heads"]
        depth = config.get("head_size") or config.get("head_dim") or config["hidden_size"] // heads
        shape = 1, config.get("num_key_value_heads", heads), 0, depth
        self.empty_cache = {name: np.zeros(shape, self.inputs[name].dtype) for name in carry.values()}
        self.seen: list[int] = []

    def logits_after(self, tokens: list[int]) -> np.ndarray:
        if len(tokens) <= len(self.seen) or tokens[: len(self.seen)] != self.seen:
            self.seen = []
        for start in range(len(self.seen), len(tokens), TOKENS_AT_ONCE):
            new = tokens[start : start + TOKENS_AT_ONCE]
            feed = {"input_ids": np.int64([new]), "attention_mask": np.ones((1, start + len(new)), np.int64)}
            if "position_ids" in self.inputs:
                feed["position_ids"] = np.arange(start, start + len(new))[None]
            logits = self.model.run(feed if start else feed | self.empty_cache)["logits"]
            self.seen += new
        return logits[0, -1]


class Chat:
    def __init__(self, folder: Path, file: str, threads: int | None = None) -> None:
        built = read_json(folder / "genai_config.json").get("model")
        config = built | built["decoder"] if built else json.loads((folder / "config.json").read_bytes())
        self.decoder = Decoder(folder / config.get("filename", file), config, threads)
        self.context = config.get("context_length") or config["max_position_embeddings"]
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        settings, template = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
        source = template.read_text(encoding="utf-8-sig") if template.exists() else settings["chat_template"]
        special = {
            name: x["content"] if isinstance(x, dict) else x for name, x in settings.items() if name.endswith("_token")
        }
        self.template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source, special)
        self.stops = {*np.ravel(config["eos_token_id"]).tolist(), self.tokenizer.token_to_id(special["eos_token"])}
        self.messages: list[dict[str, str]] = []
        self.random = np.random.default_rng()

    def prompt(self, room: int) -> list[int]:
        """The conversation, without its oldest turns if there would be no room for a reply."""
        while True:
            text = self.template.render(messages=self.messages, add_generation_prompt=True)
            tokens = self.tokenizer.encode(text, add_special_tokens=False).ids
            if len(tokens) + room <= self.context:
                return tokens
            if len(self.messages) == 1:
                raise ValueError(f"expected at most {self.context - room} tokens in a message, got {len(tokens)}")
            del self.messages[:2]

    def choose(self, logits: np.ndarray, temperature: float) -> int:
        """The likeliest token, or a draw from the likeliest forty."""
        if not temperature:
            return int(logits.argmax())
        best = np.argsort(logits)[-40:]
        return int(best[(logits[best] / temperature + self.random.gumbel(size=len(best))).argmax()])

    def reply(self, message: str, temperature: float = 0.0, most_tokens: int = 256) -> Iterator[str]:
        """The text of each token, as it is made."""
        self.messages.append({"role": "user", "content": message})
        tokens, stream = self.prompt(most_tokens), self.tokenizer.decode_stream(skip_special_tokens=True)
        self.messages.append(answer := {"role": "assistant", "content": ""})
        for _ in range(most_tokens):
            tokens.append(self.choose(self.decoder.logits_after(tokens), temperature))
            if tokens[-1] in self.stops:
                return
            text = stream.step(tokens[-1]) or ""
            answer["content"] += text
            yield text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("message", nargs="?", help="reply to this alone")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--file", default="onnx/model_q4.onnx", help="unless genai_config.json names one")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 always takes the likeliest token")
    parser.add_argument("--tokens", type=int, default=256, help="the most in a reply")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    folder = Path(args.model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.jinja", "model.onnx*", f"{args.file}*"]
        folder = Path(snapshot_download(args.model, allow_patterns=wanted))
    chat = Chat(folder, args.file, args.threads)
    if not args.message:
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    for message in [args.message] if args.message else filter(None, map(str.strip, sys.stdin)):
        times = []
        for text in chat.reply(message, args.temperature, args.tokens):
            print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text), end="", flush=True)  # no terminal commands
            times.append(time.perf_counter())
        print(flush=True)
        if len(times) > 1:
            print(f"[{1 / np.median(np.diff(times)):.0f} tokens a second]", file=sys.stderr)


if __name__ == "__main__":
    main()
