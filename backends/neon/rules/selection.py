"""Top k, non-maximum suppression and the end of an SSD."""

import math

import numpy as np

from armlet.backends.neon.kernels.selection import Detections, Selection, SoftSuppression
from armlet.backends.neon.lowering.context import Context, Fields, Fixed
from armlet.backends.neon.lowering.mapping import copy, dense, fold_rows, reshaped
from armlet.backends.neon.lowering.table import lowers
from armlet.backends.neon.lowering.terms import F32, Term, literal
from armlet.backends.neon.lowering.views import View
from armlet.backends.neon.rules.indexing import emit_gathering
from armlet.backends.neon.rules.patches import converted
from armlet.graph import Layer
from armlet.graph.sizes import hint, same
from armlet.ops.detection import DetectionPostProcess, SelectBoxes
from armlet.ops.indexing import Gather
from armlet.ops.reduction import TopK
from armlet.ops.selection import Survivors

_SHORTEST_BLOCK = 16


def _select(context: Context, kernel: Selection, scores: View, chosen: View, own: Fields) -> None:
    """The scores are [rows, count], and `chosen` is dense, with as many rows."""
    (rows, count), most = scores.shape, chosen.shape[-1]
    plane_stride = most + context.target.lanes if kernel.boxes else 0
    heap, planes = context.scratch((count + 1, np.int64), (4 * plane_stride, F32))
    stride = Fixed(1) if same(scores.strides[1], 1) else scores.strides[1]
    fields = {
        **{"scores": scores, "row_stride": scores.strides[0], "stride": stride, "count": count},
        **{"chosen": chosen, "most": most, "heap": heap, "planes": planes, "plane_stride": plane_stride},
        **own,
    }
    context.emit(kernel, fields, rows, 10 * scores.size)


def _declines_top(op: TopK, layer: Layer) -> str | None:
    sorts = hint(op.k) > max(1024, hint(layer.inputs[0].shape[op.axis]) // 8)
    return "a heap is slower than a sort for so large a k" if sorts else None


def _bounds(context: Context, op: TopK, scores: View) -> View:
    """For each row, the worst of the best of k blocks, which at least k scores reach and few others do."""
    rows, count = scores.shape
    blocks = scores.along(1, slice(count - count % op.k)).reshape((rows, op.k, count // op.k))
    for function in ("max", "min") if op.largest else ("min", "max"):
        folded = View.new((*blocks.shape[:-1], 1), scores.dtype)
        fold_rows(context, Term("load", scores.dtype, source=blocks).fold(function), folded, blocks.shape)
        blocks = folded.reshape(folded.shape[:-1])
    return blocks


@lowers(TopK, declines=_declines_top)
def top_k(context: Context, op: TopK, layer: Layer) -> None:
    x = context.view(layer.inputs[0]).move_axis(op.axis, -1)
    *outer, count = x.shape
    rows = math.prod(outer)
    x = dense(context, x).reshape((rows, count))
    values, indices = (View.new((rows, op.k), y.dtype) for y in layer.outputs)
    scores = converted(context, x, "float32", slack=False) if x.dtype == np.float16 else x
    pruning = {"bounds": _bounds(context, op, scores)} if hint(count) >= _SHORTEST_BLOCK * hint(op.k) else {}
    _select(context, Selection(op.largest, nan_first=op.largest, pruned=bool(pruning)), scores, indices, pruning)
    emit_gathering(context, Gather(1, batch_dims=1, from_end=False), x, indices, values)
    for tensor, view in zip(layer.outputs, (values, indices), strict=True):
        context.views[tensor] = view.reshape((*outer, op.k)).move_axis(-1, op.axis)


def _declines_survivors(op: Survivors, layer: Layer) -> str | None:
    return None if all(x.dtype == F32 for x in layer.inputs) else "it compares boxes in float32 only"


@lowers(Survivors, declines=_declines_survivors)
def survivors(context: Context, op: Survivors, layer: Layer) -> None:
    boxes, scores = map(context.view, layer.inputs)
    images, classes, count = scores.shape
    fields = {
        "boxes": dense(context, boxes),
        "rows_per_image": classes,
        "most_overlap": np.array([op.iou_threshold], F32),
    }
    if op.score_threshold is not None:  # a score must be above it, and none is above infinity or reaches NaN
        threshold = np.array([op.score_threshold], F32)
        fields["least"] = np.where(threshold < np.inf, np.nextafter(threshold, np.inf), np.nan)
    kernel = Selection(bounded="least" in fields, boxes="corners")
    _select(
        context, kernel, reshaped(context, scores, (images * classes, count)), context.output(layer.outputs[0]), fields
    )


@lowers(SelectBoxes)
def select_boxes(context: Context, op: SelectBoxes, layer: Layer) -> None:
    names = "boxes", "given_scores", "most_overlap", "least", "sigma", "indices", "kept_scores", "found"
    views = [*(dense(context, context.view(x)) for x in layer.inputs), *map(context.output, layer.outputs)]
    count = layer.inputs[1].shape[0]
    spaces = context.scratch((count, np.int64), (count, F32), (count, F32), (count, np.uint8))
    fields: Fields = dict(zip((*names, "candidates", "scores", "queued", "seen"), (*views, *spaces), strict=True))
    context.emit(SoftSuppression(), {**fields, "count": count, "most": op.count}, 1, 10 * count * op.count)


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
    decoding = {"boxes": boxes, "box_stride": boxes.shape[-1], "anchors": anchors, "scales": np.array(op.scales, F32)}
    thresholds = {"least": np.array([op.score_threshold], F32), "most_overlap": np.array([op.iou_threshold], F32)}
    columns = rivalry.along(0, 0).transpose((1, 0))
    most_kept = min(op.detections_per_class if op.use_regular_nms else count, op.max_detections, count)
    kept = View.new((columns.shape[0], most_kept), np.int64)
    _select(context, Selection(bounded=True, boxes="anchored"), columns, kept, decoding | thresholds)
    corners, labels, confidences, found = map(context.output, layer.outputs)
    for output in (corners, labels, confidences):
        copy(context, View.of(np.zeros((), F32)), output)
    fields = {
        **decoding,
        **{"scores": scores, "score_stride": scores.strides[1], "classes": op.num_classes},
        **{"rivalry": rivalry, "rivalry_stride": rivalry.strides[1], "columns": rivalry.shape[2]},
        **{"survivors": kept, "most_kept": most_kept, "most_merged": op.max_detections},
        **{"out_corners": corners, "out_labels": labels, "out_scores": confidences, "found": found},
        "merged": context.scratch((2 * op.max_detections + 2, np.int64))[0],
        "best_labels": int(not op.use_regular_nms),
        "row_stride": 1 if op.use_regular_nms else op.max_classes_per_detection,
        "labels_each": 1 if op.use_regular_nms else min(op.max_classes_per_detection, op.num_classes),
    }
    context.emit(Detections(), fields, 1, 10 * kept.size)
