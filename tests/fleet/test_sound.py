import numpy as np
import pytest

import circlet
from circlet.fleet.protocol import HeldOut
from circlet.fleet.scoring import parts_of
from support.fleet import Fleet
from support.sounds import MEL, PITCHES, WAVEFORM, WINDOW, ear, listener, record, tones


@pytest.mark.slow
def test_devices_learn_from_their_recordings(tmp_path):
    fleet = Fleet(tmp_path, listener(2))
    for seed in range(2):
        fleet.add([], [], data=str(tones(tmp_path / f"sound{seed}", 10, seed)))
    fleet.run(classes=3, class_names=",".join(PITCHES), frontend=MEL, rounds=6, keep_best="")
    model = circlet.load(fleet.output)
    unseen = circlet.load_data(tones(tmp_path / "unseen", 5, seed=9), model).train
    assert circlet.evaluate(model, *unseen)["accuracy"] > 0.9


def test_a_device_holds_out_whole_recordings(tmp_path):
    for take in range(12):  # the level tells the recording
        record(tmp_path / "ab"[take % 2] / f"{take}.wav", np.full(3 * WINDOW, (take + 1) / 16))
    data = circlet.load_data(tmp_path, ear(2), class_names=["a", "b"], frontend=WAVEFORM)
    kept, held_out = (set(part.x[:, 0]) for part in parts_of(data, HeldOut(0.2, 0)))
    assert (len(kept), len(held_out)) == (10, 2)
