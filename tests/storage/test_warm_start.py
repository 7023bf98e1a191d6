"""Whatever happens to the cache, a load ends in the right answer."""

import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import armlet
from armlet.host import cache
from armlet.ops.custom import REGISTERED
from tests.shared import shared_file
from tests.support import ROOT, finish, integers, is_mapped, onnx_dense, onnx_model, python, start_python

pytestmark = pytest.mark.usefixtures("cache_folder")

WIDTH = 300
RUN = f"""
import sys
import numpy as np
import armlet
model = armlet.load(sys.argv[1], sys.argv[2].split(","))
print(model.run(np.ones((2, {WIDTH}), np.float32))["y"].sum())
"""


@pytest.fixture
def saved(tmp_path):
    """A model's file, and what `RUN` prints for it."""
    model, meaning = onnx_dense(WIDTH)
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx", str(meaning(np.ones((2, WIDTH), np.float32)).sum())


def test_racing_processes_fill_the_cache_for_a_start_without_parser_or_compiler(saved, cache_folder):
    path, answer = saved
    racers = [start_python(RUN, path, "neon,ref") for _ in range(2)]
    assert [finish(racer) for racer in racers] == [answer] * 2
    printed, *modules = python(RUN + "print(*sys.modules)", path, "neon,ref").split()
    heavy = "numba llvmlite onnx tflite cpuinfo armlet.building armlet.passes armlet.importers armlet.backends.ref"
    heavy += " armlet.ops.window armlet.graph.arena numpy.typing"
    assert printed == answer
    assert not set(heavy.split()) & set(modules)
    by_size = sorted(cache_folder.iterdir(), key=lambda entry: entry.stat().st_size)
    for entry in by_size[:2] + by_size[-2:]:  # the largest are the network and the weights
        entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])
    assert python(RUN, path, "neon,ref") == answer


@pytest.mark.parametrize("write", [0, 1, 2])
def test_killed_in_the_middle_of_a_write(saved, cache_folder, write):
    path, answer = saved
    sabotage = f"""
import os, signal, onnx  # with the parser at hand, the model is read in this process
from armlet.host import cache
real, keys = cache.write, []
def write(key, pieces, *others, needed=True):
    if key.startswith("digest"):
        return False
    keys.append(key)
    doomed = len(keys) > {write}
    return real(key, (os.kill(os.getpid(), signal.SIGKILL) if doomed and n == 3 else x for n, x in enumerate(pieces)))
cache.write = write
"""
    finish(start_python(sabotage + RUN, path, "ref"), -signal.SIGKILL)
    assert list(cache_folder.glob("*.partial"))
    assert str(armlet.load(path, "ref").run(np.ones((2, WIDTH)))["y"].sum()) == answer


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_any_one_entry_may_be_lost_and_is_rebuilt(toy, cache_folder, harm):
    model, meaning = onnx_dense(WIDTH)
    data, x = model.SerializeToString(), integers(2, WIDTH)
    armlet.load(data, "toy", cache=True)
    entries = list(cache_folder.iterdir())
    assert len(entries) == 4  # the network, the packed weights, the plan and the list of plans
    for entry in entries:
        harm(entry)
        assert_array_equal(armlet.load(data, "toy", cache=True).run(x)["y"], meaning(x))
        toy.compiled.clear()
        assert_array_equal(armlet.load(data, "toy", cache=True).run(x)["y"], meaning(x))
        assert not toy.compiled


def test_a_cache_that_cannot_be_written(toy, saved, cache_folder, monkeypatch):
    path, answer = saved
    cache_folder.mkdir(0o500)
    for folder in (cache_folder, path / "below a file, which stops root too"):
        monkeypatch.setenv("ARMLET_CACHE_DIR", str(folder))
        assert str(armlet.load(path, "toy").run(np.ones((2, WIDTH)))["y"].sum()) == answer


def test_a_disk_that_fills_up(saved):
    path, answer = saved
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    assert python(limit + RUN, path, "ref") == answer


def test_edited_source_is_never_served_a_stale_plan(tmp_path):
    package = tmp_path / "site" / "armlet"
    shutil.copytree(ROOT / "runtime", package)
    shutil.copytree(ROOT / "backends", package / "backends")
    nodes = [helper.make_node("Sqrt", ["w"], ["folded"]), helper.make_node("Mul", ["x", "folded"], ["y"])]
    model = onnx_model(nodes, {"x": (2, WIDTH)}, {"y": (2, WIDTH)}, {"w": np.float32([4])})
    onnx.save(model, tmp_path / "model.onnx")
    # An editable install finds each subpackage by a hook of its own, which would bypass the copy.
    unhook = "import sys; sys.meta_path[:] = [x for x in sys.meta_path if 'Editable' not in repr(x)]"

    def mean():
        return float(python(unhook + RUN, tmp_path / "model.onnx", "ref", PYTHONPATH=package.parent)) / (2 * WIDTH)

    assert mean() == 2
    kernel = package / "backends" / "ref" / "elementwise.py"
    kernel.write_text(
        kernel.read_text().replace("import numpy as np\n", "import numpy as np\nnp.sqrt = np.square\n", 1)
    )
    assert mean() == 16
    ask = unhook + "; import armlet; print(armlet.get_backend('neon').fingerprint(armlet.Options()))"
    before = python(ask, PYTHONPATH=package.parent)
    with max((package / "backends" / "neon" / "kernels").glob("*.py")).open("a") as kernel_source:
        kernel_source.write("EDITED = True\n")
    assert python(ask, PYTHONPATH=package.parent) != before


def test_another_cpu_or_other_options_plan_again(toy, saved):
    path, _ = saved
    for cpu in ("big", "big", "other", "big"):
        toy.cpu = cpu
        armlet.load(path, "toy", threads=1 + len(toy.compiled))
    assert toy.compiled == ["big", "other"]
    assert {entry.backend for entry in armlet.load(path, ["ref", "toy"]).placement} == {"ref"}
    with pytest.raises(armlet.LimitError):
        armlet.load(path, "toy", limits=armlet.Limits(tensor_bytes=100))


def test_a_loaded_model_needs_neither_its_file_nor_the_cache(toy, tmp_path):
    path = tmp_path / "model.onnx"
    (first, first_meaning), (second, second_meaning) = (onnx_dense(WIDTH, "n", seed) for seed in (1, 2))
    onnx.save(first, path)
    loaded = [armlet.load(path, "toy") for _ in ("cold", "warm")]
    onnx.save(second, path)
    x = integers(3, WIDTH)
    assert_array_equal(armlet.load(path, "toy").run(x)["y"], second_meaning(x))
    cache.clear()
    for model in loaded:
        assert_array_equal(model.run(x)["y"], first_meaning(x))


def test_external_data_is_part_of_the_key(toy, tmp_path):
    x, files = integers(2, WIDTH), set()
    for seed in (1, 2, 2):
        model, meaning = onnx_dense(WIDTH, seed=seed)
        (tmp_path / "weights.bin").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
        files.add((tmp_path / "model.onnx").read_bytes())
        assert_array_equal(armlet.load(tmp_path / "model.onnx", "toy").run(x)["y"], meaning(x))
    assert (len(files), len(toy.compiled)) == (1, 2)
    with pytest.raises(armlet.ArmletError):
        armlet.load(files.pop(), "toy")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "weights.bin").symlink_to(tmp_path / "weights.bin")
    with pytest.raises(armlet.ModelError, match="inside the model's folder"):
        armlet.load(shutil.copy(tmp_path / "model.onnx", tmp_path / "inner"), "toy")


def test_a_registered_operator_is_called_afresh(monkeypatch):
    data = onnx_model([helper.make_node("Mystery", ["x"], ["y"])], {"x": (2,)}, {"y": (2,)}).SerializeToString()
    for function, answer in ((np.negative, [-3, -4]), (np.square, [9, 16])):
        monkeypatch.setitem(REGISTERED, "Mystery", function)
        assert armlet.load(data, "ref", cache=True).run([3, 4])["y"].tolist() == answer
    monkeypatch.delitem(REGISTERED, "Mystery")
    with pytest.raises(armlet.UnsupportedError, match="Mystery"):
        armlet.load(data, "ref", cache=True)


@pytest.mark.parametrize("use_cache", [True, False])
def test_every_size_shares_one_copy_of_the_weights(toy, use_cache):
    model, meaning = onnx_dense(WIDTH, "n")
    for _ in range(2 if use_cache else 1):
        loaded, weights = armlet.load(model.SerializeToString(), "toy", cache=use_cache), []
        for rows in range(1, 6):
            x = integers(rows, WIDTH)
            assert_array_equal(loaded.run(x)["y"], meaning(x))
            weights.append(loaded.plans[0].planned.graph.layers[0].op.graph.layers[0].inputs[1].value)
        assert all(np.shares_memory(weights[1], other) for other in weights[2:])
    assert len(toy.compiled) == 5
    assert cache.usage().nbytes < 2.2 * weights[0].nbytes * use_cache + 1


def test_neons_weights_are_mapped_and_shared_between_sizes(monkeypatch):
    monkeypatch.undo()  # the usual cache, which has the kernels
    model, weights = armlet.load(onnx_dense(WIDTH, "n")[0].SerializeToString(), "neon", cache=True), []
    for rows in (2, 40, 41):
        model.run(integers(rows, WIDTH))
        weights.append(max(model.plans[0].planned.graph.layers[0].op.constants, key=lambda x: x.nbytes))
    assert all(is_mapped(x) and x.ctypes.data % 64 == 0 for x in weights)
    assert np.shares_memory(weights[1], weights[2])


def test_the_cache_does_not_change_a_float_result(backends):
    random = np.random.default_rng(0)
    weights, x = random.random((WIDTH, WIDTH), np.float32), random.random((1, WIDTH), np.float32)
    nodes = [helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)]
    data = onnx_model(nodes, {"x": x.shape}, {"y": x.shape}, {"w": weights}).SerializeToString()
    assert len({armlet.load(data, backends, cache=use).run(x)["y"].tobytes() for use in (False, True, True)}) == 1


def test_a_real_model_with_a_branch_is_cached(toy):
    feed = {"input": integers(1, 576) / 4, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    cold = armlet.load(shared_file("silero_vad_f32.onnx"), "toy").run(feed)
    toy.compiled.clear()
    model = armlet.load(shared_file("silero_vad_f32.onnx"), "toy")
    np.testing.assert_equal(model.run(feed), cold)
    assert model.plans
    assert not toy.compiled
