"""Running a model on armlet or on one of its peers, from named arrays to named arrays.

The peers are only ever timed and compared with. Their start-up is timed through this module, so it imports little.
"""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]

_BYTE_PRODUCTS = {
    *("DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"),
    *("QAttention", "QGemm", "QLinearConv", "QLinearMatMul"),
}


def litert(path: str, threads: int, every_tensor: bool = False) -> Runner:
    """With `every_tensor`, the reference kernels run, and each tensor that has a name of its own is an output."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        path,
        num_threads=threads,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF if every_tensor else OpResolverType.AUTO,
        experimental_preserve_all_tensors=every_tensor,
    )
    interpreter.allocate_tensors()
    inputs = [(entry["index"], entry["name"]) for entry in interpreter.get_input_details()]
    outputs = {entry["name"]: entry["index"] for entry in interpreter.get_output_details()}
    if every_tensor:
        tensors = interpreter.get_tensor_details()
        names = [entry["name"] for entry in tensors]
        made = {index for op in interpreter._get_ops_details() for index in op["outputs"]}
        outputs |= {
            entry["name"]: entry["index"]
            for entry in tensors
            if entry["index"] in made and entry["shape"].all() and names.count(entry["name"]) == 1
        }
    is_sized = False

    def run(feed: Arrays) -> Arrays:
        nonlocal is_sized
        if not is_sized:
            for (index, _), array in zip(inputs, feed.values(), strict=True):
                interpreter.resize_tensor_input(index, array.shape)
            interpreter.allocate_tensors()
            is_sized = True
        for index, name in inputs:
            interpreter.set_tensor(index, feed[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    return run


def onnxruntime(source: str | bytes, threads: int, every_tensor: bool = False, oracle: bool = False) -> Runner:
    """An `oracle` runs the nodes as they are, and is right on any CPU: byte products saturate on x86 without VNNI.

    `every_tensor` gives an oracle that has each node's results as outputs.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if oracle or every_tensor:
        import onnx

        model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
        made = {name for node in model.graph.node for name in node.output if name and every_tensor}
        model.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in made - {x.name for x in model.graph.output}
        )
        _make_matmul_weights_unsigned(model.graph)
        source = model.SerializeToString()
        # This setting works through one of the extended rewrites, so byte products cannot do without those.
        options.add_session_config_entry("session.x64quantprecision", "1")
        levels, multiplies = ort.GraphOptimizationLevel, any(x.op_type in _BYTE_PRODUCTS for x in model.graph.node)
        options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if multiplies else levels.ORT_DISABLE_ALL
    session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))


def _make_matmul_weights_unsigned(graph: Any) -> None:
    """What "session.x64quantprecision" does for the other products. It passes over QLinearMatMul from opset 21."""
    from onnx import TensorProto, numpy_helper

    signed = {x.name: x for x in graph.initializer if x.data_type == TensorProto.INT8}
    for number, node in enumerate(graph.node):
        if node.op_type == "QLinearMatMul" and [node.input[i] in signed for i in (2, 3, 5)] == [False, True, True]:
            for i in (3, 5):  # the weights, and their zero point
                unsigned = np.asarray(numpy_helper.to_array(signed[node.input[i]]).view(np.uint8) ^ 0x80)
                node.input[i] += f" unsigned for node {number}"
                graph.initializer.append(numpy_helper.from_array(unsigned, node.input[i]))


def openvino(path: str, threads: int) -> Runner:
    import openvino as ov

    # Left alone it computes in bfloat16 or float16 where the CPU has them, which is different work.
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    compiled = ov.Core().compile_model(path, "CPU", config)
    request = compiled.create_infer_request()
    names = [min(output.names, default=str(position)) for position, output in enumerate(compiled.outputs)]
    inputs = {name for port in compiled.inputs for name in port.names}

    def run(feed: Arrays) -> Arrays:
        results = request.infer(feed if feed.keys() <= inputs else [*feed.values()], share_inputs=True)
        return dict(zip(names, results.values(), strict=True))

    return run


class Peer(NamedTuple):
    module: str
    distribution: str
    formats: tuple[str, ...]
    start: Callable[..., Runner]


PEERS = {
    "litert": Peer("ai_edge_litert", "ai-edge-litert", ("tflite",), litert),
    "onnxruntime": Peer("onnxruntime", "onnxruntime", ("onnx",), onnxruntime),
    "openvino": Peer("openvino", "openvino", ("tflite", "onnx"), openvino),
}


def installed_peers() -> list[str]:
    return [name for name, peer in PEERS.items() if find_spec(peer.module)]


def peers_for(path: str) -> list[str]:
    """The installed peers that read this file, the format's own runtime first."""
    return [name for name in installed_peers() if path.lower().rpartition(".")[2] in PEERS[name].formats]


def refusal(error: Exception) -> str:
    """An engine's error as one short line."""
    return " ".join(str(error).split())[:200] or type(error).__name__


def start(
    engine: str, path: str, threads: int, backends: tuple[str, ...], trusted: bool = False, precision: str = "float32"
) -> Runner:
    """Load a model on "armlet" or on a peer. Only armlet has `backends`, `trusted` and `precision`."""
    if engine in PEERS:
        return PEERS[engine].start(path, threads)
    import armlet

    return armlet.load(path, backends, threads, precision=precision, trusted=trusted).run
