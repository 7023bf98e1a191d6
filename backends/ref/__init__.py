"""The reference backend: plain NumPy, and the readable meaning of every core layer."""

import itertools
import pkgutil
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from armlet.backend.interface import Backend, Support, WorkloadFactory
from armlet.backend.workload import QueueDescriptor, WorkingMemory, Workload
from armlet.backends.ref.table import FUNCTIONS
from armlet.errors import in_layer
from armlet.graph import Layer
from armlet.graph.formulas import bound_layer, sizes_in
from armlet.ops.custom import REGISTERED, Custom
from armlet.options import Options

for _family in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")


class RefBackend(Backend):
    name = "ref"

    def supports(self, layer: Layer) -> Support:
        if isinstance(layer.op, Custom) and layer.op.name not in REGISTERED:
            return Support("no function is registered for it; see armlet.register_operator")
        return Support("" if type(layer.op) in FUNCTIONS else "it has no reference function")

    def takes_sizes(self, options: Options) -> bool:
        return True

    def create_workload_factory(self, options: Options | None = None) -> WorkloadFactory:
        return RefWorkloadFactory(self, options or Options())

    @staticmethod
    def evaluate(layer: Layer, arguments: Sequence[Any]) -> list[np.ndarray]:
        with in_layer(layer.name, layer.op.kind), np.errstate(all="ignore"):
            result = FUNCTIONS[type(layer.op)](layer.op, layer, *arguments)
            results = result if isinstance(result, list | tuple) else [result]
            return [np.asarray(array, tensor.dtype) for array, tensor in zip(results, layer.outputs, strict=True)]


class RefWorkloadFactory(WorkloadFactory):
    def __init__(self, backend: Backend, options: Options) -> None:
        super().__init__(backend, options)
        self._draws = itertools.count()  # shared, since a model's layers may have the same seed

    def build(self, descriptor: QueueDescriptor) -> Workload:
        return RefWorkload(descriptor, self._draws)


class RefWorkload(Workload):
    def __init__(self, descriptor: QueueDescriptor, draws: Iterator[int]) -> None:
        super().__init__(descriptor)
        self._layer = descriptor.as_layer()
        self._draws = draws
        self._is_general = any(sizes_in([descriptor.op, *(x.info for x in (*descriptor.inputs, *descriptor.outputs))]))

    def execute_async(self, working_memory: WorkingMemory) -> None:
        descriptor = self.descriptor
        arrays = [working_memory[handle] if descriptor.op.reads_data else np.empty(0) for handle in descriptor.inputs]
        arguments = arrays if descriptor.op.repeatable else [*arrays, next(self._draws)]
        layer = bound_layer(self._layer, working_memory.sizes) if self._is_general else self._layer
        for handle, result in zip(descriptor.outputs, RefBackend.evaluate(layer, arguments), strict=True):
            working_memory.write(handle, result)
