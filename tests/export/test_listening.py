"""An export with a front end takes a microphone's samples, and has the host's features."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.data.front_ends import front_end
from circlet.ir import Card, InputCard, Scaling
from support import firmware as c
from support.command import run_json
from support.sound_clips import CLIP, extremes, listener, voiced

SHAPES = {"mlperf-kws": (49, 10, 1), "micro-speech": (1960,)}
SETTINGS = {"loss": "cross_entropy", "batch_size": 2, "trainable": "last:1"}


def features(model, spec, clips):
    return front_end(spec, model.inputs[0]).features(clips / 32768)


def int8_listener(spec):
    model = listener(*SHAPES[spec])
    return circlet.quantize(model, features(model, spec, voiced(4)), format="tflite")


def started(model, folder, **settings):
    library = c.Library(model, folder, level="-O0", **SETTINGS, **settings)
    library.code.net_sound_input.restype = ctypes.c_void_p
    return library.started()


def heard(device, clip, dtype=np.float32, piece=CLIP):
    assert device.reset_sound() == c.OK
    for start in range(0, len(clip), piece):
        part = clip[start : start + piece]
        assert device.listen(part, len(part)) == c.OK
    size = device.library.macros["INPUT_COUNT"] * np.dtype(dtype).itemsize
    return np.frombuffer(ctypes.string_at(device.sound_input(), size), dtype)


@pytest.fixture(scope="module", params=SHAPES)
def exported(request, tmp_path_factory):
    spec, folder = request.param, tmp_path_factory.mktemp("export")
    model = listener(*SHAPES[spec])
    return model, spec, started(model, folder, frontend=spec)


def test_the_input_is_the_hosts_to_the_bit_in_pieces_of_any_size(exported):
    model, spec, device = exported
    clips = np.concatenate([voiced(3), extremes()])
    pieces = np.resize([CLIP, 7, 320, 481, 4097], len(clips))
    for clip, expected, piece in zip(clips, features(model, spec, clips), pieces, strict=True):
        np.testing.assert_array_equal(heard(device, clip, piece=piece), expected.ravel())


def test_a_stream_gives_its_latest_second(exported):
    model, spec, device = exported
    (clip,), before = voiced(1), np.zeros(7 * 320, np.int16)
    clip[:160] = 0  # the frames before it are then silent, and leave no estimate of noise
    expected = features(model, spec, clip[None]).ravel()
    np.testing.assert_array_equal(heard(device, np.concatenate([before, clip])), expected)


def test_less_than_a_clip_is_no_input(exported):
    device, (clip,), scores = exported[2], voiced(1), np.zeros(3, np.float32)
    assert device.listen(clip, CLIP) == c.OK
    assert device.init(device.block) == c.OK
    assert device.listen(clip, 15839) == c.OK
    assert device.sound_input() is None
    assert device.predict(None, scores) == c.BAD_INPUT
    assert device.listen(None, 1) == c.BAD_ARGUMENT
    assert c.Device(device.library).listen(clip, 1) == c.BAD_ARGUMENT


def test_listening_and_training_leave_each_other_alone(exported):
    model, spec, device = exported
    clips, labels = voiced(2), np.array([2, 0])
    x, trainer = features(model, spec, clips), circlet.Trainer(model, **SETTINGS)
    assert device.init(device.block) == c.OK
    for clip, label in zip(clips, labels, strict=True):
        heard(device, clip)
        assert device.add_sample(ctypes.c_void_p(device.sound_input()), label, None) == c.OK
    assert device.update() == c.OK
    trainer.step(x, labels)
    for name, weights in trainer.get_weights().items():
        np.testing.assert_allclose(device.tensors()[name], weights.ravel(), atol=1e-6)
    assert ctypes.string_at(device.sound_input(), x[1].nbytes) == x[1].tobytes()


@pytest.mark.slow
def test_the_cards_scaling_follows_the_front_end(tmp_path):
    scaling = Scaling(scale=(2.0,), mean=tuple(np.arange(10.0)), std=(4.0,))
    card = Card(inputs=(InputCard(frontend="mlperf-kws", scaling=scaling),))
    model, clips = replace(listener(49, 10), card=card), voiced(1)
    expected = (2 * features(model, "mlperf-kws", clips) - np.arange(10)) / 4
    found = heard(started(model, tmp_path), clips[0])
    np.testing.assert_allclose(found, expected.ravel(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "spec"), [("cortex-m4", "mlperf-kws"), ("cortex-m0plus", "micro-speech")]
)
def test_a_board_learns_from_samples_as_the_host_does(tmp_path, target, spec):
    c.require(*c.TOOLS[target])
    model, clips, labels = int8_listener(spec), voiced(6), np.arange(6) % 3
    plan = circlet.export_c(
        model, tmp_path, target=target, name="net", frontend=spec, data=(clips, labels), **SETTINGS
    )
    assert (tmp_path / "train.bin").stat().st_size == clips.nbytes + 4 * len(labels)
    output = c.make(tmp_path, "run", "EPOCHS=1")
    trainer = circlet.Trainer(model, threads=1, **SETTINGS)
    expected = c.host_losses(trainer, features(model, spec, clips), labels)
    np.testing.assert_allclose(c.losses_in(output), expected, rtol=1e-4)
    assert c.figure(output, "stack") <= plan.stack_bytes
    text, data = map(int, re.findall(r"\d+", c.make(tmp_path, "size"))[:2])
    assert text + data <= plan.code_bytes + plan.table_bytes, "run tools/measure_code.py"


@pytest.mark.parametrize("spec", SHAPES)
def test_budgets_count_the_front_end(spec):
    model, settings = listener(*SHAPES[spec]), {"target": "cortex-m4", **SETTINGS}
    plain, hearing = circlet.plan(model, **settings), circlet.plan(model, frontend=spec, **settings)
    assert hearing.arena_bytes - plain.arena_bytes == hearing.front_end_bytes > 4096
    assert hearing.code_bytes > plain.code_bytes + 1024
    assert hearing.table_bytes > plain.table_bytes + 2048
    for budget in ({"memory": plain.arena_bytes}, {"flash": plain.flash_bytes}):
        with pytest.raises(circlet.BudgetError):
            circlet.plan(model, frontend=spec, **settings, **budget)


def test_a_front_end_that_is_not_in_c_is_said_to_be_missing(tmp_path, caplog):
    spec = "log-mel:rate=16000,frame=480,hop=320,bands=10"
    circlet.export_c(listener(49, 10), tmp_path, name="net", frontend=spec, **SETTINGS)
    assert "firmware must pass what log-mel:" in caplog.text
    assert "net_listen" not in (tmp_path / "net.h").read_text()


def test_clips_in_another_unit_or_beside_features_are_refused(tmp_path):
    model, clips, labels = listener(49, 10), voiced(2), np.arange(2)
    settings = {"frontend": "mlperf-kws", **SETTINGS}
    with pytest.raises(circlet.DataError, match="int16, or finite floats"):
        circlet.export_c(model, tmp_path, data=(clips.astype(float), labels), **settings)
    other = features(model, "mlperf-kws", clips), labels
    with pytest.raises(circlet.DataError, match="either both"):
        circlet.export_c(model, tmp_path, data=(clips, labels), validation=other, **settings)


@pytest.mark.slow
def test_the_commands_take_a_folder_of_recordings(tmp_path):
    soundfile, clips = pytest.importorskip("soundfile"), voiced(12)
    for index, clip in enumerate(clips):
        folder = tmp_path / "data" / ("train" if index < 9 else "test") / "abc"[index % 3]
        folder.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{index}.wav", clip, CLIP)
    circlet.save(listener(49, 10), model := tmp_path / "net.tflite")
    flags = ["--frontend", "mlperf-kws", "--target", "generic", "--lr", "0.01", "--classes", "3"]
    flags += ["--loss", "cross_entropy"]
    exported = run_json(
        "export-c", model, *flags, "--data", tmp_path / "data", "-o", tmp_path / "c"
    )
    assert run_json("plan", model, *flags)["front_end_bytes"] == exported["front_end_bytes"] > 0
    record = np.dtype([("clip", np.int16, CLIP), ("label", np.int32)])
    for name, rows in {"train.bin": range(9), "test.bin": range(9, 12)}.items():
        stored = {
            (clip.tobytes(), label) for clip, label in np.fromfile(tmp_path / "c" / name, record)
        }
        assert stored == {(clips[row].tobytes(), row % 3) for row in rows}
    assert "--frontend mlperf-kws" in (tmp_path / "c/README.md").read_text()
    assert "test accuracy" in c.make(tmp_path / "c", "run", flags=f"-O0 {c.STRICT}")
