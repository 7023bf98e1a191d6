"""Values that a model leaves to the runtime."""

import numpy as np
import pytest

from tests.importers.tflite.oracle import assert_matches_litert
from tests.importers.tflite.writer import Constant, Input, Output, single_operator, variable


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_first_value_of_a_quantised_variable(dtype):
    data, feed = single_operator("DEQUANTIZE", [variable((2,), dtype, (0.25, 9))], [Output()])
    assert_matches_litert(data, [feed])


def test_null_detections_per_class_means_the_default():
    count = 120
    boxes = np.zeros((1, count, 4), np.float32)
    scores = np.linspace(0.1, 0.9, count, dtype=np.float32).reshape(1, count, 1)
    anchors = np.float32([[2 * i, 0, 1, 1] for i in range(count)])
    data, feed = single_operator(
        "TFLite_Detection_PostProcess",
        [Input(boxes), Input(scores), Constant(anchors)],
        [Output() for _ in range(4)],
        max_detections=count,
        max_classes_per_detection=1,
        detections_per_class=None,
        use_regular_nms=True,
        num_classes=1,
        nms_iou_threshold=0.5,
        **dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 1.0),
    )
    assert_matches_litert(data, [feed])
