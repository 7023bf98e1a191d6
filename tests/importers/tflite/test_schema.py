"""armlet's copy of the schema against LiteRT's. After an upgrade of LiteRT, a failure here shows what to add."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as litert

from armlet.importers.tflite import schema
from armlet.importers.tflite.records import Parser
from tests.importers.tflite.cases import CASES
from tests.shared import shared_file


class Spy:
    """Stands in for a table that has every field, and notes how a generated accessor reads one."""

    Pos, Bytes = 0, b""

    def __init__(self):
        self.slot = self.kind = None

    def Offset(self, offset):
        self.slot = (offset - 4) // 2
        return 4

    def Get(self, flags, position):
        self.kind = flags.name

    def String(self, position):
        self.kind = "string"

    def Union(self, table, offset):
        self.kind = "union"

    def Vector(self, position):
        return 0

    Indirect = Vector


def litert_fields(name):
    """A table in the notation of `schema.TABLES`."""
    size = []
    getattr(litert, f"{name}Start")(SimpleNamespace(StartObject=size.append))
    fields, table = ["-"] * size[0], getattr(litert, name)()
    for attribute, default in vars(getattr(litert, f"{name}T")()).items():
        accessor = attribute[0].upper() + attribute[1:]
        table._tab, is_vector = Spy(), hasattr(table, f"{accessor}Length")
        value = getattr(table, accessor)(*[0] * is_vector)
        kind = table._tab.kind or type(value).__name__
        if kind == "union":
            kind = {"Details": "QuantizationDetails"}.get(accessor, accessor)
            kind = "SparseIndexVector" if kind.startswith("Array") else kind
        key = re.sub(r"(?=[A-Z])", "_", attribute).lower()
        kind = f"[{kind}]" if is_vector else kind
        fields[table._tab.slot] = f"{key}:{kind}={default:g}" if default else f"{key}:{kind}"
    return fields


def litert_tables():
    tables = {name: litert_fields(name) for name in vars(litert) if hasattr(litert, f"{name}T")}
    return {name: fields for name, fields in tables.items() if fields}


def litert_enum(name):
    return {value: key for key, value in vars(getattr(litert, name)).items() if not key.startswith("_")}


def test_the_tables_are_litert_s():
    assert {name: fields.split() for name, fields in schema.TABLES.items()} == litert_tables()


@pytest.mark.parametrize("name", schema.ENUMS)
def test_the_enumerations_are_litert_s(name):
    assert schema.NAMES[name] == litert_enum(name)


def assert_same(ours, theirs):
    if hasattr(theirs, "Pack"):
        assert len(ours) == len(vars(theirs))
        for key, value in ours.items():
            assert_same(value, getattr(theirs, re.sub(r"_(.)", lambda match: match[1].upper(), key)))
    elif theirs is None:
        assert ours is None or len(ours) == 0
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_every_field_is_read_as_litert_reads_it():
    for data, _ in (case.model() for case in {case.operator: case for case in CASES}.values()):
        assert_same(Parser(data).model(), litert.ModelT.InitFromPackedBuf(data, 0))


@pytest.mark.parametrize("name", ["face_detect_sparse_f16", "kws_lstm_int8", "micro_speech_int8", "dtln_dynrange"])
def test_files_that_converters_wrote_are_read_as_litert_reads_them(name):
    data = shared_file(f"{name}.tflite").read_bytes()
    assert_same(Parser(data).model(), litert.ModelT.InitFromPackedBuf(data, 0))
