"""From a path, bytes or a `Network` to a `Model`."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from armlet.graph import Graph
from armlet.model import Model
from armlet.options import Limits, Options
from armlet.registry import canonical_name


def load(
    source: str | os.PathLike[str] | bytes | Graph,
    backends: Sequence[str] = ("neon", "ref"),
    threads: int | None = None,
    *,
    target: str | None = None,
    optimize: bool = True,
    limits: Limits | None = None,
    signature: str | None = None,
) -> Model:
    """Load a model. `backends` is an order of preference, and no other backend is used."""
    names = tuple(map(canonical_name, [backends] if isinstance(backends, str) else backends))
    options = Options(names, threads, target, optimize, limits=limits or Limits())
    if isinstance(source, Graph):
        return Model(source, options)
    data, folder = (source, None) if isinstance(source, bytes) else (Path(source).read_bytes(), Path(source).parent)
    reader = import_module(f"armlet.importers.{'tflite' if data[4:8] == b'TFL3' else 'onnx'}.reader")
    return Model(reader.read(data, folder, options.limits, signature), options)
