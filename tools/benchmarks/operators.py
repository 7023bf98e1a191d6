"""Single operators through the public workload interface, beside NumPy and ONNX Runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from armlet import Options, QueueDescriptor, TensorHandle, get_backend, ops
from armlet.tools import peers
from armlet.tools.benchmarks.cases import Case, Node
from armlet.tools.benchmarks.timing import Latency, sample, take_turns

_OPSET, _IR_VERSION = 21, 10
_BANDWIDTH_SIZES = (4 << 20, 128 << 20)
"""That of the large cases' inputs, which a big cache may hold, and one that none does."""


@dataclass(frozen=True)
class Measurement:
    shape: str
    latency: dict[str, Latency]
    traffic_bytes: int
    """The bytes that the operator has to read and write."""
    multiply_adds: int


def descriptor_of(case: Case) -> QueueDescriptor:
    inputs = [x if isinstance(x, TensorHandle) else TensorHandle.wrap(x) for x in case.inputs]
    outputs = case.op.output_infos([handle.info for handle in inputs], case.like)
    return QueueDescriptor(case.op, inputs, [TensorHandle(info) for info in outputs])


def contenders(
    case: Case, descriptor: QueueDescriptor, backend: str, threads: int, oracle: bool = False
) -> dict[str, Callable[[Any], Any]]:
    """A call for each engine that has the operator. Armlet's leaves its result in the descriptor's outputs.

    With `oracle`, the peer is set up to be right on any CPU, instead of as users run it.
    """
    workload = get_backend(backend).create_workload_factory(Options(threads=threads)).create_workload(descriptor)
    calls: dict[str, Callable[[Any], Any]] = {"armlet": lambda _: workload.execute()}
    if numpy := case.numpy:
        arrays = [handle.array for handle in descriptor.inputs]
        calls["numpy"] = lambda _: numpy(*arrays)
    if case.node and "onnxruntime" in peers.installed_peers():
        model, feed = _single_node_model(case.node)
        run = peers.onnxruntime(model, threads, oracle=oracle)
        calls["onnxruntime"] = lambda _: run(feed)["output"]
    return calls


def _single_node_model(node: Node) -> tuple[bytes, peers.Arrays]:
    from onnx import ValueInfoProto, helper, numpy_helper

    arrays = {f"input{position}": np.asarray(array, order="C") for position, array in enumerate(node.inputs)}
    feed = dict(list(arrays.items())[: node.variable_inputs])
    domain, _, operator = node.operator.rpartition(".")
    graph = helper.make_graph(
        [helper.make_node(operator, list(arrays), node.outputs, domain=domain, **node.attributes)],
        operator,
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feed.items()],
        [ValueInfoProto(name="output")],
        [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feed],
    )
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString(), feed


def measure_operator(case: Case, backend: str, threads: int, seconds: float) -> Measurement:
    descriptor = descriptor_of(case)
    calls = contenders(case, descriptor, backend, threads)
    for call in calls.values():
        call(None)
    latency = take_turns({name: partial(sample, call, [None]) for name, call in calls.items()}, seconds, threads)
    inputs, outputs = ([handle.info for handle in side] for side in (descriptor.inputs, descriptor.outputs))
    read, written = (sum(info.nbytes for info in side) for side in (inputs, outputs))
    if isinstance(case.op, ops.StridedSlice | ops.Gather | ops.GatherND) or not case.op.reads_data:
        read = min(read, written)
    shape = "x".join(map(str, inputs[0].shape))
    return Measurement(shape, latency, read + written, case.op.multiply_adds(inputs, outputs))


def memory_bandwidth(seconds: float) -> list[dict[str, float]]:
    """One core's bytes a second, at each of two sizes. A copy counts what it reads and what it writes."""
    rows = []
    for nbytes in _BANDWIDTH_SIZES:
        source, copy = np.ones((2, nbytes), np.uint8)
        calls: dict[str, Callable[[Any], Any]] = {"read": np.max, "copy": partial(np.copyto, copy)}
        latency = take_turns({name: partial(sample, call, [source]) for name, call in calls.items()}, seconds, 1)
        read, copied = (nbytes / latency[name].median_seconds for name in calls)
        rows.append({"array_bytes": nbytes, "read": read, "copy": 2 * copied})
    return rows
