"""Graphs in float16, as onnxruntime's converter makes them."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import circlet
from support.onnx_cases import CASES
from support.onnx_models import (
    assert_runs_trains_and_saves,
    build,
    classifier,
    initializers,
    normal,
    run_onnxruntime,
    text_model,
    with_initializers,
    write,
)
from support.oracles import assert_close

FLOAT16_STEPS = 4 * float(np.finfo(np.float16).eps)
"""onnxruntime rounds some values on the way, and the result."""


def halved(proto, keep_io_types=True):
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    return convert_float_to_float16(copy, keep_io_types=keep_io_types, disable_shape_infer=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_layer_is_its_float32_self_on_rounded_weights(name, tmp_path):
    case = CASES[name]
    half, x = halved(case.proto()), normal(*case.shape)
    stored = {name: v for name, v in initializers(half).items() if v.dtype == np.float16}
    model = circlet.load(write(tmp_path, half))
    assert set(model.parameters) == set(case.trained)
    expected = run_onnxruntime(with_initializers(case.proto(), stored), x)[0]
    assert_close(circlet.Session(model, threads=1).run(x)[0], expected)


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_it_trains_and_is_saved_as_float16(keep_io_types, tmp_path):
    path = write(tmp_path, halved(classifier(), keep_io_types))
    x = normal(6, 4).astype(np.float32 if keep_io_types else np.float16)
    assert_runs_trains_and_saves(path, [x], {"w", "b", "scale", "shift"}, tolerance=FLOAT16_STEPS)


def test_tables_train(tmp_path):
    path, ids = write(tmp_path, halved(text_model())), np.arange(12).reshape(3, 4) % 11
    trained = {"table", "position_table", "w", "r"}
    assert_runs_trains_and_saves(path, [ids], trained, tolerance=FLOAT16_STEPS)


@pytest.mark.parametrize(
    "head", ["y = Gemm <transB = 1> (h, v, b)", "t = Transpose(v) m = MatMul(h, t) y = Add(m, b)"]
)
def test_a_new_head_has_the_graphs_type(head, tmp_path):
    text = f"(float[N, 4] x) => (float[N, 3] y) {{ g = MatMul(x, w) h = Tanh(g) {head} }}"
    proto = halved(build(text, w=(4, 6), v=(3, 6), b=(3,)))
    model = circlet.replace_head(circlet.load(write(tmp_path, proto)), 5)
    circlet.save(model, path := tmp_path / "head.onnx")
    assert_runs_trains_and_saves(path, [normal(6, 4)], {"w", "v", "b"}, tolerance=FLOAT16_STEPS)


def test_a_head_is_added_to_float16_features(tmp_path):
    proto = build("(float[N, 4] x) => (float[N, 6] y) { y = MatMul(x, w) }", w=(4, 6))
    model = circlet.add_head(circlet.load(write(tmp_path, halved(proto, False))), 3)
    circlet.save(model, path := tmp_path / "head.onnx")
    trained, x = {"w", "head/weights", "head/bias"}, normal(6, 4).astype(np.float16)
    assert_runs_trains_and_saves(path, [x], trained, tolerance=FLOAT16_STEPS)


def test_pytorchs_group_norm_trains_only_its_own_scale_and_shift(tmp_path):
    text = """(float[N, 4, 3] x) => (float[N, 4, 3] y) {
        groups = Reshape(x, grouped) n = InstanceNormalization(groups, ones, zeros)
        back = Reshape(n, whole) m = Mul(back, scale) y = Add(m, shift)
    }"""
    neutral = {"ones": np.ones(2, np.float32), "zeros": np.zeros(2, np.float32)}
    proto = build(text, scale=(4, 1), shift=(4, 1), grouped=[0, 2, 6], whole=[0, 4, 3], **neutral)
    path, x = write(tmp_path, halved(proto)), normal(6, 4, 3)
    assert_runs_trains_and_saves(path, [x], {"scale", "shift"}, tolerance=FLOAT16_STEPS)


def test_a_large_filled_tensor(tmp_path):
    text = """(float16[300, 300] x) => (float16[300, 300] y) {
        shape = Shape(x) twos = ConstantOfShape <value = float16[1] {16384}> (shape)
        y = Mul(x, twos)
    }"""
    proto, x = build(text), normal(300, 300).astype(np.float16)
    y = circlet.Session(circlet.load(write(tmp_path, proto)), threads=1).run(x)[0]
    np.testing.assert_array_equal(y, run_onnxruntime(proto, x)[0])
