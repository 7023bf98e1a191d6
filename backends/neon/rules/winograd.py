"""Float 3x3 convolution with up to four times fewer multiplications."""

import math
from collections.abc import Sequence

import numpy as np

from armlet.backends.neon.kernels.winograd import POINTS, WinogradInput, WinogradOutput, weights_transform
from armlet.backends.neon.lowering.context import FALL_BACK, Context, Fixed, Rows
from armlet.backends.neon.lowering.terms import F32, Epilogue, flatten, result
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.lowering.walk import always_tabled, walk
from armlet.backends.neon.rules.gemm import Patches, emit_gemm
from armlet.backends.neon.rules.packing import Weights
from armlet.backends.neon.rules.patches import padded
from armlet.backends.neon.vector.products import plain
from armlet.graph.formulas import Table
from armlet.graph.sizes import hint, is_symbolic, same, scaled
from armlet.ops.window import WindowAxis

_BYTES_PER_CYCLE = 8
"""From memory, for weights that outgrow the cache: the transformed ones are up to four times as many."""
_STRIP_TILES = 12


def best_side(context: Context, axes: Sequence[WindowAxis], weights: np.ndarray) -> int | None:
    """The side of the output tile that is quickest, or None for the direct way. The weights are [filters, taps]."""
    if weights.dtype != F32 or [axis[1:4] for axis in axes] != [(3, 1, 1)] * 2 or not np.abs(weights).max() < 1e30:
        return None
    target, filters, depth = context.target, len(weights), weights.shape[1] // 9
    sizes = [28 if is_symbolic(axis.output) else axis.output for axis in axes]
    in_vectors, out_vectors = (-(-n // target.lanes) for n in (depth, filters))

    def cycles(side: int | None) -> float:
        cells, tiles = ((side + 2) ** 2, math.prod(-(-n // side) for n in sizes)) if side else (9, math.prod(sizes))
        products, nbytes = tiles * cells * depth * out_vectors / 2, 4 * cells * depth * filters
        transforms = tiles * cells * 4 * (in_vectors + out_vectors) + 500 if side else 0
        return 1.15 ** bool(side) * max(products, nbytes / _BYTES_PER_CYCLE * (nbytes > target.l2_bytes)) + transforms

    return min((None, *POINTS), key=cycles)


def emit_winograd(
    context: Context, epilogue: Epilogue, x: View, axes: Sequence[WindowAxis], weights: np.ndarray, side: int
) -> None:
    """The steps raise `FALL_BACK` if they meet an outlier, finite or not. The epilogue must add the bias."""
    output, batch, depth, filters = epilogue.views[0], x.shape[0], x.shape[-1], len(weights)
    rows, tiles = (-(-axis.output // side) for axis in axes)
    tiled = [axis._replace(window=side + 2, stride=side, output=n) for axis, n in zip(axes, (rows, tiles), strict=True)]
    x, cells = padded(context, x, tiled, "float32", 0), (side + 2) ** 2
    matrix = weights_transform(side)
    transformed = np.kron(matrix, matrix).astype(F32) @ weights.reshape(filters, 9, depth).swapaxes(0, 1).reshape(9, -1)
    # Strips of a few rows stay in cache from one step to the next, if the weights can stay there with them.
    fits = transformed.nbytes < context.target.l2_bytes * 0.6
    heights = [] if not fits else [1] if is_symbolic(rows) else [n for n in range(1, rows) if rows % n == 0]
    strip = next((n for n in heights if n * hint(tiles) >= _STRIP_TILES), rows)
    strips = batch * rows // strip

    def buffer(channels: int) -> tuple[View, View, dict[str, int]]:
        # An odd number of cache lines between the cells keeps them out of each other's sets.
        plane = (-(-strip * tiles * channels // 16) // 2 * 2 + 1) * 16
        whole = View.new((strips, cells, plane), F32)
        used = whole._replace(
            shape=(strips, cells, strip * tiles, channels), strides=(cells * plane, plane, channels, 1)
        )
        sizes = {"plane": context.size(plane), "strip_stride": cells * plane, "channels": Fixed(channels)}
        return whole, used, {**sizes, "strip": strip, "rows": rows, "tiles": tiles}

    def by_strip(tasks: int, written: View, read: View) -> Rows:
        each = read.nbytes // strips
        return Rows(
            written, read, tasks // strips, Table.of([strips], lambda i: [i * each, (i + 1) * each]), each, each
        )

    (before, inputs, before_fields), (after, products, after_fields) = buffer(depth), buffer(filters)
    line, per_image = x.strides[1] * F32.itemsize, rows // strip
    advance, span = strip * side * line, (strip * side + 2) * line
    needs = Table.of(
        [batch, per_image], lambda image, i: [image * x.shape[1] * line + i * advance + end for end in (0, span)]
    )
    reading = Rows(before, x, strip, needs, span, advance, per_image)
    fields = {**before_fields, "x": x, "x_stride": context.size(x.strides[1]), "y": before}
    cost = 3 / context.target.lanes
    context.emit(WinogradInput(side), fields, batch * rows, scaled(before.size, cost), 1, reading)

    bare = flatten(result(F32, lambda epilogue: None), products, lambda view: view)
    patches = Patches(inputs, inputs.strides[:-1], np.zeros(1, np.int64), depth)
    matrices = Weights(
        plain("float32"), transformed.reshape(cells, filters, depth), np.zeros((cells, filters), F32), np.inf
    )
    emit_gemm(context, bare, patches, matrices, [0, 1, 0], lambda tasks: by_strip(tasks, after, before))
    context.calls[-1].multiply_adds = output.size * 9 * depth

    plan = walk(context, epilogue, own_columns=always_tabled, keep_rows=True, known_channels=True)
    fields = {**plan.fields, **after_fields, "x": after, "height": axes[0].output, "fall_back": FALL_BACK}
    fields["gain"] = int(np.float32(np.abs(weights).mean() * filters).view(np.int32))
    whole = all(same(axis.output % side, 0) for axis in axes)
    kernel = WinogradOutput(side, plan.expression, whole)
    # The strips of the output differ in size, but nothing chains after them: the fallback steps write there too.
    context.emit(kernel, fields, batch * rows, scaled(after.size, cost), 1, by_strip(batch * rows, output, after))
