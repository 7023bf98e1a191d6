import json
import os
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import armlet
from armlet import ops
from armlet.host import log
from armlet.storage import codec, plans
from armlet.storage.container import Container, pack
from tests.support import Bundle, dense, golden_network, integers, is_mapped, onnx_dense, python, switch

GOLDEN = Path(__file__).with_name("version_1.armlet")


def test_version_1_stays_readable(cache_folder):
    model = armlet.load(GOLDEN, "ref")
    assert model.inputs == [golden_network().inputs["image"].info]
    assert model.inputs[0].signature == ("batch", 3, 3, 1)
    totals = [model.run(np.ones((batch, 3, 3, 1), np.int8))["total"].tolist() for batch in (1, 2)]
    assert totals == [[25, 178], [73, 530]]


@pytest.fixture
def shipped(toy, tmp_path):
    """A file that was compiled for a little core, and a check of any model's answers against it."""
    net, meaning = dense(300)
    armlet.compile(net, tmp_path / "model.armlet", target="little", backends="toy")
    toy.compiled.clear()
    x = integers(2, 300)
    return tmp_path / "model.armlet", lambda model: assert_array_equal(model.run(x)["y"], meaning(x))


def test_stored_code_is_used_where_it_can_run(toy, shipped):
    path, check = shipped
    check(armlet.load(path, "toy", trusted=True))
    check(armlet.load(path, ["toy", "ref"], cache=False, trusted=True))
    assert not toy.compiled


def test_anything_else_plans_again_from_the_network(toy, shipped, monkeypatch):
    path, check = shipped
    on_ref = armlet.load(path, "ref", trusted=True)
    check(on_ref)
    assert {entry.backend for entry in on_ref.placement} == {"ref"}
    check(armlet.load(path, "toy", target="big", cache=False, trusted=True))
    with monkeypatch.context() as patch:
        patch.setattr(plans, "build_digest", lambda: "a later armlet")
        check(armlet.load(path, "toy", trusted=True))
    monkeypatch.setattr(toy, "can_run", lambda fingerprint: fingerprint == "big")
    check(armlet.load(path, "toy", trusted=True))
    assert toy.compiled == ["big"] * 3


def test_compiling_for_a_cpu_that_is_not_here(toy, tmp_path):
    net, meaning = dense()
    armlet.compile(net, tmp_path / "model.armlet", target="huge", backends="toy")
    toy.cpu = "huge"
    assert_array_equal(
        armlet.load(tmp_path / "model.armlet", "toy", trusted=True).run(integers(2, 8))["y"], meaning(integers(2, 8))
    )
    assert toy.compiled == ["huge"]


def test_a_file_compiled_by_neon_starts_without_numba(tmp_path):
    net, meaning = dense()
    armlet.compile(net, tmp_path / "model.armlet")
    code = """
import sys, numpy as np, armlet
model = armlet.load(sys.argv[1], trusted=True)
print(model.run(np.ones((2, 8)))["y"].sum(), model.placement[0].backend, "numba" in sys.modules)
"""
    printed = python(code, tmp_path / "model.armlet", ARMLET_CACHE_DIR=tmp_path / "empty")
    assert printed == f"{meaning(np.ones((2, 8))).sum()} neon False"


def test_shapes_are_fixed_in_the_file(toy, tmp_path):
    model, meaning = onnx_dense(rows="n")
    armlet.compile(model.SerializeToString(), tmp_path / "model.armlet", shapes={"x": (5, 8)}, backends="toy")
    loaded = armlet.load(tmp_path / "model.armlet", "toy", trusted=True)
    assert (loaded.inputs[0].shape, loaded.outputs[0].shape, len(toy.compiled)) == ((5, 8), (5, 8), 1)
    resized = armlet.load(tmp_path / "model.armlet", "toy", shapes={"x": (None, 8)}, trusted=True)
    assert_array_equal(resized.run(integers(3, 8))["y"], meaning(integers(3, 8)))


def test_examples_bring_the_plans_that_depend_on_data(toy, tmp_path):
    feeds = [{"x": [1, 2, 3], "rate": rate} for rate in (16000, 8000)]
    armlet.compile(switch(), tmp_path / "model.armlet", examples=feeds, backends="toy")
    toy.compiled.clear()
    model = armlet.load(tmp_path / "model.armlet", "toy", trusted=True)
    assert [model.run(feed)["y"].tolist() for feed in feeds] == [[2, 4, 6], [-1, -2, -3]]
    assert not toy.compiled


def test_stored_code_is_not_used_unless_trusted_and_that_is_said_once(toy, shipped, caplog):
    path, check = shipped
    log.warn_once.cache_clear()
    check(armlet.load(path, "ref"))
    check(armlet.load(path, "toy", target="big", cache=False))
    assert not caplog.messages  # trust would have saved neither anything
    toy.compiled.clear()
    for _ in range(2):
        check(armlet.load(path, "toy", cache=False))
    assert toy.compiled == ["big"] * 2
    (message,) = caplog.messages
    assert "trusted=True" in message


def test_nothing_is_said_once_the_cache_has_the_plan(toy, shipped, caplog):
    armlet.load(shipped[0], "toy")
    log.warn_once.cache_clear()
    caplog.clear()
    armlet.load(shipped[0], "toy")
    assert (len(toy.compiled), caplog.messages) == (1, [])


@pytest.mark.parametrize("trusted", [True, False])
def test_a_pickled_model_is_trusted_as_much_as_it_was(toy, shipped, trusted):
    path, check = shipped
    check(pickle.loads(pickle.dumps(armlet.load(path, "toy", cache=False, trusted=trusted))))
    assert len(toy.compiled) == (0 if trusted else 2)
    with pytest.raises(armlet.OptionError, match="True or False"):
        armlet.load(path, "toy", trusted="false")


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_blob_under_a_false_name_is_refused(shipped, use_cache):
    path, _ = shipped
    container = Container(memoryview(path.read_bytes()))
    name = max(container, key=lambda name: len(container[name]))
    path.write_bytes(b"".join(pack(container.sections, {**container, name: memoryview(bytes(len(container[name])))})))
    with pytest.raises(armlet.ModelError, match="altered"):
        armlet.load(path, "toy", cache=use_cache)


def test_the_weights_are_mapped_from_the_cache(shipped):
    model = armlet.load(shipped[0], "toy", trusted=True)
    weights = model.plans[0].planned.graph.layers[0].op.graph.layers[0].inputs[1].value
    assert is_mapped(weights)
    assert weights.ctypes.data % 64 == 0


@pytest.mark.parametrize("mode", [0o644, 0o444])
@pytest.mark.parametrize("trusted", [True, False])
@pytest.mark.parametrize("use_cache", [True, False])
def test_writing_over_the_file_does_not_disturb_a_loaded_model(shipped, use_cache, trusted, mode):
    path, check = shipped
    path.chmod(mode)
    model = armlet.load(path, "toy", cache=use_cache, trusted=trusted)
    path.chmod(0o644)
    path.write_bytes(bytes(path.stat().st_size))
    check(model)
    check(model.with_shapes({"x": (None, 300)}))


def test_code_only_runs_from_a_file_named_armlet(shipped):
    path, _ = shipped
    for suffix in (".tflite", ".onnx", ".armlet.onnx", ""):
        os.link(path, path.with_suffix(suffix))
        with pytest.raises(armlet.ModelError, match="holds native code"):
            armlet.load(path.with_suffix(suffix), "toy")
    with pytest.raises(armlet.ModelError, match="holds native code"):
        armlet.load(path.read_bytes(), "toy")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x[:-100], "truncated"),
        (lambda x: x[:30], "truncated"),
        (lambda x: x[:5], "truncated"),
        (lambda x: x + b"0", "damaged"),
        (lambda x: x[:9000] + bytes([x[9000] ^ 1]) + x[9001:], "checksum"),
        (lambda x: x[:8] + b"\3" + x[9:], "format up to 2, got 3"),
    ],
)
def test_a_damaged_file_says_so(shipped, damage, message):
    path, _ = shipped
    armlet.load(path, "toy")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(armlet.ArmletError, match=message):
        armlet.load(path, "toy")


def test_what_cannot_be_written_is_an_error_and_leaves_nothing(tmp_path):
    @dataclass(frozen=True)
    class Twice(ops.Composite):
        def expand(self, net, x):
            return net.add(x, x)

    net = armlet.Network()
    net.output("y", net.layer(Twice(), net.input("x", (1,))))
    for network, name, message in [
        (net, "model.armlet", "Twice"),
        (dense()[0], "model.onnx", "ends in .armlet"),
        (dense()[0], "missing/model.armlet", "cannot write"),
    ]:
        with pytest.raises(armlet.ArmletError, match=message):
            armlet.compile(network, tmp_path / name, backends="ref")
    assert not list(tmp_path.iterdir())


def test_plain_data_comes_back_with_its_types():
    value = {
        (1, "a"): [None, True, 2**70, -0.0, float("inf"), "\udc80", b"\0", (), frozenset([1]), range(3), slice(1)],
        "numpy": [np.float16(1.5), np.dtype(np.int8), np.zeros((0, 2), bool), np.array(3), np.eye(2, 3).T],
        "layer": ops.Elementwise("clip", (0, float("nan"))),
    }
    blobs = {}
    assert repr(codec.decode(codec.encode(value, blobs), blobs)) == repr(value)


def test_equal_and_broadcast_arrays_are_stored_once():
    arrays = [integers(1000), integers(1000), np.broadcast_to(integers(1000), (100_000, 1000))]
    blobs = {}
    decoded = codec.decode(codec.encode(arrays, blobs), blobs)
    assert sum(map(len, blobs.values())) < 5000
    assert decoded[2].shape == arrays[2].shape
    assert_array_equal(decoded[2][-1], arrays[0])


@pytest.mark.parametrize(
    "name",
    [
        "builtins:dict",
        "pstats:Stats",
        "armlet.host.cache:clear",
        "armlet.model.model:Model",
        "armlet.execution.plan:Observer",
        "armlet.tools.__main__:main",
        "armlet.absent:Thing",
        "ops.FAMILIES",
        f"{Bundle.__module__}:Bundle",
    ],
)
def test_only_data_classes_of_armlet_and_the_chosen_backends_are_constructed(name):
    document = json.dumps({"objects": [[name, {}]], "root": {"object": 0}}).encode()
    with pytest.raises(armlet.ArmletError, match=r"expected plain data|No module"):
        codec.decode("document", {"document": memoryview(document)}, ["ref"], code=True)


def test_a_network_cannot_hold_compiled_code(shipped):
    container = Container(memoryview(shipped[0].read_bytes()))
    (plan,) = [blob for name, blob in container.sections.items() if name.startswith("plan")]
    with pytest.raises(armlet.ModelError, match="without compiled code"):
        codec.decode(plan, container, ["toy"])
