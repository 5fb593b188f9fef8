"""Operators and losses that users register, and operators that nobody has."""

import math

import numpy as np
import pytest

import circlet
from circlet.ir import Node, Tensor
from circlet.ops import COMPOSITES
from circlet.training.step.losses import LOSSES
from support.net import Net, mlp, random_batch
from support.oracles import Float64Model, assert_close


def test_loops_custom_and_flex_operators_are_named_with_advice():
    net = Net()
    x = net.input(1, 3)
    for op in ("WHILE", "IF", "CUSTOM:FlexErf", "CUSTOM:Mine"):
        net.nodes.append(Node(op, (x,), (x := Tensor(op, (1, 3)),)))
    advice = "WHILE, IF, CUSTOM:FlexErf, CUSTOM:Mine; .*fixed count.*sides.*Flex.*register_op"
    with pytest.raises(circlet.UnsupportedError, match=advice):
        circlet.Session(net.model())


@pytest.fixture
def registries():
    before = dict(COMPOSITES), dict(LOSSES)
    yield
    for table, content in zip((COMPOSITES, LOSSES), before, strict=True):
        table.clear()
        table.update(content)


def test_a_users_operator_runs_and_trains(registries):
    def gated(ops, x, gate, *, slope):
        return ops.mul(x, ops.logistic(ops.mul(gate, slope)))

    circlet.register_op("Gated", gated, weights=[1])
    net = Net()
    gate = net.weight(5)
    model = net.model(net.op("CUSTOM:Gated", net.input(1, 5), gate, slope=2.0))
    x, share = random_batch(model.inputs, 4)[0], 1 / (1 + np.exp(-2 * gate.data))
    assert_close(circlet.Session(model).run(x)[0], x * share)
    assert_close(
        circlet.vjp(model, [x], [np.ones_like(x)])[gate.name], 2 * x.sum(0) * share * (1 - share)
    )


def test_a_users_loss(registries):
    def log_cosh(ops, output, target):
        error = ops.sub(output, target)
        return ops.sub(ops.add(error, ops.softplus(ops.mul(error, -2.0))), math.log(2))

    circlet.register_loss("log_cosh", log_cosh)
    model = mlp()
    x, y = random_batch([*model.inputs, *model.outputs], 5)
    exact = Float64Model(model)
    error = exact.run([x])[0] - y
    trainer = circlet.Trainer(model, loss="log_cosh", optimizer=circlet.SGD(1.0))
    assert trainer.step(x, y) == pytest.approx(np.log(np.cosh(error)).mean(), rel=1e-5)
    expected = exact.weights["c0"] - exact.vjp([x], [np.tanh(error) / error.size])["c0"]
    assert_close(trainer.get_weights()["c0"], expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ops, output, target: ops.nonsense(output), "no operator NONSENSE"),
        (lambda ops, output, target: ops.softmax(output, betta=2), "no option betta"),
        (lambda ops, output, target: 1.0, "must return tensors"),
        (lambda ops, output: output, "TypeError"),
    ],
)
def test_mistakes_in_a_users_function(registries, function, message):
    circlet.register_loss("mine", function)
    with pytest.raises(circlet.CircletError, match=message):
        _ = circlet.Trainer(mlp(), loss="mine").plan
