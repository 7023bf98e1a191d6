"""A model's weights are held, read and written no more often than they must be."""

import os
import pickle
import sys
import time

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import armlet
from armlet.host import cache, files, paging
from armlet.importers.onnx.lifting import lift_weights
from armlet.storage import reading
from tests.support import integers, is_mapped, onnx_dense, onnx_model, python

pytestmark = pytest.mark.usefixtures("cache_folder")

WIDTH = 600


def save(path, rows=2, seed=1, external=False):
    model, meaning = onnx_dense(WIDTH, rows, seed)
    onnx.save(model, path, save_as_external_data=external, location="weights.bin")
    return meaning


def test_the_network_leaves_the_cache_once_the_plan_is_enough(tmp_path):
    save(path := tmp_path / "model.onnx")
    armlet.load(path, "ref")
    assert 1 < cache.usage().nbytes / path.stat().st_size < 1.1


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("fate", ["kept", "removed", "replaced"])
def test_the_network_is_read_again_whatever_became_of_its_name(tmp_path, fate, external):
    meaning, x = save(path := tmp_path / "model.onnx", external=external), integers(3, WIDTH)
    models = [armlet.load(path, "ref") for _ in ("cold", "warm")]
    if fate != "kept":
        path.unlink()
        (tmp_path / "weights.bin").unlink(missing_ok=True)
    if fate == "replaced":
        save(path, seed=2, external=external)
    for model in [*models, python_copy(models[1])]:
        assert_array_equal(model.with_shapes({"x": x.shape}).run(x)["y"], meaning(x))
        cache.clear()


def python_copy(model):
    """As another process would get it."""
    function, (_, *others) = model.__reduce__()
    return function(os.urandom(8).hex(), *pickle.loads(pickle.dumps(others)))


def test_a_file_that_was_written_over_never_gives_other_weights(tmp_path):
    meaning, x = save(path := tmp_path / "model.onnx"), integers(2, WIDTH)
    model = armlet.load(path, "ref")
    save(path, seed=2)
    assert_array_equal(model.run(x)["y"], meaning(x))
    with pytest.raises(armlet.ModelError, match="written over"):
        model.with_shapes({"x": (3, WIDTH)})


def test_a_large_network_is_never_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_LARGE_BYTES", 1 << 20)
    meaning = save(path := tmp_path / "model.onnx", "n")
    for rows in (2, 3):
        x = integers(rows, WIDTH)
        assert_array_equal(armlet.load(path, "ref").run(x)["y"], meaning(x))
        assert cache.usage().nbytes < 1.1 * path.stat().st_size


def test_a_model_past_the_bound_runs_and_that_is_said_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ARMLET_CACHE_SIZE", "1M")
    meaning, x = save(path := tmp_path / "model.onnx"), integers(2, WIDTH)
    for _ in range(2):
        assert_array_equal(armlet.load(path, "ref").run(x)["y"], meaning(x))
    assert ["no room" in record.message for record in caplog.records] == [True]


def test_a_cold_load_leaves_the_parser_out_and_says_what_it_did(tmp_path):
    save(path := tmp_path / "model.onnx")
    code = """
import logging, sys, armlet
logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")
armlet.load(sys.argv[1], "ref")
print("onnx" in sys.modules)
"""
    cold, warm = ([line.split()[0] for line in python(code, path).splitlines()] for _ in range(2))
    assert (cold, warm) == (["reading", "planned", "False"], ["found", "found", "False"])


def test_a_file_is_hashed_again_only_once_it_changes(tmp_path, monkeypatch):
    def digest():
        with open(path, "rb") as file:
            return files.digest(file)

    (path := tmp_path / "model").write_bytes(first := bytes(1 << 20))
    now, reads, pieces = time.time(), [], files.pieces
    monkeypatch.setattr(files, "pieces", lambda file: reads.append(file) or pieces(file))
    monkeypatch.setattr(time, "time", lambda: now + 10)
    assert [digest(), digest(), len(reads)] == [cache.digest(first), cache.digest(first), 1]
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(second := b"1" + first[1:])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest() == cache.digest(second)


@pytest.mark.parametrize("public", [True, False])
def test_entries_are_as_secret_as_their_model(tmp_path, cache_folder, monkeypatch, public):
    save(path := tmp_path / "model.onnx")
    path.chmod(0o600)
    assert not files.are_public(str(path), [""])
    monkeypatch.setattr(files, "are_public", lambda *_: public)
    before = os.umask(0o22)
    try:
        armlet.load(path, "ref")
    finally:
        os.umask(before)
    assert {entry.stat().st_mode & 0o777 for entry in cache_folder.iterdir()} == {0o644 if public else 0o600}


def test_lifting_changes_nothing_but_the_large_weights():
    weights = {"a": integers(300, 300), "b": integers(3), "c": integers(200, 200, seed=1)}
    model = onnx_model([helper.make_node("Sum", list(weights), ["y"])], {}, {"y": None}, weights)
    data = model.SerializeToString()
    structure, lifted = lift_weights(memoryview(data))
    restored = onnx.load_from_string(structure)
    for tensor in restored.graph.initializer:
        tensor.raw_data = bytes(lifted.get(tensor.raw_data, tensor.raw_data))
    assert (restored, len(lifted), len(structure) < 1000) == (model, 2, True)
    assert lift_weights(memoryview(data[:-100_000])) == (data[:-100_000], {})


def test_arrays_are_set_aside_in_their_own_layout_and_only_on_request(cache_folder, monkeypatch):
    monkeypatch.setattr(paging, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(paging, "_FILE_BYTES", 1 << 20)
    arrays = [integers(50, 60, 70, seed=seed).transpose(order) for seed, order in enumerate([(0, 1, 2), (2, 0, 1)])]
    assert paging.set_aside(arrays[0]) is arrays[0]
    with paging.shelving(memoryview(b"")):
        stored = [paging.set_aside(x) for x in arrays]
    assert [x.strides for x in stored] == [x.strides for x in arrays]
    assert all(map(is_mapped, stored)) and all(map(np.array_equal, stored, arrays))
    assert not list(cache_folder.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_planning_holds_few_weights_at_a_time(tmp_path):
    nodes = [helper.make_node("MatMul", [f"t{i}", f"w{i}"], [f"t{i + 1}"]) for i in range(24)]
    weights = {f"w{i}": integers(1024, 1024, seed=i) for i in range(24)}
    onnx.save(onnx_model(nodes, {"t0": (1, 1024)}, {"t24": (1, 1024)}, weights), path := tmp_path / "model.onnx")
    code = """
import sys, numpy, armlet
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
before = peak()
armlet.load(sys.argv[1], "neon")
print(peak() - before)
"""
    assert int(python(code, path)) < 0.8 * path.stat().st_size
