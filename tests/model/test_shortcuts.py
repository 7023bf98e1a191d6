"""Repeated calls go straight to the backend, and never with inputs that the shortcut was not made for."""

import numpy as np
import pytest

import armlet
from tests.support import accumulator, dense, integers, switch

X = np.float32([1, 2, 3])


def only_shortcuts(monkeypatch):
    monkeypatch.setattr("armlet.model.ports.accept_inputs", None)


def test_a_plain_model(toy, monkeypatch):
    net, meaning = dense()
    model, x = armlet.load(net, "toy"), integers(2, 8)
    model.run(x)
    only_shortcuts(monkeypatch)
    for results in (model.run(x), model.run({"x": x}), model.run(x, memory=model.create_working_memory())):
        np.testing.assert_equal(results, {"y": meaning(x)})


def test_a_state_that_is_also_an_output(toy, monkeypatch):
    model = armlet.load(accumulator(), "toy")
    stream = model.create_working_memory()
    model.run(X)
    only_shortcuts(monkeypatch)
    model.run(X)["y"][...] = 0
    np.testing.assert_equal(model.run({"x": X}), {"y": 3 * X})
    np.testing.assert_equal(model.run(X, memory=stream), {"y": X})
    model.reset_state()
    np.testing.assert_equal(model.run(X), {"y": X})


def test_an_unused_input_is_still_checked(toy, monkeypatch):
    net = armlet.Network()
    net.input("unused", (3,))
    net.output("y", net.add(net.input("x", (3,)), 1))
    model = armlet.load(net, "toy")
    model.run({"x": X, "unused": X})
    for bad in (X, {"x": X}, {"x": X, "other": X}, {"x": X, "unused": X[:2]}, {"x": X, "unused": X, "more": X}):
        with pytest.raises(armlet.InputError):
            model.run(bad)
    only_shortcuts(monkeypatch)
    np.testing.assert_equal(model.run({"x": -X, "unused": X}), {"y": 1 - X})


def test_a_segment_that_only_reads_a_setting_is_skipped_until_it_changes(toy, monkeypatch):
    model, rate = armlet.load(switch(), "toy"), np.array(0)
    for rate[...], factor in [(16000, 2), (16000, 2), (8000, -1), (44100, -1), (16000, 2)]:
        np.testing.assert_equal(model.run({"x": X, "rate": rate}), {"y": factor * X})
    assert len(toy.compiled) == 2  # each branch
    only_shortcuts(monkeypatch)
    np.testing.assert_equal(model.run({"x": -X, "rate": rate}), {"y": -2 * X})
