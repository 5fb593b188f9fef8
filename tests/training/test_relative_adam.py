"""RelativeAdam against its formula in float64, and the property that it exists for."""

import numpy as np
import pytest

import circlet
from support.arm.marks import on_every_isa
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close


def layered():
    """More channels than one group, and depthwise ones that lie side by side."""
    net = Net()
    x = net.depthwise(net.conv(net.input(1, 4, 4, 3), 37, activation="RELU"))
    return net.model(net.dense(net.reshape(x, 1, 16 * 37), 5))


def update(optimizer, weight, gradient, state, step, across, least):
    state["m"] = optimizer.beta1 * state.get("m", 0) + (1 - optimizer.beta1) * gradient
    state["v"] = optimizer.beta2 * state.get("v", 0) + (1 - optimizer.beta2) * gradient**2
    correction = np.sqrt(1 - optimizer.beta2**step) / (1 - optimizer.beta1**step)
    direction = correction * state["m"] / (np.sqrt(state["v"]) + optimizer.eps)
    sizes = np.sqrt(np.mean(weight**2, across, keepdims=True))
    if weight.ndim > 1:
        width = weight.size / sizes.size
        direction = direction - (1 - width**-0.5) * direction.mean(across, keepdims=True)
    return weight - optimizer.lr * (sizes + least) * direction


@on_every_isa
def test_it_follows_its_formula(isa):
    model, optimizer = layered(), circlet.RelativeAdam(0.02, eps=1e-4)
    trainer, exact = circlet.Trainer(model, loss="mse", optimizer=optimizer), Float64Model(model)
    names, rules = list(exact.weights), {}
    for weight, bias, across in zip(
        names[::2], names[1::2], [(1, 2, 3), (0, 1, 2), (1,)], strict=True
    ):
        typical = np.median(np.abs(exact.weights[weight]))
        rules |= {weight: (across, typical / 10), bias: (None, typical)}
    states = {name: {} for name in names}
    for step in range(1, 6):
        x, y = random_batch([*model.inputs, *model.outputs], 5, seed=step)
        error = exact.run([x])[0] - y
        trainer.step(x, y)
        gradients = exact.vjp([x], [2 * error / error.size])
        for name, weight in exact.weights.items():
            exact.weights[name] = update(
                optimizer, weight, gradients[name], states[name], step, *rules[name]
            )
    for name, weight in trainer.get_weights().items():
        assert_close(weight, exact.weights[name], 1e-4)


@pytest.mark.parametrize("factor", [1 / 64, 64])
def test_training_does_not_depend_on_how_scale_is_shared_between_layers(factor):
    """Folding a BatchNorm shares it out arbitrarily."""

    def losses(factor):
        net = Net()
        hidden = net.dense(net.input(1, 12), 16, activation="RELU")
        model = net.model(net.dense(hidden, 3, bias=False))
        trainer = circlet.Trainer(model, loss="mse")
        factors = [factor, factor, 1 / factor]
        pairs = zip(trainer.get_weights().items(), factors, strict=True)
        trainer.set_weights({name: values * each for (name, values), each in pairs})
        trainer = circlet.Trainer(trainer.model, loss="mse", optimizer="relative-adam")
        x, y = random_batch([*model.inputs, *model.outputs], 32)
        return [trainer.step(x, y) for _ in range(30)]

    plain = losses(1)
    assert plain[-1] < 0.95 * plain[0]
    assert losses(factor) == pytest.approx(plain, rel=1e-3)
