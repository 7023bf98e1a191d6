"""The compile cache: bytes on disk by key, private to one user, and never worse than a miss."""

import mmap
import os
import stat
import struct
import time
import zlib
from _blake2 import blake2b  # hashlib's own, without the 4 MB of OpenSSL that importing hashlib loads
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

Buffer = bytes | bytearray | memoryview

MAX_BYTES = 2 << 30

_SUFFIX = ".entry"
_PARTIAL = ".partial"
_HEADER = struct.Struct("<20sQI32x")  # the key's digest, the length and the CRC-32; the data starts on a cache line
_MAP_FROM_BYTES = 1 << 18
_BLOCK_BYTES = 4096
_SWEEPS_PER_FILL = 32
_ABANDONED_SECONDS = 3600
_TOUCH_SECONDS = 3600  # recency need not be finer, and SD cards wear


class Usage(NamedTuple):
    entries: int
    nbytes: int


def directory() -> str:
    """`ARMLET_CACHE_DIR`, or else armlet's place in the user's cache folder."""
    if chosen := os.environ.get("ARMLET_CACHE_DIR"):
        return chosen
    import platformdirs

    return platformdirs.user_cache_dir("armlet")


def digest(*parts: Buffer) -> bytes:
    return stream_digest(parts)


def new_hasher() -> blake2b:
    return blake2b(digest_size=20)


def stream_digest(parts: Iterable[Buffer]) -> bytes:
    hasher = new_hasher()
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def read(key: str) -> memoryview | None:
    """What was written under the key, unless it is missing, damaged or open to other users.

    Large entries are memory-mapped, and start on a cache line. Entries are replaced whole, so a view stays valid.
    """
    name = _name(key)
    try:
        with _folder() as folder, open(name.hex() + _SUFFIX, "rb", 0, opener=_opener(folder)) as file:
            status = os.fstat(file.fileno())
            if not _is_private(status) or not stat.S_ISREG(status.st_mode) or status.st_size < _HEADER.size:
                return None
            stored_name, length, expected = _HEADER.unpack(file.read(_HEADER.size))
            if stored_name != name or length != status.st_size - _HEADER.size:
                return None
            if length < _MAP_FROM_BYTES:
                data = memoryview(file.readall())
                checksum = zlib.crc32(data)
            else:  # checked in pieces, so that pages which nobody needs never become resident
                checksum = 0
                while piece := file.read(1 << 16):
                    checksum = zlib.crc32(piece, checksum)
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[_HEADER.size :]
            if time.time() - status.st_mtime > _TOUCH_SECONDS:
                with suppress(OSError):
                    os.utime(file.fileno())
            return data if checksum == expected else None
    except OSError:
        return None


def write(key: str, data: Buffer | Iterable[Buffer]) -> None:
    """Store the data, whole or in pieces, or do nothing if the disk will not take it."""
    name = _name(key)
    with suppress(OSError):
        os.makedirs(directory(), 0o700, exist_ok=True)
        with _folder() as folder:
            with replacing(name.hex() + _SUFFIX, 0o600, folder) as file:
                length = checksum = 0
                file.seek(_HEADER.size)
                for piece in [data] if isinstance(data, Buffer) else data:
                    length += file.write(piece)
                    checksum = zlib.crc32(piece, checksum)
                file.seek(0)
                file.write(_HEADER.pack(name, length, checksum))
            # A write sweeps with a chance in proportion to its size, which needs no count shared between processes.
            if int.from_bytes(os.urandom(8)) % (MAX_BYTES // _SWEEPS_PER_FILL) < length + _BLOCK_BYTES:
                _sweep(folder)


@contextmanager
def replacing(path: str, mode: int = 0o666, folder: int | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the path's place once it is whole, so that a failure leaves the old one."""
    partial = f"{path}.{os.urandom(8).hex()}{_PARTIAL}"
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode, dir_fd=folder)) as file:
            yield file
        os.replace(partial, path, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(OSError):
            os.unlink(partial, dir_fd=folder)


def usage() -> Usage:
    with suppress(OSError), _folder() as folder:
        files = _files(folder)
        return Usage(sum(name.endswith(_SUFFIX) for name in files), sum(status.st_size for status in files.values()))
    return Usage(0, 0)


def clear() -> None:
    """Remove every entry, and nothing else that the folder holds. Loaded models keep working."""
    with suppress(FileNotFoundError), _folder() as folder:
        for name in _files(folder):
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)


def _name(key: str) -> bytes:
    return digest(key.encode(errors="surrogatepass"))


def _is_private(status: os.stat_result) -> bool:
    """Entries hold code. Each is judged alone, and names its own key, so a shared folder cannot swap one in."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextmanager
def _folder() -> Iterator[int]:
    descriptor = os.open(directory(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _opener(folder: int) -> Callable[[str, int], int]:
    return lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


def _files(folder: int) -> dict[str, os.stat_result]:
    files = {}
    for name in os.listdir(folder):
        if name.endswith((_SUFFIX, _PARTIAL)):
            with suppress(FileNotFoundError):
                files[name] = os.stat(name, dir_fd=folder, follow_symlinks=False)
    return files


def _sweep(folder: int) -> None:
    """Remove what killed writers left, and the least recently used entries past the bound."""
    total = 0
    for name, status in sorted(_files(folder).items(), key=lambda item: -item[1].st_mtime):
        if name.endswith(_PARTIAL):
            unwanted = time.time() - status.st_mtime > _ABANDONED_SECONDS
        else:
            total += status.st_size + _BLOCK_BYTES
            unwanted = total > MAX_BYTES
        if unwanted:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
