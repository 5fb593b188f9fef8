"""Quantized inference, against LiteRT's reference kernels."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.analysis.layers import model_of
from circlet.ir import Graph, Node, Quantization, Tensor
from circlet.ops.reference import evaluate
from circlet.passes.expansion import expand
from support.arm.marks import on_every_isa, on_every_isa_and_neondot
from support.cases.int8 import INT8_CASES
from support.corpus import INT8_MODELS
from support.net import cnn
from support.oracles import run_litert
from support.quantized import FORMS, quantize, random_steps


def assert_within_steps(actual, expected, steps):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.abs(actual.astype(float) - expected).max() <= steps


@on_every_isa
@pytest.mark.parametrize("name", INT8_CASES)
def test_kernels_and_numpy_match_litert(isa, name, tmp_path):
    build, steps = INT8_CASES[name]
    for form in FORMS:
        model = quantize(build(), *form)
        circlet.save(model, tmp_path / "a.tflite")
        (x,) = random_steps(model.inputs, 5)
        (expected,) = run_litert(tmp_path / "a.tflite", [x])
        assert len(np.unique(expected)) > 10
        for threads, samples in ((1, 5), (3, 1)):
            (actual,) = circlet.Session(model, threads).run(x[:samples])
            assert_within_steps(actual, expected[:samples], steps)
    graph = expand(model.graph)
    assert_within_steps(evaluate(graph, {graph.inputs[0]: x[:1]})[0], expected[:1], steps)


@on_every_isa_and_neondot
@pytest.mark.parametrize("op", ["CONV_2D", "FULLY_CONNECTED"])
@pytest.mark.parametrize("scales", [(0.5, 0.125, 1), (0.03713, 1.234e-6, 0.31), (1, 1, 0.3)])
def test_sums_next_to_a_tie_round_as_in_litert(isa, op, scales, tmp_path):
    count, rng = 500, np.random.default_rng(0)
    x, weights, out = (Quantization(np.float32([scale]), np.int64([0])) for scale in scales)
    ties = (rng.integers(-100, 100, count) + 0.5) * scales[2] / (scales[0] * scales[1])
    bias = (np.rint(ties) + rng.integers(-20, 20, count)).astype(np.int32)
    ones, int8 = (1,) * (3 if op == "CONV_2D" else 1), np.dtype(np.int8)
    inputs = (
        Tensor("x", (1, *ones), int8, quantization=x),
        Tensor("w", (count, *ones), int8, np.zeros((count, *ones), int8), quantization=weights),
        Tensor(
            "b", (count,), bias.dtype, bias, quantization=replace(x, scale=x.scale * weights.scale)
        ),
    )
    window = dict.fromkeys(("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"), 1)
    node = Node(op, inputs, (Tensor("y", (*ones, count), int8, quantization=out),), window)
    model, zeros = model_of(Graph(inputs[:1], node.outputs, (node,))), np.zeros((1, *ones), int8)
    circlet.save(model, tmp_path / "a.tflite")
    expected = run_litert(tmp_path / "a.tflite", [zeros])[0]
    session = circlet.Session(model, 1)
    for samples in (1, 8):  # for so many the filters are packed
        (actual,) = session.run(zeros.repeat(samples, 0))
        assert_within_steps(actual, expected.repeat(samples, 0), 0)


@on_every_isa
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("is_only_reader", [True, False])
def test_floats_are_quantized_as_litert_does(isa, dtype, is_only_reader, tmp_path):
    scales = Quantization(np.float32([0.0371]), np.int64([77]))
    x, steps = Tensor("x", (1, 1201)), Tensor("q", (1, 1201), np.dtype(dtype), quantization=scales)
    outputs = (steps,) if is_only_reader else (steps, x)
    model = model_of(Graph((x,), outputs, (Node("QUANTIZE", (x,), (steps,)),)))
    circlet.save(model, tmp_path / "a.tflite")
    values = (np.arange(-600, 601) * scales.scale / 2).astype(np.float32)[None]
    expected = run_litert(tmp_path / "a.tflite", [values])[0]
    assert_within_steps(circlet.Session(model).run(values)[0], expected, 0)
    takes_steps = model_of(Graph((steps,), (steps,), ()))
    for given in (values, values.astype(float), expected, expected):
        assert_within_steps(circlet.Session(takes_steps).run(given)[0], expected, 0)


def test_inputs_that_could_be_misread_are_refused():
    session = circlet.Session(quantize(cnn()))
    with pytest.raises(circlet.DataError, match=r"is uint8, but takes real values .* or int8"):
        session.run(np.zeros((1, 6, 5, 3), np.uint8))
    with pytest.raises(circlet.DataError, match="NaN in row 1"):
        session.run(np.stack([np.zeros((6, 5, 3)), np.full((6, 5, 3), np.nan)]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": np.dtype(np.int16)}, "or zero point"),
        ({"dtype": np.dtype(np.uint16)}, "on uint16"),
        ({"quantization": Quantization(np.float32([0]), np.int64([0]))}, "impossible scale"),
        ({"quantization": Quantization(np.float32([np.nan]), np.int64([0]))}, "impossible scale"),
        ({"quantization": Quantization(np.float32([1]), np.int64([300]))}, "or zero point"),
    ],
)
def test_other_schemes_load_and_save_and_say_why_they_do_not_run(change, message, tmp_path):
    graph = quantize(cnn()).graph
    changed = {t: replace(t, **change) for t in graph.tensors if not t.is_constant}
    circlet.save(model_of(graph.with_tensors(changed)), tmp_path / "a.tflite")
    model = circlet.load(tmp_path / "a.tflite")
    circlet.save(model, tmp_path / "b.tflite")
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()
    for start in (circlet.Session, circlet.Trainer):
        with pytest.raises(circlet.UnsupportedError, match=message):
            start(model)


@pytest.mark.parametrize("name", INT8_MODELS)
def test_real_models_match_their_stored_outputs_and_live_litert(isa, corpus, name, tmp_path):
    model = circlet.load(corpus / "models" / name)
    stored = dict(np.load((corpus / "models" / name).with_suffix(".io.npz")))
    ends_in_softmax, sample = "logits" in stored, stored["input_0"]
    assert_within_steps(circlet.Session(model).run(sample)[0], stored["output_0"], ends_in_softmax)
    if ends_in_softmax:
        graph = replace(model.graph, outputs=model.graph.nodes[-1].inputs).pruned()
        model = replace(model, graph=graph, restructured=True)
        assert_within_steps(circlet.Session(model).run(sample)[0], stored["logits"], 0)
    circlet.save(model, tmp_path / name)
    rng = np.random.default_rng(1)
    x = np.stack([rng.permutation(sample.ravel()).reshape(sample.shape[1:]) for _ in range(3)])
    assert_within_steps(circlet.Session(model).run(x)[0], run_litert(tmp_path / name, [x])[0], 0)
