"""A detector learns from boxes in exported C."""

import numpy as np
import pytest

import circlet
from support import detectors
from support import firmware as c
from support.boxes import scenes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("layout", "target"), [("ssd_with_tail", "generic"), ("yolov8", "cortex-m4")]
)
def test_it_follows_the_host(layout, target, tmp_path):
    model = circlet.load(getattr(detectors, layout)(tmp_path / "m.tflite"))
    settings = {"loss": "detection", "batch_size": 2, "optimizer": circlet.SGD(1e-2)}
    c.assert_follows_host(model, *scenes(8), tmp_path / "c", target, **settings)


def test_boxes_are_checked(tmp_path):
    model = circlet.load(detectors.ssd(tmp_path / "m.tflite"))
    device = c.Library(model, tmp_path / "c", loss="detection").started()

    def status(*row):
        boxes = np.full((device.library.macros["TARGET_COUNT"] // 6, 6), -1, np.float32)
        boxes[3] = *row, 0
        return device.add_sample(scenes(1)[0], boxes, None)

    assert status(1, 0, 0.2, 1, 0.4) == c.OK
    for label in (2, -2, 0.5):
        assert status(label, 0, 0.2, 1, 0.4) == c.BAD_TARGET
    assert status(1, 0, 6, 20, 12) == status(1, 0, 0.4, 1, 0.2) == c.BAD_TARGET
