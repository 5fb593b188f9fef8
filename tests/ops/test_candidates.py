"""The kernel that matches candidates to true boxes. tests/training/test_boxes.py has the loss."""

import numpy as np
import pytest

import circlet
from circlet.ops import COMPOSITES
from circlet.ops.candidates import NEGATIVE, UNUSED
from circlet.ops.registry import Composite
from support.net import Net
from support.oracles import Float64Model


@pytest.fixture(autouse=True)
def as_operator(monkeypatch):
    monkeypatch.setitem(COMPOSITES, "MATCH", Composite(lambda g, *x: g.emit("match", *x)))


def matched(boxes, scores, truths):
    """By the kernel, and by NumPy."""
    inputs, net = [np.float32(each) for each in (boxes, scores, truths)], Net()
    net.op("MATCH", *(net.input(1, *each.shape[1:]) for each in inputs))
    model = net.model()
    return circlet.Session(model, threads=2).run(*inputs)[0], Float64Model(model).run(inputs)[0]


def random_boxes(rng, *shape, size=0.2):
    low = rng.random((*shape, 2))
    return np.concatenate([low, low + size * rng.uniform(0.2, 1, low.shape)], -1)


@pytest.mark.parametrize(("count", "rows"), [(3, 2), (40, 9), (900, 5)])
def test_the_kernel_matches_numpy(count, rows):
    rng = np.random.default_rng(count)
    labels, crowds = rng.integers(-1, 3, (8, rows, 1)), rng.random((8, rows, 1)) < 0.2
    truths = np.concatenate([labels, random_boxes(rng, 8, rows), crowds], -1)
    found, expected = matched(random_boxes(rng, 8, count), rng.random((8, count, 3)), truths)
    assert np.array_equal(found, expected)


def test_a_box_that_nothing_touches_takes_the_nearest_and_a_crowd_shields_its_own():
    boxes = [[left, 0, left + 0.02, 0.1] for left in np.arange(10) / 10]
    truths = [[0, 0, 0.8, 0.05, 0.9, 0], [0, 0.75, 0, 1, 0.2, 1]]
    (pairs,), _ = matched([boxes], np.full((1, 10, 1), 0.5), [truths])
    expected = [[place, 0] for place in range(6)] + [[6, NEGATIVE], [7, NEGATIVE]]
    assert pairs.tolist() == [*expected, [0, UNUSED], [0, UNUSED]]
