"""Each operator as a model of its own, against LiteRT's reference kernels or NumPy."""

import itertools
import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import armlet
from armlet.errors import InputError, ModelError, UnsupportedError
from armlet.importers.tflite import OPERATORS
from tests.importers.other_sizes import check_other_sizes
from tests.importers.tflite.cases import CASES
from tests.importers.tflite.cases.maker import SAME, TANH, VALID, Maker
from tests.importers.tflite.oracle import assert_close, assert_matches_litert, litert
from tests.importers.tflite.writer import Constant, Input, Output, Writer, single_operator

# The five core workloads must run on each backend with no other to fall back on.
CORE = ("RANK", "SHAPE", "STRIDED_SLICE", "ARG_MAX", "ARG_MIN")
TESTED_ELSEWHERE = {
    *("MaxPool3D", "AveragePool3D", "Convolution2DTransposeBias"),  # below
    *("IF", "WHILE", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "STABLEHLO_COMPOSITE", "DENSIFY"),
    *("STABLEHLO_CASE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"),
}
each_backend = pytest.mark.parametrize("backend", ["ref", "neon"])


def run(data, feed):
    return list(armlet.load(data, backends=["ref"]).run(feed).values())


def test_every_operator_has_a_case():
    assert set(OPERATORS) == {case.operator for case in CASES} | TESTED_ELSEWHERE


@each_backend
@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_litert(case, backend):
    data, feed = case.model()
    calls = 5 if case.operator.endswith(("LSTM", "RNN", "SVDF")) else 1
    backends = [backend] if backend == "ref" or case.operator in CORE else [backend, "ref"]
    assert_matches_litert(data, [feed] * calls, backends, **case.tolerances)


@pytest.mark.parametrize("share", range(4))
def test_a_plan_with_symbols_serves_other_sizes(share):
    for case in CASES[share::4]:
        try:
            check_other_sizes(*case.model(), ("ref",), 1e-5, 1e-5)
        except Exception as error:
            error.add_note(str(case))
            raise


@pytest.mark.parametrize("scale", [1e-5, 1.3e-4, 2**-12, 1.0005 * 2**-12, 7e-4])
@pytest.mark.parametrize(
    ("name", "lowest", "output_scale"),
    [
        ("EXP", -32768, 3e-3),
        ("LOG", -32768, 2e-4),
        ("RSQRT", 0, 3e-4),
        ("TANH", -32768, 2**-15),
        ("TANH", -32768, 1.0005 * 2**-15),
        ("LOGISTIC", -32768, 2**-15),
    ],
)
def test_16_bit_curves_match_litert_at_every_input(name, lowest, output_scale, scale):
    x = Input(np.arange(lowest, 32768).astype(np.int16), (scale, 0))
    data, feed = single_operator(name, [x], [Output(np.int16, (output_scale, 0))])
    assert_matches_litert(data, [feed])


@each_backend
@pytest.mark.parametrize(("classes", "scale"), [(1, 1e-3), (12, 1e-5), (12, 1e-3), (1000, 3e-4)])
def test_16_bit_softmax_matches_litert(classes, scale, backend):
    x = Input(np.random.default_rng(0).integers(-32768, 32768, (50, classes), np.int16), (scale, 0))
    data, feed = single_operator("SOFTMAX", [x], [Output(np.int16, (2**-15, 0))], beta=0.9)
    assert_matches_litert(data, [feed], [backend])


def test_a_backward_slice_with_an_offset_reaches_the_first_element():
    data, feed = single_operator(
        "STRIDED_SLICE", [Input(np.float32([1, 2, 3])), [1], [-2], [-1]], [Output()], offset=True
    )
    assert run(data, feed)[0].tolist() == [2, 1]


def test_products_that_share_weights_share_one_matrix():
    model, matrices = Writer(), set()
    x, weights = Input(np.ones((1, 2), np.float32)), Constant(np.ones((2, 2), np.float32))
    for _ in range(3):
        (x,) = model.main.outputs = model.main.operator("FULLY_CONNECTED", [x, weights], [Output()])
    loaded = armlet.load(model.to_bytes(), backends=["ref"])
    loaded.debug(model.main.feed, lambda layer, outputs: matrices.add(layer.inputs[1]))
    assert len(matrices) == 1


@each_backend
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int16"])
@pytest.mark.parametrize("name", ["MaxPool3D", "AveragePool3D"])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_3d_pooling_matches_numpy(name, padding, dtype, backend):
    maker = Maker(dtype, 0)
    x = maker.x(2, 5, 4, 6, 3)
    options = {"ksize": [1, 3, 2, 3, 1], "strides": [1, 2, 1, 2, 1], "padding": padding, "data_format": "NDHWC"}
    data, feed = single_operator(name, [x], [maker.y()], **options)
    pads = [(0, 0), (1, 1), (0, 1), (0, 1), (0, 0)] if padding == "SAME" else 0
    padded = np.pad(x.value.astype(np.float64), pads, constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2, 3), (1, 2, 3))[:, ::2, :, ::2]
    want = (np.nanmax if name == "MaxPool3D" else np.nanmean)(windows, (-3, -2, -1))
    assert_close(
        armlet.load(data, backends=[backend]), feed, [(np.rint(want) if x.quantization else want).astype(dtype)]
    )


@pytest.mark.parametrize("activation", ["kTfLiteActRelu", "RELU"])
def test_3d_pooling_applies_its_activation(activation):
    options = {"ksize": [1] * 5, "strides": [1] * 5, "padding": "VALID", "activation": activation}
    x = Input(np.float32([-1, 2]).reshape(1, 1, 1, 1, 2))
    assert run(*single_operator("MaxPool3D", [x], [Output()], **options))[0].ravel().tolist() == [0, 2]


@pytest.mark.parametrize(("padding", "window", "size"), [(SAME, 2, 8), (SAME, 4, 8), (SAME, 3, 8), (VALID, 3, 9)])
def test_mediapipe_transposed_convolution_matches_xnnpack(padding, window, size):
    maker = Maker("float32", 0)
    data, feed = single_operator(
        "Convolution2DTransposeBias",
        [maker.x(1, 4, 4, 3), maker.c(2, window, window, 3), maker.c(2)],
        [Output(shape=(1, size, size, 2))],
        custom_options=struct.pack("<3i", padding + 1, 2, 2),
    )
    assert_matches_litert(data, [feed], kernels=OpResolverType.AUTO)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_fused_tanh_is_applied_to_the_whole_range(dtype):
    maker = Maker(dtype, 0)
    a, b, y = maker.x(50), maker.x(50), maker.y(-1, 1)
    (got,) = run(*single_operator("ADD", [a, b], [y], fused_activation_function=TANH))

    def real(values, tensor):
        scale, zero_point = tensor.quantization or (1, 0)
        return (values.astype(np.float64) - zero_point) * scale

    np.testing.assert_allclose(real(got, y), np.tanh(real(a.value, a) + real(b.value, b)), atol=2 / 255)


@pytest.mark.parametrize("code", [6, 7])
def test_a_fused_activation_without_a_meaning_is_refused(code):
    with pytest.raises(UnsupportedError, match="activation"):
        run(*single_operator("ADD", [X, X], [Output()], fused_activation_function=code))


@each_backend
@pytest.mark.parametrize("name", ["CONV_2D", "FULLY_CONNECTED"])
def test_float16_tensors_match_float32(name, backend):
    def model(dtype):
        maker = Maker("float16", 0)
        x, weights, bias = maker.x(1, 3, 3, 4), maker.weights(5, *[1, 1] * (name == "CONV_2D"), 4), maker.c(5)
        inputs = [type(tensor)(tensor.value.astype(dtype)) for tensor in (x, weights, bias)]
        options = {"stride_h": 1, "stride_w": 1} if name == "CONV_2D" else {}
        return single_operator(name, inputs, [Output(dtype)], **options)

    (data, feed), (wide_data, wide_feed) = model(np.float16), model(np.float32)
    want = litert(wide_data)(wide_feed)[0].astype(np.float16)
    assert_close(armlet.load(data, backends=[backend, "ref"]), feed, [want], tolerance=2e-3)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_dynamic_range_product_of_zeros_is_the_bias(asymmetric):
    maker = Maker("float32", 0)
    inputs = [Input(np.zeros((1, 4), np.float32)), maker.weights(3, 4, hybrid=True), maker.c(3)]
    (got,) = run(*single_operator("FULLY_CONNECTED", inputs, [Output()], asymmetric_quantize_inputs=asymmetric))
    np.testing.assert_array_equal(got[0], inputs[2].value)


def test_dynamic_range_products_are_taken_in_integers():
    products = []

    def note(layer, outputs):
        if layer.op.kind in ("Conv", "MatMul"):
            products.append([x.dtype.name for x in (*layer.inputs, *layer.outputs)])

    hybrid = [case for case in CASES if "hybrid" in case.label and case.operator not in ("SVDF", "EMBEDDING_LOOKUP")]
    for _, (case, *_) in itertools.groupby(hybrid, lambda case: case.operator):
        data, feed = case.model()
        products.clear()
        armlet.load(data, backends=["ref"]).debug(feed, note)
        assert products and all(types == ["int8", "int8", "int32"] for types in products), case


ROWS = Constant(np.ones((3, 2), np.float32))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("GATHER", [ROWS, Input(np.int32([-1]))]),
        ("GATHER_ND", [ROWS, Input(np.int32([[0, 2]]))]),
        ("EMBEDDING_LOOKUP", [Input(np.int32([3])), ROWS]),
        ("SCATTER_ND", [Input(np.int32([[0], [1], [3]])), ROWS, [3, 2]]),
        ("SLICE", [ROWS, Input(np.int32([2, 0])), [2, 2]]),
        ("SLICE", [ROWS, Input(np.int32([0, 1])), [2, 2]]),
        ("SEGMENT_SUM", [ROWS, Input(np.int32([-1, 0, 1]))]),
        ("UNSORTED_SEGMENT_SUM", [ROWS, Input(np.int32([0, 1, 2])), 2]),
    ],
)
def test_an_index_out_of_range_is_an_error(name, inputs):
    with pytest.raises(InputError, match="out of range"):
        run(*single_operator(name, inputs, [Output()]))


X = Input(np.ones((1, 3, 3, 2), np.float32))


@pytest.mark.parametrize(
    ("name", "inputs", "options", "message"),
    [
        ("ADD", [X], {}, "a tensor for input 1"),
        ("RELU", [X, X], {}, "at most 1 inputs"),
        ("CONCATENATION", [X, None], {}, "a tensor for every input"),
        ("ARG_MAX", [X, 4], {"output_type": 2}, r"an axis in \[-4, 3\], got 4"),
        ("SLICE", [X, [0, 2, 0, 0], [1, 2, 1, 1]], {}, "a start of 2 and a size of 2"),
        ("STRIDED_SLICE", [X, [0], [1], [0]], {}, "strides that are not zero"),
        ("MIRROR_PAD", [ROWS, [[3, 0], [0, 0]]], {}, "large enough to mirror"),
        ("RANGE", [0, 5, -1], {}, "a delta that leads from 0 to 5"),
        ("FULLY_CONNECTED", [X, Constant(np.ones((2, 2), np.int8))], {}, "quantised 8-bit weights"),
        ("NEG", [Input(np.int32([1]))], {}, "an output of"),
        ("BUCKETIZE", [X], {"boundaries": [3.0, 0.0]}, "boundaries in ascending order"),
        (
            "MAX_POOL_2D",
            [X],
            {"padding": VALID, "filter_height": 7, "filter_width": 1, "stride_h": 2, "stride_w": 1},
            "a window within",
        ),
    ],
)
def test_a_malformed_operator_names_its_layer(name, inputs, options, message):
    with pytest.raises(ModelError, match=rf"layer 'result' \({name}\): expected .*{message}"):
        run(*single_operator(name, inputs, [Output(name="result")], **options))
