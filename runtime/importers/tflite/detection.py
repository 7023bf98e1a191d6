"""Choosing among overlapping boxes."""

from armlet import ops
from armlet.building.tracer import Tracer
from armlet.errors import expect
from armlet.graph import Tensor
from armlet.importers.tflite.table import converts, integer


# Converters copy every attribute of TensorFlow's node into the options, and LiteRT reads only those that it knows.
@converts("TFLite_Detection_PostProcess", ignores="*", gives="float32")
def detection_post_process(
    net: Tracer,
    boxes: Tensor,
    scores: Tensor,
    anchors: Tensor,
    *,
    max_detections: int = 0,
    num_classes: int = 0,
    nms_score_threshold: float = 0.0,
    nms_iou_threshold: float = 0.0,
    y_scale: float = 0.0,
    x_scale: float = 0.0,
    h_scale: float = 0.0,
    w_scale: float = 0.0,
    max_classes_per_detection: int = 0,
    detections_per_class: int | None = None,
    use_regular_nms: bool = False,
) -> list[Tensor]:
    op = ops.DetectionPostProcess(
        int(max_detections or 0),
        int(num_classes),
        float(nms_score_threshold or 0),
        float(nms_iou_threshold),
        (float(y_scale), float(x_scale), float(h_scale), float(w_scale)),
        int(max_classes_per_detection),
        100 if detections_per_class is None else int(detections_per_class),
        bool(int(use_regular_nms or 0)),
    )
    if boxes.rank == 3 and anchors.rank == 2:
        anchors = net.index(net.real(anchors), slice(boxes.shape[1]))  # there may be anchors to spare
    return net.layer_outputs(op, *map(net.real, (boxes, scores, anchors)))


@converts("NON_MAX_SUPPRESSION_V5", gives=("int32", "float32", "int32"))
def soft_non_max_suppression(
    net: Tracer, boxes: Tensor, scores: Tensor, count: Tensor, iou: Tensor, least: Tensor, sigma: Tensor
) -> list[Tensor]:
    most = integer(net, count, "the most boxes to select")
    expect(most >= 0, "a number of boxes that is not negative", most)
    return net.layer_outputs(ops.SelectBoxes(most), boxes, scores, *(net.reshape(x, ()) for x in (iou, least, sigma)))


@converts("NON_MAX_SUPPRESSION_V4", gives=("int32", "int32"))
def non_max_suppression(
    net: Tracer, boxes: Tensor, scores: Tensor, count: Tensor, iou: Tensor, least: Tensor
) -> list[Tensor]:
    indices, _, found = soft_non_max_suppression(net, boxes, scores, count, iou, least, net.constant(0.0))
    return [indices, found]
