"""Seeded inputs for whole programs. Their sizes vary, as real ones do."""

import io
import json
from typing import Any

import numpy as np
from numpy.random import Generator

RATE = 16_000

_WORDS = """the quick brown fox jumps over a lazy dog while seven small boards listen to rain and count every bird that
sings near our old garden window before light returns with warm bread fresh coffee good news from friends"""


def _words(rng: Generator, least: int, most: int) -> str:
    return " ".join(rng.choice(_WORDS.split(), rng.integers(least, most + 1)))


def sentence(rng: Generator) -> str:
    return _words(rng, 4, 16).capitalize() + "."


def sentences(rng: Generator) -> list[str]:
    return [_words(rng, 3, 40) for _ in range(rng.integers(1, 5))]


def file_content(rng: Generator) -> bytes:
    lines = [sentence(rng) for _ in range(rng.integers(5, 60))]
    forms = [
        "\n".join(lines),
        json.dumps(dict(enumerate(lines)), indent=2),
        "<html><body>\n" + "".join(f"<p>{line}</p>\n" for line in lines) + "</body></html>",
        "".join(f"def step_{i}(x):\n    return x + {line!r}\n\n" for i, line in enumerate(lines)),
    ]
    return forms[rng.integers(len(forms))].encode()


def _printed(lines: list[str], size: tuple[int, int], height: int) -> Any:
    from PIL import Image, ImageDraw

    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((height // 3, height // 4), "\n".join(lines), "black", spacing=height, font_size=height)
    return image


def printed_word(rng: Generator) -> bytes:
    word, file = _words(rng, 1, 1) + str(rng.integers(100)), io.BytesIO()
    _printed([word], (18 * len(word) + int(rng.integers(20, 40)), 48), 30).save(file, "png")
    return file.getvalue()


def page(rng: Generator) -> np.ndarray:
    width, height = rng.integers(500, 900, 2).tolist()
    return np.array(_printed([_words(rng, 2, width // 90) for _ in range(height // 48)], (width, height), 22))


def turned_page(rng: Generator) -> np.ndarray:
    return np.rot90(page(rng)[:400, :400], int(rng.integers(4))).copy()


def portrait(rng: Generator) -> np.ndarray:
    """A crop of the photo that comes with Matplotlib, with blue first."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    top, left, bottom, right = rng.integers(1, 80, 4)
    with Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False))) as photo:
        return np.array(photo)[top:-bottom, left:-right, ::-1].copy()


def sound(rng: Generator, seconds: float = 4.0) -> np.ndarray:
    """Bursts of a gliding tone with overtones, over faint noise."""
    time = np.arange(int(RATE * seconds * rng.uniform(0.5, 1.5))) / RATE
    phase = 2 * np.pi * np.cumsum(rng.uniform(100, 250) * (1 + 0.2 * np.sin(rng.uniform(2, 9) * time))) / RATE
    voice = sum(np.sin(k * phase) * rng.random() / k for k in range(1, 16))
    bursts = np.maximum(np.sin(rng.uniform(4, 14) * time), 0)
    return (0.2 * voice * bursts + 0.003 * rng.standard_normal(len(time))).astype(np.float32)


def long_sound(rng: Generator) -> np.ndarray:
    return sound(rng, 30.0)


def as_pcm(samples: np.ndarray) -> np.ndarray:
    return (samples * 32767).astype(np.int16)
