"""The table from descriptors to the functions that compute them."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from armlet.graph.descriptor import Op
from armlet.graph.quantization import dequantize, requantize
from armlet.graph.tensor import TensorInfo

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[type[Op], Callable[..., Any]] = {}


def implements(descriptor: type[Op]) -> Callable[[Function], Function]:
    """Register `function(op, layer, *arrays)`, which returns an array or a tuple of them. It may return views."""

    def register(function: Function) -> Function:
        FUNCTIONS[descriptor] = function
        return function

    return register


def to_real(array: np.ndarray, info: TensorInfo) -> np.ndarray:
    """The numbers that a tensor stands for. Quantised and float16 tensors are computed on as float32."""
    if info.quantization:
        return dequantize(array, info)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def from_real(result: ArrayLike, info: TensorInfo) -> np.ndarray:
    return requantize(np.asarray(result), info) if info.quantization else np.asarray(result)
