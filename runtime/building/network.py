"""The builder that users write networks with."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from armlet.building.open_shapes import open_outputs
from armlet.building.plain import PlainMethods
from armlet.building.tracer import infer_outputs
from armlet.building.weighted import WeightedMethods
from armlet.errors import expect, in_layer
from armlet.graph import Layer, State, Tensor
from armlet.graph.descriptor import Op
from armlet.graph.tensor import Quantization, TensorInfo


def _require_new(kind: str, name: str, taken: Container[str]) -> None:
    expect(isinstance(name, str) and name not in taken, f"a new {kind} name", repr(name))


class Network(WeightedMethods, PlainMethods):
    """A model under construction. Each layer is checked as it is added, as far as its input shapes are known."""

    def input(
        self,
        name: str,
        shape: Iterable[int | str | None],
        dtype: DTypeLike = np.float32,
        quantization: Quantization | None = None,
    ) -> Tensor:
        """An extent of None, or a name, is open: each call decides it."""
        _require_new("input", name, self.inputs)
        self.inputs[name] = Tensor(TensorInfo(shape, dtype, quantization, name))
        return self.inputs[name]

    def constant(
        self, value: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None
    ) -> Tensor:
        """The network keeps a copy. Python floats become float32; with a `quantization`, give the stored integers."""
        tensor = super().constant(value, dtype, quantization)
        tensor.value = np.array(tensor.value, order="C")
        if dtype is not None and tensor.dtype.kind in "iu":
            expect(np.array_equal(tensor.value, value), f"whole numbers within the range of {tensor.dtype}", "others")
        tensor.value.flags.writeable = False
        return tensor

    def output(self, name: str, tensor: Tensor) -> None:
        _require_new("output", name, self.outputs)
        self.outputs[name] = self.tensor(tensor)

    def state(self, name: str, initial: ArrayLike, quantization: Quantization | None = None) -> Tensor:
        """A tensor that holds `initial` at first, and after that what the previous call gave to `update_state`."""
        _require_new("state", name, self.states)
        first = self.constant(initial, quantization=quantization)
        current = Tensor(first.info.replace(name=name))
        self.states[name] = State(np.array(first.value), current, current)
        return current

    def update_state(self, name: str, tensor: Tensor) -> None:
        expect(isinstance(name, str) and name in self.states, f"one of the states {list(self.states)}", repr(name))
        current, tensor = self.states[name].current.info, self.tensor(tensor)
        expect(tensor.info.replace(shape=current.shape) == current, f"a new state typed as {current}", tensor.info)
        expect(tensor.info.is_open or tensor.shape == current.shape, f"a new state of {current}", tensor.info)
        self.states[name].updated = tensor

    def _append(self, op: Op, inputs: tuple[Tensor, ...], name: str | None, like: Sequence[TensorInfo]) -> list[Tensor]:
        name = name or f"{op.kind.lower()}_{len(self.layers)}"
        with in_layer(name, op.kind):
            expect(isinstance(name, str), "a string as the layer's name", type(name).__name__)
            typed = isinstance(like, Sequence) and all(isinstance(info, TensorInfo) for info in like)
            expect(typed, "a TensorInfo for each output in `like`", repr(like))
            is_open = any(x.info.is_open for x in inputs)
            infos = open_outputs(op, inputs, like) if is_open else infer_outputs(op, inputs, like, name)
        outputs = tuple(Tensor(info.replace(name=name)) for info in infos)
        self.layers.append(Layer(op, inputs, outputs, name))
        return list(outputs)
