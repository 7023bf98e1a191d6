"""What optimisers, quantisers and old converters write beside the standard's operators."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import armlet
from tests.importers.onnx.models import Fed, assert_agrees, case, f32, model, node, normal, run, single, stored
from tests.shared import shared_file

IMAGE, KERNEL, ROWS = normal(1, 3, 6, 5), normal(4, 3, 3, 3), normal(3, 40)
CODING = np.float32(0.02), np.uint8(128)
CASES = [
    *(
        case("com.microsoft.FusedConv", IMAGE, KERNEL, normal(4), activation=name, pads=[1] * 4, **others)
        for name, others in {
            "Relu": {},
            "Tanh": {},
            "Clip": {"activation_params": [0.0, 6.0]},
            "LeakyRelu": {"activation_params": [0.3]},
            "HardSigmoid": {"activation_params": [0.3, 0.4]},
        }.items()
    ),
    case("com.microsoft.FusedConv", IMAGE, KERNEL, normal(4), Fed(normal(1, 4, 4, 3)), activation="Relu"),
    *(
        case("com.microsoft.FusedGemm", ROWS, normal(5, 40), normal(5), transB=1, activation=name, **others)
        for name, others in {
            "Sigmoid": {},
            "Softsign": {},
            "ThresholdedRelu": {"activation_alpha": 0.5},
            "Selu": {"activation_alpha": 1.5, "activation_gamma": 2.0},
            "ScaledTanh": {"activation_alpha": 1.5, "activation_beta": 0.1},
        }.items()
    ),
    case("com.microsoft.NhwcMaxPool", stored(np.uint8, 1, 6, 5, 3), kernel_shape=[2, 3], strides=[2, 1]),
    case("com.microsoft.CDist", ROWS, normal(5, 40), metric="euclidean"),
    case("com.microsoft.CDist", ROWS, normal(5, 40), metric="sqeuclidean"),
    *(
        case("com.microsoft.MatMulBnb4", ROWS, stored(np.uint8, 100), normal(7), K=40, N=5, block_size=32, quant_type=k)
        for k in (0, 1)
    ),
    case("com.microsoft.ExpandDims", ROWS, np.int32(-1)),
    case("com.microsoft.MatMulInteger16", stored(np.int16, 2, 3) // 8, stored(np.int16, 3, 4)),
    case("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0], opset=8),
    case("Affine", ROWS, alpha=2.0, beta=3.0, opset=8),
    case("Scale", ROWS, scale=2.0, opset=8),
    case("ParametricSoftplus", ROWS, alpha=2.0, beta=0.5, opset=8),
    case("Crop", IMAGE, border=[1, 2, 0, 1], opset=8),
    case("Crop", IMAGE, border=[1, 2, 0, 0], scale=[2, 3], opset=8),
]


@pytest.mark.parametrize("example", CASES)
def test_operators_agree_with_onnx_runtime(example):
    assert_agrees(*example)


def test_channels_last_convolution_is_the_standard_one_transposed():
    x, others = stored(np.uint8, 1, 3, 6, 5), (*CODING, stored(np.uint8, 4, 3, 2, 2), *CODING, f32(0.1), np.uint8(9))
    (wanted,) = run(*single("QLinearConv", Fed(x), *others))
    (got,) = run(*single("com.microsoft.QLinearConv", Fed(np.moveaxis(x, 1, 3)), *others, channels_last=1))
    np.testing.assert_array_equal(np.moveaxis(got, 3, 1), wanted)


@pytest.mark.parametrize("name", ["ultraface_rfb_f32.onnx", "ppocr_rec_f32.onnx"])
def test_a_file_that_onnx_runtime_optimised_gives_the_originals_results(name, tmp_path):
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / name)
    session = ort.InferenceSession(shared_file(name), options)
    (x,) = session.get_inputs()
    feeds = {x.name: normal(*(x.shape if "face" in name else (1, 3, 48, 64)))}
    for got, wanted in zip(run(onnx.load(path), feeds), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-3)


def test_bernoulli_draws_ones_at_the_given_rates():
    (y,) = run(*single("Bernoulli", Fed(np.tile(f32(0, 0.2, 1), (5000, 1))), seed=1.0, dtype=TensorProto.BOOL))
    assert y.dtype == bool and not y[:, 0].any() and y[:, 2].all() and abs(y[:, 1].mean() - 0.2) < 0.02


@pytest.mark.parametrize("backend", ["ref", "neon"])
def test_bfloat16_rounds_at_casts_and_computes_in_float32(backend):
    x = np.concatenate([normal(50), f32(1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -np.inf, np.nan, -0.0)])
    nodes = [node("Cast", "x", "b", to=TensorProto.BFLOAT16), node("Mul", "b,w", "p"), node("Cast", "p", "y", to=1)]
    half = helper.make_tensor("w", TensorProto.BFLOAT16, (), [0.5])
    (y,) = run(model(nodes, {"x": x}, ["y"], {"w": half}), {"x": x}, backend)
    np.testing.assert_array_equal(y, x.astype(ml_dtypes.bfloat16).astype(np.float32) / 2, strict=True)


@pytest.mark.parametrize("backend", ["ref", "neon"])
@pytest.mark.parametrize("element", [TensorProto.INT4, TensorProto.UINT4])
def test_four_bit_activations_saturate(element, backend):
    nodes = [node("QuantizeLinear", "x,s,z", "q"), node("Transpose", "q", "t"), node("DequantizeLinear", "t,s,z", "y")]
    constants = {"s": np.float32(0.125), "z": helper.make_tensor("z", element, (), [3])}
    assert_agrees(model(nodes, {"x": ROWS}, ["y"], constants, opset=21), {"x": ROWS}, backend)


@pytest.mark.parametrize(
    ("operator", "advice"), [("com.microsoft.nchwc.Conv", "ORT_ENABLE_EXTENDED"), ("ai.onnx.ml.Scaler", "classical")]
)
def test_files_that_cannot_be_served_say_what_to_do(operator, advice):
    with pytest.raises(armlet.UnsupportedError, match=advice):
        run(*single(operator, Fed(ROWS)))


def test_the_ort_format_is_named():
    with pytest.raises(armlet.ModelError, match=r"\.ort format: load the \.onnx"):
        armlet.load(b"\x14\0\0\0ORTM" + bytes(32))
