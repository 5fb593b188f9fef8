"""Clips of a second at 16 kHz as int16, and small models that take what front ends make of them."""

import numpy as np

from support.net import Net

CLIP = 16000


def voiced(count, seed=0):
    """Bursts of harmonics with a gliding pitch, over faint noise, at very different levels."""
    rng, time = np.random.default_rng(seed), np.arange(CLIP) / CLIP
    clips = []
    for level in np.geomspace(100, 30000, count):
        phase = 2 * np.pi * rng.uniform(90, 250) * (time + 0.2 * time**2)
        tone = sum(rng.uniform() * np.sin(k * phase) / k for k in range(1, 20))
        burst = tone * np.exp(-(((time - rng.uniform(0.3, 0.7)) / 0.15) ** 2))
        clips.append(level * burst / abs(burst).max() + rng.normal(0, 5, CLIP))
    return np.rint(clips).astype(np.int16)


def extremes():
    rng, steps = np.random.default_rng(0), np.arange(CLIP)
    noise = [rng.integers(-peak, peak, CLIP) for peak in (2, 300, 32768)]
    constant = [np.full(CLIP, value) for value in (0, 32767, -32768)]
    squares = [np.where(steps // length % 2, -32768, 32767) for length in (1, 8, 500)]
    overdriven = (voiced(3).astype(int) * 20).clip(-32768, 32767)
    return np.array([*noise, *constant, *squares, *overdriven], np.int16)


def listener(*shape, classes=3):
    net = Net()
    flat = net.reshape(net.input(1, *shape), 1, int(np.prod(shape)))
    return net.model(net.dense(net.dense(flat, 4, activation="RELU"), classes))
