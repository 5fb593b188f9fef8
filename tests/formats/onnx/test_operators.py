"""Imported layers against onnxruntime: values, gradients, what trains, and the way to TFLite."""

import numpy as np
import pytest

import circlet
from support.onnx_cases import CASES, GATE, GELU_NUMBERS, Case
from support.onnx_models import (
    initializers,
    normal,
    run_onnxruntime,
    with_initializers,
    write,
)
from support.oracles import Float64Model, assert_close, run_litert, slope_along


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def model(case, tmp_path):
    return circlet.load(write(tmp_path, case.proto()))


def test_values_match_onnxruntime(case, model):
    x = normal(*case.shape)
    assert_close(circlet.Session(model).run(x)[0], run_onnxruntime(case.proto(), x)[0])


def test_parameters_are_the_files_own_tensors(case, model):
    stored = initializers(case.proto())
    assert set(model.parameters) == set(case.trained)
    for name, tensor in model.parameters.items():
        np.testing.assert_array_equal(tensor.data, stored[name], strict=True)


def test_gradients_match_finite_differences(case, model):
    """The differences are in float64, of the function that the test above ties to onnxruntime."""
    x, oracle = normal(*case.shape), Float64Model(model)
    cotangent = normal(*model.outputs[0].shape, seed=9)
    gradients = circlet.vjp(model, [x], [cotangent], wrt=["x", *case.trained])
    point = {"x": x.astype(np.float64), **oracle.weights}
    for name, gradient in gradients.items():

        def objective(values, name=name):
            moved = point | {name: values}
            oracle.weights = {weight: moved[weight] for weight in case.trained}
            return np.sum(oracle.run([moved["x"]])[0] * cotangent)

        direction = normal(*point[name].shape, seed=7)
        terms = gradient.reshape(direction.shape) * direction
        slope = slope_along(objective, point[name], direction.astype(np.float64))
        assert_close(terms.sum(), slope, scale=np.abs(terms).sum())


@pytest.mark.parametrize("name", ["conv", "batch_norm", "layer_norm", "gru", "lstm"])
def test_weight_gradients_match_onnxruntimes_own_differences(name, tmp_path):
    proto, x = CASES[name].proto(), normal(*CASES[name].shape)
    model = circlet.load(write(tmp_path, proto))
    cotangent = normal(*model.outputs[0].shape, seed=9)
    for weight, gradient in circlet.vjp(model, [x], [cotangent]).items():

        def objective(values, weight=weight):
            y = run_onnxruntime(with_initializers(proto, {weight: values}), x)[0]
            return np.sum(y * cotangent, dtype=np.float64)

        # A float32 oracle needs a long step, whose curvature sets the tolerance.
        slope = slope_along(objective, initializers(proto)[weight], np.sign(gradient), step=1e-3)
        assert_close(np.abs(gradient).sum(), slope, tolerance=2e-3)


def test_litert_runs_the_translation(case, model, tmp_path):
    x = normal(*case.shape)
    circlet.save(model, tmp_path / "model.tflite")
    assert_close(run_litert(tmp_path / "model.tflite", [x])[0], run_onnxruntime(case.proto(), x)[0])


@pytest.mark.parametrize("name", ["gelu", "gelu_regrouped"])
def test_spelled_out_gelu_becomes_one_operator(name, tmp_path):
    model = circlet.load(write(tmp_path, CASES[name].proto()))
    assert [node.op for node in model.graph.nodes] == ["GELU"]


def test_a_near_miss_of_gelu_keeps_its_own_meaning(tmp_path):
    proto = Case((1, 9), f"{GATE} p = Mul(d, gate) y = Mul(p, half)", {}, GELU_NUMBERS).proto()
    session, x = circlet.Session(circlet.load(write(tmp_path, proto))), normal(1, 9)
    assert_close(session.run(x)[0], run_onnxruntime(proto, x)[0])
