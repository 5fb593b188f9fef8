"""Losses, optimizers and batching, against their formulas in float64."""

import numpy as np
import pytest

import circlet
from support.arm.marks import on_every_isa, on_host_and_arm
from support.net import Net, cnn, labelled, mlp, random_batch
from support.oracles import Float64Model, assert_close, assert_same_weights, slope_along


def softmax(z):
    e = np.exp(z - z.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def bce(p, y):
    return -(y * np.log(p) + (1 - y) * np.log(1 - p)).mean(-1)


def huber(p, y):
    return np.where(abs(p - y) <= 1, (p - y) ** 2 / 2, abs(p - y) - 0.5).mean(-1)


FORMULAS = [
    ("cross_entropy", "SOFTMAX", lambda p, y: -(y * np.log(p)).sum(-1)),
    ("cross_entropy", None, lambda z, y: -(y * np.log(softmax(z))).sum(-1)),
    ("binary_cross_entropy", "LOGISTIC", bce),
    ("binary_cross_entropy", "SOFTMAX", bce),
    ("binary_cross_entropy", None, lambda z, y: bce(sigmoid(z), y)),
    ("mse", None, lambda p, y: ((p - y) ** 2).mean(-1)),
    ("mse", "SOFTMAX", lambda p, y: ((p - y) ** 2).mean(-1)),
    ("mae", None, lambda p, y: abs(p - y).mean(-1)),
    ("huber", None, huber),
]


def step_with_gradient(model, x, y, **settings):
    trainer = circlet.Trainer(model, optimizer=circlet.SGD(lr=1.0), **settings)
    before = trainer.get_weights()
    loss = trainer.step(x, y)
    return loss, {name: before[name] - after for name, after in trainer.get_weights().items()}


@on_every_isa
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("loss", "last", "formula"), FORMULAS)
def test_loss_and_its_gradient(isa, loss, last, formula, reduction):
    model = mlp(outputs=19, last=last)
    rng = np.random.default_rng(0)
    x, y = 2 * random_batch(model.inputs, 7)[0], rng.uniform(size=(7, 19))
    exact = Float64Model(model)

    def objective(name, value):
        original, exact.weights[name] = exact.weights[name], value
        losses = formula(exact.run([x])[0], y)
        exact.weights[name] = original
        return getattr(losses, reduction)()

    reported, gradients = step_with_gradient(model, x, y, loss=loss, reduction=reduction)
    for name, weight in exact.weights.items():
        assert reported == pytest.approx(objective(name, weight), rel=1e-5)
        direction = rng.normal(size=weight.shape)
        slope = slope_along(lambda w, name=name: objective(name, w), weight, direction)
        assert_close(
            np.vdot(gradients[name], direction),
            slope,
            scale=np.linalg.norm(gradients[name]),
            tolerance=1e-4,
        )


@on_every_isa
def test_confidently_wrong_answers_keep_their_loss_and_gradient(isa):
    for last, label in (("SOFTMAX", [1]), ("LOGISTIC", [[0.0, 1.0]])):
        net = Net()
        logits = net.op("FULLY_CONNECTED", net.input(1, 1), net.constant([[200.0], [-200.0]]), None)
        loss, gradients = step_with_gradient(net.model(net.op(last, logits)), [[1.0]], label)
        share = 1.0 if last == "SOFTMAX" else 0.5
        assert loss == pytest.approx(400 * share)
        assert_close(gradients["c0"], [[share], [-share]])


def test_cross_entropy_honours_beta_and_sees_through_a_reshape():
    net = Net()
    scores = net.op("SOFTMAX", net.conv(net.input(1, 1, 1, 3), 5, taps=(1, 1)), beta=2.0)
    model = net.model(net.reshape(scores, 1, 5))
    x, y = labelled(model, 6)
    probabilities = Float64Model(model).run([x])[0]
    expected = -np.log(probabilities[np.arange(6), y]).mean()
    assert circlet.Trainer(model).step(x, y) == pytest.approx(expected, rel=1e-5)


def test_cross_entropy_averages_over_pixels():
    net = Net()
    model = net.model(net.op("SOFTMAX", net.conv(net.input(1, 4, 3, 2), 5)))
    x, y = random_batch(model.inputs, 3)[0], np.random.default_rng(0).integers(5, size=(3, 4, 3))
    probabilities = Float64Model(model).run([x])[0]
    metrics = circlet.Trainer(model).evaluate(x, y)
    picked = np.take_along_axis(probabilities, y[..., None], -1)
    assert metrics["loss"] == pytest.approx(-np.log(picked).mean(), rel=1e-5)
    assert metrics["accuracy"] == pytest.approx((probabilities.argmax(-1) == y).mean())


def sgd_update(o, w, g, state, t):
    state["velocity"] = o.momentum * state.get("velocity", 0) + g
    return w - o.lr * state["velocity"]


def adam_update(o, w, g, state, t):
    state["m"] = o.beta1 * state.get("m", 0) + (1 - o.beta1) * g
    state["v"] = o.beta2 * state.get("v", 0) + (1 - o.beta2) * g * g
    rate = o.lr * np.sqrt(1 - o.beta2**t) / (1 - o.beta1**t)
    decayed = w * (1 - o.lr * getattr(o, "weight_decay", 0))
    return decayed - rate * state["m"] / (np.sqrt(state["v"]) + o.eps)


@on_every_isa
@pytest.mark.parametrize(
    ("optimizer", "update"),
    [
        (circlet.SGD(0.05), sgd_update),
        (circlet.SGD(0.05, momentum=0.9), sgd_update),
        (circlet.Adam(0.01), adam_update),
        (circlet.Adam(0.01, beta1=0.0, beta2=0.9, eps=1e-2), adam_update),
        (circlet.AdamW(0.01, weight_decay=0.5), adam_update),
    ],
)
def test_optimizer_follows_its_formula(isa, optimizer, update):
    model = mlp(features=301)
    trainer, exact = circlet.Trainer(model, loss="mse", optimizer=optimizer), Float64Model(model)
    states = {name: {} for name in exact.weights}
    for t in range(1, 9):
        x, y = random_batch([*model.inputs, *model.outputs], 5, seed=t)
        error = exact.run([x])[0] - y
        assert trainer.step(x, y) == pytest.approx((error**2).mean(), rel=1e-4)
        gradients = exact.vjp([x], [2 * error / error.size])
        for name, weight in exact.weights.items():
            exact.weights[name] = update(optimizer, weight, gradients[name], states[name], t)

    state = trainer.get_optimizer_state()
    assert state.pop("step") == 8
    for name, weight in trainer.get_weights().items():
        assert_close(weight, exact.weights[name], 1e-4)
        for moment in state:
            assert_close(state[moment][name], states[name][moment], 1e-4)


@pytest.mark.parametrize("file_batch", [1, 4])
@pytest.mark.parametrize("samples", [1, 3, 7, 33, 100])
def test_any_batch_size_gives_the_true_gradient(file_batch, samples):
    model, single = mlp(last="SOFTMAX", batch=file_batch), Float64Model(mlp())
    x, y = labelled(model, samples)
    probabilities = softmax(single.run([x])[0])
    expected = single.vjp([x], [(probabilities - np.eye(4)[y]) / samples])
    loss, gradients = step_with_gradient(model, x, y, threads=2)
    assert loss == pytest.approx(-np.log(probabilities[np.arange(samples), y]).mean(), rel=1e-5)
    for name, gradient in gradients.items():
        assert_close(gradient, expected[name], scale=1)
    assert_close(circlet.Session(model).run(x)[0], probabilities)


def test_padding_is_refused_where_samples_interact():
    net = Net()
    hidden = net.dense(net.input(4, 3), 2)
    model = net.model(net.op("SUB", hidden, net.op("MEAN", hidden, net.ints([0]), keep_dims=True)))
    x, y = random_batch([*model.inputs, *model.outputs], 3)
    trainer = circlet.Trainer(model, loss="mse")
    with pytest.raises(circlet.DataError, match="multiples of 4 samples, not 7"):
        trainer.step(x[:7], y[:7])
    with pytest.raises(circlet.DataError, match="multiples of 4 samples, not 2"):
        circlet.Session(model).run(x[:2])
    expected = ((Float64Model(model).run([x])[0] - y) ** 2).mean()
    assert trainer.step(x, y) == pytest.approx(expected, rel=1e-5)


def test_several_inputs_and_outputs():
    net = Net()
    joined = net.op("CONCATENATION", net.input(1, 3), net.dense(net.input(1, 5), 4), axis=1)
    model = net.model(net.op("SOFTMAX", net.dense(joined, 3)), net.dense(joined, 2))
    x = random_batch(model.inputs, 9)
    y = [np.arange(9) % 3, np.ones((9, 2))]
    probabilities, values = Float64Model(model).run(x)
    classes = -np.log(probabilities[np.arange(9), y[0]]).mean()

    metrics = circlet.Trainer(model).evaluate(x, y)
    assert metrics == pytest.approx(
        {
            "loss": classes + ((values - 1) ** 2).mean(),
            "accuracy_0": (probabilities.argmax(1) == y[0]).mean(),
        },
        rel=1e-5,
    )
    trainer = circlet.Trainer(model, loss=["cross_entropy", "mae"])
    by_name = {"x1": x[1], "x0": x[0]}
    assert trainer.step(by_name, y) == pytest.approx(classes + abs(values - 1).mean(), rel=1e-5)


def test_unknown_axes_come_from_the_data():
    def build(height, width, **options):
        net = Net()
        features = net.conv(net.input(1, height, width, 2, **options), 4)
        return net.model(net.dense(net.op("MEAN", features, net.ints([1, 2])), 3))

    trainer = circlet.Trainer(build(1, 1, unknown_axes=(0, 1, 2)), optimizer=circlet.SGD(0))
    for size in ((3, 4), (9, 7), (3, 4)):
        fixed = build(*size)
        x, y = random_batch([*fixed.inputs, *fixed.outputs], 5)
        expected = ((Float64Model(fixed).run([x])[0] - y) ** 2).mean()
        assert trainer.step(x, y) == pytest.approx(expected, rel=1e-5)


@on_host_and_arm
def test_fit_is_steps_in_order_with_a_short_last_batch():
    model = cnn()
    x, y = labelled(model, 23)
    fitted, stepped = (circlet.Trainer(model, batch_size=10) for _ in range(2))
    history = fitted.fit(x, y, epochs=2, validation=(x[:5], y[:5]), shuffle=False)
    for epoch in range(2):
        losses = [stepped.step(x[i : i + 10], y[i : i + 10]) for i in (0, 10, 20)]
        assert history["loss"][epoch] == pytest.approx(np.average(losses, weights=[10, 10, 3]))
        assert history["val_loss"][epoch] == stepped.evaluate(x[:5], y[:5])["loss"]
    assert list(history) == ["loss", "val_loss", "val_accuracy"]
    assert_same_weights(fitted.get_weights(), stepped.get_weights())


@on_host_and_arm
def test_the_seed_decides_every_bit():
    model = cnn()
    x, y = labelled(model, 90)

    def weights(seed, *epochs):
        trainer = circlet.Trainer(model, seed=seed, threads=2)
        for count in epochs:
            trainer.fit(x, y, epochs=count)
        return trainer.get_weights()

    assert_same_weights(weights(1, 3), weights(1, 1, 2))
    assert not np.array_equal(weights(1, 3)["c0"], weights(2, 3)["c0"])


def test_fit_learns_and_leaves_the_given_model_alone():
    model = cnn()
    x, y = labelled(model, 40)
    outputs = circlet.Session(model).run(x)[0]
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.01))
    trainer.fit(x, y, epochs=40)
    snapshot = trainer.model
    assert trainer.evaluate(x, y)["accuracy"] == 1.0
    trainer.set_weights({name: 0 * value for name, value in trainer.get_weights().items()})
    np.testing.assert_array_equal(circlet.Session(snapshot).run(x)[0].argmax(1), y)
    np.testing.assert_array_equal(circlet.Session(model).run(x)[0], outputs)


def test_weights_and_optimizer_state_move_to_another_trainer():
    model = cnn()
    x, y = labelled(model, 8)
    first, second = circlet.Trainer(model), circlet.Trainer(model)
    first.step(x, y)
    second.set_weights(first.get_weights())
    second.set_optimizer_state(first.get_optimizer_state())
    assert first.step(x, y) == second.step(x, y)
    assert_same_weights(first.get_weights(), second.get_weights())

    fresh = circlet.Trainer(first.model)
    first.reset_optimizer()
    assert first.step(x, y) == fresh.step(x, y)
    assert_same_weights(first.get_weights(), fresh.get_weights())


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [
        (None, ["c0", "c1", "c2", "c3", "c5", "c6"]),
        ("last:1", ["c5", "c6"]),
        ("last:2", ["c2", "c3", "c5", "c6"]),
        ("bias", ["c1", "c3", "c6"]),
        ("c[05]", ["c0", "c5"]),
        (["c0", "last:1"], ["c0", "c5", "c6"]),
        ("bias, c2", ["c1", "c2", "c3", "c6"]),
    ],
)
def test_only_the_selected_weights_change(trainable, expected):
    model = cnn()
    trainer = circlet.Trainer(model, trainable=trainable)
    trainer.step(*labelled(model, 4))
    after = trainer.model.parameters
    changed = [n for n, t in model.parameters.items() if not np.array_equal(t.data, after[n].data)]
    assert changed == expected == list(trainer.get_weights())


def test_scales_and_shifts_after_a_layer_train_but_other_constants_do_not():
    net = Net()
    x = net.op("SUB", net.input(1, 4, 4, 3), net.weight(3))
    x = net.op("TRANSPOSE", net.conv(x, 5), net.ints([0, 3, 1, 2]))
    scale, shift, mask = net.weight(1, 5, 1, 1), net.weight(1, 5, 1, 1), net.weight(4, 4)
    x = net.op("ADD", net.op("MUL", x, scale), shift)
    model = net.model(net.op("MUL", net.op("ADD", x, mask), net.constant(0.5)))
    assert list(model.parameters) == ["c1", "c2", scale.name, shift.name]
    assert list(circlet.Trainer(model, trainable=mask.name).get_weights()) == [mask.name]


@pytest.mark.parametrize(
    ("last", "labels", "expected"),
    [
        ("SOFTMAX", np.eye(4)[:2], "cross_entropy"),
        ("LOGISTIC", np.eye(4, dtype=int)[:2], "binary_cross_entropy"),
        (None, np.array([0, 3]), "cross_entropy"),
        (None, np.eye(4)[:2], "cross_entropy"),
        (None, np.eye(4, dtype=int)[:2] * 3, "mse"),
    ],
)
def test_the_model_or_else_the_labels_choose_the_loss(last, labels, expected):
    model = mlp(last=last)
    x = random_batch(model.inputs, 2)
    trainer = circlet.Trainer(model)
    assert trainer.step(x, labels) == circlet.Trainer(model, loss=expected).step(x, labels)
    assert trainer.losses == [expected]


def test_the_plan_is_the_memory_used_and_freezing_shrinks_it():
    model = cnn()
    x, y = labelled(model, 50)
    trainer = circlet.Trainer(model, batch_size=16)
    plan = trainer.plan
    trainer.fit(x, y, epochs=1, validation=(x, y))
    arena = trainer._runner.engine.arena
    assert plan.arena_bytes == arena.state.size + arena.workspace.size
    assert plan.state_bytes == 3 * sum(tensor.nbytes for tensor in model.parameters.values())
    assert circlet.Trainer(model, batch_size=16, trainable="last:1").plan.flops < plan.flops / 2


@pytest.mark.parametrize("samples", [20, 40])
def test_an_interrupted_epoch_does_not_carry_over_to_other_data(samples):
    trainer = circlet.Trainer(mlp(), loss="mse", optimizer=circlet.SGD(0), batch_size=10)
    x, y = random_batch([*mlp().inputs, *mlp().outputs], 40)
    with pytest.raises(circlet.NumericalError):
        trainer.fit(np.r_[x[:39], 1e30 * x[39:]], y, 1, shuffle=False)
    x, y = x[:samples], y[:samples] + 100
    assert trainer.fit(x, y, 1, shuffle=False)["loss"] == pytest.approx(
        [trainer.evaluate(x, y)["loss"]]
    )


def test_only_training_labels_choose_the_loss():
    x, y = labelled(mlp(), 8)
    trainer = circlet.Trainer(mlp(), optimizer=circlet.SGD(0))
    trainer.evaluate(x, y)
    history = trainer.fit(x, np.eye(4)[y] / 2, 1, validation=(x, y))
    assert trainer.losses == ["mse"]
    assert history["val_loss"] == pytest.approx([circlet.evaluate(mlp(), x, y, "mse")["loss"]])


def test_masks_are_not_taken_for_scales_or_shifts():
    net = Net()
    rows = net.op("MUL", net.conv(net.input(1, 4, 4, 3), 4), net.weight(1, 4, 1, 1))
    mask = net.constant([0, 0, 0, -np.inf])
    scores = net.op("ADD", net.dense(net.reshape(rows, 1, 64), 4), mask)
    model = net.model(net.op("SOFTMAX", scores))
    assert len(model.parameters) == 4
    history = circlet.Trainer(model).fit(random_batch(model.inputs, 3), [0, 1, 2], epochs=3)
    assert history["loss"][-1] < history["loss"][0]
    with pytest.raises(circlet.SettingsError, match="infinity"):
        circlet.Trainer(model, trainable=mask.name)


def test_accuracy_of_sigmoids():
    net = Net()
    model = net.model(net.op("LOGISTIC", net.input(1, 4)))
    assert circlet.evaluate(model, -1 - np.eye(4), np.arange(4))["accuracy"] == 0
    assert circlet.evaluate(model, [[1, 1, -1, -1]], [[1, 1, 1, 0]])["accuracy"] == 0.75


def test_a_mean_of_softmaxes_counts_as_probabilities():
    net = Net()
    model = net.model(net.op("MEAN", net.op("SOFTMAX", net.input(1, 2, 3)), net.ints([1])))
    x = random_batch(model.inputs, 1)[0]
    expected = -np.log(softmax(x).mean(1)[0, 2])
    assert circlet.evaluate(model, x, [2])["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_model_of_vectors_has_no_batch_axis():
    net = Net()
    model = net.model(net.op("SOFTMAX", net.dense(net.input(6), 6, keep_num_dims=True)))
    x, y = np.ones((3, 6), np.float32), [0, 1, 5]
    expected = -np.log(Float64Model(model).run([x[0]])[0][y]).mean()
    assert circlet.Trainer(model).step(x, y) == pytest.approx(expected, rel=1e-5)
