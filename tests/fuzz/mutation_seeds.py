"""Sound models for the mutation fuzzer to start from: small, and with many kinds of operator."""

import random

import onnx

import armlet
from armlet.model.loader import read_network
from tests.importers.tflite.cases import CASES
from tests.shared import MODELS
from tests.support import accumulator, golden_network, switch

PUBLISHED_TFLITE = [
    "micro_speech_int8",
    "mnist_lstm_int8",
    "mnist_lstm_f32",
    "kws_dscnn_dynrange",
    "kws_dscnn_int8",
    "kws_dscnn_int16x8",
    "resnet8_int8",
]

REFUSE_ONES = ("SLICE-moving", "RESHAPE-at-run-time")
"""The fuzzer feeds ones, which are no valid sizes or positions for these cases."""

ONNX_GRAPHS = {
    "convolution": """(float[n, 2, 6, 6] x) => (float[n, 3] y, int64[n, 1] best)
        <float[2, 1, 2, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[2] b = {1, 2}, float[3, 2] f = {1, 2, 3, 4, 5, 6},
         int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, float[4] scales = {1, 1, 2, 2}> {
        c = Conv <group = 2, strides = [2, 1], pads = [1, 0, 0, 1], dilations = [1, 2]> (x, w, b)
        n = BatchNormalization <epsilon = 0.001> (c, b, b, b, b)
        p = Pad <mode = "reflect"> (n, pads)
        m = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (p)
        r = Resize <mode = "linear"> (m, , scales)
        t = ConvTranspose <group = 2, strides = [2, 2], output_padding = [1, 0]> (r, w)
        a = GlobalAveragePool (t)
        v = Flatten <axis = 1> (a)
        g = Gemm <transB = 1, alpha = 0.5> (v, f)
        y = Softmax <axis = 1> (g)
        best = ArgMax <axis = 1> (y)
    }""",
    "movement": """(float[2, 3, 4] x, int64[2] i) => (float y, int64 where, float top)
        <int64[2] shape = {4, 6}, int64[1] one = {1}, int64[1] five = {5}, int64[2] two = {2, 1}, int64[1, 1] at = {0},
         int64 axis = {1}> {
        t = Transpose <perm = [2, 0, 1]> (x)
        r = Reshape (t, shape)
        s = Slice (r, one, five, one, one)
        a, b = Split <axis = 0> (s)
        c = Concat <axis = 1> (a, b)
        g = Gather <axis = 1> (c, i)
        l = Tile (g, two)
        row = GatherND (l, at)
        u = ScatterND (l, at, row)
        k = CumSum <reverse = 1> (u, axis)
        size = Shape (k)
        e = Expand (row, size)
        y = ReduceMean <axes = [0], keepdims = 0> (e)
        where = NonZero (k)
        top, order = TopK (k, one)
    }""",
    "quantized": """(float[1, 1, 4, 4] x) => (float y, int32 z)
        <float s = {0.1}, uint8 zero = {3}, int8 wz = {0}, int8[2, 1, 2, 2] w = {1, 2, 3, 4, 5, 6, 7, 8},
         float[2] ws = {0.5, 0.25}, int8[2] wzs = {0, 0}, int8[3, 2] m = {1, 2, 3, 4, 5, 6}> {
        q = QuantizeLinear (x, s, zero)
        c = QLinearConv <pads = [1, 1, 1, 1]> (q, s, zero, w, s, wz, s, zero)
        d = DequantizeLinear (c, s, zero)
        p = ReduceMax <axes = [1]> (d)
        real = DequantizeLinear <axis = 0> (w, ws, wzs)
        y = Conv <strides = [1, 1], dilations = [2, 2]> (p, real)
        dq, ds, dz = DynamicQuantizeLinear (y)
        z = MatMulInteger (dq, m, dz, wz)
    }""",
    "selection": """(float[1, 6, 4] boxes, float[1, 2, 6] scores) => (int64 kept, float noisy, int64 drawn)
        <int64[1] most = {3}, float[1] overlap = {0.5}, float[1] least = {0.1}, int64[2] rows = {2, 6}> {
        noise = RandomUniformLike <seed = 1.0> (boxes)
        noisy = Add (boxes, noise)
        kept = NonMaxSuppression (noisy, scores, most, overlap, least)
        logits = Reshape (scores, rows)
        drawn = Multinomial <sample_size = 2> (logits)
    }""",
    "control": """(float[3, 1, 2] x, bool flag) => (float y, float all, float h)
        <int64 trips = {3}, bool yes = {1}, float[1, 4, 2] w = {1, 2, 3, 4, 5, 6, 7, 8},
         float[1, 4, 1] r = {1, 2, 3, 4}> {
        chosen = If (flag) <
            then_branch = then () => (float[3, 1, 2] a) { a = Relu (x) },
            else_branch = else () => (float[3, 1, 2] b) { b = Neg (x) }>
        y, all = Loop (trips, yes, chosen) <
            body = body (int64 i, bool go, float[3, 1, 2] v) => (bool more, float[3, 1, 2] next, float[3, 1, 2] each) {
                more = Identity (go)
                next = Add (v, x)
                each = Mul (v, v)
            }>
        h = LSTM <hidden_size = 1> (y, w, r)
    }""",
}


def write_seeds(kind, folder):
    """The paths of a format's seeds."""
    if kind == "tflite":
        return _tflite_seeds(folder)
    models = {name: _onnx_bytes(name, text) for name, text in ONNX_GRAPHS.items()}
    if kind == "armlet":
        models = {name: read_network(data) for name, data in models.items()}
        models |= {"golden": golden_network(), "switch": switch(), "accumulator": accumulator()}
    for name, model in models.items():
        if kind == "onnx":
            (folder / f"{name}.onnx").write_bytes(model)
        else:
            armlet.compile(model, folder / f"{name}.armlet", backends="ref")
    return [folder / f"{name}.{kind}" for name in models]


def _tflite_seeds(folder):
    """One model for each operator, and the published ones where they are to be had, listed so as to be picked often."""
    usable = [case for case in CASES if not str(case).startswith(REFUSE_ONES)]
    cases = {case.operator: case for case in random.Random(0).sample(usable, len(usable))}
    for operator, case in cases.items():
        (folder / f"{operator}.tflite").write_bytes(case.model()[0])
    published = [path for name in PUBLISHED_TFLITE if (path := MODELS / f"{name}.tflite").exists()]
    return [folder / f"{operator}.tflite" for operator in cases] + published * 6


def _onnx_bytes(name, text):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {name} {text}')
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model.SerializeToString()
