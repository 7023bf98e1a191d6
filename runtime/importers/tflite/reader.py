"""From the bytes of a TFLite model to a graph of `Imported` layers."""

from pathlib import Path
from typing import Any

from armlet.errors import OptionError, expect
from armlet.graph import Graph
from armlet.importers.tflite.records import Parser, Record, text
from armlet.importers.tflite.subgraphs import Subgraphs
from armlet.importers.tflite.tensors import details, item
from armlet.options import Limits

_SCHEMA_VERSION = 3


def read(data: Any, path: Path | None, limits: Limits, signature: str | None = None) -> Graph:
    """The first subgraph under its tensors' names or, given a `signature`, that one under the signature's names.

    Weights are views of `data`, which is any buffer. The graph's metadata holds:

    - "tensors": the name, index, shape, shape_signature, dtype, scales, zero_points and quantized_dimension of each
      tensor of the subgraph
    - "inputs" and "outputs": the index among those of each of the graph's inputs and outputs, by name
    - "signatures": for each signature's key, its "subgraph", and its "inputs" and "outputs" in the same form
    """
    parser = Parser(data)
    model = parser.model()
    expect(model["version"] == _SCHEMA_VERSION, f"version {_SCHEMA_VERSION} of TFLite's schema", model["version"])
    signatures = {text(entry["signature_key"]): _signature(entry) for entry in model["signature_defs"]}
    if signature is None:
        first = item(model["subgraphs"], 0, "subgraph")
        entry: Record = {
            "subgraph": 0,
            "inputs": _named(parser, first, "inputs"),
            "outputs": _named(parser, first, "outputs"),
        }
    elif isinstance(signature, str) and signature in signatures:
        entry = signatures[signature]
    else:
        raise OptionError(f"expected one of the model's signatures {list(signatures)}, got {signature!r}")
    graph = Subgraphs(parser, model, limits).main(entry["subgraph"], entry["inputs"], entry["outputs"])
    graph.metadata = {
        "format": "tflite",
        "tensors": [details(x, index) for index, x in enumerate(model["subgraphs"][entry["subgraph"]]["tensors"])],
        "inputs": entry["inputs"],
        "outputs": entry["outputs"],
        "signatures": signatures,
        "subgraphs": len(model["subgraphs"]),
    }
    return graph


def _signature(entry: Record) -> Record:
    """LiteRT lists a signature's names in sorted order."""
    sides = {
        side: dict(sorted((text(x["name"]), x["tensor_index"]) for x in entry[side])) for side in ("inputs", "outputs")
    }
    return {"subgraph": entry["subgraph_index"], **sides}


def _named(parser: Parser, subgraph: Record, side: str) -> dict[str, int]:
    """A name that is taken already gains its position."""
    indices: dict[str, int] = {}
    for position, index in enumerate(subgraph[side].tolist()):
        name = text(item(subgraph["tensors"], index, "tensor")["name"])
        while name in indices:
            name = f"{name}:{position}"
        parser.spend(len(name))
        indices[name] = index
    return indices
