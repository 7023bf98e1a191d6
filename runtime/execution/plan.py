"""Running a graph whose shapes and backends are settled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from armlet.backend.profiling import Event
from armlet.backend.registry import get_backend
from armlet.backend.workload import DirectCall, QueueDescriptor, TensorHandle, WorkingMemory, Workload
from armlet.errors import InputError
from armlet.graph import Layer, Tensor
from armlet.host.memory import allocate, plan_arena
from armlet.host.stopping import check_stop
from armlet.options import Options
from armlet.planning.planned import PlannedGraph, lifetimes

Arrays = dict[str, np.ndarray]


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
                handles[tensor] = TensorHandle.of(tensor)
            return handles[tensor]

        factories = {name: get_backend(name).create_workload_factory(options) for name in set(planned.backends)}
        self.workloads: list[Workload] = [
            factories[backend].create_workload(
                QueueDescriptor(layer.op, [*map(handle, layer.inputs)], [*map(handle, layer.outputs)], layer.name)
            )
            for layer, backend in zip(graph.layers, planned.backends, strict=True)
        ]
        used = {*handles, *graph.outputs.values()}
        self.inputs = {name: handle(tensor) for name, tensor in graph.inputs.items() if tensor in used}
        """The inputs that are read. `direct` takes these and no others."""
        self._outputs = {name: handle(tensor) for name, tensor in graph.outputs.items()}
        computed = {handles[tensor] for layer in graph.layers for tensor in layer.outputs}
        self._owners = {handle: name for name, handle in reversed(self._outputs.items()) if handle in computed}
        """The output that a layer writes each result to. Any other output is a copy."""
        self._offsets, self._own_arena_bytes = plan_arena({handles[x]: span for x, span in lifetimes(graph).items()})
        inner = sum(getattr(layer.op, "arena_bytes", 0) for layer in graph.layers)
        self.arena_bytes = self._own_arena_bytes + inner
        options.limits.check("arena_bytes", self.arena_bytes, "the working memory of one call, in bytes,")
        self._idle: list[WorkingMemory] = []
        self.direct: DirectCall | None = None
        self.is_awake = False

    def wake(self) -> None:
        """Set aside the working memory for `direct`."""
        self.direct, self.is_awake = self._direct_call(), True

    def sleep(self) -> None:
        """Let go of all working memory. Calls in flight keep theirs."""
        self.direct, self.is_awake, self._idle = None, False, []

    @property
    def weight_bytes(self) -> int:
        layers = self.planned.graph.layers
        constants = [x.value for x in {x for layer in layers for x in layer.inputs}]
        return _array_bytes([constants, [layer.op for layer in layers]])

    def _direct_call(self) -> DirectCall | None:
        if len(self.workloads) != 1:
            return None
        descriptor, owners, outputs = self.workloads[0].descriptor, self._owners, self._outputs
        names = {handle: name for name, handle in self.inputs.items()}
        known = all(handle in owners or handle.constant for handle in outputs.values())
        if not known or [*descriptor.inputs] != [*dict.fromkeys(descriptor.inputs)] or {*descriptor.inputs} != {*names}:
            return None
        if {*descriptor.outputs} != {*owners}:
            return None
        written = [owners[handle] for handle in descriptor.outputs]
        direct = self.workloads[0].direct_call([names[handle] for handle in descriptor.inputs], written)
        if direct is None or written == list(outputs):
            return direct
        layout = [(name, owners.get(handle), handle) for name, handle in outputs.items()]

        def with_copies(inputs: Any) -> Arrays | None:
            results = direct(inputs)
            return results and {
                name: results[name] if owner == name else (handle.array if owner is None else results[owner]).copy()
                for name, owner, handle in layout
            }

        return with_copies

    def _new_memory(self) -> WorkingMemory:
        arena = allocate(self._own_arena_bytes)
        return WorkingMemory(
            {h: np.ndarray(h.info.shape, h.info.dtype, arena, offset) for h, offset in self._offsets.items()}
        )

    def run(
        self, inputs: Mapping[str, np.ndarray], into: Arrays | None = None, observer: Observer | None = None
    ) -> Arrays:
        """The outputs, in fresh arrays or those of `into`, which must not overlap the inputs."""
        check_stop()
        direct, idle = self.direct, self._idle
        if direct and not into and not observer and (outputs := direct({x: inputs[x] for x in self.inputs})):
            return outputs
        into = into or {}
        for name, array in into.items():
            info = self._outputs[name].info
            if (array.shape, array.dtype) != (info.shape, info.dtype):
                raise InputError(f"output {name!r}: expected an array of {info}, got {array.dtype}{list(array.shape)}")
        try:
            memory = idle.pop()
        except IndexError:
            memory = self._new_memory()
        for name, handle in self.inputs.items():
            memory[handle] = inputs[name]
        for handle, name in self._owners.items():
            if name in into:
                memory[handle] = into[name]
        self._execute(memory, observer)
        outputs = {}
        for name, handle in self._outputs.items():
            if self._owners.get(handle) == name:
                outputs[name] = memory[handle]
            elif name in into:
                outputs[name] = into[name]
                outputs[name][...] = memory[handle]
            else:  # an input, a constant or a second name: the caller still gets an array of its own
                outputs[name] = np.array(memory[handle], order="C")
        for handle in (*self.inputs.values(), *self._owners):
            memory.arrays.pop(handle, None)
        idle.append(memory)
        return outputs

    def _execute(self, memory: WorkingMemory, observer: Observer | None) -> None:
        for workload, layer, backend in zip(
            self.workloads, self.planned.graph.layers, self.planned.backends, strict=True
        ):
            check_stop()
            if observer and observer.events is not None:
                observer.events += workload.profile(memory, backend)
            else:
                workload.execute_async(memory)
            if observer and observer.callback:
                observer.callback(layer, [memory[handle] for handle in workload.descriptor.outputs])


def _array_bytes(value: Any) -> int:
    """The size of the arrays anywhere in some plain data."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if is_dataclass(value):
        value = [getattr(value, each.name) for each in fields(value)]
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_array_bytes, value)) if isinstance(value, list | tuple) else 0
