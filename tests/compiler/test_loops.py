"""Loops through the whole compiler, against NumPy in float64 and finite differences."""

import random
from unittest import mock

import numpy as np
import pytest

import circlet
from circlet.compiler import Batching
from circlet.compiler.graph import step as stages
from circlet.compiler.loops.arrangement import arranged
from support.net import random_batch
from support.oracles import Float64Model, assert_close, slope_along
from support.random_graphs import random_model


def check_against_numpy(seed, groups, batching, cuts):
    model = random_model(seed, loops=True)
    exact = Float64Model(model)
    inputs = random_batch(model.inputs, groups, seed)
    cotangents = random_batch(model.outputs, groups, seed + 1)
    expected = exact.vjp(inputs, cotangents)
    with (
        mock.patch("circlet.runtime.engine.choose_batching", lambda *_: batching),
        mock.patch.object(stages, "arranged", lambda graph, _: arranged(graph, cuts)),
    ):
        outputs = circlet.Session(model, 2).run(*inputs)
        gradients = circlet.vjp(model, inputs, cotangents, list(expected), 2)
    for actual, wanted in zip(outputs, exact.run(inputs), strict=True):
        assert_close(actual, wanted, scale=max(np.abs(wanted).max(), 1))
    for name, actual in gradients.items():
        assert_close(actual, expected[name], 1e-4, scale=max(np.abs(expected[name]).max(), 1))


def check_against_differences(seed):
    model = random_model(seed, loops=True)
    exact, rng = Float64Model(model), np.random.default_rng(seed)
    inputs = [x.astype(np.float64) for x in random_batch(model.inputs, 1, seed)]
    cotangents = random_batch(model.outputs, 1, seed + 1)
    gradients, start = exact.vjp(inputs, cotangents), exact.weights
    ways = {name: rng.normal(size=weights.shape) for name, weights in start.items()}

    def score(distance):
        exact.weights = {name: start[name] + distance * ways[name] for name in start}
        return sum((y * dy).sum() for y, dy in zip(exact.run(inputs), cotangents, strict=True))

    slope = sum((gradients[name] * way).sum() for name, way in ways.items())
    assert_close(slope, slope_along(score, 0.0, 1.0, 1e-8), 1e-4, scale=max(abs(slope), 1))


def seeds(quick, slow):
    later = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))
    return pytest.mark.parametrize("seed", [*range(quick), *later])


@seeds(4, 60)
def test_random_loops(seed):
    pick = random.Random(seed).randint
    batching = Batching(pick(1, 3), pick(1, 2), pick(1, 2))
    check_against_numpy(seed, pick(1, 5), batching, cuts=seed % 2 == 0)
    check_against_differences(seed)
