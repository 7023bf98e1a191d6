"""Repeating a call with next to no Python, when the backend runs its whole plan as one `DirectCall`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from armlet.backend.workload import DirectCall
from armlet.execution.executable import Bound
from armlet.execution.plan import Arrays
from armlet.host.forking import Locked
from armlet.host.memory import Arena

_SETTING_BYTES = 256


class ModelMemory(Locked):
    """One stream of calls to a model, with a state of its own. Calls that share a state take turns."""

    def __init__(self, initial: Arrays) -> None:
        super().__init__()
        self.initial = initial
        self.state = initial
        """Replaced whole by each call that succeeds. No array that a caller may hold is ever written."""

    def reset_state(self) -> None:
        with self.lock:
            self.state = self.initial


def repeat_call(bound: Bound, arrays: Arrays, inputs: Sequence[str], arena: Arena) -> DirectCall | None:
    """A call for inputs like those that a plan has just served, which gives None for any others. It keeps the arena.

    Small inputs that the plan depends on, such as a sample rate, must be the same.
    """
    settings, passed = bound.variant.conditions.example.data.keys(), list(bound.plan.inputs)
    if sum(arrays[name].nbytes for name in settings) > _SETTING_BYTES:
        return None
    direct = bound.plan.direct_call(bound.sizes, arena)
    if direct is None or (not settings and len(passed) == len(inputs)):
        return direct
    guards = [
        (name, arrays[name].dtype, arrays[name].shape, arrays[name].tobytes() if name in settings else None)
        for name in inputs
        if name in settings or name not in passed
    ]
    count, ndarray = len(inputs), np.ndarray

    def call(given: Any) -> Arrays | None:
        if type(given) is not dict or len(given) != count:
            return None
        feed = {}
        try:
            for name, dtype, shape, data in guards:
                x = given[name]
                if type(x) is not ndarray or x.shape != shape or x.dtype != dtype or (data and x.tobytes() != data):
                    return None
            for name in passed:
                feed[name] = given[name]
        except KeyError:
            return None
        return direct(feed)

    return call


def with_state(direct: DirectCall, inputs: Sequence[str]) -> Callable[[ModelMemory, Any], Arrays | None]:
    """A call that adds a stream's state to the inputs, and takes the next state from the outputs."""
    count, only = len(inputs), inputs[0] if len(inputs) == 1 else None

    def call(memory: ModelMemory, given: Any) -> Arrays | None:
        if type(given) is not dict:
            given = {only: given}
        if len(given) != count:
            return None
        with memory.lock:
            state = memory.state
            outputs = direct({**given, **state})
            if outputs is not None:
                following = {}
                for name in state:
                    following[name] = outputs.pop(name)
                memory.state = following
            return outputs

    return call
