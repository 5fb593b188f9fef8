"""Outputs that are probabilities, though no softmax or sigmoid comes last, are taken as such."""

import numpy as np
import pytest

import circlet
from support.net import Net
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close, run_litert


def resized(squashing, classes):
    net = Net()
    shares = net.op(squashing, net.conv(net.input(1, 4, 4, 2), classes))
    return net.model(net.op("RESIZE_BILINEAR", shares, net.ints([8, 8])))


def log_loss(shares, labels):
    return -np.log(np.take_along_axis(shares.astype(np.float64), labels[..., None], -1)).mean()


def test_a_resized_softmax(tmp_path):
    model, x = resized("SOFTMAX", 3), normal(2, 4, 4, 2)
    labels = np.arange(128).reshape(2, 8, 8) % 3
    circlet.save(model, tmp_path / "m.tflite")
    expected = log_loss(run_litert(tmp_path / "m.tflite", [x])[0], labels)
    assert_close(circlet.Trainer(model, threads=1).step(x, labels), expected)


def test_a_resized_sigmoid(tmp_path):
    model, x = resized("LOGISTIC", 1), normal(2, 4, 4, 2)
    labels = np.arange(128).reshape(2, 8, 8) % 2
    circlet.save(model, tmp_path / "m.tflite")
    (yes,) = run_litert(tmp_path / "m.tflite", [x])
    scores = circlet.evaluate(model, x, labels, "binary_cross_entropy")
    assert_close(scores["loss"], log_loss(np.concatenate([1 - yes, yes], -1), labels))
    assert scores["accuracy"] == np.mean((yes[..., 0] > 0.5) == labels)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_softmax_before_an_onnx_resize(mode, tmp_path):
    text = f"""(float[N, 2, 4, 4] x) => (float[N, 3, 8, 8] y) {{
        scores = Conv(x, w)
        shares = Softmax<axis = 1>(scores)
        y = Resize<mode = "{mode}">(shares, , scales)
    }}"""
    proto = build(text, w=normal(3, 2, 1, 1) / 4, scales=np.float32([1, 1, 2, 2]))
    x, labels = normal(2, 2, 4, 4), np.arange(128).reshape(2, 8, 8) % 3
    expected = log_loss(np.moveaxis(run_onnxruntime(proto, x)[0], 1, -1), labels)
    assert_close(
        circlet.evaluate(circlet.load(write(tmp_path, proto)), x, labels)["loss"], expected
    )


def test_a_sigmoid_beside_its_complement(tmp_path):
    text = """(float[N, 4] x) => (float[N, 2] y) {
        score = MatMul(x, w)
        yes = Sigmoid(score)
        no = Sub(one, yes)
        y = Concat<axis = 1>(no, yes)
    }"""
    weights, x, labels = 100 * normal(4, 1), normal(8, 4), np.arange(8) % 2
    model = circlet.load(write(tmp_path, build(text, w=weights, one=np.float32(1))))
    expected = np.logaddexp(0, (x @ weights)[:, 0] * (1 - 2 * labels)).mean()
    assert_close(circlet.Trainer(model, threads=1).step(x, labels), expected)


def test_spelled_out_sigmoids_that_are_divided_by_their_sum(tmp_path):
    """As scikit-learn's SGDClassifier has them, with scores at which exp overflows."""
    text = """(float[N, 4] x) => (float[N, 3] y) {
        scores = MatMul(x, w)
        negated = Mul(scores, minus)
        powers = Exp(negated)
        raised = Add(powers, one)
        shares = Reciprocal(raised)
        total = ReduceSum(shares, axis)
        padded = Add(total, tiny)
        y = Div(shares, padded)
    }"""
    numbers = {"one": np.float32(1), "minus": np.float32(-1), "tiny": np.float32(1e-30)}
    weights, x, labels = 100 * normal(4, 3), normal(8, 4), np.arange(8) % 3
    model = circlet.load(write(tmp_path, build(text, w=weights, axis=np.array([1]), **numbers)))
    trainer = circlet.Trainer(model, optimizer=circlet.SGD(10), threads=1)
    expected = np.logaddexp(0, x @ weights * (1 - 2 * np.eye(3)[labels])).mean()
    assert_close(trainer.step(x, labels), expected)
    assert trainer.step(x, labels) < expected
