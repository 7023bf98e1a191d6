"""Shape, Slice, ArgMax, ArgMin and 3-D pooling as models of one operator, on each backend alone."""

import numpy as np
import pytest

from tests.importers.onnx.models import Fed, assert_agrees, i64, normal, run, single, stored

pytestmark = pytest.mark.parametrize("backend", ["ref", "neon"])


@pytest.mark.parametrize("x", [np.float32(1), np.zeros((2, 0, 3), np.int8), np.zeros((1, 2) * 4, bool)])
def test_shape(backend, x):
    np.testing.assert_array_equal(run(*single("Shape", Fed(x)), backend)[0], i64(*x.shape), strict=True)
    np.testing.assert_array_equal(run(*single("Shape", Fed(x), start=-2), backend)[0], i64(*x.shape[-2:]), strict=True)


@pytest.mark.parametrize("x", [normal(4, 5, 19), stored(np.int8, 4, 5, 19), stored(np.int64, 4, 5, 19)])
@pytest.mark.parametrize("index", [np.s_[1:3:1, -1:0:-2, 2:99:3], np.s_[3:1:1, 0:5:1, 18:-99:-1]])
def test_slice(backend, x, index):
    starts, ends, steps = (i64(*(getattr(entry, part) for entry in index)) for part in ("start", "stop", "step"))
    (y,) = run(*single("Slice", Fed(x), starts, ends, i64(0, 1, -1), steps), backend)
    np.testing.assert_array_equal(y, x[index], strict=True)


@pytest.mark.parametrize(("operator", "function"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
@pytest.mark.parametrize("axis", [0, -1])
def test_arg_extreme(backend, operator, function, axis):
    ties, close = normal(5, 19).round(), 2**60 + stored(np.int8, 5, 19).astype(np.int64)
    ties[2, 7] = np.nan
    for x in (ties, close):
        (first,) = run(*single(operator, Fed(x), axis=axis, keepdims=0), backend)
        np.testing.assert_array_equal(first, function(x, axis), strict=True)
    assert_agrees(*single(operator, Fed(normal(5, 19).round()), axis=axis, select_last_index=1), backend)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("MaxPool", {"pads": [1, 0, 1, 0, 1, 1], "ceil_mode": 1}),
        ("MaxPool", {"dilations": [2, 1, 2]}),
        ("AveragePool", {"auto_pad": "SAME_LOWER"}),
        ("AveragePool", {"pads": [1, 0, 1, 0, 1, 1], "count_include_pad": 1, "ceil_mode": 1}),
        ("LpPool", {"pads": [1, 0, 1, 0, 1, 1], "ceil_mode": 1}),
        ("LpPool", {"p": 1}),
    ],
)
def test_pooling_in_three_dimensions(backend, operator, attributes):
    window = {"kernel_shape": [2, 3, 2], "strides": [2, 2, 1]}
    assert_agrees(*single(operator, Fed(normal(2, 5, 6, 7, 4)), opset=19, **window, **attributes), backend)
