import itertools
import logging
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.support.errors import DataError, SettingsError
from support.command import run
from support.net import Net
from support.sounds import PITCHES, RATE, WAVEFORM, WINDOW, ear, record, tone, tones

NAMES = list(PITCHES)


def read(path, **keywords):
    return circlet.load_data(path, ear(), **{"frontend": WAVEFORM, "class_names": NAMES} | keywords)


def pitches_of(split):
    return np.abs(np.fft.rfft(split.x)).argmax(1) * RATE / WINDOW


def with_words(seconds, starts):
    sound = np.random.default_rng(0).normal(0, 0.001, seconds * RATE)
    for start in starts:
        word = tone(300, 0.3)
        sound[round(start * RATE) :][: len(word)] += word
    return sound


def test_folders_give_the_parts_and_the_classes(tmp_path):
    for part, each in (("train", 3), ("val", 2), ("test", 1)):
        tones(tmp_path / part, each)
    (tmp_path / "train" / "low" / "notes.txt").write_text("in the kitchen")
    (tmp_path / "train" / "low" / "._0.wav").write_bytes(bytes(80))
    data = read(tmp_path)
    assert [len(part.x) for part in (data.train, data.validation, data.test)] == [9, 6, 3]
    for part in data.parts:
        assert np.allclose(pitches_of(part), np.array([*PITCHES.values()])[part.y], rtol=0.16)


def test_the_layout_of_speech_commands(tmp_path):
    tones(tmp_path, 3)
    record(tmp_path / "_background_noise_" / "hum.wav", tone(50, 2))
    (tmp_path / "testing_list.txt").write_bytes(b"\xef\xbb\xbflow/0.wav\r\nhigh\\1.wav\r\n\r\n")
    (tmp_path / "validation_list.txt").write_text("middle/2.wav\n")
    data = read(tmp_path)
    assert (data.test.y.tolist(), data.validation.y.tolist(), len(data.train.y)) == ([0, 1], [2], 6)
    assert data.sound.background == tmp_path / "_background_noise_"
    (tmp_path / "validation_list.txt").write_text("low/0.wav\n")
    with pytest.raises(DataError, match=r"low/0\.wav is listed both"):
        read(tmp_path)


def test_a_short_recording_lies_in_the_middle_of_silence(tmp_path):
    sound = tone(300, 0.25).astype(np.float32)
    data = read(record(tmp_path / "a.wav", sound, subtype="FLOAT"))
    assert np.array_equal(data.train.x[0], np.pad(sound, 1000))


def test_each_word_of_a_long_recording_gets_a_window_and_the_rest_is_told(tmp_path, caplog):
    record(tmp_path / "low" / "take.wav", with_words(8, [0.9, 3.37, 7.6]))
    with caplog.at_level(logging.INFO, "circlet"):
        x = read(tmp_path).train.x
    assert np.allclose(np.square(x).sum(1), [np.square(tone(300, 0.3)).sum()] * 3, rtol=0.01)
    assert "leaves out 6.50 s of pauses and ends, most of it in low/take.wav" in caplog.text


def test_a_steady_sound_is_covered_from_end_to_end(tmp_path):
    sound = np.random.default_rng(0).normal(0, 0.1, 3 * WINDOW).astype(np.float32)
    for name in ("a.wav", "b.wav"):
        record(tmp_path / "low" / name, sound, subtype="FLOAT")
    data = read(tmp_path)
    windows = np.lib.stride_tricks.sliding_window_view(sound, WINDOW)
    assert np.array_equal(data.train.x[:5], windows[:: WINDOW // 2])
    assert data.provenance.recordings.tolist() == [0] * 5 + [1] * 5
    assert np.array_equal(read(tmp_path, hop=3000).train.x[:3], windows[::3000])


def test_the_only_recording_of_a_class_is_divided_into_stretches_that_share_nothing(tmp_path):
    place = np.linspace(0.1, 0.9, 20 * WINDOW, dtype=np.float32)
    record(tmp_path / "low" / "a.wav", place, subtype="FLOAT")
    data = read(tmp_path)
    groups = data.provenance.recordings
    stretches = [data.train.x[groups == each] for each in np.unique(groups)]
    assert len(stretches) >= 5
    assert all(a.max() < b.min() for a, b in itertools.pairwise(stretches))


def test_a_front_end_is_asked_for_and_must_fit(tmp_path):
    tones(tmp_path, 1)
    with pytest.raises(SettingsError, match=r"does not say how sound becomes .*mlperf-kws"):
        read(tmp_path, frontend=None)
    with pytest.raises(SettingsError, match="cannot feed the input"):
        read(tmp_path, frontend="mlperf-kws")
    with pytest.raises(SettingsError, match="hears 4000 samples at a time"):
        read(tmp_path, window=100)


def test_a_model_of_any_length_takes_its_window_from_the_flag(tmp_path):
    net = Net()
    model = net.model(net.op("ABS", net.input(1, 1, unknown_axes=(False, True))))
    path = record(tmp_path / "a.wav", tone(300, 0.1))
    with pytest.raises(SettingsError, match="takes any number of samples"):
        circlet.load_data(path, model, frontend=WAVEFORM)
    assert circlet.load_data(path, model, frontend=WAVEFORM, window=900).train.x.shape == (1, 900)


def test_features_are_scaled_once_by_the_flags_and_then_by_the_card(tmp_path):
    tones(tmp_path, 1)
    data = read(tmp_path, mean=0.25, std=0.5)
    assert np.allclose(data.train.x, (read(tmp_path).train.x - 0.25) / 0.5, atol=1e-6)
    model = replace(ear(), card=data.completing(ear().card))
    assert np.array_equal(circlet.load_data(tmp_path, model).train.x, data.train.x)


def test_arrays_of_features_put_their_front_end_on_the_card(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((2, WINDOW), np.float32), y=[0, 1])
    assert read(tmp_path / "a.npz").card.input(0).frontend == WAVEFORM


def test_an_autoencoder_hears_the_pauses_too(tmp_path):
    net = Net()
    model = net.model(net.dense(net.dense(net.input(1, WINDOW), 2), WINDOW))
    path = record(tmp_path / "a.wav", with_words(2, [0.9]))
    assert len(read(path).train.x) == 1
    assert len(circlet.load_data(path, model, frontend=WAVEFORM).train.x) == 7


def with_taps(sound, starts):
    tap = np.random.default_rng(1).normal(0, 0.3, 270) * np.exp(-np.arange(270) / 90)
    for start in starts:
        sound[round(start * RATE) :][: len(tap)] += tap
    return sound


@pytest.mark.parametrize("level", [1, 0.05])
@pytest.mark.parametrize("taps", [[2.89], [0.1, 2.89]])
def test_the_taps_that_start_and_stop_a_recording_are_no_words(tmp_path, taps, level):
    record(tmp_path / "low" / "a.wav", with_taps(level * with_words(3, [1.3]), taps))
    assert pitches_of(read(tmp_path).train).tolist() == [300]


def test_knocks_are_kept_where_they_are_what_was_recorded(tmp_path):
    record(tmp_path / "low" / "a.wav", with_taps(with_words(6, []), [1, 2, 3, 4]))
    windows = read(tmp_path).train.x
    assert len(windows) == 4
    assert (np.abs(windows).max(1) > 0.2).all()


def test_the_folder_of_one_class_points_to_the_one_above(tmp_path):
    circlet.save(ear(), tmp_path / "m.tflite")
    tones(tmp_path / "words", 2)
    result = run("eval", "m.tflite", "words/low", "--frontend", WAVEFORM, status=1, cwd=tmp_path)
    assert "give words. For the model's answers alone" in " ".join(result.stderr.split())
