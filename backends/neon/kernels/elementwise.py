"""Kernels that only apply an expression: arithmetic, copies, conversions and, with folds, softmax and norms."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from armlet.backends.neon.kernels.base import Frame, Kernel, staged
from armlet.backends.neon.kernels.expression import Cell, Cursor, Evaluation, Expression, apply
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.flow import Total, loop, stretches, when
from armlet.backends.neon.vector.memory import Pointer
from armlet.backends.neon.vector.values import (
    COMBINE,
    Number,
    Value,
    as_value,
    counted,
    fold_lanes,
    identity,
    maximum,
    minimum,
    splat,
)


def _sweep(
    f: Frame, expression: Expression, lanes: int, row: Number, pixel: Number, begin: Number, end: Number
) -> None:
    """Apply the expression to channels [begin, end) of one pixel.

    Each "fold" node first gets a pass of its own over them. Its argument, if that is a "keep", is saved in `kept`.
    """
    folded: dict[int, Value] = {}
    kept: list[int] = []

    def cell(channel: Number) -> Cell:
        return Cell(Cursor(f, expression, row, channel).at(pixel))

    def known(channel: Number, width: int) -> dict[int, Value]:
        return folded | {node: (f.kept + channel).load(width) for node in kept}

    for index, node in enumerate(expression.nodes):
        if node.operation != "fold":
            continue
        (function,), (argument,), dtype = node.detail, node.arguments, np.dtype(node.dtype)
        keeps = expression.nodes[argument].operation == "keep"
        totals: dict[int, Total] = {}
        for channel, width, count in stretches(begin, end, lanes):
            value = Evaluation(f, expression, [cell(channel)], width, count, known(channel, width)).vector(argument)
            if keeps:
                (f.kept + channel).store(value)
            totals[width] = totals.get(width) or Total(identity(function, dtype, width))
            value = counted(value.to(dtype), count, identity(function, dtype))
            totals[width].set(COMBINE[function](totals[width].get(), value))
        parts = [fold_lanes(function, total.take()) for total in totals.values()]
        folded[index] = functools.reduce(COMBINE[function], parts or [identity(function, dtype)])
        kept += [argument] * keeps
    if f.stride0 == 0:  # the output is one value for all the channels
        apply(f, expression, [cell(0)], 1, known=folded)
        return
    for channel, width, count in stretches(begin, end, lanes):
        apply(f, expression, [cell(channel)], width, count, known(channel, width))


@dataclass(frozen=True)
class Map(Kernel):
    """A task is a pixel of a row or, if `by_channel`, a channel of every pixel."""

    expression: Expression
    lanes: int
    by_channel: bool

    def build(self, target: Target) -> Callable[[Frame], None]:
        @staged
        def pixels(f: Frame, row: Value, begin: Value, end: Value) -> None:
            channels = (f.first, f.last) if self.by_channel else (0, f.channels)
            for pixel in loop(maximum(begin, 0), minimum(end, f.width)):
                _sweep(f, self.expression, self.lanes, row, pixel, *channels)

        by_channel, one_row = self.by_channel, not self.expression.columns

        def map_rows(f: Frame) -> None:
            first, last = (0, f.pixels) if by_channel else (f.first, f.last)
            row = 0 if one_row else first // f.width
            while row * f.width < last:
                pixels(f, row, first - row * f.width, last - row * f.width)
                row += 1

        return map_rows


def fill(place: Pointer, value: Value, count: Number, lanes: int) -> None:
    for at, width, part in stretches(0, count, lanes):
        (place + at).store(splat(value, width), part)


@dataclass(frozen=True)
class PadRows(Kernel):
    """Rows of `channels` elements, with `before` and `after` more of the value `fill`. A task is an output row.

    Where the last column of `offsets` is set, the whole row is padding.
    """

    expression: Expression
    lanes: int

    def build(self, target: Target) -> Callable[[Frame], None]:
        expression = self.expression

        @staged
        def pad_row(f: Frame, row: Value) -> None:
            cursor = Cursor(f, expression, row, 0)
            output, is_padding = cursor.at(0)[0], as_value(cursor.offset(expression.columns - 1)).differs(0)
            value, lanes = f.fill.load(), target.vector_bytes // output.dtype.itemsize
            fill(output + -f.before, value, f.before, lanes)
            for _ in when(is_padding):
                fill(output, value, f.channels, lanes)
            for _ in when(~is_padding):
                _sweep(f, expression, self.lanes, row, 0, 0, f.channels)
            fill(output + f.channels, value, f.after, lanes)

        def pad_rows(f: Frame) -> None:
            for row in range(f.first, f.last):
                pad_row(f, row)

        return pad_rows
