"""The recipe against plain Adam, and each strategy against FedAvg, on real models.

`pytest -s` prints the scores.
"""

import gzip
import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import circlet
from circlet.fleet.strategies import NAMES
from support.fleet import Fleet
from support.oracles import run_litert

DEVICES = 6
TASKS = {
    "hand_keypoint_f32": ("hand_keypoints.npz", 4, 1),
    "kws_dscnn_hybrid": ("fsdd_mfcc.npz", 10, 2),
}
PLAIN, DEFAULT = {"optimizer": "adam", "keep_best": False}, {"keep_best": ""}
MARGINS = {"Krum": 0.2}  # it keeps a single device's weights


@pytest.mark.parametrize(
    ("name", "config"), [*((name, PLAIN) for name in TASKS), ("kws_dscnn_hybrid", DEFAULT)]
)
def test_no_strategy_falls_far_behind_fedavg(corpus, tmp_path, caplog, name, config):
    caplog.set_level(logging.ERROR, "flwr")
    file, classes, every = TASKS[name]
    data = dict(np.load(corpus / "datasets" / file))
    x, y = np.float32(data["x_train"]), data["y_train"]
    owners = data.get("speaker_train", np.arange(len(y)) % DEVICES)
    fleet = Fleet(tmp_path, circlet.load(corpus / "models" / f"{name}.tflite"))
    for device in range(DEVICES):
        fleet.add(x[owners == device][::every], y[owners == device][::every])
    scores = {}
    for strategy in NAMES:
        fleet.run(rounds=10, classes=classes, strategy=strategy, **config)
        (odds,) = run_litert(fleet.output, [np.float32(data["x_test"])])
        scores[strategy] = np.mean(odds.argmax(1) == data["y_test"])
        print(f"{name}, {config}, {strategy}: {scores[strategy]:.1%}", flush=True)
    assert scores["FedAvg"] > 0.75
    assert [s for s in NAMES if scores[s] < scores["FedAvg"] - MARGINS.get(s, 0.05)] == []


def fashion(part, count, size, scale, offset):
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.exists():
        pytest.skip("run: apt-get install dataset-fashion-mnist")
    pixels, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    pictures = map(Image.fromarray, pixels[16:].reshape(-1, 28, 28)[:count])
    x = np.float32([each.resize((size, size), Image.BILINEAR).convert("RGB") for each in pictures])
    return x * scale + offset, np.int64(labels[8:][:count])


def skewed_clothes(*form):
    """Four fifths of each class are on one of four devices."""
    (x, y), random = fashion("train", 200, *form), np.random.default_rng(0)
    owners = np.where(random.random(200) < 0.8, y % 4, random.integers(0, 4, 200))
    return [(x[owners == n], y[owners == n]) for n in range(4)], fashion("t10k", 500, *form)


def six_speakers(corpus):
    data = dict(np.load(corpus / "datasets" / "fsdd_mfcc.npz"))
    x, y, owners = np.float32(data["x_train"]), data["y_train"], data["speaker_train"]
    parts = [(x[owners == n][::9], y[owners == n][::9]) for n in range(DEVICES)]
    return parts, (np.float32(data["x_test"]), data["y_test"])


@pytest.mark.parametrize(
    ("name", "form", "least"),
    [
        ("models/kws_dscnn_hybrid", None, 0.85),
        ("models/resnet8_f32", (32, 1, 0), 0.65),
        ("models/vww_mobilenet_f32", (96, 1 / 255, 0), 0.4),  # its features say little here
        ("wild/mobilenet_float", (224, 1 / 127.5, -1), 0.7),
    ],
)
def test_the_recipe_suits_folded_networks(corpus, tmp_path, caplog, name, form, least):
    caplog.set_level(logging.ERROR, "flwr")
    parts, (x, y) = skewed_clothes(*form) if form else six_speakers(corpus)
    fleet, scores = Fleet(tmp_path, circlet.load(corpus / f"{name}.tflite")), []
    for part in parts:
        fleet.add(*part)
    for config in (PLAIN, DEFAULT):
        fleet.run(rounds=10, classes=10, **config)
        scores.append(np.mean(run_litert(fleet.output, [x])[0].argmax(1) == y))
    print(f"{name}: plain Adam {scores[0]:.1%}, the recipe {scores[1]:.1%}", flush=True)
    assert scores[1] > max(least, scores[0])
