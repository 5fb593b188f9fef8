"""Folders of tones, and small models that hear them."""

import numpy as np
import soundfile

from support.net import Net

RATE, WINDOW = 8000, 4000
WAVEFORM = f"waveform:rate={RATE}"
MEL = f"log-mel:rate={RATE},frame=256,hop=250,bands=12,samples={WINDOW}"
PITCHES = {"high": 2200, "low": 300, "middle": 900}


def tone(hertz, seconds, rate=RATE, level=0.5):
    """It swells and fades, so that it is the same sound at any rate."""
    time = np.arange(round(seconds * rate)) / rate
    return level * np.sin(2 * np.pi * hertz * time) * np.sin(np.pi * time / seconds) ** 2


def record(path, samples, rate=RATE, **format):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **format)
    return path


def tones(folder, each, seed=0, pitches=PITCHES):
    rng = np.random.default_rng(seed)
    for name, hertz in pitches.items():
        for take in range(each):
            sound = tone(hertz * rng.uniform(0.85, 1.15), rng.uniform(0.2, 0.45))
            sound = sound * rng.uniform(0.3, 1) + rng.normal(0, 0.003, len(sound))
            record(folder / name / f"{take}.wav", sound)
    return folder


def ear(classes=3):
    """Takes the samples themselves."""
    net = Net()
    return net.model(net.dense(net.input(1, WINDOW), classes))


def listener(classes=3):
    """Takes what MEL makes."""
    net = Net()
    x = net.conv(net.input(1, 15, 12, 1), 4, activation="RELU")
    x = net.reshape(net.pool("MAX", x, (15, 1), (15, 1)), 1, 48)
    return net.model(net.op("SOFTMAX", net.dense(x, classes)))
