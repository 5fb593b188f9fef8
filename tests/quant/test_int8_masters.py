"""Weights that train as int8 codes, in place."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.ir.storage import real_values
from support import qdq_models
from support.net import Net, cnn, labelled
from support.onnx_models import run_onnxruntime
from support.oracles import assert_same_weights, run_litert
from support.quantized import quantize, steps_of


def coded(model, rate=0.05, **settings):
    settings.setdefault("optimizer", circlet.SGD(rate))
    return circlet.Trainer(model, masters="int8", **settings)


def learnable(samples):
    x, y = labelled(cnn(), samples)
    return x + np.random.default_rng(1).normal(size=(4, 6, 5, 3)).astype(np.float32)[y], y


def wide_layer():
    """Of 100,000 weights, none of them near the end of its grid but the first of each row."""
    net = Net()
    weights = net.rng.uniform(-0.5, 0.5, (100, 1000)) * net.rng.uniform(0.01, 0.05, (100, 1))
    weights[:, 0] = 2 * np.abs(weights).max(1)
    x = net.input(1, 1000)
    return quantize(net.model(net.op("FULLY_CONNECTED", x, net.constant(weights), None)))


@pytest.mark.parametrize("codes_a_step", [1e-4, 2.5])
def test_the_mean_of_the_steps_is_that_of_sgd(codes_a_step):
    """Weight decay alone moves each code by a known share of itself."""
    model, steps = wide_layer(), 50 if codes_a_step < 1 else 1
    codes = model.parameters["c0"].data[:, 1:].astype(int)
    share = codes_a_step / np.abs(codes).mean()
    trainer = coded(model, optimizer=circlet.SGD(0.5, weight_decay=2 * share), loss="mse")
    for _ in range(steps):
        trainer.step(np.zeros((1, 1000), np.float32), np.zeros((1, 100), np.float32))
    scales = model.parameters["c0"].quantization.scale[:, None]
    moves = np.rint(trainer.get_weights()["c0"] / scales)[:, 1:] - codes
    exact = codes * ((1 - share) ** steps - 1)
    assert np.abs(moves - exact).max() < 2
    for side in (codes < 0, codes > 0):
        deviation = np.sqrt(np.minimum(np.abs(exact[side]), 0.25).sum())
        assert abs((moves - exact)[side].sum()) < 4 * deviation < np.abs(exact[side]).sum() / 2


@pytest.mark.parametrize("trainable", ["all", pytest.param("all@0.25-1", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_step_is_within_one_code_of_that_of_float_masters(trainable, fused):
    model, (x, y) = quantize(cnn()), learnable(1 if fused else 8)
    settings = {"trainable": trainable, "fused_update": fused, "optimizer": circlet.SGD(0.05)}
    ours, floats = coded(model, **settings), circlet.Trainer(model, **settings)
    first = ours.get_weights()
    assert_same_weights(first, floats.get_weights())
    assert ours.step(x, y) == pytest.approx(floats.step(x, y), rel=1e-5)
    assert ours.plan.weight_bytes < floats.plan.weight_bytes / 3
    for name, expected in floats.get_weights().items():
        weight, actual = model.parameters[name.split("[")[0]], ours.get_weights()[name]
        if weight.rank == 1:
            np.testing.assert_allclose(actual, expected, atol=1e-6)
            continue
        scales = np.broadcast_to(
            real_values(replace(weight, data=weight.data * 0 + 1)), weight.shape
        )
        scales = scales[tuple(slice(-size, None) for size in actual.shape)]
        assert np.abs(actual / scales - np.clip(expected / scales, -127, 127)).max() < 1.001
        assert np.abs((actual - first[name]) / scales).max() > 0.999


def test_nothing_moves_at_a_rate_of_0_and_codes_saturate_at_a_huge_one():
    model, (x, y) = quantize(cnn()), learnable(8)
    trainer = coded(model, 0.0, trainable="c5")
    trainer.step(x, y)
    assert_same_weights(trainer.get_weights(), {"c5": real_values(model.parameters["c5"])})
    trainer.learning_rate = 1e9
    trainer.step(x, y)
    steps = trainer.get_weights()["c5"] / model.parameters["c5"].quantization.scale[:, None]
    assert np.rint(np.abs(steps)).max() == 127 and np.median(np.abs(steps)) > 126.5


@pytest.mark.slow
def test_weights_of_7_bits_stay_within_7():
    model, (x, y) = quantize(cnn()), learnable(8)
    wide = model.parameters["c5"]
    narrow = replace(wide, data=(wide.data / 2).astype(np.int8))
    model = circlet.analysis.layers.model_of(model.graph.with_tensors({wide: narrow}))
    trainer = coded(model, 1e9, trainable="c5")
    trainer.step(x, y)
    steps = trainer.get_weights()["c5"] / wide.quantization.scale[:, None]
    assert np.rint(np.abs(steps)).max() == 63


@pytest.mark.slow
@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("trainable", ["all", "bias,all@0.5"])
def test_litert_runs_the_saved_codes_on_the_files_scales(trainable, per_channel, tmp_path):
    circlet.save(quantize(cnn(), np.int8, per_channel), tmp_path / "a.tflite")
    model, (x, y) = circlet.load(tmp_path / "a.tflite"), learnable(256)
    trainer = coded(model, 0.02, trainable=trainable)
    before = trainer.evaluate(x, y)["accuracy"]
    floats = circlet.Trainer(model, optimizer=circlet.SGD(0.02), trainable=trainable)
    for each in (trainer, floats):
        each.fit(x, y, 8)
    circlet.save(trainer.model, tmp_path / "b.tflite")
    (scores,) = run_litert(tmp_path / "b.tflite", [steps_of(x, model.inputs[0])])
    assert (scores.argmax(1) == y).mean() > floats.evaluate(x, y)["accuracy"] - 0.02 > before + 0.5
    for name, saved in circlet.load(tmp_path / "b.tflite").parameters.items():
        if saved.rank > 1:
            assert np.array_equal(
                saved.quantization.scale, model.parameters[name].quantization.scale
            )
            assert np.array_equal(real_values(saved), real_values(trainer.model.parameters[name]))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["per_channel", "asymmetric_weights"])
@pytest.mark.parametrize("trainable", ["all", "all@0.5-1"])
def test_onnxruntime_runs_what_transposed_codes_learned(scheme, trainable, tmp_path):
    x, y = qdq_models.samples()
    path = qdq_models.quantized(
        tmp_path, qdq_models.branching_cnn(), x, **qdq_models.SCHEMES[scheme]
    )
    model = circlet.load(path)
    trainer = coded(model, 0.01, trainable=trainable, batch_size=8)
    floats = circlet.Trainer(model, trainable=trainable)
    assert_same_weights(trainer.get_weights(), floats.get_weights())
    before = trainer.evaluate(x, y)["loss"]
    assert before == pytest.approx(floats.evaluate(x, y)["loss"], rel=1e-5)
    trainer.fit(x, y, 20)
    assert trainer.evaluate(x, y)["loss"] < before / 2
    circlet.save(trainer.model, tmp_path / "b.onnx")
    assert qdq_models.steps_from_onnxruntime(tmp_path / "b.onnx", x, trainer.predict(x)[0]) < 2.5
    assert (run_onnxruntime(tmp_path / "b.onnx", x)[0].argmax(1) == y).mean() > 0.7


@pytest.mark.slow
def test_the_noise_follows_the_seed_and_the_step_and_nothing_else(tmp_path):
    model = wide_layer()
    x, y = np.zeros((1, 1000), np.float32), np.zeros((1, 100), np.float32)

    def trained(steps, checkpoint=None, **settings):
        trainer = coded(model, optimizer=circlet.SGD(0.1, weight_decay=0.1), loss="mse", **settings)
        if checkpoint:
            trainer.load_checkpoint(checkpoint)
        for _ in range(steps):
            trainer.step(x, y)
        return trainer

    expected = trained(4, seed=7, threads=1).get_weights()
    assert_same_weights(trained(4, seed=7, threads=3).get_weights(), expected)
    assert_same_weights(trained(4, seed=7, fused_update=True).get_weights(), expected)
    assert (trained(4, seed=8).get_weights()["c0"] != expected["c0"]).mean() > 0.2
    trained(2, seed=7).save_checkpoint(tmp_path / "half")
    assert_same_weights(trained(2, tmp_path / "half").get_weights(), expected)


def test_set_weights_takes_the_nearest_codes_and_tells_of_those_that_saturate(caplog):
    model = quantize(cnn())
    trainer, scales = coded(model), model.parameters["c5"].quantization.scale[:, None]
    steps = np.resize([0.4, -0.6, 100.49, 127.4, 128, -500], (4, 72))
    trainer.set_weights({"c5": steps * scales})
    expected = np.resize([0, -1, 100, 127, 127, -127], (4, 72)).astype(np.float32) * scales
    np.testing.assert_array_equal(trainer.get_weights()["c5"], expected)
    assert "96 values of 'c5' lie beyond" in caplog.text


@pytest.mark.parametrize("head", [{"classes": 5}, {"classes": 5, "keep": True}])
def test_a_head_with_new_classes_keeps_float_masters(head):
    trainer = coded(circlet.replace_head(quantize(cnn()), **head))
    values = np.random.default_rng(0).normal(size=(5, 72)).astype(np.float32)
    trainer.set_weights({"c5": values})
    np.testing.assert_array_equal(trainer.get_weights()["c5"], values)


@pytest.mark.slow
def test_a_model_that_has_trained_goes_on_from_the_codes_that_it_would_save(tmp_path):
    floats = circlet.Trainer(quantize(cnn()), optimizer=circlet.Adam(0.05))
    floats.fit(*learnable(64), 3)
    circlet.save(floats.model, tmp_path / "a.tflite")
    saved = coded(circlet.load(tmp_path / "a.tflite"))
    assert_same_weights(coded(floats.model).get_weights(), saved.get_weights())


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        (np.int8, {"optimizer": "adam"}, "moments of adam"),
        (np.int8, {"optimizer": circlet.SGD(momentum=0.9)}, "moments of momentum"),
        (np.int8, {"masters": "int4"}, "'float32' or 'int8'"),
        (np.uint8, {}, "has none"),
        (None, {}, "has none"),
    ],
)
def test_refusals(form, settings, message):
    model = quantize(cnn(), form) if form else cnn()
    with pytest.raises(circlet.SettingsError, match=message):
        circlet.plan(model, **{"masters": "int8", **settings})


@pytest.mark.slow
def test_auto_counts_a_new_head_as_floats():
    model, data = circlet.replace_head(quantize(cnn()), 40), learnable(32)
    settings = {"masters": "int8", "fused_update": True, "target": "generic", "data": data}
    head, whole = (circlet.plan(model, trainable=t, **settings) for t in ("last:1", "all"))
    budget = whole.smallest_bytes - 200
    chosen = circlet.plan(model, trainable="auto", memory=budget, **settings)
    assert chosen.arena_bytes <= budget and chosen.weight_count >= head.weight_count
