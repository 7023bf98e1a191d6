"""Operators that address elements through indices."""

from __future__ import annotations

from armlet.graph import Tensor
from armlet.importers.onnx.table import converts
from armlet.tensor import normalize_axis
from armlet.tracer import Tracer


@converts("Gather")
def gather(net: Tracer, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.rank == 0 and indices.value is not None and x.value is None:
        return net.along(x, normalize_axis(axis, x.rank), net.integers(indices)[0])  # a slice needs no copy
    return net.gather(x, indices, axis)
