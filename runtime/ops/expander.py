"""What a composite layer is defined with: a builder that knows its tensors' shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from armlet.errors import expect
from armlet.graph import Graph, Tensor
from armlet.graph.tensor import TensorInfo, normalize_axis
from armlet.ops.builder import Builder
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
