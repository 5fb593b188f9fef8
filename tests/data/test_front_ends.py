"""Each front end against what its models were trained with."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.data.front_ends import front_end, front_end_of
from circlet.ir import Card, InputCard, Tensor
from support.sound_clips import CLIP, extremes, listener, voiced


def fitted(spec, *shape):
    return front_end(spec, Tensor("x", (1, *shape)))


def mfccs(clip, frame, hop, low, high, count):
    """As tf.signal defines them, with 40 bands and an FFT of 512 points."""
    window = np.sin(np.pi * np.arange(frame) / frame) ** 2
    frames = [clip[start : start + frame] * window for start in range(0, CLIP - frame + 1, hop)]
    mels = np.log(1 + np.linspace(0, 8000, 257) / 700)
    edges = np.linspace(np.log(1 + low / 700), np.log(1 + high / 700), 42)
    filters = [np.interp(mels, edges[band : band + 3], [0, 1, 0]) for band in range(40)]
    logs = np.log(abs(np.fft.rfft(frames, 512)) @ np.transpose(filters) + 1e-6)
    angles = np.outer(2 * np.arange(40) + 1, np.arange(count)) * np.pi / 80
    return logs @ np.cos(angles) / np.sqrt(20)


def test_mlperf_kws_is_the_mfccs_of_a_clip_divided_by_its_highest_sample():
    clips = np.concatenate([voiced(6), extremes()[1:3]]) / 32768
    expected = [mfccs(clip / clip.max(), 480, 320, 20, 4000, 10) for clip in clips]
    found = fitted("mlperf-kws", 49, 10, 1).features(clips)
    np.testing.assert_allclose(found[..., 0], expected, atol=1e-3)


def test_mlperf_kws_is_finite_where_the_highest_sample_is_zero():
    below_zero = np.minimum(voiced(1)[0] / 32768, 0)
    found = fitted("mlperf-kws", 49, 10).features(np.array([np.zeros(CLIP), below_zero]))
    np.testing.assert_allclose(found[0], mfccs(np.zeros(CLIP), 480, 320, 20, 4000, 10), atol=1e-3)
    assert np.isfinite(found[1]).all()


def tflite_micro_codes(path, clip):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    preprocessor, frames = runtime.Interpreter.from_file(str(path)), []
    for start in range(0, CLIP - 479, 320):
        preprocessor.set_input(clip[None, start : start + 480].copy(), 0)
        preprocessor.invoke()
        frames.append(preprocessor.get_output(0).copy())
    return np.ravel(frames)


@pytest.mark.slow
def test_micro_speech_has_the_codes_of_tflite_micro(corpus):
    soundfile, folder = pytest.importorskip("soundfile"), corpus / "wild/micro_speech"
    recorded = [soundfile.read(path, dtype="int16")[0] for path in folder.glob("*.wav")]
    assert len(recorded) == 4
    clips = np.concatenate([recorded, voiced(8), extremes()])
    taken = circlet.load(corpus / "models/micro_speech_int8.tflite").inputs[0]
    steps = front_end("micro-speech", taken).features(clips / 32768) / taken.quantization.scale
    expected = [tflite_micro_codes(folder / "audio_preprocessor_int8.tflite", c) for c in clips]
    np.testing.assert_array_equal(np.rint(steps) - 128, expected)
    levels = fitted("micro-speech", 1960).features(clips / 32768) * 25.6
    codes = (256 * np.rint(levels) + 333) // 666 - 128
    np.testing.assert_array_equal(codes.clip(max=127), expected)


def test_micro_speech_hears_a_tone_in_its_band_and_gets_used_to_it():
    tone = 0.3 * np.sin(2 * np.pi * 1000 * np.arange(CLIP) / CLIP)
    first, again = fitted("micro-speech", 49, 40).features(np.array([tone, tone]))
    peaks = 700 * np.expm1(np.linspace(np.log1p(125 / 700), np.log1p(7500 / 700), 42))[1:-1]
    band = abs(peaks - 1000).argmin()
    assert abs(first[0].argmax() - band) <= 1
    assert first[-1, band] < 0.75 * first[0, band]
    np.testing.assert_array_equal(first, again)


def test_log_mel_follows_tf_signal_by_default():
    clips = voiced(3) / 32768
    spec = "log-mel:rate=16000,frame=400,hop=160,bands=40,low=125,high=7500,mfcc=13"
    expected = [mfccs(clip, 400, 160, 125, 7500, 13) for clip in clips]
    np.testing.assert_allclose(fitted(spec, 98, 13).features(clips), expected, atol=1e-3)


# What torchaudio 2.11 and librosa 0.11 gave for the sweep below, at six places.
LIBRARY_VALUES = [
    ("torchaudio,frame=400,hop=200", (64, 81), [26.791, -37.936, -29.363, -27.521, -24.201, 34.51]),
    (
        "torchaudio,frame=400,fft=512,hop=160,log=ln,offset=1e-6",
        (40, 101),
        [7.083, -3.057, -6.185, -6.058, -4.414, 7.914],
    ),
    (
        "torchaudio,frame=400,hop=160,mfcc=13,bands=40",
        (13, 101),
        [-49.755, 11.401, -29.9, -37.501, -38.073, 17.705],
    ),
    (
        "librosa,frame=1024,hop=512,ref=max",
        (128, 32),
        [-11.978, -59.309, -61.846, -73.688, -1.658, -11.7],
    ),
    (
        "librosa,frame=2048,hop=512,mfcc=20,bands=128",
        (20, 32),
        [-267.473, -101.959, 18.968, 2.29, -2.737, 0.392],
    ),
]


@pytest.mark.parametrize(("parameters", "shape", "expected"), LIBRARY_VALUES)
def test_log_mel_follows_the_library_that_it_is_like(parameters, shape, expected):
    time = np.arange(CLIP) / CLIP
    sweep = 0.5 * np.sin(2 * np.pi * (100 * time + 3800 * time**2))
    sweep += 0.01 * np.sign(np.sin(2 * np.pi * 313.3 * time + 1))
    found = fitted(f"log-mel:rate={CLIP},samples={CLIP},like={parameters}", *shape)
    places = np.linspace(0, np.prod(shape) - 1, 6).astype(int) + np.array([0, 3, 7, 11, 5, 0])
    np.testing.assert_allclose(found.features(sweep[None]).ravel()[places], expected, atol=2e-3)
    assert fitted(found.spec, *shape) == found


@pytest.mark.parametrize(
    ("spec", "shape", "message"),
    [
        ("mfcc", (49, 10), "there is no front end 'mfcc'. The choices are mlperf-kws"),
        ("mlperf-kws", (49, 40), "49 frames of 10 values"),
        ("micro-speech", (40, 49), "49 frames of 40 values"),
        ("micro-speech:hop=160", (49, 40), "no parameter 'hop'"),
        ("log-mel", (49, 40), "it needs rate, frame, hop"),
        ("log-mel:rate=16000,frame=480,hop=320", (49, 40), "add bands=N"),
        ("log-mel:rate=16000,frame=480,hop=320,bands=40", (40, 40), "add first=time"),
        ("log-mel:rate=16000,frame=480,hop=0", (49, 40), "hop must be a whole number"),
        ("log-mel:rate=8000,frame=480,hop=320,high=7500", (49, 40), "at most half the rate"),
        ("waveform", (16000,), "waveform:rate=16000"),
        ("waveform:rate=16000", (49, 40), "one row of mono samples"),
    ],
)
def test_what_is_unknown_or_does_not_fit_is_asked_for(spec, shape, message):
    with pytest.raises(circlet.SettingsError, match=message):
        fitted(spec, *shape)


def test_the_card_names_the_front_end_and_the_shape_never_does():
    with pytest.raises(circlet.SettingsError, match="does not say how sound becomes its input"):
        front_end_of(listener(49, 10, 1))
    model = replace(listener(800), card=Card(inputs=(InputCard(frontend="waveform:rate=8000"),)))
    assert front_end_of(model).rate == front_end_of(model, " Waveform").rate == 8000
    assert front_end_of(model, "waveform:rate=4000").rate == 4000


def test_a_waveform_is_the_samples_in_the_inputs_unit():
    clips = voiced(2)
    plain = front_end("waveform:rate=16000", Tensor("x", (1, CLIP), np.dtype(np.int16)))
    np.testing.assert_array_equal(plain.features(clips / 32768), clips)
    scaled = fitted("waveform:rate=16000,scale=32768", CLIP, 1).features(clips / 32768)
    np.testing.assert_array_equal(scaled[..., 0], clips)


@pytest.mark.parametrize("clips", [np.zeros((1, 8000)), np.full((1, CLIP), np.nan)])
def test_clips_of_another_length_or_without_values_are_refused(clips):
    with pytest.raises(circlet.DataError):
        fitted("mlperf-kws", 490).features(clips)


@pytest.mark.slow
def test_yamnet_states_its_rate(corpus):
    found = front_end_of(circlet.load(corpus / "wild/yamnet.tflite"))
    assert (found.spec, found.samples) == ("waveform:rate=16000", 15600)
