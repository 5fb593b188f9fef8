"""The loss that the targets call for, and losses that a step cannot compute."""

import dataclasses

import numpy as np
import pytest

import circlet
from circlet.training import streaming
from circlet.training.step import losses
from support.net import mlp

RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 6)).astype(np.float32)
INDICES = np.arange(24) % 4
ONE_HOT = np.eye(4)[INDICES]
MULTI_HOT = np.concatenate([ONE_HOT[:16], RNG.random((8, 4)) < 0.5])
CE, BCE = "cross_entropy", "binary_cross_entropy"


def expected_loss(name, model, y):
    z = circlet.Session(model).run(X)[0].astype(np.float64)
    y = np.eye(4)[y.astype(int)] if y.size < z.size else y.reshape(z.shape).astype(np.float64)
    if name == CE:
        return (y * (np.log(np.exp(z).sum(1, keepdims=True)) - z)).sum(1).mean()
    return (np.logaddexp(0, z) - z * y if name == BCE else (z - y) ** 2).mean()


@pytest.mark.parametrize(
    ("outputs", "y", "types", "name"),
    [
        (4, INDICES, "lBfd", CE),
        (4, ONE_HOT, "?lBef", CE),
        (4, ONE_HOT * 0.9 + 0.025, "ef", CE),
        (4, MULTI_HOT, "?lBf", BCE),
        (1, INDICES % 2, "?lBf", BCE),
        (1, INDICES * 7, "lBf", "mse"),
        (1, RNG.random(24), "f", "mse"),
        (4, RNG.random((24, 4)), "f", "mse"),
        (4, RNG.integers(-3, 9, (24, 4)), "lf", "mse"),
    ],
)
def test_the_values_choose_whatever_their_type(outputs, y, types, name):
    model = mlp(outputs=outputs)
    for dtype in types:
        given, trainer = y.astype(dtype), circlet.Trainer(model)
        expected = pytest.approx(expected_loss(name, model, given), rel=1e-4)
        assert circlet.evaluate(model, X, given)["loss"] == expected
        assert trainer.step(X, given) == expected
        assert trainer.losses == [name]


@pytest.mark.parametrize("last", ["TANH", "RELU"])
def test_an_output_that_is_no_logit_keeps_the_squared_error(last):
    model = mlp(last=last)
    loss = circlet.evaluate(model, X, MULTI_HOT)["loss"]
    assert loss == pytest.approx(expected_loss("mse", model, MULTI_HOT), rel=1e-4)


def batches(y):
    return [(X[start : start + 8], y[start : start + 8]) for start in range(0, 24, 8)]


@pytest.mark.parametrize("form", ["batches", "streamed"])
def test_all_the_data_has_a_say(form, monkeypatch):
    monkeypatch.setattr("circlet.data.samples.STREAMED_BYTES", 1)
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 160)
    data = (batches(MULTI_HOT),) if form == "batches" else (X, MULTI_HOT)
    trainer = circlet.Trainer(mlp())
    expected = expected_loss(BCE, mlp(), MULTI_HOT)
    assert trainer.evaluate(*data)["loss"] == pytest.approx(expected, rel=1e-4)
    trainer.fit(*data, epochs=1, validation=batches(ONE_HOT))
    assert trainer.losses == [BCE]


@pytest.mark.parametrize(
    ("first", "later"),
    [(ONE_HOT, MULTI_HOT), (MULTI_HOT, RNG.random((24, 4))), (0 * MULTI_HOT, MULTI_HOT)],
)
def test_targets_that_contradict_the_first_ones_stop_the_run(first, later):
    with pytest.raises(circlet.DataError, match=r"batch 1.*loss="):
        circlet.Trainer(mlp()).fit(iter([(X, first), (X, later)]), epochs=1)
    trainer = circlet.Trainer(mlp())
    trainer.step(X, np.float32(first))
    with pytest.raises(circlet.DataError, match="loss="):
        trainer.step(X, np.float32(later))


def test_mixed_labels_and_a_regression_keep_their_loss():
    trainer = circlet.Trainer(mlp())
    trainer.fit(X, MULTI_HOT, epochs=1, augment=lambda x, y, rng: (x, (y + y[::-1]) / 2))
    assert trainer.losses == [BCE]
    trainer = circlet.Trainer(mlp())
    trainer.fit(iter([(X, X[:, :4]), (X, ONE_HOT)]), epochs=1)
    assert trainer.losses == ["mse"]


@pytest.mark.parametrize("y", [np.zeros(24), np.ones(24, int), INDICES % 2 + 1, INDICES % 2 * 255])
def test_ambiguous_targets_ask_for_the_loss(y):
    with pytest.raises(circlet.SettingsError, match="loss="):
        circlet.Trainer(mlp(outputs=1)).step(X, y)
    assert circlet.Trainer(mlp(outputs=1), loss="mse").step(X, y) > 0


def test_a_plan_and_an_export_take_the_loss_from_their_data(tmp_path):
    planned = circlet.plan(mlp(), data=(X, MULTI_HOT.astype(int)))
    assert planned == circlet.plan(mlp(), loss=BCE) != circlet.plan(mlp(), loss=CE)
    circlet.export_c(mlp(), tmp_path / "c", data=(X, MULTI_HOT.astype(int)))
    assert any(BCE in path.read_text() for path in (tmp_path / "c").rglob("*.[hm]*"))


def in_batch(size=None):
    def loss(ops, output, target):
        scores = ops.log_softmax(ops.batch_matmul(output, target, adjoint_rhs=True))
        return ops.neg(ops.sum(ops.mul(scores, np.eye(size or output.shape[0])), [1]))

    return loss


def centred(ops, output, target):
    return ops.square(ops.sub(ops.sub(output, ops.mean(output, [0], keep_dims=True)), target))


@pytest.fixture
def registering(monkeypatch):
    monkeypatch.setattr(losses, "LOSSES", dict(losses.LOSSES))


@pytest.mark.parametrize("function", [in_batch(), in_batch(24), centred])
def test_a_loss_that_compares_samples_is_refused(function, registering):
    circlet.register_loss("own", function)
    with pytest.raises(circlet.SettingsError, match="compares or mixes the samples"):
        circlet.Trainer(mlp(), loss="own").step(X, X[:, :4])


@pytest.mark.parametrize(
    ("reduce", "factor"),
    [
        (lambda ops, squares: ops.mean(squares, [0, 1]), 1),
        (lambda ops, squares: ops.sum(squares, [0, 1]), 4),
        (lambda ops, squares: ops.reshape(squares, [1, 4]), 1),
        (lambda ops, squares: ops.transpose(squares, [1, 0]), 1),
    ],
)
def test_a_loss_that_only_adds_samples_up_is_computed(reduce, factor, registering):
    circlet.register_loss("own", lambda ops, a, b: reduce(ops, ops.squared_difference(a, b)))
    loss = circlet.Trainer(mlp(), loss="own").step(X, X[:, :4])
    assert loss == pytest.approx(factor * expected_loss("mse", mlp(), X[:, :4]), rel=1e-4)


def test_settings_are_read_only():
    trainer = circlet.Trainer(mlp())
    with pytest.raises(AttributeError):
        trainer.settings = dataclasses.replace(trainer.settings, batch_size=2)
    with pytest.raises(AttributeError):
        trainer.settings.batch_size = 2


@pytest.mark.parametrize("stray", [[0, 0, 0, 0], [1, 1, 0, 0]])
def test_a_stray_row_among_one_hot_ones_does_not_change_the_loss(stray):
    y = ONE_HOT.copy()
    y[7] = stray
    with pytest.raises(circlet.SettingsError, match="but for 1 of 24 rows"):
        circlet.Trainer(mlp()).fit(X, y)
