"""Matrix multiplication and dense convolution: a register tile of pixels by channels, over packed weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from armlet.backends.neon.kernels.base import Frame, Kernel, staged
from armlet.backends.neon.kernels.expression import Cell, Cursor, Expression, apply
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.flow import Register, Registers, loop
from armlet.backends.neon.vector.memory import Pointer
from armlet.backends.neon.vector.products import (
    Arithmetic,
    groups_per_load,
    multiply_add,
    outer_products,
    swap_matrix_layout,
)
from armlet.backends.neon.vector.values import I32, Number, Value, constant, fold_lanes, join, maximum, minimum, splat

_UNROLLED_GROUPS = 12


@dataclass(frozen=True)
class Gemm(Kernel):
    """Each output pixel sums over `runs` stretches of x, of `depth` elements each, which start at `run_offsets`.

    A panel holds the weights of `vectors` vectors of channels: their biases if `biased`, and then a line of weights for
    each group of inputs. The last two columns of `offsets` place each row in x and in the weights.

    No tile is partial. The last of a row, and the last panel, move back to end on the edge, and so repeat some work.
    A task is a pixel, counted through the rows, or with `by_panel` a panel.
    """

    arithmetic: Arithmetic
    pixels: int
    vectors: int
    expression: Expression
    biased: bool
    short_rows: bool
    """A row may have fewer pixels than a tile."""
    corrected: bool = False
    """The weights were shifted to fit a byte, so each output also gains `correction` times the sum of its inputs."""

    def build(self, target: Target) -> Callable[[Frame], None]:
        pixels, short_rows, corrected = self.pixels, self.short_rows, self.corrected
        one_row = not self.expression.columns

        @staged
        def tile(f: Frame, row: Value, pixel: Value, panel: Value, in_block: Value) -> None:
            self._tile(target, f, row, pixel, panel, in_block, pixels)

        @staged
        def single(f: Frame, row: Value, pixel: Value, panel: Value, in_block: Value) -> None:
            if short_rows:
                self._tile(target, f, row, pixel, panel, in_block, 1)

        @staged
        def sum_inputs(f: Frame, start: Value, stop: Value) -> None:
            if corrected:
                self._sum_inputs(target, f, start, stop)

        def gemm(f: Frame) -> None:
            first, last = (0, f.pixels) if f.by_panel else (f.first, f.last)
            first_panel, last_panel = (f.first, f.last) if f.by_panel else (0, f.panels)
            # A block of x stays in cache while every panel passes over it.
            for start in range(first, last, f.block):
                stop = start + f.block if start + f.block < last else last
                sum_inputs(f, start - pixels if start - pixels > first else first, stop)
                first_row = 0 if one_row else start // f.width
                for panel in range(first_panel, last_panel):
                    row, row_start = first_row, first_row * f.width
                    while row_start < stop:
                        pixel = start - row_start if start > row_start else 0
                        end = stop - row_start if stop - row_start < f.width else f.width
                        if short_rows and (end < pixels or row_start + end - first < pixels):
                            while pixel < end:
                                single(f, row, pixel, panel, row_start - start)
                                pixel += 1
                        while pixel < end:
                            tile(f, row, pixel if pixel + pixels < end else end - pixels, panel, row_start - start)
                            pixel += pixels
                        row, row_start = row + 1, row_start + f.width

        return gemm

    def _tile(
        self, target: Target, f: Frame, row: Value, pixel: Value, panel: Value, in_block: Value, pixels: int
    ) -> None:
        arithmetic, vectors, columns = self.arithmetic, self.vectors, self.expression.columns
        lanes = arithmetic.lanes(target)
        span = vectors * lanes
        single_panel = isinstance(f.channels, int) and f.channels <= span
        channel = 0 if single_panel else maximum(minimum(panel * span, f.channels - span), 0)
        cursor = Cursor(f, self.expression, row, channel)
        weights = f.weights + cursor.offset(columns - 1) + (panel * f.panel_step if self.biased else channel)
        if self.biased:
            bias = [(weights.as_type(arithmetic.accumulator) + v * lanes).load(lanes) for v in range(vectors)]
            weights = (weights.as_type(arithmetic.accumulator) + span).as_type(arithmetic.weights)
        else:
            bias = [constant(0, arithmetic.accumulator, lanes)] * vectors
        x = f.x + cursor.offset(columns - 2) + pixel * f.x_step
        held = [min(i, pixels - 1) for i in range(pixels + (pixels % 2 if arithmetic.is_matrix else 0))]
        tile = [list(bias) for _ in held]
        if self.corrected:
            sums = f.sums + in_block + pixel + self.pixels
            tile = [[total + sums[i] for total in bias] for i in held]
        if arithmetic.is_matrix:
            tile = swap_matrix_layout(tile)

        totals = Registers([total for line in tile for total in line])

        def current() -> list[list[Value]]:
            flat = totals.get()
            return [flat[i * vectors : (i + 1) * vectors] for i in range(len(held))]

        for offset, line, count in self._groups(target, f):
            tile, start, first_line = current(), x + offset, weights + line * f.line_step
            lines = [first_line + g * f.line_step for g in range(count)]
            outer_products(arithmetic, tile, [start + i * f.x_step for i in held], lines)
            totals.set([total for line in tile for total in line])

        tile = swap_matrix_layout(current()) if arithmetic.is_matrix else current()
        cells = [Cell(cursor.at(pixel, i), join(tile[i])) for i in range(pixels)]
        apply(f, self.expression, cells, span, minimum(f.channels, span))

    def _groups(self, target: Target, f: Frame) -> Iterator[tuple[Number, Number, int]]:
        """The loops of the sum. Each trip gets its offset in x, its first line of weights, and a count of groups."""
        group = self.arithmetic.group
        groups = (f.depth + group - 1) // group if isinstance(f.depth, int) else f.depth
        at_once = max(groups_per_load(self.arithmetic, target), 2)
        small = isinstance(groups, int) and groups * f.runs <= _UNROLLED_GROUPS
        for run in loop(0, f.runs, unroll=f.runs if small else 1):
            start = 0 if f.runs == 1 else f.run_offsets[run]
            whole = groups - groups % at_once
            for at in loop(0, whole, at_once, unroll=_UNROLLED_GROUPS if small else 1):
                yield start + at * group, run * groups + at, at_once
            rest = groups - whole
            for at in loop(whole, groups, rest or 1) if isinstance(rest, int) else loop(whole, groups):
                yield start + at * group, run * groups + at, rest if isinstance(rest, int) else 1

    def _sum_inputs(self, target: Target, f: Frame, start: Value, stop: Value) -> None:
        """The correction for pixels [start, stop), of which the block's first goes to `sums[pixels]`."""
        size, dtype = target.vector_bytes, self.arithmetic.inputs
        block_start = stop - 1 - (stop - 1 - f.first * (1 - f.by_panel)) % f.block

        def ones(count: int, period: int) -> Value:
            return constant(np.arange(size) % period < count, "int8")

        for pixel in loop(start, stop):
            row = pixel / f.width if self.expression.columns else 0
            column = Cursor(f, self.expression, row, 0).offset(self.expression.columns - 2)
            x: Pointer = f.x + column + (pixel - row * f.width) * f.x_step
            total = Register(constant(0, I32, target.lanes))
            short = f.depth <= 16 < size  # broadcasting a few words beats summing across a wide vector
            for run in loop(0, f.runs, unroll=3):
                stretch = x + (0 if f.runs == 1 else f.run_offsets[run])
                step = 4 if short else size
                for at in loop(0, f.depth - f.depth % step, step, unroll=4):
                    total.set(multiply_add(total.get(), _bytes(stretch + at, short, dtype, size), ones(step, step)))
                if rest := f.depth % step:
                    last = _bytes(stretch + (f.depth - rest), short, dtype, size)
                    total.set(multiply_add(total.get(), last, ones(rest, step)))
            summed = total.get()[0] if short else fold_lanes("sum", total.get())
            f.sums[pixel - block_start + self.pixels] = summed * f.correction.to(I32)


def _bytes(place: Pointer, broadcast: bool, dtype: str, size: int) -> Value:
    return splat(place.as_type(I32).load(), size // 4).bits_as(dtype) if broadcast else place.load(size)
