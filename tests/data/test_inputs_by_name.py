"""Arrays that are named after a model's inputs, and inputs that are one number."""

import numpy as np
import pytest

import circlet
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close
from support.streaming import explicit_lstm

A, Y = normal(6, 4), np.arange(6) % 3


def with_setting(folder, shape="", order=1):
    inputs = ", ".join(["float[n,4] a", f"float{shape} gain"][::order])
    text = f"({inputs}) => (float[n,3] p) {{ z = MatMul(a, w) s = Mul(z, gain) p = Softmax(s) }}"
    return write(folder, build(text, w=(4, 3)))


def with_state(folder):
    text = """(float[n,4] audio, float[n,3] state, float rate) => (float[n,3] p, float[n,3] stateN)
        { z = MatMul(audio, w) s = Mul(z, rate) t = Add(s, state) stateN = Tanh(t)
          u = MatMul(stateN, v) p = Softmax(u) }"""
    return write(folder, build(text, w=(4, 3), v=(3, 3)))


def read(folder, model, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return circlet.load_data(folder / "data.npz", model)


@pytest.mark.parametrize(("shape", "order"), [("", 1), ("[1]", 1), ("", -1)])
def test_one_number_holds_for_all_samples(tmp_path, shape, order):
    model = circlet.load(path := with_setting(tmp_path, shape, order))
    gain = np.full((1,) if shape else (), 2, np.float32)
    (expected,) = run_onnxruntime(path, *[A, gain][::order])
    data = read(tmp_path, model, a=A, gain=2.0, y=Y)
    assert_close(circlet.Session(model, 1).run(data.train.x)[0], expected)
    for part in circlet.split(*data.train, 0.5):
        assert [array.shape for array in part.x[::order]] == [(3, 4), ()]
    loss = -np.log(expected[range(6), Y]).mean()
    assert circlet.evaluate(model, *data.train, threads=1)["loss"] == pytest.approx(loss, 1e-5)


@pytest.mark.parametrize("name", ["audio", "x"])
def test_state_may_be_left_out(tmp_path, name):
    model = circlet.load(path := with_state(tmp_path))
    parts = {f"{name}_train": A, "y_train": Y, f"{name}_test": A[:2], "y_test": Y[:2]}
    data = read(tmp_path, model, rate=2.0, **parts)
    expected = run_onnxruntime(path, A, np.zeros((6, 3), "f4"), np.array(2, "f4"))[0]
    session = circlet.Session(model, 1)
    assert_close(session.run(data.train.x)[0], expected)
    assert_close(session.run(data.test.x)[0], expected[:2])


def test_hdf5_holds_one_number(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "data.h5", "w") as file:
        file.update(a=A, gain=2.0, y=Y)
    data = circlet.load_data(tmp_path / "data.h5", circlet.load(with_setting(tmp_path)))
    assert data.train.x[1].tolist() == 2.0


def test_a_missing_input_is_named(tmp_path):
    with pytest.raises(circlet.DataError, match="no array for the model's input 'rate'"):
        read(tmp_path, circlet.load(with_state(tmp_path)), audio=A, y=Y)
    model = circlet.load(explicit_lstm(tmp_path / "lstm.onnx"))
    with pytest.raises(circlet.DataError, match=r"input 'b' .* all of its state, or none"):
        read(tmp_path, model, x=A, a=np.zeros((1, 6, 5)), y=Y)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_finetune_takes_one_number(tmp_path, order):
    path, x = with_setting(tmp_path, order=order), normal(90, 4)
    np.savez(tmp_path / "data.npz", a=x, gain=2.0, y=x[:, :3].argmax(1))
    circlet.finetune(path, tmp_path / "data.npz", output=tmp_path / "out.onnx", threads=1)
    (scores,) = run_onnxruntime(tmp_path / "out.onnx", *[x, np.array(2, "f4")][::order])
    assert np.mean(scores.argmax(1) == x[:, :3].argmax(1)) > 0.9
