"""Shape, Rank, StridedSlice, ArgMinMax and pooling: one queue descriptor on each backend's factory."""

import itertools

import numpy as np
import pytest

import armlet
from armlet import Quantization, QueueDescriptor, TensorHandle, TensorInfo, WorkingMemory, ops
from tests.ops.support import (
    assert_close,
    assert_same,
    assert_within_a_step,
    decode,
    floats,
    integers,
    on_both_backends,
    quantized,
    run_workload,
)

pytestmark = on_both_backends
TYPES = ["float32", "float16", "uint8", "int8", "int16", "int32", "int64", "bool"]
NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("shape", [(2, 3, 4), (), (0, 5), (1, 2) * 4])
def test_shape_and_rank(backend, shape, index):
    for dtype in TYPES:
        x = np.zeros(shape, dtype)
        assert_same(run_workload(backend, ops.Shape(index), x), np.array(shape, index))
        assert_same(run_workload(backend, ops.Rank(index), x), np.array(len(shape), index))


def test_shape_and_rank_never_touch_the_data(backend):
    too_large_to_allocate = TensorHandle(TensorInfo((2**20, 2**20, 2**10)))
    factory = armlet.get_backend(backend).create_workload_factory()
    for op, expected in [(ops.Shape(), [2**20, 2**20, 2**10]), (ops.Rank(), 3)]:
        result = TensorHandle(TensorInfo(np.shape(expected), "int32"))
        factory.create_workload(QueueDescriptor(op, [too_large_to_allocate], [result])).execute()
        assert result.array.tolist() == expected


def test_wrapped_arrays_are_used_in_place_and_working_memory_replaces_them(backend):
    x, y = np.array([1, 5, 2], np.float32), np.zeros(3, np.float32)
    source, result = TensorHandle.wrap(x), TensorHandle.wrap(y)
    reverse = QueueDescriptor(ops.StridedSlice([-1], [-4], [-1]), [source], [result])
    workload = armlet.get_backend(backend).create_workload_factory().create_workload(reverse)
    x[0] = 9
    workload.execute()
    memory = WorkingMemory({source: np.array([4, 3, 8], np.float32)})
    workload.execute_async(memory)
    assert (y.tolist(), memory[result].tolist()) == ([2, 5, 9], [8, 3, 4])


@pytest.mark.parametrize(
    ("begin", "end", "stride", "expected"),
    [(9, 0, -2, [3, 1]), (3, -5, -1, [3, 2, 1, 0]), (3, -1, -1, []), (4, 4, 1, []), (5, 9, 1, []), (-9, -9, -1, [])],
)
def test_slice_bounds_clamp_as_in_numpy(backend, begin, end, stride, expected):
    result = run_workload(backend, ops.StridedSlice([begin], [end], [stride]), np.arange(4, dtype=np.float32))
    assert_same(result, np.array(expected, np.float32))


@pytest.mark.parametrize(("begin", "stride", "expected"), [(-1, 1, 3), (2, 1, 2), (1, -1, 1)])
def test_shrinking_ignores_the_end_and_gives_a_scalar(backend, begin, stride, expected):
    op = ops.StridedSlice([begin], [0], [stride], shrink_axis_mask=1)
    assert_same(run_workload(backend, op, np.arange(4, dtype=np.int32)), np.array(expected, np.int32))


def test_shrinking_past_the_end_is_refused(backend):
    op = ops.StridedSlice([7], [8], shrink_axis_mask=1)
    descriptor = QueueDescriptor(op, [TensorHandle(TensorInfo([4]))], [TensorHandle(TensorInfo([]))], "pick")
    with pytest.raises(armlet.ModelError, match=r"'pick' \(StridedSlice\): expected an index in \[-4, 3\].*got 7"):
        armlet.get_backend(backend).create_workload_factory().create_workload(descriptor)


@pytest.mark.parametrize(
    ("op", "index"),
    [
        (ops.StridedSlice([0, 1], [0, 3], ellipsis_mask=1), np.s_[..., 1:3]),
        (
            ops.StridedSlice([0, 0, 1], [0, 0, 2], begin_mask=1, end_mask=1, new_axis_mask=2, shrink_axis_mask=4),
            np.s_[:, None, 1],
        ),
        (ops.StridedSlice([0, 0, 0], [0, 0, 0], [1, 1, -3], 4, 4, 0, 2, 1), np.s_[None, ..., ::-3]),
        (ops.StridedSlice([1, 1], [1, 1], [-1, -1], begin_mask=2, end_mask=1), np.s_[1::-1, :1:-1]),
        (ops.StridedSlice([1], [2**63 - 1]), np.s_[1:]),
        (ops.StridedSlice([2], [-(2**63)], [-(2**62)]), np.s_[1:]),
    ],
)
def test_slice_masks(backend, op, index):
    x = floats(2, 3, 4)
    assert_same(run_workload(backend, op, x), x[index])


@pytest.mark.parametrize("dtype", TYPES)
def test_slice_of_any_type_at_rank_8(backend, dtype):
    x = (integers(2, 1, 3, 2, 1, 2, 2, 5) % 3).astype(dtype)
    op = ops.StridedSlice([1, 0, 4], [2, 0, 0], [1, 1, -2], ellipsis_mask=2)
    assert_same(run_workload(backend, op, x), x[1:2, ..., 4:0:-2])


@pytest.mark.parametrize(
    ("function", "values", "dtype", "expected"),
    [
        ("max", [1, 5, 5], "float32", 1),
        ("max", [-0.0, 0.0, -1], "float32", 0),
        ("min", [0.0, -0.0, 1], "float32", 0),
        ("max", [1, NAN, 3], "float32", 1),
        ("min", [1, NAN, NAN], "float32", 1),
        ("max", [NAN, 1, 3], "float32", 0),
        ("min", [NAN, 1, 3], "float32", 0),
        ("max", [-INF, -INF, -INF], "float32", 0),
        ("max", [16777216, 16777217], "int32", 1),
        ("max", [2**62, 2**62 + 1], "int64", 1),
        ("min", [200, 3, 3], "uint8", 1),
    ],
)
def test_arg_min_max_ties_nan_and_integers(backend, function, values, dtype, expected):
    assert_same(run_workload(backend, ops.ArgMinMax(function), np.array(values, dtype)), np.array(expected, np.int32))


@pytest.mark.parametrize(("axis", "index"), [(0, "int32"), (-2, "int64"), (2, "int32")])
@pytest.mark.parametrize("function", ["max", "min"])
def test_arg_min_max_of_quantised_data_on_any_axis(backend, function, axis, index):
    x = integers(3, 5, 37) // 32
    result = run_workload(backend, ops.ArgMinMax(function, axis, index), x, Quantization(0.5, 3))
    assert_same(result, getattr(x, f"arg{function}")(axis).astype(index))


def test_a_wrong_output_shape_is_refused(backend):
    handles = [TensorHandle(TensorInfo([4]))], [TensorHandle(TensorInfo([3], "int32"))]
    with pytest.raises(armlet.ModelError, match=r"expected an output of int32\[\], got int32\[3\]"):
        armlet.get_backend(backend).create_workload_factory().create_workload(
            QueueDescriptor(ops.ArgMinMax(), *handles)
        )


def pool_row(backend, row, function, window, stride, pads, **options):
    op = ops.Pool(function, (1, 1, window), (1, 1, stride), ((0, 0), (0, 0), pads), **options)
    return run_workload(backend, op, np.array(row, np.float32).reshape(1, 1, 1, -1, 1)).ravel()


@pytest.mark.parametrize(
    ("row", "geometry", "options", "expected"),
    [
        ([1, 2, 3], ("average", 3, 1, (1, 1)), {}, [1.5, 2, 2.5]),
        ([1, 2, 3], ("average", 3, 1, (1, 1)), {"count_padding": True}, [1, 2, 5 / 3]),
        ([1, 2, 3, 4, 5], ("average", 2, 2, (0, 0)), {}, [1.5, 3.5]),
        ([1, 2, 3, 4, 5], ("average", 2, 2, (0, 0)), {"ceil": True}, [1.5, 3.5, 5]),
        ([1, 2, 3, 4, 5], ("average", 2, 2, (0, 0)), {"ceil": True, "count_padding": True}, [1.5, 3.5, 5]),
        ([3, 4], ("l2", 2, 1, (1, 0)), {}, [3, 12.5**0.5]),
        ([3, 4], ("l2", 2, 1, (1, 0)), {"count_padding": True}, [4.5**0.5, 12.5**0.5]),
        ([1, 2, 3], ("max", 2, 2, (1, 1)), {"ceil": True}, [1, 3]),
        ([-1, -2], ("max", 1, 1, (1, 0)), {}, [0, -1, -2]),
        ([-1, -2], ("max", 1, 1, (0, 2)), {}, [-1, -2, 0, 0]),
        ([-1, -2], ("average", 1, 1, (0, 2)), {}, [-1, -2, 0, 0]),
        ([-1, -2], ("average", 1, 1, (0, 2)), {"count_padding": True}, [-1, -2, 0, 0]),
        ([-1, -2], ("l2", 1, 1, (0, 2)), {}, [1, 2, 0, 0]),
        ([-INF, -INF, 1, NAN], ("max", 2, 1, (0, 0)), {}, [-INF, 1, NAN]),
    ],
)
def test_pooling_along_one_axis(backend, row, geometry, options, expected):
    assert_close(pool_row(backend, row, *geometry, **options), expected)


def pool_by_definition(x, function, window, strides, pads, count_padding):
    padded = np.pad(x.astype(np.float64), [(0, 0), *pads, (0, 0)], constant_values=NAN)
    spatial = tuple(range(1, x.ndim - 1))
    windows = np.lib.stride_tricks.sliding_window_view(padded, window, spatial)
    windows = windows[:, *(slice(None, None, stride) for stride in strides)]
    cells = windows.reshape(*windows.shape[: x.ndim], -1)
    if function == "max":
        return np.nanmax(cells, -1)
    cells = np.nan_to_num(cells) if count_padding else cells
    return np.nanmean(cells, -1) if function == "average" else np.sqrt(np.nanmean(cells**2, -1))


@pytest.mark.parametrize(
    ("function", "count_padding"), [("max", False), *itertools.product(["average", "l2"], [False, True])]
)
def test_pooling_3d_in_both_layouts_and_quantised(backend, function, count_padding):
    geometry = (2, 3, 2), (1, 2, 2), ((1, 0), (1, 1), (0, 1))
    source, output = quantized("uint8", 0.1, 100), quantized("uint8", 0.08, 90)
    stored = integers(2, 3, 5, 4, 3, dtype=np.uint8)
    x = decode(stored, source).astype(np.float32)
    expected = pool_by_definition(x, function, *geometry, count_padding)
    op = ops.Pool(function, *geometry, count_padding=count_padding)
    assert_within_a_step(run_workload(backend, op, stored, source.quantization, output), expected, output)
    op = ops.Pool(function, *geometry, count_padding=count_padding, channels_first=True)
    assert_close(run_workload(backend, op, np.moveaxis(x, -1, 1).copy()), np.moveaxis(expected, -1, 1))


@pytest.mark.parametrize("function", ["max", "average", "l2"])
def test_global_pooling_and_windows_in_padding(backend, function):
    x = floats(2, 2, 3, 4, 5)
    expected = pool_by_definition(x, function, (2, 3, 4), (1, 1, 1), [(0, 0)] * 3, False)
    assert_close(run_workload(backend, ops.Pool(function), x), expected)
    op = ops.Pool(function, (1,), padding=((1, 1),))
    result = run_workload(backend, op, np.array([[[20]]], np.int8), Quantization(0.5, 10))
    assert result.ravel().tolist() == [10, 20, 10]


@pytest.mark.parametrize(("stored", "zero_point", "expected"), [([2, 3], 0, 2), ([3, 4], 0, 4), ([4, 5], 10, 4)])
def test_a_quantised_mean_rounds_halves_to_even(backend, stored, zero_point, expected):
    x = np.array(stored, np.uint8).reshape(1, 2, 1)
    assert run_workload(backend, ops.Pool("average", (2,)), x, Quantization(1, zero_point)).item() == expected
