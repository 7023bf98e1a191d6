"""Choosing a model's outputs, and carrying some to the next call."""

import copy
import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import armlet
import armlet.onnxruntime
from armlet import ops
from tests.support import integers

DECODER = """<ir_version: 9, opset_import: ["": 17]>
    decode (float[b, 2, n, 4] x, float[b, 2, t, 4] past, int64[1] i)
        => (float[b, 2, n, m] y, float[b, 2, m, 4] present) {
        present = Concat <axis = 2> (past, x)
        keys = Transpose <perm = [0, 1, 3, 2]> (present)
        scores = MatMul (x, keys)
        picked = Gather <axis = 2> (present, i)
        first = ReduceSum (picked)
        y = Add (scores, first)
    }"""
EMPTY = np.zeros((1, 2, 0, 4), np.float32)


def decoder(backends=("neon", "ref"), **options):
    return armlet.load(onnx.parser.parse_model(DECODER).SerializeToString(), backends, **options)


def step(model, rows=1, seed=0, index=0, memory=None, **more):
    return model.run({"x": integers(1, 2, rows, 4, seed=seed), "i": [index], **more}, memory=memory)


def kinds(model):
    return [layer.op.kind for layer in model.optimized_graphs()[0].layers]


def test_a_growing_cache_is_appended_to_in_place(backends):
    plain, carrying, past, rooms = decoder("ref"), decoder(backends, carry={"present": "past"}), EMPTY, []
    assert [x.name for x in carrying.outputs] == ["y"]
    for call, rows in enumerate([3, 1, 1, 5, *[1] * 60]):
        want, got = step(plain, rows, call, past=past), step(carrying, rows, call, **{} if call else {"past": EMPTY})
        np.testing.assert_equal(got, {"y": want["y"]})
        past = want["present"]
        rooms += [x.base for x in carrying._memory.state.values()]
    assert_array_equal(carrying.get_state()["past"], past)
    assert "Append" in kinds(carrying)
    assert len(set(map(id, rooms))) <= 6


def test_an_open_carried_input_must_be_given_first_and_after_a_reset():
    model = decoder(carry={"present": "past"})
    for _ in range(2):
        with pytest.raises(armlet.InputError, match=r"'past'.*first call"):
            step(model)
        assert step(model, 2, past=EMPTY)["y"].shape[-1] == 2
        assert step(model)["y"].shape[-1] == 3
        assert step(model, past=integers(1, 2, 7, 4))["y"].shape[-1] == 8
        model.reset_state()


def test_streams_copies_and_saved_states_do_not_disturb_each_other(backends):
    model = decoder(backends, carry={"present": "past"})
    other = model.create_working_memory()
    for memory in (None, other):
        step(model, 2, past=EMPTY, memory=memory)
        step(model, seed=1, memory=memory)
    saved, twins = model.get_state(), [copy.copy(model), pickle.loads(pickle.dumps(model))]
    step(model, seed=2)
    later = model.get_state()
    kept = later["past"].copy()
    model.set_state(saved)
    wanted = step(model, seed=3)["y"]
    for seed, twin in enumerate(twins, 4):
        step(copy.copy(twin), seed=seed)
        assert_array_equal(step(twin, seed=3)["y"], wanted)
    assert_array_equal(step(model, seed=3, memory=other)["y"], wanted)
    assert_array_equal(later["past"], kept)


def test_a_call_that_fails_leaves_a_growing_cache_as_it_was(backends):
    model = decoder(backends, carry={"present": "past"})
    step(model, 2, past=EMPTY)
    step(model, seed=1)
    before = model.get_state()
    for more in ({}, {"past": integers(1, 2, 2, 4, seed=9)}):
        with pytest.raises(armlet.InputError, match="out of range"):
            step(model, seed=2, index=50, **more)
        np.testing.assert_equal(model.get_state(), before)


def fixed_cache():
    net = armlet.Network()
    cache, row, at = net.input("cache", (2, 300, 64)), net.input("row", (2, 1, 64)), net.input("at", (), np.int32)
    updated = net.layer(ops.UpdateSlice((1,)), cache, row, at)
    net.output("updated", updated)
    net.output("y", net.gather(net.reduce("sum", updated, (0, 2)), net.input("read", (2,), np.int32)))
    return net


def test_a_fixed_cache_is_overwritten_in_place_and_restored_if_the_call_fails(backends):
    model, want = armlet.load(fixed_cache(), backends, carry={"updated": "cache"}), np.zeros((2, 300, 64), "f")
    for at in (0, 5, 299, 5):
        want[:, at : at + 1] = row = integers(2, 1, 64, seed=at + int(want.any()))
        assert_allclose(model.run({"row": row, "at": at, "read": [at, 0]})["y"], want.sum((0, 2))[[at, 0]])
        for bad in ({"at": 7, "read": [0, 300]}, {"at": 300, "read": [0, 0]}):
            with pytest.raises(armlet.InputError, match="out of range"):
                model.run({"row": row + 1, **bad})
        with pytest.raises(armlet.InputError, match="output 'y'"):
            model.run({"row": row + 1, "at": 7, "read": [0, 0]}, {"y": np.zeros(6, "f")[::2]})
        assert_array_equal(model.get_state()["cache"], want)
    assert "Overwrite" in kinds(model)
    model.reset_state()
    assert not model.get_state()["cache"].any()


def test_a_small_state_starts_at_zero_and_may_be_an_output_too(backends):
    net = armlet.Network()
    net.output("sum", net.add(net.input("x", (2,)), net.input("total", (2,))))
    model = armlet.load(net, backends, carry={"sum": "total"}, outputs=["sum"])
    assert [model.run(np.float32([1, n]))["sum"].tolist() for n in range(4)] == [[1, 0], [2, 1], [3, 3], [4, 6]]
    assert model.run({"x": np.float32([1, 1]), "total": np.float32([7, 8])})["sum"].tolist() == [8, 9]


def test_a_carried_output_must_fit_its_input():
    net = armlet.Network()
    x = net.input("x", (2,))
    net.output("longer", net.concat([x, x], 0))
    net.output("y", net.relu(x))
    with pytest.raises(armlet.ArmletError, match="'x'"):
        armlet.load(net, carry={"longer": "x"}).run({})


def test_only_the_chosen_outputs_are_computed():
    model = decoder(outputs=["present"])
    assert list(step(model, past=integers(1, 2, 3, 4), index=99)) == [x.name for x in model.outputs] == ["present"]
    assert kinds(model) == ["Concat"]
    assert list(step(model.with_outputs(["present", "y"]), past=EMPTY)) == ["present", "y"]


def test_the_drop_in_computes_only_the_outputs_that_are_named():
    session = armlet.onnxruntime.InferenceSession(onnx.parser.parse_model(DECODER).SerializeToString())
    feed = {"x": integers(1, 2, 1, 4), "past": EMPTY, "i": np.int64([99])}
    assert_array_equal(session.run(["present"], feed)[0], feed["x"])
    with pytest.raises(armlet.ArmletError, match="out of range"):
        session.run(["y"], feed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["z"]}, "among .* got 'z'"),
        ({"outputs": []}, "at least one"),
        ({"outputs": 3}, "list of names"),
        ({"carry": {"past": "present"}}, "keys of carry"),
        ({"carry": {"present": "i"}}, "cannot be the input"),
        ({"carry": {"present": "past", "y": "past"}}, "one output"),
        ({"carry": ["present"]}, "dict"),
    ],
)
def test_wrong_choices_are_explained(options, message):
    with pytest.raises(armlet.OptionError, match=message):
        decoder(**options)
