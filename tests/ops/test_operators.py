"""Every check on every case of the operator table."""

import functools

import numpy as np
import pytest

import circlet
from circlet.formats.circle.schema import OPERATOR_CODES
from circlet.ops import COMPOSITES
from circlet.training.select.selection import real_constants
from support.arm.marks import on_every_isa
from support.cases import CASES
from support.oracles import Float64Model, assert_close, run_litert, slope_along

each_case = pytest.mark.parametrize("case", CASES, ids=str)


def differentiable_constants(case, model):
    has_only_settings = case.op in ("PADV2", "RANGE", "NON_MAX_SUPPRESSION_V5")
    return [] if has_only_settings else list(real_constants(model))


def real(arrays):
    return [array for array in arrays if array.dtype.kind == "f"]


def cotangents_for(outputs):
    rng = np.random.default_rng(1)
    return [rng.normal(size=output.shape).astype(np.float32) for output in real(outputs)]


def test_every_operator_has_a_case():
    tested_apart = {
        "CANDIDATES",
        "CHECK",
        "QUANTIZE",
        "DYNAMIC_QUANTIZE",
        "NEXT_STATE",
        "SCAN",
        "ONNX_NON_MAX_SUPPRESSION",
    }
    assert {case.op for case in CASES} == set(COMPOSITES) - tested_apart


@each_case
def test_numpy_meaning_matches_the_oracle(case, tmp_path):
    model = case.model()
    inputs = case.batch(model, 1)
    if case.oracle:
        expected = case.oracle(model, inputs)
    else:
        circlet.save(model, tmp_path / "case.tflite")
        expected = run_litert(tmp_path / "case.tflite", inputs)
    for actual, wanted in zip(Float64Model(model).run(inputs), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("case", [case for case in CASES if real(case.model().outputs)], ids=str)
def test_gradient_rules_match_finite_differences(case):
    model = case.model()
    exact = Float64Model(model, differentiable_constants(case, model))
    inputs = case.batch(model, 1)
    cotangents = cotangents_for(exact.run(inputs))
    values = dict(zip([t.name for t in model.inputs], inputs, strict=True)) | exact.weights
    rng = np.random.default_rng(2)

    for name, gradient in exact.vjp(inputs, cotangents).items():

        def objective(value, name=name):
            moved = values | {name: value}
            exact.weights = {key: moved[key] for key in exact.weights}
            outputs = exact.run([moved[tensor.name] for tensor in model.inputs])
            return sum(np.vdot(o, c) for o, c in zip(real(outputs), cotangents, strict=True))

        # The step is small, so that it crosses no kink of a ReLU or maximum.
        for direction in rng.normal(size=(2, *values[name].shape)):
            slope = slope_along(objective, values[name], direction, step=2e-8)
            assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-5, abs=1e-5), name


@functools.lru_cache(maxsize=1)
def exact_results(case, groups):
    """The instruction sets of one case follow each other, and share these."""
    model = case.model()
    exact = Float64Model(model, differentiable_constants(case, model))
    inputs = case.batch(model, groups)
    expected = exact.run(inputs)
    cotangents = cotangents_for(expected)
    gradients = exact.vjp(inputs, cotangents) if cotangents else {}
    return model, inputs, expected, cotangents, gradients


@on_every_isa
@each_case
@pytest.mark.parametrize(("groups", "threads"), [(1, 3), (5, 2)])
def test_kernels_match_numpy(case, isa, groups, threads):
    model, inputs, expected, cotangents, gradients = exact_results(case, groups)
    for actual, wanted in zip(circlet.Session(model, threads).run(*inputs), expected, strict=True):
        assert_close(actual, wanted)

    if not cotangents:
        return
    for name, actual in circlet.vjp(model, inputs, cotangents, list(gradients), threads).items():
        assert_close(actual, gradients[name])


@each_case
@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
def test_survives_a_file(case, suffix, tmp_path):
    model = case.model()
    circlet.save(model, tmp_path / f"case{suffix}")
    loaded = circlet.load(tmp_path / f"case{suffix}")
    parameters = list(model.parameters)
    if OPERATOR_CODES.get(case.op, -99) >= (0 if suffix == ".tflite" else -9):
        assert [node.op for node in loaded.graph.nodes] == [node.op for node in model.graph.nodes]
    else:  # spelled out, a scale of one value is a scalar like any other
        parameters = [name for name in parameters if model.parameters[name].size > 1]
    assert list(loaded.parameters) == parameters
    inputs = case.batch(model, 1)
    # Options are stored as float32.
    assert_close(Float64Model(loaded).run(inputs)[0], Float64Model(model).run(inputs)[0], 1e-7)
