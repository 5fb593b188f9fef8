"""In a step of one micro-batch, activations lie where the gradients will be written."""

import numpy as np
import pytest

import circlet
from circlet.compiler import Batching
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close

BATCH = 8


@pytest.fixture
def deep_model(monkeypatch):
    """Its activations take about as much as its gradients."""
    monkeypatch.setattr("circlet.runtime.engine.choose_batching", lambda *_: Batching(BATCH, 1, 1))
    net = Net()
    x = net.input(1, 8, 64)
    for _ in range(8):
        x = net.op("ADD", x, net.dense(x, 64, keep_num_dims=True, activation="RELU"))
    return net.model(x)


def trainer_for(model, monkeypatch, overlays):
    monkeypatch.setattr("circlet.compiler.batching.WORTH_OVERLAYING", 0 if overlays else 1 << 40)
    return circlet.Trainer(model, loss="mse", optimizer=circlet.SGD(1.0), batch_size=BATCH)


def test_the_workspace_is_smaller(deep_model, monkeypatch):
    apart = trainer_for(deep_model, monkeypatch, overlays=False).plan
    overlaid = trainer_for(deep_model, monkeypatch, overlays=True).plan
    assert overlaid.workspace_bytes < apart.workspace_bytes - apart.gradient_bytes / 2
    assert overlaid.lower_bound_bytes <= overlaid.arena_bytes


@pytest.mark.parametrize("samples", [BATCH - 1, BATCH, 2 * BATCH + 3])
def test_a_step_of_any_size_follows_its_gradient(deep_model, monkeypatch, samples):
    trainer, exact = trainer_for(deep_model, monkeypatch, overlays=True), Float64Model(deep_model)
    x, y = random_batch([*deep_model.inputs, *deep_model.outputs], samples)
    error, before = exact.run([x])[0] - y, trainer.get_weights()
    gradients = exact.vjp([x], [2 * error / error.size])
    trainer.step(x, y)
    for name, after in trainer.get_weights().items():
        assert_close(np.float64(before[name]) - after, gradients[name])
