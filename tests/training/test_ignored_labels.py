"""Ignored labels, against float64 mathematics."""

import numpy as np
import pytest

import circlet
from circlet.data import samples
from circlet.training import streaming
from support import firmware
from support.command import run_json
from support.net import Net, mlp
from support.oracles import assert_close, assert_same_weights

CLASSES, POSITIONS, FEATURES = 4, 5, 3


def tagger(classes=CLASSES, outputs=1, batch=1):
    net = Net()
    x = net.input(batch, 1, POSITIONS, FEATURES)
    return net.model(*(net.conv(x, classes, taps=(1, 1)) for _ in range(outputs)))


def tagged(count=12, classes=CLASSES, ignored=-100, seed=0):
    """Samples keep different numbers of labels, and the second none."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 1, POSITIONS, FEATURES)).astype(np.float32)
    y = rng.integers(classes, size=x.shape[:-1])
    y[rng.random(y.shape) < rng.random((count, 1, 1))] = ignored
    y[1] = ignored
    return x, y


def expected(model, x, y, ignored=-100, output=0, smoothing=0.0, weights=None):
    """The mean loss, the accuracy, and the gradients by name."""
    _, matrix, bias = model.graph.nodes[output].operands
    is_kept = (y != ignored) & (y != -100)
    features, labels = x[is_kept].astype(np.float64), y[is_kept]
    logits = features @ matrix.data.reshape(-1, FEATURES).T + bias.data
    if is_binary := logits.shape[1] == 1:
        logits = np.pad(logits, ((0, 0), (1, 0)))
    classes = logits.shape[1]
    logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    wanted = np.eye(classes)[labels] * (1 - smoothing) + smoothing / classes
    factors = np.ones(classes) if weights is None else np.asarray(weights)
    factors = factors[labels, None] / len(labels)
    slopes = (factors * (np.exp(logs) - wanted))[:, int(is_binary) :]
    gradients = {matrix.name: (slopes.T @ features).reshape(matrix.shape), bias.name: slopes.sum(0)}
    return -(factors * wanted * logs).sum(), np.mean(logits.argmax(1) == labels), gradients


def assert_descended(trainer, model, gradients):
    for name, gradient in gradients.items():
        assert_close(trainer.get_weights()[name], model.parameters[name].data - gradient)


def descending(model, **settings):
    return circlet.Trainer(model, optimizer=circlet.SGD(1.0), threads=1, **settings)


@pytest.mark.parametrize("weights", [None, "listed", "balanced"])
@pytest.mark.parametrize(
    ("classes", "ignored", "dtype"),
    [
        (4, -100, int),
        (4, 255, np.uint8),
        (4, 0, int),
        (4, -1, float),
        (1, -100, int),
        (1, 255, np.uint8),
    ],
)
def test_a_step_takes_the_mean_over_the_kept_positions(classes, ignored, dtype, weights):
    model, count = tagger(classes), max(classes, 2)
    x, y = tagged(classes=count, ignored=ignored)
    table = np.arange(1.0, count + 1) if weights else None
    if weights == "balanced":
        counts = np.bincount(y[y != ignored], minlength=count)
        table = counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)
    smoothing, setting = 0.1 if weights else 0.0, None if ignored == -100 else ignored
    given = list(table) if weights == "listed" else weights
    trainer = descending(
        model, ignore_label=setting, class_weights=given, label_smoothing=smoothing
    )
    trainer.prepare(x, y.astype(dtype))
    loss, accuracy, _ = expected(model, x, y, ignored)
    scores = circlet.evaluate(model, x, y.astype(dtype), ignore_label=setting, metrics="support")
    np.testing.assert_array_equal(scores.pop("support"), np.bincount(y[y != ignored]))
    assert scores == pytest.approx({"loss": loss, "accuracy": accuracy}, 1e-5)
    loss, _, gradients = expected(model, x, y, ignored, 0, smoothing, table)
    assert trainer.step(x, y.astype(dtype)) == pytest.approx(loss, 1e-5)
    assert_descended(trainer, model, gradients)


@pytest.mark.parametrize("way", ["smallest budget", "file batch", "streamed", "batches", "fused"])
def test_how_a_batch_is_split_changes_only_rounding(way, monkeypatch):
    model, (x, y) = tagger(batch=5 if way == "file batch" else 1), tagged(1200)
    y[:600] = y[:600].clip(min=0)
    settings = {"batch_size": len(x), "loss": "cross_entropy"}
    if way == "smallest budget":
        with pytest.raises(circlet.BudgetError) as refusal:
            circlet.plan(model, data=(x, y), memory=1, **settings)
        settings["memory"] = refusal.value.smallest_bytes
    elif way == "streamed":
        monkeypatch.setattr(samples, "is_large", lambda _: True)
        monkeypatch.setattr(streaming, "CHUNK_BYTES", 8000)
    elif way == "fused":
        x, y = x[:1], np.array([[[1, -100, 3, -100, -100]]])
        settings |= {"batch_size": 1, "fused_update": True}
    trainer, (loss, accuracy, gradients) = descending(model, **settings), expected(model, x, y)
    scored = ([(x[:600], y[:600]), (x[600:], y[600:])],) if way == "batches" else (x, y)
    assert trainer.evaluate(*scored) == pytest.approx({"loss": loss, "accuracy": accuracy}, 1e-5)
    assert trainer.fit(x, y, epochs=1)["loss"] == pytest.approx([loss], 1e-5)
    assert_descended(trainer, model, gradients)


def test_each_output_has_a_mean_of_its_own():
    model, (x, first), (_, second) = tagger(outputs=2), tagged(), tagged(seed=1)
    parts = [expected(model, x, y, output=index) for index, y in enumerate((first, second))]
    trainer, loss = descending(model), parts[0][0] + parts[1][0]
    scores = {"loss": loss, "accuracy_0": parts[0][1], "accuracy_1": parts[1][1]}
    assert trainer.evaluate(x, [first, second]) == pytest.approx(scores, 1e-5)
    assert trainer.fit(x, [first, second], epochs=1)["loss"] == pytest.approx([loss], 1e-5)
    assert_descended(trainer, model, parts[0][2] | parts[1][2])


def test_a_sum_leaves_each_kept_position_its_weight():
    model, (x, y) = tagger(), tagged()
    trainer, (loss, _, gradients) = descending(model, reduction="sum"), expected(model, x, y)
    factor = np.count_nonzero(y >= 0) / POSITIONS
    assert trainer.step(x, y) == pytest.approx(factor * loss, 1e-5)
    assert_descended(trainer, model, {name: factor * each for name, each in gradients.items()})


def test_some_of_several_labels_may_be_ignored():
    model, (x, _) = tagger(), tagged()
    y = np.random.default_rng(0).choice([0, 1, -100], (*x.shape[:-1], CLASSES))
    logits, marks = circlet.Session(model).run(x)[0][y >= 0].astype(np.float64), y[y >= 0]
    loss, accuracy = (
        np.mean(np.logaddexp(0, logits) - logits * marks),
        np.mean((logits > 0) == marks),
    )
    assert circlet.evaluate(model, x, y) == pytest.approx(
        {"loss": loss, "accuracy": accuracy}, 1e-5
    )


def test_a_frozen_backbone_and_plain_steps_agree():
    model, x = mlp(), np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)
    y = np.array([-100, -100, 0, 1, 2, -100, -100, -100])
    fitted, stepped = (circlet.Trainer(model, trainable="last:1", batch_size=2) for _ in range(2))
    history = fitted.fit(x, y, epochs=1, shuffle=False)
    losses = [stepped.step(x[rows], y[rows]) for rows in ([2, 3], [4])]
    assert min(losses) < history["loss"][0] < max(losses)
    assert fitted.get_optimizer_state()["step"] == 2
    for name, values in stepped.get_weights().items():
        assert_close(fitted.get_weights()[name], values)


def test_a_batch_with_nothing_kept_makes_no_step():
    trainer, (x, y) = circlet.Trainer(tagger()), tagged()
    trainer.step(x, y.clip(min=0))
    before, nothing = trainer.get_weights(), np.full_like(y, -100)
    assert trainer.step(x, nothing) == 0
    assert_same_weights(trainer.get_weights(), before)
    for call in (trainer.fit, trainer.evaluate):
        with pytest.raises(circlet.DataError, match="every label"):
            call(x, nothing)


def test_what_is_not_ignored(tmp_path):
    model, (x, y) = tagger(), tagged(ignored=255)
    for label in (None, 254):
        with pytest.raises(circlet.DataError, match=r"255.*ignore_label"):
            circlet.Trainer(model, ignore_label=label).step(x, y)
    quantities = np.random.default_rng(0).choice([-100, -50.5, 3], (*y.shape, CLASSES))
    errors = circlet.Session(model).run(x)[0] - quantities
    assert circlet.evaluate(model, x, quantities)["loss"] == pytest.approx(np.mean(errors**2), 1e-5)
    with pytest.raises(circlet.SettingsError, match="needs a cross-entropy"):
        circlet.evaluate(model, x, quantities, "mse", ignore_label=3)
    with pytest.raises(circlet.DataError, match="only class indices"):
        circlet.evaluate(model, x, np.full(quantities.shape, 1 / CLASSES), ignore_label=0)
    with pytest.raises(circlet.UnsupportedError, match="one output"):
        circlet.export_c(tagger(outputs=2), tmp_path, loss="cross_entropy", ignore_label=255)


def test_a_resumed_run_keeps_the_setting(tmp_path):
    model, data = tagger(), tagged(ignored=0)
    whole, resumed = circlet.Trainer(model, ignore_label=0), circlet.Trainer(model)
    whole.fit(*data, epochs=3)
    circlet.Trainer(model, ignore_label=0).fit(*data, epochs=1, checkpoint=tmp_path)
    resumed.fit(*data, epochs=3, checkpoint=tmp_path)
    assert_same_weights(resumed.get_weights(), whole.get_weights())


@pytest.mark.parametrize("ignored", [-100, 9])
def test_finetune_drops_unlabelled_samples(ignored):
    x = np.random.default_rng(0).normal(size=(200, 6)).astype(np.float32)
    y = np.where(np.arange(200) % 3, x[:, 0] > 0, ignored)
    options = {"classes": 2, "epochs": 1, "threads": 1}
    result = circlet.finetune(mlp(), (x, y), ignore_label=9 if ignored == 9 else None, **options)
    clean = circlet.finetune(mlp(), (x[y != ignored], y[y != ignored]), **options)
    assert result.improved
    assert result.after == pytest.approx(clean.after, 1e-4)


@pytest.mark.parametrize(
    ("names", "ignored", "is_loaded"),
    [("ab", -100, False), ("ab", -100, True), ("ab", 255, False), ("12", -1, False)],
)
def test_an_ignored_label_among_names_is_no_class(tmp_path, names, ignored, is_loaded):
    x = np.random.default_rng(0).normal(size=(30, 6)).astype(np.float32)
    is_kept, y = np.arange(30) % 3 > 0, (x[:, 0] > 0).astype(int)
    path = tmp_path / "d.npz"
    np.savez(path, x=x, y=np.where(is_kept, np.take(list(names), y), str(ignored)))
    options = {"classes": 2, "epochs": 1, "lr": 0.1, "keep_best": False, "threads": 1}
    data, label = (
        circlet.load_data(path) if is_loaded else path,
        None if ignored == -100 else ignored,
    )
    result = circlet.finetune(mlp(), data, ignore_label=label, **options)
    assert result.model.class_names == tuple(names)
    clean = circlet.finetune(mlp(), (x[is_kept], y[is_kept]), **options)
    assert result.after == pytest.approx(clean.after, 1e-4)


def test_the_models_answers_order_the_names_beside_ignored_labels(tmp_path):
    model, x = mlp(outputs=2), np.random.default_rng(0).normal(size=(300, 6)).astype(np.float32)
    scores = circlet.Session(model).run(x)[0]
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.05))
    y = (scores[:, 0] > np.median(scores[:, 0])).astype(int)
    trainer.fit(x, y, epochs=10)
    y[::3] = -100
    np.savez(tmp_path / "d.npz", x=x, y=np.where(y < 0, "-100", np.where(y, "a", "b")))
    data = circlet.load_data(tmp_path / "d.npz", trainer.model)
    assert data.class_names == ("b", "a")
    np.testing.assert_array_equal(data.train.y, y)


@pytest.mark.slow
@pytest.mark.parametrize("ignored", [255, 0])
def test_the_commands(tmp_path, ignored):
    model, data, out = (tmp_path / name for name in ("m.tflite", "d.npz", "out.tflite"))
    x, y = tagged(200, ignored=ignored)
    y = np.where(y == ignored, y, x.argmax(-1) + 1)
    circlet.save(tagger(), model)
    np.savez(data, x=x, y=y.astype(np.uint8))
    flags = ("--ignore-label", ignored)
    loss = expected(tagger(), x, y, ignored)[0]
    assert run_json("eval", model, data, *flags)["loss"] == pytest.approx(loss, 1e-5)
    run_json(
        "train", model, data, "-o", out, "--classes", 4, "--report", tmp_path / "r.html", *flags
    )
    assert expected(circlet.load(out), x, y, ignored)[1] > 0.9
    run_json("plan", model, "--data", data, *flags)
    run_json("export-c", model, "-o", tmp_path / "c", "--data", data, *flags)
    assert firmware.losses_in(firmware.make(tmp_path / "c", "run"))


@pytest.mark.parametrize(
    ("classes", "settings"),
    [
        (4, {}),
        pytest.param(4, {"ignore_label": 0, "reduction": "sum"}, marks=pytest.mark.slow),
        pytest.param(1, {"ignore_label": 255}, marks=pytest.mark.slow),
    ],
)
def test_exported_c_follows_the_host(tmp_path, classes, settings):
    x, y = tagged(classes=max(classes, 2), ignored=settings.get("ignore_label", -100))
    options = {"batch_size": 3, "optimizer": circlet.SGD(0.5), **settings}
    model, flags = tagger(classes, batch=2), f"-O0 {firmware.STRICT}"
    firmware.assert_follows_host(model, x, y, tmp_path, "generic", flags=flags, **options)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_the_firmware_takes_the_callers_labels(tmp_path, fused):
    model, (x, _), loss = tagger(), tagged(), np.zeros(1, np.float32)
    settings = {"loss": "cross_entropy", "optimizer": circlet.SGD(1.0), "fused_update": fused}
    device = firmware.Library(model, tmp_path, ignore_label=255, **settings).started()
    learn, y = device.train if fused else device.add_sample, np.int32([[[1, 255, 3, -100, 0]]])
    assert learn(x[0], np.full_like(y, 4), loss) == firmware.BAD_TARGET
    assert learn(x[0], np.full_like(y, 255), loss) == firmware.OK
    assert fused or device.update() == firmware.EMPTY_BATCH
    assert learn(x[0], y, loss) == firmware.OK
    assert fused or device.update() == firmware.OK
    mean, _, gradients = expected(model, x[:1], y, 255)
    assert (device.step(), loss[0]) == (1, pytest.approx(mean, 1e-5))
    for name, gradient in gradients.items():
        assert_close(device.tensors()[name], (model.parameters[name].data - gradient).ravel())
