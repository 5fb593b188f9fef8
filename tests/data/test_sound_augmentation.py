import numpy as np

from circlet.data.front_ends import front_end_of
from circlet.data.sound import Hearing
from circlet.data.sound_augmentation import ClipAugment, ClipChanges
from support.sounds import RATE, WAVEFORM, WINDOW, ear, record, tone

WORD = np.pad(tone(300, 0.25, level=0.2), 1000).astype(np.float32)


def changed(clip=WORD, **changes):
    augment = ClipAugment.of(ClipChanges(**changes), Hearing(front_end_of(ear(), WAVEFORM), None))
    return augment.waveforms(np.tile(clip, (200, 1)), np.random.default_rng(0))


def decibels(ratio_of_powers):
    return 10 * np.log10(ratio_of_powers)


def test_a_shift_moves_the_sound_both_ways_by_up_to_so_many_milliseconds():
    clips = changed(shift=50)
    moves = clips.argmax(1) - WORD.argmax()
    assert -400 <= moves.min() < -350
    assert 350 < moves.max() <= 400
    assert np.array_equal(clips, [np.roll(WORD, move) for move in moves])


def test_a_shift_keeps_the_word_in_the_window():
    moves = changed(shift=5000).argmax(1) - WORD.argmax()
    assert np.ptp(moves) > 2000
    places = np.arange(WINDOW) + moves[:, None]
    outside = (np.square(WORD) * ((places < 0) | (places >= WINDOW))).sum(1)
    assert outside.max() <= 0.011 * np.square(WORD).sum()


def test_gain_spans_its_decibels_and_never_clips():
    levels = decibels(changed(gain=6).var(1) / WORD.var())
    assert -6 <= levels.min() < -5.5
    assert 5.5 < levels.max() <= 6
    loud = changed(gain=30)
    assert np.allclose(loud / loud.max(1, keepdims=True), WORD / WORD.max(), atol=1e-5)


def test_the_background_is_the_given_one_and_stays_below_the_sound(tmp_path):
    hum = np.sin(2 * np.pi * 1000 * np.arange(48000) / 16000) / 2
    record(tmp_path / "hum.flac", hum, 16000)
    added = changed(background=str(tmp_path), snr=12) - WORD
    noisy = added[added.any(1)]
    assert 100 < len(noisy) < 180
    assert set(np.abs(np.fft.rfft(noisy)).argmax(1) * RATE / WINDOW) == {1000}
    assert 11.99 < decibels(WORD[1000:-1000].var() / noisy.var(1)).min() < 14
