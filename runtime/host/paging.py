"""Keeping one tensor at a time in memory while a model is planned. The others wait in files, and are mapped."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from armlet.host import cache
from armlet.host.memory import aligned

_FROM_BYTES = 1 << 17
_FILE_BYTES = 64 << 20
_IN_MEMORY_BYTES = 16 << 20
"""So much may stay in memory, so that a small model writes nothing twice."""


class Shelf:
    """Files without names in the cache's folder. Each goes with the last array that lies in it."""

    def __init__(self) -> None:
        self.nbytes = 0
        """Of all the large arrays that it was offered."""
        self.mappings: list[mmap.mmap] = []
        self._file: Any = None
        self._mapping: Any = b""
        self._end = 0

    def put(self, array: np.ndarray) -> np.ndarray:
        # A vector load may run a little past the end.
        room = aligned(array.nbytes + 1024)
        if self._end + room > len(self._mapping):
            self._start_file(max(room, _FILE_BYTES))
        cache.make_room(room)
        order = np.argsort(array.strides, kind="stable")[::-1]
        dense = np.ascontiguousarray(array.transpose(order))
        self._file.seek(self._end)
        self._file.write(dense.reshape(-1).view(np.uint8).data)
        self._file.flush()
        stored = np.frombuffer(self._mapping, dense.dtype, dense.size, self._end)
        self._end += room
        return stored.reshape(dense.shape).transpose(np.argsort(order))

    def _start_file(self, nbytes: int) -> None:
        self.close()
        self._file = cache.temporary_file()
        os.ftruncate(self._file.fileno(), nbytes)
        self._mapping, self._end = mmap.mmap(self._file.fileno(), nbytes, access=mmap.ACCESS_READ), 0
        self.mappings.append(self._mapping)

    def close(self) -> None:
        self._mapping = b""
        with suppress(AttributeError, OSError):
            self._file.close()


_shelf: ContextVar[Shelf | None] = ContextVar("shelf", default=None)


@contextmanager
def shelving(source: memoryview) -> Iterator[None]:
    """Inside the block, weights may be written to the cache's disk. `source` is what the first ones are views of."""
    token = _shelf.set(shelf := Shelf())
    shelf.mappings += [source.obj] if isinstance(source.obj, mmap.mmap) else []
    try:
        yield
    finally:
        release_pages()
        shelf.close()
        _shelf.reset(token)
        if shelf.nbytes > _IN_MEMORY_BYTES:  # the first call will need the memory that idle compilers hold
            from armlet.host.helpers import RESERVE

            RESERVE.dismiss()


def set_aside(array: np.ndarray) -> np.ndarray:
    """The same values in the same layout, read-only and out of resident memory if that is allowed and worth it."""
    shelf = _shelf.get()
    if shelf is None or array.nbytes < _FROM_BYTES or 0 in array.strides:
        return array
    owner = _owner(array)
    if isinstance(owner, np.ndarray) and owner.nbytes < 2 * array.nbytes:  # neither mapped nor a part of something
        shelf.nbytes += array.nbytes
        if shelf.nbytes > _IN_MEMORY_BYTES:
            with suppress(OSError):
                array = shelf.put(array)
    release_pages()
    return array


def release_pages(after: cache.Buffer | None = None) -> None:
    """Take the mappings out of resident memory, unless what was just read is small. Pages come back as needed."""
    shelf = _shelf.get()
    if shelf and (after is None or len(after) >= _FROM_BYTES):
        for mapping in shelf.mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def _owner(array: Any) -> Any:
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array
