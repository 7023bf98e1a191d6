"""Products in forms that the table of cases cannot hold: LiteRT refuses them, or some of its outputs mean nothing."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import armlet
from armlet.errors import ModelError
from tests.importers.tflite.cases.maker import VALID, Maker
from tests.importers.tflite.cases.recurrent import integer_lstm
from tests.importers.tflite.cases.window import strided
from tests.importers.tflite.oracle import assert_close, assert_matches_litert, litert
from tests.importers.tflite.writer import Constant, Output, Writer, single_operator, variable


def run(name, inputs, **options):
    data, feed = single_operator(name, inputs, [Output()], **options)
    (result,) = armlet.load(data, backends=["ref"]).run(feed).values()
    return result


@pytest.mark.parametrize("backend", ["ref", "neon"])
@pytest.mark.parametrize("batch", [1, 4])
def test_shuffled_weights_match_litert(batch, backend):
    m, model = Maker("uint8", 0), Writer()
    x, weights = m.x(batch, 32, quantization=(1 / 32, 128)), m.c(8, 32, quantization=(1 / 32, 128))
    y, workspace = Output(np.int16, (2**-8, 0)), Output(np.uint8, shape=(batch, 32))
    model.main.operator("FULLY_CONNECTED", [x, weights, m.bias(8, x, weights)], [y, workspace], weights_format=1)
    model.main.outputs = [y]
    assert_matches_litert(model.to_bytes(), [model.main.feed], [backend])


def test_a_product_of_no_depth_is_its_bias():
    m = Maker("float32", 0)
    bias = m.c(5)
    np.testing.assert_array_equal(run("FULLY_CONNECTED", [m.x(2, 0), m.c(5, 0), bias]), [bias.value] * 2)


def test_int32_sums_of_values_with_zero_points_are_refused():
    m = Maker("int8", 0)
    data, feed = single_operator("BATCH_MATMUL", [m.x(2, 3, 4), m.x(4, 5)], [Output(np.int32)], adj_x=False)
    with pytest.raises(ModelError, match="zero points of 0"):
        armlet.load(data, backends=["ref"]).run(feed)


def test_an_input_that_is_not_whole_rows_is_refused():
    m = Maker("float32", 0)
    with pytest.raises(ModelError, match="divides into rows of 12"):
        run("FULLY_CONNECTED", [m.x(2, 15), m.c(5, 12)])


@pytest.mark.parametrize(("size", "options"), [((9, 6), strided(2, 2)), ((5, 5), strided(2, 2, VALID))])
def test_a_transposed_convolution_does_not_crop_or_pad_to_a_shape_that_does_not_fit(size, options):
    m = Maker("float32", 0)
    with pytest.raises(ModelError, match="expected an input with extents"):
        run("TRANSPOSE_CONV", [[1, *size, 5], m.c(5, 3, 4, 3), m.x(1, 4, 3, 3)], **options)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_a_dynamic_range_product_with_two_batch_axes(asymmetric):
    m = Maker("float32", 0)
    inputs = [m.x(2, 3, 4, 12), m.weights(12, 5, hybrid=True)]
    data, feed = single_operator("BATCH_MATMUL", inputs, [Output()], asymmetric_quantize_inputs=asymmetric)
    assert_matches_litert(data, [feed], kernels=OpResolverType.AUTO)


@pytest.mark.parametrize(("name", "options"), [("FULLY_CONNECTED", {}), ("CONV_2D", strided())])
def test_early_converters_weights_take_an_input_without_a_zero_point(name, options):
    m = Maker("float32", 0)
    weights = m.weights(5, *[1, 1] * (name == "CONV_2D"), 12, hybrid=True)
    inputs = [m.x(2, 1, 1, 12), Constant(weights.value.view(np.uint8), weights.quantization), m.c(5)]
    data, feed = single_operator(name, inputs, [Output()], **options)
    assert_matches_litert(data, [feed], kernels=OpResolverType.AUTO)


@pytest.mark.parametrize("scales", [[0.1], [0.1, 0.2, 0.3]])
def test_a_dynamic_range_convolution_with_int4_weights(scales):
    m = Maker("float32", 0)
    packed = m.random.integers(0, 256, 12, np.uint8)
    weights = Constant(packed, (scales, 0, 0), fields={"type": 17, "shape": [3, 1, 1, 8]})
    data, feed = single_operator(
        "CONV_2D", [m.x(2, 4, 4, 8), weights, m.c(3)], [Output(shape=(2, 4, 4, 3))], **strided()
    )
    assert_matches_litert(data, [feed], kernels=OpResolverType.AUTO)


def test_an_lstm_with_a_coarse_cell_state_is_near_litert_s_with_a_fine_one():
    def model(scale):
        inputs, output, options = integer_lstm((2, 5))(Maker("int8", 0))
        inputs[19] = variable((2, 6), np.int16, (scale, 0))
        return single_operator("LSTM", inputs, [output], **options)

    (coarse, feed), (fine, _) = model(2**-8), model(2**-11)
    assert_close(armlet.load(coarse, backends=["ref"]), feed, litert(fine)(feed))


@pytest.mark.parametrize("position", [1, 4])
def test_an_integer_lstm_needs_the_scales_of_its_intermediates(position):
    inputs, output, options = integer_lstm((2, 5), norm=True)(Maker("int8", 0))
    options["intermediates"][position] = Output()
    data, feed = single_operator("LSTM", inputs, [output], **options)
    with pytest.raises(ModelError, match="intermediates with positive scales"):
        armlet.load(data, backends=["ref"]).run(feed)
