"""The forward pass of an int8 model stays in integers, whatever trains."""

import re
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.ir.storage import real_values
from support.arm.marks import on_every_isa_and_neondot
from support.net import Net, labelled, mlp
from support.oracles import assert_close, run_litert
from support.quantized import FORMS, quantize, reals_of, steps_of

SELECTIONS = ["all", "bias", "layer:1", "layer:2@0.25-0.75,layer:3@0.5", "lora:2"]


def blocks(channels=8):
    """Its second output is the input of its head."""
    net = Net()
    first = net.conv(net.input(1, 6, 5, 3), channels, activation="RELU6")
    padded = net.op("PAD", first, net.ints([[0, 0], [1, 1], [1, 1], [0, 0]]))
    x = net.depthwise(padded, padding="VALID", activation="RELU")
    x = net.op("ADD", first, net.conv(x, channels, taps=(1, 1)))
    x = net.reshape(net.pool("AVERAGE", x, padding="VALID"), 1, 6 * channels)
    features = net.dense(x, 20, activation="RELU")
    return net.model(net.dense(features, 4), features)


def trainer_for(model, trainable, **settings):
    outputs = [model.outputs[0].name]
    return circlet.Trainer(
        model, loss="cross_entropy", outputs=outputs, trainable=trainable, **settings
    )


def assert_runs_as_in_litert(trainer, x, path):
    circlet.save(trainer.model, path)
    steps = steps_of(x, trainer.model.inputs[0])
    (scores, features), (ours, our_features) = run_litert(path, [steps]), trainer.predict(steps)
    np.testing.assert_array_equal(our_features, features)
    assert np.abs(ours.astype(int) - scores).max() <= 1


@pytest.mark.parametrize("trainable", SELECTIONS)
def test_training_sees_the_bytes_that_litert_computes_from_the_saved_file(trainable, tmp_path):
    model = quantize(blocks())
    x, y = labelled(model, 32)
    trainer = trainer_for(model, trainable, optimizer=circlet.Adam(0.02))
    before = trainer.predict(x)[1]
    trainer.fit(x, y, 5)
    assert (trainer.predict(x)[1] != before).mean() > 0.1
    assert_runs_as_in_litert(trainer, x, tmp_path / "a.tflite")


@pytest.mark.slow
@on_every_isa_and_neondot
@pytest.mark.parametrize("form", FORMS)
def test_so_it_does_in_every_form_and_in_the_least_memory(form, isa, tmp_path):
    model = quantize(blocks(19), *form)
    x, y = labelled(model, 8)
    free = trainer_for(model, "all", optimizer=circlet.Adam(0.02))
    tight = trainer_for(model, "all", memory=free.plan.smallest_bytes)
    free.fit(x, y, 5)
    tight.set_weights(free.get_weights())
    tight.set_optimizer_state({"ranges": free.get_optimizer_state()["ranges"]})
    assert_runs_as_in_litert(free, x, tmp_path / "a.tflite")
    assert_runs_as_in_litert(tight, x, tmp_path / "a.tflite")


def gradients(model, trainable, x, y, **settings):
    trainer = trainer_for(model, trainable, optimizer=circlet.SGD(0, momentum=0.5), **settings)
    trainer.step(x, y)
    return trainer.get_optimizer_state()["velocity"]


@pytest.mark.parametrize("form", FORMS)
def test_gradients_follow_from_litert_s_bytes(form, tmp_path):
    net = Net()
    first = net.dense(net.input(1, 11), 40, activation="RELU")
    second = net.dense(first, 13)
    model = quantize(net.model(net.dense(second, 4), second, first), *form)
    circlet.save(model, tmp_path / "a.tflite")
    x, y = labelled(model, 16)
    steps = steps_of(1.5 * x, model.inputs[0])
    scores, *inner = run_litert(tmp_path / "a.tflite", [steps])

    odds = np.exp(reals_of(scores, model.outputs[0]))
    dy = (odds / odds.sum(1, keepdims=True) - np.eye(4)[y]) / len(y)
    found, limits = gradients(model, "all", steps, y), np.iinfo(steps.dtype)
    for node, given in zip(model.graph.nodes[::-1], [*inner, steps], strict=True):
        data, weights, bias = node.operands
        assert_close(found[weights.name], dy.T @ reals_of(given, data), 1e-4)
        assert_close(found[bias.name], dy.sum(0), 1e-4)
        is_clipped = (given == limits.min) | (given == limits.max)
        assert is_clipped.any()
        dy = dy @ real_values(weights) * ~is_clipped


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layer", [1, 2, 3, 4, 5])
def test_some_channels_get_their_part_of_the_whole_gradient(form, layer):
    model = quantize(blocks(), *form)
    x, y = labelled(model, 8)
    whole = gradients(model, "all", x, y)
    parts = gradients(model, f"layer:1@bias,layer:{layer}@0.25-0.75", x, y)
    assert any("[" in name for name in parts)
    for name, gradient in parts.items():
        expected = whole[name.partition("[")[0]]
        if expected.shape != gradient.shape:
            (axis,) = np.flatnonzero(np.subtract(expected.shape, gradient.shape))
            expected = expected.take(range(*map(int, re.findall(r"\d+", name)[-2:])), axis)
        assert_close(gradient, expected, 1e-4)


@pytest.mark.slow
def test_reals_that_are_widened_anyway_stop_gradients_as_masks_do():
    model = quantize(blocks())
    x, y = labelled(model, 4)
    free = trainer_for(model, "all").plan
    tight = {"memory": free.smallest_bytes}
    masked = trainer_for(model, "all", **tight).plan
    assert free.dump("autodiff").count("mask(") < masked.dump("autodiff").count("mask(")
    expected = gradients(model, "all", x, y, **tight)
    for name, actual in gradients(model, "all", x, y).items():
        assert_close(actual, expected[name])


def test_a_mean_that_rounds_to_zero_still_has_a_gradient():
    net = Net()
    x = net.conv(net.input(1, 24, 24, 1), 1, taps=(1, 1), activation="RELU")
    x = net.reshape(net.pool("AVERAGE", x, (24, 24), padding="VALID"), 1, 1)
    model = quantize(net.model(net.dense(x, 4)))
    weights, bias = (real_values(t).item() for t in model.graph.nodes[0].operands[1:])
    quiet = np.full((1, 24, 24, 1), (-0.1 - bias) / weights, np.float32)
    quiet[0, 0, 0] = (0.1 - bias) / weights
    assert gradients(model, "layer:1@bias", quiet, [0])[model.graph.nodes[0].operands[2].name].any()


def test_the_bias_of_a_dead_channel_may_outgrow_32_bits(tmp_path):
    plain = blocks()
    filters, bias = plain.graph.nodes[0].operands[1:]
    dead = np.where(np.arange(8) < 4, np.float32(1e-12), 1)
    weights = {filters: filters.data * dead[:, None, None, None], bias: bias.data * dead}
    changes = {t: replace(t, data=values.astype(np.float32)) for t, values in weights.items()}
    model = quantize(replace(plain, graph=plain.graph.with_tensors(changes)))
    trainer = trainer_for(model, "layer:1@bias")
    trainer.set_weights({bias.name: np.linspace(0.3, 1, 8)})
    assert_runs_as_in_litert(trainer, labelled(model, 8)[0], tmp_path / "a.tflite")


def plan_for(model, trainable):
    settings = {"optimizer": "sgd", "fused_update": True, "loss": "cross_entropy"}
    return circlet.plan(model, target="cortex-m4", trainable=trainable, **settings)


@pytest.mark.parametrize("form", FORMS)
def test_flash_holds_frozen_weights_once_and_only_bits_are_saved(form):
    net = Net()
    x = net.input(1, 8, 8, 64)
    for _ in range(12):
        x = net.conv(x, 64, taps=(1, 1), activation="RELU")
    x = net.reshape(net.pool("AVERAGE", x, (8, 8), padding="VALID"), 1, 64)
    model, values = quantize(net.model(net.dense(x, 4)), *form), 8 * 8 * 64
    plan = plan_for(model, "layer:1@bias")
    assert plan.constant_bytes + plan.prepared_bytes < 1.25 * 12 * 64 * 64
    assert plan.activation_bytes < 2 * 4 * values + 12 * values / 8 + 1024
    before_loss = plan.dump("order").partition("cross_entropy")[0]
    assert "product(" not in before_loss


@pytest.mark.parametrize("form", FORMS)
def test_a_new_class_costs_only_its_row(form):
    net = Net()
    model = quantize(net.model(net.dense(net.input(1, 500), 39)), *form)
    plan = plan_for(circlet.replace_head(model, 40, keep=True), "last:1@0.975-1")
    assert plan.smallest_bytes < 4 * 4 * 500 + 1024  # the row, its gradient, and the input


@pytest.mark.parametrize("way", ["state", "checkpoint", "run"])
def test_inner_ranges_from_outside_are_followed(way, tmp_path):
    """Checkpoints of version 1 hold such ranges."""
    model = quantize(blocks())
    x, y = labelled(model, 32)
    trainer = trainer_for(model, "all", optimizer=circlet.SGD(0))
    plain = trainer.evaluate(x, y)["loss"]
    narrower = {"ranges": trainer.get_optimizer_state()["ranges"] / 4}

    class Narrowing(circlet.Callback):
        def on_step(self, *_):
            trainer.set_optimizer_state(narrower)

    trainer.fit(x, y, 1, checkpoint=tmp_path / "run", callbacks=[Narrowing()])
    if way != "state":
        trainer = trainer_for(model, "all", optimizer=circlet.SGD(0))
    if way == "checkpoint":
        trainer.load_checkpoint(tmp_path / "run")
    if way == "run":
        trainer.fit(x, y, 2, checkpoint=tmp_path / "run")
    circlet.save(trainer.model, tmp_path / "a.tflite")
    expected = run_litert(tmp_path / "a.tflite", [steps_of(x, model.inputs[0])])[1]
    assert np.abs(trainer.predict(x)[1].astype(int) - expected).mean() < 1
    assert abs(trainer.evaluate(x, y)["loss"] - plain) > 0.05


@pytest.mark.parametrize("form", FORMS)
def test_the_recipe_solves_an_int8_head_as_it_does_a_float_one(form):
    x = np.random.default_rng(0).normal(size=(120, 6)).astype(np.float32)
    data = (x, x[:, :3].argmax(1))
    float_run, int8_run = (
        circlet.finetune(model, data, classes=3, trainable="last:1", epochs=1)
        for model in (mlp(), quantize(mlp(), *form))
    )
    assert int8_run.recipe["head_start"] == float_run.recipe["head_start"]
    assert int8_run.recipe["head_start"]["value"] == "solved"
