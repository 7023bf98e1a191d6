"""Layers that pick some of their input."""

import numpy as np

from armlet.backends.ref.detection import ordered_corners, overlaps
from armlet.backends.ref.table import implements
from armlet.graph import Layer
from armlet.ops.selection import Distinct, Survivors


@implements(Survivors)
def survivors(op: Survivors, layer: Layer, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    corners = ordered_corners(boxes)
    chosen = np.full(layer.outputs[0].shape, -1)
    for batch, label in np.ndindex(scores.shape[:2] if chosen.size else (0, 0)):
        score = scores[batch, label]
        left = np.arange(score.size) if op.score_threshold is None else np.flatnonzero(score > op.score_threshold)
        left = left[np.argsort(-score[left], kind="stable")]
        for place in range(chosen.shape[2]):
            if not left.size:
                break
            chosen[batch, label, place] = left[0]
            left = left[1:][~(overlaps(corners[batch, left[0]], corners[batch, left[1:]]) > op.iou_threshold)]
    return chosen


@implements(Distinct)
def distinct(op: Distinct, layer: Layer, x: np.ndarray) -> list[np.ndarray]:
    _, first, inverse, counts = np.unique(x, True, True, True, op.axis if x.ndim > 1 else None, equal_nan=op.equal_nan)
    order = np.arange(first.size) if op.ascending else np.argsort(first)
    return [first[order], np.argsort(order)[inverse.ravel()], counts[order]]
