"""Adding core layers of known shape: composite ones are expanded, and whatever is constant is folded."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlet import ops
from armlet.backend.registry import evaluate
from armlet.errors import ModelError
from armlet.graph import Layer, Tensor
from armlet.graph.descriptor import Op, check_input_count
from armlet.graph.formulas import sizes_in
from armlet.graph.sizes import same
from armlet.graph.tensor import TensorInfo
from armlet.host.paging import set_aside
from armlet.ops.base import Composite
from armlet.ops.expander import Expander
from armlet.options import Limits


class Folder(Expander):
    def __init__(self, limits: Limits | None = None) -> None:
        super().__init__(limits)
        self.name = ""
        """The name that new layers take: that of the source layer they come from."""
        self._added = 0

    def _append(self, op: Op, inputs: tuple[Tensor, ...], name: str | None, like: Sequence[TensorInfo]) -> list[Tensor]:
        self._added += 1
        self.limits.check("layers", self._added, "the number of layers")
        if isinstance(op, Composite):
            op.check_parameters()
            check_input_count(type(op).expand, len(inputs), leading=2)
            outer, self.like = self.like, like
            try:
                result = op.expand(self, *inputs)
            finally:
                self.like = outer
            return [result] if isinstance(result, Tensor) else list(result)
        # An empty tensor has only one possible value, so what depends on nothing else folds.
        inputs = tuple(x if x.info.is_symbolic or x.info.size else self._empty(x.info) for x in inputs)
        infos = op.output_infos([x.info for x in inputs], like[0] if like else None)
        return self._add(Layer(op, inputs, tuple(map(Tensor, infos)), name or self.name))

    def _add(self, layer: Layer) -> list[Tensor]:
        """A core layer that is known to be valid."""
        op, infos = layer.op, [x.info for x in layer.outputs]
        for info in infos:
            self.check_size(info)
        if _changes_nothing(layer):
            return [layer.inputs[0]]
        if all(0 in info.shape for info in infos):
            return [self._empty(info) for info in infos]
        if not op.reads_data and layer.inputs[0].info.is_symbolic and isinstance(op, ops.Shape):
            return [self.constant(layer.inputs[0].shape, op.dtype)]
        if op.repeatable and (not op.reads_data or all(x.value is not None for x in layer.inputs)):  # noqa: SIM102
            if not any(sizes_in([op, *infos])):
                return self._fold(layer)
        self.layers.append(layer)
        return list(layer.outputs)

    def _empty(self, info: TensorInfo) -> Tensor:
        if not info.is_symbolic:
            return Tensor(info, np.empty(info.shape, info.dtype))
        cell = Tensor(info.replace(shape=()), np.zeros((), info.dtype))
        self.layers.append(Layer(ops.BroadcastTo(info.shape), (cell,), (Tensor(info),), self.name))
        return self.layers[-1].outputs[0]

    def _fold(self, layer: Layer) -> list[Tensor]:
        for tensor, value in zip(layer.outputs, evaluate(layer), strict=True):
            tensor.value = set_aside(value)
        if isinstance(layer.op, ops.Dequantize):
            layer.outputs[0].dequantized_from = layer.inputs[0]
        elif isinstance(layer.op, ops.Transpose | ops.Reshape) and (stored := layer.inputs[0].dequantized_from):
            try:
                layer.outputs[0].dequantized_from = self.layer(layer.op, stored)
            except ModelError:
                layer.outputs[0].dequantized_from = None  # the reshape breaks up the quantised axis
        return list(layer.outputs)


def _changes_nothing(layer: Layer) -> bool:
    op, output = layer.op, layer.outputs[0]
    if not layer.inputs or not same((x := layer.inputs[0]).shape, output.shape) or x.info != output.info:
        return False
    if isinstance(op, ops.Transpose):
        return list(op.permutation) == list(range(len(op.permutation)))
    if isinstance(op, ops.StridedSlice):
        return min(op.strides, default=1) > 0
    return isinstance(op, ops.Reshape | ops.BroadcastTo | ops.Pad | ops.Concat | ops.Cast | ops.Reinterpret)
