"""Computing a frozen backbone's features once."""

import pytest

import circlet
from circlet.runtime.executable import Executable
from circlet.training.step import features
from support.net import Net, cnn, labelled
from support.oracles import assert_close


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
