"""A spec is decided once, and a Trainer goes from one to the next in the same arena."""

import inspect

import numpy as np
import pytest

import circlet
from circlet.training.resolution import resolve
from circlet.training.settings import DECLARED, SettingArguments, resolve_settings
from support.net import mlp

X = np.random.default_rng(0).normal(size=(12, 6)).astype(np.float32)
Y = np.array([0] * 6 + [1, 1, 2, 2, 3, 3])


def test_a_sample_leaves_nothing_assumed():
    model = mlp()
    settings = resolve_settings(model, class_weights="balanced", trainable="auto", memory="1MiB")
    assert resolve(model, settings).assumed == {"loss", "class_weights", "trainable"}
    spec = resolve(model, settings, (X, Y))
    assert not spec.assumed
    assert spec.objective.losses == ("cross_entropy",)
    assert spec.settings.class_weights == (0.5, 1.5, 1.5, 1.5)
    assert spec.settings.trainable == ("all",)


@pytest.mark.parametrize("settings", [{}, {"class_weights": "balanced"}])
def test_labels_change_the_spec_but_not_the_arena(settings):
    trainer = circlet.Trainer(mlp(), **settings)
    arena = trainer._runner.engine.arena
    trainer.prepare(X, Y)
    assert trainer.losses == ["cross_entropy"]
    assert trainer._runner.engine.arena is arena


def test_so_do_the_settings_of_a_resumed_run(tmp_path):
    settings = {"optimizer": circlet.Adam(0.02, beta1=0.5), "batch_size": 4}
    circlet.Trainer(mlp(), **settings).fit(X, Y, 1, checkpoint=tmp_path)
    trainer = circlet.Trainer(mlp())
    arena = trainer._runner.engine.arena
    trainer.fit(X, Y, 2, checkpoint=tmp_path)
    assert trainer.settings.optimizer == settings["optimizer"]
    assert trainer._runner.engine.arena is arena


def test_only_training_decides_the_loss():
    trainer = circlet.Trainer(mlp())
    trainer.evaluate(X, Y)
    trainer.profile(X, Y, steps=1)
    with pytest.raises(circlet.DataError):
        trainer.step(X, Y + 9)
    trainer.step(X, X[:, :4])
    assert trainer.losses == ["mse"]


def test_deciding_the_loss_takes_no_batch_from_a_stream():
    batches = iter([(X[:6], Y[:6]), (X[6:], Y[6:])])

    class Stream:
        def __iter__(self):
            yield from batches

    trainer = circlet.Trainer(mlp())
    trainer.fit(Stream(), epochs=1)
    assert trainer.get_optimizer_state()["step"] == 2


@pytest.mark.parametrize("function", [circlet.Trainer, circlet.plan, circlet.export_c])
def test_signatures_show_every_setting(function):
    keywords = DECLARED.keys() - {"epochs"}
    assert set(SettingArguments.__annotations__) == keywords
    assert keywords <= set(inspect.signature(function).parameters)
