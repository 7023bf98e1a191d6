"""Pooling, and the reductions that combine whole rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from armlet.backends.neon.kernels.pooling import ROWS_AT_ONCE, Pooling
from armlet.backends.neon.lowering.context import Context, Fixed
from armlet.backends.neon.lowering.mapping import dense
from armlet.backends.neon.lowering.table import lowers, uncomputable
from armlet.backends.neon.lowering.terms import (
    F32,
    Epilogue,
    Lazy,
    Term,
    as_term,
    from_real,
    from_steps,
    load,
    rescale,
    result,
    to_real,
)
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.lowering.walk import walk
from armlet.backends.neon.rules.patches import mostly_padding
from armlet.graph import Layer
from armlet.graph.formulas import Table
from armlet.graph.quantization import multiplier
from armlet.graph.sizes import at_most, clamped, hint, is_symbolic, maximum, same
from armlet.graph.tensor import TensorInfo
from armlet.host.memory import aligned
from armlet.ops.window import Pool, WindowAxis, always_covers_data

_LONGEST_FLOAT32_SUM = 1 << 14


Counts = Any
"""A number or size, or an array or term that broadcasts against a layer's output."""


class Combination(NamedTuple):
    function: str
    dtype: np.dtype
    squared: bool = False
    zero_point: int = 0


def widened(dtype: np.dtype, function: str, in_turn: int) -> np.dtype:
    """The type for combining that many numbers one after another: float32 would lose the later terms of a long sum."""
    loses = dtype == F32 and function in ("sum", "prod") and in_turn > _LONGEST_FLOAT32_SUM
    return np.dtype(np.float64) if loses else dtype


def accumulator(info: TensorInfo, function: str, count: int, squared: bool = False) -> np.dtype:
    """A type that combines `count` elements: exactly, if they are quantised."""
    if info.dtype.kind == "f":
        return np.promote_types(info.dtype, F32)
    if function in ("max", "min"):
        return info.dtype
    if not info.quantization:
        return np.dtype(np.uint64 if info.dtype.kind == "u" else np.int64)
    return np.dtype(np.int32 if count << 8 * info.dtype.itemsize * (1 + squared) < 2**31 else np.int64)


def extreme_as(term: Term, source: TensorInfo, output: TensorInfo) -> Lazy:
    """A maximum or minimum of stored values, as the output."""
    if (source.dtype, source.quantization) == (output.dtype, output.quantization):
        return term.cast(output.dtype)
    return from_real(to_real(term, source), output)


def average_as(total: Term, source: TensorInfo, output: TensorInfo, cells: Counts, divisor: Counts, most: int) -> Lazy:
    """The sum of `cells` stored values, of which there are at most `most`, over `divisor`, as the output."""
    if not source.quantization:
        is_one = isinstance(divisor, int | np.ndarray) and np.all(divisor == 1)
        return from_real(total if is_one else total.apply("div", _typed(divisor, total.dtype)), output)
    if source.zero_point:
        is_term = isinstance(cells, Term)
        zeros = _typed(cells, total.dtype).apply("mul", source.zero_point) if is_term else cells * source.zero_point
        total = total.apply("sub", zeros)
    factor = multiplier(output, source)[0]
    if isinstance(divisor, int | np.ndarray) and not is_symbolic(most):
        return rescale(total, factor / np.asarray(divisor, F32), output, float(most) * 256.0**source.dtype.itemsize)
    return from_steps(total.cast(F32).apply("mul", as_term(factor, F32).apply("div", _typed(divisor, F32))), output)


def _typed(counts: Counts, dtype: np.dtype) -> Term:
    return as_term(counts, dtype).cast(dtype)


def emit_pooling(
    context: Context,
    epilogue: Epilogue,
    x: View,
    how: Combination,
    outer: Sequence[tuple[int, int]],
    place: Callable[..., list[int]],
    across: WindowAxis,
    channels: int,
) -> None:
    """The epilogue is [*rows, pixels, channels]. `outer` has the window's extent and stride on each axis but the last.

    `place` maps a row's position to its start in x, and its count along each of those.
    """
    pixel_stride, channel_stride = across.stride * channels, 1
    merged = [view.try_reshape([*view.shape[:-2], 1, across.output * channels]) for view in epilogue.views]
    flat = [view for view in merged if view and view.channel_stride in (0, 1)]
    if (channels == 1 or across.stride == 1) and len(flat) == len(merged):  # the lanes can run across pixels too
        epilogue, channel_stride = epilogue._replace(views=flat), across.stride
    plan = walk(context, epilogue, own_columns=lambda at, offsets: [*offsets, *place(*at)], keep_rows=True)
    after = maximum(across.reach - across.before - across.size, 0)
    overrun = 4 * context.target.lanes * channel_stride + context.target.vector_bytes
    line_stride = aligned((across.before + across.size + after) * channels + overrun)
    lines = clamped(context.target.l1_bytes // 2 // (line_stride * how.dtype.itemsize), 1, 16)
    (line,) = context.scratch((lines * line_stride, how.dtype))
    fields = {
        **plan.fields,
        "x": x,
        **{f"outer_stride{i}": stride for i, (_, stride) in enumerate(outer)},
        "at_once": max(ROWS_AT_ONCE // hint(maximum(math.prod(extent for extent, _ in outer[1:]), 1)), 1),
        "line": line,
        "lines": lines,
        "line_stride": line_stride,
        "size": context.size(across.size * channels),
        "before": context.size(across.before * channels),
        "after": context.size(after * channels),
        "window": context.size(across.window),
        "pixel_stride": pixel_stride,
        "channel_stride": Fixed(channel_stride),
        "tap_stride": context.size(across.dilation * channels),
        "zero_point": how.zero_point,
    }
    cells = plan.rows * (math.prod(extent for extent, _ in outer) * across.size + across.output * (across.window + 2))
    cycles = cells * channels * how.dtype.itemsize // context.target.vector_bytes
    context.emit(
        Pooling(how.function, how.dtype.name, how.squared, plan.expression, len(outer)), fields, plan.rows, cycles
    )


def _counts(context: Context, axes: Sequence[WindowAxis], op: Pool, with_padding: bool) -> Counts:
    """The cells in each window. An axis along which that is even keeps an extent of 1."""
    even, uneven = 1, list[Counts]()
    for position, axis in enumerate(axes):
        shape = [-1, *[1] * (len(axes) - position - op.channels_first)]
        padding = (axis.before, axis.after) if with_padding else (0, 0)
        if same(axis.before, padding[0]) and at_most(axis.reach, sum(padding) + axis.size):
            even *= axis.window
        elif is_symbolic(*axis):
            table = Table.of([axis.output], lambda window, axis=axis: [axis.cell_count(window, with_padding)])  # type: ignore[misc]
            uneven.append(load(context.table(table).reshape([axis.output, *shape[1:]])).cast(np.int32))
        else:
            counts = axis.cell_counts(with_padding)
            uneven.append((counts[:1] if (counts == counts[0]).all() else counts).reshape(shape))
    if not uneven or not (is_symbolic(even) or any(isinstance(x, Term) for x in uneven)):
        return math.prod(uneven, start=even)
    return functools.reduce(lambda total, x: total.apply("mul", x), uneven, as_term(even, np.int32))


def _declines(op: Pool, layer: Layer) -> str | None:
    return mostly_padding(op.axes(layer.inputs[0].info)) or uncomputable(op, layer)


@lowers(Pool, "leader", _declines)
def pool(context: Context, op: Pool, layer: Layer) -> Lazy:
    source, output = layer.inputs[0].info, layer.outputs[0].info
    axes = op.axes(source)
    cells, divisor = _counts(context, axes, op, False), _counts(context, axes, op, op.count_padding)
    if not is_symbolic(divisor):
        divisor = divisor.apply("at_least", 1) if isinstance(divisor, Term) else np.maximum(divisor, 1)
    function, squared = "max" if op.function == "max" else "sum", op.function == "l2"
    dtype = accumulator(source, function, math.prod(axis.window for axis in axes), squared)
    wide = widened(dtype, function, maximum(math.prod(axis.window for axis in axes[:-1]), axes[-1].window))

    def emit(epilogue: Epilogue) -> None:
        x, leading = dense(context, context.view(layer.inputs[0])), source.shape[: 2 if op.channels_first else 1]
        if op.channels_first:
            epilogue = epilogue.rearranged(lambda view: view.reshape([*view.shape, 1]))
        how, channels = Combination(function, wide, squared, source.zero_point), epilogue.views[0].shape[-1]
        down = list(zip(axes[:-1], x.strides[len(leading) :], strict=False))

        def place(*position: int) -> list[int]:
            start, counts = sum(i * stride for i, stride in zip(position[: len(leading)], x.strides, strict=False)), []
            for i, (axis, stride) in zip(position[len(leading) :], down, strict=True):
                first, end = axis.tap_bounds(i)
                start += (i * axis.stride - axis.before + first * axis.dilation) * stride
                counts.append(end - first)
            return [start, *(counts or [1])]

        outer = [(axis.window, axis.dilation * stride) for axis, stride in down] or [(1, 0)]
        emit_pooling(context, epilogue, x, how, outer, place, axes[-1], channels)

    total = result(wide, emit).cast(dtype)
    if op.function == "max":
        if not (always_covers_data(axes) if isinstance(cells, Term) else is_symbolic(cells) or np.all(cells)):
            covers = _typed(cells, np.dtype(np.int32)).apply("greater", 0, dtype=bool)
            total = covers.apply("where", total, as_term(source.zero_point, dtype), dtype=dtype)
        return extreme_as(total, source, output)
    if not squared:
        return average_as(total, source, output, cells, divisor, math.prod(axis.window for axis in axes))
    total = total.cast(F32) if source.quantization else total
    root = total.apply("div", _typed(divisor, total.dtype)).apply("sqrt")
    return rescale(root, multiplier(output, source), output) if source.quantization else from_real(root, output)
