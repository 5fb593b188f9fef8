"""Computing a frozen backbone's features once."""

import numpy as np
import pytest

import circlet
from circlet.runtime.executable import Executable
from circlet.training.step import features
from support.net import Net, cnn, labelled
from support.oracles import assert_close
from support.quantized import quantize, random_steps


def branching():
    """The head also reads the data itself, and a second feature."""
    net = Net()
    x = net.input(1, 6)
    first, second = (net.dense(x, 5, activation="RELU") for _ in range(2))
    joined = net.op("CONCATENATION", net.op("TANH", x), first, axis=1)
    return net.model(net.op("SOFTMAX", net.op("ADD", net.dense(joined, 5), second)))


@pytest.mark.parametrize("make", [cnn, branching])
def test_a_frozen_backbone_runs_once_and_gives_the_same_training(make, monkeypatch):
    model, flops, native_run = make(), [], Executable.run
    x, y = labelled(model, 50)

    def counting(self, arrays, samples, *rest):
        per_sample = sum(call.kernel.flops for call in self.program.body) / self.program.micro_batch
        flops[-1] += per_sample * samples
        return native_run(self, arrays, samples, *rest)

    def fit():
        flops.append(0)
        trainer = circlet.Trainer(model, trainable="last:1", batch_size=16)
        return trainer.fit(x, y, epochs=6), trainer.get_weights()

    monkeypatch.setattr(Executable, "run", counting)
    history, weights = fit()
    monkeypatch.setattr(features, "MAX_FEATURE_BYTES", 100)
    expected_history, expected = fit()
    assert flops[0] < 0.85 * flops[1]
    assert history["loss"] == pytest.approx(expected_history["loss"], rel=1e-5)
    for name in expected:
        assert_close(weights[name], expected[name])


def test_the_features_of_an_int8_backbone_are_kept_as_bytes(monkeypatch):
    model, kept = quantize(cnn()), []
    (x,), y = random_steps(model.inputs, 40), np.arange(40) % 4

    def keeping(*arguments):
        kept.append(features.compute_features(*arguments))
        return kept[-1]

    def fit():
        trainer = circlet.Trainer(model, trainable="last:1", batch_size=8, threads=1)
        trainer.fit(x, y, epochs=3)
        return trainer.get_weights()

    monkeypatch.setattr("circlet.training.step.runner.compute_features", keeping)
    weights = fit()
    cut = kept[0].task.graph.inputs[0]
    assert cut.dtype == np.int8 and kept[0].arrays[0].nbytes == 40 * cut.size
    monkeypatch.setattr(features, "MAX_FEATURE_BYTES", 0)
    for name, expected in fit().items():
        assert_close(weights[name], expected)
    assert kept[-1] is None
