"""The compile cache: bytes on disk by key, within a bound, and never worse than a miss."""

import errno
import mmap
import os
import re
import stat
import struct
import sys
import time
import zlib
from _blake2 import blake2b  # hashlib's own, without the 4 MB of OpenSSL that importing hashlib loads
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from armlet.errors import OptionError
from armlet.host import log
from armlet.host.held import Held

Buffer = bytes | bytearray | memoryview

DEFAULT_BYTES = 2 << 30
SPARED_BYTES = 512 << 20
"""What the cache leaves free on its disk, or a tenth of a small disk."""

_SUFFIX = ".entry"
_PARTIAL = ".partial"
_HEADER = struct.Struct("<20sQI32x")  # the key's digest, the length and the CRC-32; the data starts on a cache line
_MAP_FROM_BYTES = 1 << 18
_PIECE_BYTES = 1 << 16
_BLOCK_BYTES = 4096
_SWEEPS_PER_FILL = 32
_ASK_AGAIN_BYTES = 4 << 20
_ABANDONED_SECONDS = 3600
_TOUCH_SECONDS = 3600  # recency need not be finer, and SD cards wear


class Usage(NamedTuple):
    entries: int
    nbytes: int


def directory() -> str:
    """`ARMLET_CACHE_DIR`, or else armlet's place in the user's cache folder. It is empty if the user has no home."""
    if chosen := os.environ.get("ARMLET_CACHE_DIR"):
        return chosen
    # As platformdirs has it, whose import would be a tenth of a warm start.
    usual = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    bases = filter(os.path.isabs, (os.environ.get("XDG_CACHE_HOME", ""), usual))
    return next((os.path.join(base, "armlet") for base in bases), "")


def bound() -> int:
    """`ARMLET_CACHE_SIZE` in bytes."""
    given = os.environ.get("ARMLET_CACHE_SIZE", "").strip()
    if not given:
        return DEFAULT_BYTES
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", given, re.IGNORECASE)):
        raise OptionError(f"expected ARMLET_CACHE_SIZE to be a size such as 500M or 2G, got {given!r}")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def digest(*parts: Buffer) -> bytes:
    return stream_digest(parts)


def new_hasher() -> blake2b:
    return blake2b(digest_size=20)


def stream_digest(parts: Iterable[Buffer]) -> bytes:
    hasher = new_hasher()
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def hold(key: str) -> Held | None:
    """The entry's file, unchecked. `read` can take it later, even once the entry has been removed."""
    try:
        with _folder() as folder:
            descriptor = os.open(_name(key).hex() + _SUFFIX, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except PermissionError:
        log.info("this user may not read the cache's entry %s", _name(key).hex())
        return None
    except OSError:
        return None
    return Held(descriptor)


def read(key: str, held: Held | None = None) -> memoryview | None:
    """What was written under the key, unless it is missing, damaged or open to other users.

    Large entries are memory-mapped, and start on a cache line. Entries are replaced whole, so a view stays valid.
    """
    if not (held := held or hold(key)):
        return None
    name, descriptor = _name(key), held.descriptor
    with suppress(OSError):
        status = os.fstat(descriptor)
        if not _is_trusted(status):
            log.warn_once(f"armlet ignores entries in {directory()!r} that another user owns or could write")
            return None
        if stat.S_ISREG(status.st_mode) and (data := _checked(descriptor, name, status.st_size)) is not None:
            if time.time() - status.st_mtime > _TOUCH_SECONDS:
                with suppress(OSError):
                    os.utime(descriptor)
            return data
        log.info("the cache's entry %s is damaged", name.hex())
    return None


def _checked(descriptor: int, name: bytes, size: int) -> memoryview | None:
    stored_name, length, expected = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size))
    if stored_name != name or length != size - _HEADER.size:
        return None
    if length < _MAP_FROM_BYTES:
        data = os.pread(descriptor, length, _HEADER.size)
        return memoryview(data) if zlib.crc32(data) == expected else None
    checksum = 0
    for start in range(_HEADER.size, size, _PIECE_BYTES):  # so that pages which nobody needs never become resident
        checksum = zlib.crc32(os.pread(descriptor, _PIECE_BYTES, start), checksum)
    if checksum != expected:
        return None
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))[_HEADER.size :]


def write(key: str, data: Buffer | Iterable[Buffer], public: bool = False, needed: bool = True) -> bool:
    """Store the data, whole or in pieces, and tell whether the cache took it.

    A `public` entry holds no secret, so that other users of the folder that `ARMLET_CACHE_DIR` names may read it.
    Losing one that is not `needed` costs little, and is not worth a warning.
    """
    name, most = _name(key), bound()
    if not most:
        return False
    try:
        with _folder(create=True) as folder:
            with replacing(name.hex() + _SUFFIX, 0o644 if public and _is_named() else 0o600, folder) as file:
                length = checksum = allowed = 0
                file.seek(_HEADER.size)
                for piece in [data] if isinstance(data, Buffer) else data:
                    if (end := length + memoryview(piece).nbytes) >= allowed:
                        allowed = length + _make_room(folder, end - length, most - length)
                    length += file.write(piece)
                    checksum = zlib.crc32(piece, checksum)
                file.seek(0)
                file.write(_HEADER.pack(name, length, checksum))
            # A write sweeps with a chance in proportion to its size, which needs no count shared between processes.
            if int.from_bytes(os.urandom(8)) % (most // _SWEEPS_PER_FILL + 1) < length + _BLOCK_BYTES:
                _sweep(folder, most)
    except OSError as error:
        if needed:
            _warn(error)
        return False
    return True


def is_writable() -> bool:
    """Whether it is worth making something for the cache's sake."""
    try:
        if bound():
            temporary_file().close()
    except OSError as error:
        _warn(error)
        return False
    return bound() > 0


def temporary_file() -> BinaryIO:
    """A file without a name, on the cache's disk."""
    name = os.urandom(8).hex() + _PARTIAL
    with _folder(create=True) as folder:
        descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
    return open(descriptor, "r+b")


def make_room(nbytes: int) -> None:
    """Raise `OSError` unless this much may be written to a temporary file."""
    with _folder() as folder:
        _make_room(folder, nbytes, bound())


def remove(key: str) -> None:
    with suppress(OSError), _folder() as folder:
        os.unlink(_name(key).hex() + _SUFFIX, dir_fd=folder)


def _warn(error: OSError) -> None:
    cause = f"in {directory()!r} ({error.strerror})" if directory() else "without a home directory"
    log.warn_once(
        f"armlet cannot write its cache {cause}, so each start will be slow: it compiles and plans again. "
        "ARMLET_CACHE_DIR names another folder."
    )


def _is_named() -> bool:
    return bool(os.environ.get("ARMLET_CACHE_DIR"))


def _make_room(folder: int, nbytes: int, most: int) -> int:
    """How much may be written before asking again, which is at least `nbytes`. Old entries give way on a full disk."""
    if nbytes > most:
        raise OSError(errno.EFBIG, "a model is larger than ARMLET_CACHE_SIZE allows")
    disk = os.fstatvfs(folder)
    if not disk.f_blocks:  # a file system that does not say
        return most
    spare = disk.f_bavail * disk.f_frsize - min(SPARED_BYTES, disk.f_blocks * disk.f_frsize // 10)
    if spare < nbytes:
        used = sum(_weight(status) for name, status in _files(folder).items() if name.endswith(_SUFFIX))
        if used + spare < nbytes:
            raise OSError(errno.ENOSPC, "its disk is nearly full")
        _sweep(folder, used + spare - nbytes)
        if (os.fstatvfs(folder).f_bavail - disk.f_bavail) * disk.f_frsize + spare < nbytes:  # they are still mapped
            raise OSError(errno.ENOSPC, "its disk is nearly full")
    return max(nbytes, min(spare, most, _ASK_AGAIN_BYTES))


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


def _is_trusted(status: os.stat_result) -> bool:
    """Entries hold code. Each is judged alone, and names its own key, so a shared folder cannot swap one in."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextmanager
def _folder(create: bool = False) -> Iterator[int]:
    if create:
        os.makedirs(directory(), 0o755 if _is_named() else 0o700, exist_ok=True)
    descriptor = os.open(directory(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _files(folder: int) -> dict[str, os.stat_result]:
    files = {}
    for name in os.listdir(folder):
        if name.endswith((_SUFFIX, _PARTIAL)):
            with suppress(FileNotFoundError):
                files[name] = os.stat(name, dir_fd=folder, follow_symlinks=False)
    return files


def _weight(status: os.stat_result) -> int:
    return status.st_size + _BLOCK_BYTES


def _sweep(folder: int, most: int) -> None:
    """Remove what killed writers left, and the least recently used entries past the bound."""
    total = 0
    for name, status in sorted(_files(folder).items(), key=lambda item: -item[1].st_mtime):
        if name.endswith(_PARTIAL):
            unwanted = time.time() - status.st_mtime > _ABANDONED_SECONDS
        else:
            total += _weight(status)
            unwanted = total > most
        if unwanted:
            with suppress(FileNotFoundError, PermissionError):
                os.unlink(name, dir_fd=folder)
