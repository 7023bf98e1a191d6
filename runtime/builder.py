"""Adding layers to a graph: the part that hand-built networks, importers and rewrites share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from armlet import ops
from armlet.errors import ModelError, expect
from armlet.graph import Graph, Tensor
from armlet.ops.base import Op
from armlet.quantization import quantize
from armlet.tensor import Quantization, TensorInfo, normalize_axes, normalize_axis

Operand = Tensor | ArrayLike
Index = int | slice | EllipsisType | None


def _function(function: str) -> Callable[..., Tensor]:
    def method(self: Builder, *operands: Operand, **keywords: Any) -> Tensor:
        return self.elementwise(function, *operands, **keywords)

    method.__doc__ = f"Elementwise {function}."
    return method


class Builder(Graph):
    """Methods take tensors or arrays. `name` names the layer, and `like` gives its output's type and quantisation."""

    def layer(self, op: Op, *inputs: Operand, name: str | None = None, like: TensorInfo | None = None) -> Tensor:
        """Add a layer that has one output."""
        outputs = self.layer_outputs(op, *inputs, name=name, like=() if like is None else (like,))
        expect(len(outputs) == 1, "a layer with one output (layer_outputs takes the others)", len(outputs))
        return outputs[0]

    def layer_outputs(
        self, op: Op, *inputs: Operand, name: str | None = None, like: Sequence[TensorInfo] = ()
    ) -> list[Tensor]:
        """Add a layer that has any number of outputs."""
        expect(isinstance(op, Op), "a layer descriptor from armlet.ops", repr(op))
        return self._append(op, tuple(map(self.tensor, inputs)), name, like)

    def _append(self, op: Op, inputs: tuple[Tensor, ...], name: str | None, like: Sequence[TensorInfo]) -> list[Tensor]:
        raise NotImplementedError

    def constant(
        self, value: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None
    ) -> Tensor:
        """Python floats become float32. With a `quantization`, `value` holds the stored integers."""
        try:
            array = np.asarray(value, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise ModelError(f"expected a constant that makes an array of {dtype or 'numbers'}: {error}") from error
        if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        return Tensor(TensorInfo(array.shape, array.dtype, quantization), array)

    def tensor(self, operand: Operand) -> Tensor:
        return operand if isinstance(operand, Tensor) else self.constant(operand)

    def full(self, shape: Iterable[int], value: float, like: TensorInfo) -> Tensor:
        """A real number, repeated, in the type and quantisation of `like`."""
        stored = quantize(value, like) if like.quantization else value
        return self.broadcast_to(self.constant(stored, like.dtype, like.quantization), shape)

    def elementwise(
        self, function: str, *operands: Operand, parameters: Sequence[float] = (), **keywords: Any
    ) -> Tensor:
        """Python numbers and lists take the type of the tensor beside them."""
        typed = [x for x in operands[function == "where" :] if isinstance(x, Tensor)]
        dtype = None if not typed else np.float32 if typed[0].quantization else typed[0].dtype
        inputs = [self.constant(x, dtype) if type(x) in (int, float, list) else x for x in operands]
        return self.layer(ops.Elementwise(function, tuple(parameters)), *inputs, **keywords)

    add, sub, mul, div = _function("add"), _function("sub"), _function("mul"), _function("div")
    maximum, minimum, where = _function("maximum"), _function("minimum"), _function("where")
    relu, sigmoid, tanh = _function("relu"), _function("sigmoid"), _function("tanh")

    def clip(self, x: Operand, low: float = -np.inf, high: float = np.inf, **keywords: Any) -> Tensor:
        return self.elementwise("clip", x, parameters=(low, high), **keywords)

    def cast(self, x: Operand, dtype: DTypeLike, **keywords: Any) -> Tensor:
        x = self.tensor(x)
        same = x.dtype == dtype and not x.quantization
        return x if same else self.layer(ops.Cast(np.dtype(dtype).name), x, **keywords)

    def quantize(self, x: Operand, dtype: DTypeLike, quantization: Quantization, **keywords: Any) -> Tensor:
        return self.layer(ops.Quantize(np.dtype(dtype).name, quantization), x, **keywords)

    def dequantize(self, x: Tensor, **keywords: Any) -> Tensor:
        return self.layer(ops.Dequantize(), x, **keywords)

    def convert(self, x: Tensor, like: TensorInfo) -> Tensor:
        """The same numbers in the type and quantisation of `like`."""
        if (x.dtype, x.quantization) == (like.dtype, like.quantization):
            return x
        if like.quantization:
            return self.quantize(x if x.info.is_real else self.cast(x, np.float32), like.dtype, like.quantization)
        return self.cast(self.dequantize(x) if x.quantization else x, like.dtype)

    def real(self, x: Tensor) -> Tensor:
        """The numbers that x stands for, as float32 unless they are float64."""
        return x if x.dtype == np.float64 else self.convert(x, TensorInfo((), np.float32))

    def reinterpret(self, x: Tensor, quantization: Quantization | None, dtype: DTypeLike | None = None) -> Tensor:
        """The same bytes with another quantisation, or none."""
        element = x.dtype if dtype is None else np.dtype(dtype)
        same = (x.dtype, x.quantization) == (element, quantization)
        return x if same else self.layer(ops.Reinterpret(element.name, quantization), x)

    def matmul(self, a: Operand, b: Operand, bias: Operand | None = None, **keywords: Any) -> Tensor:
        return self.layer(ops.MatMul(), a, b, *(() if bias is None else (bias,)), **keywords)

    def reduce(
        self, function: str, x: Tensor, axes: Iterable[int] | None = None, keep_dims: bool = False, **keywords: Any
    ) -> Tensor:
        axes = range(x.rank) if axes is None else axes
        return self.layer(ops.Reduce(function, tuple(axes), keep_dims), x, **keywords)

    def softmax(self, x: Tensor, axis: int = -1, beta: float = 1.0, log: bool = False, **keywords: Any) -> Tensor:
        return self.layer(ops.Softmax(axis, beta, log), x, **keywords)

    def reshape(self, x: Operand, shape: Iterable[int], **keywords: Any) -> Tensor:
        return self.layer(ops.Reshape(tuple(shape)), x, **keywords)

    def flatten(self, x: Operand, axis: int = 1, **keywords: Any) -> Tensor:
        """Merge `axis` and all after it into one."""
        return self.layer(ops.Flatten(axis), x, **keywords)

    def transpose(self, x: Operand, permutation: Iterable[int], **keywords: Any) -> Tensor:
        return self.layer(ops.Transpose(tuple(permutation)), x, **keywords)

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        order = list(range(x.rank))
        order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
        return self.transpose(x, order)

    def broadcast_to(self, x: Operand, shape: Iterable[int], **keywords: Any) -> Tensor:
        return self.layer(ops.BroadcastTo(tuple(shape)), x, **keywords)

    def index(self, x: Tensor, *index: Index, **keywords: Any) -> Tensor:
        """x[index], with NumPy's basic indexing."""

        def mask(holds: Callable[[Any], bool]) -> int:
            return sum(1 << position for position, entry in enumerate(index) if holds(entry))

        slices = [e if isinstance(e, slice) else slice(None if e is Ellipsis else e, None) for e in index]
        op = ops.StridedSlice(
            begin=tuple(entry.start or 0 for entry in slices),
            end=tuple(entry.stop or 0 for entry in slices),
            strides=tuple(1 if entry.step is None else entry.step for entry in slices),
            begin_mask=mask(lambda entry: isinstance(entry, slice) and entry.start is None),
            end_mask=mask(lambda entry: isinstance(entry, slice) and entry.stop is None),
            shrink_axis_mask=mask(lambda entry: hasattr(entry, "__index__")),
            ellipsis_mask=mask(lambda entry: entry is Ellipsis),
            new_axis_mask=mask(lambda entry: entry is None),
        )
        return self.layer(op, x, **keywords)

    def along(self, x: Tensor, axis: int, index: Index) -> Tensor:
        """x[index] on one axis."""
        return self.index(x, *[slice(None)] * normalize_axis(axis, x.rank), index)

    def expand_dims(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        rank = x.rank + len(axes)
        new = normalize_axes(axes, rank)
        return self.index(x, *(None if axis in new else slice(None) for axis in range(rank)))

    def split(self, x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
        extent = x.shape[normalize_axis(axis, x.rank)]
        expect(min(sizes, default=0) >= 0 and extent in (-1, sum(sizes)), f"sizes that add up to {extent}", sizes)
        ends = np.cumsum(sizes).tolist()
        return [self.along(x, axis, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]

    def concat(
        self, inputs: Sequence[Operand], axis: int = 0, like: TensorInfo | None = None, **keywords: Any
    ) -> Tensor:
        """Quantised inputs are first brought to the quantisation of `like`, or of the first."""
        parts = [self.tensor(x) for x in inputs]
        parts = [self.convert(x, like or parts[0].info) if x.quantization else x for x in parts]
        return self.layer(ops.Concat(axis), *parts, **keywords)

    def stack(self, inputs: Sequence[Tensor], axis: int = 0, **keywords: Any) -> Tensor:
        return self.concat([self.expand_dims(x, [axis]) for x in inputs], axis, **keywords)

    def pad(
        self, x: Tensor, pads: Iterable[Sequence[int]], mode: str = "constant", value: float = 0, **keywords: Any
    ) -> Tensor:
        return self.layer(ops.Pad(tuple(tuple(pair) for pair in pads), mode, value), x, **keywords)

    def gather(self, x: Operand, indices: Operand, axis: int = 0, **keywords: Any) -> Tensor:
        return self.layer(ops.Gather(axis), x, indices, **keywords)
