"""Each script runs on the real runtime and on armlet's stand-in, and both must report the same."""

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert import interpreter as litert

import armlet.onnxruntime
import armlet.tflite
from armlet import ArmletError
from tests.importers.onnx import models as onnx_models
from tests.importers.tflite.writer import Input, Output, Writer
from tests.shared import shared_file

PLAIN = armlet.tflite.OpResolverType.BUILTIN_REF


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, Result):
        assert ours.array.dtype == theirs.array.dtype
        is_float = ours.array.dtype.kind == "f"
        # LiteRT's own two sets of kernels drift a few steps apart over a whole quantised model.
        tolerance = 1e-4 * np.abs(theirs.array).max() if is_float else 3
        np.testing.assert_allclose(ours.array * 1.0, theirs.array * 1.0, rtol=0, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


class Result:
    def __init__(self, array):
        self.array = array


def check(script, real, *arguments):
    ours = armlet.tflite if real is litert else armlet.onnxruntime
    assert_same(list(script(ours, *arguments)), list(script(real, *arguments)))


def noise(shape, dtype, seed=0):
    generator = np.random.default_rng(seed)
    return (generator.uniform(0, 1 if np.dtype(dtype).kind == "f" else 100, shape)).astype(dtype)


def raises(kind, call, *arguments, **keywords):
    with pytest.raises(kind):
        call(*arguments, **keywords)


def results(interpreter):
    return [Result(interpreter.get_tensor(entry["index"])) for entry in interpreter.get_output_details()]


def on_plain_kernels(tflite, name):
    """Nothing is compiled, which keeps a test of details quick."""
    content = shared_file(f"{name}.tflite").read_bytes()
    return tflite.Interpreter(model_content=content, experimental_op_resolver_type=tflite.OpResolverType.BUILTIN_REF)


@pytest.mark.parametrize("name", ["vww_int8", "resnet8_f32", "dtln_dynrange", "kws_dscnn_int16x8", "movenet_int8"])
def test_interpreter_details(name):
    def script(tflite):
        interpreter = on_plain_kernels(tflite, name)
        yield interpreter.get_input_details()
        interpreter.allocate_tensors()
        yield interpreter.get_input_details(), interpreter.get_output_details(), interpreter.get_signature_list()

    check(script, litert)


def test_details_of_every_tensor():
    check(lambda tflite: on_plain_kernels(tflite, "resnet8_int8").get_tensor_details(), litert)


@pytest.mark.parametrize("name", ["vww_int8", "resnet8_f32"])
def test_interpreter_runs(name):
    def script(tflite):
        interpreter = tflite.Interpreter(model_path=shared_file(f"{name}.tflite"), num_threads=1)
        interpreter.allocate_tensors()
        (entry,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
        x = noise(entry["shape"], entry["dtype"])
        interpreter.set_tensor(entry["index"], x)
        x[...] = 0  # it was copied in
        interpreter.invoke()
        interpreter.get_tensor(output["index"])[...] = 0  # and is copied out
        yield results(interpreter), interpreter.get_tensor(entry["index"])
        read, write = interpreter.tensor(output["index"]), interpreter.tensor(entry["index"])
        write()[0] = noise(entry["shape"][1:], entry["dtype"], seed=1)
        interpreter.invoke()
        yield Result(read().copy())

    check(script, litert)


@pytest.mark.parametrize(("name", "shape"), [("anomaly_f32", (3, 640)), ("text_sentiment_f32", (2, 256))])
def test_resizing(name, shape):
    def script(tflite):
        interpreter = tflite.Interpreter(str(shared_file(f"{name}.tflite")))
        (entry,) = interpreter.get_input_details()
        raises(RuntimeError, interpreter.resize_tensor_input, entry["index"], [1, 7], strict=True)
        for size in (shape, entry["shape"]):
            interpreter.resize_tensor_input(entry["index"], size)
            raises(RuntimeError, interpreter.invoke)
            interpreter.allocate_tensors()
            yield interpreter.get_input_details(), interpreter.get_output_details()
            interpreter.set_tensor(entry["index"], noise(size, entry["dtype"]))
            interpreter.invoke()
            yield results(interpreter)

    check(script, litert)


def test_resizing_again_and_again_shares_kernels_and_needs_no_file(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(shared_file("anomaly_f32.tflite").read_bytes())
    interpreter, plans = armlet.tflite.Interpreter(path, experimental_op_resolver_type=PLAIN), []
    path.unlink()
    for rows in (3, 4, 5, 1, 70):
        interpreter.resize_tensor_input(0, (rows, 640))
        interpreter.allocate_tensors()
        interpreter.invoke()
        assert results(interpreter)[0].array.shape == (rows, 640)
        plans.append(interpreter.model.plans[0])
    assert plans[1] is plans[2] is plans[4]


@pytest.mark.parametrize("name", ["resnet8_f32", "anomaly_int8"])
def test_weights_and_preserved_tensors_can_be_read(name):
    def script(tflite):
        path, plain = str(shared_file(f"{name}.tflite")), tflite.OpResolverType.BUILTIN_REF
        interpreter = tflite.Interpreter(path, None, None, 1, plain, experimental_preserve_all_tensors=True)
        interpreter.allocate_tensors()
        (entry,) = interpreter.get_input_details()
        interpreter.set_tensor(entry["index"], noise(entry["shape"], entry["dtype"]))
        interpreter.invoke()
        yield interpreter.get_output_details()
        yield [Result(interpreter.get_tensor(x["index"], 0)) for x in interpreter.get_tensor_details(0)]

    check(script, litert)


def test_a_tensor_that_was_not_preserved_says_how_to_get_it():
    interpreter = on_plain_kernels(armlet.tflite, "anomaly_f32")
    interpreter.allocate_tensors()
    assert interpreter.get_tensor(1).any()
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        interpreter.get_tensor(interpreter.get_output_details()[0]["index"] - 1)


def test_signatures_and_state():
    def script(tflite):
        interpreter = tflite.Interpreter(str(shared_file("mnist_lstm_f32.tflite")))
        runner = interpreter.get_signature_runner()
        yield runner.get_input_details(), runner.get_output_details()
        for seed in range(4):
            yield {k: Result(x) for k, x in runner(fixed_input=noise((1, 28, 28), np.float32, seed) / 4).items()}
            if seed == 1:
                interpreter.reset_all_variables()
        raises(ValueError, runner, other=np.zeros(1))
        raises(ValueError, interpreter.get_signature_runner, "other")

    check(script, litert)


def test_each_signature_runs_its_own_subgraph_at_any_size():
    writer = Writer()
    for key, subgraph in (("SUB", writer.main), ("DIV", writer.subgraph())):
        a, b = (Input(np.ones(2, np.float32), fields={"shape_signature": [-1]}) for _ in range(2))
        subgraph.outputs = subgraph.operator(key, [a, b], [Output(shape=(2,), fields={"shape_signature": [-1]})])
        writer.signature(key, subgraph, {"z": a, "b": b}, {"result": subgraph.outputs[0]})

    def script(tflite):
        interpreter = tflite.Interpreter(model_content=writer.to_bytes())
        yield sorted(interpreter.get_signature_list().items())
        for key, size in (("DIV", 3), ("SUB", 2), ("DIV", 5), ("SUB", 5)):
            runner = interpreter.get_signature_runner(key)
            yield Result(runner(z=noise(size, np.float32), b=1 + noise(size, np.float32, seed=1))["result"])
            yield runner.get_input_details(), runner.get_output_details()

    check(script, litert)


@pytest.mark.parametrize("tflite", [litert, armlet.tflite])
def test_misuse_raises_what_scripts_catch(tflite, tmp_path):
    raises(ValueError, tflite.Interpreter)
    raises(ValueError, tflite.Interpreter, str(tmp_path / "missing.tflite"))
    raises(ValueError, tflite.Interpreter, model_content=b"not a model at all")
    interpreter = tflite.Interpreter(str(shared_file("anomaly_f32.tflite")))
    raises(ValueError, interpreter.set_tensor, 0, np.zeros((1, 640), np.float32))
    raises(RuntimeError, interpreter.invoke)
    interpreter.allocate_tensors()
    for wrong in (np.zeros((1, 640)), np.zeros(640, np.float32), np.float32(0)):
        raises(ValueError, interpreter.set_tensor, 0, wrong)
    raises(ValueError, interpreter.get_tensor, 999)
    raises(ValueError, interpreter.get_signature_runner)


def test_arm_nn_delegate_chooses_backends_and_threads():
    options = {"backends": "GpuAcc,CpuRef", "number-of-threads": "1", "logging-severity": "info"}
    delegate = armlet.tflite.load_delegate("/usr/lib/libarmnnDelegate.so", options)
    model = armlet.tflite.Interpreter(shared_file("anomaly_f32.tflite"), experimental_delegates=[delegate]).model
    assert (model.options.backends, model.options.threads) == (("ref",), 1)
    raises(ArmletError, armlet.tflite.load_delegate, "libedgetpu.so.1")


def session_script(ort, source, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(source, sess_options=options, providers=["CPUExecutionProvider"])
    yield [(x.name, x.type, x.shape) for x in session.get_inputs()]
    # ONNX Runtime infers names for the open axes of outputs, where armlet reports the file's.
    yield [(x.name, x.type, [n if isinstance(n, int) else None for n in x.shape]) for x in session.get_outputs()]
    meta = session.get_modelmeta()
    yield meta.producer_name, meta.graph_name, meta.domain, meta.description, meta.version, meta.custom_metadata_map
    session.set_providers(["CPUExecutionProvider"])
    yield session.get_providers(), session.get_provider_options()
    for names in (None, [], [x.name for x in reversed(session.get_outputs())]):
        yield [Result(x) for x in session.run(names, feed)]
    raises(ValueError, session.run, None, {})
    raises(Exception, session.run, ["no such output"], feed)


def test_session_on_bytes(classifier):
    check(session_script, onnxruntime, classifier.read_bytes(), {"x": noise((5, 4), np.float32)})


def test_an_open_axis_can_be_fixed_by_name(classifier):
    def script(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("batch", 5)
        session = ort.InferenceSession(classifier, options)
        yield [x.shape for x in (*session.get_inputs(), *session.get_outputs())]
        yield Result(session.run(None, {"x": noise((5, 4), np.float32)})[0])
        raises(Exception, session.run, None, {"x": noise((4, 4), np.float32)})

    check(script, onnxruntime)


def test_objects_of_the_real_runtimes_are_refused(classifier):
    raises(ArmletError, armlet.onnxruntime.InferenceSession, classifier, onnxruntime.SessionOptions())
    raises(ArmletError, armlet.tflite.Interpreter, classifier, experimental_delegates=[object()])


def test_session_on_an_image_model():
    feed = {"input": noise((1, 3, 240, 320), np.float32)}
    check(session_script, onnxruntime, shared_file("ultraface_rfb_f32.onnx"), feed)


def test_session_on_open_shapes():
    feed = {"input": noise((1, 576), np.float32), "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    check(session_script, onnxruntime, str(shared_file("silero_vad_f32.onnx")), feed)


def test_an_onnx_output_that_is_listed_twice_keeps_both_places():
    feed = {"x": onnx_models.f32(-1, 2)}
    nodes = [onnx_models.node("Relu", "x", "y"), onnx_models.node("Neg", "x", "y:1")]
    outputs = [onnx_models.declare(name, shape=[2]) for name in ("y", "y", "y:1")]
    data = onnx_models.model(nodes, feed, outputs).SerializeToString()
    check(session_script, onnxruntime, data, feed)
    got = {name: y.tolist() for name, y in armlet.load(data).run(feed).items()}
    assert list(got.items()) == [("y", [0, 2]), ("y:1:1", [0, 2]), ("y:1", [1, -2])]


def test_a_tflite_output_that_is_listed_twice_keeps_both_places():
    x, writer = np.float32([-1, 2]), Writer()
    source = Input(x)
    y, z = (writer.main.operator(name, [source], [Output(shape=(2,))])[0] for name in ("RELU", "NEG"))
    writer.main.outputs = [y, y, z]

    def script(tflite):
        interpreter = tflite.Interpreter(model_content=writer.to_bytes())
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        yield interpreter.get_output_details(), results(interpreter)

    check(script, litert)
    assert [y.tolist() for y in armlet.load(writer.to_bytes()).run(x).values()] == [[0, 2], [0, 2], [1, -2]]
