"""Which constants train by default."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import circlet
from circlet.analysis.fixed_transforms import table_kind, transform_kind
from circlet.analysis.layers import frozen_constants
from circlet.ir import Quantization, constant
from support.command import run
from support.net import Net
from support.onnx_models import build, normal, run_onnxruntime, write


def fourier(size, window=np.ones):
    angles = 2 * np.pi * np.outer(np.arange(size // 2 + 1), np.arange(size)) / size
    return np.concatenate([np.cos(angles), -np.sin(angles)]) * window(size + 1)[:-1]


def mel(bands, bins):
    edges = np.geomspace(700, 8700, bands + 2)[:, None] - 700
    hertz, widths = np.linspace(0, 8000, bins), np.diff(edges, axis=0)
    slopes = np.minimum((hertz - edges[:-2]) / widths[:-1], (edges[2:] - hertz) / widths[1:])
    return np.maximum(slopes, 0)


def constant_q(bins, size):
    filters = np.zeros((bins, size))
    for index, row in enumerate(filters):
        taps = int(0.9 * size / 2 ** (index / 12))
        wave = np.cos(2 * np.pi * 17 * np.arange(taps) / taps)
        row[(size - taps) // 2 :][:taps] = np.hanning(taps) * wave / taps
    return filters


def position_code(positions, width):
    angles = np.outer(np.arange(positions), 1e4 ** (-np.arange(0, width, 2) / width))
    return np.stack([np.sin(angles), np.cos(angles)], 2).reshape(positions, width)


TRANSFORMS = {
    "fourier": fourier(64),
    "hann": fourier(400, np.hanning),
    "short hamming": fourier(16, np.hamming),
    "dct": np.cos(np.pi * np.outer(np.arange(13), np.arange(40) + 0.5) / 40),
    "mel": mel(40, 257),
    "constant q": constant_q(12, 256),
    "low pass": (np.sinc(np.arange(-31.5, 32) / 2) * np.hamming(64))[None],
    "ramp": np.arange(16.0)[None],
    "selector": np.eye(60)[::2],
    "position code": position_code(50, 16),
}


def stored_as(values, storage):
    if storage != "int8":
        return constant(values, storage, "transform")
    scale = np.float32([np.abs(values).max() / 127])
    tensor = constant(np.rint(values / scale), np.int8, "transform")
    return replace(tensor, quantization=Quantization(scale, np.zeros(1, np.int64)))


def loaded(folder, text, **weights):
    arrays = {k: v if isinstance(v, tuple) else np.float32(v) for k, v in weights.items()}
    return circlet.load(write(folder, build(text, **arrays)))


def assert_skeleton_agrees(model, folder, suffix=".onnx"):
    path = folder / f"skeleton{suffix}"
    circlet.save(circlet.strip(model), path)
    assert list(circlet.load(path).parameters) == list(model.parameters)


@pytest.mark.parametrize("storage", ["float32", "float16", "int8"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_fixed_transform_is_no_layer(name, storage, tmp_path):
    net, values = Net(), TRANSFORMS[name]
    weights = stored_as(values, storage)
    if storage != "float32":
        weights = net.op("DEQUANTIZE", weights)
    floor = net.constant(np.full(len(values), 1e-3))
    net.dense(net.op("FULLY_CONNECTED", net.input(1, values.shape[1]), weights, floor), 3)
    model = net.model()
    assert list(model.parameters) == ["c1", "c2"]
    assert_skeleton_agrees(model, tmp_path, ".tflite")


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_found_transposed_but_not_once_it_has_been_trained(name):
    values = TRANSFORMS[name]
    assert transform_kind(stored_as(values.T, "float32"), is_first=True)
    trained = values + 0.02 * np.abs(values).max() * normal(*values.shape)
    assert name == "ramp" or not transform_kind(stored_as(trained, "float32"), is_first=True)


@pytest.mark.parametrize("storage", ["float32", "float16", "int8"])
def test_random_weights_are_never_taken_for_a_formula(storage):
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = rng.choice([1, 2, 3, 4, 8, 33], rng.integers(1, 5))
        tensor = stored_as(rng.normal(size=shape), storage)
        assert transform_kind(tensor, is_first=True) is None, shape
        assert tensor.size < 4 or table_kind(tensor, multiplies=False) is None, shape


AFTER_ONE_STEP = np.outer([1, -1], [1, -1, -1, 1]) * 1e-3


@pytest.mark.parametrize(
    "head", [np.zeros((4, 4)), np.full((4, 4), 0.1), np.sign(normal(4, 32)), AFTER_ONE_STEP]
)
def test_new_and_binary_layers_train(head):
    net = Net()
    net.op("FULLY_CONNECTED", net.dense(net.input(1, 3), head.shape[1]), net.constant(head), None)
    assert list(net.model().parameters) == ["c0", "c1", "c2"]


def test_an_only_layer_may_start_as_an_identity():
    net = Net()
    net.op("FULLY_CONNECTED", net.input(1, 4), net.constant(np.eye(4)), net.constant(np.zeros(4)))
    assert list(net.model().parameters) == ["c0", "c1"]


def test_zeros_that_a_transform_shares_with_a_layer_stay_frozen():
    net = Net()
    zeros, x = net.constant(np.zeros(8)), net.input(1, 8)
    x = net.op("FULLY_CONNECTED", x, net.weight(8, 8), zeros)
    net.op("FULLY_CONNECTED", x, net.constant(fourier(8)[:8]), zeros)
    assert list(net.model().parameters) == ["c1"]


BOX_HEAD = """(float[N, 4] x) => (float[N, 1] y) {
    scores = MatMul(x, w)
    shares = Softmax(scores)
    y = MatMul(shares, bins)
}"""


def test_inspect_says_what_is_frozen_and_its_name_still_trains_it(tmp_path):
    model = loaded(tmp_path, BOX_HEAD, w=(4, 16), bins=np.arange(16)[:, None])
    assert list(circlet.Trainer(model, trainable="last:1").get_weights()) == ["w"]
    (frozen,) = json.loads(run("inspect", model.label, "--json").stdout)["frozen"]
    assert (frozen["name"], frozen["reason"]) == ("bins", "an index ramp")
    assert "an index ramp  float32[16,1]  bins" in run("inspect", model.label).stdout
    trainer = circlet.Trainer(model, trainable="all,bins")
    trainer.step(normal(4, 4), normal(4, 1))
    assert (trainer.get_weights()["bins"].ravel() != np.arange(16)).all()


def test_a_skeleton_that_lacks_a_transform_learns_of_it_when_it_is_bound(tmp_path):
    learned = loaded(tmp_path, BOX_HEAD, w=(4, 16), bins=(16, 1))
    weights = {"w": normal(4, 16), "bins": np.arange(16, dtype=np.float32)[:, None]}
    assert list(circlet.bind(circlet.strip(learned), weights).parameters) == ["w"]


ENCODER = """(float[1, 5, 6] x) => (float[1, 6, 2] y) {
    centred = Sub(x, mean)
    patches = MatMul(centred, embed)
    tokens = Concat <axis = 1> (token, patches)
    placed = Add(tokens, table)
    mixed = Tanh(placed)
    scaled = Mul(mixed, gain)
    sum = Add(placed, scaled)
    scores = MatMul(sum, head)
    y = Add(scores, anchors)
}"""
GRID = np.stack(np.meshgrid(np.arange(8) - 3.5, np.arange(6)), 0).sum(0)[None]


@pytest.mark.parametrize(
    ("given", "trained"),
    [
        ({}, "token table gain"),
        (
            {"token": np.zeros((1, 1, 8)), "table": np.zeros((1, 6, 8)), "gain": np.full(8, 1e-5)},
            "token table gain",
        ),
        ({"table": position_code(6, 8)[None]}, "token gain"),
        ({"table": np.triu(np.full((1, 6, 8), -1e9), 1)}, "token gain"),
        ({"table": GRID, "gain": np.arange(8) < 4}, "token"),
    ],
)
def test_learned_tables_train_and_made_ones_do_not(given, trained, tmp_path):
    shapes = {"mean": (6,), "embed": (6, 8), "token": (1, 1, 8), "table": (1, 6, 8), "gain": (8,)}
    model = loaded(tmp_path, ENCODER, head=(8, 2), anchors=(1, 6, 2), **shapes | given)
    assert list(model.parameters) == ["embed", *trained.split(), "head"]
    assert_skeleton_agrees(model, tmp_path)


def test_weight_normalized_filters_train_and_a_pruning_mask_does_not(tmp_path):
    model = loaded(
        tmp_path,
        """(float[N, 3, 9] x) => (float[N, 4, 7] y) {
            norm = ReduceL2 <axes = [1, 2]> (v)
            unit = Div(v, norm)
            whole = Mul(unit, g)
            pruned = Mul(whole, kept)
            y = Conv(x, pruned, b)
        }""",
        v=(4, 3, 3),
        g=np.ones((4, 1, 1)),
        kept=normal(4, 3, 3) > 0,
        b=np.zeros(4),
    )
    assert list(model.parameters) == ["v", "g", "b"]
    assert_skeleton_agrees(model, tmp_path)
    trainer, x = circlet.Trainer(model), normal(2, 3, 9)
    trainer.step(x, normal(2, 4, 7))
    assert (trainer.get_weights()["g"] != 1).all()
    circlet.save(trainer.model, tmp_path / "tuned.onnx")
    (expected,) = run_onnxruntime(tmp_path / "tuned.onnx", x)
    np.testing.assert_allclose(trainer.predict(x)[0], expected, atol=1e-5)


@pytest.mark.parametrize("bias", [normal(8), np.zeros(8), np.repeat([0, 1, 0, 0], 2)])
def test_the_gate_bias_of_an_unrolled_cell_trains(bias):
    net = Net()
    products = [net.dense(net.input(1, 4), 8, bias=False) for _ in range(2)]
    net.op("LOGISTIC", net.op("ADD", net.op("ADD", *products), net.constant(bias)))
    assert list(circlet.Trainer(net.model(), trainable="bias").get_weights()) == ["c2"]


@pytest.mark.parametrize("form", ["parameters", "constant nodes", "folded", "folded parameters"])
def test_only_a_norm_with_weights_trains_its_ones_and_zeros(form, tmp_path):
    neutral = {"ones": np.ones(4, np.float32), "zeros": np.zeros(4, np.float32)}
    proto = build(
        """(float[N, 2, 5] x) => (float[N, 4, 5] y) {
            h = Conv(x, w)
            y = InstanceNormalization(h, ones, zeros)
        }""",
        w=(4, 2, 1),
        **({} if form == "constant nodes" else neutral),
    )
    graph = proto.graph
    for name, values in neutral.items():
        if form == "constant nodes":
            value = numpy_helper.from_array(values)
            graph.node.insert(0, helper.make_node("Constant", [], [name], value=value))
        elif form != "parameters":
            info = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4])
            source = "['h', 'val_1']" if form == "folded" else "['norm.weight']"
            info.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=source)
            graph.value_info.append(info)
    graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature",
        value="p_norm_weight: PARAMETER target='norm.weight'",
    )
    model = circlet.load(write(tmp_path, proto))
    assert list(model.parameters) == ["w", *(neutral if "parameters" in form else ())]
    assert_skeleton_agrees(model, tmp_path)
    assert list(circlet.Trainer(model, trainable="ones").get_weights()) == ["ones"]


@pytest.mark.parametrize(
    ("name", "frozen", "parameters"),
    [
        ("yamnet.tflite", {(400,), (64, 257), (64,)}, 56),
        ("basic_pitch.tflite", {(1, 1, 256, 1), (36, 1, 256, 1), (36,), (309, 1, 1)}, 12),
        ("silero_16k.onnx", {(258, 1, 256)}, 14),
        ("dtln_1.tflite", set(), 8),
        ("fastestdet.onnx", set(), 140),
    ],
)
def test_real_front_ends_stay_frozen(corpus, name, frozen, parameters):
    model = circlet.load(corpus / "wild" / name)
    assert {t.shape for t in frozen_constants(model.graph) if t.size > 1} == frozen
    assert len(model.parameters) == parameters


def test_norm_scales_train_in_the_form_that_keras_exports():
    net = Net()
    x, gamma, beta, axes = net.input(1, 3, 8), net.weight(8), net.weight(8), net.ints([2])
    mean = net.op("MEAN", x, axes, keep_dims=True)
    variance = net.op("MEAN", net.op("SQUARED_DIFFERENCE", x, mean), axes, keep_dims=True)
    scale = net.op("MUL", net.op("RSQRT", net.op("ADD", variance, net.constant(1e-3))), gamma)
    shift = net.op("SUB", beta, net.op("MUL", mean, scale))
    y = net.op("ADD", net.op("MUL", x, scale), shift)
    assert list(net.model(net.op("MUL", y, net.weight(8))).parameters) == [gamma.name, beta.name]


def test_a_gathered_rotary_table_does_not_train():
    net = Net()
    table = net.op("GATHER", net.weight(9, 4), net.integers(1, 3, values=range(9)))
    queries = net.dense(net.input(1, 3, 4), 4, keep_num_dims=True)
    assert list(net.model(net.op("MUL", queries, table)).parameters) == ["c1", "c2"]
