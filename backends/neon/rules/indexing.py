"""Gathers and scatters."""

import math
from collections.abc import Sequence

import numpy as np

from armlet.backends.neon.kernels.control import Point
from armlet.backends.neon.kernels.movement import Gathering, Locating
from armlet.backends.neon.lowering.context import STATUS, Context, Fixed
from armlet.backends.neon.lowering.graph import new_slot
from armlet.backends.neon.lowering.mapping import compute, copy, dense
from armlet.backends.neon.lowering.table import lowers, uncomputable
from armlet.backends.neon.lowering.terms import load
from armlet.backends.neon.lowering.views import Buffer, View
from armlet.backends.neon.rules.embedding import emit_tied_embedding
from armlet.graph import Layer, Tensor
from armlet.graph.formulas import Table
from armlet.graph.sizes import same
from armlet.ops.indexing import (
    Append,
    Coordinates,
    DynamicSlice,
    Gather,
    GatherND,
    Overwrite,
    ScatterElements,
    ScatterND,
    UpdateSlice,
)


@lowers(Gather, declines=uncomputable)
@lowers(GatherND, declines=uncomputable)
def gather(context: Context, op: Gather | GatherND, layer: Layer) -> None:
    if isinstance(op, Gather) and emit_tied_embedding(context, op, layer):
        return
    (x, indices), (y,) = map(context.view, layer.inputs), layer.outputs
    if isinstance(op, Gather) and same(indices.size, 1) and indices.buffer.value is None and x.shape[op.axis]:
        axis = op.axis % len(x.shape)
        context.views[y] = moved(context, x, axis, 1, indices, op.from_end).reshape(y.shape)
        return
    x, indices = dense(context, x), dense(context, indices)
    emit_gathering(context, op, x, indices, context.output(layer.outputs[0]))


def moved(context: Context, x: View, axis: int, length: int, index: View, from_end: bool = False) -> View:
    """A view of `length` cells along an axis, from where `index` says as the program runs. Nothing is copied."""
    slot, high = new_slot(context), x.shape[axis] - length
    low = -x.shape[axis] if from_end else 0
    fields = {
        "x": x.as_type(f"u{x.dtype.itemsize}"),
        "stride": x.strides[axis],
        "index": index,
        "low": low,
        "high": high,
    }
    fields |= {"slot": slot, "status": STATUS, "failure": context.index_failure((low, high))}
    context.emit(Point(), fields, 1, 0)
    context.calls[-1].jump = len(context.calls)  # it goes nowhere, but other threads must see the new address
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return View(Buffer(math.prod(shape) * x.dtype.itemsize, slot, parent=x.buffer), x.dtype, shape, x.strides)


def _window(context: Context, x: View, axes: Sequence[int], shape: Sequence[int], starts: Sequence[Tensor]) -> View:
    for axis, start in zip(axes, starts, strict=True):
        x = moved(context, x, axis % len(shape), shape[axis], context.view(start))
    return x


@lowers(DynamicSlice, declines=uncomputable)
def dynamic_slice(context: Context, op: DynamicSlice, layer: Layer) -> None:
    x, *starts = layer.inputs
    context.views[layer.outputs[0]] = _window(context, context.view(x), op.axes, op.shape, starts)


@lowers(UpdateSlice, declines=uncomputable)
def update_slice(context: Context, op: UpdateSlice, layer: Layer) -> None:
    (x, update, *starts), output = layer.inputs, context.output(layer.outputs[0])
    copy(context, context.view(x), output)
    copy(context, context.view(update), _window(context, output, op.axes, update.shape, starts))


@lowers(Append, declines=uncomputable)
def append(context: Context, op: Append, layer: Layer) -> None:
    state, rows = layer.inputs
    copy(context, context.view(rows), context.output(layer.outputs[0]).along(0, slice(state.shape[0], None)))


@lowers(Overwrite, declines=uncomputable)
def overwrite(context: Context, op: Overwrite, layer: Layer) -> None:
    (_, update, *starts), (output, lost, place) = layer.inputs, map(context.output, layer.outputs)
    window = _window(context, output, op.axes, update.shape, starts)
    copy(context, window, lost)
    for i, start in enumerate(starts):
        compute(context, load(context.view(start).reshape([1])).cast(np.int64), place.along(0, slice(i, i + 1)))
    copy(context, context.view(update), window)


@lowers(Coordinates)
def coordinates(context: Context, op: Coordinates, layer: Layer) -> None:
    x, y = dense(context, context.view(layer.inputs[0])), context.output(layer.outputs[0])
    fields = {"x": x, "size": x.size, "y": y, "count": op.count, "rank": len(x.shape)}
    context.emit(Locating(), fields | {"extents": context.table(Table(1, x.shape))}, 1, x.size // 8 + 10 * y.size)


def _declines_scatter(op: ScatterND | ScatterElements, layer: Layer) -> str | None:
    x = layer.inputs[0]
    if op.function != "update" and (x.quantization or x.dtype in (bool, np.float16)):
        return f"it scatters by {op.function} only plain numbers, and no float16"
    return uncomputable(op, layer)


@lowers(ScatterND, declines=_declines_scatter)
def scatter(context: Context, op: ScatterND, layer: Layer) -> None:
    indices, updates = (dense(context, context.view(tensor)) for tensor in layer.inputs[1:])
    output = context.output(layer.outputs[0])
    copy(context, context.view(layer.inputs[0]), output)
    emit_gathering(context, GatherND(from_end=op.from_end), output, indices, updates, op.function)


@lowers(ScatterElements, declines=_declines_scatter)
def scatter_elements(context: Context, op: ScatterElements, layer: Layer) -> None:
    (x, indices, updates), output = map(context.view, layer.inputs), context.output(layer.outputs[0])
    copy(context, x, output)
    if not updates.size:
        return
    # Exporters write `x[rows] = y` with the rows broadcast, and then one index moves a whole stretch.
    axis = op.axis % len(x.shape)
    while len(indices.shape) > axis + 1 and same(indices.strides[-1], 0):
        indices = indices.along(len(indices.shape) - 1, 0)
    indices, updates, parts = dense(context, indices), dense(context, updates), math.prod(indices.shape[axis + 1 :])
    output = output._replace(shape=(*x.shape[: axis + 1], *x.shape[len(indices.shape) :]))
    emit_gathering(context, Gather(axis, batch_dims=axis), output, indices, updates, op.function, parts)


def emit_gathering(
    context: Context, op: Gather | GatherND, x: View, indices: View, y: View, scatters: str = "", parts: int = 1
) -> None:
    """All three are dense. `scatters` is a function of `ScatterND`, by which y goes into x instead.

    With `parts`, that many indices in a row each move their own part of a slice, and x is shaped as if it had one.
    """
    if isinstance(op, Gather):
        axis, depth, index_shape = op.axis % len(x.shape), 1, indices.shape[op.batch_dims :]
    else:
        axis, depth, index_shape = op.batch_dims, indices.shape[-1], indices.shape[op.batch_dims : -1]
    extents, inner, count = x.shape[axis : axis + depth], math.prod(x.shape[axis + depth :]), math.prod(index_shape)
    bits = f"u{x.dtype.itemsize}" if scatters in ("", "update") else x.dtype
    fields = {
        "x": x.as_type(bits),
        "y": y.as_type(bits),
        "indices": indices,
        "extents": context.table(Table(1, (*extents, 0))),
        "depth": Fixed(depth),
        "inner": context.size(inner),
        "parts": context.size(parts),
        "count": count,
        "outer_per_batch": math.prod(x.shape[op.batch_dims : axis]),
        "status": STATUS,
        "failure": context.index_failure(*((-n if op.from_end else 0, n - 1) for n in extents)),
    }
    tasks = math.prod(x.shape[:axis]) * count
    grain = count if scatters else 1  # of two updates to one place the later must win, so one thread does both
    context.emit(Gathering(op.from_end, scatters), fields, tasks, tasks * (96 + inner * x.dtype.itemsize) // 32, grain)
