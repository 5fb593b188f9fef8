"""Streaming models, detectors and labelled tails in the tools: scores, and advice that works."""

import numpy as np
import pytest

import circlet
from circlet.analysis.logits import score_count
from circlet.tools.scoring import Reading, score
from support import streaming
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close

X = normal(40, 4)


def test_a_quantized_sigmoid_is_scored_as_yes_or_no(tmp_path):
    f = streaming.File()
    main = f.subgraph()
    main.inputs = [f.tensor([1, 4], "INT8", (0.03, 0))]
    weights = f.tensor(np.int8([[90, -60, 30, 5]]), "INT8", (0.01, 0))
    logit = f.op(
        "FULLY_CONNECTED", [*main.inputs, weights, -1], f.tensor([1, 1], "INT8", (0.05, 0))
    )
    share = f.op("LOGISTIC", [logit], f.tensor([1, 1], "INT8", (1 / 256, -128)))
    main.outputs = [f.op("QUANTIZE", [share], f.tensor([1, 1], "UINT8", (1 / 256, 0)))]
    path, x, y = f.write(tmp_path / "m.tflite"), np.rint(X * 20).astype(np.int8), X[:, 0] > 0
    p = streaming.call_by_call(path, x[None]).ravel() / 256
    scores = circlet.evaluate(circlet.load(path), x, y.astype(int), threads=1)
    assert scores["accuracy"] == np.mean((p > 0.5) == y)
    assert scores["loss"] == pytest.approx(-np.log(np.where(y, p, 1 - p)).mean(), 1e-4)


def test_a_single_score_in_a_tensordot_gets_more_classes(tmp_path):
    text = """(float[n,1,4] x) => (float[n,1,1] p) {
        size = Shape<end=2>(x) target = Concat<axis=0>(size, one) rows = Reshape(x, flat)
        z = MatMul(rows, w) s = Reshape(z, target) p = Sigmoid(s) }"""
    path = write(tmp_path, build(text, w=(4, 1), one=np.int64([1]), flat=np.int64([-1, 4])))
    circlet.save(circlet.replace_head(circlet.load(path), 2, keep=True), tmp_path / "new.onnx")
    (new,) = run_onnxruntime(tmp_path / "new.onnx", X[:, None])
    assert new.shape == (40, 1, 2)
    assert_close(new[..., :1], run_onnxruntime(path, X[:, None])[0])


def test_a_head_is_not_advised_behind_labels(tmp_path):
    text = """(float[n,4] x) => (int64[n] label, float[n,2] both) {
        z = MatMul(x, w) p = Sigmoid(z) q = Sub(one, p) both = Concat<axis=1>(q, p)
        label = ArgMax<axis=1, keepdims=0>(both) }"""
    model = circlet.load(write(tmp_path, build(text, w=(4, 1), one=np.float32(1))))
    for change in (circlet.replace_head, circlet.add_head):
        with pytest.raises(circlet.UnsupportedError, match="export it again") as refusal:
            change(model, 3)
        assert "add_head" not in str(refusal.value)


def test_state_that_comes_first_is_neither_classes_nor_features(tmp_path):
    text = """(float[n,4] x, float[n,5] state_in) => (float[n,5] state_out, float[n,3] z) {
        s = MatMul(x, w) t = Add(s, state_in) state_out = Tanh(t) z = MatMul(state_out, v) }"""
    model = circlet.load(write(tmp_path, build(text, w=(4, 5), v=(5, 3))))
    assert score_count(model.graph) == 3
    assert circlet.add_head(model, 2).parameters["head/weights"].shape == (2, 3)


def test_labels_that_are_numbers_of_their_own(tmp_path):
    path = write(tmp_path, build("(float[n,4] x) => (float[n,3] z) { z = MatMul(x, w) }", w=(4, 3)))
    model, places = circlet.load(path), X[:, :3].argmax(1)
    labels = np.array([5, 10, 40])[places]
    with pytest.raises(circlet.DataError, match=r"name those classes.*class_names"):
        circlet.evaluate(model, X, labels, threads=1)
    np.savez(tmp_path / "data.npz", x=X, y=labels)
    data = circlet.load_data(tmp_path / "data.npz", model, class_names=["5", "10", "40"])
    assert data.train.y.tolist() == places.tolist()

    # Without the last class, 1 and 2 are either the first two names or the last two indices.
    labels = np.minimum(places, 1) + 1
    np.savez(tmp_path / "data.npz", x=X, y=labels)
    with pytest.raises(circlet.DataError, match="give the names as text"):
        circlet.load_data(tmp_path / "data.npz", model, class_names=["1", "2", "3"])
    np.savez(tmp_path / "data.npz", x=X, y=labels.astype(str))
    data = circlet.load_data(tmp_path / "data.npz", model, class_names=["1", "2", "3"])
    assert data.train.y.tolist() == (labels - 1).tolist()


def test_flat_recordings_are_told_their_shape(tmp_path):
    model = circlet.load(streaming.recurrent_cell(tmp_path / "m.tflite"))
    with pytest.raises(circlet.DataError, match="a length that is a multiple of 4"):
        circlet.Session(model, 1).run(normal(2, 9))
    text = """(float[n,t] x, float[n,5] state_in) => (float[n,3] z, float[n,5] state_out) {
        s = MatMul(x, w) t = Add(s, state_in) state_out = Tanh(t) z = MatMul(state_out, v) }"""
    model = circlet.load(write(tmp_path, build(text, w=(8, 5), v=(5, 3))))
    with pytest.raises(circlet.DataError, match=r"one chunk.*\(N, chunks, length\)"):
        circlet.Session(model, 1).run(normal(2, 12))


def test_eval_leaves_state_out(tmp_path):
    path, x = streaming.explicit_lstm(tmp_path / "m.onnx"), X.reshape(8, 5, 4)
    y = x[..., :3].argmax(-1)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    p, _ = streaming.onnx_call_by_call(path, x, (1, 8, 5), {"a": "p", "b": "q"})
    found = score(circlet.load(path), tmp_path / "data.npz", Reading(), threads=1)
    assert [output.name for output in found.outputs] == ["y"]
    assert found.as_json()["accuracy"] == np.mean(p.argmax(-1) == y)
    assert found.outputs[0].metrics["support"].tolist() == np.bincount(y.ravel()).tolist()


@pytest.mark.slow
def test_outputs_that_the_data_picked_are_chosen(tmp_path):
    path = streaming.explicit_lstm(tmp_path / "m.onnx")
    result = circlet.finetune(path, (X, X[:, :3].argmax(1)), lr=0.01, epochs=1, threads=1)
    assert result.recipe["outputs"] == {"value": ["y"], "from": "chosen"}


def test_a_detector_asks_for_targets_for_each_anchor(tmp_path):
    text = """(float[1,4] x) => (int64[k,3] kept) {
        b = MatMul(x, w) boxes = Reshape(b, box_shape) s = MatMul(x, v)
        scores = Reshape(s, score_shape) kept = NonMaxSuppression(boxes, scores, most) }"""
    shapes = {"box_shape": np.int64([1, 5, 4]), "score_shape": np.int64([1, 2, 5])}
    path = write(tmp_path, build(text, w=(4, 20), v=(4, 10), most=np.int64([3]), **shapes))
    np.savez(tmp_path / "data.npz", x=X, boxes=normal(40, 3, 4), labels=np.ones((40, 3), int))
    for label in (None, "boxes,labels"):
        with pytest.raises(circlet.DataError, match=r"for each anchor: \(N, 5, 4\) for 'boxes'"):
            circlet.finetune(path, tmp_path / "data.npz", label=label, threads=1)
    np.savez(tmp_path / "data.npz", x=X, y0=normal(40, 5, 4), y1=normal(40, 2, 5))
    assert len(score(circlet.load(path), tmp_path / "data.npz", Reading(), threads=1).outputs) == 2
