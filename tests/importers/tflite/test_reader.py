"""How the file's tensors, names and signatures are read, and what is refused."""

import json
import subprocess
import sys

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import armlet
from armlet.errors import ArmletError, LimitError, ModelError, OptionError, UnsupportedError
from armlet.importers.tflite.reader import read
from armlet.ops.custom import REGISTERED
from armlet.options import Limits
from tests.importers.tflite.cases import CASES
from tests.importers.tflite.oracle import assert_matches_litert
from tests.importers.tflite.writer import Constant, Input, Output, Writer, single_operator, table

ROW = np.float32([[1, -2, 3, 4]])


def graph_of(data, signature=None):
    return read(data, None, Limits(), signature)


def constant_of(tensor):
    data, _ = single_operator("SHAPE", [tensor], [Output(np.int32)])
    return graph_of(data).layers[0].inputs[0]


def adder():
    model = Writer()
    model.main.outputs = model.main.operator("ADD", [Input(ROW), Constant(ROW)], [Output()])
    return model


@pytest.mark.parametrize("buffer", [bytes, bytearray, memoryview, lambda data: np.frombuffer(data, np.uint8)])
def test_weights_are_read_only_views_of_the_file(buffer):
    data = buffer(adder().to_bytes())
    value = graph_of(data).layers[0].inputs[1].value
    assert np.shares_memory(value, np.frombuffer(data, np.uint8)) and not value.flags.writeable


@pytest.mark.parametrize("offset", [4096, 4097])
def test_weights_after_the_flatbuffer(offset):
    model = adder()
    model.model.buffers[1] = table("Buffer", offset=offset, size=ROW.nbytes)
    data = model.to_bytes().ljust(offset, b"\0") + ROW.tobytes()
    value = graph_of(data).layers[0].inputs[1].value
    assert value.flags.aligned and value.tolist() == ROW.tolist()
    with pytest.raises(ModelError, match="truncated"):
        graph_of(data[:-1])


@pytest.mark.parametrize(
    ("kind", "stored", "want"),
    [
        (17, [0x8F, 0x07], [-1, -8, 7]),
        (19, [0b11100100], [0, 1, -2, -1]),
        (20, [0x8F], [15, 8]),
        (18, [0xC0, 0x3F], [1.5]),
        (6, [0, 2], [False, True]),
    ],
    ids=["int4", "int2", "uint4", "bfloat16", "bool"],
)
def test_narrow_weights_are_widened(kind, stored, want):
    assert constant_of(Constant(np.uint8(stored), fields={"type": kind, "shape": [len(want)]})).value.tolist() == want


def test_data_in_the_flatbuffer_goes_before_an_offset():
    model = adder()
    model.model.buffers[1].offset, model.model.buffers[1].size = 16, ROW.nbytes
    assert_matches_litert(model.to_bytes(), [model.main.feed])


def test_narrow_weights_may_be_moved_before_they_are_dequantised():
    model, steps = Writer(), (0.5, 0)
    weights = Constant(np.uint8([0x9F, 0x3A, 0x81, 0xE7]), steps, fields={"type": 17, "shape": [2, 4]})
    (rows,) = model.main.operator("GATHER", [weights, Input(np.int32([1, 0, 1]))], [Output("int4", steps)])
    model.main.outputs = model.main.operator("DEQUANTIZE", [rows], [Output()])
    assert_matches_litert(model.to_bytes(), [model.main.feed])


def test_options_that_are_meant_for_another_operator_are_passed_over():
    model = adder()
    (operator,) = model.main.table.operators
    operator.builtinOptionsType = schema.BuiltinOptions.MulOptions
    operator.builtinOptions, operator.customOptions = table("MulOptions", fused_activation_function=1), [1, 2, 3]
    assert_matches_litert(model.to_bytes(), [model.main.feed])


@pytest.mark.parametrize("left_out", ["builtinCode", "deprecatedBuiltinCode"])
@pytest.mark.parametrize("name", ["MUL", "SUB", "MAXIMUM"])
def test_either_field_may_hold_an_operator_s_code(name, left_out):
    """ai-edge-quantizer writes only the newer field, and converters before TensorFlow 2.4 only the older."""
    model = Writer()
    model.main.outputs = model.main.operator(name, [Input(ROW), Constant(ROW + 2)], [Output()])
    setattr(model.model.operatorCodes[0], left_out, 0)
    assert_matches_litert(model.to_bytes(), [model.main.feed])


def test_weights_in_another_file_are_refused():
    with pytest.raises(UnsupportedError, match="in another file"):
        constant_of(Output(shape=(2,), fields={"external_buffer": 1}))


def test_fields_newer_than_the_schema_are_refused(monkeypatch):
    def with_another_field(builder):
        builder.StartObject(9)
        builder.PrependInt32Slot(8, 1, 0)

    monkeypatch.setattr(schema, "MulOptionsStart", with_another_field)
    with pytest.raises(UnsupportedError, match="newer than armlet's schema"):
        graph_of(single_operator("MUL", [Input(ROW), Input(ROW)], [Output()], fused_activation_function=0)[0])


def test_int4_weights_match_litert():
    packed = np.random.default_rng(0).integers(0, 256, 12, np.uint8)
    weights = Constant(packed, ([0.1, 0.2, 0.3], 0, 0), fields={"type": 17, "shape": [3, 8]})
    x = Input(np.arange(-8, 8, dtype=np.int8).reshape(2, 8), (0.5, 1))
    data, feed = single_operator("FULLY_CONNECTED", [x, weights, None], [Output(np.int8, (0.3, 0))])
    assert_matches_litert(data, [feed])


def blockwise(model, zero_points=-1, block_size=32, **fields):
    """int4 weights [4, 64] in two blocks."""
    random = np.random.default_rng(0)
    scales = model.main.tensor(Constant(random.uniform(0.01, 0.1, (4, 2)).astype(np.float16)))
    details = table("BlockwiseQuantization", scales=scales, zero_points=zero_points, block_size=block_size, **fields)
    quantization = table("QuantizationParameters", details_type=2, details=details)
    fields = {"type": 17, "shape": [4, 64], "quantization": quantization}
    return Constant(random.integers(0, 256, 128, np.uint8), fields=fields)


@pytest.mark.parametrize("backends", [["ref"], ["neon", "ref"]], ids=["ref", "neon"])
def test_blockwise_weights_match_litert(backends):
    model = Writer()
    weights, x = blockwise(model), Input(np.random.default_rng(1).uniform(-1, 2, (2, 64)).astype(np.float32))
    model.main.outputs = [
        *model.main.operator("FULLY_CONNECTED", [x, weights, ROW[0]], [Output()], asymmetric_quantize_inputs=True),
        *model.main.operator("EMBEDDING_LOOKUP", [Input(np.int32([2, 0])), weights], [Output()]),
    ]
    assert_matches_litert(
        model.to_bytes(), [model.main.feed], backends, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, tolerance=1e-4
    )


@pytest.mark.parametrize(
    ("operator", "keywords", "message"),
    [
        ("MUL", {}, "blockwise"),
        ("FULLY_CONNECTED", {"zero_points": 0}, "symmetric"),
        ("FULLY_CONNECTED", {"block_size": 16}, "16 block scales"),
        ("FULLY_CONNECTED", {"block_size": 0}, "blocks of 0"),
        ("FULLY_CONNECTED", {"block_shape": [1, 16]}, "16 block scales"),
        ("FULLY_CONNECTED", {"block_shape": [2, 16]}, "rows of dense weights"),
    ],
)
def test_other_blockwise_weights_are_refused(operator, keywords, message):
    model = Writer()
    model.main.outputs = model.main.operator(operator, [Input(ROW), blockwise(model, **keywords)], [Output()])
    with pytest.raises(ArmletError, match=message):
        graph_of(model.to_bytes())


def sparse_blocks(segments=(0, 2, 3), indices=(0, 2, 1), block=2):
    """A [4, 6] matrix of 2x2 blocks, of which three are stored."""

    def dense(size):
        return table("DimensionMetadata", format=0, dense_size=size)

    rows = table("DimensionMetadata", format=1, array_segments_type=1, array_indices_type=3)
    rows.arraySegments, rows.arrayIndices = table("Int32Vector", values=segments), table("Uint8Vector", values=indices)
    levels = [dense(2), rows, dense(block), dense(2)]
    sparsity = table("SparsityParameters", traversal_order=[0, 1, 2, 3], block_map=[0, 1], dim_metadata=levels)
    return Constant(np.arange(1, 13, dtype=np.float32), fields={"shape": [4, 6], "sparsity": sparsity})


def test_sparse_weights_match_litert():
    model = Writer()
    (dense,) = model.main.operator("DENSIFY", [sparse_blocks()], [Output(shape=(4, 6))])
    model.main.outputs = model.main.operator("ADD", [dense, Input(np.float32(0))], [Output()])
    assert_matches_litert(model.to_bytes(), [model.main.feed])


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (sparse_blocks(indices=(0, 3, 1)), "compressed rows"),
        (sparse_blocks(segments=(0, 4, 3)), "compressed rows"),
        (sparse_blocks(segments=(0, 3)), "compressed rows"),
        (sparse_blocks(block=3), "a block size that divides 4"),
        (Constant(ROW, fields={"shape": [5]}), "20 bytes for tensor"),
        (Constant(ROW, fields={"shape": [-2, -2]}), "not negative"),
        (Constant(ROW, fields={"buffer": 9}), "a buffer index below 2"),
        (Output(shape=(2,)), "data or a layer for tensor"),
        (Constant(np.int8([1]), (np.nan, 0)), "finite, positive scales"),
        (Constant(np.int8([1]), (-1.0, 0)), "finite, positive scales"),
        (Constant(np.int8([1]), (1.0, 200)), "zero points within"),
        (Constant(np.ones((2, 3), np.int8), ([1, 2], 0, 1)), "3 scales for axis 1"),
        (Constant(np.ones((2, 3), np.int8), ([1, 2], 0, 2)), "an axis in"),
    ],
)
def test_a_malformed_tensor_is_refused(tensor, message):
    with pytest.raises(ModelError, match=message):
        constant_of(tensor)


def test_quantisation_that_no_kernel_reads_is_tolerated():
    assert constant_of(Constant(np.int32([1, 2]), ([1, 2], 0, 3))).quantization is None
    assert constant_of(Constant(np.int8([1]), (0.0, 0))).quantization is None
    assert constant_of(Constant(np.int8([[0], [1]]), ([0, 2], 0, 0))).quantization.scales[1] == 2


def test_an_open_axis_has_a_default_size():
    data, _ = single_operator("RELU", [Input(ROW, fields={"shape_signature": [-1, 4]})], [Output()])
    model = armlet.load(data, backends=["ref"])
    assert (model.inputs[0].shape, model.inputs[0].signature) == ((1, 4), (None, 4))
    assert next(iter(model.run(np.ones((3, 4), np.float32)).values())).shape == (3, 4)


def test_outputs_that_share_a_name_are_all_kept():
    data, _ = single_operator("SPLIT", [1, Input(ROW)], [Output(name="y"), Output(name="y")], num_splits=2)
    assert list(graph_of(data).outputs) == ["y", "y:1"]


def two_signatures():
    model = Writer()
    for key, operator, graph in (("subtract", "SUB", model.main), ("divide", "DIV", model.subgraph())):
        a, b = Input(ROW, name=f"{key}_a:0"), Input(ROW, name=f"{key}_b:0")
        graph.outputs = graph.operator(operator, [a, b], [Output(shape=(1, 4), name=f"{key}:0")])
        model.signature(key, graph, {"left": a, "by": b}, {"result": graph.outputs[0]})
    return model.to_bytes()


def test_a_signature_picks_its_subgraph_and_names():
    data = two_signatures()
    assert list(graph_of(data).inputs) == ["subtract_a:0", "subtract_b:0"]
    model = armlet.load(data, backends=["ref"], signature="divide")
    assert model.run({"left": ROW, "by": 2 * ROW})["result"].tolist() == [[0.5] * 4]
    with pytest.raises(OptionError, match=r"\['subtract', 'divide'\], got 'add'"):
        graph_of(data, "add")


@pytest.mark.parametrize(
    "data",
    [two_signatures(), next(c for c in CASES if str(c) == "CONV_2D-same-int8").model()[0]],
    ids=["signatures", "quantised"],
)
def test_metadata_is_plain_data_that_says_what_litert_says(data):
    metadata, peer = json.loads(json.dumps(graph_of(data).metadata)), Interpreter(model_content=data)
    listed = {key: {side: list(x[side]) for side in ("inputs", "outputs")} for key, x in metadata["signatures"].items()}
    assert listed == peer.get_signature_list()
    assert metadata["inputs"] == {entry["name"]: entry["index"] for entry in peer.get_input_details()}
    for ours, theirs in zip(metadata["tensors"], peer.get_tensor_details(), strict=True):
        theirs |= theirs["quantization_parameters"] | {"dtype": np.dtype(theirs["dtype"]).name}
        assert ours == {key: np.asarray(theirs[key]).tolist() for key in ours}


def test_one_error_lists_every_unsupported_operator():
    model, x = Writer(), Input(ROW)
    for name in ("Mystery", "RELU", "Mystery", "SKIP_GRAM", "FlexErf", "edgetpu-custom-op", "Esc\x1b[2J"):
        (x,) = model.main.operator(name, [x], [Output()])
    (x,) = model.main.operator("MaxPool3D", [x], [Output()], dilations=[2])
    (x,) = model.main.operator("FULLY_CONNECTED", [x, Constant(ROW)], [Output()], quant_spec=[1])
    (x,) = model.main.operator("CAST", [x], [Output("bfloat16")])
    model.main.outputs = model.main.operator("CAST", [x], [Output("string")])
    with pytest.raises(UnsupportedError) as caught:
        graph_of(model.to_bytes())
    message = str(caught.value)
    for part in (
        "Mystery x2",
        "SKIP_GRAM x1",
        "Flex operator",
        "Edge TPU",
        "dilations",
        "quant_spec",
        "BFLOAT",
        "STRING",
    ):
        assert part in message
    assert "RELU" not in message and "\x1b" not in message


def test_a_registered_operator_gets_its_options(monkeypatch):
    monkeypatch.setitem(REGISTERED, "Scale", lambda x, factors, label: x * factors[len(label)])
    data, feed = single_operator("Scale", [Input(ROW)], [Output(name="y")], factors=[2.0, 3.0], label="a")
    np.testing.assert_array_equal(armlet.load(data, backends=["ref"]).run(feed)["y"], 3 * ROW)


def test_every_truncation_is_named_as_one():
    data = adder().to_bytes()
    for size in range(8, len(data.rstrip(b"\0"))):
        with pytest.raises(ModelError, match="truncated"):
            graph_of(data[:size])


def test_a_file_that_repeats_one_large_part_is_refused_early(monkeypatch):
    create, offsets = flatbuffers.Builder.CreateString, {}

    def create_once(builder, text):
        return offsets.get(text) or offsets.setdefault(text, create(builder, text))

    monkeypatch.setattr(flatbuffers.Builder, "CreateString", create_once)
    data, _ = single_operator("ADD_N", [Input(ROW, name="n" * 20_000) for _ in range(100)], [Output()])
    with pytest.raises(ModelError, match="more than the file can hold"):
        graph_of(data)


def test_state_counts_against_the_limit_before_it_is_allocated():
    state = Output(shape=(2**20, 2**20), fields={"is_variable": True})
    with pytest.raises(LimitError, match="tensor_bytes"):
        graph_of(single_operator("RELU", [state], [Output()])[0])


def test_a_damaged_model_gives_a_result_or_an_armlet_error():
    random, refused = np.random.default_rng(0), 0
    for case in CASES[::3]:
        data, feed = case.model()
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(8, len(data), 2)] = random.choice([0, 1, 2, 5, 255], 2)
        try:
            armlet.load(damaged.tobytes(), backends=["ref"], limits=Limits(tensor_bytes=1 << 20)).run(feed)
        except ArmletError:
            refused += 1
    assert 0 < refused < len(CASES[::3])


def test_converters_need_no_parser():
    code = "import sys, armlet.importers.tflite; assert 'flatbuffers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
