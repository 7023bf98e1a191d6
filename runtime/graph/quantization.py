"""The arithmetic of quantised tensors, defined once. Every backend gives these bytes.

Each step is one float32 operation, rounded on its own, and halves go to even.
"""

import numpy as np
from numpy.typing import ArrayLike

from armlet.graph.tensor import TensorInfo


def parameters(info: TensorInfo) -> tuple[np.ndarray, np.ndarray]:
    """The scales and zero points, shaped to broadcast against the tensor. Plain numbers have 1 and 0."""
    quantization = info.quantization
    if quantization is None:
        return np.array(1, np.float32), np.array(0, np.int64)
    shape = () if quantization.axis is None else (-1,) + (1,) * (info.rank - 1 - quantization.axis)
    scales, zero_points = np.array(quantization.scales, np.float32), np.array(quantization.zero_points, np.int64)
    return scales.reshape(shape), zero_points.reshape(shape)


def centered(stored: np.ndarray, info: TensorInfo) -> np.ndarray:
    """The stored integers less their zero point."""
    return np.subtract(stored, parameters(info)[1], dtype=np.int32 if stored.itemsize < 4 else np.int64)


def dequantize(stored: np.ndarray, info: TensorInfo) -> np.ndarray:
    return centered(stored, info).astype(np.float32) * parameters(info)[0]


def encode(steps: ArrayLike, info: TensorInfo) -> np.ndarray:
    """Round a count of steps, add the zero point and saturate. NaN becomes the zero point."""
    limits = np.iinfo(info.dtype)
    rounded = np.nan_to_num(np.rint(steps).astype(np.float64), posinf=np.inf, neginf=-np.inf)
    return np.asarray(np.clip(rounded + parameters(info)[1], limits.min, limits.max)).astype(info.dtype)


def quantize(real: ArrayLike, info: TensorInfo) -> np.ndarray:
    """Float data on its way into a quantised graph. It divides, as ONNX and LiteRT's reference do."""
    with np.errstate(over="ignore"):
        return encode(np.asarray(real, np.float32) / parameters(info)[0], info)


def requantize(real: np.ndarray, info: TensorInfo) -> np.ndarray:
    """The result of an operator on quantised tensors. It multiplies, which is fast on every core."""
    return encode(real.astype(np.float32) * (np.float32(1) / parameters(info)[0]), info)


def multiplier(output: TensorInfo, *factors: TensorInfo) -> np.ndarray:
    """What turns a sum of products of centred `factors` into steps of `output`: one value, or one for each channel."""
    product = np.ones(1, np.float64)
    for factor in factors:
        product = product * parameters(factor)[0].ravel()
    with np.errstate(over="ignore"):
        return (product / output.scale).astype(np.float32)


def rescale(total: np.ndarray, factor: ArrayLike, output: TensorInfo) -> np.ndarray:
    """An integer accumulator as `output`: to float32, one multiply and, if that is quantised, round to even."""
    if not output.is_real:
        return total.astype(output.dtype)
    scaled = total.astype(np.float32) * np.asarray(factor, np.float32)
    return encode(scaled, output) if output.quantization else scaled.astype(output.dtype)


def exponential_table(info: TensorInfo, beta: float) -> np.ndarray:
    """exp(-beta * scale * d) in 30-bit fixed point, for each distance d below a row's largest stored value.

    Softmax sums these integers, so its result does not depend on the order of the sum.
    """
    distances = np.arange(1 << (8 * info.dtype.itemsize))
    return np.rint(np.exp(-beta * info.scale * distances) * 2**30).astype(np.int32)
