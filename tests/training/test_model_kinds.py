"""Integer data, unknown shapes, and the models that ONE's converter makes."""

import math

import numpy as np
import pytest

import circlet
from support.arm.marks import on_every_isa
from support.net import Net, random_batch
from support.onert import run_onert
from support.oracles import Float64Model, assert_close, assert_same_weights

TICO = ["llama_block", "mlp", "mobilenet", "plain_cnn", "resnet", "transformer_encoder"]


def load_tico(corpus, name):
    with np.load(corpus / "tico" / name / "io.npz") as stored:
        return circlet.load(corpus / "tico" / name / "model.circle"), dict(stored)


@pytest.mark.parametrize("name", TICO)
def test_tico_models_match_pytorch(corpus, name, isa):
    model, stored = load_tico(corpus, name)
    x, w = (np.repeat(stored[key], 3, axis=0) for key in ("input", "w"))
    assert_close(circlet.Session(model).run(x)[0][2:], stored["output"], 1e-4)
    (gradient,) = circlet.vjp(model, [x], [w], model.inputs[0].name).values()
    assert_close(gradient[2:], stored["grad_input"], 1e-4)


@pytest.mark.parametrize("name", TICO)
def test_tico_models_train_their_weights_but_not_their_tables(corpus, name, tmp_path):
    model, _ = load_tico(corpus, name)
    names = {tensor.name for tensor in model.graph.tensors if tensor.is_constant}
    assert {name for name in names if name.startswith("tico::p_")} <= set(model.parameters)
    assert not {"tico::b_cos", "tico::b_sin", "tico::b_mask"} & set(model.parameters)

    x, y = random_batch([*model.inputs, *model.outputs], 7)
    exact = Float64Model(model)
    error = exact.run([x])[0] - y
    expected = exact.vjp([x], [2 * error / error.size])
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.SGD(0.1))
    trainer.step(x, y)
    for key, weight in trainer.get_weights().items():
        assert_close(weight, exact.weights[key] - 0.1 * expected[key], scale=1, tolerance=1e-6)
    circlet.save(trainer.model, tmp_path / "a.circle")
    (output,) = run_onert(tmp_path / "a.circle", [x[:1]], [model.outputs[0].shape])
    assert_close(trainer.predict(x[:1])[0], output, 1e-4)


def text_model(length=1, **options):
    """Token ids and a mask to class scores and the best class."""
    net = Net()
    ids = net.integers(1, length, values=range(11), dtype=np.int64)
    mask = net.flags(1, length)
    for tensor in net.inputs:
        tensor.unknown_axes = options.get("unknown_axes", ())
    tokens = net.op("GATHER", net.weight(11, 6), ids)
    kept = net.op("EXPAND_DIMS", net.op("CAST", mask), net.ints(-1))
    scores = net.dense(net.op("SUM", net.op("MUL", tokens, kept), net.ints([1])), 3)
    return net.model(net.op("SOFTMAX", scores), net.op("ARG_MAX", scores, net.ints(1)))


def test_an_embedding_trains_only_the_rows_in_use():
    model = text_model(4)
    ids, mask = np.array([[1, 2, 2, 9], [2, 5, 9, 9]]), np.array([[1, 1, 1, 0], [1, 1, 0, 0]])
    trainer = circlet.Trainer(model, optimizer=circlet.SGD(0.5))
    for _ in range(30):
        trainer.step([ids, mask], [0, 2])
    moved = (trainer.get_weights()["c0"] != model.parameters["c0"].data).any(1)
    assert np.flatnonzero(moved).tolist() == [1, 2, 5]
    np.testing.assert_array_equal(trainer.predict(ids, mask)[1], np.int32([0, 2]), strict=True)


@on_every_isa
@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([[1, 11]], [[1, 1]], "index outside 0 to 10 in 'gather0'"),
        ([[-1, 0]], [[1, 1]], "index outside 0 to 10"),
        ([[1.5, 0]], [[1, 1]], "1.5 in row 0, but takes whole numbers"),
        ([[2**31, 0]], [[1, 1]], "whole numbers from"),
        ([[1, 0]], [[1, 2]], "whole numbers from 0 to 1"),
    ],
)
def test_bad_integers_change_nothing(ids, mask, message, isa):
    trainer = circlet.Trainer(text_model(2))
    weights = trainer.get_weights()
    with pytest.raises(circlet.DataError, match=message):
        trainer.step([ids, mask], [0])
    assert_same_weights(trainer.get_weights(), weights)
    assert math.isfinite(trainer.step([[[1, 2]], [[1, 1]]], [0]))


@pytest.mark.parametrize(
    ("op", "a", "b"),
    [("MUL", 2**16, 2**15), ("DIV", 1, 0), ("FLOOR_MOD", 1, 0), ("SUB", -(2**31), 1)],
)
def test_integer_arithmetic_never_wraps(op, a, b):
    net = Net()
    inputs = [net.integers(1, 1, values=None, dtype=np.int64) for _ in range(2)]
    with pytest.raises(circlet.DataError, match="integer outside"):
        circlet.Session(net.model(net.op(op, *inputs))).run([[a]], [[b]])


def test_a_sum_too_large_for_a_float_is_not_rounded():
    net = Net()
    session = circlet.Session(
        net.model(net.op("SUM", net.integers(1, 2, values=None), net.ints([1])))
    )
    assert session.run([[2**23, 2**23 - 1]])[0] == 2**24 - 1
    with pytest.raises(circlet.DataError, match="integer outside"):
        session.run([[2**23, 2**23 + 1]])


def test_input_shapes_bound_the_plan_and_the_data():
    model = text_model(unknown_axes=(0, 1))
    bounds = {"x0": (1, 40), "x1": (1, 40)}
    trainer = circlet.Trainer(model, batch_size=4, input_shapes=bounds, optimizer=circlet.SGD(0))
    assert trainer.plan == circlet.Trainer(text_model(40), batch_size=4, optimizer="sgd").plan
    for length in range(1, 41):  # more shapes than the cache holds
        fixed = text_model(length)
        x = random_batch(fixed.inputs, 4)
        expected = -np.log(Float64Model(fixed).run(x)[0][:, 1]).mean()
        assert trainer.step(x, [1] * 4) == pytest.approx(expected, rel=1e-5)
    assert len(trainer._runner.engine._executables) <= 16
    with pytest.raises(circlet.DataError, match="above input_shapes"):
        trainer.step(random_batch(text_model(41).inputs, 4), [1] * 4)
    with pytest.raises(circlet.SettingsError, match="input_shapes"):
        circlet.Trainer(text_model(3), input_shapes=bounds)
