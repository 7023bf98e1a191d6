"""Layers that work along whole axes."""

import math

import numpy as np

from armlet.backends.neon.kernels.argminmax import ArgAcrossRows, ArgAlongRows
from armlet.backends.neon.kernels.pooling import Accumulate
from armlet.backends.neon.lowering.context import Context
from armlet.backends.neon.lowering.mapping import copy, dense, fold_rows, reshaped, temporary
from armlet.backends.neon.lowering.table import lowers, uncomputable
from armlet.backends.neon.lowering.terms import (
    F32,
    Epilogue,
    Lazy,
    Term,
    from_real,
    from_steps,
    load,
    result,
    stored,
    to_real,
)
from armlet.backends.neon.lowering.views import View, coalesce
from armlet.backends.neon.rules.pooling import (
    Combination,
    accumulator,
    average_as,
    emit_pooling,
    extreme_as,
    widened,
)
from armlet.graph import Layer
from armlet.graph.quantization import exponential_table
from armlet.graph.sizes import hint, maximum, same
from armlet.graph.tensor import TensorInfo, normalize_axes
from armlet.ops.reduction import ArgMinMax, CumSum, Normalize, Reduce, Softmax
from armlet.ops.window import ONE_CELL

_PIECE_BYTES = 4096
"""Of a row that is combined with many others: what is kept for it stays in the first-level cache."""
_FEWEST_LANES = 16
"""That share a fold of float32, on any target."""


def _folds_rows(op: Reduce, layer: Layer) -> bool:
    """Whether the innermost elements are among those that are combined."""
    shape = layer.inputs[0].shape
    long_axes = [axis for axis, n in enumerate(shape) if n != 1]
    return not long_axes or long_axes[-1] in normalize_axes(op.axes, len(shape))


def _declines_reduce(op: Reduce, layer: Layer) -> str | None:
    if op.function == "prod" and layer.inputs[0].quantization:
        return "a product of quantised numbers would not give the reference's bytes"
    return uncomputable(op, layer)


@lowers(Reduce, lambda op, layer: "" if _folds_rows(op, layer) else "leader", _declines_reduce)
def reduce(context: Context, op: Reduce, layer: Layer) -> Lazy | None:
    (x,), output = layer.inputs, layer.outputs[0].info
    axes = sorted(normalize_axes(op.axes, x.rank))
    kept, count = [axis for axis in range(x.rank) if axis not in axes], math.prod(x.shape[axis] for axis in axes)
    function = "sum" if op.function == "mean" else op.function
    dtype = accumulator(x.info, function, count)
    wide = widened(dtype, function, count)

    def as_output(total: Term) -> Lazy:
        divisor = count if op.function == "mean" else 1
        if function in ("max", "min"):
            return extreme_as(total, x.info, output)
        if not x.info.is_real:
            return (total if divisor == 1 else total.apply("div", divisor)).cast(output.dtype)
        return average_as(total, x.info, output, count, maximum(divisor, 1) if x.quantization else divisor, count)

    if not _folds_rows(op, layer):
        how = Combination(function, wide)
        total = result(wide, lambda epilogue: _across_rows(context, epilogue, context.view(x), kept, axes, how))
        return as_output(total.cast(dtype))
    shape = (*(x.shape[axis] for axis in kept), count)
    rows = reshaped(context, context.view(x).transpose([*kept, *axes]), shape)
    term = stored(as_output(Term("load", rows.dtype, source=rows).fold(function, wide).cast(dtype)), output)
    fold_rows(context, term, context.output(layer.outputs[0]).reshape((*shape[:-1], 1)), shape)
    return None


def _across_rows(
    context: Context, epilogue: Epilogue, x: View, kept: list[int], axes: list[int], how: Combination
) -> None:
    x = dense(context, x)
    shape = [x.shape[axis] for axis in kept]
    destination, *operands = (view.reshape(shape) for view in epilogue.views)
    # The kernel's lanes run along the last long axis, where a destination with one channel need not be contiguous.
    (_, (destination_strides,)) = coalesce(shape, [destination.strides])
    output = destination if destination_strides[-1] == 1 else View.new(shape, destination.dtype)
    views = [output, *operands]
    extents, (*strides, own) = coalesce(shape, [*(view.strides for view in views), [x.strides[axis] for axis in kept]])
    # A wide row is cut into equal pieces, which threads can share.
    *outer, inner = extents
    most = _PIECE_BYTES // how.dtype.itemsize
    piece = next((n for n in range(most, most // 4, -16) if same(inner % n, 0)), inner)
    split = (*outer, inner // piece, 1, piece)
    views = [
        v._replace(shape=tuple(extents), strides=tuple(s)).reshape(split) for v, s in zip(views, strides, strict=True)
    ]
    counts, (apart,) = coalesce([x.shape[axis] for axis in axes], [[x.strides[axis] for axis in axes]])

    def place(*position: int) -> list[int]:
        return [sum(i * stride for i, stride in zip(position, [*own[:-1], piece], strict=True)), *(counts or [1])]

    window = list(zip(counts, apart, strict=True)) or [(1, 0)]
    emit_pooling(context, epilogue._replace(views=views), x, how, window, place, ONE_CELL, piece)
    copy(context, output, destination)


def _declines_arg_min_max(op: ArgMinMax, layer: Layer) -> str | None:
    return "it counts positions in 32 bits" if layer.inputs[0].shape[op.axis] > 2**31 else None


@lowers(ArgMinMax, declines=_declines_arg_min_max)
def arg_min_max(context: Context, op: ArgMinMax, layer: Layer) -> None:
    x, axis = dense(context, context.view(layer.inputs[0])), op.axis % layer.inputs[0].rank
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    fields = {"x": x, "y": context.output(layer.outputs[0])}
    cycles = x.nbytes // context.target.vector_bytes + 8 * outer
    if inner == 1:
        context.emit(ArgAlongRows(op.function), {**fields, "length": context.size(length)}, outer, cycles)
        return
    piece = _PIECE_BYTES // 2
    values, positions = context.scratch((piece, np.int64), (piece, np.int32))
    sizes = {"length": length, "inner": inner, "piece": piece, "values": values, "positions": positions}
    context.emit(ArgAcrossRows(op.function), {**fields, **sizes}, outer * -(-inner // piece), 2 * cycles)


@lowers(CumSum)
def cumulative_sum(context: Context, op: CumSum, layer: Layer) -> None:
    x, y, axis = (
        dense(context, context.view(layer.inputs[0])),
        context.output(layer.outputs[0]),
        op.axis % layer.inputs[0].rank,
    )
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    x, y = (
        view.reshape((outer, length, inner)).along(1, slice(None, None, -1 if op.reverse else 1)) for view in (x, y)
    )
    fields = {"x": x, "y": y, "length": length, "inner": context.size(inner), "stride": -inner if op.reverse else inner}
    context.emit(
        Accumulate(op.exclusive, hint(inner) > 100),
        fields,
        outer,
        x.nbytes // context.target.vector_bytes + 3 * outer * length,
    )


def _declines_softmax(op: Softmax, layer: Layer) -> str | None:
    if layer.inputs[0].dtype == np.float64:
        return "it computes exp in float32 only"
    return uncomputable(op, layer)


def _on_last_axis(op: Softmax, layer: Layer) -> bool:
    return op.axis % layer.inputs[0].rank == layer.inputs[0].rank - 1


@lowers(Softmax, lambda op, layer: "leader" if _on_last_axis(op, layer) else "", _declines_softmax)
def softmax(context: Context, op: Softmax, layer: Layer) -> Lazy | None:
    (x,), (output,) = layer.inputs, layer.outputs
    view = context.view(x).move_axis(op.axis, -1)
    build = _quantized_softmax if x.quantization else _float_softmax
    value = build(Term("load", view.dtype, source=view), op, x.info, output.info)
    if _on_last_axis(op, layer):
        return value
    context.views[output] = temporary(context, stored(value, output.info), view.shape).move_axis(-1, op.axis)
    return None


def _row_sum(term: Term, count: int) -> Term:
    return term.fold("sum", widened(term.dtype, "sum", count // _FEWEST_LANES)).cast(term.dtype)


def _float_softmax(x: Term, op: Softmax, source: TensorInfo, output: TensorInfo) -> Lazy:
    x, count = to_real(x, source), source.shape[op.axis]
    shifted = x.apply("sub", x.fold("peak"))  # a NaN comes through in the sum
    shifted = shifted if op.beta == 1 else shifted.apply("mul", op.beta)
    if op.log:
        return from_real(shifted.apply("sub", _row_sum(shifted.apply("exp"), count).apply("log")), output)
    exponentials = shifted.apply("exp").apply("keep")
    return from_real(exponentials.apply("mul", _row_sum(exponentials, count).apply("reciprocal")), output)


def _quantized_softmax(x: Term, op: Softmax, source: TensorInfo, output: TensorInfo) -> Lazy:
    distance = x.fold("max").apply("sub", x).reinterpret(f"u{x.dtype.itemsize}")  # it wraps round to the true distance
    exponentials = distance.look_up(exponential_table(source, op.beta)).apply("keep")
    total = exponentials.fold("sum", np.int64)
    if op.log:
        logarithm = total.cast(np.float64).apply("mul", 2.0**-30).apply("log")
        return from_real(
            distance.cast(np.float64).apply("mul", -op.beta * source.scale).apply("sub", logarithm), output
        )
    factor = total.cast(F32).apply("mul", output.scale).apply("reciprocal")
    return from_steps(exponentials.cast(F32).apply("mul", factor), output)


@lowers(Normalize, "leader")
def normalize(context: Context, op: Normalize, layer: Layer) -> Lazy:
    (x,) = layer.inputs
    term, count = to_real(load(context.view(x)), x.info), x.shape[-1]
    if op.center:
        # Measured from the first element, the mean of a row that lies far from zero keeps its low digits.
        term = term.apply("sub", to_real(load(context.view(x).along(x.rank - 1, slice(1))), x.info))
        term = term.apply("sub", _row_sum(term, count).apply("div", count))
    variance = _row_sum(term.apply("square"), count).apply("div", count)
    return from_real(term.apply("mul", variance.apply("add", op.epsilon).apply("rsqrt")), layer.outputs[0].info)
