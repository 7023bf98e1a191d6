"""Lowering a whole graph: deciding what is fused and where tensors live, and then going through its layers."""

from collections.abc import Iterable

from armlet.backends.neon.lowering.context import Context
from armlet.backends.neon.lowering.destinations import find_destinations
from armlet.backends.neon.lowering.mapping import copy, finish
from armlet.backends.neon.lowering.signs import with_preferred_sign
from armlet.backends.neon.lowering.table import LOWERINGS, TRAITS
from armlet.backends.neon.lowering.tabulation import only_variable, tabulate
from armlet.backends.neon.lowering.terms import Lazy, Term, load, ordered
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.program import FIRST_TENSOR, SLOT_BITS
from armlet.backends.neon.targets import Target
from armlet.errors import LimitError
from armlet.graph import Graph, Layer, Tensor
from armlet.options import Options

_MOST_FUSED = 16
_LONG_CHAIN = 16


def lower(graph: Graph, target: Target, options: Options) -> Context:
    count, most = len(graph.inputs) + len(graph.outputs), (1 << SLOT_BITS) - FIRST_TENSOR
    if count > most:
        raise LimitError(f"expected at most {most:,} inputs and outputs for a run of layers on neon, got {count:,}")
    graph = with_preferred_sign(graph, target)
    context = Context(graph, target, options)
    tensors = [*graph.inputs.values(), *graph.outputs.values()]
    external = [View.new(x.shape, x.dtype, FIRST_TENSOR + slot) for slot, x in enumerate(tensors)]
    context.views.update(zip(graph.inputs.values(), external, strict=False))
    outputs = list(zip(graph.outputs.values(), external[len(graph.inputs) :], strict=True))
    context.destinations.update(outputs)
    find_destinations(context)
    groups = _fuse(context)
    deferred = {layer.outputs[0] for layer in graph.layers if groups[layer][-1] is not layer}
    lower_layers(context, [(layer, groups[layer]) for layer in graph.layers], deferred)
    producers = graph.producers()
    for tensor, view in outputs:
        context.layers = (producers[tensor],) if tensor in producers else ()
        copy(context, context.view(tensor), view)
    context.lazy.clear()  # these refer back to the context, and a cycle would keep all the packed weights
    return context


def lower_layers(context: Context, layers: Iterable[tuple[Layer, tuple[Layer, ...]]], deferred: set[Tensor]) -> None:
    """Each layer comes with those that its steps stand for. A `deferred` output is left for its readers to compute."""
    for layer, context.layers in layers:
        if not any(x.info.size for x in layer.outputs):
            context.views.update({x: View.new(x.shape, x.dtype) for x in layer.outputs})
        elif (value := LOWERINGS[type(layer.op)](context, layer.op, layer)) is None:
            continue
        elif layer.outputs[0] in deferred:
            context.lazy[layer.outputs[0]] = value
        else:
            finish(context, layer.outputs[0], _as_table(context, value) or value)


def _as_table(context: Context, value: Lazy) -> Lazy | None:
    """A long chain from one byte to another is quicker to look up."""
    layers = context.layers
    if len(ordered(value if isinstance(value, Term) else value.term)) < _LONG_CHAIN:
        return None
    x = (
        only_variable(layers)
        if all(TRAITS[type(layer.op)].role(layer.op, layer) == "member" for layer in layers)
        else None
    )
    if x is None or x.dtype.itemsize > 1 or layers[-1].outputs[0].dtype.name not in ("int8", "uint8"):
        return None
    return load(context.view(x)).look_up(tabulate(layers, x)[1])


def _fuse(context: Context) -> dict[Layer, tuple[Layer, ...]]:
    """The layers that share a kernel with each layer, in order. Only the last one's output reaches memory."""
    graph = context.graph
    consumers, returned = graph.consumers(), set(graph.outputs.values())
    roles = {layer: TRAITS[type(layer.op)].role(layer.op, layer) for layer in graph.layers}
    groups: dict[Layer, list[Layer]] = {}
    for layer in reversed(graph.layers):
        output, readers = layer.outputs[0], consumers[layer.outputs[0]]
        groups[layer] = [layer]
        if not roles[layer] or not readers or any(roles[reader] != "member" for reader in readers):
            continue
        group = groups[readers[0]]
        if output in returned or any(groups[reader] is not group for reader in readers):
            context.notes[layer] = "not fused: its output is needed elsewhere too"
        elif output.shape != group[0].outputs[0].shape:
            context.notes[layer] = "not fused: its output is broadcast"
        elif len(group) == _MOST_FUSED or (roles[layer] == "leader" and any(roles[x] == "leader" for x in group)):
            context.notes[layer] = "not fused: its reader's kernel is full"
        else:
            group.append(layer)
            groups[layer] = group
    for layer, group in groups.items():
        if len(group) > 1:
            leader = next((x for x in group if roles[x] == "leader"), group[-1])
            context.notes[layer] = (
                f"one kernel for {len(group)} layers" if layer is leader else f"fused into {leader.name!r}"
            )
    return {layer: tuple(reversed(group)) for layer, group in groups.items()}
