"""What a backend provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from armlet.graph import Graph, Layer
from armlet.ops.base import Op
from armlet.options import Options
from armlet.tensor import TensorInfo
from armlet.workload import WorkloadFactory


@dataclass(frozen=True)
class Support:
    """A backend's verdict on a layer: true, or false with a reason."""

    reason: str = ""

    def __bool__(self) -> bool:
        return not self.reason


@dataclass(frozen=True, eq=False)
class Precompiled(Op):
    """A backend's own form of a run of layers. Subclasses hold plain data only, so that a plan can be stored.

    One that has working memory of its own gives the size as `arena_bytes`.
    """

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    fusion: tuple[str, ...]
    """For each layer that it replaces, a note on how it was merged with others."""

    def __post_init__(self) -> None:
        """The fields stay as given: converting them as other descriptors do would copy memory-mapped weights."""

    def infer(self, *inputs: TensorInfo) -> tuple[TensorInfo, ...]:
        return self.outputs


class Backend(ABC):
    name: str

    @abstractmethod
    def supports(self, layer: Layer) -> Support:
        """Whether a valid core layer can run here. If so, creating its workload succeeds."""

    @abstractmethod
    def create_workload_factory(self, options: Options | None = None) -> WorkloadFactory: ...

    def precompile(self, graph: Graph, options: Options) -> Precompiled | None:
        """One layer to replace a run of supported layers. None leaves a workload for each."""
        return None

    def fingerprint(self, options: Options) -> str:
        """Text that changes whenever `precompile` would give something else, here, with these options."""
        return self.name

    def can_run(self, fingerprint: str) -> bool:
        """Whether this machine can run what `precompile` made elsewhere under that fingerprint."""
        return fingerprint == self.name
