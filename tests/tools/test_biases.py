"""Dense layers get back the zero biases that the converter left out, and no others."""

import logging

import numpy as np
import pytest

import circlet
from circlet.formats.one.circle_plus import stored_settings
from circlet.tools.biases import with_restored_biases
from support.circle_files import NARROW, add_extras, edited_file, narrow_file, record, unpack
from support.net import Net, random_batch
from support.oracles import assert_close, litert, run_litert
from support.quantized import FORMS, quantize, random_steps, reals_of, steps_of
from support.signatures import add_features_signature

HIDDEN, HEAD = "fully_connected0/bias", "fully_connected1/bias"


def bare_mlp(**head):
    net = Net()
    hidden = net.dense(net.input(1, 6), 9, bias=False, activation="RELU")
    return net.model(net.dense(hidden, 4, bias=False, **head))


def reloaded(model, path):
    circlet.save(model, path)
    return circlet.load(path)


@pytest.fixture
def bare(tmp_path):
    return reloaded(bare_mlp(), tmp_path / "bare.tflite")


@pytest.fixture
def data():
    x = np.random.default_rng(0).normal(size=(64, 6)).astype(np.float32)
    return x, x[:, :4] + 3


@pytest.mark.parametrize("reference", [True, False])
@pytest.mark.parametrize("kind", NARROW)
def test_a_layer_with_narrow_weights_computes_the_same(kind, reference, tmp_path):
    old, new = tmp_path / "old.tflite", tmp_path / "new.tflite"
    restored, names = with_restored_biases(narrow_file(kind, old))
    assert len(names) == 1
    assert names[0] in reloaded(restored, new).parameters
    x = random_batch(restored.inputs, 4)
    assert_close(run_litert(new, x, reference)[0], run_litert(old, x, reference)[0])


@pytest.mark.parametrize("form", FORMS)
def test_a_quantized_layer_computes_the_same_and_learns_its_bias(form, tmp_path, data):
    old, new = tmp_path / "old.tflite", tmp_path / "new.tflite"
    model = reloaded(quantize(bare_mlp(), *form), old)
    restored, names = with_restored_biases(model)
    assert names == [HIDDEN, HEAD]
    circlet.save(restored, new)
    steps = random_steps(model.inputs, 16)
    np.testing.assert_array_equal(run_litert(new, steps), run_litert(old, steps))

    steps = [steps_of(data[0], model.inputs[0])]
    wanted = reals_of(run_litert(old, steps)[0], model.outputs[0]) + 0.3
    options = {"trainable": "last:1@bias", "lr": 0.02, "epochs": 30, "loss": "mse"}
    tuned = circlet.finetune(model, (data[0], wanted), output=new, **options).model
    reached = reals_of(run_litert(new, steps, reference=False)[0], tuned.outputs[0])
    assert np.abs(reached - wanted).mean() < 0.03


def test_the_rest_of_the_file_stays(tmp_path):
    path = edited_file(bare_mlp(), tmp_path / "a.tflite", add_extras)
    circlet.save(with_restored_biases(circlet.load(path))[0], path)
    root = unpack(path)
    assert {e.name: bytes(root.buffers[e.buffer].data) for e in root.metadata} == {
        b"note": b"payload"
    }
    assert litert(path).get_signature_list() == {
        "serve": {"inputs": ["image"], "outputs": ["scores"]}
    }


def test_circle_plus_keeps_its_operators_and_trains_no_new_bias(bare, tmp_path, data):
    model = reloaded(circlet.configure(bare, loss="mse", trainable="last:1"), tmp_path / "a.circle")
    restored, names = with_restored_biases(model)
    assert names == [HIDDEN, HEAD]
    assert stored_settings(reloaded(restored, tmp_path / "b.circle")).trainable_ops == (1,)
    assert list(circlet.finetune(model, data).model.parameters) == list(model.parameters)


def attention(net, x):
    query, key = (net.dense(x, 6, bias=False) for _ in range(2))
    return net.op("BATCH_MATMUL", net.reshape(query, 1, 2, 3), net.reshape(key, 1, 3, 2))


def tied(net, x):
    weights = net.weight(6, 6)
    hidden = net.op("FULLY_CONNECTED", x, weights, None, activation="RELU")
    return net.op("FULLY_CONNECTED", hidden, weights, None)


def spectrum(net, x):
    waves = net.constant(np.cos(np.pi / 64 * np.outer(np.arange(32), np.arange(64) + 0.5)))
    bands = net.op("FULLY_CONNECTED", net.input(1, 64), waves, None, activation="RELU")
    return net.op("ADD", net.dense(bands, 6), x)


BY_DESIGN = {
    "attention": attention,
    "tied": tied,
    "transform": spectrum,
    "normalized": lambda net, x: net.op("L2_NORMALIZATION", net.dense(x, 6, bias=False)),
    "residual": lambda net, x: net.op("ADD", net.dense(x, 6, bias=False), x),
    "factorized": lambda net, x: net.dense(net.dense(x, 2, bias=False), 6),
    "added apart": lambda net, x: net.op("ADD", net.dense(x, 6, bias=False), net.weight(6)),
}


@pytest.mark.parametrize("kind", BY_DESIGN)
def test_a_layer_that_needs_none_gets_none(kind, tmp_path):
    net = Net()
    model = reloaded(net.model(BY_DESIGN[kind](net, net.input(1, 6))), tmp_path / "a.tflite")
    assert with_restored_biases(model) == (model, [])


def test_a_layer_that_another_signature_runs_gets_none(tmp_path):
    def edit(root):
        add_features_signature(root)
        root.subgraphs[1].tensors[root.subgraphs[0].operators[1].inputs[1]].buffer = 0

    model = circlet.load(edited_file(bare_mlp(), tmp_path / "a.tflite", edit), signature="scores")
    assert with_restored_biases(model)[1] == [HEAD]


def test_a_file_keeps_its_memory_plan_unless_it_gets_a_new_head(tmp_path, data):
    def edit(root):
        add_extras(root)
        root.metadata = [record("Metadata", name="OfflineMemoryAllocation", buffer=1)]

    model = circlet.load(edited_file(bare_mlp(), tmp_path / "a.tflite", edit))
    assert with_restored_biases(model) == (model, [])
    labelled = data[0], data[0][:, :3].argmax(1)
    assert HEAD in circlet.finetune(model, labelled, classes=3, lr=0.01).model.parameters


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [(None, {HIDDEN, HEAD}), ("last:1", {HEAD}), ("bias", {HIDDEN, HEAD}), ("c0", set())],
)
def test_finetune_restores_those_that_train_and_says_so(trainable, expected, bare, data, caplog):
    with caplog.at_level(logging.INFO, "circlet"):
        tuned = circlet.finetune(bare, data, trainable=trainable, lr=0.01).model
    assert tuned.parameters.keys() - bare.parameters.keys() == expected
    assert caplog.text.count("zero biases") == bool(expected)


@pytest.mark.parametrize("head", [{}, {"activation": "RELU"}])
def test_a_new_head_gets_one(head, tmp_path, data):
    model = reloaded(bare_mlp(**head), tmp_path / "a.tflite")
    labelled = data[0], data[0][:, :3].argmax(1)
    tuned = circlet.finetune(model, labelled, classes=3, trainable="last:1", lr=0.01).model
    assert tuned.parameters[HEAD].shape == (3,)


def test_a_run_goes_on_with_the_biases_that_it_began_with(bare, data, tmp_path):
    trainer = circlet.Trainer(bare, loss="mse")
    trainer.fit(*data, 1, checkpoint=tmp_path / "without")
    resumed = circlet.finetune(
        bare, data, epochs=2, checkpoint=tmp_path / "without", keep_best=False
    )
    assert list(resumed.model.parameters) == list(bare.parameters)

    options = {"checkpoint": tmp_path / "with", "lr": 0.01, "keep_best": False}
    circlet.finetune(bare, data, epochs=1, trainable="last:1@0.5", **options)
    resumed = circlet.finetune(bare, data, epochs=2, **options)
    assert resumed.model.parameters.keys() - bare.parameters.keys() == {HEAD}
