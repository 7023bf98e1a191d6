"""The multiply-accumulate instructions, behind one interface, so that one kernel serves every type and target."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.memory import Pointer, keep_order
from armlet.backends.neon.vector.values import (
    F32,
    I16,
    I64,
    U16,
    U32,
    Value,
    call,
    fma,
    join,
    shuffle,
    splat,
    split,
    target,
)


class Arithmetic(NamedTuple):
    """Each lane of an accumulator gains the sum of `group` products of consecutive inputs and weights."""

    inputs: str
    weights: str
    accumulator: str
    group: int = 1
    is_matrix: bool = False
    is_paired: bool = False
    """Two lanes share each channel and its group, for channel counts that would leave half a wide vector empty."""
    sums_in_int16: bool = False
    """Each half of a vector of weights holds half of every channel's group."""

    def lanes(self, target: Target) -> int:
        """The channels in one accumulator."""
        return target.vector_bytes // np.dtype(self.accumulator).itemsize // (1 + self.is_paired)

    @property
    def widens(self) -> bool:
        """Whether the weights are floats that are stored in 16 bits."""
        return self.inputs == "float32" != self.weights

    def paired(self) -> "Arithmetic":
        return self._replace(group=2 * self.group, is_paired=True)


def plain(dtype: str) -> Arithmetic:
    return Arithmetic(dtype, dtype, dtype)


def of_bytes(target: Target) -> Arithmetic:
    """sdot or vpdpbusd. Baseline Neon adds two products in 16 bits first, which they fit if no weight is -128."""
    return Arithmetic(target.dot_input, "int8", "int32", 4, sums_in_int16=not target.dot)


def of_byte_matrices() -> Arithmetic:
    """smmla."""
    return Arithmetic("int8", "int8", "int32", 8, is_matrix=True)


def of_int16(target: Target) -> Arithmetic:
    """smlal or pmaddwd. Neither saturates, whatever the weights."""
    return Arithmetic("int16", "int16", "int32", 2 if target.family == "x86" else 1)


def widened(weights: Value) -> Value:
    """Weights as float32, from a type that `armlet.graph.narrowing` holds them in."""
    return (weights.to(U32) << 16).bits_as(F32) if weights.dtype == U16 else weights.to(F32)


def multiply_add(total: Value, x: Value, weights: Value) -> Value:
    """`total` plus the products of two vectors, summed over as many neighbours as it takes to match its lanes."""
    group, bits = x.lanes // total.lanes, total.lanes * 32
    if group == 1:
        return fma(x.to(total.dtype), weights.to(total.dtype), total)
    if group == 2:
        name = "llvm.x86.avx512.pmaddw.d.512" if bits == 512 else "llvm.x86.avx2.pmadd.wd"
        return total + total.like(call(name, total.ir.type, x.ir, weights.ir))
    if not target().dot:
        low, high = (x[at : at + 8].to(I16) * weights[at : at + 8].to(I16) for at in (0, 8))
        return total + total.like(call("llvm.aarch64.neon.saddlp.v4i32.v8i16", total.ir.type, (low + high).ir))
    if target().family == "arm":  # only the last operand can be a lane
        return total.like(call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.ir.type, total.ir, weights.ir, x.ir))
    return total.like(call(f"llvm.x86.avx512.vpdpbusd.{bits}", total.ir.type, total.ir, x.ir, weights.ir))


def load_weights(arithmetic: Arithmetic, weights: Pointer, vectors: int) -> list[Value]:
    """One group of weights for each lane of `vectors` accumulators."""
    size = arithmetic.lanes(target()) * arithmetic.group
    if arithmetic.widens and target().family != "arm":
        return [widened((weights + v * size).load(size)) for v in range(vectors)]
    pair = 2 if size * weights.dtype.itemsize < target().vector_bytes else 1  # smlal and smlal2 share a register
    loaded = [(weights + at * size).load(min(pair, vectors - at) * size) for at in range(0, vectors, pair)]
    parts = [loaded[v // pair][v % pair * size : (v % pair + 1) * size] for v in range(vectors)]
    return [widened(part) for part in parts] if arithmetic.widens else parts


def groups_per_load(arithmetic: Arithmetic, target: Target) -> int:
    """Neon multiplies by any lane of a register, so one load of inputs serves several groups. x86 broadcasts each."""
    return 16 // (np.dtype(arithmetic.inputs).itemsize * arithmetic.group) if target.family == "arm" else 1


def outer_products(
    arithmetic: Arithmetic,
    tile: list[list[Value]],
    inputs: Sequence[Pointer],
    weights: Sequence[Pointer],
    ends_short: bool = False,
) -> None:
    """tile[i][v] += inputs[i] times vector v of the weights, over one group of inputs for each pointer in `weights`.

    If the last group `ends_short` of its inputs, its spare weights are zero. That hides any integer, but not a NaN.
    """
    if arithmetic.is_matrix:
        return _matrix_products(tile, inputs, weights)
    lanes, vectors, per_load = arithmetic.lanes(target()), len(tile[0]), groups_per_load(arithmetic, target())
    word = f"u{np.dtype(arithmetic.inputs).itemsize * arithmetic.group}" if arithmetic.group > 1 else arithmetic.inputs
    words = [x.as_type(word) for x in inputs]
    for group, place in enumerate(weights):
        left = len(weights) - group
        if per_load > 1 and group % per_load == 0:
            held = [(x + group).load(per_load, per_load if left == 3 and arithmetic.group > 1 else left) for x in words]
        loaded = load_weights(arithmetic, place, vectors)
        for i, row in enumerate(tile):
            if arithmetic.sums_in_int16:
                x = shuffle(held[i].bits_as(I16), [2 * (group % per_load) + lane // 4 for lane in range(8)])
            elif per_load > 1:
                x = shuffle(held[i], [group % per_load] * lanes)
            elif ends_short and left == 1 and arithmetic.inputs == "float32":
                x = splat((words[i] + group).as_type(U32).load().to(word), lanes)
            else:
                x = splat(words[i][group], lanes)
            row[:] = [
                multiply_add(total, x.bits_as(arithmetic.inputs), w) for total, w in zip(row, loaded, strict=True)
            ]
            if arithmetic.sums_in_int16:
                keep_order(row)
        if (group + 1) % per_load == 0:
            keep_order([total for row in tile for total in row])


def add_pairs(rows: Sequence[Value]) -> list[Value]:
    """The channels of a paired tile's rows. Two rows together fill whole registers."""
    joined = [join(rows[at : at + 2]) for at in range(0, len(rows), 2)]
    return [half for both in joined for half in split(both[0::2] + both[1::2], rows[0].lanes // 2)]


def swap_matrix_layout(tile: list[list[Value]]) -> list[list[Value]]:
    """smmla holds two pixels by two channels in a register. This goes to that layout, and back."""
    return [
        [shuffle(a, half, b) for a, b in zip(upper, lower, strict=True)]
        for upper, lower in zip(tile[::2], tile[1::2], strict=True)
        for half in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def _matrix_products(tile: list[list[Value]], inputs: Sequence[Pointer], weights: Sequence[Pointer]) -> None:
    for group, place in enumerate(weights):
        if group % 2 == 0:
            held = [(x.as_type(I64) + group).load(2, len(weights) - group) for x in inputs]
        pairs = [shuffle(a, (group % 2, 2 + group % 2), b) for a, b in zip(held[::2], held[1::2], strict=True)]
        for v in range(len(tile[0])):
            for half in range(2):
                w = (place + 16 * (2 * v + half)).load(16)
                for row, x in zip(tile[half::2], pairs, strict=True):
                    operands = (row[v].ir, x.bits_as("int8").ir, w.ir)
                    row[v] = row[v].like(call("llvm.aarch64.neon.smmla.v4i32.v16i8", row[v].ir.type, *operands))
