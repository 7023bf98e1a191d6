"""Placing buffers in one arena, so that those which are never live together share memory."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

from armlet.graph.sizes import hint, is_symbolic, maximum
from armlet.host.memory import ALIGNMENT, aligned

_MOST_TO_FIT = 2048  # fitting each buffer among all the others takes quadratic time

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int
    """The last step that uses the buffer, inclusive."""


def peak_bytes(lifetimes: Iterable[Lifetime]) -> int:
    """The most that is live at one step of the call at hand, which no arena can be smaller than."""
    changes: defaultdict[int, int] = defaultdict(int)
    for nbytes, first, last in lifetimes:
        changes[first] += hint(nbytes)
        changes[last + 1] -= hint(nbytes)
    return max(accumulate(changes[step] for step in sorted(changes)), default=0)


def plan_arena(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the arena's size. The largest goes first, at the lowest offset that is free."""
    if is_symbolic(*(span.nbytes for span in lifetimes.values())):
        return _in_slots(lifetimes)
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
        unit = max(ALIGNMENT, 1 << nbytes.bit_length() >> 3)
        size = -(-nbytes // unit) * unit
        if places[size] and places[size][0][0] < first:
            offsets[key] = heapq.heappop(places[size])[1]
        else:
            offsets[key], end = end, end + size
        heapq.heappush(places[size], (last, offsets[key]))
    return offsets, end


def _in_slots(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Buffers of symbolic size take turns in slots, each as large as its largest, which is right for every size."""
    offsets, end = plan_arena({key: span for key, span in lifetimes.items() if not is_symbolic(span.nbytes)})
    slots: list[tuple[list[tuple[int, int]], list[Key]]] = []  # the times at which each is taken, and by whom
    for key in sorted((key for key in lifetimes if key not in offsets), key=lambda key: -hint(lifetimes[key].nbytes)):
        _, first, last = lifetimes[key]
        for taken, members in slots:  # noqa: B007
            at = bisect.bisect(taken, (first, last))
            if (at == 0 or taken[at - 1][1] < first) and (at == len(taken) or last < taken[at][0]):
                break
        else:
            taken, members, at = [], [], 0
            slots.append((taken, members))
        taken.insert(at, (first, last))
        members.append(key)
    for _, members in slots:
        offsets |= dict.fromkeys(members, end)
        end += aligned(maximum(*dict.fromkeys(lifetimes[key].nbytes for key in members)))
    return offsets, end
