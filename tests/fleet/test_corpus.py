"""Each strategy's defaults against FedAvg, on real models. `pytest -s` prints the scores."""

import logging

import numpy as np
import pytest

import circlet
from circlet.fleet.strategies import NAMES
from support.fleet import Fleet
from support.oracles import run_litert

DEVICES = 6
TASKS = {
    "hand_keypoint_f32": ("hand_keypoints.npz", 4, 1),
    "kws_dscnn_hybrid": ("fsdd_mfcc.npz", 10, 2),
}
MARGINS = {"Krum": 0.2}  # it keeps a single device's weights


@pytest.mark.parametrize("name", TASKS)
def test_no_strategy_falls_far_behind_fedavg(corpus, tmp_path, caplog, name):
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
        fleet.run(rounds=10, classes=classes, strategy=strategy)
        (odds,) = run_litert(fleet.output, [np.float32(data["x_test"])])
        scores[strategy] = np.mean(odds.argmax(1) == data["y_test"])
        print(f"{name}, {strategy}: {scores[strategy]:.1%}", flush=True)
    assert scores["FedAvg"] > 0.75
    assert [s for s in NAMES if scores[s] < scores["FedAvg"] - MARGINS.get(s, 0.05)] == []
