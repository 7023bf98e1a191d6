"""A file's content that outlives its name, and that can be sent to other processes."""

import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

_PIECE_BYTES = 1 << 24


class Held:
    """An open file, or else bytes. It pickles as its bytes, but goes to a `multiprocessing` worker as a descriptor."""

    def __init__(self, content: int | bytes) -> None:
        """It takes over a descriptor."""
        self.content = content
        if isinstance(content, int):
            weakref.finalize(self, os.close, content).atexit = False
        _register()

    @classmethod
    def in_memory(cls, pieces: Iterable[bytes | bytearray | memoryview]) -> "Held":
        """It never reaches a disk."""
        try:
            held = cls(descriptor := os.memfd_create("armlet model"))
        except (AttributeError, OSError):  # macOS has no such file, and a sandbox may refuse one
            return cls(b"".join(pieces))
        with open(descriptor, "wb", closefd=False) as file:
            file.writelines(pieces)
        return held

    @property
    def descriptor(self) -> int:
        assert isinstance(self.content, int)
        return self.content

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        # By position, since other threads and processes share the descriptor's own.
        size = os.fstat(self.content).st_size
        if len(data := os.pread(self.content, size, 0)) == size:
            return data
        return b"".join(os.pread(self.content, _PIECE_BYTES, at) for at in range(0, size, _PIECE_BYTES))

    def __reduce__(self) -> tuple[Any, ...]:
        _register()
        return Held, (self.read(),)


def _register() -> None:
    # Importing multiprocessing is slow beside a warm start, and until it is imported there are no workers.
    if reduction := sys.modules.get("multiprocessing.reduction"):
        reduction.register(Held, _for_worker)


def _for_worker(held: Held) -> tuple[Any, ...]:
    import multiprocessing
    from multiprocessing.reduction import DupFd

    # The receiver fetches a descriptor from the sender, which must be on its machine and outlive the message.
    if isinstance(held.content, bytes) or multiprocessing.parent_process() or not multiprocessing.active_children():
        return held.__reduce__()
    return _received, (DupFd(held.content),)


def _received(descriptor: Any) -> Held:
    return Held(descriptor.detach())
