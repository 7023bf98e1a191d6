"""Pooling, and the reductions that combine whole rows."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from armlet.backends.neon.kernels.pooling import Pooling
from armlet.backends.neon.lowering.context import Context, Fixed
from armlet.backends.neon.lowering.mapping import dense
from armlet.backends.neon.lowering.table import lowers, uncomputable
from armlet.backends.neon.lowering.terms import F32, Epilogue, Lazy, Term, from_real, load, rescale, result, to_real
from armlet.backends.neon.lowering.views import View, offset_table
from armlet.backends.neon.lowering.walk import walk
from armlet.backends.neon.rules.patches import mostly_padding
from armlet.graph import Layer
from armlet.graph.quantization import multiplier
from armlet.graph.tensor import TensorInfo
from armlet.host.memory import aligned
from armlet.ops.window import Pool, WindowAxis

_LONGEST_FLOAT32_SUM = 1 << 14
_MOST_LISTED_TAPS = 1 << 22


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


def average_as(total: Term, source: TensorInfo, output: TensorInfo, cells: np.ndarray, divisor: np.ndarray) -> Lazy:
    """The sum of `cells` stored values over `divisor`, as the output."""
    if not source.quantization:
        return from_real(total if (divisor == 1).all() else total.apply("div", divisor), output)
    total = total.apply("sub", cells * source.zero_point) if source.zero_point else total
    bound = float(cells.max(initial=0)) * 256.0**source.dtype.itemsize
    return rescale(total, multiplier(output, source)[0] / divisor.astype(F32), output, bound)


def emit_pooling(
    context: Context,
    epilogue: Epilogue,
    x: View,
    how: Combination,
    rows: np.ndarray,
    taps: np.ndarray,
    across: WindowAxis,
    channels: int,
) -> None:
    """The epilogue is [*rows, pixels, channels]. `rows` and `taps` are as the kernel takes them."""
    pixel_stride, channel_stride = across.stride * channels, 1
    merged = [view.try_reshape([*view.shape[:-2], 1, across.output * channels]) for view in epilogue.views]
    flat = [view for view in merged if view and view.channel_stride in (0, 1)]
    if (channels == 1 or across.stride == 1) and len(flat) == len(merged):  # the lanes can run across pixels too
        epilogue, channel_stride = epilogue._replace(views=flat), across.stride
    plan = walk(context, epilogue, own_columns=rows, keep_rows=True)
    after = max(across.reach - across.before - across.size, 0)
    overrun = 4 * context.target.lanes * channel_stride + context.target.vector_bytes
    line_stride = aligned((across.before + across.size + after) * channels + overrun)
    lines = max(1, min(16, context.target.l1_bytes // 2 // (line_stride * how.dtype.itemsize)))
    (line,) = context.scratch((lines * line_stride, how.dtype))
    fields = {
        **plan.fields,
        "x": x,
        "taps": np.append(taps, 0),
        "line": line,
        "lines": lines,
        "line_stride": line_stride,
        "size": context.size(across.size * channels),
        "before": context.size(across.before * channels),
        "after": context.size(after * channels),
        "window": context.size(across.window) if 1 < across.window == across.size else Fixed(across.window),
        "pixel_stride": pixel_stride,
        "channel_stride": Fixed(channel_stride),
        "tap_stride": context.size(across.dilation * channels),
        "zero_point": how.zero_point,
    }
    cells = int((rows[:, 2] - rows[:, 1]).sum()) * across.size + len(rows) * across.output * (across.window + 2)
    cycles = cells * channels * how.dtype.itemsize / context.target.vector_bytes
    context.emit(Pooling(how.function, how.dtype.name, how.squared, plan.expression), fields, len(rows), cycles)


def _window_rows(leading: Sequence[int], axes: Sequence[WindowAxis], x: View) -> tuple[np.ndarray, np.ndarray]:
    """The kernel's table of rows and list of taps. Windows that are cut off in the same way share their taps."""
    strides = x.strides[len(leading) :]
    starts, patterns, kinds = [], [], []
    for axis, stride in zip(axes, strides, strict=False):
        origins = np.arange(axis.output) * axis.stride - axis.before
        first, last = axis.tap_bounds()
        counts, kind = np.unique(last - first, return_inverse=True)
        starts.append((origins + first * axis.dilation) * stride)
        patterns.append(counts.tolist())
        kinds.append(kind)
    steps = [[axis.dilation * stride for axis, stride in zip(axes, strides, strict=False)]]
    lists = [
        offset_table([counts[i] for counts, i in zip(patterns, choice, strict=True)], steps)[:, 0]
        for choice in np.ndindex(*map(len, patterns))
    ]
    ends = np.cumsum([0, *map(len, lists)])
    which: np.ndarray = np.zeros((), np.int64)
    start = offset_table(leading, [x.strides])[:, 0]
    for counts, kind, offsets in zip(patterns, kinds, starts, strict=True):
        which, start = np.add.outer(which * len(counts), kind), np.add.outer(start, offsets)
    which = np.broadcast_to(which, start.shape).ravel()
    return np.column_stack([start.ravel(), ends[which], ends[which + 1]]), np.concatenate(lists)


def _spread(counts: Sequence[np.ndarray], channels_first: bool) -> np.ndarray:
    """Each axis's counts multiplied together, to broadcast against the output. An even axis keeps extent 1."""
    product = functools.reduce(np.multiply.outer, [c[:1] if (c == c[0]).all() else c for c in counts])
    return product if channels_first else product[..., None]


def _declines(op: Pool, layer: Layer) -> str | None:
    x = layer.inputs[0].info
    axes = op.axes(x)
    if reason := mostly_padding(axes) or uncomputable(op, layer):
        return reason
    listed = math.prod(int(np.unique(axis.cell_counts()).sum()) for axis in axes[:-1])
    return "its windows are cut off in too many ways" if listed > max(_MOST_LISTED_TAPS, x.size) else None


@lowers(Pool, "leader", _declines)
def pool(context: Context, op: Pool, layer: Layer) -> Lazy:
    source, output = layer.inputs[0].info, layer.outputs[0].info
    axes = op.axes(source)
    cells = _spread([axis.cell_counts() for axis in axes], op.channels_first)
    divisor = np.maximum(_spread([axis.cell_counts(op.count_padding) for axis in axes], op.channels_first), 1)
    function, squared = "max" if op.function == "max" else "sum", op.function == "l2"
    dtype = accumulator(source, function, math.prod(axis.window for axis in axes), squared)
    wide = widened(dtype, function, max(math.prod(axis.window for axis in axes[:-1]), axes[-1].window))

    def emit(epilogue: Epilogue) -> None:
        x, leading = dense(context, context.view(layer.inputs[0])), source.shape[: 2 if op.channels_first else 1]
        if op.channels_first:
            epilogue = epilogue.rearranged(lambda view: view.reshape([*view.shape, 1]))
        how, channels = Combination(function, wide, squared, source.zero_point), epilogue.views[0].shape[-1]
        emit_pooling(context, epilogue, x, how, *_window_rows(leading, axes[:-1], x), axes[-1], channels)

    total = result(wide, emit).cast(dtype)
    if op.function == "max":
        if not cells.all():
            total = load(View.of(cells > 0)).apply(
                "where", total, load(View.of(np.array(source.zero_point, dtype))), dtype=dtype
            )
        return extreme_as(total, source, output)
    if not squared:
        return average_as(total, source, output, cells, divisor)
    root = (total.cast(F32) if source.quantization else total).apply("div", divisor).apply("sqrt")
    return rescale(root, multiplier(output, source), output) if source.quantization else from_real(root, output)
