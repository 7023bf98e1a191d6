"""Telling the formats of model files apart, and saying what a file is when it is not a model."""

import itertools
import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from armlet.errors import ModelError, expect
from armlet.host import cache
from armlet.host.files import pieces
from armlet.host.memory import aligned, allocate
from armlet.storage.container import HEADER, MAGIC, Container, read_header, read_index

COMPILED_SUFFIX = ".armlet"
HEAD_BYTES = 512
_PIECE_BYTES = 1 << 16

_IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the model: run `git lfs pull`",
    (b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--"): (
        "an HTML or XML page, not the model: download the raw file, not the page that shows it"
    ),
    (b"pk\x03\x04",): "a zip archive, such as a PyTorch or Keras checkpoint: unpack it, or export to ONNX or TFLite",
    (b"\x1f\x8b\x08",): "a gzip archive: unpack it first",
    (b"\x89hdf",): "an HDF5 file, such as a Keras checkpoint: export it to TFLite or ONNX",
    (b"gguf",): "a GGUF file: armlet reads .tflite, .onnx and .armlet",
    (b"\x89png", b"\xff\xd8\xff"): "an image, not a model",
    (b'{"',): "JSON text, not a model: the download may have failed",
}


def identify(head: bytes, name: str) -> str:
    """The format that a model's first bytes show: "tflite", "onnx" or "armlet". `name` is empty for bytes."""
    what = repr(name) if name else "the data"
    if not head:
        raise ModelError(f"{what} is empty: the download may have failed")
    if head[4:8] == b"TFL3":
        return "tflite"
    if head[4:8] == b"ORTM":
        raise ModelError(f"{what} is in ONNX Runtime's own .ort format: load the .onnx file that it was converted from")
    if head[: len(MAGIC)] == MAGIC[: len(head)]:
        if name.endswith(COMPILED_SUFFIX):
            return "armlet"
        raise ModelError(
            f"{what} is a compiled armlet model, which holds native code. It is only loaded from a file whose name"
            f" ends in {COMPILED_SUFFIX}, so rename it"
        )
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for starts, description in _IMPOSTORS.items():
        if text.startswith(starts):
            raise ModelError(f"{what} is {description}")
    if name.endswith((".tflite", COMPILED_SUFFIX)) and head[0] != 0x08:  # an ONNX file starts with its IR version
        cause = "it is truncated" if len(head) < 8 else f"it starts with {head[:8]!r}"
        raise ModelError(f"{what} is not a {os.path.splitext(name)[1]} model: {cause}")
    return "onnx"


def open_compiled(file: BinaryIO, use_cache: bool, public: bool = False) -> Container:
    """A checked copy of a .armlet file: mapped from the cache, or else in memory.

    The file itself is never mapped. Whatever its permissions or its mount say, someone can write over it.
    """
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    header = file.read(HEADER.size)
    expected, index_size = read_header(header, size)
    index = file.read(index_size)
    checksum = zlib.crc32(index)
    for piece in pieces(file, HEADER.size + index_size):
        checksum = zlib.crc32(piece, checksum)
    expect(checksum == expected, f"the checksum {expected:08x}", f"{checksum:08x}: the file is damaged")

    def content() -> Iterator[bytes]:
        return itertools.chain([header, index], _verified_body(file, index, size))

    if use_cache and (copy := Container.mirrored(cache.digest(header, index).hex(), content(), public)):
        return copy
    data, position = allocate(size).data, 0
    for piece in content():
        data[position : position + len(piece)] = piece
        position += len(piece)
    return Container(data)


def _verified_body(file: BinaryIO, index: bytes, size: int) -> Iterator[bytes]:
    """All that follows the index, provided that each blob has the digest that names it.

    The cache and new plans take a blob's name for its content. Under a false one, a file could pass its own bytes off
    as another file's weights, or as code that was compiled here.
    """

    def up_to(end: int) -> Iterator[bytes]:
        expect(file.tell() <= end <= size, "blobs that lie apart and within the file", f"a boundary at {end:,}")
        while left := end - file.tell():
            piece = file.read(min(left, _PIECE_BYTES))
            expect(piece, f"{size:,} bytes", "fewer: the file changed while it was being read")
            yield piece

    file.seek(HEADER.size + len(index))
    first = HEADER.size + aligned(len(index))
    for name, (start, length) in sorted(read_index(index)[1].items(), key=lambda item: item[1]):
        yield from up_to(first + start)
        hasher = cache.new_hasher()
        for piece in up_to(first + start + length):
            hasher.update(piece)
            yield piece
        expect(hasher.hexdigest() == name, f"a blob with the digest {name[:40]!r}", "another: the file was altered")
    yield from up_to(size)
