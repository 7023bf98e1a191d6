"""Placing buffers in one arena, so that those which are never live together share memory."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

ALIGNMENT = 64

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int
    """The last step that uses the buffer, inclusive."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def plan_arena(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the arena's size. The largest goes first, at the lowest offset that is free."""
    keys = sorted(lifetimes, key=lambda key: -lifetimes[key].nbytes)
    firsts, lasts, starts, ends = np.zeros((4, len(keys)), np.int64)
    for placed, key in enumerate(keys):
        nbytes, first, last = lifetimes[key]
        (live,) = np.nonzero((firsts[:placed] <= last) & (lasts[:placed] >= first))
        live = live[np.argsort(starts[live])]
        free_from = np.concatenate([[0], np.maximum.accumulate(ends[live])])
        fits = np.append(starts[live] - free_from[:-1] >= nbytes, True)
        offset = int(free_from[fits.argmax()])
        firsts[placed], lasts[placed], starts[placed], ends[placed] = first, last, offset, offset + aligned(nbytes)
    return dict(zip(keys, starts.tolist(), strict=True)), int(ends.max(initial=0))


def allocate(nbytes: int) -> np.ndarray:
    """Zeroed bytes that start on a cache line."""
    raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]
