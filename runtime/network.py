"""The builder that users write networks with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from armlet.builder import Builder
from armlet.errors import ArmletError, expect, in_layer
from armlet.graph import Layer, State, Tensor
from armlet.ops.base import Op
from armlet.tensor import OPEN, Quantization, TensorInfo
from armlet.tracer import infer_outputs

# Shape rules work on numbers, so an open extent is tried at two sizes with many divisors: what differs stays open.
_TRIAL_SIZES = (240, 480)


class Network(Builder):
    """A model under construction. Each layer is checked as it is added, as far as its input shapes are known."""

    def input(
        self,
        name: str,
        shape: Iterable[int | str | None],
        dtype: DTypeLike = np.float32,
        quantization: Quantization | None = None,
    ) -> Tensor:
        """An extent of None, or a name, is open: each call decides it."""
        expect(name not in self.inputs, "a new input name", repr(name))
        self.inputs[name] = Tensor(TensorInfo(shape, dtype, quantization, name))
        return self.inputs[name]

    def output(self, name: str, tensor: Tensor) -> None:
        expect(name not in self.outputs, "a new output name", repr(name))
        self.outputs[name] = self.tensor(tensor)

    def state(self, name: str, initial: ArrayLike, quantization: Quantization | None = None) -> Tensor:
        """A tensor that holds `initial` at first, and after that what the previous call gave to `update_state`."""
        expect(name not in self.states, "a new state name", repr(name))
        first = self.constant(initial, quantization=quantization)
        current = Tensor(first.info.replace(name=name))
        self.states[name] = State(np.array(first.value), current, current)
        return current

    def update_state(self, name: str, tensor: Tensor) -> None:
        expect(name in self.states, f"one of the states {list(self.states)}", repr(name))
        self.states[name].updated = tensor

    def _append(self, op: Op, inputs: tuple[Tensor, ...], name: str | None, like: Sequence[TensorInfo]) -> list[Tensor]:
        name = name or f"{op.kind.lower()}_{len(self.layers)}"
        with in_layer(name, op.kind):
            is_open = any(x.info.is_open for x in inputs)
            infos = _open_outputs(op, inputs, like) if is_open else infer_outputs(op, inputs, like, name)
        outputs = tuple(Tensor(info.replace(name=name)) for info in infos)
        self.layers.append(Layer(op, inputs, outputs, name))
        return list(outputs)


def _open_outputs(op: Op, inputs: Sequence[Tensor], like: Sequence[TensorInfo]) -> list[TensorInfo]:
    def at_size(x: Tensor, size: int) -> Tensor:
        return Tensor(x.info.replace(shape=[size if n == OPEN else n for n in x.shape])) if x.info.is_open else x

    if not all(x.info.ranked for x in inputs):
        return [info.replace(shape=None) for info in like or [inputs[0].info]]
    try:
        small, large = (infer_outputs(op, [at_size(x, size) for x in inputs], like) for size in _TRIAL_SIZES)
    except ArmletError:
        # The layer may only need particular sizes. It is checked in full when a call brings them.
        return [info.replace(shape=None) for info in like or [inputs[0].info]]
    return [
        a.replace(shape=[m if m == n else OPEN for m, n in zip(a.shape, b.shape, strict=True)]) if a.ranked else a
        for a, b in zip(small, large, strict=True)
    ]
