"""The whole compiler against the NumPy path. The arena is NaN-filled and guarded (conftest.py)."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import circlet
from circlet.compiler import Batching
from support.arm.marks import on_every_isa_and_helium
from support.net import random_batch
from support.oracles import Float64Model, assert_close, run_litert
from support.random_graphs import random_model

seeds = st.integers(0, 2**32)
batchings = st.builds(Batching, st.integers(1, 3), st.integers(1, 3), st.integers(1, 2))


def forced(batching):
    return mock.patch("circlet.runtime.engine.choose_batching", lambda *_: batching)


@pytest.mark.slow
@on_every_isa_and_helium
@settings(max_examples=120)
@example(seed=1, groups=1, threads=1, batching=Batching(1, 1, 2))  # packs panels of one column
@given(seed=seeds, groups=st.integers(1, 7), threads=st.integers(1, 3), batching=batchings)
def test_outputs_and_gradients(isa, seed, groups, threads, batching):
    model = random_model(seed)
    exact = Float64Model(model)
    inputs = random_batch(model.inputs, groups, seed)
    cotangents = random_batch(model.outputs, groups, seed + 1)
    expected = exact.vjp(inputs, cotangents)
    with forced(batching):
        outputs = circlet.Session(model, threads).run(*inputs)
        gradients = circlet.vjp(model, inputs, cotangents, list(expected), threads)

    for actual, wanted in zip(outputs, exact.run(inputs), strict=True):
        assert_close(actual, wanted, scale=max(np.abs(wanted).max(), 1))
    for name, actual in gradients.items():
        assert_close(actual, expected[name], 1e-4, scale=max(np.abs(expected[name]).max(), 1))


@settings(max_examples=100)
@given(seed=seeds, groups=st.integers(1, 5), batching=batchings, data=st.data())
def test_a_step_with_frozen_weights(seed, groups, batching, data):
    model = random_model(seed)
    names = list(model.parameters)
    trainable = [names[0], *data.draw(st.sets(st.sampled_from(names[1:])))]
    inputs = random_batch(model.inputs, groups, seed)
    targets = random_batch(model.outputs, groups, seed + 1)
    exact = Float64Model(model, trainable)
    errors = [output - target for output, target in zip(exact.run(inputs), targets, strict=True)]
    gradients = exact.vjp(inputs, [2 * error / error.size for error in errors])

    with forced(batching):
        trainer = circlet.Trainer(
            model, loss="mse", optimizer=circlet.SGD(1.0), trainable=trainable
        )
        loss = trainer.step(inputs, targets)

    assert_close(loss, sum(np.mean(error**2) for error in errors))
    assert set(trainer.get_weights()) == set(trainable)
    for name, weight in trainer.get_weights().items():
        assert_close(weight, exact.weights[name] - gradients[name], 1e-4)


@settings(max_examples=40)
@given(seed=seeds)
def test_the_numpy_path_matches_litert(seed, tmp_path):
    model = random_model(seed)
    circlet.save(model, tmp_path / "random.tflite")
    inputs = random_batch(model.inputs, 1, seed)
    expected = run_litert(tmp_path / "random.tflite", inputs)
    for actual, wanted in zip(Float64Model(model).run(inputs), expected, strict=True):
        assert_close(actual, wanted, scale=max(np.abs(wanted).max(), 1))
