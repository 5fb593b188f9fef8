"""Runs that are killed, starved of disk or damaged always leave a good checkpoint."""

import errno
import functools
import hashlib
import itertools
import os
import pathlib
import random
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import circlet
from circlet.training.fit import resumption
from circlet.training.fit.run_folder import CheckpointFolder
from support.cases.basic import quantized
from support.command import command_line, run, run_json
from support.net import Net, cnn, labelled, mlp
from support.oracles import assert_same_weights
from support.quantized import quantize

X, Y = labelled(cnn(), 45)
TRAIN = ("train", "model.tflite", "data.npz", "--batch-size", 4, "--epochs", 40, "--threads", 2)


@pytest.fixture(autouse=True)
def default_signal_handlers():
    """A background job or `nohup` passes ignored signals on, and Circlet leaves those ignored."""
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    inherited = {number: signal.signal(number, handler) for number, handler in defaults.items()}
    yield
    for number, handler in inherited.items():
        signal.signal(number, handler)


def fit(folder, epochs=3, y=Y, **settings):
    trainer = circlet.Trainer(cnn(), batch_size=16, **settings)
    trainer.fit(X, y, epochs, checkpoint=folder, checkpoint_seconds=0)
    return trainer.get_weights()


def checkpoints(folder):
    return sorted(folder.glob("checkpoint-*"))


def saved_step(folder):
    trainer = circlet.Trainer(cnn())
    trainer.load_checkpoint(folder)
    return trainer.get_optimizer_state()["step"]


@pytest.fixture
def expected_file(tmp_path, monkeypatch):
    """The model that the command writes when nothing disturbs it."""
    monkeypatch.chdir(tmp_path)
    circlet.save(cnn(), "model.tflite")
    x, y = labelled(cnn(), 150)
    np.savez("data.npz", x=x + np.float32(np.eye(4, 3)[y])[:, None, None], y=y)
    run(*TRAIN, "-o", "expected.tflite")
    return (tmp_path / "expected.tflite").read_bytes()


def start_and_await_a_checkpoint(folder, *flags):
    before = checkpoints(folder)
    arguments = command_line(*TRAIN, "-o", "out.tflite", "--checkpoint", folder, *flags)
    process = subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    while checkpoints(folder) == before and process.poll() is None:
        time.sleep(0.0005)
    return process


@pytest.mark.slow
def test_sigkill_at_many_moments(expected_file, tmp_path):
    folder, moments, steps = tmp_path / "run", random.Random(0), []
    for _ in range(20):
        process = start_and_await_a_checkpoint(folder, "--checkpoint-seconds", 0)
        time.sleep(moments.uniform(0, 0.008))
        process.kill()
        assert "damaged" not in process.communicate()[1]
        steps.append(saved_step(folder))
    assert steps == sorted(steps)
    assert len({step for step in steps if step % 30}) >= 5, "too few kills fell within an epoch"
    run(*TRAIN, "-o", "out.tflite", "--checkpoint", folder)
    assert (tmp_path / "out.tflite").read_bytes() == expected_file
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGHUP, -1)]
)
@pytest.mark.slow
def test_a_request_to_stop_saves_first(expected_file, number, status, tmp_path):
    process = start_and_await_a_checkpoint(tmp_path / "run")
    process.send_signal(number)
    assert "the run is saved" in process.communicate()[1]
    assert process.returncode == status
    assert not (tmp_path / "out.tflite").exists()
    assert "Resuming" in run(*TRAIN, "-o", "out.tflite", "--checkpoint", "run").stderr
    assert (tmp_path / "out.tflite").read_bytes() == expected_file


def test_ctrl_c_saves_the_very_step(tmp_path):
    class PressCtrlC(circlet.Callback):
        def on_step(self, done, total, loss):
            if done == 32:
                signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        circlet.Trainer(cnn(), batch_size=16).fit(
            X, Y, checkpoint=tmp_path, callbacks=[PressCtrlC()]
        )
    assert saved_step(tmp_path) == 2
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_failure_at_every_file_operation(tmp_path, monkeypatch):
    expected = fit(tmp_path / "undisturbed", epochs=2)
    operations = [(os, "fsync"), *((pathlib.Path, name) for name in ("open", "replace", "unlink"))]
    for failing in itertools.count():
        folder, calls = tmp_path / str(failing), itertools.count()
        fit(folder, epochs=1)

        def unreliable(function, failing=failing, calls=calls):
            def call(*args, **kwargs):
                if next(calls) == failing:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for owner, name in operations:
                patch.setattr(owner, name, unreliable(getattr(owner, name)))
            try:
                fit(folder, epochs=2)
            except circlet.CircletError as error:
                assert "No space left" in str(error)
        assert saved_step(folder) >= 3
        assert_same_weights(fit(folder, epochs=2), expected)
        if next(calls) <= failing:
            break
    assert failing > 20


@pytest.mark.slow
def test_a_disk_that_fills_up_in_the_middle_of_a_file(expected_file, tmp_path):
    command = (*TRAIN, "--lr", 0.003, "-o", "out.tflite")
    run(*command)
    expected_file = (tmp_path / "out.tflite").read_bytes()
    command += ("--checkpoint", "run")
    run(*command, "--epochs", 1, "--no-keep-best", "--validation-split", 0.2)
    command += ("--keep-best", "--validation-split", 0.2)
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    for room in (0, 100, 4000):
        limit_files = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
        assert "cannot write" in run(*command, status=1, preexec_fn=limit_files).stderr
        assert {path: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before
    run(*command)
    assert (tmp_path / "out.tflite").read_bytes() == expected_file


def test_falls_back_on_the_previous_checkpoint_and_says_so(tmp_path, caplog):
    fit(tmp_path / "run", epochs=2)
    newest = checkpoints(tmp_path / "run")[-1]
    newest.write_bytes(newest.read_bytes()[:-1])
    assert_same_weights(fit(tmp_path / "run"), fit(tmp_path / "undisturbed"))
    assert f"{newest}: it is truncated" in caplog.text and "falling back" in caplog.text


def test_does_not_start_over_when_all_are_damaged(tmp_path):
    fit(tmp_path)
    for path in checkpoints(tmp_path):
        path.write_bytes(b"")
    with pytest.raises(circlet.CheckpointError, match="to start afresh, remove") as caught:
        fit(tmp_path)
    advice = str(caught.value).partition("remove ")[2]
    assert sorted(advice.split(" and ")) == list(map(str, checkpoints(tmp_path)))


def test_another_run_cannot_take_over_the_folder(tmp_path):
    fit(tmp_path)
    before = checkpoints(tmp_path)
    with pytest.raises(circlet.CheckpointError, match="other data"):
        fit(tmp_path, y=Y[::-1])
    with pytest.raises(circlet.CheckpointError, match="optimizer"):
        fit(tmp_path, optimizer="sgd")
    with (
        CheckpointFolder(tmp_path),
        pytest.raises(circlet.CheckpointError, match="another run is using"),
    ):
        fit(tmp_path)
    assert checkpoints(tmp_path) == before


def test_changed_settings_are_pointed_out(tmp_path, caplog):
    fit(tmp_path, epochs=1)
    fit(tmp_path, optimizer=circlet.Adam(0.5))
    assert "had lr 0.001, and goes on with 0.5" in caplog.text


def new_trainer(**settings):
    return circlet.Trainer(cnn(), batch_size=16, **settings)


class Raise(circlet.Callback):
    """Raises after the given number of samples of an epoch, or else after the epoch."""

    def __init__(self, error, done=None):
        self.error, self.done = error, done

    def on_step(self, done, total, loss):
        if done == self.done:
            raise self.error

    def on_epoch(self, epoch, metrics):
        raise self.error


def test_epochs_count_from_the_start_of_the_run(tmp_path):
    def pretrained():
        trainer = new_trainer()
        trainer.fit(X, Y[::-1], 5)
        return trainer

    whole, resumed = pretrained(), pretrained()
    whole.fit(X, Y, 3)
    assert len(pretrained().fit(X, Y, 1, checkpoint=tmp_path)["loss"]) == 1
    assert len(resumed.fit(X, Y, 3, checkpoint=tmp_path)["loss"]) == 2
    assert_same_weights(resumed.get_weights(), whole.get_weights())


@pytest.mark.parametrize("ran_it", [False, True])
def test_weights_that_were_set_are_not_overwritten(ran_it, tmp_path):
    trainer = new_trainer()
    (trainer if ran_it else new_trainer()).fit(X, Y, 1, checkpoint=tmp_path)
    other = circlet.Trainer(cnn(seed=1)).get_weights()
    trainer.set_weights(other)
    with pytest.raises(circlet.CheckpointError, match="other weights"):
        trainer.fit(X, Y, 2, checkpoint=tmp_path)
    assert_same_weights(trainer.get_weights(), other)


def test_weights_that_the_run_keeps_frozen_are_not_dropped_either(tmp_path):
    fit(tmp_path, epochs=1, trainable="last:1")
    trainer = new_trainer()
    name, first = next(iter(trainer.get_weights().items()))
    trainer.set_weights({name: 2 * first})
    with pytest.raises(circlet.CheckpointError, match="other weights"):
        trainer.fit(X, Y, 2, checkpoint=tmp_path)
    np.testing.assert_array_equal(trainer.get_weights()[name], 2 * first)


def test_only_the_weights_decide_who_may_resume(tmp_path):
    fit(tmp_path / "run", epochs=1)
    trainer = new_trainer()
    first = trainer.get_weights()
    trainer.fit(X, Y[::-1], 2)
    trainer.set_weights(first)
    trainer.fit(X, Y, 3, checkpoint=tmp_path / "run")
    assert_same_weights(trainer.get_weights(), fit(tmp_path / "undisturbed"))


def test_a_run_that_knows_its_start_by_the_whole_state_goes_on(tmp_path, monkeypatch):
    def pretrained():
        trainer = new_trainer()
        trainer.fit(X, Y[::-1], 1)
        return trainer

    whole, state = pretrained(), pretrained().get_optimizer_state()
    groups = (whole.get_weights(), state["m"], state["v"])
    arrays = [array for group in groups for array in group.values()]
    counters = np.uint64([state["step"], 1, 0])
    digest = hashlib.sha256(b"".join(each.tobytes() for each in [*arrays, counters])).hexdigest()
    with monkeypatch.context() as patch:
        patch.setattr(resumption, "weights_digest", lambda state: digest)
        pretrained().fit(X, Y, 1, checkpoint=tmp_path)
    resumed = pretrained()
    resumed.fit(X, Y, 2, checkpoint=tmp_path)
    whole.fit(X, Y, 2)
    assert_same_weights(resumed.get_weights(), whole.get_weights())


def test_a_trainer_continues_its_own_run(tmp_path):
    trainer, folder = new_trainer(), tmp_path / "run"
    trainer.fit(X, Y, 1, checkpoint=folder)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(X, Y, 3, checkpoint=folder, callbacks=[Raise(KeyboardInterrupt, done=32)])
    assert saved_step(folder) < trainer.get_optimizer_state()["step"]
    trainer.fit(X, Y, 3, checkpoint=folder)
    assert_same_weights(trainer.get_weights(), fit(tmp_path / "undisturbed"))


@pytest.mark.parametrize("moment", ["m", "v"])
def test_the_runs_moments_replace_those_set_since(tmp_path, moment):
    trainer, folder = new_trainer(), tmp_path / "run"
    trainer.fit(X, Y, 1, checkpoint=folder)
    ones = {name: np.ones_like(weight) for name, weight in trainer.get_weights().items()}
    trainer.set_optimizer_state({moment: ones})
    trainer.fit(X, Y, 3, checkpoint=folder)
    assert_same_weights(trainer.get_weights(), fit(tmp_path / "undisturbed"))


def test_a_trainer_that_loaded_the_folder_continues_its_run(tmp_path):
    fit(tmp_path / "run", epochs=1)
    trainer = new_trainer()
    trainer.load_checkpoint(tmp_path / "run")
    trainer.fit(X, Y, 2, checkpoint=tmp_path / "run")
    assert_same_weights(fit(tmp_path / "run"), fit(tmp_path / "undisturbed"))


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_model_saved_from_the_run_continues_it(is_int8, tmp_path):
    net = Net()
    narrow = net.model(net.op("FULLY_CONNECTED", net.input(1, 6), quantized(net, (4, 6)), None))
    model = narrow if is_int8 else mlp()
    data, whole, first = labelled(model, 8), circlet.Trainer(model), circlet.Trainer(model)
    whole.fit(*data, 3)
    first.fit(*data, 1, checkpoint=tmp_path / "run")
    circlet.save(first.model, tmp_path / "a.circle")
    for epochs in (2, 3):  # the second time, the file is behind the newest checkpoint
        again = circlet.Trainer(circlet.load(tmp_path / "a.circle"))
        again.fit(*data, epochs, checkpoint=tmp_path / "run")
    assert_same_weights(again.get_weights(), whole.get_weights())


def test_a_diverged_run_asks_for_a_new_folder(tmp_path):
    model = mlp()
    x, y = np.ones((4, 6), np.float32), np.ones((4, 4), np.float32)
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.SGD(1e4))
    with pytest.raises(circlet.NumericalError, match="may have diverged already, so use a new"):
        trainer.fit(x, y, 50, checkpoint=tmp_path)


def test_rerunning_a_finished_run(tmp_path, caplog):
    expected = fit(tmp_path, epochs=2)
    trainer = new_trainer(optimizer=circlet.Adam(0.5))
    with pytest.raises(circlet.CheckpointError, match="epoch 2, past the 1 asked for"):
        trainer.fit(X, Y, 1, checkpoint=tmp_path)
    assert_same_weights(trainer.get_weights(), new_trainer().get_weights())
    assert trainer.fit(X, Y, 2, checkpoint=tmp_path) == {"loss": []}
    assert_same_weights(trainer.get_weights(), expected)
    assert "already finished" in caplog.text and "goes on" not in caplog.text


def test_shuffle_is_a_setting_and_naming_the_settled_loss_is_no_change(tmp_path, caplog):
    fit(tmp_path, epochs=1)
    new_trainer(loss="cross_entropy").fit(X, Y, 2, shuffle=False, checkpoint=tmp_path)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warnings == ["The run had shuffle True, and goes on with False"]


def test_a_failed_save_is_logged_before_the_signal_acts(tmp_path, monkeypatch, caplog):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Terminate(circlet.Callback):
        def on_step(self, done, total, loss):
            monkeypatch.setattr(os, "fsync", full_disk)
            signal.raise_signal(signal.SIGTERM)

    logged = []
    handler = signal.signal(signal.SIGTERM, lambda *_: logged.append(caplog.text))
    try:
        with pytest.raises(circlet.OutputError):
            new_trainer().fit(X, Y, checkpoint=tmp_path, callbacks=[Terminate()])
    finally:
        signal.signal(signal.SIGTERM, handler)
    (text,) = logged
    assert "could not be saved" in text and "No space left" in text


def test_an_epoch_is_saved_before_a_callback_can_raise(tmp_path):
    with pytest.raises(BrokenPipeError):
        new_trainer().fit(X, Y, checkpoint=tmp_path, callbacks=[Raise(BrokenPipeError)])
    assert saved_step(tmp_path) == 3


def test_a_held_signal_saves_even_if_a_later_callback_raises(tmp_path):
    class PressCtrlC(circlet.Callback):
        def on_step(self, done, total, loss):
            signal.raise_signal(signal.SIGINT)

    callbacks = [PressCtrlC(), Raise(BrokenPipeError, done=16)]
    with pytest.raises(KeyboardInterrupt) as caught:
        new_trainer().fit(X, Y, checkpoint=tmp_path, callbacks=callbacks)
    assert isinstance(caught.value.__context__, BrokenPipeError)
    assert saved_step(tmp_path) == 1


def fail_to_read(monkeypatch, path, number, times):
    open_file, calls = pathlib.Path.open, itertools.count()

    def unreliable(self, *arguments, **settings):
        if self == path and next(calls) < times:
            raise OSError(number, os.strerror(number))
        return open_file(self, *arguments, **settings)

    monkeypatch.setattr(pathlib.Path, "open", unreliable)


@pytest.mark.parametrize(("failures", "falls_back"), [(1, False), (100, True)])
def test_a_read_error_loses_nothing(failures, falls_back, tmp_path, monkeypatch, caplog):
    fit(tmp_path / "run", epochs=2)
    newest = checkpoints(tmp_path / "run")[-1]
    fail_to_read(monkeypatch, newest, errno.EIO, failures)
    assert_same_weights(fit(tmp_path / "run"), fit(tmp_path / "undisturbed"))
    assert ("falling back" in caplog.text) == falls_back
    assert newest.exists() == falls_back


def test_a_dangling_link_is_damage_but_missing_permission_is_not(tmp_path, monkeypatch):
    fit(tmp_path, epochs=1)
    newest = checkpoints(tmp_path)[-1]
    (tmp_path / "checkpoint-00000099.safetensors").symlink_to("gone")
    assert saved_step(tmp_path) == 3
    fail_to_read(monkeypatch, newest, errno.EACCES, 100)
    with pytest.raises(circlet.CheckpointError, match=r"Permission denied$"):
        saved_step(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"checkpoint_seconds": value} for value in (None, "5", float("nan"), -1)),
        *({"checkpoint": value} for value in (True, "", b"run")),
    ],
)
def test_bad_arguments_are_refused_on_entry(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(circlet.SettingsError, match=f"{next(iter(arguments))} must be"):
        new_trainer().fit(X, Y, **{"checkpoint": "run"} | arguments)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    circlet.save(cnn(), "model.circle")
    np.savez("data.npz", x=X, y=Y)
    return ("train", "model.circle", "data.npz", "--epochs", 1)


@pytest.mark.parametrize(
    ("output", "folder", "message"),
    [
        ("o.circle", "", "path of a folder"),
        ("o.circle", "data.npz", "onert_train --checkpoint"),
        ("p.nnpackage", "p.nnpackage", "outside the output"),
    ],
)
def test_the_command_refuses_a_bad_folder_first(train, output, folder, message, tmp_path):
    result = run(*train, "-o", output, "--checkpoint", folder, status=1)
    assert message in result.stderr and not result.stdout
    assert len(list(tmp_path.iterdir())) == 2


def test_the_output_may_lie_in_a_new_folder_and_the_runs_seed_is_reported(train):
    command = (*train, "-o", "new/o.circle", "--no-keep-best", "--checkpoint", "new")
    run(*command, "--seed", 7)
    assert run_json(*command)["settings"]["seed"] == {"value": 7, "from": "checkpoint"}


def test_importing_circlet_leaves_out_what_only_checkpoints_and_archives_need():
    script = "import sys; old = {*sys.modules}; from circlet import *; print(*{*sys.modules} - old)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "circlet.training.trainer" in loaded
    assert not loaded & {"hashlib", "zipfile", "circlet.formats.checkpoints.native"}


RUN = {
    "optimizer": circlet.SGD(0.05, momentum=0.5),
    "batch_size": 8,
    "trainable": "last:2",
    "loss": "cross_entropy",
    "class_weights": {0: 2.0},
    "clip_norm": 1.0,
    "seed": 3,
}


def test_a_run_keeps_the_settings_that_the_resuming_call_leaves_open(tmp_path):
    whole = circlet.Trainer(cnn(), **RUN)
    whole.fit(X, Y, 2, 0.25)
    circlet.Trainer(cnn(), **RUN).fit(X, Y, 1, 0.25, checkpoint=tmp_path)
    resumed = circlet.Trainer(cnn())
    resumed.fit(X, Y, 2, 0.25, checkpoint=tmp_path)
    assert_same_weights(resumed.get_weights(), whole.get_weights())
    assert resumed.settings == whole.settings


def test_taking_a_runs_settings_lets_no_other_weights_in(tmp_path):
    circlet.Trainer(cnn(), **RUN).fit(X, Y, 1, checkpoint=tmp_path)
    stranger = circlet.Trainer(cnn())
    stranger.set_weights({"c5": 2 * stranger.get_weights()["c5"]})
    before = stranger.settings, stranger.get_weights()
    with pytest.raises(circlet.CheckpointError, match="other weights"):
        stranger.fit(X, Y, 2, checkpoint=tmp_path)
    assert stranger.settings == before[0]
    assert_same_weights(stranger.get_weights(), before[1])


def test_a_rate_that_was_set_counts_as_given(tmp_path):
    trainer = circlet.Trainer(cnn())
    trainer.fit(X, Y, 1, checkpoint=tmp_path)
    trainer.learning_rate = 0.02
    trainer.fit(X, Y, 2, checkpoint=tmp_path)
    assert trainer.learning_rate == 0.02


def test_damage_to_a_quantized_run_is_reported_once(tmp_path, caplog):
    model = quantize(cnn())
    circlet.Trainer(model, threads=1).fit(X, Y, 2, checkpoint=tmp_path)
    checkpoints(tmp_path)[-1].write_bytes(checkpoints(tmp_path)[-1].read_bytes()[:-9])
    circlet.Trainer(model, threads=1).fit(X, Y, 2, checkpoint=tmp_path)
    assert caplog.text.count("falling back") == 1
