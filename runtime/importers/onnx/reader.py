"""From an ONNX file to a graph of `Imported` layers."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from armlet.errors import ModelError, OptionError, UnsupportedError, expect, malformed
from armlet.graph import Graph, Tensor
from armlet.graph.tensor import TensorInfo
from armlet.importers.onnx.dequantized import keep_blocks_narrow
from armlet.importers.onnx.lifting import lift_weights
from armlet.importers.onnx.nodes import NodeReader, Scope, Value, opset_versions
from armlet.importers.onnx.table import NEWEST_OPSET
from armlet.importers.onnx.tensors import Weights, declared_info, text
from armlet.options import Limits

_LAYOUT = " (layout)"  # ends the name of the second tensor of a sequence that is an input or an output


def read(
    data: Any,
    path: Path | None,
    limits: Limits,
    signature: str | None = None,
    external: Mapping[str, bytes] | None = None,
) -> Graph:
    """The model in a buffer. External data is looked for beside `path`, the file that it came from.

    `external` gives the content of those files by name instead. Large weights may be views of the buffers.
    """
    if signature is not None:
        raise OptionError(f"expected no signature, which only TFLite models have, got {signature!r}")
    model = onnx.ModelProto()
    structure, lifted = lift_weights(memoryview(data))
    try:
        model.ParseFromString(structure)
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError("expected an ONNX model, got a file that is truncated, damaged or of another kind") from error
    expect(model.graph.output, "an ONNX model with outputs", "a file without any: it is truncated or of another kind")
    with malformed("the ONNX model"):
        weights = Weights(path, limits, lifted, external or {})
        graph = keep_blocks_narrow(_main_graph(model, NodeReader(weights, model.functions)))
    graph.metadata["external_files"] = weights.external  # the loader takes this out, to key the cache by
    return graph


def _main_graph(model: onnx.ModelProto, reader: NodeReader) -> Graph:
    # Opsets came with version 3 of the format. They are stored after the graph, so a cut file can lack them.
    opsets = opset_versions(model.opset_import) or ({"": 1} if model.ir_version < 3 else {})
    expect(opsets, "an ONNX model that names its opsets", "one that does not: it may be truncated")
    if opsets.get("", 0) > NEWEST_OPSET:
        raise UnsupportedError(f"expected an opset up to {NEWEST_OPSET}, got {opsets['']}")
    proto, scope = model.graph, Scope(opsets)
    reader.read_initializers(proto, scope)
    overridable = {}
    for value in proto.input:
        if value.name not in scope.values:
            expect(value.type.WhichOneof("value"), f"a type for the input {text(value.name)!r}", "none")
            name, tensors = text(value.name), _declared_value(value, reader)
            scope.values[value.name] = tensors
            scope.graph.inputs.update(zip((name, name + _LAYOUT), tensors, strict=False))
        elif model.ir_version >= 4:  # before that, every initialiser had to be listed as an input
            info = scope.values[value.name][0].info
            overridable[text(value.name)] = [list(info.shape), info.dtype.name]
    declared = [_declared_value(value, reader) for value in proto.output]
    reader.read_nodes(proto.node, scope, [*proto.value_info, *proto.output])
    reader.raise_refusals()
    listed = [text(value.name) for value in proto.output]
    real_names, repeats = set(listed), {}
    for position, (value, name) in enumerate(zip(proto.output, listed, strict=True)):
        tensors = scope.find(value.name)
        if tensors[0] in reader.widened:
            raise UnsupportedError(f"expected the output {name!r} to be a tensor of a NumPy type")
        if name in scope.graph.outputs:  # a repeat gains its position, as in a TFLite model
            while name in real_names:
                name = f"{name}:{position}"
            repeats[name] = listed[position]
        if len(tensors) > 1:
            tensors[0].info = declared[position][0].info
        scope.graph.outputs.update(zip((name, name + _LAYOUT), tensors, strict=False))
    ports = scope.graph.inputs | scope.graph.outputs
    sequences = {name: name + _LAYOUT for name in ports if name + _LAYOUT in ports}
    extras = {"repeated_outputs": repeats, "overridable": overridable, "sequences": sequences}
    scope.graph.metadata = _metadata(model) | {key: entries for key, entries in extras.items() if entries}
    return scope.graph


def _declared_value(value: onnx.ValueInfoProto, reader: NodeReader) -> Value:
    kind = value.type.WhichOneof("value") or "tensor_type"
    try:
        if kind == "sequence_type" and (item := value.type.sequence_type.elem_type).HasField("tensor_type"):
            dtype = declared_info(onnx.ValueInfoProto(type=item)).dtype
            return Tensor(TensorInfo([None], dtype, name=text(value.name))), Tensor(TensorInfo([None], "int64"))
        if kind != "tensor_type":
            raise UnsupportedError(f"a model's inputs and outputs must be tensors or sequences of them, not of {kind}")
        return (Tensor(declared_info(value)),)
    except UnsupportedError as error:
        reader.refusals.append(("input or output", text(value.name), str(error)))
        return (Tensor(declared_info(onnx.ValueInfoProto())),)


def _metadata(model: onnx.ModelProto) -> dict[str, object]:
    """The fields of ONNX Runtime's ModelMetadata, under its names."""
    return {
        "format": "onnx",
        "producer_name": text(model.producer_name),
        "graph_name": text(model.graph.name),
        "graph_description": text(model.graph.doc_string),
        "domain": text(model.domain),
        "description": text(model.doc_string),
        "version": model.model_version if model.HasField("model_version") else 2**63 - 1,
        "custom_metadata_map": {text(entry.key): text(entry.value) for entry in model.metadata_props},
    }
