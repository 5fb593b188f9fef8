"""The flags of `circlet train` that shape a run."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import circlet
from circlet.cli.main import app
from support.command import run, run_json
from support.net import cnn, labelled, mlp
from support.oracles import assert_close, run_litert


@pytest.fixture
def files(tmp_path):
    """A model that is good already, its data, and a path for the result."""
    x = labelled(mlp(), 200)[0]
    y = x[:, :4].argmax(1)
    trainer = circlet.Trainer(mlp(last="SOFTMAX"), optimizer=circlet.Adam(0.02))
    trainer.fit(x, y, 2)
    circlet.save(trainer.model, tmp_path / "good.tflite")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    return tmp_path / "good.tflite", tmp_path / "data.npz", "-o", tmp_path / "out.tflite"


@pytest.mark.slow
@pytest.mark.parametrize("rate", ["1000", "1e30"])
def test_a_ruinous_rate_leaves_no_worse_model(files, rate):
    files[-1].write_bytes(b"an earlier result")
    flags = ["--keep-best", "--optimizer", "sgd", "--lr", rate, "--json"]
    result = run("train", *files, *flags, status=3)
    assert "nothing was written" in result.stderr
    assert json.loads(result.stdout)["output"] is None
    assert files[-1].read_bytes() == b"an earlier result"


@pytest.mark.slow
def test_an_error_names_the_flag_or_the_keyword_and_leaves_users_text(tmp_path):
    circlet.save(mlp(), tmp_path / "a.tflite")
    x = labelled(mlp(), 8)[0]
    path = tmp_path / "label=... --skip {label}.npz"
    np.savez(path, x=x, class_ids=np.arange(8) % 3)
    shown = run("train", tmp_path / "a.tflite", path, "-o", tmp_path / "b.tflite", status=1).stderr
    with pytest.raises(circlet.DataError) as raised:
        circlet.finetune(tmp_path / "a.tflite", path)
    assert "with --label class_ids" in shown
    assert "with label='class_ids'" in str(raised.value)
    assert path.name in shown
    assert path.name in str(raised.value)


@pytest.mark.parametrize("flag", ["--batch-size=0", "--lr=-1", "--clip-norm=0", "--memory=lots"])
def test_a_bad_value_is_named_by_its_flag_only_within_the_command(tmp_path, flag):
    circlet.save(mlp(), tmp_path / "a.tflite")
    error = CliRunner().invoke(app, ["plan", str(tmp_path / "a.tflite"), flag]).exception
    assert str(error).startswith(f"{flag.partition('=')[0]} must be")
    with pytest.raises(circlet.SettingsError, match=r"^batch_size must be"):
        circlet.plan(mlp(), batch_size=0)


@pytest.mark.slow
def test_keep_best_writes_the_best_epoch(files):
    flags = ["--keep-best", "--patience", "3", "--epochs", "99", "--lr", "0.05"]
    result = run_json("train", *files, *flags)
    history, best = result["history"], result["best_epoch"]
    assert len(history["loss"]) == best + 3
    assert (
        result["after"]["accuracy"] == max(history["val_accuracy"]) > result["before"]["accuracy"]
    )
    assert_close(result["after"]["loss"], history["val_loss"][best - 1])


@pytest.mark.slow
def test_every_flag_reaches_the_trainer(tmp_path):
    x, y = labelled(cnn(), 30)
    y[:5] = 4
    circlet.save(cnn(), tmp_path / "a.tflite")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    flags = (
        "--add-classes 1 --validation-split 0.3 --schedule cosine --warmup 1 --flip both --shift 1 "
        "--noise 0.1 --weight-decay 2 --clip-norm 0.1 --label-smoothing 0.1 --loss-weights 2 "
        "--class-weights 1,2,1,1,3 --lr 0.01 --seed 5 --epochs 3 --no-keep-best"
    )
    files = tmp_path / "a.tflite", tmp_path / "data.npz", "-o", tmp_path / "b.tflite"
    result = run_json("train", *files, *flags.split())
    trainer = circlet.Trainer(
        circlet.replace_head(cnn(), 5, keep=True),
        optimizer=circlet.AdamW(0.01, weight_decay=2),
        clip_norm=0.1,
        label_smoothing=0.1,
        loss_weights=[2],
        class_weights=[1, 2, 1, 1, 3],
        seed=5,
    )
    augment = circlet.Augment("both", 1, 0.1)
    assert result["history"] == trainer.fit(
        x, y, 3, 0.3, schedule="cosine", warmup=1, augment=augment
    )
    assert_close(result["after"]["loss"], result["history"]["val_loss"][-1])
    assert_close(run_litert(files[-1], [x])[0], trainer.predict(x)[0])


@pytest.mark.slow
def test_an_autoencoder_trains_from_inputs_alone(tmp_path):
    circlet.save(mlp(6, 6), tmp_path / "a.tflite")
    x = labelled(mlp(), 96)[0]
    np.savez(tmp_path / "x.npz", x_train=x[32:], x_test=(x := x[:32]))
    result = run_json(
        "train", tmp_path / "a.tflite", tmp_path / "x.npz", "-o", tmp_path / "b.tflite"
    )
    loss = np.mean((run_litert(tmp_path / "b.tflite", [x])[0] - x) ** 2)
    assert_close(result["after"]["loss"], loss)
    assert loss < result["before"]["loss"]


@pytest.mark.slow
def test_only_one_kind_of_head(files):
    assert "only one" in run("train", *files, "--classes", "3", "--add-head", "3", status=2).stderr


@pytest.mark.slow
def test_a_plainly_worse_model_is_written_only_on_request(tmp_path):
    model, out = mlp(last="SOFTMAX"), tmp_path / "b.tflite"
    x = labelled(model, 256)[0]
    circlet.save(model, tmp_path / "a.tflite")
    np.savez(tmp_path / "d.npz", x=x, y=circlet.Session(model).run(x)[0].argmax(1))
    ruin = ("train", tmp_path / "a.tflite", tmp_path / "d.npz", "-o", out, "--lr", 30)
    assert "gets every sample right" in run(*ruin, status=3).stderr
    assert not out.exists()
    report = run_json(*ruin, "--no-keep-best")
    assert report["after"]["accuracy"] < 0.9 < report["before"]["accuracy"]
    assert out.exists()


def test_so_is_a_plainly_worse_regression(tmp_path):
    model, out = mlp(), tmp_path / "b.tflite"
    x = labelled(model, 64)[0]
    circlet.save(model, tmp_path / "a.tflite")
    np.savez(tmp_path / "d.npz", x=x, y=circlet.Session(model).run(x)[0] + 0.01)
    files = (tmp_path / "a.tflite", tmp_path / "d.npz", "-o", out)
    assert "No epoch beat" in run("train", *files, "--lr", 1, status=3).stderr
    assert not out.exists()
