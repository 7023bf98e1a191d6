"""Arrays and tensor infos from their protobuf messages."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from armlet.errors import ModelError, UnsupportedError, expect
from armlet.graph.tensor import TensorInfo
from armlet.host import files
from armlet.importers.onnx.common import element_type
from armlet.options import Limits

_NONE: Mapping[Any, Any] = {}


def declared_info(value: onnx.ValueInfoProto) -> TensorInfo:
    """What a graph says of a tensor. Without a declared type it counts as float32."""
    declared = value.type.tensor_type
    dtype = element_type(declared.elem_type or onnx.TensorProto.FLOAT)
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param) or None
        for dim in declared.shape.dim
    ]
    return TensorInfo(shape if declared.HasField("shape") else None, dtype, name=text(value.name))


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def is_narrow(proto: onnx.TensorProto) -> bool:
    """Whether it has one of the packed integer or short float types, from bfloat16 on, that NumPy lacks."""
    return proto.data_type >= onnx.TensorProto.BFLOAT16


class Weights:
    """Reads a model's stored tensors, from the file or from files in its folder."""

    def __init__(
        self,
        path: Path | None,
        limits: Limits,
        lifted: Mapping[bytes, memoryview] = _NONE,
        external: Mapping[str, bytes] = _NONE,
    ) -> None:
        self.path = path
        self.limits = limits
        self._files: dict[Path, np.ndarray] = {}
        self._total = 0
        self._lifted = lifted
        self.external = {name: np.frombuffer(content, np.uint8) for name, content in external.items()}
        """The content of each file that was read, by the model's name for it."""

    def dense(self, proto: onnx.TensorProto) -> np.ndarray:
        """Narrow types come widened, to int8, uint8 or float32."""
        name = f"tensor {text(proto.name)!r}"
        dtype = self._widened_type(proto) if is_narrow(proto) else element_type(proto.data_type)
        external = proto.data_location == onnx.TensorProto.EXTERNAL
        self._reserve(name, proto.dims, dtype, copied=is_narrow(proto) or not external)
        try:
            if external:
                stored = self._external(
                    name, proto, None if is_narrow(proto) else math.prod(proto.dims) * dtype.itemsize
                )
            elif self._lifted and (lifted := self._lifted.get(proto.raw_data)):
                stored = np.frombuffer(lifted, np.uint8)
            else:
                stored = None
            if stored is None:
                array = numpy_helper.to_array(proto)
            elif is_narrow(proto):
                array = numpy_helper.to_array(
                    onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=stored.tobytes())
                )
            else:
                array = stored.view(dtype.newbyteorder("<")).reshape(proto.dims)
        except (ValueError, OSError) as error:
            raise ModelError(f"{name}: expected the data of {dtype}{list(proto.dims)}, got {error!r}") from error
        if dtype.kind == "b":
            return np.asarray(array.view(np.uint8) != 0)
        if files.mapping_allowed.get():  # it is only on its way to the cache, which aligns it
            return np.require(array, dtype)
        # A view of one tensor would keep the whole file in memory, beside the copies of those that are not aligned.
        return np.require(array, dtype, "A") if external or stored is None else np.array(array, dtype)

    def sparse(self, proto: onnx.SparseTensorProto) -> np.ndarray:
        name = f"sparse tensor {text(proto.values.name)!r}"
        self._reserve(name, proto.dims, element_type(proto.values.data_type), copied=True)
        values, indices = self.dense(proto.values), self.dense(proto.indices)
        expect((indices >= 0).all(), f"indices that are not negative in {name}", "others")
        array = np.zeros(tuple(proto.dims), values.dtype)
        if indices.ndim == 2:
            indices = np.ravel_multi_index(tuple(indices.T), array.shape)
        array.reshape(-1)[indices] = values
        return array

    @staticmethod
    def _widened_type(proto: onnx.TensorProto) -> np.dtype:
        name = helper.tensor_dtype_to_np_dtype(proto.data_type).name
        return np.dtype("int8" if name.startswith("int") else "uint8" if name.startswith("uint") else "float32")

    def _reserve(self, name: str, dims: Sequence[int], dtype: np.dtype, copied: bool) -> None:
        """The total counts too, since a function's constants are read again for each call."""
        expect(min(dims, default=0) >= 0, f"extents that are not negative in {name}", list(dims))
        size = TensorInfo(dims, dtype).nbytes
        self.limits.check("tensor_bytes", size, f"the size in bytes of {name}")
        self._total += size * copied
        self.limits.check("tensor_bytes", self._total, "the size in bytes of the model's constants")

    def _external(self, name: str, proto: onnx.TensorProto, size: int | None) -> np.ndarray:
        fields = {entry.key: text(entry.value) for entry in proto.external_data}
        location = fields.get("location", "")
        if location not in self.external:
            self.external[location] = self._file(name, location)
        data, offset = self.external[location], int(fields.get("offset", 0))
        length = int(fields.get("length", 0)) or (len(data) - offset if size is None else size)
        within = 0 <= offset <= offset + length <= len(data)
        expect(within, f"bytes {offset} to {offset + length} of {location!r} for {name}", f"a file of {len(data)}")
        return data[offset : offset + length]

    def _file(self, name: str, location: str) -> np.ndarray:
        if self.path is None:
            raise UnsupportedError(f"{name} is stored in the file {location!r}: load the model by its path, not bytes")
        found = files.external_path(str(self.path), location)
        expect(found, f"the external data of {name} inside the model's folder, links included", repr(location))
        path = Path(found or "")
        expect(path.is_file(), f"the external data of {name} in the file {location!r}", "no such file")
        if path not in self._files:  # once for all its tensors, so that overlapping ones cannot multiply the memory
            with open(path, "rb") as file:
                self._files[path] = np.frombuffer(files.content(file), np.uint8)
        return self._files[path]
