"""What the reader makes of whole files, sound or not."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import armlet
from armlet.errors import LimitError, ModelError, UnsupportedError
from armlet.importers.onnx.reader import read
from armlet.ops.custom import REGISTERED
from armlet.options import Limits
from tests.importers.onnx import test_control, test_operators, test_quantized
from tests.importers.onnx.models import Fed, declare, f32, i64, model, node, normal, run, single

X, WEIGHTS = normal(3), normal(3, seed=1)


def load(proto, **options):
    return armlet.load(proto.SerializeToString(), ["ref"], cache=False, **options)


def test_inputs_keep_their_names_for_open_axes_and_leave_out_initialisers():
    inputs = [declare("x", shape=["batch", None, -1, 3]), declare("w", shape=[3])]
    proto = model([node("Add", "x,w", "y")], inputs, [declare("y")], {"w": WEIGHTS})
    helper.set_model_props(proto, {"labels": "cat"})
    loaded = load(proto)
    assert [(x.name, x.signature) for x in loaded.inputs] == [("x", ("batch", None, None, 3))]
    assert loaded.metadata["custom_metadata_map"] == {"labels": "cat"}


def test_a_long_chain_in_reverse_order():
    nodes = [node("Neg", f"t{i}", f"t{i + 1}") for i in reversed(range(3000))]
    network = read(model(nodes, {"t0": X}, ["t3000"]).SerializeToString(), None, Limits())
    assert [layer.name for layer in network.layers] == [f"t{i + 1}" for i in range(3000)]


@pytest.mark.parametrize("indices", [i64(1, 5), i64(0, 1, 1, 2).reshape(2, 2)])
def test_sparse_initialisers(indices):
    proto = model([node("Add", "x,w", "y")], {"x": X}, ["y"])
    parts = numpy_helper.from_array(f32(7, 9), "w"), numpy_helper.from_array(indices)
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert run(proto, {"x": X * 0})[0].tolist() == [[0, 7, 0], [0, 0, 9]]


def test_one_error_lists_everything_unsupported_even_with_open_shapes():
    nodes = [
        node("local.Magic", "x", "a"),
        node("local.Magic", "a", "b"),
        node("Relu", "b", "c", ceiling=6.0),
        node("Softsign", "c", "d", slope=2),
        node("TfIdfVectorizer", "d", "y"),
    ]
    with pytest.raises(UnsupportedError) as caught:
        load(model(nodes, [declare("x", shape=["n"])], ["y"]))
    for part in ("local.Magic x2", "Relu x1", "'ceiling'", "'slope'", "TfIdfVectorizer x1"):
        assert part in str(caught.value)


def test_a_registered_operator_runs(monkeypatch):
    monkeypatch.setitem(REGISTERED, "Magic", lambda x, *, times: np.tile(x, times))
    (y,) = run(*single("local.Magic", Fed(X), times=2))
    np.testing.assert_array_equal(y, np.tile(X, 2))


@pytest.mark.parametrize(
    ("example", "error", "message"),
    [
        (single("Relu", Fed(X), opset=99), UnsupportedError, "opset up to"),
        (single("Cast", Fed(X), to=onnx.TensorProto.STRING), UnsupportedError, "string"),
        (single("Concat", Fed(X)), ModelError, r"'y0' \(Concat\).*the attribute 'axis'"),
        (single("Elu", Fed(X), alpha="one"), ModelError, "'alpha' to be a number, got 'one'"),
        (single("ThresholdedRelu", Fed(X), alpha="one"), ModelError, "'alpha' to be of type FLOAT, got STRING"),
        (single("Add", Fed(X)), ModelError, "input 1"),
        (single("Relu", Fed(X), X), ModelError, "at most 1 inputs"),
        (single("Relu", Fed(X), outputs=2), ModelError, "at most 1 outputs"),
        (single("Range", np.int64(0), np.int64(2**50), np.int64(1)), LimitError, "tensor_bytes"),
        (single("ConstantOfShape", i64(2**30, 2**30)), LimitError, "tensor_bytes"),
        ((model([node("Neg", "y", "y")], {}, ["y"]), {}), ModelError, "defines 'y'"),
        ((model([], {}, ["y"]), {}), ModelError, "defines 'y'"),
    ],
)
def test_bad_models(example, error, message):
    with pytest.raises(error, match=message):
        run(*example)


def test_every_truncation_is_refused():
    data = model([node("Add", "x,w", "y")], {"x": X}, ["y"], {"w": WEIGHTS})
    del data.opset_import[1:]
    data = data.SerializeToString()
    for size in range(len(data)):
        with pytest.raises(ModelError):
            read(data[:size], None, Limits())


def with_external_weights(folder, **fields):
    proto = model([node("Add", "x,w", "y")], {"x": X}, ["y"], {"w": WEIGHTS})
    (tensor,) = proto.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.fixture
def folder(tmp_path):
    """A model's folder, with the same weights inside it and beside it."""
    inside = tmp_path / "model"
    (inside / "data").mkdir(parents=True)
    (inside / "data" / "weights").write_bytes(b"odd" + WEIGHTS.tobytes() + b"more")
    (tmp_path / "outside").write_bytes(WEIGHTS.tobytes())
    (inside / "link").symlink_to(tmp_path / "outside")
    return inside


@pytest.mark.parametrize("length", [{}, {"length": 12}])
def test_external_data(folder, length):
    path = with_external_weights(folder, location="data/weights", offset=3, **length)
    np.testing.assert_array_equal(armlet.load(path, ["ref"]).run(X)["y"], X + WEIGHTS)
    with pytest.raises(UnsupportedError, match="by its path"):
        armlet.load(path.read_bytes(), ["ref"])


@pytest.mark.parametrize("location", ["../outside", "data/../../outside", "link", "{parent}/outside"])
def test_external_data_stays_inside_the_folder(folder, location):
    with pytest.raises(ModelError, match="inside the model's folder"):
        armlet.load(with_external_weights(folder, location=location.format(parent=folder.parent)), ["ref"])


def test_a_linked_model_reads_data_beside_its_target_and_nowhere_else(folder):
    """Hugging Face's cache has this layout."""
    blob = with_external_weights(folder, location="model.data", offset=3)
    snapshot = folder.parent / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "model.data").symlink_to(folder / "data" / "weights")
    for _ in ("read", "cached"):
        np.testing.assert_array_equal(armlet.load(snapshot / "model.onnx", ["ref"]).run(X)["y"], X + WEIGHTS)
    (folder / "data" / "weights").rename(folder.parent / "moved")
    (folder / "data" / "weights").symlink_to(folder.parent / "moved")
    with pytest.raises(ModelError, match="inside the model's folder"):
        armlet.load(snapshot / "model.onnx", ["ref"])


@pytest.mark.parametrize(
    "fields",
    [{"offset": 8}, {"offset": -1}, {"offset": "x"}, {"length": 8}, {"location": "data"}, {"location": "missing"}],
)
def test_external_data_must_be_there(folder, fields):
    with pytest.raises(ModelError, match="tensor 'w'"):
        armlet.load(with_external_weights(folder, **{"location": "data/weights", **fields}), ["ref"])


def mutate(proto, rng):
    """Changes one thing that a node's converter reads, and leaves a file that still parses."""
    target, extreme = rng.choice(proto.graph.node), rng.choice([0, 1, -1, 2, 3, -5, 2**31, 2**62, -(2**63)])
    kind = rng.randrange(5)
    if kind == 0 and target.attribute:
        attribute = rng.choice(target.attribute)
        values = [extreme, float(extreme), float("nan"), "", [extreme] * rng.randint(1, 4)]
        attribute.CopyFrom(helper.make_attribute(attribute.name, rng.choice(values)))
    elif kind == 1 and target.input:
        target.input[rng.randrange(len(target.input))] = rng.choice(["", *target.input])
    elif kind == 2:
        proto.opset_import[0].version = rng.randint(1, 29)
    elif proto.graph.initializer:
        tensor = rng.choice(proto.graph.initializer)
        array = numpy_helper.to_array(tensor).copy()
        array.flat[: rng.randint(1, 3)] = np.array(extreme).astype(array.dtype)
        changes = [array, array, array.ravel(), array[None], array.ravel()[:0], array.ravel()[:1], array > 0]
        tensor.CopyFrom(numpy_helper.from_array(rng.choice(changes), tensor.name))


def test_mutated_models_run_or_raise_an_armlet_error(count=600):
    tables = test_operators.OPSET_DIFFERENCES, test_operators.GAPS, test_quantized.WITHIN_ONE_STEP, test_quantized.EXACT
    examples = [parameter.values[0] for table in tables for parameter in table]
    examples.append((test_control.accumulating_loop("count", "yes"), {"x": np.array(1, np.float32)}))
    limits, refused = Limits(tensor_bytes=1 << 22, layers=2000, loop_trips=50), 0
    for seed in range(count):
        rng = random.Random(seed)
        original, feeds = rng.choice(examples)
        proto = onnx.ModelProto.FromString(original.SerializeToString())
        mutate(proto, rng)
        try:
            run(proto, feeds, limits=limits)
        except armlet.ArmletError:
            refused += 1
    assert count // 10 < refused < count * 9 // 10
