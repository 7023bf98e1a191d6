"""Graphs and plain data to JSON and blobs, and back. Decoding calls nothing but the constructors of data classes."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from armlet import ops
from armlet.backend.registry import get_backend
from armlet.errors import UnsupportedError, expect, malformed
from armlet.graph import Graph, Layer, State, Tensor
from armlet.graph.descriptor import Op
from armlet.graph.sizes import Size
from armlet.graph.tensor import TensorInfo
from armlet.host import cache, paging
from armlet.ops.precompiled import Precompiled
from armlet.storage.container import Blobs

# A network's classes are stored under their public names, so that files outlive a move between modules.
# A plan's are stored by module: only the build that wrote a plan reads it.
_PUBLIC = {
    **dict.fromkeys(("Graph", "Layer", "State", "Tensor"), "graph"),
    **dict.fromkeys(("TensorInfo", "Quantization"), "graph.tensor"),
    "Interface": "graph.interface",
    "Imported": "importers.imported",
}
_VERSION_1_NAMES = {"armlet.storage.source:Interface": "Interface", "ops.Imported": "Imported"}
_PLAIN = frozenset({type(None), bool, int, float, str})
_COLLECTIONS = {"list": list, "set": set, "frozenset": frozenset}
_SPANS = {"range": range, "slice": slice}
_COMPARE_FROM_BYTES = 1 << 14


def encode(value: Any, blobs: dict[str, memoryview], backends: Sequence[str] = (), known: Blobs | None = None) -> str:
    """Add the value's document and arrays to `blobs`, and give the document's name.

    Anything but plain data, armlet's own data classes and those of `backends` is an `UnsupportedError`.
    An array that equals one of the `known` blobs takes its name, since comparing is much quicker than hashing.
    """
    encoder = _Encoder(blobs, backends, known or {})
    root = encoder.value(value)
    return encoder.blob(json.dumps({"objects": encoder.objects, "root": root}, separators=(",", ":")).encode())


def decode(name: str, blobs: Blobs, backends: Sequence[str] = (), code: bool = False) -> Any:
    """The value of a document. Its arrays are read-only views of the blobs. Only with `code` may it hold any."""
    with malformed("the stored data"):
        document = json.loads(bytes(blobs[name]))
        decoder = _Decoder(blobs)
        kinds: dict[str, type] = {}
        for kind_name, fields in document["objects"]:
            kind = kinds.get(kind_name) or kinds.setdefault(kind_name, _find_class(kind_name, backends))
            expect(code or not issubclass(kind, Precompiled), "a network without compiled code", repr(kind_name))
            # Only the tracer makes these, and nothing checks them again.
            expect(code or not (kind is Size or hasattr(kind, "with_graphs")), "a network's class", repr(kind_name))
            decoder.objects.append(_checked(kind(**{key: decoder.value(entry) for key, entry in fields.items()})))
        return decoder.value(document["root"])


class _Encoder:
    def __init__(self, blobs: dict[str, memoryview], backends: Sequence[str], known: Blobs) -> None:
        self.objects: list[Any] = []
        """Each object after those it refers to, so that neither side recurses along a chain of layers."""
        self._blobs = blobs
        self._backends = backends
        self._seen: dict[int, tuple[Any, Any]] = {}  # holding each object keeps its id from being used again
        self._class_names: dict[type, str] = {}
        self._known = {_sample(blob): (name, blob) for name, blob in known.items() if len(blob) >= _COMPARE_FROM_BYTES}

    def blob(self, data: cache.Buffer) -> str:
        name, candidate = self._known.get(_sample(data), ("", b""))
        if not (name and _same_bytes(data, candidate)):
            name = cache.digest(data).hex()
        self._blobs.setdefault(name, memoryview(data))
        paging.release_pages(data)
        return name

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is tuple:
            return [entry if type(entry) in _PLAIN else self.value(entry) for entry in value]
        if kind in _COLLECTIONS.values():
            return {kind.__name__: self.value(tuple(value))}
        if kind in _SPANS.values():
            return {kind.__name__: self.value((value.start, value.stop, value.step))}
        if kind is dict:
            return {"dict": self.value(tuple(value.items()))}
        if kind is bytes:
            return {"bytes": self.blob(value)}
        if isinstance(value, np.dtype):
            return {"dtype": _dtype_name(value)}
        if isinstance(value, np.generic):
            return {"scalar": [_dtype_name(value.dtype), value.tobytes().hex()]}
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._array(value) if isinstance(value, np.ndarray) else self._object(value)
        return self._seen[id(value)][1]

    def _array(self, array: np.ndarray) -> Any:
        dtype = _dtype_name(array.dtype)
        stored = array[(..., *(slice(None) if stride else slice(1) for stride in array.strides))]  # undo broadcasting
        data = np.ascontiguousarray(stored).reshape(-1).view(np.uint8).data
        return {"array": [dtype, array.shape, stored.shape, self.blob(data)]}

    def _object(self, value: Any) -> Any:
        kind = Graph if isinstance(value, Graph) else type(value)
        if kind not in self._class_names:
            self._class_names[kind] = _class_name(kind, self._backends)
        fields = {name: self.value(getattr(value, name)) for name in _fields(kind)}
        self.objects.append([self._class_names[kind], fields])
        return {"object": len(self.objects) - 1}


class _Decoder:
    def __init__(self, blobs: Blobs) -> None:
        self.objects: list[Any] = []
        self._blobs = blobs

    def value(self, stored: Any) -> Any:
        if type(stored) is list:
            return tuple([entry if type(entry) in _PLAIN else self.value(entry) for entry in stored])
        if type(stored) is not dict:
            return stored
        ((tag, content),) = stored.items()
        match tag:
            case "object":
                return self.objects[content]
            case "array":
                dtype, shape, stored_shape, blob = content
                array = np.frombuffer(self._blobs[blob].toreadonly(), _dtype(dtype)).reshape(stored_shape)
                return array if shape == stored_shape else np.broadcast_to(array, shape)
            case "dict":
                return dict(self.value(content))
            case "bytes":
                return bytes(self._blobs[content])
            case "dtype":
                return _dtype(content)
            case "scalar":
                return np.frombuffer(bytes.fromhex(content[1]), _dtype(content[0]))[0]
            case "range" | "slice":
                return _SPANS[tag](*self.value(content))
        return _COLLECTIONS[tag](self.value(content))


def _sample(data: cache.Buffer) -> tuple[int, bytes]:
    """Enough to tell most blobs apart."""
    return len(data), bytes(data[len(data) // 2 : len(data) // 2 + 256])


def _same_bytes(first: cache.Buffer, second: cache.Buffer) -> bool:
    a, b, step = np.frombuffer(first, np.uint8), np.frombuffer(second, np.uint8), 1 << 16
    if a.ctypes.data == b.ctypes.data:  # a view of a mapped file, whose pages need not be read
        return True
    return all(np.array_equal(a[at : at + step], b[at : at + step]) for at in range(0, len(a), step))


def _dtype_name(dtype: np.dtype) -> str:
    if dtype.kind not in "biufc":
        raise UnsupportedError(f"expected numeric or boolean data to store, got {dtype}")
    return dtype.str


@functools.lru_cache
def _dtype(name: str) -> np.dtype:
    expect(isinstance(name, str) and name[1] in "biufc" and name[2:].isdigit(), "a numeric type", repr(name))
    return np.dtype(np.dtype(name).name if name[0] != ">" else name)


def _fields(kind: Any) -> Sequence[str]:
    if isinstance(kind, enum.EnumType):
        return ["value"]
    return getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind) if field.init]


def _class_name(kind: type, backends: Sequence[str]) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    if kind.__name__ in _PUBLIC and kind.__module__.startswith("armlet."):
        name = kind.__name__
    elif getattr(ops, kind.__name__, None) is kind:
        name = f"ops.{kind.__name__}"
    if _find_class(name, backends) is not kind:
        raise UnsupportedError(f"cannot store {name!r}: another class goes by that name")
    return name


def _find_class(name: str, backends: Sequence[str]) -> type:
    """The data class of that name. No module outside armlet is ever imported for it."""
    name = _VERSION_1_NAMES.get(name, name)
    if name in _PUBLIC:
        return getattr(import_module(f"armlet.{_PUBLIC[name]}"), name)
    module, _, attribute = name.partition(":")
    found: Any = None
    if name.startswith("ops."):
        found = getattr(ops, name.removeprefix("ops."), None)
    elif module.startswith("armlet.") and not module.startswith("armlet.tools") and "__" not in module:
        found = getattr(import_module(module), attribute, None)
    elif module.partition(".")[0] in {type(get_backend(each)).__module__.partition(".")[0] for each in backends}:
        found = getattr(sys.modules.get(module), attribute, None)
    if not (isinstance(found, type) and _is_data(found) and (not attribute or found.__module__ == module)):
        raise UnsupportedError(f"expected plain data or a class of armlet or a chosen backend, got {name!r}")
    return found


def _is_data(kind: type) -> bool:
    frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return frozen or issubclass(kind, enum.Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _checked(value: Any) -> Any:
    """The object, if it has the structure that the rest of armlet takes for granted."""
    match value:
        case TensorInfo():
            fine = len(value.signature) == value.rank and _all(value.signature, int | str | None)
            fine = fine and isinstance(value.name, str)
        case Tensor(info, data, origin):
            fine = isinstance(info, TensorInfo) and isinstance(origin, Tensor | None)
            if fine and data is not None:
                fine = isinstance(data, np.ndarray | np.generic) and (data.shape, data.dtype) == (
                    info.shape,
                    info.dtype,
                )
        case Layer(op, inputs, outputs, name):
            fine = isinstance(op, Op) and _all((*inputs, *outputs), Tensor) and isinstance(name, str)
        case State(initial, current, updated):
            fine = isinstance(initial, np.ndarray) and _all((current, updated), Tensor)
        case Graph(inputs, outputs, layers, states):
            fine = _all((*inputs, *outputs, *states), str) and _all((*inputs.values(), *outputs.values()), Tensor)
            fine = fine and isinstance(layers, list | tuple) and _all(layers, Layer) and _all(states.values(), State)
        case _:
            fine = True
    expect(fine, f"a well-formed {type(value).__name__}", "one with fields of the wrong kind")
    return value


def _all(values: Any, kind: Any) -> bool:
    return all(isinstance(value, kind) for value in values)
