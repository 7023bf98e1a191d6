"""Taking the large initialisers out of a serialised model. Protobuf would copy each one twice."""

import os
from collections.abc import Sequence

_WAY_TO_RAW_DATA = 7, 5, 9  # ModelProto.graph, GraphProto.initializer, TensorProto.raw_data
_FROM_BYTES = 1 << 16
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def lift_weights(data: memoryview) -> tuple[bytes, dict[bytes, memoryview]]:
    """The model with a short mark in place of each large `raw_data`, and a view of what each mark stands for."""
    lifted: dict[bytes, memoryview] = {}
    try:
        return _lifted(data, _WAY_TO_RAW_DATA, lifted), lifted
    except (LookupError, ValueError):  # protobuf is to judge it
        return bytes(data), {}


def _lifted(message: memoryview, way: Sequence[int], lifted: dict[bytes, memoryview]) -> bytes:
    if not way:
        lifted[mark := os.urandom(16)] = message
        return mark
    pieces: list[bytes | memoryview] = []
    copied = at = 0
    while at < len(message):
        tag, after_tag = _varint(message, at)
        if tag & 7 == _VARINT:
            at = _varint(message, after_tag)[1]
        elif tag & 7 != _SIZED:
            at = after_tag + _FIXED_BYTES[tag & 7]
        else:
            size, start = _varint(message, after_tag)
            if (at := start + size) > len(message):
                raise ValueError("a field runs past its message")
            if tag >> 3 == way[0] and size >= _FROM_BYTES:
                inner = _lifted(message[start:at], way[1:], lifted)
                pieces += message[copied:after_tag], _encoded(len(inner)), inner
                copied = at
    return b"".join([*pieces, message[copied:]])


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("a number is too long")


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
