"""Products with, and rows of, a matrix that is quantised in blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from armlet.backends.neon.kernels.base import Frame, Kernel, staged
from armlet.backends.neon.kernels.expression import Cell, Cursor, Expression, apply
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.codes import (
    Tile,
    chunk_products,
    chunk_size,
    code_at,
    has_signed_codes,
    multiplies_bytes,
)
from armlet.backends.neon.vector.flow import Register, Registers, loop, when
from armlet.backends.neon.vector.folds import fold_lanes
from armlet.backends.neon.vector.functions import absolute
from armlet.backends.neon.vector.memory import Pointer, keep_order
from armlet.backends.neon.vector.products import widened
from armlet.backends.neon.vector.quantized import ROUNDER
from armlet.backends.neon.vector.values import (
    F32,
    I8,
    I32,
    I64,
    U8,
    Number,
    Value,
    as_value,
    at_least,
    constant,
    fma,
    join,
    maximum,
    minimum,
    select,
    shuffle,
    splat,
)

VECTORS = 2
"""Of channels in a panel, whatever the number of rows."""
_ROUNDER_BITS = int(np.float32(ROUNDER).view(I32))
_FETCH_AHEAD_BYTES = 2048


class Blocks(NamedTuple):
    """How a matrix is packed. For each block, a panel has its scales, any zero points, and the lines of its chunks."""

    bits: int
    size: int
    scale_type: str
    zero_type: str
    """Nothing, if the zero point is the middle code. Zero points are stored less that code."""

    def offsets(self, target: Target) -> tuple[int, int, int]:
        """The bytes before a block's zero points, before its codes, and before the next block."""
        span = VECTORS * target.lanes
        zeros = span * np.dtype(self.scale_type).itemsize
        codes = zeros + (span * np.dtype(self.zero_type).itemsize if self.zero_type else 0)
        return zeros, codes, codes + span * self.size * self.bits // 8

    def middle(self, target: Target) -> int:
        """The middle code, as it is stored."""
        return 0 if has_signed_codes(target, self.bits) else 2 ** (self.bits - 1)

    def rounded_bytes(self, target: Target) -> int:
        """Of a block of rounded inputs: floats, or else int8 and three words, which `_round_block` describes."""
        return self.size + 12 if multiplies_bytes(target, self.bits) else 4 * self.size

    def sums_as_floats(self, target: Target) -> bool:
        """Whether a block's sum starts at `ROUNDER`'s bits. Subtracting that is faster on Arm than converting."""
        return target.family == "arm" and self.size * 128 << self.bits - 1 < 2**22


def _step(x: Pointer, size: int, width: int) -> Value:
    largest = Register(constant(0, I32, width))
    for at in loop(0, size, width, unroll=2):  # as integers, sizes keep their order, and NaN is the largest
        largest.set(maximum(largest.get(), absolute((x + at).load(width)).bits_as(I32)))
    return at_least(fold_lanes("max", largest.get()).bits_as(F32) / 127.0, float(np.finfo(np.float32).tiny))


def _round_block(blocks: Blocks, target: Target, x: Pointer, rounded: Pointer) -> None:
    """The int8 steps are followed by the size of a step, what integer sums start from, and the inputs' sum."""
    width = chunk_size(blocks.size)
    step = _step(x, blocks.size, width) if x.dtype == F32 else constant(1, F32)
    inverse, total = 1 / step, Register(constant(0, I32, width))
    for at in loop(0, blocks.size, width, unroll=2):
        shifted = (x + at).load(width).to(F32) * inverse + ROUNDER
        if multiplies_bytes(target, blocks.bits):
            steps = shifted.bits_as(I32) - _ROUNDER_BITS
            (rounded + at).store(steps.to(I8).bits_as(U8))
            total.set(total.get() + steps)
        else:
            (rounded.as_type(F32) + at).store((shifted - ROUNDER) * step)
    if multiplies_bytes(target, blocks.bits):
        words, count = rounded + blocks.size, fold_lanes("sum", total.get())
        words.as_type(F32)[0], words.as_type(F32)[2] = step, count.to(F32) * step
        words.as_type(I32)[1] = _ROUNDER_BITS * blocks.sums_as_floats(target) - count * blocks.middle(target)


def _round_row(blocks: Blocks, target: Target, f: Frame, x: Pointer, rounded: Pointer) -> None:
    for block in loop(0, f.blocks):
        _round_block(blocks, target, x + block * blocks.size, rounded + block * blocks.rounded_bytes(target))


@dataclass(frozen=True)
class RoundBlocks(Kernel):
    """Rounds the inputs of `BlockGemm`. A task is a row."""

    blocks: Blocks

    def build(self, target: Target) -> Callable[[Frame], None]:
        @staged
        def one(f: Frame, row: Value) -> None:
            row_bytes = f.blocks * self.blocks.rounded_bytes(target)
            _round_row(self.blocks, target, f, f.x + row * (f.blocks * self.blocks.size), f.rounded + row * row_bytes)

        def round_blocks(f: Frame) -> None:
            for row in range(f.first, f.last):
                one(f, row)

        return round_blocks


@dataclass(frozen=True)
class BlockGemm(Kernel):
    """A register tile of `pixels` rows of x by a panel of channels. A task is a panel.

    As in `Gemm`, the last tile and the last panel move back to end on the edge.
    """

    blocks: Blocks
    pixels: int
    expression: Expression
    rounded: bool
    """It multiplies by rounded inputs, which a single row makes for itself, to save its threads a meeting."""

    def build(self, target: Target) -> Callable[[Frame], None]:
        @staged
        def start(f: Frame) -> None:
            if self.rounded and self.pixels == 1:
                _round_row(self.blocks, target, f, f.x, f.rounded)

        @staged
        def tiles(f: Frame, row: Value, begin: Value, end: Value, panel: Value) -> None:
            if self.pixels == 1:
                return self._tile(target, f, 0, 0, panel, 1)
            for _ in when(f.width >= self.pixels):
                for pixel in loop(begin, end, self.pixels):
                    self._tile(target, f, row, minimum(pixel, f.width - self.pixels), panel, self.pixels)
            for _ in when(f.width < self.pixels):
                for pixel in loop(begin, end):
                    self._tile(target, f, row, pixel, panel, 1)

        def block_gemm(f: Frame) -> None:
            start(f)
            for row in range(f.rows):
                # A band of x stays in cache while every panel passes over it.
                for begin in range(0, f.width, f.band):
                    for panel in range(f.first, f.last):
                        tiles(f, row, begin, begin + f.band if begin + f.band < f.width else f.width, panel)

        return block_gemm

    def _tile(self, target: Target, f: Frame, row: Number, pixel: Number, panel: Value, pixels: int) -> None:
        blocks, lanes, span = self.blocks, target.lanes, VECTORS * target.lanes
        zeros_at, codes_at, block_bytes = blocks.offsets(target)
        x_bytes = blocks.rounded_bytes(target) if self.rounded else 4 * blocks.size
        x = (f.rounded if self.rounded else f.x.as_type(U8)) + (row * f.width + pixel) * (f.blocks * x_bytes)
        totals = Registers([constant(0, F32, lanes)] * (pixels * VECTORS))
        for block in loop(0, f.blocks):
            weights = f.weights + (panel * f.blocks + block) * block_bytes
            inputs = [x + block * x_bytes + i * f.blocks * x_bytes for i in range(pixels)]

            def floats(at: int, dtype: str, weights: Pointer = weights) -> list[Value]:
                return [widened(((weights + at).as_type(dtype) + v * lanes).load(lanes)) for v in range(VECTORS)]

            add = self._add_bytes if self.rounded and multiplies_bytes(target, blocks.bits) else self._add_floats
            zeros = (lambda: floats(zeros_at, blocks.zero_type)) if blocks.zero_type else None
            ahead = _FETCH_AHEAD_BYTES if pixels == 1 else f.blocks * block_bytes
            add(
                target, totals, inputs, _Weights(weights + codes_at, lambda: floats(0, blocks.scale_type), zeros, ahead)
            )
        channel = maximum(minimum(panel * span, f.channels - span), 0)
        cursor, rows = Cursor(f, self.expression, row, channel), _as_tile(totals.get())
        cells = [Cell(cursor.at(pixel, i), join(vectors)) for i, vectors in enumerate(rows)]
        apply(f, self.expression, cells, span, minimum(f.channels, span))

    def _chunk(self, target: Target, weights: "_Weights", at: Number) -> Pointer:
        """The codes for the inputs from `at` on. Those that come later are asked for."""
        blocks, per_input = self.blocks, VECTORS * target.lanes * self.blocks.bits // 8
        codes = weights.codes + at * per_input
        for line in range(0, chunk_size(blocks.size) * per_input + blocks.offsets(target)[1], 64):
            (codes + weights.ahead + line).prefetch(level=1 if self.pixels == 1 else 2)
        return codes

    def _add_bytes(self, target: Target, totals: Registers, inputs: list[Pointer], weights: "_Weights") -> None:
        blocks, lanes, chunk = self.blocks, target.lanes, chunk_size(self.blocks.size)
        words = [(x + blocks.size).as_type(F32) for x in inputs]
        sums = Registers([splat(x.as_type(I32)[1], lanes) for x in words for _ in range(VECTORS)])
        for at in loop(0, blocks.size, chunk, unroll=1):
            codes = self._chunk(target, weights, at)
            sums.set(_flat(chunk_products(_as_tile(sums.get()), [x + at for x in inputs], codes, blocks.bits, chunk)))
        tile, scales = _as_tile(totals.get()), weights.scales()
        zeros = weights.zeros() if weights.zeros else []
        for row, counts, x in zip(tile, _as_tile(sums.get()), words, strict=True):
            for v, count in enumerate(counts):
                part = (count.bits_as(F32) - ROUNDER if blocks.sums_as_floats(target) else count.to(F32)) * x[0]
                row[v] = fma(fma(-zeros[v], x[2], part) if zeros else part, scales[v], row[v])
        totals.set(_flat(tile))

    def _add_floats(self, target: Target, totals: Registers, inputs: list[Pointer], weights: "_Weights") -> None:
        """Many rows share weights that are scaled. One row scales its sums, of which it keeps four for each vector."""
        bits, lanes, chunk, size = self.blocks.bits, target.lanes, chunk_size(self.blocks.size), target.vector_bytes
        middle, lines, single = constant(self.blocks.middle(target), F32, lanes), chunk * bits // 32, len(inputs) == 1
        scales, zeros = weights.scales(), [z + middle for z in weights.zeros()] if weights.zeros else [middle] * VECTORS
        sums = Registers([constant(0, F32, lanes)] * (4 * VECTORS)) if single else totals
        for at in loop(0, self.blocks.size, chunk, unroll=1):
            codes = self._chunk(target, weights, at)
            for i in loop(0, lines, unroll=lines if single else 1):
                tile, loaded = (
                    _as_tile(sums.get()),
                    [(codes + (i * VECTORS + v) * size).load(size) for v in range(VECTORS)],
                )
                for plane in range(8 // bits):
                    places = [x.as_type(F32) + at + 4 * (plane * lines + i) for x in inputs]
                    held = [x.load(4) for x in places] if target.family == "arm" else []
                    for byte in range(4):
                        values = [
                            code_at(line, bits, plane, byte).to(F32) - z for line, z in zip(loaded, zeros, strict=True)
                        ]
                        values = values if single else [w * scale for w, scale in zip(values, scales, strict=True)]
                        for r, row in enumerate([tile[byte]] if single else tile):
                            x = shuffle(held[r], [byte] * 4) if held else places[r][byte]
                            row[:] = [fma(x, w, total) for w, total in zip(values, row, strict=True)]
                        keep_order(_flat(tile))
                sums.set(_flat(tile))
        if single:
            parts = [(a + b) + (c + d) for a, b, c, d in zip(*_as_tile(sums.get()), strict=True)]
            totals.set([fma(*operands) for operands in zip(parts, scales, totals.get(), strict=True)])


class _Weights(NamedTuple):
    """One block of a panel. Its scales and zero points are loaded when there are registers for them."""

    codes: Pointer
    scales: Callable[[], list[Value]]
    zeros: Callable[[], list[Value]] | None
    ahead: int
    """How many bytes further on to prefetch."""


def _as_tile(values: list[Value]) -> Tile:
    return [values[at : at + VECTORS] for at in range(0, len(values), VECTORS)]


def _flat(tile: Tile) -> list[Value]:
    return [value for row in tile for value in row]


@dataclass(frozen=True)
class BlockRows(Kernel):
    """Reads rows back out of the panels, so that an embedding shares its product's weights. A task is an index."""

    blocks: Blocks

    def build(self, target: Target) -> Callable[[Frame], None]:
        @staged
        def one(f: Frame, task: Value) -> None:
            given = f.indices[task].to(I64)
            inside = (given >= f.lowest) & (given < f.channels)
            for _ in when(~inside):
                f.status[0], f.status[1] = as_value(f.failure), given
            for _ in when(inside):
                self._row(
                    target, f, select(given < 0, given + f.channels, given), f.y + task * f.blocks * self.blocks.size
                )

        def block_rows(f: Frame) -> None:
            for task in range(f.first, f.last):
                one(f, task)

        return block_rows

    def _row(self, target: Target, f: Frame, channel: Value, y: Pointer) -> None:
        blocks, span, chunk = self.blocks, VECTORS * target.lanes, chunk_size(self.blocks.size)
        (zeros_at, codes_at, block_bytes), lines = blocks.offsets(target), chunk * blocks.bits // 32
        panel = channel / span
        lane = channel - maximum(minimum(panel * span, f.channels - span), 0)
        for block in loop(0, f.blocks):
            weights = f.weights + (panel * f.blocks + block) * block_bytes
            scale, zero = widened(weights.as_type(blocks.scale_type)[lane]), constant(blocks.middle(target), F32)
            if blocks.zero_type:
                zero += widened((weights + zeros_at).as_type(blocks.zero_type)[lane])
            for at in loop(0, blocks.size, chunk):
                for i in range(lines):
                    word = (weights + codes_at + at * (span * blocks.bits // 8) + 4 * (i * span + lane)).load(4)
                    for plane in range(8 // blocks.bits):
                        signed = has_signed_codes(target, blocks.bits)
                        codes = word.bits_as(I8) if signed else word >> plane * blocks.bits & 2**blocks.bits - 1
                        (y + block * blocks.size + at + 4 * (plane * lines + i)).store((codes.to(F32) - zero) * scale)
