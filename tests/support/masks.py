"""Pictures of coloured squares with their masks, and small segmenters."""

from dataclasses import replace

import numpy as np
from PIL import Image

from circlet.ir import Card, InputCard, Scaling
from support.net import Net

SIDE = 16
CARD = Card().with_input(0, InputCard(pixels=Scaling((1 / 255,))))


def segmenter(classes=3, stride=1, last=None, channels_first=False, names=None):
    net = Net()
    if channels_first:
        x = net.op("TRANSPOSE", net.input(1, 3, SIDE, SIDE), net.ints([0, 2, 3, 1]))
    else:
        x = net.input(1, SIDE, SIDE, 3)
    features = net.conv(x, 12, stride=(stride, stride), padding="SAME", activation="RELU")
    scores = net.conv(features, classes, taps=(1, 1))
    if channels_first:
        scores = net.op("TRANSPOSE", scores, net.ints([0, 3, 1, 2]))
    if last == "ARG_MAX":
        scores = net.op(last, scores, net.ints(3))
    elif last:
        scores = net.op(last, scores)
    return replace(net.model(scores), card=CARD.with_class_names(names))


def squares(count, classes=3, seed=0):
    """Bytes [picture, row, column, colour], and masks. Each class but 0 has its own colour."""
    rng = np.random.default_rng(seed)
    pictures = rng.integers(0, 90, (count, SIDE, SIDE, 3), np.uint8)
    masks = np.zeros((count, SIDE, SIDE), np.uint8)
    for picture, mask in zip(pictures, masks, strict=True):
        for label in range(1, classes):
            top, left = 2 * rng.integers(SIDE // 2 - 2, size=2)
            mask[top : top + 6, left : left + 4] = label
        for label in range(1, classes):
            picture[mask == label, label] += 160
    return pictures, masks


def saved(root, pictures, masks):
    for name, arrays in (("images", pictures), ("masks", masks)):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index, array in enumerate(arrays):
            Image.fromarray(array).save(root / name / f"{index:02}.png")
    return root
