"""Steps for the `Depthwise` kernel."""

from collections.abc import Sequence

import numpy as np

from armlet.backends.neon.kernels.depthwise import Depthwise, Geometry
from armlet.backends.neon.lowering.context import Context, Fields
from armlet.backends.neon.lowering.terms import Epilogue
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.lowering.walk import always_tabled, walk
from armlet.backends.neon.program import SLACK
from armlet.backends.neon.rules.packing import Weights, panel_channels, prepare, with_bias
from armlet.backends.neon.rules.patches import window_rows
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.products import Arithmetic, of_bytes
from armlet.graph.sizes import is_symbolic, maximum, scaled
from armlet.graph.tensor import TensorInfo
from armlet.host.memory import aligned
from armlet.ops.window import WindowAxis

MOST_TAPS = 1024
_MOST_PRODUCTS = 450
"""In one tile: past this, its code outgrows the instruction cache."""


def depthwise_weights(target: Target, x: TensorInfo, values: np.ndarray, bias: np.ndarray | None) -> Weights:
    """`values` are [channels, taps]."""
    is_baseline, largest = target.family == "arm" and not target.dot, np.abs(values).max()
    as_bytes = of_bytes(target) if target.dot and largest <= 255 else None
    if is_baseline and x.dtype == np.int8 and largest <= 127:
        # A 16-bit sum takes as many taps in a row as every channel's weights allow.
        sizes, taps = np.abs(values), values.shape[1]
        fits = (n for n in range(min(taps, 9), 0, -1) if np.add.reduceat(sizes, range(0, taps, n), 1).max() <= 255)
        as_bytes = Arithmetic("int8", "int8", "int32", short_groups=next(fits))
    weights = prepare(target, x, values, bias, as_bytes)
    is_wide = (
        target.family == "arm" and weights.arithmetic.group == 1 and weights.arithmetic.weights in ("int8", "int16")
    )
    return weights._replace(arithmetic=weights.arithmetic._replace(is_wide=is_wide))


def _geometry(axes: Sequence[WindowAxis], group: int) -> Geometry:
    """Two output rows at a time, where sharing their input rows saves more than the taps that go unused."""
    window, strides, dilations = (
        (getattr(axes[0], name), getattr(axes[1], name)) for name in ("window", "stride", "dilation")
    )

    def cost(geometry: Geometry) -> float:
        products = sum(geometry.taps(row, line) is not None for line in geometry.lines for row in range(geometry.rows))
        return (products * window[1] + len(geometry.lines) * strides[1] * (1 if group == 1 else 3)) / geometry.rows

    return min((Geometry(window, strides, dilations, rows, group) for rows in (1, 2)), key=cost)


def _parts(values: np.ndarray, dtype: str) -> list[np.ndarray]:
    """Arrays of the type that add up to the values."""
    if np.dtype(dtype).kind == "f":
        return [values]
    parts: list[np.ndarray] = []
    limits = np.iinfo(dtype)
    while not parts or values.any():
        parts.append(np.clip(values, limits.min, limits.max))
        values = values - parts[-1]
    return parts


def _pack(weights: Weights, geometry: Geometry, lanes: int, vectors: int) -> tuple[np.ndarray, np.ndarray]:
    """The packed weights, and the number of parts that each block of `vectors` needs."""
    channels, (height, width) = len(weights.values), geometry.window
    parts = np.stack(_parts(weights.values, weights.arithmetic.weights)).reshape(-1, channels, height, width)
    padded = np.pad(parts, [(0, 0), (0, 0), (0, 1), (0, 0)]).astype(weights.arithmetic.weights)
    taps = [[height if tap is None else tap for tap in pattern] for pattern in geometry.patterns]
    chosen = panel_channels(channels, lanes * vectors).reshape(-1, lanes)
    # [part, vector, lane, pattern, member, column] to [vector, pattern, column, part, lane, member]
    lines = padded[:, :, taps][:, chosen].transpose(1, 3, 5, 0, 2, 4)
    needed = parts[:, chosen.reshape(-1, lanes * vectors)].any((2, 3, 4)).sum(0)
    return with_bias(weights.bias[chosen], lines), np.maximum(needed, 1).astype(np.int64)


def emit_depthwise(
    context: Context, epilogue: Epilogue, x: View, zero_point: int, axes: Sequence[WindowAxis], weights: Weights
) -> None:
    """x is dense [batch, height, width, channels], with slack. The weights are [channels, taps]."""
    target, arithmetic, varies = context.target, weights.arithmetic, is_symbolic(*axes[1])
    (down, across), channels, lanes = axes, x.shape[-1], arithmetic.lanes(target)
    geometry = _geometry(axes, arithmetic.group)
    interleaves = arithmetic.group > 1
    vectors = 2 if interleaves and channels >= 2 * lanes and -channels % (2 * lanes) < max(lanes, channels // 8) else 1
    packed, block_parts = _pack(weights, geometry, lanes, vectors)
    parts = int(block_parts.max())
    products = len(geometry.lines) * across.window * parts
    # The weights for one line of inputs stay in registers beside the tile.
    room = min(target.registers - 4 - geometry.rows * across.window, target.registers // 2)
    room = 6 if arithmetic.is_wide else max(room, 8)  # such an accumulator is two registers, and its 16-bit sum a third
    most = max(1, min(room, _MOST_PRODUCTS * geometry.rows // products // 2) // geometry.rows // vectors)
    if varies:
        pixels = min(most, 4)
    else:
        pixels = min(range(1, min(most, across.output) + 1), key=lambda n: -(-across.output // n) * (n + 1))
    columns = sorted({i * across.stride + tap * across.dilation for i in range(pixels) for tap in range(across.window)})
    last_start = maximum(across.output - pixels, 0) * across.stride - across.before
    edges = [c for c in columns if varies or c < across.before or last_start + c >= across.size]
    plan = walk(
        context,
        epilogue,
        own_columns=always_tabled,
        keep_rows=True,
        known_channels=True,
    )
    right = maximum(last_start + columns[-1] + 1 - across.size, 0)
    fields: Fields = {
        **plan.fields,
        "x": x,
        "weights": packed,
        "padding": context.filled(maximum(across.size, 1) * channels + SLACK, zero_point, x.dtype),
        "height": down.output,
        "x_height": down.size,
        "x_width": across.size,
        "top": down.before,
        "left": context.size(across.before),
    }
    if parts > 1:
        fields = {**fields, "block_parts": block_parts}
    if interleaves:
        unit = np.dtype(arithmetic.inputs).itemsize * arithmetic.group
        stride = aligned((across.before + across.size + right) * channels * unit + SLACK)
        (interleaved,) = context.scratch((stride * len(geometry.lines), np.uint8))
        fields = {**fields, "interleaved": interleaved, "interleaved_stride": stride, "right": context.size(right)}
    kernel = Depthwise(
        arithmetic, geometry, pixels, vectors, parts, plan.expression, () if interleaves else tuple(edges), varies
    )
    output = epilogue.views[0]
    cycles = scaled(output.size, (products / parts * block_parts.mean() / 2 / geometry.rows + 3) / lanes)
    rows = window_rows(output, x, down, tasks_per_row=1)
    context.emit(
        kernel, fields, plan.rows, cycles, geometry.rows * geometry.gap, rows, output.size * down.window * across.window
    )
