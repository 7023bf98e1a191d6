"""Moves transpositions later in the graph, until they meet their inverses.

A channels-first network arrives with one on each side of every convolution, and leaves with one at each end.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from armlet import ops
from armlet.graph import Layer, Tensor
from armlet.graph.sizes import hint, same
from armlet.graph.tensor import Shape, inverse
from armlet.passes.hints import Permutation, channels_last, permutation_of
from armlet.passes.movement import kept_cells, reorders, take
from armlet.passes.rewriter import Rewriter, rule

_WORTHWHILE_RATIO = 4
"""Operands may be transposed to match others that are this many times larger."""


def _widened(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _source(net: Rewriter, x: Tensor, rank: int) -> tuple[Shape, Permutation]:
    """The shape of what x is a transposition of, and the permutation, both widened to `rank` axes."""
    if not (inner := net.producer(x, "Transpose")):
        return _widened(x.shape, rank), tuple(range(rank))
    added = rank - x.rank
    return _widened(inner.inputs[0].shape, rank), (*range(added), *(axis + added for axis in permutation_of(inner)))


def _is_reordered(net: Rewriter, x: Tensor) -> bool:
    return reorders(*_source(net, x, x.rank))


def _copied_elements(net: Rewriter, x: Tensor, order: Permutation) -> int:
    """How many elements have to move at run time, to have x in another order of axes."""
    shape, first = _source(net, x, len(order))
    return hint(x.info.size) if x.value is None and reorders(shape, [first[axis] for axis in order]) else 0


def _working_order(net: Rewriter, operands: Sequence[Tensor], shape: Shape) -> Permutation | None:
    """The order of axes that undoes the operands' transposition, if a result of this shape is best computed in it."""
    transposed = [x for x in operands if x.rank == len(shape) and net.producer(x, "Transpose")]
    if not transposed:
        return None
    lead = max(transposed, key=lambda x: (_is_reordered(net, x), hint(x.info.size)))
    order = inverse(_source(net, lead, lead.rank)[1])
    if net.wanted_order and not reorders(
        [shape[axis] for axis in order], [order.index(axis) for axis in net.wanted_order]
    ):
        return order
    saved = hint(lead.info.size) if _is_reordered(net, lead) else 0
    cost = sum(_copied_elements(net, x, order) for x in operands)
    return order if cost * _WORTHWHILE_RATIO <= saved and (saved or not reorders(shape, order)) else None


def _in_order(net: Rewriter, x: Tensor, order: Permutation) -> Tensor:
    return net.transpose(net.reshape(x, _widened(x.shape, len(order))), order)


@rule("Elementwise Cast Quantize Dequantize Reinterpret Concat")
def sink_through_operands(net: Rewriter, layer: Layer) -> Tensor | None:
    op = layer.op
    if not (order := _working_order(net, layer.inputs, layer.outputs[0].shape)):
        return None
    if isinstance(op, ops.Concat):
        op = ops.Concat(inverse(order)[op.axis])
    operands = [_in_order(net, x, order) if x.rank else x for x in layer.inputs]
    return net.transpose(net.redo(layer, *operands, op=op), inverse(order))


@rule("Elementwise")
def sink_shuffle(net: Rewriter, layer: Layer) -> Tensor | None:
    """A function that has moved before a shuffle's last reshape goes on to the layer before the shuffle."""
    is_alone = all(x.value is not None or net.private_producer(x, "Transpose") for x in layer.inputs)
    return sink_through_operands.rewrite(net, layer) if is_alone else None


@rule("Pad BroadcastTo Resample Softmax CumSum")
def sink_through_axes(net: Rewriter, layer: Layer) -> Tensor | None:
    """Layers that keep their rank, and name axes in their parameters."""
    op, (x, *tables), shape = layer.op, layer.inputs, layer.outputs[0].shape
    if not (order := _working_order(net, [x], shape)):
        return None
    place = inverse(order)
    if isinstance(op, ops.Pad):
        op = replace(op, pads=tuple(op.pads[axis] for axis in order))
    elif isinstance(op, ops.BroadcastTo):
        op = ops.BroadcastTo(tuple(shape[axis] for axis in order))
    elif isinstance(op, ops.Resample):
        op = replace(op, axes=tuple(place[axis] for axis in op.axes))
    else:
        assert isinstance(op, ops.Softmax | ops.CumSum)
        last = x.rank - 1
        if op.axis % x.rank == last and place[last] != last and net.wanted_order != order:
            return net.decline("it is fastest along the last axis, so the copy pays for itself")
        op = replace(op, axis=place[op.axis])
    return net.transpose(net.redo(layer, net.transpose(x, order), *tables, op=op), place)


@rule("Reduce ArgMinMax StridedSlice Gather")
def sink_through_selection(net: Rewriter, layer: Layer) -> Tensor | None:
    """Layers that may add or drop axes. They run with every axis kept, and a reshape does the rest."""
    op, x = layer.op, layer.inputs[0]
    if not (inner := net.producer(x, "Transpose")):
        return None
    source, place = inner.inputs[0], permutation_of(inner)
    if isinstance(op, ops.Reduce):
        result = net.redo(layer, source, op=replace(op, axes=tuple(sorted(place[a] for a in op.axes)), keep_dims=True))
    elif isinstance(op, ops.ArgMinMax):
        result = net.redo(layer, source, op=replace(op, axis=place[op.axis], keep_dims=True))
    elif isinstance(op, ops.StridedSlice):
        cells = kept_cells(layer)
        result = take(net, source, [cells[axis] for axis in inverse(place)])
    else:
        assert isinstance(op, ops.Gather)
        if op.batch_dims:
            return None
        result = net.redo(layer, source, net.reshape(layer.inputs[1], (-1,)), op=replace(op, axis=place[op.axis]))
    return net.reshape(net.transpose(result, place), layer.outputs[0].shape)


@rule("Pool")
def pool_channels_last(net: Rewriter, layer: Layer) -> Tensor | None:
    op, (x,) = layer.op, layer.inputs
    assert isinstance(op, ops.Pool)
    order = channels_last(x.rank)
    if not op.channels_first or not (net.producer(x, "Transpose") or net.wanted_order == order):
        return None
    return net.transpose(net.redo(layer, net.transpose(x, order), op=replace(op, channels_first=False)), inverse(order))


def _blocks(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """A reshape as the shortest runs of old axes that become runs of new axes.

    Old axes of extent 1 are left out, and new ones join the block before them. There are none if sizes that are equal
    in the call at hand need not be.
    """
    old = iter([axis for axis, extent in enumerate(before) if extent != 1])
    blocks: list[tuple[list[int], list[int]]] = []
    consumed = produced = 1
    for axis, extent in enumerate(after):
        if hint(consumed) == hint(produced) and not same(consumed, produced):
            return []
        if not blocks or (same(consumed, produced) and extent != 1):
            blocks.append(([], []))
        blocks[-1][1].append(axis)
        produced *= extent
        while hint(consumed) < hint(produced):
            blocks[-1][0].append(next(old))
            consumed *= before[blocks[-1][0][-1]]
    return blocks


@rule("Reshape")
def sink_through_reshape(net: Rewriter, layer: Layer) -> Tensor | None:
    """reshape(transpose(x)) is a transposition of whole blocks, after one that only gathers each block's axes.

    That first one is nothing where the reshape splits axes, or merges neighbours in x. In a channel shuffle it is the
    shuffle itself, and the blocks are put in the order that later layers want.
    """
    (x,), shape = layer.inputs, layer.outputs[0].shape
    if not (inner := net.producer(x, "Transpose")):
        return None
    source, place = inner.inputs[0], permutation_of(inner)
    if not reorders(source.shape, place):
        return net.reshape(source, shape)
    blocks = [([place[axis] for axis in old], new) for old, new in _blocks(x.shape, shape)]
    if not blocks:
        return None
    blocks.sort(key=lambda block: block[0][:1])
    if reorders(source.shape, [axis for old, _ in blocks for axis in old]):
        if not (wanted := net.wanted_order) or not reorders(shape, wanted):
            return None
        blocks.sort(key=lambda block: wanted.index(block[1][0]))
        gathered = [axis for old, _ in blocks for axis in old]
        units = [axis for axis in range(source.rank) if axis not in gathered]
        source = net.transpose(source, units + gathered, name=inner.name)
    order = [axis for _, new in blocks for axis in new]
    return net.transpose(net.reshape(source, [shape[axis] for axis in order]), inverse(order))


@rule("MatMul")
def flatten_in_any_order(net: Rewriter, layer: Layer) -> Tensor | None:
    """A fully connected layer can read a feature map in the order that it has, if its weights' rows are in that too."""
    x, weights, *bias = layer.inputs
    flatten = net.private_producer(x, "Reshape")
    inner = flatten and net.private_producer(flatten.inputs[0], "Transpose")
    if not inner or weights.value is None or weights.rank != 2 or not net.is_private(weights):
        return None
    shape, order = inner.outputs[0].shape, inverse(permutation_of(inner))
    kept = next((axis for axis in range(len(shape)) if same(math.prod(shape[axis:]), x.shape[-1])), None)
    if kept is None or order[:kept] != tuple(range(kept)):
        return None
    rows = net.reshape(weights, (*shape[kept:], weights.shape[1]))
    rows = net.transpose(rows, [*(axis - kept for axis in order[kept:]), rows.rank - 1])
    return net.redo(layer, net.reshape(inner.inputs[0], x.shape), net.reshape(rows, weights.shape), *bias)
