"""The types, quantisation and data of a TFLite model's tensors."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from armlet.errors import ModelError, UnsupportedError, expect
from armlet.graph.tensor import Quantization, TensorInfo
from armlet.importers.tflite.records import NEWER_FIELDS, Parser, Record, text
from armlet.importers.tflite.schema import NAMES
from armlet.options import Limits

Item = TypeVar("Item")

_NUMPY_TYPES = "bool float16 float32 float64 complex64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_PACKED_BITS = {"INT2": 2, "INT4": 4, "UINT4": 4}
_DTYPES = {name.upper(): name for name in _NUMPY_TYPES.split()} | {
    "INT2": "int8",
    "INT4": "int8",
    "UINT4": "uint8",
    "BFLOAT16": "float32",
    "RESOURCE": "int32",  # the reader resolves handles, and leaves a number in their place
}
_COMPRESSED_ROWS = ("array_segments", "array_indices")


def item(items: Sequence[Item], index: int, what: str) -> Item:
    expect(0 <= index < len(items), f"a {what} index below {len(items)}", index)
    return items[index]


def type_name(tensor: Record) -> str:
    return NAMES["TensorType"].get(tensor["type"], f"number {tensor['type']}")


def require_computable(tensor: Record) -> None:
    """Weights are widened as they are read, but a result would miss its rounding to these types."""
    if (kind := type_name(tensor)) in (*_PACKED_BITS, "BFLOAT16"):
        raise UnsupportedError(f"armlet has {kind} only for weights")


def is_packed(tensor: Record) -> bool:
    return type_name(tensor) in _PACKED_BITS


def blocks(tensor: Record) -> Record | None:
    """For weights that are quantised in blocks: the size of those, and the tensors of their scales and zero points."""
    quantization = tensor["quantization"]
    return quantization["details"] if quantization and _is_blockwise(quantization) else None


def _is_blockwise(quantization: Record) -> bool:
    return NAMES["QuantizationDetails"].get(quantization["details_type"]) == "BlockwiseQuantization"


def block_scales(weights: TensorInfo, scales: np.ndarray | None, size: int) -> np.ndarray:
    """float32 [rows, blocks]."""
    divides = weights.rank == 2 and weights.dtype == np.int8 and size > 0 and weights.shape[1] % size == 0
    expect(divides and weights.size > 0, f"a matrix of signed weights that divides into blocks of {size}", weights)
    count = weights.size // size
    expect(scales is not None and scales.size == count and scales.dtype.kind == "f", f"{count} block scales", "others")
    assert scales is not None
    expect(np.isfinite(scales).all(), "finite block scales", "others")
    return scales.astype(np.float32).reshape(weights.shape[0], -1)


def details(tensor: Record, index: int) -> dict[str, Any]:
    """What LiteRT's `get_tensor_details` tells of a tensor, exactly as the file has it."""
    quantization = tensor["quantization"]
    quantized = quantization and quantization["scale"].size
    return {
        "name": text(tensor["name"]),
        "index": index,
        "shape": tensor["shape"].tolist(),
        "shape_signature": tensor["shape_signature"].tolist() or tensor["shape"].tolist(),
        "dtype": _DTYPES.get(type_name(tensor), "object"),
        "scales": quantization["scale"].tolist() if quantized else [],
        "zero_points": quantization["zero_point"].tolist() if quantized else [],
        "quantized_dimension": quantization["quantized_dimension"] if quantized else 0,
    }


def tensor_info(tensor: Record, wide_quantization: bool = False) -> TensorInfo:
    """Quantisation on 32- and 64-bit integers counts only with `wide_quantization`.

    Elsewhere it is a bias's, which no kernel reads, and which published models get wrong.
    """
    name, kind = text(tensor["name"]), type_name(tensor)
    if kind not in _DTYPES:
        raise UnsupportedError(f"armlet has no tensors of type {kind}")
    if NEWER_FIELDS in tensor:
        raise UnsupportedError(f"tensor {name!r} has {NEWER_FIELDS}")
    if tensor["external_buffer"]:
        raise UnsupportedError(f"tensor {name!r} has its data in another file")
    dtype, shape, signature = np.dtype(_DTYPES[kind]), tensor["shape"].tolist(), tensor["shape_signature"].tolist()
    try:
        quantizable = dtype.kind in "iu" and (dtype.itemsize < 4 or wide_quantization)
        quantization = read_quantization(tensor["quantization"], len(shape)) if quantizable else None
        if len(signature) != len(shape):
            signature = shape
        accepted = [None if min(n, declared) < 0 else n for n, declared in zip(shape, signature, strict=True)]
        return TensorInfo(shape, dtype, quantization, name, signature=accepted)
    except ModelError as error:
        raise ModelError(f"tensor {name!r}: {error}") from None


def read_quantization(record: Record | None, rank: int) -> Quantization | None:
    if record and record["details_type"]:
        if _is_blockwise(record):
            return None
        raise UnsupportedError("armlet has no custom or multi-axis quantisation")
    # A scale of zero means none, unless a quantiser measured a range and found only zeros there.
    if not record or not (record["scale"].any() or (record["scale"].size and record["min"].size)):
        return None
    scales = np.where(record["scale"] == 0, np.finfo(np.float32).tiny, record["scale"])
    zero_points = record["zero_point"] if record["zero_point"].size else 0
    expect(rank == 1 or scales.size == 1 or record["quantized_dimension"] >= 0, "a quantised axis", "a negative one")
    return Quantization(scales, zero_points, 0 if rank == 1 else record["quantized_dimension"])


class Weights:
    """The data of constants: views of the file wherever it stores them as NumPy does."""

    def __init__(self, parser: Parser, buffers: list[Record], limits: Limits) -> None:
        self._buffers = [parser.payload(x["data"], x["offset"], x["size"]) for x in buffers]
        self._file_size = len(parser.data)
        self._limits = limits
        self._allocated = 0

    def reserve(self, info: TensorInfo) -> None:
        """Count an array that is about to be made. Many tensors can share one small buffer, so the total counts."""
        expect(not info.is_open, f"a known shape for tensor {info.name!r}", info)
        self._allocated += math.prod(max(n, 1) for n in info.shape) * info.dtype.itemsize
        self._limits.check("tensor_bytes", self._allocated, "the size in bytes of unpacked weights and state")

    def value(self, tensor: Record, info: TensorInfo) -> np.ndarray | None:
        raw = item(self._buffers, tensor["buffer"], "buffer") if tensor["buffer"] else np.empty(0, np.uint8)
        if not raw.size and not tensor["sparsity"] and info.size:
            return None
        kind = type_name(tensor)
        plain = kind == info.dtype.name.upper() and kind != "BOOL" and not tensor["sparsity"]
        if not plain or info.size <= 0 or raw.ctypes.data % info.dtype.alignment:
            self.reserve(info)
        positions = _sparse_positions(tensor["sparsity"], info, self._file_size) if tensor["sparsity"] else None
        count = info.size if positions is None else len(positions)
        size = -(-count * _PACKED_BITS.get(kind, 16 if kind == "BFLOAT16" else 8 * info.dtype.itemsize) // 8)
        # LiteRT accepts a buffer that was padded for alignment.
        expect(size <= raw.size and not info.is_open, f"{size} bytes for tensor {info.name!r} of {info}", raw.size)
        values = _decoded(raw[:size], kind, info.dtype)[:count]
        if positions is not None:
            stored, values = values, np.zeros(info.size, info.dtype)
            values[positions] = stored
        values.flags.writeable = False
        return values.reshape(info.shape)


def _decoded(raw: np.ndarray, kind: str, dtype: np.dtype) -> np.ndarray:
    if bits := _PACKED_BITS.get(kind):  # lowest bits first; moving each field to the top extends its sign
        return ((raw[:, None] << np.arange(8 - bits, -1, -bits).astype(np.uint8)).view(dtype) >> (8 - bits)).ravel()
    if kind == "BFLOAT16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw != 0 if kind == "BOOL" else np.require(raw.view(dtype), requirements="A")


def _sparse_positions(sparsity: Record, info: TensorInfo, file_size: int) -> np.ndarray:
    """Where each stored value lies in the flat dense tensor.

    Some axes are cut into blocks, which adds an axis for each. The file then walks all axes in an order of its own,
    and stores each either whole or as compressed rows.
    """
    order, blocked = sparsity["traversal_order"].tolist(), sparsity["block_map"].tolist()
    levels, rank = sparsity["dim_metadata"], info.rank
    complete = sorted(order) == list(range(rank + len(blocked))) and len(levels) == len(order)
    expect(complete, f"sparse tensor {info.name!r} to describe each axis once", order)
    expect(len(set(blocked) & set(range(rank))) == len(blocked), "blocks on distinct axes", blocked)
    extents, strides = list(info.shape), [math.prod(info.shape[axis + 1 :]) for axis in range(rank)]
    for block, axis in enumerate(blocked):
        size = levels[order.index(rank + block)]["dense_size"]
        expect(size > 0 and extents[axis] % size == 0, f"a block size that divides {extents[axis]}", size)
        extents.append(size)
        strides.append(strides[axis])
        extents[axis], strides[axis] = extents[axis] // size, strides[axis] * size
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        extent = extents[axis]
        if NAMES["DimensionType"].get(level["format"]) == "DENSE":
            expect(level["dense_size"] == extent, f"a dense axis of {extent} in {info.name!r}", level["dense_size"])
            count = max(len(positions), 1) * extent
            expect(count <= 4 * file_size, f"no more values in {info.name!r} than the file can hold", count)
            positions = (positions[:, None] + np.arange(extent) * strides[axis]).ravel()
            continue
        segments, indices = (np.array(level[key].get("values", []), np.int64) for key in _COMPRESSED_ROWS)
        counts = np.diff(segments)
        rows_fit = len(segments) == len(positions) + 1 and segments[0] == 0 and segments[-1] == len(indices)
        within = ((counts >= 0) & (counts <= extent)).all() and ((indices >= 0) & (indices < extent)).all()
        expect(rows_fit and within, f"compressed rows that fit sparse tensor {info.name!r} of {info}", "others")
        positions = np.repeat(positions, counts) + indices * strides[axis]
    return positions
