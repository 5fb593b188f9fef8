"""Models with int16 activations and int8 weights, against LiteRT."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.analysis.layers import model_of
from support import firmware
from support.net import Net, cnn, labelled, mlp
from support.oracles import run_litert
from support.quantized import quantize, reals_of, steps_of


def wide(model, bias_type=np.int64):
    return quantize(model, np.int16, bias_type=bias_type)


def gated():
    net = Net()
    x = net.conv(net.input(1, 6, 5, 3), 8, activation="RELU")
    x = net.op("MUL", net.op("LOGISTIC", net.depthwise(x)), net.op("TANH", x))
    x = net.op("ADD", net.pool("AVERAGE", x), net.weight(8))
    return net.model(net.dense(net.reshape(x, 1, 72), 4))


MODELS = {
    "residual": lambda: wide(cnn()),
    "gated": lambda: wide(gated()),
    "short sums": lambda: wide(mlp(), np.int32),
}


@pytest.fixture(
    params=["residual", *(pytest.param(n, marks=pytest.mark.slow) for n in list(MODELS)[1:])]
)
def model(request):
    return MODELS[request.param]()


def in_litert(model, x, folder):
    circlet.save(model, folder / "model.tflite")
    return run_litert(folder / "model.tflite", [steps_of(x, model.inputs[0])])[0]


def assert_near(ours, theirs):
    """LiteRT interpolates its exponentials and sigmoids in tables, and rescales with 16 bits."""
    assert ours.dtype == theirs.dtype == np.int16
    assert np.abs(ours.astype(int) - theirs).max() <= 12


def test_it_runs_like_litert_on_reals_and_on_steps(model, tmp_path):
    x, session = labelled(model, 16)[0], circlet.Session(model, threads=1)
    ours = session.run(steps_of(x, model.inputs[0]))[0]
    assert_near(ours, in_litert(model, x, tmp_path))
    for _ in range(2):  # the second call takes the shortcut
        assert_near(session.run(x)[0], ours)
    with pytest.raises(circlet.DataError, match="or int16 values that are quantized already"):
        session.run(x.astype(np.int8))


def test_the_saved_file_has_what_was_learned(model, tmp_path):
    x, y = labelled(model, 16)
    trainer = circlet.Trainer(model, loss="cross_entropy", optimizer=circlet.Adam(0.02), threads=1)
    for _ in range(60):
        trainer.step(x, y)
    theirs = in_litert(trainer.model, x, tmp_path)
    assert (theirs.argmax(1) == y).mean() > 0.9
    assert_near(trainer.predict(x)[0], theirs)
    saved = circlet.load(tmp_path / "model.tflite")
    assert [t.dtype for t in saved.graph.tensors] == [t.dtype for t in model.graph.tensors]


def test_steps_at_no_rate_leave_the_file_as_it_was(model, tmp_path):
    x, y = labelled(model, 8)
    trainer = circlet.Trainer(model, loss="cross_entropy", optimizer=circlet.Adam(0), threads=1)
    trainer.step(3 * x, y)
    circlet.save(model, tmp_path / "before.tflite")
    circlet.save(trainer.model, tmp_path / "after.tflite")
    assert (tmp_path / "before.tflite").read_bytes() == (tmp_path / "after.tflite").read_bytes()


def test_the_last_range_widens_and_keeps_no_zero_point(tmp_path):
    model = wide(mlp())
    x = labelled(model, 16)[0]
    far = np.full((16, 4), 3 * reals_of(np.int16([32767]), model.outputs[0]), np.float32)
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.Adam(0.1), threads=1)
    for _ in range(200):
        trainer.step(x, far)
    output = trainer.model.outputs[0]
    assert not output.quantization.zero_point.any()
    np.testing.assert_allclose(reals_of(in_litert(trainer.model, x, tmp_path), output), far, 0.1)


@pytest.mark.parametrize("change", [circlet.replace_head, circlet.add_head])
def test_a_new_head_learns(change, tmp_path):
    model = change(wide(mlp(outputs=12)), 3)
    x = labelled(model, 32)[0]
    y = x[:, :3].argmax(1)
    trainer = circlet.Trainer(model, loss="cross_entropy", optimizer=circlet.Adam(0.02), threads=1)
    for _ in range(80):
        trainer.step(x, y)
    assert (in_litert(trainer.model, x, tmp_path).argmax(1) == y).mean() > 0.9


def test_trained_weights_do_not_overflow_a_short_sum(tmp_path):
    net = Net()
    model = wide(net.model(net.dense(net.input(1, 2048), 2)), np.int32)
    weights = model.graph.nodes[0].inputs[1]
    blank = replace(weights, data=np.zeros_like(weights.data))
    model = model_of(model.graph.with_tensors({weights: blank}))
    model = model.with_weights({blank: np.full(blank.shape, 2e-4, np.float32)})
    x = np.full((1, 2048), 4, np.float32)
    theirs = reals_of(in_litert(model, x, tmp_path), model.outputs[0])
    bias = model.graph.nodes[0].inputs[2]
    np.testing.assert_allclose(
        theirs[0], 2048 * 4 * 2e-4 + bias.data * bias.quantization.scale, 0.03
    )


@pytest.mark.slow
def test_exported_c_follows_the_host(tmp_path):
    model = wide(cnn())
    x, y = labelled(model, 12)
    steps = steps_of(x, model.inputs[0])
    firmware.assert_follows_host(model, steps, y, tmp_path, "generic", batch_size=4)
