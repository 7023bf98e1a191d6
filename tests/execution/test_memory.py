import cProfile
import gc
import itertools
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import armlet
from armlet.execution import executable
from armlet.graph.arena import Lifetime, peak_bytes, plan_arena
from armlet.host import cache
from armlet.storage.codec import decode, encode
from tests.support import accumulator, dense, integers, onnx_dense, onnx_model, python, switch

linux_only = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")

RESIDENT = """
import gc, os, sys, numpy as np, armlet
def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
"""


@pytest.mark.parametrize("most_to_fit", [0, 1000])
def test_live_buffers_never_overlap_and_dead_ones_are_reused(monkeypatch, most_to_fit):
    monkeypatch.setattr("armlet.graph.arena._MOST_TO_FIT", most_to_fit)
    random = np.random.default_rng(0)
    spans = {n: Lifetime(int(random.integers(5000)), n, n + int(random.integers(8))) for n in range(300)}
    offsets, size = plan_arena(spans)
    for a, b in itertools.combinations(spans, 2):
        if spans[b].first <= spans[a].last:
            assert offsets[a] + spans[a].nbytes <= offsets[b] or offsets[b] + spans[b].nbytes <= offsets[a]
    assert all(offset % 64 == 0 and offset + spans[n].nbytes <= size for n, offset in offsets.items())
    assert peak_bytes(spans.values()) <= size <= (1.3 if most_to_fit else 5) * peak_bytes(spans.values())


@linux_only
def test_memory_is_flat_over_100_000_calls_and_200_loads(tmp_path):
    onnx.save(onnx_dense(300)[0], tmp_path / "large.onnx")
    onnx.save(onnx_dense()[0], tmp_path / "small.onnx")
    code = """
def usage():
    return np.array([resident(), len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))])
def growth(action, warm_up, count):
    for _ in range(warm_up):
        action()
    before = usage()
    for _ in range(count):
        action()
    print(*usage() - before)
model, x = armlet.load(sys.argv[1]), np.ones((2, 8), np.float32)
gc.disable()
growth(lambda: model.run(x), 1000, 100_000)
growth(lambda: armlet.load(sys.argv[2]).run(np.ones((2, 300))), 20, 200)
"""
    for line in python(RESIDENT + code, tmp_path / "small.onnx", tmp_path / "large.onnx").splitlines():
        resident, files, threads = map(int, line.split())
        assert resident < 1 << 20
        assert files <= 0 and threads <= 0  # an idle compiler may leave meanwhile


@linux_only
def test_a_loaded_model_holds_one_copy_of_its_weights_cold_and_warm(tmp_path, cache_folder):
    width = 3000  # past the size at which malloc gives freed blocks straight back
    onnx.save(onnx_dense(width, "n")[0], tmp_path / "large.onnx")
    code = f"""
from armlet.backend import registry
from tests import support
armlet.register_backend("toy", support.ToyBackend)
armlet.load(support.onnx_dense()[0].SerializeToString(), "toy", cache=True).run(np.ones((2, 8)))
before = resident()
model = armlet.load(sys.argv[1], "toy")
for rows in (1, 2, 3):
    model.run(np.ones((rows, {width})))
print((resident() - before) / {4 * width * width})
"""
    for _ in ("cold", "warm"):
        assert 0.9 < float(python(RESIDENT + code, tmp_path / "large.onnx")) < 1.4


@pytest.mark.parametrize(
    ("source", "feed"),
    [
        (lambda: onnx_dense()[0].SerializeToString(), integers(2, 8)),
        (accumulator, integers(3)),
        (switch, {"x": integers(3), "rate": np.array(16000)}),
    ],
)
@pytest.mark.parametrize("closed", [False, True])
def test_a_released_model_is_freed_without_the_collector(backends, source, feed, closed):
    model = armlet.load(source(), backends)
    gc.disable()
    try:
        model.run(feed)
        model.run(feed)
        model.profile(feed)
        watched = [weakref.ref(x) for plan in model.plans for x in (plan, *plan.workloads)]
        if closed:
            model.submit(feed)
            model.close()
        else:
            del model
        assert [x() for x in watched] == [None] * len(watched)
    finally:
        gc.enable()


def test_plans_are_bounded_in_number(toy):
    model, plans = armlet.load(dense(rows=None)[0], "toy"), weakref.WeakSet()
    for rows in range(1, 60):
        model.run(integers(rows, 8))
        plans.update(model.plans)
    assert len(plans) == executable.MOST_VARIANTS


def test_planning_leaves_no_weights_for_the_collector():
    net = armlet.Network()
    x = net.input("x", (None, 512))
    net.output("y", net.add(net.matmul(x, integers(512, 512)), x))
    model = armlet.load(net, "neon", cache=False)
    for rows in (31, 32):
        model.run(integers(rows, 512))
    gc.disable()
    tracemalloc.start()
    try:
        model.run(integers(32 * 3, 512))
        assert tracemalloc.get_traced_memory()[0] < model.weight_bytes * 0.75
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_new_size_does_not_hash_the_weights_again(toy, monkeypatch, use_cache):
    source, meaning = onnx_dense(300, "n")
    model, hashed, digest = armlet.load(source.SerializeToString(), "toy", cache=use_cache), [], cache.digest
    for rows in (1, 2):
        model.run(integers(rows, 300))
    monkeypatch.setattr(cache, "digest", lambda data: hashed.append(len(data)) or digest(data))
    assert np.array_equal(model.run(integers(3, 300))["y"], meaning(integers(3, 300)))
    assert 0 < max(hashed) < model.weight_bytes // 10


def test_weights_that_differ_in_one_place_are_not_taken_for_each_other():
    known, other, blobs = {}, np.zeros(100_000), {}
    encode(other.copy(), known)
    other[-1] = 1
    assert decode(encode(other, blobs, known=known), blobs | known)[-1] == 1


def test_limits_refuse_before_allocating():
    net = armlet.Network()
    x = net.input("x", (None,))
    wide = [net.elementwise(function, net.broadcast_to(x, (1 << 20, 256))) for function in ("exp", "sin", "cos")]
    for number, tensor in enumerate(wide):
        net.output(str(number), tensor)
    for limit in ({"tensor_bytes": 1 << 20}, {"arena_bytes": 2 << 30}, {"layers": 2}):
        with pytest.raises(armlet.LimitError, match=f"Limits.{next(iter(limit))}="):
            armlet.load(net, limits=armlet.Limits(**limit)).run(np.ones(256))
    with pytest.raises(armlet.LimitError, match="input 'x'"):
        armlet.load(net).run(np.broadcast_to(np.float32(0), 1 << 40))


def test_folded_constants_count_together():
    nodes = [helper.make_node("Add", ["row", "column"], ["0"])]
    nodes += [helper.make_node("Exp", [str(n)], [str(n + 1)]) for n in range(20)]
    data = onnx_model(nodes, {}, {"20": None}, {"row": integers(100), "column": integers(100, 1)}).SerializeToString()
    with pytest.raises(armlet.LimitError, match="folded constants"):
        armlet.load(data, "ref", limits=armlet.Limits(arena_bytes=400_000))


@linux_only
def test_running_out_of_memory_is_an_error_that_the_model_survives(backends):
    code = """
import resource
net = armlet.Network()
x = net.input("x", (None, 1))
net.output("y", net.add(x, net.transpose(x, (1, 0))))
model = armlet.load(net, sys.argv[1:], threads=1, shapes={"x": (20_000, 1)})
with open("/proc/self/statm") as file:
    limit = int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE") + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
for _ in range(2):
    try:
        model.run(np.ones((20_000, 1), np.float32))
    except armlet.LimitError as error:
        print("more memory" in str(error))
"""
    assert python(RESIDENT + code, *backends).split() == ["True", "True"]


def chain(layers):
    net = armlet.Network()
    y = net.input("x", (1, 8))
    for number in range(layers // 2):
        y = net.relu(net.matmul(y, np.roll(np.eye(8, dtype=np.float32), number, axis=1)))
    net.output("y", y)
    return net


@pytest.mark.parametrize(("backend", "fewest"), [("ref", 1000), ("neon", 200)])
def test_loading_grows_linearly_with_the_layers(backend, fewest):
    """Work is counted in calls and memory in Python's blocks, which unlike seconds do not vary from run to run."""

    def blocks():
        gc.collect()
        return sys.getallocatedblocks()

    def cost(layers):
        net, before = chain(layers), blocks()
        with cProfile.Profile() as profile:
            model = armlet.load(net, backend, cache=False)
        assert model.run([list(range(8))])["y"].tolist() == [np.roll(range(8), sum(range(layers // 2))).tolist()]
        return sum(entry.callcount for entry in profile.getstats()), blocks() - before

    cost(20)
    assert max(np.divide(cost(10 * fewest), cost(fewest))) < 12


def test_threads_may_bring_different_sizes_at_once(backends):
    net, meaning = dense(rows=None)
    model, feeds = armlet.load(net, backends), [integers(1 + n * 7 % 90, 8, seed=n) for n in range(600)]
    with ThreadPoolExecutor(8) as pool:
        for x, result in zip(feeds, pool.map(model.run, feeds), strict=True):
            assert np.array_equal(result["y"], meaning(x))
