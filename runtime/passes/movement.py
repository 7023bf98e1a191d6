"""Shorter ways to write the same movement of data."""

from collections.abc import Sequence

import numpy as np

from armlet import ops
from armlet.graph import Layer, Tensor
from armlet.passes.hints import permutation_of
from armlet.passes.rewriter import Rewriter, rule


def reorders(shape: Sequence[int], permutation: Sequence[int]) -> bool:
    """Whether transposing a tensor of this shape changes the order of its elements."""
    moved = [axis for axis in permutation if shape[axis] != 1]
    return moved != sorted(moved)


@rule("Reshape")
def merge_reshapes(net: Rewriter, layer: Layer) -> Tensor | None:
    inner = net.producer(layer.inputs[0], "Reshape")
    return inner and net.reshape(inner.inputs[0], layer.outputs[0].shape)


@rule("Transpose")
def merge_transposes(net: Rewriter, layer: Layer) -> Tensor | None:
    if not (inner := net.producer(layer.inputs[0], "Transpose")):
        return None
    first = permutation_of(inner)
    return net.transpose(inner.inputs[0], [first[axis] for axis in permutation_of(layer)])


@rule("Reinterpret")
def merge_reinterprets(net: Rewriter, layer: Layer) -> Tensor | None:
    inner = net.producer(layer.inputs[0], "Reinterpret")
    if not inner or inner.outputs[0].dtype == bool:  # a boolean keeps only one bit of its byte
        return None
    return net.redo(layer, inner.inputs[0])


@rule("Transpose")
def transpose_as_reshape(net: Rewriter, layer: Layer) -> Tensor | None:
    (x,) = layer.inputs
    return None if reorders(x.shape, permutation_of(layer)) else net.reshape(x, layer.outputs[0].shape)


@rule("StridedSlice BroadcastTo Reduce")
def unit_axes_as_reshape(net: Rewriter, layer: Layer) -> Tensor | None:
    """A layer that only adds or drops axes of extent 1."""
    op, (x,), (output,) = layer.op, layer.inputs, layer.outputs
    if x.info.size != output.info.size or (x.dtype, x.quantization) != (output.dtype, output.quantization):
        return None
    if isinstance(op, ops.StridedSlice) and min(op.strides, default=1) < 0:
        return None
    return (
        None if isinstance(op, ops.Reduce) and x.dtype.itemsize > 2 and x.quantization else net.reshape(x, output.shape)
    )


@rule("Gather")
def gather_as_slice(net: Rewriter, layer: Layer) -> Tensor | None:
    """Constant indices that rise in even steps."""
    op, (x, indices) = layer.op, layer.inputs
    assert isinstance(op, ops.Gather)
    if indices.value is None or op.batch_dims:
        return None
    extent, first, last = x.shape[op.axis], int(indices.value.flat[0]), int(indices.value.flat[-1])
    if not (-extent if op.from_end else 0) <= first <= last < extent or first < 0 <= last:
        return None
    step = (last - first) // (indices.value.size - 1) if indices.value.size > 1 else 1
    if not step or not np.array_equal(indices.value.ravel(), np.arange(first, last + 1, step)):
        return None
    return net.reshape(net.along(x, op.axis, slice(first % extent, last % extent + 1, step)), layer.outputs[0].shape)


@rule("Elementwise Cast")
def sink_reshape(net: Rewriter, layer: Layer) -> Tensor | None:
    """f(reshape(x), constants) is reshape(f(x, constants)), which puts f next to the layer that it can join."""
    variables, shape = [x for x in layer.inputs if x.value is None], layer.outputs[0].shape
    reshape = net.private_producer(variables[0], "Reshape")
    if not reshape or len(variables) > 1 or variables[0].shape != shape:
        return None
    source, operands = reshape.inputs[0], []
    for x in layer.inputs:
        if x.value is None:
            operands.append(source)
        elif x.info.size == 1:
            operands.append(net.reshape(x, ()))
        elif (x.info.size,) == x.shape[-1:] == source.shape[-1:]:
            operands.append(net.reshape(x, (-1,)))
        elif x.shape == shape:
            operands.append(net.reshape(x, source.shape))
        else:
            return None
    return net.reshape(net.redo(layer, *operands), shape, name=reshape.name)
