import pytest

import circlet
from circlet.fleet.protocol import BEST, LAST, START
from circlet.fleet.scoring import score
from circlet.fleet.verdict import decide
from support.masks import segmenter, squares


def test_a_device_reports_a_segmenters_mean_iou():
    model, (pictures, masks) = segmenter(), squares(4)
    x, y = pictures.astype("float32") / 255, masks.astype("int64")
    scores = score(
        circlet.Trainer(model, loss="cross_entropy", threads=1), model, (x, y), counts_classes=False
    )
    assert scores["mean_iou"] == pytest.approx(circlet.evaluate(model, x, y)["mean_iou"])


@pytest.mark.parametrize("share", ["mean_iou", "mean_ap"])
def test_answering_background_everywhere_does_not_win(share):
    common = {"num-examples": 50}
    start = common | {"loss": 0.5, "accuracy": 0.8, share: 0.5}
    blank = common | {"loss": 0.4, "accuracy": 0.9, share: 0.3}
    good = common | {"loss": 0.45, "accuracy": 0.85, share: 0.6}
    assert decide([{START: start, LAST: blank}], []).winner is None
    assert decide([{START: start, LAST: blank, BEST: good}], []).winner == BEST
