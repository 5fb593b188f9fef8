"""Real models through the optimizer, judged by LiteRT and onert."""

import numpy as np
import pytest

import circlet
from support.corpus import recorded_models
from support.onert import run_onert, train_onert
from support.optimizing import TO_NHWC, counts
from support.oracles import assert_close, run_litert

TICO = ["llama_block", "mlp", "mobilenet", "plain_cnn", "resnet", "transformer_encoder"]


def tico(corpus, name):
    with np.load(corpus / "tico" / name / "io.npz") as stored:
        return circlet.load(corpus / "tico" / name / "model.circle"), dict(stored)


def saved_optimized(path, folder):
    """Also checks that a second run changes nothing, in memory or from the file."""
    model = circlet.load(path)
    result = circlet.optimize(model)
    result.graph.verify()
    assert circlet.optimize(result) is result
    once, twice = (folder / f"{name}{path.suffix}" for name in ("once", "twice"))
    circlet.save(result, once)
    loaded = circlet.load(once)
    circlet.save(circlet.optimize(loaded), twice)
    assert twice.read_bytes() == once.read_bytes()
    for end in ("inputs", "outputs"):
        for new, old in zip(getattr(loaded, end), getattr(model, end), strict=True):
            assert (new.name, new.shape, new.dtype) == (old.name, old.shape, old.dtype)
            assert new.unknown_axes == old.unknown_axes
            assert repr(new.quantization) == repr(old.quantization)
    return once


@pytest.mark.slow
@pytest.mark.parametrize("name", recorded_models(".tflite"))
def test_litert_gives_the_same_outputs(corpus, name, tmp_path):
    path = corpus / name
    result = saved_optimized(path, tmp_path)
    if path.name == "person_detect_int8.tflite":  # LiteRT takes it only once it is saved
        circlet.save(circlet.load(path), original := tmp_path / "corrected.tflite")
    else:
        original = path
    with np.load(path.with_suffix(".io.npz")) as stored:
        inputs = [stored["input_0"]]
    results = (run_litert(one, inputs) for one in (result, original))
    for actual, wanted in zip(*results, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("name", recorded_models(".circle"))
def test_onert_gives_the_same_outputs(corpus, name, tmp_path):
    path = corpus / name
    result = saved_optimized(path, tmp_path)
    if result.read_bytes() == path.read_bytes():
        return
    model, rng = circlet.load(path), np.random.default_rng(0)
    inputs = [rng.normal(size=tensor.shape).astype(tensor.dtype) for tensor in model.inputs]
    shapes = [tensor.shape for tensor in model.outputs]
    results = (run_onert(one, inputs, shapes) for one in (result, path))
    for actual, wanted in zip(*results, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("name", TICO)
def test_outputs_and_gradients_are_still_pytorchs(corpus, name):
    model, stored = tico(corpus, name)
    result = circlet.optimize(model)
    assert_close(circlet.Session(result).run(stored["input"])[0], stored["output"])
    wrt = result.inputs[0].name
    gradient = circlet.vjp(result, [stored["input"]], [stored["w"]], [wrt])[wrt]
    assert_close(gradient, stored["grad_input"])


@pytest.mark.parametrize(("name", "before"), [("resnet", 13), ("mobilenet", 20)])
def test_transposes_and_batch_norm_are_gone(corpus, name, before):
    model, stored = tico(corpus, name)
    assert counts(model)["TRANSPOSE"] == before
    result = circlet.optimize(model)
    (transpose,) = [node for node in result.graph.nodes if node.op == "TRANSPOSE"]
    assert transpose.operands[0] is result.inputs[0]
    assert not counts(result)["MUL"]
    additions = [node for node in result.graph.nodes if node.op == "ADD"]
    assert not any(tensor.is_constant for node in additions for tensor in node.operands)

    nhwc = circlet.optimize(model, nhwc_inputs=True)
    assert not counts(nhwc)["TRANSPOSE"]
    x = stored["input"].transpose(TO_NHWC)
    assert_close(circlet.Session(nhwc).run(x)[0], stored["output"])


@pytest.mark.parametrize("name", ["resnet", "mobilenet"])
def test_onert_trains_the_nhwc_models(corpus, name, tmp_path):
    path = tmp_path / "nhwc.circle"
    circlet.save(circlet.optimize(tico(corpus, name)[0], nhwc_inputs=True), path)
    model, rng = circlet.load(path), np.random.default_rng(0)
    x, y = (rng.normal(size=t.shape).astype(np.float32) for t in (*model.inputs, *model.outputs))
    rate, batch, mse, mean, sgd, all_operators = 0.01, 1, 1, 1, 1, -1
    losses = train_onert(path, [([x], y)] * 5, (rate, batch, mse, mean, sgd, all_operators))
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.SGD(rate), batch_size=batch)
    np.testing.assert_allclose(losses, [trainer.step(x, y) for _ in range(5)], rtol=1e-4)
    assert losses[-1] < losses[0]


def inner_transposes(model):
    """Those with a layer both before and after them."""
    graph = model.graph
    layers = [node for node in graph.nodes if node.op.endswith(("CONV_2D", "FULLY_CONNECTED"))]
    after_layer = graph.downstream_of(node.output for node in layers)
    layer_inputs = {node.operands[0] for node in layers}
    return [
        node
        for node in graph.nodes
        if node.op == "TRANSPOSE"
        and node.output in after_layer
        and graph.downstream_of([node.output]) & layer_inputs
    ]


def test_transposes_stay_only_at_the_borders(corpus):
    model = circlet.load(corpus / "models/transposes_f32.circle")
    assert inner_transposes(model)
    assert not inner_transposes(circlet.optimize(model))


def test_a_converted_onnx_model_keeps_only_its_inputs_transpose(corpus, tmp_path):
    result = circlet.optimize(circlet.load(corpus / "models/ultraface_slim.onnx"))
    (transpose,) = [node for node in result.graph.nodes if node.op == "TRANSPOSE"]
    assert transpose.operands[0] is result.inputs[0]
    circlet.save(result, tmp_path / "face.tflite")
    with np.load(corpus / "models/ultraface_slim.io.npz") as stored:
        for index, actual in enumerate(run_litert(tmp_path / "face.tflite", [stored["input_0"]])):
            assert_close(actual, stored[f"output_{index}"])
