"""Layers that only move elements."""

import numpy as np
import pytest

from armlet import Quantization
from tests.ops.support import assert_same, floats, integers, on_both_backends, run_network

pytestmark = on_both_backends


def phases(x):
    return [x[:, i::2, j::3] for i in range(2) for j in range(3)]


CASES = {
    "reshape": (lambda n, x: n.reshape(x, (3, -1)), lambda x: x.reshape(3, -1)),
    "flatten": (lambda n, x: n.flatten(x, 2), lambda x: x.reshape(2, 4, 36)),
    "transpose": (lambda n, x: n.transpose(x, (1, 2, 3, 0)), lambda x: x.transpose(1, 2, 3, 0)),
    "permute": (lambda n, x: n.permute(x, (1, 2, 3, 0)), lambda x: np.moveaxis(x, (0, 1, 2, 3), (1, 2, 3, 0))),
    "concat": (lambda n, x: n.concat([x, n.along(x, 2, np.s_[:1])], 2), lambda x: np.dstack([x, x[:, :, :1]])),
    "split": (lambda n, x: n.split(x, [1, 2, 3], -1)[1], lambda x: x[..., 1:3]),
    "stack": (lambda n, x: n.stack([x, n.reverse(x, 0)], -1), lambda x: np.stack([x, x[::-1]], -1)),
    "slice": (lambda n, x: n.slice(x, (1, 0, 2, 0), (1, -1, 3, 2)), lambda x: x[1:, :, 2:5, :2]),
    "strided_slice": (lambda n, x: n.strided_slice(x, [0, 3], [2, 0], [1, -2], end_mask=2), lambda x: x[:, 3::-2]),
    "gather": (lambda n, x: n.gather(x, [[3, -1], [0, 0]], 1), lambda x: x[:, [[3, -1], [0, 0]]]),
    "gather_nd": (lambda n, x: n.gather_nd(x, [[1, 2], [0, 3]]), lambda x: x[[1, 0], [2, 3]]),
    "tile": (lambda n, x: n.tile(x, (2, 1, 1, 3)), lambda x: np.tile(x, (2, 1, 1, 3))),
    "tile_to_nothing": (lambda n, x: n.tile(x, (0, 1, 1, 2)), lambda x: np.tile(x, (0, 1, 1, 2))),
    "reverse": (lambda n, x: n.reverse(x, (1, -1)), lambda x: x[:, ::-1, :, ::-1]),
    "broadcast_to": (lambda n, x: n.broadcast_to(x, (2, *x.shape)), lambda x: np.stack([x, x])),
    "channel_shuffle": (lambda n, x: n.channel_shuffle(x, 2), lambda x: x[..., [0, 3, 1, 4, 2, 5]]),
    "space_to_depth": (lambda n, x: n.space_to_depth(x, (2, 3)), lambda x: np.concatenate(phases(x), -1)),
    "space_to_depth_crd": (
        lambda n, x: n.space_to_depth(x, (2, 3), "CRD"),
        lambda x: np.stack(phases(x), -1).reshape(2, 2, 2, 36),
    ),
    "space_to_depth_nchw": (
        lambda n, x: n.space_to_depth(x, 2, layout="NCHW"),
        lambda x: np.concatenate([x[..., i::2, j::2] for i in range(2) for j in range(2)], 1),
    ),
    "space_to_batch": (lambda n, x: n.space_to_batch(x, (2, 3)), lambda x: np.concatenate(phases(x))),
}


@pytest.mark.parametrize("name", CASES)
def test_movement(backend, name):
    build, expected = CASES[name]
    x = integers(2, 4, 6, 6)
    assert_same(run_network(backend, build, x, quantization=Quantization(0.1, 3)), expected(x))


@pytest.mark.parametrize("order", ["DCR", "CRD"])
def test_depth_to_space_undoes_space_to_depth(backend, order):
    x = floats(2, 4, 6, 5)
    deep = run_network("ref", lambda n, x: n.space_to_depth(x, (2, 3), order), x)
    assert_same(run_network(backend, lambda n, x: n.depth_to_space(x, (2, 3), order), deep), x)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_batch_blocks_pad_with_real_zero_and_crop(backend, layout):
    x, margins, quantization = integers(2, 3, 4, 5), [(1, 0), (1, 1)], Quantization(0.1, 3)
    batches = np.concatenate(phases(np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=3)))
    x, batches = (np.moveaxis(a, -1, 1) if layout == "NCHW" else a for a in (x, batches))
    result = run_network(
        backend, lambda n, x: n.space_to_batch(x, (2, 3), margins, layout), x, quantization=quantization
    )
    assert_same(result, batches)
    assert_same(run_network(backend, lambda n, x: n.batch_to_space(x, (2, 3), margins, layout), batches), x)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("constant", [9, 9, 1, 2, 3, 9]), ("reflect", [3, 2, 1, 2, 3, 2]), ("symmetric", [2, 1, 1, 2, 3, 3])],
)
def test_pad_modes(backend, mode, expected):
    x, quantization = np.array([1, 2, 3], np.uint8), Quantization(0.5, 5)
    assert (
        run_network(backend, lambda n, x: n.pad(x, [(2, 1)], mode, 2.0), x, quantization=quantization).tolist()
        == expected
    )


def test_fill_takes_its_shape_from_a_tensor(backend):
    assert_same(run_network(backend, lambda n, shape: n.fill(shape, 2.5), np.array([2, 3])), np.full((2, 3), 2.5, "f4"))
    result = run_network(backend, lambda n, x: n.add(n.fill(n.shape(x), 7, "int32"), n.rank(x)), floats(2, 1))
    assert_same(result, np.full((2, 1), 9, np.int32))
