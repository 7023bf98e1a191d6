"""Runs layers that treat every pixel alike on as few pixels as possible."""

import numpy as np

from armlet import ops
from armlet.graph import Layer, Tensor
from armlet.graph.sizes import hint, same
from armlet.passes.rewriter import Rewriter, rule

_WORTHWHILE_RATIO = 2


def _is_pointwise(layer: Layer) -> bool:
    """Whether each output pixel, a run along the last axis, comes from the same pixel of the first input alone."""
    op, (x, *parameters) = layer.op, layer.inputs
    if not same(x.shape[:-1], layer.outputs[0].shape[:-1]) or any(p.value is None for p in parameters):
        return False
    if isinstance(op, ops.Conv):
        return all((a.window, a.stride, a.before) == (1, 1, 0) for a in op.axes(x.info, parameters[0].info))
    if isinstance(op, ops.MatMul):
        return parameters[0].rank == 2
    return x.rank > 0 and all(p.rank <= x.rank and max(p.shape[:-1], default=1) == 1 for p in parameters)


def _picks_whole_pixels(layer: Layer) -> bool:
    op, x = layer.op, layer.inputs[0]
    if isinstance(op, ops.Gather):
        return op.axis % x.rank < x.rank - 1
    if isinstance(op, ops.GatherND):
        return op.batch_dims + layer.inputs[1].shape[-1] < x.rank
    assert isinstance(op, ops.StridedSlice)
    last = op.index(x.shape)[-1]  # it must take every channel however many there are
    return isinstance(last, slice) and not last.start and last.stop is None and last.step in (None, 1)


@rule("Gather GatherND StridedSlice")
def pick_before_computing(net: Rewriter, layer: Layer) -> Tensor | None:
    """A head that is read at a few places, such as key points or the last token, is computed only there."""
    (x, *indices), (output,) = layer.inputs, layer.outputs
    inner = net.private_producer(x, "Conv MatMul Normalize Elementwise")
    if not inner or hint(output.info.size) * _WORTHWHILE_RATIO > hint(x.info.size):
        return None
    if not _is_pointwise(inner) or not _picks_whole_pixels(layer):
        return None
    picked = net.redo(layer, inner.inputs[0], *indices)
    rows = net.reshape(picked, (*[1] * (x.rank - 2), -1, picked.shape[-1]))
    return net.reshape(net.redo(inner, rows, *inner.inputs[1:]), output.shape)


def _enlargement(net: Rewriter, x: Tensor, filters: int) -> Layer | None:
    """The float interpolation that gives x, if mixing its channels into this many is cheaper before it than after."""
    inner = net.private_producer(x, "Resample")
    if not inner or not isinstance(op := inner.op, ops.Resample):
        return None
    source = inner.inputs[0]
    if x.dtype != np.float32 or source.dtype != x.dtype or any(axis % x.rank == x.rank - 1 for axis in op.axes):
        return None
    keeps_bias = all(np.allclose(weights.sum(1), 1, rtol=0, atol=1e-6) for weights in op.weights)
    is_cheaper = hint(source.info.size) * _WORTHWHILE_RATIO <= hint(x.info.size) and filters <= x.shape[-1]
    return inner if keeps_bias and is_cheaper else None


@rule("Conv")
def mix_before_enlarging(net: Rewriter, layer: Layer) -> Tensor | None:
    """A 1x1 convolution commutes with interpolation."""
    x, *parameters = layer.inputs
    inner = _enlargement(net, x, layer.outputs[0].shape[-1])
    if not inner or not _is_pointwise(layer):
        return None
    return net.redo(inner, net.redo(layer, inner.inputs[0], *parameters), *inner.inputs[1:])


@rule("Conv")
def mix_enlarged_part_apart(net: Rewriter, layer: Layer) -> Tensor | None:
    """A 1x1 convolution of a concatenation is a sum over its parts, of which an enlarged one can be mixed small."""
    op, (x, weights, *bias) = layer.op, layer.inputs
    concat = net.private_producer(x, "Concat")
    assert isinstance(op, ops.Conv)
    if not concat or op.groups > 1 or not net.is_private(weights) or not _is_pointwise(layer):
        return None
    if any(part.shape[:-1] != x.shape[:-1] or not part.shape[-1] for part in concat.inputs):
        return None
    start = 0
    for index, part in enumerate(concat.inputs):
        cells = range(start, start := start + part.shape[-1])
        if _enlargement(net, part, weights.shape[0]):
            others = net.redo(concat, *concat.inputs[:index], *concat.inputs[index + 1 :])
            small = net.redo(layer, part, net.along(weights, -1, slice(cells.start, cells.stop)), *bias)
            return net.add(
                net.redo(layer, others, net.gather(weights, np.delete(np.arange(x.shape[-1]), cells), -1)), small
            )
    return None
