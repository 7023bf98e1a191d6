"""The queue descriptor that users make, which takes layers that are defined by other layers too."""

from collections.abc import Sequence
from dataclasses import replace

from armlet import ops
from armlet.backend import workload
from armlet.backend.workload import WorkingMemory, Workload
from armlet.building.tracer import infer_outputs
from armlet.execution.executable import Executable
from armlet.graph import Graph, numbered
from armlet.graph.tensor import TensorInfo
from armlet.host.memory import contiguous
from armlet.options import Options


class QueueDescriptor(workload.QueueDescriptor):
    """A layer bound to storage. One descriptor runs unchanged on any backend that supports it."""

    def inferred_outputs(self, declared: Sequence[TensorInfo]) -> list[TensorInfo]:
        if isinstance(self.op, ops.Composite):
            return infer_outputs(self.op, self.as_layer().inputs, declared, self.name)
        return super().inferred_outputs(declared)

    def decomposed(self, backend: str, options: Options) -> Workload | None:
        return GraphWorkload(self, backend, options) if isinstance(self.op, ops.Composite) else None


class GraphWorkload(Workload):
    """A composite layer, run as the layers that define it, all on one backend."""

    def __init__(self, descriptor: QueueDescriptor, backend: str, options: Options) -> None:
        super().__init__(descriptor)
        layer = descriptor.as_layer()
        variable = {x: handle for x, handle in zip(layer.inputs, descriptor.inputs, strict=True) if x.value is None}
        graph = Graph(numbered(variable), numbered(layer.outputs), [layer])
        self._inputs = dict(zip(graph.inputs, variable.values(), strict=True))
        infos = {name: x.info for name, x in graph.inputs.items()}
        self._executable = Executable(lambda: graph, infos, replace(options, backends=(backend,)))
        self._executable.prepare({name: info.shape for name, info in infos.items()})

    def execute_async(self, working_memory: WorkingMemory) -> None:
        arrays = {name: contiguous(working_memory[x]) for name, x in self._inputs.items()}
        results, _ = self._executable.run(arrays)
        for handle, result in zip(self.descriptor.outputs, results.values(), strict=True):
            working_memory.write(handle, result)
