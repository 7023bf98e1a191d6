"""Convolution, matrix multiplication and pooling."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from armlet.backends.ref.reduction import identity
from armlet.backends.ref.table import from_real, implements, to_real
from armlet.graph import Layer
from armlet.graph.quantization import centered, multiplier, rescale
from armlet.ops.linear import MatMul
from armlet.ops.window import Conv, Pool, WindowAxis


def _axis_taps(axis: WindowAxis) -> Iterator[tuple[int, slice, slice]]:
    """(tap, outputs, input cells) for each tap of the window that meets data. Padding is never stored or visited."""
    taps: Iterable[int] = range(axis.window)
    if axis.window > axis.size + axis.output:
        first, end = axis.tap_ranges()
        taps = sorted({tap for bounds in zip(first, end, strict=True) for tap in range(*bounds)})
    for tap in taps:
        offset = tap * axis.dilation - axis.before
        low, high = max(0, -(offset // axis.stride)), min(axis.output - 1, (axis.size - 1 - offset) // axis.stride)
        if low <= high:
            cells = slice(offset + low * axis.stride, offset + high * axis.stride + 1, axis.stride)
            yield tap, slice(low, high + 1), cells


def _taps(axes: Sequence[WindowAxis]) -> Iterator[tuple[Any, ...]]:
    """Indices into the weights, the output and the input, all channels-last, for each tap that meets data."""
    for parts in itertools.product(*map(_axis_taps, axes)):
        yield tuple((slice(None), *index) for index in zip(*parts, strict=True))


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
    depth, filters = weights.shape[-1], shape[-1] // op.groups

    def convolve(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        total = np.zeros(shape, x.dtype)
        for tap, outputs, inputs in _taps(axes):
            cells = x[inputs].reshape(math.prod(x[inputs].shape[:-1]), op.groups, depth)
            tap_weights = weights[tap].reshape(op.groups, filters, depth)
            if depth == 1:
                products = cells * tap_weights[..., 0]
            else:
                products = (cells.swapaxes(0, 1) @ tap_weights.swapaxes(1, 2)).swapaxes(0, 1)
            total[outputs] += products.reshape(total[outputs].shape)
        return total

    result, wild = _product(layer, convolve, x, weights, bias), ~np.isfinite(weights)
    if wild.any():  # the padding that was skipped holds zeros, and zero times infinity is NaN
        result[convolve(np.ones(x.shape), wild) < wild.reshape(len(wild), -1).sum(1)] = np.nan
    return result


def _cell_counts(axes: Sequence[WindowAxis], with_padding: bool) -> np.ndarray:
    """How many cells of each window lie in the data, or in the data and its declared padding."""
    counts = [axis.cell_counts(with_padding).astype(np.float64) for axis in axes]
    return functools.reduce(np.multiply.outer, counts)[..., None]


@implements(Pool)
def pool(op: Pool, layer: Layer, x: np.ndarray) -> np.ndarray:
    source, output = layer.inputs[0].info, layer.outputs[0].info
    axes = op.axes(source)
    x = np.moveaxis(x, 1, -1) if op.channels_first else x

    def fold(combine: np.ufunc, values: np.ndarray, fill: object) -> np.ndarray:
        total = np.full((len(x), *(axis.output for axis in axes), x.shape[-1]), fill, values.dtype)
        for _, outputs, inputs in _taps(axes):
            combine(total[outputs], values[inputs], out=total[outputs])
        return total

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
