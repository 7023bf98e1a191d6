"""Products with weights of 2, 4 or 8 bits, which widen in registers.

A line is one vector of codes, with a 32-bit word for each channel. Its bytes belong to four consecutive inputs. A byte
holds planes of codes, and in a chunk of n lines, plane p of line i belongs to word p * n + i of the inputs.
"""

from collections.abc import Sequence

import numpy as np

from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.memory import Pointer, keep_order, opaque
from armlet.backends.neon.vector.products import multiply_add, swap_matrix_layout
from armlet.backends.neon.vector.values import (
    F32,
    I8,
    I16,
    I32,
    I64,
    U8,
    U32,
    Value,
    call,
    constant,
    llvm_type,
    shuffle,
    splat,
    target,
)

Tile = list[list[Value]]


def chunk_size(block: int) -> int:
    """So many products of a 4-bit code and an int8 fit the 16-bit sums of targets that have no dot product."""
    return 16 if block % 32 else 32


def multiplies_bytes(target: Target, bits: int) -> bool:
    return target.dot or bits < 8


def has_signed_codes(target: Target, bits: int) -> bool:
    """sdot takes signed bytes, so there a whole byte is stored less 128."""
    return bits == 8 and target.family == "arm" and target.dot


def _plane(line: Value, bits: int, plane: int) -> Value:
    if bits == 8:
        return line
    shift = plane * bits
    if target().family == "arm":
        return line >> shift if shift + bits == 8 else line >> shift & 2**bits - 1
    return (line.bits_as(U32) >> shift).bits_as(U8) & 2**bits - 1  # x86 has no shift of bytes


class FloatCodes:
    """Turns one code of each channel into a float32, which is too large by `excess`.

    Arm converts integers slowly. There a code replaces the lowest byte of 2**23, in a register that is used again.
    """

    def __init__(self, bits: int) -> None:
        self._bits, self.excess = bits, 2.0**23 if target().family == "arm" else 0.0
        self._last = opaque(constant(self.excess, F32, target().lanes)).bits_as(U8)

    def plane(self, line: Value, plane: int) -> Value:
        return line ^ 128 if has_signed_codes(target(), self._bits) else _plane(line, self._bits, plane)

    def take(self, plane: Value, byte: int) -> Value:
        order = [plane.lanes if at % 4 else at + byte for at in range(plane.lanes)]
        if target().family != "arm":
            return shuffle(plane, order, constant(0, U8, plane.lanes)).bits_as(I32).to(F32)
        operands = self._last.ir, plane.ir, constant(order, U8).ir
        self._last = plane.like(call("llvm.aarch64.neon.tbx1.v16i8", plane.ir.type, *operands))
        return self._last.bits_as(F32)


def chunk_products(tile: Tile, inputs: Sequence[Pointer], codes: Pointer, bits: int, chunk: int) -> Tile:
    """The int32 tile plus the products of a chunk of each row's int8 inputs and the codes, as they are stored."""
    size, lanes, vectors, lines = target().vector_bytes, target().lanes, len(tile[0]), chunk * bits // 32

    def line(i: int, v: int) -> Value:
        return (codes + (i * vectors + v) * size).load(size)

    if target().matrix and len(tile) % 2 == 0 and lines % 2 == 0:
        return _matrix_products(tile, inputs, [[line(i, v) for v in range(vectors)] for i in range(lines)], bits)
    words = [x.as_type(I32) for x in inputs]
    by_lane = target().family == "arm"
    held = [[(x + at).load(4) for at in range(0, chunk // 4, 4)] for x in words] if by_lane else []
    sums = tile if target().dot else [[_no_short_sums() for _ in row] for row in tile]
    for i in range(lines):
        loaded = [line(i, v) for v in range(vectors)]
        for plane in range(8 // bits):
            weights, word = [_whole(_plane(x, bits, plane)) for x in loaded], plane * lines + i
            for r, row in enumerate(sums):
                x = shuffle(held[r][word // 4], [word % 4] * 4) if by_lane else splat(words[r][word], lanes)
                x = _whole(x.bits_as(I8))
                row[:] = [_products(total, x, w) for total, w in zip(row, weights, strict=True)]
            keep_order([part for row in sums for total in row for part in _registers(total)])
    if target().dot:
        return sums
    return [[a + _widened(b) for a, b in zip(*rows, strict=True)] for rows in zip(tile, sums, strict=True)]


def _whole(x: Value) -> Value:
    """LLVM would move the upper half of an operand down, which smlal2 has no need of."""
    return x if target().dot else opaque(x)


def _no_short_sums() -> Value:
    """x86 adds pairs of products as it makes them, and the others keep a lane for each byte."""
    return constant(0, I16, target().vector_bytes // (2 if target().family == "x86" else 1))


def _registers(total: Value) -> list[Value]:
    return [total] if total.lanes * total.dtype.itemsize == target().vector_bytes else []


def _products(total: Value, x: Value, weights: Value) -> Value:
    if target().dot:  # x86 takes its unsigned operand first
        return multiply_add(total, weights, x) if target().family == "x86" else multiply_add(total, x, weights)
    if target().family == "x86":
        return total + total.like(call("llvm.x86.avx2.pmadd.ub.sw", total.ir.type, weights.ir, x.ir))
    if target().family == "arm":
        halves = [
            total[at : at + 8]
            + Value(
                call("llvm.aarch64.neon.smull.v8i16", llvm_type(I16, 8), weights[at : at + 8].ir, x[at : at + 8].ir),
                I16,
                8,
            )
            for at in (0, 8)
        ]
        keep_order(halves)
        return shuffle(halves[0], range(16), halves[1])
    return total + x.to(I16) * weights.to(I16)


def _widened(sums: Value) -> Value:
    if target().family == "x86":
        return Value(call("llvm.x86.avx2.pmadd.wd", llvm_type(I32, 8), sums.ir, constant(1, I16, 16).ir), I32, 8)
    if target().family == "arm":
        pairs = call("llvm.aarch64.neon.addp.v8i16", llvm_type(I16, 8), sums[:8].ir, sums[8:].ir)
        return Value(call("llvm.aarch64.neon.saddlp.v4i32.v8i16", llvm_type(I32, 4), pairs), I32, 4)
    halves = (sums[0::2] + sums[1::2]).to(I32)
    return halves[0::2] + halves[1::2]


def _matrix_products(tile: Tile, inputs: Sequence[Pointer], lines: Tile, bits: int) -> Tile:
    """smmla takes eight inputs for each of two channels, which are the words of two lines, zipped."""
    tile = swap_matrix_layout(tile)
    eights = [x.as_type(I64).load(len(lines) * 4 // bits) for x in inputs]
    rows = list(zip(eights[::2], eights[1::2], strict=True))
    zipped_inputs = [
        [opaque(shuffle(a, (at, a.lanes + at), b).bits_as(I8)) for a, b in rows] for at in range(eights[0].lanes)
    ]
    for i in range(0, len(lines), 2):
        for plane in range(8 // bits):
            pairs = zipped_inputs[(plane * len(lines) + i) // 2]
            for v, half in np.ndindex(len(tile[0]), 2):
                order = [2 * half + at for at in (0, 4, 1, 5)]
                zipped = shuffle(lines[i][v].bits_as(I32), order, lines[i + 1][v].bits_as(I32)).bits_as(U8)
                weights = _plane(zipped, bits, plane)
                for row, x in zip(tile[half::2], pairs, strict=True):
                    operands = (row[v].ir, x.ir, weights.ir)
                    row[v] = row[v].like(call("llvm.aarch64.neon.smmla.v4i32.v16i8", row[v].ir.type, *operands))
            keep_order([total for row in tile for total in row])
    return swap_matrix_layout(tile)
