"""The exhibit of a classifier of sound: the clips that it does worst on, and some of its best."""

from importlib.util import find_spec

import numpy as np
from markupsafe import Markup
from numpy.lib.stride_tricks import sliding_window_view

from circlet.ir import Array
from circlet.report.charts import Chart, svg, tag
from circlet.report.exhibits import Exhibit, Showing, embedded

WORST, BEST = 12, 4
WIDTH, WAVE_HEIGHT, GAP, SPECTRUM_HEIGHT = 240, 36, 2, 80
BANDS, FRAME = 64, 512
DECIBELS = 70
"""From the loudest spot of a clip down to what is drawn as nothing."""
SHADES = np.array([(244, 246, 249), (141, 180, 230), (31, 98, 184), (16, 24, 48)])


def _spectrogram(clip: Array) -> Array:
    """As RGB bytes, with time to the right and pitch upwards. Low pitches get more room."""
    frames = sliding_window_view(np.pad(clip, FRAME // 2), FRAME)
    frames = frames[np.linspace(0, len(frames) - 1, WIDTH // 2).astype(int)]
    frames = frames - frames.mean(1, keepdims=True)
    powers = np.abs(np.fft.rfft(frames * np.hanning(FRAME))) ** 2
    edges = (np.linspace(0, 1, BANDS, endpoint=False) ** 2 * (FRAME // 2)).astype(int)
    bands = np.maximum.reduceat(powers, edges, axis=1).T[::-1]
    levels = 10 * np.log10(bands / (bands.max() or 1) + 1e-20)
    stops = np.linspace(-DECIBELS, 0, len(SHADES))
    return np.dstack([np.interp(levels, stops, each) for each in SHADES.T]).astype(np.uint8)


def _waveform(clip: Array, style: str) -> Markup:
    starts = np.linspace(0, len(clip), WIDTH, endpoint=False).astype(int)
    heights = WAVE_HEIGHT / 2 * (1 - clip / (np.abs(clip).max() or 1))
    tops, bottoms = np.minimum.reduceat(heights, starts), np.maximum.reduceat(heights, starts)
    outline = [*enumerate(tops - 0.3), *reversed([*enumerate(bottoms + 0.3)])]
    return tag("polygon", points=" ".join(f"{x},{y:.1f}" for x, y in outline), class_=style)


def _figure(showing: Showing, row: int, answer: int) -> Chart:
    one = showing.samples.read(slice(row, row + 1))
    names = showing.after.scores.outputs[0].class_names
    assert one.provenance
    clips, files, label = one.provenance.waveforms, one.provenance.names, int(one.targets[0].item())
    assert clips is not None
    assert files is not None
    is_right = answer == label
    title = f"{names[label]}, heard {'right' if is_right else f'as {names[answer]}'}"
    shapes, height = [_waveform(clips[0], "right" if is_right else "wrong")], WAVE_HEIGHT + GAP
    if find_spec("PIL"):  # the audio extra does not bring it
        spectrum = embedded(_spectrogram(clips[0]), WIDTH, SPECTRUM_HEIGHT, is_photo=False)
        shapes.append(tag("g", spectrum, transform=f"translate(0 {height})"))
        height += SPECTRUM_HEIGHT
    return Chart(title, svg(WIDTH, height, title, shapes), note=files[0])


def _is_one_class_a_clip(showing: Showing) -> bool:
    samples, (first, *others) = showing.samples, showing.after.scores.outputs
    if others or not (samples.provenance and samples.provenance.has_waveforms and samples.targets):
        return False
    return len(first.class_names) > 1 and samples.targets[0].size == samples.count


def exhibit(showing: Showing) -> Exhibit | None:
    if not _is_one_class_a_clip(showing):
        return None
    answers, leads = showing.after.verdicts(showing.samples)
    is_right = answers == np.ravel(showing.samples.targets[0])
    order = np.lexsort((leads, is_right)).tolist()
    rows = order[:WORST] + order[WORST:][-BEST:]
    remark = (
        f"The trained model gets {np.count_nonzero(~is_right):,} of {len(order):,} clips wrong. "
        "Its worst mistakes come first, in orange, then its closest calls, and last the clips that "
        "it is surest of."
    )
    figures = [_figure(showing, row, answers[row]) for row in rows]
    return Exhibit("Clips", remark, figures, "quarters")
