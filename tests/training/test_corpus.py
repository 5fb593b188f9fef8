"""Real models."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from support.command import run_json
from support.corpus import FLOAT_MODELS, load_with_io, recorded_models
from support.onert import run_onert
from support.oracles import Float64Model, assert_close, run_litert


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_stored_outputs_and_logits(corpus, name, isa):
    model, stored = load_with_io(corpus, name)
    keys = [f"output_{index}" for index in range(len(model.outputs))]
    if "logits" in stored:
        outputs = (*model.outputs, model.graph.nodes[-1].inputs[0])
        model = replace(model, graph=replace(model.graph, outputs=outputs))
        keys.append("logits")
    for key, actual in zip(keys, circlet.Session(model).run(stored["input_0"]), strict=True):
        assert_close(actual, stored.get(f"{key}_float", stored[key]), 1e-4)


@pytest.mark.parametrize("samples", [1, 7])
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_trains_and_runs_in_its_own_runtime(corpus, name, samples, tmp_path):
    model, stored = load_with_io(corpus, name)
    rng = np.random.default_rng(0)
    sample = stored["input_0"]
    x = (sample * rng.uniform(0.5, 1, (samples, *sample.shape[1:]))).astype(np.float32)
    outputs = circlet.Session(model).run(x)
    y = [output.argmin(1) if "logits" in stored else output / 2 for output in outputs]
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(1e-5), batch_size=samples)
    losses = [trainer.step(x, y) for _ in range(4)]
    assert losses[-1] < losses[0]

    path = tmp_path / name
    circlet.save(trainer.model, path)
    saved = circlet.load(path)
    assert path.read_bytes() != (corpus / "models" / name).read_bytes()
    assert [t.dtype for t in saved.parameters.values()] == [
        t.dtype for t in model.parameters.values()
    ]
    if "hybrid" in name:
        return  # LiteRT rounds its activations; test_spoken_digits compares accuracies instead
    if name.endswith(".circle"):
        expected = run_onert(path, [x[:1]], [tensor.shape for tensor in model.outputs])
    else:
        expected = run_litert(path, [x[:1]])
    for actual, wanted in zip(circlet.Session(saved).run(x[:1]), expected, strict=True):
        assert_close(actual, wanted, 1e-4)


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_gradients_match_float64(corpus, name):
    model, stored = load_with_io(corpus, name)
    if "logits" in stored:
        model = replace(model, graph=replace(model.graph, outputs=model.graph.nodes[-1].inputs))
    rng = np.random.default_rng(0)
    cotangents = [rng.normal(size=tensor.shape).astype(np.float32) for tensor in model.outputs]
    expected = Float64Model(model).vjp([stored["input_0"]], cotangents)
    for key, actual in circlet.vjp(model, [stored["input_0"]], cotangents, list(expected)).items():
        assert_close(actual, expected[key], 1e-4)


def test_every_file_survives_a_save_and_a_change_of_format(corpus, tmp_path):
    paths = [corpus / name for name in recorded_models(".tflite", ".circle")]
    assert len(paths) > 40
    for path in paths:
        model = circlet.load(path)
        circlet.save(model, tmp_path / path.name)
        is_corrected = path.name == "person_detect_int8.tflite"
        assert ((tmp_path / path.name).read_bytes() != path.read_bytes()) == is_corrected
        if path.suffix == ".tflite":
            circlet.save(model, tmp_path / "between.circle")
            circlet.save(circlet.load(tmp_path / "between.circle"), tmp_path / "back.tflite")
            with np.load(path.with_suffix(".io.npz")) as stored:
                actual = run_litert(tmp_path / "back.tflite", [stored["input_0"]])[0]
                assert_close(actual, stored["output_0"], 1e-5)


def test_spoken_digits(corpus, tmp_path):
    model, data = corpus / "models/kws_dscnn_hybrid.tflite", corpus / "datasets/fsdd_mfcc.npz"
    out = tmp_path / "digits.tflite"
    report = run_json("train", model, data, "--classes", 10, "--epochs", 5, "-o", out)
    x, y = circlet.load_data(data).test
    accuracy = (run_litert(out, [x], reference=False)[0].argmax(1) == y).mean()
    assert accuracy >= 0.95
    assert abs(accuracy - report["after"]["accuracy"]) <= 0.01


def test_two_branches_gives_the_true_loss(corpus):
    model = circlet.load(corpus / "onert/two_branches.circle")
    x, y = np.ones(model.inputs[0].shape), np.zeros(model.outputs[0].shape)
    assert circlet.Trainer(model, batch_size=1).step(x, y) == pytest.approx(3.192255, rel=1e-6)
