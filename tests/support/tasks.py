"""Small tasks that a model can learn, and models that have learned them."""

import functools

import numpy as np

import circlet
from support.net import Net


def blobs(samples, seed=0, shift=0.0, classes=4):
    """Clusters in 12 dimensions. A `shift` moves them all, as another sensor would."""
    fixed, rng = np.random.default_rng(99), np.random.default_rng(seed)
    centres, offset = fixed.normal(size=(6, 12)), fixed.normal(size=12)
    y = np.arange(samples) % classes
    return np.float32(centres[y] + 0.6 * rng.normal(size=(samples, 12)) + shift * offset), y


def rings(samples, seed=0):
    """Whether a point is far from the origin, which no line can tell."""
    x = np.float32(np.random.default_rng(seed).normal(size=(samples, 12)))
    return x, np.int64(np.square(x[:, :2]).sum(1) > 1.39)


def untrained(classes=4, hidden=24, last="SOFTMAX"):
    net = Net()
    scores = net.dense(net.dense(net.input(1, 12), hidden, activation="RELU"), classes)
    return net.model(net.op(last, scores) if last else scores)


@functools.cache
def deployed():
    trainer = circlet.Trainer(untrained(), optimizer=circlet.Adam(0.01), threads=1)
    trainer.fit(*blobs(600, seed=7), 8)
    return trainer.model
