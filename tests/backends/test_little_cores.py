"""Dividing steps between big and little cores, with the little ones' workers slowed on purpose."""

import ctypes
import dataclasses
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import armlet
from armlet import Options, get_backend
from armlet.backends.neon import layout as at
from armlet.backends.neon.launch import job, pool
from armlet.host import cpus
from tests.support import dense

RK3588, RK3399 = [414] * 4 + [1024] * 4, [381] * 4 + [1024] * 2
KERNEL = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)
TASKS, STEPS = 4096, 3


def describe(monkeypatch, folder, capacities, allowed=None):
    for cpu, capacity in enumerate(capacities):
        (folder / f"cpu{cpu}").mkdir()
        if capacity is not None:
            (folder / f"cpu{cpu}/cpu_capacity").write_text(f"{capacity}\n")
    monkeypatch.setattr(cpus, "_CPU_FOLDERS", str(folder))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(allowed or range(len(capacities))), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: len(capacities))


@pytest.mark.parametrize(
    ("capacities", "allowed", "expected"),
    [
        (RK3588, None, ([4, 5, 6, 7], [0, 1, 2, 3], 1024 / 414)),
        (RK3399, [0, 5], ([5], [0], 1024 / 381)),
        ([256, 870, 1024], None, ([1, 2], [0], 4)),
        (RK3588, [0, 1], None),
        ([1024, 1002], None, None),
        ([None, None], None, None),
        ([1024, "unknown"], None, None),
    ],
)
def test_cores_are_told_apart_by_capacity(monkeypatch, tmp_path, capacities, allowed, expected):
    describe(monkeypatch, tmp_path, capacities, allowed)
    assert cpus.clusters() == expected


class Chunk(NamedTuple):
    step: int
    member: int
    first: int
    last: int


def launch(monkeypatch, threads, cycles, big, seconds=(2e-3, 8e-3), tasks=TASKS):
    """The chunks of a few steps as they end. Each takes a big or a little core's seconds. Also each worker's CPUs."""
    program = get_backend("neon").precompile(armlet.load(dense()[0], ["ref"]).optimized_graphs()[0], Options())
    monkeypatch.setattr(job, "POOL", pool.Pool())
    with mock.patch.object(pool, "_confine") as confine:
        loaded = job.LoadedProgram(dataclasses.replace(program, longest_step=None), threads)
    chunks = []

    @KERNEL
    def kernel(frame, bases, first, last):
        member = (bases - call._bases.ctypes.data) // call._bases.strides[0]
        time.sleep(seconds[member >= big] * (last - first) / 128)
        chunks.append(Chunk(frame - call._words.ctypes.data, member, first, last))
        return 0

    loaded.words = np.zeros((at.FIRST_STEP + (STEPS + 1) * at.STEP_BYTES) // 8, np.int64)
    steps = loaded.words[at.FIRST_STEP // 8 :].reshape(STEPS + 1, -1)
    for number, step in enumerate(steps[:-1]):
        fields = {at.KERNEL: ctypes.cast(kernel, ctypes.c_void_p).value, at.FRAME: number, at.TASKS: tasks}
        job.fill(step, fields | {at.GRAIN: 1, at.FEWEST: 4, at.CYCLES: cycles})
    job.fill(steps[-1], {at.JUMP: at.STEP_BYTES})
    call = job.Job(loaded)
    call.run()
    assert [chunk.step for chunk in chunks] == sorted(chunk.step for chunk in chunks)
    assert sorted((c.step, task) for c in chunks for task in range(c.first, c.last)) == [*np.ndindex(STEPS, tasks)]
    return chunks, [given.args[1] for given in confine.call_args_list]


@pytest.mark.parametrize("capacities", [RK3588, RK3399, [400, 400, 1024]])
def test_little_cores_help_a_long_step_and_keep_off_its_end(monkeypatch, tmp_path, capacities):
    describe(monkeypatch, tmp_path, capacities)
    big, little, ratio = cpus.clusters()
    chunks, places = launch(monkeypatch, Options().thread_count, 10**9, len(big))
    assert places == [big] * (len(big) - 1) + [little] * len(little)
    slow, share = [chunk for chunk in chunks if chunk.member >= len(big)], TASKS // len(big)
    assert slow
    assert all(-chunk.last % share >= 2 * ratio * (chunk.last - chunk.first) for chunk in slow)


@pytest.mark.parametrize(("threads", "cycles", "tasks"), [(8, 2 * 10**6, 512), (8, 10**9, 64), (3, 10**9, 512)])
def test_other_steps_are_divided_as_on_the_big_cores_alone(monkeypatch, tmp_path, threads, cycles, tasks):
    describe(monkeypatch, tmp_path, RK3588)
    mixed, _ = launch(monkeypatch, threads, cycles, 4, tasks=tasks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {4, 5, 6, 7})
    alone, places = launch(monkeypatch, min(threads, 4), cycles, 4, tasks=tasks)
    assert not places
    assert max(chunk.member for chunk in mixed) < 4
    assert {chunk._replace(member=0) for chunk in mixed} == {chunk._replace(member=0) for chunk in alone}


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has capacities")
def test_a_thread_is_confined_to_its_cluster():
    def confined(cpu):
        pool._confine(ctypes.c_void_p(threading.get_ident()), [cpu])
        return os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(confined, max(os.sched_getaffinity(0))).result() == {max(os.sched_getaffinity(0))}
