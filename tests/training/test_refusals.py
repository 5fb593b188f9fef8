"""Mistakes get an error that names the cause, and change nothing."""

import numpy as np
import pytest

import circlet
from circlet.ir import Node, Tensor
from support.arm.marks import on_every_isa
from support.net import Net, cnn, labelled, mlp
from support.oracles import assert_same_weights

MODEL = cnn()
X, Y = labelled(MODEL, 9)


def changed(array, index, value, dtype=None):
    copy = array.astype(dtype or array.dtype)
    copy[index] = value
    return copy


def assert_refused_unchanged(trainer, error, message, action):
    weights, state = trainer.get_weights(), trainer.get_optimizer_state()
    with pytest.raises(error, match=message):
        action()
    assert_same_weights(trainer.get_weights(), weights)
    np.testing.assert_equal(trainer.get_optimizer_state(), state)


BAD_BATCHES = {
    "nchw": (X.transpose(0, 3, 1, 2), Y, "looks like NCHW"),
    "too few features": (X[..., :2], Y, r"\(9, 6, 5, 2\), but the model takes \(N, 6, 5, 3\)"),
    "flattened": (X.reshape(9, -1), Y, r"takes \(N, 6, 5, 3\)"),
    "no batch axis": (X[0], Y[:1], "add a first axis"),
    "empty": (X[:0], Y[:0], "is empty"),
    "counts differ": (X, Y[:8], "9 samples, but y has 8"),
    "label too high": (X, changed(Y, 5, 4), "holds 4 in row 5.*4 classes"),
    "label negative": (X, changed(Y, 8, -1), "holds -1 in row 8"),
    "label beyond int32": (X, changed(Y, 2, 2**32), "in row 2"),
    "label fractional": (X, changed(Y, 1, 0.5, float), "0.5 in row 1.*whole number"),
    "label nan": (X, changed(Y, 1, np.nan, float), "y holds NaN in row 1"),
    "one-hot too wide": (X, np.eye(5)[Y], r"one-hot rows \(N, 4\)"),
    "one-hot negative": (X, -np.eye(4)[Y], "probabilities"),
    "one-hot nan": (X, changed(np.eye(4)[Y], (3, 0), np.nan), "y holds NaN in row 3"),
    "nan": (changed(X, (7, 1, 2, 0), np.nan), Y, "'x0' holds NaN in row 7"),
    "infinity": (changed(X, (8, 5, 4, 2), -np.inf), Y, "infinity.*row 8"),
    "beyond float32": (changed(X, (0, 0, 0, 0), 1e300, float), Y, "exceeds float32"),
    "text": (X, Y.astype(str), "real numbers"),
    "complex": (X.astype(complex), Y, "real numbers"),
    "ragged": ([[1, 2], [3]], Y, "not an array of numbers"),
    "no labels": (X, None, "no labels"),
}


@pytest.mark.parametrize("method", ["step", "fit", "evaluate"])
@pytest.mark.parametrize("name", BAD_BATCHES)
def test_bad_data(name, method):
    x, y, message = BAD_BATCHES[name]
    trainer = circlet.Trainer(MODEL, batch_size=2)
    trainer.step(X, Y)
    assert_refused_unchanged(
        trainer, circlet.DataError, message, lambda: getattr(trainer, method)(x, y)
    )


def test_bad_validation_data_is_found_before_training():
    trainer = circlet.Trainer(MODEL)
    assert_refused_unchanged(
        trainer, circlet.DataError, "row 0", lambda: trainer.fit(X, Y, validation=(X, Y + 4))
    )


@pytest.mark.parametrize("name", ["nchw", "empty", "nan", "infinity", "complex"])
def test_bad_data_for_inference(name):
    x, _, message = BAD_BATCHES[name]
    with pytest.raises(circlet.DataError, match=message):
        circlet.Session(MODEL).run(x)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


WHOLE = np.rint(np.abs(3 * X))
GOOD_BATCHES = {
    "fortran": (np.asfortranarray(WHOLE), Y),
    "strided": (np.repeat(WHOLE, 2, axis=2)[:, :, ::2], np.repeat(Y, 2)[::2]),
    "reversed view": (WHOLE[::-1].copy()[::-1], Y[::-1].copy()[::-1]),
    "unaligned": (unaligned(WHOLE), unaligned(Y)),
    "big-endian": (WHOLE.astype(">f4"), Y.astype(">i8")),
    "float64": (WHOLE.astype(float), Y.astype(float)),
    "float16": (WHOLE.astype(np.float16), Y.astype(np.int32)),
    "uint8": (WHOLE.astype(np.uint8), Y.astype(np.uint8)),
    "nested lists": (WHOLE.tolist(), Y.tolist()),
    "lists of one array": ([WHOLE], [Y]),
    "column of labels": (WHOLE, Y[:, None]),
    "one-hot": (WHOLE, np.eye(4)[Y]),
    "one-hot flags": (WHOLE, np.eye(4, dtype=bool)[Y]),
}


@pytest.mark.parametrize("name", GOOD_BATCHES)
def test_other_forms_of_the_same_data_give_the_same_step(name):
    plain, other = (circlet.Trainer(MODEL, optimizer=circlet.SGD(0.1)) for _ in range(2))
    assert other.step(*GOOD_BATCHES[name]) == pytest.approx(plain.step(WHOLE, Y), rel=1e-6)
    for key, weight in plain.get_weights().items():
        np.testing.assert_allclose(other.get_weights()[key], weight, atol=1e-6)


def test_a_single_target_needs_no_axis():
    model = mlp(outputs=1)
    x, y = np.ones((3, 6)), np.array([0.5, 1.0, 2.0])
    assert circlet.Trainer(model).step(x, y) == circlet.Trainer(model).step(x, y[:, None])


def test_an_infinite_loss_changes_nothing():
    trainer = circlet.Trainer(mlp(), loss="mse")
    x, y = np.full((2, 6), 1e30), np.zeros((2, 4))
    assert_refused_unchanged(trainer, circlet.NumericalError, "loss", lambda: trainer.step(x, y))
    assert np.isfinite(trainer.step(x * 1e-30, y))


@on_every_isa
def test_an_infinite_gradient_under_a_finite_loss_changes_nothing(isa):
    net = Net()
    hidden = net.op("FULLY_CONNECTED", net.input(1, 1), net.constant([[1e-30]]), None)
    trainer = circlet.Trainer(net.model(net.op("DIV", net.constant(1.0), hidden)), loss="mae")
    assert trainer.evaluate([[1.0]], [[0.0]])["loss"] == pytest.approx(1e30)
    assert_refused_unchanged(
        trainer, circlet.NumericalError, "gradient", lambda: trainer.step([[1.0]], [[0.0]])
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainable": "c9*"}, "would train nothing"),
        ({"trainable": "last:0"}, "would train nothing"),
        ({"trainable": []}, "nothing would train"),
        ({"trainable": "last:4"}, "from 1 to 3"),
        ({"trainable": "last:two"}, "from 1 to 3"),
        ({"trainable": 2}, "use 'all'"),
        ({"loss": "crossentropy"}, "choose from cross_entropy"),
        ({"loss": ["mse", "mse"]}, "2 losses"),
        ({"optimizer": "lion"}, "choose from sgd"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"reduction": "max"}, "reduction"),
        ({"threads": 0}, "threads"),
        ({"seed": -1}, "seed"),
    ],
    ids=str,
)
def test_bad_settings(settings, message):
    with pytest.raises(circlet.SettingsError, match=message):
        circlet.Trainer(MODEL, **settings)


@pytest.mark.parametrize(
    "settings", [{"lr": -1}, {"lr": np.nan}, {"beta2": 1}, {"eps": 0}, {"lr": "1"}]
)
def test_bad_optimizer_settings(settings):
    with pytest.raises(circlet.SettingsError, match=next(iter(settings))):
        circlet.Adam(**settings)


def test_weights_that_cannot_affect_the_loss_train_nothing():
    net = Net()
    x = net.input(1, 3)
    net.dense(x, 2)
    trainer = circlet.Trainer(net.model(net.dense(x, 2)), trainable="c0")
    with pytest.raises(circlet.SettingsError, match="nothing would train"):
        trainer.step(np.ones((1, 3)), np.ones((1, 2)))


def test_planning_without_labels_asks_for_the_loss():
    with pytest.raises(circlet.SettingsError, match="loss="):
        _ = circlet.Trainer(mlp()).plan


def test_cross_entropy_on_one_value_is_refused():
    with pytest.raises(circlet.SettingsError, match="at least two classes"):
        circlet.Trainer(mlp(outputs=1), loss="cross_entropy").step(np.ones((2, 6)), [0, 1])


def test_setting_weights_or_moments_is_all_or_nothing():
    trainer = circlet.Trainer(MODEL)
    ones = {name: np.ones_like(value) for name, value in trainer.get_weights().items()}
    for extra, message in [
        ({"c6": np.ones(5)}, "has shape"),
        ({"c6": np.full(4, np.nan)}, "NaN"),
        ({"other": np.ones(4)}, "not a weight in training"),
    ]:
        bad = ones | extra
        for action in (
            lambda bad=bad: trainer.set_weights(bad),
            lambda bad=bad: trainer.set_optimizer_state({"step": 3, "m": ones, "v": bad}),
        ):
            assert_refused_unchanged(trainer, circlet.DataError, message, action)


def test_unsupported_operators_are_all_named():
    net = Net()
    x = net.dense(net.input(1, 3), 3)
    for op in ("LSH_PROJECTION", "SVDF", "SVDF"):
        net.nodes.append(Node(op, (x,), (x := Tensor(f"after {len(net.nodes)}", (1, 3)),)))
    for use in (circlet.Session, circlet.Trainer):
        with pytest.raises(circlet.UnsupportedError, match=r"LSH_PROJECTION, SVDF \(2 times\)"):
            use(net.model())


def test_an_inconsistent_layer_is_named():
    net = Net()
    inputs = (net.input(1, 4, 4, 3), net.weight(2, 3, 3, 5), net.weight(2))
    net.nodes.append(Node("CONV_2D", inputs, (Tensor("broken", (1, 4, 4, 2)),)))
    with pytest.raises(circlet.ModelError, match=r"CONV_2D 'broken': filters .* do not fit"):
        circlet.Session(net.model())


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("CIRCLET_ISA", "mmx")
    with pytest.raises(circlet.SettingsError, match=r"this machine runs .*generic"):
        circlet.Session(MODEL)


def test_an_update_that_would_overflow_changes_nothing():
    trainer = circlet.Trainer(mlp(), loss="mse", optimizer=circlet.SGD(1e30))
    x, y = np.full((2, 6), 1e6), np.zeros((2, 4))
    assert_refused_unchanged(trainer, circlet.NumericalError, "update", lambda: trainer.step(x, y))


def test_arguments_of_the_wrong_kind(tmp_path):
    trainer = circlet.Trainer(MODEL)
    for action in (
        lambda: trainer.fit(X, Y, callbacks=[print]),
        lambda: circlet.save(trainer, tmp_path / "a.tflite"),
        lambda: circlet.save(tmp_path / "a.tflite", MODEL),
        lambda: circlet.replace_head("a.tflite", 3),
        lambda: circlet.replace_head(MODEL, 10**11),
        lambda: circlet.Session("a.tflite"),
        lambda: circlet.load(None),
    ):
        assert_refused_unchanged(trainer, circlet.CircletError, "expected|list|not fit", action)


def test_a_frozen_new_head_is_pointed_out(caplog):
    circlet.Trainer(circlet.replace_head(MODEL, 3), trainable="bias")
    assert "all zeros and frozen" in caplog.text
