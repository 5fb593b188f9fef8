"""What the operator table leaves out, for recurrent layers, normalizations and image moves."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.analysis.layers import find_layers
from circlet.compiler.graph.autodiff import differentiate
from circlet.ir import Tensor
from circlet.ops import Builder
from circlet.support.errors import ModelError, UnsupportedError
from support.cases.recurrent import (
    EVERYTHING,
    bidirectional_lstm,
    bidirectional_rnn,
    gru,
    hybrid_lstm,
    lstm,
    rnn,
)
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close, run_litert


def built(build):
    net = Net()
    build(net)
    return net.model()


def normalized(op, parameters):
    def build(net):
        x = net.input(1, 2, 2, 3)
        net.op(op, x, *(net.weight(3) for _ in range(parameters)), epsilon=0.01)

    return build


def full_bidirectional_lstm(net):
    variant = {"peepholes": True, "projection": (2, True)}
    bidirectional_lstm(net, (3, 1, 4), second=2, cross_links=True, **variant)


def full_lstm(net):
    lstm(net, net.input(1, 3, 4), 5, **EVERYTHING | {"cifg": False})


@pytest.mark.parametrize(
    ("build", "weights", "biases"),
    [
        (full_lstm, [*range(1, 12), 16, 20, 21, 22, 23], [12, 13, 14, 15, 17]),
        (
            full_bidirectional_lstm,
            [*range(1, 12), 16, *range(18, 29), 33, *range(40, 48)],
            [12, 13, 14, 15, 17, 29, 30, 31, 32, 34],
        ),
        (lambda net: rnn(net, (1, 3), 4), [1, 2], [3]),
        (lambda net: rnn(net, (1, 2, 3), 4), [1, 2], [3]),
        (lambda net: bidirectional_rnn(net, (1, 2, 3), 2, True), [1, 2, 5, 6, 10, 11], [3, 7]),
        (lambda net: gru(net, (2, 1, 3), 4), [1, 3], [2, 4]),
        (normalized("INSTANCE_NORM", 2), [1], [2]),
        (normalized("RMS_NORM", 1), [1], []),
    ],
)
def test_weights_and_biases_train_but_state_does_not(build, weights, biases):
    model = built(build)
    (layer,) = find_layers(model.graph)
    roles = {layer.node.inputs.index(tensor): role for tensor, role in layer.roles.items()}
    assert roles == dict.fromkeys(weights, "weight") | dict.fromkeys(biases, "bias")
    assert len(model.parameters) == len(roles)


def test_rotary_tables_do_not_train():
    net = Net()
    net.op("ROPE", net.dense(net.input(1, 4), 4), net.weight(1, 4), net.weight(1, 4))
    assert list(net.model().parameters) == ["c0", "c1"]


def test_state_starts_afresh_for_each_sample_and_run(tmp_path):
    model = built(full_lstm)
    circlet.save(model, tmp_path / "lstm.tflite")
    (x,) = random_batch(model.inputs, 5)
    expected = run_litert_afresh(tmp_path / "lstm.tflite", x)
    session = circlet.Session(model)
    for _ in range(2):
        assert_close(session.run(x)[0], expected)


def run_litert_afresh(path, x):
    """An interpreter for each sample, since LiteRT keeps the state between calls."""
    return np.concatenate([run_litert(path, [sample[None]])[0] for sample in x])


def test_hybrid_weights_agree_with_litert_up_to_its_rounding(tmp_path):
    model = built(hybrid_lstm)
    circlet.save(model, tmp_path / "hybrid.tflite")
    inputs = random_batch(model.inputs, 1)
    (expected,) = run_litert(tmp_path / "hybrid.tflite", inputs)
    assert_close(circlet.Session(model).run(*inputs)[0], expected, tolerance=1 / 127)


def values_computed_by_gradient(build):
    exact = Float64Model(built(build))
    g, (output,) = Builder(exact.graph.nodes), exact.graph.outputs
    seed = Tensor("cotangent", output.shape)
    gradients = differentiate(g, {output: seed}, [*exact.graph.inputs, *exact.variables.values()])
    nodes = g.graph([*exact.graph.inputs, seed], gradients).nodes
    return sum(node.output.size for node in nodes)


@pytest.mark.parametrize(
    "build",
    [
        lambda net, steps: lstm(net, net.input(1, steps, 4), 4),
        lambda net, steps: bidirectional_rnn(net, (1, steps, 4), merge_outputs=True),
        lambda net, steps: gru(net, (steps, 1, 4), 4),
    ],
    ids=["lstm", "bidirectional-rnn", "gru"],
)
def test_gradient_cost_is_linear_in_the_steps(build):
    short = values_computed_by_gradient(lambda net: build(net, 20))
    long = values_computed_by_gradient(lambda net: build(net, 80))
    assert long < 4.2 * short


@pytest.mark.parametrize(
    "build",
    [
        lambda net: lstm(net, net.input(1, 3, 4), 5, attrs={"activation": "NONE"}),
        lambda net: bidirectional_rnn(net, (1, 3, 4), second=4),
        lambda net: bidirectional_rnn(net, (3, 1, 4), second=2, cross_links=True, time_major=True),
        lambda net: bidirectional_lstm(
            net, (2, 3, 4), attrs={"merge_outputs": True, "time_major": False}
        ),
    ],
)
def test_forms_that_litert_miscomputes_are_refused(build):
    with pytest.raises(UnsupportedError, match="LiteRT"):
        built(build)


def test_too_many_steps_are_refused():
    with pytest.raises(UnsupportedError, match="1,000,001 steps"):
        rnn(Net(), (1, 1_000_001, 2), 3)


@pytest.mark.parametrize(
    "build",
    [
        full_lstm,
        full_bidirectional_lstm,
        lambda net: bidirectional_rnn(net, (1, 2, 3), 2, True),
        lambda net: gru(net, (2, 1, 3), 4),
        normalized("INSTANCE_NORM", 2),
    ],
)
@pytest.mark.parametrize("shape", [(), (0,), (7,), (0, 7), (7, 7), (7, 7, 7)])
def test_any_operand_of_a_wrong_shape_is_refused(build, shape):
    (node,) = built(build).graph.nodes
    for index in range(len(node.inputs)):
        inputs = list(node.inputs)
        inputs[index] = Tensor("wrong", shape)
        try:
            Builder().emit_all(node.op, inputs, node.attrs)
        except ModelError:
            continue
        # One value serves all channels, and an empty bias stands for none.
        is_scalar_scale = node.op == "INSTANCE_NORM" and index and shape == ()
        is_empty_bias = node.inputs[index].rank == 1 and 0 in shape
        assert is_scalar_scale or is_empty_bias, index


def test_only_the_projection_bias_may_be_missing_alone():
    (node,) = built(full_lstm).graph.nodes
    for index in set(range(len(node.inputs))) - {17}:
        inputs = [None if at == index else tensor for at, tensor in enumerate(node.inputs)]
        with pytest.raises(ModelError):
            Builder().emit_all(node.op, inputs, node.attrs)


@pytest.mark.parametrize(
    ("op", "ints", "attrs", "problem"),
    [
        ("RESIZE_BILINEAR", [[0, 2]], {}, "not a height and a width"),
        ("RESIZE_BILINEAR", [[2, 2**31 - 1]], {}, "too large"),
        ("RESIZE_BILINEAR", [[2, 2]], {"align_corners": 1, "half_pixel_centers": 1}, "exclude"),
        ("RESIZE_NEAREST_NEIGHBOR", [[2, 2, 2]], {}, "not a height and a width"),
        ("MIRROR_PAD", [[[0, 0], [4, 0], [0, 0], [0, 0]]], {}, "cannot be mirrored"),
        ("MIRROR_PAD", [[[0, 0]] * 4], {"mode": 2}, "mode 2"),
        ("SPACE_TO_DEPTH", [], {"block_size": 3}, "do not tile"),
        ("DEPTH_TO_SPACE", [], {"block_size": 0}, "not positive"),
        ("DEPTH_TO_SPACE", [], {"block_size": 2}, "do not fill"),
        ("SPACE_TO_BATCH_ND", [[3, 1], [[0, 0], [0, 0]]], {}, "do not tile"),
        ("BATCH_TO_SPACE_ND", [[2, 1], [[0, 0], [0, 0]]], {}, "does not fill"),
        ("BATCH_TO_SPACE_ND", [[1, 1], [[3, 2], [0, 0]]], {}, "exceed"),
        ("REVERSE_SEQUENCE", [[5]], {"seq_dim": 1}, "reach outside"),
        ("LOCAL_RESPONSE_NORMALIZATION", [], {"radius": -1}, "negative"),
        ("LSTM", [], {"kernel_type": 1}, "FULL"),
    ],
)
def test_impossible_options_are_refused(op, ints, attrs, problem):
    net = Net()
    with pytest.raises(ModelError, match=problem):
        net.op(op, net.input(1, 4, 4, 3), *map(net.ints, ints), **attrs)


@pytest.mark.parametrize("op", ["L2_NORMALIZATION", "L2_POOL_2D"])
def test_norms_of_zeros_have_finite_gradients(op, isa, tmp_path):
    model = built(lambda net: net.op(op, net.input(1, 1, 3, 4)))
    x = random_batch(model.inputs, 1)[0] * np.array([[1], [1e-8], [0]], np.float32)
    circlet.save(model, tmp_path / "norm.tflite")
    assert_close(circlet.Session(model).run(x)[0], run_litert(tmp_path / "norm.tflite", [x])[0])
    assert np.isfinite(circlet.vjp(model, [x], [np.ones_like(x)], ["x0"])["x0"]).all()


@pytest.fixture
def mnist_lstm(corpus):
    with np.load(corpus / "models" / "mnist_lstm_f32.io.npz") as stored:
        return circlet.load(corpus / "models" / "mnist_lstm_f32.tflite"), dict(stored)


def with_logits(model):
    outputs = (*model.outputs, model.graph.nodes[-1].inputs[0])
    return replace(model, graph=replace(model.graph, outputs=outputs))


def test_mnist_lstm_gives_its_stored_outputs(mnist_lstm, isa):
    model, stored = mnist_lstm
    output, logits = circlet.Session(with_logits(model)).run(stored["input_0"])
    assert_close(output, stored["output_0"], 1e-4)
    assert_close(logits, stored["logits"], 1e-4)


@pytest.mark.parametrize("samples", [1, 7])
def test_mnist_lstm_trains_and_runs_in_litert(mnist_lstm, samples, tmp_path):
    model, stored = mnist_lstm
    brightness = np.random.default_rng(0).uniform(0.5, 1, (samples, 28, 28))
    x = (stored["input_0"] * brightness).astype(np.float32)
    second_choices = circlet.Session(model).run(x)[0].argsort(1)[:, -2]
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(1e-3), batch_size=samples)
    losses = [trainer.step(x, second_choices) for _ in range(40)]
    assert losses[-1] < losses[0] / 2

    assert len(model.parameters) == 14
    for name, trained in trainer.get_weights().items():
        assert not np.array_equal(trained, model.parameters[name].data), name
    circlet.save(trainer.model, tmp_path / "trained.tflite")
    expected = run_litert_afresh(tmp_path / "trained.tflite", x)
    assert_close(circlet.Session(trainer.model).run(x)[0], expected, 1e-4)
