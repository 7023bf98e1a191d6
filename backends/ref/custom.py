"""Operators that users registered."""

import numpy as np

from armlet.backends.ref.table import implements
from armlet.errors import expect
from armlet.graph import Layer
from armlet.ops.custom import REGISTERED, Custom


@implements(Custom)
def custom(op: Custom, layer: Layer, *arrays: np.ndarray) -> list[np.ndarray]:
    # Copies, because the arrays may be the caller's own or the model's weights.
    result = REGISTERED[op.name](*map(np.array, arrays), **op.attributes)
    results = list(result) if isinstance(result, list | tuple) else [result]
    expect(len(results) == len(op.outputs), f"{len(op.outputs)} results from the registered function", len(results))
    return results
