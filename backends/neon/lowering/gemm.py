"""Steps for the `Gemm` kernel."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from armlet.backends.neon.kernels.gemm import Gemm
from armlet.backends.neon.lowering.context import Context, Fields, Fixed, Rows
from armlet.backends.neon.lowering.packing import Weights, panel_channels, with_bias
from armlet.backends.neon.lowering.terms import Epilogue, walk
from armlet.backends.neon.lowering.views import View, coalesce
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.products import Arithmetic, of_byte_matrices, plain


class Patches(NamedTuple):
    """The left operand. Each output pixel reads `depth` contiguous elements at each of `runs` from its own start."""

    view: View
    strides: Sequence[int]
    """Of the starts, along each axis of the output but the last."""
    runs: np.ndarray
    depth: int


def choose_tile(target: Target, arithmetic: Arithmetic, width: int | None, channels: int | None) -> tuple[int, int]:
    """The (pixels, vectors) that fit the registers and take the fewest issue slots. None is a size that varies."""
    lanes, by_lane = arithmetic.lanes(target), target.family == "arm"
    width, channels = width or 840, channels or 960
    spare = 1 if arithmetic.group == 2 or target.family == "portable" else 0  # for a product, before it is added
    costs = {}
    for vectors in range(1, 9):
        for pixels in range(1, min(width, 14) + 1):
            held = pixels + pixels % 2 if arithmetic.is_matrix else pixels
            tile = held * vectors
            if by_lane:
                registers = tile + held + (held // 2 + 2 if arithmetic.is_matrix else min(vectors, 4))
                slots = max(tile + held / 4 + vectors / 2 + 0.75, 8)
            else:
                registers = tile + (vectors if pixels > 1 else 0) + 1 + spare
                slots = max(tile, 8, pixels + vectors) + (pixels + vectors) / 8
            if registers <= target.registers:
                costs[pixels, vectors] = -(-width // pixels) * -(-channels // (vectors * lanes)) * slots
    return min(costs, key=costs.__getitem__)


def byte_shift(values: np.ndarray) -> int | None:
    """What to take from the weights for them to fit int8, if anything does it."""
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    return None if high - low > 255 else max(high - 127, 0) + min(low + 128, 0)


def _pack(weights: Weights, arithmetic: Arithmetic, runs: int, span: int, shift: int) -> np.ndarray:
    """[matrices * panels, n] from values [matrices, channels, runs * depth]."""
    matrices, channels, _ = weights.values.shape
    values = (weights.values - shift if shift else weights.values).astype(arithmetic.weights, copy=False)
    values = values.reshape(matrices, channels, runs, -1)
    if short := -values.shape[-1] % arithmetic.group:
        values = np.pad(values, [(0, 0), (0, 0), (0, 0), (0, short)])
    chosen = panel_channels(channels, span)
    panels = values if chosen.size == channels else values[:, chosen]
    lines = panels.reshape(matrices * len(chosen), span, -1, arithmetic.group).swapaxes(1, 2)
    return with_bias(weights.bias[:, chosen].reshape(-1, span), lines)


def emit_gemm(
    context: Context,
    epilogue: Epilogue,
    x: Patches,
    weights: Weights | View,
    matrix_strides: Sequence[int],
    rows: Callable[[int], Rows | None] = lambda tasks: None,
) -> None:
    """`weights` are constant, or a view [..., runs * depth, channels] with contiguous channels and slack.

    `matrix_strides` say which matrix each output pixel takes: they count matrices, or the view's elements.
    """
    target, any_size, constant = context.target, context.options.any_size, isinstance(weights, Weights)
    *shape, channels = epilogue.views[0].shape
    extents, (*_, matrix_steps) = coalesce(
        shape, [*(view.strides for view in epilogue.views), x.strides, matrix_strides]
    )
    if extents and matrix_steps[-1]:  # the pixels of a tile share their weights, so here a row is one pixel
        shape, extents = [*shape, 1], [*extents, 1]
        epilogue = epilogue.rearranged(lambda view: view.reshape([*shape, channels]))
        x, matrix_strides, keep_rows = x._replace(strides=[*x.strides, 0]), [*matrix_strides, 0], True
    else:
        keep_rows = False
    width = extents[-1] if extents else 1
    arithmetic = weights.arithmetic if isinstance(weights, Weights) else plain(weights.dtype.name)
    if target.matrix and arithmetic.group == 4 and (any_size or width > 1) and (x.depth % 8 == 0 or x.depth > 32):
        arithmetic = of_byte_matrices()
    pixels, vectors = choose_tile(
        target, arithmetic, None if any_size else width, channels if constant or not any_size else None
    )
    span = vectors * arithmetic.lanes(target)
    panels, shift = -(-channels // span), 0
    fields: Fields
    if isinstance(weights, Weights):
        shift = (byte_shift(weights.values) or 0) if arithmetic.weights == "int8" else 0
        packed = _pack(weights, arithmetic, len(x.runs), span, shift)
        matrix_strides = [stride * panels * packed.shape[1] for stride in matrix_strides]
        fields = {"weights": packed, "panel_step": Fixed(packed.shape[1]), "line_step": Fixed(span * arithmetic.group)}
    else:
        fields = {"weights": weights, "line_step": context.size(weights.strides[-2])}
    plan = walk(context, epilogue, [x.strides, matrix_strides], keep_rows=keep_rows, known_channels=constant)
    total, depth, (x_step, _) = plan.rows * width, len(x.runs) * x.depth, plan.steps
    grain = width if plan.rows > 1 else pixels
    weight_bytes = depth * channels * np.dtype(arithmetic.weights).itemsize
    pixel_bytes = min(abs(x_step) or depth, depth) * x.view.dtype.itemsize + span * epilogue.views[0].dtype.itemsize
    block = 4 * pixels if weight_bytes < target.l1_bytes // 2 else target.l2_bytes // 4 // pixel_bytes
    block = grain if matrix_steps and any(matrix_steps[-2:]) else max(block // grain, 1) * grain
    # Threads share out whichever operand is larger, and each reads the whole of the other.
    by_panel = panels > 1 and not any(matrix_strides) and (total < 2 * grain or weight_bytes > 2 * total * pixel_bytes)
    size = Fixed if constant else context.size
    fields = {
        **plan.fields,
        **fields,
        "x": x.view,
        "x_step": Fixed(x_step) if constant and (len(x.runs) > 1 or x_step == depth) else context.size(x_step),
        "runs": Fixed(len(x.runs)),
        "depth": size(x.depth),
        "pixels": total,
        "panels": size(panels),
        "block": block,
        "by_panel": int(by_panel),
        **({"run_offsets": x.runs} if len(x.runs) > 1 else {}),
        **({"sums": context.scratch((block + pixels, np.int32))[0], "correction": shift} if shift else {}),
    }
    kernel = Gemm(arithmetic, pixels, vectors, plan.expression, constant, any_size and pixels > 1, bool(shift))
    work = total * channels * depth
    cycles = total * panels * vectors * (depth / arithmetic.group / 2 + 2) + weight_bytes / 32
    chained = None if by_panel else rows(total)
    if chained and (chained.band.tasks_per_row < pixels or (plan.rows > 1 and chained.band.tasks_per_row % width)):
        chained = None
    context.emit(kernel, fields, panels if by_panel else total, cycles, 1 if by_panel else grain, chained, work)


def matrix_numbers(batch_shape: Sequence[int], output_shape: Sequence[int]) -> list[int]:
    """The `matrix_strides` of constant matrices [*batch_shape] for an output [..., rows, channels]."""
    strides = [math.prod(batch_shape[i + 1 :]) if n > 1 else 0 for i, n in enumerate(batch_shape)]
    return [0] * (len(output_shape) - 2 - len(strides)) + strides + [0]
