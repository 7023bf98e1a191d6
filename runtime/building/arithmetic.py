"""What layers make of small integer tensors whose elements are sizes, as shape arithmetic has them."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from armlet import ops
from armlet.backend.registry import evaluate
from armlet.graph import Layer, Tensor
from armlet.graph.formulas import sizes_in
from armlet.graph.sizes import at_most, clamped, is_positive, maximum, minimum
from armlet.graph.tensor import TensorInfo

MOST_ELEMENTS = 64
_MOVES = (ops.Reshape, ops.Transpose, ops.StridedSlice, ops.BroadcastTo, ops.Concat, ops.Gather)


class _Beyond(Exception):
    """The result has no formula."""


def is_small(info: TensorInfo) -> bool:
    plain = info.dtype.name in ("int64", "int32", "bool") and not info.quantization
    return plain and not info.is_symbolic and info.size <= MOST_ELEMENTS


def _floor_div(a: int, b: int) -> int:
    if not at_most(1, b) and not at_most(b, -1):
        raise _Beyond
    return a // b


def _div(a: int, b: int) -> int:
    return _floor_div(maximum(a, 0), b) - _floor_div(maximum(-a, 0), b)


def _differs(a: int, b: int) -> int:
    return is_positive(a - b) + is_positive(b - a)


# Truth is 1 or 0, and none of these records a guard.
_FUNCTIONS: dict[str, Callable[..., int]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg},
    **{"div": _div, "floor_div": _floor_div, "maximum": maximum, "minimum": minimum, "not_equal": _differs},
    "mod": lambda a, b: a - _floor_div(a, b) * b,
    "fmod": lambda a, b: a - _div(a, b) * b,
    "abs": lambda a: maximum(a, -a),
    "relu": lambda a: maximum(a, 0),
    "square": lambda a: a * a,
    "equal": lambda a, b: 1 - _differs(a, b),
    "less": lambda a, b: is_positive(b - a),
    "less_equal": lambda a, b: is_positive(b - a + 1),
    "greater": lambda a, b: is_positive(a - b),
    "greater_equal": lambda a, b: is_positive(a - b + 1),
    "where": lambda c, a, b: b + c * (a - b),
}
_ON_TRUTH: dict[str, Callable[..., int]] = {"and": minimum, "or": maximum, "xor": _differs, "not": lambda a: 1 - a}
_FOLDS: dict[str, Callable[..., int]] = {"sum": operator.add, "prod": operator.mul, "max": maximum, "min": minimum}


def _each(function: Callable[..., Any], *operands: np.ndarray) -> np.ndarray:
    return np.array(np.frompyfunc(function, len(operands), 1)(*operands), object)


def result_of(layer: Layer, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """The output as an array of ints and sizes, given the inputs as such, if it has a formula."""
    op, output = layer.op, layer.outputs[0]
    if isinstance(op, ops.Sizes):
        return np.array(op.values, object)
    if isinstance(op, _MOVES):
        return None if any(sizes_in(op)) else _moved(layer, operands)
    if isinstance(op, ops.Cast):
        return _each(lambda a: _differs(a, 0), *operands) if output.dtype == bool else operands[0]
    if isinstance(op, ops.Reduce) and op.function in _FOLDS and operands[0].size:
        rows = np.moveaxis(operands[0], op.axes, range(len(op.axes))).reshape(-1, output.info.size)
        return functools.reduce(functools.partial(_each, _FOLDS[op.function]), rows).reshape(output.shape)
    if not isinstance(op, ops.Elementwise):
        return None
    if op.function == "clip":
        low, high = (bound if math.isfinite(bound) else math.copysign(2**63, bound) for bound in op.parameters)
        return _each(lambda a: clamped(a, int(low), int(high)), *operands) if low % 1 == high % 1 == 0 else None
    function = _FUNCTIONS.get(op.function) or (_ON_TRUTH.get(op.function) if output.dtype == bool else None)
    try:
        return function and _each(function, *operands)
    except _Beyond:
        return None


def _moved(layer: Layer, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """The layer moves each element's number among the inputs, which then picks the element."""
    moved = operands[:1] if isinstance(layer.op, ops.Gather) else operands
    if any(x.value is None for x in layer.inputs[len(moved) :]):
        return None
    ends = np.cumsum([x.size for x in moved])
    numbers = [np.arange(end - x.size, end).reshape(x.shape) for x, end in zip(moved, ends, strict=True)]
    inputs = (*(Tensor(TensorInfo(x.shape, np.int64), x) for x in numbers), *layer.inputs[len(moved) :])
    (chosen,) = evaluate(Layer(layer.op, inputs, (Tensor(TensorInfo(layer.outputs[0].shape, np.int64)),), layer.name))
    return np.concatenate([x.ravel() for x in moved])[chosen.ravel()].reshape(chosen.shape)
