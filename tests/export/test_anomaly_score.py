"""An autoencoder with a threshold exports its score."""

import re
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.ir import Card
from support import firmware as c
from support.net import mlp
from support.oracles import run_litert
from support.written import reals, stored


def assert_scores_as_litert(model, x, folder, **settings):
    circlet.save(replace(model, card=Card(threshold=0.375)), path := folder / "model.tflite")
    model = circlet.load(path)
    (taken,), (given,) = model.inputs, model.outputs
    inputs = stored(x, taken)
    (outputs,) = run_litert(path, [inputs])
    expected = np.mean((reals(inputs, taken).astype(float) - reals(outputs, given)) ** 2, axis=1)
    device = c.Library(model, folder / "c", level="-O0", loss="mse", **settings).started()
    scores = np.zeros((len(x), 1), np.float32)
    for sample, score in zip(inputs, scores, strict=True):
        assert device.anomaly_score(sample, score) == c.OK
    np.testing.assert_allclose(scores.ravel(), expected, rtol=1e-4)
    np.testing.assert_allclose(scores.ravel(), circlet.anomaly_scores(model, x), rtol=1e-4)
    assert re.search(r"#define NET_THRESHOLD 0\.375f", (folder / "c/net.h").read_text())
    return device


def samples(size):
    """The last ones lie beyond the range that the first four calibrate."""
    x = np.random.default_rng(0).normal(size=(6, size))
    return (x * [[1], [1], [1], [1], [3], [20]]).astype(np.float32)


def test_a_float_model_scores_as_litert_and_refuses_bad_values(tmp_path):
    x, score = samples(6), np.zeros(1, np.float32)
    device = assert_scores_as_litert(mlp(6, 6), x, tmp_path)
    assert device.anomaly_score(x[0] * np.float32("nan"), score) == c.BAD_INPUT
    assert device.anomaly_score(x[0] * np.float32(1e30), score) == c.BAD_LOSS
    assert device.anomaly_score(device.arena[-24:], score) == c.BAD_ARGUMENT
    assert device.anomaly_score(x[0], None) == c.BAD_ARGUMENT
    assert score == 0


@pytest.mark.slow
@pytest.mark.parametrize("float_io", [False, True])
def test_an_int8_model_scores_as_litert(tmp_path, float_io):
    x = samples(6)
    model = circlet.quantize(mlp(6, 6), x[:4], format="tflite", float_io=float_io)
    assert_scores_as_litert(model, x, tmp_path, trainable="last:1")


@pytest.mark.slow
def test_the_toy_car_model_scores_as_litert(tmp_path, corpus):
    model = circlet.load(corpus / "models/toycar_autoencoder_f32.tflite")
    assert_scores_as_litert(model, samples(640), tmp_path, trainable="last:1")


def test_a_model_that_rebuilds_nothing_has_no_score(tmp_path, caplog):
    model = replace(mlp(6, 4), card=Card(threshold=1.0))
    circlet.export_c(model, tmp_path, name="net", loss="mse")
    assert "no anomaly score" in caplog.text
    assert "THRESHOLD" not in (tmp_path / "net.h").read_text()
