"""Branches, loops and variables. The reader adds the variables that a subgraph uses to its inputs and outputs."""

from collections.abc import Sequence

from armlet import ops
from armlet.building.tracer import NeedsData, Tracer
from armlet.errors import expect
from armlet.graph import Graph, Layer, Tensor
from armlet.graph.tensor import TensorInfo
from armlet.importers.imported import Imported
from armlet.importers.tflite.table import converts, integer

_UNROLLED_TRIPS = 1024
_UNROLLED_LAYERS = 8192


def _passed(net: Tracer, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
    """LiteRT copies an argument's bytes, which then mean what the subgraph's quantisation says."""
    expect(len(arguments) == len(graph.inputs), f"{len(graph.inputs)} arguments for a subgraph", len(arguments))
    pairs = zip(arguments, graph.inputs.values(), strict=True)
    return [net.reinterpret(x, taken.quantization) if x.dtype == taken.dtype else x for x, taken in pairs]


@converts("VAR_HANDLE ASSIGN_VARIABLE CALL_ONCE")
def resolved_by_the_reader(net: Tracer) -> list[Tensor]:
    """These become a graph's states, and never its layers."""
    return []


@converts("STABLEHLO_COMPOSITE", ignores="name composite_attributes composite_attributes_format version")
def call(net: Tracer, *arguments: Tensor, body: Graph) -> list[Tensor]:
    """A named operator that comes with its own definition."""
    return net.inline(body, _passed(net, body, arguments))


@converts("IF")
def branch(net: Tracer, condition: Tensor, *arguments: Tensor, then_branch: Graph, else_branch: Graph) -> list[Tensor]:
    expect(condition.info.size == 1, "a condition with one element", condition.info)
    return call(net, *arguments, body=then_branch if net.value(condition).item() else else_branch)


@converts("STABLEHLO_CASE")
def case(net: Tracer, index: Tensor, *arguments: Tensor, branches: Sequence[Graph]) -> list[Tensor]:
    """An index out of range chooses the last branch."""
    chosen = integer(net, index, "the index")
    return call(net, *arguments, body=branches[chosen if 0 <= chosen < len(branches) else -1])


@converts("WHILE")
def loop(net: Tracer, *arguments: Tensor, condition: Graph, body: Graph) -> list[Tensor]:
    """Counted trips are unrolled, so that their counter folds and their weights stay constant. The rest loop."""
    counts = len(arguments), len(body.inputs), len(body.outputs)
    expect(len(set(counts)) == 1, "as many arguments as the body has inputs and outputs", counts)
    carried, first_layer = _passed(net, body, arguments), len(net.layers)
    (running,) = call(net, *carried, body=condition)
    for _ in range(_UNROLLED_TRIPS if _holds_no_loop(body) else 0):
        if running.value is None or running.value.size != 1 or len(net.layers) - first_layer > _UNROLLED_LAYERS:
            break
        if not running.value.item():
            return carried
        trip = Tracer(net.limits)  # a tracer of its own, to throw away if the trip's shapes depend on data
        try:
            results = _passed(trip, body, trip.inline(body, carried))
            (running,) = call(trip, *results, body=condition)
        except NeedsData:
            break
        net.layers += trip.layers
        carried = results
    # What the body passes on untouched is captured instead of carried, so that a constant stays one.
    passed = zip(body.inputs.values(), body.outputs.values(), strict=True)
    changing = [position for position, (before, after) in enumerate(passed) if before is not after]
    order = changing + sorted(set(range(len(carried))) - set(changing))
    op = ops.Loop(_trip(condition, body, order, len(changing)), len(changing))
    for position, result in zip(changing, net.layer_outputs(op, running, *(carried[i] for i in order)), strict=True):
        carried[position] = result
    return carried


def _holds_no_loop(graph: Graph) -> bool:
    """Unrolling loops within loops would multiply their trips."""
    attributes = (pair for layer in graph.layers for pair in getattr(layer.op, "attributes", {}).items())
    return not any(isinstance(value, Graph) or key == "branches" for key, value in attributes)


def _trip(condition: Graph, body: Graph, order: list[int], carried: int) -> Graph:
    """The body with its variables in this order, then the condition on its results."""
    inputs, outputs, running = list(body.inputs.items()), list(body.outputs.items()), Tensor(TensorInfo(None, bool))
    test = Imported("tflite", "STABLEHLO_COMPOSITE", 1, {"body": condition})
    layers = [*body.layers, Layer(test, tuple(body.outputs.values()), (running,), "")]
    results = {"condition": running} | dict(outputs[position] for position in order[:carried])
    return Graph(dict(inputs[position] for position in order), results, layers)
