import itertools

import numpy as np
import pytest

from armlet import ops
from tests.passes.support import BYTES, conv, kinds, noise, planar_conv, rewritten, start

BETWEEN_CONVOLUTIONS = {
    "activation": lambda net, x: net.tanh(x),
    "lower-rank constant": lambda net, x: net.maximum(x, noise(4, 1, 1)),
    "full constant": lambda net, x: net.maximum(noise(1, 4, 6, 8), x),
    "lower-rank operand": lambda net, x: net.mul(x, net.reshape(net.reduce("max", x, (0, 2, 3)), (4, 1, 1))),
    "casts": lambda net, x: net.cast(net.cast(x, np.float64), np.float32),
    "quantisation": lambda net, x: net.dequantize(net.quantize(x, np.int8, BYTES)),
    "concat": lambda net, x: net.concat([x, planar_conv(net, x, 3)], 1),
    "slice": lambda net, x: net.index(x, ..., slice(1, 3), slice(None, None, -2), slice(2, None)),
    "pad": lambda net, x: net.pad(x, [(0, 0), (1, 0), (2, 1), (0, 3)], "edge"),
    "pool": lambda net, x: net.layer(ops.Pool("max", (2, 3), (2, 1), channels_first=True), x),
    "reduce": lambda net, x: net.mul(x, net.reduce("mean", x, (2, 3), keep_dims=True)),
    "softmax": lambda net, x: net.softmax(x, 1),
    "softmax along the width": lambda net, x: net.softmax(x, -1),
    "cumsum": lambda net, x: net.layer(ops.CumSum(2), x),
    "resample": lambda net, x: net.layer(ops.Resize((9, 5), (2, 3), "linear"), x),
    "nearest": lambda net, x: net.layer(ops.Resize((12, 16), (2, 3)), x),
    "gather": lambda net, x: net.gather(x, [3, 0, 0], 1),
    "broadcast": lambda net, x: net.broadcast_to(net.reduce("max", x, (2,), keep_dims=True), x.shape),
    "squeeze": lambda net, x: net.expand_dims(net.tanh(net.index(x, 0)), [0]),
    "merged pixels": lambda net, x: net.reshape(net.softmax(net.reshape(x, (1, 4, 48)), 1), x.shape),
}


def permutations(graph):
    return [layer.op.permutation for layer in graph.layers if isinstance(layer.op, ops.Transpose)]


@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_only_the_ends_of_a_planar_network_are_transposed(name):
    net, x = start(1, 3, 6, 8)
    y = planar_conv(net, BETWEEN_CONVOLUTIONS[name](net, planar_conv(net, x)))
    assert permutations(rewritten(net, y)) == [(0, 2, 3, 1), (0, 3, 1, 2)]


@pytest.mark.parametrize(
    ("op", "inner"),
    [
        (ops.ChannelShuffle(2, 1), (0, 1, 2, 4, 3)),
        (ops.DepthToSpace(2, "DCR", channels_first=True), (0, 1, 3, 2, 4, 5)),
        (ops.DepthToSpace(2, "CRD", channels_first=True), (0, 1, 4, 2, 5, 3)),
        (ops.SpaceToDepth(2, channels_first=True), (0, 1, 3, 2, 4, 5)),
    ],
)
def test_a_shuffle_is_one_transposition_in_the_working_layout(op, inner):
    net, x = start(2, 3, 6, 8)
    y = planar_conv(net, net.relu(net.layer(op, planar_conv(net, x, 8))))
    assert permutations(rewritten(net, y)) == [(0, 2, 3, 1), inner, (0, 3, 1, 2)]


def test_a_pixel_shuffle_as_onnx_spells_it():
    net, x = start(1, 3, 6, 8)
    cells = net.transpose(net.reshape(planar_conv(net, x, 8), (1, 2, 2, 2, 6, 8)), (0, 1, 4, 2, 5, 3))
    y = planar_conv(net, net.relu(net.reshape(cells, (1, 2, 12, 16))))
    assert kinds(net, y) == "Transpose Conv relu Reshape Transpose Reshape Conv Transpose"


def test_a_residual_on_the_input_shares_its_transposition():
    net, x = start(1, 4, 6, 8)
    y = planar_conv(net, net.add(x, planar_conv(net, x)))
    assert kinds(net, y) == "Transpose Conv add Conv Transpose"


def test_a_transposition_stays_if_moving_it_would_make_another():
    net, x = start(5, 5)
    assert kinds(net, net.add(net.transpose(x, (1, 0)), x)) == "Transpose add"


def test_softmax_keeps_its_last_axis():
    net, x = start(5, 7)
    assert kinds(net, net.softmax(net.transpose(x, (1, 0)))) == "Transpose Softmax"


def test_a_planar_pool_on_its_own_is_not_transposed():
    net, x = start(1, 3, 6, 8)
    assert kinds(net, net.layer(ops.Pool("max", (2, 2), channels_first=True), x)) == "Pool"


def test_a_class_map_needs_no_transposition_back():
    net, x = start(1, 3, 6, 8)
    assert kinds(net, net.layer(ops.ArgMinMax("max", 1), planar_conv(net, x))) == "Transpose Conv ArgMinMax Reshape"


def test_a_classifier_reads_its_features_in_any_order():
    net, x = start(2, 3, 6, 8)
    y = net.matmul(net.reshape(planar_conv(net, x), (2, -1)), noise(192, 5))
    assert kinds(net, y) == "Transpose Conv Reshape MatMul"


def test_layers_keep_their_names():
    net, x = start(1, 6, 8, 3)
    y = net.relu(net.add(net.move_axis(conv(net, x), -1, 1), 1.0), name="last")
    assert [layer.name for layer in rewritten(net, y).layers][:2] == [net.layers[0].name, "last"]


@pytest.mark.parametrize("shape", [(2, 3, 4), (1, 6, 4), (6, 1, 4)])
def test_every_reshape_between_transpositions_keeps_its_meaning(shape):
    targets = [(24, 1, 1), (1, 4, 6), (2, 2, 6), (4, 3, 2), (3, 1, 8), (6, 4, 1)]
    net, x = start(*shape)
    orders = list(itertools.permutations(range(3)))
    outputs = [
        net.transpose(net.reshape(net.transpose(x, before), target), after)
        for before, target, after in itertools.product(orders, targets, orders)
    ]
    rewritten(net, *outputs, tolerance=0)
