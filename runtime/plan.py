"""Running a graph whose shapes and backends are settled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from armlet.graph import Graph, Layer, Tensor
from armlet.memory import Lifetime, allocate, plan_arena
from armlet.options import Options
from armlet.profiling import Event, Placement
from armlet.registry import get_backend
from armlet.workload import DirectCall, QueueDescriptor, TensorHandle, WorkingMemory, Workload

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class PlannedGraph:
    """Plain data: core and precompiled layers, the backend of each, and the placement of the layers they came from."""

    graph: Graph
    backends: tuple[str, ...]
    placement: tuple[Placement, ...]


@dataclass
class Observer:
    """Watches one call."""

    events: list[Event] | None = None
    """Gains an event for each workload."""
    callback: Callable[[Layer, list[np.ndarray]], None] | None = None
    """Sees each layer's outputs, which are only valid until it returns."""


class Plan:
    """A planned graph's workloads and memory plan. Calls may overlap: each takes a working memory of its own."""

    def __init__(self, planned: PlannedGraph, options: Options) -> None:
        self.planned = planned
        graph = planned.graph
        handles: dict[Tensor, TensorHandle] = {}

        def handle(tensor: Tensor) -> TensorHandle:
            if tensor not in handles:
                handles[tensor] = TensorHandle(tensor.info, tensor.value, constant=tensor.value is not None)
            return handles[tensor]

        factories = {name: get_backend(name).create_workload_factory(options) for name in set(planned.backends)}
        self.workloads: list[Workload] = [
            factories[backend].create_workload(
                QueueDescriptor(layer.op, [*map(handle, layer.inputs)], [*map(handle, layer.outputs)], layer.name)
            )
            for layer, backend in zip(graph.layers, planned.backends, strict=True)
        ]
        self._inputs = {name: handle(tensor) for name, tensor in graph.inputs.items()}
        self._outputs = {name: handle(tensor) for name, tensor in graph.outputs.items()}
        returned = set(graph.outputs.values())
        lifetimes: dict[TensorHandle, Lifetime] = {}
        for step, layer in enumerate(graph.layers):
            for tensor in layer.outputs:
                if tensor not in returned:
                    lifetimes[handles[tensor]] = Lifetime(tensor.info.nbytes, step, step)
            for used in map(handle, layer.inputs):
                if used in lifetimes:
                    lifetimes[used] = lifetimes[used]._replace(last=step)
        self._offsets, self.arena_bytes = plan_arena(lifetimes)
        self._computed = {handles[tensor] for layer in graph.layers for tensor in layer.outputs if tensor in returned}
        self._idle: list[WorkingMemory] = []
        self.direct = self._direct_call()

    def _direct_call(self) -> DirectCall | None:
        graph = self.planned.graph
        if len(graph.layers) != 1:
            return None
        (layer,) = graph.layers
        names = {tensor: name for name, tensor in graph.inputs.items()}
        if {*layer.inputs} != {*names} or layer.outputs != tuple(graph.outputs.values()):
            return None
        return self.workloads[0].direct_call([names[x] for x in layer.inputs], list(graph.outputs))

    def _new_memory(self) -> WorkingMemory:
        arena = allocate(self.arena_bytes)
        return WorkingMemory(
            {h: np.ndarray(h.info.shape, h.info.dtype, arena, offset) for h, offset in self._offsets.items()}
        )

    def run(
        self, inputs: Mapping[str, np.ndarray], into: Arrays | None = None, observer: Observer | None = None
    ) -> Arrays:
        """The outputs, in fresh arrays or those of `into`."""
        if self.direct and not into and not observer and (outputs := self.direct(inputs)):
            return outputs
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = self._new_memory()
        into = into or {}
        for name, handle in self._inputs.items():
            memory[handle] = inputs[name]
        owners = {handle: name for name, handle in self._outputs.items() if handle in self._computed}
        for handle, name in owners.items():
            if name in into:
                memory[handle] = into[name]
        self._execute(memory, observer)
        outputs = {}
        for name, handle in self._outputs.items():
            if owners.get(handle) == name:
                outputs[name] = memory[handle]
            elif name in into:
                outputs[name] = handle.checked(into[name])
                outputs[name][...] = memory[handle]
            else:  # an input, a constant or a second name: the caller still gets an array of its own
                outputs[name] = np.array(memory[handle], order="C")
        for handle in (*self._inputs.values(), *owners):
            memory.arrays.pop(handle, None)
        self._idle.append(memory)
        return outputs

    def _execute(self, memory: WorkingMemory, observer: Observer | None) -> None:
        for workload, layer, backend in zip(
            self.workloads, self.planned.graph.layers, self.planned.backends, strict=True
        ):
            if observer and observer.events is not None:
                observer.events += workload.profile(memory, backend)
            else:
                workload.execute_async(memory)
            if observer and observer.callback:
                observer.callback(layer, [memory[handle] for handle in workload.descriptor.outputs])
