"""Interpolation."""

import math
from typing import NamedTuple

import numpy as np

from armlet.backends.neon.kernels.resample import Interpolate
from armlet.backends.neon.kernels.sampling import Sampling
from armlet.backends.neon.lowering.context import Context, Fixed
from armlet.backends.neon.lowering.mapping import copy, dense, reshaped, temporary
from armlet.backends.neon.lowering.table import lowers, uncomputable
from armlet.backends.neon.lowering.terms import F32, Epilogue, Lazy, Term, from_real, load, rescale, result
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.lowering.walk import always_tabled, walk
from armlet.graph import Layer
from armlet.graph.quantization import multiplier
from armlet.graph.sizes import at_most, maximum, same
from armlet.ops.indexing import Resample, Sample


class Taps(NamedTuple):
    indices: View
    weights: View


_UNCHANGED = Taps(View.of(np.zeros((1, 1), np.int32)), View.of(np.ones((1, 1), F32)))


def _declines(op: Resample, layer: Layer) -> str | None:
    return "it interpolates in float32 only" if layer.inputs[0].dtype == np.float64 else uncomputable(op, layer)


@lowers(Resample, "leader", _declines)
def resample(context: Context, op: Resample, layer: Layer) -> Lazy:
    (x, *tables), output = layer.inputs, layer.outputs[0].info
    view, zero_point = context.view(x), x.info.zero_point
    taps = [
        Taps(View.of(i.astype(np.int32)), View.of(w.astype(F32))) for i, w in zip(op.indices, op.weights, strict=True)
    ]
    for axis, indices, weights in zip(op.axes, tables[::2], tables[1::2], strict=False):
        within = load(context.view(indices)).apply("at_least", 0).apply("at_most", x.shape[axis] - 1)
        taps.append(Taps(temporary(context, within, indices.shape), context.view(weights)))
    passes = [(axis % x.rank, each) for axis, each in zip(op.axes, taps, strict=True)]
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
    rows, width = down or _UNCHANGED, across.indices.shape[0]
    shape = [
        *x.shape[:first],
        *[rows.indices.shape[0]] * (down is not None),
        *[width] * (axis < len(x.shape)),
        *x.shape[axis + 1 :],
    ]
    planar = channels == 1
    walked = (outer, rows.indices.shape[0], *((1, width) if planar else (width, channels)))

    def emit(epilogue: Epilogue) -> None:
        destination = epilogue.views[0]
        place = destination.try_reshape(walked)
        output = place if place and place.channel_stride == 1 else View.new(walked, destination.dtype)
        views = [output, *(reshaped(context, view, walked) for view in epilogue.views[1:])]
        count = outer * rows.indices.shape[0]
        plan = walk(context, epilogue._replace(views=views), own_columns=always_tabled, keep_rows=True)
        fields = {
            **plan.fields,
            "x": dense(context, x),
            "zero_point": zero_point,
            "size": size,
            "line": context.scratch((size, F32))[0],
            "row_taps": Fixed(rows.indices.shape[1]),
            "rows": rows.indices.shape[0],
            "height": height,
            "row_indices": dense(context, rows.indices),
            "row_weights": dense(context, rows.weights),
            "column_taps": Fixed(across.indices.shape[1]),
            "column_indices": dense(context, across.indices.transpose((1, 0))),
            "column_weights": dense(context, across.weights.transpose((1, 0))),
        }
        cycles = count * (size + width * maximum(channels, 16)) * across.indices.shape[1] // context.target.lanes
        context.emit(Interpolate(plan.expression, planar), fields, count, cycles)
        if output is not place:
            copy(context, output.reshape(destination.shape), destination)

    return result(F32, emit), shape


@lowers(Sample, "leader")
def sample(context: Context, op: Sample, layer: Layer) -> Lazy:
    (x, *tables), positions = map(context.view, layer.inputs), layer.outputs[0].shape[:-1]

    def emit(epilogue: Epilogue) -> None:
        image = x if x.channel_stride == 1 else dense(context, x)
        fields: dict[str, int | View] = {"x": image}
        spread, terms = [], 1
        for axis, (cells, weights) in enumerate(zip(tables[::2], tables[1::2], strict=True)):
            within = load(cells).apply("at_least", 0).apply("at_most", x.shape[axis] - 1)
            offsets, taps = temporary(context, within.apply("mul", image.strides[axis]), cells.shape), cells.shape[0]
            spread += [table.broadcast_to((taps, *positions)) for table in (offsets, weights)]
            fields[f"taps{axis}"], terms = context.size(taps) if at_most(taps, 4) else taps, terms * taps
        plan = walk(context, epilogue, [table.strides[1:] for table in spread], always_tabled)
        for i, (table, stride) in enumerate(zip(spread, plan.pixel_strides, strict=True)):
            fields[f"taps_at{i}"], fields[f"tap_stride{i}"] = table, table.strides[0]
            fields[f"position_stride{i}"] = Fixed(stride) if same(stride, 0) or same(stride, 1) else stride
        pixels = plan.rows * plan.width
        cycles = pixels * terms * (4 + x.shape[-1] // context.target.lanes)
        context.emit(Sampling(plan.expression, len(tables) // 2, op.function), plan.fields | fields, pixels, cycles)

    return result(x.dtype, emit)
