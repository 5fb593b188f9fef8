"""Real ONNX models: their stored outputs, training, and onnxruntime afterwards."""

from importlib import resources

import numpy as np
import onnx
import onnxruntime
import pytest

import circlet
from support.onnx_models import run_onnxruntime
from support.oracles import assert_close, run_litert
from support.qdq_models import SCHEMES, quantized

MODELS = ["mnist_cnn", "ultraface_slim"]


def load(corpus, name):
    model = circlet.load(corpus / "models" / f"{name}.onnx")
    stored = np.load(corpus / "models" / f"{name}.io.npz")
    assert [tensor.name for tensor in model.outputs] == list(stored["output_names"])
    return model, stored["input_0"], [stored[f"output_{i}"] for i in range(len(model.outputs))]


def assert_all_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("name", MODELS)
def test_stored_outputs_natively_and_as_tflite(corpus, name, tmp_path):
    model, x, expected = load(corpus, name)
    assert_all_close(circlet.Session(model).run(x), expected)
    circlet.save(model, tmp_path / "model.tflite")
    assert_all_close(run_litert(tmp_path / "model.tflite", [x]), expected)


@pytest.mark.parametrize("name", MODELS)
def test_trains_and_then_runs_in_onnxruntime(corpus, name, tmp_path):
    model, x, expected = load(corpus, name)
    targets = [output[..., ::-1] for output in expected]
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.Adam(1e-4), batch_size=1)
    losses = [trainer.step([x], targets) for _ in range(5)]
    assert losses[-1] < losses[0]
    circlet.save(trainer.model, tmp_path / "out.onnx")
    results = run_onnxruntime(tmp_path / "out.onnx", x)
    assert_all_close(circlet.Session(trainer.model).run(x), results)


def test_batch_norm_trains_without_its_statistics(corpus):
    model, _, _ = load(corpus, "ultraface_slim")
    assert {name.rpartition(".")[2] for name in model.parameters} == {"weight", "bias"}
    assert sum(tensor.rank == 4 for tensor in model.parameters.values()) == 42
    assert len(model.parameters) == 42 + 17 + 2 * 25


@pytest.fixture(scope="module")
def digits():
    with resources.as_file(resources.files("circlet.demo") / "digits.npz") as path:
        stored = np.load(path)
        images, labels = stored["images"][:, None] / np.float32(16), stored["labels"]
    large = images.repeat(3, 2).repeat(3, 3)
    return np.pad(large, [(0, 0), (0, 0), (2, 2), (2, 2)]), labels


def accuracy_in_onnxruntime(path, images, labels):
    session = onnxruntime.InferenceSession(str(path))
    name = session.get_inputs()[0].name
    guesses = [session.run(None, {name: image[None]})[0].argmax() for image in images]
    return np.mean(guesses == labels)


@pytest.mark.parametrize("new_head", [False, True])
def test_mnist_adapts_to_other_writers(corpus, digits, tmp_path, new_head):
    (images, labels), path = digits, corpus / "models" / "mnist_cnn.onnx"
    assert accuracy_in_onnxruntime(path, images[1200:], labels[1200:]) == pytest.approx(
        0.782, abs=1e-3
    )
    model = circlet.load(path)
    if new_head:
        model = circlet.replace_head(model, classes=12, keep=True)
    trainer = circlet.Trainer(model)
    trainer.fit(images[:1200], labels[:1200], epochs=5)
    circlet.save(trainer.model, tmp_path / "out.onnx")
    accuracy = accuracy_in_onnxruntime(tmp_path / "out.onnx", images[1200:], labels[1200:])
    assert accuracy >= 0.95


def in_qdq_form(corpus, name, x, folder, scheme):
    proto = onnx.load(corpus / "models" / f"{name}.onnx")
    return quantized(
        folder, onnx.version_converter.convert_version(proto, 13), x, **SCHEMES[scheme]
    )


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "uint8_activations", "float_weights"])
@pytest.mark.parametrize("new_head", [False, True])
def test_quantized_mnist_adapts_to_other_writers(corpus, digits, tmp_path, scheme, new_head):
    images, labels = digits
    model = circlet.load(in_qdq_form(corpus, "mnist_cnn", images[:100], tmp_path, scheme))
    if new_head:
        model = circlet.replace_head(model, classes=12, keep=True)
    trainer = circlet.Trainer(model)
    trainer.fit(images[:1200], labels[:1200], epochs=5)
    circlet.save(trainer.model, tmp_path / "out.onnx")
    accuracy = accuracy_in_onnxruntime(tmp_path / "out.onnx", images[1200:], labels[1200:])
    assert accuracy >= 0.95
    reported = trainer.evaluate(images[1200:], labels[1200:])["accuracy"]
    assert accuracy == pytest.approx(reported, abs=0.01)
