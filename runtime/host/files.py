"""Reading a model's files."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from armlet.errors import ModelError, expect
from armlet.host import cache


@contextmanager
def open_model(path: str) -> Iterator[BinaryIO]:
    """A regular file, with any failure to read it as a `ModelError`."""
    try:
        mode = os.stat(path).st_mode
        kind = "a folder" if stat.S_ISDIR(mode) else "a device or pipe"
        expect(stat.S_ISREG(mode), "a model file", f"{kind}, {path!r}")
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path!r}: {getattr(error, 'strerror', error)}") from error
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise ModelError(f"cannot read {path!r}: {error.strerror}") from error


def pieces(file: BinaryIO, start: int = 0) -> Iterator[bytes]:
    """The file's content, without ever holding much of it."""
    file.seek(start)
    while piece := file.read(1 << 16):
        yield piece


def external_path(model: str, name: str) -> str | None:
    """The real path of a file that a model names, if it lies within the model's folder once links are followed.

    A model that is itself a link has the folder of its target too: Hugging Face's cache links both into one folder.
    """
    folders = os.path.realpath(os.path.dirname(model)), os.path.dirname(os.path.realpath(model))
    path = os.path.realpath(os.path.join(folders[0], name))
    inside = path.startswith(tuple(os.path.join(folder, "") for folder in folders))
    return path if inside and not os.path.isabs(name) else None


def external_digest(model: str, name: str) -> bytes | None:
    """The digest of a file that a model names, if it is there and may be read."""
    path = external_path(model, name)
    if path is None or not os.path.isfile(path):
        return None
    with open_model(path) as file:
        return cache.stream_digest(pieces(file))
