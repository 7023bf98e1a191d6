"""Sequences of tensors.

A sequence is two tensors: its items' elements end to end, and each item's rank and extents end to end. So it passes
through branches and loops like any other value, and where the shapes are known the second tensor folds away.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from armlet.building.tracer import Tracer
from armlet.errors import expect
from armlet.graph import Tensor
from armlet.graph.tensor import normalize_axis
from armlet.importers.onnx.common import element_type, scalar
from armlet.importers.onnx.table import converts


def _packed(net: Tracer, items: Sequence[Tensor], dtype: np.dtype) -> list[Tensor]:
    elements = net.concat([np.empty(0, dtype), *(net.reshape(x, (x.info.size,)) for x in items)])
    return [elements, net.constant([n for x in items for n in (x.rank, *x.shape)], np.int64)]


def _items(net: Tracer, elements: Tensor, layout: Tensor) -> list[Tensor]:
    numbers = iter(net.integers(layout))
    shapes = [list(itertools.islice(numbers, rank)) for rank in numbers]
    parts = net.split(elements, [math.prod(shape) for shape in shapes])
    return [net.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def _position(net: Tracer, position: Tensor, count: int, highest: int) -> int:
    value = scalar(net, position)
    expect(-count <= value <= highest, f"a position in [{-count}, {highest}]", value)
    return value


@converts("SequenceEmpty")
def sequence_empty(net: Tracer, *, dtype: int = 1) -> list[Tensor]:
    return _packed(net, [], element_type(dtype))


@converts("SequenceConstruct")
def sequence_construct(net: Tracer, first: Tensor, *others: Tensor) -> list[Tensor]:
    return _packed(net, [first, *others], first.dtype)


@converts("SequenceInsert")
def sequence_insert(
    net: Tracer, elements: Tensor, layout: Tensor, x: Tensor, position: Tensor | None = None
) -> list[Tensor]:
    if position is None:
        return [net.concat(pair) for pair in zip((elements, layout), _packed(net, [x], x.dtype), strict=True)]
    items = _items(net, elements, layout)
    items.insert(_position(net, position, len(items), len(items)), x)
    return _packed(net, items, elements.dtype)


@converts("SequenceErase")
def sequence_erase(net: Tracer, elements: Tensor, layout: Tensor, position: Tensor | None = None) -> list[Tensor]:
    items = _items(net, elements, layout)
    del items[_position(net, position or net.constant(-1), len(items), len(items) - 1)]
    return _packed(net, items, elements.dtype)


@converts("SequenceAt")
def sequence_at(net: Tracer, elements: Tensor, layout: Tensor, position: Tensor) -> Tensor:
    items = _items(net, elements, layout)
    return items[_position(net, position, len(items), len(items) - 1)]


@converts("SequenceLength")
def sequence_length(net: Tracer, elements: Tensor, layout: Tensor) -> Tensor:
    return net.constant(len(_items(net, elements, layout)), np.int64)


@converts("ConcatFromSequence")
def concat_from_sequence(net: Tracer, elements: Tensor, layout: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    items = _items(net, elements, layout)
    expect(items, "a sequence with an item", "an empty one")
    return net.stack(items, axis) if new_axis else net.concat(items, axis)


@converts("SplitToSequence")
def split_to_sequence(
    net: Tracer, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    extent = x.shape[normalize_axis(axis, x.rank)]
    if split and split.rank:
        return _packed(net, net.split(x, net.integers(split), axis), x.dtype)
    each = scalar(net, split) if split else 1
    expect(each > 0, "a positive split", each)
    items = [net.along(x, axis, slice(i, i + each) if split or keepdims else i) for i in range(0, extent, each)]
    return _packed(net, items, x.dtype)
