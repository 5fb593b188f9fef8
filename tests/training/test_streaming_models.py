"""Streaming models: call by call, and trained on whole recordings."""

import numpy as np
import pytest

import circlet
from support import firmware, streaming
from support.cases import CASES
from support.oracles import assert_close, slope_along
from support.streaming import call_by_call, explicit_lstm, onnx_call_by_call, recurrent_cell

X = np.random.default_rng(0).normal(size=(4, 6, 4)).astype(np.float32)
PAIRS = {"a": "p", "b": "q"}


def by_calls(session, x):
    return np.stack([session.run(x[:, time])[0] for time in range(x.shape[1])], 1)


def as_input(x, model):
    return x if model.inputs[0].dtype.kind == "f" else np.rint(x / 0.03).astype(np.int8)


@pytest.mark.parametrize("make", [recurrent_cell, streaming.int8_delay_line])
def test_variables_follow_litert(tmp_path, make):
    model = circlet.load(path := make(tmp_path / "m.tflite"))
    x = as_input(X, model)
    expected, session = call_by_call(path, x), circlet.Session(model, 1, stateful=True)
    assert_close(by_calls(session, x), expected)
    with pytest.raises(circlet.DataError, match="call reset"):
        session.run(x[:3, 0])
    session.reset()
    assert_close(session.run(x[:3, :2])[0], expected[:3, :2])
    assert_close(session.run(x[:3, 2:])[0], expected[:3, 2:])
    assert_close(circlet.Session(model, 1).run(x.reshape(4, -1))[0], expected)


@pytest.mark.slow
def test_a_file_batch_has_a_first_state_for_each_row(tmp_path):
    model = circlet.load(path := recurrent_cell(tmp_path / "m.tflite", batch=4))
    expected = call_by_call(path, X.swapaxes(0, 1)[None], whole=True)[0].swapaxes(0, 1)
    assert_close(by_calls(circlet.Session(model, 1, stateful=True), X), expected)
    assert_close(circlet.Session(model, 1).run(X)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op", ["RNN", "LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_RNN"]
)
def test_recurrent_operators_keep_their_state_as_in_litert(tmp_path, op):
    model = next(case for case in CASES if case.op == op).model()
    circlet.save(model, path := tmp_path / "m.tflite")
    x = np.random.default_rng(0).normal(size=(3, *model.inputs[0].shape)).astype(np.float32)
    session = circlet.Session(model, 1, stateful=True)
    expected = call_by_call(path, x[None], whole=True)[0]
    assert_close(np.stack([session.run(chunk)[0] for chunk in x]), expected)


@pytest.mark.parametrize("batch", ["n", pytest.param(4, marks=pytest.mark.slow)])
def test_state_among_the_inputs_follows_onnxruntime(tmp_path, batch):
    model = circlet.load(path := explicit_lstm(tmp_path / "m.onnx", batch=batch))
    expected, (_, c, h) = onnx_call_by_call(path, X, (1, 4, 5), PAIRS)
    assert_close(by_calls(circlet.Session(model, 1, stateful=True), X), expected)
    session = circlet.Session(model, 1)
    _, half_c, half_h = session.run(X[:, :3])
    for actual, wanted in zip(
        session.run(X[:, 3:], half_h, half_c), (expected[:, 3:], c, h), strict=True
    ):
        assert_close(actual, wanted)


def cell_loss(weights, first, labels):
    """`recurrent_cell` in float64."""
    w, b, v, shift = weights
    h, logits = np.broadcast_to(first, (len(X), 5)), []
    for chunk in X.swapaxes(0, 1):
        h = np.tanh(np.concatenate([h, chunk], 1) @ w.T + b)
        logits.append(h @ v.T + shift)
    scores = np.stack(logits, 1) if labels.ndim > 1 else logits[-1]
    chosen = np.take_along_axis(scores, labels[..., None], -1)[..., 0]
    return np.mean(np.log(np.exp(scores).sum(-1)) - chosen)


@pytest.mark.parametrize(
    ("shape", "memory"),
    [((4, 6), None), ((4,), None), pytest.param((4, 6), "least", marks=pytest.mark.slow)],
)
def test_gradients_pass_through_time(tmp_path, shape, memory):
    model = circlet.load(recurrent_cell(tmp_path / "m.tflite"))
    first = next(node.attrs["first"] for node in model.graph.nodes if "first" in node.attrs)
    rng = np.random.default_rng(1)
    labels, settings = rng.integers(3, size=shape), {"optimizer": circlet.SGD(1.0), "threads": 1}
    if memory:
        with pytest.raises(circlet.BudgetError) as refusal:
            circlet.plan(model, data=(X, labels), memory=1, **settings)
        settings["memory"] = refusal.value.smallest_bytes
    trainer = circlet.Trainer(model, **settings)
    before = [np.float64(each) for each in trainer.get_weights().values()]
    assert trainer.step(X, labels) == pytest.approx(cell_loss(before, first, labels), rel=1e-5)
    for index, after in enumerate(trainer.get_weights().values()):
        direction = rng.normal(size=after.shape)

        def loss(weight, index=index):
            return cell_loss([*before[:index], weight, *before[index + 1 :]], first, labels)

        slope = slope_along(loss, before[index], direction)
        assert np.sum((before[index] - after) * direction) == pytest.approx(slope, abs=1e-5)


@pytest.mark.slow
def test_an_int8_layer_learns_by_way_of_its_state_alone(tmp_path):
    """The label is in an earlier chunk, which only the buffer remembers."""
    model = circlet.load(streaming.int8_delay_line(tmp_path / "a.tflite"))
    x = np.random.default_rng(0).normal(size=(256, 6, 4)).astype(np.float32)
    labels = (x[:, -3, 0] > 0).astype(int)
    trainable = list(model.parameters)[:2]
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.03), trainable=trainable, threads=1)
    trainer.fit(x, labels, epochs=15)
    circlet.save(trainer.model, saved := tmp_path / "b.tflite")
    scores = call_by_call(saved, as_input(x[:64], model))
    assert np.mean(scores[:, -1].argmax(1) == labels[:64]) > 0.85


def test_as_many_chunks_as_classes_is_not_guessed(tmp_path):
    model, labels = circlet.load(recurrent_cell(tmp_path / "m.tflite")), np.eye(3, dtype=int)
    with pytest.raises(circlet.DataError, match=r"give \(N, 3, 1\) for the first"):
        circlet.evaluate(model, X[:3, :3], labels)
    scores = circlet.Session(model, 1).run(X[:3, :3])[0]
    each = -np.log(np.take_along_axis(scores, labels[..., None], 2)).mean()
    at_end = -np.log(scores[:, -1].diagonal()).mean()
    for given, expected in ((labels[..., None], each), (labels[:, None], at_end)):
        assert circlet.evaluate(model, X[:3, :3], given)["loss"] == pytest.approx(expected)


@pytest.mark.slow
def test_state_may_be_given_with_a_target_or_without(tmp_path):
    model = circlet.load(explicit_lstm(tmp_path / "m.onnx"))
    zeros, labels = np.zeros((1, 4, 5), np.float32), np.array([0, 1, 2, 0])
    x = [X[:, 0], zeros, zeros]
    losses = [
        circlet.Trainer(model, threads=1).step(X[:, 0], labels),
        circlet.Trainer(model, threads=1).step({"x": X[:, 0]}, {"y": labels}),
        circlet.Trainer(model, threads=1).step(x, [labels, None, None]),
        circlet.Trainer(model, threads=1, loss_weights=[1, 0, 0]).step(x, [labels, zeros, zeros]),
    ]
    assert losses == pytest.approx([losses[0]] * 4)
    _, c, h = circlet.Session(model, 1).run(*x)
    whole = circlet.Trainer(model, threads=1, loss=["cross_entropy", "mse", "mse"])
    expected = losses[0] + np.mean(c**2) + np.mean(h**2)
    assert whole.step(x, [labels, zeros, zeros]) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.tflite", {"trainable": "lora:2"}),
        ("m.onnx", {"classes": 2}),
        ("m.onnx", {"add_head": 2}),
    ],
)
def test_finetune_learns_from_a_file_of_recordings(tmp_path, name, options):
    """The label is a sign in the chunk before the last."""
    is_onnx = name.endswith("onnx")
    path = (explicit_lstm if is_onnx else recurrent_cell)(tmp_path / name)
    x = np.random.default_rng(0).normal(size=(400, 4, 4)).astype(np.float32)
    cuts = [0] if options.keys() & {"classes", "add_head"} else [-0.5, 0.5]
    labels = np.digitize(x[:, -2, 0], cuts)
    np.savez(tmp_path / "data.npz", x=x[:300], y=labels[:300])
    saved, options = tmp_path / f"tuned_{name}", {"trainable": "all", **options}
    circlet.finetune(
        path, tmp_path / "data.npz", output=saved, lr=0.03, epochs=60, threads=1, **options
    )
    if is_onnx:
        scores, _ = onnx_call_by_call(saved, x[300:], (1, 100, 5), PAIRS)
    else:
        scores = call_by_call(saved, x[300:])
    assert np.mean(scores[:, -1].argmax(1) == labels[300:]) > 0.75


@pytest.mark.slow
def test_uint8_probabilities_keep_their_scale(tmp_path):
    path = streaming.int8_delay_line(tmp_path / "a.tflite", ends_in_uint8=True)
    x = np.random.default_rng(0).normal(size=(200, 3, 4)).astype(np.float32)
    result = circlet.finetune(path, (x, (x[:, 0, 0] > 0).astype(int)), epochs=2, threads=1)
    scales = result.model.outputs[0].quantization
    assert result.improved
    assert (scales.scale[0], scales.zero_point[0]) == (1 / 256, 0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4, 6), (4,)])
def test_exported_c_takes_whole_recordings(tmp_path, shape):
    path = recurrent_cell(tmp_path / "m.tflite")
    labels = np.random.default_rng(1).integers(3, size=shape)
    (folder := tmp_path / "c").mkdir()
    library = firmware.Library(circlet.load(path), folder, data=(X, labels))
    device, expected = library.started(), call_by_call(path, X[:1])[0]
    expected = expected if len(shape) > 1 else expected[-1]
    scores = np.zeros_like(expected)
    assert device.predict(X[0], scores) == firmware.OK
    assert_close(scores, expected)
    trainer = circlet.Trainer(circlet.load(path), threads=1)
    for _ in range(3):
        assert_close(device.learn(X, labels.astype(np.int32)), trainer.step(X, labels))


@pytest.mark.slow
def test_calibration_needs_the_state(tmp_path):
    with pytest.raises(circlet.UnsupportedError, match="keeps state in variables"):
        circlet.quantize(circlet.load(recurrent_cell(tmp_path / "m.tflite")), X[:, 0])
    model = circlet.load(explicit_lstm(tmp_path / "m.onnx", batch=2))
    with pytest.raises(circlet.DataError, match="with the state that it meets"):
        circlet.quantize(model, X[:, 0])
    _, c, h = circlet.Session(model, 1).run(X[:, :3])
    runs = (
        circlet.Session(m, 1).run(X[:, 3], h, c)
        for m in (model, circlet.quantize(model, [X[:, 3], h, c], float_io=True))
    )
    for exact, rounded in zip(*runs, strict=True):
        assert_close(rounded, exact, 0.05)
