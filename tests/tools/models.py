"""Small ONNX files for the command to work on."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

HOSTILE = '"[red]<b>&lt;{x|y}:cat:\x1b[2J\n\\'


def write_onnx(path, nodes, inputs, outputs, **weights):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in outputs.items()],
        [numpy_helper.from_array(np.asarray(array, np.float32), name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("vendor", 1)]
    path.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())
    return path


WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3) / 8 - 0.5


def write_classifier(path, name="dense", output="scores"):
    """softmax(tanh(x @ WEIGHTS))"""
    nodes = [
        helper.make_node("MatMul", ["x", "weights"], ["product"], name),
        helper.make_node("Tanh", ["product"], ["squashed"], "squash"),
        helper.make_node("Softmax", ["squashed"], [output], "normalise"),
    ]
    return write_onnx(path, nodes, {"x": ["batch", 4]}, {output: ["batch", 3]}, weights=WEIGHTS)
