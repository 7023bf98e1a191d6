"""Choosing among overlapping boxes."""

from armlet import ops
from armlet.errors import expect
from armlet.graph import Tensor
from armlet.importers.tflite.table import converts, integer
from armlet.tracer import Tracer


@converts(
    "TFLite_Detection_PostProcess",
    ignores="_output_quantized _output_types _output_shapes _support_output_type_float_in_quantized_op",
)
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
        int(max_detections),
        int(num_classes),
        float(nms_score_threshold),
        float(nms_iou_threshold),
        (float(y_scale), float(x_scale), float(h_scale), float(w_scale)),
        int(max_classes_per_detection),
        100 if detections_per_class is None else int(detections_per_class),
        bool(use_regular_nms),
    )
    return net.layer_outputs(op, *map(net.real, (boxes, scores, anchors)))


@converts("NON_MAX_SUPPRESSION_V5")
def soft_non_max_suppression(
    net: Tracer, boxes: Tensor, scores: Tensor, count: Tensor, iou: Tensor, least: Tensor, sigma: Tensor
) -> list[Tensor]:
    most = integer(net, count, "the most boxes to select")
    expect(most >= 0, "a number of boxes that is not negative", most)
    return net.layer_outputs(ops.SelectBoxes(most), boxes, scores, *(net.reshape(x, ()) for x in (iou, least, sigma)))


@converts("NON_MAX_SUPPRESSION_V4")
def non_max_suppression(
    net: Tracer, boxes: Tensor, scores: Tensor, count: Tensor, iou: Tensor, least: Tensor
) -> list[Tensor]:
    indices, _, found = soft_non_max_suppression(net, boxes, scores, count, iou, least, net.constant(0.0))
    return [indices, found]
