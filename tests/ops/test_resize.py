"""Resizing, against worked values and ONNX's reference implementation."""

import itertools

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from armlet import ops
from tests.ops.support import (
    assert_close,
    assert_same,
    assert_within_a_step,
    decode,
    floats,
    integers,
    on_both_backends,
    quantized,
    run_network,
    run_workload,
)

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def onnx_resize(x, op):
    feeds = {"x": x, "roi": np.array(op.roi, np.float32).T.ravel()}
    feeds |= {"sizes": np.array(op.sizes)} if op.sizes else {"scales": np.array(op.scales, np.float32)}
    node = helper.make_node(
        "Resize",
        ["x", "roi" if op.roi else "", *(["", "sizes"] if op.sizes else ["scales"])],
        ["y"],
        axes=op.axes,
        mode=op.mode,
        coordinate_transformation_mode=op.coordinates,
        nearest_mode=op.rounding,
        antialias=int(op.antialias),
        exclude_outside=int(op.exclude_outside),
        extrapolation_value=op.extrapolation,
        cubic_coeff_a=op.cubic_a,
    )
    return ReferenceEvaluator(node).run(None, feeds)[0]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("target", [{"sizes": (3, 8)}, {"scales": (1.75, 0.625)}])
def test_every_mode_agrees_with_onnx(coordinates, target):
    x = floats(6, 5)
    variants = [{"rounding": r} for r in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")]
    variants += [{"mode": m, "antialias": a} for m, a in itertools.product(["linear", "cubic"], [False, True])]
    variants += [{"mode": "cubic", "exclude_outside": True, "cubic_a": -0.5}]
    for variant in variants:
        op = ops.Resize(axes=(0, 1), coordinates=coordinates, **target, **variant)
        assert_close(run_workload("ref", op, x), onnx_resize(x, op))


@on_both_backends
def test_a_crop_extrapolates(backend):
    roi = ((0.4, 1.2), (-0.3, 0.7))
    x, op = floats(4, 5), ops.Resize((3, 4), (0, 1), "linear", "tf_crop_and_resize", roi=roi, extrapolation=10.0)
    assert_close(run_workload(backend, op, x), onnx_resize(x, op))


@on_both_backends
@pytest.mark.parametrize(
    ("mode", "align_corners", "half_pixel", "expected"),
    [
        ("nearest", False, False, [0, 0, 10, 10, 20]),
        ("nearest", True, False, [0, 10, 10, 20, 20]),
        ("nearest", False, True, [0, 0, 10, 20, 20]),
        ("linear", False, False, [0, 6, 12, 18, 20]),
        ("linear", True, False, [0, 5, 10, 15, 20]),
        ("linear", False, True, [0, 4, 10, 16, 20]),
    ],
)
def test_the_options_of_tflite(backend, mode, align_corners, half_pixel, expected):
    op = ops.Resize.tflite((1, 5), mode, align_corners, half_pixel)
    assert_close(run_workload(backend, op, np.array([0, 10, 20], np.float32).reshape(1, 1, 3, 1)).ravel(), expected)


@on_both_backends
def test_nearest_upscaling_repeats_cells_of_any_type(backend):
    x = integers(1, 2, 3, 4, dtype=np.int64)
    result = run_network(backend, lambda n, x: n.resize(x, scale=(2, 3), layout="NCHW"), x)
    assert_same(result, x.repeat(2, 2).repeat(3, 3))


@on_both_backends
def test_quantised_bilinear(backend):
    x, source, output = integers(1, 3, 4, 5), quantized("int8", 0.1, 5), quantized("uint8", 0.12, 128)
    op = ops.Resize((5, 3), mode="linear")
    result = run_workload(backend, op, x, source.quantization, output)
    assert_within_a_step(result, onnx_resize(decode(x, source), op), output)
