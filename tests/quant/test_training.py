"""Fine-tuning quantized models, and getting quantized files back."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.ir.storage import real_values
from support.arm.marks import on_every_isa
from support.command import run_json
from support.corpus import INT8_MODELS
from support.net import Net, cnn, labelled
from support.oracles import Float64Model, assert_close, assert_same_weights, held_bytes, run_litert
from support.quantized import FORMS, quantize, reals_of, steps_of


def learnable(samples=256):
    """Classes that a CNN can tell apart."""
    x, y = labelled(cnn(), samples)
    return x + np.random.default_rng(1).normal(size=(4, 6, 5, 3)).astype(np.float32)[y], y


def assert_consistent(model):
    """What runtimes require of an integer model."""
    for node in model.graph.nodes:
        scales = [t.quantization for t in (*node.operands, node.output) if t.quantization]
        if node.op in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
            np.testing.assert_allclose(
                scales[2].scale, scales[0].scale * scales[1].scale, rtol=1e-6
            )
            assert not scales[2].zero_point.any()
        elif node.op == "SOFTMAX":
            zero_point = np.iinfo(node.output.dtype).min
            assert (scales[1].scale[0], scales[1].zero_point[0]) == (1 / 256, zero_point)
        elif node.op in ("RESHAPE", "MAX_POOL_2D", "AVERAGE_POOL_2D", "CONCATENATION", "PAD"):
            assert len({(q.scale[0], q.zero_point[0]) for q in scales}) == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("trainable", ["all", "last:1", "layer:1", "bias,last:1@0.5", "lora:3"])
def test_litert_runs_the_saved_file_as_the_trainer_did(form, trainable, tmp_path):
    circlet.save(quantize(cnn(), *form), tmp_path / "a.tflite")
    model, (x, y) = circlet.load(tmp_path / "a.tflite"), learnable()
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(1e-2), trainable=trainable)
    before = trainer.evaluate(x, y)
    trainer.fit(x, y, 6)
    after = trainer.evaluate(x, y)
    assert after["loss"] < before["loss"] / 2
    circlet.save(trainer.model, tmp_path / "b.tflite")
    saved = circlet.load(tmp_path / "b.tflite")
    assert_consistent(saved)
    assert [(n.op, n.output.dtype) for n in saved.graph.nodes] == [
        (n.op, n.output.dtype) for n in model.graph.nodes
    ]
    assert repr(saved.inputs[0].quantization) == repr(model.inputs[0].quantization)

    steps = steps_of(x, model.inputs[0])
    (expected,) = run_litert(tmp_path / "b.tflite", [steps])
    assert abs((expected.argmax(1) == y).mean() - after["accuracy"]) <= 0.02
    assert np.abs(trainer.predict(steps)[0].astype(int) - expected).mean() < 1
    assert np.abs(circlet.Session(trainer.model).run(steps)[0].astype(int) - expected).max() <= 1


@on_every_isa
def test_gradients_pass_straight_through(isa):
    plain, (x, y) = cnn(), learnable(64)
    logits = replace(plain, graph=replace(plain.graph, outputs=plain.graph.nodes[-1].inputs))
    exact = Float64Model(logits)
    scores = np.exp(exact.run([x / 2])[0])
    expected = exact.vjp([x / 2], [(scores / scores.sum(1, keepdims=True) - np.eye(4)[y]) / 64])
    trainer = circlet.Trainer(quantize(plain), optimizer=circlet.SGD(0, momentum=0.5))
    trainer.step(x / 2, y)
    for name, gradient in trainer.get_optimizer_state()["velocity"].items():
        assert np.linalg.norm(gradient - expected[name]) < 0.15 * np.linalg.norm(expected[name])


def test_the_forward_pass_sees_rounded_weights_and_the_masters_do_not():
    model, (x, y) = quantize(cnn()), learnable(8)
    trainer = circlet.Trainer(model, trainable="c5")
    (name, weights), loss = *trainer.get_weights().items(), trainer.evaluate(x, y)["loss"]
    nudged = np.where(np.abs(model.parameters[name].data) < 127, weights + 1e-5, weights)
    trainer.set_weights({name: nudged})
    assert trainer.evaluate(x, y)["loss"] == loss
    np.testing.assert_array_equal(real_values(trainer.model.parameters[name]), nudged)


def test_an_outputs_scale_stays_if_a_frozen_branch_shares_it(tmp_path):
    net = Net()
    x = net.input(1, 6)
    model = quantize(net.model(net.op("CONCATENATION", net.dense(x, 3), net.dense(x, 3), axis=1)))
    x = labelled(model, 64)[0]
    for trainable, stays in (("last:1", True), ("all", False)):
        trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.1), trainable=trainable)
        trainer.fit(x, 5 * x, 10)
        circlet.save(trainer.model, tmp_path / "a.tflite")
        saved = circlet.load(tmp_path / "a.tflite")
        assert_consistent(saved)
        old, new = (m.outputs[0].quantization.scale for m in (model, saved))
        assert (old == new) == stays


def test_a_new_head_with_only_its_bias_trained_keeps_that_bias(tmp_path):
    model = circlet.replace_head(quantize(cnn()), 7)
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.01), trainable="last:1@bias")
    trainer.fit(*learnable(64), 5)
    circlet.save(trainer.model, tmp_path / "a.tflite")
    ((name, bias),) = trainer.get_weights().items()
    assert_close(real_values(circlet.load(tmp_path / "a.tflite").parameters[name]), bias, 1e-3)


def test_data_may_be_real_or_quantized_already():
    model, (x, y) = quantize(cnn()), learnable(32)
    trainers = [circlet.Trainer(model) for _ in range(2)]
    assert trainers[0].fit(x, y, 2) == trainers[1].fit(steps_of(x, model.inputs[0]), y, 2)
    net = Net()
    autoencoder = quantize(net.model(net.dense(net.input(1, 5), 5)))
    x = steps_of(labelled(autoencoder, 8)[0], autoencoder.inputs[0])
    scores = [circlet.evaluate(autoencoder, x, y) for y in (x, reals_of(x, autoencoder.outputs[0]))]
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.parametrize("fused", [False, True])
def test_checkpoints_and_budgets(fused, tmp_path):
    model, (x, y) = quantize(cnn()), learnable(8)
    options = {
        "batch_size": 1 if fused else 8,
        "fused_update": fused,
        "optimizer": circlet.SGD(0.01),
    }
    free, resumed = (circlet.Trainer(model, **options) for _ in range(2))
    tight = circlet.Trainer(model, memory=free.plan.smallest_bytes, **options)
    # Only the order of the sums over samples differs, which is float32's rounding.
    assert_close(tight.fit(x, y, 1)["loss"], free.fit(x, y, 1)["loss"], 1e-6)
    assert_close(*(t.get_optimizer_state()["ranges"] for t in (tight, free)), 1e-6)
    for name, weight in free.get_weights().items():
        assert_close(tight.get_weights()[name], weight, 1e-6)
    assert held_bytes(tight) <= free.plan.smallest_bytes

    free.save_checkpoint(tmp_path / "a")
    resumed.load_checkpoint(tmp_path / "a")
    assert resumed.fit(x, y, 1) == free.fit(x, y, 1)
    assert_same_weights(resumed.get_weights(), free.get_weights())
    assert list(free.get_weights()) == list(model.parameters)


@pytest.mark.parametrize("name", INT8_MODELS)
def test_real_models_save_unchanged_without_a_step_and_run_after_some(corpus, name, tmp_path):
    model = circlet.load(corpus / "models" / name)
    circlet.save(model, tmp_path / "a.tflite")
    trainer = circlet.Trainer(model, loss="cross_entropy", optimizer=circlet.Adam(1e-4))
    circlet.save(trainer.model, tmp_path / "b.tflite")
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()

    x = np.load((corpus / "models" / name).with_suffix(".io.npz"))["input_0"]
    y = circlet.Session(model).run(x)[0].argmin(1)
    # At this rate a weight takes several steps to reach its next code.
    losses = [trainer.step(x, y) for _ in range(24)]
    assert losses[-1] < 0.95 * losses[0]
    circlet.save(trainer.model, tmp_path / "c.tflite")
    saved = circlet.load(tmp_path / "c.tflite")
    assert_consistent(saved)
    run_litert(tmp_path / "c.tflite", [x], reference=False)
    expected = run_litert(tmp_path / "c.tflite", [x])[0].astype(float)
    assert np.abs(circlet.Session(saved).run(x)[0] - expected).max() <= (x.dtype == np.int8)


def test_spoken_digits(corpus, tmp_path):
    model, data = corpus / "models/kws_dscnn_int8.tflite", corpus / "datasets/fsdd_mfcc.npz"
    out = tmp_path / "digits.tflite"
    report = run_json("train", model, data, "--classes", 10, "--epochs", 5, "-o", out)
    x, y = circlet.load_data(data).test
    x = steps_of(x.astype(np.float32), circlet.load(model).inputs[0])
    accuracy = (run_litert(out, [x], reference=False)[0].argmax(1) == y).mean()
    assert accuracy >= 0.94
    assert abs(accuracy - report["after"]["accuracy"]) <= 0.01

    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter, answers = micro.Interpreter.from_file(str(out)), []
    for sample in x:
        interpreter.set_input(sample[None], 0)
        interpreter.invoke()
        answers.append(interpreter.get_output(0).argmax())
    assert (np.array(answers) == y).mean() >= 0.94


def test_the_head_of_a_mobilenet_trains_on_floats_in_128_kib(isa, corpus):
    model = circlet.load(corpus / "models/vww_mobilenet_int8.tflite")
    x, y = np.random.default_rng(0).uniform(size=(4, 96, 96, 3)), np.arange(4) % 2
    trainer = circlet.Trainer(model, trainable="last:1", memory="128KiB")
    assert_close(trainer.step(x, y), circlet.Trainer(model, trainable="last:1").step(x, y))
    assert held_bytes(trainer) <= 128 * 1024
