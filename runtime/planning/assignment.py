"""Giving each layer a backend, and letting each backend compile its runs of layers."""

from collections import Counter
from dataclasses import replace
from itertools import groupby

from armlet.backend.profiling import Placement
from armlet.backend.registry import get_backend
from armlet.errors import unsupported_operators
from armlet.graph import Graph, Layer, Tensor, numbered
from armlet.graph.arena import Lifetime, plan_arena
from armlet.ops.nested import Nested
from armlet.options import Options
from armlet.planning.planned import RUNTIME, PlannedGraph


def _placed(layer: Layer, options: Options) -> Placement:
    """The first backend in order of preference that takes a layer, or none, as "".

    A nested layer goes whole to the first backend or not at all, so that one layer in it cannot take the others along.
    """
    is_nested, declined = isinstance(layer.op, Nested), dict[str, str]()
    for name in options.backends[: int(options.optimize)] if is_nested else options.backends:
        if support := get_backend(name).supports(layer):
            return Placement(layer.name, layer.op.kind, name, declined)
        declined[name] = support.reason
    return Placement(layer.name, layer.op.kind, RUNTIME if is_nested else "", declined)


def place(layers: list[Layer], options: Options) -> list[Placement]:
    """Each layer's backend, or one error for all that none takes."""
    placement = [_placed(layer, options) for layer in layers]
    if refused := [entry for entry in placement if not entry.backend]:
        reasons = ("; ".join(f"{name}: {why}" for name, why in entry.declined.items()) for entry in refused)
        raise unsupported_operators((x.operator, x.layer, why) for x, why in zip(refused, reasons, strict=True))
    return placement


def assign_backends(graph: Graph, options: Options) -> PlannedGraph:
    uses = Counter([*(x for layer in graph.layers for x in layer.inputs), *graph.outputs.values()])
    layers: list[Layer] = []
    backends: list[str] = []
    placement: list[Placement] = []
    inner: dict[Layer, tuple[PlannedGraph, ...]] = {}
    placed = zip(graph.layers, place(graph.layers, options), strict=True)
    for backend, group in groupby(placed, key=lambda pair: pair[1].backend):
        run, places = map(list, zip(*group, strict=True))
        if backend == RUNTIME:
            inner |= {x: tuple(assign_backends(part, options) for part in x.op.graphs) for x in run}  # type: ignore[attr-defined]
        elif options.optimize:
            inside = Counter(x for layer in run for x in layer.inputs)
            made = dict.fromkeys(x for layer in run for x in layer.outputs)
            inputs = tuple(x for x in inside if x not in made and x.value is None)
            needed = (x for x in made if uses[x] > inside[x])
            outputs = tuple(dict.fromkeys([*(x for x in graph.outputs.values() if x in made), *needed]))
            part = Graph(numbered(inputs), numbered(outputs), run)
            if compiled := get_backend(backend).precompile(part, options):
                places = [replace(old, fusion=note) for old, note in zip(places, compiled.fusion, strict=True)]
                run = [Layer(compiled, inputs, outputs, run[0].name)]
        layers += run
        backends += [backend] * len(run)
        placement += places
    graph = Graph(graph.inputs, graph.outputs, layers)
    return PlannedGraph(graph, tuple(backends), tuple(placement), *plan_arena(lifetimes(graph)), inner)


def lifetimes(graph: Graph) -> dict[Tensor, Lifetime]:
    """The layers between which each intermediate tensor must be kept."""
    returned = set(graph.outputs.values())
    spans: dict[Tensor, Lifetime] = {}
    for step, layer in enumerate(graph.layers):
        spans.update({x: Lifetime(x.info.nbytes, step, step) for x in layer.outputs if x not in returned})
        spans.update({x: spans[x]._replace(last=step) for x in layer.inputs if x in spans})
    return spans
