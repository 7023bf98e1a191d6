"""Layers that address elements through indices. An index out of range is an error when the layer runs."""

from dataclasses import dataclass

import numpy as np

from armlet.errors import expect
from armlet.graph.descriptor import Op, require_per_tensor
from armlet.graph.tensor import OPEN, TensorInfo, normalize_axes, normalize_axis
from armlet.ops.base import Dynamic, require_choice, require_indices, require_real


def _check_batches(x: TensorInfo, indices: TensorInfo, batch_dims: int, most: int) -> None:
    require_indices(indices)
    require_per_tensor(x)
    expect(0 <= batch_dims <= most, f"batch_dims in [0, {most}]", batch_dims)
    expect(x.shape[:batch_dims] == indices.shape[:batch_dims], f"indices with the batch axes of {x}", indices)


@dataclass(frozen=True)
class Gather(Op):
    """Slices of x along `axis`. With `from_end`, a negative index counts back from the end."""

    axis: int = 0
    batch_dims: int = 0
    from_end: bool = True

    def infer(self, x: TensorInfo, indices: TensorInfo) -> TensorInfo:
        axis = normalize_axis(self.axis, x.rank)
        _check_batches(x, indices, self.batch_dims, min(axis, indices.rank))
        return x.replace(shape=(*x.shape[:axis], *indices.shape[self.batch_dims :], *x.shape[axis + 1 :]))


@dataclass(frozen=True)
class GatherND(Op):
    """The last axis of `indices` holds coordinates into the leading axes of x, after `batch_dims`."""

    batch_dims: int = 0
    from_end: bool = True

    def infer(self, x: TensorInfo, indices: TensorInfo) -> TensorInfo:
        expect(indices.rank, "indices whose last axis holds coordinates", indices)
        _check_batches(x, indices, self.batch_dims, min(x.rank, indices.rank - 1))
        depth = self.batch_dims + indices.shape[-1]
        expect(depth <= x.rank, f"at most {x.rank - self.batch_dims} coordinates", indices.shape[-1])
        return x.replace(shape=(*indices.shape[:-1], *x.shape[depth:]))


@dataclass(frozen=True)
class ScatterND(Op):
    """A copy of x with `updates` combined into the places that GatherND would read, in order."""

    function: str = "update"
    from_end: bool = True

    def infer(self, x: TensorInfo, indices: TensorInfo, updates: TensorInfo) -> TensorInfo:
        require_choice("function", self.function, "update", "add", "sub", "mul", "max", "min")
        expect(x.dtype.kind != "b" or self.function != "sub", "a numeric tensor to subtract from", x)
        wanted = GatherND().infer(x, indices)
        expect(updates == wanted, f"updates of {wanted}", updates)
        return x


@dataclass(frozen=True)
class NonZero(Dynamic):
    """The int64 coordinates [count, rank] of the elements that are not zero."""

    def infer(self, x: TensorInfo) -> TensorInfo:
        return TensorInfo((OPEN, x.rank), np.int64)


@dataclass(frozen=True, eq=False)
class Resample(Op):
    """Separable interpolation, which every smooth kind of resizing comes down to.

    Along each of `axes` in turn, output i is the sum over t of weights[i, t] * x[indices[i, t]], added from the first
    tap to the last. A quantised tensor is interpolated as float32 steps from its zero point, and rescaled once.
    """

    retypes = True

    axes: tuple[int, ...]
    indices: tuple[np.ndarray, ...]
    weights: tuple[np.ndarray, ...]

    def infer(self, x: TensorInfo) -> TensorInfo:
        require_real(x)
        expect(len(self.axes) == len(self.indices) == len(self.weights), "tables for each axis", len(self.indices))
        shape = list(x.shape)
        for axis, indices, weights in zip(normalize_axes(self.axes, x.rank), self.indices, self.weights, strict=True):
            paired = indices.ndim == 2 and indices.shape == weights.shape and indices.shape[1]
            expect(paired and indices.dtype.kind in "iu", "tables of shape [outputs, taps]", indices.shape)
            expect(weights.dtype.kind in "fiu", "real weights", weights.dtype)
            expect(((indices >= 0) & (indices < shape[axis])).all(), f"taps within axis {axis} of {x}", "others")
            shape[axis] = len(indices)
        return x.replace(shape=shape)
