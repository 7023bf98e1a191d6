"""The drop-ins have the real packages' public names, and the rarer calls give the real packages' answers."""

import inspect
import queue

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import armlet
import armlet.onnxruntime as ours
import armlet.tflite
from tests.importers.tflite.test_variables import total_of, with_signatures

real = pytest.importorskip("onnxruntime")
litert = pytest.importorskip("ai_edge_litert.interpreter")
both = pytest.mark.parametrize("ort", [real, ours], ids=["onnxruntime", "armlet"])

X = np.float32([1, -2])
SCALING = "g (float[2] x, float[2] w) => (float[2] y) { y = Mul (x, w) }"
REFUSED = type(ours.SparseTensor).__name__


def model(text, **constants):
    proto = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 17]>' + text)
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
    return proto.SerializeToString()


def missing(theirs, mine):
    names = [name for name in dir(theirs) if not name.startswith("_") and not inspect.ismodule(getattr(theirs, name))]
    return [name for name in names if not hasattr(mine, name) and name not in getattr(mine, "__annotations__", ())]


def test_every_public_name_is_there():
    assert missing(real, ours) == ["import_capi_exception"]  # a leftover of its own start-up
    for name, kind in inspect.getmembers(real, inspect.isclass):
        if not name.startswith(("_", "OrtMemoryInfo", "SessionIO")) and type(getattr(ours, name)).__name__ != REFUSED:
            assert not set(missing(kind, getattr(ours, name))) - {"name", "value"}, name
    for name, kind in inspect.getmembers(real.capi.onnxruntime_pybind11_state, inspect.isclass):
        assert not issubclass(kind, Exception) or issubclass(getattr(ours.capi, name), armlet.ArmletError)
    assert not missing(litert, armlet.tflite)
    for name in ("Interpreter", "SignatureRunner", "OpResolverType"):
        assert not missing(getattr(litert, name), getattr(armlet.tflite, name))


def test_what_is_refused_says_what_to_use():
    for use in (ours.ModelCompiler, lambda: ours.ModelCompiler.compile_to_file):
        with pytest.raises(armlet.UnsupportedError, match=r"use armlet\.compile"):
            use()
    with pytest.raises(armlet.UnsupportedError, match="register_operator"):
        ours.SessionOptions().register_custom_ops_library("libops.so")


@both
def test_errors_have_the_real_classes(ort, tmp_path):
    kinds = getattr(ort.capi, "onnxruntime_pybind11_state", ort.capi)
    with pytest.raises(kinds.NoSuchFile):
        ort.InferenceSession(str(tmp_path / "absent.onnx"))
    with pytest.raises(kinds.InvalidProtobuf):
        ort.InferenceSession(b"\x08\xff\xff")
    with pytest.raises(kinds.InvalidArgument):
        ort.InferenceSession(model(SCALING)).run(None, {"x": X, "w": X[:1]})


@both
def test_private_attributes_and_harmless_options(ort, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = -1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = path = str(tmp_path / "saved.onnx")
    ort.InferenceSession(model(SCALING), options).disable_fallback()
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert (session._model_path, session._providers) == (path, ["CPUExecutionProvider"])
    assert session._provider_options == {"CPUExecutionProvider": {}}
    assert session.run(None, {"x": X, "w": X})[0].tolist() == [1, 4]


@both
@pytest.mark.parametrize("rate", [np.array([3]), [3], np.array(3)])
def test_a_scalar_may_come_as_a_vector(ort, rate):
    session = ort.InferenceSession(model("g (float[2] x, int64 n) => (float[2] y) { r = Cast<to=1>(n) y = Mul(x, r) }"))
    assert session.run(None, {"x": X, "n": rate})[0].tolist() == [3, -6]


@both
def test_initialisers_can_be_overridden(ort):
    data = model(SCALING, w=np.float32([2, 3]))
    session = ort.InferenceSession(data)
    assert [x.name for x in session.get_inputs()] == ["x"]
    assert [(x.name, x.type, x.shape) for x in session.get_overridable_initializers()] == [("w", "tensor(float)", [2])]
    assert session.run(None, {"x": X, "w": X})[0].tolist() == [1, 4]
    assert session.run(None, {"x": X})[0].tolist() == [2, -6]
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([5, 7]))
    options.add_initializer("w", value)
    assert ort.InferenceSession(data, options).run(None, {"x": X})[0].tolist() == [5, -14]


@both
def test_sequences_go_in_and_out(ort):
    text = (
        "g (seq(int64[N]) s, int64[M] x) => (seq(int64[K]) t, int64 n) {t = SequenceInsert(s, x) n = SequenceLength(t)}"
    )
    session = ort.InferenceSession(model(text))
    assert [(x.name, x.type) for x in session.get_inputs()] == [("s", "seq(tensor(int64))"), ("x", "tensor(int64)")]
    assert [x.type for x in session.get_outputs()] == ["seq(tensor(int64))", "tensor(int64)"]
    for items in ([[1, 2], [3]], [[4], [5, 6]], [[7]]):
        longer, count = session.run(None, {"s": list(map(np.array, items)), "x": np.array([8, 9])})
        assert ([x.tolist() for x in longer], count) == ([*items, [8, 9]], len(items) + 1)


@both
def test_bound_memory_is_read_and_written_at_each_call(ort):
    session, x, y = ort.InferenceSession(model(SCALING)), X.copy(), np.zeros(2, np.float32)
    binding, w = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(np.float32([2, 3]))
    binding.bind_input("x", "cpu", 0, np.float32, [2], x.ctypes.data)
    binding.bind_ortvalue_input("w", w)
    binding.bind_output("y", "cpu", 0, np.float32, [2], y.ctypes.data)
    session.run_with_iobinding(binding)
    assert y.tolist() == [2, -6]
    x[0] = 10
    w.update_inplace(np.float32([1, 1]))
    session.run_with_iobinding(binding)
    assert y.tolist() == [10, -2]
    binding.clear_binding_outputs()
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [10, -2]
    (value,) = session.run_with_ort_values(["y"], {"x": w, "w": binding.get_outputs()[0]})
    assert (value.numpy().tolist(), value.shape(), value.data_type()) == ([10, -2], [2], "tensor(float)")


def test_run_async_reports_results_and_errors():
    session, answers = ours.InferenceSession(model(SCALING)), queue.Queue()
    session.run_async(None, {"x": X, "w": X}, lambda *given: answers.put(given), "mine")
    (y,), *rest = answers.get(timeout=300)
    assert (y.tolist(), rest) == ([1, 4], ["mine", ""])
    session.run_async(None, {"x": X}, lambda *given: answers.put(given), None)
    assert "expected the inputs" in answers.get(timeout=300)[2]


def test_subgraphs_and_signatures_are_described_as_in_litert():
    data = with_signatures([10], first=total_of, second=total_of).to_bytes()
    mine, theirs = (tflite.Interpreter(model_content=data) for tflite in (armlet.tflite, litert))
    assert mine.num_subgraphs() == theirs.num_subgraphs()
    assert mine._get_full_signature_list() == theirs._get_full_signature_list()


def test_a_view_of_a_tensor_never_goes_stale():
    writer = with_signatures(total=total_of)
    interpreter = armlet.tflite.Interpreter(model_content=writer.to_bytes())
    interpreter.allocate_tensors()
    x, y = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    given, result = interpreter.tensor(x)(), interpreter.tensor(y)().reshape(-1)[:1]
    for value in (1, 5):
        given[...] = value
        interpreter.invoke()
        assert result[0] == interpreter.get_tensor(y).item() == value * given.size
    with pytest.raises(RuntimeError, match="still held"):
        interpreter.resize_tensor_input(x, [3])
    del given, result
    interpreter.resize_tensor_input(x, [3])
