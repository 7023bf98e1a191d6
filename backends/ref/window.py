"""Convolution, matrix multiplication and pooling."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from armlet.backends.ref.reduction import identity
from armlet.backends.ref.table import from_real, implements, to_real
from armlet.graph import Layer
from armlet.ops.linear import MatMul
from armlet.ops.window import Conv, Pool, WindowAxis
from armlet.quantization import centered, multiplier, rescale


def _taps(x: np.ndarray, axes: Sequence[WindowAxis], fill: object) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """For each cell of the window, what it covers in channels-last x at every output position."""
    pads = [(axis.before, max(0, axis.reach - axis.before - axis.size)) for axis in axes]
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=np.array(fill, x.dtype))
    for tap in itertools.product(*(range(axis.window) for axis in axes)):
        starts = [cell * axis.dilation for cell, axis in zip(tap, axes, strict=True)]
        index = [slice(i, i + (a.output - 1) * a.stride + 1, a.stride) for i, a in zip(starts, axes, strict=True)]
        yield tap, padded[:, *index]


def _product(
    layer: Layer, multiply: Callable[..., np.ndarray], x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    x_info, weights_info, output = layer.inputs[0].info, layer.inputs[1].info, layer.outputs[0].info
    if x.dtype.kind == "f":
        total = multiply(to_real(x, x_info), to_real(weights, weights_info))
        return total if bias is None else total + bias
    # float64 holds sums of 16-bit products exactly, and NumPy multiplies it far faster than integers.
    exact = np.float64 if max(x.itemsize, weights.itemsize) <= 2 else np.int64
    total = multiply(centered(x, x_info).astype(exact), centered(weights, weights_info).astype(exact)).astype(np.int64)
    return rescale(total if bias is None else total + bias, multiplier(output, x_info, weights_info), output)


@implements(MatMul)
def matmul(op: MatMul, layer: Layer, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    return _product(layer, np.matmul, a, b, bias)


@implements(Conv)
def conv(op: Conv, layer: Layer, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    axes, shape = op.axes(layer.inputs[0].info, layer.inputs[1].info), layer.outputs[0].shape
    pixels, depth, filters = int(np.prod(shape[:-1])), weights.shape[-1], shape[-1] // op.groups

    def convolve(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        total = np.zeros((pixels, op.groups, filters), x.dtype)
        for tap, cells in _taps(x, axes, 0):
            cells = cells.reshape(pixels, op.groups, depth)
            tap_weights = weights[:, *tap].reshape(op.groups, filters, depth)
            if depth == 1:
                total += cells * tap_weights[..., 0]
            else:
                total += (cells.swapaxes(0, 1) @ tap_weights.swapaxes(1, 2)).swapaxes(0, 1)
        return total.reshape(shape)

    return _product(layer, convolve, x, weights, bias)


def _cell_counts(axes: Sequence[WindowAxis], with_padding: bool) -> np.ndarray:
    """How many cells of each window lie in the data, or in the data and its declared padding."""
    counts = []
    for axis in axes:
        cells = np.arange(axis.output)[:, None] * axis.stride + np.arange(axis.window) * axis.dilation - axis.before
        low, high = (-axis.before, axis.size + axis.after) if with_padding else (0, axis.size)
        counts.append(((cells >= low) & (cells < high)).sum(1))
    return functools.reduce(np.multiply.outer, counts)[..., None]


@implements(Pool)
def pool(op: Pool, layer: Layer, x: np.ndarray) -> np.ndarray:
    source, output = layer.inputs[0].info, layer.outputs[0].info
    axes = op.axes(source)
    x = np.moveaxis(x, 1, -1) if op.channels_first else x

    def fold(combine: np.ufunc, values: np.ndarray, fill: object) -> np.ndarray:
        return functools.reduce(combine, (cells for _, cells in _taps(values, axes, fill)))

    if op.function == "max":
        largest = fold(np.maximum, x, identity("max", x.dtype))
        result = np.where(_cell_counts(axes, False) > 0, largest, x.dtype.type(source.zero_point))
        if (source.dtype, source.quantization) != (output.dtype, output.quantization):
            result = from_real(to_real(result, source), output)
    else:
        count = np.maximum(_cell_counts(axes, op.count_padding), 1).astype(np.float32)
        values = centered(x, source).astype(np.int64) if source.quantization else x.astype(np.float64)
        total = fold(np.add, values * values if op.function == "l2" else values, 0)
        if not source.quantization:
            result = from_real(np.sqrt(total / count) if op.function == "l2" else total / count, output)
        elif op.function == "l2":
            result = rescale(np.sqrt(total.astype(np.float32) / count), multiplier(output, source), output)
        else:
            result = rescale(total, multiplier(output, source) / count, output)
    return np.moveaxis(result, -1, 1) if op.channels_first else result
