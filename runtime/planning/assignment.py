"""Giving each layer a backend, and letting each backend compile its runs of layers."""

from collections import Counter
from dataclasses import replace
from itertools import groupby

from armlet.backend.profiling import Placement
from armlet.backend.registry import get_backend
from armlet.errors import unsupported_operators
from armlet.graph import Graph, Layer, numbered
from armlet.options import Options
from armlet.planning.planned import PlannedGraph


def place(layers: list[Layer], options: Options) -> list[Placement]:
    """The first backend in order of preference that takes each layer, or one error for all that none takes."""
    placement, refusals = [], []
    for layer in layers:
        declined: dict[str, str] = {}
        for name in options.backends:
            if support := get_backend(name).supports(layer):
                placement.append(Placement(layer.name, layer.op.kind, name, declined))
                break
            declined[name] = support.reason
        else:
            refusals.append((layer.op.kind, layer.name, "; ".join(f"{name}: {why}" for name, why in declined.items())))
    if refusals:
        raise unsupported_operators(refusals)
    return placement


def assign_backends(graph: Graph, options: Options) -> PlannedGraph:
    uses = Counter([*(x for layer in graph.layers for x in layer.inputs), *graph.outputs.values()])
    layers: list[Layer] = []
    backends: list[str] = []
    placement: list[Placement] = []
    placed = zip(graph.layers, place(graph.layers, options), strict=True)
    for backend, group in groupby(placed, key=lambda pair: pair[1].backend):
        run, places = map(list, zip(*group, strict=True))
        if options.optimize:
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
    return PlannedGraph(Graph(graph.inputs, graph.outputs, layers), tuple(backends), tuple(placement))
