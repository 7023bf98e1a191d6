"""Compiling a model ahead of time, for this machine or another, into a .armlet file."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from armlet.backend.registry import get_backend
from armlet.errors import OptionError, within_memory
from armlet.graph import Graph, Layer, Tensor
from armlet.host.cache import replacing
from armlet.model.inputs import Shapes, resized
from armlet.model.loader import ModelSource, backend_order, open_source
from armlet.model.model import Model
from armlet.options import Limits, Options
from armlet.planning.planned import PlannedSegment
from armlet.storage.container import pack
from armlet.storage.formats import COMPILED_SUFFIX
from armlet.storage.plans import Planner, PlanStore, shipped_sections
from armlet.storage.source import Source, network_sections


def compile(
    source: ModelSource,
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    shapes: Shapes | None = None,
    examples: Iterable[Any] = (),
    backends: Sequence[str] = ("neon", "ref"),
    limits: Limits | None = None,
    signature: str | None = None,
) -> None:
    """Write the network, and its plans for `target` (a core, a board or an instruction set), to a .armlet file.

    `shapes` replaces the declared shapes of the inputs that it names. Where shapes stay open or depend on data, the
    file gets the plans that running each of `examples` needs. Any other is made when a call first needs it.
    """
    destination = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else str(path)
    if not destination.endswith(COMPILED_SUFFIX):
        raise OptionError(f"expected a file name that ends in {COMPILED_SUFFIX}, got {destination!r}")
    options = Options(backend_order(backends), target=target, limits=limits or Limits())
    with within_memory():
        network = _with_shapes(open_source(source, options, signature, use_cache=False).network(), shapes)
        recorder = _Recorder(options)
        scout = Model(Source(network), scouting_options(options), store=recorder)
        if shapes:
            network = _with_outputs(network, scout)
        for example in [examples] if isinstance(examples, dict) or hasattr(examples, "shape") else examples:
            scout.run(example)
        sections = network_sections(network, recorder.blobs, options.backends) | recorder.sections
        try:
            with replacing(destination) as file:
                file.writelines(pack(sections, recorder.blobs))
        except OSError as error:
            raise OptionError(f"cannot write {destination!r}: {error.strerror}") from error


def scouting_options(options: Options) -> Options:
    """The target's code may not run here, so the way through the segments is found without compiling anything."""
    return replace(options, backends=tuple(dict.fromkeys(["ref", *options.backends])), optimize=False, target=None)


class _Recorder(PlanStore):
    """Plans for the target each segment that the scout asks for."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self.sections: dict[str, str] = {}
        self.blobs: dict[str, memoryview] = {}
        for name in options.backends:
            get_backend(name).fingerprint(options)  # refuses an unknown target, even if nothing gets planned

    def fetch(self, key: str, position: str, options: Options, planner: Planner) -> PlannedSegment:
        shipped = replace(self._options, any_size=options.any_size)
        self.sections |= shipped_sections(key, planner(shipped), shipped, self.blobs)
        return planner(options)


def _with_shapes(network: Graph, shapes: Shapes | None) -> Graph:
    infos = resized([x.info.replace(name=name) for name, x in network.inputs.items()], shapes)
    return _redeclared(network, {network.inputs[x.name]: Tensor(x) for x in infos if x.name in (shapes or {})})


def _with_outputs(network: Graph, model: Model) -> Graph:
    """The network with the output shapes that follow from its new input shapes."""
    computed = network.producers()
    outputs = zip(network.outputs.values(), model.outputs, strict=True)
    return _redeclared(network, {x: Tensor(info) for x, info in outputs if x in computed})


def _redeclared(network: Graph, new: dict[Tensor, Tensor]) -> Graph:
    def swap(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(new.get(x, x) for x in tensors)

    return Graph(
        dict(zip(network.inputs, swap(network.inputs.values()), strict=True)),
        dict(zip(network.outputs, swap(network.outputs.values()), strict=True)),
        [Layer(layer.op, swap(layer.inputs), swap(layer.outputs), layer.name) for layer in network.layers],
        {name: replace(state, updated=new.get(state.updated, state.updated)) for name, state in network.states.items()},
        network.metadata,
    )
