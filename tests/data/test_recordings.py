import os
import struct

import numpy as np
import pytest
import soundfile

import circlet
from circlet.data.readers import recordings
from circlet.support.errors import DataError, UnsupportedError
from support.sounds import RATE, WAVEFORM, ear, record, tone

SECONDS = 0.5


def heard(path):
    return circlet.load_data(path, ear(), frontend=WAVEFORM).for_prediction().x


def long_noise():
    return np.random.default_rng(0).normal(0, 0.1, 6 * RATE)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "format", "tolerance"),
    [
        ("a.wav", 8000, 1, {"subtype": "PCM_16"}, 2**-15),
        ("a.wav", 8000, 1, {"subtype": "PCM_U8"}, 2**-7),
        ("a.wav", 8000, 1, {"subtype": "ULAW"}, 2**-5),
        ("A.WAV", 44100, 2, {"subtype": "PCM_24"}, 1e-4),
        ("a.wav", 96000, 6, {"subtype": "FLOAT", "format": "WAVEX"}, 1e-4),
        ("a.wav", 4000, 1, {"subtype": "DOUBLE", "endian": "BIG"}, 1e-4),
        ("größe 1.flac", 22050, 2, {}, 1e-4),
        ("no suffix", 16000, 1, {"format": "FLAC"}, 1e-4),
        ("misnamed.wav", 16000, 1, {"format": "AIFF"}, 1e-4),
        ("a.ogg", 48000, 2, {}, 0.03),
    ],
)
def test_every_format_gives_the_same_sound(tmp_path, name, rate, channels, format, tolerance):
    levels = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    path = record(tmp_path / name, np.outer(tone(440, SECONDS, rate), levels), rate, **format)
    assert np.abs(heard(path)[0] - tone(440, SECONDS)).max() <= tolerance


def test_what_the_lower_rate_cannot_hold_is_filtered_out(tmp_path):
    path = record(tmp_path / "a.wav", tone(7000, SECONDS, 48000), 48000)
    assert np.abs(heard(path)).max() < 1e-3


@pytest.mark.parametrize("suffix", ["wav", "rf64", "w64", "aiff", "au", "flac", "ogg", "mp3"])
def test_a_cut_off_recording_is_named(tmp_path, suffix):
    path = record(tmp_path / f"take.{suffix}", long_noise())
    assert len(heard(path))
    os.truncate(path, path.stat().st_size * 4 // 5)
    with pytest.raises(DataError, match=rf"take\.{suffix}: it is cut off"):
        heard(path)


@pytest.mark.parametrize("suffix", ["wav", "ogg"])
def test_long_tags_do_not_hide_the_cut(tmp_path, suffix):
    path = tmp_path / f"take.{suffix}"
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        file.title = file.artist = file.comment = "words " * 200
        file.write(long_noise())
    assert len(heard(path))
    os.truncate(path, path.stat().st_size * 4 // 5)
    with pytest.raises(DataError, match="it is cut off"):
        heard(path)


def with_lengths(path, whole, samples):
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, 4, whole)
    struct.pack_into("<I", content, content.index(b"data") + 4, samples)
    path.write_bytes(content)


@pytest.mark.parametrize("lengths", [(2**32 - 1,) * 2, (0x7FFFF024, 0x7FFFF000), (8044, 8000)])
def test_the_lengths_that_pipes_and_careless_writers_give_are_no_cut(tmp_path, lengths):
    path = record(tmp_path / "a.wav", tone(440, SECONDS))
    expected = heard(path)
    with_lengths(path, *lengths)
    assert np.array_equal(heard(path), expected)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: record(path, np.zeros(0)), "a header, but no samples"),
        (lambda path: with_lengths(record(path, long_noise()), 36, 0), "recorder had been cut off"),
        (lambda path: path.write_text("<html>Not found</html>"), "it is damaged, or in a format"),
        (lambda path: record(path, np.r_[np.zeros(800), np.nan], subtype="FLOAT"), "at 0.100 s"),
        (lambda path: record(path, tone(440, 1) * 32768, subtype="FLOAT"), "full scale is 1"),
        (lambda path: record(path, np.outer(tone(440, 1), [1, -1])), "channels cancel"),
        (lambda path: record(path, tone(440, 1), 2), "only 2 Hz"),
        (lambda path: path.symlink_to("gone.wav"), "No such file"),
        (os.mkfifo, "a pipe"),
    ],
)
def test_a_bad_recording_is_named_with_its_cause_and_can_be_skipped(tmp_path, make, cause):
    record(tmp_path / "good.wav", tone(440, SECONDS))
    make(tmp_path / "bad.wav")
    with pytest.raises(DataError, match=rf"bad\.wav: .*{cause}"):
        heard(tmp_path)
    assert len(circlet.load_data(tmp_path, ear(), frontend=WAVEFORM, skip=["bad.wav"]).train.x) == 1


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = record(tmp_path / "a.wav", tone(440, SECONDS))
    monkeypatch.setattr(recordings, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"circlet\[audio\]"):
        heard(path)
