"""An operator gets every ability from its traits, without being named anywhere else."""

import numpy as np
import pytest

import circlet
from circlet.analysis.axes import axis_after
from circlet.ops import COMPOSITES
from circlet.ops.registry import Composite
from support import firmware
from support.net import Net, labelled
from support.oracles import assert_close
from support.quantized import reals_of

CONV_1D, ROLL = "CUSTOM:Conv1D", "CUSTOM:Roll"
STEPS, CLASSES = 6, 5


def conv_1d(g, x, filters, bias=None, *, fused_activation_function="NONE"):
    images, planar = (g.reshape(t, (t.shape[0], 1, *t.shape[1:])) for t in (x, filters))
    y = g.emit("CONV_2D", images, planar, bias, fused_activation_function=fused_activation_function)
    return g.reshape(y, (*x.shape[:2], filters.shape[0]))


def roll(g, x):
    return g.concatenate([g.slice(x, 1, -1, None), g.slice(x, 1, 0, -1)], 1)


@pytest.fixture
def model(monkeypatch):
    roles = {1: "weight", 2: "bias"}
    layer = Composite(conv_1d, roles=roles, linear="convolution", channel_axis=0)
    monkeypatch.setitem(COMPOSITES, CONV_1D, layer)
    monkeypatch.setitem(COMPOSITES, ROLL, Composite(roll, movement="reorder"))
    net = Net()
    x = net.input(1, STEPS, 3)
    x = net.op("RELU", net.op(CONV_1D, x, net.weight(12, 3, 3), net.weight(12)))
    x = net.op(CONV_1D, net.op(ROLL, x), net.weight(10, 1, 12), net.weight(10))
    x = net.op(CONV_1D, net.op("RELU", x), net.weight(CLASSES, 1, 10), net.weight(CLASSES))
    return net.model(net.op("SOFTMAX", net.op("MEAN", x, net.ints([1]))))


def in_numpy(model, x):
    first, shift, *pointwise = (t.data.astype(np.float64) for t in model.parameters.values())
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)])
    y = sum(padded[:, tap : tap + STEPS] @ first[:, tap].T for tap in range(3)) + shift
    y = np.roll(y, 1, axis=1)
    for filters, bias in zip(pointwise[::2], pointwise[1::2], strict=True):
        y = np.maximum(y, 0) @ filters[:, 0].T + bias
    shares = np.exp(y.mean(1))
    return shares / shares.sum(1, keepdims=True)


def predictions(model, x):
    return circlet.Session(model, threads=1).run(x)[0]


def test_a_new_layer_trains_by_lora(model):
    x, y = labelled(model, 8)
    trainer = circlet.Trainer(model, trainable="lora:2", batch_size=8, threads=1)
    losses = [trainer.step(x, y) for _ in range(20)]
    assert sum(name.endswith("/lora_b") for name in trainer.get_weights()) == 2
    assert losses[-1] < losses[0]
    merged = in_numpy(trainer.model, x)
    assert_close(trainer.step(x, y), -np.log(merged[np.arange(8), y]).mean())


def test_a_new_layer_is_a_head(model):
    x, _ = labelled(model, 4)
    grown = circlet.replace_head(model, CLASSES + 2, keep=True)
    shares = predictions(grown, x)
    assert shares.shape == (4, CLASSES + 2)
    old = shares[:, :CLASSES]
    assert_close(old / old.sum(1, keepdims=True), in_numpy(model, x))


def test_new_operators_are_quantized_and_train_so(model):
    x, y = labelled(model, 32)
    quantized = circlet.quantize(model, x, threads=1)
    nodes = quantized.graph.nodes
    for layer in (node for node in nodes if node.op == CONV_1D):
        assert [t.dtype for t in layer.operands] == [np.int8, np.int8, np.int32]
        assert layer.operands[1].quantization.scale.size == layer.output.shape[-1]
    (moving,) = (node for node in nodes if node.op == ROLL)
    assert moving.output.quantization.scale == moving.operands[0].quantization.scale
    shares = reals_of(predictions(quantized, x), quantized.outputs[0])
    np.testing.assert_allclose(shares, in_numpy(model, x), atol=3 / 256)

    trainer = circlet.Trainer(quantized, trainable="bias,lora:2", batch_size=32, threads=1)
    losses = [trainer.step(x, y) for _ in range(20)]
    assert losses[-1] < losses[0]


def test_new_operators_are_exported(model, tmp_path):
    data, settings = labelled(model, 6), {"trainable": "bias,lora:2", "batch_size": 2}
    firmware.assert_follows_host(model, *data, tmp_path, "generic", flags="-O0", **settings)


@pytest.mark.parametrize(
    ("op", "argument", "axes"),
    [
        ("TRANSPOSE", [0, 3, 1, 2], [-2, -1, -3]),
        ("TRANSPOSE", [0, -2, -1, 1], [-1, -3, -2]),
        ("RESHAPE", [6, 4], [None, None, -1]),
        ("RESHAPE", [2, 3, 2, 2], [-4, -3, None]),
        ("EXPAND_DIMS", 4, [-4, -3, -2]),
        ("TILE", [1, 1, 1, 1], [None, None, None]),
    ],
)
def test_axes_are_followed_while_they_stay_whole(op, argument, axes):
    net = Net()
    net.op(op, net.input(1, 2, 3, 4), net.ints(argument))
    assert [axis_after(net.nodes[-1], axis) for axis in (-3, -2, -1)] == axes
