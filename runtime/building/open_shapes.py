"""What can be said of a layer's outputs while some of its inputs' extents are open.

Shape rules work on numbers, so they are tried at several sizes: an extent that differs between trials stays open.
The result only describes the network. Each call traces it again with its real shapes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from armlet import ops
from armlet.building.tracer import infer_outputs
from armlet.errors import ArmletError
from armlet.graph import Tensor
from armlet.graph.descriptor import Op
from armlet.graph.tensor import OPEN, TensorInfo
from armlet.ops.base import Composite

# Sizes with many divisors. A composite layer is expanded for each trial, which for an LSTM takes time for every step.
_CORE_SIZES = (720_720, 1_441_440)
_COMPOSITE_SIZES = (24, 60)
_MOST_MIXED_TRIALS = 256
_TRIED_RANKS = range(9)


def open_outputs(op: Op, inputs: Sequence[Tensor], like: Sequence[TensorInfo]) -> list[TensorInfo]:
    op.check_parameters()
    if all(x.info.ranked for x in inputs):
        return _ranked_outputs(op, inputs, like)
    for rank in _TRIED_RANKS:
        ranked = [x if x.info.ranked else Tensor(x.info.replace(shape=[OPEN] * rank)) for x in inputs]
        for sizes in (itertools.repeat(1), itertools.repeat(_COMPOSITE_SIZES[0])):
            if isinstance(infos := _attempt(op, ranked, like, sizes), list):
                return [info.replace(shape=None) for info in infos]
    return [info.replace(shape=None) for info in like or [inputs[0].info]]


def _ranked_outputs(op: Op, inputs: Sequence[Tensor], like: Sequence[TensorInfo]) -> list[TensorInfo]:
    usual = _COMPOSITE_SIZES if isinstance(op, Composite) else _CORE_SIZES
    first, second, unit = (_attempt(op, inputs, like, itertools.repeat(size)) for size in (*usual, 1))
    if isinstance(first, list) and isinstance(second, list):
        return [_common(*infos) for infos in zip(first, second, unit if isinstance(unit, list) else first, strict=True)]
    if isinstance(op, ops.Reshape) and len(inputs) == 1 and op.shape.count(-1) <= 1:
        return [inputs[0].info.replace(shape=op.shape)]
    others = (_attempt(op, inputs, like, sizes) for sizes in _particular_sizes(op, inputs))
    for infos in itertools.chain((first, second, unit), others):
        if isinstance(infos, list):
            return [info.replace(shape=[OPEN] * info.rank if info.ranked else None) for info in infos]
    assert isinstance(first, ArmletError)
    first.args = (f"{first} (with {usual[0]} for each open extent; no other size that was tried fits)",)
    raise first


def _attempt(
    op: Op, inputs: Sequence[Tensor], like: Sequence[TensorInfo], sizes: Iterator[int]
) -> list[TensorInfo] | ArmletError:
    sized = [
        Tensor(x.info.replace(shape=[next(sizes) if n == OPEN else n for n in x.shape])) if x.info.is_open else x
        for x in inputs
    ]
    try:
        return infer_outputs(op, sized, like)
    except ArmletError as error:
        return error


def _particular_sizes(op: Op, inputs: Sequence[Tensor]) -> Iterator[Iterator[int]]:
    """For a layer that takes only certain sizes: those that its other operands and its parameters suggest."""
    named = sorted({n for x in inputs for n in x.shape if n > 0} | set(_integers(tuple(vars(op).values()))))
    yield from map(itertools.repeat, [*named, *range(2, 17)])
    mixed = itertools.product(named, repeat=sum(x.shape.count(OPEN) for x in inputs))
    yield from map(iter, itertools.islice(mixed, _MOST_MIXED_TRIALS))


def _integers(value: Any) -> list[int]:
    if isinstance(value, tuple):
        items = [n for item in value for n in _integers(item)]
        return [*items, sum(items)] if items else []
    return [value] if type(value) is int and value > 0 else []


def _common(*trials: TensorInfo) -> TensorInfo:
    if not all(info.ranked and info.rank == trials[0].rank for info in trials):
        return trials[0].replace(shape=None)
    extents = zip(*(info.shape for info in trials), strict=True)
    return trials[0].replace(shape=[sizes[0] if len(set(sizes)) == 1 else OPEN for sizes in extents])
