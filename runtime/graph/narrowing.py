"""Holding float32 numbers in 16 bits, where that loses nothing. NumPy has no bfloat16, so uint16 stands for it."""

import numpy as np

_AT_ONCE = 1 << 16
_LARGEST_HALF = 65504.0


def narrow_type(values: np.ndarray) -> str | None:
    """ "uint16" if bfloat16 holds all these numbers exactly, or else "float16" if that does."""
    if values.dtype != np.float32:
        return None
    for dtype in ("uint16", "float16"):
        # In pieces, so that ordinary weights are turned down at once.
        pieces = np.nditer(values, ["external_loop", "buffered", "zerosize_ok"], buffersize=_AT_ONCE)
        if all(_holds(dtype, np.asarray(piece)) for piece in pieces):
            return dtype
    return None


def _holds(dtype: str, values: np.ndarray) -> bool:
    bits = values.view(np.uint32)
    if dtype == "uint16":
        return not (bits & 0xFFFF).any()
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(np.float16).astype(np.float32).view(np.uint32), bits)


def narrowed(values: np.ndarray, dtype: str) -> np.ndarray:
    """In the type that `narrow_type` gave, or in any other that `astype` reaches."""
    if dtype == "uint16" and values.dtype == np.float32:
        return values[..., None].view(np.uint16)[..., 1]
    return values.astype(dtype, copy=False)


def within_float16(values: np.ndarray) -> bool:
    """Whether all are numbers that do not overflow it."""
    return bool(values.min(initial=0) >= -_LARGEST_HALF and values.max(initial=0) <= _LARGEST_HALF)


def suits_float16(factors: np.ndarray) -> bool:
    """Whether they are within its range, and not so small that most of them would lose digits as subnormals."""
    return within_float16(factors) and max(-factors.min(initial=0), factors.max(initial=0)) >= 2.0**-10
