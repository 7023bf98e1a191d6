import numpy as np
import pytest

import armlet
from armlet import ops
from tests.passes.support import BYTES, OTHER_BYTES, conv, kinds, noise, rewritten, start

CASES = {
    "reshapes": (lambda net, x: net.reshape(net.reshape(x, (24,)), (4, 6)), "Reshape"),
    "inverse reshapes": (lambda net, x: net.reshape(net.reshape(x, (24,)), x.shape), ""),
    "transposes": (lambda net, x: net.transpose(net.transpose(x, (2, 0, 1)), (-2, -1, 0)), ""),
    "moved unit axis": (lambda net, x: net.transpose(x, (1, 0, 2)), "Reshape"),
    "dropped unit axis": (lambda net, x: net.index(x, slice(None), 0), "Reshape"),
    "sum of one": (lambda net, x: net.reduce("sum", x, (1,)), "Reshape"),
    "reversal": (lambda net, x: net.index(x, slice(None, None, -1)), "StridedSlice"),
    "one index": (lambda net, x: net.gather(x, np.int32(-2), 2), "StridedSlice"),
    "even indices": (lambda net, x: net.gather(x, [1, 3, 5]), "StridedSlice"),
    "uneven indices": (lambda net, x: net.gather(x, [0, 1, 4]), "Gather"),
    "indices that wrap": (lambda net, x: net.gather(x, [-1, 0, 1]), "Gather"),
    "one part": (lambda net, x: net.index(net.concat([net.relu(x), net.tanh(x)]), slice(6, 12)), "tanh"),
    "a part backwards": (lambda net, x: net.index(net.concat([net.relu(x), x]), slice(9, 5, -1)), "StridedSlice"),
    "a constant part": (lambda net, x: net.tanh(net.index(net.concat([noise(1, 1, 4), x]), 0)), ""),
    "a needless broadcast": (lambda net, x: net.add(x, net.broadcast_to(net.index(x, 0), x.shape)), "StridedSlice add"),
    "a needed broadcast": (lambda net, x: net.add(x, net.broadcast_to(x, (6, 2, 4))), "BroadcastTo add"),
    "two parts": (lambda net, x: net.index(net.concat([x, x]), slice(5, 7)), "Concat StridedSlice"),
    "function of a reshape": (lambda net, x: net.maximum(net.reshape(x, (2, 3, 4)), noise(4)), "maximum Reshape"),
    "new channels": (lambda net, x: net.maximum(net.reshape(x, (8, 3)), noise(3)), "Reshape maximum"),
    "repeated work": (lambda net, x: net.sub(net.maximum(x, 0.5), net.maximum(x, 0.5)), "maximum sub"),
    "different work": (lambda net, x: net.sub(net.maximum(x, 0.5), net.maximum(x, 1.5)), "maximum maximum sub"),
}


@pytest.mark.parametrize("name", CASES)
def test_movement(name):
    build, expected = CASES[name]
    net, x = start(6, 1, 4)
    assert kinds(net, build(net, x), tolerance=0) == expected


def test_an_index_out_of_range_is_still_an_error():
    net, x = start(4)
    net.output("y", net.gather(x, [3, 4]))
    with pytest.raises(armlet.ArmletError, match="out of range"):
        armlet.load(net, backends=["ref"]).run(noise(4))


def test_layers_with_different_output_scales_stay_apart():
    net, x = start(9, dtype=np.int8, quantization=BYTES)
    other = x.info.replace(quantization=OTHER_BYTES)
    assert kinds(net, net.tanh(x), net.tanh(x, like=other)) == "tanh tanh"


def test_bytes_read_as_booleans_do_not_come_back():
    net, x = start(9, dtype=np.int8)
    assert kinds(net, net.reinterpret(net.reinterpret(x, None, bool), None, np.int8)) == "Reinterpret Reinterpret"


SPATIAL = [(0, 0), (1, 2), (2, 0), (0, 0)]


@pytest.mark.parametrize(
    ("pads", "options", "expected"),
    [
        (SPATIAL, {}, "Conv"),
        (SPATIAL, {"value": 1}, "Pad Conv"),
        (SPATIAL, {"mode": "reflect"}, "Pad Conv"),
        ([(0, 0), (1, 1), (1, 1), (0, 1)], {}, "Pad Conv"),
    ],
)
def test_zero_padding_joins_a_convolution(pads, options, expected):
    net, x = start(1, 6, 7, 3)
    assert kinds(net, conv(net, net.pad(x, pads, **options), strides=(2, 2), padding="same")) == expected


@pytest.mark.parametrize(
    ("pool", "value", "rectified", "expected"),
    [
        (ops.Pool("average", (3, 3)), 0, False, "Pool"),
        (ops.Pool("average", (3, 3), padding="same"), 0, False, "Pad Pool"),
        (ops.Pool("average", (3, 3), (2, 2), ceil=True), 0, False, "Pad Pool"),
        (ops.Pool("max", (3, 3)), 0, False, "Pad Pool"),
        (ops.Pool("max", (3, 3)), 0, True, "relu Pool"),
        (ops.Pool("max", (3, 3)), -np.inf, False, "Pool"),
        (ops.Pool("max", (2, 2)), -np.inf, False, "Pad Pool"),
    ],
)
def test_padding_joins_a_pool_where_it_means_the_same(pool, value, rectified, expected):
    net, x = start(1, 6, 7, 3)
    assert kinds(net, net.layer(pool, net.pad(net.relu(x) if rectified else x, SPATIAL, value=value))) == expected


@pytest.mark.parametrize(
    ("function", "stride", "expected"), [("max", 1, ""), ("average", 2, "StridedSlice"), ("l2", 1, "Pool")]
)
def test_a_pool_of_one_cell(function, stride, expected):
    net, x = start(1, 6, 7, 3)
    assert kinds(net, net.layer(ops.Pool(function, (1, 1), (stride, stride)), x)) == expected


@pytest.mark.parametrize(("rows", "expected"), [(slice(1, -1), "Conv"), (slice(2, None), "Conv StridedSlice")])
def test_a_crop_removes_padding(rows, expected):
    net, x = start(1, 6, 7, 3)
    assert kinds(net, net.along(conv(net, x, padding="same"), 1, rows)) == expected


def test_batched_blocks_are_a_dilation():
    net, x = start(2, 7, 8, 3)
    blocks = net.layer(ops.SpaceToBatch((2, 3), ((2, 3), (3, 4))), x)
    y = net.layer(ops.BatchToSpace((2, 3), ((0, 1), (0, 1))), conv(net, blocks))
    (layer,) = rewritten(net, net.add(y, noise(4))).layers
    assert layer.op == ops.Conv(padding=((2, 2), (3, 3)), dilations=(2, 3))


@pytest.mark.parametrize(("block", "options"), [((3, 2), {}), ((2, 3), {"strides": (2, 2)})])
def test_other_batched_blocks_are_no_dilation(block, options):
    net, x = start(1, 12, 12, 3)
    y = conv(net, net.layer(ops.SpaceToBatch((2, 3)), x), **options)
    assert kinds(net, net.layer(ops.BatchToSpace(block), y)).count("Transpose") == 2
