"""Checkpoint files: exact resumption, and loading that is all or nothing."""

import hashlib
import json
import re

import numpy as np
import pytest
from safetensors import safe_open

import circlet
from circlet.compat.onert.experimental import train
from circlet.formats.checkpoints import native
from support.cases.basic import quantized
from support.net import Net, cnn, labelled, mlp
from support.paths import STORED

FORMATS = ["circlet", "onert", "onert-micro"]
X, Y = labelled(cnn(), 45)


def state_of(trainer):
    return trainer.get_weights(), trainer.get_optimizer_state()


def stepped(model, steps=2, **settings):
    trainer = circlet.Trainer(model, **settings)
    for _ in range(steps):
        trainer.step(*labelled(model, 4))
    return trainer


def assert_refused(trainer, path, message=""):
    before = state_of(trainer)
    with pytest.raises(circlet.CheckpointError, match=f"{re.escape(str(path))}.*({message})"):
        trainer.load_checkpoint(path)
    np.testing.assert_equal(state_of(trainer), before)


class StopAfter(circlet.Callback):
    def __init__(self, steps):
        self.left = steps

    def on_step(self, done, total, loss):
        self.left -= 1
        if self.left == 0:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    "optimizer", [circlet.SGD(0.01), circlet.SGD(0.01, 0.9), circlet.AdamW(), "relative-adam"]
)
@pytest.mark.parametrize("steps", [1, 4, 5, 7])
def test_a_stopped_fit_goes_on_bit_for_bit(optimizer, steps, tmp_path):
    settings = {"optimizer": optimizer, "batch_size": 10}
    whole, first = (circlet.Trainer(cnn(), seed=7, **settings) for _ in range(2))
    history = whole.fit(X, Y, epochs=3)
    with pytest.raises(KeyboardInterrupt):
        first.fit(X, Y, epochs=3, callbacks=[StopAfter(steps)])
    first.save_checkpoint(tmp_path / "a")

    second = circlet.Trainer(cnn(), **settings)
    second.load_checkpoint(tmp_path / "a")
    finished = (steps - 1) // 5
    assert second.fit(X, Y, epochs=3 - finished)["loss"] == history["loss"][finished:]
    np.testing.assert_equal(state_of(second), state_of(whole))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("trainable", ["all", "last:1", "bias", [0]])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_every_format_restores_the_state(name, trainable, optimizer, tmp_path):
    trainer = stepped(cnn(), trainable=trainable, optimizer=optimizer)
    trainer.save_checkpoint(tmp_path / "a", format=name)
    fresh = circlet.Trainer(cnn(), trainable=trainable, optimizer=optimizer)
    fresh.load_checkpoint(tmp_path / "a")
    np.testing.assert_equal(state_of(fresh), state_of(trainer))


def test_a_checkpoint_fits_the_saved_and_converted_model(tmp_path):
    trainer = stepped(circlet.replace_head(cnn(), 3), trainable="last:2")
    trainer.save_checkpoint(tmp_path / "a")
    circlet.save(trainer.model, tmp_path / "a.circle")
    other = circlet.Trainer(circlet.load(tmp_path / "a.circle"), trainable="last:2")
    other.load_checkpoint(tmp_path / "a")
    np.testing.assert_equal(state_of(other), state_of(trainer))


def test_narrow_weights_keep_their_float_masters(tmp_path):
    net = Net()
    model = net.model(net.op("FULLY_CONNECTED", net.input(1, 5), quantized(net, (3, 5)), None))
    trainer, fresh = stepped(model), circlet.Trainer(model)
    trainer.save_checkpoint(tmp_path / "a")
    fresh.load_checkpoint(tmp_path / "a")
    np.testing.assert_equal(state_of(fresh), state_of(trainer))
    with pytest.raises(circlet.CheckpointError, match="int8"):
        trainer.save_checkpoint(tmp_path / "b", format="onert")


def test_the_bytes_are_as_documented(tmp_path):
    trainer = stepped(mlp())
    trainer.save_checkpoint(tmp_path / "a")
    with safe_open(tmp_path / "a", "numpy") as file:
        record = json.loads(file.metadata()["circlet_checkpoint"])
        np.testing.assert_array_equal(file.get_tensor("weight/c0"), trainer.get_weights()["c0"])
        np.testing.assert_array_equal(file.get_tensor("v/c3"), state_of(trainer)[1]["v"]["c3"])
    blanked = (tmp_path / "a").read_bytes().replace(record["sha256"].encode(), b"0" * 64)
    assert hashlib.sha256(blanked).hexdigest() == record["sha256"]
    assert (record["version"], record["step"], record["settings"]["lr"]) == (2, 2, 1e-3)


def test_a_stored_version_1_checkpoint_still_loads():
    folder = STORED
    trainer = circlet.Trainer(circlet.load(folder / "v1.circle"), trainable="last:2")
    trainer.load_checkpoint(folder / "v1.safetensors")
    with safe_open(folder / "v1.safetensors", "numpy") as file:
        for name, weight in trainer.get_weights().items():
            np.testing.assert_array_equal(weight, file.get_tensor(f"weight/{name}"))
    assert trainer.get_optimizer_state()["step"] == 2


@pytest.mark.slow
def test_a_flipped_bit_anywhere_is_found(tmp_path):
    path, trainer = tmp_path / "a", stepped(mlp(), steps=1)
    stepped(mlp()).save_checkpoint(path)
    content = path.read_bytes()
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        assert_refused(trainer, path, "damaged")


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_cut_or_lengthened_is_refused(name, tmp_path):
    path, trainer = tmp_path / "a", stepped(mlp(), steps=1)
    stepped(mlp()).save_checkpoint(path, format=name)
    content = path.read_bytes()
    for damaged in [*(content[:n] for n in range(0, len(content), 3)), content + b"\0"]:
        path.write_bytes(damaged)
        assert_refused(trainer, path, "truncated|damaged")


@pytest.mark.parametrize("name", FORMATS[1:])
def test_a_damaged_table_in_ones_formats_is_refused(name, tmp_path):
    path, trainer = tmp_path / "a", stepped(mlp(), steps=1)
    stepped(mlp()).save_checkpoint(path, format=name)
    content = path.read_bytes()
    for position in [0, 1, 2, *range(4, 20 + 4 * content[16])]:
        damaged = bytearray(content)
        damaged[position] ^= 4
        path.write_bytes(damaged)
        assert_refused(trainer, path)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"model": mlp(features=7)}, {"model": mlp()}, "another model's"),
        ({"model": cnn()}, {"model": mlp()}, "another model's"),
        ({"optimizer": "sgd"}, {"optimizer": "adam"}, "optimizer adam, but the trainer has sgd"),
        ({"optimizer": "adam"}, {"optimizer": "sgd"}, "optimizer sgd, but the trainer has adam"),
        ({"optimizer": circlet.SGD(1e-3, 0.9)}, {"optimizer": "sgd"}, "momentum"),
        ({"trainable": "last:1"}, {}, "another `trainable`"),
        ({}, {"trainable": "last:1"}, "another `trainable`"),
        ({"model": mlp(seed=1), "trainable": [0]}, {"trainable": [0]}, "another model's"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(name, ours, theirs, message, tmp_path):
    stepped(**{"model": mlp()} | theirs).save_checkpoint(tmp_path / "a", format=name)
    assert_refused(stepped(**{"model": mlp()} | ours), tmp_path / "a", message)


def test_other_operators_with_the_same_tensors_are_another_model(tmp_path):
    stepped(mlp(last="TANH")).save_checkpoint(tmp_path / "a")
    assert_refused(stepped(mlp(last="RELU")), tmp_path / "a", "operators or shapes differ")


def test_newer_missing_and_foreign_files(tmp_path, monkeypatch):
    trainer = stepped(mlp())
    with monkeypatch.context() as future:
        future.setattr(native, "VERSION", 3)
        trainer.save_checkpoint(tmp_path / "newer")
    circlet.save(mlp(), tmp_path / "a.circle")
    assert_refused(trainer, tmp_path / "newer", "version is 3.*upgrade Circlet$")
    assert_refused(trainer, tmp_path, "holds no checkpoint")
    assert_refused(trainer, tmp_path / "absent", "No such file")
    assert_refused(trainer, tmp_path / "a.circle", "not a checkpoint")


def test_onerts_order_is_not_guessed_for_shared_constants(tmp_path):
    net = Net()
    hidden = net.dense(net.input(1, 3), 3)
    trainer = stepped(net.model(net.op("FULLY_CONNECTED", hidden, *net.nodes[0].inputs[1:])))
    with pytest.raises(circlet.CheckpointError, match="share the constant 'c0'"):
        trainer.save_checkpoint(tmp_path / "a", format="onert")
    assert not list(tmp_path.iterdir())
    stepped(mlp()).save_checkpoint(tmp_path / "a", format="onert")
    assert_refused(trainer, tmp_path / "a", "share the constant")


def test_onerts_train_finds_a_shared_constant_before_the_first_epoch(tmp_path, capsys):
    net = Net()
    hidden = net.dense(net.input(1, 3), 3)
    model = net.model(net.op("FULLY_CONNECTED", hidden, *net.nodes[0].inputs[1:]))
    circlet.save(model, tmp_path / "a.circle")
    session = train.session(tmp_path / "a.circle")
    session.compile(train.optimizer.SGD(), train.losses.MeanSquaredError(), batch_size=2)
    ones, path = np.ones((4, 3), np.float32), tmp_path / "ckpt"
    with pytest.raises(circlet.CircletError, match=f"{re.escape(str(path))}.*share the constant"):
        session.train(train.DataLoader(ones, ones, 2), 1, checkpoint_path=path)
    assert "Epoch" not in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["a.circle"]


def test_an_impossible_step_changes_no_moment():
    trainer = stepped(mlp())
    before = state_of(trainer)
    with pytest.raises(circlet.SettingsError, match="step must be at most"):
        trainer.set_optimizer_state(stepped(mlp(), 1).get_optimizer_state() | {"step": 2**70})
    np.testing.assert_equal(state_of(trainer), before)


def test_moments_that_onert_micros_format_cannot_hold(tmp_path):
    trainer, path = stepped(mlp()), tmp_path / "a.ckpt"
    state = trainer.get_optimizer_state()
    state["m"]["c0"].flat[0] = 1.0
    trainer.set_optimizer_state(state)
    trainer.save_checkpoint(path, "onert-micro")
    signalling_nan = np.uint32(0x7F800001).tobytes()
    path.write_bytes(path.read_bytes().replace(np.float32(32).tobytes(), signalling_nan))
    assert_refused(trainer, path, "impossible values")
    state["m"]["c0"].flat[0] = 3e38
    trainer.set_optimizer_state(state)
    with pytest.raises(circlet.CheckpointError, match="too large"):
        trainer.save_checkpoint(path, "onert-micro")
