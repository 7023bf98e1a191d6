"""Faults that users of Arm NN and similar runtimes reported, each reduced to a small network."""

import numpy as np
import pytest

import armlet
from armlet import Quantization
from tests.ops.support import assert_close, assert_same, floats, on_both_backends, run_network

pytestmark = on_both_backends


def test_subtracting_a_broadcast_constant(backend):
    assert run_network(backend, lambda n, x: n.sub(x, [1]), np.array([[3, 5]], np.float32)).tolist() == [[2, 4]]


def test_a_broadcast_never_swaps_operands(backend):
    x, constant = np.array([[3, 5]], np.float32), np.array([2], np.float32)
    functions = {"sub": np.subtract, "div": np.divide, "pow": np.power, "floor_div": np.floor_divide, "mod": np.mod}
    functions |= {name: getattr(np, name) for name in ("less", "less_equal", "greater", "greater_equal", "atan2")}

    def build(net, x):
        return [net.elementwise(name, *pair) for name in functions for pair in ((x, constant), (constant, x))]

    expected = [function(*pair) for function in functions.values() for pair in ((x, constant), (constant, x))]
    assert_close(np.array(run_network(backend, build, x)), np.array(expected))


def test_a_slice_size_of_minus_one_takes_the_rest(backend):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert run_network(backend, lambda n, x: n.slice(x, [0, 1], [-1, -1]), x).tolist() == [[1, 2], [4, 5]]


def test_arg_max_over_the_last_axis_of_a_segmentation(backend):
    x = floats(1, 256, 512, 19)
    assert_same(run_network(backend, lambda n, x: n.arg_max(x, -1), x), x.argmax(-1).astype(np.int32))


def test_indices_are_never_quantised(backend):
    x = np.array([[3, 9, 9]], np.uint8)
    result = run_network(backend, lambda n, x: n.arg_max(x, -1), x, quantization=Quantization(0.1, 2))
    assert_same(result, np.array([1], np.int32))


def test_matmul_keeps_the_leading_axes(backend):
    x, weights = floats(1, 20, 8), floats(8, 2)
    assert_close(run_network(backend, lambda n, x: n.matmul(x, weights), x), x @ weights)


def test_fully_connected_keeps_the_leading_axes(backend):
    x, weights = floats(1, 512, 768), floats(768, 768) / 64
    assert_close(run_network(backend, lambda n, x: n.fully_connected(x, weights), x), x @ weights.T)


def test_gather_along_the_second_axis(backend):
    x = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
    assert run_network(backend, lambda n, x: n.gather(x, [2, 0], axis=1), x).tolist() == [[3, 1], [6, 4]]


def test_a_window_larger_than_the_input_is_a_clear_error(backend):
    with pytest.raises(armlet.ModelError, match=r"'pool' \(Pool\): expected a window within .* extent of 3 .*, got 7"):
        run_network(backend, lambda n, x: n.average_pool(x, 7, 2, name="pool"), floats(1, 3, 8, 1))


def test_ceil_mode_does_not_count_cells_beyond_the_padding(backend):
    x = np.arange(1, 10, dtype=np.float32).reshape(1, 9, 1)
    result = run_network(backend, lambda n, x: n.average_pool(x, 7, 3, 3, ceil=True, count_padding=True), x)
    assert_close(result.ravel(), [10 / 7, 4, 39 / 7, 4])


def test_strided_slice_at_rank_5(backend):
    x = floats(1, 2, 2, 3, 6)
    assert_same(run_network(backend, lambda n, x: n.index(x, ..., slice(0, 2)), x), x[..., 0:2])
