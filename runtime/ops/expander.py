"""What a composite layer is defined with: a builder that knows its tensors' shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from armlet.errors import expect
from armlet.graph import Graph, Tensor
from armlet.graph.tensor import TensorInfo, inverse, normalize_axes, normalize_axis
from armlet.ops.builder import Builder
from armlet.ops.indexing import Gather
from armlet.options import Limits


class Expander(Builder):
    def __init__(self, limits: Limits | None = None) -> None:
        super().__init__()
        self.limits = limits or Limits()
        self.like: Sequence[TensorInfo] = ()
        """The declared outputs of the composite layer that is being expanded. Their shapes mean nothing."""

    def value(self, tensor: Tensor) -> np.ndarray:
        """The data of a tensor that decides shapes or parameters."""
        raise NotImplementedError

    def inline(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Add the layers of another graph, and give its outputs."""
        raise NotImplementedError

    def integers(self, tensor: Tensor) -> list[int]:
        expect(tensor.dtype.kind in "iu", "an integer tensor", tensor.info)
        return self.value(tensor).ravel().tolist()

    def wanted(self, default: Tensor, position: int = 0) -> TensorInfo:
        """The declared type of an output of the composite layer that is being expanded, or else that of `default`."""
        return self.like[position] if position < len(self.like) else default.info

    def check_size(self, info: TensorInfo) -> None:
        extents = math.prod(max(n, 1) for n in info.shape)  # an empty tensor's strides count too
        if extents * info.dtype.itemsize > self.limits.tensor_bytes:
            self.limits.check("tensor_bytes", extents * info.dtype.itemsize, f"the size in bytes of {info}")

    def repeat(self, x: Tensor, counts: Sequence[int], tile: bool = False) -> Tensor:
        """Repeat each cell along each axis or, with `tile`, the whole axis."""
        narrow, wide = [], []
        for extent, count in zip(x.shape, counts, strict=True):
            narrow += [extent] if count == 1 else [1, extent] if tile else [extent, 1]
            wide += [extent] if count == 1 else [count, extent] if tile else [extent, count]
        shape = [extent * count for extent, count in zip(x.shape, counts, strict=True)]
        return self.reshape(self.broadcast_to(self.reshape(x, narrow), wide), shape)

    def per_channel(self, x: Tensor, axis: int, rank: int) -> Tensor:
        """A vector, shaped to broadcast along one axis of a tensor of this rank."""
        return self.reshape(x, (x.info.size, *[1] * (rank - 1 - axis)))

    def flatten(self, x: Tensor, axis: int = 1) -> Tensor:
        """Merge `axis` and all after it into one."""
        axis = x.rank if axis == x.rank else normalize_axis(axis, x.rank)
        return self.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))

    def counting(self, count: int, dtype: DTypeLike = np.int32) -> Tensor:
        """The constant 0, 1, ... count - 1."""
        expect(count >= 0, "a count that is not negative", count)
        self.limits.check("tensor_bytes", count * np.dtype(dtype).itemsize, "the size in bytes of a range")
        return self.constant(np.arange(count, dtype=dtype))

    def one_hot(self, indices: Tensor, depth: int, on: Tensor, off: Tensor, axis: int) -> Tensor:
        """An index outside 0 to depth - 1 turns nothing on."""
        rank, axis = indices.rank + 1, normalize_axis(axis, indices.rank + 1)
        classes = self.per_channel(self.counting(depth, np.int64), axis, rank)
        hot = self.elementwise("equal", self.expand_dims(self.cast(indices, np.int64), [axis]), classes)
        return self.where(hot, on, off)

    def reverse_sequence(self, x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
        """Each item of the batch with its first `lengths` steps backwards."""
        leading = normalize_axes((batch_axis, time_axis), x.rank)
        order = [*leading, *(axis for axis in range(x.rank) if axis not in leading)]
        steps, ends = self.counting(x.shape[time_axis], np.int64), self.expand_dims(self.cast(lengths, np.int64), [1])
        sources = self.where(self.elementwise("less", steps, ends), self.sub(self.sub(ends, 1), steps), steps)
        y = self.layer(Gather(1, 1, from_end=False), self.transpose(x, order), sources)
        return self.transpose(y, inverse(order))
