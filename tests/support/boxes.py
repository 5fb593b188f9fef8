"""Pictures of coloured rectangles, and a detector's loss and scores, computed independently."""

import contextlib
import io
import math

import numpy as np

COLOURS = np.float32([[1, 0.1, 0.1], [0.1, 1, 0.1], [0.1, 0.1, 1]])


def scenes(count, seed=0, classes=2, size=32, most=2):
    """Pictures in 0 to 1, and rows of a class and four sides. A half holds at most one object."""
    rng = np.random.default_rng(seed)
    x = np.float32(0.15 * rng.random((count, size, size, 3)))
    y = np.full((count, most, 5), -1, np.float32)
    for picture, rows in zip(x, y, strict=True):
        for row, half in zip(rows, rng.permutation(2)[: rng.integers(1, 3)], strict=False):
            label, (width, height) = rng.integers(classes), rng.integers(size // 4, size // 2, 2)
            left = half * size // 2 + rng.integers(size // 2 - width + 1)
            top = rng.integers(size - height + 1)
            picture[top : top + height, left : left + width] = COLOURS[label]
            row[:] = label, *np.array([left, top, left + width, top + height]) / size
    return x, y


def write_yolo(folder, x, y, names=("red", "green")):
    from PIL import Image

    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    (folder / "classes.txt").write_text("\n".join(names))
    for number, (picture, rows) in enumerate(zip(x, y, strict=True)):
        Image.fromarray(np.uint8(255 * picture)).save(folder / f"images/{number:04}.png")
        lines = [
            f"{label:.0f} {(left + right) / 2} {(top + low) / 2} {right - left} {low - top}"
            for label, left, top, right, low in rows[rows[:, 0] >= 0].tolist()
        ]
        (folder / f"labels/{number:04}.txt").write_text("\n".join(lines))
    return folder


def _area(box):
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def _shared(a, b):
    return _area([max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])])


def iou(a, b):
    return _shared(a, b) / (_area(a) + _area(b) - _shared(a, b))


def _giou(a, b):
    hull = _area([min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])])
    return iou(a, b) - (hull - _area(a) - _area(b) + _shared(a, b)) / hull


def _surprise(shares, label, scoring):
    """The label of the background is None."""
    if scoring == "softmax":
        return -math.log(shares[0 if label is None else 1 + label])
    if scoring == "objectness":
        if label is None:
            return -math.log(1 - shares[0])
        return -math.log(shares[0]) + _surprise(shares[1:], label, "logistic")
    return -sum(math.log(p if index == label else 1 - p) for index, p in enumerate(shares))


def object_scores(shares, scoring):
    if scoring == "objectness":
        return shares[:, :1] * shares[:, 1:]
    return shares[:, 1:] if scoring == "softmax" else shares


def picture_loss(boxes, shares, truths, scoring):
    """As docs/reference/detectors.md states it. Every true box must touch six candidates."""
    scores, owners = object_scores(shares, scoring), {}
    for label, *truth in truths[truths[:, 0] >= 0].tolist():
        fits = np.array([iou(box, truth) for box in boxes])
        for place in np.argsort(-(fits**4) * np.sqrt(scores[:, int(label)]))[:6]:
            assert fits[place] > 0
            if place not in owners or fits[place] > iou(boxes[place], owners[place][1]):
                owners[place] = int(label), truth
    positives = max(len(owners), 6)
    others = [place for place in np.argsort(-scores.sum(1)) if place not in owners]
    total = sum(_surprise(shares[place], None, scoring) for place in others[: 3 * positives])
    for place, (label, truth) in owners.items():
        total += _surprise(shares[place], label, scoring) + 3 * (1 - _giou(boxes[place], truth))
    return total / positives


def suppressed(boxes, scores, most_overlap=0.45, least_score=0.01):
    """Rows of a class, a box and a score."""
    kept = []
    for label, column in enumerate(scores.T):
        own = []
        for place in np.argsort(-column)[: np.count_nonzero(column >= least_score)]:
            if all(iou(boxes[place], boxes[other]) <= most_overlap for other in own):
                own.append(place)
        kept += [(label, boxes[place], column[place]) for place in own]
    return kept


def coco_precisions(found, truths, classes):
    """By pycocotools, [least overlap, class]. `found` has `suppressed` rows for each picture."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def entry(picture, label, box, **more):
        left, top, right, bottom = (1000 * float(side) for side in box)
        sides = {"bbox": [left, top, right - left, bottom - top], "area": 1}
        return {"image_id": picture, "category_id": int(label), **sides, **more}

    true_entries = [
        entry(picture, row[0], row[1:5], iscrowd=int(row[5:].sum() > 0))
        for picture, rows in enumerate(truths)
        for row in rows[rows[:, 0] >= 0]
    ]
    found_entries = [
        entry(picture, label, box, score=float(score))
        for picture, rows in enumerate(found)
        for label, box, score in rows
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        labelled = COCO()
        labelled.dataset = {
            "info": {},
            "images": [{"id": picture} for picture in range(len(truths))],
            "categories": [{"id": label} for label in range(classes)],
            "annotations": [each | {"id": id} for id, each in enumerate(true_entries, 1)],
        }
        labelled.createIndex()
        scoring = COCOeval(labelled, labelled.loadRes(found_entries), "bbox")
        scoring.params.maxDets, scoring.params.areaRng = [300], [[0, 1e10]]
        scoring.evaluate()
        scoring.accumulate()
    return scoring.eval["precision"][:, :, :, 0, 0].mean(1)
