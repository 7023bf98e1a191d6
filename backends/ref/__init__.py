"""The reference backend: plain NumPy, and the readable meaning of every core layer."""

import pkgutil
from collections.abc import Sequence
from importlib import import_module

import numpy as np

from armlet.backend import Backend, Support
from armlet.backends.ref.table import FUNCTIONS
from armlet.errors import in_layer
from armlet.graph import Layer
from armlet.ops.custom import REGISTERED, Custom
from armlet.options import Options
from armlet.workload import QueueDescriptor, WorkingMemory, Workload, WorkloadFactory

for _family in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")


class RefBackend(Backend):
    name = "ref"

    def supports(self, layer: Layer) -> Support:
        if isinstance(layer.op, Custom) and layer.op.name not in REGISTERED:
            return Support("no function is registered for it; see armlet.register_operator")
        return Support("" if type(layer.op) in FUNCTIONS else "it has no reference function")

    def create_workload_factory(self, options: Options | None = None) -> WorkloadFactory:
        return RefWorkloadFactory(self, options or Options())

    @staticmethod
    def evaluate(layer: Layer, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with in_layer(layer.name, layer.op.kind), np.errstate(all="ignore"):
            result = FUNCTIONS[type(layer.op)](layer.op, layer, *arrays)
            results = result if isinstance(result, list | tuple) else [result]
            return [np.asarray(array, tensor.dtype) for array, tensor in zip(results, layer.outputs, strict=True)]


class RefWorkloadFactory(WorkloadFactory):
    def build(self, descriptor: QueueDescriptor) -> Workload:
        return RefWorkload(descriptor)


class RefWorkload(Workload):
    def __init__(self, descriptor: QueueDescriptor) -> None:
        super().__init__(descriptor)
        self._layer = descriptor.as_layer()

    def execute_async(self, working_memory: WorkingMemory) -> None:
        descriptor = self.descriptor
        arrays = [working_memory[handle] if descriptor.op.reads_data else np.empty(0) for handle in descriptor.inputs]
        for handle, result in zip(descriptor.outputs, RefBackend.evaluate(self._layer, arrays), strict=True):
            working_memory.write(handle, result)
