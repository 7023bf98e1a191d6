"""Placing buffers in one arena, so that those which are never live together share memory."""

import ctypes
import heapq
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

ALIGNMENT = 64

_MOST_TO_FIT = 2048  # fitting each buffer among all the others takes quadratic time

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int
    """The last step that uses the buffer, inclusive."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def peak_bytes(lifetimes: Iterable[Lifetime]) -> int:
    """The most that is live at one step, which no arena can be smaller than."""
    changes: defaultdict[int, int] = defaultdict(int)
    for nbytes, first, last in lifetimes:
        changes[first] += nbytes
        changes[last + 1] -= nbytes
    return max(accumulate(changes[step] for step in sorted(changes)), default=0)


def plan_arena(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the arena's size. The largest goes first, at the lowest offset that is free."""
    if len(lifetimes) > _MOST_TO_FIT:
        return _reuse_by_size(lifetimes)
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


def _reuse_by_size(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """In order of time, each buffer takes the place of a dead one of about its size."""
    offsets, end = {}, 0
    places: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by size, a heap of (last use, offset)
    for key in sorted(lifetimes, key=lambda key: lifetimes[key].first):
        nbytes, first, last = lifetimes[key]
        step = max(ALIGNMENT, 1 << nbytes.bit_length() >> 3)
        size = -(-nbytes // step) * step
        if places[size] and places[size][0][0] < first:
            offsets[key] = heapq.heappop(places[size])[1]
        else:
            offsets[key], end = end, end + size
        heapq.heappush(places[size], (last, offsets[key]))
    return offsets, end


def contiguous(array: np.ndarray) -> np.ndarray:
    """The array as kernels take it: itself, or else a copy in C order at an address that suits its type."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def is_broadcast(array: np.ndarray) -> bool:
    """Whether several elements share one address."""
    return array.size > 1 and any(n > 1 and not stride for n, stride in zip(array.shape, array.strides, strict=True))


def aligned_copy(data: memoryview) -> np.ndarray:
    copy = allocate(len(data))
    copy[:] = np.frombuffer(data, np.uint8)
    return copy


def allocate(nbytes: int) -> np.ndarray:
    """Zeroed bytes that start on a cache line."""
    raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]


def available_bytes() -> int:
    """What other processes could take without swapping, as far as the system says."""
    with suppress(OSError, StopIteration), open("/proc/meminfo") as listing:
        return next(int(line.split()[1]) << 10 for line in listing if line.startswith("MemAvailable"))
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def return_freed_memory() -> None:
    """Give the system back what planning has freed. glibc would keep it, pinned between the blocks that live on."""
    if _malloc_trim:
        _malloc_trim(0)
