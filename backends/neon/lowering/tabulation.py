"""Functions of one narrow integer, as the reference computes them for each of its values."""

from collections.abc import Sequence

import numpy as np

from armlet.backend.registry import evaluate
from armlet.graph import Layer, Tensor


def only_variable(layers: Sequence[Layer]) -> Tensor | None:
    """The 8- or 16-bit tensor that some elementwise layers are a function of, if everything else is one number."""
    made = {x for layer in layers for x in layer.outputs}
    read = {x for layer in layers for x in layer.inputs}
    variables = [x for x in read - made if x.value is None or x.info.size != 1]
    per_tensor = all(not x.quantization or x.quantization.axis is None for x in made | read)
    narrow = len(variables) == 1 and variables[0].dtype.kind in "iu" and variables[0].dtype.itemsize <= 2
    return variables[0] if narrow and per_tensor else None


def tabulate(layers: Sequence[Layer], x: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Every stored value of x, in the order of its bits, and the last layer's output for it."""
    every = np.arange(1 << 8 * x.dtype.itemsize).astype(x.dtype)
    values = {x: every}
    for layer in layers:
        arrays = [values[t] if t in values else np.asarray(t.value).reshape(()) for t in layer.inputs]
        inputs = tuple(Tensor(t.info.replace(shape=a.shape), a) for t, a in zip(layer.inputs, arrays, strict=True))
        output = Tensor(layer.outputs[0].info.replace(shape=every.shape))
        (values[layer.outputs[0]],) = evaluate(Layer(layer.op, inputs, (output,), layer.name))
    return every, np.broadcast_to(values[layers[-1].outputs[0]], every.shape).copy()
