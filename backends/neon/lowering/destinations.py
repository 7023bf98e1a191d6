"""Deciding where tensors are written, so that concatenations, pads and outputs need no copy."""

from armlet import ops
from armlet.backends.neon.lowering.context import Context
from armlet.backends.neon.lowering.views import View
from armlet.graph import Graph, Layer
from armlet.graph.tensor import inverse, normalize_axes


def parts_of(layer: Layer, whole: View) -> list[View]:
    """Where each input of a Concat, or the input of a Pad, lies in its output."""
    op = layer.op
    if isinstance(op, ops.Pad):
        extents = layer.inputs[0].shape
        return [whole.select([slice(before, before + n) for n, (before, _) in zip(extents, op.pads, strict=True)])]
    assert isinstance(op, ops.Concat)
    axis, parts, start = op.axis % len(whole.shape), [], 0
    for x in layer.inputs:
        parts.append(whole.along(axis, slice(start, start + x.shape[axis])))
        start += x.shape[axis]
    return parts


def find_destinations(context: Context, graph: Graph) -> None:
    """From the outputs back, let a tensor be written where a later layer would only have copied it to."""
    consumers, destinations = graph.consumers(), context.destinations
    for layer in reversed(graph.layers):
        op, output = layer.op, layer.outputs[0]
        places: list[View | None] = []
        if isinstance(op, ops.Concat | ops.Pad):
            if output not in destinations or (
                not destinations[output].is_dense and destinations[output].channel_stride != 1
            ):
                destinations[output] = View.new(output.shape, output.dtype)
            places += parts_of(layer, destinations[output])
        elif output in destinations and isinstance(op, ops.Reshape):
            places.append(destinations[output].try_reshape(layer.inputs[0].shape))
        elif output in destinations and isinstance(op, ops.Transpose):
            places.append(destinations[output].transpose(inverse(normalize_axes(op.permutation, output.rank))))
        elif (
            output in destinations
            and isinstance(op, ops.Reinterpret)
            and bool not in (output.dtype, layer.inputs[0].dtype)
        ):
            places.append(destinations[output].as_type(layer.inputs[0].dtype))
        elif output in destinations and isinstance(op, ops.UpdateSlice) and len(consumers[layer.inputs[0]]) == 1:
            places.append(destinations[output])
        for x, place in zip(layer.inputs, places, strict=False):
            # Any other reader would have to copy it back out of a place that is not dense.
            if place is not None and x not in destinations and (place.is_dense or len(consumers[x]) == 1):
                destinations[x] = place
