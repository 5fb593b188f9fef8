"""Most models here pass their input through, so a test chooses the scores and counts by hand."""

import json
import tracemalloc

import numpy as np
import pytest

import circlet
from circlet.training import streaming
from support.command import run
from support.net import Net, mlp
from support.oracles import run_litert
from support.quantized import quantize, random_steps, reals_of


def passing(*shape, op="SOFTMAX"):
    net = Net()
    return net.model(net.op(op, net.input(1, *shape)))


def assert_scores(scores, **expected):
    for name, value in expected.items():
        np.testing.assert_allclose(scores[name], value, rtol=1e-5, err_msg=name, strict=False)
        assert np.shape(scores[name]) == np.shape(value)


SCORES = np.float32([[3, 2, 1, 0], [3, 2, 1, 0], [1, 3, 2, 0], [1, 3, 2, 0], [3, 2, 1, 0]])
TRUTH = np.array([0, 1, 1, 2, 2])
BY_HAND = {
    "accuracy": 2 / 5,
    "top_2": 4 / 5,
    "precision": [1 / 3, 1 / 2, np.nan, np.nan],
    "recall": [1, 1 / 2, 0, np.nan],
    "support": [1, 2, 2, 0],
    "confusion": [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]],
    "confusion_pairs": [[0, 0, 1], [1, 0, 1], [1, 1, 1], [2, 0, 1], [2, 1, 1]],
}


@pytest.mark.parametrize("labels", [TRUTH, 0.8 * np.eye(4)[TRUTH] + 0.05], ids=["indices", "soft"])
def test_a_classifier(labels):
    assert_scores(circlet.evaluate(passing(4), SCORES, labels, metrics=list(BY_HAND)), **BY_HAND)
    assert list(circlet.evaluate(passing(4), SCORES, labels)) == ["loss", "accuracy"]


def test_a_segmentation_counts_positions():
    scores = circlet.evaluate(passing(5, 4), SCORES[None], TRUTH[None], metrics=list(BY_HAND))
    assert_scores(scores, **BY_HAND)


def test_streamed_data_adds_up(monkeypatch):
    monkeypatch.setattr("circlet.data.samples.STREAMED_BYTES", 1)
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 40)
    x = SCORES.astype(np.float16)
    assert_scores(circlet.evaluate(passing(4), x, TRUTH, metrics=list(BY_HAND)), **BY_HAND)


def test_ties_go_to_the_lower_class():
    scores = circlet.evaluate(passing(4), np.ones((4, 4)), np.arange(4), metrics=["top_1", "top_3"])
    assert_scores(scores, accuracy=0.25, top_1=0.25, top_3=0.75)


@pytest.mark.parametrize("op", ["LOGISTIC", "TANH"], ids=["probability", "logit"])
def test_yes_or_no(op):
    x, y = np.float32([[0.2], [2], [-1], [-1], [-2]]), np.float32([1, 0, 1, 1, 0])
    model = passing(1, op=op)
    scores = circlet.evaluate(model, x, y, "binary_cross_entropy", metrics=["all", "confusion"])
    assert_scores(scores, confusion=[[1, 1], [2, 1]], precision=[1 / 3, 1 / 2], recall=[0.5, 1 / 3])


def test_several_labels():
    x, y = np.float32([[1, 1], [1, -1], [-1, -1]]), np.float32([[1, 1], [0, 1], [0, 0]])
    scores = circlet.evaluate(passing(2, op="LOGISTIC"), x, y, metrics=["all", "confusion"])
    tables = [[[1, 1], [0, 1]], [[1, 0], [1, 1]]]
    assert_scores(scores, accuracy=4 / 6, precision=[0.5, 1], recall=[1, 0.5], confusion=tables)


def test_each_output_gets_what_fits_it():
    net = Net()
    x = net.input(1, 4)
    model = net.model(net.op("NEG", x), net.op("SOFTMAX", x))
    y = [np.float32([3, -1, 0, 0]) - SCORES, TRUTH]
    scores = circlet.evaluate(model, SCORES, y, metrics=["mae", "mse", "top_2"])
    assert set(scores) == {"loss", "mae_0", "mse_0", "accuracy_1", "top_2_1"}
    assert_scores(scores, mae_0=1, mse_0=2.5, top_2_1=0.8)


def test_int8_errors_are_in_real_units(tmp_path):
    model = quantize(mlp())
    circlet.save(model, tmp_path / "m.tflite")
    (x,) = random_steps(model.inputs, 20)
    expected = reals_of(run_litert(tmp_path / "m.tflite", [x])[0], model.outputs[0])
    scores = circlet.evaluate(model, x, expected + 2, metrics=["mae", "mse"])
    assert_scores(scores, mae=2, mse=4)


def test_many_classes_take_no_square():
    classes = 20_000
    x = np.zeros((3, classes), np.float32)
    x[:, -1] = 1
    y = np.array([classes - 1, 7, 7])
    tracemalloc.start()
    scores = circlet.evaluate(passing(classes), x, y, metrics=["all", "top_9"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < classes**2 / 4
    assert_scores(scores, top_9=1, confusion_pairs=[[7, 19_999, 2], [19_999, 19_999, 1]])
    with pytest.raises(circlet.SettingsError, match="confusion_pairs"):
        circlet.evaluate(passing(classes), x, y, metrics=["confusion"])


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [(["f1"], "unknown metric 'f1'"), (["top_0"], "unknown"), (5, "list"), (["mae"], "regression")],
)
def test_bad_metrics(metrics, cause):
    with pytest.raises(circlet.SettingsError, match=cause):
        circlet.Trainer(mlp(4, 4, "SOFTMAX")).evaluate(SCORES, TRUTH, metrics=metrics)


def test_the_command(tmp_path):
    circlet.save(passing(4), tmp_path / "m.tflite")
    np.savez(tmp_path / "d.npz", x=SCORES, y=TRUTH)
    command = ("eval", tmp_path / "m.tflite", tmp_path / "d.npz", "--top-k", 2)
    rows = [line.split() for line in run(*command).stdout.splitlines()]
    assert ["top_2", "80.0%"] in rows
    assert rows[-3:] == [["1", "50.0%", "50.0%", "2"], ["2", "-", "0.0%", "2"], [*"3--0"]]
    assert json.loads(run(*command, "--json").stdout)["recall"] == [1, 0.5, 0, None]
