"""The com.microsoft operators that ONNX Runtime's tools write for transformers: fusions, and weights in blocks."""

from __future__ import annotations

import functools
import math

import numpy as np

from armlet import ops
from armlet.building.tracer import Tracer
from armlet.errors import UnsupportedError, expect
from armlet.graph import Tensor
from armlet.graph.tensor import normalize_axis
from armlet.importers.onnx.common import Ints, one_of, positions, scaled
from armlet.importers.onnx.linear import matmul
from armlet.importers.onnx.microsoft import matmul_integer_to_float
from armlet.importers.onnx.normalization import statistics
from armlet.importers.onnx.quantized import Coding, real
from armlet.importers.onnx.table import converts


def _unpacked(net: Tracer, packed: Tensor, bits: int) -> Tensor:
    """Each byte along the last axis as several values, from the lowest bits up."""
    shifted = net.elementwise("shift_right", net.expand_dims(packed, [-1]), list(range(0, 8, bits)))
    return net.flatten(net.elementwise("and", shifted, 2**bits - 1), -2)


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(
    net: Tracer,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """Only the weights are quantised, in blocks. `accuracy_level` permits less precision, and none is lost here.

    `group_indices` names the block whose scale and zero point each of the K rows takes. Empty weights count as zeros.
    """
    one_of("bits", bits, 2, 4, 8)
    one_of("weight_prepacked", weight_prepacked, 0)  # the others are layouts for GPUs
    if not b.info.size:
        return net.broadcast_to(bias or net.constant(0, a.dtype), (*a.shape[:-1], N))
    scales = net.real(net.reshape(scales, (N, -1)))
    if zero_points is None:
        zero_points = net.constant(2 ** (bits - 1), np.uint8)
    elif zero_points.dtype == np.uint8:
        zero_points = net.along(_unpacked(net, net.reshape(zero_points, (N, -1)), bits), 1, slice(scales.shape[1]))
    else:
        zero_points = net.reshape(zero_points, scales.shape)
    stored = net.cast(net.along(_unpacked(net, net.reshape(b, (N, -1)), bits), 1, slice(K)), zero_points.dtype)
    if group_indices:
        groups, block_size = net.along(group_indices, 0, slice(K)), 1
        scales, zero_points = (
            net.layer(ops.Gather(1, from_end=False), x, groups) if x.rank else x for x in (scales, zero_points)
        )
    weights = Coding(scales, zero_points, 1, block_size).attach(net, stored)
    y = matmul(net, a, net.transpose(net.cast(weights, a.dtype), (1, 0)))
    return net.add(y, bias) if bias else y


@converts("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    net: Tracer,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    narrow: int = 0,
) -> Tensor:
    """The reader sets `narrow` for a table of a 4-bit or 8-bit float type. One of uint8 is packed along its last axis.

    A `block_size` of zero makes one block of the whole axis.
    """
    one_of("bits", bits, 2, 4, 8)
    gather_axis, axis = normalize_axis(gather_axis, table.rank), normalize_axis(quantize_axis, table.rank)
    expect(narrow or gather_axis < axis == table.rank - 1, "uint8 blocks along a last axis that is not gathered", axis)
    expect(scales.rank == table.rank, f"scales of rank {table.rank}", scales.info)
    scales = net.broadcast_to(scales, (*table.shape[:axis], scales.shape[axis], *table.shape[axis + 1 :]))
    rows = net.gather(table, indices, gather_axis)
    if axis == gather_axis:  # each index picks its block, which leaves a scale for every value
        extent = table.shape[axis]
        indices = net.elementwise("floor_div", net.elementwise("mod", indices, extent), block_size or extent)
        axis, block_size = 0, 0
    scales = net.gather(scales, indices, gather_axis)
    zero_points = zero_points and net.gather(zero_points, indices, gather_axis)
    if not narrow:
        rows = _unpacked(net, rows, bits)
        zero_points = (
            net.along(_unpacked(net, zero_points, bits), -1, slice(scales.shape[-1]))
            if zero_points
            else net.constant(2 ** (bits - 1), np.uint8)
        )
    coding = Coding(scales, zero_points, axis + (indices.rank - 1) * (axis > gather_axis), block_size)
    return net.cast(real(net, coding.attach(net, rows)), scales.dtype)


def _gelu(function: str, net: Tracer, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return net.elementwise(function, net.add(x, bias) if bias else x)


converts("com.microsoft.Gelu", "com.microsoft.BiasGelu")(functools.partial(_gelu, "gelu"))
converts("com.microsoft.FastGelu")(functools.partial(_gelu, "gelu_tanh"))


@converts("com.microsoft.QuickGelu")
def quick_gelu(net: Tracer, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return net.mul(x, net.sigmoid(scaled(net, x, alpha)))


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    net: Tracer,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = functools.reduce(net.add, filter(None, (bias, skip)), x)
    y = net.layer(ops.LayerNorm(epsilon), total, *filter(None, (gamma, beta)))
    moments = statistics(net, total, total.rank - 1, epsilon, np.dtype(np.float32))
    return [y, *moments, total]


@converts("com.microsoft.FusedMatMul")
def fused_matmul(
    net: Tracer,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def operand(x: Tensor, swap: int, rows_first: int) -> Tensor:
        x = net.move_axis(x, 0, -2) if rows_first else x
        return net.move_axis(x, -1, -2) if swap and x.rank > 1 else x

    return scaled(net, matmul(net, operand(a, transA, transBatchA), operand(b, transB, transBatchB)), alpha)


def _visible(net: Tracer, mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Which keys count, from flags [batch, (queries,) keys], or from each row's end and then, optionally, start."""
    if mask.rank in (2, 3):
        shape = (batch, keys) if mask.rank == 2 else (batch, queries, keys)
        expect(mask.shape == shape, f"a mask_index of shape {shape}", mask.info)
        return net.elementwise("greater", net.expand_dims(mask, [1, 2] if mask.rank == 2 else [1]), 0)
    if mask.shape == (3 * batch + 2,):  # the ends, then offsets that only kernels for packed batches need
        mask = net.index(mask, slice(batch))
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"expected a mask_index of flags, ends, or ends and starts, got {mask.info}")
    bounds = net.reshape(net.cast(mask, np.int64), (1 if mask.shape == (batch,) else 2, batch, 1, 1, 1))
    key = positions(net, keys)
    visible = net.elementwise("less", key, net.index(bounds, 0))
    if bounds.shape[0] == 1:
        return visible
    return net.elementwise("and", visible, net.elementwise("greater_equal", key, net.index(bounds, 1)))


def _attend(
    net: Tracer,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None,
    heads: int,
    sizes: Ints,
    scale: float,
    masked_score: float,
    causal: int,
) -> list[Tensor]:
    """`projected` holds each position's query, key and value side by side."""
    expect(projected.rank == 3 and heads > 0, "an input of rank 3 and a positive num_heads", projected.info)
    batch, length, width = projected.shape
    query, key, value = (
        net.transpose(net.reshape(part, (batch, length, heads, part.shape[-1] // heads)), (0, 2, 1, 3))
        for part in net.split(projected, sizes or [width // 3] * 3, -1)
    )
    if past:
        key, value = (net.concat([net.index(past, i), new], 2) for i, new in enumerate((key, value)))
    keys = key.shape[2]
    scores = net.matmul(query, net.move_axis(key, -1, -2))
    scores = net.mul(scores, scale or 1 / math.sqrt(key.shape[3]))
    scores = net.add(scores, score_bias) if score_bias else scores
    if mask and mask.shape not in ((1, 1), (batch, 1)):  # one flag for all keys leaves the softmax as it is
        penalty = net.where(_visible(net, mask, batch, length, keys), net.constant(0, scores.dtype), masked_score)
        scores = net.add(scores, penalty)
    if causal == 1:
        earlier = net.elementwise("less_equal", positions(net, keys), positions(net, length, 0, 2) + keys - length)
        scores = net.where(earlier, scores, float(np.finfo(np.float32).min))  # finite, so that no row is all NaN
    y = net.flatten(net.transpose(net.matmul(net.softmax(scores), value), (0, 2, 1, 3)), 2)
    return [y, net.stack([key, value])] if len(net.like) > 1 else [y]


def _refuse_gpu_options(do_rotary: int, past_present_share_buffer: int) -> None:
    """ONNX Runtime's CPU kernels lack these too."""
    one_of("do_rotary", do_rotary, 0)
    one_of("past_present_share_buffer", past_present_share_buffer, 0)


@converts("com.microsoft.Attention")
def attention(
    net: Tracer,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    """`past_length` and `rotary_embedding_dim` serve only the options that are refused."""
    _refuse_gpu_options(do_rotary, past_present_share_buffer)
    projected = net.matmul(x, weights, bias)
    return _attend(
        net, projected, mask, past, score_bias, num_heads, qkv_hidden_sizes, scale, mask_filter_value, unidirectional
    )


@converts("com.microsoft.QAttention")
def quantized_attention(
    net: Tracer,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    _refuse_gpu_options(do_rotary, past_present_share_buffer)
    projected = matmul_integer_to_float(net, x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
    return _attend(net, projected, mask, past, None, num_heads, (), scale, mask_filter_value, unidirectional)


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    net: Tracer,
    ids: Tensor,
    segment_ids: Tensor | None = None,
    *others: Tensor | None,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """The others are tables for words, positions and segments, gamma, beta, a mask, and position ids.

    `mask_index_type` only guides shape inference.
    """
    words, places, segments, gamma, beta, mask, place_ids = list(others) + [None] * (7 - len(others))
    expect(words and places and gamma and beta, "tables for words and positions, gamma and beta", "fewer")
    expect(
        ids.rank == 2 and bool(segments) == bool(segment_ids), "ids of rank 2, and a table for any segments", ids.info
    )
    lookups = ((words, ids), (places, place_ids or net.constant(positions(net, ids.shape[1]))), (segments, segment_ids))
    rows = [
        real(net, net.layer(ops.Gather(from_end=False), table, index)) for table, index in lookups if table and index
    ]
    total = functools.reduce(net.add, rows)
    y = net.layer(ops.LayerNorm(epsilon), total, *filter(None, (gamma, beta)))
    present = (
        net.cast(net.elementwise("equal", mask, 1), np.int32) if mask else net.broadcast_to(np.int32(0), ids.shape)
    )
    return [y, net.reduce("sum", present, [1]), total]


@converts("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    net: Tracer, ids: Tensor, segment_ids: Tensor | None = None, *others: Tensor | None, epsilon: float = 1e-12
) -> list[Tensor]:
    """The five tables, the mask, five scales and five zero points."""
    expect(len(others) == 16, "18 inputs", 2 + len(others))
    tables = [
        Coding(scale, zero_point).attach(net, table) if table and scale else None
        for table, scale, zero_point in zip(others[:5], others[6:11], others[11:], strict=True)
    ]
    return embed_layer_normalization(net, ids, segment_ids, *tables, others[5], epsilon=epsilon)[:2]
