"""Types that NumPy lacks, as the model computes them. bfloat16 is held as float32, and short integers as bytes."""

from __future__ import annotations

import numpy as np

from armlet.building.tracer import Tracer
from armlet.graph import Tensor

BFLOAT16 = 16
SHORT_INTEGERS = {21: (2, 0, 15), 22: (3, -8, 7), 25: (2, 0, 3), 26: (3, -2, 1)}
"""For each of TensorProto's codes: the code of the type that holds it, and its least and greatest value."""

MOVERS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)
"""Operators whose result has the type and the values of their first input, so any type may stand in for it."""


def to_bfloat16(net: Tracer, x: Tensor) -> Tensor:
    """The nearest float32 whose low 16 bits are zero, with ties to even."""
    x = net.rounded(x, np.float32)
    bits = net.reinterpret(x, None, np.uint32)
    is_odd = net.elementwise("and", net.elementwise("shift_right", bits, 16), 1)
    nearest = net.elementwise("and", net.add(net.add(bits, 0x7FFF), is_odd), 0xFFFF0000)
    return net.where(net.elementwise("isnan", x), x, net.reinterpret(nearest, None, np.float32))
