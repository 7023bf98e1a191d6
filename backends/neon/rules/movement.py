"""Layers that rearrange elements. Most are only a new view."""

import numpy as np

from armlet.backends.neon.lowering.context import Context
from armlet.backends.neon.lowering.destinations import parts_of
from armlet.backends.neon.lowering.mapping import copy, reshaped
from armlet.backends.neon.lowering.table import lowers
from armlet.backends.neon.lowering.views import View
from armlet.graph import Layer
from armlet.ops.movement import BroadcastTo, Concat, Pad, Rank, Reshape, Shape, StridedSlice, Transpose

_MOST_REPEATS = 64


@lowers(Shape)
@lowers(Rank)
def describe(context: Context, op: Shape | Rank, layer: Layer) -> None:
    (x,), (output,) = layer.inputs, layer.outputs
    context.views[output] = View.of(np.array(x.rank if isinstance(op, Rank) else x.shape, output.dtype))


@lowers(Reshape)
def reshape(context: Context, op: Reshape, layer: Layer) -> None:
    (x,), (output,) = layer.inputs, layer.outputs
    view, destination = context.view(x), context.destinations.get(x)
    if view.try_reshape(output.shape) is None and output in context.destinations and destination is not None:
        copy(context, view, destination)  # it has to move anyway, so it goes straight to where it is wanted
        view = destination
    context.views[output] = reshaped(context, view, output.shape)


@lowers(Transpose)
def transpose(context: Context, op: Transpose, layer: Layer) -> None:
    context.views[layer.outputs[0]] = context.view(layer.inputs[0]).transpose(op.permutation)


@lowers(StridedSlice)
def strided_slice(context: Context, op: StridedSlice, layer: Layer) -> None:
    context.views[layer.outputs[0]] = context.view(layer.inputs[0]).select(op.index(layer.inputs[0].shape))


@lowers(BroadcastTo)
def broadcast_to(context: Context, op: BroadcastTo, layer: Layer) -> None:
    context.views[layer.outputs[0]] = context.view(layer.inputs[0]).broadcast_to(layer.outputs[0].shape)


@lowers(Concat)
def concat(context: Context, op: Concat, layer: Layer) -> None:
    for x, part in zip(layer.inputs, parts_of(layer, context.output(layer.outputs[0], lambda view: True)), strict=True):
        copy(context, context.view(x), part)


def _declines_pad(op: Pad, layer: Layer) -> str | None:
    """Each repeat of the data is a step of its own."""
    repeats = any(max(pair) > _MOST_REPEATS * n for n, pair in zip(layer.inputs[0].shape, op.pads, strict=True))
    return "its padding repeats the data too often" if repeats and op.mode not in ("constant", "edge") else None


@lowers(Pad, declines=_declines_pad)
def pad(context: Context, op: Pad, layer: Layer) -> None:
    (x,), whole = layer.inputs, context.output(layer.outputs[0], lambda view: True)
    copy(context, context.view(x), parts_of(layer, whole)[0])
    value = View.of(op.stored_value(x.info))
    # From the last axis to the first, so that each border is made from cells that are finished.
    for axis in reversed(range(x.rank)):
        extent, (before, after) = x.shape[axis], op.pads[axis]
        slab = whole.select([slice(pair[0], pair[0] + n) for n, pair in zip(x.shape[:axis], op.pads, strict=False)])
        for start, stop in ((0, before), (before + extent, before + extent + after)):
            if op.mode == "constant":
                copy(context, value, slab.along(axis, slice(start, stop)))
            elif start < stop:
                sources = np.pad(np.arange(extent) + before, (before, after), op.mode)  # type: ignore[call-overload]
                for first, last, step in _runs(sources[start:stop].tolist()):
                    origin = int(sources[start + first])
                    run = slab.along(axis, slice(origin, None, step) if step else slice(origin, origin + 1))
                    copy(
                        context,
                        run.along(axis, slice(last - first)),
                        slab.along(axis, slice(start + first, start + last)),
                    )


def _runs(values: list[int]) -> list[tuple[int, int, int]]:
    """(first, last, step) of the stretches in which the values change evenly."""
    runs, first = [], 0
    while first < len(values):
        step, last = values[first + 1] - values[first] if first + 1 < len(values) else 0, first + 1
        while last < len(values) and values[last] - values[last - 1] == step:
            last += 1
        runs.append((first, last, step))
        first = last
    return runs
