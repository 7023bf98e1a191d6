"""A list of arrays as the two tensors that a model holds a sequence in. See `importers.onnx.sequences`."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def packed(items: Sequence[ArrayLike], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The elements and the layout."""
    arrays = list(map(np.asarray, items))
    elements = np.concatenate([x.ravel() for x in arrays]) if arrays else np.empty(0, dtype)
    runs = itertools.groupby(x.shape for x in arrays)
    return elements, np.array([n for shape, run in runs for n in (len([*run]), len(shape), *shape)], np.int64)


def unpacked(elements: np.ndarray, layout: np.ndarray) -> list[np.ndarray]:
    numbers = iter(layout.tolist())
    shapes = [shape for count in numbers for shape in [tuple(itertools.islice(numbers, next(numbers)))] * count]
    ends = itertools.accumulate(map(math.prod, shapes))
    return [elements[end - math.prod(shape) : end].reshape(shape) for shape, end in zip(shapes, ends, strict=True)]
