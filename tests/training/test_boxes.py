"""A detector's loss, its gradient and its scores, in each layout."""

import numpy as np
import pytest

import circlet
from circlet.analysis.detector import Scores
from circlet.analysis.tail import network_of
from circlet.data.augmentation import Augment
from circlet.training.detections import Precisions, Suppressor
from support import detectors
from support.boxes import coco_precisions, object_scores, picture_loss, scenes, suppressed
from support.oracles import Float64Model, assert_close, run_litert

SIZE = 32
LAYOUTS = [
    ("ssd", ".onnx"),
    ("ssd", ".tflite"),
    ("ssd_with_tail", ".tflite"),
    ("yolov5", ".onnx"),
    ("yolov5", ".tflite"),
    ("yolov8", ".onnx"),
    ("yolov8", ".tflite"),
]
SCORINGS = {"ssd": "softmax", "yolov5": "objectness"}


def corners(centres, sizes):
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def decoded(layout, suffix, outputs):
    """The boxes and the probabilities."""
    if layout == "ssd":
        return outputs[1], outputs[0]
    if layout == "ssd_with_tail":
        offsets, priors = outputs[0][..., [1, 0, 3, 2]], detectors.priors(SIZE)
        centres = priors[:, :2] + offsets[..., :2] / 10 * priors[:, 2:]
        return corners(centres, priors[:, 2:] * np.exp(offsets[..., 2:] / 5)), outputs[1][..., 1:]
    table = outputs[0] if layout == "yolov5" else outputs[0].swapaxes(1, 2)
    boxes = corners(table[..., :2], table[..., 2:4])
    return boxes / (SIZE if suffix == ".onnx" else 1), table[..., 4:]


@pytest.mark.parametrize(("layout", "suffix"), LAYOUTS)
def test_the_loss_and_its_gradient(layout, suffix, tmp_path):
    model = circlet.load(getattr(detectors, layout)(tmp_path / f"m{suffix}"))
    x, y = scenes(3)
    y[2] = -1
    x = x.transpose(0, 3, 1, 2) if suffix == ".onnx" else x
    oracle = Float64Model(network_of(model))
    start = oracle.weights

    def loss_at(weights):
        oracle.weights = weights
        pictures = zip(*decoded(layout, suffix, oracle.run([np.float64(x)])), y, strict=True)
        return np.mean([picture_loss(*each, SCORINGS.get(layout, "logistic")) for each in pictures])

    trainer = circlet.Trainer(model, loss="detection", optimizer=circlet.SGD(1.0), threads=1)
    assert trainer.step(x, y) == pytest.approx(loss_at(start), rel=2e-5)
    moved, rng = Float64Model(network_of(trainer.model)).weights, np.random.default_rng(0)
    assert not any(
        values.size == detectors.BINS and values.max() == 15 for values in start.values()
    )
    for name, values in start.items():
        step = 1e-6 * rng.normal(size=values.shape)
        rise = (loss_at(start | {name: values + step}) - loss_at(start | {name: values - step})) / 2
        gradient = values - moved[name]
        scale = np.linalg.norm(gradient) * 1e-6
        assert_close(np.sum(gradient * step), rise, 1e-3, scale)


def test_average_precision_is_that_of_pycocotools():
    rng, (_, truths) = np.random.default_rng(0), scenes(40, classes=3, most=3)
    truths = np.concatenate([truths, rng.random((40, 3, 1)) < 0.15], -1).astype(np.float32)
    truths[::9] = -1
    scores, expected = Scores(4, "logistic", 0.0), []
    precisions, suppressor = Precisions(scores), Suppressor(scores, 30)
    for rows in truths:
        near = rows[rng.integers(3, size=30)]
        boxes = np.where(near[:, :1] < 0, [0.2, 0.2, 0.6, 0.7], near[:, 1:5])
        boxes += rng.normal(0, 0.05, boxes.shape)
        logits = rng.normal(-5, 2, (30, 4)) + 2 * (near[:, :1] == np.arange(4))
        precisions.add(suppressor.detections(np.concatenate([boxes, logits], 1)), rows)
        expected.append(suppressed(boxes, 1 / (1 + np.exp(-logits))))
    wanted, found = coco_precisions(expected, truths, 4), precisions.by_class()[0].mean(2).T
    assert wanted[0, :3].min() > 0.2 and wanted[0, :3].max() < 0.95
    assert_close(found[:, :3], wanted[:, :3], 1e-9)
    assert np.isnan(found[:, 3]).all()


def trained(path, x, y):
    options = {"loss": "detection", "optimizer": circlet.Adam(4e-3), "batch_size": 8, "threads": 1}
    trainer = circlet.Trainer(circlet.load(path), **options)
    trainer.fit(x, y, 6)
    circlet.save(trainer.model, path)
    return circlet.load(path)


def test_the_score_is_that_of_the_file_with_its_own_suppression(tmp_path):
    path, (x, y) = detectors.ssd_with_tail(tmp_path / "m.tflite"), scenes(30, 1)
    scores = circlet.evaluate(trained(path, *scenes(96)), x, y, "detection", 1, metrics="all")
    found = [
        [*zip(labels[: int(count)], boxes[:, [1, 0, 3, 2]], shares, strict=False)]
        for boxes, labels, shares, count in zip(*run_litert(path, [x]), strict=True)
    ]
    wanted = coco_precisions(found, y, 2)
    assert wanted[0].min() > 0.3
    assert_close(scores["average_precision"], wanted[0], 1e-6)
    assert scores["coco_ap"] == pytest.approx(wanted.mean())


def test_the_score_of_a_file_that_only_decodes(tmp_path):
    path, (x, y) = detectors.yolov5(tmp_path / "m.tflite"), scenes(20, 1)
    scores = circlet.evaluate(trained(path, *scenes(96)), x, y, "detection", 1)
    found = [
        suppressed(boxes, object_scores(shares, "objectness"))
        for boxes, shares in zip(*decoded("yolov5", ".tflite", run_litert(path, [x])), strict=True)
    ]
    assert 0.2 < scores["mean_ap"] == pytest.approx(coco_precisions(found, y, 2)[0].mean())


def test_flips_and_shifts_move_the_boxes():
    x, y = scenes(50, classes=1, most=1)
    hook = Augment("both", shift=5, moves_boxes=True)
    pictures, moved = hook(x, y, np.random.default_rng(0))
    assert (moved[:, 0, 1:5] != y[:, 0, 1:]).any(1).mean() > 0.9
    is_inner = (y[:, 0, 1:] % 1 > 0).all(1)  # an object at the edge is repeated with the edge
    for picture, (row,) in zip(pictures[is_inner], moved[is_inner], strict=True):
        rows, columns = np.nonzero(picture[..., 0] == 1)
        sides = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert_close(row[1:5] * SIZE, np.float32(sides))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([2, 0.1, 0.1, 0.5, 0.5], "2 classes of objects"),
        ([0, 3, 3, 20, 20], "fractions of the picture"),
        ([0, 0.5, 0.5, 0.2, 0.2], "then right and bottom"),
        ([0, np.nan, 0.1, 0.5, 0.5], "NaN in row 1"),
    ],
)
def test_boxes_that_are_none(row, cause, tmp_path):
    model, (x, y) = circlet.load(detectors.ssd(tmp_path / "m.tflite")), scenes(2)
    y[1, 0] = row
    with pytest.raises(circlet.DataError, match=cause):
        circlet.evaluate(model, x, y, "detection", 1)
