"""Losses and accuracy find the classes of a channels-first output, or refuse to guess."""

import numpy as np
import pytest

import circlet
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close

SIZE = 4  # of every axis but the batch, so that no shape gives the classes away
X = normal(3, SIZE, SIZE, SIZE)
LABELS = np.random.default_rng(0).integers(SIZE, size=(3, SIZE, SIZE))
PIXEL_SHUFFLE = """many = Conv <strides = [2, 2]> (x, wide)
    y = DepthToSpace <blocksize = 2, mode = "CRD"> (many)"""

# The nodes after the scores, the axis of classes, and whether probabilities come out.
ENDINGS = {
    "logits": ("y = Identity(scores)", 1, False),
    "residual": ("r = Relu(scores) y = Add(r, x)", 1, False),
    "log-softmax": ("y = LogSoftmax <axis = 1> (scores)", 1, False),
    "log-softmax over rows": ("y = LogSoftmax <axis = 2> (scores)", 2, False),
    "softmax": ("y = Softmax <axis = 1> (scores)", 1, True),
    "softmax over rows": ("y = Softmax <axis = 2> (scores)", 2, True),
    "softmax over columns": ("y = Softmax <axis = 3> (scores)", 3, True),
    "channels last": ("y = Transpose <perm = [0, 2, 3, 1]> (scores)", 3, False),
    "shuffled softmax": (
        "p = Softmax <axis = 1> (scores) y = Transpose <perm = [0, 3, 1, 2]> (p)",
        2,
        True,
    ),
}


def segmenter(folder, ending, batch="N"):
    signature = f"(float[{batch}, 4, 4, 4] x) => (float[{batch}, 4, 4, 4] y)"
    text = f"{signature} {{ scores = Conv(x, w, b) {ending} }}"
    proto = build(text, w=(4, 4, 1, 1), b=(4,), wide=(16, 4, 1, 1))
    return circlet.load(write(folder, proto)), run_onnxruntime(proto, X)[0].astype(np.float64)


def one_hot(axis):
    return np.moveaxis(np.eye(SIZE, dtype=np.float32)[LABELS], -1, axis)


@pytest.mark.parametrize("batch", ["N", 3])
@pytest.mark.parametrize("as_indices", [True, False])
@pytest.mark.parametrize("name", ENDINGS)
def test_cross_entropy_runs_along_the_classes(tmp_path, name, as_indices, batch):
    ending, axis, is_squashed = ENDINGS[name]
    model, output = segmenter(tmp_path, ending, batch)
    targets, pixels = one_hot(axis), LABELS.size
    odds = output if is_squashed else np.exp(output)
    probabilities = odds / odds.sum(axis, keepdims=True)
    slope = -targets / probabilities if is_squashed else probabilities - targets
    gradient = circlet.vjp(model, [X], [slope / pixels])["w"]

    loss = None if is_squashed else "cross_entropy"
    trainer = circlet.Trainer(model, loss=loss, optimizer=circlet.SGD(1.0))
    y, before = LABELS if as_indices else targets, trainer.get_weights()["w"]
    assert trainer.evaluate(X, y)["accuracy"] == pytest.approx(
        (output.argmax(axis) == LABELS).mean()
    )
    expected = -(targets * np.log(probabilities)).sum() / pixels
    assert trainer.step(X, y) == pytest.approx(expected, rel=1e-5)
    assert_close(before - trainer.get_weights()["w"], gradient)


@pytest.mark.parametrize(
    "ending", ["y = Sigmoid(scores)", "p = Sigmoid(scores) y = Transpose <perm = [0, 1, 3, 2]> (p)"]
)
def test_a_sigmoid_is_found_behind_a_transpose(tmp_path, ending):
    model, output = segmenter(tmp_path, ending)
    expected = -np.log(np.where(one_hot(1), output, 1 - output)).mean()
    for y in (one_hot(1), LABELS):
        scores = circlet.evaluate(model, X, y)
        assert scores["loss"] == pytest.approx(expected, rel=1e-5)
        assert scores["accuracy"] == pytest.approx((output.argmax(1) == LABELS).mean())


@pytest.mark.parametrize("y", [LABELS, one_hot(1)], ids=["indices", "one-hot"])
def test_classes_that_cannot_be_traced_are_not_guessed(tmp_path, y):
    model, _ = segmenter(tmp_path, PIXEL_SHUFFLE)
    with pytest.raises(circlet.DataError, match="does not show which axis"):
        circlet.evaluate(model, X, y, loss="cross_entropy")


def test_a_mask_of_one_channel_is_not_a_choice_among_its_columns(tmp_path):
    proto = build(
        "(float[N, 4, 4, 4] x) => (float[N, 1, 4, 4] y) { y = Conv(x, w) }", w=(1, 4, 1, 1)
    )
    model = circlet.load(write(tmp_path, proto))
    named = circlet.evaluate(model, X, LABELS % 2, "binary_cross_entropy")
    assert circlet.evaluate(model, X, LABELS % 2) == named


def test_a_softmax_whose_classes_are_flattened_away_is_refused(tmp_path):
    proto = build(
        """(float[N, 4, 4, 4] x) => (float[N, 64] y) {
            scores = Conv(x, w) p = Softmax <axis = 1> (scores) y = Flatten(p)
        }""",
        w=(4, 4, 1, 1),
    )
    with pytest.raises(circlet.UnsupportedError, match="mixes the classes"):
        circlet.evaluate(circlet.load(write(tmp_path, proto)), X, LABELS.reshape(3, -1))
