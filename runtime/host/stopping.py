"""Telling running calls to stop, from any thread."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from armlet.errors import StoppedError


class StopFlag(ctypes.c_int64):
    """Calls that watch it stop at their next check while its `value` is not zero.

    It is a word of C memory, so that native code can poll `ctypes.addressof(flag)` without the GIL.
    """


watched_flag: ContextVar[StopFlag | None] = ContextVar("watched_flag", default=None)


@contextmanager
def watching(flag: StopFlag) -> Iterator[None]:
    """Calls that this thread makes inside the block obey the flag."""
    token = watched_flag.set(flag)
    try:
        check_stop()
        yield
    finally:
        watched_flag.reset(token)


def check_stop() -> None:
    if watched_flag.get():
        raise StoppedError("the call was told to terminate")
