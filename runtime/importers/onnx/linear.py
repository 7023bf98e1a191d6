"""Products of matrices."""

from __future__ import annotations

from collections.abc import Callable

from armlet.errors import expect
from armlet.graph import Tensor
from armlet.importers.onnx.common import scaled
from armlet.importers.onnx.table import converts
from armlet.tracer import Tracer


def as_matrices(net: Tracer, a: Tensor, b: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """NumPy's rule for vectors: one counts as a row on the left or a column on the right, and that axis is dropped."""
    rows = net.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    columns = net.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    y = multiply(rows, columns)
    return net.reshape(y, (*y.shape[:-2], *y.shape[-2:-1] * (a.rank > 1), *y.shape[-1:] * (b.rank > 1)))


def transposed(net: Tracer, x: Tensor, swap: int) -> Tensor:
    expect(x.rank == 2, "a matrix", x.info)
    return net.transpose(x, (1, 0)) if swap else x


@converts("MatMul")
def matmul(net: Tracer, a: Tensor, b: Tensor) -> Tensor:
    return as_matrices(net, a, b, net.matmul)


@converts("Gemm")
def gemm(
    net: Tracer,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    a, b = transposed(net, a, transA), transposed(net, b, transB)
    bias = scaled(net, c, beta) if c and beta else None
    if bias and alpha == 1 and a.info.is_real and bias.shape in (b.shape[1:], (1, b.shape[1])):
        return net.matmul(a, b, net.reshape(bias, b.shape[1:]))
    y = scaled(net, net.matmul(a, b), alpha)
    return net.add(y, net.broadcast_to(bias, y.shape) if bias.info.size > y.info.size else bias) if bias else y
