"""The name and options of each operator in a TFLite file."""

import struct

import numpy as np

from armlet.errors import UnsupportedError, expect
from armlet.importers.tflite import CONVERTERS
from armlet.importers.tflite.records import Parser, Record, text
from armlet.importers.tflite.schema import NAMES
from armlet.importers.tflite.tensors import item
from armlet.ops.custom import REGISTERED

_COMPILED_FOR = {"edgetpu-custom-op": "a Coral Edge TPU", "ethos-u": "an Ethos-U NPU"}
_OPTION_TABLES = {"builtin_options": NAMES["BuiltinOptions"], "builtin_options2": NAMES["BuiltinOptions2"]}
# The tables of options that are not named after the operators that take them.
_SHARED_TABLES = {
    name: table
    for table, names in {
        "Conv3D": "CONV_3D_TRANSPOSE",
        "L2Norm": "L2_NORMALIZATION",
        "Pool2D": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
        "Random": "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
        "Reducer": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
        "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
    }.items()
    for name in names.split()
}
_COMBINERS = {
    name: function
    for function, names in {
        "add": "ADD STABLEHLO_ADD",
        "mul": "MUL STABLEHLO_MULTIPLY",
        "maximum": "MAXIMUM STABLEHLO_MAXIMUM",
        "minimum": "MINIMUM STABLEHLO_MINIMUM",
        "and": "LOGICAL_AND STABLEHLO_AND",
        "or": "LOGICAL_OR STABLEHLO_OR",
    }.items()
    for name in names.split()
}


def _builtin_name(code: Record) -> str:
    """Codes outgrew the byte that first held them, and files set either field or both."""
    number = max(code["builtin_code"], code["deprecated_builtin_code"])
    return NAMES["BuiltinOperator"].get(number, f"builtin number {number}")


def operator_name(code: Record) -> str:
    name = _builtin_name(code)
    return text(code["custom_code"]) if name == "CUSTOM" else name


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


def operator_options(parser: Parser, code: Record, operator: Record) -> Record:
    """Numbers, text and lists of them, under the schema's names or the custom operator's own."""
    name, is_custom = operator_name(code), _builtin_name(code) == "CUSTOM"
    return _custom_options(parser, name, operator) if is_custom else _options(name, operator)


def _options(name: str, operator: Record) -> Record:
    """LiteRT passes over a table that is meant for another operator."""
    wanted = f"{_SHARED_TABLES.get(name, name)}Options".replace("_", "").lower()
    options: Record = {}
    for key, tables in _OPTION_TABLES.items():
        if tables.get(operator[f"{key}_type"], "").lower() == wanted:
            options |= operator[key]
    return {
        key: value.tolist() if isinstance(value, np.ndarray) else text(value) if isinstance(value, bytes) else value
        for key, value in options.items()
    }


def _custom_options(parser: Parser, name: str, operator: Record) -> Record:
    raw = parser.payload(
        operator["custom_options"], operator["large_custom_options_offset"], operator["large_custom_options_size"]
    )
    if name == "Convolution2DTransposeBias":  # MediaPipe stores LiteRT's C structure, whose paddings count from 1
        expect(raw.size >= 12, "12 bytes of options", raw.size)
        padding, stride_w, stride_h = struct.unpack_from("<3i", raw.data)
        return {"padding": padding - 1, "stride_w": stride_w, "stride_h": stride_h}
    entries = parser.flexbuffer_map(raw) if raw.size else {}
    return {"custom_options": raw.tobytes()} if entries is None else entries


def combining_function(model: Record, subgraph_index: int) -> str:
    """What a StableHLO region does with its two arguments: one elementwise function, or "update" to keep the second."""
    region = item(model["subgraphs"], subgraph_index, "subgraph")
    arguments, results, operators = region["inputs"], region["outputs"], region["operators"]
    if arguments.size == 2 and results.size == 1 and len(operators) <= 1:
        if results[0] == arguments[1]:
            return "update"
        for operator in operators:
            name = operator_name(item(model["operator_codes"], operator["opcode_index"], "operator code"))
            takes_both = any(np.array_equal(operator["inputs"], pair) for pair in (arguments, arguments[::-1]))
            plain = name in _COMBINERS and not _options(name, operator).get("fused_activation_function")
            if plain and takes_both and np.array_equal(operator["outputs"], results):
                return _COMBINERS[name]
    raise UnsupportedError(
        f"armlet combines elements only by one of {sorted(set(_COMBINERS.values()))}, or by updating"
    )
