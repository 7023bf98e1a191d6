"""Specialising a network for known input shapes.

Most networks become one segment. Where a shape depends on data it ends, and what it computes decides the next.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from armlet.building.tracer import NeedsData, Tracer, resolve
from armlet.errors import UnsupportedError, in_layer, malformed, unsupported_operators
from armlet.graph import Graph, Layer, Tensor
from armlet.options import Limits
from armlet.planning.planned import Pause, Progress


@dataclass(frozen=True)
class Trace:
    graph: Graph
    pause: Pause | None = None


def trace(network: Graph, progress: Progress, limits: Limits) -> Trace:
    """The core layers from where `progress` stands, up to the end or to the first that needs data."""
    net = Tracer(limits)
    net.inputs = {name: Tensor(info) for name, info in progress.infos.items()}

    def restored(entry: str | Tensor) -> Tensor:
        return net.inputs[entry] if isinstance(entry, str) else entry

    sources = _numbered(network, progress.position)
    traced = {sources[number]: restored(entry) for number, entry in progress.live.items()}
    traced |= {sources[number]: net.deferred(traced[sources[number]]) for number in progress.unrounded}
    answers = [[restored(entry) for entry in answer] for answer in progress.answers]
    refusals: list[tuple[str, str, str]] = []
    unknown: set[Tensor] = set()
    constants = _ConstantBudget(limits)
    for position in range(progress.position, len(network.layers)):
        layer = network.layers[position]
        net.answers = list(answers)
        if not unknown.isdisjoint(layer.inputs):
            unknown.update(layer.outputs)
            continue
        try:
            with in_layer(layer.name, str(layer.op.kind)), malformed("the layer"):
                net.replay(layer, traced)
                constants.add(traced[x] for x in layer.outputs)
        except UnsupportedError as error:
            refusals.append((layer.op.kind, layer.name, str(error).split("): ", 1)[-1]))
            unknown.update(layer.outputs)
        except NeedsData as need:
            if refusals:
                break
            return _pause(network, net, position, traced, answers, need.subject)
        answers = []
    if refusals:
        raise unsupported_operators(refusals)
    net.outputs = {name: resolve(tensor, traced) for name, tensor in network.outputs.items()}
    return Trace(_trimmed(net))


class _ConstantBudget:
    """Counts what folding has allocated, which a tiny file could otherwise multiply without end."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._counted: set[int] = set()
        self._total = 0

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            owner = getattr(tensor.value, "base", None)
            owner = owner if isinstance(owner, np.ndarray) else tensor.value
            if owner is not None and id(owner) not in self._counted:
                self._counted.add(id(owner))
                self._total += owner.nbytes if owner.flags.owndata else 0
                self._limits.check("arena_bytes", self._total, "the size in bytes of the folded constants")


def _numbered(network: Graph, position: int) -> list[Tensor]:
    """The tensors that are defined before a layer, in the order that `Progress` counts them."""
    return [*network.inputs.values(), *(x for layer in network.layers[:position] for x in layer.outputs)]


def _pause(
    network: Graph,
    net: Tracer,
    position: int,
    traced: dict[Tensor, Tensor],
    answers: list[list[Tensor]],
    question: Tensor | Layer,
) -> Trace:
    names = {tensor: name for name, tensor in net.inputs.items()}
    infos = {}

    def keep(tensor: Tensor) -> str:
        if tensor not in names:
            names[tensor] = f"\0{position}.{len(answers)}.{len(net.outputs)}"  # no model's own name starts so
            net.outputs[names[tensor]] = tensor
        infos[names[tensor]] = tensor.info
        return names[tensor]

    def saved(tensor: Tensor) -> str | Tensor:
        return keep(tensor) if tensor.value is None else tensor

    needed = {*network.outputs.values(), *(x for layer in network.layers[position:] for x in layer.inputs)}
    kept = {i: traced[x] for i, x in enumerate(_numbered(network, position)) if x in needed and x in traced}
    live = {i: saved(net.unrounded.get(x, x)) for i, x in kept.items()}
    unrounded = tuple(i for i, x in kept.items() if x in net.unrounded)
    progress = Progress(position, live, infos, [[saved(x) for x in answer] for answer in answers], unrounded)
    subjects = [x for x in question.inputs if x.value is None] if isinstance(question, Layer) else [question]
    pause = Pause(question, tuple(map(keep, subjects)), progress)
    return Trace(_trimmed(net), pause)


def _trimmed(net: Graph) -> Graph:
    graph = net.pruned()
    used = {*graph.outputs.values(), *(x for layer in graph.layers for x in layer.inputs)}
    return Graph({name: x for name, x in graph.inputs.items() if x in used}, graph.outputs, graph.layers)
