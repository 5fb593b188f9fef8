"""A fleet's defaults: its recipe, and writing only what beats the original."""

import numpy as np
import onnx
import pytest
from flwr.app import Array

import circlet
from support.fleet import Fleet, assert_near, interrupt
from support.onnx_models import build, run_onnxruntime
from support.oracles import assert_same_weights

DEFAULT = {"keep_best": ""}
SGD = DEFAULT | {"optimizer": "sgd", "lr": 1.0, "batch_size": 64}
PERFECT = np.eye(3, dtype=np.float32)
TEXT = "(float[N, 3] x) => (float[N, 3] y) { z = MatMul(x, w)\n y = Softmax(z) }"


def clusters(count, seed=0):
    """The largest feature is the class."""
    y = np.arange(count) % 3
    return np.float32(PERFECT[y] + np.random.default_rng(seed).uniform(-0.3, 0.3, (count, 3))), y


def fleet_of(folder, weights, *parts):
    onnx.save(build(TEXT, w=np.float32(weights)), folder / "model.onnx")
    fleet = Fleet(folder, name="model.onnx")
    for part in parts or (clusters(60, 1), clusters(45, 2)):
        fleet.add(*part)
    return fleet


def accuracy(fleet):
    x, y = clusters(90, seed=9)
    return np.mean(run_onnxruntime(fleet.output, x)[0].argmax(1) == y)


def ruin(fleet, from_round):
    def tamper(node, reply):
        if "arrays" in reply.content and fleet.sent[-1].content["order"]["round"] >= from_round:
            reply.content["arrays"]["w"] = Array(-PERFECT)
        return reply

    fleet.tamper = tamper


def assert_refused(fleet, cause, **config):
    fleet.output.write_bytes(b"the last good one")
    with pytest.raises(circlet.CircletError, match=f"^nothing was written: .*{cause}"):
        fleet.run(**config)
    assert fleet.output.read_bytes() == b"the last good one"


def test_the_best_round_is_written_also_after_a_restart(tmp_path):
    fleet = fleet_of(tmp_path, -0.1 * PERFECT)
    second = fleet.run(rounds=2, checkpoint=str(tmp_path / "short"), **SGD)
    assert accuracy(fleet) == 1
    ruin(fleet, from_round=3)
    assert_same_weights(fleet.run(rounds=4, **SGD), second)
    fleet.output.unlink()
    fleet.tamper, sent = lambda node, reply: reply, len(fleet.sent)
    assert_same_weights(fleet.run(rounds=4, checkpoint=str(fleet.checkpoints), **SGD), second)
    assert len(fleet.sent) == sent + 2


def test_a_run_that_beats_nothing_writes_only_if_told_to(tmp_path):
    fleet = fleet_of(tmp_path, PERFECT)
    ruin(fleet, from_round=1)
    assert_refused(fleet, "on 16 held-out samples.*keep-best=false", rounds=2, **SGD)
    fleet.run(rounds=2, **SGD | {"keep_best": False})
    assert accuracy(fleet) == 0


def test_a_new_head_must_beat_the_one_of_the_same_size_that_it_replaces(tmp_path):
    fleet = fleet_of(tmp_path, 20 * PERFECT)
    assert_refused(fleet, "and the original loss", classes=3, **SGD)


def test_labels_that_say_nothing_do_not_replace_a_model(tmp_path):
    x, _ = clusters(300)
    y = np.random.default_rng(0).choice(3, 300, p=[0.8, 0.1, 0.1])
    assert_refused(
        fleet_of(tmp_path, PERFECT, (x, y)), "guessing could do as well", rounds=4, **SGD
    )


def test_a_class_that_no_device_has_is_not_forgotten(tmp_path):
    x, y = clusters(120)
    fleet = fleet_of(tmp_path, 0.1 * PERFECT, (x[y == 0], y[y == 0]), (x[y == 2], y[y == 2]))
    assert_refused(fleet, "class.es. 'b'", class_names="a,b,c", **SGD)
    fleet.add(x[1:2], y[1:2])
    fleet.run(**SGD | {"lr": 0.1})


def test_devices_with_nothing_to_hold_out_cannot_judge(tmp_path):
    assert_refused(fleet_of(tmp_path, -PERFECT, clusters(1)), "enough samples", **SGD)


def test_a_validation_part_judges_and_a_test_part_does_not(tmp_path):
    fleet, (x, y) = fleet_of(tmp_path, -0.1 * PERFECT, clusters(30)), clusters(30)
    path, wrong = fleet.devices[1].node_config["data"], (y + 1) % 3
    np.savez(path, x_train=x, y_train=y, x_val=x, y_val=y, x_test=x, y_test=wrong)
    assert_near(fleet.run(**SGD), fleet.run(**SGD | {"keep_best": False}))
    np.savez(path, x_train=x, y_train=y, x_val=x, y_val=wrong, x_test=x, y_test=y)
    assert_refused(fleet, "on 30 held-out samples", **SGD)
    np.savez(path, x_train=x, y_train=y, x_test=x, y_test=wrong)
    fleet.run(validation_split=0.5, **SGD)
    assert accuracy(fleet) == 1


def test_held_out_samples_are_never_trained_on(tmp_path):
    """Each sample has a weight of its own, which only it can move."""
    text = "(float[N, 20] x) => (float[N, 1] y) { y = MatMul(x, w) }"
    onnx.save(build(text, w=np.zeros((20, 1), np.float32)), tmp_path / "model.onnx")
    fleet = Fleet(tmp_path, name="model.onnx")
    fleet.add(np.eye(20, dtype=np.float32), np.full((20, 1), 0.5, np.float32))
    assert_refused(fleet, "on 3 held-out samples", rounds=3, **SGD)
    assert np.count_nonzero(fleet.received[2].content["arrays"]["w"].numpy()) == 17


def test_an_int8_model_gets_the_ranges_of_its_best_round(tmp_path):
    def spoil(node, reply):
        if "arrays" in reply.content and fleet.sent[-1].content["order"]["round"] == 2:
            for record, factor in ((reply.content["arrays"], -1), (reply.content["ranges"], 9)):
                record.update({name: Array(factor * each.numpy()) for name, each in record.items()})
        return reply

    x, y = clusters(90)
    fleet = Fleet(tmp_path, circlet.quantize(fleet_of(tmp_path, PERFECT).model, x))
    fleet.add(x, y)
    fleet.run(**SGD)
    first, fleet.tamper = fleet.output.read_bytes(), spoil
    fleet.run(rounds=2, **SGD)
    assert fleet.output.read_bytes() == first
    assert "best/ranges" in fleet.sent[-1].content


@pytest.mark.parametrize(
    ("name", "value"), [("accuracy", 7.0), ("loss", np.nan), ("num-examples", 0), ("support", 1)]
)
def test_impossible_scores_are_left_out(tmp_path, caplog, name, value):
    def spoil(node, reply):
        if node == 2 and "scores/last" in reply.content:
            reply.content["scores/last"][name] = value
        return reply

    fleet = fleet_of(tmp_path, -0.1 * PERFECT)
    fleet.tamper = spoil
    fleet.run(rounds=2, **SGD)
    assert caplog.text.count("Left out device 2") == 2
    assert "on 9 held-out samples" in caplog.text


def test_a_run_that_no_device_scores_stays_unfinished(tmp_path):
    fleet = fleet_of(tmp_path, -0.1 * PERFECT)
    fleet.tamper = lambda node, reply: reply if "arrays" in reply.content else None
    with pytest.raises(circlet.CircletError, match="no device scored the result"):
        fleet.run(**SGD)
    assert not fleet.output.exists()
    fleet.tamper, sent = lambda node, reply: reply, len(fleet.sent)
    fleet.run(**SGD)
    assert len(fleet.sent) == sent + 2 and accuracy(fleet) == 1


@pytest.mark.parametrize(
    ("first", "then", "cause"),
    [
        ({"keep_best": False}, {"keep_best": True}, "has trained on all samples"),
        ({}, {"validation_split": 0.5}, "began with validation-split=0.15"),
    ],
)
def test_a_run_cannot_hold_out_what_it_has_trained_on(tmp_path, first, then, cause):
    fleet = fleet_of(tmp_path, -PERFECT)
    interrupt(fleet, 2, rounds=2, **SGD | first)
    with pytest.raises(circlet.CheckpointError, match=cause):
        fleet.run(rounds=2, **SGD | then)


def test_the_recipe_learns_a_new_head_within_a_budget(tmp_path):
    fleet = fleet_of(tmp_path, PERFECT, clusters(30))
    fleet.add(*clusters(30, seed=1), memory="64KiB")
    fleet.run(rounds=2, classes=4, **DEFAULT)
    assert accuracy(fleet) == 1
    assert not any(reply.has_error() for reply in fleet.received)


def test_the_recipe_moves_channels_of_any_size_by_a_small_share(tmp_path):
    sizes = np.float32([1e-3, 1e-3, 1])
    weights = np.float32([[1, -1, 2], [-2, 1, 1], [1, 2, -1]]) * sizes
    fleet = fleet_of(tmp_path, weights, clusters(12))
    shares = np.abs(fleet.run()["w"] - weights).max(0) / sizes
    assert shares.min() > 0.01 and shares.max() < 0.2
