import contextlib
import os
import pty
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.analysis.layers import model_of
from support.command import command_line, run, run_json
from support.net import Net, cnn, labelled, random_batch
from support.oracles import assert_close, run_litert


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A model of four classes, and data that it can learn in three."""
    monkeypatch.chdir(tmp_path)
    circlet.save(cnn(), "model.tflite")
    x, y = labelled(cnn(classes=3), 120)
    x += 2 * np.eye(3, dtype=np.float32)[y][:, None, None]
    np.savez("data.npz", x_train=x[:90], y_train=y[:90], x_test=x[90:], y_test=y[90:])
    return x[90:], y[90:]


TRAIN = ("train", "model.tflite", "data.npz")


@pytest.mark.slow
def test_train_reports_what_litert_finds(files):
    x, y = files
    report = run_json(*TRAIN, "-o", "out.tflite", "--classes", 3, "--epochs", 4, "--lr", 0.01)
    scores = run_litert("out.tflite", [x])[0]
    assert report["before"]["loss"] == pytest.approx(np.log(3))
    assert report["after"]["accuracy"] == pytest.approx((scores.argmax(1) == y).mean())
    assert report["after"]["accuracy"] > 0.9
    assert len(report["history"]["val_loss"]) == 4
    expected = -np.log(scores[np.arange(len(y)), y]).mean()
    assert run_json("eval", "out.tflite", "data.npz")["loss"] == pytest.approx(expected, rel=1e-4)


def test_train_flags_mean_what_the_arguments_do(files):
    flags = "--optimizer sgd --lr 0.1 --momentum 0.5 --batch-size 7 --trainable last:2 --seed 3"
    flags += " --no-keep-best"
    result = run(*TRAIN, "-o", "out.tflite", "--epochs", 2, "--threads", 1, *flags.split())
    assert re.search(r"Before.*\n.*val_accuracy.*\n +1 .*\n +2 .*\nAfter", result.stdout)
    assert "lacks 1 of the model's classes" in result.stderr
    trainer = circlet.Trainer(
        circlet.load("model.tflite"),
        optimizer=circlet.SGD(0.1, 0.5),
        batch_size=7,
        trainable="last:2",
        seed=3,
        threads=1,
    )
    trainer.fit(*circlet.load_data("data.npz").train, epochs=2)
    for name, tensor in circlet.load("out.tflite").parameters.items():
        np.testing.assert_array_equal(tensor.data, trainer.model.parameters[name].data)


@pytest.mark.slow
def test_the_bar_appears_on_a_terminal(files):
    reader, writer = pty.openpty()
    arguments = command_line(*TRAIN, "-o", "out.tflite", "--epochs", 1, "--classes", 3)
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(arguments, stdout=subprocess.DEVNULL, stderr=writer, env=environment, check=True)
    os.close(writer)
    shown = b""
    with contextlib.suppress(OSError):  # a terminal's way to say that its text has ended
        while more := os.read(reader, 4096):
            shown += more
    assert b"Trying a rate" in shown and b"loss" in shown
    os.close(reader)


def test_run_with_several_inputs(tmp_path):
    net = Net()
    model = net.model(net.op("SUB", net.input(1, 3), net.input(1, 3)))
    a, b = random_batch(model.inputs, 300)
    circlet.save(model, tmp_path / "model.circle")
    np.savez(tmp_path / "data.npz", x0=a, x1=b)
    run("run", tmp_path / "model.circle", tmp_path / "data.npz", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as outputs:
        assert_close(outputs["output_0"], a - b)


def test_inspect(files):
    summary = run_json("inspect", "model.tflite")
    assert summary["inputs"] == [{"name": "x0", "shape": [1, 6, 5, 3], "dtype": "float32"}]
    assert summary["parameter_count"] == 8 * 28 + 8 * 10 + 4 * 73
    assert summary["problem"] is None


def test_names_cannot_steer_the_terminal(tmp_path):
    graph = cnn().graph
    renamed = replace(graph.inputs[0], name="\x1b[2J[bold]x\n")
    circlet.save(model_of(graph.with_tensors({graph.inputs[0]: renamed})), tmp_path / "a.tflite")
    assert r"\x1b[2J[bold]x\n" in run("inspect", tmp_path / "a.tflite").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.tflite data.npz -o out.tflite", "cannot read the model absent.tflite"),
        ("data.npz model.tflite -o out.tflite", "not a Circle or TFLite model"),
        ("model.tflite model.tflite -o out.tflite", "no table of text, nor a NumPy"),
        ("model.tflite absent.npz -o out.tflite", "cannot read the data absent.npz"),
        ("model.tflite data.npz -o absent/out.tflite", "there is no folder"),
        ("model.tflite data.npz -o out.h5", "use .tflite"),
        ("model.tflite data.npz -o out.tflite --classes 2", "2 classes"),
        ("model.tflite data.npz -o out.tflite --trainable nothing", "would train nothing"),
        ("model.tflite data.npz -o out.tflite --momentum 0.9", "adam optimizer has no momentum"),
    ],
)
def test_mistakes_stop_before_training(files, arguments, message, tmp_path):
    result = run("train", *arguments.split(), status=1)
    assert message in result.stderr
    assert "epoch" not in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "model.tflite"]


@pytest.mark.slow
def test_bad_usage_exits_with_2(files):
    assert "--output" in run(*TRAIN, status=2).stderr


def test_data_files_that_cannot_be_used(tmp_path):
    np.savez(tmp_path / "keys.npz", left=np.ones(3), right=np.ones(3))
    np.savez(tmp_path / "pickled.npz", x=np.array([{}]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "keys.npz").read_bytes()[:-30])
    for name, message in [
        ("keys", "holds left, right"),
        ("pickled", "plain arrays"),
        ("cut", "damaged"),
    ]:
        with pytest.raises(circlet.DataError, match=message):
            circlet.load_data(tmp_path / f"{name}.npz")


@pytest.mark.slow
def test_the_demo_fails_and_recovers(tmp_path):
    output = run("demo", "-o", tmp_path).stdout
    trained, shifted, recovered = map(float, re.findall(r"([\d.]+)%", output))
    assert trained > 95 and shifted < 40 and recovered > 90
    assert run_litert(tmp_path / "adapted.tflite", [np.zeros((1, 8, 8, 1))])[0].shape == (1, 10)


def test_help_describes_arguments_and_gives_defaults():
    text = run("train", "--help", env=os.environ | {"COLUMNS": "200"}).stdout
    assert re.search(r"--epochs .*Passes over the data. By default, train chooses", text)
    assert re.search(r"model .*A .tflite, .circle or .onnx file", text, re.IGNORECASE)
    assert "\\[" not in text
