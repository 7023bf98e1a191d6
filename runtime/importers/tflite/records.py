"""A TFLite flatbuffer as plain dicts, lists and arrays, keyed by the schema's own field names."""

import functools
import struct
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from armlet.errors import ModelError, expect
from armlet.importers.tflite.schema import NAMES, TABLES

Record = dict[str, Any]

NEWER_FIELDS = "fields newer than armlet's schema"
"""A record has this key when its table sets fields that the schema lacks."""

_SCALARS = {
    name: struct.Struct(f"<{code}")
    for name, code in {
        **{"bool": "?", "float32": "f", "int8": "b", "int32": "i", "int64": "q"},
        **{"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"},
    }.items()
}
# What is raised when an offset leads outside the data, or to nonsense.
_BAD_OFFSET = (struct.error, TypeError, ValueError, LookupError, OverflowError)
_FLEXBUFFER_DEPTH = 8


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def truncated(size: int) -> ModelError:
    return ModelError(
        f"the TFLite model is truncated or corrupt: it refers to data outside its {size:,} bytes. "
        "If it was downloaded, download it again"
    )


class _Field(NamedTuple):
    slot: int
    name: str
    kind: str
    is_vector: bool
    absent: Any
    """Its value in a table that leaves it out."""


@functools.cache
def _fields(table: str) -> list[_Field]:
    fields = []
    for slot, field in enumerate(TABLES.get(table, "").split()):
        if field != "-":
            name, kind, *default = field.replace("=", ":").split(":")
            element = kind.strip("[]")
            absent: Any = None
            if element != kind:
                absent = np.empty(0, element) if element in _SCALARS else ()
            elif kind in _SCALARS:
                absent = np.dtype(kind).type(float(*default)).item()
            fields.append(_Field(slot, name, element, element != kind, absent))
    return fields


class Parser:
    def __init__(self, data: Any) -> None:
        self.data = memoryview(data).toreadonly().cast("B")
        # Offsets may lead to one part many times over. Counting what is read keeps the work linear in the file's size.
        self._allowance = 4 * len(self.data) + (1 << 16)

    def spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise ModelError("the TFLite model is truncated or corrupt: it describes far more than the file can hold")

    def model(self) -> Record:
        expect(self.data[4:8] == b"TFL3", "a TFLite model, with 'TFL3' at its fifth byte", bytes(self.data[4:8]))
        try:
            return self._record("Model", self._follow(0))
        except _BAD_OFFSET as error:
            raise truncated(len(self.data)) from error

    def payload(self, inside: np.ndarray, offset: int, size: int) -> np.ndarray:
        """Bytes that lie in the flatbuffer or, in models of 2 GB and more, after it. An offset of 1 means none."""
        if inside.size or offset <= 1:
            return inside.view(np.uint8)
        if offset + size > len(self.data):
            raise truncated(len(self.data))
        return np.frombuffer(self.data, np.uint8, size, offset)

    def _scalar(self, kind: str, position: int) -> Any:
        if position < 0:  # which `struct` would count from the end
            raise truncated(len(self.data))
        return _SCALARS[kind].unpack_from(self.data, position)[0]

    def _follow(self, position: int) -> int:
        return position + self._scalar("uint32", position)

    def _record(self, table: str, position: int) -> Record:
        """A table starts with the distance back to its vtable, which holds two sizes and then each field's offset."""
        self.spend(4)
        vtable = position - self._scalar("int32", position)
        slots = max(self._scalar("uint16", vtable) // 2 - 2, 0)
        fields = _fields(table)
        known = fields[-1].slot + 1 if fields else 0
        self.spend(max(slots - known, 0) // 8)
        offsets = struct.unpack_from(f"<{slots}H", self.data, vtable + 4)
        record: Record = {NEWER_FIELDS: True} if any(offsets[known:]) else {}
        for slot, name, kind, is_vector, absent in fields:
            offset = offsets[slot] if slot < slots else 0
            if kind in NAMES:  # a union, whose table the field before it names
                member = NAMES[kind].get(record[f"{name}_type"], "NONE")
                record[name] = self._value(member, position + offset) if offset and member != "NONE" else {}
            elif not offset:
                record[name] = absent
            elif is_vector:
                record[name] = vector = self._vector(kind, position + offset)
                self.spend(vector.nbytes if isinstance(vector, np.ndarray) and table != "Buffer" else 0)
            else:
                record[name] = self._value(kind, position + offset)
        return record

    def _value(self, kind: str, position: int) -> Any:
        if kind in _SCALARS:
            return self._scalar(kind, position)
        if kind == "string":
            characters = self._array("uint8", position)
            self.spend(characters.size)
            return characters.tobytes()
        return self._record(kind, self._follow(position))

    def _vector(self, kind: str, position: int) -> np.ndarray | list[Record]:
        if kind in _SCALARS:
            return self._array(kind, position)
        first, count = self._follow(position) + 4, self._array("uint32", position).size
        return [self._value(kind, first + 4 * index) for index in range(count)]

    def _array(self, kind: str, position: int) -> np.ndarray:
        start = self._follow(position)
        return np.frombuffer(self.data, kind, self._scalar("uint32", start), start + 4)

    def flexbuffer_map(self, raw: np.ndarray) -> Record | None:
        """A custom operator's options, or None if they are not a FlexBuffer map."""
        self.spend(raw.nbytes)
        try:
            root = flexbuffers.GetRoot(raw.tobytes())
            return self._flexible(root, 0) if root.IsMap else None
        except _BAD_OFFSET:
            return None

    def _flexible(self, reference: Any, depth: int) -> Any:
        expect(depth < _FLEXBUFFER_DEPTH, f"custom options nested less than {_FLEXBUFFER_DEPTH} deep", "more")
        if reference.IsMap:
            entries = reference.AsMap
            pairs = zip(entries.Keys, entries.Values, strict=True)
            return {self._flexible(key, depth + 1): self._flexible(value, depth + 1) for key, value in pairs}
        if reference.IsVector or reference.IsTypedVector or reference.IsFixedTypedVector:
            form = "AsVector" if reference.IsVector else "AsTypedVector" if reference.IsTypedVector else None
            items = getattr(reference, form or "AsFixedTypedVector")
            self.spend(len(items))
            return [self._flexible(items[index], depth + 1) for index in range(len(items))]
        value = reference.Value
        self.spend(len(value) if isinstance(value, str | bytes | bytearray) else 1)
        return bytes(value) if isinstance(value, bytearray) else value
