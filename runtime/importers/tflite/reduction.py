"""Operators that work along whole axes."""

import numpy as np

from armlet import ops
from armlet.building.tracer import Tracer
from armlet.errors import expect
from armlet.graph import Tensor
from armlet.graph.tensor import Quantization, normalize_axis
from armlet.importers.tflite import fixed_point
from armlet.importers.tflite.table import NamedBy, converts, family, fused, integer, integers


def _reduce(function: str, net: Tracer, x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    """An axis may be named twice, and a scalar's axes are not looked at."""
    distinct = {normalize_axis(axis, x.rank) for axis in integers(net, axes, "the axes") if x.rank}
    return net.reduce(function, x, sorted(distinct), keep_dims, like=net.like[0])


def _arg_extreme(function: str, net: Tracer, x: Tensor, axis: Tensor) -> Tensor:
    return net.layer(ops.ArgMinMax(function, integer(net, axis, "the axis"), net.like[0].dtype.name), x)


family(_reduce, {"SUM": "sum", "MEAN": "mean", "REDUCE_PROD": "prod", "REDUCE_MAX": "max", "REDUCE_MIN": "min"})
family(_reduce, {"REDUCE_ANY": "max", "REDUCE_ALL": "min"})
family(_arg_extreme, {"ARG_MAX": "max", "ARG_MIN": "min"}, ignores="output_type", gives=NamedBy("output_type"))


@converts("SOFTMAX")
def softmax(net: Tracer, x: Tensor, *, beta: float = 0.0) -> Tensor:
    if fixed_point.applies(x, net.like[0]) and x.info.size and beta >= 0:
        return fixed_point.softmax(net, x, beta, net.like[0])
    if beta <= 0 and x.info.is_real:  # the layer takes only a positive beta
        x, beta = net.mul(net.real(x), beta), 1.0
    return net.softmax(x, beta=beta, like=net.like[0])


@converts("LOG_SOFTMAX")
def log_softmax(net: Tracer, x: Tensor) -> Tensor:
    return net.softmax(x, log=True, like=net.like[0])


@converts("L2_NORMALIZATION")
def l2_normalization(net: Tracer, x: Tensor, *, fused_activation_function: int = 0) -> Tensor:
    """The scale of integers cancels out, so LiteRT ignores it, and only floats meet the floor under the norm."""
    if x.dtype.kind in "iu" and (not x.quantization or x.quantization.axis is None):
        x = net.reinterpret(x, Quantization(1.0, x.info.zero_point))
    return fused(net, fused_activation_function, lambda like: net.layer(ops.L2Normalize(), x, like=like))


@converts("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    net: Tracer, x: Tensor, *, radius: int = 0, bias: float = 0.0, alpha: float = 0.0, beta: float = 0.0
) -> Tensor:
    return net.layer(ops.LocalResponseNorm(2 * radius + 1, alpha, beta, bias), x, like=net.like[0])


@converts("CUMSUM")
def cumsum(net: Tracer, x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return net.layer(ops.CumSum(integer(net, axis, "the axis"), exclusive, reverse), x)


@converts("TOPK_V2")
def top_k(net: Tracer, x: Tensor, k: Tensor) -> list[Tensor]:
    values, indices = net.layer_outputs(ops.TopK(max(integer(net, k, "k"), 0)), x)
    dtype = net.like[-1].dtype if net.like[-1].dtype.kind == "i" else np.dtype(np.int32)
    expect(not indices.info.size or x.shape[-1] - 1 <= np.iinfo(dtype).max, f"rows that {dtype} can index", x.info)
    return [values, net.cast(indices, dtype)]
