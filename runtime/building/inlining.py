"""Tracing the layers of another graph, with float32 passed between those of a float16 model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from armlet import ops
from armlet.building.values import ValueTracer
from armlet.errors import expect, in_layer
from armlet.graph import Graph, Layer, Tensor
from armlet.ops.base import Composite, Dynamic
from armlet.ops.builder import Operand
from armlet.options import Limits

_MOVES = (
    ops.BroadcastTo,
    ops.DynamicSlice,
    ops.UpdateSlice,
    ops.Concat,
    ops.Gather,
    ops.GatherND,
    ops.Pad,
    ops.Reshape,
    ops.StridedSlice,
    ops.Transpose,
)


class Inliner(ValueTracer):
    def __init__(self, limits: Limits | None = None) -> None:
        super().__init__(limits)
        self.defers_rounding = False
        """Whether new float16 layers work in float32 and pass that on. An importer sets it, for one of its layers."""
        self.unrounded: dict[Tensor, Tensor] = {}
        """The float32 tensor behind each float16 result of such layers. A rounding that nothing reads is pruned."""
        self._widened: dict[Tensor, Tensor] = {}
        self._depth = 0

    def rounded(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """A cast whose rounding to float16 is never deferred."""
        with self._deferring(False):
            return self.cast(self.unrounded.get(x, x), dtype)

    def deferred(self, wide: Tensor) -> Tensor:
        """A float32 tensor as float16, for any reader but a layer that defers its rounding too."""
        narrow = self.rounded(wide, np.float16)
        self.unrounded[narrow] = wide
        return narrow

    def beside(self, x: Tensor, operand: Operand) -> Tensor:
        if self.defers_rounding and x.dtype == np.float16 and isinstance(operand, float):
            return self.deferred(self.constant(operand, np.float32))
        return super().beside(x, operand)

    def inline(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        expect(len(arguments) == len(graph.inputs), f"{len(graph.inputs)} arguments for a subgraph", len(arguments))
        self.limits.check("nesting", self._depth + 1, "the nesting of subgraphs")
        traced = dict(zip(graph.inputs.values(), arguments, strict=True))
        outer, self._depth = self.name, self._depth + 1
        try:
            for layer in graph.layers:
                self.replay(layer, traced)
        finally:
            self.name, self._depth = outer, self._depth - 1
        return [resolve(tensor, traced) for tensor in graph.outputs.values()]

    def replay(self, layer: Layer, traced: dict[Tensor, Tensor]) -> None:
        """Add a layer of another graph. `traced` maps that graph's tensors to this one's, and gains the outputs."""
        self.name = layer.name or self.name
        with in_layer(self.name, layer.op.kind), self._deferring(False), self.scope():
            inputs = tuple(resolve(tensor, traced) for tensor in layer.inputs)
            chooses = layer.op.retypes or isinstance(layer.op, Composite)
            outputs = self._append(layer.op, inputs, None, [x.info for x in layer.outputs] if chooses else ())
            expect(len(outputs) >= len(layer.outputs), f"at most {len(outputs)} outputs", len(layer.outputs))
        traced.update(zip(layer.outputs, outputs, strict=False))

    def _add(self, layer: Layer) -> list[Tensor]:
        if self.defers_rounding and not isinstance(layer.op, Dynamic | ops.Nested) and self._would_round(layer):
            return self._in_float32(layer)
        return super()._add(layer)

    @contextmanager
    def _deferring(self, defers: bool) -> Iterator[None]:
        outer, self.defers_rounding = self.defers_rounding, defers
        try:
            yield
        finally:
            self.defers_rounding = outer

    def _would_round(self, layer: Layer) -> bool:
        """Values that float16 holds exactly are moved as they are, so that a table of embeddings stays narrow."""
        if isinstance(layer.op, ops.Reinterpret) or not layer.op.reads_data:
            return False
        if any(x in self.unrounded for x in layer.inputs):
            return True
        return not isinstance(layer.op, _MOVES) and any(y.dtype == np.float16 for y in layer.outputs)

    def _in_float32(self, layer: Layer) -> list[Tensor]:
        with self._deferring(False):
            inputs = tuple(map(self._wide, layer.inputs))
            first = layer.outputs[0].info
            first = first.replace(dtype=np.float32) if first.dtype == np.float16 else first
            if isinstance(layer.op, ops.Cast):
                results = [self.cast(inputs[0], first.dtype)]
            else:
                results = self._append(layer.op, inputs, layer.name, [first])
        return [self.deferred(y) if y.dtype != x.dtype else y for x, y in zip(layer.outputs, results, strict=True)]

    def _wide(self, x: Tensor) -> Tensor:
        if x.dtype != np.float16 or x in self.unrounded:
            return self.unrounded.get(x, x)
        if x not in self._widened:  # once, for weights that many layers share
            self._widened[x] = self.cast(x, np.float32)
        return self._widened[x]


def resolve(tensor: Tensor, traced: dict[Tensor, Tensor]) -> Tensor:
    if tensor in traced:
        return traced[tensor]
    expect(tensor.value is not None, "a tensor that this network defines before its use", repr(tensor.info.name))
    return tensor
