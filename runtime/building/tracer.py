"""Turns layers of any kind into the core layers that backends run, for known input shapes.

Composite layers are expanded, shapes are inferred, and whatever is constant (shape arithmetic included) is folded.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from armlet import ops
from armlet.backend.registry import evaluate
from armlet.errors import ModelError, expect, in_layer
from armlet.graph import Graph, Layer, Tensor
from armlet.graph.descriptor import Op, check_input_count
from armlet.graph.tensor import TensorInfo
from armlet.ops.base import Composite, Dynamic
from armlet.ops.builder import Operand
from armlet.ops.expander import Expander
from armlet.options import Limits

_MOVES = (ops.BroadcastTo, ops.Concat, ops.Gather, ops.GatherND, ops.Pad, ops.Reshape, ops.StridedSlice, ops.Transpose)


@dataclass
class NeedsData(Exception):
    """Tracing cannot go on until the graph so far has run: it needs a tensor's value, or a dynamic layer's outputs."""

    subject: Tensor | Layer


class Tracer(Expander):
    def __init__(self, limits: Limits | None = None) -> None:
        super().__init__(limits)
        self.name = ""
        """The name that new layers take: that of the source layer they come from."""
        self.answers: list[list[Tensor]] = []
        """What earlier runs found out for each `NeedsData` that the layer being replayed raised, in order."""
        self.defers_rounding = False
        """Whether new float16 layers work in float32 and pass that on. An importer sets it, for one of its layers."""
        self.unrounded: dict[Tensor, Tensor] = {}
        """The float32 tensor behind each float16 result of such layers. A rounding that nothing reads is pruned."""
        self._widened: dict[Tensor, Tensor] = {}
        self._depth = 0
        self._added = 0

    def value(self, tensor: Tensor) -> np.ndarray:
        """The data of a tensor that decides shapes or parameters.

        If it is not constant, the graph so far is run first, and what follows is planned anew for each value.
        """
        value = tensor.value if tensor.value is not None else self._ask(tensor)[0].value
        assert value is not None
        return value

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
        self._depth += 1
        self.limits.check("nesting", self._depth, "the nesting of subgraphs")
        traced = dict(zip(graph.inputs.values(), arguments, strict=True))
        outer = self.name
        for layer in graph.layers:
            self.replay(layer, traced)
        self.name = outer
        self._depth -= 1
        return [resolve(tensor, traced) for tensor in graph.outputs.values()]

    def replay(self, layer: Layer, traced: dict[Tensor, Tensor]) -> None:
        """Add a layer of another graph. `traced` maps that graph's tensors to this one's, and gains the outputs."""
        self.name = layer.name or self.name
        with in_layer(self.name, layer.op.kind), self._deferring(False):
            inputs = tuple(resolve(tensor, traced) for tensor in layer.inputs)
            chooses = layer.op.retypes or isinstance(layer.op, Composite)
            outputs = self._append(layer.op, inputs, None, [x.info for x in layer.outputs] if chooses else ())
            expect(len(outputs) >= len(layer.outputs), f"at most {len(outputs)} outputs", len(layer.outputs))
        traced.update(zip(layer.outputs, outputs, strict=False))

    def _append(self, op: Op, inputs: tuple[Tensor, ...], name: str | None, like: Sequence[TensorInfo]) -> list[Tensor]:
        self._added += 1
        self.limits.check("layers", self._added, "the number of layers")
        if isinstance(op, Composite):
            op.check_parameters()
            check_input_count(type(op).expand, len(inputs), leading=2)
            outer, self.like = self.like, like
            result = op.expand(self, *inputs)
            self.like = outer
            return [result] if isinstance(result, Tensor) else list(result)
        # An empty tensor has only one possible value, so what depends on nothing else folds.
        inputs = tuple(x if x.info.size else Tensor(x.info, np.empty(x.shape, x.dtype)) for x in inputs)
        infos = op.output_infos([x.info for x in inputs], like[0] if like else None)
        layer = Layer(op, inputs, tuple(map(Tensor, infos)), name or self.name)
        if isinstance(op, Dynamic):
            return self._ask(layer)
        for info in infos:
            self.check_size(info)
        if _changes_nothing(layer):
            return [inputs[0]]
        if self.defers_rounding and self._would_round(layer):
            return self._in_float32(layer)
        if all(info.size == 0 for info in infos):
            return [Tensor(info, np.empty(info.shape, info.dtype)) for info in infos]
        if op.repeatable and (not op.reads_data or all(x.value is not None for x in inputs)):
            return self._fold(layer)
        self.layers.append(layer)
        return list(layer.outputs)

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

    def _fold(self, layer: Layer) -> list[Tensor]:
        for tensor, value in zip(layer.outputs, evaluate(layer), strict=True):
            tensor.value = value
        if isinstance(layer.op, ops.Dequantize):
            layer.outputs[0].dequantized_from = layer.inputs[0]
        elif isinstance(layer.op, ops.Transpose | ops.Reshape) and (stored := layer.inputs[0].dequantized_from):
            try:
                layer.outputs[0].dequantized_from = self.layer(layer.op, stored)
            except ModelError:
                layer.outputs[0].dequantized_from = None  # the reshape breaks up the quantised axis
        return list(layer.outputs)

    def _ask(self, subject: Tensor | Layer) -> list[Tensor]:
        if not self.answers:
            raise NeedsData(subject)
        return self.answers.pop(0)


def resolve(tensor: Tensor, traced: dict[Tensor, Tensor]) -> Tensor:
    if tensor in traced:
        return traced[tensor]
    expect(tensor.value is not None, "a tensor that this network defines before its use", repr(tensor.info.name))
    return tensor


def _changes_nothing(layer: Layer) -> bool:
    op = layer.op
    if not layer.inputs or layer.inputs[0].info != layer.outputs[0].info:
        return False
    if isinstance(op, ops.Transpose):
        return list(op.permutation) == list(range(len(op.permutation)))
    if isinstance(op, ops.StridedSlice):
        return min(op.strides, default=1) > 0
    return isinstance(op, ops.Reshape | ops.BroadcastTo | ops.Pad | ops.Concat | ops.Cast | ops.Reinterpret)


def infer_outputs(op: Op, inputs: Sequence[Tensor], like: Sequence[TensorInfo], name: str = "") -> list[TensorInfo]:
    """The outputs of any layer on inputs of known shape, without computing anything that is not constant."""
    if not isinstance(op, Composite):
        return op.output_infos([x.info for x in inputs], like[0] if like else None)
    try:
        return [x.info for x in Tracer().layer_outputs(op, *inputs, name=name, like=like)]
    except NeedsData:
        expect(like, "`like` to give the output types of a layer whose shapes depend on data", "none")
        return [info.replace(shape=None) for info in like]
