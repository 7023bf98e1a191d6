"""The part of a kernel's frame that says where an expression's operands lie."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from armlet.backends.neon.kernels.expression import Expression
from armlet.backends.neon.lowering.context import Context, Fixed
from armlet.backends.neon.lowering.terms import Epilogue
from armlet.backends.neon.lowering.views import coalesce, offset_table


class Walk(NamedTuple):
    expression: Expression
    fields: dict[str, Any]
    rows: int
    width: int
    pixel_strides: list[int]
    """Between pixels, for each of the kernel's own operands."""


def walk(
    context: Context,
    epilogue: Epilogue,
    own_strides: Sequence[Sequence[int]] = (),
    own_columns: np.ndarray | None = None,
    keep_rows: bool = False,
    known_channels: bool = False,
) -> Walk:
    """The frame for walking an epilogue's last axis as channels, and the others as rows of pixels.

    The kernel's own operands join the table of offsets, by their strides or as ready columns. Axes are merged where
    they can be, unless the kernel needs to `keep_rows` as they are.
    """
    views = epilogue.views
    *extents, channels = views[0].shape
    strides = [*(list(view.strides[:-1]) for view in views), *map(list, own_strides)]
    if math.prod(extents) == 1:  # the strides go unused, and are kept so that other sizes' code serves this one too
        extents, strides = [1], [own[-1:] or [0] for own in strides]
    elif not keep_rows:
        extents, strides = coalesce(extents, strides)
    table = offset_table(extents[:-1], strides)
    if own_columns is not None:
        table = np.column_stack([table, own_columns])
    fields: dict[str, Any] = {**epilogue.fields, "width": extents[-1]}
    fields["channels"] = Fixed(channels) if known_channels else context.size(channels)
    columns = table.shape[1] if len(table) > 1 or own_columns is not None else 0
    if columns:
        fields["offsets"] = table
    for i, view in enumerate(views):
        between, stride = strides[i][-1], view.channel_stride
        fields[f"at{i}"] = view
        # Short strides become the offsets of instructions. Long ones would only make more kernels to compile.
        known = between == 0 or (between == channels and isinstance(fields["channels"], Fixed))
        fields[f"pixel_stride{i}"] = (
            Fixed(between) if known else context.size(between) if abs(between) <= 4096 else between
        )
        fields[f"channel_stride{i}"] = Fixed(stride) if abs(stride) <= 4 else stride
    expression = Expression(epilogue.nodes, len(views), columns)
    return Walk(expression, fields, len(table), extents[-1], [own[-1] for own in strides[len(views) :]])
