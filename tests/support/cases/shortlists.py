"""Cases of top-k and of suppression."""

import numpy as np

from circlet.ops.shortlists import DETECTION
from support.cases.mediapipe import in_delegate
from support.cases.table import case, simple

simple("TOPK_V2", "few", (2, 3, 37), ints=[5])
simple("TOPK_V2", "all", (1, 9), ints=[9])
simple("TOPK_V2", "one", (2, 4), ints=[1])


def suppression(op, most, *limits):
    def build(net):
        boxes, scores = net.input(40, 4), net.input(40)
        net.op(op, boxes, scores, net.ints(most), *map(net.constant, limits))

    return build


for name, most in {"cut_short": 6, "filled_up": 45}.items():
    case("NON_MAX_SUPPRESSION_V4", name, suppression("NON_MAX_SUPPRESSION_V4", most, 0.2, -0.5))
case("NON_MAX_SUPPRESSION_V5", "hard", suppression("NON_MAX_SUPPRESSION_V5", 30, 0.4, 0.3, 0))


def detector(net, offsets, scores, **options):
    anchors = net.constant(net.rng.uniform(0.3, 0.7, (offsets.shape[1], 4)))
    usual = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3}
    usual |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.4}
    usual |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    return net.op(DETECTION, offsets, scores, anchors, **usual | options)


def detections(model, inputs):
    """LiteRT leaves the places after its last detection as they were."""
    *listed, count = in_delegate(model, inputs)
    attrs = model.graph.nodes[-1].attrs
    slots = 1 if attrs.get("use_regular_nms") else attrs["max_classes_per_detection"]
    for array in listed:
        array[:, slots * int(count[0]) :] = np.float32(0)
    return [*listed, count]


for name, options in {
    "fast": {},
    "few": {"nms_score_threshold": 3.5, "num_classes": 4, "max_detections": 20},
    "two_classes": {"max_classes_per_detection": 2},
    "regular": {"use_regular_nms": True, "max_detections": 12},
    "regular_few": {"use_regular_nms": True, "detections_per_class": 2, "max_detections": 9},
}.items():
    case(
        DETECTION,
        name,
        lambda net, options=options: detector(
            net, net.input(1, 30, 6), net.input(1, 30, 4), **options
        ),
        oracle=detections,
    )
