"""Gathers and scatters."""

import math

import numpy as np

from armlet.backends.neon.kernels.movement import Gathering
from armlet.backends.neon.lowering.context import STATUS, Context, Fixed
from armlet.backends.neon.lowering.mapping import copy, dense
from armlet.backends.neon.lowering.table import lowers, uncomputable
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.rules.embedding import emit_tied_embedding
from armlet.graph import Layer
from armlet.ops.indexing import Gather, GatherND, ScatterND


@lowers(Gather, declines=uncomputable)
@lowers(GatherND, declines=uncomputable)
def gather(context: Context, op: Gather | GatherND, layer: Layer) -> None:
    if isinstance(op, Gather) and emit_tied_embedding(context, op, layer):
        return
    x, indices = (dense(context, context.view(tensor)) for tensor in layer.inputs)
    emit_gathering(context, op, x, indices, context.output(layer.outputs[0]))


def _declines_scatter(op: ScatterND, layer: Layer) -> str | None:
    return uncomputable(op, layer) if op.function == "update" else f"it has no kernel that scatters by {op.function}"


@lowers(ScatterND, declines=_declines_scatter)
def scatter(context: Context, op: ScatterND, layer: Layer) -> None:
    indices, updates = (dense(context, context.view(tensor)) for tensor in layer.inputs[1:])
    output = context.output(layer.outputs[0])
    copy(context, context.view(layer.inputs[0]), output)
    emit_gathering(context, GatherND(from_end=op.from_end), output, indices, updates, scatters=True)


def emit_gathering(
    context: Context, op: Gather | GatherND, x: View, indices: View, y: View, scatters: bool = False
) -> None:
    """All three are dense."""
    if isinstance(op, Gather):
        axis, depth, index_shape = op.axis % len(x.shape), 1, indices.shape[op.batch_dims :]
    else:
        axis, depth, index_shape = op.batch_dims, indices.shape[-1], indices.shape[op.batch_dims : -1]
    extents, inner, count = x.shape[axis : axis + depth], math.prod(x.shape[axis + depth :]), math.prod(index_shape)
    bits = f"u{x.dtype.itemsize}"
    messages = [f"index out of range: expected one in [{-n if op.from_end else 0}, {n - 1}]" for n in extents]
    fields = {
        "x": x.as_type(bits),
        "y": y.as_type(bits),
        "indices": indices,
        "extents": np.array([*extents, 0], np.int64),
        "depth": Fixed(depth),
        "inner": Fixed(inner) if inner == 1 or x.buffer.value is not None else context.size(inner),
        "count": count,
        "outer_per_batch": math.prod(x.shape[op.batch_dims : axis]),
        "status": STATUS,
        "failure": context.failure(messages),
    }
    tasks = math.prod(x.shape[:axis]) * count
    grain = tasks if scatters else 1  # of two updates to one place the later must win, so one thread does them all
    context.emit(Gathering(op.from_end, scatters), fields, tasks, tasks * (3 + inner * x.dtype.itemsize / 32), grain)
