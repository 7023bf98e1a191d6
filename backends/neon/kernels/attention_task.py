"""One task of attention, apart from how its scores lie in vectors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from armlet.backends.neon.kernels.base import Frame
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.flow import Registers, loop, when
from armlet.backends.neon.vector.functions import decay, tanh
from armlet.backends.neon.vector.memory import Pointer, keep_order
from armlet.backends.neon.vector.values import (
    F32,
    I32,
    I64,
    Number,
    Value,
    as_value,
    at_least,
    constant,
    fma,
    maximum,
    minimum,
    select,
    shuffle,
    splat,
)

KEY_BLOCK = 96
_LOWEST = float(np.finfo(np.float32).min)
_FAR = 2**40  # beyond any position, and far from overflowing


class Form(NamedTuple):
    """What an attention kernel is specialised for."""

    rows: int
    capped: bool
    bias: str
    """Nothing, "by key", or "by row" if it differs between the rows too."""
    limited: bool
    """Rows see different keys."""
    has_extents: bool
    has_sinks: bool
    zero_if_unseeing: bool
    zero_if_nan: bool
    gives_weights: bool


class Block(NamedTuple):
    """The scores of a panel of rows, from `row` on, for `size` keys from `key` on."""

    scores: Pointer
    row: Number
    key: Number
    size: Value


class Task:
    """What the two layouts share. Rows past the last repeat it, and are never stored."""

    panel: int
    """The rows whose scores are computed together."""
    row_step: int
    key_step: int
    """Between a block's scores."""

    def __init__(self, form: Form, target: Target, f: Frame, task: Value) -> None:
        self.form, self.target, self.f, self.lanes = form, target, f, target.lanes
        turn, pair = task % f.turns, task / f.turns
        self.item, self.group = pair / f.groups, pair % f.groups
        # Causal rows cost more the later they are, so neighbouring tasks come from either end, for even shares.
        self.first = select((turn & 1).equals(0), turn >> 1, f.turns - 1 - (turn >> 1)) * form.rows
        self.live = minimum(f.row_count - self.first, form.rows)
        self.offset, self.count = as_value(f.offset), as_value(f.keys)
        self.padded = -(-f.width // self.lanes) * self.lanes
        self.keys, self.values = (
            getattr(f, x) + self.item * getattr(f, f"{x}_item") + self.group * getattr(f, f"{x}_head") for x in "kv"
        )

    def run(self) -> None:
        f, form = self.f, self.form
        if form.has_extents:
            self.read_extents()
        self.start_rows()
        self.load_queries()
        for key in loop(self.span(0)[0], self.span(form.rows - 1)[1], KEY_BLOCK):
            for block in self.blocks(key):
                self.score(block)
                self.adjust(block)
                self.exponentiate(block)
                self.add_values(block)
        for row in loop(0, self.live):
            total = f.totals[row]
            factor = select(total.equals(0), 0.0, 1 / total) if form.zero_if_unseeing else 1 / total
            f.totals[row], y = factor, self.place("y", row)
            for at, count in self.vectors(f.width):
                result = (f.sums + row * self.padded + at).load(self.lanes) * factor
                (y + at).store(select(total > 0, result, 0) if form.zero_if_nan else result, count)
        if form.gives_weights:
            for key in loop(0, self.count, KEY_BLOCK):
                for block in self.blocks(key):
                    self.store_weights(block)

    def read_extents(self) -> None:
        f = self.f
        offset, count = (f.extents[2 * self.item + i].to(I64) for i in range(2))
        outside, moved = (count < 0) | (count > f.keys), offset.differs(f.offset) & as_value(f.appended).differs(0)
        for _ in when(outside | moved):
            f.status[0], f.status[1] = select(outside, as_value(f.failure), f.failure + 1), count
        self.offset, self.count = minimum(maximum(offset, -_FAR), _FAR), select(outside, as_value(0), count)

    def start_rows(self) -> None:
        f = self.f
        for row in loop(0, self.form.rows):
            # A finite peak keeps minus infinity from being taken from itself.
            sink = f.sinks[self.coordinates(row)[0]] if self.form.has_sinks else constant(-np.inf, F32)
            peak = at_least(sink, _LOWEST)
            f.peaks[row], f.totals[row] = peak, decay(sink - peak) if self.form.has_sinks else constant(0, F32)
            if self.form.limited:
                f.lows[row], f.highs[row] = (end.to(I32) for end in self.span(row))
            for at in loop(0, self.padded, self.lanes, unroll=8):
                (f.sums + row * self.padded + at).store(constant(0, F32, self.lanes))

    def coordinates(self, row: Number) -> tuple[Value, Value]:
        """A row's head and query."""
        number, sharing = self.first + minimum(row, self.live - 1), self.f.sharing
        return self.group * sharing + number % sharing, number / sharing

    def place(self, name: str, row: Number) -> Pointer:
        """Where an operand has a row."""
        start, *strides = (getattr(self.f, name + part) for part in ("", "_item", "_head", "_row"))
        return start + sum(i * stride for i, stride in zip((self.item, *self.coordinates(row)), strides, strict=True))

    def span(self, row: Number) -> tuple[Value, Value]:
        """The keys that a row sees. Both ends only grow from row to row."""
        if not self.form.limited:
            return as_value(0), self.count
        position = self.offset + self.coordinates(row)[1]
        low, high = (minimum(maximum(position + n, 0), self.count) for n in (-self.f.before, self.f.after + 1))
        return low, high

    def blocks(self, key: Number) -> Iterator[Block]:
        """Each panel that sees any key of the block that starts here."""
        rows, kept = self.form.rows, self.form.gives_weights
        for row in loop(0, self.live if self.panel < rows else rows, self.panel, unroll=1):
            count = minimum(self.span(row + self.panel - 1)[1] - key, KEY_BLOCK)
            for _ in when(count > 0):
                yield Block(self.f.scores + (key * rows + row * KEY_BLOCK if kept else 0), row, key, count)

    def vectors(self, length: int) -> Iterator[tuple[Number, int]]:
        """The start of each vector of a row of known length, and how many of its lanes count."""
        whole = length - length % self.lanes
        yield from ((at, self.lanes) for at in loop(0, whole, self.lanes, unroll=4))
        if whole < length:
            yield whole, length - whole

    def key_vectors(self, block: Block) -> Iterator[tuple[Number, Number]]:
        whole = block.size & -self.lanes
        yield from ((at, self.lanes) for at in loop(0, whole, self.lanes))
        yield from ((whole, block.size - whole) for _ in when(whole < block.size))

    def number(self, name: str) -> Value:
        return getattr(self.f, name).to(I32).bits_as(F32)

    def capped(self, scores: Value) -> Value:
        return tanh(scores) * self.number("cap") if self.form.capped else scores

    def earlier_peaks(self, block: Block) -> Pointer:
        """The peaks that a block's weights were taken relative to."""
        return self.f.block_peaks + as_value(block.key) / KEY_BLOCK * self.form.rows + block.row

    def add_values(self, block: Block) -> None:
        """sums = sums * shrink + weights @ values, in register tiles of rows by vectors of channels."""
        f, lanes = self.f, self.lanes
        accumulators, height = 16 if self.target.registers == 32 else 12, min(self.panel, 4)
        wide = min(self.padded // lanes, accumulators // height)
        if self.panel >= 8 and wide * 8 <= accumulators:
            height = 8
        whole = f.width - f.width % (wide * lanes)
        last = minimum(self.live - block.row, self.panel) if height < self.panel else height
        for row in loop(0, last, height, unroll=1):
            for channel in loop(0, whole, wide * lanes, unroll=1):
                self.add_tile(block, row, height, channel, [lanes] * wide)
            if whole < f.width:
                self.add_tile(
                    block, row, height, whole, [min(f.width - at, lanes) for at in range(whole, f.width, lanes)]
                )

    def add_tile(self, block: Block, row: Number, height: int, channel: Number, counts: list[int]) -> None:
        f, lanes = self.f, self.lanes
        rows = [block.row + row + i for i in range(height)]
        places = [(f.sums + i * self.padded + channel + v * lanes, i) for i in rows for v in range(len(counts))]
        totals = Registers([place.load(lanes) * f.shrinks[i] for place, i in places])
        at_once = 4 if len(places) <= 4 else 2
        whole = block.size & -at_once
        for begin, end, step in ((0, whole, at_once), (whole, block.size, 1)):
            for start in loop(begin, end, step):
                tile = totals.get()
                for key in (start + i for i in range(step)):
                    line = self.values + (block.key + key) * f.v_row + channel
                    self.fetch_ahead(line, f.v_row, sum(counts))
                    values = [(line + v * lanes).load(lanes, count).to(F32) for v, count in enumerate(counts)]
                    weights = self.spread(block.scores + key * self.key_step + row * self.row_step, height)
                    pairs = [(weight, value) for weight in weights for value in values]
                    tile = [fma(weight, value, total) for (weight, value), total in zip(pairs, tile, strict=True)]
                    keep_order(tile)
                totals.set(tile)
        for (place, _), total in zip(places, totals.get(), strict=True):
            place.store(total)

    def spread(self, weights: Pointer, rows: int) -> list[Value]:
        """One key's weight for each of some rows, in every lane."""
        if self.row_step == 1 and self.target.family == "arm":  # it multiplies by any lane of a register
            held = [(weights + at).load(4) for at in range(0, rows, 4)]
            return [shuffle(held[i // 4], [i % 4] * 4) for i in range(rows)]
        return [splat(weights[i * self.row_step], self.lanes) for i in range(rows)]

    def fetch_ahead(self, line: Pointer, stride: Number, length: int) -> None:
        """A chance to ask for a later key's or value's channels."""

    def load_queries(self) -> None:
        """Put the scaled queries in `queries`."""
        raise NotImplementedError

    def score(self, block: Block) -> None:
        raise NotImplementedError

    def adjust(self, block: Block) -> None:
        """Apply the cap, the bias and the masks."""
        raise NotImplementedError

    def exponentiate(self, block: Block) -> None:
        """Turn scores into weights, and bring `peaks`, `shrinks` and `totals` up to date."""
        raise NotImplementedError

    def store_weights(self, block: Block) -> None:
        """By now `totals` holds its reciprocals."""
        raise NotImplementedError
