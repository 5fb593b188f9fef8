"""`circlet.finetune` is `circlet train`."""

import inspect
import json

import numpy as np
import pytest
import typer.main

import circlet
from circlet.cli.main import app
from support.command import run_json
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
    result = circlet.finetune(int8, data, lr=0.02)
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
        result = circlet.finetune(model, given, epochs=1)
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
