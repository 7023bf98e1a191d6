"""Attention."""

import numpy as np

from armlet.backends.neon.kernels.attention import MANY_ROWS, Attend
from armlet.backends.neon.kernels.attention_task import KEY_BLOCK, Form
from armlet.backends.neon.lowering.context import STATUS, Context, Fixed
from armlet.backends.neon.lowering.mapping import compute, dense
from armlet.backends.neon.lowering.table import lowers
from armlet.backends.neon.lowering.terms import F32, load
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.rules.patches import converted
from armlet.graph import Layer, Tensor
from armlet.graph.sizes import hint, same
from armlet.ops.attention import Attention

_FEW_QUERIES = 3
_MOST_FEW_ROWS = 4
_TURNS_WORTH_A_COPY = 12
_UNLIMITED = 2**41


def _declines(op: Attention, layer: Layer) -> str | None:
    if layer.inputs[0].dtype.itemsize > 4:
        return "it attends in float32 only"
    if 0 in (layer.inputs[0].shape[3], layer.inputs[2].shape[3]):
        return "its heads have no channels"
    return "it counts positions in 32 bits" if layer.inputs[1].shape[2] >= 2**30 else None


def _floats(context: Context, x: View) -> View:
    if x.dtype == F32:
        return converted(context, x, "float32", slack=False)
    wide = View.new(x.shape, F32)
    compute(context, load(x).cast(F32), wide)
    return wide


def _output(context: Context, y: Tensor, order: tuple[int, ...]) -> View:
    """Where the kernel writes an output. A new buffer has its axes in the given order, which is its own inverse."""
    destination = context.destinations.get(y)
    if y.dtype == F32 and destination is not None and destination.channel_stride == 1:
        return destination
    return View.new([y.shape[axis] for axis in order], F32).transpose(order)


def _operand(context: Context, name: str, view: View) -> dict[str, int | View]:
    item, head, row, _ = view.strides
    return {
        name: view,
        f"{name}_item": item,
        f"{name}_head": head,
        f"{name}_row": context.size(row) if name in "kv" else row,
    }


def _bits(number: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))


@lowers(Attention, declines=_declines)
def attention(context: Context, op: Attention, layer: Layer) -> None:
    query, key, value = _floats(context, context.view(layer.inputs[0])), *map(context.view, layer.inputs[1:3])
    bias, extents, sinks = op.optional([context.view(x) for x in layer.inputs[3:]])
    (batch, heads, queries, depth), (_, groups, keys, width) = query.shape, value.shape
    heads, groups, depth, width = int(heads), int(groups), int(depth), int(width)
    sharing, lanes = heads // groups, context.target.lanes
    row_count, rows = queries * sharing, MANY_ROWS
    if queries <= _FEW_QUERIES:
        rows = -(-hint(row_count) // -(-hint(row_count) // _MOST_FEW_ROWS))
    turns = -(-row_count // rows)
    # Few rows widen float16 as they read it, so a decoder's cache is not copied.
    key, value = (x if rows < MANY_ROWS and x.channel_stride == 1 else _floats(context, x) for x in (key, value))
    if hint(turns) >= _TURNS_WORTH_A_COPY:  # rows that lie apart fill only some of a cache's sets
        key, value = (x if same(x.strides[2], x.shape[3]) else dense(context, x) for x in (key, value))
    # The next layer nearly always wants each query's heads side by side.
    outputs = [
        _output(context, y, order) for y, order in zip(layer.outputs, [(0, 2, 1, 3), (0, 1, 2, 3)], strict=False)
    ]
    fields: dict[str, int | View] = {"row_count": row_count, "turns": turns, "keys": keys, "offset": op.offset}
    fields |= {"groups": groups, "sharing": Fixed(sharing), "depth": Fixed(depth), "width": Fixed(width)}
    fields |= {"scale": _bits(op.scale / (op.soft_cap or 1)), "cap": _bits(op.soft_cap)}
    fields |= {name: _UNLIMITED if n is None else n for name, n in (("before", op.before), ("after", op.after))}
    for name, view in zip(("q", "k", "v", "y", "weights"), (query, key, value, *outputs), strict=False):
        fields |= _operand(context, name, view)
    varies = ""
    if bias is not None:
        varies = "by key" if same(bias.shape[2], 1) and (sharing == 1 or same(bias.shape[1], 1)) else "by row"
        bias = _floats(context, bias.broadcast_to((*bias.shape[:3], keys)))
        fields |= _operand(context, "bias", bias.broadcast_to((batch, heads, queries, keys)))
    if extents is not None:
        fields |= {"extents": dense(context, extents), "appended": int(op.appended)}
        fields |= {"status": STATUS, "failure": context.failure(op.failures())}
    if sinks is not None:
        fields["sinks"] = _floats(context, sinks)
    blocks = keys // KEY_BLOCK + 1 if op.gives_weights else 1
    scratch = {
        "queries": (rows * (depth + -depth % lanes), F32),
        "sums": (rows * (width + -width % lanes), F32),
        **dict.fromkeys(("peaks", "totals", "shrinks"), (rows, F32)),
        **dict.fromkeys(("lows", "highs"), (rows, np.dtype(np.int32))),
        "block_peaks": (blocks * rows, F32),
        "scores": (blocks * rows * KEY_BLOCK, F32),
    }
    fields |= dict(zip(scratch, context.scratch(*scratch.values()), strict=True))
    limited = (op.before, op.after) != (None, None)
    optional = extents is not None, sinks is not None
    form = Form(
        rows, bool(op.soft_cap), varies, limited, *optional, op.zero_if_unseeing, op.zero_if_nan, op.gives_weights
    )
    tasks, work = batch * groups * turns, batch * heads * queries * keys * (depth + width)
    cycles_per_key = (depth + width) * rows // lanes // 2 + (depth + width) * 4 // context.target.far_bytes_per_cycle
    context.emit(Attend(form), fields, tasks, tasks * (keys + 8) * cycles_per_key, multiply_adds=work)
    for y, view in zip(layer.outputs, outputs, strict=True):
        if y.dtype == F32:
            context.views[y] = view
        else:
            compute(context, load(view).cast(y.dtype), context.output(y))
