"""The part of a kernel's frame that says where an expression's operands lie."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from armlet.backends.neon.kernels.expression import Expression
from armlet.backends.neon.lowering.context import Context, Fixed
from armlet.backends.neon.lowering.terms import Epilogue
from armlet.backends.neon.lowering.views import coalesce
from armlet.graph.formulas import Table
from armlet.graph.sizes import is_symbolic, same

Columns = Callable[[Sequence[int], list[int]], Sequence[int]]
"""From a row's position and its operands' offsets, all the entries of its row in the table."""


def _offsets(position: Sequence[int], strides: Sequence[Sequence[int]]) -> list[int]:
    return [sum(i * stride for i, stride in zip(position, own, strict=False)) for own in strides]


def offset_table(extents: Sequence[int], strides: Sequence[Sequence[int]]) -> Table:
    """[positions, operands]: where each operand is at each position of a walk."""
    return Table.of(extents, lambda *position: _offsets(position, strides))


def always_tabled(position: Sequence[int], offsets: list[int]) -> list[int]:
    """For a kernel that reads the table even if there is only one row."""
    return offsets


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
    own_columns: Columns | None = None,
    keep_rows: bool = False,
    known_channels: bool = False,
) -> Walk:
    """The frame for walking an epilogue's last axis as channels, and the others as rows of pixels.

    The kernel's own operands join the table of offsets, by their strides or as `own_columns`. Axes are merged where
    they can be, unless the kernel needs to `keep_rows` as they are.
    """
    views = epilogue.views
    *extents, channels = views[0].shape
    strides = [*(list(view.strides[:-1]) for view in views), *map(list, own_strides)]
    if not keep_rows and same(math.prod(extents), 1):  # the strides go unused, and are kept so that code is shared
        extents, strides = [1], [own[-1:] or [0] for own in strides]
    elif not keep_rows:
        extents, strides = coalesce(extents, strides)
    rows, columns = math.prod(extents[:-1]), 0
    fields: dict[str, Any] = {**epilogue.fields, "width": extents[-1]}
    fields["channels"] = Fixed(channels) if known_channels else context.size(channels)
    if own_columns or not same(rows, 1):

        def entries(*position: int) -> Sequence[int]:
            offsets = _offsets(position, strides)
            return own_columns(position, offsets) if own_columns else offsets

        fields["offsets"] = context.table(Table.of(extents[:-1], entries))
        columns = fields["offsets"].shape[1]
    for i, view in enumerate(views):
        between, stride = strides[i][-1], view.channel_stride
        fields[f"at{i}"] = view
        # Short strides become the offsets of instructions. Long ones would only make more kernels to compile.
        known = not is_symbolic(between) and (abs(between) <= 4096 or same(between, channels))
        fields[f"pixel_stride{i}"] = Fixed(between) if known else between
        fields[f"channel_stride{i}"] = Fixed(stride) if view.has_near_channels else stride
    nodes = epilogue.nodes
    if context.target.family != "arm":  # the promises that only Arm has a use for would likewise make more kernels
        nodes = tuple(node._replace(detail=node.detail[:1]) if node.operation == "encode" else node for node in nodes)
    expression = Expression(nodes, len(views), columns)
    return Walk(expression, fields, rows, extents[-1], [own[-1] for own in strides[len(views) :]])
