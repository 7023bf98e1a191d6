"""The end of an SSD."""

import numpy as np

from armlet.backends.neon.kernels.detection import Suppression
from armlet.backends.neon.lowering.context import Context
from armlet.backends.neon.lowering.mapping import copy, dense, fold_rows
from armlet.backends.neon.lowering.table import lowers
from armlet.backends.neon.lowering.terms import F32, Term, literal
from armlet.backends.neon.lowering.views import View
from armlet.graph import Layer
from armlet.ops.detection import DetectionPostProcess


@lowers(DetectionPostProcess)
def detection_post_process(context: Context, op: DetectionPostProcess, layer: Layer) -> None:
    boxes, scores, anchors = (dense(context, context.view(x)) for x in layer.inputs)
    rivalry = scores = scores.along(2, slice(-op.num_classes, None))
    count = anchors.shape[0]
    if not op.use_regular_nms:
        rivalry = View.new((1, count, 1), F32)
        score = Term("load", F32, source=scores)
        best = score.apply("isnan", dtype=bool).apply("where", literal(-np.inf, F32), score, dtype=F32).fold("max")
        fold_rows(context, best, rivalry, scores.shape)
    corners, labels, confidences, found = map(context.output, layer.outputs)
    for output in (corners, labels, confidences):
        copy(context, View.of(np.zeros((), F32)), output)
    most_kept = min(op.detections_per_class if op.use_regular_nms else op.max_detections, count)
    heap, chosen, kept = context.scratch(
        (count + 1, np.int64), (2 * op.max_detections + 2, np.int64), (4 * most_kept + 4, F32)
    )
    fields = {
        **{"boxes": boxes, "box_step": boxes.shape[-1], "anchors": anchors, "count": count},
        **{"scores": scores, "score_step": scores.strides[1], "classes": op.num_classes},
        **{"rivalry": rivalry, "rivalry_step": rivalry.strides[1], "columns": rivalry.shape[2]},
        **{"heap": heap, "chosen": chosen, "corners": kept, "most_kept": most_kept, "most_merged": op.max_detections},
        **{"out_corners": corners, "out_labels": labels, "out_scores": confidences, "found": found},
        "numbers": np.array([op.score_threshold, op.iou_threshold, *op.scales], F32),
        "best_labels": int(not op.use_regular_nms),
        "row_step": 1 if op.use_regular_nms else op.max_classes_per_detection,
        "labels_each": 1 if op.use_regular_nms else min(op.max_classes_per_detection, op.num_classes),
    }
    context.emit(Suppression(), fields, 1, 10 * rivalry.size)
