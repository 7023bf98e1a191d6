"""The short forms that layer methods accept for layouts, windows and padding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from armlet.errors import expect
from armlet.graph import Tensor
from armlet.ops.base import require_choice
from armlet.ops.builder import loose

Extents = int | Sequence[int]
"""One value for every spatial axis, or one for each."""
Padding = str | int | Sequence[int | Sequence[int]]
"""A mode, or cells: on every side, on both sides of each spatial axis, or (before, after) for each."""

_LAYOUTS = {"channels_last": False, "channels_first": True}
_LAYOUTS |= {layout: layout[1] == "C" for layout in ("NWC", "NHWC", "NDHWC", "NCW", "NCHW", "NCDHW")}


def is_channels_first(layout: str, x: Tensor) -> bool:
    require_choice("layout", layout, *_LAYOUTS)
    expect(x.info.ranked, "an input whose rank is known", x.info)
    expect(layout.islower() or len(layout) == x.rank, f"an input of rank {len(layout)} for {layout}", x.info)
    return _LAYOUTS[layout]


def per_axis(value: Extents, x: Tensor) -> Any:
    """The value for each spatial axis of x."""
    return loose(value) if isinstance(value, Iterable) else (value,) * (x.rank - 2)


def sides(padding: Padding, x: Tensor) -> Any:
    if isinstance(padding, str):
        return padding
    return tuple(cells if isinstance(cells, Iterable) else (cells, cells) for cells in per_axis(loose(padding), x))
