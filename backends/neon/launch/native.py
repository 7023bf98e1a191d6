"""Mapping linked kernels into this process. No page is ever writable and executable at once."""

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from armlet.backends.neon.program import Code
from armlet.errors import UnsupportedError
from armlet.host.mapping import Mapping

_process = ctypes.CDLL(None)
_RUNNABLE = mmap.PROT_READ | mmap.PROT_EXEC


class MappedCode(list[int]):
    """The address of each kernel, which is valid for as long as this object lives."""

    def __init__(self, kernels: Sequence[Code]) -> None:
        image, entries = bytearray(), []
        for kernel in kernels:
            image += bytes(-len(image) % kernel.alignment)
            start = len(image)
            image += kernel.image
            entries.append(start + kernel.entry)
            for name, offset in kernel.imports:
                image[start + offset : start + offset + 8] = _address_of(name).to_bytes(8, sys.byteorder)
        try:
            self._mapping = _runnable(image)
        except OSError as error:
            raise UnsupportedError(
                f"this system lets no compiled code be mapped ({error.strerror}): allow the system call memfd_create, "
                "or use the backend ref"
            ) from error
        super().__init__(self._mapping.address + entry for entry in entries)


def _address_of(name: str) -> int:
    try:
        return ctypes.c_size_t.from_buffer(getattr(_process, name)).value
    except AttributeError:
        raise UnsupportedError(
            f"expected this Python or its C library to have {name!r}, which a kernel calls"
        ) from None


def _runnable(image: bytearray) -> Mapping:
    # A file in memory needs no mount that allows code, and systemd's MemoryDenyWriteExecute lets it be mapped.
    with suppress(AttributeError, OSError), open(os.memfd_create("armlet kernels"), "wb") as file:
        file.write(image)
        file.flush()
        return Mapping(len(image), _RUNNABLE, file.fileno())
    # macOS has no such file, and a sandbox may refuse one.
    mapping = Mapping(len(image), mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.memmove(mapping.address, bytes(image), len(image))
    mapping.protect(_RUNNABLE)
    if sys.platform == "darwin":  # Linux does this when a page becomes executable
        _process.sys_icache_invalidate(ctypes.c_void_p(mapping.address), ctypes.c_size_t(len(image)))
    return mapping
