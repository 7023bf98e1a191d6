"""Branches, loops and variables. The reader adds the variables that a subgraph uses to its inputs and outputs."""

from armlet import ops
from armlet.errors import expect
from armlet.graph import Graph, Layer, Tensor
from armlet.importers.tflite.table import converts
from armlet.tensor import TensorInfo
from armlet.tracer import NeedsData, Tracer

_UNROLLED_TRIPS = 1024
_UNROLLED_LAYERS = 8192


@converts("VAR_HANDLE ASSIGN_VARIABLE CALL_ONCE")
def resolved_by_the_reader(net: Tracer) -> list[Tensor]:
    """These become a graph's states, and never its layers."""
    return []


@converts("STABLEHLO_COMPOSITE", ignores="name composite_attributes composite_attributes_format version")
def call(net: Tracer, *arguments: Tensor, body: Graph) -> list[Tensor]:
    """A named operator that comes with its own definition."""
    return net.inline(body, arguments)


@converts("IF")
def branch(net: Tracer, condition: Tensor, *arguments: Tensor, then_branch: Graph, else_branch: Graph) -> list[Tensor]:
    return net.layer_outputs(ops.If(then_branch, else_branch), condition, *arguments)


@converts("WHILE")
def loop(net: Tracer, *arguments: Tensor, condition: Graph, body: Graph) -> list[Tensor]:
    """Counted trips are unrolled, so that their counter folds and their weights stay constant. The rest loop."""
    expect(len(arguments) == len(body.outputs), f"{len(body.outputs)} loop variables", len(arguments))
    carried, first_layer = list(arguments), len(net.layers)
    (running,) = net.inline(condition, carried)
    for _ in range(_UNROLLED_TRIPS if _holds_no_loop(body) else 0):
        if running.value is None or running.value.size != 1 or len(net.layers) - first_layer > _UNROLLED_LAYERS:
            break
        if not running.value.item():
            return carried
        trip = Tracer(net.limits)  # a tracer of its own, to throw away if the trip's shapes depend on data
        try:
            results = trip.inline(body, carried)
            (running,) = trip.inline(condition, results)
        except NeedsData:
            break
        net.layers += trip.layers
        carried = results
    return net.layer_outputs(ops.Loop(_trip(condition, body), len(carried)), running, *carried)


def _holds_no_loop(graph: Graph) -> bool:
    """Unrolling loops within loops would multiply their trips."""
    attributes = (value for layer in graph.layers for value in getattr(layer.op, "attributes", {}).values())
    return not any(isinstance(value, Graph) for value in attributes)


def _trip(condition: Graph, body: Graph) -> Graph:
    """The body, then the condition on its results."""
    running = Tensor(TensorInfo(None, bool))
    test = ops.Imported("tflite", "STABLEHLO_COMPOSITE", 1, {"body": condition})
    layers = [*body.layers, Layer(test, tuple(body.outputs.values()), (running,), "")]
    return Graph(body.inputs, {"condition": running, **body.outputs}, layers)
