"""Attention."""

import numpy as np

from armlet.backends.ref.table import implements
from armlet.errors import InputError
from armlet.graph import Layer
from armlet.ops.attention import Attention

_QUERIES_AT_ONCE = 256  # so that memory grows with the length, and not with its square


@implements(Attention)
def attention(op: Attention, layer: Layer, *arrays: np.ndarray) -> list[np.ndarray]:
    dtype = np.promote_types(arrays[0].dtype, np.float32)
    query, key, value = (x.astype(dtype, copy=False) for x in arrays[:3])
    bias, extents, sinks = op.optional(arrays[3:])
    (batch, heads, queries, _), (_, groups, keys, _) = query.shape, key.shape
    results = [np.zeros(y.shape, dtype) for y in layer.outputs]
    biases = np.broadcast_to(dtype.type(0) if bias is None else bias, (batch, heads, queries, keys))
    for item, head in np.ndindex(batch, heads):
        offset, count = (op.offset, keys) if extents is None else extents[item].tolist()
        for fault, message in zip(
            (not 0 <= count <= keys, op.appended and offset != op.offset), op.failures(), strict=True
        ):
            if fault:
                raise InputError(f"{message}, got {count}")
        k, v = (x[item, head // (heads // groups), :count] for x in (key, value))
        for start in range(0, queries, _QUERIES_AT_ONCE):
            rows = item, head, slice(start, start + _QUERIES_AT_ONCE)
            scores = query[rows] * dtype.type(op.scale) @ k.T
            if op.soft_cap:
                scores = op.soft_cap * np.tanh(scores / op.soft_cap)
            scores += biases[rows][:, :count]
            ahead = np.arange(count) - (offset + start + np.arange(len(scores)))[:, None]
            if op.before is not None:
                scores[ahead < -op.before] = -np.inf
            if op.after is not None:
                scores[ahead > op.after] = -np.inf
            weights = _softmax(scores, dtype.type(-np.inf if sinks is None else sinks[head]), op.zero_if_unseeing)
            result = weights @ v if count or op.zero_if_unseeing or op.zero_if_nan or sinks is not None else np.nan
            results[0][rows] = np.where(op.zero_if_nan & np.isnan(weights).any(-1, keepdims=True), 0, result)
            if op.gives_weights:
                results[1][rows] = weights
    return results


def _softmax(scores: np.ndarray, sink: np.floating, zero_if_unseeing: bool) -> np.ndarray:
    peak = np.maximum(scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min), sink)
    powers = np.exp(scores - peak)
    total = powers.sum(-1, keepdims=True) + np.exp(sink - peak)
    return powers / (np.where(total == 0, 1, total) if zero_if_unseeing else total)
