"""`armlet run`."""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from armlet.errors import InputError
from armlet.tools.cli.options import EXISTING_FILE, NEW_FILE, Request, json_option, takes_request
from armlet.tools.cli.output import duration, print_json, print_line, print_table
from armlet.tools.text import read_labels, shortened

if TYPE_CHECKING:
    import numpy as np

_SHOWN_VALUES = 6


@click.command(short_help="Run a model on files or on random data.")
@takes_request
@click.option("--labels", type=EXISTING_FILE, help="Print the top classes, from a file with a name on each line.")
@click.option("--top", type=click.IntRange(min=1), metavar="N", default=5, help="How many classes.  [default: 5]")
@click.option(
    "-o", "--output", "files", type=NEW_FILE, multiple=True, help="Save to one .npz, or to a .npy or text file each."
)
@click.option("-l", "--dequantize-output", is_flag=True, help="Print and save real values for quantised outputs.")
@click.option("-I", "--iterations", type=click.IntRange(min=1), metavar="N", default=1, help="Run this many times.")
@json_option
def run(
    request: Request,
    labels: Path | None,
    top: int,
    files: tuple[Path, ...],
    dequantize_output: bool,
    iterations: int,
    as_json: bool,
) -> None:
    """Run MODEL, on random data if there is no INPUT.

    An INPUT is a .npy, .npz, image, .wav or text file, a number to fill the tensor with, or the word "random". They
    go to the model's inputs in order, unless they are written NAME=INPUT.

    \b
        armlet run mobilenet.tflite cat.png --labels imagenet.txt
        armlet run vad.onnx speech.wav state=0 sr=16000 -s 1x576 -o result.npz
    """
    from armlet.graph.quantization import dequantize
    from armlet.tools.feeds import save_outputs

    readings = read_labels(labels) if labels else None
    model = request.load()
    feed = request.feed(model.inputs)
    times = []
    for _ in range(iterations):
        start = time.perf_counter()
        stored = model.run(feed.arrays)
        times.append(time.perf_counter() - start)
    real = stored | {x.name: dequantize(stored[x.name], x) for x in model.outputs if x.quantization}
    outputs = real if dequantize_output else stored
    classes = _top_classes(real, readings, top) if readings else []
    if files:
        save_outputs(outputs, files)
    seconds = sorted(times)[(iterations - 1) // 2]
    if as_json:
        inputs = {name: _described(x) | {"source": feed.notes[name]} for name, x in feed.arrays.items()}
        results = {name: _described(x) | {"values": x} for name, x in outputs.items()}
        print_json({"inputs": inputs, "outputs": results, "classes": classes, "seconds": seconds})
        return
    for entry in classes:
        print_line(f"{entry['score']:8.4g}  {entry['label']}")
    print_table(
        ["input", "type", "from"], [(shortened(name), _typed(x), feed.notes[name]) for name, x in feed.arrays.items()]
    )
    print_table(
        ["output", "type", "range", "values"],
        [(shortened(name), _typed(x), *_values(x)) for name, x in outputs.items()],
    )
    print_line()
    print_line(
        f"{duration(seconds)} "
        + (f"an inference, the median of {iterations}" if iterations > 1 else "for the first inference")
    )


def _top_classes(outputs: dict[str, np.ndarray], readings: list[dict[int, str]], top: int) -> list[dict[str, Any]]:
    """The best scores of the first output that has one for each label, in the first reading that fits any."""
    for labels in readings:
        # ImageNet lists often start with a background class that the model lacks.
        skips = (0, 1) if labels.get(0, "").lower().strip("_") in ("background", "dummy", "???") else (0,)
        for skipped, array in itertools.product(skips, outputs.values()):
            if array.size == max(labels) + 1 - skipped:
                scores = array.ravel().astype(float)
                best = (-scores).argsort(kind="stable")[:top].tolist()
                return [{"index": i, "label": labels.get(i + skipped, ""), "score": scores[i]} for i in best]
    sizes = ", ".join(map(_typed, outputs.values()))
    raise InputError(f"expected an output with one score for each of the {max(readings[0]) + 1} labels, got {sizes}")


def _described(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": array.shape}


def _typed(array: np.ndarray) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def _values(array: np.ndarray) -> tuple[str, str]:
    spell = "{:.4g}".format if array.dtype.kind in "fc" else str
    first = " ".join(map(spell, array.flat[:_SHOWN_VALUES])) + (" ..." if array.size > _SHOWN_VALUES else "")
    return f"{spell(array.min())} to {spell(array.max())}" if array.size else "", first
