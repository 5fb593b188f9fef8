"""Clipping, weight decay, class weights, label smoothing and loss weights, against float64."""

import numpy as np
import pytest

import circlet
from support.net import Net, labelled, mlp
from support.oracles import Float64Model, assert_close


def softmax(logits, axis=-1):
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def assert_step(model, x, y, loss, cotangents, /, **settings):
    """Plain SGD at a rate of 1 subtracts the gradient."""
    exact = Float64Model(model)
    gradients = exact.vjp([x], cotangents)
    trainer = circlet.Trainer(model, optimizer=circlet.SGD(1.0), **settings)
    trainer.fit(x, y, epochs=0)
    assert_close(trainer.step(x, y), loss)
    for name, weight in trainer.get_weights().items():
        assert_close(weight, exact.weights[name] - gradients[name], 1e-4)


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weights", [None, [0, 1, 2, 5], {3: 4.0}, "balanced"], ids=str)
def test_cross_entropy(weights, smoothing, is_soft):
    model, labels = mlp(), np.array([0, 1, 1, 1, 3, 3, 1])
    x, rows = labelled(model, 7)[0], np.eye(4)[labels]
    rows = 0.7 * rows + 0.3 * np.roll(rows, 1, 0) if is_soft else rows
    table = {"None": [1, 1, 1, 1], "{3: 4.0}": [1, 1, 1, 4], "balanced": [7 / 3, 7 / 12, 1, 7 / 6]}
    factors = (rows @ table.get(str(weights), weights))[:, None] / 7
    p, target = softmax(Float64Model(model).run([x])[0]), (1 - smoothing) * rows + smoothing / 4
    settings = {"loss": "cross_entropy", "class_weights": weights, "label_smoothing": smoothing}
    loss = -(factors * target * np.log(p)).sum()
    assert_step(model, x, rows if is_soft else labels, loss, [factors * (p - target)], **settings)
    plain = -(rows * np.log(p)).sum() / 7
    assert_close(circlet.Trainer(model, **settings).evaluate(x, rows)["loss"], plain)


@pytest.mark.parametrize("is_soft", [False, True])
def test_each_pixel_is_weighted_along_the_class_axis(is_soft):
    net, table = Net(), np.array([1, 2, 4.0])
    model = net.model(
        net.op("TRANSPOSE", net.conv(net.input(1, 2, 4, 2), 3), net.ints([0, 3, 1, 2]))
    )
    x, labels = labelled(model, 3)[0], np.random.default_rng(0).integers(3, size=(3, 2, 4))
    rows = np.moveaxis(np.eye(3)[labels], -1, 1)
    rows = 0.7 * rows + 0.1 if is_soft else rows
    factors = (rows * table[:, None, None]).sum(1, keepdims=True) / labels.size
    p, target = softmax(Float64Model(model).run([x])[0], 1), 0.7 * rows + 0.1
    loss, y = -(factors * target * np.log(p)).sum(), rows if is_soft else labels
    settings = {"loss": "cross_entropy", "class_weights": table, "label_smoothing": 0.3}
    assert_step(model, x, y, loss, [factors * (p - target)], **settings)


@pytest.mark.parametrize(("outputs", "weights"), [(1, [2, 5]), (3, [2, 5, 3])])
def test_binary_cross_entropy(outputs, weights):
    model = mlp(outputs=outputs)
    x, y = labelled(model, 6)[0], np.random.default_rng(1).integers(2, size=(6, outputs)) * 1.0
    factors = np.where(y, *((5, 2) if outputs == 1 else (weights, 1))) / y.size
    p, target = 1 / (1 + np.exp(-Float64Model(model).run([x])[0])), 0.8 * y + 0.1
    loss = -(factors * (target * np.log(p) + (1 - target) * np.log(1 - p))).sum()
    settings = {"loss": "binary_cross_entropy", "class_weights": weights, "label_smoothing": 0.2}
    assert_step(model, x, y, loss, [factors * (p - target)], **settings)


def test_loss_weights():
    net = Net()
    hidden = net.dense(net.input(1, 4), 5)
    model = net.model(net.dense(hidden, 2), net.dense(hidden, 3))
    x, y = labelled(model, 4)[0], [np.zeros((4, 2)), np.zeros((4, 3))]
    a, b = Float64Model(model).run([x])
    loss = 3 * np.mean(a**2) + 0.5 * np.mean(b**2)
    assert_step(model, x, y, loss, [6 * a / a.size, b / b.size], loss_weights=[3, 0.5])
    assert_close(circlet.Trainer(model, loss_weights=[3, 0.5]).evaluate(x, y)["loss"], loss)


@pytest.mark.parametrize("limit", [0.01, 1000])
@pytest.mark.parametrize("samples", [3, 600])
def test_clipping_and_decay(limit, samples):
    model = mlp()
    x, exact = labelled(model, samples)[0], Float64Model(model)
    (output,) = exact.run([x])
    gradients = exact.vjp([x], [2 * output / output.size])
    norm = np.sqrt(sum((gradients[name] ** 2).sum() for name in model.parameters))
    assert 0.01 < norm < 1000
    optimizer = circlet.SGD(0.5, weight_decay=0.2)
    trainer = circlet.Trainer(model, optimizer=optimizer, clip_norm=limit, batch_size=samples)
    trainer.step(x, 0 * output)
    for name, weight in trainer.get_weights().items():
        assert_close(
            weight, 0.9 * exact.weights[name] - 0.5 * min(limit / norm, 1) * gradients[name]
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clip_norm": 0}, "above 0"),
        ({"clip_norm": np.nan}, "finite"),
        ({"clip_norm": 1, "fused_update": True}, "all gradients at once"),
        ({"label_smoothing": 1}, "below 1"),
        ({"label_smoothing": 0.1, "loss": "mse"}, "need a cross-entropy"),
        ({"class_weights": [1, 2]}, "4 classes"),
        ({"class_weights": {4: 1}}, "4 classes"),
        ({"class_weights": {"cat": 1}}, "class indices"),
        ({"class_weights": [0, 0, 0, 0]}, "all 0"),
        ({"class_weights": [1, -1, 1, 1]}, "at least 0"),
        ({"class_weights": "even"}, "list of numbers"),
        ({"class_weights": "balanced"}, "has seen none"),
        ({"loss_weights": [1, 2]}, "1 output"),
    ],
    ids=str,
)
def test_bad_settings(settings, message):
    with pytest.raises(circlet.SettingsError, match=message):
        circlet.Trainer(mlp(last="SOFTMAX"), **settings).step(*labelled(mlp(), 1))
