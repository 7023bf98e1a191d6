"""The name and options of each operator in a TFLite file."""

import struct

import numpy as np
import tflite

from armlet.errors import UnsupportedError, expect
from armlet.importers.tflite import CONVERTERS
from armlet.importers.tflite.records import Parser, Record, enum_names, text
from armlet.ops.custom import REGISTERED

_COMPILED_FOR = {"edgetpu-custom-op": "a Coral Edge TPU", "ethos-u": "an Ethos-U NPU"}


def operator_name(code: Record) -> str:
    # Codes outgrew the byte that first held them, and files set either field or both.
    number = max(code["builtin_code"], code["deprecated_builtin_code"])
    if number == tflite.BuiltinOperator.CUSTOM:
        return text(code["custom_code"])
    return enum_names(tflite.BuiltinOperator).get(number, f"builtin number {number}")


def require_known(name: str) -> None:
    if name in CONVERTERS or name in REGISTERED:
        return
    if name in _COMPILED_FOR:
        raise UnsupportedError(f"the model was compiled for {_COMPILED_FOR[name]}; use the file it was compiled from")
    if name.startswith("Flex"):
        raise UnsupportedError(
            "a Flex operator, which needs TensorFlow itself; convert the model without SELECT_TF_OPS"
        )
    raise UnsupportedError("armlet lacks this operator; armlet.register_operator can supply it")


def operator_options(parser: Parser, name: str, operator: Record) -> Record:
    """Numbers, text and lists of them, under the schema's names or the custom operator's own."""
    options = operator["builtin_options"] | operator["builtin_options2"]
    raw = parser.payload(
        operator["custom_options"], operator["large_custom_options_offset"], operator["large_custom_options_size"]
    )
    if name == "Convolution2DTransposeBias":  # MediaPipe stores LiteRT's C structure, whose paddings count from 1
        expect(raw.size >= 12, "12 bytes of options", raw.size)
        padding, stride_w, stride_h = struct.unpack_from("<3i", raw.data)
        return {"padding": padding - 1, "stride_w": stride_w, "stride_h": stride_h}
    if raw.size and not options:
        entries = parser.flexbuffer_map(raw)
        return {"custom_options": raw.tobytes()} if entries is None else entries
    return {
        key: value.tolist() if isinstance(value, np.ndarray) else text(value) if isinstance(value, bytes) else value
        for key, value in options.items()
    }
