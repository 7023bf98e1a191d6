"""The builder that users write networks with."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from armlet.building.plain import PlainMethods
from armlet.building.tracer import infer_outputs
from armlet.building.weighted import WeightedMethods
from armlet.errors import ArmletError, expect, in_layer
from armlet.graph import Layer, State, Tensor
from armlet.graph.descriptor import Op
from armlet.graph.sizes import Symbols
from armlet.graph.tensor import OPEN, Quantization, TensorInfo
from armlet.ops.movement import Reshape


def _require_new(kind: str, name: str, taken: Container[str]) -> None:
    expect(isinstance(name, str) and name not in taken, f"a new {kind} name", repr(name))


def _open_outputs(op: Op, inputs: Sequence[Tensor], like: Sequence[TensorInfo]) -> list[TensorInfo]:
    """What can be said of a layer's outputs while extents or ranks are open. Each call checks it with its own."""
    op.check_parameters()
    if not all(x.info.ranked for x in inputs):
        for rank in range(9):
            with suppress(ArmletError):
                ranked = [x if x.info.ranked else Tensor(x.info.replace(shape=[OPEN] * rank)) for x in inputs]
                return [info.replace(shape=None) for info in _open_outputs(op, ranked, like)]
        return [info.replace(shape=None) for info in like or [inputs[0].info]]
    # A layer may treat large extents one way and small ones another, as a slice does.
    found = [infos for size in (5040, 2) if (infos := _symbolic_outputs(op, inputs, like, size))]
    if not found:  # it takes only particular sizes
        return [info.replace(shape=op.shape if isinstance(op, Reshape) else None) for info in like or [inputs[0].info]]
    return [
        a.replace(shape=[n if type(n) is type(m) is int and n == m else OPEN for n, m in zip(a.shape, b.shape)])  # noqa: B905
        if a.ranked and a.rank == b.rank
        else a.replace(shape=None)
        for a, b in zip(found[0], found[-1], strict=True)
    ]


def _symbolic_outputs(op: Op, inputs: Sequence[Tensor], like: Sequence[TensorInfo], size: int) -> list[TensorInfo]:
    """Nothing, if the layer refuses this size for its open extents. An error that no size would mend is raised."""
    hints = dict.fromkeys(range(1, 1 + sum(x.shape.count(OPEN) for x in inputs)), size)
    for _ in range(len(hints) + 1):
        with Symbols().active() as symbols:
            extents = (symbols.new(hint, low=1) for hint in hints.values())
            shapes = [[next(extents) if n == OPEN else n for n in x.shape] for x in inputs]
            sized = [Tensor(x.info.replace(shape=shape), x.value) for x, shape in zip(inputs, shapes, strict=True)]
            try:
                return infer_outputs(op, sized, like)
            except ArmletError as error:
                # The sizes that were ruled out on the way are those that might have fitted.
                ruled_out = [(guard.terms, value) for guard in symbols.guards.values() for value in guard.excluded]
                if not ruled_out and all(
                    guard.high == math.inf and guard.low <= 2 for guard in symbols.guards.values()
                ):
                    error.args = (f"{error} (with {size} for each open extent)",)
                    raise
        wanted = {terms[0][0][0][1]: value for terms, value in ruled_out if len(terms) == len(terms[0][0]) == 1}
        hints |= {symbol: value for symbol, value in wanted.items() if symbol in hints and value > 0}
    return []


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
            infos = _open_outputs(op, inputs, like) if is_open else infer_outputs(op, inputs, like, name)
        outputs = tuple(Tensor(info.replace(name=name)) for info in infos)
        self.layers.append(Layer(op, inputs, outputs, name))
        return list(outputs)
