"""A run that is stopped in any stage of its recipe ends with the same bits."""

import contextlib

import pytest

import circlet
from circlet.tools.tuning import Observer
from circlet.training.recipe import rates
from support.oracles import assert_same_weights
from support.tasks import blobs, deployed

X, Y = blobs(200, shift=2)
RUNS = {
    "all layers": (blobs(300, classes=6), {"classes": 6, "epochs": 12}),
    "head only": (blobs(48, shift=2), {"epochs": 12}),
    "last epoch": (blobs(48, shift=2), {"epochs": 12, "keep_best": False}),
    "rehearsal": ((X[Y < 3], Y[Y < 3]), {"epochs": 12}),
}


class Stop(Observer):
    def __init__(self, stage=None, epoch=None):
        self.stages_left, self.epoch, self.seen = stage, epoch, 0

    def on_search(self, stage):
        if self.stages_left == 0:
            raise KeyboardInterrupt
        self.stages_left = self.stages_left and self.stages_left - 1

    def on_epoch(self, epoch, metrics):
        self.seen = epoch

    def on_step(self, done, total, loss):
        if self.seen == self.epoch:
            raise KeyboardInterrupt


def outcome(name, **more):
    data, options = RUNS[name]
    result = circlet.finetune(deployed(), data, threads=1, **options | more)
    return {name: tensor.data for name, tensor in result.model.parameters.items()}, result


def test_the_work_before_and_after_the_epochs_is_announced(tmp_path):
    class Watch(Observer):
        def on_search(self, stage):
            stages.append(stage)

    stages = []
    outcome("head only", callbacks=[Watch()], report=tmp_path / "r.html")
    assert stages[0] == "Preparing to train"
    assert stages[-2:] == [
        "Checking and saving the result",
        "Writing the report",
    ]


@pytest.mark.parametrize("name", RUNS)
def test_stops_in_the_search_the_run_and_its_finish_change_nothing(tmp_path, name):
    expected, whole = outcome(name)
    assert whole.improved
    folder = {"checkpoint": tmp_path, "checkpoint_seconds": 0}
    for stop in (Stop(stage=3), Stop(epoch=0), Stop(epoch=4), Stop(epoch=9), Stop(epoch=10)):
        with contextlib.suppress(KeyboardInterrupt):
            outcome(name, callbacks=[stop], **folder)
    for _ in ("to its end", "finished already"):
        weights, result = outcome(name, **folder)
        assert_same_weights(weights, expected)
        assert result.after == whole.after
        assert result.recipe["lr"]["value"] == whole.recipe["lr"]["value"]


def test_no_trial_is_run_twice(tmp_path, monkeypatch):
    tried, loss_at = [], rates.Trials.loss_at
    monkeypatch.setattr(rates.Trials, "loss_at", lambda *a: tried.append(a[1]) or loss_at(*a))
    for stop in (Stop(stage=4), Stop(epoch=2)):
        with pytest.raises(KeyboardInterrupt):
            outcome("all layers", callbacks=[stop], checkpoint=tmp_path)
    result = outcome("all layers", checkpoint=tmp_path)[1]
    assert sorted(filter(None, tried)) == [rate for rate, _ in result.recipe["trials"]["value"]]
    assert {path.suffix for path in tmp_path.iterdir()} == {".safetensors"}


def test_trials_on_other_data_are_not_taken_over(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        outcome("head only", callbacks=[Stop(stage=4)], checkpoint=tmp_path)
    result = outcome("all layers", checkpoint=tmp_path)[1]
    assert result.recipe["trials"] == outcome("all layers")[1].recipe["trials"]


def test_more_epochs_are_judged_on_samples_that_they_have_not_learned(tmp_path):
    first = outcome("all layers", checkpoint=tmp_path)[1]
    assert first.has_learned_held_out
    assert (len(first.history["val_loss"]), len(first.history["loss"])) == (9, 12)
    more = outcome("all layers", checkpoint=tmp_path, epochs=13)[1]
    assert not more.has_learned_held_out
    assert more.history["val_loss"] == pytest.approx([first.after["loss"]], rel=0.03)


def test_a_default_trainer_loads_the_run(tmp_path):
    expected = outcome("last epoch", checkpoint=tmp_path)[0]
    trainer = circlet.Trainer(deployed())
    trainer.load_checkpoint(tmp_path)
    assert_same_weights(trainer.get_weights(), expected)
