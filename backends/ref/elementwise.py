"""Elementwise functions and conversions."""

import math
from collections.abc import Callable

import numpy as np

from armlet.backends.ref.table import from_real, implements, to_real
from armlet.graph import Layer
from armlet.graph.quantization import dequantize, quantize
from armlet.ops.elementwise import APPROXIMATE, Cast, Dequantize, Elementwise, Quantize, Reinterpret


def _erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind != "i":
        return a**b
    # A negative power of an integer truncates to zero, unless the base is 1 or -1.
    return np.where(b >= 0, a ** np.maximum(b, 0), np.where(np.abs(a) == 1, a ** (b & 1), 0))


def _clip(x: np.ndarray, low: float, high: float) -> np.ndarray:
    if x.dtype.kind != "f":
        limits = np.iinfo(x.dtype)
        low, high = (int(min(max(bound, limits.min), limits.max)) for bound in (low, high))
    return np.minimum(np.maximum(x, x.dtype.type(low)), x.dtype.type(high))


FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "square", "sqrt", "exp", "log")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "isnan", "isinf")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")},
    **{name: getattr(np, name) for name in ("add", "maximum", "minimum", "mod", "fmod", "where")},
    **{name: getattr(np, name) for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")},
    "neg": np.negative,
    "round": np.round,
    "ceil": lambda x: np.ceil(x) if x.dtype.kind == "f" else x,
    "floor": lambda x: np.floor(x) if x.dtype.kind == "f" else x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "relu": lambda x: np.maximum(x, 0),
    "clip": _clip,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "elu": lambda x, scale: np.where(x < 0, np.expm1(x) * scale, x),
    "hard_sigmoid": lambda x, a, b: _clip(x * a + b, 0, 1),
    "hard_swish": lambda x: x * _clip(x * (1 / 6) + 0.5, 0, 1),
    "gelu": lambda x: 0.5 * x * (1 + _erf(np.asarray(x * math.sqrt(0.5)))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "floor_div": lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // b,
    "pow": _power,
    "squared_difference": lambda a, b: np.square(a - b),
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
}


@implements(Elementwise)
def elementwise(op: Elementwise, layer: Layer, *arrays: np.ndarray) -> np.ndarray:
    operands = [np.asarray(to_real(array, x.info)) for array, x in zip(arrays, layer.inputs, strict=True)]
    if op.function in APPROXIMATE and layer.outputs[0].quantization:
        operands = [x.astype(np.float64) for x in operands]
    return from_real(FUNCTIONS[op.function](*operands, *op.parameters), layer.outputs[0].info)


@implements(Cast)
def cast(op: Cast, layer: Layer, x: np.ndarray) -> np.ndarray:
    dtype = np.dtype(op.dtype)
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = x.real
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    limits, wide = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
    return np.where(wide >= limits.max, dtype.type(limits.max), np.maximum(wide, limits.min).astype(dtype))


@implements(Quantize)
def quantize_tensor(op: Quantize, layer: Layer, x: np.ndarray) -> np.ndarray:
    source, output = layer.inputs[0].info, layer.outputs[0].info
    return from_real(to_real(x, source), output) if source.quantization else quantize(x, output)


@implements(Dequantize)
def dequantize_tensor(op: Dequantize, layer: Layer, x: np.ndarray) -> np.ndarray:
    return dequantize(x, layer.inputs[0].info)


@implements(Reinterpret)
def reinterpret(op: Reinterpret, layer: Layer, x: np.ndarray) -> np.ndarray:
    return x.view(np.uint8) != 0 if op.dtype == "bool" else x.view(op.dtype)
