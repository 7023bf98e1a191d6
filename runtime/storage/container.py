"""The .armlet file layout: a header, an index, and blobs that are named by the digest of their bytes."""

from __future__ import annotations

import json
import mmap
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from armlet.errors import ModelError, UnsupportedError, expect
from armlet.host import cache, paging
from armlet.host.cache import Buffer
from armlet.host.memory import ALIGNMENT, aligned, aligned_copy

MAGIC = b"\x89ARMLET\n"
VERSION = 2
HEADER = struct.Struct("<8sIIQQ32x")  # magic, version, CRC-32 of all that follows, file size, index size

Blobs = Mapping[str, memoryview]


def pack(sections: Mapping[str, str], blobs: Blobs) -> list[Buffer]:
    """The pieces of a container. `sections` names the blobs from which readers start."""
    places, body, offset = {}, list[Buffer](), 0
    for name, blob in blobs.items():
        places[name] = offset, len(blob)
        body += blob, bytes(aligned(len(blob)) - len(blob))
        offset += aligned(len(blob))
    index = json.dumps({"sections": sections, "blobs": places}, separators=(",", ":")).encode()
    # The spare line at the end lets a vector load that starts in the last blob stay within the mapping.
    pieces = [index.ljust(aligned(len(index))), *body, bytes(ALIGNMENT)]
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
        paging.release_pages(piece)
    return [HEADER.pack(MAGIC, VERSION, checksum, HEADER.size + sum(map(len, pieces)), len(index)), *pieces]


def read_header(head: Buffer, size: int) -> tuple[int, int]:
    """The checksum and the index's size, from the first bytes of a container of `size` bytes."""
    expect(len(head) >= HEADER.size, f"a header of {HEADER.size} bytes", f"{len(head)}: the file is truncated")
    magic, version, checksum, whole, index_size = HEADER.unpack_from(head)
    expect(magic == MAGIC, "a file that `armlet compile` wrote", f"one that starts with {magic!r}")
    if not 1 <= version <= VERSION:
        raise UnsupportedError(
            f"expected a version of the .armlet format up to {VERSION}, got {version}: upgrade armlet"
        )
    expect(size == whole, f"{whole:,} bytes", f"{size:,}: the file is {'truncated' if size < whole else 'damaged'}")
    expect(index_size <= size - HEADER.size, "an index within the file", f"one of {index_size:,} bytes")
    return checksum, index_size


def read_index(text: Buffer) -> tuple[dict[str, str], dict[str, tuple[int, int]]]:
    """The blob of each section, and the start and size of each blob."""
    try:
        index = json.loads(bytes(text))
        sections = {name: str(blob) for name, blob in index["sections"].items()}
        return sections, {name: (int(start), int(size)) for name, (start, size) in index["blobs"].items()}
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ModelError(f"the file's index is malformed: {error!r}") from error


class Container(Blobs):
    """Blobs by name, as views of the data. Whoever supplies the data has checked it against their names."""

    def __init__(self, data: memoryview) -> None:
        if np.frombuffer(data, np.uint8).ctypes.data % ALIGNMENT:
            data = aligned_copy(data).data
        self.data = data
        self.companion: Container | None = None
        """The network's own container, if this one only sums it up."""
        self.is_public = False
        """Whether it came from files that every user may read, so that what is made from it is no secret."""
        _, index_size = read_header(data, len(data))
        self.identity = cache.digest(data[: HEADER.size + index_size]).hex()
        """Stands for the whole content, since the index lists every blob's digest."""
        self.origin = self.identity
        """Stands for the file that it was read from, which a model's signatures have in common."""
        self._body = data[HEADER.size + aligned(index_size) :]
        self.sections, self._places = read_index(data[HEADER.size : HEADER.size + index_size])

    @staticmethod
    def key(name: str) -> str:
        """The cache's key for a container."""
        return f"{VERSION} {name}"

    @classmethod
    def cached(cls, key: str) -> Container | None:
        data = cache.read(cls.key(key))
        return None if data is None else cls(data)

    @classmethod
    def stored(cls, key: str, pieces: Iterable[Buffer], public: bool = False) -> Container | None:
        """Write a container to the cache, and read it back. None means that the cache would not take it."""

        def one_at_a_time() -> Iterator[Buffer]:
            for piece in pieces:
                yield piece
                paging.release_pages(piece)

        cache.write(cls.key(key), one_at_a_time(), public)
        return cls.cached(key)

    @classmethod
    def mirrored(cls, identity: str, pieces: Iterable[Buffer], public: bool = False) -> Container | None:
        """The cache's copy of a container from elsewhere, which is made from the pieces if need be."""
        key = f"checked copy {identity}"
        if copy := cls.cached(key) or cls.stored(key, pieces, public):
            copy.is_public = public
        return copy

    def __getitem__(self, name: str) -> memoryview:
        start, size = self._places[name]
        within = 0 <= start <= start + size <= len(self._body) and start % ALIGNMENT == 0
        expect(within, "an aligned blob within the file", f"{size:,} bytes at {start:,}")
        return self._body[start : start + size]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def release_pages(self) -> None:
        """Take a mapping out of resident memory. Pages that are needed again come back from the file."""
        for container in filter(None, [self, self.companion]):
            if isinstance(container.data.obj, mmap.mmap):
                container.data.obj.madvise(mmap.MADV_DONTNEED)
