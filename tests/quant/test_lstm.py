"""The LSTM on int8, against LiteRT."""

import numpy as np
import pytest

import circlet
from support import firmware
from support.int8_lstm import CELLS, FEATURES, STEPS, int8_lstm_file
from support.oracles import Float64Model, litert, run_litert
from support.quantized import random_steps, reals_of

IN_INTEGERS = {
    "plain": {},
    "coupled gates": {"coupled": True},
    "clipped": {"cell_clip": 0.7, "cell_scale": 2**-15},
    "coarse cells": {"cell_scale": 2**-9},
    "a batch": {"shape": (3, STEPS, FEATURES)},
    "time first": {"shape": (STEPS, 2, FEATURES), "time_major": True},
    "one step": {"shape": (2, FEATURES)},
}
IN_FLOAT = {
    "peepholes": {"peepholes": True},
    "projection": {"width": 6, "proj_clip": 0.6},
    "layer norm": {"norm": True},
    "everything": {"coupled": True, "peepholes": True, "width": CELLS, "norm": True},
}
FORMS = IN_INTEGERS | IN_FLOAT
# One step gives the recurrent weights nothing to learn.
SEQUENCES = [name for name in FORMS if name != "one step"]


def first_is_quick(names):
    first, *others = names
    return [first, *(pytest.param(name, marks=pytest.mark.slow) for name in others)]


def loaded(name, folder, groups=20):
    path = int8_lstm_file(folder / "lstm.tflite", **FORMS[name])
    model = circlet.load(path)
    return path, model, random_steps(model.inputs, groups)[0]


def assert_near(ours, theirs):
    """A value that rounds the other way moves the later ones too."""
    distances = np.abs(ours.astype(int) - theirs)
    assert distances.max() <= 2
    assert distances.mean() < 0.2


@pytest.mark.parametrize("name", first_is_quick(IN_INTEGERS))
def test_the_integer_kernel_equals_literts(name, tmp_path):
    path, model, x = loaded(name, tmp_path)
    expected = run_litert(path, [x])[0]
    np.testing.assert_array_equal(circlet.Session(model).run(x)[0], expected, strict=True)
    np.testing.assert_array_equal(Float64Model(model, []).run([x])[0], expected)


@pytest.mark.parametrize("name", first_is_quick(IN_FLOAT))
def test_the_other_forms_are_within_rounding(name, tmp_path):
    path, model, x = loaded(name, tmp_path)
    assert_near(circlet.Session(model).run(x)[0], run_litert(path, [x])[0])


@pytest.mark.parametrize("name", first_is_quick(SEQUENCES))
def test_the_saved_file_has_what_was_learned(name, tmp_path):
    path, model, x = loaded(name, tmp_path, groups=4)
    before = reals_of(run_litert(path, [x])[0], model.outputs[0])
    target = np.float32(0.3 - before / 2)
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.Adam(0.02), threads=1)
    for _ in range(60):
        trainer.step(x, target)
    circlet.save(trainer.model, path)
    theirs = run_litert(path, [x])[0]
    assert_near(trainer.predict(x)[0], theirs)
    after = reals_of(theirs, model.outputs[0])
    assert np.square(after - target).mean() < np.square(before - target).mean() / 5
    saved = circlet.load(path).parameters
    assert len(saved) == sum(tensor.is_constant for tensor in model.graph.tensors)
    assert all((saved[name].data != old.data).any() for name, old in model.parameters.items())


@pytest.mark.parametrize("name", first_is_quick(SEQUENCES))
def test_steps_at_no_rate_leave_the_file_as_it_was(name, tmp_path):
    path, model, x = loaded(name, tmp_path, groups=2)
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.Adam(0), threads=1)
    trainer.step(x, np.full(trainer.predict(x)[0].shape, 5, np.float32))
    circlet.save(trainer.model, tmp_path / "after.tflite")
    assert (tmp_path / "after.tflite").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", first_is_quick(["one step", "plain", "projection"]))
def test_a_stateful_session_follows_litert_call_by_call(name, tmp_path):
    path, model, x = loaded(name, tmp_path, groups=5)
    session, interpreter = circlet.Session(model, stateful=True), litert(path)
    ours, theirs = [], []
    for part in np.split(x, 5):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], part)
        interpreter.invoke()
        theirs.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
        ours.append(session.run(part)[0])
    assert_near(np.stack(ours), np.stack(theirs))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"cell_scale": 3e-4}, "no power of two"),
        ({"fused_activation_function": "RELU"}, "LiteRT ignores"),
        ({"peepholes": True, "width": 6}, "LiteRT miscomputes"),
    ],
)
def test_what_litert_does_not_compute_is_refused(form, message, tmp_path):
    model = circlet.load(int8_lstm_file(tmp_path / "lstm.tflite", **form))
    with pytest.raises(circlet.UnsupportedError, match=message):
        circlet.Session(model)


@pytest.mark.slow
@pytest.mark.parametrize("trainable", ["all", "last:1"])
def test_exported_c_follows_the_host(trainable, tmp_path):
    _, model, x = loaded("plain", tmp_path, groups=12)
    model, y = circlet.add_head(model, 3), np.arange(12) % 3
    settings = {"batch_size": 4, "trainable": trainable}
    firmware.assert_follows_host(model, x, y, tmp_path / "c", "generic", **settings)
