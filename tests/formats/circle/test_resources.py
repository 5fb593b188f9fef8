"""Resource variables, as weights and as state."""

import numpy as np
import pytest

import circlet
from circlet.formats import save_stripped
from support import streaming
from support.circle_files import trained, unpack
from support.oracles import assert_close, run_litert
from support.signatures import X, run_signature


def test_variables_train_apart_and_litert_reads_them(tmp_path):
    model = circlet.load(streaming.weights_in_variables(tmp_path / "a.tflite"), signature="infer")
    assert list(model.parameters) == ["w1", "b1", "w2", "b2"]
    trainer = trained(model)
    circlet.save(trainer.model, saved := tmp_path / "b.tflite")
    w1, b1, w2, b2 = trainer.get_weights().values()
    assert not np.allclose(b1, b2)
    assert_close(run_signature(saved, "infer"), np.tanh(X @ w1.T + b1) @ w2.T + b2)
    assert_close(run_signature(saved, "slot"), X)

    # Now that nothing shares its bytes, only the weights change.
    again = trained(circlet.load(saved, signature="infer"))
    circlet.save(again.model, patched := tmp_path / "c.tflite")
    assert patched.stat().st_size == saved.stat().st_size
    assert not any(unpack(patched).buffers[t.buffer].data is not None for t in _main(patched))
    assert_close(run_signature(patched, "infer"), again.predict(X)[0])


def _main(path):
    return unpack(path).subgraphs[0].tensors


@pytest.mark.parametrize("suffix", ["tflite", "circle"])
def test_an_int8_variable_gets_its_new_scale_where_it_is_read(tmp_path, suffix):
    model = circlet.load(streaming.int8_weight_in_a_variable(tmp_path / "a.tflite"))
    trainer = trained(model, lr=5)
    circlet.save(trainer.model, between := tmp_path / f"b.{suffix}")
    circlet.save(circlet.load(between), saved := tmp_path / "c.tflite")
    assert circlet.load(saved).parameters["w"].quantization.scale[0] > 0.011
    assert_close(run_litert(saved, [X])[0], trainer.predict(X)[0])


def test_a_new_head_leaves_its_variables_and_says_so(tmp_path, caplog):
    model = circlet.load(streaming.weights_in_variables(tmp_path / "a.tflite"), signature="infer")
    trainer = trained(circlet.replace_head(model, 2))
    circlet.save(trainer.model, saved := tmp_path / "b.tflite")
    assert "no longer reads the variables" in caplog.text
    assert_close(run_signature(saved, "infer"), trainer.predict(X)[0])


def test_a_skeleton_of_variables_binds(tmp_path):
    path = streaming.weights_in_variables(tmp_path / "a.tflite")
    files = tmp_path / "b.tflite", tmp_path / "b.safetensors"
    save_stripped(circlet.load(path, signature="infer"), *files)
    circlet.save(circlet.load(*files, signature="infer"), saved := tmp_path / "c.tflite")
    for key in ("infer", "slot"):
        assert_close(run_signature(saved, key), run_signature(path, key))


@pytest.mark.parametrize("make", [streaming.recurrent_cell, streaming.int8_delay_line])
def test_state_survives_a_rewrite(tmp_path, make):
    path = make(tmp_path / "a.tflite")
    model = circlet.load(path)
    circlet.save(model, tmp_path / "same.tflite")
    assert (tmp_path / "same.tflite").read_bytes() == path.read_bytes()
    circlet.save(model, tmp_path / "b.circle")
    circlet.save(circlet.load(tmp_path / "b.circle"), saved := tmp_path / "c.tflite")
    x = np.random.default_rng(0).normal(0, 3, (1, 5, 4)).astype(model.inputs[0].dtype)
    assert_close(streaming.call_by_call(saved, x), streaming.call_by_call(path, x))


@pytest.mark.parametrize("make", [streaming.recurrent_cell, streaming.int8_delay_line])
def test_each_sample_starts_from_the_files_first_state(tmp_path, make):
    model = circlet.load(path := make(tmp_path / "a.tflite"))
    x = np.random.default_rng(0).normal(0, 3, (3, 1, 4)).astype(model.inputs[0].dtype)
    assert_close(circlet.Session(model).run(x[:, 0])[0], streaming.call_by_call(path, x)[:, 0])


def test_a_file_without_initial_values_says_so(tmp_path):
    path = streaming.weights_in_variables(tmp_path / "a.tflite", initialized=False)
    with pytest.raises(circlet.UnsupportedError, match=r"without initial values \('w1', 'w2'\)"):
        circlet.Trainer(circlet.load(path, signature="infer"))
