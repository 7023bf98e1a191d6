"""Interpolation."""

import math
from typing import NamedTuple

import numpy as np

from armlet.backends.neon.kernels.resample import Interpolate
from armlet.backends.neon.lowering.context import Context, Fixed
from armlet.backends.neon.lowering.mapping import copy, dense, reshaped, temporary
from armlet.backends.neon.lowering.table import lowers, uncomputable
from armlet.backends.neon.lowering.terms import F32, Epilogue, Lazy, Term, from_real, rescale, result
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.lowering.walk import walk
from armlet.graph import Layer
from armlet.graph.quantization import multiplier
from armlet.ops.indexing import Resample


class Taps(NamedTuple):
    indices: np.ndarray
    weights: np.ndarray


_UNCHANGED = Taps(np.zeros((1, 1), np.int64), np.ones((1, 1), F32))


def _declines(op: Resample, layer: Layer) -> str | None:
    return "it interpolates in float32 only" if layer.inputs[0].dtype == np.float64 else uncomputable(op, layer)


@lowers(Resample, "leader", _declines)
def resample(context: Context, op: Resample, layer: Layer) -> Lazy:
    (x,), output = layer.inputs, layer.outputs[0].info
    view, zero_point = context.view(x), x.info.zero_point
    passes = [(axis % x.rank, Taps(*tables)) for axis, *tables in zip(op.axes, op.indices, op.weights, strict=True)]
    while True:
        axis, across = passes.pop(0) if passes else (x.rank, _UNCHANGED)
        down = None
        if passes and passes[0][0] == axis + 1:
            down, (axis, across) = across, passes.pop(0)
        term, shape = _pass(context, view, zero_point, axis, down, across)
        if not passes:
            return rescale(term, multiplier(output, x.info), output) if x.quantization else from_real(term, output)
        view = temporary(context, term, shape)


def _pass(
    context: Context, x: View, zero_point: int, axis: int, down: Taps | None, across: Taps
) -> tuple[Term, list[int]]:
    """Interpolation `across` an axis, after that `down` the one before it."""
    first = axis - (down is not None)
    outer, channels = math.prod(x.shape[:first]), math.prod(x.shape[axis + 1 :])
    size, height = math.prod(x.shape[axis:]), math.prod(x.shape[first:axis])
    rows, width = down or _UNCHANGED, len(across.indices)
    shape = [
        *x.shape[:first],
        *[len(rows.indices)] * (down is not None),
        *[width] * (axis < len(x.shape)),
        *x.shape[axis + 1 :],
    ]
    planar = channels == 1
    walked = (outer, len(rows.indices), *((1, width) if planar else (width, channels)))

    def emit(epilogue: Epilogue) -> None:
        destination = epilogue.views[0]
        place = destination.try_reshape(walked)
        output = place if place and place.channel_stride == 1 else View.new(walked, destination.dtype)
        views = [output, *(reshaped(context, view, walked) for view in epilogue.views[1:])]
        count = outer * len(rows.indices)
        plan = walk(context, epilogue._replace(views=views), own_columns=np.zeros((count, 0), np.int64), keep_rows=True)
        slack = [(0, 4 * context.target.lanes)]
        fields = {
            **plan.fields,
            "x": dense(context, x),
            "zero_point": zero_point,
            "size": size,
            "line": context.scratch((size, F32))[0],
            "row_taps": Fixed(rows.indices.shape[1]),
            "row_offsets": (np.arange(outer)[:, None, None] * height + rows.indices.astype(np.int64)) * size,
            "row_weights": np.tile(rows.weights.astype(F32), (outer, 1)),
            "column_taps": Fixed(across.indices.shape[1]),
            "column_offsets": np.pad(across.indices.T.ravel().astype(np.int64) * channels, slack),
            "column_weights": np.pad(across.weights.T.ravel().astype(F32), slack),
        }
        cycles = count * (size + width * max(channels, 16)) * across.indices.shape[1] / context.target.lanes
        context.emit(Interpolate(plan.expression, planar), fields, count, cycles)
        if output is not place:
            copy(context, output.reshape(destination.shape), destination)

    return result(F32, emit), shape
