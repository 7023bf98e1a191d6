"""Layers on weights that are quantised in blocks."""

import math

import numpy as np

from armlet.backends.neon.kernels.block_gemm import BlockGemm
from armlet.backends.neon.kernels.block_weights import VECTORS, BlockRows, Blocks, RoundBlocks
from armlet.backends.neon.lowering.context import Context, Fields, Fixed
from armlet.backends.neon.lowering.mapping import dense
from armlet.backends.neon.lowering.table import lowers
from armlet.backends.neon.lowering.terms import F32, Epilogue, Lazy, result
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.lowering.walk import walk
from armlet.backends.neon.rules.embedding import index_fields
from armlet.backends.neon.rules.packing import panel_channels
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.codes import chunk_size, has_signed_codes, multiplies_bytes
from armlet.graph import Layer
from armlet.graph.narrowing import narrow_type, narrowed
from armlet.host.memory import allocate
from armlet.ops.block_weights import BlockGather, BlockMatMul

_BYTES_AT_ONCE = 1 << 18


def _declines(op: BlockMatMul | BlockGather, layer: Layer) -> str | None:
    if any(x.value is None for x in layer.inputs[1:]):
        return "its weights are not constant"
    return "its blocks overflow a 32-bit sum" if layer.inputs[1].shape[2] > 2**14 else None


def _in_planes(codes: np.ndarray, bits: int, chunk: int) -> np.ndarray:
    """Chunks of consecutive codes as `vector.codes` takes them: each plane of the bytes has a consecutive part."""
    planes = 8 // bits
    if planes == 1:
        return codes
    # A source byte's codes go to the bytes of one wide word, where whole chunks can be shifted at once.
    wide = np.dtype(f"u{planes}")
    spread = codes.astype(wide)
    for plane in range(1, planes):
        spread |= codes.astype(wide) << plane * (8 - bits)
    spread &= int.from_bytes([2**bits - 1] * planes, "little")
    parts = spread.view(np.uint32).reshape(-1, planes, chunk // planes // 4)
    merged = parts[:, 0].copy()
    for plane in range(1, planes):
        merged |= parts[:, plane] << plane * bits
    return merged.view(np.uint8).reshape(codes.shape)


def _pack(context: Context, bits: int, layer: Layer) -> tuple[Blocks, Fields]:
    """The layout depends on the matrix and the target alone, so that all layers and sizes share one copy."""
    target = context.target
    codes, scales, *given = (np.asarray(x.value) for x in layer.inputs[1:])
    zeros = [x - np.float32(2 ** (bits - 1)) for x in given if (x != 2 ** (bits - 1)).any()]
    types = [narrow_type(x) or "float32" for x in (scales, *zeros)]
    channels, count, size = codes.shape
    whole = all(np.array_equal(x, np.rint(x).clip(0, 255)) for x in given)
    blocks = Blocks(bits, size * 8 // bits, types[0], types[1] if zeros else "", whole)
    chosen, offsets = panel_channels(channels, VECTORS * target.lanes), (0, *blocks.offsets(target))
    packed = allocate(len(chosen) * count * offsets[-1]).reshape(len(chosen), count, -1)
    at_once = max(_BYTES_AT_ONCE // packed[0].nbytes, 1)
    for start in range(0, len(chosen), at_once):
        rows, panels = chosen[start : start + at_once], packed[start : start + at_once]
        for x, dtype, begin, end in zip((scales, *zeros), types, offsets, offsets[1:], strict=False):
            panels[..., begin:end].view(dtype)[...] = narrowed(x[rows], dtype).swapaxes(1, 2)
        stored = _in_planes(np.ascontiguousarray(codes[rows]), bits, chunk_size(blocks.size))
        words = (stored ^ 128 if has_signed_codes(target, bits) else stored).view(np.uint32)
        panels[..., offsets[2] :].view(np.uint32).reshape(len(rows), count, size // 4, -1)[...] = np.moveaxis(
            words, 1, -1
        )
    return blocks, {"weights": packed, "blocks": Fixed(count)}


def _tile_rows(target: Target, as_bytes: bool) -> int:
    """Products of bytes need registers for a block's integer sums, as well as for the totals."""
    if target.family == "arm":
        return (4 if target.dot else 3) if as_bytes else 6
    return (6 if as_bytes else 10) if target.registers == 32 else 3 if as_bytes else 4


def _rounded(context: Context, x: View, blocks: Blocks, count: int) -> View:
    """Products that share their input round it once."""
    rows = math.prod(x.shape[:-1])
    rounded = View.new((rows, count, blocks.rounded_bytes(context.target)), np.uint8)
    key = x._replace(dtype=rounded.dtype, shape=(*rounded.shape, blocks.bits))
    if key not in context.copies:
        context.copies[key] = rounded
        fields = {"x": x, "rounded": rounded, "blocks": Fixed(count)}
        context.emit(RoundBlocks(Blocks(blocks.bits, blocks.size, "float32", "")), fields, rows, x.size)
    return context.copies[key]


@lowers(BlockMatMul, "leader", _declines)
def block_matmul(context: Context, op: BlockMatMul, layer: Layer) -> Lazy:
    rounds = op.rounds_inputs or layer.inputs[0].dtype == np.int8

    def emit(epilogue: Epilogue) -> None:
        target, x = context.target, dense(context, context.view(layer.inputs[0]))
        (blocks, fields), (channels, count, _) = _pack(context, op.bits, layer), layer.inputs[1].shape
        rows, as_bytes = math.prod(x.shape[:-1]), rounds and multiplies_bytes(target, op.bits)
        pixels = 1 if rows == 1 else _tile_rows(target, as_bytes)
        row_bytes = count * (blocks.rounded_bytes(target) if rounds else 4 * blocks.size)
        if not rounds:
            inputs = {"x": x}
        elif pixels == 1:
            inputs = {"x": x, "rounded": context.scratch((row_bytes, np.uint8))[0]}
        else:
            inputs = {"rounded": _rounded(context, x, blocks, count)}
        plan = walk(context, epilogue, known_channels=True)
        band = max(target.l2_bytes // 2 // row_bytes // pixels, 1) * pixels
        work, panels = x.size * channels, len(fields["weights"])
        cycles = work // target.lanes // (5 if as_bytes else 2) + fields["weights"].nbytes // target.far_bytes_per_cycle
        kernel = BlockGemm(blocks, pixels, plan.expression, rounds)
        fields = {**plan.fields, **fields, **inputs, "rows": plan.rows, "band": band}
        context.emit(kernel, fields, panels, cycles, multiply_adds=work)

    return result(F32, emit)


@lowers(BlockGather, declines=_declines)
def block_gather(context: Context, op: BlockGather, layer: Layer) -> None:
    (indices, codes, *_), y = layer.inputs, context.output(layer.outputs[0])
    blocks, fields = _pack(context, op.bits, layer)
    fields = {**fields, **index_fields(context, indices, codes.shape[0], op.from_end), "y": y}
    context.emit(BlockRows(blocks), fields, indices.info.size, y.size)
