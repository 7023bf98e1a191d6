"""Bad parameters and operands get an error that names the layer, what was expected and what came."""

import dataclasses
import re

import numpy as np
import pytest

import armlet
from armlet import Network, Quantization, TensorInfo, ops
from tests.ops.support import floats, run_network

SHAPE = (2, 4, 4, 4)

MESSAGES = [
    (lambda n, x, **k: n.conv(x, floats(8, 3, 3, 5), **k), "expected 5 input channels, got float32[2,4,4,4]"),
    (lambda n, x, **k: n.conv(x, floats(8, 3, 3, 4), floats(7), **k), "expected a bias of shape (8,), got float32[7]"),
    (lambda n, x, **k: n.conv(x, floats(8, 3, 3, 4), stride=0, **k), "expected strides of at least 1, got (0, 0)"),
    (lambda n, x, **k: n.conv(x, floats(8, 3, 3, 4), stride=1.5, **k), "each item a 64-bit integer, got (1.5, 1.5)"),
    (lambda n, x, **k: n.conv(x, floats(8, 3, 3, 4), padding="full", **k), "'same_lower', got 'full'"),
    (lambda n, x, **k: n.conv_transpose(x, floats(8, 1, 1, 4), padding=2, **k), "padding below the extent of 4"),
    (lambda n, x, **k: n.fully_connected(x, floats(3, 5), **k), "last extent is 5, got float32[2,4,4,4]"),
    (
        lambda n, x, **k: n.max_pool(x, 5, **k),
        "expected a window within the padded extent of 4 on spatial axis 0, got 5",
    ),
    (lambda n, x, **k: n.max_pool(x, 2, 2**40, **k), "below 2**31 on spatial axis 0, got 1099511627776"),
    (lambda n, x, **k: n.arg_max(x, 4, **k), "expected an axis in [-4, 3], got 4"),
    (lambda n, x, **k: n.arg_max(x, dtype="uint8", **k), "'int64', got 'uint8'"),
    (lambda n, x, **k: n.shape(x, "number", **k), "expected dtype to be a NumPy type, got 'number'"),
    (lambda n, x, **k: n.strided_slice(x, [0], [1], [0], **k), "expected strides that are not zero, got (0,)"),
    (lambda n, x, **k: n.reshape(x, (5, -1), **k), "holds the 128 elements of float32[2,4,4,4], got (5, -1)"),
    (lambda n, x, **k: n.reshape(x, 128, **k), "expected shape to be a sequence"),
    (lambda n, x, **k: n.transpose(x, (0, 1, 1, 2), **k), "expected distinct axes, got (0, 1, 1, 2)"),
    (lambda n, x, **k: n.add(x, floats(3), **k), "expected shapes that broadcast together"),
    (lambda n, x, **k: n.add(n.cast(x, "int32"), 0.5, **k), "one type, got int32[2,4,4,4] and float32[]"),
    (lambda n, x, **k: n.clip(x, np.nan, **k), "expected parameters that are not NaN"),
    (lambda n, x, **k: n.pad(n.cast(x, "int8"), [(0, 1)] * 4, value=300, **k), "within the range of int8, got 300"),
    (lambda n, x, **k: n.activation(x, "swoosh", **k), "got 'swoosh'"),
    (lambda n, x, **k: n.batch_norm(x, floats(3), floats(4), **k), "expected a mean of shape (4,), got float32[3]"),
    (lambda n, x, **k: n.layer_norm(x, epsilon=-1, **k), "expected an epsilon that is not negative, got -1"),
    (lambda n, x, **k: n.space_to_depth(x, 3, **k), "divide into blocks of (3, 3), got (4, 4)"),
    (lambda n, x, **k: n.resize(x, scale=-1, **k), "expected 2 finite, positive scales, got (-1, -1)"),
    (lambda n, x, **k: n.resize(x, 2**31, **k), "past the limit"),
    (
        lambda n, x, **k: n.lstm(n.flatten(x), floats(20, 9), floats(20, 5), **k),
        "expected input_weights of shape (20, 64), got float32[20,9]",
    ),
    (lambda n, x, **k: n.layer(ops.Rank(), x, x, **k), "expected 1 inputs, got 2"),
    (lambda n, x, **k: n.relu(x, like="int8", **k), "expected a TensorInfo for each output in `like`"),
]


@pytest.mark.parametrize(("build", "message"), MESSAGES, ids=[message for _, message in MESSAGES])
def test_messages(build, message):
    net = Network()
    with pytest.raises(armlet.ArmletError, match=rf"^layer 'culprit' \(\w+\): .*{re.escape(message)}"):
        build(net, net.input("x", SHAPE), name="culprit")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Quantization(0),
        lambda: Quantization("one"),
        lambda: Quantization(1, 0.5),
        lambda: Quantization(1, 2**70),
        lambda: Quantization([1, 2]),
        lambda: Quantization([1, 2], 0, 0.5),
        lambda: TensorInfo(3),
        lambda: TensorInfo("3"),
        lambda: TensorInfo([2.0]),
        lambda: TensorInfo([-2]),
        lambda: TensorInfo([2], None),
        lambda: TensorInfo([2], "U3"),
        lambda: TensorInfo([2], "float32", Quantization(1)),
        lambda: TensorInfo([2], "int8", Quantization(1, 128)),
        lambda: TensorInfo([3], "int8", Quantization([1, 2], 0, 0)),
    ],
)
def test_bad_tensor_infos(make):
    with pytest.raises(armlet.ModelError, match=r"expected .*, got "):
        make()


def test_lists_and_numpy_values_make_the_same_descriptor():
    op = ops.Conv(np.array([2, 2]), [[0, 1], np.array([1, 0])], groups=np.int64(2))
    assert {op} == {ops.Conv((2, 2), ((0, 1), (1, 0)), groups=2)}
    assert ops.Cast(np.int8) == ops.Cast("i1") == ops.Cast("int8")


# A valid descriptor of each kind for an input of SHAPE, and its constant operands.
VALID = [
    (ops.Activation("tanh", 2, 3),),
    (ops.AddMulAdd(), *[floats(4)] * 3),
    (ops.ArgMinMax(),),
    (ops.BatchNorm(), floats(4), floats(4) ** 2),
    (ops.BatchToSpace((1, 2)),),
    (ops.BroadcastTo(SHAPE),),
    (ops.Cast("int8"),),
    (ops.ChannelShuffle(2),),
    (ops.Concat(),),
    (ops.Conv(), floats(3, 2, 2, 4)),
    (ops.ConvTranspose(), floats(3, 2, 2, 4)),
    (ops.CumSum(),),
    (ops.DepthToSpace(2),),
    (ops.Elementwise("clip", (0, 1)),),
    (ops.FakeQuantization(),),
    (ops.Flatten(),),
    (ops.FullyConnected(), floats(3, 4)),
    (ops.Gather(), [0]),
    (ops.GatherND(), [0]),
    (ops.InstanceNorm(),),
    (ops.L2Normalize(),),
    (ops.LayerNorm(),),
    (ops.LocalResponseNorm(3),),
    (ops.MatMul(), floats(4, 3)),
    (ops.Normalize(),),
    (ops.Pad([(0, 1)] * 4),),
    (ops.Pool("average", (2, 2)),),
    (ops.Quantize("int8", Quantization(1)),),
    (ops.Reduce("mean", (1,)),),
    (ops.Reinterpret("int32"),),
    (ops.Reshape((-1,)),),
    (ops.Resize((3, 5), mode="cubic", antialias=True),),
    (ops.Reverse((0,)),),
    (ops.ScatterND(), [0, 0, 0], floats(4)),
    (ops.Shape(),),
    (ops.Softmax(),),
    (ops.SpaceToBatch((2, 2)),),
    (ops.SpaceToDepth(2),),
    (ops.Split((1, 1)),),
    (ops.StridedSlice((0, 0), (1, 1)),),
    (ops.Tile((1, 1, 1, 2)),),
    (ops.TopK(2),),
    (ops.Transpose((3, 2, 1, 0)),),
]
ODD_VALUES = [
    None,
    "x",
    -1,
    0,
    1.5,
    np.nan,
    np.inf,
    2**63,
    10**400,
    [],
    [0, 0],
    [-1, -1],
    [2**62] * 2,
    [[2**62] * 2] * 2,
    {},
]
ODD_INPUTS = [
    np.ones(shape, np.float32) for shape in [(), (4,), (0, 4, 4, 4), (2, 0, 4, 4), (2, 4, 4, 0), (2,) * 7 + (4,)]
]
ODD_INPUTS += [np.ones(SHAPE, dtype) for dtype in ("bool", "uint64", "float16", "float64", "complex64")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", VALID, ids=lambda case: case[0].kind)
def test_odd_parameters_and_inputs_run_or_are_refused_by_name(case):
    valid, *operands = case

    def run(op, x):
        run_network("ref", lambda net, x: net.layer_outputs(op, x, *operands, name="odd"), x)

    run(valid, floats(*SHAPE))
    changes = [{field.name: value} for field in dataclasses.fields(valid) for value in ODD_VALUES]
    trials = [(dataclasses.replace(valid, **change), floats(*SHAPE)) for change in changes]
    for op, x in [*trials, *((valid, x) for x in ODD_INPUTS)]:
        try:
            run(op, x)
        except armlet.ArmletError as error:
            assert error.layer == "odd", (op, error)
