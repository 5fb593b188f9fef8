"""A normalization's gain and shift train whatever they hold; windows and masks near one do not."""

from pathlib import Path

import numpy as np
import pytest

import circlet
from support.net import Net
from support.onnx_models import build, normal, write
from support.oracles import assert_close

WIDTH = 32
STORED = Path(__file__).parents[1] / "stored" / "v2-gains"
LEVEL = {"ones": np.ones(WIDTH), "barely trained": 1 + 1e-5 * normal(WIDTH)}
SHAPED = {"window": np.hanning(WIDTH), "mask": np.arange(WIDTH) % 2}
GAINS = LEVEL | SHAPED | {"zeros": np.zeros(WIDTH)}

UNIT = """square = Mul(h, h)
    power = ReduceMean <axes = [-1]> (square)
    root = Sqrt(power)
    unit = Div(h, root)
"""
ONNX_NORMS = {
    "layer": (17, "n = LayerNormalization(h, gain, shift)"),
    "rms": (23, "n = RMSNormalization(h, gain)"),
    "instance": (17, "n = InstanceNormalization(h, gain, shift)"),
    "group": (21, "n = GroupNormalization <num_groups = 4> (h, gain, shift)"),
    "spelled rms": (17, UNIT + "n = Mul(gain, unit)"),
    "spelled layer": (17, UNIT + "scaled = Mul(unit, gain)\n n = Add(scaled, shift)"),
}


def onnx_model(folder, body, opset=17, **constants):
    text = f"""(float[N, {WIDTH}, {WIDTH}] x) => (float[N, {WIDTH}, 2] y) {{
        h = MatMul(x, first)
        {body}
        y = MatMul(n, last)
    }}"""
    arrays = {name: np.float32(values) for name, values in constants.items() if name in body}
    proto = build(text, first=(WIDTH, WIDTH), last=(WIDTH, 2), **arrays)
    proto.opset_import[0].version = opset
    return circlet.load(write(folder, proto))


@pytest.mark.parametrize("gain", GAINS)
@pytest.mark.parametrize("norm", ONNX_NORMS)
def test_onnx_gains_train(norm, gain, tmp_path):
    opset, body = ONNX_NORMS[norm]
    model = onnx_model(tmp_path, body, opset, gain=GAINS[gain], shift=np.zeros(WIDTH))
    assert list(model.parameters) == ["first", "gain", *["shift"] * ("shift" in body), "last"]


@pytest.mark.parametrize("gain", LEVEL)
@pytest.mark.parametrize(
    "body",
    [
        "n = Mul(h, gain)",
        UNIT + "whole = Add(gain, one)\n n = Mul(unit, whole)",
        """length = ReduceL2 <axes = [-1]> (h)
        safe = Max(length, one)
        unit = Div(h, safe)
        n = Mul(unit, gain)""",
    ],
    ids=["layer scale", "one plus gain", "unit length"],
)
def test_other_new_gains_train(body, gain, tmp_path):
    assert "gain" in onnx_model(tmp_path, body, gain=LEVEL[gain], one=1).parameters


def inverse_root(net, x, axes):
    power = net.op("MEAN", net.op("SQUARE", x), net.ints(axes), keep_dims=True)
    return net.op("RSQRT", net.op("ADD", power, net.constant(1e-3)))


def keras_norm(net, x, gain, shift, axes):
    mean = net.op("MEAN", x, net.ints(axes), keep_dims=True)
    scale = net.op("MUL", inverse_root(net, net.op("SUB", x, mean), axes), gain)
    offset = net.op("SUB", shift, net.op("MUL", mean, scale))
    return net.op("ADD", net.op("MUL", x, scale), offset)


@pytest.mark.parametrize("gain", GAINS)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((WIDTH,), [2]), ((WIDTH,), [1]), ((4, 8), [1, 3])],
    ids=["layer", "instance", "group"],
)
def test_spelled_out_tflite_gains_train_also_in_a_skeleton(shape, axes, gain, tmp_path):
    net = Net()
    pair = net.constant(GAINS[gain].reshape(shape)), net.constant(np.zeros(shape))
    keras_norm(net, net.input(1, 3, *shape), *pair, axes)
    circlet.save(circlet.strip(net.model()), tmp_path / "skeleton.tflite")
    for model in (net.model(), circlet.load(tmp_path / "skeleton.tflite")):
        assert list(model.parameters) == [tensor.name for tensor in pair]


@pytest.mark.parametrize("gain", GAINS)
@pytest.mark.parametrize("op", ["RMS_NORM", "INSTANCE_NORM"])
def test_the_gains_of_circles_operators_train(op, gain):
    net = Net()
    operands = [net.constant(GAINS[gain]), net.constant(np.zeros(WIDTH))][: 1 + (op != "RMS_NORM")]
    net.op(op, net.input(1, 2, 3, WIDTH), *operands)
    assert list(net.model().parameters) == [tensor.name for tensor in operands]


@pytest.mark.parametrize("values", SHAPED)
@pytest.mark.parametrize("place", ["on the input", "along positions", "after a layer"])
def test_windows_and_masks_stay_frozen(place, values):
    net = Net()
    x = net.input(1, WIDTH, WIDTH)
    if place != "on the input":
        x = net.dense(x, WIDTH, keep_num_dims=True)
    if place != "after a layer":
        x = net.op("MUL", x, inverse_root(net, x, [2]))
    factor = net.constant(SHAPED[values][:, None] if "positions" in place else SHAPED[values])
    net.dense(net.op("MUL", x, factor), 2, keep_num_dims=True)
    assert factor.name not in net.model().parameters


def test_a_level_scaling_of_the_input_stays_frozen():
    net = Net()
    factor = net.constant(np.full(WIDTH, 1 / 255))
    net.dense(net.op("MUL", net.input(1, WIDTH), factor), 2)
    assert factor.name not in net.model().parameters


def test_a_gain_of_ones_takes_the_step_that_mathematics_gives(tmp_path):
    model = onnx_model(tmp_path, ONNX_NORMS["layer"][1], gain=np.ones(WIDTH), shift=np.zeros(WIDTH))
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.SGD(0.1))
    before = {name: np.float64(values) for name, values in trainer.get_weights().items()}
    x, y = normal(2, WIDTH, WIDTH), normal(2, WIDTH, 2)
    trainer.step(x, y)
    h = x @ before["first"]
    unit = (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5)
    errors = 2 * (unit @ before["last"] - y) / y.size
    gradient = (errors @ before["last"].T * unit).sum((0, 1))
    assert_close(trainer.get_weights()["gain"], 1 - 0.1 * gradient)


@pytest.mark.parametrize("suffix", ["safetensors", "device"])
@pytest.mark.parametrize(("name", "trainable"), [("all", None), ("last", "last:2")])
def test_a_checkpoint_that_lacks_the_gains_goes_on(name, trainable, suffix):
    """The expected losses were computed by the program that wrote the files."""
    model, expected = circlet.load(STORED / "norms.onnx"), np.load(STORED / "expected.npz")
    trainer = circlet.Trainer(model, trainable=trainable, loss="mse", threads=1)
    trainer.load_checkpoint(STORED / f"{name}.{suffix}")
    # A slot also fits a trainer of more weights, which takes its weights and not its moments.
    steps = 1 if suffix == "device" else 3
    losses = [trainer.step(expected["x"], expected["y"]) for _ in range(steps)]
    assert_close(losses, expected[name][:steps])
