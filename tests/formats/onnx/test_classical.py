"""What scikit-learn's scalers and linear models are converted to, against onnxruntime."""

import numpy as np
import onnx
import pytest

import circlet
from support.onnx_models import build, normal, run_onnxruntime, write
from support.onnx_tails import pipeline, regressor
from support.oracles import assert_close

X = np.vstack([normal(10, 2), [[-1, -2], [0, 0]]]).astype(np.float32)


def assert_agrees(model, source):
    results = circlet.Session(model, threads=1).run(X)
    for result, expected in zip(results, run_onnxruntime(source, X), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(norm, tmp_path):
    node = f'y = ai.onnx.ml.Normalizer <norm = "{norm}"> (x)'
    path = write(tmp_path, build(f"(float[N, 2] x) => (float[N, 2] y) {{ {node} }}"))
    assert_agrees(circlet.load(path), path)


def test_columns_and_labels_are_looked_up(tmp_path):
    text = """(float[N, 2] x) => (float[N, 3] picked, int64[N] label) {
        picked = ai.onnx.ml.ArrayFeatureExtractor(x, columns)
        best = ArgMax <axis = 1> (x)
        found = ai.onnx.ml.ArrayFeatureExtractor(classes, best)
        label = Reshape(found, flat)
    }"""
    path = write(tmp_path, build(text, columns=[1, 0, 1], classes=[7, 3], flat=[-1]))
    assert_agrees(circlet.load(path), path)


@pytest.mark.parametrize("kind", ["SOFTMAX", "LOGISTIC", "NONE", "regressor"])
def test_linear_models_train_and_are_saved_in_their_attributes(kind, tmp_path):
    proto = regressor() if kind == "regressor" else pipeline(kind)
    model, out = circlet.load(write(tmp_path, proto)), tmp_path / "out.onnx"
    assert_agrees(model, proto)
    target = np.eye(3, dtype=np.float32)[np.arange(len(X)) % 3]
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.Adam(0.01), threads=1)
    for _ in range(4):
        trainer.step(X, target)
    circlet.save(trainer.model, out)
    assert_agrees(trainer.model, out)
    before, after = (np.square(run_onnxruntime(m, X)[-1] - target).mean() for m in (proto, out))
    assert after < before
    saved = onnx.load(out).graph
    assert not saved.initializer
    assert saved.node[0] == proto.graph.node[0]
    pairs = zip(proto.graph.node[1].attribute, saved.node[1].attribute, strict=True)
    assert {old.name for old, new in pairs if old != new} == {"coefficients", "intercepts"}


def test_the_loss_finds_the_softmax_behind_the_normalizer(tmp_path):
    labels, proto = np.arange(len(X)) % 3, pipeline()
    expected = -np.log(run_onnxruntime(proto, X)[1][np.arange(len(X)), labels]).mean()
    loss = circlet.evaluate(circlet.load(write(tmp_path, proto)), X, labels, threads=1)["loss"]
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transform": "PROBIT"}, "post_transform PROBIT"),
        ({"labels": "classlabels_ints = [1, 2]"}, "do not give 2 scores"),
    ],
)
def test_refusals_name_the_cause(change, message, tmp_path):
    with pytest.raises(circlet.CircletError, match=message):
        circlet.Session(circlet.load(write(tmp_path, pipeline(**change)))).run(X)
