"""Layers that address elements through indices."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from armlet.backends.ref.table import from_real, implements, to_real
from armlet.errors import InputError
from armlet.graph import Layer
from armlet.graph.quantization import centered, multiplier, rescale
from armlet.ops.indexing import (
    Append,
    Coordinates,
    DynamicSlice,
    Gather,
    GatherND,
    Overwrite,
    Resample,
    Sample,
    ScatterElements,
    ScatterND,
    UpdateSlice,
)
from armlet.ops.resize import ResizeTaps


def checked(indices: np.ndarray, extent: int, from_end: bool) -> np.ndarray:
    lowest = -extent if from_end else 0
    outside = (indices < lowest) | (indices >= extent)
    if outside.any():
        raise InputError(f"index out of range: expected one in [{lowest}, {extent - 1}], got {indices[outside][0]}")
    return indices.astype(np.int64) % max(extent, 1)


def _flat_positions(indices: np.ndarray, extents: tuple[int, ...], from_end: bool) -> np.ndarray:
    positions = np.zeros(indices.shape[:-1], np.int64)
    for axis, extent in enumerate(extents):
        positions = positions * extent + checked(indices[..., axis], extent, from_end)
    return np.asarray(positions)


@implements(Gather)
def gather(op: Gather, layer: Layer, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    axis, indices = op.axis % x.ndim, checked(indices, x.shape[op.axis], op.from_end)
    result = np.empty(layer.outputs[0].shape, x.dtype)
    for batch in np.ndindex(x.shape[: op.batch_dims]):
        result[batch] = np.take(x[batch], indices[batch], axis - op.batch_dims)
    return result


@implements(GatherND)
def gather_nd(op: GatherND, layer: Layer, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    depth = op.batch_dims + indices.shape[-1]
    batches, extents = math.prod(x.shape[: op.batch_dims]), x.shape[op.batch_dims : depth]
    positions = _flat_positions(indices, extents, op.from_end)
    slices = x.reshape(batches, math.prod(extents), *x.shape[depth:])
    picked = slices[np.arange(batches)[:, None], positions.reshape(batches, positions.size // max(batches, 1))]
    return picked.reshape(layer.outputs[0].shape)


@implements(ScatterND)
def scatter_nd(op: ScatterND, layer: Layer, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    info, depth = layer.outputs[0].info, indices.shape[-1]
    positions = _flat_positions(indices, x.shape[:depth], op.from_end).ravel()
    slices = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:]).copy()
    updates = updates.reshape(positions.size, *x.shape[depth:])
    if op.function == "update":
        slices[positions] = updates
        return slices.reshape(x.shape)
    combine = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    slices = to_real(slices, info)
    combine[op.function].at(slices, positions, to_real(updates, info))
    return from_real(slices, info).reshape(x.shape)


@implements(ScatterElements)
def scatter_elements(
    op: ScatterElements, layer: Layer, x: np.ndarray, indices: np.ndarray, updates: np.ndarray
) -> np.ndarray:
    places = np.indices(indices.shape)
    places[op.axis] = checked(indices, x.shape[op.axis], from_end=True)
    return scatter_nd(ScatterND(op.function), layer, x, np.moveaxis(places, 0, -1), updates)


@implements(Sample)
def sample(op: Sample, layer: Layer, x: np.ndarray, *tables: np.ndarray) -> np.ndarray:
    combine, start = (np.add, 0) if op.function == "sum" else (np.maximum, -np.inf)
    y = np.full(layer.outputs[0].shape, start, x.dtype)
    axes = [
        list(zip(np.clip(cells, 0, extent - 1), weights[..., None], strict=True))
        for cells, weights, extent in zip(tables[::2], tables[1::2], x.shape, strict=False)
    ]
    for taps in itertools.product(*axes) if y.size else ():
        product = np.ones((), x.dtype)
        for _, weight in taps:
            product = np.where(product == 0, 0, product * weight)
        combine(y, np.where(product == 0, 0, x[tuple(cell for cell, _ in taps)] * product), out=y)
    return y


def _window(x: np.ndarray, axes: Sequence[int], shape: Sequence[int], starts: Sequence[np.ndarray]) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for axis, start in zip(axes, starts, strict=True):
        first = checked(start, x.shape[axis] - shape[axis] + 1, from_end=False).item()
        index[axis] = slice(first, first + shape[axis])
    return x[tuple(index)] if index else x


@implements(DynamicSlice)
def dynamic_slice(op: DynamicSlice, layer: Layer, x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    return _window(x, op.axes, op.shape, starts)


@implements(UpdateSlice)
def update_slice(op: UpdateSlice, layer: Layer, x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    result = x.copy()
    _window(result, op.axes, update.shape, starts)[...] = update
    return result


@implements(Append)
def append(op: Append, layer: Layer, state: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.concatenate([state, rows])


@implements(Overwrite)
def overwrite(op: Overwrite, layer: Layer, x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> list[np.ndarray]:
    lost, place = _window(x, op.axes, update.shape, starts).copy(), np.array([start.item() for start in starts])
    return [update_slice(UpdateSlice(op.axes), layer, x, update, *starts), lost, place]


@implements(Coordinates)
def coordinates(op: Coordinates, layer: Layer, x: np.ndarray) -> np.ndarray:
    found = np.argwhere(x)[: op.count]
    return np.pad(found, [(0, op.count - len(found)), (0, 0)])


@implements(Resample)
def resample(op: Resample, layer: Layer, x: np.ndarray, *tables: np.ndarray) -> np.ndarray:
    source, output = layer.inputs[0].info, layer.outputs[0].info
    x = centered(x, source).astype(np.float32) if source.quantization else to_real(x, source)
    for axis, indices, weights in zip(op.axes, op.indices or tables[::2], op.weights or tables[1::2], strict=True):
        rows, indices = np.moveaxis(x, axis, -1), np.clip(indices, 0, x.shape[axis] - 1)
        terms = [rows[..., indices[:, tap]] * weights[:, tap].astype(x.dtype) for tap in range(indices.shape[1])]
        x = np.moveaxis(sum(terms[1:], terms[0]), -1, axis)
    return rescale(x, multiplier(output, source)[0], output) if source.quantization else from_real(x, output)


@implements(ResizeTaps)
def resize_taps(op: ResizeTaps, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    return op.tables()
