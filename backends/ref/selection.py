"""Layers that pick some of their input."""

import numpy as np

from armlet.backends.ref.detection import overlaps
from armlet.backends.ref.table import implements
from armlet.graph import Layer
from armlet.ops.selection import Distinct, NonMaxSuppression


@implements(NonMaxSuppression)
def non_max_suppression(op: NonMaxSuppression, layer: Layer, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    ends = boxes[..., :2], boxes[..., 2:]
    corners, selected = np.concatenate([np.minimum(*ends), np.maximum(*ends)], -1), []
    for batch, label in np.ndindex(scores.shape[:2] if scores.size else (0, 0)):
        score = scores[batch, label]
        left = np.arange(score.size) if op.score_threshold is None else np.flatnonzero(score > op.score_threshold)
        left = left[np.argsort(-score[left], kind="stable")]
        for _ in range(min(op.most, left.size)):
            selected.append((batch, label, left[0]))
            left = left[1:][~(overlaps(corners[batch, left[0]], corners[batch, left[1:]]) > op.iou_threshold)]
            if not left.size:
                break
    return np.array(selected, np.int64).reshape(-1, 3)


@implements(Distinct)
def distinct(op: Distinct, layer: Layer, x: np.ndarray) -> list[np.ndarray]:
    _, first, inverse, counts = np.unique(x, True, True, True, op.axis if x.ndim > 1 else None)
    order = np.arange(first.size) if op.ascending else np.argsort(first)
    return [first[order], np.argsort(order)[inverse.ravel()], counts[order]]
