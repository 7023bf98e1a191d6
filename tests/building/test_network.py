"""Writing networks by hand: open extents, states, and what the builder keeps and refuses."""

import numpy as np
import pytest

import armlet
from armlet import Network, Quantization, ops
from armlet.graph.tensor import OPEN
from tests.ops.support import assert_close, floats, on_both_backends, run_network


def classifier(net, x):
    y = net.conv(x, floats(4, 3, 3, 3), floats(4), stride=2, padding=1, layout="NCHW")
    y = net.max_pool(net.batch_norm(y, floats(4), floats(4) ** 2 + 1, layout="NCHW"), 2, layout="NCHW")
    y = net.resize(y, scale=2, mode="linear", layout="NCHW")
    return net.softmax(net.fully_connected(net.flatten(net.average_pool(y, layout="NCHW")), floats(5, 4)))


@on_both_backends
def test_one_network_serves_many_sizes(backend):
    net = Network()
    net.output("y", classifier(net, net.input("x", ("batch", 3, None, None))))
    assert net.outputs["y"].shape == (OPEN, 5)
    model = armlet.load(net, backends=[backend])
    for x in (floats(1, 3, 8, 8), floats(2, 3, 5, 11)):
        assert_close(model.run(x)["y"], run_network("ref", classifier, x))


@pytest.mark.parametrize(
    ("build", "declared", "expected"),
    [
        (lambda n, x: n.index(x, slice(5)), (OPEN, 4), lambda x: x[:5]),
        (lambda n, x: n.index(x, slice(1000, None)), (OPEN, 4), lambda x: x[1000:]),
        (lambda n, x: n.reshape(x, (2, 6)), (2, 6), lambda x: x.reshape(2, 6)),
        (lambda n, x: n.less(x, floats(3, 4)), (3, 4), lambda x: x < floats(3, 4)),
        (lambda n, x: n.split(x, [1, 2])[1], (2, 4), lambda x: x[1:]),
        (lambda n, x: n.mean(x, 0), (4,), lambda x: x.mean(0)),
        (lambda n, x: n.tile(x, (2, 2)), (OPEN, 8), lambda x: np.tile(x, (2, 2))),
        (lambda n, x: n.shape(x), (2,), lambda x: np.array([3, 4], np.int32)),
        (lambda n, x: n.less(n.fill(n.shape(x), 0), x), (), lambda x: x > 0),
    ],
)
def test_layers_on_an_open_extent(build, declared, expected):
    net, x = Network(), floats(3, 4)
    y = build(net, net.input("x", (None, 4)))
    net.output("y", y)
    assert (y.shape, y.dtype) == (declared, expected(x).dtype)
    assert_close(armlet.load(net, backends=["ref"]).run(x)["y"], expected(x))


def test_an_lstm_takes_any_length_and_batch():
    def build(net, x):
        return net.lstm(x, floats(20, 4), floats(20, 5))[0]

    net, x = Network(), floats(3, 2, 4)
    net.output("y", build(net, net.input("x", (None, None, 4))))
    assert net.outputs["y"].shape == (OPEN, OPEN, 5)
    assert_close(armlet.load(net, backends=["ref"]).run(x)["y"], run_network("ref", build, x))


def test_a_mistake_beside_open_extents_shows_at_once():
    net = Network()
    with pytest.raises(armlet.ModelError, match=r"'stem' \(Conv\): expected 4 input channels"):
        net.conv(net.input("x", (None, None, None, 3)), floats(8, 3, 3, 4), name="stem")


def test_a_size_that_does_not_fit_shows_when_it_comes():
    net = Network()
    net.output("y", net.split(net.input("x", [None]), [1, 2])[0])
    with pytest.raises(armlet.ArmletError, match="sizes that add up to 4"):
        armlet.load(net, backends=["ref"]).run(floats(4))


@on_both_backends
def test_later_changes_to_arguments_do_not_reach_the_network(backend):
    net, weights, pads, x = Network(), floats(3, 4), [[0, 0], [1, 0]], floats(2, 4)
    net.output("y", net.pad(net.fully_connected(net.input("x", x.shape), weights), pads))
    expected = np.pad(x @ weights.T, pads)
    weights[:], pads[1][0] = 0, 5
    assert_close(armlet.load(net, backends=[backend]).run(x)["y"], expected)


@on_both_backends
def test_state_carries_over_between_calls(backend):
    net = Network()
    total = net.add(net.state("total", [10.0]), net.input("x", [1]))
    net.update_state("total", total)
    net.output("y", total)
    model = armlet.load(net, backends=[backend])
    assert [model.run(np.ones(1, np.float32))["y"].item() for _ in range(3)] == [11, 12, 13]


def test_numbers_and_float_arrays_take_the_type_of_the_tensor():
    net = Network()
    half, whole = net.input("half", [2], "float16"), net.input("whole", [2], "int8")
    assert net.fully_connected(net.mul(2, half), np.ones((3, 2)), [1, 2, 3]).dtype == np.float16
    assert net.matmul(net.reshape(net.concat([half, [1]]), (1, 3)), np.ones((3, 2))).dtype == np.float16
    assert net.where([True, False], whole, 3).dtype == np.int8


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda n, x: n.input("x", [1]), "a new input name, got 'x'"),
        (lambda n, x: n.output(x, "y"), "a new output name"),
        (lambda n, x: n.constant([[1], [2, 3]]), "a constant that makes an array"),
        (lambda n, x: n.constant([300], "int8"), "a constant that makes an array of int8"),
        (lambda n, x: n.constant([1.5], quantization=Quantization(1)), "an integer type for a quantised tensor"),
        (lambda n, x: n.constant([1.5], "int8"), "whole numbers within the range of int8"),
        (lambda n, x: n.constant(np.array([300]), "int8"), "whole numbers within the range of int8"),
        (lambda n, x: n.add(x, None), "a numeric or boolean type"),
        (lambda n, x: n.concat(x), "a sequence of tensors to join"),
        (lambda n, x: n.concat([]), "1 or more inputs"),
        (lambda n, x: n.resize(x, 2), "an input to resize of rank 3 or more"),
        (lambda n, x: n.fill([2], 0.5, "int32"), "a whole value to fill int32 with"),
        (lambda n, x: n.relu(None), "a numeric or boolean type"),
        (lambda n, x: n.layer(ops.Rank, x), "a layer descriptor"),
        (lambda n, x: n.index(x, [0, 1]), "an integer, a slice, None or ... as an index"),
        (lambda n, x: n.slice(x, [0, 2], [1, 2]), "a slice within"),
        (lambda n, x: n.max_pool(x, 2, layout="NHWC"), "an input of rank 4 for NHWC"),
        (lambda n, x: n.update_state("missing", x), "one of the states"),
        (lambda n, x: (n.state("s", [0.0]), n.update_state("s", x)), "a new state of float32"),
    ],
)
def test_mistakes(mistake, message):
    net = Network()
    with pytest.raises(armlet.ModelError, match=f"expected {message}"):
        mistake(net, net.input("x", (2, 3)))


def test_a_tensor_of_another_network_is_refused():
    net = Network()
    net.output("y", net.add(net.input("x", [1]), Network().input("stranger", [1])))
    with pytest.raises(armlet.ModelError, match="stranger"):
        armlet.load(net, backends=["ref"]).run(floats(1))
