"""Telling the formats of model files apart, and saying what a file is when it is not a model."""

import mmap
import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from armlet.errors import ModelError, expect
from armlet.host import cache
from armlet.host.files import pieces
from armlet.storage.container import HEADER, MAGIC, Container, read_header

COMPILED_SUFFIX = ".armlet"
HEAD_BYTES = 512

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
    if head[: len(MAGIC)] == MAGIC[: len(head)]:
        if name.endswith(COMPILED_SUFFIX):
            return "armlet"
        raise ModelError(
            f"{what} is a compiled armlet model, which holds native code. It is only loaded from a file whose name"
            f" ends in {COMPILED_SUFFIX}, so rename it if you trust it"
        )
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for starts, description in _IMPOSTORS.items():
        if text.startswith(starts):
            raise ModelError(f"{what} is {description}")
    if name.endswith((".tflite", COMPILED_SUFFIX)) and head[0] != 0x08:  # an ONNX file starts with its IR version
        cause = "it is truncated" if len(head) < 8 else f"it starts with {head[:8]!r}"
        raise ModelError(f"{what} is not a {os.path.splitext(name)[1]} model: {cause}")
    return "onnx"


def open_compiled(file: BinaryIO, use_cache: bool) -> Container:
    """A checked .armlet file, memory-mapped.

    Writing over a mapped file would crash its readers. So a file that can be written is mapped through a private copy
    in the cache, or else read into memory.
    """
    status = os.fstat(file.fileno())
    file.seek(0)
    header = file.read(HEADER.size)
    expected, index_size = read_header(header, status.st_size)
    identity = cache.digest(header, file.read(index_size)).hex()

    def verified() -> Iterator[bytes]:
        checksum = 0
        yield header
        for piece in pieces(file, HEADER.size):
            checksum = zlib.crc32(piece, checksum)
            yield piece
        expect(checksum == expected, f"the checksum {expected:08x}", f"{checksum:08x}: the file is damaged")

    for _ in verified():
        pass
    if not status.st_mode & 0o222 or os.fstatvfs(file.fileno()).f_flag & os.ST_RDONLY:
        return Container(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    copy = Container.mirrored(identity, verified()) if use_cache else None
    return copy or Container(memoryview(b"".join(verified())))
