import numpy as np
import pytest

import circlet
from circlet.fleet.protocol import HeldOut
from circlet.fleet.scoring import parts_of
from support.fleet import Fleet
from support.logs import NAMES, activities, counting, window_model, write_log
from support.net import Net


def test_the_run_config_cuts_every_log_and_the_output_remembers_how(tmp_path):
    fleet = Fleet(tmp_path, window_model(24))
    log = write_log(tmp_path / "a.csv", *activities(40))
    fleet.add([], [], data=str(log))
    fleet.run(class_names=",".join(NAMES), window=8, hop=2, channels="first", sample_rate=50)
    assert fleet.received[0].content["metrics"]["num-examples"] == 3 * 17
    other = write_log(tmp_path / "b.csv", counting(10))
    x = circlet.load_data(other, circlet.load(fleet.output)).train.x
    assert np.array_equal(x, [counting(8, start).T.ravel() for start in (0, 2)])
    with pytest.raises(circlet.SettingsError, match="channels is first or last"):
        fleet.run(channels="middle")


@pytest.mark.parametrize("seed", range(3))
def test_no_row_of_a_log_both_trains_and_judges(tmp_path, seed):
    model = circlet.with_class_names(window_model(8, 3), NAMES)
    data = circlet.load_data(write_log(tmp_path / "a.csv", counting(900)), model)
    kept, held_out = (set(part.x[..., 0].flat) for part in parts_of(data, HeldOut(0.15, seed)))
    assert len(held_out) > 50
    assert kept.isdisjoint(held_out)


def test_an_autoencoder_learns_from_the_normal_windows_alone(tmp_path):
    net = Net()
    flat = net.reshape(net.input(1, 8, 3), 1, 24)
    fleet = Fleet(tmp_path, net.model(net.reshape(net.dense(net.dense(flat, 6), 24), 1, 8, 3)))
    values = np.random.default_rng(0).random((900, 3)) + 1000 * (np.arange(900) >= 700)[:, None]
    log = write_log(tmp_path / "a.csv", values, ["idle"] * 700 + ["grinding"] * 200)
    fleet.add([], [], data=str(log))
    fleet.run(keep_best="", normal="idle")
    assert fleet.received[0].content["metrics"]["loss"] < 10
    assert fleet.received[-1].content["scores/last"]["loss"] < 10
    assert circlet.load(fleet.output).card.input(0).normal_labels == ("idle",)
