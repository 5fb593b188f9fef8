"""What is said of models and settings that leave gradient descent nothing to do."""

import numpy as np
import pytest

import circlet
from support.command import run
from support.onnx_models import build, normal, write
from support.tflite_flow import FEATURES, recurrent


def test_a_tree_ensemble_is_named_as_the_one_cause(tmp_path):
    text = """(float[N, 4] x) => (float[N, 1] y) {
        projected = MatMul(x, w)
        leaves = ai.onnx.ml.TreeEnsembleRegressor
            <n_targets = 1, target_weights = [1.0, 2.0]>(projected)
        y = Identity(leaves)
    }"""
    model = circlet.load(write(tmp_path, build(text, w=(4, 3))))
    for use in (circlet.Trainer, circlet.Session):
        with pytest.raises(circlet.UnsupportedError, match="with a tree ensemble") as caught:
            use(model)
        assert "ONNX:" not in str(caught.value)


def naive_bayes(folder):
    text = """(float[N, 1, 4] x) => (float[N, 3] y) {
        apart = Sub(x, theta) squares = Mul(apart, apart) scaled = Div(squares, sigma)
        sums = ReduceSum<keepdims = 0>(scaled, last) scores = Neg(sums) y = Softmax(scores)
    }"""
    sigma = np.exp(normal(1, 3, 4))
    return circlet.load(
        write(folder, build(text, theta=(1, 3, 4), sigma=sigma, last=np.int64([2])))
    )


@pytest.mark.parametrize("trainable", ["all", "bias", "last:1", "lora:2"])
def test_a_model_without_layers_says_so(tmp_path, trainable):
    with pytest.raises(circlet.SettingsError, match="has no layer with weights"):
        circlet.Trainer(naive_bayes(tmp_path), trainable=trainable)


def test_its_constants_still_train_by_name(tmp_path):
    trainer = circlet.Trainer(naive_bayes(tmp_path), trainable="theta", threads=1)
    x, y = normal(8, 1, 4), np.arange(8) % 3
    assert trainer.step(x, y) > trainer.step(x, y)


def test_bias_is_a_name_where_no_layer_has_a_bias(tmp_path):
    text = "(float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, bias) }"
    model = circlet.load(write(tmp_path, build(text, bias=(4, 3))))
    trainer = circlet.Trainer(model, trainable="bias", threads=1)
    x, y = normal(8, 4), normal(8, 3)
    assert trainer.step(x, y) > trainer.step(x, y)


@pytest.mark.slow
def test_the_advice_to_fix_a_length_can_be_followed(tmp_path):
    source = recurrent(tmp_path / "a.tflite", steps=1, open_axes=[0, 1])
    data, fixed, out = (tmp_path / name for name in ("d.npz", "fixed.tflite", "out.tflite"))
    x = normal(200, 3, FEATURES)
    np.savez(data, x=x, y=np.int64(x[:, -1, 0] > 0))
    name = circlet.load(source).inputs[0].name
    refusal = run("train", source, data, "--classes", "2", "-o", out, status=1).stderr
    assert f"circlet convert --input-shape {name}=N,N,{FEATURES}" in refusal
    run("convert", source, "-o", fixed, "--input-shape", f"{name}=1,3,{FEATURES}")
    run("train", fixed, data, "--classes", "2", "-o", out)
    assert circlet.load(out).outputs[0].shape[-1] == 2
