import numpy as np
import pytest

from armlet import Quantization, ops
from tests.passes.support import BYTES, OTHER_BYTES, conv, kinds, noise, rewritten, start

PICKS = {
    "GatherND": lambda net, x: net.layer(ops.GatherND(), x, [[0, 2, 1], [0, -1, 3]]),
    "Gather": lambda net, x: net.gather(x, [[4, 0]], 2),
    "StridedSlice": lambda net, x: net.index(x, 0, -1),
}


@pytest.mark.parametrize("kind", PICKS)
def test_a_head_is_computed_only_where_it_is_read(kind):
    net, x = start(1, 6, 7, 3)
    head = net.matmul(net.maximum(conv(net, x, window=1), noise(4)), noise(4, 5))
    layers = rewritten(net, PICKS[kind](net, head)).layers
    assert layers[0].op.kind == kind
    assert max(layer.outputs[0].info.size for layer in layers) <= 60


def test_picking_first_keeps_the_bytes():
    net, x = start(1, 6, 7, 3, dtype=np.int8, quantization=BYTES)
    weights = net.constant(np.rint(noise(4, 1, 1, 3) * 30), np.int8, Quantization([0.01, 0.02, 0.03, 0.04], 0, 0))
    head = net.layer(ops.Conv(), x, weights, like=x.info.replace(quantization=OTHER_BYTES))
    assert kinds(net, PICKS["GatherND"](net, head)) == "GatherND Reshape Conv Reshape"


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda net, x: net.index(conv(net, x, padding="same"), 0, 3), "Conv StridedSlice"),
        (lambda net, x: net.index(conv(net, x, window=1), ..., 0), "Conv StridedSlice"),
        (lambda net, x: net.index(net.maximum(x, noise(6, 1, 1)), 0, 3), "maximum StridedSlice"),
        (lambda net, x: net.gather(conv(net, x, window=1), [2, 0], -1), "Conv Gather"),
    ],
)
def test_picking_stays_after_what_needs_other_pixels_or_channels(build, expected):
    net, x = start(1, 6, 7, 3)
    assert kinds(net, build(net, x)) == expected


def test_a_convolution_that_is_also_read_whole_is_not_repeated():
    net, x = start(1, 6, 7, 3, dtype=np.int8, quantization=BYTES)
    y = net.dequantize(net.layer(ops.Conv(padding="same"), x, np.ones((2, 3, 3, 3), np.int8)))
    assert kinds(net, net.along(y, 1, slice(1, -1)), y).count("Conv") == 1


@pytest.mark.parametrize(
    ("sizes", "filters", "window", "expected"),
    [
        ((12, 14), 4, 1, "Conv Resample"),
        ((3, 4), 4, 1, "Resample Conv"),
        ((12, 14), 16, 1, "Resample Conv"),
        ((12, 14), 4, 3, "Resample Conv"),
    ],
)
def test_channels_are_mixed_before_enlarging(sizes, filters, window, expected):
    net, x = start(1, 6, 7, 8)
    values = noise(1, 6, 7, 8)
    values[0, 0, 0, 0], values[0, 3, 3, 3] = np.nan, np.inf
    y = conv(net, net.layer(ops.Resize(sizes, mode="linear"), x), filters, window, padding="same")
    assert kinds(net, y, feed={"x": values}) == expected


def test_interpolation_that_would_scale_the_bias_stays_first():
    net, x = start(1, 2, 2, 8)
    doubled = ops.Resample((1,), (np.array([[0, 1]] * 4),), (np.ones((4, 2), np.float32),))
    assert kinds(net, conv(net, net.layer(doubled, x), window=1)) == "Resample Conv"


@pytest.mark.parametrize(
    ("size", "options", "window"),
    [(1, {}, 1), (2, {}, 3), (2, {"strides": (2, 2)}, 2), (4, {"dilations": (4, 4)}, 1), (5, {"dilations": (4, 4)}, 3)],
)
def test_weights_that_meet_only_padding_go(size, options, window):
    net, x = start(1, size, size, 3)
    (layer,) = rewritten(net, conv(net, x, padding="same", **options)).layers
    assert layer.inputs[1].shape == (4, window, window, 3)


def test_an_infinite_weight_on_padding_stays():
    net, x = start(1, 1, 1)
    (layer,) = rewritten(net, net.layer(ops.Conv(padding="same"), x, [[[np.inf], [1.0], [2.0]]])).layers
    assert layer.inputs[1].shape == (1, 3, 1)


@pytest.mark.parametrize(
    ("axis", "groups", "expected"),
    [(-1, 1, "Concat Conv Resample Conv add"), (-1, 2, "Resample Concat Conv"), (1, 1, "Resample Concat Conv")],
)
def test_an_enlarged_part_of_a_concatenation_is_mixed_small(axis, groups, expected):
    net, x = start(1, 6, 7, 8)
    enlarged = net.layer(ops.Resize((6, 7), mode="linear"), net.input("small", (1, 2, 3, 8)))
    assert kinds(net, conv(net, net.concat([x, enlarged, x], axis), window=1, groups=groups)) == expected
