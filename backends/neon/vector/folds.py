"""Combining the lanes of a vector."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from armlet.backends.neon.vector.values import (
    BOOL,
    I64,
    Value,
    at_least,
    at_most,
    builder,
    call,
    constant,
    llvm_type,
    maximum,
    minimum,
    shuffle,
    suffix,
)

COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": Value.__add__,
    "prod": Value.__mul__,
    "max": maximum,
    "min": minimum,
    # The same two, where a NaN need not come through.
    "peak": at_least,
    "trough": at_most,
}


def identity(function: str, dtype: np.dtype, lanes: int = 0) -> Value:
    """What one of `COMBINE` starts from."""
    low: float
    high: float
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        low, high = (False, True) if dtype == BOOL else (-np.inf, np.inf)
    return constant({"sum": 0, "prod": 1, "max": low, "peak": low, "min": high, "trough": high}[function], dtype, lanes)


def fold_lanes(function: str, x: Value) -> Value:
    """Combine a power-of-two number of lanes into a scalar."""
    if x.dtype.kind != "f":
        extreme = ("s" if x.dtype.kind == "i" else "u") + ("max" if function in ("max", "peak") else "min")
        name = {"sum": "add", "prod": "mul"}.get(function, extreme)
        return Value(call(f"llvm.vector.reduce.{name}.{suffix(x)}", llvm_type(x.dtype), x.ir), x.dtype)
    while x.lanes > 1:
        x = COMBINE[function](x[: x.lanes // 2], x[x.lanes // 2 :])
    return x[0]


def first_lane(condition: Value) -> Value:
    """The number of the first lane that is set, or the count of lanes."""
    bits = builder().bitcast(condition.ir, ir.IntType(condition.lanes))
    zeros = call(f"llvm.cttz.i{condition.lanes}", bits.type, bits, ir.IntType(1)(0))
    return Value(builder().zext(zeros, llvm_type(I64)), I64)


def sum_each(vectors: Sequence[Value]) -> Value:
    """A lane for the sum of each of two or four vectors of float32."""
    count, lanes = len(vectors), vectors[0].lanes
    # Neighbours are added within 128-bit blocks, where shuffles are cheap, and then the blocks are added.
    evens = [side + block + at for block in range(0, lanes, 4) for side in (0, lanes) for at in (0, 2)]
    for _ in range(2):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [shuffle(a, evens, b) + shuffle(a, [i + 1 for i in evens], b) for a, b in pairs]
    (total,) = vectors
    while total.lanes > 4:
        total = total[: total.lanes // 2] + total[total.lanes // 2 :]
    return total[:count]
