"""Ways to damage a model's file. Each takes the bytes and a `random.Random`, and gives new bytes."""

import json
import struct

import onnx
from ai_edge_litert import schema_py_generated as tflite
from google.protobuf.descriptor import FieldDescriptor

from armlet.host import cache
from armlet.storage.container import Container, pack

INTEGERS = [0, 1, -1, 2, -2, 3, 4, 5, 7, 9, 16, 33, 127, 255, 256, 65535, 1 << 20, 2**31 - 1, -(2**31)]
WIDE_INTEGERS = [*INTEGERS, 1 << 40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-40, 1e30, float("inf"), float("nan")]


def mutate_bytes(data, random, places=None):
    """Overwrite a few bytes or words among `places`, or now and then cut the file or move a piece of it."""
    data, places = bytearray(data), places or range(len(data))
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        at, way = random.choice(places), random.random()
        word = at & ~3
        if way < 0.03:
            return bytes(data[:at])
        if way < 0.08:
            start = random.choice(places)
            data[at : at + 16] = data[start : start + random.choice([8, 16, 16, 24])]
        elif way < 0.35:
            data[at : at + 1] = bytes([random.randrange(256)])
        elif way < 0.6:
            old = int.from_bytes(data[word : word + 4], "little")
            data[word : word + 4] = ((old + random.choice([-4, -1, 1, 2, 4])) % 2**32).to_bytes(4, "little")
        elif way < 0.9:
            data[word : word + 4] = struct.pack("<i", random.choice(INTEGERS))
        else:
            data[word : word + 4] = struct.pack("<f", random.choice(FLOATS))
    return bytes(data)


def tflite_structure(data):
    """The offsets of all but the large weights, in which a change would find nothing."""
    model, weights = tflite.Model.GetRootAs(data), set()
    for buffer in map(model.Buffers, range(model.BuffersLength())):
        if buffer.DataLength() > 64:
            start = buffer._tab.Vector(buffer._tab.Offset(4))
            weights.update(range(start, start + buffer.DataLength()))
    return [at for at in range(len(data)) if at not in weights]


def mutate_onnx(data, random):
    """Change, drop or repeat fields, so that the file still parses."""
    model = onnx.ModelProto.FromString(data)
    for _ in range(random.choice([1, 1, 2, 3])):
        fields = list(_proto_fields(model))
        message, field, value = random.choice(fields)
        if field.type != FieldDescriptor.TYPE_MESSAGE and random.random() < 0.85:
            if field.is_repeated:
                value[random.randrange(len(value))] = _proto_value(field, value[0], fields, random)
            else:
                setattr(message, field.name, _proto_value(field, value, fields, random))
        elif not field.is_repeated:
            message.ClearField(field.name)
        elif random.random() < 0.5:
            del value[random.randrange(len(value))]
        else:
            value.append(random.choice(value))
    return model.SerializeToString()


def _proto_fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for inner in value if field.is_repeated else [value]:
                yield from _proto_fields(inner)


def _proto_value(field, old, fields, random):
    if field.enum_type:
        return random.choice(field.enum_type.values).number
    if isinstance(old, str):
        return random.choice(["", *(x for _, other, x in fields if isinstance(x, str) and other.name == field.name), *(
            x[0] for _, other, x in fields if other is field and field.is_repeated
        )])  # fmt: skip
    if isinstance(old, bytes):
        return mutate_bytes(old, random) if old else b"?"
    if isinstance(old, float):
        return random.choice(FLOATS)
    value = random.choice(WIDE_INTEGERS if field.type == FieldDescriptor.TYPE_INT64 else INTEGERS)
    return abs(value) if field.type == FieldDescriptor.TYPE_UINT64 else value


def mutate_armlet(data, random):
    """Change values in the stored network, and repair the checksum. Plans are dropped, so that the network is used."""
    container = Container(memoryview(data))
    sections, blobs = {name: container.sections[name] for name in ("interface", "metadata", "network")}, dict(container)
    section = random.choice(["interface", *["network"] * 7])
    document = json.loads(bytes(blobs[sections[section]]))
    for _ in range(random.choice([1, 1, 2])):
        slots = list(_json_slots(document))
        holder, key = random.choice(slots)
        old, way = holder[key], random.random()
        if way < 0.1:
            del holder[key]
        elif way < 0.25:
            holder[key] = random.choice([None, True, "", [], {}, 1.5, 3, [[1]], {"object": 0}])
        elif type(old) in (int, float):
            holder[key] = random.choice([old + 1, old - 1, *(WIDE_INTEGERS if type(old) is int else FLOATS)])
        else:
            alike = [other[at] for other, at in slots if at == key and type(other[at]) is type(old)]
            holder[key] = json.loads(json.dumps(random.choice(alike)))
    text = json.dumps(document).encode()
    sections[section] = cache.digest(text).hex()
    return b"".join(pack(sections, blobs | {sections[section]: memoryview(text)}))


def _json_slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _json_slots(value[key])
