"""Backend-free rewrites of a graph of core layers with known shapes.

Each sweep offers every layer to its rules in the order given here, and the first rule that accepts wins.
"""

from dataclasses import replace

from armlet.graph import Graph
from armlet.ops.nested import Nested
from armlet.options import Limits
from armlet.passes import affine, attention, layout, movement, patterns, pixels, quantized, weights, windows
from armlet.passes.journal import Journal
from armlet.passes.rewriter import Rewriter

_MERGES = (movement.merge_reshapes, movement.merge_transposes, movement.merge_reinterprets)

SWEEPS = (
    # Formulas are recognised first, while they still have the form in which they were written.
    (
        *_MERGES,
        movement.unit_axes_as_reshape,
        movement.broadcast_implicitly,
        movement.gather_as_slice,
        movement.slice_of_concat,
        windows.single_cell_pool,
        windows.batched_blocks_as_dilation,
        patterns.constant_power,
        patterns.product_as_square,
        patterns.reciprocal_root,
        patterns.hard_sigmoid,
        patterns.gated_activation,
        patterns.normalization,
        attention.attention_in_pieces,
    ),
    # Transpositions move later and cancel, which makes neighbours of the layers that the last sweep joins.
    (
        *_MERGES,
        layout.sink_through_operands,
        layout.sink_through_axes,
        layout.sink_through_selection,
        layout.sink_through_reshape,
        layout.pool_channels_last,
        layout.flatten_in_any_order,
    ),
    (
        *_MERGES,
        movement.transpose_as_reshape,
        quantized.move_stored_values,
        quantized.gather_stored_rows,
        quantized.multiply_stored_values,
        weights.multiply_narrow_weights,
        quantized.requantize_directly,
        quantized.quantize_product,
        quantized.quantize_operator,
        quantized.quantize_before_clip,
        quantized.quantize_before_moving,
        quantized.drop_saturated_clip,
        windows.pad_in_conv,
        windows.pad_in_pool,
        windows.crop_in_conv,
        windows.drop_idle_taps,
        pixels.pick_before_computing,
        pixels.mix_before_enlarging,
        pixels.mix_enlarged_part_apart,
        patterns.normalization,  # again, for channels that have only now become the last axis
        movement.sink_reshape,
        layout.sink_shuffle,
        affine.subtract_as_add,
        affine.divide_as_multiply,
        affine.drop_identity,
        affine.merge_constants,
        affine.merge_affine_pairs,
        affine.fold_into_product_before,
        affine.fold_into_product_after,
    ),
)


def optimize(graph: Graph, limits: Limits, journal: Journal | None = None) -> Graph:
    """An equivalent graph with the same input tensors and output names, in time proportional to its length."""
    graph, journal = graph.pruned(), journal or Journal()
    graph.layers = [
        replace(layer, op=layer.op.with_graphs(lambda inner: optimize(inner, limits, journal)))
        if isinstance(layer.op, Nested)
        else layer
        for layer in graph.layers
    ]
    for rules in SWEEPS:
        graph = Rewriter(rules, limits, journal).sweep(graph)
    return graph
