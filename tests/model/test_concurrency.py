import asyncio
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import armlet
from armlet import ops
from armlet.ops.custom import REGISTERED
from tests.shared import shared_file
from tests.support import accumulator, dense, finish, integers, onnx_dense, python, start_python

PATIENCE = 120


@pytest.mark.parametrize("name", ["kws_dscnn_int8.tflite", "anomaly_f32.tflite", "dtln_f32.onnx"])
def test_eight_threads_get_the_serial_answers_while_models_come_and_go(name):
    model, random = armlet.load(shared_file(name), threads=2), np.random.default_rng(0)
    feeds = [
        {x.name: random.uniform(0, 100 if x.quantization else 1, x.shape).astype(x.dtype) for x in model.inputs}
        for _ in range(7)
    ]

    def answer(model, call):
        return [result.tobytes() for result in model.run(feeds[call % 7]).values()]

    serial, done = [answer(model, call) for call in range(7)], threading.Event()

    def churn():
        while True:
            with armlet.load(shared_file(name)) as other:
                assert answer(other, 0) == serial[0]
            if done.is_set():
                return

    with ThreadPoolExecutor(2) as background, ThreadPoolExecutor(8) as pool:
        churners = [background.submit(churn) for _ in range(2)]
        try:
            answers = list(pool.map(lambda call: answer(model, call), range(600)))
        finally:
            done.set()
    assert answers == [serial[call % 7] for call in range(600)]
    assert [churner.exception() for churner in churners] == [None, None]


def test_threads_may_make_the_first_loads_of_a_process_together():
    code = """
import sys, threading, numpy as np, armlet
from concurrent.futures import ThreadPoolExecutor
together = threading.Barrier(6)
def answer(path):
    together.wait()
    model = armlet.load(path, cache=False)
    return [y.tobytes() for y in model.run({x.name: np.ones(x.shape, x.dtype) for x in model.inputs}).values()]
answers = list(ThreadPoolExecutor(6).map(answer, sys.argv[1:] * 3))
print(answers == answers[:2] * 3)
"""
    assert python(code, shared_file("kws_dscnn_int8.tflite"), shared_file("dtln_f32.onnx")) == "True"


def test_threads_bring_more_sizes_than_there_are_plans(toy):
    net, meaning = dense(rows=None)
    model = armlet.load(net, "toy")

    def check(call):
        x = integers(1 + call * 7 % 50, 8, seed=call)
        assert_array_equal(model.run(x)["y"], meaning(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(400)))


def test_each_stream_has_its_own_state_and_a_shared_one_loses_no_call(backends):
    model = armlet.load(accumulator(), backends)

    def stream(step):
        memory, x = model.create_working_memory(), np.full(3, step, np.float32)
        for _ in range(100):
            model.run(x)
            total = model.run(x, memory=memory)["y"]
        model.reset_state(memory)
        return total[0], model.run(x, memory=memory)["y"][0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(stream, range(4))) == [(100 * step, step) for step in range(4)]
    assert model.run([0, 0, 0])["y"].tolist() == [600] * 3
    with pytest.raises(armlet.InputError, match="this model's"):
        model.run([0, 0, 0], memory=armlet.load(accumulator(), backends).create_working_memory())


class Gate:
    """A model whose calls are recorded, and wait until the gate opens. A negative input fails."""

    def __init__(self, monkeypatch, stateful=False, **options):
        self.entered, self.opened, self.order = threading.Event(), threading.Event(), []
        monkeypatch.setitem(REGISTERED, "Gate", self.call)
        net = armlet.Network()
        y = net.layer(ops.Custom("Gate", (armlet.TensorInfo(()),)), net.input("x", ()))
        if stateful:
            y = net.add(y, net.state("total", np.float32(0)))
            net.update_state("total", y)
        net.output("y", y)
        self.model = armlet.load(net, "ref", workers=1, **options)

    def call(self, x):
        self.entered.set()
        assert self.opened.wait(PATIENCE)
        if x < 0:
            raise armlet.InputError("negative")
        self.order.append(int(x))
        return x

    def occupy(self):
        future = self.model.submit(0)
        assert self.entered.wait(PATIENCE)
        return future


def test_priorities_take_turns_as_in_arm_nn_and_close_drains(monkeypatch):
    gate = Gate(monkeypatch)
    gate.occupy()
    for priority, first, count in (("low", 300, 2), ("medium", 200, 4), ("High", 100, 13)):
        for job in range(first, first + count):
            gate.model.submit(job, priority=priority)
    gate.opened.set()
    gate.model.close()
    assert "".join(str(job // 100) for job in gate.order) == "0" + "1112" * 2 + "1113" + "1112" + "123"
    assert all(jobs == sorted(jobs) for jobs in ([x for x in gate.order if x // 100 == n] for n in (1, 2, 3)))
    for call in (gate.model.run, gate.model.submit, gate.model.profile):
        with pytest.raises(armlet.ClosedError):
            call(1)


def test_the_queue_is_bounded_and_a_cancelled_call_never_runs(monkeypatch):
    gate = Gate(monkeypatch, queue_size=2)
    with gate.model, ThreadPoolExecutor(1) as pool:
        gate.occupy()
        gate.model.submit(1)
        cancelled = gate.model.submit(2)
        with pytest.raises(armlet.LimitError, match="queue is full"):
            gate.model.submit(3, timeout=0)
        held_up = pool.submit(gate.model.submit, 5)
        assert cancelled.cancel()
        assert wait([cancelled], timeout=0).done == {cancelled}
        assert held_up.result(PATIENCE).cancel()
        gate.model.submit(3, timeout=0)
        with pytest.raises(armlet.OptionError, match="priority"):
            gate.model.submit(3, priority="urgent")
        blocked = pool.submit(gate.model.submit, 4)
        gate.opened.set()
        assert blocked.result(PATIENCE).result(PATIENCE)["y"] == 4
    assert gate.order == [0, 1, 3, 4]


def test_errors_reach_the_caller_and_leave_the_state_intact(monkeypatch):
    gate = Gate(monkeypatch, stateful=True)
    gate.opened.set()
    with gate.model:
        first, failed, refused, last = (gate.model.submit(x) for x in (1, -1, [1, 2], 2))
    assert (first.result()["y"], last.result()["y"]) == (1, 3)
    assert "negative" in str(failed.exception())
    assert isinstance(refused.exception(), armlet.InputError)


def test_a_submitted_input_may_be_reused_at_once(monkeypatch):
    gate, x = Gate(monkeypatch), np.array(5, np.float32)
    with gate.model:
        gate.occupy()
        future = gate.model.submit(x)
        x[...] = 6
        gate.opened.set()
    assert future.result()["y"] == 5


def test_a_callback_may_submit_to_a_full_queue_and_close(monkeypatch):
    gate, finished = Gate(monkeypatch, queue_size=1), threading.Event()
    gate.occupy().add_done_callback(lambda _: (gate.model.submit(2), gate.model.close(), finished.set()))
    gate.model.submit(1)
    gate.opened.set()
    assert finished.wait(PATIENCE)
    assert gate.order == [0, 1, 2]


def test_asyncio_awaits_the_future(backends):
    net, meaning = dense()
    feeds = [integers(2, 8, seed=seed) for seed in range(5)]

    async def serve(model):
        return [await model.submit(feeds[0]), *await asyncio.gather(*map(model.submit, feeds[1:]))]

    with armlet.load(net, backends, threads=1) as model:
        assert_equal(asyncio.run(serve(model)), [{"y": meaning(x)} for x in feeds])


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_pickled_model_keeps_its_options_and_state(backends, use_cache):
    counter = armlet.load(accumulator(), backends, cache=use_cache)
    counter.submit([1, 2, 3]).result()
    copy = pickle.loads(pickle.dumps(counter))
    assert copy.run([1, 1, 1])["y"].tolist() == [2, 3, 4]
    assert counter.run([0, 0, 0])["y"].tolist() == [1, 2, 3]
    model, meaning = onnx_dense()
    model = armlet.load(model.SerializeToString(), backends, 1, shapes={"x": (3, 8)}, cache=use_cache)
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.options, copy.inputs) == (model.options, model.inputs)
    assert_array_equal(copy.run(integers(3, 8))["y"], meaning(integers(3, 8)))


def test_multiprocessing_spreads_a_batch():
    model, meaning = onnx_dense()
    feeds = [integers(2, 8, seed=seed) for seed in range(4)]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        results = pool.map_async(armlet.load(model.SerializeToString()).run, feeds).get(PATIENCE)
    assert_equal(results, [{"y": meaning(x)} for x in feeds])


def test_a_child_forked_in_the_middle_of_calls_can_use_every_model():
    code = """
import os, signal, threading, numpy as np, armlet
from tests.support import accumulator, dense, integers
net, meaning = dense(256, 64)
threaded, counter, x = armlet.load(net, threads=2), armlet.load(accumulator()), integers(64, 256)
threaded.submit(x).result()
counter.submit([1, 1, 1]).result()
inside, release = threading.Event(), threading.Event()
holder = threading.Thread(target=counter.debug, args=([1, 1, 1], lambda *_: (inside.set(), release.wait())))
holder.start()
inside.wait()
pending = [threaded.submit(x) for _ in range(20)]
if (child := os.fork()) == 0:
    signal.alarm(100)
    right = [np.array_equal(y["y"], meaning(x)) for y in (threaded.run(x), threaded.submit(x).result())]
    print(right, counter.submit([1, 1, 1]).result()["y"].tolist(), flush=True)
else:
    status = os.waitpid(child, 0)[1]
    release.set()
    print(status, all(np.array_equal(future.result()["y"], meaning(x)) for future in pending))
"""
    assert python(code).splitlines() == ["[True, True] [2.0, 2.0, 2.0]", "0 True"]


SLOW = """
import time, armlet
armlet.register_operator("Slow", lambda x: (time.sleep(float(x)), x)[1])
net = armlet.Network()
net.output("y", net.layer(armlet.ops.Custom("Slow", (armlet.TensorInfo(()),)), net.input("x", ())))
model = armlet.load(net, "ref", workers=1, queue_size=2000)
"""


def test_exit_finishes_the_queue():
    code = SLOW + "for _ in range(5): model.submit(0.02).add_done_callback(lambda f: print(f.exception()))"
    assert python(code).split() == ["None"] * 5


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_child_finishes_its_queue_unless_it_fails(tmp_path, method):
    code = """
import multiprocessing, sys
def work(results, ending):
    results.put("start")
    for _ in range(2000 if ending is KeyError else 5):
        model.submit(0.3 if ending is KeyError else 0.02).add_done_callback(lambda f: f.cancelled() or results.put(1))
    if ending:
        raise ending
if __name__ == "__main__":
    model.submit(0).result()
    context = multiprocessing.get_context(sys.argv[1])
    for ending in (None, SystemExit, KeyError):
        results = context.Queue()
        child = context.Process(target=work, args=(results, ending))
        child.start()
        child.join()
        results.put("end")
        print(child.exitcode, list(iter(results.get, "end")).count(1))
"""
    (tmp_path / "script.py").write_text(SLOW + code)
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py", method], text=True, timeout=PATIENCE)
    *normal, failed = (list(map(int, line.split())) for line in printed.splitlines())
    assert normal == [[0, 5], [0, 5]]
    assert failed[0] == 1 and failed[1] < 2000


@pytest.mark.parametrize("block", ["if True", "with model"])
def test_ctrl_c_drops_the_queue(block):
    code = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
{block}:
    futures = [model.submit(0.3) for _ in range(2000)]
    print(flush=True)
    futures[-1].result()
"""
    process = start_python(SLOW + code)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    finish(process, -signal.SIGINT)


def plan_of(model):
    return os.getpid(), id(model.plans[0]), model.run(integers(2, 256))["y"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("from_file", [True, False])
def test_a_worker_loads_a_model_once_and_is_not_sent_its_weights(tmp_path, method, from_file):
    proto, meaning = onnx_dense(256)
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    with multiprocessing.get_context(method).Pool(1) as pool:
        model = armlet.load(path if from_file else path.read_bytes(), "ref")
        path.unlink()
        places, results = zip(
            *[(x[:2], x[2]) for x in pool.map_async(plan_of, [model] * 4, 1).get(PATIENCE)], strict=True
        )
        if sys.platform == "linux":
            sent = multiprocessing.reduction.ForkingPickler.dumps(model)
            assert len(sent) < 10_000 < len(pickle.dumps(model))
            pickle.loads(sent)
    assert len(set(places)) == 1
    assert_equal(results, [meaning(integers(2, 256))] * 4)


def test_copies_share_their_plans_and_nothing_else():
    first = armlet.load(accumulator(), "ref")
    data = pickle.dumps(first)
    second = pickle.loads(data)
    assert second.plans[0] is first.plans[0]
    first.run([1, 1, 1])
    first.close()
    third, fourth = pickle.loads(data), pickle.loads(data)
    assert third.plans[0] is fourth.plans[0]
    assert [x.run([1, 2, 3])["y"].tolist() for x in (second, third, fourth)] == [[1, 2, 3]] * 3
    plan = weakref.ref(third.plans[0])
    third.close()
    fourth.close()
    assert plan() is None
