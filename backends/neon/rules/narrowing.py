"""Holding a large model's float32 weights in 16 bits, where that changes no result or the caller allows it."""

import numpy as np

from armlet.backends.neon.lowering.context import Context
from armlet.backends.neon.lowering.mapping import temporary
from armlet.backends.neon.lowering.terms import F32, load
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.rules.packing import Weights
from armlet.graph.narrowing import narrow_type, suits_float16
from armlet.graph.sizes import hint

_LARGE_MODEL_BYTES = 4 << 20
"""Weights beyond this come from main memory at every call, on any board."""
_MANY_ROWS = 256
_MOST_WIDENED_BYTES = 4 << 20


def held_narrow(context: Context, weights: Weights) -> Weights:
    """The choice does not depend on any input's size, so that all plans share one packed copy."""
    dtype = narrow_type(weights.values)
    if context.options.precision == "float16" and weights.values.dtype == F32:
        dtype = dtype or ("float16" if suits_float16(weights.values) else None)
    elif context.constant_bytes <= _LARGE_MODEL_BYTES:
        return weights
    if not dtype:
        return weights
    # The bias goes to the epilogue, since a panel's own must be the same number in 16 bits as in 32.
    late_bias = weights.bias if weights.bias.any() else None
    arithmetic = weights.arithmetic._replace(weights=dtype)
    return weights._replace(arithmetic=arithmetic, bias=np.zeros_like(weights.bias), late_bias=late_bias)


def widened_first(context: Context, packed: np.ndarray, span: int, rows: int) -> View | None:
    """Narrow panels as float32 in working memory, if so many rows would each pay to widen them in registers."""
    if hint(rows) < _MANY_ROWS or 2 * packed.nbytes > _MOST_WIDENED_BYTES:
        return None
    term = load(context.constant(packed))
    term = term.cast(F32) if term.dtype == np.float16 else term.cast(np.uint32).apply("shift_left", 16).reinterpret(F32)
    return temporary(context, term, packed.shape)._replace(offset=span)  # a bias of zeros has become twice as long
