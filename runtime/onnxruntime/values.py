"""`OrtValue` and `IOBinding`: NumPy arrays under ONNX Runtime's names."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from armlet.onnxruntime.errors import InvalidArgument, ignored, refused

_ELEMENT_TYPES = dict(
    zip((*range(1, 8), *range(9, 14)), map(np.dtype, "f4 u1 i1 u2 i2 i4 i8 ? f2 f8 u4 u8".split()), strict=True)  # noqa: SIM905
)
_TYPE_NAMES = {"float32": "float", "float64": "double"}


def type_name(dtype: np.dtype) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype.name, dtype.name)})"


def _dtype(element_type: Any) -> np.dtype:
    """From a NumPy type, or one of ONNX's codes."""
    if isinstance(element_type, int) and element_type not in _ELEMENT_TYPES:
        raise InvalidArgument(f"expected an element type that NumPy has, got ONNX's type {element_type}")
    return _ELEMENT_TYPES[element_type] if isinstance(element_type, int) else np.dtype(element_type)


def _require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise InvalidArgument(f"expected the device 'cpu', the only one that armlet runs on, got {device_type!r}")


class OrtDevice:
    """The CPU."""

    @staticmethod
    def make(ort_device_name: str, device_id: int = 0, vendor_id: int = -1, memory_type: Any = None) -> OrtDevice:
        _require_cpu(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    device_type = device_vendor_id = device_mem_type = device_id


class OrtValue:
    """An array, or a list of them for a sequence. It shares the memory of the array that it was made from."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> OrtValue:
        return cls(np.asarray(data, order="C").view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        return cls(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        if not self.is_tensor():
            raise InvalidArgument("expected an OrtValue that holds a tensor, got a sequence")
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: Any) -> None:
        array, new = self.numpy(), np.asarray(data)
        if new.dtype != array.dtype or new.size != array.size:
            raise InvalidArgument(f"expected {array.dtype}{self.shape()}, got {new.dtype}{list(new.shape)}")
        array[...] = new.reshape(array.shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if self.is_tensor():
            return type_name(self._value.dtype)
        return f"seq({type_name(self._value[0].dtype if self._value else np.dtype('f4'))})"

    def element_type(self) -> int:
        return next(code for code, dtype in _ELEMENT_TYPES.items() if dtype == self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    as_sparse_tensor = ort_value_from_sparse_tensor = refused("sparse tensors", "pass a dense array")


def plain(value: Any) -> Any:
    return value._value if isinstance(value, OrtValue) else value


def _at_address(element_type: Any, shape: Sequence[int], address: int) -> np.ndarray:
    """The caller's memory, which the caller must keep alive."""
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise InvalidArgument("expected the address of a buffer, got 0")
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)) if size else None)


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`. Bound memory is read and written at each call."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = plain(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = plain(ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _require_cpu(device_type)
        self._inputs[name] = _at_address(element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, each call gives a fresh array."""
        _require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise InvalidArgument("expected `element_type` and `shape` beside `buffer_ptr`")
        else:
            self._outputs[name] = OrtValue(_at_address(element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [x.numpy().copy() if x.is_tensor() else [item.copy() for item in plain(x)] for x in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, []

    synchronize_inputs = synchronize_outputs = ignored

    def _deliver(self, results: Sequence[Any]) -> None:
        """Into all of the bound outputs, or none."""
        pairs = list(zip(self._outputs.values(), results, strict=True))
        for name, (bound, x) in zip(self._outputs, pairs, strict=True):
            if bound and (bound.shape(), bound.numpy().dtype) != (list(x.shape), x.dtype):
                got = f"{bound.numpy().dtype}{bound.shape()}"
                raise InvalidArgument(f"output {name!r}: expected a buffer of {x.dtype}{list(x.shape)}, got {got}")
        for bound, x in pairs:
            if bound:
                bound.update_inplace(x)
        self._results = [bound or OrtValue(x) for bound, x in pairs]
