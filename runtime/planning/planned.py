"""What planning gives: plain data, which can be stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from armlet.backend.profiling import Placement
from armlet.graph import Graph, Layer, Tensor
from armlet.graph.tensor import TensorInfo
from armlet.host.memory import Lifetime


@dataclass(frozen=True, eq=False)
class PlannedGraph:
    """Plain data: core and precompiled layers, the backend of each, and the placement of the layers they came from."""

    graph: Graph
    backends: tuple[str, ...]
    placement: tuple[Placement, ...]


@dataclass(frozen=True, eq=False)
class Progress:
    """How far tracing has come. A name stands for an array that an earlier segment left, and a tensor is a constant."""

    position: int
    live: Mapping[int, str | Tensor]
    """The network's tensors that are still needed, counted through its inputs and then each layer's outputs."""
    infos: dict[str, TensorInfo]
    answers: list[list[str | Tensor]] = field(default_factory=list)
    unrounded: tuple[int, ...] = ()
    """Which of `live` are float16 tensors that are held as float32, since their rounding is deferred."""


@dataclass(frozen=True, eq=False)
class Pause:
    """What a segment leaves open."""

    question: Tensor | Layer
    """The tensor whose value is needed next, or the dynamic layer to run next."""
    subjects: tuple[str, ...]
    """The names among the arrays of that tensor, or of that layer's inputs that are not constant."""
    progress: Progress


@dataclass(frozen=True, eq=False)
class PlannedSegment:
    """Plain data: all that is needed to run one segment and to choose the next."""

    planned: PlannedGraph
    pause: Pause | None
    dynamic: Placement | None = None
    """Where the layer that it pauses at runs, unless that is a loop."""
    loop_body: str = ""
    """A name for that loop's body, which segments for other sizes share, and with it the body's plans."""

    @property
    def placement(self) -> tuple[Placement, ...]:
        return (*self.planned.placement, self.dynamic) if self.dynamic else self.planned.placement


def lifetimes(graph: Graph) -> dict[Tensor, Lifetime]:
    """The layers between which each intermediate tensor must be kept."""
    returned = set(graph.outputs.values())
    spans: dict[Tensor, Lifetime] = {}
    for step, layer in enumerate(graph.layers):
        spans.update({x: Lifetime(x.info.nbytes, step, step) for x in layer.outputs if x not in returned})
        spans.update({x: spans[x]._replace(last=step) for x in layer.inputs if x in spans})
    return spans
