"""`circlet.finetune` is `circlet train`."""

import inspect
import json
import logging

import numpy as np
import pytest
import typer.main

import circlet
from circlet.cli.main import app
from support.command import run, run_json
from support.net import labelled, mlp
from support.oracles import assert_close, run_litert

NAMES = np.array(["west", "east", "south", "north"])


@pytest.fixture(scope="module")
def data():
    x = labelled(mlp(), 200)[0]
    return x, x[:, :4].argmax(1)


@pytest.fixture(scope="module")
def good(data):
    trainer = circlet.Trainer(mlp(last="SOFTMAX"), optimizer=circlet.Adam(0.02))
    trainer.fit(*data, 10)
    return trainer.model


def test_every_flag_is_a_keyword():
    flags = typer.main.get_command(app).commands["train"].params
    names = {flag.opts[0][2:].replace("-", "_") for flag in flags if flag.opts[0][:2] == "--"}
    assert names - {"json"} <= set(inspect.signature(circlet.finetune).parameters)


def test_paths_and_objects_give_the_commands_file(tmp_path, good, data):
    model, path = tmp_path / "a.tflite", tmp_path / "data.npz"
    circlet.save(good, model)
    np.savez(path, x=data[0], y=data[1])
    flags = "--classes 5 --lr 0.02 --keep-best --epochs 3 --seed 4"
    shown = run_json("train", model, path, "-o", tmp_path / "command.tflite", *flags.split())
    for given in (
        (model, str(path)),
        (circlet.load(model), circlet.load_data(path)),
        (model, data),
    ):
        result = circlet.finetune(*given, classes=5, lr=0.02, keep_best=True, epochs=3, seed=4)
        circlet.save(result.model, tmp_path / "b.tflite")
        assert (tmp_path / "b.tflite").read_bytes() == (tmp_path / "command.tflite").read_bytes()
        assert result.improved
        assert json.loads(json.dumps(result.recipe)) == shown["settings"]
        for name in ("before", "after", "history", "scored_on"):
            assert getattr(result, name) == shown[name]


def test_the_score_after_is_the_saved_files(tmp_path, data):
    int8 = circlet.quantize(mlp(last="SOFTMAX"), data[0], float_io=True)
    result = circlet.finetune(int8, data, lr=0.02, keep_best=False)
    circlet.save(result.model, tmp_path / "a.tflite")
    (scores,) = run_litert(tmp_path / "a.tflite", [data[0]])
    assert_close(result.after["accuracy"], np.mean(scores.argmax(-1).ravel() == data[1]))
    assert result.after["accuracy"] > result.before["accuracy"]


@pytest.mark.parametrize("keep_best", [None, True])
def test_a_refusal_gives_the_original_and_writes_nothing(tmp_path, good, data, keep_best):
    ruinous = {"lr": 5, "add_classes": 1, "output": tmp_path / "a.tflite"}
    result = circlet.finetune(good, data, keep_best=keep_best, **ruinous)
    assert not result.improved
    assert result.model is good
    assert "nothing was written" in result.refusal
    assert "--" not in result.refusal
    assert list(tmp_path.iterdir()) == []


def test_labels_follow_the_models_order_however_they_come(tmp_path, good, data):
    model, labels = circlet.with_class_names(good, list(NAMES)), NAMES[data[1]]
    np.savez(tmp_path / "data.npz", x=data[0], y=labels)
    expected = circlet.evaluate(good, *data)["accuracy"]
    sorted_without_model = circlet.load_data(tmp_path / "data.npz")
    for given in ((data[0], labels), (data[0], labels.tolist()), sorted_without_model):
        result = circlet.finetune(model, given, epochs=1, lr=0.01, keep_best=False)
        assert result.before["accuracy"] == expected
        assert result.model.class_names == tuple(NAMES)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"classes": 3, "add_head": 3}, "only one of classes, add_classes and add_head"),
        ({"add_classes": 0}, "add_classes must be a whole number"),
        ({"epochs": 0}, "epochs must be a whole number of at least 1"),
        ({"scale": 0.5}, "scale says how to read a file"),
        ({"signature": "serve"}, "signature is for a path"),
        ({"report": 3}, "report must be a path"),
        ({"report": "run", "log": "run"}, "log='run' would replace the report"),
    ],
)
def test_bad_keywords(tmp_path, monkeypatch, good, data, keywords, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(circlet.CircletError, match=message):
        circlet.finetune(good, data, **keywords)


def test_what_is_no_model_or_data(good, data):
    with pytest.raises(circlet.ModelError, match="expected a model"):
        circlet.finetune(None, data)
    with pytest.raises(circlet.DataError, match=r"or a pair \(x, y\), not a ndarray"):
        circlet.finetune(good, data[0])


X_FORMS = {
    "array": lambda x, name: x,
    "rows": lambda x, name: list(x),
    "nested lists": lambda x, name: x.tolist(),
    "tuple": lambda x, name: (x,),
    "dict": lambda x, name: {name: x},
}
Y_FORMS = {
    "list": lambda y, name: y.tolist(),
    "objects": lambda y, name: y.astype(object),
    "wrapped": lambda y, name: [y],
    "dict": lambda y, name: {name: y.tolist()},
}


@pytest.mark.slow
@pytest.mark.parametrize("x_form", X_FORMS)
@pytest.mark.parametrize("y_form", Y_FORMS)
def test_every_form_of_a_pair_gives_what_arrays_give(good, data, x_form, y_form):
    def pair(model, x, y):
        return X_FORMS[x_form](x, model.inputs[0].name), Y_FORMS[y_form](y, model.outputs[0].name)

    x, y = data
    options = {"epochs": 1, "validation_split": 0.25, "threads": 1}
    result = circlet.finetune(
        good, pair(good, x, NAMES[y]), **options
    )  # its answers show the order
    clean = circlet.finetune(good, data, **options)
    assert (result.history, result.after) == (clean.history, clean.after)

    autoencoder = mlp(16, 16)
    with pytest.raises(circlet.DataError, match="like an autoencoder"):
        circlet.finetune(autoencoder, pair(autoencoder, labelled(autoencoder, 200)[0], 1 + y % 2))


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_a_missing_name_is_no_class(good, data, missing):
    names = [*NAMES[data[1][:-1]].tolist(), missing]
    with pytest.raises(circlet.DataError, match=f"label 199 is {missing}"):
        circlet.finetune(good, (data[0], names))


def test_the_advice_for_an_autoencoder_works_on_data_in_memory(tmp_path):
    model = mlp(16, 16)
    x, y = labelled(model, 8)[0], 1 + np.arange(8) % 2
    np.savez(tmp_path / "data.npz", x=x, y=y)
    expected = circlet.finetune(model, (x, None), epochs=1).after
    for given in ((x, y), circlet.load_data(tmp_path / "data.npz")):
        with pytest.raises(circlet.DataError, match="label='none'"):
            circlet.finetune(model, given)
        assert circlet.finetune(model, given, label="none", epochs=1).after == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("trainable", "zzz"),
        ("trainable", "last:9"),
        ("validation_split", 0),
        ("validation_split", 2),
    ],
)
def test_an_error_names_the_keyword_or_the_flag(tmp_path, good, data, keyword, value):
    with pytest.raises(circlet.SettingsError, match=f"^{keyword}"):
        circlet.finetune(good, data, **{keyword: value})
    circlet.save(good, tmp_path / "a.tflite")
    np.savez(tmp_path / "data.npz", x=data[0], y=data[1])
    flag = "--" + keyword.replace("_", "-")
    command = ("train", "a.tflite", "data.npz", "-o", "b.tflite", flag, value)
    message = run(*command, status=1, cwd=tmp_path).stderr
    assert flag in message and f"{keyword}=" not in message and "model.parameters" not in message


def test_class_names_cannot_steer_the_terminal_through_the_log(data, caplog):
    names = np.array(["\x1b[31mred", "100%s", "été", "two\nlines"])
    result = circlet.finetune(mlp(), (data[0], names[data[1]]), classes=4, epochs=1)
    assert set(result.model.class_names) == set(names)
    (message,) = [each for each in caplog.messages if "sorted" in each]
    assert message.isprintable()
    assert all(name in message for name in (r"\x1b[31mred", "100%s", "été"))


@pytest.mark.parametrize("logger", ["circlet", "flwr.circlet"])
def test_a_logged_exception_is_escaped_too(logger, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger(logger), "handlers", [caplog.handler])
    logging.getLogger(logger).error("%s", "\x07", exc_info=ValueError("\x07"))
    assert r"ValueError: \x07" in caplog.text and "\x07" not in caplog.text


@pytest.mark.parametrize("value", ["no", "", 0, 1])
def test_a_switch_takes_only_a_bool(good, data, value):
    for name in ("keep_best", "profile"):
        with pytest.raises(circlet.SettingsError, match=f"{name} must be True or False"):
            circlet.finetune(good, data, **{name: value})
    for name in ("keep_best", "shuffle"):
        with pytest.raises(circlet.SettingsError, match=f"{name} must be True or False"):
            circlet.Trainer(good).fit(*data, 1, 0.2, **{name: value})


@pytest.mark.parametrize("part", [0, 1])
def test_a_callback_must_not_rewrite_the_data(good, data, part):
    given = [array.copy() for array in data]

    class Rewrite(circlet.Callback):
        def on_epoch(self, epoch, metrics):
            given[part][7] = (given[part][7] + 1) % 4

    with pytest.raises(circlet.DataError, match=r"changed in epoch 1.*Trainer\.fit"):
        circlet.finetune(good, given, lr=0.01, epochs=2, callbacks=[Rewrite()], threads=1)
