"""Loops through the whole compiler, against NumPy in float64 and finite differences."""

import random
from unittest import mock

import numpy as np
import pytest

import circlet
from circlet.compiler import Batching
from circlet.compiler.graph import step as stages
from circlet.compiler.loops.arrangement import arranged
from support import firmware
from support.cases.recurrent import lstm
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close, held_bytes, run_litert, slope_along
from support.random_graphs import random_model, random_streaming_model


def check_against_numpy(model, seed, groups, batching, cuts):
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


@seeds(3, 40)
def test_random_loops(seed):
    pick = random.Random(seed).randint
    batching = Batching(pick(1, 3), pick(1, 2), pick(1, 2))
    model = random_model(seed, loops=True)
    check_against_numpy(model, seed, pick(1, 5), batching, cuts=seed % 2 == 0)
    check_against_differences(seed)


def random_task(seed, groups):
    model = random_model(seed, loops=True)
    names, chance = list(model.parameters), random.Random(seed)
    trainable = sorted({*chance.sample(names, chance.randint(1, len(names))), names[-1]})
    x, y = random_batch(model.inputs, groups, seed), random_batch(model.outputs, groups, seed + 1)
    return model, trainable, x, y


@seeds(0, 8)
def test_random_loops_under_a_budget(seed):
    fused = seed % 4 == 3 and random_model(seed, loops=True).inputs[0].shape[0] == 1
    model, trainable, x, y = random_task(seed, 1 if fused else 5)
    exact = Float64Model(model, trainable)
    errors = [output - target for output, target in zip(exact.run(x), y, strict=True)]
    gradients = exact.vjp(x, [2 * error / error.size for error in errors])

    options = {"loss": "mse", "optimizer": circlet.SGD(1.0), "trainable": trainable}
    options |= {"batch_size": len(x[0]), "fused_update": fused, "threads": 1 + seed % 2}
    free = circlet.plan(model, **options)
    memory = free.smallest_bytes + (free.ram_bytes - free.smallest_bytes) * (seed % 3) // 10
    trainer = circlet.Trainer(model, memory=memory, **options)
    assert_close(trainer.step(x, y), sum(np.mean(error**2) for error in errors))
    assert held_bytes(trainer) <= memory
    for name, weight in trainer.get_weights().items():
        assert_close(weight, exact.weights[name] - gradients[name], 1e-4)


@seeds(0, 6)
def test_random_loops_as_exported_c(seed, tmp_path):
    model, trainable, x, y = random_task(seed, 6)
    target = ("generic", "host", "cortex-m4")[seed % 3]
    settings = {"loss": "mse", "optimizer": circlet.SGD(0.05), "trainable": trainable}
    settings["batch_size"] = len(x[0]) // 3
    if seed >= 3:
        settings["memory"] = circlet.plan(model, target=target, **settings).smallest_bytes
    firmware.assert_follows_host(model, x, y, tmp_path, target, **settings)


def recordings(model, count, chunks, seed):
    rng, (x, _), (y, _) = np.random.default_rng(seed), model.inputs, model.outputs
    return [np.float32(rng.normal(size=(count, chunks, *t.shape[1:]))) for t in (x, y)]


@seeds(1, 10)
def test_random_state_through_recordings(seed):
    model = random_streaming_model(seed)
    exact, (x, y) = Float64Model(model), recordings(model, 2, 14, seed)
    start, rng = exact.weights, np.random.default_rng(seed)
    ways = {name: rng.normal(size=weights.shape) for name, weights in start.items()}

    def loss(distance):
        exact.weights = {name: start[name] + distance * ways[name] for name in start}
        state, errors = np.zeros((len(x), *model.inputs[1].shape[1:])), []
        for chunk, target in zip(x.swapaxes(0, 1), y.swapaxes(0, 1), strict=True):
            output, state = exact.run([chunk, state])
            errors.append(output - target)
        return np.mean(np.square(errors))

    options = {"loss": "mse", "optimizer": circlet.SGD(1.0), "batch_size": 2, "threads": 1}
    if seed % 2:
        options["memory"] = circlet.plan(model, data=(x, y), **options).smallest_bytes
    trainer = circlet.Trainer(model, **options)
    assert_close(trainer.step(x, y), loss(0.0))
    slope = sum(((start[n] - w) * ways[n]).sum() for n, w in trainer.get_weights().items())
    assert_close(slope, slope_along(loss, 0.0, 1.0, 1e-8), 1e-4, scale=max(abs(slope), 1))


@seeds(0, 3)
def test_random_state_as_exported_c(seed, tmp_path):
    model, target = random_streaming_model(seed), ("generic", "host", "cortex-m4")[seed]
    settings = {"loss": "mse", "optimizer": circlet.SGD(0.05), "batch_size": 2}
    firmware.assert_follows_host(
        model, *recordings(model, 6, 5, seed), tmp_path, target, **settings
    )


def classifier(steps):
    net = Net()
    outputs = lstm(net, net.input(1, steps, 4), 8)
    return net.model(net.dense(net.op("MEAN", outputs, net.ints([1])), 3))


def test_an_export_does_not_grow_with_the_sequence(tmp_path):
    roomy = {"target": "cortex-m4", "memory": "4MiB"}  # a budget would cut the loop into segments

    def lines(steps):
        folder = tmp_path / str(steps)
        circlet.export_c(classifier(steps), folder, name="net", loss="mse", **roomy)
        text = (folder / "net.c").read_text()
        return text.count("kernel_"), (folder / "net_weights.bin").stat().st_size

    (few_calls, few_bytes), (calls, size) = lines(10), lines(1000)
    assert size == few_bytes and calls == few_calls


def test_a_budget_recomputes_a_long_loop_in_segments():
    model, options = classifier(397), {"loss": "mse", "batch_size": 1, "threads": 1}
    plan = circlet.plan(model, **options)
    # The input and the outputs with their gradient stay whole: 20 of some 100 values a step.
    assert plan.smallest_bytes < plan.ram_bytes / 2.5
    x, y = random_batch(model.inputs, 1), random_batch(model.outputs, 1)
    free, tight = (circlet.Trainer(model, memory=m, **options) for m in (None, plan.smallest_bytes))
    for _ in range(3):
        assert_close(tight.step(x, y), free.step(x, y))


def test_a_fault_in_a_late_step_stops_the_run():
    net = Net()
    ids, table = net.integers(1, 5, values=range(4)), net.weight(4, 3)

    def step(carries, parts):
        return [net.op("ADD", carries[0], net.op("GATHER", table, parts[0]))], []

    (total,), _ = net.scan(step, [net.constant(np.zeros((1, 3)))], [ids], 5, axes=1)
    session = circlet.Session(net.model(total))
    assert_close(session.run(np.int32([[0, 1, 1, 2, 3]]))[0][0], table.data[[0, 1, 1, 2, 3]].sum(0))
    with pytest.raises(circlet.DataError, match="index outside 0 to 3"):
        session.run(np.int32([[0, 1, 1, 4, 3]]))


@pytest.mark.parametrize("op", ["GATHER", "SCATTER_ND"])
def test_indices_by_step_meet_values_by_sample(op):
    """Out of the loop, one operand has an axis of steps, and the other one of samples."""
    net = Net()
    x, order = net.input(1, 4, 3), net.ints([[[0], [3], [1], [1]], [[2], [0], [3], [1]]] * 2)
    table = net.dense(net.reshape(x, 4, 3), 3)

    def step(carries, parts):
        if op == "GATHER":
            rows = net.reshape(net.op(op, table, parts[0]), 4, 3)
        else:
            rows = net.op(op, parts[0], table, net.ints([4, 3]))
        return [net.op("TANH", net.op("ADD", net.dense(rows, 3), carries[0]))], []

    (last,), _ = net.scan(step, [net.constant(np.zeros((4, 3)))], [order], 4)
    check_against_numpy(net.model(net.reshape(last, 1, 12)), 0, 4, Batching(4, 1, 1), cuts=False)


def test_a_saved_loop_runs_in_litert(tmp_path):
    model = random_model(5, loops=True)
    circlet.save(model, tmp_path / "loops.tflite")
    x = random_batch(model.inputs, 1)
    pairs = zip(Float64Model(model).run(x), run_litert(tmp_path / "loops.tflite", x), strict=True)
    for actual, wanted in pairs:
        assert_close(actual, wanted, scale=max(np.abs(wanted).max(), 1))
