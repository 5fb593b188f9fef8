"""From a folder of recordings to a tuned model, and on with its card alone."""

import re
import shutil

import numpy as np
import pytest

import circlet
from circlet.report import sounds
from circlet.support.errors import DataError, SettingsError
from support.command import run, run_json
from support.oracles import run_litert
from support.sounds import MEL, PITCHES, listener, record, tone, tones

BRIEFLY = {"classes": 3, "frontend": MEL, "epochs": 3, "threads": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    circlet.save(listener(2), folder / "model.tflite")
    tones(folder / "tones" / "train", 12)
    tones(folder / "tones" / "test", 6, seed=1)
    return folder


@pytest.fixture(scope="module")
def tuned(folder):
    path = folder / "tuned.tflite"
    run("train", folder / "model.tflite", folder / "tones", "--classes=3", "--frontend", MEL,
        "--epochs=4", "-o", path)  # fmt: skip
    return path


def tune(folder, data=None, **keywords):
    return circlet.finetune(folder / "model.tflite", data or folder / "tones", **BRIEFLY | keywords)


def bits_of(result):
    return [t.data.tobytes() for t in result.model.graph.tensors if t.data is not None]


def test_the_saved_model_knows_the_tones_and_needs_no_flags(folder, tuned, tmp_path):
    model = circlet.load(tuned)
    assert model.class_names == tuple(PITCHES)
    x, y = circlet.load_data(folder / "tones", model).test
    assert np.array_equal(run_litert(tuned, [x])[0].argmax(1), y)
    assert run_json("eval", tuned, folder / "tones")["accuracy"] == 1
    run("quantize", tuned, folder / "tones", "-o", tmp_path / "int8.tflite")
    assert run_json("eval", tmp_path / "int8.tflite", folder / "tones")["accuracy"] == 1


def test_run_tells_the_file_and_the_time_of_each_answer(tuned, tmp_path):
    pause = np.zeros(44100 // 2)
    melody = np.concatenate([tone(300, 0.3, 44100), pause, pause, tone(2200, 0.3, 44100), pause])
    melody += np.random.default_rng(0).normal(0, 0.003, len(melody))
    path = record(tmp_path / "melody.flac", melody[: 2 * 44100], 44100)
    run("run", tuned, path, "-o", tmp_path / "heard.npz")
    with np.load(tmp_path / "heard.npz") as heard:
        assert [list(PITCHES)[each] for each in heard["output_0"].argmax(1)] == ["low", "high"]
        assert heard["files"].tolist() == ["melody.flac"] * 2
        assert np.allclose(heard["seconds"], [0, 1.2], atol=0.05)


class Interrupt(circlet.Callback):
    def __init__(self, steps):
        self.left = steps

    def on_step(self, done, total, loss):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def test_a_seed_gives_the_same_bits_also_across_a_stop(folder, tmp_path):
    given = {"keep_best": False, "batch_size": 8}
    expected = bits_of(tune(folder, **given, gain=3))
    with pytest.raises(KeyboardInterrupt):
        tune(folder, **given, gain=3, checkpoint=tmp_path, callbacks=[Interrupt(7)])
    assert bits_of(tune(folder, **given, checkpoint=tmp_path)) == expected
    assert bits_of(tune(folder, **given)) != expected


def test_the_recipe_augments_unless_the_rate_is_given(folder, tmp_path):
    data = shutil.copytree(folder / "tones" / "train", tmp_path / "data")
    noise = record(data / "_background_noise_" / "hum.wav", tone(60, 2)).parent
    recipe = tune(folder, data, shift=20).recipe
    assert recipe["shift"] == {"value": 20, "from": "argument"}
    assert recipe["background"] == {"value": str(noise), "from": "chosen"}
    assert not {"shift", "gain", "background"} & tune(folder, lr=0.01).recipe.keys()


@pytest.mark.parametrize(
    ("keywords", "error", "cause"),
    [
        ({"flip": "horizontal"}, SettingsError, "is for pictures"),
        ({"pixels": "0..1"}, SettingsError, "is for pictures"),
        ({"gain": -3}, SettingsError, "0 to 100 decibels"),
        ({"snr": float("nan")}, SettingsError, "decibels"),
        ({"background": "nowhere"}, DataError, "the background nowhere: No such file"),
    ],
)
def test_bad_settings(folder, keywords, error, cause):
    with pytest.raises(error, match=cause):
        tune(folder, **keywords)


@pytest.mark.parametrize("has_pillow", [True, False])
def test_the_report_shows_the_mistakes_first(folder, tmp_path, monkeypatch, has_pillow):
    monkeypatch.setattr(sounds, "find_spec", lambda name: has_pillow)
    data = shutil.copytree(folder / "tones", tmp_path / "data")
    (data / "test" / "high" / "0.wav").rename(data / "test" / "low" / "<b>.wav")
    tune(folder, data, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "gets 1 of 18 clips wrong" in page
    assert re.findall(r"<figcaption>(\w+, heard .*?)<", page)[0] == "low, heard as high"
    assert re.findall(r'note">(.*?)<', page)[0] == "test/low/&lt;b&gt;.wav"
    assert page.count("data:image/png") == 16 * has_pillow


@pytest.mark.slow
def test_the_keyword_model_learns_spoken_digits(corpus, tmp_path):
    shutil.unpack_archive(corpus / "datasets" / "fsdd_wav.zip", tmp_path / "digits")
    model, tuned = corpus / "models" / "kws_dscnn_int8.tflite", tmp_path / "digits.tflite"
    run("train", model, tmp_path / "digits", "--classes=10", "--frontend=mlperf-kws", "-o", tuned)
    # These features of the same test clips were made without Circlet.
    with np.load(corpus / "datasets" / "fsdd_mfcc.npz") as stored:
        x, y = stored["x_test"].astype(np.float32), stored["y_test"]
    codes = np.clip(np.rint(x / 0.5847029) + 83, -128, 127).astype(np.int8)
    heard = np.array(circlet.load(tuned).class_names)[run_litert(tuned, [codes])[0].argmax(1)]
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    assert np.mean(heard == np.array(words)[y]) >= 0.94
