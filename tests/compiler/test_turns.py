"""Workers that take turns at adding to one set of gradients."""

import numpy as np
import pytest

import circlet
from circlet.compiler import Batching, CompileOptions, compile_task
from circlet.ops import MemoryPolicy
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close, assert_same_weights


@pytest.fixture
def trainer(monkeypatch):
    def compiled(task, target, *_):
        options = CompileOptions(target, Batching(2, 3, 2), MemoryPolicy(shares_gradients=True))
        return compile_task(task, options)

    monkeypatch.setattr("circlet.runtime.engine._compiled", compiled)
    net = Net()
    x = net.conv(net.input(1, 9, 8, 3), 16, stride=(2, 2), activation="RELU")
    model = net.model(net.dense(net.reshape(net.depthwise(x), 1, 320), 7))
    return circlet.Trainer(model, loss="mse", optimizer=circlet.SGD(1.0), batch_size=12, threads=3)


def batch_for(trainer, samples):
    model = trainer.model
    return random_batch([*model.inputs, *model.outputs], samples)


@pytest.mark.parametrize("samples", [1, 5, 12, 31])
def test_a_step_follows_its_gradient_with_the_same_bits_each_time(trainer, samples):
    (x, y), exact = batch_for(trainer, samples), Float64Model(trainer.model)
    error, before = exact.run([x])[0] - y, trainer.get_weights()
    gradients = exact.vjp([x], [2 * error / error.size])
    assert trainer.step(x, y) == pytest.approx(np.mean(error**2), rel=1e-5)
    after = trainer.get_weights()
    for name in after:
        assert_close(np.float64(before[name]) - after[name], gradients[name])
    for _ in range(20):
        trainer.set_weights(before)
        trainer.step(x, y)
        assert_same_weights(trainer.get_weights(), after)


@pytest.mark.parametrize("bad", [0, 3, 7])
def test_a_worker_that_fails_holds_up_no_other_and_changes_nothing(trainer, bad):
    (x, y), before = batch_for(trainer, 12), trainer.get_weights()
    x[bad] = np.nan
    with pytest.raises(circlet.DataError):
        trainer.step(x, y)
    assert_same_weights(trainer.get_weights(), before)


def test_a_budget_without_room_for_two_sets_keeps_both_workers():
    net = Net()
    x = net.input(1, 32, 32, 24)
    for _ in range(3):
        x = net.conv(x, 24, taps=(5, 5), activation="RELU")
    model = net.model(net.dense(net.reshape(x, 1, 32 * 32 * 24), 24))
    settings = {"loss": "mse", "batch_size": 8, "threads": 2}
    free = circlet.plan(model, **settings)
    tight = circlet.plan(model, memory=free.state_bytes + 2 * free.weight_bytes, **settings)
    assert tight.lanes == 2
    assert tight.gradient_bytes == 4 * tight.weight_count
