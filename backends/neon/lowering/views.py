"""Strided views of buffers. Reshapes, slices, transposes and broadcasts are new views, and move no data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from armlet.backends.neon.program import ARENA
from armlet.graph.tensor import Shape
from armlet.host.memory import contiguous


@dataclass(eq=False)
class Buffer:
    nbytes: int
    slot: int = ARENA
    value: np.ndarray | None = None
    """The contiguous data of a constant."""


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    """The offset and strides count elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def new(cls, shape: Sequence[int], dtype: DTypeLike, slot: int = ARENA) -> View:
        element = np.dtype(dtype)
        return cls(Buffer(math.prod(shape) * element.itemsize, slot), element, tuple(shape), dense_strides(shape))

    @classmethod
    def of(cls, array: np.ndarray) -> View:
        """A constant. Axes that only repeat are stored once."""
        array = np.asarray(array)
        distinct = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
        data = contiguous(distinct)
        view = cls(Buffer(data.nbytes, value=data), data.dtype, data.shape, dense_strides(data.shape))
        return view.broadcast_to(array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        )

    @property
    def has_slack(self) -> bool:
        """Whether a kernel may read a little past its end."""
        return self.buffer.slot == ARENA and self.buffer.value is None

    @property
    def channel_stride(self) -> int:
        return self.strides[-1] if self.shape and self.shape[-1] != 1 else 1

    def array(self) -> np.ndarray | None:
        """The elements, if they are constant."""
        if self.buffer.value is None:
            return None
        size = self.dtype.itemsize
        return np.ndarray(
            self.shape, self.dtype, self.buffer.value, self.offset * size, [s * size for s in self.strides]
        )

    def as_type(self, dtype: DTypeLike) -> View:
        return self._replace(dtype=np.dtype(dtype))

    def transpose(self, order: Iterable[int]) -> View:
        axes = list(order)
        return self._replace(shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes))

    def move_axis(self, source: int, destination: int) -> View:
        order = list(range(len(self.shape)))
        order.insert(destination % len(self.shape), order.pop(source))
        return self.transpose(order)

    def broadcast_to(self, shape: Sequence[int]) -> View:
        axes = zip(self.shape, self.strides, shape[len(shape) - len(self.shape) :], strict=True)
        kept = (stride if n == wanted else 0 for n, stride, wanted in axes)
        return self._replace(shape=tuple(shape), strides=(*[0] * (len(shape) - len(self.shape)), *kept))

    def select(self, index: Sequence[int | slice | None]) -> View:
        """NumPy's basic indexing. Axes that the index does not reach are kept whole."""
        axes, offset = list(zip(self.shape, self.strides, strict=True)), self.offset
        kept = []
        for entry in index:
            extent, stride = (1, 0) if entry is None else axes.pop(0)
            chosen = range(extent)[slice(None) if entry is None else entry]
            if isinstance(chosen, int):
                offset += chosen * stride
            else:
                offset += chosen.start * stride if chosen else 0
                kept.append((len(chosen), chosen.step * stride if len(chosen) > 1 else stride))
        kept += axes
        return self._replace(shape=tuple(n for n, _ in kept), strides=tuple(s for _, s in kept), offset=offset)

    def along(self, axis: int, entry: int | slice) -> View:
        return self.select([*[slice(None)] * axis, entry])

    def try_reshape(self, shape: Sequence[int]) -> View | None:
        """None if the elements would have to move."""
        if self.size == 0:
            return self._replace(shape=tuple(shape), strides=dense_strides(shape))
        extents, (merged,) = coalesce(self.shape, [self.strides])
        strides = []
        left, stride = 1, 1
        for n in reversed(shape):
            if left == 1 and n > 1:
                left, stride = extents.pop(), merged.pop()
            if left % n:
                return None
            strides.append(stride)
            left, stride = left // n, stride * n
        return self._replace(shape=tuple(shape), strides=tuple(reversed(strides)))

    def reshape(self, shape: Sequence[int]) -> View:
        """For a view that is dense, or a shape that only splits its axes."""
        view = self.try_reshape(shape)
        assert view is not None
        return view


def coalesce(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """The same walk over several operands in as few axes as possible, none of them of extent 1."""
    extents: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, n in enumerate(shape):
        if n == 1:
            continue
        if extents and all(kept[-1] == old[axis] * n for kept, old in zip(merged, strides, strict=True)):
            extents[-1] *= n
            for kept in merged:
                kept.pop()
        else:
            extents.append(n)
        for kept, old in zip(merged, strides, strict=True):
            kept.append(old[axis])
    return extents, merged


def offset_table(extents: Sequence[int], strides: Sequence[Sequence[int]]) -> np.ndarray:
    """[positions, operands]: where each operand is at each position of a walk."""
    table = np.zeros((1, len(strides)), np.int64)
    for axis, n in enumerate(extents):
        offsets = np.arange(n)[:, None] * np.array([operand[axis] for operand in strides], np.int64)
        table = (table[:, None] + offsets).reshape(-1, len(strides))
    return table
