"""Reading .wav files. The standard library's reader takes neither floats nor, before 3.12, extensible headers."""

import struct
from pathlib import Path

import numpy as np

from armlet.errors import InputError

_CHUNK = struct.Struct("<4sI")
_FORMAT = struct.Struct("<HHIIHH")  # encoding, channels, frames a second, bytes a second, bytes a frame, bits
_INTEGER, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_SUBFORMAT = slice(24, 26)
_WIDTHS = {_INTEGER: (1, 2, 3, 4), _FLOAT: (4, 8)}


def read_wav(path: Path) -> tuple[np.ndarray, int]:
    """The mean of the channels, with full scale at 1, and the sample rate."""
    chunks = _chunks(memoryview(path.read_bytes()))
    header, data = chunks.get(b"fmt ", b""), chunks.get(b"data", b"")
    if len(header) < _FORMAT.size:
        raise InputError(f"expected a .wav file in {str(path)!r}, got one without its header")
    encoding, channels, rate, _, frame_bytes, bits = _FORMAT.unpack_from(header)
    if encoding == _EXTENSIBLE:
        encoding = int.from_bytes(header[_SUBFORMAT], "little")
    width = frame_bytes // max(channels, 1)
    if width not in _WIDTHS.get(encoding, ()):
        raise InputError(f"expected integer PCM or float sound in {str(path)!r}, got {bits}-bit encoding {encoding}")
    if not rate or not channels or len(data) < width * channels:
        raise InputError(f"expected samples in {str(path)!r}, got {len(data)} bytes at {rate} Hz")
    data = data[: len(data) - len(data) % (width * channels)]
    samples = np.frombuffer(data, f"<f{width}") if encoding == _FLOAT else _fractions(data, width)
    return samples.reshape(-1, channels).mean(axis=1, dtype=np.float64), rate


def _chunks(file: memoryview) -> dict[bytes, memoryview]:
    """Up to the samples, whose size a recorder that was stopped or wrote to a pipe leaves as zero or too large."""
    chunks: dict[bytes, memoryview] = {}
    start = 12 if (file[:4], file[8:12]) == (b"RIFF", b"WAVE") else len(file)
    while start + _CHUNK.size <= len(file) and b"data" not in chunks:
        name, size = _CHUNK.unpack_from(file, start)
        start += _CHUNK.size
        chunks[name] = file[start : start + size] if size else file[start:]
        start += size + size % 2
    return chunks


def _fractions(data: bytes | memoryview, width: int) -> np.ndarray:
    words = np.zeros((len(data) // width, 4), np.uint8)
    words[:, 4 - width :] = np.frombuffer(data, np.uint8).reshape(-1, width)
    if width == 1:
        words[:, 3] ^= 0x80  # 8-bit samples alone are unsigned
    return words.view("<i4") / 2**31
