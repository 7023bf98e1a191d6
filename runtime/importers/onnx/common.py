"""What converters of several families need."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from armlet.building.tracer import Tracer
from armlet.errors import UnsupportedError, expect
from armlet.graph import Tensor
from armlet.importers.onnx.narrow import BFLOAT16

Ints = Sequence[int]
Floats = Sequence[float]
Choice = TypeVar("Choice")

_TYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}
_OTHER_TYPES = {8: "string", 14: "complex64", 15: "complex128", 21: "uint4", 22: "int4"}


def element_type(code: int) -> np.dtype:
    """The NumPy type for one of TensorProto's codes."""
    expect(isinstance(code, int) and code > 0, "an element type", repr(code))
    if code == BFLOAT16:
        return np.dtype(np.float32)
    if code not in _TYPES:
        name = _OTHER_TYPES.get(code, f"ONNX element type {code}")
        raise UnsupportedError(f"tensors of {name} are not supported, only booleans, integers and IEEE floats")
    return np.dtype(_TYPES[code])


def type_code(dtype: np.dtype) -> int:
    return next(code for code, name in _TYPES.items() if dtype == name)


def choose(attribute: str, value: Any, choices: dict[Any, Choice]) -> Choice:
    """What an attribute's value stands for."""
    if value not in choices:
        raise UnsupportedError(f"expected {attribute} to be one of {', '.join(map(repr, choices))}, got {value!r}")
    return choices[value]


def one_of(attribute: str, value: Any, *choices: object) -> None:
    choose(attribute, value, dict.fromkeys(choices))


def scalar(net: Tracer, x: Tensor) -> Any:
    """The Python number in a tensor that decides shapes or parameters."""
    expect(x.info.size == 1, "a tensor with one element", x.info)
    return net.value(x).item()


def input_or_attribute(net: Tracer, tensor: Tensor | None, attribute: Ints | None) -> list[int] | None:
    """Integers that older opsets give as an attribute, and newer ones as an input."""
    if tensor is not None:
        return net.integers(tensor)
    return None if attribute is None else list(attribute)


def reserve(net: Tracer, shape: Iterable[int]) -> None:
    """Refuse a table of 64-bit numbers that would be too large, before NumPy makes it."""
    size = 8 * math.prod(max(int(n), 1) for n in shape)
    net.limits.check("tensor_bytes", size, "the size in bytes of a table")


def positions(net: Tracer, count: int, axis: int = 0, rank: int = 1) -> np.ndarray:
    """0 to count - 1, lying along one axis."""
    reserve(net, [count])
    return np.arange(count, dtype=np.int64).reshape([count if i == axis % rank else 1 for i in range(rank)])


def matrix(net: Tracer, x: Tensor, axis: int) -> Tensor:
    """The axes before `axis` as rows, and the others as columns."""
    return net.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def channels_last(net: Tracer, x: Tensor) -> Tensor:
    return net.move_axis(x, 1, -1)


def channels_first(net: Tracer, x: Tensor) -> Tensor:
    return net.move_axis(x, -1, 1)


def widened(net: Tracer, x: Tensor) -> Tensor:
    """float16 as float32."""
    return net.cast(x, np.float32) if x.dtype == np.float16 else x


def scaled(net: Tracer, x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return net.mul(x, float(factor)) if x.info.is_real else net.cast(net.mul(net.cast(x, float), factor), x.dtype)
