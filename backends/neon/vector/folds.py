"""Combining the lanes of a vector."""

from collections.abc import Callable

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
