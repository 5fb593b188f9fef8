"""replace_head on ONNX models, checked in onnxruntime."""

import numpy as np
import onnx
import pytest

import circlet
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close, run_litert

FEATURES = "c = Conv(x, filters) p = GlobalAveragePool(c) f = Flatten(p)"
HEADS = {
    "gemm": (f"{FEATURES} y = Gemm <transB = 1> (f, w, b)", {"w": (3, 4), "b": (3,)}),
    "matmul_add": (
        f"{FEATURES} m = MatMul(f, w) a = Add(b, m) y = Sigmoid(a)",
        {"w": (4, 3), "b": (1, 3)},
    ),
    "rearranged_weights": (
        f"{FEATURES} flat = Reshape(w, matrix) t = Transpose(flat) y = MatMul(f, t)",
        {"w": (3, 2, 2), "matrix": [3, 4]},
    ),
    "conv_and_baked_reshape": (
        "c = Conv(x, filters) h = Conv(c, w, b) r = Relu(h) p = GlobalAveragePool(r) "
        "y = Reshape(p, target)",
        {"w": (3, 4, 1, 1), "b": (3,), "target": [-1, 3]},
    ),
    "computed_reshape": (
        "c = Conv(x, filters) h = Conv(c, w) p = GlobalMaxPool(h) n = Shape <end = 1> (p) "
        "target = Concat <axis = 0> (n, three) y = Reshape(p, target)",
        {"w": (3, 4, 1, 1), "three": [3]},
    ),
    "scaled_gemm": (
        f"{FEATURES} y = Gemm <beta = 2.0> (f, w, b)",
        {"w": (4, 3), "b": (3,)},
    ),
    "log_softmax": (f"{FEATURES} m = Gemm(f, w, b) y = LogSoftmax(m)", {"w": (4, 3), "b": (3,)}),
    "pools_with_padding_and_dilation": (
        "c = Conv(x, filters) h = Conv(c, w, b) "
        "a = AveragePool <kernel_shape = [2, 2], pads = [1, 1, 0, 0]> (h) "
        "p = MaxPool <kernel_shape = [2, 2], dilations = [2, 2]> (a) y = Flatten(p)",
        {"w": (3, 4, 1, 1), "b": (3,)},
    ),
    "channels_last_then_mean": (
        "c = Conv(x, filters) h = Conv(c, w, b) t = Transpose <perm = [0, 2, 3, 1]> (h) "
        "k = Clip(t, low, high) y = ReduceSum <keepdims = 0> (k, axes)",
        {
            "w": (3, 4, 1, 1),
            "b": (3,),
            "low": np.float32(-9),
            "high": np.float32(9),
            "axes": [1, 2],
        },
    ),
}
X = normal(6, 2, 5, 5)


def load(tmp_path, nodes, weights):
    text = f"(float[N, 2, 5, 5] x) => (float[N, 3] y) {{ {nodes} }}"
    proto = onnx.shape_inference.infer_shapes(build(text, filters=(4, 2, 3, 3), **weights))
    return circlet.load(write(tmp_path, proto))


def saved_outputs(model, tmp_path):
    circlet.save(model, tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    return run_onnxruntime(tmp_path / "out.onnx", X)[0]


@pytest.fixture(params=HEADS)
def model(request, tmp_path):
    return load(tmp_path, *HEADS[request.param])


def stepped(model, classes):
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.SGD(0.01))
    trainer.step(X, normal(6, classes))
    return trainer.model


def test_a_new_head_starts_level_and_trains(model, tmp_path):
    fresh = circlet.replace_head(model, classes=5)
    assert list(fresh.parameters) == list(model.parameters)
    start = saved_outputs(fresh, tmp_path)
    assert start.shape == (6, 5)
    assert np.ptp(start) == 0
    tuned = stepped(fresh, 5)
    outputs = saved_outputs(tuned, tmp_path)
    assert np.ptp(outputs) > 0
    assert_close(circlet.Session(tuned).run(X)[0], outputs)


@pytest.mark.parametrize("model", [name for name in HEADS if "softmax" not in name], indirect=True)
def test_keep_leaves_the_trained_classes_as_they_were(model, tmp_path):
    tuned = stepped(model, 3)
    wider = circlet.replace_head(tuned, classes=4, keep=True)
    assert_close(saved_outputs(wider, tmp_path)[:, :3], circlet.Session(tuned).run(X)[0])
    with pytest.raises(circlet.SettingsError, match="cannot keep"):
        circlet.replace_head(model, classes=2, keep=True)


@pytest.mark.parametrize("optimized", [False, True])
def test_a_converted_model_gets_the_same_head(model, optimized, tmp_path):
    circlet.save(circlet.optimize(model) if optimized else model, tmp_path / "old.tflite")
    converted = circlet.replace_head(circlet.load(tmp_path / "old.tflite"), classes=5, keep=True)
    circlet.save(converted, tmp_path / "new.tflite")
    expected = saved_outputs(circlet.replace_head(model, classes=5, keep=True), tmp_path)
    assert_close(run_litert(tmp_path / "new.tflite", [X])[0], expected)


@pytest.mark.parametrize("old_classes", [1, 3])
def test_a_segmenter_keeps_its_classes_first_in_both_formats(old_classes, tmp_path):
    text = f"""(float[N, 2, 5, 5] x) => (float[N, {old_classes}, 3, 3] y)
        {{ c = Conv(x, filters) r = Relu(c) y = Conv(r, w, b) }}"""
    proto = build(text, filters=(4, 2, 3, 3), w=(old_classes, 4, 1, 1), b=(old_classes,))
    model = circlet.load(write(tmp_path, proto))
    expected = saved_outputs(circlet.replace_head(model, classes=7, keep=True), tmp_path)
    assert expected.shape == (6, 7, 3, 3)
    circlet.save(model, tmp_path / "old.tflite")
    converted = circlet.replace_head(circlet.load(tmp_path / "old.tflite"), classes=7, keep=True)
    circlet.save(converted, tmp_path / "new.tflite")
    assert_close(run_litert(tmp_path / "new.tflite", [X])[0], expected)


@pytest.mark.parametrize(
    ("nodes", "weights", "message"),
    [
        ("h = Conv(x, w) p = GlobalMaxPool(h) y = Flatten(p)", {"w": (3, 2, 2, 2)}, "CONV_2D 'h"),
        (
            f"{FEATURES} m = MatMul(f, v) h = MatMul(m, w) y = MatMul(h, w)",
            {"v": (4, 3), "w": (3, 3)},
            "shares its weight 'w'",
        ),
        (
            f"{FEATURES} m = MatMul(f, w) n = MatMul(f, v) y = Add(m, n)",
            {"v": (4, 3), "w": (4, 3)},
            "ADD 'y'",
        ),
        (f"{FEATURES} m = MatMul(f, w) y = Mul(m, m)", {"w": (4, 3)}, "MUL 'y'"),
        (f"{FEATURES} m = MatMul(f, w) y = Relu(m)", {"w": (4, 3)}, "ReLU and no bias"),
    ],
)
def test_heads_that_cannot_be_replaced(tmp_path, nodes, weights, message):
    with pytest.raises(circlet.UnsupportedError, match=message):
        circlet.replace_head(load(tmp_path, nodes, weights), classes=5)
