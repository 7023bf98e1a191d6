"""Getting a convolution's input ready: in the type that its arithmetic takes, and padded."""

import math
from collections.abc import Sequence

import numpy as np

from armlet.backends.neon.kernels.elementwise import PadRows
from armlet.backends.neon.lowering.context import Context, Rows
from armlet.backends.neon.lowering.mapping import dense, temporary
from armlet.backends.neon.lowering.terms import Term, flatten, literal
from armlet.backends.neon.lowering.views import View, offset_table
from armlet.backends.neon.lowering.walk import walk
from armlet.backends.neon.program import Band
from armlet.ops.window import WindowAxis


def mostly_padding(axes: Sequence[WindowAxis]) -> str | None:
    """Kernels store the padding that windows reach, so it must be in proportion to the data."""
    reached = math.prod(max(axis.reach, axis.before + axis.size, axis.stride) for axis in axes)
    in_proportion = reached <= 16 * math.prod(max(axis.size, axis.output) for axis in axes) + 2**16
    return None if in_proportion else "its windows lie almost wholly in padding"


def _as_input(view: View, dtype: str) -> Term:
    term = Term("load", view.dtype, source=view)
    if view.dtype != dtype and view.dtype.itemsize == np.dtype(dtype).itemsize == 1:
        return term.reinterpret(dtype).apply("xor", literal(-128, dtype))
    return term.cast(dtype)


def converted(context: Context, x: View, dtype: str, slack: bool) -> View:
    """x with contiguous channels, in the given type."""
    if x.dtype != dtype:
        return temporary(context, _as_input(x, dtype), x.shape)
    return x if x.channel_stride == 1 and (x.has_slack or not slack) else dense(context, x, slack)


def padded(context: Context, x: View, axes: Sequence[WindowAxis], dtype: str, zero_point: int) -> View:
    """A dense copy of x [batch, *spatial, channels] in the given type, with all the padding that the windows reach."""
    *outer, across = axes
    lines = x.try_reshape([*x.shape[:-2], x.shape[-2] * x.shape[-1]])
    x = x if lines and lines.channel_stride == 1 else dense(context, x)
    batch, channels = x.shape[0], x.shape[-1]
    extents = [max(axis.reach, axis.before + axis.size) for axis in axes]
    output = View.new([batch, *extents, channels], dtype)
    # Each padded row reads the nearest real one, or would if it were not all padding.
    cells = np.indices([batch, *extents[:-1]]).reshape(len(axes), -1).T - [0, *(axis.before for axis in outer)]
    nearest = np.clip(cells, 0, np.maximum(np.array(x.shape[:-2]) - 1, 0))
    is_padding = (cells != nearest).any(1) | (x.size == 0)
    starts, length = nearest @ np.array(x.strides[:-2]), across.size * channels
    # The padding is written on either side of this, so its offset counts even if it is empty and a slice's would not.
    body = output.reshape([len(cells), 1, extents[-1] * channels])
    body = body._replace(shape=(len(cells), 1, length), offset=across.before * channels)
    source = x._replace(shape=body.shape, strides=(0, 0, 1))
    plan = walk(
        context, flatten(_as_input(source, dtype), body, lambda view: view), own_columns=is_padding, keep_rows=True
    )
    table = plan.fields["offsets"]
    assert isinstance(table, np.ndarray)
    table[:, 1] = starts
    fields = {
        **plan.fields,
        "fill": np.array([zero_point], dtype),
        "before": context.size(across.before * channels),
        "after": context.size((extents[-1] - across.before - across.size) * channels),
    }
    lanes = 4 * context.target.vector_bytes // plan.expression.widest
    needs = (starts[:, None] + [0, length]) * x.dtype.itemsize
    rows = Rows(Band(1, output.nbytes // len(cells), needs), output, x) if len(axes) == 2 and x.is_dense else None
    context.emit(PadRows(plan.expression, lanes), fields, len(cells), output.nbytes / 32, rows=rows)
    return output


def window_rows(output: View, x: View, down: WindowAxis, tasks_per_row: int) -> Rows | None:
    """For a step that makes each row of `output` [batch, height, width, channels] from a window of the rows of x."""
    if len(x.shape) != 4 or not x.is_dense or not x.size:
        return None
    batch, height = x.shape[:2]
    tops = np.arange(down.output)[:, None] * down.stride - down.before
    within = np.clip(np.add(tops, [0, down.span]), [0, 1], [height - 1, height])
    needs = (np.arange(batch)[:, None, None] * height + within).reshape(-1, 2) * (x.nbytes // (batch * height))
    return Rows(Band(tasks_per_row, output.nbytes // len(needs), needs), output, x)


def runs_of(x: View, axes: Sequence[WindowAxis], depth: int) -> tuple[np.ndarray, int]:
    """The offsets of a window's contiguous stretches, in the order of its taps, and their length."""
    windows = [axis.window for axis in axes]
    strides = [axis.dilation * stride for axis, stride in zip(axes, x.strides[1:-1], strict=True)]
    if strides[-1] == depth:
        depth *= windows.pop()
    return offset_table(windows, [strides])[:, 0].reshape(math.prod(windows)), depth
