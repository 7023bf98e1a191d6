"""Fitting constant integer weights to the products of bytes, so that every sum stays exact.

A weight must fit a byte. Without a dot product, those that share a 16-bit sum must also be small enough together. What
does not fit is left to extra lines, which the kernel adds one by one. That pays where large weights are few, as they
are when a whole tensor has one scale.
"""

from typing import NamedTuple

import numpy as np

from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.products import Arithmetic, of_bytes

_SAMPLED_PANELS, _SAMPLED_SPAN = 6, 16
_LARGEST = 255
_SHIFT_COST = 1.08
"""Of summing the inputs too."""


class Extras(NamedTuple):
    starts: np.ndarray
    """Of each panel's lines, and then the end of the last."""
    places: np.ndarray
    """[lines, 2]: the run of each, and its offset there."""
    lines: np.ndarray


def _costs(target: Target) -> tuple[dict[int, float], float, float]:
    """In instructions for each vector and group: by `short_groups`, on an extra line, and as int16."""
    if target.dot:
        return {0: 1}, 2.5, 2.2
    if target.family == "x86":
        return {1: 3, 2: 2.5}, 5, 4
    # An out-of-order core widens in one pipe while it multiplies in the other, so longer sums gain nothing there.
    return ({1: 3, 2: 2.7, 4: 2.45}, 5, 4.2) if target.in_order else ({1: 3}, 5, 6)


def cost_over_int16(target: Target, arithmetic: Arithmetic) -> float:
    by_length, _, as_int16 = _costs(target)
    return by_length[arithmetic.short_groups] / as_int16 if arithmetic.weights == "int8" else 1


def byte_form(target: Target, values: np.ndarray) -> tuple[Arithmetic, int] | None:
    """The cheapest arithmetic of bytes for [..., channels, taps], and what to take from every weight first.

    None if int16 is cheaper.
    """
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    if target.family == "portable" or max(-low, high) > _LARGEST or not values.size:
        return None
    if target.dot and low >= -128 and high <= 127:
        return of_bytes(target), 0
    rows = values.reshape(-1, values.shape[-1])
    starts = np.linspace(0, len(rows), _SAMPLED_PANELS, endpoint=False, dtype=int)
    sample = rows[(starts[:, None] + np.arange(_SAMPLED_SPAN)) % len(rows)][:, :, None]
    groups = -(-rows.shape[1] // 4)
    sample = np.pad(sample, [(0, 0), (0, 0), (0, 0), (0, 4 * groups - rows.shape[1])])
    by_length, extra, as_int16 = _costs(target)
    costs: dict[tuple[Arithmetic, int] | None, float] = {None: as_int16}
    for shift in dict.fromkeys([0, max(high - 127, 0) + min(low + 128, 0)]):
        for short_groups, cost in by_length.items():
            arithmetic = of_bytes(target, short_groups)
            extras = fitted(target, arithmetic, sample - shift)[1]
            share = len(extras.lines) / (_SAMPLED_PANELS * groups) if extras else 0
            costs[arithmetic, shift] = cost * _SHIFT_COST ** bool(shift) + share * extra
    return min(costs, key=costs.__getitem__)


def fitted(target: Target, arithmetic: Arithmetic, panels: np.ndarray) -> tuple[np.ndarray, Extras | None]:
    """[panels, lines, span, group] as int8 and the rest, from [panels, span, runs, whole groups of taps]."""
    count, span, _, depth = panels.shape
    order = _rotated(span, depth) if arithmetic.short_groups and target.family == "arm" else None
    if not arithmetic.short_groups and panels.min() >= -128 and panels.max() <= 127:
        return _lines(target, arithmetic, panels), None
    panels = panels.astype(np.int16)
    arranged = panels if order is None else np.take_along_axis(panels, order, -1)
    kept = _within_bounds(target, arranged, arithmetic.short_groups)
    rest = arranged - kept
    if not rest.any():
        return _lines(target, arithmetic, kept), None
    rest = rest if order is None else np.take_along_axis(rest, order.argsort(-1), -1)
    rest = rest.reshape(count, span, -1, depth // arithmetic.group, arithmetic.group).transpose(0, 2, 3, 1, 4)
    places = np.argwhere(rest.any((-2, -1)))
    rest, found = rest[tuple(places.T)], []
    while len(rest):
        part = _within_bounds(target, rest, min(arithmetic.short_groups, 1))
        found.append((places, part))
        left = (rest != part).any((1, 2))
        places, rest = places[left], (rest - part)[left]
    places, parts = map(np.concatenate, zip(*found, strict=True))
    by_panel = places[:, 0].argsort(kind="stable")
    extras = Extras(
        np.searchsorted(places[by_panel, 0], np.arange(count + 1)).astype(np.int64),
        (places[by_panel, 1:] * [1, arithmetic.group]).astype(np.int32),
        np.ascontiguousarray(_lines(target, arithmetic, parts[by_panel, :, None])),
    )
    return _lines(target, arithmetic, kept), extras


def _rotated(span: int, depth: int) -> np.ndarray:
    """[1, span, 1, depth]: the tap that meets each place of each channel's groups, as Neon's inputs rotate."""
    channel, place = np.arange(span)[:, None] % 4, np.arange(depth)
    tap = (2 * (channel + place // 4 % 4) + 8 * (place // 2 % 2) + place % 2) % 16
    return np.where(place < depth - depth % 16, place - place % 16 + tap, place)[None, :, None]


def _within_bounds(target: Target, weights: np.ndarray, short_groups: int) -> np.ndarray:
    """As much of each weight [..., whole groups] as fits a byte, and its 16-bit sum after the weights before it."""
    kept, depth = np.clip(weights, -128, 127), weights.shape[-1]
    if not short_groups:
        return kept
    kept = np.pad(kept, [(0, 0)] * (kept.ndim - 1) + [(0, -depth % (4 * short_groups))])
    blocks = kept.reshape(-1, short_groups, 2, 2)
    for lane in range(2):
        # x86's inputs are 0 to 255, so each sign has its own room. Arm's are -128 to 127, and the signs share it.
        is_x86 = target.family == "x86"
        above = np.full(len(blocks), 128 if is_x86 else 255, np.int16)
        below = above.copy() if is_x86 else above
        for group, member in np.ndindex(short_groups, 2):
            w = blocks[:, group, lane, member] if is_x86 else blocks[:, group, member, lane]
            np.clip(w, -below, above, out=w)
            above -= np.maximum(w, 0)
            below += np.minimum(w, 0)
    return blocks.reshape(kept.shape)[..., :depth]


def _lines(target: Target, arithmetic: Arithmetic, panels: np.ndarray) -> np.ndarray:
    lines = panels.astype(np.int8).reshape(*panels.shape[:2], -1, arithmetic.group).swapaxes(1, 2)
    if arithmetic.short_groups and target.family == "arm":  # each half of a vector has half of every channel's group
        return lines.reshape(*lines.shape[:2], -1, 4, 2, 2).swapaxes(3, 4)
    return lines
