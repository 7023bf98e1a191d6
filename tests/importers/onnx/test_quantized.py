"""Quantised and com.microsoft operators against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import armlet
from tests.importers.onnx.models import Fed, assert_agrees, case, f32, normal, run, run_peer, single, stored

U8, I8, I32 = np.uint8, np.int8, np.int32
IMAGE, ROWS = stored(U8, 2, 4, 5, 6), stored(U8, 3, 8)
FILTERS, COLUMNS = stored(I8, 6, 2, 3, 3), stored(I8, 8, 6)
SCALES, BIAS = np.abs(normal(6)) / 50 + 0.001, stored(np.int16, 6).astype(I32)
A, B, Y = (np.float32(0.05), U8(120)), (np.float32(0.02), U8(7)), (np.float32(0.08), U8(100))
W, PER_COLUMN = (np.float32(0.01), I8(0)), (SCALES, np.zeros(6, I8))
IDS, MASK = np.array([[1, 4, 0], [2, 2, 3]], I32), np.array([[1, 1, 0], [1, 0, 0]], I32)


def microsoft(operator, *operands, **keywords):
    return case(f"com.microsoft.{operator}", *operands, **keywords)


WITHIN_ONE_STEP = [
    case("QLinearConv", IMAGE, *A, FILTERS, *PER_COLUMN, *Y, BIAS, group=2, pads=[1, 0, 1, 2]),
    case("QLinearConv", IMAGE, Fed(A[0]), Fed(A[1]), FILTERS, *W, *Y, BIAS, group=2),
    case("QLinearMatMul", ROWS, *A, COLUMNS, *PER_COLUMN, *Y),
    microsoft("QLinearAdd", IMAGE, *A, stored(U8, 4, 1, 1), *B, *Y),
    microsoft("QLinearAdd", IMAGE, *A, IMAGE, *B, Y[0]),
    microsoft("QLinearMul", IMAGE, *A, Fed(IMAGE[::-1]), *B, *Y),
    microsoft("QLinearSigmoid", IMAGE, *A, np.float32(1 / 256), U8(0)),
    microsoft("QLinearLeakyRelu", IMAGE, *A, *Y, alpha=0.2),
    microsoft("QLinearSoftmax", IMAGE, *A, np.float32(1 / 256), U8(0), axis=1, opset_=13),
    microsoft("QLinearSoftmax", IMAGE, *A, np.float32(1 / 256), U8(0), axis=2, opset_=12),
    microsoft("QLinearGlobalAveragePool", IMAGE, *A, *Y),
    microsoft("QLinearAveragePool", IMAGE, *A, *Y, kernel_shape=[2, 2], pads=[1, 0, 1, 0], channels_last=1),
    microsoft(
        "QLinearAveragePool", IMAGE, *A, *Y, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1
    ),
    microsoft("QLinearConcat", *Y, Fed(IMAGE), *A, IMAGE, *B, axis=1),
    microsoft("QLinearWhere", IMAGE > 99, Fed(IMAGE), *A, IMAGE[::-1], *B, *Y),
    microsoft("QGemm", ROWS, *A, COLUMNS.T, *PER_COLUMN, BIAS, *Y, transB=1, alpha=0.5),
    microsoft("QGemm", ROWS.T, *A, COLUMNS, *W, BIAS[:3, None], *Y, transA=1),
]
EXACT = [
    case("QuantizeLinear", normal(3, 6) * 3, SCALES, stored(I8, 6)),
    case("QuantizeLinear", normal(3, 6) * 99, np.float32(0.003), np.int16(-5), opset=21),
    case("DequantizeLinear", BIAS, SCALES, axis=0),
    case("DynamicQuantizeLinear", normal(3, 6), outputs=3),
    case("DynamicQuantizeLinear", f32(0, 0), outputs=3),
    *(
        case("MatMulInteger", ROWS, stored(U8, 8, 6), a(U8(9)), b(stored(U8, 6)))
        for a in (np.asarray, Fed)
        for b in (np.asarray, Fed)
    ),
    *(
        case("ConvInteger", IMAGE, FILTERS.view(U8), a(U8(9)), b(U8(77)), group=2, pads=[1, 0, 1, 2])
        for a in (np.asarray, Fed)
        for b in (np.asarray, Fed)
    ),
    microsoft("QGemm", ROWS, *A, COLUMNS, *PER_COLUMN, BIAS),
    microsoft("MatMulIntegerToFloat", ROWS, COLUMNS, Fed(A[0]), SCALES, Fed(A[1]), PER_COLUMN[1], normal(6)),
    microsoft("DynamicQuantizeMatMul", normal(2, 3, 8), COLUMNS, *W, normal(6)),
    microsoft("MatMulNBits", normal(3, 40), stored(U8, 5, 3, 8), normal(5, 3), K=40, N=5, block_size=16, bits=4),
    microsoft(
        "MatMulNBits", normal(3, 48), stored(U8, 5, 3, 8), normal(15), stored(U8, 10), K=48, N=5, block_size=16, bits=4
    ),
    *(
        microsoft("GatherBlockQuantized", stored(U8, 5, 24), Fed(IDS), normal(5, 3), zero_points, block_size=16)
        for zero_points in (None, stored(U8, 5, 2))
    ),
    microsoft("DynamicQuantizeMatMul", normal(4), stored(U8, 2, 4, 5), np.abs(normal(2, 1, 5)), stored(U8, 2, 1, 5)),
    microsoft("DynamicQuantizeMatMul", normal(3, 8), COLUMNS[:, :0], SCALES[:0], PER_COLUMN[1][:0]),
    *(
        case(operator, (normal(9, 9) * 300).astype(np.float16), np.float16(0.13), np.int16(3), opset=opset)
        for operator, opset in [("com.microsoft.QuantizeLinear", 17), ("QuantizeLinear", 21), ("QuantizeLinear", 23)]
    ),
    microsoft("BiasGelu", normal(3, 8), normal(8)),
    microsoft("FastGelu", normal(3, 8)),
    microsoft("QuickGelu", normal(3, 8)),
    microsoft("FusedMatMul", normal(4, 2, 3), normal(2, 5, 4), transA=1, transBatchA=1, transB=1, alpha=0.5),
    microsoft("SkipLayerNormalization", normal(2, 3, 8), normal(2, 3, 8, seed=1), normal(8), None, normal(8, seed=1)),
    *(
        microsoft("Attention", normal(2, 3, 8), normal(8, 12) / 3, normal(12), mask, num_heads=2, unidirectional=causal)
        for mask in (None, Fed(MASK), Fed(np.array([3, 2], I32)))
        for causal in (0, 1)
    ),
    microsoft("Attention", normal(2, 3, 8), normal(8, 12), normal(12), np.array([3, 2, 1, 0], I32), num_heads=2),
    microsoft(
        "Attention",
        *(normal(2, 3, 8), normal(8, 12), normal(12), None, Fed(normal(2, 2, 2, 4, 2))),
        outputs=2,
        num_heads=2,
        unidirectional=1,
    ),
    *(
        microsoft("Attention", normal(2, 3, 8), normal(8, 12), normal(12), Fed(np.array(mask, I32)), num_heads=2)
        for mask in ([[1]], [[0], [1]], [2, 1, 0, 3, 6, 0, 3, 6], np.stack([np.tri(3), np.eye(3)]))
    ),
    *(
        microsoft("Attention", normal(2, 3, 8), normal(8, 12), normal(12), 1 - MASK, num_heads=2, **attributes)
        for attributes in (
            {"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 32},
            {"unidirectional": 1, "mask_filter_value": -np.inf},
        )
    ),
    case("SimplifiedLayerNormalization", normal(2, 3, 8), normal(3, 8), axis=1, outputs=2),
    microsoft("QGemm", ROWS, *A, COLUMNS, *PER_COLUMN, BIAS, Y[0]),
    microsoft("DynamicQuantizeMatMul", normal(8), COLUMNS, SCALES[None]),
    *(
        microsoft("MatMulNBits", normal(3, 40), *operands, K=40, N=5, block_size=16, weight_prepacked=0)
        for operands in (
            (stored(U8, 5, 3, 8), normal(5, 3) / 9, None, stored(U8, 40).astype(I32) % 3),
            (stored(U8, 5, 3, 8), normal(5, 3) / 9, normal(5, 3) + 8, stored(U8, 48).astype(I32) % 3),
            (stored(U8, 0, 3, 8), normal(0, 3), None, None, normal(5)),
        )
    ),
    microsoft("GatherBlockQuantized", stored(U8, 5, 24), Fed(IDS[:0]), normal(5, 3), stored(U8, 5, 2), block_size=16),
    microsoft("QAttention", stored(U8, 2, 3, 8), COLUMNS, normal(6), A[0], W[0], MASK, A[1], W[1], num_heads=1),
    microsoft(
        "EmbedLayerNormalization",
        *(IDS, Fed(MASK), normal(5, 8), normal(4, 8), normal(2, 8), normal(8), normal(8, seed=1), Fed(MASK)),
        outputs=2,
    ),
    microsoft(
        "QEmbedLayerNormalization",
        *(IDS, MASK, stored(U8, 5, 8), stored(U8, 4, 8), stored(U8, 2, 8), stored(U8, 8), ROWS[0], Fed(MASK)),
        *[A[0], B[0], Y[0], A[0], B[0], A[1], B[1], Y[1], A[1], B[1]],
        outputs=2,
    ),
]


@pytest.mark.parametrize("example", WITHIN_ONE_STEP)
def test_within_one_step_of_onnx_runtime(example):
    assert_agrees(*example, atol=1)


@pytest.mark.parametrize("example", EXACT)
def test_agrees_with_onnx_runtime(example):
    assert_agrees(*example)


@pytest.mark.parametrize("backend", ["ref", "neon"])
@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("bidirectional", 2)])
@pytest.mark.parametrize(("dtype", "zero_point"), [(I8, 0), (U8, 60)])
def test_dynamic_quantize_lstm_quantises_its_input_and_each_state(dtype, zero_point, direction, count, backend):
    weights = stored(dtype, count, 2, 12) // 2, stored(dtype, count, 3, 12) // 2, normal(count, 24)
    per_tensor = np.full(count, 0.01, np.float32), np.full(count, zero_point, dtype)
    per_row = np.abs(normal(count, 12)) / 99, np.full((count, 12), zero_point, dtype)
    operands = Fed(normal(4, 2, 2)), *weights, None, None, None, normal(count, 9), *per_tensor, *per_row
    example = single("com.microsoft.DynamicQuantizeLSTM", *operands, outputs=3, hidden_size=3, direction=direction)
    assert_agrees(*example, backend)


def test_neither_armlet_nor_its_oracle_saturates_byte_products():
    example = single("MatMulInteger", Fed(np.full((1, 8), 255, U8)), np.full((8, 1), 127, I8))
    assert run(*example, "neon")[0].item() == run_peer(*example)[0].item() == 8 * 255 * 127


def test_four_bit_weights_dequantize_in_blocks():
    weights = helper.make_tensor("x0", TensorProto.INT4, (2, 4), [-8, -1, 0, 7, 3, -3, 5, 1])
    assert_agrees(*single("DequantizeLinear", weights, Fed(normal(2, 2)), opset=21, block_size=2))


@pytest.mark.parametrize("element", [TensorProto.INT4, TensorProto.UINT4])
def test_four_bit_embeddings(element):
    table = helper.make_tensor("x0", element, (5, 32), stored(U8, 160) % 8)
    assert_agrees(*single("com.microsoft.GatherBlockQuantized", table, Fed(IDS), normal(5, 2), block_size=16, opset=21))


@pytest.mark.parametrize(
    ("element", "scales", "attributes"),
    [
        (TensorProto.INT4, (2, 32), {"block_size": 16, "quantize_axis": 0}),
        (TensorProto.UINT4, (20, 2), {"block_size": 16, "gather_axis": 1}),
        (TensorProto.FLOAT8E4M3FN, (1, 2), {"block_size": 16}),
        (TensorProto.FLOAT8E4M3FN, (1, 1), {"block_size": 0}),
    ],
)
def test_embeddings_with_scales_that_rows_share(element, scales, attributes):
    operands = helper.make_tensor("x0", element, (20, 32), stored(U8, 640) % 8), Fed(IDS * 5 - 3), normal(*scales)
    assert_agrees(*single("com.microsoft.GatherBlockQuantized", *operands, opset=21, **attributes))


def test_group_indices_apply_to_packed_zero_points():
    """ONNX Runtime ignores those once there are group indices, so it gets the same weights without them."""
    x, halves = normal(3, 32), stored(U8, 5, 2, 8)
    coding, attributes = (normal(5, 2) / 9, stored(U8, 5)), {"K": 32, "N": 5, "block_size": 16}
    swapped = Fed(np.roll(x, 16, 1)), halves[:, ::-1], *coding, np.repeat([1, 0], 16).astype(I32)
    (got,) = run(*single("com.microsoft.MatMulNBits", *swapped, **attributes))
    (wanted,) = run_peer(*single("com.microsoft.MatMulNBits", Fed(x), halves, *coding, **attributes))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_skip_layer_normalization_sums_float16_without_overflow():
    x = (np.tanh(normal(2, 3, 8)) * 6e4).astype(np.float16)
    assert_agrees(*single("com.microsoft.SkipLayerNormalization", Fed(x), x, normal(8).astype(x.dtype)), atol=2e-3)


@pytest.mark.parametrize("operator", ["Gemm", "com.microsoft.FusedMatMul"])
def test_a_float16_product_is_scaled_before_it_can_overflow(operator):
    x = np.full((2, 2), 256, np.float16)
    (y,) = run(*single(operator, Fed(x), x, alpha=1 / 512))
    np.testing.assert_array_equal(y, x, strict=True)


@pytest.mark.parametrize(("size", "attributes"), [(300, {}), (1, {}), (1, {"mask_filter_value": -3e38})])
def test_float16_attention_with_large_scores_or_a_row_that_is_all_masked(size, attributes):
    x, *weights = (array.astype(np.float16) for array in (normal(2, 3, 8) * size, normal(8, 12) / 2, normal(12)))
    mask = np.array([3, 0], I32)
    example = single("com.microsoft.Attention", Fed(x), *weights, mask, num_heads=2, outputs=2, **attributes)
    assert_agrees(*example, atol=0.01 * size)


@pytest.mark.parametrize("option", ["do_rotary", "past_present_share_buffer"])
def test_attention_options_for_gpus_are_refused(option):
    with pytest.raises(armlet.UnsupportedError, match=option):
        run(*single("com.microsoft.Attention", Fed(normal(2, 3, 8)), normal(8, 12), num_heads=2, **{option: 1}))


@pytest.mark.parametrize(
    "example", [WITHIN_ONE_STEP[0], WITHIN_ONE_STEP[2], case("MatMulInteger", ROWS, COLUMNS, Fed(U8(9)))]
)
def test_products_stay_on_integers(example):
    proto, feeds = example
    types = []
    armlet.load(proto.SerializeToString(), ["ref"]).debug(
        feeds, lambda layer, _: layer.op.kind in ("Conv", "MatMul") and types.append(layer.inputs[0].dtype)
    )
    assert types == [U8]
