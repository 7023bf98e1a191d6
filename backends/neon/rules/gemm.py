"""Steps for the `Gemm` kernel."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from armlet.backends.neon.kernels.gemm import Gemm
from armlet.backends.neon.lowering.context import Context, Fields, Fixed, Rows
from armlet.backends.neon.lowering.terms import Epilogue
from armlet.backends.neon.lowering.views import View, coalesce
from armlet.backends.neon.lowering.walk import walk
from armlet.backends.neon.rules.narrowing import widened_first
from armlet.backends.neon.rules.packing import Weights, panel_channels, with_bias
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.products import Arithmetic, of_byte_matrices, plain
from armlet.backends.neon.vector.values import power_of_two_within
from armlet.graph.narrowing import narrowed
from armlet.graph.sizes import at_most, hint, is_positive, is_symbolic, maximum, minimum, same

_NEXT_CACHE_BYTES_PER_SLOT = 7


class Patches(NamedTuple):
    """The left operand. Each output pixel reads `depth` contiguous elements at each of `runs` from its own start."""

    view: View
    strides: Sequence[int]
    """Of the starts, along each axis of the output but the last."""
    runs: np.ndarray | View
    depth: int


class Tile(NamedTuple):
    arithmetic: Arithmetic
    pixels: int
    vectors: int


def _variants(target: Target, arithmetic: Arithmetic) -> list[Arithmetic]:
    """The ways of computing the same sums from packed weights."""
    if target.matrix and arithmetic.group == 4:
        return [arithmetic, of_byte_matrices()]
    return (
        [arithmetic, arithmetic.paired()]
        if target.lanes > 4 and arithmetic.inputs in ("float32", "uint8") and not arithmetic.widens
        else [arithmetic]
    )


def _inner_loop(target: Target, tile: Tile) -> tuple[int, float, int]:
    """The registers that a tile needs, the issue slots of one trip of its sum, and the number of its accumulators.

    A trip loads a group of inputs for each pixel and `vectors` vectors of weights, and multiplies each by each. It
    takes 8 slots at least: an accumulator is only ready again after 4 cycles, in which two pipes issue 8 instructions.
    """
    arithmetic, pixels, vectors = tile
    held = pixels + pixels % 2 if arithmetic.is_matrix else pixels  # smmla takes pixels in pairs
    totals = held * vectors
    if target.family != "arm":
        # Each input is broadcast from memory into one register, and the weights stay in registers if they are reused.
        unfused = arithmetic.inputs == "int16" or target.family == "portable"  # a product needs a register too
        registers = totals + (vectors if pixels > 1 else 0) + 2 + unfused
        return registers, max(totals, 8, pixels + vectors) + (pixels + vectors) / 8, totals
    # Each pixel keeps a register of inputs, whose lanes serve four trips. Vectors of weights are loaded in pairs.
    registers = totals + held + (held // 2 + 2 if arithmetic.is_matrix else vectors + 1)
    slots = max(totals + held / 4 + vectors / 2 + 0.75, 8) + held * arithmetic.is_matrix
    if arithmetic.sums_in_int16:  # three instructions for each product, and a table look-up to spread each input
        return registers + 10, slots + 2 * totals + held, totals
    return registers, slots, totals


def narrow_vectors(target: Target, channels: int) -> int:
    """Narrow weights have panels of one width for any number of rows, so that a decoder's plans share them."""
    return min(4 if target.registers == 32 else 3, -(-channels // target.lanes))


def choose_tile(target: Target, choices: Sequence[Arithmetic], x: Patches, width: int, channels: int) -> Tile:
    """The block of output that the kernel sums in registers: so many pixels, by so many vectors of channels.

    Every tile that fits the registers is costed for a row of `width` pixels, in issue slots, and the cheapest wins. Its
    weights are a panel, over which the row's tiles take turns. A tile that overhangs the edge costs as a whole one.
    """
    costs = {}
    panel_vectors = [narrow_vectors(target, channels)] if choices[0].widens else range(1, 9)
    for arithmetic, vectors, pixels in itertools.product(choices, panel_vectors, range(1, min(width, 14) + 1)):
        tile = Tile(arithmetic, pixels, vectors)
        registers, slots, totals = _inner_loop(target, tile)
        if registers > target.registers:
            continue
        trips, turns = x.runs.shape[0] * -(-x.depth // arithmetic.group), -(-width // pixels)
        # A panel comes from the next cache for its first tile, and for every tile if it is too large to stay. Only the
        # part of that wait which the arithmetic does not hide counts.
        fetches = turns if trips * vectors * target.vector_bytes > target.l1_bytes else 1
        slots += max(vectors * target.vector_bytes / _NEXT_CACHE_BYTES_PER_SLOT - slots * 15 / 16, 0) * fetches / turns
        # Each tile also starts from its bias, and ends by putting its sums in order and storing them.
        ending = 12 + totals * (4 if arithmetic.is_matrix else 2.5 if arithmetic.is_paired else 2)
        panels = -(-channels // (vectors * arithmetic.lanes(target)))
        costs[tile] = turns * panels * (trips * slots + ending) * 1.04**arithmetic.is_paired  # plain wins a near tie
    return min(costs, key=costs.__getitem__)


def byte_shift(target: Target, values: np.ndarray) -> int | None:
    """What to take from the weights for the target to multiply them as bytes, if anything does it."""
    low, high, least = int(values.min(initial=0)), int(values.max(initial=0)), -128 if target.dot else -127
    fits = high - low <= 127 - least and (target.dot or target.family == "arm")
    return max(high - 127, 0) + min(low - least, 0) if fits else None


def pack_panels(weights: Weights, arithmetic: Arithmetic, runs: int, span: int, shift: int) -> np.ndarray:
    """[matrices * panels, n] from values [matrices, channels, runs * depth]."""
    matrices, channels, _ = weights.values.shape
    values = narrowed(weights.values - shift if shift else weights.values, arithmetic.weights)
    values = values.reshape(matrices, channels, runs, -1)
    if short := -values.shape[-1] % arithmetic.group:
        values = np.pad(values, [(0, 0), (0, 0), (0, 0), (0, short)])
    chosen = panel_channels(channels, span)
    panels = values if chosen.size == channels else values[:, chosen]
    lines = panels.reshape(matrices * len(chosen), span, -1, arithmetic.group).swapaxes(1, 2)
    if arithmetic.sums_in_int16:
        lines = lines.reshape(*lines.shape[:2], -1, 4, 2, 2).swapaxes(3, 4)
    bias = weights.bias[:, chosen].reshape(-1, span, 1)
    return with_bias(np.pad(bias, [(0, 0), (0, 0), (0, int(arithmetic.is_paired))]).reshape(len(bias), -1), lines)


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
    target, constant = context.target, isinstance(weights, Weights)
    x = x._replace(depth=int(x.depth)) if constant else x  # the weights have settled it
    *shape, channels = epilogue.views[0].shape
    extents, (*_, merged_matrices) = coalesce(
        shape, [*(view.strides for view in epilogue.views), x.strides, matrix_strides]
    )
    if extents and merged_matrices[-1]:  # the pixels of a tile share their weights, so here a row is one pixel
        shape, extents = [*shape, 1], [*extents, 1]
        epilogue = epilogue.rearranged(lambda view: view.reshape([*shape, channels]))
        x, matrix_strides, keep_rows = x._replace(strides=[*x.strides, 0]), [*matrix_strides, 0], True
    else:
        keep_rows = False
    width = extents[-1] if extents else 1
    arithmetic = weights.arithmetic if isinstance(weights, Weights) else plain(weights.dtype.name)
    # Sizes that vary are stood in for by ones that suit the tiles. Images with many channels are narrow, and a row that
    # is shorter than a tile is slow.
    may_be_narrow = constant and channels >= 4 * target.lanes and not at_most(14, width)
    sizes = (6 if may_be_narrow else 840) if is_symbolic(width) else width, 960 if is_symbolic(channels) else channels
    choices = _variants(target, arithmetic) if constant else [arithmetic]
    arithmetic, pixels, vectors = choose_tile(target, choices, x if constant else x._replace(depth=64), *sizes)
    span = vectors * arithmetic.lanes(target)
    panels, shift = -(-channels // span), 0
    fields: Fields
    if isinstance(weights, Weights):
        shift = (byte_shift(target, weights.values) or 0) if arithmetic.weights == "int8" else 0
        packed = pack_panels(weights, arithmetic, x.runs.shape[0], span, shift)
        matrix_strides = [stride * panels * packed.shape[1] for stride in matrix_strides]
        wide = widened_first(context, packed, span, math.prod(shape)) if arithmetic.widens else None
        arithmetic = plain("float32") if wide else arithmetic
        fields = {
            "weights": wide or packed,
            "panel_stride": Fixed(packed.shape[1]),
            "line_stride": Fixed(span * arithmetic.group),
        }
    else:
        fields = {"weights": weights, "line_stride": context.size(weights.strides[-2])}
    plan = walk(context, epilogue, [x.strides, matrix_strides], keep_rows=keep_rows, known_channels=constant)
    total, depth, (x_stride, _) = plan.rows * width, x.runs.shape[0] * x.depth, plan.pixel_strides
    grain = pixels if same(plan.rows, 1) else width
    weight_bytes = depth * channels * np.dtype(arithmetic.weights).itemsize
    pixel_bytes = (
        depth if is_symbolic(x_stride) else minimum(abs(x_stride) or depth, depth)
    ) * x.view.dtype.itemsize + span * epilogue.views[0].dtype.itemsize
    block = 4 * pixels if hint(weight_bytes) < target.l1_bytes // 2 else target.l2_bytes // 4 // pixel_bytes
    block = grain if merged_matrices and any(merged_matrices[-2:]) else maximum(block // grain, 1) * grain
    # Threads share out whichever operand is larger, and each reads the whole of the other.
    few_pixels = maximum(is_positive(2 * grain - total), is_positive(weight_bytes - 2 * total * pixel_bytes))
    by_panel = 0 if any(matrix_strides) else is_positive(panels - 1) * few_pixels
    chained = None if hint(by_panel) else rows(total)
    if chained and not is_symbolic(width) and not at_most(pixels, chained.tasks_per_row):
        chained = None
    if chained and not same(plan.rows, 1) and not same(chained.tasks_per_row % width, 0):
        chained = None
    by_panel, size = 0 if chained else by_panel, context.size
    fields = {
        **plan.fields,
        **fields,
        "x": x.view,
        "x_stride": size(x_stride),
        "runs": Fixed(x.runs.shape[0]),
        "depth": size(x.depth) if x.runs.shape[0] == 1 else Fixed(x.depth),
        "pixels": total,
        "tile_pixels": Fixed(pixels),
        "panels": size(panels),
        "block": block,
        "by_panel": by_panel,
        **({"run_offsets": x.runs} if x.runs.shape[0] > 1 else {}),
        **({"sums": context.scratch((block + pixels, np.int32))[0], "correction": shift} if shift else {}),
    }
    # Weights that no core's cache keeps from call to call are fetched a panel ahead, by the tiles of the panel before.
    turns = 8 if is_symbolic(total, block) else min(total, block) // pixels
    streams = constant and turns > 1 and packed.nbytes > target.l2_bytes // 16
    prefetching = power_of_two_within(min(turns, 8)) if streams else 0
    kernel = Gemm(
        arithmetic,
        pixels,
        vectors,
        plan.expression,
        constant,
        is_symbolic(width) and pixels > 1,
        bool(shift),
        prefetching,
    )
    work = total * channels * depth
    cycles = total * panels * vectors * (depth + 4 * arithmetic.group) // (2 * arithmetic.group) + weight_bytes // 32
    tasks, grain = total + by_panel * (panels - total), grain + by_panel * (1 - grain)
    context.emit(kernel, fields, tasks, cycles, grain, chained, work)


def matrix_numbers(batch_shape: Sequence[int], output_shape: Sequence[int]) -> list[int]:
    """The `matrix_strides` of constant matrices [*batch_shape] for an output [..., rows, channels]."""
    strides = [math.prod(batch_shape[i + 1 :]) if n > 1 else 0 for i, n in enumerate(batch_shape)]
    return [0] * (len(output_shape) - 2 - len(strides)) + strides + [0]
