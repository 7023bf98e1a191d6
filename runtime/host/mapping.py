"""Memory mappings. Python's own keep a file descriptor each, hide their address, and cannot change their protection."""

import ctypes
import errno
import mmap
import os
import weakref

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.mprotect.argtypes = _libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Mapping:
    """Private pages of a file, or else of zeros, which are unmapped with the last reference."""

    def __init__(self, nbytes: int, protection: int = mmap.PROT_READ, descriptor: int = -1) -> None:
        flags = mmap.MAP_PRIVATE | (mmap.MAP_ANON if descriptor < 0 else 0)
        self.address, self.nbytes = _checked(_libc.mmap(None, nbytes, protection, flags, descriptor, 0)), nbytes
        # Not at exit, when daemon threads may still be using it.
        weakref.finalize(self, _libc.munmap, self.address, nbytes).atexit = False

    def protect(self, protection: int) -> None:
        _checked(_libc.mprotect(self.address, self.nbytes, protection))


def _checked(result: int) -> int:
    if result != -1:
        return result
    number = ctypes.get_errno()
    raise MemoryError() if number == errno.ENOMEM else OSError(number, os.strerror(number))
