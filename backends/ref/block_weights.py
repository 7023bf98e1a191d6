"""Layers on weights that are quantised in blocks."""

import numpy as np

from armlet.backends.ref.indexing import checked
from armlet.backends.ref.table import implements
from armlet.graph import Layer
from armlet.ops.block_weights import BlockGather, BlockMatMul, unpack_codes

_WEIGHTS_AT_ONCE = 1 << 20  # so that the matrix is never wide all at once


def _rows(bits: int, codes: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None = None) -> np.ndarray:
    zero = np.float32(2 ** (bits - 1)) if zero_points is None else zero_points[..., None]
    blocks = (unpack_codes(codes, bits) - zero) * scales[..., None]
    return blocks.reshape(*codes.shape[:-2], blocks.shape[-2] * blocks.shape[-1])


def _rounded(x: np.ndarray, blocks: int) -> np.ndarray:
    by_block = x.reshape(*x.shape[:-1], blocks, x.shape[-1] // blocks)
    step = np.maximum(np.abs(by_block).max(-1, keepdims=True) / np.float32(127), np.finfo(np.float32).tiny)
    return (np.rint(by_block * (1 / step)) * step).reshape(x.shape)


@implements(BlockMatMul)
def block_matmul(op: BlockMatMul, layer: Layer, x: np.ndarray, *matrix: np.ndarray) -> np.ndarray:
    channels, blocks, _ = matrix[0].shape
    x = _rounded(x, blocks) if op.rounds_inputs and x.dtype.kind == "f" else x.astype(np.float32, copy=False)
    at_once = max(_WEIGHTS_AT_ONCE // x.shape[-1], 1)
    parts = (_rows(op.bits, *(part[at : at + at_once] for part in matrix)) for at in range(0, channels, at_once))
    return np.concatenate([x @ part.T for part in parts], -1)


@implements(BlockGather)
def block_gather(op: BlockGather, layer: Layer, indices: np.ndarray, *matrix: np.ndarray) -> np.ndarray:
    rows = checked(indices, len(matrix[0]), op.from_end)
    return _rows(op.bits, *(part[rows] for part in matrix))
