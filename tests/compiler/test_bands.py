"""Layers in bands of rows, against the same layers whole and against NumPy."""

import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import circlet
from circlet.compiler.bands.rewrite import banded
from circlet.compiler.graph.step import band_choice
from circlet.compiler.pipeline import STAGES
from circlet.ops.reference import evaluate
from support import firmware
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close
from support.quantized import quantize, random_steps
from support.random_stacks import CLASSES, random_stack


def seeds(quick, slow):
    later = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))
    return pytest.mark.parametrize("seed", [*range(quick), *later])


@contextmanager
def in_bands(seed, on_host=True):
    """Everything is compiled with its leanest stretches, at any heights. Gives the graphs."""
    graphs, pick = [], random.Random(seed).choice

    def stage(step):
        if step.options.target.runs_here and not on_host:
            return step
        stretches = [replace(s, height=pick([1, 1, 2, 3, 5])) for s in band_choice(step).within(0)]
        assert stretches
        graphs.append((step.graph, banded(step.graph, stretches)))
        return replace(step, graph=graphs[-1][1])

    with mock.patch.dict(STAGES, bands=stage):
        yield graphs


@seeds(2, 25)
def test_random_float_stacks(seed):
    model = random_stack(seed)
    inputs = random_batch(model.inputs, 1, seed)
    with in_bands(seed) as graphs:
        (actual,) = circlet.Session(model, 1 + seed % 2).run(*inputs)
    (expected,) = Float64Model(model).run(inputs)
    assert_close(actual, expected, scale=max(np.abs(expected).max(), 1))
    whole, cut = (evaluate(graph, {graph.inputs[0]: inputs[0]})[0] for graph in graphs[0])
    np.testing.assert_allclose(cut, whole, rtol=1e-10, atol=1e-12)


@seeds(2, 25)
def test_random_int8_stacks_keep_their_bits(seed):
    model = quantize(random_stack(seed), np.uint8 if seed % 7 == 6 else np.int8)
    inputs = random_steps(model.inputs, 1, seed)
    with in_bands(seed) as graphs:
        (actual,) = circlet.Session(model, 1 + seed % 2).run(*inputs)
    np.testing.assert_array_equal(actual, circlet.Session(model, 1).run(*inputs)[0])
    whole, cut = (evaluate(graph, {graph.inputs[0]: inputs[0]})[0] for graph in graphs[0])
    np.testing.assert_array_equal(cut, whole)


def backbone(rows=48, taps=(1, 1)):
    net = Net()
    x = net.conv(net.input(1, rows, 12, 1), 8, activation="RELU6")
    x = net.depthwise(net.conv(x, 32, taps, activation="RELU6"), stride=(2, 2))
    x = net.op("MEAN", net.conv(x, 4, (1, 1)), net.ints([1, 2]))
    return net.model(net.dense(x, CLASSES))


SETTINGS = {"loss": "mse", "optimizer": circlet.SGD(0.01), "batch_size": 2, "trainable": "last:1"}


def samples(model, count):
    is_float = model.inputs[0].dtype == np.float32
    (x,) = (random_batch if is_float else random_steps)(model.inputs, count)
    return x, np.random.default_rng(1).normal(size=(len(x), CLASSES)).astype(np.float32)


@pytest.mark.parametrize("is_int8", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_budget_runs_frozen_layers_in_bands(is_int8):
    model = quantize(backbone()) if is_int8 else backbone()
    widest = 48 * 12 * 32 * (1 if is_int8 else 4)
    free, tight = (circlet.Trainer(model, memory=m, **SETTINGS) for m in (None, widest * 2 // 3))
    x, y = samples(model, 2)
    for _ in range(2):
        assert_close(tight.step(x, y), free.step(x, y))
    assert_close(tight.predict(x), free.predict(x))
    banded_work, whole_work = (
        {layer.name: layer.flops for layer in each.plan.layers if "conv" in layer.name}
        for each in (tight, free)
    )
    assert banded_work == whole_work and len(whole_work) == 4, "no row is computed twice"


@pytest.mark.slow
def test_every_budget_from_the_smallest_up_works():
    model = quantize(backbone())
    plan = circlet.plan(model, target="cortex-m4", **SETTINGS)
    assert plan.smallest_bytes < plan.arena_bytes / 3
    for memory in np.linspace(plan.smallest_bytes, plan.arena_bytes, 8).astype(int).tolist():
        within = circlet.plan(model, target="cortex-m4", memory=memory, **SETTINGS)
        assert within.arena_bytes <= memory


@pytest.mark.slow
def test_a_board_takes_bands_unasked_only_for_large_tensors():
    def arena(rows, **budget):
        model = quantize(backbone(rows, (3, 3)))
        return circlet.plan(model, target="cortex-m4", **budget, **SETTINGS).arena_bytes

    assert arena(48) == arena(48, memory="1MiB")
    assert arena(200) < 200 * 12 * 32 < arena(200, memory="1MiB")


def test_layers_that_train_stay_whole():
    settings = SETTINGS | {"trainable": "all", "target": "cortex-m4"}
    plan = circlet.plan(backbone(), **settings)
    assert "scan" not in circlet.plan(backbone(), memory=plan.smallest_bytes, **settings).dump(
        "bands"
    )


@pytest.mark.slow
def test_an_export_does_not_grow_with_the_bands(tmp_path):
    def calls(rows):
        model, folder = quantize(backbone(rows)), tmp_path / str(rows)
        with in_bands(0):
            circlet.export_c(model, folder, target="cortex-m4", name="net", **SETTINGS)
        return (folder / "net.c").read_text().count("kernel_")

    assert calls(60) == calls(240)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "target"), [(0, "generic"), (3, "cortex-m4")])
def test_bands_as_exported_c(seed, target, tmp_path):
    model = random_stack(seed) if seed == 0 else quantize(random_stack(seed))
    x, y = samples(model, 6 // model.inputs[0].shape[0])
    with in_bands(seed, on_host=False):
        firmware.assert_follows_host(model, x, y, tmp_path, target, **SETTINGS)
    assert "a loop" in (tmp_path / "net.c").read_text()
