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
    code = DOUBLING + "print(doubled(5), 'numba' in sys.modules)"
    assert [python(code, **settings) for _ in range(2)] == ["6.0 True", "6.0 False"]
    with open(package / "backends/neon/vector/functions.py", "a") as source:
        source.write('FUNCTIONS["add"] = operator.mul\n')
    assert python(code, **settings) == "9.0 True"


def test_a_child_forked_while_another_thread_compiles_can_compile(tmp_path):
    code = """
from armlet.backends.neon.compiler import frontend
doubled(3)
add_entry, inside = frontend._add_entry, threading.Event()

def slowly(*arguments):
    inside.set()
    time.sleep(0.3)
    add_entry(*arguments)

frontend._add_entry = slowly
thread = threading.Thread(target=doubled, args=[5])
thread.start()
inside.wait()
if not os.fork():
    signal.alarm(60)
    os._exit(int(doubled(7)))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(DOUBLING + code, ARMLET_CACHE_DIR=tmp_path) == "6"


def test_ctrl_c_stops_the_helper_processes(tmp_path):
    code = """
from armlet.backends.neon import detection
from armlet.backends.neon.compiler import codegen, library

def interrupt(*arguments):
    raise KeyboardInterrupt

detection.host()
written = []
library.cache.write = lambda key, data: written.append(key)
library._helper_count, codegen.object_code = lambda kernels: 1, interrupt
try:
    doubled(3)
except KeyboardInterrupt:
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()
    print(len(written))
"""
    assert python(DOUBLING + code, ARMLET_CACHE_DIR=tmp_path) == "0"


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
