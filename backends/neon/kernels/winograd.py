"""Winograd's transforms for 3x3 convolution, between which it is one matrix product for each cell of a tile.

They evaluate at 0, at plus and minus each of a few points, and at infinity (Lavin and Gray, 2015).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from armlet.backends.neon.kernels.base import Frame, Kernel, staged
from armlet.backends.neon.kernels.expression import Cell, Cursor, Expression, apply
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.flow import Register, loop, when
from armlet.backends.neon.vector.folds import fold_lanes
from armlet.backends.neon.vector.functions import absolute
from armlet.backends.neon.vector.memory import Pointer
from armlet.backends.neon.vector.values import (
    F32,
    I32,
    I64,
    Number,
    Value,
    as_value,
    at_least,
    at_most,
    constant,
    counted,
    fma,
    maximum,
    minimum,
    select,
    target,
)

# By the side of an output tile. Points whose product is 1 lose the fewest digits.
POINTS = {2: (1.0,), 4: (0.5**0.5, 2**0.5)}

# A tile's size is the sum over the channels of its corners' magnitude. It holds an outlier if that is this many times
# the size of the upper or lower half of any tile in its row. The error that it spreads is then 10^-4 of their values.
_OUTLIER_RATIO = 2.0**8
# A half that is this much of its tile or less does not count: it is what rounding leaves of a window of zeros.
_NOISE = 2.0**-18
# Bounds on the size, as inputs: sparse maps of ordinary values vary as much, and a large marker drowns its neighbours.
_NEVER_OUTLIER, _ALWAYS_OUTLIER = 2.0**9, 2.0**22


def _others(side: int, point: float | None = None) -> np.ndarray:
    """The coefficients, in x * x, of the polynomial that is zero at every point but this one."""
    return polyfromroots([p * p for p in POINTS[side] if p != point])


def weights_transform(side: int) -> np.ndarray:
    """[side + 2, 3]"""
    rows = [np.array([1, 0, 0]) / _others(side)[0]]
    for p in POINTS[side]:
        rows += [np.array([1, sign * p, p * p]) / (2 * p * p * polyval(p * p, _others(side, p))) for sign in (1, -1)]
    return np.array([*rows, [0, 0, 1]])


def _weighted(coefficients: Sequence[float] | np.ndarray, values: Sequence[Value]) -> Value:
    terms = sorted(zip(np.array(coefficients, F32).tolist(), values, strict=True), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for coefficient, value in terms[1:]:
        total = total + value if coefficient == 1 else fma(value, coefficient, total)
    return total


def _forward(side: int, cells: Sequence[Value]) -> list[Value]:
    result = [_weighted(_others(side), cells[0::2])]
    for p in POINTS[side]:
        even, odd = _weighted(_others(side, p), cells[2::2]), _weighted(_others(side, p), cells[1:-1:2])
        result += [_weighted([1, p], [even, odd]), _weighted([1, -p], [even, odd])]
    return [*result, _weighted(_others(side), cells[1::2])]


def _backward(side: int, cells: Sequence[Value]) -> list[Value]:
    pairs = list(zip(cells[1:-1:2], cells[2:-1:2], strict=True))
    parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
    ends = {0: [cells[0]], side - 1: [cells[-1]]}
    return [
        _weighted([p**i for p in POINTS[side]] + [1] * len(ends.get(i, [])), parts[i % 2] + ends.get(i, []))
        for i in range(side)
    ]


def _both_ways(
    transform: Callable[..., list[Value]], side: int, x: Pointer, strides: tuple[Number, Number], count: int
) -> list[list[Value]]:
    """The transform of a square of vectors that lie `strides` apart, down its columns and then along its rows."""
    cells, lanes = range(side + 2), target().lanes
    columns = [
        transform(side, [(x + i * strides[0] + j * strides[1]).load(lanes, count) for i in cells]) for j in cells
    ]
    return [transform(side, row) for row in zip(*columns, strict=True)]


def _tile_start(f: Frame, row: Value, tile: Number) -> Value:
    """Transformed tiles lie as [strip][cell][row in the strip][tile][channel], with `plane` elements for each cell."""
    return row / f.strip * f.strip_stride + (row % f.strip * f.tiles + tile) * f.channels


@dataclass(frozen=True)
class WinogradInput(Kernel):
    """x is padded to whole tiles, and has slack. A task is a row of tiles, counted through the batch."""

    side: int

    def build(self, target: Target) -> Callable[[Frame], None]:
        side, lanes = self.side, target.lanes

        @staged
        def transform(f: Frame, row: Value) -> None:
            top = f.x + (row * side + row / f.rows * 2) * f.x_stride
            for tile in loop(0, f.tiles):
                for start in loop(0, f.channels, lanes):
                    channel = maximum(minimum(start, f.channels - lanes), 0)
                    x, y = top + tile * side * f.channels + channel, f.y + _tile_start(f, row, tile) + channel
                    cells = _both_ways(_forward, side, x, (f.x_stride, f.channels), lanes)
                    for position, value in enumerate(value for line in cells for value in line):
                        (y + position * f.plane).store(value, min(f.channels, lanes))

        def winograd_input(f: Frame) -> None:
            for row in range(f.first, f.last):
                transform(f, row)

        return winograd_input


@dataclass(frozen=True)
class WinogradOutput(Kernel):
    """A task is a row of tiles.

    The transforms spread a NaN or an infinity over its tile, and likewise the rounding error of a huge number, such as
    a marker for missing data. Either sets `fall_back`. `gain` is what an input of 1 adds to a tile's size, as bits.
    """

    side: int
    expression: Expression
    whole_tiles: bool

    def build(self, target: Target) -> Callable[[Frame], None]:
        side, lanes, whole = self.side, target.lanes, self.whole_tiles

        @staged
        def transform(f: Frame, row: Value) -> None:
            top, count = row % f.rows * side, min(f.channels, lanes)
            first_row = row / f.rows * f.height + top
            largest, smallest = Register(constant(0, F32)), Register(constant(np.inf, F32))
            for tile in loop(0, f.tiles):
                upper, lower = (Register(constant(0, F32, lanes)) for _ in range(2))
                for start in loop(0, f.channels, lanes):
                    channel = maximum(minimum(start, f.channels - lanes), 0)
                    x = f.x + _tile_start(f, row, tile) + channel
                    lines = _both_ways(_backward, side, x, ((side + 2) * f.plane, f.plane), count)
                    # Each cell of the tile reaches one of the corners.
                    upper.set(upper.get() + absolute(lines[0][0] + lines[0][-1]))
                    lower.set(lower.get() + absolute(lines[-1][0] + lines[-1][-1]))
                    for i, line in enumerate(lines):
                        for _ in when(whole or i == 0 or top + i < f.height):
                            cursor = Cursor(f, self.expression, first_row + i, channel)
                            for j, value in enumerate(line):
                                for _ in when(whole or j == 0 or tile * side + j < as_value(f.width)):
                                    apply(f, self.expression, [Cell(cursor.at(tile * side, j), value)], lanes, count)
                sizes = [fold_lanes("sum", counted(half.get(), count, constant(0, F32))) for half in (upper, lower)]
                whole_size = sizes[0] + sizes[1]
                largest.set(maximum(largest.get(), whole_size))
                for size in sizes:
                    smallest.set(select(size > whole_size * _NOISE, at_most(size, smallest.get()), smallest.get()))
            gain = f.gain.to(I32).bits_as(F32)
            limit = at_most(at_least(smallest.get() * _OUTLIER_RATIO, gain * _NEVER_OUTLIER), gain * _ALWAYS_OUTLIER)
            for _ in when(~(largest.get() <= limit)):
                f.fall_back.store(constant(1, I64))

        def winograd_output(f: Frame) -> None:
            for row in range(f.first, f.last):
                transform(f, row)

        return winograd_output
