"""Layers that rearrange elements."""

import numpy as np

from armlet.backends.ref.table import implements
from armlet.graph import Layer
from armlet.ops.movement import BroadcastTo, Concat, Count, Pad, Rank, Reshape, Shape, Sizes, StridedSlice, Transpose


@implements(Shape)
def shape(op: Shape, layer: Layer, x: np.ndarray) -> np.ndarray:
    return np.array(layer.inputs[0].shape, op.dtype)


@implements(Rank)
def rank(op: Rank, layer: Layer, x: np.ndarray) -> np.ndarray:
    return np.array(layer.inputs[0].rank, op.dtype)


@implements(Sizes)
def sizes(op: Sizes, layer: Layer) -> np.ndarray:
    return np.array(op.values, np.int64)


@implements(Count)
def count(op: Count, layer: Layer) -> np.ndarray:
    return np.arange(op.length)


@implements(Reshape)
def reshape(op: Reshape, layer: Layer, x: np.ndarray) -> np.ndarray:
    return x.reshape(layer.outputs[0].shape)


@implements(Transpose)
def transpose(op: Transpose, layer: Layer, x: np.ndarray) -> np.ndarray:
    return x.transpose(op.permutation)


@implements(StridedSlice)
def strided_slice(op: StridedSlice, layer: Layer, x: np.ndarray) -> np.ndarray:
    return x[op.index(x.shape)]


@implements(BroadcastTo)
def broadcast_to(op: BroadcastTo, layer: Layer, x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, op.shape)


@implements(Concat)
def concat(op: Concat, layer: Layer, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, op.axis)


@implements(Pad)
def pad(op: Pad, layer: Layer, x: np.ndarray) -> np.ndarray:
    if x.ndim == 0:
        return x
    if op.mode == "constant":
        return np.pad(x, op.pads, constant_values=op.stored_value(layer.inputs[0].info))
    return np.pad(x, op.pads, op.mode)  # type: ignore[call-overload]
