"""Finding the states that a call can update where they lie: caches that grow, or that have a slice overwritten."""

from __future__ import annotations

from armlet import ops
from armlet.graph import Graph, Layer, Tensor
from armlet.graph.sizes import hint
from armlet.graph.tensor import inverse, normalize_axes
from armlet.planning.planned import STATE, InPlace

_LEAST_OVERWRITTEN_BYTES = 1 << 16  # copying a smaller state takes less time than keeping track of it


def update_in_place(graph: Graph) -> tuple[Graph, dict[str, InPlace]]:
    """The graph with `Append` and `Overwrite` layers for such states, and what the caller of each must know."""
    producers, consumers, outputs = graph.producers(), graph.consumers(), dict(graph.outputs)
    replaced: dict[Layer, list[Layer]] = {}
    found: dict[str, InPlace] = {}

    def untransposed(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """The tensor that x is a transposition of, and that transposition."""
        order = tuple(range(x.rank))
        while (layer := producers.get(x)) and isinstance(layer.op, ops.Transpose):
            step = normalize_axes(layer.op.permutation, x.rank)
            x, order = layer.inputs[0], tuple(step[axis] for axis in order)
        return x, order

    for name in [name for name in graph.inputs if name.startswith(STATE) and name in outputs]:
        old, (new, order) = graph.inputs[name], untransposed(outputs[name])
        layer = producers.get(new)
        if not layer or layer in replaced or list(graph.outputs.values()).count(outputs[name]) > 1:
            continue
        if isinstance(layer.op, ops.Concat) and len(layer.inputs) == 2 and layer.op.axis % new.rank == order[0]:
            past, rows = layer.inputs
            if untransposed(past) == (old, tuple(inverse(order))) and past.quantization == rows.quantization is None:
                turned, outputs[name] = (
                    Tensor(rows.info.replace(shape=[rows.shape[i] for i in order])),
                    Tensor(outputs[name].info),
                )
                replaced[layer] = [
                    Layer(ops.Transpose(order), (rows,), (turned,), layer.name),
                    Layer(ops.Append(), (old, turned), (outputs[name],), layer.name),
                    Layer(ops.Transpose(tuple(inverse(order))), (outputs[name],), (new,), layer.name),
                ]
                found[name] = InPlace()
        elif isinstance(layer.op, ops.UpdateSlice) and new is outputs[name] and layer.inputs[0] is old:
            is_unseen = consumers[old] == [layer] and old not in (*layer.inputs[1:], *outputs.values())
            if is_unseen and hint(old.info.nbytes) >= _LEAST_OVERWRITTEN_BYTES:
                op = ops.Overwrite(layer.op.axes)
                _, lost, place = map(Tensor, op.output_infos([x.info for x in layer.inputs], None))
                replaced[layer] = [Layer(op, layer.inputs, (new, lost, place), layer.name)]
                found[name] = InPlace(op.axes, f"{name} lost", f"{name} place")
                outputs |= {f"{name} lost": lost, f"{name} place": place}
    layers = [new for layer in graph.layers for new in replaced.get(layer, [layer])]
    return (Graph(graph.inputs, outputs, layers).pruned() if found else graph), found
