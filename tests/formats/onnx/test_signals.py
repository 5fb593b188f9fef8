"""Fourier transforms and grid sampling, against onnxruntime."""

import itertools

import numpy as np
import pytest

import circlet
from support.onnx_models import assert_runs_trains_and_saves, build, normal, run_onnxruntime, write
from support.oracles import assert_close, run_litert, slope_along

SAMPLINGS = list(
    itertools.product(["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [0, 1])
)


def one_node(call, shapes, rank, opset=17, **constants):
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    text = f"({inputs}) => (float[{', '.join('?' * rank)}] y) {{ y = {call} }}"
    return build(text, opset, **constants)


def assert_agrees(folder, proto, *inputs):
    model = circlet.load(write(folder, proto))
    ours = circlet.Session(model, threads=1).run(*inputs)[0]
    assert_close(ours, run_onnxruntime(proto, *inputs)[0], tolerance=1e-4)
    return model


@pytest.mark.parametrize(
    ("call", "shape", "opset"),
    [
        ("DFT(x)", (2, 2, 1), 17),
        ("DFT <onesided = 1> (x)", (2, 100, 1), 17),
        ("DFT <axis = 2> (x, n)", (2, 3, 5, 2), 17),
        ("DFT <inverse = 1> (x, n)", (2, 12, 3, 2), 17),
        ("DFT <inverse = 1> (x)", (2, 3, 6, 1), 20),
        ("DFT <inverse = 1, onesided = 1> (x, n)", (2, 5, 2), 20),
        ("DFT <inverse = 1, onesided = 1> (x)", (2, 5, 2), 20),
    ],
)
def test_dft(call, shape, opset, tmp_path):
    proto = one_node(call, {"x": shape}, len(shape), opset, n=np.int64(9))
    assert_agrees(tmp_path, proto, normal(*shape))


@pytest.mark.parametrize(
    "call", ["STFT(x, step, window)", 'STFT <onesided = 0> (x, step, "", length)']
)
def test_stft(call, tmp_path):
    constants = {"step": np.int64(7), "length": np.int64(20), "window": (20,)}
    assert_agrees(tmp_path, one_node(call, {"x": (2, 64, 1)}, 4, **constants), normal(2, 64, 1))


def front_end(length):
    return build(
        """(float[N, 96, 1] x) => (float[N, ?, 3] y) {
            window = HannWindow(length)
            spectrum = STFT(x, step, window, length)
            power = ReduceSumSquare <axes = [3], keepdims = 0> (spectrum)
            filters = MelWeightMatrix(bands, length, rate, low, high)
            mels = MatMul(power, filters)
            y = MatMul(mels, w)
        }""",
        length=np.int64(length),
        step=np.int64(16),
        bands=np.int64(6),
        rate=np.int64(8000),
        low=np.float32(20),
        high=np.float32(4000),
        w=(6, 3),
    )


def test_a_mel_front_end_stays_fixed_while_its_head_trains(tmp_path):
    path = write(tmp_path, front_end(40))
    assert_runs_trains_and_saves(path, [normal(4, 96, 1) / 4], ["w"])


def test_only_lengths_that_litert_takes_are_converted(tmp_path):
    x, path = normal(1, 96, 1), tmp_path / "model.tflite"
    circlet.save(circlet.load(write(tmp_path, front_end(32))), path)
    assert_close(run_litert(path, [x])[0], run_onnxruntime(front_end(32), x)[0])
    with pytest.raises(circlet.UnsupportedError, match="only powers of two"):
        circlet.save(circlet.load(write(tmp_path, front_end(40))), path)


def sampler(mode, padding, align_corners):
    options = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {align_corners}'
    shapes = {"x": (2, 3, 4, 5), "grid": (2, 6, 7, 2)}
    return one_node(f"GridSample <{options}> (x, grid)", shapes, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "padding", "align_corners"), SAMPLINGS)
def test_grid_sample(mode, padding, align_corners, tmp_path):
    proto = sampler(mode, padding, align_corners)
    assert_agrees(tmp_path, proto, normal(2, 3, 4, 5), 1.5 * normal(2, 6, 7, 2))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_gradients_reach_the_image_and_the_grid(padding, tmp_path):
    proto, point = sampler("bilinear", padding, 0), [normal(2, 3, 4, 5), normal(2, 6, 7, 2)]
    model, cotangent = circlet.load(write(tmp_path, proto)), normal(2, 3, 6, 7)
    gradients = circlet.vjp(model, point, [cotangent], wrt=["x", "grid"])
    for index, gradient in enumerate(gradients.values()):

        def objective(values, index=index):
            inputs = [*point[:index], values, *point[index + 1 :]]
            return np.sum(run_onnxruntime(proto, *inputs)[0] * cotangent, dtype=np.float64)

        slope = slope_along(objective, point[index], np.sign(gradient), step=1e-4)
        assert_close(np.abs(gradient).sum(), slope, tolerance=2e-3)


def test_litert_runs_a_converted_grid_sample(tmp_path):
    proto, inputs = sampler("bilinear", "reflection", 1), [normal(2, 3, 4, 5), normal(2, 6, 7, 2)]
    circlet.save(circlet.load(write(tmp_path, proto)), tmp_path / "model.tflite")
    expected = run_onnxruntime(proto, *inputs)[0]
    assert_close(run_litert(tmp_path / "model.tflite", inputs)[0], expected)
