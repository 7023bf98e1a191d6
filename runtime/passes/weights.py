"""Keeps a very large matrix of 8-bit weights narrow, where a file dequantises it for a float product."""

import numpy as np

from armlet import ops
from armlet.graph import Layer, Tensor
from armlet.graph.quantization import parameters
from armlet.ops.block_weights import BLOCK_UNIT
from armlet.passes.rewriter import Rewriter, rule

_FEWEST_WEIGHTS = 1 << 22
"""A vocabulary's matrix, which a decoder reads for one row at a time. A smaller one is better widened once."""
_DEEPEST = 1 << 14


@rule("MatMul")
def multiply_narrow_weights(net: Rewriter, layer: Layer) -> Tensor | None:
    x, weights, *bias = layer.inputs
    stored = weights.dequantized_from
    if not stored or not stored.quantization or stored.value is None or stored.rank != 2 or stored.dtype.itemsize > 1:
        return None
    depth, channels = stored.shape
    suits = stored.info.size >= _FEWEST_WEIGHTS and depth % BLOCK_UNIT == 0 and depth <= _DEEPEST
    if not suits or stored.quantization.axis == 0 or x.dtype != np.float32 or net.producer(x, "Dequantize"):
        return None
    shift = 128 * (stored.dtype == np.int8)
    codes = stored.value.T.view(np.uint8)[:, None]
    scales, zero_points = (np.broadcast_to(part.reshape(-1, 1), (channels, 1)) for part in parameters(stored.info))
    y = net.layer(
        ops.BlockMatMul(8), x, codes ^ 128 if shift else codes, scales, zero_points.astype(np.float32) + shift
    )
    return net.add(y, bias[0]) if bias else y
