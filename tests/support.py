"""Small networks, and a backend that compiles, whose every move a test can see."""

import mmap
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import armlet
from armlet import ops
from armlet.backend.registry import get_backend
from armlet.graph import Graph, Layer, Tensor
from armlet.ops.precompiled import Precompiled

ROOT = Path(__file__).resolve().parents[1]


def integers(*shape, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, memoryview) and isinstance(array.obj, mmap.mmap)


def dense(width=8, rows=2):
    """A network, and its meaning."""
    weights = integers(width, width, seed=1)
    net = armlet.Network()
    net.output("y", net.relu(net.matmul(net.input("x", (rows, width)), weights)))
    return net, lambda x: np.maximum(x @ weights, 0)


def accumulator():
    net = armlet.Network()
    total = net.add(net.state("total", np.zeros(3, np.float32)), net.input("x", (3,)))
    net.update_state("total", total)
    net.output("y", total)
    return net


def switch():
    """Doubles x at a rate of 16000, and otherwise negates it."""
    branches = [armlet.Network(), armlet.Network()]
    for branch, factor in zip(branches, (2, -1), strict=True):
        branch.output("y", branch.mul(branch.input("x", (3,)), factor))
    net = armlet.Network()
    x, rate = net.input("x", (3,)), net.input("rate", (), np.int64)
    like = armlet.TensorInfo((3,))
    net.output("y", net.layer(ops.If(*branches), net.elementwise("equal", rate, 16000), x, like=like))
    return net


def golden_network():
    """What version_1.armlet holds. The file must never be written again: it stands for those that users have."""
    net = armlet.Network()
    x = net.input("image", ("batch", 3, 3, 1), np.int8, armlet.Quantization(0.5, -1))
    weights = net.constant(np.arange(8).reshape(2, 2, 2, 1), np.int8, armlet.Quantization([1, 2], 0, axis=0))
    features = net.layer(ops.Conv(), x, weights, like=armlet.TensorInfo((), np.float32))
    total = net.add(net.state("total", np.float32([1, 2])), net.reduce("sum", net.clip(features, 0), (0, 1, 2)))
    net.update_state("total", total)
    net.output("total", total)
    return net


def onnx_model(nodes, inputs, outputs, weights=None):
    def declared(shapes):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    constants = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", declared(inputs), declared(outputs), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def onnx_dense(width=8, rows=2, seed=1):
    weights = integers(width, width, seed=seed)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Relu", ["p"], ["y"])]
    model = onnx_model(nodes, {"x": (rows, width)}, {"y": (rows, width)}, {"w": weights})
    return model, lambda x: np.maximum(x @ weights, 0)


def start_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output.strip()


def python(code, *arguments, **environment):
    return finish(start_python(code, *arguments, **environment))


@dataclass(frozen=True, eq=False)
class Bundle(Precompiled):
    graph: Graph
    cpu: str


class ToyBackend(armlet.Backend):
    """Compiles a run of layers into a copy of them with "packed" weights, for a CPU that tests can swap."""

    name = "toy"

    def __init__(self):
        self.cpu = "big"
        self.compiled = []
        self.ordinary_calls = 0

    def supports(self, layer):
        return armlet.Support("it is dynamic" if isinstance(layer.op, ops.Dynamic | ops.Nested) else "")

    def create_workload_factory(self, options=None):
        return ToyFactory(self, options)

    def precompile(self, graph, options):
        self.compiled.append(self.fingerprint(options))

        def packed(x):
            return x if x.value is None else Tensor(x.info, x.value.ravel()[::-1].copy().reshape(x.shape))

        layers = [Layer(x.op, tuple(map(packed, x.inputs)), x.outputs, x.name) for x in graph.layers]
        inputs, outputs = (tuple(x.info for x in side.values()) for side in (graph.inputs, graph.outputs))
        return Bundle(
            inputs, outputs, ("bundled",) * len(layers), replace(graph, layers=layers), self.fingerprint(options)
        )

    def fingerprint(self, options):
        return options.target or self.cpu

    def can_run(self, fingerprint):
        return fingerprint in (self.cpu, "little")


class ToyFactory(armlet.WorkloadFactory):
    def build(self, descriptor):
        if not isinstance(descriptor.op, Bundle):
            return get_backend("ref").create_workload_factory().build(descriptor)
        assert self.backend.can_run(descriptor.op.cpu), "illegal instruction"
        return ToyWorkload(descriptor)


class ToyWorkload(armlet.Workload):
    def compute(self, arrays):
        graph = self.descriptor.op.graph
        values = dict(zip(graph.inputs.values(), arrays, strict=True))
        for layer in graph.layers:
            inputs = [values[x] if x.value is None else x.value.ravel()[::-1].reshape(x.shape) for x in layer.inputs]
            values.update(zip(layer.outputs, get_backend("ref").evaluate(layer, inputs), strict=True))
        return [values[x].copy() for x in graph.outputs.values()]

    def execute_async(self, working_memory):
        get_backend("toy").ordinary_calls += 1
        results = self.compute([working_memory[handle] for handle in self.descriptor.inputs])
        for handle, result in zip(self.descriptor.outputs, results, strict=True):
            working_memory.write(handle, result)

    def direct_call(self, inputs, outputs, memory):
        wanted = {name: (x.shape, x.dtype) for name, x in zip(inputs, self.descriptor.op.inputs, strict=True)}

        def call(given):
            given = given if isinstance(given, dict) else {inputs[0]: given}
            if {name: (x.shape, x.dtype) for name, x in given.items() if type(x) is np.ndarray} != wanted:
                return None
            if len(given) != len(wanted):
                return None
            return dict(zip(outputs, self.compute([given[name] for name in inputs]), strict=True))

        return call
