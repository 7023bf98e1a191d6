"""Layers that pick some of their input."""

import numpy as np

from armlet.backends.ref.table import implements
from armlet.graph import Layer
from armlet.ops.selection import Distinct, SelectBoxes


@implements(SelectBoxes)
def select_boxes(op: SelectBoxes, layer: Layer, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    lows, highs = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    selected = []
    for batch, label in np.ndindex(scores.shape[:2] if scores.size else (0, 0)):
        low, high, score = lows[batch], highs[batch], scores[batch, label]
        area = np.prod(high - low, -1)
        left = np.arange(score.size) if op.score_threshold is None else np.flatnonzero(score > op.score_threshold)
        left = left[np.argsort(-score[left], kind="stable")]
        for _ in range(op.most):
            if not left.size:
                break
            best, left = left[0], left[1:]
            selected.append((batch, label, best))
            shared = np.prod(np.maximum(np.minimum(high[left], high[best]) - np.maximum(low[left], low[best]), 0), -1)
            left = left[~(shared / (area[left] + area[best] - shared) > op.iou_threshold)]
    return np.array(selected, np.int64).reshape(-1, 3)


@implements(Distinct)
def distinct(op: Distinct, layer: Layer, x: np.ndarray) -> list[np.ndarray]:
    _, first, inverse, counts = np.unique(x, True, True, True, op.axis if x.ndim > 1 else None)
    order = np.arange(first.size) if op.ascending else np.argsort(first)
    return [first[order], np.argsort(order)[inverse.ravel()], counts[order]]
