"""Compiling and launching in a process that also forks, is interrupted, has threads, or exits."""

import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import armlet
from armlet.backends.neon.launch import direct
from tests.support import ROOT, dense, integers, python

DOUBLING = """
import os, signal, sys, threading, time
import numpy as np
import pytest
import armlet
from armlet.backends.neon.launch import direct

def doubled(size):
    net = armlet.Network()
    x = net.input("x", (size,))
    net.output("y", net.add(x, x))
    return float(armlet.load(net, ["neon"]).run(np.full(size, 3, np.float32))["y"][0])
"""


def test_an_edited_kernel_gives_its_new_answer(tmp_path):
    package, ignored = tmp_path / "armlet", shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(armlet.__file__).parent, package, ignore=ignored)
    shutil.copytree(ROOT / "backends", package / "backends", ignore=ignored, dirs_exist_ok=True)
    settings = {"PYTHONPATH": tmp_path, "ARMLET_CACHE_DIR": tmp_path / "cache", "PYTHONDONTWRITEBYTECODE": 1}
    code = DOUBLING + "print(doubled(5), 'numba' in sys.modules, 'llvmlite.binding' in sys.modules)"
    assert python(code, **settings) == "6.0 False False"
    with open(package / "backends/neon/vector/functions.py", "a") as source:
        source.write('FUNCTIONS["add"] = operator.mul\n')
    assert python(code, **settings) == "9.0 False False"


def test_a_child_forked_while_another_thread_compiles_can_compile(tmp_path):
    code = """
from armlet.host import helpers
doubled(3)
send, inside = helpers.Helper.send, threading.Event()

def slowly(*arguments):
    send(*arguments)
    inside.set()
    time.sleep(0.3)

helpers.Helper.send = slowly
thread = threading.Thread(target=doubled, args=[5])
thread.start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(int(doubled(7)))
thread.join()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), doubled(9))
"""
    assert python(DOUBLING + code, ARMLET_CACHE_DIR=tmp_path) == "6 6.0"


def test_a_frozen_application_compiles_in_its_own_process(tmp_path):
    code = "sys.frozen = True; print(doubled(3), 'numba' in sys.modules)"
    assert python(DOUBLING + code, ARMLET_CACHE_DIR=tmp_path) == "6.0 True"


def test_kernels_are_remembered_when_the_cache_cannot_be_written(cache_folder, monkeypatch, caplog):
    cache_folder.touch()
    caplog.set_level("INFO", "armlet")
    for _ in range(2):
        armlet.load(dense()[0])
    assert [x.message.split()[0] for x in caplog.records if " kernels " in x.message][-1] == "found"
    assert sum("cannot write its cache" in x.message for x in caplog.records) == 1


def test_a_loop_nest_is_compiled_once_for_all_processes(tmp_path):
    python(DOUBLING + "doubled(100)", ARMLET_CACHE_DIR=tmp_path / "cache")
    (tmp_path / "numba.py").write_text("raise ModuleNotFoundError(name='numba')")
    settings = {"ARMLET_CACHE_DIR": tmp_path / "cache", "PYTHONPATH": tmp_path}
    assert python(DOUBLING + "print(doubled(200))", **settings) == "6.0"
    code = "with pytest.raises(armlet.UnsupportedError, match='numba'): doubled(200)"
    python(DOUBLING + code, **settings | {"ARMLET_CACHE_DIR": tmp_path / "empty"})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_never_writable_and_goes_with_its_model():
    code = """
import gc
from tests.support import dense, integers

def kernels():
    return [line.split()[1] for line in open("/proc/self/maps") if "armlet kernels" in line or " rwx" in line]

model = armlet.load(dense()[0], threads=1)
model.run(integers(2, 8))
print(kernels())
del model
gc.collect()
print(kernels())
"""
    assert python(DOUBLING + code).split() == ["['r-xp']", "[]"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_compiling_and_running_where_no_page_may_become_executable(tmp_path):
    code = "import ctypes; print(ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) or doubled(3))"  # PR_SET_MDWE
    if (printed := python(DOUBLING + code, ARMLET_CACHE_DIR=tmp_path)) == "-1":
        pytest.skip("needs Linux 6.3")
    assert printed == "6.0"


@pytest.mark.aarch64
def test_code_is_mapped_where_there_are_no_files_in_memory(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    (net, meaning), x = dense(), integers(2, 8)
    np.testing.assert_array_equal(armlet.load(net, ["neon"]).run(x)["y"], meaning(x))


def test_exit_while_daemon_threads_are_in_native_code():
    code = """
from tests.support import dense, integers
model, x = armlet.load(dense(256, 64)[0]), integers(64, 256)
model.run(x)

def forever():
    while True:
        model.run(x)

for _ in range(3):
    threading.Thread(target=forever, daemon=True).start()
time.sleep(0.1)
"""
    python(DOUBLING + code)


def test_the_direct_call_keeps_its_counts_and_takes_only_its_own_type():
    net, meaning = dense()
    model, x = armlet.load(net), integers(2, 8)
    model.run(x)
    watched = (x, x.dtype, None)
    others = [x.astype(">f4"), x.astype(np.float64), np.asfortranarray(x), x.view(np.recarray)]
    for other in others:
        np.testing.assert_array_equal(model.run(other)["y"], meaning(x))
    before = [sys.getrefcount(value) for value in watched]
    for _ in range(1000):
        model.run({"x": x})
        model.run(others[0])
    assert np.abs(np.subtract([sys.getrefcount(value) for value in watched], before)).max() < 100
    output = weakref.ref(model.run(x)["y"])
    assert output() is None


def test_numpy_lays_out_arrays_as_the_direct_call_reads_them():
    assert direct.arrays_are_as_expected()


@pytest.mark.parametrize("name", ["OBJECT_TYPE", "ARRAY_DATA", "ARRAY_RANK", "ARRAY_DTYPE", "ARRAY_FLAGS"])
def test_another_layout_of_arrays_is_noticed(monkeypatch, name):
    monkeypatch.setattr(direct.at, name, getattr(direct.at, name) + 8)
    assert not direct.arrays_are_as_expected.__wrapped__()
