"""Reading a model's files."""

import mmap
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import BinaryIO

from armlet.errors import ModelError, expect
from armlet.host import cache

_REMEMBER_FROM_BYTES = 1 << 18
_TICK_SECONDS = 2.5  # FAT's is two seconds

mapping_allowed = ContextVar("mapping_allowed", default=False)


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


def digest(file: BinaryIO) -> bytes:
    """Of the file's content."""
    status = os.fstat(file.fileno())
    if status.st_size < _REMEMBER_FROM_BYTES:
        return cache.stream_digest(pieces(file))
    return remembered_digest(file.fileno(), [status], lambda: pieces(file))


def remembered_digest(
    place: int | str, statuses: Sequence[os.stat_result], read: Callable[[], Iterable[bytes]]
) -> bytes:
    """Of what `read` gives. The cache remembers it for as long as the system says that those files are unchanged."""
    # A change within the same tick would leave the times as they are, and a read-only image may have made them up.
    is_fresh = time.time() - max((status.st_ctime for status in statuses), default=0) < _TICK_SECONDS
    if is_fresh or os.statvfs(place).f_flag & os.ST_RDONLY:
        return cache.stream_digest(read())
    key = f"digest {[(x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in statuses]}"
    if known := cache.read(key):
        return bytes(known)
    cache.write(key, found := cache.stream_digest(read()), needed=False)
    return found


def content(file: BinaryIO) -> bytes | mmap.mmap:
    """Only a helper process maps a model's file: whoever has it mapped crashes if it is cut short."""
    file.seek(0)
    if mapping_allowed.get() and os.fstat(file.fileno()).st_size:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return file.read()


def are_public(model: str, names: Iterable[str]) -> bool:
    """Whether every user may read the model's file, whose name is empty, and its external ones."""
    with suppress(OSError):
        for name in names:
            path, needed = (external_path(model, name) or "") if name else os.path.realpath(model), stat.S_IROTH
            while path != "/":
                if not os.stat(path).st_mode & needed:
                    return False
                path, needed = os.path.dirname(path), stat.S_IXOTH
        return True
    return False
