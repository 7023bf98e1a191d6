"""A loaded network."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from armlet.errors import InputError
from armlet.executable import Executable, Stage
from armlet.graph import Graph, Layer
from armlet.options import Options
from armlet.plan import Arrays, Observer
from armlet.profiling import Event, Placement
from armlet.tensor import TensorInfo
from armlet.workload import DirectCall

_STATE = "\0state "


class Model:
    def __init__(self, network: Graph, options: Options) -> None:
        self.options = options
        self.metadata = network.metadata
        self.inputs: list[TensorInfo] = [x.info.replace(name=name) for name, x in network.inputs.items()]
        self.outputs: list[TensorInfo] = [x.info.replace(name=name) for name, x in network.outputs.items()]
        states = {_STATE + name: state for name, state in network.states.items()}
        stateless = Graph(
            network.inputs | {name: state.current for name, state in states.items()},
            network.outputs | {name: state.updated for name, state in states.items()},
            network.layers,
        ).pruned()
        infos = {name: x.info for name, x in stateless.inputs.items()}
        self._executable = Executable(lambda: stateless, infos, options)
        self._initial_state = {name: state.initial for name, state in states.items()}
        self._state = self._initial_state
        self._state_lock = threading.Lock()
        self._direct: DirectCall | None = None
        self._path: list[Stage] = []
        if not any(info.is_open for info in infos.values()):
            self._path = [self._executable.first_stage(tuple(info.shape for info in infos.values()))]

    @property
    def placement(self) -> list[Placement]:
        """For each layer of the latest plan: its backend, and why an earlier choice declined it."""
        return [entry for stage in self._path for entry in stage.placement]

    def run(self, inputs: Any) -> Arrays:
        """Run on a dict of arrays, or on the only input. The outputs are fresh arrays, in the model's order."""
        direct = self._direct
        return (direct and direct(inputs)) or self._run(inputs, self._executable, None)

    def profile(self, inputs: Any) -> list[Event]:
        """Run once, and give an event for each workload."""
        events: list[Event] = []
        self._run(inputs, self._executable, Observer(events=events))
        return events

    def debug(self, inputs: Any, callback: Callable[[Layer, list[np.ndarray]], None]) -> Arrays:
        """Run each layer on its own, without rewrites, and show the callback its outputs."""
        plain = Executable(self._executable.network, self._executable.inputs, replace(self.options, optimize=False))
        return self._run(inputs, plain, Observer(callback=callback))

    def reset_state(self) -> None:
        self._state = self._initial_state

    def _run(self, inputs: Any, executable: Executable, observer: Observer | None) -> Arrays:
        arrays = self._accept(inputs)
        if not self._initial_state:
            outputs, path = executable.run(arrays, None, observer)
        else:
            with self._state_lock:
                outputs, path = executable.run(arrays | self._state, None, observer)
                self._state = {name: outputs.pop(name) for name in self._state}
        if executable is self._executable:
            self._path = path
            if len(path) == 1 and len(path[0].plan.planned.graph.inputs) == len(self.inputs) and not self._state:
                self._direct = path[0].plan.direct
        return outputs

    def _accept(self, inputs: Any) -> Arrays:
        names = [info.name for info in self.inputs]
        if not isinstance(inputs, Mapping):
            inputs = dict.fromkeys(names[:1], inputs)
        if inputs.keys() != set(names):
            raise InputError(f"expected the inputs {names}, got {list(inputs)}")
        arrays = {}
        for info in self.inputs:
            array = np.asarray(inputs[info.name], order="C")
            fits = not info.ranked or (
                array.ndim == info.rank
                and all(n == m for n, m in zip(info.signature, array.shape, strict=True) if isinstance(n, int))
            )
            if not fits or array.dtype != info.dtype:
                raise InputError(f"input {info.name!r}: expected {info}, got {array.dtype}{list(array.shape)}")
            arrays[info.name] = array
        return arrays
